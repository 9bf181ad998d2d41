"""Parses the command line, and turns errors into one message and a status."""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tflayers import __version__
from tflayers.errors import Error
from tflayers.lazy import without_collecting
from tflayers.training.cluster import find_cluster
from tflayers.training.display import Display, drop_output, print_if_possible

_OVERRIDES = "Any setting of the config can be replaced with `++key value`, as in `++num_epochs 3`."

# A command's module is imported after the config is checked, so that mistakes do not wait for it.
_COMMANDS = {
    "check": ("check:check", "Print every layer's dims, parameters and receptive field, or the mistakes."),
    "profile": ("profile:profile", "Print the time and the memory that each layer takes in a training step."),
    "eval": ("commands:evaluate", "Print the scores and errors of a dataset."),
    "forward": (
        "commands:forward",
        "Write a layer's output for each sequence to an HDF file, or hand it to the config's forward_callback.",
    ),
    "search": ("commands:search", "Write each sequence's best hypotheses, and print the error rates."),
    "align": ("commands:align", "Write each sequence's best CTC path through its target to an HDF file."),
    "dump": ("commands:dump", "Write a whole dataset to an HDF file."),
    "average": ("commands:average", "Join the parameters of the best epochs into one checkpoint."),
    "report": ("commands:report", "Write one HTML page with the learning curves and a drawing of the network."),
    "export": (
        "exporting:export",
        "Write a model for inference, once it has been loaded again and compared with the trained network.",
    ),
    "inspect": (
        "exporting:inspect",
        "Print what an exported model says of itself: its inputs, outputs, dims and vocabularies.",
    ),
}


def train_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "tf-train", description="Train, or resume where the last run ended.", epilog=_OVERRIDES
    )
    _add_config(parser)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--workers", type=int, metavar="N", help="train in N processes on this host")
    parser.add_argument("--task", help="train, eval, forward or search (default: the setting task)")
    parser.set_defaults(command="tasks:run_task")
    return _run(parser, argv)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "tflayers", description="Check, score and export what tf-train trains.", epilog=_OVERRIDES
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, *, trained: bool = True) -> argparse.ArgumentParser:
        command, summary = _COMMANDS[name]
        sub = subparsers.add_parser(name, help=summary, description=summary, epilog=_OVERRIDES)
        _add_config(sub)
        if trained:
            sub.add_argument("--epoch", type=int, metavar="N", help="default: the best by dev score")
            sub.add_argument("--checkpoint", metavar="PREFIX", help="any other checkpoint, such as an average")
        sub.set_defaults(command=command)
        return sub

    check = add("check", trained=False)
    evaluate, forward = add("eval"), add("forward")
    search, align, export = add("search"), add("align"), add("export")
    average, report = add("average", trained=False), add("report", trained=False)
    dump, profile = add("dump", trained=False), add("profile", trained=False)
    for sub, default in ((evaluate, "dev"), (forward, "dev"), (search, "dev"), (align, "dev"), (dump, "train")):
        sub.add_argument("--dataset", default=default, metavar="NAME", help=f"one of the config (default: {default})")
    for sub in (forward, export, search, align, report, dump):
        sub.add_argument("-o", "--output", required=sub is not forward, metavar="OUT", help="the file to write")
    check.add_argument("--dict", action="store_true", help="print the network as Python instead")
    check.add_argument("--epoch", type=int, metavar="N", help="show that epoch's network")
    profile.add_argument("--epoch", type=int, metavar="N", help="take that epoch's network")
    profile.add_argument("--forward", action="store_true", help="time inference instead of a training step")
    profile.add_argument("--ops", action="store_true", help="a line for each kind of TensorFlow op, not for each layer")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--search", action="store_true", help="score the results of search, as by edit_distance")
    forward.add_argument("--layer", action="append", metavar="NAME", help="default: output")
    search.add_argument("--layer", metavar="NAME", help="default: the setting search_output_layer")
    search.add_argument("--nbest", type=int, default=1, metavar="N", help="hypotheses to write for each sequence")
    search.add_argument("--beam", type=int, metavar="N", help="the beam of CTC search (default: 8)")
    align.add_argument("--layer", metavar="NAME", help="default: the one with the loss ctc")
    export.add_argument("--layer", action="append", metavar="NAME", help="may be repeated (default: output)")
    export.add_argument("--search", action="store_true", help="freeze the whole beam search")
    export.add_argument("--streaming", action="store_true", help="write one step of a stream, with its state")
    export.add_argument("--format", choices=["frozen", "saved-model", "litert", "onnx"], default="frozen")
    export.add_argument("--greedy", action="store_true", help="with --search: the best path of CTC, in any format")
    export.add_argument("--names", choices=["tflayers", "returnn"], default="tflayers", help="how tensors are called")
    inspect = subparsers.add_parser("inspect", help=_COMMANDS["inspect"][1], description=_COMMANDS["inspect"][1])
    inspect.add_argument("file", metavar="FILE", help="from `tflayers export`, in any format")
    inspect.add_argument("--json", action="store_true", help="print it whole, as one JSON object")
    inspect.set_defaults(command=_COMMANDS["inspect"][0])
    average.add_argument("-o", "--output", dest="prefix", required=True, metavar="PREFIX", help="the new checkpoint")
    which = average.add_mutually_exclusive_group()
    which.add_argument("--best", type=int, metavar="N", help="by dev score (default: up to 4)")
    which.add_argument("--epochs", type=_epochs, nargs="+", metavar="N", help="as in 3 5 8, or 3,5,8, or 6-9")
    return _run(parser, argv)


