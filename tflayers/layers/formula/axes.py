"""What is known of a tensor in a formula's graph: which of its axes hold the batch and the dynamic dims."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from tflayers.tensor import Dim, batch_dim

Factor: TypeAlias = Dim | int | None
"""None is a size that follows from the lengths in some other way, as after a slice of the time axis."""


class Untraceable(Exception):
    """An op moves values in a way that its rule cannot follow."""


@dataclass(frozen=True)
class Size:
    """The size of an axis, as the axes that were merged into it, the slowest first. Size 1 has no factor."""

    factors: tuple[Factor, ...] = ()

    @staticmethod
    def of(*factors: Factor) -> Size:
        merged: list[Factor] = []
        for factor in factors:
            if isinstance(factor, int) and merged and isinstance(last := merged[-1], int):
                merged[-1] = last * factor
            elif factor != 1:
                merged.append(factor)
        return Size(tuple(merged))

    def __mul__(self, other: Size | int) -> Size:
        return Size.of(*self.factors, *(other.factors if isinstance(other, Size) else [int(other)]))

    __rmul__ = __mul__

    @property
    def has_batch(self) -> bool:
        return batch_dim in self.factors

    @property
    def has_time(self) -> bool:
        return any(not isinstance(factor, int) and factor != batch_dim for factor in self.factors)

    @property
    def is_static(self) -> bool:
        return not self.has_batch and not self.has_time


ONE, BATCH, OTHER = Size(), Size((batch_dim,)), Size((None,))
Axes: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Tracked:
    axes: Axes | None  # None where the batch was lost track of
    is_data: bool = False  # whether it follows from the values of the sequences, and not just from lengths or chance
    content: NDArray[Any] | None = None  # of a shape, an axis or the like: ints, and a `Size` where it is not static

    @property
    def known_axes(self) -> Axes:
        if self.axes is None:
            raise Untraceable
        return self.axes

    @property
    def sizes_held(self) -> list[Size]:
        return [] if self.content is None else [item for item in self.content.flat if isinstance(item, Size)]

    def numbers(self) -> list[int]:
        if self.content is None or self.sizes_held:
            raise Untraceable
        return [int(item) for item in self.content.flat]

    def as_shape(self) -> Axes:
        if self.content is None:
            raise Untraceable
        return tuple(item if isinstance(item, Size) else Size.of(int(item)) for item in self.content.flat)

    def state(self) -> object:
        return self.axes, self.is_data, None if self.content is None else self.content.tolist()

    def merged(self, other: Tracked) -> Tracked:
        """What holds for both, such as the results of two branches."""
        if self.state() == other.state():
            return self
        is_data = self.is_data or other.is_data
        if self.axes is None or other.axes is None or len(self.axes) != len(other.axes):
            return Tracked(None, is_data)
        pairs = list(zip(self.axes, other.axes, strict=True))
        if any(a != b and (a.has_batch or b.has_batch) for a, b in pairs):
            return Tracked(None, is_data)
        return Tracked(tuple(a if a == b else OTHER for a, b in pairs), is_data)


@dataclass
class Findings:
    """How a formula reads its sources. With none of the first four, each frame's result follows from that frame."""

    reads_time: bool = False
    """A result depends on other frames, or on a length."""
    reads_batch: bool = False
    """A result changes with the other sequences by accident, as a maximum over all axes does."""
    unclear_op: str | None = None
    """The first op that may or may not move values from one sequence to another."""
    mixing_op: str | None = None
    """The first op that names the batch axis to do that."""
    is_random: bool = False
    may_fail_on_padding: bool = False

    @property
    def keeps_sequences_apart(self) -> bool:
        return not (self.reads_batch or self.unclear_op or self.mixing_op)

    def note(self, sizes: Iterable[Size]) -> None:
        """For axes that are read along, and for sizes that are used as numbers."""
        for size in sizes:
            self.reads_time |= size.has_time
            self.reads_batch |= size.has_batch


def reshaped(axes: Axes, wanted: Axes) -> Axes | None:
    """The axes after a reshape, in which the size -1 is the rest. None if it cuts across a dynamic axis."""
    factors = list(Size.of(*(factor for size in axes for factor in size.factors)).factors)
    if None in factors:
        return None
    free = wanted.index(Size.of(-1)) if Size.of(-1) in wanted else len(wanted)
    if (first := _taken(factors, wanted[:free])) is None:
        return None
    if free == len(wanted):
        return None if factors else first
    factors.reverse()
    if (last := _taken(factors, wanted[:free:-1])) is None:
        return None
    return (*first, *(Size.of(*size.factors[::-1]) for size in (Size(tuple(factors)), *last[::-1])))


def _taken(factors: list[Factor], wanted: Sequence[Size]) -> Axes | None:
    """Takes each size off the start of `factors`. A product of sizes may have its factors in any order."""
    result = []
    for size in wanted:
        dims = [factor for factor in size.factors if not isinstance(factor, int)]
        number, own = math.prod(factor for factor in size.factors if isinstance(factor, int)), list[Factor]()
        while dims or number != 1:
            if not factors:
                return None
            if not isinstance(head := factors.pop(0), int):
                if head not in dims:
                    return None
                dims.remove(head)
            elif head > 0 and number % head == 0:
                number //= head
            elif number > 1 and head % number == 0:
                factors.insert(0, head // number)
                head, number = number, 1
            else:
                return None
            own.append(head)
        result.append(Size.of(*own))
    return tuple(result)
