"""`Cache`: values that several modules share, such as one positional encoding."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.dims import by_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.structures import flattened, map_leaves
from tflayers.frontend.core.tensor import Tensor, template
from tflayers.frontend.ops.reshape import renamed
from tflayers.options import PositiveInt
from tflayers.tensor import Dim
from tflayers.tensor.dim import plain
from tflayers.tensor.rewriting import detached, substituted


@dataclass(frozen=True)
class _Entry:
    dims: list[Dim]  # those of its key
    value: Any
    generation: object
    raws: list[Any]  # those of its key, kept so that their ids stay theirs


def _with_dims(x: Tensor, new: Any) -> Tensor:
    """The same raw value under other Dim objects."""
    sparse_dim, feature_dim = (dim and new(dim) for dim in (x.sparse_dim, x.feature_dim))
    return template(map(new, x.dims), x.dtype, sparse_dim, feature_dim).holding(x.raw_tensor)


def _detached(leaf: Any) -> Any:
    return detached(leaf) if isinstance(leaf, Dim) else _with_dims(leaf, detached) if isinstance(leaf, Tensor) else leaf


class Cache:
    """Keeps the `max_size` values that were last used.

    In a key, dims of the same lengths count as equal, and a hit comes in the caller's own. No dim is kept alive, and a
    tensor is only handed to the network, or eager batch, that it was made for.
    """

    def __init__(self, max_size: int) -> None:
        self.max_size: int = checked("max_size", max_size, PositiveInt)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def _parsed(self, key: Any) -> tuple[Hashable, list[Dim], list[Any]]:
        dims: list[Dim] = []
        raws: list[Any] = []

        def part(leaf: Any) -> Hashable:
            if isinstance(leaf, Tensor):
                raws.append(leaf.raw_tensor)
                return id(raws[-1]), *map(part, leaf.dims)
            if isinstance(leaf, Dim):
                dims.extend([] if leaf in dims else [leaf])
                return Dim, dims.index(leaf), detached(plain(by_lengths(leaf)))
            if not isinstance(leaf, Hashable):
                raise user_error(f"{show(leaf)} cannot be part of a key, because it has no hash")
            return leaf

        return tuple((path, part(leaf)) for path, leaf in flattened(key).items()), dims, raws

    def set(self, key: Any, value: Any) -> None:
        own, dims, raws = self._parsed(key)
        self._entries.pop(own, None)
        self._entries[own] = _Entry(list(map(detached, dims)), map_leaves(_detached, value), backend().generation, raws)
        if len(self._entries) > self.max_size:
            self._entries.popitem(last=False)

    def get(self, key: Any, default: Any = None) -> Any:
        own, dims, _ = self._parsed(key)
        if (entry := self._entries.get(own)) is None:
            return default
        tensors = [leaf for leaf in flattened(entry.value).values() if isinstance(leaf, Tensor)]
        if not all(entry.generation is backend().generation and backend().holds(x.raw_tensor) for x in tensors):
            return default
        self._entries.move_to_end(own)
        pairs = dict(zip(entry.dims, dims, strict=True))

        def as_callers(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return substituted(leaf, pairs) if isinstance(leaf, Dim) else leaf
            moves = {dim: new for dim in leaf.dims if (new := substituted(dim, pairs)) != dim}
            for old, new in list(moves.items()):
                if new in leaf.dims:  # two dims change places, so one waits under another name
                    leaf, moves[old.alias("cached")] = renamed(leaf, old, old.alias("cached")), moves.pop(old)
            for old, new in moves.items():
                leaf = renamed(leaf, old, new)
            y = _with_dims(leaf, lambda dim: next((own for own in dims if own == dim), dim))
            y.sparse_dim = leaf.sparse_dim and substituted(leaf.sparse_dim, pairs)
            return y

        return map_leaves(as_callers, entry.value)
