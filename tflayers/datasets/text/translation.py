"""The dataset for translation: two texts whose lines pair up."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from tflayers.datasets.base import Array, Dataset
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import one_path
from tflayers.datasets.ordering import Ints
from tflayers.datasets.text.files import no_such_file, read_lines
from tflayers.datasets.text.label_store import LabelStore
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error, listing, located, show
from tflayers.options import option

_SIDES = {"data": "source", "classes": "target"}
_VOCABULARY_ENDINGS = (".pkl", "", ".json", ".txt")


class TranslationOptions(IndexedOptions):
    paths = (*IndexedOptions.paths, "path")
    unsupported = MappingProxyType({**IndexedOptions.unsupported, "seq_list_file": None})

    path: Any = option("Give the folder with source.<file_postfix> and target.<file_postfix>.")
    file_postfix: str = option("Give the ending of the texts' names, such as 'train'.")
    source_postfix: str = option("Words that end each source sentence.", default="")
    target_postfix: str = option("Words that end each target sentence.", default="")
    source_only: bool = option("Reads no targets.", default=False)
    search_without_reference: bool = option("Reads no targets, but their vocabulary.", default=False)
    unknown_label: str | Mapping[str, str | None] | None = option("For all keys, or by key.", default=None)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        yield from super().conflicts(given)
        for key in by_key if isinstance(by_key := given.get("unknown_label"), Mapping) else ():
            if key not in _SIDES:
                yield f"'unknown_label' names the key {show(key)}, but the keys are {listing(_SIDES)}."

    def vocabularies(self) -> dict[str, Vocabulary]:
        keys = ["data"] if self.source_only else _SIDES
        return {key: _vocabulary(one_path(self.path, "path"), key, self) for key in keys}

    def description(self) -> DataDescription:
        return DataDescription.of_labels({}, self.vocabularies())

    def named_files(self) -> list[str]:
        stems = [os.path.join(one_path(self.path, "path"), side) for side in _SIDES.values()]
        endings = [self.file_postfix, f"{self.file_postfix}.gz", *(f"vocab{one}" for one in _VOCABULARY_ENDINGS)]
        return super().named_files() + [f"{stem}.{ending}" for stem in stems for ending in endings]


class _Side:
    """The labels of each line of one side, blank lines included."""

    def __init__(self, path: str, vocabulary: Vocabulary) -> None:
        self.path, self.store = path, LabelStore(vocabulary.num_labels)
        filled = array("q")
        for number, line in read_lines(path, counted=True):
            try:
                self.store.append(vocabulary.get_seq(line))
            except Error as error:
                raise Error(f"{path}, line {number}: {error}") from None
            if line.strip():
                filled.append(number - 1)
        self.filled: Ints = np.array(filled, np.int64)


class TranslationDataset(Dataset):
    def __init__(self, options: TranslationOptions) -> None:
        super().__init__()
        folder = one_path(options.path, "path")
        self.vocabularies = options.vocabularies()
        keys = list(self.vocabularies)
        self.labels = {key: vocabulary.labels for key, vocabulary in self.vocabularies.items()}
        self._texts = {
            key: _Side(_first_of(folder, f"{_SIDES[key]}.{options.file_postfix}", ("", ".gz")), self.vocabularies[key])
            for key in (keys[:1] if options.search_without_reference else keys)
        }
        self.keys = {key: text.store.info for key, text in self._texts.items()}
        source = self._texts["data"]
        self._rows = _paired(source, self._texts["classes"]) if "classes" in self.keys else {"data": source.filled}

    def __len__(self) -> int:
        return len(self._rows["data"])

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        return {key: self._texts[key].store[self._rows[key][index]] for key in self.known(keys)}

    def tag(self, index: int) -> str:
        return f"line-{range(len(self))[index]}"

    def origin(self, index: int) -> str:
        return f"{self._texts['data'].path}, line {self._rows['data'][index] + 1}, sequence {show(self.tag(index))}"

    def lengths(self, key: str) -> Ints:
        self.known([key])
        return self._texts[key].store.lengths()[self._rows[key]]


def _first_of(folder: str, stem: str, endings: tuple[str, ...]) -> str:
    paths = [os.path.join(folder, stem + ending) for ending in endings]
    if not (found := next(filter(os.path.exists, paths), None)):
        raise Error(no_such_file(paths[0]))
    return found


def _vocabulary(folder: str, key: str, options: TranslationOptions) -> Vocabulary:
    side, unknown = _SIDES[key], options.unknown_label
    vocabulary = Vocabulary(
        _first_of(folder, f"{side}.vocab", _VOCABULARY_ENDINGS),
        unknown_label=unknown.get(key) if isinstance(unknown, Mapping) else unknown,
    )
    with located(f"option '{side}_postfix'"):
        vocabulary.seq_postfix = vocabulary.get_seq(vars(options)[f"{side}_postfix"])
    return vocabulary


def _paired(source: _Side, target: _Side) -> dict[str, Ints]:
    """The lines that belong together. A blank line is either an empty sentence or of no meaning."""
    first, second = source.filled, target.filled
    either = np.union1d(first, second)
    by_line = not len(either) or either[-1] < min(len(source.store), len(target.store))
    if len(first) == len(second) < len(either):
        # Skipping the blank lines fits too. That is safe only if it alone fits, and only one text has any to skip.
        if by_line or not any(lines[-1] == len(lines) - 1 for lines in (first, second)):
            raise Error(
                f"{source.path}, line {np.setxor1d(first, second)[0] + 1}: only one of this file and {target.path} is "
                "blank here, and the other is further down. So it is unclear which lines pair up. Remove the blank "
                "lines, or the pairs with them."
            )
        return {"data": first, "classes": second}
    if not by_line:
        raise Error(
            f"{source.path} has {len(first):,} sentences in {len(source.store):,} lines, but {target.path} has "
            f"{len(second):,} in {len(target.store):,}. Each source line needs its target line."
        )
    return {"data": either, "classes": either}
