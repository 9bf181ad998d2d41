"""A dataset under the options that choose among its sequences."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping

import numpy as np

from tflayers.datasets.base import Array, Dataset
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import file_paths, one_path
from tflayers.datasets.ordering import Ints, Ordering, seeded
from tflayers.datasets.text.files import composed
from tflayers.datasets.text.label_files import read_lengths, read_tags
from tflayers.errors import Error, located, show


def selected(dataset: Dataset, options: IndexedOptions) -> Dataset:
    """`dataset` itself, if no option asks for more than its order."""
    filters = (options.unique_seq_tags, options.fixed_random_subset, options.epoch_wise_filter)
    reordered = options.fixed_random_seed is not None or options.random_seed_offset or options.seq_order_seq_lens_file
    return Subset(dataset, options) if reordered or any((*filters, *options.tag_files().values())) else dataset


class Subset(Dataset):
    def __init__(self, whole: Dataset, options: IndexedOptions) -> None:
        super().__init__(seq_ordering=whole.seq_ordering, partition_epoch=whole.partition_epoch)
        self.keys, self.labels, self.vocabularies = whole.keys, whole.labels, whole.vocabularies
        self.exact_lengths, self.order_options = whole.exact_lengths, (options, *whole.order_options)
        self._whole, self._options, self.reads_in_parallel = whole, options, whole.reads_in_parallel
        self._indices = _kept(whole, options)

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        return self.read_in_epoch(index, keys, 1, 0)

    def read_in_epoch(self, index: int, keys: Iterable[str], epoch: int, seed: int) -> dict[str, Array]:
        return self._whole.read_in_epoch(int(self._indices[index]), keys, *self._options.epoch_and_seed(epoch, seed))

    def at_rates(self, rates: Mapping[str, int]) -> Dataset:
        return self._of(self._whole.at_rates(rates))

    def for_training(self, epoch: int, seed: int) -> Dataset:
        return self._of(self._whole.for_training(*self._options.epoch_and_seed(epoch, seed)))

    def _of(self, whole: Dataset) -> Dataset:
        changed = copy.copy(self)
        changed._whole = whole
        return changed

    def tag(self, index: int) -> str:
        return self._whole.tag(int(self._indices[index]))

    def origin(self, index: int) -> str:
        return self._whole.origin(int(self._indices[index]))

    def description(self) -> DataDescription:
        return self._whole.description()

    def transcript(self, index: int, key: str) -> str | None:
        return self._whole.transcript(int(self._indices[index]), key)

    def lengths(self, key: str) -> Ints:
        return self._whole.lengths(key)[self._indices]

    def sorting_lengths(self) -> Ints:
        return self._whole.sorting_lengths()[self._indices]

    def full_order(self, full_epoch: int = 1, seed: int = 0) -> Ints:
        for options in self.order_options:
            full_epoch, seed = options.epoch_and_seed(full_epoch, seed)
        ordering = Ordering.parse(self.seq_ordering)
        if ordering.goes_by_length and self._listed_lengths is not None:
            return ordering.arrange(self._listed_lengths, seeded(seed, full_epoch))
        return super().full_order(full_epoch, seed)

    @functools.cached_property
    def _listed_lengths(self) -> Ints | None:
        """Read only for an order by length. No other needs the file, which may be missing then."""
        if not (file := next(filter(None, (one.seq_order_seq_lens_file for one in self.order_options)), None)):
            return None
        return listed_lengths(file, "seq_order_seq_lens_file", map(self.tag, range(len(self))))

    def epoch_order(self, epoch: int, seed: int) -> Ints:
        order = super().epoch_order(epoch, seed)
        filters = [options.epoch_wise_filter or {} for options in reversed(self.order_options)]
        for (first, last), rule in (entry for one in filters for entry in one.items()):
            if (first or 1) <= epoch and (last in (None, -1) or epoch <= (last or 0)):
                if starts := rule.tag_starts():
                    order = order[[self.tag(index).startswith(starts) for index in order]]
                if rule.max_mean_len:
                    order = order[_shortest(self.sorting_lengths()[order], rule.max_mean_len)]
        return order


def listed_lengths(file: object, option: str, tags: Iterable[str]) -> Ints:
    """The length of each tag, from the file that the option names."""
    path = one_path(file, option)
    with located(f"option {option!r}"):
        lengths = {composed(tag): length for tag, length in read_lengths(path).items()}
        try:
            return np.array([lengths[composed(tag)] for tag in tags], np.int64)
        except KeyError as error:
            raise Error(
                f"{path} lacks the tag {show(error.args[0])}. Add it, or remove the option to sort by the data."
            ) from None


def _shortest(lengths: Ints, max_mean: float) -> Ints:
    """The positions of the shortest sequences, up to the one that takes their mean above `max_mean`."""
    rising = np.argsort(lengths, kind="stable")
    means = np.cumsum(lengths[rising]) / np.arange(1, len(lengths) + 1)
    return np.sort(rising[: np.count_nonzero(means <= max_mean) + 1])


def _kept(dataset: Dataset, options: IndexedOptions) -> Ints:
    indices: Iterable[int] = range(len(dataset))
    for name, files in options.tag_files().items():
        if files and len(dataset):
            paths = file_paths(files, name)
            wanted = dict.fromkeys(composed(tag) for path in paths for tag in read_tags(path))
            if not (indices := [index for index in indices if composed(dataset.tag(index)) in wanted]):
                raise Error(
                    f"{paths[0]}: {name!r} leaves no sequence. It lists tags such as {show(next(iter(wanted)))}, "
                    f"but the dataset's are like {show(dataset.tag(0))}."
                )
    if options.unique_seq_tags:
        first: dict[str, int] = {}
        indices = [index for index in indices if first.setdefault(composed(dataset.tag(index)), index) == index]
    kept = np.fromiter(indices, np.int64)
    if size := options.fixed_random_subset:
        count = int(size) if size >= 1 else max(int(size * len(kept)), 1)
        # The legacy generator draws the subset that RETURNN draws, so that dev scores stay comparable.
        kept = kept[np.random.RandomState(options.fixed_random_subset_seed).permutation(len(kept))[:count]]
    return kept
