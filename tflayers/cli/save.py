"""`tflayers save`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.api.network import load_selected
from tflayers.cli.common import add_model, trained_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="the model folder to write")


def run(args: Namespace) -> None:
    with trained_model(args) as model:
        load_selected(model).save(args.output)
    print(f"Saved {model} as the model folder {args.output}.")
