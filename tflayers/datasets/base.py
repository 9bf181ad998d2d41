"""What every dataset offers: sequences by index, their lengths, and an order for each epoch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.datasets.description import DataDescription
from tflayers.datasets.ordering import Ints, Ordering, seeded
from tflayers.errors import Error, show, suggest
from tflayers.options import PositiveInt, convert_option

if TYPE_CHECKING:
    from tflayers.datasets.common_options import IndexedOptions
    from tflayers.datasets.text.vocabulary import Vocabulary

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class KeyInfo:
    """What one key holds in each sequence."""

    shape: tuple[int | None, ...]
    """None stands for an axis whose length differs between sequences."""
    dtype: str
    dim: int | None
    """The number of features, or of classes if the key is sparse."""
    sparse: bool

    def __str__(self) -> str:
        return f"{self.dtype} {'labels' if self.sparse else 'values'} of shape {self.shape}"


class Example(NamedTuple):
    """A sequence, or a chunk of one, that has been read."""

    position: int
    """That of the sequence in the dataset."""
    tag: str
    origin: str
    arrays: dict[str, Array]
    fraction: float | None = None
    """The share of the pass that is done after it, where that is known."""


class Dataset(ABC):
    """A fixed collection of sequences, each a dict from key to unpadded array. A subclass sets `keys`."""

    keys: Mapping[str, KeyInfo]
    labels: Mapping[str, list[str]] = MappingProxyType({})
    """The class names of the keys that have any."""
    vocabularies: Mapping[str, Vocabulary] = MappingProxyType({})
    """Those of the keys that come from text."""
    exact_lengths: bool = True
    """If False, `lengths` are estimates."""
    reads_in_parallel: bool = False
    """Whether several threads may read at once, and gain by it."""
    seq_ordering: str = "default"
    partition_epoch: int = 1
    order_options: tuple[IndexedOptions, ...] = ()
    """Its seeds, filters by epoch and lengths for sorting: its own first, then those of a part that controls it."""

    def __init__(self, *, seq_ordering: str = "default", partition_epoch: int = 1) -> None:
        Ordering.parse(seq_ordering)
        self.seq_ordering = seq_ordering
        self.partition_epoch = convert_option("partition_epoch", partition_epoch, PositiveInt, "argument")

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        """The arrays that sequence `index` has for `keys`. The caller may change them."""

    @abstractmethod
    def tag(self, index: int) -> str:
        """The name of sequence `index`."""

    @abstractmethod
    def lengths(self, key: str) -> Ints:
        """Each sequence's size on the first axis of `key`, found without reading the data."""

    def read_in_epoch(self, index: int, keys: Iterable[str], epoch: int, seed: int) -> dict[str, Array]:
        """As `read`. Random augmentation depends on these arguments alone, so that resuming is exact."""
        return self.read(index, keys)

    def at_rates(self, rates: Mapping[str, int]) -> Dataset:
        """With its audio resampled to these rates, given by key, unless its options name a rate."""
        return self

    def for_training(self, epoch: int, seed: int) -> Dataset:
        """The same sequences, with the augmentation that only training gets, and with the lengths that it gives."""
        return self

    def description(self) -> DataDescription:
        return DataDescription.of_labels(self.labels, self.vocabularies)

    def transcript(self, index: int, key: str) -> str | None:
        """The text that the labels of `key` were made from, if it is kept."""
        return None

    def sorting_lengths(self) -> Ints:
        """The lengths that `seq_ordering` goes by."""
        return np.asarray(self.lengths("data" if "data" in self.keys else next(iter(self.keys))), np.int64)

    def known(self, keys: Iterable[str]) -> list[str]:
        """`keys` as a list, or an `Error` if the dataset lacks one."""
        keys = list(keys)
        for key in keys:
            if key not in self.keys:
                raise Error(f"the dataset has no key {show(key)}. {suggest(key, self.keys)}")
        return keys

    def __getitem__(self, index: int) -> dict[str, Array]:
        return self.read(index, self.keys)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return (self[index] for index in range(len(self)))

    def origin(self, index: int) -> str:
        """Where sequence `index` comes from, for messages."""
        return f"{type(self).__name__}, sequence {show(self.tag(index))}"

    def full_order(self, full_epoch: int = 1, seed: int = 0) -> Ints:
        """The indices of all sequences in the order of `seq_ordering`, whatever `partition_epoch` is."""
        if not len(self):
            return np.arange(0)
        return Ordering.parse(self.seq_ordering).arrange(self.sorting_lengths(), seeded(seed, full_epoch))

    def epoch_order(self, epoch: int, seed: int) -> Ints:
        """The indices that `epoch` (counted from 1) visits. They depend only on the arguments: resuming is exact."""
        convert_option("epoch", epoch, PositiveInt, "argument")
        passes_done, part = divmod(epoch - 1, self.partition_epoch)
        if 0 < len(self) < self.partition_epoch:
            raise Error(
                f"partition_epoch is {self.partition_epoch}, but the dataset has only {len(self)} sequences, "
                "so some epochs would be empty. Lower it."
            )
        return np.array_split(self.full_order(passes_done + 1, seed), self.partition_epoch)[part]

    def check_fits(self, expected: Mapping[str, KeyInfo]) -> None:
        """Raise an `Error` unless the sequences can be fed as `expected` declares. Label values are not read."""
        if not len(self):
            return
        for key, declared in expected.items():
            if key not in self.keys:
                raise Error(
                    f"{self.origin(0)}: there is no key {key!r}, which extern_data declares as {declared}. "
                    + suggest(key, self.keys)
                )
            found = self.keys[key]
            lengths = self.lengths(key)
            misfits = np.flatnonzero(~_fitting(lengths, found.shape[1:], declared.shape))
            if len(misfits):
                index = int(misfits[0])
                raise Error(
                    f"{self.origin(index)}: key {key!r} holds {found.dtype} of shape "
                    f"{(int(lengths[index]), *found.shape[1:])}, but extern_data declares {declared}. "
                    + _shape_advice(found, declared)
                )
            if found.dtype.startswith("float") and (declared.sparse or declared.dtype.startswith(("int", "uint"))):
                raise Error(
                    f"{self.origin(0)}: key {key!r} holds {found}, but extern_data declares {declared}. "
                    "Store integers, or declare the key as floats that are not sparse."
                )


def _fitting(lengths: Ints, frame: tuple[int | None, ...], declared: tuple[int | None, ...]) -> NDArray[np.bool_]:
    """Whether each sequence, of shape (length, *frame), can be given the declared shape."""
    if None not in declared and None not in frame:
        # Without a time axis, a value is stored as a single frame or with its leading axes flattened.
        if math.prod(size or 0 for size in frame) == 1 or declared[max(len(declared) - len(frame), 0) :] == frame:
            sizes = lengths * math.prod(size or 0 for size in frame)
            return np.equal(sizes, math.prod(size or 0 for size in declared))
    elif len(declared) == 1 + len(frame) and all(d in (None, f) for d, f in zip(declared[1:], frame, strict=True)):
        return np.full(len(lengths), True) if declared[0] is None else np.equal(lengths, declared[0])
    return np.full(len(lengths), False)


def _shape_advice(found: KeyInfo, declared: KeyInfo) -> str:
    if found.sparse and not declared.sparse and len(declared.shape) > 1:
        return "If these are labels, declare the key with 'sparse': True."
    if len(found.shape) == 2 and None in declared.shape:
        return f"To use the data as it is, declare the key as {{'dim': {found.shape[1]}}}."
    return f"To use the data as it is, declare the key with 'shape': {found.shape}."
