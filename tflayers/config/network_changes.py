"""Finds the epochs at which a config's network changes, without asking for every epoch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

_T = TypeVar("_T")
_STRIDES_PER_DOUBLING = 4


def turning_points(
    of_epoch: Callable[[int], _T], last: int, alike: Callable[[_T, _T], bool]
) -> Iterator[tuple[int, _T]]:
    """Epoch 1 and each later one up to `last` whose value is not like the one before, in order.

    The strides grow with the epoch, and one that ends on another value is halved. So a value that comes and goes within
    a stride is missed.
    """

    def within(low: int, before: _T, high: int, after: _T) -> Iterator[tuple[int, _T]]:
        if alike(before, after):
            return
        if high == low + 1:
            yield high, after
            return
        between = of_epoch(middle := (low + high) // 2)
        yield from within(low, before, middle, between)
        yield from within(middle, between, high, after)

    epoch, value = 1, of_epoch(1)
    yield epoch, value
    while epoch < last:
        later = min(epoch + max(epoch // _STRIDES_PER_DOUBLING, 1), last)
        yield from within(epoch, value, later, later_value := of_epoch(later))
        epoch, value = later, later_value
