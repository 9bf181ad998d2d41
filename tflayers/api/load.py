"""`tflayers.load`."""

from __future__ import annotations

import os

from tflayers.api.network import Network, load_selected
from tflayers.checkpoints.select_checkpoint import select_checkpoint
from tflayers.compiler.build_plan import warn_all
from tflayers.config.loading import FOLDER_CONFIG, ConfigPaths, config_paths, load_config
from tflayers.errors import Error
from tflayers.export.formats import FORMATS, format_of
from tflayers.export.formats import load as load_export
from tflayers.export.formats.base import reading
from tflayers.export.frozen_model import FrozenModel
from tflayers.export.streaming import KIND
from tflayers.export.streaming_model import StreamingModel
from tflayers.options import PositiveInt, convert_option
from tflayers.pretrained.cache import model_path
from tflayers.runtime.checkpoint_reader import main_file


def load(path: ConfigPaths, *, epoch: int | None = None) -> Network | FrozenModel | StreamingModel:
    """Opens a model folder, a config, an export, or a [pretrained model](pretrained.md) by its name on the hub.

    A model folder or a config gives a `Network`, with the parameters of `epoch` or else of the best epoch. Its config
    is a program, so load only one that you trust. An export gives a `FrozenModel`, or for a streaming step a
    `StreamingModel`. A list of configs runs them in turn, as in `[folder, "tuning.py"]`.
    """
    path, *others = config_paths(path)
    path = model_path(path)
    if others or not is_export(path):
        config = load_config([path, *others])
        warn_all(config.warnings)
        with config.active():
            return load_selected(select_checkpoint(config, convert_option("epoch", epoch, PositiveInt | None)))
    if epoch is not None:
        raise Error(f"{path} is an export, which holds one epoch alone. Leave out 'epoch'.")
    return open_export(path)


def open_export(path: str) -> FrozenModel | StreamingModel:
    loaded = load_export(path)
    with reading(path):
        return StreamingModel(loaded) if loaded.description.get("kind") == KIND else FrozenModel(loaded)


def is_export(path: str) -> bool:
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "saved_model.pb")) and not os.path.exists(
            os.path.join(path, FOLDER_CONFIG)
        )
    if os.path.isfile(main_file(path)):
        raise Error(f"{path} is a checkpoint, which has no network to run. Give its config, with epoch=N.")
    if format_of(path) is not FORMATS["frozen"] or path.endswith(".pb"):
        return True
    with open(path, "rb") as file:
        head = file.read(4096)
    return b"\0" in head and not head.startswith((b"\xff\xfe", b"\xfe\xff"))  # only UTF-16 is text with zeros
