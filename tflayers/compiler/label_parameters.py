"""The layers and parameters that depend on a data key's labels, so that another vocabulary makes them worthless."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from tflayers.compiler.labels import classes_of, labels_key
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.tensor import Data, Dim
from tflayers.tensor.dim import is_made_of


class LabelDependents(NamedTuple):
    layers: set[str]
    parameters: set[str]


def label_dependents(plans: Iterable[Plan], key: str) -> LabelDependents:
    """The `Dim` of the classes tells, and not a size, since the new vocabulary may have the old one's."""
    found = LabelDependents(set(), set())
    for plan in plans:
        classes = _class_dims(plan, key)
        for node in plan.nodes:
            own, read = (_dims_among(some, classes) for some in ([node.out], map(plan.template, node.ports)))
            if own or read:
                found.layers.add(node.path)
                found.parameters.update(_parameters(plan, node, {*own, *read}, gives_classes=bool(own)))
    return found


def _dims_among(templates: Iterable[Data], classes: Collection[Dim]) -> list[Dim]:
    dims = (dim for x in templates for dim in (*x.dims, x.sparse_dim) if dim is not None and dim.is_static())
    return [dim for dim in dims if is_made_of(dim, classes)]


def _parameters(plan: Plan, node: Node, dims: Collection[Dim], *, gives_classes: bool) -> list[str]:
    """Those with an axis of the classes. If none has one, they lie along an axis with others, and all count."""
    linear = None if gives_classes or node.layer is None else node.layer.foldable_weights()
    names = [name for own, name in node.params.items() if name in plan.params and not (linear and own == linear.bias)]
    return [name for name in names if any(dim.dimension in plan.params[name] for dim in dims)] or names


def _class_dims(plan: Plan, key: str) -> set[Dim]:
    labels = plan.nodes[plan.inputs[key]].out
    if labels.sparse_dim is None or labels.dim is None:
        return set()
    sizes = labels.dim, labels.dim + 1  # with a blank
    scores = [plan.ports[path] for path, target in plan.targets.items() if target == key and path in plan.ports]
    scores = [port for port in scores if labels_key(plan, port) == key]
    scores += [one.output for one in plan.objectives if plan.targets.get(one.path) == key]
    found = {labels.sparse_dim, *filter(None, (classes_of(plan.template(port)) for port in scores))}
    for one in plan.objectives:
        if one.target is not None and plan.template(one.target).sparse_dim in found:
            found |= set(filter(None, [classes_of(plan.template(one.output))]))
    for index, node in enumerate(plan.nodes):  # a loss that is a layer takes the labels, and sums over their scores
        operands = list(map(plan.template, node.ports))
        if not node.params and any(x.sparse_dim in found for x in operands):
            summed = {dim for x in operands for dim in x.dims} - set(plan.template(Port(index)).dims)
            found |= {dim for dim in summed if dim.dimension in sizes}
    for node in reversed(plan.nodes):
        renamed = node.layer.renamed_dims() if node.layer else None
        found |= {old for old, new in (renamed or {}).items() if new in found}
    return found
