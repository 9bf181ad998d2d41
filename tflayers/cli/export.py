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
    parser.add_argument("--quantize", choices=["int8"], help="for ONNX and LiteRT: smaller and faster")
    parser.add_argument("--keep-float", action="append", metavar="LAYER", help="with --quantize; may be repeated")
    parser.add_argument(
        "--tolerance", type=float, metavar="POINTS", help="with --quantize: the dev error rate's rise (default: 0.5)"
    )


def run(args: Namespace) -> None:
    given = {
        name: vars(args)[name]
        for name in ("format", "search", "greedy", "streaming", "names", "quantize", "keep_float", "tolerance")
    }
    options = ExportOptions(layers=args.layer, **given)
    checked_format(args.output, options)
    with trained_model(args) as model:
        if args.search and model.config.settings.decoding.given():
            Display().warn("export --search holds the network's own search, without the setting 'decoding'.")
        exporter = Exporter(model.config, model.data, args.output, options)
        verdict = exporter.write(load_network(exporter.config, model.checkpoint))
    print(f"Exported {model} to {args.output}. {verdict}")
