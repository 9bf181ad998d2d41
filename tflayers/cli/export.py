"""`tflayers export`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.checkpoints.io import load_network
from tflayers.cli.common import add_model, add_output, trained_model
from tflayers.export.exporter import Exporter, ExportOptions, checked_format
from tflayers.export.formats import FORMATS
from tflayers.reporting.display import Display


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_output(parser)
    parser.add_argument("--format", choices=list(FORMATS), help="default: as OUT ends in .onnx or .tflite, or frozen")
    parser.add_argument("--layer", action="append", metavar="NAME", help="may be repeated (default: output)")
    parser.add_argument(
        "--search", action="store_true", help="freeze the whole beam search; with --streaming, a greedy one"
    )
    parser.add_argument("--greedy", action="store_true", help="with --search: the best path of CTC, in any format")
    parser.add_argument("--streaming", action="store_true", help="write one step of a stream, with its state")
    parser.add_argument("--names", choices=["tflayers", "returnn"], default="tflayers", help="how tensors are called")


def run(args: Namespace) -> None:
    given = {name: vars(args)[name] for name in ("format", "search", "greedy", "streaming", "names")}
    options = ExportOptions(layers=args.layer, **given)
    checked_format(args.output, options)
    with trained_model(args) as model:
        if args.search and model.config.settings.decoding.given():
            Display().warn("export --search holds the network's own search, without the setting 'decoding'.")
        exporter = Exporter(model.config, model.data, args.output, options)
        difference = exporter.write(load_network(exporter.config, model.checkpoint))
    print(
        f"Exported {model} to {args.output}. Loaded again, it equals the trained network on "
        f"{'dev' if exporter.samples else 'random'} sequences (largest difference {difference:.1e})."
    )
