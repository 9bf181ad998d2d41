"""The writer of HDF files, with RETURNN's call convention."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence, Sized
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tflayers.datasets.base import Array, KeyInfo
from tflayers.datasets.hdf.insert_batch import by_key, check_unpadded, conform, join_extra, join_inputs, texts
from tflayers.datasets.hdf.output_file import HDFOutput, Joined
from tflayers.datasets.options import PathName
from tflayers.errors import Error, listing, located, show, suggest
from tflayers.options import Count, PositiveInt, convert_option


class SimpleHDFWriter:
    """Writes batches of sequences to a file that `HDFDataset` reads, ours or RETURNN's.

    `dim` is the number of features or classes, or None if there are neither. `ndim` counts a sequence's axes: by
    default 2, or 1 without `dim`; labels need `ndim=1`. `extra_type` maps further keys to `(dim, ndim, dtype)`;
    a key without an entry is typed by its first batch. `labels` and `extra_labels` name the classes.

    The file appears, or replaces an older one, only at `close`. If a `with` block ends in an exception, or the writer
    is never closed, the sequences so far go to `<filename>.partial` instead.
    """

    def __init__(
        self,
        filename: PathName,
        dim: int | None,
        labels: Sequence[str] | None = None,
        ndim: int | None = None,
        extra_type: Mapping[str, tuple[int | None, int, str]] | None = None,
        extra_labels: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        if not isinstance(filename, str | os.PathLike):
            raise Error(f"the HDF file's name must be a path, not {show(filename)}.")
        self.filename = os.fsdecode(filename)
        with located(self.filename):
            self.dim = None if dim is None else convert_option("dim", dim, PositiveInt, "argument")
            self.ndim = (1 if dim is None else 2) if ndim is None else convert_option("ndim", ndim, Count, "argument")
            self._declared = {
                key: _declared_info(key, entry) for key, entry in by_key("extra_type", extra_type).items()
            }
            self._labels = {} if labels is None else {"data": _class_names("labels", labels, self.dim)}
            for key, names in by_key("extra_labels", extra_labels).items():
                declared_dim = self._declared[key].dim if key in self._declared else None
                self._labels[key] = _class_names(f"extra_labels[{key!r}]", names, declared_dim)
        frame = (self.dim,) if self.dim and self.ndim > 1 else ()
        dtype = "int32" if self.dim and not frame else "float32"
        # What a file without sequences says of itself. The first batch settles it.
        self._keys = {"data": KeyInfo((None, *frame), dtype, self.dim, dtype == "int32"), **self._declared}
        self._output = HDFOutput(self.filename, self._labels)
        weakref.finalize(self, _rescue_unclosed, self._output, self._keys, os.getpid())

    def insert_batch(
        self,
        inputs: ArrayLike,
        seq_len: ArrayLike | Mapping[int, ArrayLike],
        seq_tag: Iterable[str | bytes],
        extra: Mapping[str, ArrayLike | Sequence[ArrayLike]] | None = None,
    ) -> None:
        """Add a padded batch. A batch that does not fit raises an `Error` and changes nothing.

        `seq_len` has a length for each sequence, or maps each dynamic axis (0 is the first after the batch) to such
        lengths. A value of `extra` is a list of unpadded sequences, or an array whose rows have no padding.
        """
        if not self._output.is_open:
            raise Error(f"{self.filename}: the writer is closed, so it takes no more batches.")
        try:
            tags = texts("seq_tag", seq_tag)
            if not tags and isinstance(inputs, Sized) and not len(inputs):
                return
            batch = self._joined(inputs, seq_len, len(tags), by_key("extra", extra))
            keys = self._keys if self._output.num_seqs else self._keys_of_first(batch)
            if batch.keys() != keys.keys():
                raise Error(f"it has the keys {listing(sorted(batch))}, but the file has {listing(sorted(keys))}.")
            batch = {key: conform(key, joined, keys[key], tags) for key, joined in batch.items()}
        except Error as error:
            raise Error(f"{self.filename}: the batch is refused: {error}") from None
        self._keys.update(keys)
        self._output.append(tags, batch)

    def close(self) -> None:
        """Complete the file and give it its name."""
        if self._output.is_open:
            self._output.finish(self._keys, self._output.path)

    def abort(self) -> None:
        """Drop what was inserted. An older file of this name stays as it is."""
        if self._output.is_open:
            self._output.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif self._output.is_open:
            error.add_note(_keep_partial(self._output, self._keys))

    def _joined(self, inputs: object, seq_len: object, count: int, extra: Mapping[str, object]) -> dict[str, Joined]:
        if not count:
            raise Error("seq_tag is empty, but inputs is not. Give one tag for each sequence.")
        batch = join_inputs(inputs, seq_len, count, self.dim, self.ndim)
        for key, value in extra.items():
            if key in batch:
                raise Error(f"the key {key!r} holds the lengths of the dynamic axes. Rename the extra key.")
            batch[key] = join_extra(key, value, count, self._keys.get(key))
            check_unpadded(key, value, inputs, seq_len)
        return batch

    def _keys_of_first(self, batch: Mapping[str, Joined]) -> dict[str, KeyInfo]:
        keys = {key: self._info_from(key, joined.frames) for key, joined in batch.items()}
        if unknown := sorted(self._labels.keys() - keys.keys()):
            raise Error(f"it lacks the key {unknown[0]!r}, which extra_labels names. {suggest(unknown[0], keys)}")
        return keys | self._declared

    def _info_from(self, key: str, frames: Array) -> KeyInfo:
        if frames.ndim > 1:
            return KeyInfo((None, *frames.shape[1:]), frames.dtype.name, frames.shape[-1], sparse=False)
        dim = len(self._labels[key]) if key in self._labels else self.dim if key == "data" else None
        if dim is not None and dim > 1 and frames.dtype.kind == "f":
            return KeyInfo((None,), "int32", dim, sparse=True)  # classes call for labels, so `conform` will object
        return KeyInfo((None,), frames.dtype.name, dim, sparse=frames.dtype.kind in "iu")


def _declared_info(key: str, entry: Any) -> KeyInfo:
    name = f"extra_type[{key!r}]"
    try:
        dim, ndim, dtype_name = entry
        dtype = np.dtype(dtype_name)
    except (TypeError, ValueError):
        raise Error(f"{name} must be (dim, ndim, dtype), such as (10, 1, 'int32'), not {show(entry)}.") from None
    if ndim not in (0, 1, 2) or dtype.kind not in "biuf":
        raise Error(f"{name} is {show(entry)}, but ndim must be at most 2 and the dtype one of numbers.")
    if dim is not None or ndim == 2:
        dim = convert_option("dim", dim, PositiveInt, f"in {name}, the")
    return KeyInfo((None, dim) if ndim == 2 else (None,), dtype.name, dim, sparse=ndim < 2 and dtype.kind in "iu")


def _class_names(name: str, labels: object, dim: int | None) -> list[str]:
    names = texts(name, labels)
    if dim is not None and len(names) != dim:
        raise Error(f"{name} has {len(names)} names, but dim is {dim}. Give one name for each class.")
    return names


def _keep_partial(output: HDFOutput, keys: Mapping[str, KeyInfo]) -> str:
    """Save an unfinished file under a name that shows it, and return a sentence on what was done."""
    if not output.num_seqs:
        output.discard()
        return f"{output.name} was not written."
    partial = output.path.with_name(f"{output.path.name}.partial")
    try:
        output.finish(keys, partial)
    except Error as error:
        return str(error)
    return f"{output.name} was not written. The {output.num_seqs} sequences so far are in {partial}."


def _rescue_unclosed(output: HDFOutput, keys: Mapping[str, KeyInfo], owner: int) -> None:
    if output.is_open and os.getpid() == owner:  # a forked child must leave its parent's file alone
        warnings.warn(f"A SimpleHDFWriter was never closed. {_keep_partial(output, keys)}", stacklevel=1)
