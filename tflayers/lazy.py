"""TensorFlow, imported on first use and without its start-up messages."""

from __future__ import annotations

import functools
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


@functools.cache
def _processor_flags() -> list[str]:
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as info:
            return next((line.split() for line in info if line.startswith("flags")), [])
    except OSError:
        return []


def _has_avx2_only() -> bool:
    return "avx2" in _processor_flags() and "avx512f" not in _processor_flags()


def own_cores() -> list[int]:
    """The cores that this process may use. TensorFlow starts a thread for each."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def core_count() -> int:
    return len(own_cores())


def given_threads() -> int | None:
    """The threads of an op, if the user has told TensorFlow a number."""
    given = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    return tf.config.threading.get_intra_op_parallelism_threads() or (int(given) if given.isdecimal() else 0) or None


def has_fast_onednn() -> bool:
    """Whether TensorFlow runs oneDNN's kernels for AVX-512. Left to itself, it does where there is VNNI."""
    chosen = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1" if "avx512_vnni" in _processor_flags() else "0")
    return chosen.lower() in ("1", "true") and "avx512f" in _processor_flags()


def set_tensorflow_defaults() -> None:
    """What TensorFlow reads as it loads. Set TF_CPP_MIN_LOG_LEVEL=0 to see its log."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Lets a session have its own number of threads, as a frozen graph wants. Else the first one decides for all.
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
    # Keeps freed tensors' memory, which the system would otherwise take back and clear again in every step.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**26))  # in effect none; its own limit is 64 GB
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # else a process takes all memory of every GPU
    if _has_avx2_only():
        # There oneDNN gains nothing, and runs a conv on a batch of one in reference code, hundreds of times slower.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def import_tensorflow() -> ModuleType:
    if "tensorflow" in sys.modules:
        return importlib.import_module("tensorflow")
    set_tensorflow_defaults()
    with nullcontext() if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "0" else stderr_muted():
        return importlib.import_module("tensorflow")


class LazyTensorFlow:
    import_name = "tensorflow"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that inspect module globals must not trigger the import
            raise AttributeError(name)
        value = getattr(import_tensorflow(), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = LazyTensorFlow()
