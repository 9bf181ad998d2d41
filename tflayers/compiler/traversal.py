"""Walks over dependency graphs. None recurses, so depth has no limit."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T", bound=Hashable)


def reachable(roots: Iterable[_T], needs: Callable[[_T], Iterable[_T]]) -> Collection[_T]:
    """Calls `needs` once for each item, in an order that does not vary between runs."""
    seen = dict.fromkeys(roots)
    todo = list(seen)
    for item in todo:
        new = dict.fromkeys(need for need in needs(item) if need not in seen)
        seen |= new
        todo += new
    return seen


def in_dependency_order(roots: Iterable[_T], needs: Callable[[_T], Iterable[_T]]) -> tuple[list[_T], list[list[_T]]]:
    """Everything that `roots` need, each item after its needs; and one cycle for each item that closes any."""
    done: dict[_T, None] = {}
    cycles: dict[_T, list[_T]] = {}
    for root in roots:
        trail: dict[_T, Iterator[_T]] = {} if root in done else {root: iter(needs(root))}
        while trail:
            last = next(reversed(trail))
            item = next(trail[last], None)
            if item is None:
                done[trail.popitem()[0]] = None
            elif item in trail:
                if item not in cycles:
                    cycles[item] = [*itertools.dropwhile(functools.partial(operator.ne, item), trail)]
            elif item not in done:
                trail[item] = iter(needs(item))
    return list(done), list(cycles.values())
