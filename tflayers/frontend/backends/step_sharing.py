"""Lets `train_step` and `forward_step` share the layers that differ only in what each call makes anew.

`LayerGraph` makes equal layers once. But each call of a function such as `stft` makes its own Dim, and each `cond` or
loop its own block, so these layers and all that follow would appear once for each step. Here such dims are named by the
layer in which they first appear, which makes the steps comparable. The later step is then rewritten to use the earlier
one's layers and dims.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tflayers.compiler.traversal import reachable
from tflayers.frontend.backends.layer_graph import Block, Body, PendingLayer, ValueRef, as_key, mapped
from tflayers.tensor import Dim
from tflayers.tensor.dim import owned_dim
from tflayers.tensor.rewriting import atoms, substituted, unaliased


def share_layers(steps: Sequence[Collection[PendingLayer]], kept_dims: Iterable[Dim]) -> None:
    """`steps` has the marked layers of each step. It changes them, and those that they read.

    A dim in `kept_dims`, or one that several steps use, stands for itself alone.
    """
    nodes = [sorted(reachable(marked, _read_by), key=lambda node: node.serial) for marked in steps]
    dims = [{atom for node in own for atom in _atoms_of(node)} for own in nodes]
    users = Counter[Hashable](item for own in (*nodes, *dims) for item in own)
    users.update(atom for dim in kept_dims for atom in atoms(dim))
    first: dict[Hashable, tuple[PendingLayer, list[Dim]]] = {}
    for marked, own, own_dims in zip(steps, nodes, dims, strict=True):
        step = _Step(own, {dim for dim in own_dims if users[dim] == 1})
        for node in own:
            if users[node] == 1 and node.block is None and node.options.get("class") and node not in marked:
                key, new_dims = step.key_of(node)
                step.identify(node, new_dims, *first.setdefault(key, (node, new_dims)))
        for node in own:
            if users[node] == 1:
                node.options, node.reads = mapped(node.options, step.rewritten), mapped(node.reads, step.rewritten)


def _read_by(node: PendingLayer) -> list[PendingLayer]:
    return [ref.node for ref in node.reads]


def _atoms_of(node: PendingLayer) -> list[Dim]:
    dims = [dim for ref in node.reads for dim in ref.dims]
    mapped(node.options, lambda value: dims.append(value) if isinstance(value, Dim) else None)
    return [atom for dim in dims for atom in atoms(dim)]


class _Step:
    """`unseen` are the dims that this step alone has, until a layer has given them their meaning."""

    def __init__(self, nodes: Iterable[PendingLayer], unseen: set[Dim]) -> None:
        self._unseen, self._uses = unseen, Counter[Hashable]()
        self._twins: dict[PendingLayer, PendingLayer] = {}
        self._dims: dict[Dim, Dim] = {}
        self._blocks: dict[Block | None, list[PendingLayer]] = {}
        for node in nodes:
            self._blocks.setdefault(node.block, []).append(node)

    def key_of(self, node: PendingLayer) -> tuple[Hashable, list[Dim]]:
        """What it computes, with its new dims and the layers of its blocks as numbers. Also returns those dims."""
        numbered: dict[Dim, Dim] = {}
        inner: dict[PendingLayer, int] = {}
        aliased: list[Dim] = []

        def dim_key(dim: Dim) -> Dim:
            for atom in atoms(dim):
                if atom in self._unseen and atom not in numbered:
                    aliased.extend([dim_key(unaliased(atom))] if unaliased(atom) != atom else [])
                    numbered[atom] = owned_dim(atom.dimension, "new", f"{len(numbered)} {len(aliased)}")
            return substituted(dim, {atom: numbered.get(atom) or self._dims.get(atom, atom) for atom in atoms(dim)})

        def comparable(value: Any) -> Any:
            if isinstance(value, Body):
                members = self._blocks.get(value.block, [])
                inner.update({member: len(inner) + number for number, member in enumerate(members)})
                return mapped([*((one.source, one.options) for one in members), dict(value.results)], comparable)
            if isinstance(value, ValueRef):
                return inner.get(value.node, self._twins.get(value.node, value.node)), value.part
            return dim_key(value) if isinstance(value, Dim) else value

        key = as_key(mapped(node.options, comparable)), tuple(aliased)
        self._uses[key] += 1  # two calls in one step stay two, since they may draw random numbers
        return (key, self._uses[key]), list(numbered)

    def identify(self, node: PendingLayer, dims: list[Dim], twin: PendingLayer, twin_dims: list[Dim]) -> None:
        self._twins[node] = twin
        self._dims.update(zip(dims, twin_dims, strict=True))
        self._unseen.difference_update(dims)

    def rewritten(self, value: Any) -> Any:
        if isinstance(value, Body):
            return Body(value.block, mapped(dict(value.results), self.rewritten))
        if isinstance(value, ValueRef):
            return replace(value, node=self._twins.get(value.node, value.node))
        return substituted(value, self._dims) if isinstance(value, Dim) else value
