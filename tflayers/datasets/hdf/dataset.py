"""The dataset over HDF files in RETURNN's layout."""

from __future__ import annotations

import math
import threading
import warnings
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

import h5py
import numpy as np

from tflayers.datasets.base import Array, Dataset, KeyInfo
from tflayers.datasets.description import DataDescription, audio_differences
from tflayers.datasets.hdf.layout import H5PY_ERRORS, array_path
from tflayers.datasets.hdf.reader import HDFFile
from tflayers.datasets.options import Files, file_paths
from tflayers.datasets.ordering import Ints
from tflayers.errors import Error, listing, show, suggest

MEMORY_BUDGET = 16 * 2**20
MAX_OPEN_FILES = 16


class HDFDataset(Dataset):
    """The sequences of one or more HDF files, in the order of the files.

    An array is loaded whole on first use while 16 MB last, because slicing a file costs far more than a small
    sequence does. The other arrays are read one sequence at a time.
    """

    def __init__(self, files: Files, *, seq_ordering: str = "default", partition_epoch: int = 1) -> None:
        super().__init__(seq_ordering=seq_ordering, partition_epoch=partition_epoch)
        self.files = tuple(file_paths(files))
        opened = [HDFFile(path) for path in self.files]
        # A file without sequences may not know its keys, and so has no say.
        self._files = [file for file in opened if len(file)] or opened[:1]
        self.keys = _common_keys(self._files)
        self.labels = _common_labels(self._files)
        self._starts = [0, *accumulate(len(file) for file in self._files)]
        self._loaded: dict[tuple[HDFFile, str], Array | None] = {}  # None: stays on disk
        self._bytes_left = MEMORY_BUDGET
        self._open: OrderedDict[HDFFile, tuple[h5py.File, dict[str, h5py.Dataset]]] = OrderedDict()
        self._lock = threading.Lock()
        self._last_rows: dict[tuple[HDFFile, str], int] = {}
        self._noted_slowness = False

    def __repr__(self) -> str:
        return f"HDFDataset({show([file.name for file in self._files])})"

    def __len__(self) -> int:
        return self._starts[-1]

    def tag(self, index: int) -> str:
        file, row = self._locate(index)
        return file.tag(row)

    def origin(self, index: int) -> str:
        file, row = self._locate(index)
        return file.origin(row)

    def description(self) -> DataDescription:
        first, *others = (file.description() for file in self._files)
        for file, other in zip(self._files[1:], others, strict=True):
            for key, settings in other.audio.items():
                if texts := audio_differences(first.audio.get(key, {}), settings):
                    raise Error(f"{file.name} has {texts[0]} as in {self._files[0].name}. Write them alike.")
        return first | super().description()

    def lengths(self, key: str) -> Ints:
        if not len(self):
            return np.arange(0)
        self._check_key(key)
        return np.concatenate([np.diff(file.offsets[key]) for file in self._files])

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        file, row = self._locate(index)
        sequence = {}
        for key in keys:
            loaded = self._loaded.get((file, key))
            if loaded is None:
                sequence[key] = self._read_from_disk(file, row, key)
            else:
                offsets = file.offsets[key]
                sequence[key] = loaded[offsets[row] : offsets[row + 1]].copy()
        return sequence

    def _locate(self, index: int) -> tuple[HDFFile, int]:
        count = self._starts[-1]
        if not -count <= index < count:
            raise IndexError(f"there is no sequence {index} in a dataset of {count}")
        index = int(index) % count
        number = bisect_right(self._starts, index) - 1
        return self._files[number], index - self._starts[number]

    def _check_key(self, key: str) -> None:
        if key not in self.keys:
            raise Error(f"{self._files[0].name}: there is no key {show(key)}. {suggest(key, self.keys)}")

    def _read_from_disk(self, file: HDFFile, row: int, key: str) -> Array:
        self._check_key(key)
        with self._lock:
            if (file, key) not in self._loaded:
                self._loaded[file, key] = self._load_if_it_fits(file, key)
            loaded = self._loaded[file, key]
            if loaded is None and key in file.slow_keys:
                self._note_if_shuffled(file, row, key)
            start, end = file.offsets[key][row : row + 2].tolist()
            try:
                source = self._stored_array(file, key) if loaded is None else loaded
                return np.array(source[start:end], self.keys[key].dtype)
            except H5PY_ERRORS as error:
                raise Error(
                    f"{file.origin(row)}: key {key!r} cannot be read ({error}). Copy or write the file again."
                ) from None

    def _note_if_shuffled(self, file: HDFFile, row: int, key: str) -> None:
        last, self._last_rows[file, key] = self._last_rows.get((file, key), row), row
        if abs(row - last) > file.slow_keys[key] // 4 and not self._noted_slowness:
            self._noted_slowness = True
            warnings.warn(
                f"{file.name}: key {key!r} is compressed in chunks of about {file.slow_keys[key]:,} sequences, so "
                "reading it out of order can be hundreds of times slower than it need be. Rewrite the data, and use "
                "the new file: tflayers dump CONFIG --dataset NAME -o NEW.hdf",
                stacklevel=1,
            )

    def _load_if_it_fits(self, file: HDFFile, key: str) -> Array | None:
        info = self.keys[key]
        frame_bytes = math.prod(size or 0 for size in info.shape[1:]) * np.dtype(info.dtype).itemsize
        size = int(file.offsets[key][-1]) * frame_bytes
        if size > self._bytes_left:
            return None
        try:
            with file.open() as handle:
                array = np.asarray(handle[array_path(key)][()], info.dtype)
        except H5PY_ERRORS:
            return None  # reading one by one will tell which sequence is damaged
        self._bytes_left -= size
        return array

    def _stored_array(self, file: HDFFile, key: str) -> h5py.Dataset:
        if file not in self._open:
            while len(self._open) >= (1 if file.has_large_cache else MAX_OPEN_FILES):
                _, (least_recent, _) = self._open.popitem(last=False)
                least_recent.close()
            self._open[file] = file.open(), {}
        self._open.move_to_end(file)
        handle, arrays = self._open[file]
        if key not in arrays:
            arrays[key] = handle[array_path(key)]
        return arrays[key]


