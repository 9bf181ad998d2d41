"""The layers that a model has asked for, before they have names."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tflayers.frontend.core.errors import callers, user_call, user_error
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.tensor import Dim
from tflayers.tensor.dim import leaves
from tflayers.tensor.rewriting import detached

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Block:
    """A branch, or the body of a loop."""

    parent: Block | None
    repeats: bool


def around(block: Block | None) -> Iterator[Block | None]:
    """The block, those that hold it, and at last None for the network itself."""
    while block is not None:
        yield block
        block = block.parent
    yield None


@dataclass(eq=False)
class PendingLayer:
    """A layer's dict, in which a `ValueRef` stands for a name."""

    options: dict[str, Any]
    hint: str
    block: Block | None = None
    reads: list[ValueRef] = field(default_factory=list)
    origin: str = ""
    module: Callable[[], Module | None] = lambda: None
    source: str | None = None  # for a node that is no layer: its key, read as "data:<key>"
    parameter: Parameter | None = None
    as_loss: Mapping[str, Any] | None = None  # the options of a copy layer whose `loss` is the sum of this one's values
    recompute_scope: str | None = None  # not among the options, because equal layers are one in any scope
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True)
class ValueRef:
    """The raw value of a tensor."""

    node: PendingLayer
    dims: frozenset[Dim]  # without the batch
    batched: bool  # the layer may have the batch where the tensor does not: it then holds the same for each sequence
    part: str | None = None

    @property
    def is_void(self) -> bool:
        """No layer can have an axis of size 0, so such a value is never computed."""
        return any(dim.dimension == 0 for dim in self.dims)


@dataclass(frozen=True, eq=False)
class Body:
    """The value of an option that is a network: a block, and the layers that it must have."""

    block: Block
    results: Mapping[str, ValueRef]


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """An option with `function` applied to all that is no list, tuple or dict."""
    if isinstance(value, dict):
        return {mapped(key, function): mapped(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(item, function) for item in value)
    return function(value)


def as_key(value: Any) -> Hashable:
    if isinstance(value, dict | list | tuple):
        return tuple(map(as_key, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return repr(value) if isinstance(value, int | float) else value  # True, 1 and 1.0 differ


def _calling_module() -> Callable[[], Module | None]:
    for frame in callers():
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(module := frame.f_locals.get("self"), Module):
            return weakref.ref(module)
    return lambda: None


class LayerGraph:
    """Makes each distinct layer once. It holds no user's Dim, only equal ones, so that those can be collected."""

    def __init__(self) -> None:
        self.block: Block | None = None
        self.recompute_scope: str | None = None
        self.givers: dict[Dim, ValueRef] = {}  # for each dynamic leaf, a value that brings its lengths
        self._nodes: dict[Hashable, PendingLayer] = {}
        self._dims: dict[Dim, Dim] = {}
        self._draws: Counter[Hashable] = Counter()

    def start_step(self) -> None:
        """Two random draws in one step differ. The same draw in two steps is one layer."""
        self._draws.clear()

    def own(self, dim: Dim) -> Dim:
        if dim not in self._dims:
            twin = detached(dim)
            self._dims[twin] = twin
        return self._dims[dim]

    def sees(self, ref: ValueRef) -> bool:
        return ref.node.block in around(self.block)

    def has_lengths(self, leaf: Dim) -> bool:
        return leaf in self.givers and self.sees(self.givers[leaf])

    def add(
        self,
        hint: str,
        options: Mapping[str, Any],
        *,
        defines: Iterable[Dim] = (),
        is_random: bool = False,
        stays: bool = False,
    ) -> PendingLayer:
        """What does not change from step to step of a loop goes before it, unless it is `is_random` or `stays`."""
        reads: list[ValueRef] = []
        needed: dict[Dim, None] = {}
        inner: list[ValueRef] = []

        def note(value: Any) -> Any:
            if isinstance(value, Dim):
                needed.update(dict.fromkeys(leaves(value := self.own(value))))
            elif isinstance(value, ValueRef):
                reads.append(value)
            elif isinstance(value, Body):
                inner.extend(value.results.values())
            return value

        spec = mapped(dict(options), note)
        given = {*defines, *(leaf for ref in reads for dim in ref.dims for leaf in leaves(dim))}
        if givers := [self.givers[leaf] for leaf in needed if leaf not in given and self.has_lengths(leaf)]:
            spec["lengths_from"] = list(dict.fromkeys(givers))
        reads += givers
        for ref in reads:
            self.need_usable(ref)
        block = self.block
        while block and block.repeats and not (is_random or stays or any(ref.node.block is block for ref in reads)):
            block = block.parent
        key: Hashable = block, as_key(spec)
        if is_random:
            self._draws[key] += 1
            key = key, self._draws[key]
        if key not in self._nodes:
            self._nodes[key] = PendingLayer(spec, hint, block, reads + inner, user_call()[0], _calling_module())
            self._nodes[key].recompute_scope = self.recompute_scope
        return self._nodes[key]

    def need_usable(self, ref: ValueRef) -> None:
        if not self.sees(ref):
            raise user_error(
                f"a tensor from inside a branch or a loop ({ref.node.origin}) is used outside it. "
                "Return it from the branch, or carry it in the loop's state."
            )
        if ref.is_void:
            raise user_error("the tensor has an axis of size 0. Such a tensor can only be joined to, or start a loop.")
