"""Progress and messages: a bar on a terminal, plain lines anywhere else, and a copy in the files of `log`."""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO, TypeAlias, cast

from tflayers.errors import Error

Report: TypeAlias = Callable[[float | None, str], None]
"""Takes the fraction done so far, or None if that is unknown, and a note to show."""

_SECONDS_BETWEEN_LINES = 30.0
_SECONDS_TO_FIRST_LINE = 10.0
_logs: list[TextIO] = []


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e9))))


@contextmanager
def logging_to(paths: Iterable[str]) -> Iterator[None]:
    """Within it, every display also appends its lines to these files."""
    before = len(_logs)
    try:
        for path in paths:
            try:
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                _logs.append(open(path, "a", encoding="utf-8", errors="backslashreplace"))  # noqa: SIM115
            except OSError as error:
                raise Error(f"setting 'log': {path} cannot be written: {error.strerror}") from None
        yield
    except Error as error:
        _log(f"error: {error}")
        raise
    finally:
        while len(_logs) > before:
            with contextlib.suppress(OSError):
                _logs.pop().close()


def _log(line: str) -> None:
    for file in _logs:
        with contextlib.suppress(OSError):  # a full disk is reported by the next checkpoint
            print(line, file=file, flush=True)


def print_if_possible(line: str, stream: TextIO) -> None:
    """A job's output often goes to a file. If its disk is full, that must not cost the steps since the checkpoint."""
    try:
        print(line, file=stream, flush=True)
    except BrokenPipeError:
        raise
    except OSError:
        pass


@contextmanager
def surviving_lost_output(is_stopping: Callable[[], bool]) -> Iterator[None]:
    """Within it, a closed terminal fails nobody's `print`, so the run gets to its checkpoint.

    A closed pipe, as in `tf-train CONFIG | head`, still ends the run unless that is stopping anyway.
    """
    out, err = (stream and _SurvivingStream(stream, is_stopping) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(cast(TextIO, out)), contextlib.redirect_stderr(cast(TextIO, err)):
        yield


class _SurvivingStream:
    def __init__(self, stream: TextIO, is_stopping: Callable[[], bool]) -> None:
        self._stream, self._is_stopping = stream, is_stopping

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping_if_lost():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping_if_lost():
            self._stream.flush()

    @contextmanager
    def _dropping_if_lost(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno != errno.EIO and not (error.errno == errno.EPIPE and self._is_stopping()):
                raise
            drop_output(self._stream)


def drop_output(stream: TextIO) -> None:
    """Python would otherwise write what is pending again as it exits, and then change the exit status."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


class _Times:
    """The pace is measured from the first report, which may follow tracing or begin in the middle of an epoch."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._first: tuple[float, float] | None = None

    def spell(self, fraction: float | None) -> str:
        now = time.monotonic()
        if fraction is None:
            return f"{clock(now - self._start)} elapsed"
        since, base = self._first = self._first or (now, fraction)
        if fraction >= 1:
            left = clock(0)
        else:
            left = clock((now - since) * (1 - fraction) / (fraction - base)) if fraction > base else "-:--:--"
        return f"{clock(now - self._start)} elapsed, {left} remaining"


class Display:
    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream

    @property
    def _out(self) -> TextIO:
        return self._stream or sys.stdout  # looked up late, because a bar redirects it to print above itself

    def say(self, line: str) -> None:
        _log(line)
        print_if_possible(line, self._out)

    def warn(self, line: str) -> None:
        _log(f"warning: {line}")
        print_if_possible(f"warning: {line}", sys.stderr)

    @contextmanager
    def fractions(self, title: str) -> Iterator[Report]:
        is_terminal = self._out.isatty() and os.environ.get("TERM") != "dumb"
        times, due = _Times(), time.monotonic() + min(_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES)

        def report(fraction: float | None, note: str) -> None:
            nonlocal due
            if fraction is not None:
                fraction = min(fraction, 1.0) if fraction > 0 else 0.0
            text = f"{times.spell(fraction)}, {note}".rstrip(", ")
            if draw:
                draw(fraction, text)
            if (now := time.monotonic()) >= due:
                due = now + _SECONDS_BETWEEN_LINES
                (_log if draw else self.say)(f"{title}: {'' if fraction is None else f'{fraction:.0%}, '}{text}")

        with self._bar(title) if is_terminal else contextlib.nullcontext() as draw:
            yield report

    @contextmanager
    def _bar(self, title: str) -> Iterator[Report]:
        from rich import progress  # here, because only a terminal needs it
        from rich.console import Console
        from rich.table import Column

        columns = [
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=12),
            progress.TaskProgressColumn(),
            # On a narrow terminal the note is cut, and the times before it stay.
            progress.TextColumn("{task.fields[text]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        ]
        console = Console(file=self._out)
        with progress.Progress(
            *columns,
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        ) as bar:
            task = bar.add_task(title, total=None, text="starting")  # without a total the bar pulses
            yield lambda done, text: bar.update(task, total=None if done is None else 1.0, completed=done, text=text)
