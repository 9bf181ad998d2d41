"""The argument CONFIG and `++key value`. It imports nothing that runs a network, so `check` answers at once."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from tflayers.config.loading import Config, load_config
from tflayers.errors import ErrorList
from tflayers.lazy import without_collecting
from tflayers.reporting.display import Display


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="+", metavar="CONFIG", help="a config or a model folder; several run in turn")
    parser.epilog = "Any setting of the config can be replaced with `++key value`, as in `++num_epochs 3`."


def read_config(
    args: Namespace,
    *,
    data_only: bool = False,
    quiet: bool = False,
    further_checks: Callable[[Config, ErrorList], None] | None = None,
) -> Config:
    """Prints its warnings, unless it is `quiet`."""
    with without_collecting():
        config = load_config(args.config, args.overrides, data_only=data_only, further_checks=further_checks)
    for message in () if quiet else config.warnings:
        Display().warn(message)
    return config
