"""The hardware, and what it can do at best."""

from __future__ import annotations

import platform
import resource
import sys
import time
from pathlib import Path

import numpy as np

from tflayers.lazy import core_count

_EXTENSIONS = {"avx2": "AVX2", "avx512f": "AVX-512", "amx_tile": "AMX"}


def describe() -> str:
    info = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in (info.read_text().splitlines() if info.exists() else []))
    facts = {key.strip(): value.strip() for key, _, value in lines}
    extensions = [name for flag, name in _EXTENSIONS.items() if flag in facts.get("flags", "").split()]
    details = ", ".join([platform.machine(), *extensions])
    return f"{core_count()} cores of {facts.get('model name') or platform.processor()} ({details})"


def peak_memory() -> int:
    """Of this process so far, in bytes."""
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's memory too
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def product_rate(runs: int = 20, size: int = 2048) -> float:
    """The best FLOP/s of NumPy's float32 multiplication of two large matrices."""
    a, b, out = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        np.matmul(a, b, out=out)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
