"""Passes that turn a plan into one for inference alone. Each keeps the results, and the numbers of the nodes."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.compiler.plan import Node, Plan, Port
from tflayers.layers.activation import ActivationLayer, Dropout
from tflayers.layers.combine import CombineLayer, SwitchLayer
from tflayers.layers.concat import CopyLayer
from tflayers.layers.constants import ConstantLayer
from tflayers.layers.containers import Branch, ChosenBranch, CondLayer, SubnetworkLayer
from tflayers.layers.conv import ConvLayer
from tflayers.layers.core.layer import LayerRef, is_builtin
from tflayers.layers.linear import LinearLayer
from tflayers.layers.norm import BatchNormLayer
from tflayers.layers.reinterpret import ReinterpretDataLayer, Relabel
from tflayers.layers.run_state import RandomLayer, RunStateLayer
from tflayers.layers.transposed_conv import TransposedConvLayer
from tflayers.tensor import Dim

_Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class InferenceNetwork:
    """The part of a trained network that gives `ports`."""

    plan: Plan
    ports: Sequence[Port]
    params: Mapping[str, _Array]
    evaluate: Callable[[InferenceNetwork, Port], _Array]  # a value that needs no data, with the axes of its template


def resolve_train_flag(net: InferenceNetwork) -> InferenceNetwork:
    return replace(net, plan=decided(net.plan, net.plan.needed(net.ports)))


def decided(plan: Plan, indices: Iterable[int]) -> Plan:
    """Of those nodes, a `cond` or `switch` that is decided outside training becomes the side that it takes."""
    nodes, known, moved = list(plan.nodes), dict[Port, bool](), dict[str | None, str | None]()
    for index in indices:
        node = nodes[index]
        if isinstance(layer := node.layer, CondLayer | SwitchLayer):
            holds = layer.condition if isinstance(layer.condition, bool) else known.get(node.refs[layer.condition])
            if holds is not None:
                nodes[index] = _taken(plan, node, layer, holds, moved)
        if (value := _truth(nodes[index], known)) is not None:
            known[Port(index)] = value
    for index, node in enumerate(nodes):
        while nodes[index].branch in moved:
            nodes[index] = replace(node, branch=moved[nodes[index].branch])
    return replace(plan, nodes=tuple(nodes))


def _taken(
    plan: Plan, node: Node, layer: CondLayer | SwitchLayer, holds: bool, moved: dict[str | None, str | None]
) -> Node:
    if isinstance(layer, CondLayer):
        side = layer.true_layer if holds else layer.false_layer
        refs: list[LayerRef] = [side, *(Branch(side.name, name) for name in layer.results)]
        if isinstance(side, Branch):
            moved[f"{node.path}/{side.name}"] = node.branch
    else:
        choice = layer.true_from if holds else layer.false_from
        if not isinstance(choice, LayerRef) or set(plan.template(node.refs[choice]).dims) != set(node.out.dims):
            return node
        refs = [choice]
    return replace(node, layer=ChosenBranch(parts=node.parts), sources=tuple(node.refs[ref] for ref in refs), refs={})


def _truth(node: Node, known: Mapping[Port, bool]) -> bool | None:
    layer, given = node.layer, [known.get(port) for port in node.sources]
    if node.out.dtype != "bool" or node.out.dims:
        return None
    if isinstance(layer, RunStateLayer | ConstantLayer):
        return isinstance(layer, ConstantLayer) and bool(layer.value)
    if isinstance(layer, CopyLayer | SubnetworkLayer | ChosenBranch):
        return given[0]
    if isinstance(layer, ActivationLayer) and layer.activation and layer.activation.text == "logical_not":
        return None if given[0] is None else not given[0]
    if isinstance(layer, CombineLayer) and layer.kind in ("logical_and", "logical_or"):
        decisive = layer.kind == "logical_or"
        return decisive if decisive in given else None if None in given else not decisive
    return None


def fold_batch_norm(net: InferenceNetwork) -> InferenceNetwork:
    """A scale and a shift for each feature go into the weights of the conv or linear layer that nothing else reads.

    They are those of a batch norm that uses stored statistics alone, or the same arithmetic spelt out in `combine`.
    """
    return _Folding(net).run()


class _Folding:
    def __init__(self, net: InferenceNetwork) -> None:
        self._net, self._plan, self._needed = net, net.plan, net.plan.needed(net.ports)
        self._nodes, self._params = list(net.plan.nodes), dict(net.params)
        read = [*net.ports, *(port for loop in net.plan.loops.values() for port in loop.ports)]
        self._reads = Counter([*read, *(port for index in self._needed for port in self._nodes[index].ports)])
        self._reader = {port: index for index in self._needed for port in self._nodes[index].sources}
        self._fixed: set[int] = set()  # the nodes that are the same in every run
        for index in self._needed:
            if _is_fixed(node := self._nodes[index]) and self._fixed.issuperset(node.needs):
                self._fixed.add(index)

    def run(self) -> InferenceNetwork:
        for index in self._needed:
            if isinstance(self._nodes[index].layer, LinearLayer | ConvLayer | TransposedConvLayer):
                self._fold_into(index)
        shapes = {name: array.shape for name, array in self._params.items()}
        plan = replace(self._plan, nodes=tuple(self._nodes), params=shapes)
        return replace(self._net, plan=plan, params=self._params)

    def _fold_into(self, index: int) -> None:
        first = self._nodes[index]
        if index in self._fixed or not all(port.node in self._fixed for port in first.refs.values()):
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
            self._nodes[index] = self._rescaled(index, scale, shift)
            for at, node in folded.items():
                self._nodes[at] = node

    def _affine(self, node: Node, port: Port, feature: Dim) -> tuple[Any, Any] | None:
        layer, version = node.layer, self._plan.behavior_version
        if isinstance(layer, BatchNormLayer) and node.out.feature_dim == feature and layer.is_fixed(version):
            own = {name.rpartition("/")[2].rpartition("_")[2]: self._params[x] for name, x in node.params.items()}
            given = {name: node.refs.get(vars(layer).get(name)) for name in ("mean", "variance", "gamma", "beta")}  # type: ignore[arg-type]
            if any(at and at.node not in self._fixed for at in given.values()):
                return None
            own |= {name: self._net.evaluate(self._net, at) for name, at in given.items() if at}
            own = {name: np.ravel(array).astype(np.float64) for name, array in own.items()}
            scale = own.get("gamma", 1) / np.sqrt(own["variance"] + layer.epsilon)
            return scale, own.get("beta", 0) - own["mean"] * scale
        if not isinstance(layer, CombineLayer) or layer.with_bias or len(node.sources) != 2:
            return None
        is_first = node.sources[0] == port
        other = node.sources[is_first]
        kinds = ("add", "sub", "mul", "truediv")[: 4 if is_first else 3]
        if layer.kind not in kinds or other.node not in self._fixed or set(self._plan.template(other).dims) - {feature}:
            return None
        value = self._net.evaluate(self._net, other).astype(np.float64)
        if layer.kind in ("add", "sub"):
            return (1, value) if layer.kind == "add" else (1, -value) if is_first else (-1, value)
        with np.errstate(divide="ignore"):
            return value if layer.kind == "mul" else 1 / value, 0

    def _rescaled(self, index: int, scale: _Array, shift: _Array) -> Node:
        node = self._nodes[index]
        layer: Any = copy.copy(node.layer)
        if isinstance(layer, LinearLayer):
            names, option, axis = ("W", "b"), "weights", 0 if layer.use_transposed_weights else -1
        elif isinstance(layer, ConvLayer):
            names, option, axis = ("W", "bias"), "filter", -1
        else:
            names, option, axis = ("W_native_transposed_conv", "bias"), "filter", -2
        weights = self._value(node, names[0], getattr(layer, option), getattr(layer, f"{option}_axes"))
        if isinstance(layer, TransposedConvLayer) and weights.ndim == 3:
            weights = weights[:, None]
        bias = self._value(node, names[1], layer.bias, None) if layer.bias or names[1] in node.params else 0
        arrays = np.moveaxis(np.moveaxis(weights, axis, -1) * scale, -1, axis), bias * scale + shift
        params = {name: f"{node.path}/{name} (folded in node {index})" for name in names}
        self._params |= {params[name]: np.asarray(x, np.float32) for name, x in zip(names, arrays, strict=True)}
        vars(layer).update({option: None, f"{option}_axes": None, "bias": None, "with_bias": True})
        return replace(node, layer=layer, refs={}, params=params)

    def _value(self, node: Node, name: str, ref: LayerRef | None, axes: Sequence[Dim] | None) -> _Array:
        if ref is None:
            return self._params[node.params[name]]
        dims = self._plan.template(node.refs[ref]).dims
        return self._net.evaluate(self._net, node.refs[ref]).transpose([dims.index(dim) for dim in axes or dims])


def _is_fixed(node: Node) -> bool:
    layer = node.layer
    noisy = isinstance(layer, RandomLayer) or (isinstance(layer, Dropout) and layer.on_forward)
    is_formula = isinstance(layer, CombineLayer) and layer.eval is not None  # it may draw noise too
    is_static = all(dim.is_static() for data in (node.out, *node.parts.values()) for dim in data.dims)
    is_plain = layer is not None and is_builtin(type(layer)) and node.loop is None and node.branch is None
    return is_plain and is_static and not noisy and not is_formula


def _passed_on(plan: Plan, index: int, port: Port, feature: Dim) -> tuple[Port, Dim] | None:
    """Where a node that does not change the values at `port` has them, and their features there."""
    node = plan.nodes[index]
    layer, result = node.layer, Port(index)
    if isinstance(layer, ChosenBranch):
        result = Port(index, [None, *node.parts][node.sources.index(port)])
    elif isinstance(layer, Relabel):
        feature = layer.pairs.get(feature, feature)
    elif not isinstance(layer, CopyLayer | SubnetworkLayer | ReinterpretDataLayer | Dropout):
        return None
    is_noisy = isinstance(layer, Dropout) and layer.on_forward
    return (result, feature) if feature in plan.template(result).dims and not is_noisy else None


PASSES = {one.__name__: one for one in (resolve_train_flag, fold_batch_norm)}


def for_inference(net: InferenceNetwork, skipped: Collection[str] = ()) -> InferenceNetwork:
    for name, one in PASSES.items():
        net = net if name in skipped else one(net)
    return net
