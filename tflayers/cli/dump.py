"""`tflayers dump`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.cli.common import active_config, add_dataset, add_output
from tflayers.cli.config_argument import add_config
from tflayers.inference.dump import dump_to_hdf
from tflayers.reporting.display import Display


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_dataset(parser, "train")
    add_output(parser)


def run(args: Namespace) -> None:
    with active_config(args, data_only=True) as config:
        count = dump_to_hdf(config, args.dataset, args.output, Display())
    print(f"Wrote {count:,} sequences of {args.dataset!r} to {args.output}.")
