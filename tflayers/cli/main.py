"""Parses the command line, and turns errors into one message and a status."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from tflayers import __version__
from tflayers.cli import commands
from tflayers.config.loading import load_config
from tflayers.errors import Error
from tflayers.training.display import Display

_OVERRIDES = "Any setting of the config can be replaced with `++key value`, as in `++num_epochs 3`."


def train_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "tf-train", description="Train, or resume where the last run ended.", epilog=_OVERRIDES
    )
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(command=commands.train)
    return _run(parser, argv)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "tflayers", description="Check, score and export what tf-train trains.", epilog=_OVERRIDES
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[..., None], *, trained: bool = True) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, epilog=_OVERRIDES)
        sub.add_argument("config", metavar="CONFIG")
        if trained:
            sub.add_argument("--epoch", type=int, metavar="N", help="default: the best by dev score")
        sub.set_defaults(command=command)
        return sub

    add("check", commands.check, trained=False)
    evaluate, forward, export = (
        add("eval", commands.evaluate),
        add("forward", commands.forward),
        add("export", commands.export),
    )
    search = add("search", commands.search)
    for sub in (evaluate, forward, search):
        sub.add_argument("--dataset", default="dev", metavar="NAME", help="a dataset of the config (default: dev)")
    for sub in (forward, export, search):
        sub.add_argument("-o", "--output", required=True, metavar="OUT", help="the file to write")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--search", action="store_true", help="score the results of search, as by edit_distance")
    forward.add_argument("--layer", default="output", metavar="NAME", help="default: output")
    export.add_argument("--layer", action="append", metavar="NAME", help="may be repeated (default: output)")
    search.add_argument("--layer", metavar="NAME", help="default: the setting search_output_layer")
    search.add_argument("--nbest", type=int, default=1, metavar="N", help="hypotheses to write for each sequence")
    search.add_argument("--beam", type=int, metavar="N", help="the beam of CTC search (default: 8)")
    export.add_argument("--search", action="store_true", help="freeze the whole beam search")
    export.add_argument("--format", choices=["frozen"], default="frozen")
    return _run(parser, argv)


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    def command() -> None:
        rest, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
        args = parser.parse_args(rest)
        config = load_config(args.config, overrides)
        for message in config.warnings:
            Display().warn(message)
        if "output" in args:
            config.refuse_overwriting(args.output)
        args.command(config, args)

    return run_command(command)


def run_command(command: Callable[[], None]) -> int:
    """The exit status: 2 after an `Error`, which is printed without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # users' names may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: Display().warn(str(message))
            command()
            sys.stdout.flush()
    except Error as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Every finished epoch and file is kept.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `tflayers check CONFIG | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides, remaining = [], {}, iter(argv)
    for argument in remaining:
        if not argument.startswith("++"):
            rest.append(argument)
            continue
        key, equals, text = argument[2:].partition("=")
        if (value := text if equals else next(remaining, None)) is None or value.startswith("++"):
            raise Error(f"++{key} needs a value, as in ++num_epochs 3")
        overrides[key] = value[1:] if value.startswith("+-") else value
    return rest, overrides
