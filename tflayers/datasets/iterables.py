"""Sequences that the user's own Python code gives: a list, an iterable, or a function that returns one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Real
from typing import Any

import numpy as np

from tflayers.datasets.base import Array, Dataset, Example, KeyInfo
from tflayers.datasets.common_options import DatasetOptions, IndexedOptions
from tflayers.datasets.description import DataDescription
from tflayers.datasets.ordering import Ints
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error, listing, located, show
from tflayers.options import option
from tflayers.users_code import run_users_code

TAG, PROGRESS = "seq_tag", "complete_frac"
_OFFERED = ("epoch", "seed")
_END = object()


def is_source(value: object) -> bool:
    gives_items = isinstance(value, Iterable) or (isinstance(value, Sized) and hasattr(value, "__getitem__"))
    return (gives_items or callable(value)) and not isinstance(value, str | bytes | Mapping | set | np.ndarray)


class ListOptions(IndexedOptions):
    source: Any = option("Give a list of dicts.")

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        yield from super().conflicts(given)
        if given["source"] and not isinstance(first := given["source"][0], Mapping):
            yield (
                f"a list holds a dict of arrays for each sequence, not {show(first)}. "
                "For files, write {'class': 'HDFDataset', 'files': [...]}."
            )


class IterableOptions(DatasetOptions):
    source: Any = option("Give an iterable of dicts, or a function that returns one.")
    seq_ordering: str | None = option("An iterable keeps its own order.", default=None)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterable[str]:
        source = given.get("source", ())
        if given.get("seq_ordering") not in (None, "default"):
            yield "'seq_ordering' cannot reorder an iterable. Give a list, or shuffle by the argument 'epoch'."
        if _is_one_shot(source):
            yield "a generator can be read only once. Give the function that makes it: train = f, not train = f()."
        elif not is_source(source):
            yield f"'source' must be an iterable of dicts, or a function that returns one, not {show(source)}."
        elif _is_function(source):
            for name, parameter in _parameters(source).items():
                if parameter.default is parameter.empty and name not in _OFFERED:
                    yield f"the function takes the argument {name!r}, but is given only 'epoch' and 'seed'."


def _is_one_shot(source: object) -> bool:
    """An iterator of the user's own class is not: its `__iter__` may rewind it."""
    return isinstance(source, Iterator) and not inspect.isfunction(type(source).__iter__)


def _is_function(source: object) -> bool:
    return isinstance(source, type) or (callable(source) and not isinstance(source, Iterable))


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}
    named = {name: one for name, one in parameters.items() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
    takes_all = [one for one in parameters.values() if one.kind is one.VAR_KEYWORD]
    return named | (dict.fromkeys(_OFFERED, takes_all[0]) if takes_all else {})


class IterableDataset:
    """Sequences that come in their own order, anew for each pass. Their number need not be known."""

    def __init__(self, options: IterableOptions, vocabularies: Mapping[str, Vocabulary]) -> None:
        self._options, self.vocabularies = options, vocabularies
        self.labels = {key: vocabulary.labels for key, vocabulary in vocabularies.items()}
        self._last_result: object = None
        self.name = str(getattr(options.source, "__name__", type(options.source).__name__))

    @property
    def size(self) -> int | None:
        return None if _is_function(self._options.source) else _length(self._options.source)

    @property
    def may_be_sampled(self) -> bool:
        """Whether reading the first sequences surely takes nothing from the next pass."""
        return not isinstance(self._options.source, Iterator)

    def description(self) -> DataDescription:
        return DataDescription.of_labels({}, self.vocabularies)

    def start(self, full_epoch: int = 1, seed: int = 0) -> Any:
        """What the source gives for one pass."""
        source = self._options.source
        if not _is_function(source):
            return source
        offered = dict(zip(_OFFERED, self._options.epoch_and_seed(full_epoch, seed), strict=True))
        arguments = {name: offered[name] for name in _parameters(source) if name in offered}
        result = run_users_code(f"the dataset's function {self.name}", lambda: source(**arguments))
        if result is self._last_result and _is_one_shot(result):
            raise Error(f"the function {self.name} returned the same generator again. Make a new one for each call.")
        self._last_result = result
        return result

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return (record.arrays for record in self.records())

    def records(
        self,
        keys: Sequence[str] | None = None,
        optional: Sequence[str] = (),
        *,
        epoch: int | None = None,
        seed: int = 0,
    ) -> Iterator[Example]:
        """A whole pass, or one epoch of it. Without `keys`, all that hold numbers are read."""
        parts = 1 if epoch is None else self._options.partition_epoch
        passes_done, part = divmod((epoch or 1) - 1, parts)
        items = self.start(passes_done + 1, seed)
        total = _length(items) or self._options.estimated_num_seqs
        for position, item in enumerate(self._guarded(items)):
            if position % parts == part:
                tag = _tag(item, position)
                origin = f"{self.name}, sequence {show(tag)}"
                with located(origin):
                    wanted = _stored_keys(item, self.vocabularies) if keys is None else keys
                    arrays = {key: _array(item, key, self.vocabularies) for key in wanted}
                    arrays |= {key: _array(item, key, self.vocabularies) for key in optional if key in item}
                    fraction = _progress(item, min((position + 1) / total, 1.0) if total else None)
                yield Example(position, tag, origin, arrays, fraction)

    def _guarded(self, items: Any) -> Iterator[Any]:
        if not is_source(items) or _is_function(items):
            raise Error(
                f"the dataset's function {self.name} must yield dicts or return an iterable, not {show(items)}."
            )
        what = f"the iterable {self.name}"
        by_index = not isinstance(items, Iterable)
        iterator = run_users_code(what, lambda: map(items.__getitem__, range(len(items))) if by_index else iter(items))
        count = 0
        while (item := run_users_code(f"{what}, after {count:,} sequences,", lambda: next(iterator, _END))) is not _END:
            count += 1
            yield item


class ListDataset(Dataset):
    def __init__(self, items: Sequence[Any], vocabularies: Mapping[str, Vocabulary]) -> None:
        super().__init__()
        self._items, self._lengths = items, dict[str, Ints]()
        keys = _stored_keys(items[0], vocabularies) if items else []
        self.vocabularies = vocabularies
        self.labels = {key: vocabulary.labels for key, vocabulary in vocabularies.items()}
        self.keys = {key: info_of(array) for key, array in self.read(0, keys).items()} if items else {}

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int, keys: Iterable[str]) -> dict[str, Array]:
        with located(self.origin(index)):
            return {key: _array(self._items[index], key, self.vocabularies) for key in keys}

    def tag(self, index: int) -> str:
        return _tag(self._items[index], range(len(self))[index])

    def origin(self, index: int) -> str:
        return f"the list, sequence {show(self.tag(index))}"

    def transcript(self, index: int, key: str) -> str | None:
        value = self._items[index][key]
        return self.vocabularies[key].as_spelled(value) if isinstance(value, str) else None

    def lengths(self, key: str) -> Ints:
        if key not in self._lengths:
            self._lengths[key] = np.array([len(self.read(i, [key])[key]) for i in range(len(self))], np.int64)
        return self._lengths[key]

    def check_fits(self, expected: Mapping[str, KeyInfo]) -> None:
        """Shapes may differ between sequences, so they are checked batch by batch."""
        for key in expected:
            self.lengths(key)


