"""Replaces patterns of nodes in an ONNX graph and in its subgraphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from tflayers.export.to_onnx.builder import Builder, OnnxValue, all_within, needed_nodes, read_by

Pattern: TypeAlias = "str | tuple[Any, ...]"
"""A name for any value, or an op and the patterns of its inputs. A name that comes twice means the same value."""

_COMMUTING = ("Add", "Mul")


@dataclass
class GraphView:
    """What a rewrite knows of the nodes before the one at hand, within one graph."""

    b: Builder
    producers: dict[str, onnx.NodeProto]
    reads: Counter[str]

    def match(self, name: str, pattern: Pattern, known: dict[str, OnnxValue] | None = None) -> dict[str, OnnxValue]:
        """The values that the pattern names, or nothing if it does not fit."""
        known = known or {}
        if isinstance(pattern, str):
            fits = pattern not in known or known[pattern].name == name
            return known | {pattern: self.b.values[name]} if fits else {}
        node, (op, *parts) = self.producers.get(name), pattern
        if node is None or node.op_type != op or len(node.input) != len(parts):
            return {}
        for inputs in (node.input, node.input[::-1])[: 1 + (op in _COMMUTING)]:
            found = known
            for source, part in zip(inputs, parts, strict=True):
                if not (found := self.match(source, part, found)):
                    break
            else:
                return found
        return {}

    def only_for_its_reader(self, name: str, *ops: str) -> onnx.NodeProto | None:
        """The node that gives `name`, if it is one of `ops` and can be changed because nothing else reads it."""
        node = self.producers.get(name)
        return node if node is not None and node.op_type in ops and self.reads[name] == 1 else None

    def inputs(self, node: onnx.NodeProto) -> list[OnnxValue]:
        return [self.b.values[name] for name in node.input if name]

    def again(self, node: onnx.NodeProto, *first: OnnxValue) -> OnnxValue:
        """`node` once more, with other first inputs. It stays its layer's, which decides how it is quantised."""
        self.b.scope = node.name.rpartition(":")[0]
        return self.b(node.op_type, *first, *self.inputs(node)[len(first) :], **attributes_of(node))


Rewrite: TypeAlias = Callable[[GraphView, onnx.NodeProto], OnnxValue | Sequence[OnnxValue] | None]
"""Builds what replaces the node's outputs, or returns None to keep it."""


def rewritten(
    b: Builder, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], rewrite: Rewrite
) -> list[onnx.NodeProto]:
    view = GraphView(b, {}, Counter([*outputs, *(name for node in nodes for name in read_by(node))]))
    result: list[onnx.NodeProto] = []
    for node in nodes:
        for graph in (attribute.g for attribute in node.attribute if attribute.g.node):
            replace_nodes(graph, rewritten(b, graph.node, [one.name for one in graph.output], rewrite))
        view.producers |= dict.fromkeys(node.output, node)
        b.nodes, b.scope = [], node.name.rpartition(":")[0]
        if (new := rewrite(view, node)) is None:
            result += [*b.nodes, node]
            continue
        for value, name in zip([new] if isinstance(new, OnnxValue) else new, node.output, strict=True):
            b.nodes.append(helper.make_node("Identity", [value.name], [name], b.new_name()))
        view.producers |= {name: one for one in b.nodes for name in one.output}
        result += b.nodes
    return _without_copies(needed_nodes(result, outputs), outputs)


def _without_copies(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """An `Identity` would hide a pattern from the next rewrite."""
    originals: dict[str, str] = {}
    for node in nodes:
        for reader in all_within([node]):
            reader.input[:] = [originals.get(name, name) for name in reader.input]
        if node.op_type == "Identity" and node.output[0] not in outputs:
            originals[node.output[0]] = node.input[0]
    return [node for node in nodes if node.output[0] not in originals]


def replace_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    new = onnx.GraphProto(node=nodes)  # a copy, since `nodes` may be the graph's own
    graph.ClearField("node")
    graph.node.extend(new.node)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def scalar_of(x: OnnxValue) -> float | None:
    return None if x.value is None or np.ndim(x.value) else float(x.value)
