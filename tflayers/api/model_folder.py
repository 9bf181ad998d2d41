"""Writes a model folder: `config.py`, a checkpoint and the vocabulary files."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np

from tflayers.checkpoints.io import load_network, save_arrays
from tflayers.checkpoints.record import ModelRecord
from tflayers.config.loading import FOLDER_CONFIG, FOLDER_WEIGHTS, Config, load_config
from tflayers.config.network_source import Code, network_source
from tflayers.config.settings.decoding import FILES, DecodingOptions, is_neural
from tflayers.config.settings.schema import Settings
from tflayers.datasets.description import DataDescription
from tflayers.errors import Error, located
from tflayers.export.verification import random_sequences
from tflayers.files import write_folder
from tflayers.inference.neural_lm import LanguageModel
from tflayers.inference.outputs import output_layers, searched_layer
from tflayers.pretrained.cache import model_path
from tflayers.pretrained.config_text import in_folder
from tflayers.runtime.batch import make_batch
from tflayers.runtime.network import CompiledNetwork

_HEADER = '"""A model folder of tflayers. Every command takes the folder in place of a config."""'
_OWN_FILES = re.compile(
    rf"config\.py|__pycache__|{FOLDER_WEIGHTS}\.(index|data-.*)|.*\.(vocab|bpe|model|tokenizer)|decoding\..*"
)
_KEPT_SETTINGS = (
    "forward_output_layer",
    "context_window",
    "batch_size",
    "batch_seconds",
    "batch_size_dev",
    "max_seqs",
    "disabled_optimizations",
)


def save_model(net: CompiledNetwork, config: Config, data: DataDescription, folder: str) -> None:
    """The folder is loaded again before it gets its name. It may replace an earlier one, and nothing else."""

    def write(scratch: str) -> None:
        with config.active():
            vocabularies = _vocabularies(data.only(config.plan.inputs), scratch)
            text, has_code = _config_text(config, vocabularies, _decoding(config.settings.decoding, scratch))
        with open(os.path.join(scratch, FOLDER_CONFIG), "w", encoding="utf-8") as file:
            file.write(text)
        saved = load_config(scratch)
        with saved.active():
            save_arrays(os.path.join(scratch, FOLDER_WEIGHTS), net.merged_params(), ModelRecord.of(saved, data))
            if has_code:
                _compare(net, load_network(saved, os.path.join(scratch, FOLDER_WEIGHTS)), config)

    with located(f"the model cannot be saved as {folder}"):
        if os.path.exists(folder) and not _is_replaceable(folder):
            raise Error("that holds something other than an earlier saved model. Name a new folder.")
        write_folder(folder, write)


def _is_replaceable(folder: str) -> bool:
    if not os.path.isdir(folder) or not all(map(_OWN_FILES.fullmatch, names := os.listdir(folder))):
        return False
    if FOLDER_CONFIG not in names:
        return not names
    with open(os.path.join(folder, FOLDER_CONFIG), "rb") as file:
        return file.readline().strip() == _HEADER.encode()


def _vocabularies(data: DataDescription, folder: str) -> dict[str, dict[str, Any]]:
    """Labels that came without a vocabulary, as an HDF file's do, are in the checkpoint's record alone."""
    saved = {}
    for number, (key, spelling) in enumerate(data.spellings.items()):
        if spelling.vocabulary is not None:
            options = spelling.vocabulary.save(folder, key if key.isidentifier() else f"key{number}")
            saved[key] = {name: in_folder(one) if name.endswith("_file") else one for name, one in options.items()}
    return saved


def _decoding(options: DecodingOptions, folder: str) -> dict[str, Any]:
    """The setting, with a copy of each of its files in the folder."""
    saved = options.given()
    for name in saved.keys() & FILES:
        with located(f"setting 'decoding': option {name!r}"):
            path = os.fspath(saved[name])
            path = model_path(path) if name == "lm" else path
            if not os.path.exists(path):
                raise Error(f"there is no file {path}")
            if name == "lm" and is_neural(path):
                chosen, copy = LanguageModel(path).chosen, "decoding.lm"
                with chosen.config.active():
                    lm = load_network(chosen.config, chosen.checkpoint)
                save_model(lm, chosen.config, chosen.data, os.path.join(folder, copy))
            else:
                copy = f"decoding.{name}{os.path.splitext(path)[1]}"
                shutil.copyfile(path, os.path.join(folder, copy))
        saved[name] = in_folder(copy)
    return saved


def _config_text(config: Config, vocabularies: Mapping[str, Any], decoding: Mapping[str, Any]) -> tuple[str, bool]:
    """Also says whether it holds code of the user's."""
    settings = {name: vars(config.settings)[name] for name in _KEPT_SETTINGS}
    settings = {name: value for name, value in settings.items() if value != Settings.fields[name].default}
    if config.settings.get_model is not None or config.settings.search_output_layer != "output":
        settings["search_output_layer"] = searched_layer(config)
    settings |= {"decoding": decoding} if decoding else {}
    settings |= {"load": in_folder(FOLDER_WEIGHTS), "model": Code('os.path.join(folder, "runs", "net")')}
    start = ("import os", "folder = os.path.dirname(os.path.abspath(__file__))")
    source = network_source(config, vocabularies, settings, start)
    return f"{_HEADER}\n\n{source.text}\n", source.has_code


def _compare(net: CompiledNetwork, saved: CompiledNetwork, config: Config) -> None:
    """A function may read more than its source shows."""
    layers = output_layers(config)
    seqs = random_sequences(net.plan, [net.plan.port(name) for name in layers])
    batch = make_batch(net.forward_program(layers, search=False).inputs, seqs)
    for want, got in zip(*(one.run_batch(batch, layers, seed=(1, -1)) for one in (net, saved)), strict=True):
        for name in layers:
            if want[name].shape != got[name].shape or not np.allclose(want[name], got[name], 1e-4, 1e-5, True):
                raise Error(
                    f"loaded again, the layer {name!r} gives another result. A function of the network reads a value "
                    "that cannot be written, such as a setting. Pass it in 'eval_locals'."
                )
