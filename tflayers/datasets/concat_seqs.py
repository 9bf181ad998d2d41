"""The dataset that lays sequences of another one end to end."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tflayers.datasets.base import Array, Dataset
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.meta import rows_of
from tflayers.datasets.options import one_path
from tflayers.datasets.ordering import Ints
from tflayers.datasets.subset import listed_lengths
from tflayers.datasets.text.label_files import read_tags
from tflayers.errors import Error, show
from tflayers.options import Count, PositiveInt, option


class ConcatSeqsOptions(IndexedOptions):
    paths = (*IndexedOptions.paths, "seq_list_file", "seq_len_file")

    dataset: Any = option("Give the dataset whose sequences are joined.")
    seq_list_file: Any = option("Give the file with the tags of one joined sequence on each line.")
    seq_len_file: Any = option("A dict from a single tag to the length that the order goes by.", default=None)
    seq_tag_delim: str = option("What stands between the tags on a line.", default=";")
    remove_in_between_postfix: Mapping[str, Count] = option(
        "By key, an end label that only the last keeps.", default={}
    )
    repeat_in_between_last_frame_up_to_multiple_of: Mapping[str, PositiveInt] = option(
        "By key: all but the last are padded to a multiple of this.", default={}
    )
    pad_narrow_data_to_multiple_of_target_len: Mapping[str, tuple[str, PositiveInt]] = option(
        "By key, another key and a factor: all but the last get that many times its length.", default={}
    )

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        yield from super().conflicts(given)
        if given.get("seq_tag_delim") == "":
            yield "'seq_tag_delim' is empty. Give what stands between two tags, such as ';'."

    def parts(self) -> dict[str, Any]:
        return {"dataset": self.dataset}


class ConcatSeqsDataset(Dataset):
    def __init__(self, options: ConcatSeqsOptions, part: Dataset) -> None:
        super().__init__()
        self._options, self._part = options, part
        self.keys, self.labels, self.vocabularies = part.keys, part.labels, part.vocabularies
        self.exact_lengths, self.reads_in_parallel = part.exact_lengths, part.reads_in_parallel
        following = options.pad_narrow_data_to_multiple_of_target_len
        part.known([*options.remove_in_between_postfix, *options.repeat_in_between_last_frame_up_to_multiple_of])
        part.known([*following, *(key for key, _ in following.values())])
        self._tags = read_tags(path := one_path(options.seq_list_file, "seq_list_file"))
        groups = [[tag.strip() for tag in line.split(options.seq_tag_delim)] for line in self._tags]
        advice = f"A line holds tags with {options.seq_tag_delim!r} between them, which 'seq_tag_delim' sets."
        self._rows = rows_of(list(itertools.chain(*groups)), "dataset", part, path, advice)
        self._starts = np.cumsum([0, *map(len, groups)])

    def __len__(self) -> int:
        return len(self._tags)

    def _inner_length(self, key: str, length_of: Callable[[str], Any]) -> Any:
        """The length that a sequence gets if another follows it. It works on numbers and on arrays."""
        options = self._options
        if following := options.pad_narrow_data_to_multiple_of_target_len.get(key):
            return length_of(following[0]) * following[1]
        multiple = options.repeat_in_between_last_frame_up_to_multiple_of.get(key, 1)
        return -(-(length_of(key) - (key in options.remove_in_between_postfix)) // multiple) * multiple

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        return self.read_in_epoch(index, keys, 1, 0)

    def read_in_epoch(self, index: int, keys: Iterable[str], epoch: int, seed: int) -> dict[str, Array]:
        keys, index = self.known(keys), range(len(self))[index]
        following = self._options.pad_narrow_data_to_multiple_of_target_len
        needed = dict.fromkeys([*keys, *(following[key][0] for key in keys if key in following)])
        rows = self._rows[self._starts[index] : self._starts[index + 1]].tolist()
        *inner, last = (self._part.read_in_epoch(row, needed, epoch, seed) for row in rows)
        pairs = list(zip(rows, inner, strict=False))
        return {key: np.concatenate([*(self._inner(row, seq, key) for row, seq in pairs), last[key]]) for key in keys}

    def _inner(self, row: int, seq: Mapping[str, Array], key: str) -> Array:
        array, length = seq[key], self._inner_length(key, lambda name: len(seq[name]))
        if (end := self._options.remove_in_between_postfix.get(key)) is not None:
            if array[-1:].tolist() != [end]:
                raise Error(
                    f"{self._part.origin(row)}: 'remove_in_between_postfix' expects {key!r} to end with {end}, but it "
                    f"ends with {show(array[-1:].tolist())}."
                )
            array = array[:-1]
        if length and not len(array):
            raise Error(f"{self._part.origin(row)}: {key!r} is empty, so it has no last frame to repeat.")
        padded: Array = array[np.minimum(np.arange(length), len(array) - 1)]
        return padded

    def lengths(self, key: str) -> Ints:
        def length_of(name: str) -> Ints:
            return np.asarray(self._part.lengths(name), np.int64)[self._rows]

        lengths, lasts = np.maximum(self._inner_length(key, length_of), 0), self._starts[1:] - 1
        lengths[lasts] = length_of(key)[lasts]
        return self._summed(lengths)

    def sorting_lengths(self) -> Ints:
        return self._summed(self._listed if self._options.seq_len_file else self._part.sorting_lengths()[self._rows])

    @functools.cached_property
    def _listed(self) -> Ints:
        return listed_lengths(self._options.seq_len_file, "seq_len_file", map(self._part.tag, self._rows.tolist()))

    def _summed(self, lengths: Ints) -> Ints:
        return np.asarray(np.add.reduceat(lengths, self._starts[:-1]), np.int64)

    def at_rates(self, rates: Mapping[str, int]) -> Dataset:
        return self._of(self._part.at_rates(rates))

    def for_training(self, epoch: int, seed: int) -> Dataset:
        return self._of(self._part.for_training(epoch, seed))

    def _of(self, part: Dataset) -> Dataset:
        changed = copy.copy(self)
        changed._part = part
        return changed

    def tag(self, index: int) -> str:
        return self._tags[index]

    def description(self) -> DataDescription:
        return self._part.description()
