"""Progress and messages: a bar on a terminal, plain lines anywhere else."""

from __future__ import annotations

import datetime
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TextIO, TypeAlias

Advance: TypeAlias = Callable[[int, str], None]
"""Takes the sequences just done, and a note to show."""

_SECONDS_BETWEEN_LINES = 30.0


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class Display:
    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout

    def say(self, line: str) -> None:
        print(line, file=self._stream, flush=True)

    def warn(self, line: str) -> None:
        print(f"warning: {line}", file=sys.stderr, flush=True)

    def progress(self, title: str, total: int) -> AbstractContextManager[Advance]:
        is_terminal = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        return (self._bar if is_terminal else self._lines)(title, total)

    @contextmanager
    def _bar(self, title: str, total: int) -> Iterator[Advance]:
        from rich import progress  # here, because only a terminal needs it
        from rich.console import Console

        columns: list[str | progress.ProgressColumn] = [
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            "elapsed",
            progress.TimeRemainingColumn(),
            "remaining",
            progress.TextColumn("{task.fields[note]}", markup=False),
        ]
        with progress.Progress(
            *columns, console=Console(file=self._stream), transient=True, refresh_per_second=4
        ) as bar:
            task = bar.add_task(title, total=total, note="")
            yield lambda count, note: bar.update(task, advance=count, note=note)

    @contextmanager
    def _lines(self, title: str, total: int) -> Iterator[Advance]:
        start = shown = time.monotonic()
        done = 0

        def advance(count: int, note: str) -> None:
            nonlocal done, shown
            done, now = done + count, time.monotonic()
            if now - shown >= _SECONDS_BETWEEN_LINES:
                shown, left = now, (now - start) * (total - done) / max(done, 1)
                times = f"{clock(now - start)} elapsed, {clock(left)} remaining"
                self.say(f"{title}: {done / total:.0%}, {times}, {note}".rstrip(", "))

        yield advance
