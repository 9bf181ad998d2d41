"""Tries a formula on made-up sequences, for the few whose ops do not show whether they mix sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import INT_TYPES
from tflayers.tensor.dim import evaluate, leaves

_ROWS = 8
_LENGTHS = (24, 480)  # the second is for a formula that needs more frames than the first
_LAST_STEP = 1e7

Run = Callable[[Sequence[NDArray[Any]], Callable[[Dim], int], int, tuple[int, int]], NDArray[Any]]
"""Takes the sources, a function that gives all sequences' length on a dim, their number, and the seed and step."""


def mixes_in_trials(run: Run, sources: Sequence[Data], out: Data, *, seeded: bool) -> bool | None:
    """Whether new values in some sequences change the results of others. None if the trials cannot tell."""
    # Each thread has its own default graph, so a new one runs eagerly while this one traces.
    with ThreadPoolExecutor(1) as thread:
        for length in _LENGTHS:
            if (answer := thread.submit(_tried, run, sources, out, length, 32 if seeded else 3).result()) is not None:
                return answer
    return None


def _tried(run: Run, sources: Sequence[Data], out: Data, length: int, trials: int) -> bool | None:
    rng, is_telling = np.random.default_rng(0), False

    def size(dim: Dim) -> int:
        return _ROWS if dim == batch_dim else int(evaluate(dim, dict.fromkeys(leaves(dim), length)))

    def drawn(data: Data) -> NDArray[Any]:
        shape = list(map(size, data.dims))
        if data.dtype == "string":
            return np.asarray(rng.integers(0, 10, shape).astype(bytes), object)
        if data.dtype in INT_TYPES or data.dtype == "bool":
            return np.asarray(rng.integers(0, data.dim if data.sparse and data.dim else 2, shape), data.dtype)
        return np.asarray(rng.uniform(0.1, 1, shape), data.dtype)  # positive, in case it takes a logarithm

    def with_others(data: Data, x: NDArray[Any], kept: NDArray[Any]) -> NDArray[Any]:
        if batch_dim not in data.dims:
            return x
        is_kept = np.isin(np.arange(_ROWS), kept).reshape([-1 if dim == batch_dim else 1 for dim in data.dims])
        return np.where(is_kept, x, drawn(data))

    def result(arrays: Sequence[NDArray[Any]], seed: tuple[int, int], rows: NDArray[Any]) -> NDArray[Any]:
        return np.take(run(arrays, size, _ROWS, seed), rows, out.dims.index(batch_dim), mode="clip")

    # Mixing may start late in training, or happen only now and then.
    for trial, step in enumerate(np.geomspace(1, _LAST_STEP, trials).astype(int).tolist()):
        arrays, kept, seed = list(map(drawn, sources)), rng.permutation(_ROWS)[: _ROWS // 2], (trial, step)
        try:
            first = result(arrays, seed, kept)
            second = result([with_others(data, x, kept) for data, x in zip(sources, arrays, strict=True)], seed, kept)
            if not _same(first, second):
                return True if _same(first, result(arrays, seed, kept)) else None
        except (tf.errors.OpError, IndexError):
            return None
        is_telling |= first.dtype == object or bool(np.isfinite(first).any())
    return False if is_telling else None


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a.dtype == object:  # strings
        return np.array_equal(a, b)
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
