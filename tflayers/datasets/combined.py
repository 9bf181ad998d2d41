"""The dataset that holds the sequences of several others."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from tflayers.datasets.base import Array, Dataset, KeyInfo
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription, audio_differences, label_difference
from tflayers.datasets.ordering import Ints, Ordering, seeded
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error, located, show, suggest
from tflayers.options import Count, PositiveInt, convert_option, option

_MIXINGS = ("random_dataset", "interleave")  # the orderings that keep each part's own order
_FOR_THE_PARTS = "seq_order_seq_lens_file seq_list_filter_file unique_seq_tags fixed_random_subset epoch_wise_filter"


class CombinedOptions(IndexedOptions):
    without_effect = (*IndexedOptions.without_effect, "data_dims", "data_dtypes")  # the parts know them
    unsupported = MappingProxyType({**IndexedOptions.unsupported, "interleave_gumbel_scale": 0})
    advice = MappingProxyType(
        {
            **IndexedOptions.advice,
            "interleave_gumbel_scale": "For a random mix, set 'seq_ordering' to 'random_dataset'.",
        }
    )

    datasets: Mapping[str, Any] = option("Give a dict from name to dataset.")
    data_map: Mapping[tuple[str, str], str] = option("Give a dict from (dataset's name, its key) to key.")
    sampling_sizes: PositiveInt | Mapping[str, Count] | None = option("Each part's share of an epoch.", default=None)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        yield from () if given.get("seq_ordering") in _MIXINGS else super().conflicts(given)
        for name in filter(given.get, _FOR_THE_PARTS.split()):
            yield f"give {name!r} to the parts, not to the whole."
        parts, data_map, sizes = map(given.get, ("datasets", "data_map", "sampling_sizes"))
        if sizes and given.get("partition_epoch") not in (None, 1):
            yield "'sampling_sizes' sets the size of an epoch. Remove 'partition_epoch'."
        if not isinstance(parts, Mapping) or not isinstance(data_map, Mapping):
            return
        if not parts:
            yield "'datasets' is empty."
        pairs = [(source[0], key) for source, key in data_map.items() if isinstance(source, tuple) and source]
        for name, key in (pair for pair in pairs if pairs.count(pair) > 1):
            yield f"'data_map' gives {show(key)} two keys of the dataset {show(name)}. Remove one."
        lists = {"data_map": dict(pairs)} | ({"sampling_sizes": sizes} if isinstance(sizes, Mapping) else {})
        for where, names in lists.items() if len(pairs) == len(data_map) else ():
            for name in names.keys() - parts.keys():
                yield f"{where!r} names the unknown dataset {show(name)}. {suggest(name, map(str, parts))}"
            yield from (f"{where!r} has no entry for the dataset {show(name)}." for name in parts if name not in names)

    def parts(self) -> dict[str, Any]:
        return dict(sorted(self.datasets.items()))

    def keys_of(self, part: str) -> dict[str, str]:
        """For each key that the part gives, its own name for it."""
        return {key: own for (name, own), key in self.data_map.items() if name == part}

    def described(self, parts: Mapping[str, DataDescription]) -> DataDescription:
        """The parts must agree in what a key means. Audio that takes any rate gets the one that is known first."""
        whole, fixed = DataDescription(), dict[str, int]()
        for name, part in parts.items():
            own = DataDescription.of_parts({name: part}, {key: (name, its) for key, its in self.keys_of(name).items()})
            fixed |= {key: rate for key, rate in own.rates.items() if key not in own.any_rate}
            whole = whole.at_rates(fixed)
            own = own.at_rates(whole.rates)
            for key in self.keys_of(name):
                known = [one.spellings[key].labels for one in (whole, own) if key in one.spellings]
                texts = audio_differences(whole.audio.get(key, {}), own.audio.get(key, {}))
                for text in filter(None, [len(known) == 2 and label_difference(*known), *texts]):
                    raise Error(f"for {key!r}, the dataset {name!r} has {text}. Give all parts the same.")
            whole = own | whole
        return replace(whole, any_rate=whole.any_rate.difference(fixed))


class CombinedDataset(Dataset):
    """The parts follow each other in the order of their names. A key that a sequence's part lacks is empty."""

    def __init__(self, options: CombinedOptions, parts: Mapping[str, Dataset], ordering: str) -> None:
        self._mixing = ordering if ordering in _MIXINGS else None
        super().__init__(seq_ordering="default" if self._mixing else ordering, partition_epoch=options.partition_epoch)
        self._options, self._parts, self.order_options = options, dict(parts), (options,)
        self._names, self._own_keys = list(parts), {name: options.keys_of(name) for name in parts}
        self._starts = np.cumsum([0, *map(len, parts.values())])
        keys: dict[str, KeyInfo] = {}
        labels, vocabularies = dict[str, list[str]](), dict[str, Vocabulary]()
        for name, part in parts.items():
            for key, own in self._own_keys[name].items():
                with located(f"its dataset {name!r}"):
                    if not len(part):
                        raise Error("it has no sequences")
                    keys[key] = _joined(key, keys.get(key), part.keys[part.known([own])[0]])
                labels |= {key: part.labels[own]} if own in part.labels else {}
                vocabularies |= {key: part.vocabularies[own]} if own in part.vocabularies else {}
        self.keys, self.labels, self.vocabularies = keys, labels, vocabularies
        self.exact_lengths = all(part.exact_lengths for part in parts.values())
        self.reads_in_parallel = all(part.reads_in_parallel for part in parts.values())
        self._parts = self._parts_at(self.description().rates)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _found(self, index: int) -> tuple[Dataset, int, Mapping[str, str]]:
        """The part of a sequence, its index there, and the part's keys."""
        index = range(len(self))[index]
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        name = self._names[number]
        return self._parts[name], index - int(self._starts[number]), self._own_keys[name]

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        return self.read_in_epoch(index, keys, 1, 0)

    def read_in_epoch(self, index: int, keys: Iterable[str], epoch: int, seed: int) -> dict[str, Array]:
        (part, row, own), keys = self._found(index), self.known(keys)
        wanted = [own[key] for key in keys if key in own]
        arrays = part.read_in_epoch(row, wanted, *self._options.epoch_and_seed(epoch, seed))
        return {key: arrays[own[key]] if key in own else _empty(self.keys[key]) for key in keys}

    def _parts_at(self, rates: Mapping[str, int]) -> dict[str, Dataset]:
        return {
            name: part.at_rates({own: rates[key] for key, own in self._own_keys[name].items() if key in rates})
            for name, part in self._parts.items()
        }

    def at_rates(self, rates: Mapping[str, int]) -> Dataset:
        return self._of(self._parts_at({key: rates[key] for key in self.description().any_rate.intersection(rates)}))

    def for_training(self, epoch: int, seed: int) -> Dataset:
        epoch, seed = self._options.epoch_and_seed(epoch, seed)
        return self._of({name: part.for_training(epoch, seed) for name, part in self._parts.items()})

    def _of(self, parts: dict[str, Dataset]) -> Dataset:
        changed = copy.copy(self)
        changed._parts = parts
        return changed

    def tag(self, index: int) -> str:
        part, row, _ = self._found(index)
        return part.tag(row)

    def origin(self, index: int) -> str:
        part, row, _ = self._found(index)
        return part.origin(row)

    def description(self) -> DataDescription:
        return self._options.described({name: part.description() for name, part in self._parts.items()})

    def transcript(self, index: int, key: str) -> str | None:
        part, row, own = self._found(index)
        return part.transcript(row, own[key]) if key in own else None

    def lengths(self, key: str) -> Ints:
        self.known([key])
        owns = [(part, self._own_keys[name].get(key)) for name, part in self._parts.items()]
        return np.concatenate([part.lengths(own) if own else np.zeros(len(part), np.int64) for part, own in owns])

    def sorting_lengths(self) -> Ints:
        return np.concatenate([part.sorting_lengths() for part in self._parts.values()])

    def full_order(self, full_epoch: int = 1, seed: int = 0) -> Ints:
        full_epoch, seed = self._options.epoch_and_seed(full_epoch, seed)
        return self._arranged([part.full_order(full_epoch, seed) for part in self._parts.values()], full_epoch, seed)

    def epoch_order(self, epoch: int, seed: int) -> Ints:
        """Each of our passes takes one epoch of each part, or else the part's next `sampling_sizes` sequences."""
        passes_done, share = divmod(convert_option("epoch", epoch, PositiveInt, "argument") - 1, self.partition_epoch)
        full_epoch, seed = self._options.epoch_and_seed(passes_done + 1, seed)
        sizes, orders = self._options.sampling_sizes, []
        for name, part in self._parts.items():
            size = sizes.get(name) if isinstance(sizes, Mapping) else sizes
            with located(f"its dataset {name!r}"):
                orders.append(
                    part.epoch_order(full_epoch, seed) if size is None else _next(part, size, full_epoch, seed)
                )
        order: Ints = np.array_split(self._arranged(orders, full_epoch, seed), self.partition_epoch)[share]
        return order

    def _arranged(self, orders: list[Ints], full_epoch: int, seed: int) -> Ints:
        """`orders` has each part's own indices."""
        indices: Ints = np.concatenate([order + start for order, start in zip(orders, self._starts, strict=False)])
        rng, counts = seeded(seed, full_epoch, len(indices)), list(map(len, orders))
        if self._mixing is None:
            return indices[Ordering.parse(self.seq_ordering).arrange(self.sorting_lengths()[indices], rng)]
        is_even = self._mixing == "interleave"
        times = [np.arange(1, count + 1) / count if is_even else np.sort(rng.random(count)) for count in counts]
        return indices[np.argsort(np.concatenate(times), kind="stable")]


def _next(part: Dataset, size: int, epoch: int, seed: int) -> Ints:
    """The sequences that follow those of the earlier epochs, in one pass over the part after the other."""
    passes_done, start = divmod((epoch - 1) * size, len(part))
    passes = range(passes_done + 1, passes_done + 2 + (start + size) // len(part))
    return np.concatenate([part.full_order(number, seed) for number in passes])[start : start + size]


def _joined(key: str, known: KeyInfo | None, info: KeyInfo) -> KeyInfo:
    if known is None:
        return info
    classes = {one.dim for one in (known, info)} - {None, 1}  # HDF files say 1 where they do not know
    if (known.shape[1:], known.sparse) != (info.shape[1:], info.sparse) or len(classes) > 1:
        sizes = f", with {info.dim} and {known.dim} classes" * (known.sparse and info.sparse)
        raise Error(f"for {key!r} it has {info}, but an earlier part has {known}{sizes}. Map them to different keys.")
    return known if known.dim in classes else info


def _empty(info: KeyInfo) -> Array:
    return np.zeros([0, *(size or 0 for size in info.shape[1:])], info.dtype)
