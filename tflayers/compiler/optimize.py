"""Passes that turn a plan into one for inference alone. Each keeps the results, and the numbers of the nodes."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.compiler.plan import Node, Plan, Port, origins
from tflayers.layers.concat import CopyLayer
from tflayers.layers.containers import Branch, ChosenBranch
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.core.properties import FoldableWeights, FoldContext
from tflayers.layers.core.target import Optimization
from tflayers.tensor import Dim
from tflayers.tensor.matching import match_dims

_Array: TypeAlias = NDArray[Any]
_LARGE = 1024  # values


@dataclass(frozen=True)
class InferenceNetwork:
    """The part of a trained network that gives `ports`."""

    plan: Plan
    ports: Sequence[Port]
    params: Mapping[str, _Array]
    evaluate: Callable[[InferenceNetwork, Port], _Array]  # a value that needs no data, with the axes of its template


def decided(plan: Plan, indices: Iterable[int]) -> Plan:
    """Of those nodes, a `cond` or `switch` that is decided outside training becomes the side that it takes."""
    nodes, known, moved = list(plan.nodes), dict[Port, bool | None](), dict[str | None, str | None]()
    for index in indices:
        node = nodes[index] = _with_side_taken(plan, nodes[index], known, moved)
        if node.layer is not None and node.out.dtype == "bool" and not node.out.dims:
            known[Port(index)] = node.layer.known_truth(*map(known.get, node.sources))
    for index, node in enumerate(nodes):
        while nodes[index].branch in moved:
            nodes[index] = replace(node, branch=moved[nodes[index].branch])
    return replace(plan, nodes=tuple(nodes))


def _with_side_taken(
    plan: Plan, node: Node, known: Mapping[Port, bool | None], moved: dict[str | None, str | None]
) -> Node:
    """`moved` is told of a branch whose nodes now belong to the branch around it."""
    if node.layer is None or not (refs := node.layer.side_taken(lambda ref: known.get(node.refs[ref]))):
        return node
    if isinstance(refs[0], Branch):
        moved[f"{node.path}/{refs[0].name}"] = node.branch
    else:
        x, out = (with_batch(data) for data in (plan.template(node.refs[refs[0]]), node.out))
        if not len(match_dims(x, out)) == len(x.dims) == len(out.dims):  # a switch would broadcast it
            return node
    return replace(node, layer=ChosenBranch(parts=node.parts), sources=tuple(node.refs[ref] for ref in refs), refs={})


class _Folding:
    """Moves a scale and a shift of each feature into the weights of the conv or linear layer that nothing else reads.

    They are those of a batch norm that uses stored statistics alone, or the same arithmetic spelt out in `combine`.
    """

    def __init__(self, net: InferenceNetwork) -> None:
        self._net, self._plan, self._needed = net, net.plan, net.plan.needed(net.ports)
        self._nodes, self._params = list(net.plan.nodes), dict(net.params)
        read = [*net.ports, *(port for loop in net.plan.loops.values() for port in loop.ports)]
        self._reads = Counter([*read, *(port for index in self._needed for port in self._nodes[index].ports)])
        self._reader = {port: index for index in self._needed for port in self._nodes[index].sources}
        self._users = Counter(name for index in self._needed for name in self._nodes[index].params.values())
        self._fixed: set[int] = set()  # the nodes that are the same in every run
        for index in self._needed:
            if _is_fixed(node := self._nodes[index]) and self._fixed.issuperset(node.needs):
                self._fixed.add(index)

    def run(self) -> InferenceNetwork:
        for index in self._needed:
            if (layer := self._nodes[index].layer) is not None and (weights := layer.foldable_weights()):
                self._fold_into(index, weights)
        shapes = {name: array.shape for name, array in self._params.items()}
        plan = replace(self._plan, nodes=tuple(self._nodes), params=shapes)
        return replace(self._net, plan=plan, params=self._params)

    def _fold_into(self, index: int, weights: FoldableWeights) -> None:
        first = self._nodes[index]
        if (
            index in self._fixed
            or first.derived_params
            or not all(port.node in self._fixed for port in first.refs.values())
        ):
            return
        if self._shares_large_weights(first, weights):  # folding would store them twice
            return
        port, feature, folded = Port(index), first.out.feature_dim, {}
        scale, shift = np.ones(first.out.dim or 0), np.zeros(first.out.dim or 0)
        while self._reads[port] == 1 and port in self._reader and feature is not None:
            node = self._nodes[at := self._reader[port]]
            parts_read = any(self._reads[Port(at, part)] for part in node.parts)
            if not parts_read and (affine := self._affine(node, port, feature)) is not None:
                scale, shift = scale * affine[0], shift * affine[0] + affine[1]
                folded[at] = replace(node, layer=CopyLayer(), sources=(port,), refs={}, params={}, parts={})
                port = Port(at)
            elif (passed := _passed_on(self._plan, at, port, feature)) is not None:
                port, feature = passed
            else:
                break
        if folded and np.isfinite([scale, shift]).all():
            self._nodes[index] = self._rescaled(index, weights, scale, shift)
            for at, node in folded.items():
                self._nodes[at] = node

    def _shares_large_weights(self, node: Node, own: FoldableWeights) -> bool:
        if (ref := getattr(node.layer, own.option)) is None:
            name = node.params[own.weights]
            return self._users[name] > 1 and self._params[name].size >= _LARGE
        ports = list(origins(self._nodes, node.refs[ref]))
        size = math.prod(dim.dimension or 1 for dim in self._plan.template(ports[0]).dims)
        return any(self._reads[port] > 1 for port in ports) and size >= _LARGE

    def _affine(self, node: Node, port: Port, feature: Dim) -> tuple[Any, Any] | None:
        def constant(at: Port) -> _Array | None:
            return self._net.evaluate(self._net, at).astype(np.float64) if at.node in self._fixed else None

        ctx = FoldContext(
            node.out,
            feature,
            self._plan.behavior_version,
            {own: self._params[name].astype(np.float64) for own, name in node.params.items()},
            list(map(self._plan.template, node.sources)),
            node.sources.index(port),
            lambda position: constant(node.sources[position]),
            lambda ref: constant(node.refs[ref]),
        )
        return node.layer.scale_and_shift(ctx) if node.layer and not node.derived_params else None

    def _rescaled(self, index: int, own: FoldableWeights, scale: _Array, shift: _Array) -> Node:
        node, option, axis = self._nodes[index], own.option, own.out_axis
        layer: Any = copy.copy(node.layer)
        weights = self._value(node, own.weights, getattr(layer, option), getattr(layer, f"{option}_axes"))
        weights = weights if own.rank in (None, weights.ndim) else weights[:, None]
        bias = self._value(node, own.bias, layer.bias, None) if layer.bias or own.bias in node.params else 0
        arrays = {
            own.weights: np.moveaxis(np.moveaxis(weights, axis, -1) * scale, -1, axis),
            own.bias: bias * scale + shift,
        }
        params = {name: f"{node.path}/{name} (folded in node {index})" for name in arrays}
        self._params |= {params[name]: np.asarray(x, np.float32) for name, x in arrays.items()}
        vars(layer).update({option: None, f"{option}_axes": None, "bias": None, "with_bias": True})
        return replace(node, layer=layer, refs={}, params=params)

    def _value(self, node: Node, name: str, ref: LayerRef | None, axes: Sequence[Dim] | None) -> _Array:
        if ref is None:
            return self._params[node.params[name]]
        dims = self._plan.template(node.refs[ref]).dims
        return self._net.evaluate(self._net, node.refs[ref]).transpose([dims.index(dim) for dim in axes or dims])


def _is_fixed(node: Node) -> bool:
    """Whether it gives the same in every run, if the nodes that it reads do."""
    is_static = all(dim.is_static() for data in (node.out, *node.parts.values()) for dim in data.dims)
    return is_static and not node.block and node.layer is not None and node.layer.is_random(training=False) is False


def _passed_on(plan: Plan, index: int, port: Port, feature: Dim) -> tuple[Port, Dim] | None:
    """Where a node that does not change the values at `port` has them, and their features there."""
    node = plan.nodes[index]
    assert node.layer is not None
    if (renamed := node.layer.renamed_dims()) is None and (
        not node.layer.is_identity() or node.layer.runs_users_code()
    ):
        return None
    result, feature = Port(index, [None, *node.parts][node.sources.index(port)]), (renamed or {}).get(feature, feature)
    return (result, feature) if feature in plan.template(result).dims else None


def for_inference(net: InferenceNetwork, disabled: Collection[Optimization]) -> InferenceNetwork:
    if "resolve_train_flag" not in disabled:
        net = replace(net, plan=decided(net.plan, net.plan.needed(net.ports)))
    return net if "fold_batch_norm" in disabled else _Folding(net).run()
