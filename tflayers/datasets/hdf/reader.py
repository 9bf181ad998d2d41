"""One HDF file: its index, checked when the file is first opened, and safe access to its arrays."""

from __future__ import annotations

import json
import math
import os
import stat
import sys
from typing import Any

import h5py
import numpy as np

from tflayers.datasets.base import Array, KeyInfo
from tflayers.datasets.description import DataDescription
from tflayers.datasets.hdf import layout
from tflayers.datasets.ordering import Ints
from tflayers.errors import Error, listing, show

_RESTORE = "Copy or write the file again."
_LARGE_CACHE_BYTES = 8 * 2**20
_SLOW_FACTOR, _SLOW_BYTES = 20, 2**19  # unpacking is itself over ten times slower than reading


class HDFFile:
    """The keys, tags and offsets of one file. It holds no data and no open handle."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.keys: dict[str, KeyInfo] = {}
        self.labels: dict[str, list[str]] = {}
        self.offsets: dict[str, Ints] = {}
        """For each key, where each sequence starts, and then where the last one ends."""
        self._path = os.path.abspath(name)  # the working directory may change before the data is read
        self.unpacked_bytes: dict[str, int] = {}
        """For each compressed key, the size of the chunks that must be unpacked to read one frame."""
        self.slow_keys: dict[str, int] = {}
        """Where a sequence is a tiny part of its chunks: how many times its size is unpacked to read it."""
        self._fingerprint = self._current_fingerprint()
        try:
            with self.open() as handle:
                self._check_version(handle)
                self._tags = self._strings(handle, "seqTags")
                self._read_index(handle)
        except layout.H5PY_ERRORS as error:
            raise Error(f"{name}: the file is damaged ({error}). {_RESTORE}") from None

    def __len__(self) -> int:
        return len(self._tags)

    @property
    def has_large_cache(self) -> bool:
        return max(self.unpacked_bytes.values(), default=0) > _LARGE_CACHE_BYTES

    def tag(self, index: int) -> str:
        return _text(self._tags[index])

    def origin(self, index: int) -> str:
        return f"{self.name}, sequence {self.tag(index)!r}"

    def open(self) -> h5py.File:
        """A new handle, which the caller closes."""
        if self._current_fingerprint() != self._fingerprint:
            raise Error(f"{self.name}: the file has changed since the dataset was opened. Start again.")
        sys.audit("open", self._path, "r", os.O_RDONLY)  # as `open` does, so that no output replaces the file
        try:
            # The chunk cache helps only where chunks must be unpacked. With room for those of one frame, reading in
            # order unpacks each of them once.
            cache = max(self.unpacked_bytes.values(), default=0)
            return h5py.File(self._path, "r", rdcc_nbytes=cache and max(cache, 2**20))
        except layout.H5PY_ERRORS as error:
            if isinstance(error, PermissionError):
                problem = "there is no permission to read the file."
            elif isinstance(error, BlockingIOError):
                problem = "the file is locked by a program that is still writing it."
            elif "signature not found" in str(error):
                problem = "this is not an HDF file. Write one with tflayers.datasets.SimpleHDFWriter."
            elif "truncated" in str(error):
                problem = f"the file is truncated. {_RESTORE}"
            else:
                problem = f"the file is damaged ({error}). {_RESTORE}"
            raise Error(f"{self.name}: {problem}") from None

    def description(self) -> DataDescription:
        """What `tflayers dump` has noted of the dataset that the file was made from."""
        try:
            with self.open() as handle:
                if self._find(handle, layout.DESCRIPTION) is None:
                    return DataDescription()
                return DataDescription.from_json(json.loads(self._array(handle, layout.DESCRIPTION)[()].tobytes()))
        except (*layout.H5PY_ERRORS, AttributeError, RecursionError) as error:
            raise Error(f"{self.name}: the file is damaged ({error}). {_RESTORE}") from None

    def _current_fingerprint(self) -> tuple[int, int]:
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            where = "" if os.path.isabs(self.name) else f" Relative paths start at {os.getcwd()}."
            raise Error(f"{self.name}: there is no such file.{where}") from None
        except (OSError, ValueError) as error:
            raise Error(f"{self.name}: the file cannot be read ({error}).") from None
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"{self.name}: this is not a file. If it is a folder, list the HDF files in it.")
        return status.st_size, status.st_mtime_ns

    def _check_version(self, handle: h5py.File) -> None:
        version = int(handle.attrs.get(layout.VERSION_ATTRIBUTE, 0))
        if version > layout.FORMAT_VERSION:
            raise Error(
                f"{self.name}: the file has format version {version}, but this tflayers reads versions up to "
                f"{layout.FORMAT_VERSION}. Upgrade tflayers."
            )

    def _read_index(self, handle: h5py.File) -> None:
        table = self._array(handle, "seqLengths")
        if table.ndim != 2 or table.dtype.kind not in "iu" or table.shape[0] != len(self):
            raise Error(
                f"{self.name}: 'seqLengths' must hold a row of integers for each of the {len(self)} tags, "
                f"but is {table.dtype} of shape {table.shape}. {_RESTORE}"
            )
        if not len(self) and self._find(handle, "inputs") is None:
            return  # RETURNN's writer creates its arrays with the first sequence
        targets = self._find(handle, "targets/data")
        if targets is not None and (not isinstance(targets, h5py.Group) or "data" in targets):
            raise Error(f"{self.name}: 'targets/data' must be a group of the keys other than 'data'. {_RESTORE}")
        keys = layout.column_order(targets or ())
        # RETURNN leaves out 'inputs' and its column where a dataset has no key "data".
        if self._find(handle, "inputs") is None and table.shape[1] == len(keys) - 1 > 0:
            keys.remove("data")
        lengths = table[()].astype(np.int64)
        if lengths.shape[1] < len(keys) or lengths[:, len(keys) :].any():
            raise Error(
                f"{self.name}: 'seqLengths' has {lengths.shape[1]} columns, one for each key, "
                f"but 'inputs' and 'targets/data' hold the keys {listing(keys)}. {_RESTORE}"
            )
        for column, key in enumerate(keys):
            array = self._array(handle, layout.array_path(key))
            self.keys[key] = self._key_info(handle, key, array)
            self.offsets[key] = self._offsets(key, lengths[:, column], array.shape[0])
            if array.chunks and array.size and array.id.get_create_plist().get_nfilters():
                self._measure_chunks(key, array)
            if self._find(handle, layout.labels_path(key)) is not None:
                labels = [_text(label) for label in self._strings(handle, layout.labels_path(key))]
                if not layout.is_filler(key, labels):
                    self.labels[key] = labels

    def _measure_chunks(self, key: str, array: h5py.Dataset) -> None:
        rows, *widths = array.chunks
        frame = math.prod(-(-size // width) * width for size, width in zip(array.shape[1:], widths, strict=True))
        self.unpacked_bytes[key] = rows * frame * array.dtype.itemsize
        factor = rows * len(self) // array.shape[0]
        if factor >= _SLOW_FACTOR and self.unpacked_bytes[key] >= _SLOW_BYTES:
            self.slow_keys[key] = factor

    def _key_info(self, handle: h5py.File, key: str, array: h5py.Dataset) -> KeyInfo:
        if not array.ndim or array.dtype.kind not in "biuf":
            raise Error(
                f"{self.name}: key {key!r} is {array.dtype} of shape {array.shape}. "
                "Only arrays of numbers are supported."
            )
        if array.ndim > 1:
            return KeyInfo((None, *array.shape[1:]), array.dtype.name, array.shape[-1], sparse=False)
        if key == "data":
            size = handle.attrs.get("inputPattSize")
        else:
            sizes = self._find(handle, "targets/size")
            size = None if sizes is None else sizes.attrs.get(key)
        dim = int(np.ravel(size)[0]) if size is not None and np.size(size) else None
        return KeyInfo((None,), array.dtype.name, dim, sparse=array.dtype.kind in "iu")

    def _offsets(self, key: str, lengths: Ints, num_frames: int) -> Ints:
        if len(negative := np.flatnonzero(lengths < 0)):
            index = int(negative[0])
            raise Error(f"{self.origin(index)}: key {key!r} has the negative length {lengths[index]}. {_RESTORE}")
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        if len(beyond := np.flatnonzero((offsets[1:] > num_frames) | (lengths > num_frames))):
            index = int(beyond[0])
            raise Error(
                f"{self.origin(index)}: key {key!r} should end at frame {offsets[index + 1]}, "
                f"but the file holds only {num_frames} frames. {_RESTORE}"
            )
        if offsets[-1] < num_frames:
            raise Error(
                f"{self.name}: the lengths of key {key!r} add up to {offsets[-1]} frames, "
                f"but the file holds {num_frames}. {_RESTORE}"
            )
        return offsets

    def _strings(self, handle: h5py.File, path: str) -> Array:
        array = self._array(handle, path)
        if array.ndim != 1 or (array.size and h5py.check_string_dtype(array.dtype) is None):
            raise Error(f"{self.name}: {path!r} must be a list of strings, but is {array.dtype} {array.shape}.")
        return np.asarray(array[()])

    def _array(self, handle: h5py.File, path: str) -> h5py.Dataset:
        array = self._find(handle, path)
        if not isinstance(array, h5py.Dataset):
            raise Error(
                f"{self.name}: there is no array {show(path)}, so the file is not in RETURNN's layout. "
                "Write it with tflayers.datasets.SimpleHDFWriter."
            )
        if array.is_virtual or array.external:
            raise Error(f"{self.name}: {show(path)} keeps its data in other files, which are not read. Store it here.")
        return array

    def _find(self, handle: h5py.File, path: str) -> Any:
        """The object at `path`, or None. It goes step by step, since a link on the way could lead to any file."""
        node = handle
        for name in path.split("/"):
            link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
            if link is None:
                return None
            if not isinstance(link, h5py.HardLink):
                raise Error(f"{self.name}: {show(path)} is behind a link, which is not followed. Store the data there.")
            node = node[name]
        return node


def _text(stored: bytes) -> str:
    return stored.decode("utf-8", errors="backslashreplace")
