"""Parses the command line, and turns errors into one message and a status."""

from __future__ import annotations

import argparse
import errno
import importlib
import io
import sys
import warnings
from collections.abc import Callable, Sequence

from tflayers import __version__
from tflayers.errors import Error
from tflayers.lazy import without_collecting
from tflayers.reporting.display import Display, drop_output, print_if_possible

# Each is a module of this package, with the functions `add_arguments` and `run`. Only the one that runs is imported.
_COMMANDS = {
    "import": "Write a model folder from a pretrained model on the Hugging Face hub, or from a local copy.",
    "check": "Print every layer's dims, parameters and receptive field, or the errors.",
    "eval": "Print the scores and errors of a dataset.",
    "forward": "Write a layer's output for each sequence to an HDF file, or hand it to the config's forward_callback.",
    "search": "Write each sequence's best hypotheses, and print the error rates.",
    "transcribe": "Print the words of recordings of any length, as text, or with times as JSON, CTM or SRT.",
    "align": "Write each sequence's best CTC path through its target to an HDF file.",
    "export": "Write a model for inference, once it has been loaded again and compared with the trained network.",
    "save": "Write the trained network as a model folder, with any low-rank updates merged.",
    "inspect": "Print an exported model's inputs, outputs, dims and vocabularies, or a checkpoint's arrays.",
    "average": "Join the parameters of the best epochs into one checkpoint.",
    "report": "Write one HTML page with the learning curves and a drawing of the network.",
    "vocab": "Build a vocabulary of characters, words or SentencePiece units from a dataset.",
    "lm": "Estimate an n-gram language model from a dataset's text, and write it as an ARPA file.",
    "dump": "Write a whole dataset to an HDF file.",
    "profile": "Print the time and the memory that each layer takes in a training step.",
}


def train_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tf-train", description="Train, or resume where the last run ended.")
    return _run("train", parser, sys.argv[1:] if argv is None else argv)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("tflayers", description="Check, score and export what tf-train trains.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    return _run(name, argparse.ArgumentParser(f"tflayers {name}", description=_COMMANDS[name]), argv[1:])


def _run(name: str, parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    def run() -> int | None:
        with without_collecting():
            command = importlib.import_module(f"tflayers.cli.{name}")
        command.add_arguments(parser)
        rest, overrides = _split_overrides(argv)
        status: int | None = command.run(parser.parse_args(rest, argparse.Namespace(overrides=overrides)))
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
