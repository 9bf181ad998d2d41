"""A helper process that outlives a kill by Linux's OOM killer, to print an error and remove temporary files."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Self

from tflayers import files

_COUNTERS = "/proc/vmstat"
_SECONDS_BETWEEN_COUNTS = 1.0


class Watchdog:
    """Until this process dies, it is only a shell that waits for a pipe to close."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._counted_at, self._kills = time.monotonic(), _kills(_COUNTERS)
        self._note = -1  # an in-memory file that tells the watchdog what to print and to remove

    def __enter__(self) -> Self:
        with contextlib.suppress(OSError, AttributeError):  # the work does not depend on it
            self._note = os.memfd_create("tflayers-watchdog")
            after = [sys.executable, "-P", "-m", __name__, str(self._note), _COUNTERS]
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", 'read _; exec "$@"', "tflayers-watchdog", *after],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[self._note],
                start_new_session=True,  # out of the reach of Ctrl-C
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            os.register_at_fork(after_in_child=self._leave)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()
        self._leave()

    def _leave(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()
        if self._note >= 0:
            os.close(self._note)
            self._note = -1

    def expect(self, message: str, unfinished: Sequence[str]) -> None:
        """Sets what the watchdog prints and removes if the process is killed from now on."""
        if (now := time.monotonic()) > self._counted_at + _SECONDS_BETWEEN_COUNTS:
            self._counted_at, self._kills = now, _kills(_COUNTERS)
        if self._process:
            with contextlib.suppress(OSError):
                os.pwrite(self._note, f"{json.dumps([self._kills, message, unfinished])}\n".encode(), 0)


def _kills(counters: str) -> int:
    """How many processes the system has killed for their memory, also at the limit of a container or a Slurm job."""
    with contextlib.suppress(OSError), open(counters, encoding="ascii") as lines:
        return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)
    return 0


def clean_up_and_say(message: str, unfinished: Sequence[str]) -> None:
    for prefix in unfinished:
        with contextlib.suppress(OSError):
            files.remove_unfinished(prefix)
    with contextlib.suppress(OSError):
        os.write(2, f"error: {message}\n".encode(errors="backslashreplace"))


def _after_death(note: int, counters: str) -> None:
    with open(note, "rb") as file, contextlib.suppress(ValueError):
        kills, message, unfinished = json.loads(file.readline())
        if _kills(counters) > kills:
            clean_up_and_say(f"the system has killed the process: {message}", unfinished)


if __name__ == "__main__":
    _after_death(int(sys.argv[1]), sys.argv[2])
