"""`tflayers search`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.cli.common import add_dataset, add_model, add_output, trained_model
from tflayers.decoding.search import make_search
from tflayers.inference.outputs import searched_layer
from tflayers.inference.search import print_error_rates, search_to_file
from tflayers.options import PositiveInt, convert_option
from tflayers.reporting.display import Display


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_dataset(parser)
    add_output(parser)
    parser.add_argument("--layer", metavar="NAME", help="default: the setting search_output_layer")
    parser.add_argument("--nbest", type=int, default=1, metavar="N", help="hypotheses to write for each sequence")
    parser.add_argument("--beam", type=int, metavar="N", help="the hypotheses to keep (default: a choice's own, or 8)")


def run(args: Namespace) -> None:
    nbest = convert_option("--nbest", args.nbest, PositiveInt)
    with trained_model(args) as model:
        search = make_search(model.config.search_plan, args.layer or searched_layer(model.config), args.beam)
        errors = search_to_file(model, args.dataset, search, args.output, nbest, Display())
    print(f"Wrote the hypotheses of {model} to {args.output}.")
    print_error_rates(errors)
