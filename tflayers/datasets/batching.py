"""Grouping sequences into batches with little padding."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tflayers.datasets.base import Dataset
from tflayers.datasets.ordering import Ints, seeded, zigzag
from tflayers.errors import Error, show, suggest

_BATCHES_PER_POOL = 32
_MIN_POOLS = 4  # a single pool would sort a small dataset into the same batches in every epoch


def make_batches(
    dataset: Dataset,
    order: Ints | Sequence[int],
    *,
    keys: Iterable[str],
    batch_size: int | Mapping[str, int] | None,
    max_seqs: int | None,
    seed: int | None = None,
    keep_order: bool = False,
) -> list[Ints]:
    """Split the indices in `order` into batches; the result depends on the arguments alone.

    `batch_size` bounds a batch's padded frames, for each of `keys` or for each key of a dict. None sets no bound.
    A sequence that is too long gets a batch of its own. If the dataset's ordering is "random", sequences of like
    length are brought together and the batches are shuffled; any other order is kept, as all are with `keep_order`.
    """
    indices = np.array(order, np.int64)
    if not len(indices):
        return []
    keys = list(keys)
    limits = _frame_limits(dataset, keys, batch_size)
    lengths = {key: np.asarray(dataset.lengths(key), np.int64)[indices] for key in (*keys, *limits)}
    most_seqs = len(indices) if max_seqs is None else min(max_seqs, len(indices))
    # For each sequence, the size of the largest batch that it may be part of.
    room = np.full(len(indices), most_seqs)
    for key, limit in limits.items():
        room = np.minimum(room, np.where(lengths[key], limit // np.maximum(lengths[key], 1), most_seqs))
    room = np.maximum(room, 1)
    if keep_order or dataset.seq_ordering != "random" or not lengths:
        return _split(indices, room)

    num_pools = max(math.ceil(np.sum(1 / room) / _BATCHES_PER_POOL), _MIN_POOLS)
    # Pools rise and fall in turn, so a batch can span two of them and no pool ends in a small one.
    pooled = zigzag(max(lengths.values(), key=np.sum), num_pools)
    batches = _split(indices[pooled], room[pooled])
    rng = seeded(seed or 0, zlib.crc32(indices.astype("<i8").tobytes()))  # differs by epoch even if `seed` does not
    return [batches[i] for i in rng.permutation(len(batches))]


def _frame_limits(dataset: Dataset, keys: list[str], batch_size: int | Mapping[str, int] | None) -> dict[str, int]:
    if batch_size is None:
        return {}
    by_key = batch_size if isinstance(batch_size, Mapping) else dict.fromkeys(keys, batch_size)
    if isinstance(batch_size, Mapping) and (unknown := [key for key in by_key if key not in dataset.keys]):
        raise Error(
            f"batch_size names the key {show(unknown[0])}, which the dataset lacks. {suggest(unknown[0], dataset.keys)}"
        )
    return {key: min(limit, np.iinfo(np.int64).max) for key, limit in by_key.items()}


def _split(indices: Ints, room: Ints) -> list[Ints]:
    """Fill each batch until one more sequence would exceed the room of any in it."""
    batches = []
    start, allowed = 0, len(indices)
    for position, own_room in enumerate(room.tolist()):
        allowed = min(allowed, own_room)
        if position - start >= allowed:
            batches.append(indices[start:position])
            start, allowed = position, own_room
    return [*batches, indices[start:]]
