"""Cutting sequences into chunks, and adding context at their borders."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.datasets.ordering import Ints
from tflayers.errors import Error, listing, show
from tflayers.options import Count, Mismatch, Parsed, PositiveInt, convert_option

ContextWindow: TypeAlias = Count | Mapping[str, Count] | Literal[False, ""] | None
_PerKey: TypeAlias = PositiveInt | Mapping[str, PositiveInt]


@dataclass(frozen=True)
class Chunking(Parsed):
    """A size and a step, for all keys or by key. A size of 0 turns it off."""

    expected = '"size:step", a size, or a pair (size, step) of numbers or of dicts by key'

    size: int | Mapping[str, int] = 0
    step: int | Mapping[str, int] = 0

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, str):
            if not re.fullmatch(r"( *\d{1,9} *(: *\d{1,9} *)?)?", value):
                raise Mismatch
            value = [int(part) for part in value.split(":") if part] or 0
        parts = value if isinstance(value, list | tuple) else [value]
        if len(parts) not in (1, 2) or not all(isinstance(part, int | np.integer | Mapping | None) for part in parts):
            raise Mismatch
        if not parts[0] or parts[0] == -1:
            return cls()
        size, step = (
            convert_option("chunking", part or parts[0], _PerKey, "each part of") for part in (parts[0], parts[-1])
        )
        if isinstance(step, Mapping) and not (isinstance(size, Mapping) and size.keys() == step.keys()):
            raise Error("the sizes and the steps must name the same keys.")
        return cls(size, step)


class Chunker:
    """Cuts the first axis of `keys`. Without a chunk size, each sequence is one piece."""

    def __init__(self, keys: Sequence[str], chunking: Chunking, min_size: int, context: Mapping[str, int]) -> None:
        self._for_all_keys = not isinstance(chunking.size, Mapping)
        self._sizes, self._steps = (_by_key(one, keys) for one in (chunking.size, chunking.step))
        self._steps = {key: self._steps[key] for key in self._sizes}
        self._min_size = min_size
        if chunking.size and not self._sizes:
            raise Error(
                f"'chunking' has nothing to cut: the keys that start with a time axis are {listing(keys) or 'none'}."
            )
        self._main = "data" if "data" in self._sizes else next(iter(self._sizes), None)
        windows = _by_key(context, keys)
        self._context = {key: ((width - 1) // 2, width // 2) for key, width in windows.items() if width > 1}
        self.keys = list({**self._sizes, **self._context})

    @property
    def makes_chunks(self) -> bool:
        return bool(self._sizes)

    def counts(self, lengths: Mapping[str, Ints], origin: Callable[[int], str]) -> Ints:
        """The pieces of each sequence. A chunk starts at every step, until `min_size` frames or fewer are left."""
        if self._main is None:
            return np.ones_like(lengths[self.keys[0]])
        main = lengths[self._main]
        for key in self._sizes if self._for_all_keys else ():
            if len(wrong := np.flatnonzero((lengths[key] != main) & (lengths[key] != 1))):
                index = int(wrong[0])
                raise Error(
                    f"{origin(index)}: 'chunking' cuts all keys alike, but {self._main!r} has {main[index]} frames and "
                    f"{key!r} has {lengths[key][index]}. Give sizes and steps by key, as in "
                    f"({show({self._main: 50, key: 25})}, {show({self._main: 20, key: 10})})."
                )
        return np.maximum(-((self._min_size - main) // self._steps[self._main]), np.minimum(main, 1))

    def span(self, key: str, length: Any, number: Any) -> tuple[Any, Any]:
        """Where piece `number` starts and ends in a sequence of `length`. Its context may lie outside."""
        start, end = 0, length
        if key in self._sizes:
            # A single frame, such as a speaker's label, belongs to every chunk.
            start = np.minimum(number * self._steps[key], length) * (length != 1)
            end = np.minimum(start + self._sizes[key], length)
        left, right = self._context.get(key, (0, 0))
        return start - left, end + right

    def piece(self, arrays: Mapping[str, NDArray[Any]], number: int) -> dict[str, NDArray[Any]]:
        pieces = dict(arrays)
        for key in arrays.keys() & self.keys:
            whole = arrays[key]
            start, end = self.span(key, len(whole), number)
            pieces[key] = whole[max(start, 0) : end]
            if key in self._context:
                zeros = (max(-start, 0), max(end - len(whole), 0))
                pieces[key] = np.pad(pieces[key], [zeros, *[(0, 0)] * (whole.ndim - 1)])
        return pieces


def _by_key(value: int | Mapping[str, int], keys: Sequence[str]) -> dict[str, int]:
    given = value if isinstance(value, Mapping) else dict.fromkeys(keys, value)
    return {key: given[key] for key in keys if given.get(key)}
