"""Preparing items in a background thread while the consumer works."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_JOIN_SECONDS = 5.0  # a producer that hangs, say on a lost mount, must not make Ctrl-C hang too


@dataclass(frozen=True)
class _End:
    error: BaseException | None = None


@contextmanager
def prefetched(items: Iterable[T], depth: int = 4) -> Iterator[Iterator[T]]:
    """Give an iterator over `items`, which a thread produces up to `depth` ahead and until the block is left.

    An exception of the producer is raised in the consumer, after the items that came before it.
    """
    free_slots = threading.Semaphore(depth)
    ready: queue.SimpleQueue[T | _End] = queue.SimpleQueue()
    leaving = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put(item)
                free_slots.acquire()
                if leaving.is_set():
                    break
            if isinstance(items, Generator):
                items.close()
        except BaseException as error:
            ready.put(_End(error))
        else:
            ready.put(_End())

    def consume() -> Generator[T, None, None]:
        while not isinstance(item := ready.get(), _End):
            free_slots.release()
            yield item
        if item.error is not None:
            raise item.error

    free_slots.acquire()  # the slot of the first item
    thread = threading.Thread(target=produce, name="tflayers-prefetch", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        leaving.set()
        free_slots.release()
        thread.join(_JOIN_SECONDS)
