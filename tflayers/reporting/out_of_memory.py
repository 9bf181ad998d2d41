"""Running out of memory ends in one message and leaves no temporary file. No TensorFlow.

It shows in three ways: as an exception, as a C++ exception that nothing catches, or as the system killing the process.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tflayers import files
from tflayers.errors import Error
from tflayers.reporting.watchdog import Watchdog, clean_up_and_say
from tflayers.runtime.batch import Batch

_WITHOUT_A_BATCH = "there is not enough memory. Give the command more, or use a smaller network or smaller batches."
_RESERVE_BYTES = 2**24


@dataclass
class _Guard:
    watchdog: Watchdog | None = None
    message: str = _WITHOUT_A_BATCH

    def tell_watchdog(self) -> None:
        if self.watchdog:
            self.watchdog.expect(self.message, files.unfinished())


_guards: list[_Guard] = []


def note_batches(batches: Sequence[Batch], *, training: bool = False) -> None:
    """Until the next call, a lack of memory is put down to these batches, each of which one device runs."""
    for guard in _guards:
        guard.message = _message(batches, training)
        guard.tell_watchdog()


def _message(batches: Sequence[Batch], training: bool) -> str:
    if not (batches := [batch for batch in batches if batch.size]):
        return _WITHOUT_A_BATCH
    if (largest := max(batches, key=lambda batch: batch.size)).size > 1:
        which = f"a batch of {largest.size:,} sequences, the first of which is {largest.name_of(0)}"
        return f"there is not enough memory for {which}. Lower batch_size."
    names = " or ".join(batch.name_of(0) for batch in batches)
    shorter = "Cut it with 'chunking', leave it out with 'max_seq_length'" if training else "Cut it into shorter ones"
    return (
        f"there is not enough memory for {names}, even in a batch of its own. {shorter}, or use a network that needs "
        "less, such as attention with a 'history'."
    )


@contextmanager
def reporting_lack_of_memory() -> Iterator[None]:
    """Turns running out of memory into an `Error`. Where none can be raised, it is printed as the process ends."""
    with ExitStack() as stack:
        if not _guards:
            _guards.append(guard := _Guard())
            stack.callback(_guards.clear)
            if sys.platform == "linux":  # elsewhere the system swaps rather than refuses or kills
                guard.watchdog = stack.enter_context(Watchdog())
                guard.tell_watchdog()
                stack.enter_context(files.observing_unfinished(guard.tell_watchdog))
                stack.enter_context(_instead_of_aborting(guard))
        guard = _guards[0]
        try:
            yield
        except Exception as error:
            # Without a batch, an Error knows better what was being done, such as which file was read.
            if not _is_lack_of_memory(error) or (isinstance(error, Error) and guard.message == _WITHOUT_A_BATCH):
                raise
            worded = Error(guard.message)
            for note in getattr(error, "__notes__", ()):
                worded.add_note(note)
            raise worded from error
        finally:
            note_batches([])


def _is_lack_of_memory(error: BaseException | None) -> bool:
    exhausted = getattr(getattr(sys.modules.get("tensorflow"), "errors", None), "ResourceExhaustedError", MemoryError)
    while error is not None:
        if isinstance(error, MemoryError | exhausted) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        error = error.__cause__
    return False


@contextmanager
def _instead_of_aborting(guard: _Guard) -> Iterator[None]:
    """TensorFlow's threads do not catch std::bad_alloc, which even its allocator throws. C++ then calls this."""
    try:
        library = ctypes.CDLL("libstdc++.so.6")
        set_terminate, current_type = library["_ZSt13set_terminatePFvvE"], library["__cxa_current_exception_type"]
        reserve = mmap.mmap(-1, _RESERVE_BYTES, mmap.MAP_PRIVATE)  # freed at the end, so that Python can still print
    except (OSError, AttributeError):
        library = None
    if library is None:
        yield
        return
    handler_type, only_one = ctypes.CFUNCTYPE(None), threading.Lock()
    set_terminate.argtypes, set_terminate.restype = [handler_type], handler_type
    current_type.restype = ctypes.POINTER(ctypes.c_char_p)  # a type_info holds a table of methods, then its name

    def terminate() -> None:
        if not (thrown := current_type()) or thrown[1] != b"St9bad_alloc":
            earlier()
        only_one.acquire()
        try:
            reserve.close()
            clean_up_and_say(guard.message, files.unfinished())
            if guard.watchdog:
                guard.watchdog.close()
        finally:
            os._exit(2)

    earlier = set_terminate(handler := handler_type(terminate))
    try:
        yield
    finally:
        set_terminate(earlier)
        reserve.close()
        del handler  # only now may it be freed
