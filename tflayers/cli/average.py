"""`tflayers average`."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from tflayers.checkpoints.averaging import average, epochs_to_average
from tflayers.checkpoints.history import History
from tflayers.checkpoints.select_checkpoint import named_checkpoint
from tflayers.cli.common import active_config
from tflayers.cli.config_argument import add_config
from tflayers.errors import Error
from tflayers.options import PositiveInt, convert_option
from tflayers.training.protected_files import refuse_overwriting


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("-o", "--output", dest="prefix", required=True, metavar="PREFIX", help="the new checkpoint")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", type=int, metavar="N", help="by dev score (default: up to 4)")
    which.add_argument("--epochs", type=_epochs, nargs="+", metavar="N", help="as in 3 5 8, or 3,5,8, or 6-9")


def _epochs(text: str) -> list[int]:
    spans = [re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part.strip()) for part in text.strip(",").split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise ArgumentTypeError(f"{text!r} names no epochs. Write them as in 3 5 8, or 3,5,8, or 6-9.")
    return [epoch for one in ranges for epoch in one]


def run(args: Namespace) -> None:
    prefix = args.prefix.removesuffix(".index")
    if not os.path.basename(prefix) or os.path.isdir(prefix):
        raise Error(f"-o must end in a name for the files, as in {os.path.join(prefix, 'average')}")
    with active_config(args) as config:
        refuse_overwriting(config, f"{prefix}.index")
        history, best = History.of(config), convert_option("--best", args.best, PositiveInt | None)
        epochs = epochs_to_average(config, history, best, [one for part in args.epochs or () for one in part])
        average(config, history, epochs, prefix)
        fits = config.stage(epochs[-1]) is named_checkpoint(config, prefix, None).config
    print(
        f"Wrote the average of the epochs {', '.join(map(str, epochs))} to {prefix}. "
        f"The other commands use it with --checkpoint {prefix}{'' if fits else f' --epoch {epochs[-1]}'}"
    )
