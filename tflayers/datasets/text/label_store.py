"""Many label sequences, end to end in as few bytes as their classes allow."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tflayers.datasets.base import KeyInfo
from tflayers.datasets.ordering import Ints


class LabelStore:
    def __init__(self, num_labels: int) -> None:
        self.info = KeyInfo((None,), "int32", num_labels, sparse=True)
        self._labels = array("B" if num_labels <= 2**8 else "H" if num_labels <= 2**16 else "I")
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> NDArray[np.int32]:
        index = range(len(self))[index]
        return np.array(self._labels[self._offsets[index] : self._offsets[index + 1]], np.int32)

    def append(self, labels: Iterable[int]) -> None:
        if self._labels.itemsize == 1 and isinstance(labels, (bytes, list)):
            self._labels.frombytes(bytearray(labels))  # several times as fast
        else:
            self._labels.extend(labels)
        self._offsets.append(len(self._labels))

    def lengths(self) -> Ints:
        return np.asarray(np.diff(self._offsets), np.int64)
