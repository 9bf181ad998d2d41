"""`tflayers search`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Collection

from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.cli.common import add_dataset, add_model, add_output, trained_model
from tflayers.cli.decoding_arguments import add_decoding, read_decoding
from tflayers.files import scratch_prefix
from tflayers.inference.error_files import ErrorFiles
from tflayers.inference.fusion import Fusion
from tflayers.inference.outputs import searched_layer
from tflayers.inference.search import print_error_rates, search_to_file
from tflayers.inference.tuning import Weights, WeightTuner, setting_line
from tflayers.options import PositiveInt, convert_option
from tflayers.reporting.display import Display
from tflayers.training.data_loader import DataLoader


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_dataset(parser)
    add_output(parser)
    parser.add_argument("--layer", metavar="NAME", help="default: the setting search_output_layer")
    parser.add_argument("--nbest", type=int, default=1, metavar="N", help="hypotheses to write for each sequence")
    parser.add_argument("--tune", action="store_true", help="first choose the weights by the word errors on dev")
    parser.add_argument(
        "--normalize",
        action="store_true",
        help="count word errors without case and punctuation, and with numbers as digits",
    )
    add_decoding(parser)


def run(args: Namespace) -> None:
    nbest, changes = convert_option("--nbest", args.nbest, PositiveInt), read_decoding(args)
    with trained_model(args) as model:
        error_files = ErrorFiles(model, args.dataset, args.output)
        fusion = Fusion(model.config, model.data, args.layer or searched_layer(model.config), changes)
        search = fusion.search(_tuned(args, model, fusion, changes) if args.tune else {})
        errors = search_to_file(
            model, args.dataset, search, args.output, nbest, Display(), error_files, normalize=args.normalize
        )
    print(f"Wrote the hypotheses of {model} to {args.output}.")
    error_files.write()
    print_error_rates(errors)
    if args.tune and args.dataset == "dev":
        print("The weights were chosen on this dataset, so expect more errors on others.")


def _tuned(args: Namespace, model: SelectedCheckpoint, fusion: Fusion, fixed: Collection[str]) -> Weights:
    tuner = WeightTuner(model, fusion, fixed, Display(), normalize=args.normalize)
    # An error in the other arguments should not cost the tuning.
    if args.dataset != "dev":
        DataLoader(model.config, args.dataset, fusion.search().ports, model.data, search=True)
    with scratch_prefix(args.output) as probe:
        open(probe, "wb").close()
    weights = tuner.run(load_network(model.config, model.checkpoint))
    line = setting_line(fusion.options, weights)
    print(*tuner.table(weights), "To keep the best weights, put this line into the config:", line, sep="\n", flush=True)
    return weights