def info_of(array: Array) -> KeyInfo:
    dim = array.shape[-1] if array.ndim > 1 else None
    return KeyInfo((None, *array.shape[1:]), array.dtype.name, dim, sparse=dim is None and array.dtype.kind in "iu")


def _length(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except (TypeError, NotImplementedError):  # loaders over streams have a `__len__` that fails
        return None


def _tag(item: object, position: int) -> str:
    tag = item.get(TAG) if isinstance(item, Mapping) else None
    return f"seq-{position}" if tag is None else tag.decode(errors="replace") if isinstance(tag, bytes) else str(tag)


def _progress(item: Mapping[str, Any], otherwise: float | None) -> float | None:
    fraction = item.get(PROGRESS)
    if fraction is not None and not (isinstance(fraction, Real) and 0 <= float(fraction) <= 1 + 1e-6):
        raise Error(f"{PROGRESS!r} must be a number from 0 to 1, not {show(fraction)}.")
    return otherwise if fraction is None else min(float(fraction), 1.0)


def _as_dict(item: object) -> Mapping[str, Any]:
    if not isinstance(item, Mapping):
        raise Error(f'a sequence is a dict such as {{"data": array}}, not a {type(item).__name__}.')
    return item


def _stored_keys(item: object, vocabularies: Mapping[str, Vocabulary]) -> list[str]:
    return [
        key
        for key, value in _as_dict(item).items()
        if key not in (TAG, PROGRESS) and (key in vocabularies or not isinstance(value, str | bytes | None))
    ]


def _array(item: object, key: str, vocabularies: Mapping[str, Vocabulary]) -> Array:
    """A copy, since the user's code may fill the same buffer again. A single number becomes one frame."""
    if key not in (given := _as_dict(item)):
        raise Error(f"the key {key!r} is missing. It has {listing(given) or 'none'}.")
    value = given[key]
    if isinstance(value, str):
        if key not in vocabularies:
            raise Error(f"{key!r} is text. Give labels, or add a 'vocab' to this key's entry in extern_data.")
        value = vocabularies[key].get_seq(value)
    try:
        array = np.atleast_1d(np.asarray(value)).copy()
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"{key!r} is not a rectangular array: {show(value)}.") from None
    if array.dtype.kind not in "biufc":
        raise Error(f"{key!r} must hold numbers, not {show(value)}.")
    return array if array.size or hasattr(value, "dtype") else array.astype(np.int32)
