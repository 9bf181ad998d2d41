"""`tflayers search`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.cli.common import add_dataset, add_model, add_output, trained_model
from tflayers.cli.decoding_arguments import add_decoding, read_decoding
from tflayers.inference.error_files import ErrorFiles
from tflayers.inference.fusion import Fusion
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
    add_decoding(parser)


def run(args: Namespace) -> None:
    nbest, changes = convert_option("--nbest", args.nbest, PositiveInt), read_decoding(args)
    with trained_model(args) as model:
        search = Fusion(model.config, model.data, args.layer or searched_layer(model.config), changes).search()
        error_files = ErrorFiles(model, args.dataset, args.output)
        errors = search_to_file(model, args.dataset, search, args.output, nbest, Display(), error_files)
    print(f"Wrote the hypotheses of {model} to {args.output}.")
    error_files.write()
    print_error_rates(errors)
