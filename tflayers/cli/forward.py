"""`tflayers forward`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.api.network import load_selected
from tflayers.cli.common import add_dataset, add_model, add_output, trained_model
from tflayers.errors import Error
from tflayers.inference.forward import forward_dataset


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_dataset(parser)
    add_output(parser, required=False)
    parser.add_argument("--layer", action="append", metavar="NAME", help="default: output")


def run(args: Namespace) -> None:
    with trained_model(args) as model:
        if args.output is None and model.config.settings.forward_callback is None:
            raise Error("give the file to write with -o, or the config a forward_callback.")
        forward_dataset(model, args.dataset, args.layer or [], args.output, load_selected)
