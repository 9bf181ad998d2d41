"""`tflayers import`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tflayers.errors import Error
from tflayers.pretrained.cache import unused_note
from tflayers.pretrained.importing import import_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a name on the Hugging Face hub, or a folder with config.json")
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="the model folder to write")
    parser.add_argument("--revision", metavar="R", help="a branch, a tag or a commit on the hub (default: main)")
    ignore = "leave out this option of config.json; may be repeated"
    parser.add_argument("--ignore-option", action="append", default=[], metavar="OPTION", help=ignore)


def run(args: Namespace) -> None:
    if args.overrides:
        raise Error("++key is for a config. Import the model first, and then change its config.py.")
    if not args.output:
        raise Error("-o is empty. Name a folder.")
    unused = import_model(args.name, args.output, revision=args.revision, ignored_options=args.ignore_option)
    print(f"Wrote the model folder {args.output}.{unused_note(unused)}")
