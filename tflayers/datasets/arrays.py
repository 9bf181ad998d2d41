"""Data as Keras takes it: an array `X`, or a pair `(X, y)`, whose first axis counts the sequences."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, overload

import numpy as np

from tflayers.datasets.base import Array
from tflayers.errors import Error, show

_KEYS = ("data", "classes")
_NO_DATA = ("seq_tag", "complete_frac")


class ArraySequences(Sequence[dict[str, Any]]):
    """The rows of `X` and `y` as dicts with the keys "data" and "classes". Either may be a dict of arrays by key."""

    def __init__(self, given: Any) -> None:
        self._columns: dict[str, Any] = {}
        for key, part in zip(_KEYS, given if _is_pair(given) else [given], strict=False):
            for name, column in part.items() if isinstance(part, Mapping) else [(key, part)]:
                self._columns[name] = column if isinstance(column, list | tuple) else np.asarray(column)
                if not isinstance(column, list | tuple) and not self._columns[name].ndim:
                    raise Error(f"{name!r} must be an array or a list with a row for each sequence, not {show(column)}")
        if len(set(counts := [len(column) for column in self._columns.values()])) != 1:
            raise Error(
                f"X and y need a row for each sequence, but have {dict(zip(self._columns, counts, strict=True))}"
            )

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        return {key: column[index] for key, column in self._columns.items()}


def _is_pair(given: object) -> bool:
    """A tuple of two dicts is two sequences if they share a key."""
    if not isinstance(given, tuple) or len(given) != 2:
        return False
    return not all(isinstance(part, Mapping) for part in given) or given[0].keys().isdisjoint(given[1])


def is_arrays(given: Any) -> bool:
    if _is_pair(given):
        return not any(isinstance(part, str | bytes) for part in given)
    if isinstance(given, list):
        return bool(given) and (isinstance(given[0], list | Number) or hasattr(given[0], "__array__"))
    return hasattr(given, "__array__")


def in_memory(dataset: Any) -> Sequence[Mapping[str, Any]] | None:
    """The sequences of a dataset that is given as arrays or as a list of dicts."""
    dataset = dataset.get("source") if isinstance(dataset, Mapping) else dataset
    if is_arrays(dataset):
        return ArraySequences(dataset)
    is_list = isinstance(dataset, list | tuple) and all(isinstance(seq, Mapping) for seq in dataset)
    return dataset if is_list else None


def infer_extern_data(datasets: Iterable[Sequence[Mapping[str, Any]]]) -> dict[str, dict[str, Any]]:
    """The first sequence tells the keys. Whole numbers are class indices, unless each frame has several."""
    seqs = [seq for dataset in datasets for seq in dataset]
    keys = [key for key in (seqs[0] if seqs else ()) if key not in _NO_DATA]
    columns = {key: [_as_array(key, seq[key]) for seq in seqs if key in seq] for key in keys}
    frames = (
        [len(x) for x in columns["data"]] if "data" in columns and _shape(columns["data"], [])[:1] == [None] else []
    )
    return {key: _entry(key, column, frames) for key, column in columns.items()}


def _as_array(key: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Error(f"{key!r} is not a rectangular array: {show(value)}") from None
    if array.dtype.kind not in "biuf":
        raise Error(f"{key!r} holds {show(value)}. Give numbers, or extern_data with a 'vocab' for this key.")
    return array


def _is_labels(column: Sequence[Array]) -> bool:
    return all(x.dtype.kind in "biu" and x.ndim < 2 for x in column if x.size)


def _shape(column: Sequence[Array], frames: Sequence[int]) -> list[int | None]:
    """The first axis is time, except in vectors of floats of one size that do not go with the input's frames."""
    filled = [x for x in column if x.size] or column
    sizes = [set(axis) for axis in zip(*(x.shape for x in filled), strict=False)]
    shape = [axis.pop() if len(axis) == 1 else None for axis in sizes]
    if shape and (len(shape) > 1 or _is_labels(column) or [len(x) for x in column if x.ndim] == frames):
        shape[0] = None
    return shape


def _entry(key: str, column: Sequence[Array], frames: Sequence[int]) -> dict[str, Any]:
    shape = tuple(_shape(column, frames))
    if not _is_labels(column):
        return {"dim": shape[1]} if len(shape) == 2 and shape[1] else {"shape": shape}
    if (least := min((x.min() for x in column if x.size), default=0)) < 0:
        raise Error(f"{key!r} holds the whole number {least}, which is no class index. Give floats, or extern_data.")
    classes = max(max((int(x.max()) for x in column if x.size), default=0) + 1, 2)
    return {"dim": classes, "sparse": True} | ({} if shape else {"shape": ()})
