"""The dataset that joins the keys of others, sequence by sequence, by their tags."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.datasets.base import Array, Dataset
from tflayers.datasets.common_options import IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.options import one_path
from tflayers.datasets.ordering import Ints
from tflayers.datasets.text.files import composed
from tflayers.datasets.text.label_files import read_stored_tags, tag_list
from tflayers.errors import Error, located, show, suggest
from tflayers.options import option

_ONE_READER = threading.RLock()  # for the parts that cannot be read in parallel
_LIST_SOME = "To use only some sequences, list them in 'seq_list_file'."


class MetaOptions(IndexedOptions):
    paths = (*IndexedOptions.paths, "seq_list_file")
    # The parts know their lengths, dims and dtypes.
    without_effect = (*IndexedOptions.without_effect, "seq_lens_file", "data_dims", "data_dtypes")

    datasets: Mapping[str, Any] = option("Give a dict from name to dataset.")
    data_map: Mapping[str, tuple[str, str]] = option("Give a dict from key to (dataset's name, its key).")
    seq_order_control_dataset: str | None = option("The part that gives the sequences and their order.", default=None)
    seq_list_file: Any = option("The tags, or a dict with those of each part.", default=None)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        yield from super().conflicts(given)
        parts, data_map, control = map(given.get, ("datasets", "data_map", "seq_order_control_dataset"))
        if not isinstance(parts, Mapping) or not isinstance(data_map, Mapping):
            return
        if not data_map:
            yield "'data_map' is empty. Give it entries such as 'data': ('audio', 'data')."
        named = {
            f"'data_map' for {show(key)}": to[0] for key, to in data_map.items() if isinstance(to, list | tuple) and to
        }
        for where, name in (named | {"'seq_order_control_dataset'": control}).items():
            if isinstance(name, str) and name not in parts:
                yield f"{where} names the unknown dataset {show(name)}. {suggest(name, map(str, parts))}"

    def parts(self) -> dict[str, Any]:
        control = filter(None, [self.seq_order_control_dataset])
        return {name: self.datasets[name] for name in [*(name for name, _ in self.data_map.values()), *control]}


class MetaDataset(Dataset):
    def __init__(self, options: MetaOptions, parts: Mapping[str, Dataset]) -> None:
        super().__init__()
        self._parts, self._map = parts, options.data_map
        for key, (name, own_key) in self._map.items():
            with located(f"'data_map' for {key!r}"):
                parts[name].known([own_key])
        self.keys = {key: parts[name].keys[own] for key, (name, own) in self._map.items()}
        self.labels = {key: labels for key, (name, own) in self._map.items() if (labels := parts[name].labels.get(own))}
        self.vocabularies = {
            key: found for key, (name, own) in self._map.items() if (found := parts[name].vocabularies.get(own))
        }
        self.exact_lengths = all(part.exact_lengths for part in parts.values())
        self.reads_in_parallel = any(part.reads_in_parallel for part in parts.values())
        self._controlled = options.seq_order_control_dataset is not None
        self._lead = options.seq_order_control_dataset or self._map.get("data", next(iter(self._map.values())))[0]
        self._rows = self._matched(options)
        self.order_options = parts[self._lead].order_options if self._controlled else ()

    def _matched(self, options: MetaOptions) -> dict[str, Ints]:
        """For each part, its index of each of our sequences."""
        lead = self._parts[self._lead]
        if not options.seq_list_file:
            tags = [lead.tag(index) for index in range(len(lead))]
            others = {name: part for name, part in self._parts.items() if part is not lead}
            found = {name: rows_of(tags, name, part, f"the dataset {self._lead!r}") for name, part in others.items()}
            return dict.fromkeys(self._parts, np.arange(len(lead))) | found
        path = one_path(options.seq_list_file, "seq_list_file")
        stored = read_stored_tags(path)
        by_part = stored if isinstance(stored, Mapping) else dict.fromkeys(self._parts, stored)
        if missing := [name for name in self._parts if name not in by_part]:
            raise Error(f"{path}: there are no tags for the dataset {missing[0]!r}.")
        rows = {name: rows_of(tag_list(by_part[name], path), name, part, path) for name, part in self._parts.items()}
        if len(set(map(len, rows.values()))) > 1:
            raise Error(f"{path}: the lists differ in length: {show({name: len(one) for name, one in rows.items()})}.")
        return rows

    def __len__(self) -> int:
        return len(self._rows[self._lead])

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        return self.read_in_epoch(index, keys, 1, 0)

    def read_in_epoch(self, index: int, keys: Iterable[str], epoch: int, seed: int) -> dict[str, Array]:
        arrays = {}
        for key in self.known(keys):
            name, own = self._map[key]
            part = self._parts[name]
            with contextlib.nullcontext() if part.reads_in_parallel else _ONE_READER:
                arrays[key] = part.read_in_epoch(int(self._rows[name][index]), [own], epoch, seed)[own]
        return arrays

    def at_rates(self, rates: Mapping[str, int]) -> Dataset:
        parts = dict(self._parts)
        for key, (name, own) in self._map.items():
            if key in rates:
                parts[name] = parts[name].at_rates({own: rates[key]})
        return self._of(parts)

    def for_training(self, epoch: int, seed: int) -> Dataset:
        return self._of({name: part.for_training(epoch, seed) for name, part in self._parts.items()})

    def _of(self, parts: Mapping[str, Dataset]) -> Dataset:
        changed = copy.copy(self)
        changed._parts = parts
        return changed

    def tag(self, index: int) -> str:
        return self._parts[self._lead].tag(int(self._rows[self._lead][index]))

    def origin(self, index: int) -> str:
        return self._parts[self._lead].origin(int(self._rows[self._lead][index]))

    def description(self) -> DataDescription:
        return DataDescription.of_parts({name: part.description() for name, part in self._parts.items()}, self._map)

    def transcript(self, index: int, key: str) -> str | None:
        name, own = self._map[key]
        return self._parts[name].transcript(int(self._rows[name][index]), own)

    def lengths(self, key: str) -> Ints:
        name, own = self._map[self.known([key])[0]]
        return np.asarray(self._parts[name].lengths(own))[self._rows[name]]

    def sorting_lengths(self) -> Ints:
        if not self._controlled:
            return super().sorting_lengths()
        return self._parts[self._lead].sorting_lengths()[self._rows[self._lead]]

    def full_order(self, full_epoch: int = 1, seed: int = 0) -> Ints:
        if not self._controlled:
            return super().full_order(full_epoch, seed)
        return self._from_lead(self._parts[self._lead].full_order(full_epoch, seed))

    def epoch_order(self, epoch: int, seed: int) -> Ints:
        if not self._controlled:
            return super().epoch_order(epoch, seed)
        return self._from_lead(self._parts[self._lead].epoch_order(epoch, seed))

    def _from_lead(self, order: Ints) -> Ints:
        """Our sequences in an order of the leading part's, which `seq_list_file` may skip or repeat."""
        places = np.full(len(self._parts[self._lead]), -1)
        places[order] = np.arange(len(order))
        own = places[self._rows[self._lead]]
        return np.argsort(own, kind="stable")[np.count_nonzero(own < 0) :]


def rows_of(tags: Sequence[str], name: str, part: Dataset, source: str, advice: str = _LIST_SOME) -> Ints:
    """The part's index of each tag. `source` is what lists the tags."""
    own, tags = [composed(part.tag(index)) for index in range(len(part))], list(map(composed, tags))
    if own == tags:
        return np.arange(len(tags))
    rows: dict[str, int] = {}
    repeated = {tag for index, tag in enumerate(own) if rows.setdefault(tag, index) != index}
    if missing := [tag for tag in tags if tag not in rows]:
        like = f" Its tags are like {show(own[0])}." if own else ""
        raise Error(
            f"the dataset {name!r} lacks {len(missing):,} of the {len(tags):,} sequences of {source}, first "
            f"{show(missing[0])}.{like} {advice}"
        )
    if unclear := [tag for tag in tags if tag in repeated]:
        raise Error(f"{part.origin(rows[unclear[0]])}: the dataset {name!r} has this tag twice. Make its tags unique.")
    return np.array([rows[tag] for tag in tags], np.int64)
