"""`tflayers align`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.cli.common import add_dataset, add_model, add_output, trained_model
from tflayers.inference.align import align_to_hdf
from tflayers.reporting.display import Display


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_dataset(parser)
    add_output(parser)
    parser.add_argument("--layer", metavar="NAME", help="default: the one with the loss ctc")


def run(args: Namespace) -> None:
    with trained_model(args) as model:
        count = align_to_hdf(model, args.dataset, args.layer, args.output, Display())
    print(f"Wrote the alignments of {model} for {count:,} sequences to {args.output}.")
