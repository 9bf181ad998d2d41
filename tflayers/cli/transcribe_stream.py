"""`tflayers transcribe --stream`: prints the words of audio that is still arriving."""

from __future__ import annotations

import io
import os
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from tflayers.cli.decoding_arguments import read_decoding
from tflayers.config.settings.decoding import flag
from tflayers.datasets.audio.audio_io import read_blocks, recorded_rate
from tflayers.datasets.audio.audio_pipe import open_pipe
from tflayers.datasets.audio.audio_stream import Samples
from tflayers.errors import Error, located
from tflayers.inference.transcription.live import DEFAULT_PAUSE, WordStream
from tflayers.inference.transcription.transcript import Word
from tflayers.options import Positive, PositiveInt, convert_option

_OWN_FLAGS = ("raw", "pause", "no_reset")


def add_stream_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("streaming", "Words are printed as they come, by a greedy search.")
    group.add_argument(
        "--stream", action="store_true", help="read one FILE as it arrives (default: -, the standard input)"
    )
    group.add_argument("--raw", type=int, metavar="RATE", help="it holds mono 16-bit samples without a header")
    pause = f"the silence after which a new line starts (default: {DEFAULT_PAUSE:g})"
    group.add_argument("--pause", type=float, metavar="SECONDS", help=pause)
    group.add_argument("--no-reset", action="store_true", help="a transducer remembers the words before a pause")


def check_stream_arguments(args: Namespace) -> None:
    def given(names: Iterable[str]) -> list[str]:
        return [flag(name) for name in names if vars(args)[name] is not None and vars(args)[name] is not False]

    if not args.stream:
        if flags := given(_OWN_FLAGS):
            raise Error(f"{flags[0]} is for a stream. Give --stream too.")
        if not args.files or "-" in args.files:
            raise Error("name at least one recording, or give --stream to read from a pipe.")
        return
    flags = given(["output", "language", "translate", "window"]) + list(map(flag, read_decoding(args)))
    if flags := flags + [f"--format {args.format}"] * (args.format not in (None, "text")):
        raise Error(f"--stream prints the text of a greedy search as it comes, so it cannot take {flags[0]}.")
    if len(args.files or ()) > 1:
        raise Error("--stream reads one recording. Name one, or none for the standard input.")
    if _source(args) == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise Error(
            "--stream reads audio from a pipe, as in: arecord -f S16_LE -r 16000 | tflayers transcribe MODEL --stream"
        )
    convert_option("--raw", args.raw, PositiveInt | None)
    convert_option("--pause", args.pause, Positive | None)


def _source(args: Namespace) -> str:
    return str(args.files[0]) if args.files else "-"


def print_stream(args: Namespace, stream_words: Callable[..., WordStream]) -> int:
    """Returns the exit status. After Ctrl-C or an error in the audio, the words so far are still printed."""
    source, lines = _source(args), _WordPrinter(pause := args.pause or DEFAULT_PAUSE)
    stream_words(sample_rate=None, pause=pause, reset=not args.no_reset)  # its errors should not wait for the audio
    with located("the standard input" if source == "-" else source), _audio(source, args.raw) as (rate, blocks, stop):
        stream = stream_words(sample_rate=rate, pause=pause, reset=not args.no_reset)
        try:
            for block in blocks:
                lines.write(stream.push(block), ends_line=stream.paused)
                if stop.is_set():
                    break
        except Error:
            if not stop.is_set():  # which may have cut a compressed frame
                raise
        finally:
            lines.write(stream.finish(), ends_line=True)
    return 130 if stop.is_set() else 0


@contextmanager
def _audio(source: str, raw_rate: int | None) -> Iterator[tuple[int, Iterator[Samples], threading.Event]]:
    """The sample rate, the samples, and whether Ctrl-C has ended them."""
    with ExitStack() as stack:
        try:
            pipe = stack.enter_context(
                open(sys.stdin.fileno() if source == "-" else source, "rb", closefd=source != "-")
            )
        except OSError as error:
            raise Error(f"it cannot be read ({error.strerror}).") from None
        if source != "-" and os.path.isfile(source) and not raw_rate:  # some containers cannot be read from the front
            rate, blocks = recorded_rate(source), read_blocks(source)
        else:
            rate, blocks = stack.enter_context(open_pipe(pipe, raw_rate))
        yield rate, blocks, stack.enter_context(_ending_on_interrupt(pipe))


@contextmanager
def _ending_on_interrupt(pipe: io.BufferedReader) -> Iterator[threading.Event]:
    """The first Ctrl-C ends the input, also within a read that waits. An exception could strike within a step."""
    stop = threading.Event()

    def end_input(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        stop.set()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), pipe.fileno())

    before = signal.signal(signal.SIGINT, end_input)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, before)


class _WordPrinter:
    def __init__(self, pause: float) -> None:
        self._pause = pause
        self._last: Word | None = None  # on the current line

    def write(self, words: Iterable[Word], *, ends_line: bool) -> None:
        text = ""
        for word in words:
            if self._last:
                text += "\n" if round(word.start - self._last.end, 3) >= self._pause else " "
            text, self._last = text + word.text, word
        if ends_line and self._last:
            text, self._last = f"{text}\n", None
        if text:
            print(text, end="", flush=True)
