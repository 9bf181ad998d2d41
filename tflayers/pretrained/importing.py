"""Writes the model folder of a pretrained model."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping

import numpy as np

from tflayers.checkpoints.io import save_arrays, shapes_of
from tflayers.checkpoints.record import ModelRecord
from tflayers.checkpoints.safetensors_reader import SafetensorsReader
from tflayers.compiler.extern_data import vocabularies_of
from tflayers.config.loading import FOLDER_CONFIG, FOLDER_WEIGHTS, Config, load_config
from tflayers.datasets.audio.features import AudioOptions, Features
from tflayers.datasets.description import DataDescription
from tflayers.errors import Error, listing, located, show
from tflayers.files import write_folder
from tflayers.pretrained.config_text import fill, in_folder
from tflayers.pretrained.families import FAMILIES
from tflayers.pretrained.family import Family
from tflayers.pretrained.model_files import ModelFiles
from tflayers.runtime.batch import Array
from tflayers.runtime.checkpoint_reader import LazyArrays

_HEAD = '''"""A pretrained model, written by `tflayers import`. Every command takes this folder in place of a config."""

import os

imported_from = $source
folder = os.path.dirname(os.path.abspath(__file__))
load = $weights
model = os.path.join(folder, "runs", "net")  # where fine-tuning writes
behavior_version = 24

'''


def import_model(
    name: str, folder: str, *, revision: str | None = None, ignored_options: Collection[str] = ()
) -> list[str]:
    """`name` is a local folder or a name on the hub. Returns the names of the tensors that were not used."""
    if os.path.lexists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
        raise Error(f"{folder} exists already. Name a new folder.")
    with located(name):
        files = ModelFiles(name, revision)
        family = _family_of(files, ignored_options)
        return write_folder(folder, functools.partial(_write, files, family))


def _family_of(files: ModelFiles, ignored_options: Collection[str]) -> Family:
    options = files.json("config.json")
    with located("config.json"):
        if not isinstance(kind := options.get("model_type"), str) or kind not in FAMILIES:
            raise Error(f"the 'model_type' {show(kind)} is not supported. The families are {listing(FAMILIES)}.")
        if idle := [name for name in ignored_options if name not in options]:
            raise Error(f"it has no option {listing(idle)}, so leave out --ignore-option")
        return FAMILIES[kind].of_config({name: one for name, one in options.items() if name not in ignored_options})


def _write(files: ModelFiles, family: Family, folder: str) -> list[str]:
    source = os.path.basename(os.path.abspath(files.name)) if files.is_local else f"{files.name}@{files.revision}"
    text = fill(_HEAD, source=source, weights=in_folder(FOLDER_WEIGHTS)) + family.write(files, folder)
    with open(os.path.join(folder, FOLDER_CONFIG), "w", encoding="utf-8") as file:
        file.write(text)
    config = load_config(folder)  # before the weights are downloaded
    arrays, unused = _parameters(family, files.weights(), shapes_of(config))
    save_arrays(os.path.join(folder, FOLDER_WEIGHTS), arrays, ModelRecord.of(config, _description(config)))
    return unused


def _parameters(
    family: Family, stored: SafetensorsReader, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[LazyArrays, list[str]]:
    full_names = {functools.reduce(str.removeprefix, family.tensor_prefixes, name): name for name in stored.shapes}
    sources = family.parameters(full_names)
    used = dict.fromkeys(name for parameter in shapes for name in sources[parameter].names)
    if missing := [name for name in used if name not in full_names]:
        raise Error(f"the weights lack {len(missing):,} of the tensors that config.json needs: {listing(missing[:10])}")

    def read(parameter: str) -> Array:
        names = [full_names[name] for name in sources[parameter].names]
        tensors = [stored.read(name, floats_only=True) for name in names]
        try:
            array = sources[parameter].convert(*tensors)
        except (ValueError, IndexError):  # how NumPy refuses a shape
            array = None
        if array is None or array.shape != shapes[parameter]:
            found = " and ".join(f"{name!r} is {stored.shapes[name]}" for name in names)
            raise Error(f"the weights do not fit config.json: {found}, for {parameter!r} of {shapes[parameter]}")
        return np.ascontiguousarray(array, np.float32)

    return LazyArrays(shapes, read), sorted(stored.shapes.keys() - {full_names[name] for name in used})


def _description(config: Config) -> DataDescription:
    labels = DataDescription.of_labels({}, vocabularies_of(config.settings.extern_data))
    audio = {"data": Features(AudioOptions.parse(config.names["audio"])).settings()} if "audio" in config.names else {}
    return DataDescription(labels.spellings, audio)
