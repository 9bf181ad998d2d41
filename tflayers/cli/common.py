"""The arguments that several commands take, and the config that they name."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint, select_checkpoint
from tflayers.cli.config_argument import add_config, read_config
from tflayers.config.loading import Config
from tflayers.errors import Error, listing
from tflayers.pretrained.cache import model_path
from tflayers.reporting.out_of_memory import reporting_lack_of_memory
from tflayers.training.protected_files import never_reading, refuse_overwriting
from tflayers.users_code import run_users_code

_CORPORA = ("AudioDataset", "OggZipDataset")


def add_model(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--epoch", type=int, metavar="N", help="default: the best by dev score")
    parser.add_argument("--checkpoint", metavar="PREFIX", help="any other checkpoint, such as an average")


def add_dataset(parser: ArgumentParser, default: str = "dev") -> None:
    parser.add_argument("--dataset", default=default, metavar="NAME", help=f"one of the config (default: {default})")


def add_output(parser: ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("-o", "--output", required=required, metavar="OUT", help="the file to write")


@contextmanager
def active_config(args: Namespace, *, data_only: bool = False, quiet: bool = False) -> Iterator[Config]:
    """The config, once it is sure that the command's output replaces none of its files."""
    output = getattr(args, "output", None)
    with ExitStack() as stack:
        stack.enter_context(never_reading("" if output in args.config else output or ""))
        config = read_config(args, data_only=data_only, quiet=quiet)
        stack.enter_context(config.active())
        stack.enter_context(reporting_lack_of_memory())
        if output is not None:
            refuse_overwriting(config, output, getattr(args, "checkpoint", None))
        yield config


@contextmanager
def trained_model(args: Namespace) -> Iterator[SelectedCheckpoint]:
    """The checkpoint that the arguments and settings ask for, within its epoch's config."""
    args.config = [model_path(args.config[0]), *args.config[1:]]
    with active_config(args) as config:
        selected = select_checkpoint(config, args.epoch, args.checkpoint)
        with selected.config.active():
            yield replace(selected, config=_with_named_data(selected.config, getattr(args, "dataset", None)))


def _with_named_data(config: Config, name: str | None) -> Config:
    """--dataset also takes a path, if the config has a function `dataset(path)` or its dev is a corpus of audio."""
    if name is None or name in config.datasets:
        return config
    function, dev = config.names.get("dataset"), config.datasets.get("dev")
    if not callable(function) and not (isinstance(dev, Mapping) and dev.get("class") in _CORPORA):
        return config
    if not os.path.exists(name):
        others = f", or one of {listing(config.datasets)}" if config.datasets else ""
        raise Error(f"there is no dataset, file or folder {name!r}. Give --dataset a path{others}.")
    if callable(function):
        options = run_users_code("the config's function 'dataset'", lambda: function(name))
    else:
        assert isinstance(dev, Mapping)
        options = {"class": "OggZipDataset" if name.endswith(".zip") else "AudioDataset", "path": name}
        options |= {key: dev[key] for key in ("audio", "targets", "targets_post_process") if key in dev}
    return replace(config, datasets={**config.datasets, name: options})
