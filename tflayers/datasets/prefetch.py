"""Preparing items in background threads while the consumer works."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

S = TypeVar("S")
T = TypeVar("T")

_JOIN_SECONDS = 5.0  # a producer that hangs, say on a lost mount, must not make Ctrl-C hang too


@dataclass(frozen=True)
class _End:
    error: BaseException | None = None


@contextmanager
def prefetched(
    items: Iterable[S], prepare: Callable[[S], T], *, depth: int = 4, max_threads: int = 1
) -> Iterator[Iterator[T]]:
    """Give an iterator over the prepared `items`, in their order. Threads work ahead until the block is left.

    One thread works up to `depth` items ahead. Each time the consumer has to wait, another joins, up to `max_threads`.
    Only `prepare` runs in several at once. An exception is raised in the consumer, after the items before it.
    """
    pool = _Pool(iter(items), prepare, depth, max_threads)
    try:
        pool.add_thread()
        yield pool.results()
    finally:
        pool.close()


class _Pool(Generic[S, T]):
    def __init__(self, items: Iterator[S], prepare: Callable[[S], T], depth: int, max_threads: int) -> None:
        self._items, self._prepare, self._max_threads = items, prepare, max_threads
        self._numbers, self._taking = itertools.count(), threading.Lock()
        self._ready: dict[int, T | _End] = {}
        self._arrival = threading.Condition()
        self._free_slots = threading.Semaphore(depth - 1)  # and one for each thread
        self._threads: list[threading.Thread] = []
        self._is_over = False

    def add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="tflayers-prefetch", daemon=True)
        self._free_slots.release()
        thread.start()
        self._threads.append(thread)

    def results(self) -> Iterator[T]:
        for number in itertools.count():
            with self._arrival:
                # The first item is always waited for.
                if number and number not in self._ready and len(self._threads) < self._max_threads:
                    self.add_thread()
                while number not in self._ready:
                    self._arrival.wait()
                result = self._ready.pop(number)
            if isinstance(result, _End):
                if result.error is not None:
                    raise result.error
                return
            self._free_slots.release()
            yield result

    def close(self) -> None:
        self._is_over, deadline = True, time.monotonic() + _JOIN_SECONDS
        self._free_slots.release(len(self._threads) + 1)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while self._free_slots.acquire() and not self._is_over:
            result: T | _End
            try:
                with self._taking:
                    number = next(self._numbers)
                    item = next(self._items, _End())
                result = item if isinstance(item, _End) else self._prepare(item)
            except BaseException as error:
                result = _End(error)
            with self._arrival:
                self._ready[number] = result
                self._arrival.notify()
            if isinstance(result, _End):
                return
        with self._taking:
            if isinstance(self._items, Generator):
                self._items.close()
