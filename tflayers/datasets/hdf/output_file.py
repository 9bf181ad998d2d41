"""An HDF file that is being written: buffered, and under a temporary name until it is whole."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from tflayers.datasets.base import Array, KeyInfo
from tflayers.datasets.description import DataDescription
from tflayers.datasets.hdf import layout
from tflayers.errors import Error
from tflayers.files import commit, mark_unfinished, unmark_unfinished

BUFFER_BYTES = 8 * 2**20
_BYTES_PER_BUFFERED_ARRAY = 200  # the Python objects, which outweigh a tiny sequence
_CHUNK_BYTES = 32 * 2**10


class Joined(NamedTuple):
    """One key of a batch: its sequences joined along axis 0, and their lengths."""

    frames: Array
    lengths: Sequence[int]


class HDFOutput:
    """Takes batches that were already checked. If the disk fails, the file is discarded and an `Error` says so."""

    def __init__(self, name: str, labels: Mapping[str, list[str]], description: DataDescription | None = None) -> None:
        self.name = name
        self.path = Path(os.path.realpath(name))
        self.num_seqs = 0
        self._labels, self._description = labels, description
        self._tags: list[str] = []
        self._frames: defaultdict[str, list[Array]] = defaultdict(list)
        self._lengths: defaultdict[str, list[int]] = defaultdict(list)
        self._buffered_bytes = 0
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"{name}: the folder {self.path.parent} cannot be made: {error.strerror}.") from None
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise Error(f"{name}: this exists and is not a file. Give the name of the file to write.")
        self._temporary = self.path.with_name(f".{self.path.name[:50]}.{secrets.token_hex(4)}.tmp")
        self._handle: h5py.File | None = None
        mark_unfinished(str(self._temporary))
        with self._writing():
            # Without a chunk cache a full disk shows at once, and not in a destructor, where it cannot be caught.
            self._handle = h5py.File(self._temporary, "x", rdcc_nbytes=0)

    @property
    def is_open(self) -> bool:
        return self._handle is not None

    def append(self, tags: list[str], batch: Mapping[str, Joined]) -> None:
        for key, (frames, lengths) in batch.items():
            self._frames[key].append(frames)
            self._lengths[key] += lengths
            self._buffered_bytes += frames.nbytes + _BYTES_PER_BUFFERED_ARRAY
        self._tags += tags
        self.num_seqs += len(tags)
        if self._buffered_bytes >= BUFFER_BYTES:
            with self._writing():
                self._flush(self._handle)

    def finish(self, keys: Mapping[str, KeyInfo], path: Path) -> None:
        """Complete the file and move it to `path`."""
        with self._writing():
            self._complete(self._handle, keys)
            self._handle = None
            commit(str(self._temporary), str(path))
        unmark_unfinished(str(self._temporary))

    def discard(self) -> None:
        handle, self._handle = self._handle, None
        with contextlib.suppress(*layout.H5PY_ERRORS):
            if handle is not None:
                handle.close()
        with contextlib.suppress(OSError):
            self._temporary.unlink()
        unmark_unfinished(str(self._temporary))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.discard()  # after half a write, the arrays no longer agree
            if not isinstance(error, layout.H5PY_ERRORS):
                raise
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            raise Error(f"{self.name}: the file cannot be written ({reason}).") from None

    def _flush(self, handle: h5py.File) -> None:
        if not self._tags:
            return
        columns = [self._lengths[key] for key in layout.column_order(self._lengths)]
        if len(columns) == 1:
            columns.append([0] * len(self._tags))  # the layout has a second column even without targets
        _extend(handle, "seqLengths", np.array(columns, np.int32).T)
        _extend(handle, "seqTags", _strings(self._tags))
        for key, frames in self._frames.items():
            _extend(handle, layout.array_path(key), np.concatenate(frames))
        self._tags.clear()
        self._frames.clear()
        self._lengths.clear()
        self._buffered_bytes = 0

    def _complete(self, handle: h5py.File, keys: Mapping[str, KeyInfo]) -> None:
        self._flush(handle)
        if not self.num_seqs:
            handle["seqLengths"] = np.zeros((0, max(len(keys), 2)), np.int32)
            handle["seqTags"] = _strings([])
            for key, info in keys.items():
                handle[layout.array_path(key)] = np.zeros([size or 0 for size in info.shape], info.dtype)
        handle["labels"] = _strings(self._labels.get("data", []))
        for key in layout.column_order(keys)[1:]:
            handle.require_group("targets/size").attrs[key] = [keys[key].dim or 1, len(keys[key].shape)]
            handle[layout.labels_path(key)] = _strings(self._labels.get(key, [layout.FILLER_LABEL]))
        dim = keys["data"].dim or 1
        handle.attrs.update(
            inputPattSize=dim, numLabels=dim, numDims=1, numSeqs=self.num_seqs, numTimesteps=len(handle["inputs"])
        )
        if self._description:
            handle[layout.DESCRIPTION] = np.frombuffer(json.dumps(self._description.to_json()).encode(), np.uint8)
        handle.attrs[layout.VERSION_ATTRIBUTE] = layout.FORMAT_VERSION
        handle.close()


def _strings(texts: list[str]) -> Array:
    return np.array(texts, dtype=h5py.string_dtype())


def _extend(handle: h5py.File, path: str, rows: Array) -> None:
    if path not in handle:
        frame = rows.shape[1:]
        chunk_rows = max(_CHUNK_BYTES // (rows.itemsize * int(np.prod(frame))), 1)
        if rows.nbytes < _CHUNK_BYTES:
            chunk_rows = min(chunk_rows, 256)  # keeps a small file small
        handle.create_dataset(path, (0, *frame), rows.dtype, maxshape=(None, *frame), chunks=(chunk_rows, *frame))
    array = handle[path]
    start = len(array)
    array.resize(start + len(rows), axis=0)
    array[start:] = rows
