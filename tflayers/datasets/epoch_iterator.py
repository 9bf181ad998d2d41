"""One pass over a dataset in batches: planned from the lengths where those are known, or else filled as it is read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tflayers.datasets.base import Array, Dataset, Example
from tflayers.datasets.batching import make_batches
from tflayers.datasets.chunking import Chunker
from tflayers.datasets.ordering import Ints

Group: TypeAlias = Callable[[], list[Example]]
"""Gives the records of one batch. A batch that is skipped need not be read."""


@dataclass(frozen=True)
class BatchingRules:
    """What makes a batch."""

    keys: Sequence[str]
    batch_size: int | Mapping[str, int] | None
    max_seqs: int | None
    cutter: Chunker
    shortest: Mapping[str, float] = field(default_factory=dict)
    longest: Mapping[str, float] = field(default_factory=dict)

    @property
    def frame_limits(self) -> Mapping[str, int]:
        size = self.batch_size
        return size if isinstance(size, Mapping) else dict.fromkeys(self.keys, size) if size else {}

    @property
    def measured_keys(self) -> list[str]:
        return list(dict.fromkeys([*self.keys, *self.frame_limits, *self.shortest, *self.longest]))

    def admits(self, length_of: Callable[[str], Any]) -> Any:
        admitted = True
        for key in {**self.shortest, **self.longest}:
            length = length_of(key)
            admitted = admitted & (length >= self.shortest.get(key, 0)) & (length <= self.longest.get(key, math.inf))
        return admitted


@dataclass
class EpochCounts:
    """The sequences, or chunks, of a pass."""

    seen: int = 0
    left_out: int = 0


class _Chunks(Dataset):
    """The chunks of the sequences in `order`."""

    def __init__(self, whole: Dataset, order: Ints, cutter: Chunker, epoch: int, seed: int) -> None:
        super().__init__(seq_ordering=whole.seq_ordering)
        self.keys, self._whole, self._cutter = whole.keys, whole, cutter
        lengths = {key: np.asarray(whole.lengths(key), np.int64)[order] for key in cutter.keys}
        counts = cutter.counts(lengths, lambda position: whole.origin(int(order[position])))
        self.owners = np.repeat(order, counts)
        self._numbers = np.arange(len(self.owners)) - np.repeat(np.cumsum(counts) - counts, counts)
        # The chunks of one sequence mostly follow each other.
        self._read = functools.lru_cache(2)(lambda index, keys: whole.read_in_epoch(index, keys, epoch, seed))

    def __len__(self) -> int:
        return len(self.owners)

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        return self._cutter.piece(self._read(int(self.owners[index]), tuple(keys)), int(self._numbers[index]))

    def tag(self, index: int) -> str:
        return self._whole.tag(int(self.owners[index]))

    def origin(self, index: int) -> str:
        return self._whole.origin(int(self.owners[index]))

    def lengths(self, key: str) -> Ints:
        start, end = self._cutter.span(key, np.asarray(self._whole.lengths(key))[self.owners], self._numbers)
        return np.asarray(end - start, np.int64)


def records_of(dataset: Dataset, order: Ints, keys: Sequence[str], epoch: int = 1, seed: int = 0) -> Iterator[Example]:
    for done, index in enumerate(map(int, order), start=1):
        arrays = dataset.read_in_epoch(index, keys, epoch, seed)
        yield Example(index, dataset.tag(index), dataset.origin(index), arrays, done / len(order))


def planned(
    dataset: Dataset, order: Ints, rules: BatchingRules, counts: EpochCounts, *, epoch: int, seed: int, keep_order: bool
) -> Iterator[Group]:
    if rules.cutter.makes_chunks and not dataset.exact_lengths:
        yield from streamed(records_of(dataset, order, rules.measured_keys, epoch, seed), rules, counts)
        return
    owners, batch_seed = None, seed
    if rules.cutter.keys:
        repeats = any(options.fixed_random_seed is not None for options in dataset.order_options)
        batch_seed = seed * 2**20 + ((epoch - 1) % dataset.partition_epoch + 1 if repeats else epoch)
        dataset = _Chunks(dataset, order, rules.cutter, epoch, seed)
        owners, order = dataset.owners, np.arange(len(dataset))
    admitted = order[np.broadcast_to(rules.admits(lambda key: np.asarray(dataset.lengths(key))[order]), order.shape)]
    counts.seen, counts.left_out = len(order), len(order) - len(admitted)

    def read(group: Ints, fraction: float) -> list[Example]:
        return [
            record._replace(
                position=record.position if owners is None else int(owners[record.position]), fraction=fraction
            )
            for record in records_of(dataset, group, rules.keys, epoch, seed)
        ]

    done = 0
    for group in make_batches(
        dataset,
        admitted,
        keys=rules.keys,
        batch_size=rules.batch_size,
        max_seqs=rules.max_seqs,
        seed=batch_seed,
        keep_order=keep_order,
    ):
        done += len(group)
        yield functools.partial(read, group, done / len(admitted))


def streamed(records: Iterable[Example], rules: BatchingRules, counts: EpochCounts) -> Iterator[Group]:
    limits = rules.frame_limits
    batch: list[Example] = []
    room = math.inf  # the size of the largest batch that each record of this one may be part of
    for record in _cut(records, rules.cutter):
        lengths = {key: len(array) for key, array in record.arrays.items()}
        counts.seen += 1
        if not rules.admits(lengths.__getitem__):
            counts.left_out += 1
            continue
        fitting = (limit // lengths[key] for key, limit in limits.items() if lengths[key])
        own_room = min((rules.max_seqs or math.inf, *fitting))
        if batch and len(batch) >= min(room, own_room):
            yield batch.copy
            batch, room = [], math.inf
        batch.append(record)
        room = min(room, own_room)
    if batch:
        if batch[-1].fraction is not None:
            batch[-1] = batch[-1]._replace(fraction=1.0)
        yield batch.copy


def _cut(records: Iterable[Example], cutter: Chunker) -> Iterator[Example]:
    for record in records:
        if not cutter.keys:
            yield record
            continue
        lengths = {key: np.array([len(record.arrays[key])]) for key in cutter.keys}
        for number in range(cutter.counts(lengths, [record.origin].__getitem__)[0]):
            yield record._replace(arrays=cutter.piece(record.arrays, number))
