"""A plan as its user wrote it: named layers, their parameters, and which layer reads which."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from tflayers.compiler.plan import Plan


class Edge(NamedTuple):
    source: str
    reader: str
    is_back: bool  # it runs against the order of the layers, as `prev:` does


def count_layers(plan: Plan) -> int:
    """Neither inputs nor sub-outputs, such as a cell's state, count."""
    return len({node.path for node in plan.nodes if node.layer} & plan.layers.keys() & plan.classes.keys())


def enclosing_layer(path: str, layers: Container[str]) -> str:
    """The nearest of `layers` that `path` is or lies in, such as the `cond` around a branch. Empty if there is none."""
    while path and path not in layers:
        path = path.rpartition("/")[0]
    return path


def params_by_layer(plan: Plan) -> dict[str, list[str]]:
    owned: dict[str, list[str]] = {}
    for name, parameter in plan.parameters.items():
        owned.setdefault(enclosing_layer(parameter.layer, plan.layers), []).append(name)
    return owned


def layer_graph(plan: Plan) -> tuple[list[str], list[Edge]]:
    """The layers in order. Nodes that belong to none, such as a subnetwork's `data`, pass their sources on."""
    names = [node.out.name if node.layer is None else node.path for node in plan.nodes]
    order = {name: index for index, name in enumerate(dict.fromkeys(name for name in names if name in plan.layers))}
    origins: list[dict[tuple[str, bool], None]] = []
    edges: dict[Edge, None] = {}
    for name, node in zip(names, plan.nodes, strict=True):
        ports = [port.node for port in node.ports if port.node < len(origins) and port != node.feedback]
        read = {origin: None for index in ports for origin in origins[index]}
        if node.feedback and names[node.feedback.node] in order:
            read[names[node.feedback.node], True] = None
        if name in order:
            for source, is_back in read:
                if is_back or source != name:
                    edges[Edge(source, name, is_back or order[source] > order[name])] = None
        origins.append({(name, False): None} if name in order else read)
    for one in plan.objectives:
        for source, _ in origins[one.target.node] if one.target and one.path in order else ():
            if order[source] < order[one.path]:
                edges[Edge(source, one.path, False)] = None
    return list(order), list(edges)
