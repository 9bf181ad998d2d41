"""Lets a name on the hub stand for a model, by importing it once into a cache."""

from __future__ import annotations

import os
import sys

import filelock

from tflayers import __version__
from tflayers.config.loading import FOLDER_CONFIG
from tflayers.config.settings.decoding import is_hub_name
from tflayers.errors import Error, listing
from tflayers.pretrained.importing import import_model


def cache_folder() -> str:
    """Each version has its own, since it may import a model differently."""
    general = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
    return os.path.join(os.path.expanduser(os.environ.get("TFLAYERS_CACHE") or f"{general}/tflayers"), __version__)


def model_path(name: str) -> str:
    """The model folder of a name on the hub. Anything else is a path, and is returned as it is."""
    if os.path.isfile(os.path.join(name, "config.json")) and not os.path.exists(os.path.join(name, FOLDER_CONFIG)):
        raise Error(f"{name} is in the format of transformers. Convert it once, with: tflayers import {name} -o FOLDER")
    if not is_hub_name(name):
        return name
    folder = os.path.join(cache_folder(), name.replace("/", "--"))
    if os.path.isfile(config := os.path.join(folder, FOLDER_CONFIG)):
        return folder
    try:
        os.makedirs(cache_folder(), exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not os.path.isfile(config):  # another process may have been first
                unused = import_model(name, folder)
                print(f"Imported {name} into {folder}.{unused_note(unused)}", file=sys.stderr)
    except OSError as error:
        raise Error(f"{cache_folder()} cannot be written: {error.strerror}. Set TFLAYERS_CACHE to another.") from None
    return folder


def unused_note(unused: list[str]) -> str:
    return f" The network does not use these tensors: {listing(unused)}." if unused else ""