def _common_keys(files: list[HDFFile]) -> dict[str, KeyInfo]:
    """What the files hold together. They may differ in precision, and some may not know the number of classes."""
    first = files[0]
    common = dict(first.keys)
    dim_source = dict.fromkeys(common, first)
    for file in files[1:]:
        if file.keys.keys() != common.keys():
            raise _disagreement(file, f"has the keys {listing(file.keys)}", first, listing(common))
        for key, info in file.keys.items():
            known = common[key]
            if info.shape != known.shape or info.dtype.startswith("float") != known.dtype.startswith("float"):
                raise _disagreement(file, f"key {key!r} has {info}", first, str(first.keys[key]))
            if info.dim not in (None, 1):  # writers store 1 for an unknown number of classes
                if known.dim not in (None, 1, info.dim):
                    raise _disagreement(file, f"key {key!r} has {info.dim} classes", dim_source[key], str(known.dim))
                known, dim_source[key] = replace(known, dim=info.dim), file
            common[key] = replace(known, dtype=np.promote_types(known.dtype, info.dtype).name)
    return common


def _common_labels(files: list[HDFFile]) -> dict[str, list[str]]:
    sources: dict[str, HDFFile] = {}
    for file in files:
        for key, labels in file.labels.items():
            source = sources.setdefault(key, file)
            known = source.labels[key]
            if labels != known:
                at = next(i for i in range(len(labels) + 1) if labels[i : i + 1] != known[i : i + 1])
                claim = f"key {key!r} has, from class {at} on, the labels {show(labels[at:])}"
                raise _disagreement(file, claim, source, show(known[at:]))
    return {key: source.labels[key] for key, source in sources.items()}


def _disagreement(file: HDFFile, claim: str, other: HDFFile, other_has: str) -> Error:
    return Error(f"{file.name}: {claim}, but {other.name} has {other_has}. The files of one dataset must agree.")
