"""Tells an export that is wrong from one that only rounds in another way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tflayers.errors import Error
from tflayers.runtime.batch import Array
from tflayers.runtime.network import CompiledNetwork

Arrays: TypeAlias = Sequence[Mapping[str, Array]]  # for each sequence, by name

_RTOL, _ATOL = 1e-4, 1e-5
_LAST_BIT = 2.0**-23
_ROUNDINGS = 32  # an export rounds in each op, and the trial only once


def compare(net: CompiledNetwork, run: Callable[[Arrays], Arrays], seqs: Arrays, got: Arrays) -> float:
    """`run` gives the results of `net`, and `got` are the export's. Returns the largest difference."""
    want = run(seqs)
    for name in want[0]:
        if any(one[name].dtype.kind in "fc" and np.isnan(one[name]).any() for one in want):
            raise Error(f"the layer {name!r} gives NaN, so nothing was written. Check the checkpoint and the data.")
    if doubtful := [name for name in want[0] if not _close(name, got, want)]:
        again, shaken = run(seqs), _with_last_bits_changed(net, run, seqs)
        for name in doubtful:
            refusal = f"the layer {name!r} differs, so nothing was written."
            if not _close(name, again, want):
                raise Error(f"{refusal} It also differs from run to run. Does an eval draw random numbers?")
            if not _close(name, got, want, _ROUNDINGS * _largest(name, shaken, want)):
                raise Error(f"{refusal} Find the first layer that differs with --layer, or try another --format.")
    return max(_largest(name, got, want) for name in want[0])


def _close(name: str, got: Arrays, want: Arrays, slack: float = 0) -> bool:
    def close(a: Array, b: Array) -> bool:
        if a.shape != b.shape or b.dtype.kind not in "fc":
            return np.array_equal(a, b)
        return np.allclose(a, b, rtol=_RTOL, atol=_ATOL + slack)

    return all(close(a[name], b[name]) for a, b in zip(got, want, strict=True))


def _largest(name: str, got: Arrays, want: Arrays) -> float:
    largest = 0.0
    for a, b in ((a[name], b[name]) for a, b in zip(got, want, strict=True)):
        if a.shape == b.shape and b.dtype.kind in "fc":
            finite = np.isfinite(a) & np.isfinite(b)
            largest = max(largest, float(np.abs(a[finite].astype(np.complex128) - b[finite]).max(initial=0)))
    return largest


def _with_last_bits_changed(net: CompiledNetwork, run: Callable[[Arrays], Arrays], seqs: Arrays) -> Arrays:
    """Shows how much the network magnifies rounding, as the logarithm of a quiet frequency does."""
    rng, params = np.random.default_rng(0), net.param_views()

    def changed(x: Array) -> Array:
        if x.dtype.kind != "f":
            return x
        return np.asarray(x * (1 + _LAST_BIT * rng.integers(-1, 2, x.shape)), x.dtype)

    try:
        for name, x in params.items():  # one at a time, so that a large network is not copied again
            net.set_params({name: changed(x)})
        return run([{key: changed(x) for key, x in seq.items()} for seq in seqs])
    finally:
        for name, x in params.items():
            net.set_params({name: x})