def _resolved(name: str) -> Any:
    return pkgutil.resolve_name(f"tflayers.cli.{name}")


def _reporting_lack_of_memory() -> contextlib.AbstractContextManager[None]:
    from tflayers.training.out_of_memory import reporting_lack_of_memory  # here, because `check` need not wait for it

    return reporting_lack_of_memory()


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="+", metavar="CONFIG", help="several run one after the other")


def _epochs(text: str) -> list[int]:
    spans = [re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part.strip()) for part in text.strip(",").split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise argparse.ArgumentTypeError(f"{text!r} names no epochs. Write them as in 3 5 8, or 3,5,8, or 6-9.")
    return [epoch for one in ranges for epoch in one]


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    def run() -> int | None:
        rest, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
        args = parser.parse_args(rest)
        if args.command == "exporting:inspect":
            if overrides:
                raise Error(f"inspect reads no config, so it has no use for ++{next(iter(overrides))}")
            _resolved(args.command)(args)
            return None
        overrides |= {"task": args.task} if getattr(args, "task", None) else {}
        args.for_workers = [*(f"++{key}={text}" for key, text in overrides.items()), "--", *args.config]
        with without_collecting():
            from tflayers.config.loading import load_config

            further = _resolved("check:add_mistakes_of_a_run") if args.command == "check:check" else None
            data_only = args.command == "commands:dump"
            config = load_config(args.config, overrides, data_only=data_only, further_checks=further)
        if getattr(args, "workers", None) in (None, 1):  # otherwise the first worker says them
            is_silent = args.command == "tasks:run_task" and find_cluster(os.environ).worker
            for message in () if is_silent else config.warnings:
                Display().warn(message)
        command = _resolved(args.command)
        with config.active(), without_collecting() if further else _reporting_lack_of_memory():
            if getattr(args, "output", None) is not None:
                from tflayers.training.protected_files import refuse_overwriting

                refuse_overwriting(config, args.output, getattr(args, "checkpoint", None))
            status: int | None = command(config, args)
        return status

    return run_command(run)


def run_command(command: Callable[[], int | None]) -> int:
    """The exit status: 2 after an `Error`, which is printed without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # users' names may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: Display().warn(str(message))
            status = command()
            sys.stdout.flush()
    except Error as error:
        print_if_possible("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]), sys.stderr)
        return 2
    except MemoryError:
        print_if_possible("error: there is not enough memory.", sys.stderr)
        return 2
    except KeyboardInterrupt:
        print_if_possible("Interrupted. Every finished epoch and file is kept.", sys.stderr)
        return 130
    except BrokenPipeError:  # as in `tflayers check CONFIG | head`
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print_if_possible(f"error: {error.filename or 'the output'} cannot be written: {error.strerror}", sys.stderr)
        return 2
    finally:
        _drop_what_cannot_be_written()
    return status or 0


def _drop_what_cannot_be_written() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            drop_output(stream)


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
