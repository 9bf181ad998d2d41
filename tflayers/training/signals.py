"""The signals that stop a run, held back until a checkpoint can be taken. No TensorFlow."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

# SIGHUP comes when a terminal closes, and schedulers announce the time limit with SIGUSR1. Windows has neither.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]


class Terminated(SystemExit):
    """For the other signals what KeyboardInterrupt is for Ctrl-C."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = number


def stop_by(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(number)


@contextmanager
def handling(handler: Any) -> Iterator[None]:
    """Within it, `handler` gets `SIGNALS`. One that is ignored stays so, and only the main thread gets any."""
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {
        one: signal.signal(one, handler) for one in numbers if signal.getsignal(one) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


class StopRequest:
    """A signal handler that only takes a note. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.signal = 0
        self._interrupted = False

    def __call__(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.signal = self.signal or number

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that follows a checkpoint, and that the next run can repeat."""

        def stop(number: int, frame: object) -> None:
            self.signal = self.signal or number
            stop_by(number)

        with handling(stop):
            if self.signal:
                stop_by(self.signal)
            yield
