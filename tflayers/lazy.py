"""TensorFlow, imported on first use and without its start-up noise."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["tf"]


@contextmanager
def stderr_muted() -> Iterator[None]:
    # Some notices come from C++ before its log level is read, so only the file descriptor can stop them.
    try:
        saved = os.dup(2)
    except OSError:
        yield
        return
    try:
        sys.stderr.flush()
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Importing, planning and tracing make many objects and little garbage, so looking for that only delays them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _has_avx2_only() -> bool:
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as info:
            flags = next((line.split() for line in info if line.startswith("flags")), [])
    except OSError:
        return False
    return "avx2" in flags and "avx512f" not in flags


def set_tensorflow_defaults() -> None:
    """What TensorFlow reads as it loads. Set TF_CPP_MIN_LOG_LEVEL=0 to see its log."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if _has_avx2_only():
        # There oneDNN gains nothing, and runs a conv on a batch of one in reference code, hundreds of times slower.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def import_tensorflow() -> ModuleType:
    if "tensorflow" in sys.modules:
        return importlib.import_module("tensorflow")
    set_tensorflow_defaults()
    with nullcontext() if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0" else stderr_muted():
        return importlib.import_module("tensorflow")


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that inspect module globals must not trigger the import
            raise AttributeError(name)
        value = getattr(import_tensorflow(), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()
