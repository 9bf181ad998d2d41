"""Between lists of unpadded sequences and padded arrays. NumPy only, so that it can run in the background."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.datasets.arrays import ArraySequences, is_arrays
from tflayers.errors import Error, listing, show
from tflayers.layers.core.value import without
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import INT_TYPES, outer_order

Array: TypeAlias = NDArray[Any]
Seq: TypeAlias = Mapping[str, Any]
_FRAMES_A_BATCH = 20_000


@dataclass(frozen=True)
class Signature:
    """How an input or an output crosses the graph's border: batch first, time second, features last."""

    name: str
    shape: tuple[int | None, ...]  # without the batch
    dtype: str
    classes: int | None = None
    axes: tuple[int, ...] | None = None  # for an input whose arrays come in another order: how to transpose them
    default: Any = None  # for an input that a sequence may lack

    @classmethod
    def of(cls, name: str, data: Data, default: object = None) -> Signature:
        own, order = without(data.dims, batch_dim), without(outer_order(data), batch_dim)
        axes = None if own == order else tuple(map(own.index, order))
        classes = data.dim if data.sparse else None
        return cls(name, tuple(dim.dimension for dim in order), data.dtype, classes, axes, default)

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size is None]


@dataclass(frozen=True)
class Batch:
    """For each input in turn: its array, padded with zeros, and the lengths on each dynamic axis."""

    arrays: list[Array]
    size: int
    name_of: Callable[[int], str]


def _numbered(index: int, first: int = 0) -> str:
    return f"sequence {first + index}"


def check_sequences(seqs: object) -> Sequence[Seq]:
    if is_arrays(seqs):
        return ArraySequences(seqs)
    if not isinstance(seqs, Iterable) or isinstance(seqs, Mapping | str):
        raise Error(f'give an array, a list of arrays, or a list of dicts as in [{{"data": array}}], not {show(seqs)}')
    if is_arrays(seqs := list(seqs)):
        return ArraySequences(seqs)
    for index, seq in enumerate(seqs):
        if not isinstance(seq, Mapping):
            raise Error(f'sequence {index} must be a dict such as {{"data": array}}, not a {type(seq).__name__}')
    return seqs


def batches_of(inputs: Sequence[Signature], given: object) -> Iterator[Batch]:
    """A list of dicts is one batch. Arrays may be a whole dataset, so they are cut into batches that fit in memory."""
    seqs, start, widest = check_sequences(given), 0, 0
    for row, seq in enumerate(seqs if isinstance(seqs, ArraySequences) else ()):
        width = max((len(one) for one in seq.values() if isinstance(one, list | tuple) or np.ndim(one)), default=1)
        if row > start and (row + 1 - start) * max(widest, width) > _FRAMES_A_BATCH:
            yield make_batch(inputs, seqs[start:row], functools.partial(_numbered, first=start))
            start, widest = row, 0
        widest = max(widest, width)
    yield make_batch(inputs, seqs[start:], functools.partial(_numbered, first=start))


def make_batch(inputs: Sequence[Signature], seqs: Sequence[Seq], name_of: Callable[[int], str] = _numbered) -> Batch:
    arrays = []
    for signature in inputs:
        parts = []
        for index, seq in enumerate(seqs):
            try:
                parts.append(_checked(signature, seq))
            except Error as error:
                raise Error(f"{name_of(index)}: {error}") from None
        arrays += _padded(signature, parts, name_of)
    return Batch(arrays, len(seqs), name_of)


def _checked(signature: Signature, seq: Seq) -> Array:
    key, shape = signature.name, signature.shape
    if key not in seq and signature.default is None:
        raise Error(f"the key {key!r} is missing. It has {listing(seq) or 'none'}.")
    try:
        given = array = np.asarray(seq.get(key, signature.default))
    except ValueError:
        raise Error(f"{key!r} is not an array: its rows differ in length") from None
    if array.shape == (0,) and shape[:1] == (None,):  # an empty list knows neither its other axes nor its dtype
        return np.zeros([size or 0 for size in shape], signature.dtype)
    if signature.axes is not None and array.ndim == len(shape):
        array = array.transpose(signature.axes)
    if array.ndim != len(shape) or any(
        size is not None and size != got for size, got in zip(shape, array.shape, strict=True)
    ):
        declared = shape if signature.axes is None else tuple(shape[signature.axes.index(i)] for i in range(len(shape)))
        raise Error(f"{key!r} has the shape {given.shape}, but extern_data declares {declared}")
    kinds = {"f": "fiub", "c": "cfiub", "b": "biu"}.get(signature.dtype[0], "iub")
    if array.dtype.kind not in kinds and array.size:
        raise Error(f"{key!r} holds {array.dtype}, but extern_data declares {signature.dtype}")
    return array


def _padded(signature: Signature, parts: list[Array], name_of: Callable[[int], str]) -> list[Array]:
    dynamic = signature.dynamic_axes
    lengths = [np.array([part.shape[axis] for part in parts], np.int32) for axis in dynamic]
    widths = iter(int(sizes.max(initial=0)) for sizes in lengths)
    shape = [len(parts), *(next(widths) if size is None else size for size in signature.shape)]
    is_int = signature.dtype in INT_TYPES
    padded: Any = np.zeros(shape, np.int64 if is_int else signature.dtype)
    for row, part in enumerate(parts):
        padded[(row, *map(slice, part.shape))] = part
    if is_int and padded.size:
        # Checked before narrowing, which would wrap around.
        limits = np.iinfo(signature.dtype)
        low, high = (0, min(signature.classes - 1, limits.max)) if signature.classes else (limits.min, limits.max)
        if padded.min() < low or padded.max() > high:
            at = tuple(np.argwhere((padded < low) | (padded > high))[0])
            allowed = f"{signature.classes} classes" if signature.classes else signature.dtype
            raise Error(
                f"{name_of(int(at[0]))}: {signature.name!r} holds the label {padded[at]}, which is out of range: "
                f"extern_data declares {allowed}, from {low} to {high}"
            )
    return [padded.astype(signature.dtype, copy=False), *lengths]


def unpadded(outputs: Sequence[Signature], arrays: Sequence[Array], size: int) -> list[dict[str, Array]]:
    """The inverse of `make_batch`."""
    results: list[dict[str, Array]] = [{} for _ in range(size)]
    remaining = iter(arrays)
    for signature in outputs:
        padded: Any = next(remaining)
        lengths = [next(remaining).tolist() if width is None else [width] * size for width in signature.shape]
        for row, result in enumerate(results):
            result[signature.name] = np.array(padded[(row, *(slice(sizes[row]) for sizes in lengths))])
    return results
