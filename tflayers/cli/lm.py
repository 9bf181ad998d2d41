"""`tflayers lm`."""

from __future__ import annotations

import unicodedata
from argparse import ArgumentParser, Namespace

from tflayers.cli.common import add_output
from tflayers.cli.vocab import add_text_source, text_source
from tflayers.datasets.vocab_building import dataset_texts
from tflayers.decoding.kneser_ney import KneserNey
from tflayers.errors import Error

_HIGHEST_ORDER = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_text_source(parser)
    add_output(parser)
    parser.add_argument("--order", type=int, default=3, metavar="N", help="the longest n-grams (default: 3)")
    parser.add_argument("--units", choices=("words", "characters"), default="words", help="default: words")


def run(args: Namespace) -> None:
    if not 1 <= args.order <= _HIGHEST_ORDER:
        raise Error(f"--order must be from 1 to {_HIGHEST_ORDER}, not {args.order}.")
    if not args.output.endswith((".arpa", ".arpa.gz")):
        raise Error(f"the output is an ARPA file, so its name must end in .arpa or .arpa.gz, unlike {args.output}.")
    with text_source(args) as dataset:
        model = KneserNey((_tokens(text, args.units) for text in dataset_texts(dataset)), args.order)
    model.write(args.output)
    sizes = ", ".join(f"{size:,} {order}-grams" for order, size in enumerate(model.sizes, 1))
    print(f"Wrote {sizes} to {args.output}.")


def _tokens(text: str, units: str) -> list[str]:
    words = unicodedata.normalize("NFC", text).split()
    return words if units == "words" else ["<space>" if letter == " " else letter for letter in " ".join(words)]
