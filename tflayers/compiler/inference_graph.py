"""What each node reads outside training, where conditions on the train flag are known and a loop is one piece."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tflayers.compiler.graphs import reachable
from tflayers.compiler.hoisting import outside_inputs
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.layers.activation import ActivationLayer
from tflayers.layers.combine import CombineLayer
from tflayers.layers.constants import ConstantLayer
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.joining import CopyLayer
from tflayers.layers.loop import Stacked, StepOf
from tflayers.layers.nesting import Branch, CondLayer, SubnetworkLayer
from tflayers.layers.run_state import RunStateLayer


class Reads(NamedTuple):
    ports: tuple[Port, ...]
    inner: tuple[int, ...] = ()  # the nodes that it runs itself: a loop's, or those of its branches
    whole: tuple[Port, ...] = ()  # of `ports`, those that are not read frame by frame
    taken: bool | None = None  # for a cond whose condition is known


def inference_reads(plan: Plan, wanted: Iterable[Port]) -> dict[int, Reads]:
    """For each node outside loops, in order. Of the layers in loops, for those that are `wanted` or read outside."""
    read = {port.node for port in wanted} | {port.node for node in plan.nodes for port in node.ports}
    read |= {loop.frames.node for loop in plan.loops.values() if loop.frames}
    truths: dict[Port, bool | None] = {}
    found = {}
    for index, node in enumerate(plan.nodes):
        if node.loop is not None or (isinstance(node.layer, Stacked) and index not in read):
            continue
        layer = node.layer
        taken = truths.get(node.refs[layer.condition]) if isinstance(layer, CondLayer) else None
        if isinstance(layer, CondLayer) and taken is not None:
            name = (layer.true_layer if taken else layer.false_layer).name
            found[index] = Reads(tuple(port for ref, port in node.refs.items() if ref.name == name), taken=taken)
        elif isinstance(layer, Stacked):
            found[index] = _loop_reads(plan, node, layer.loop)
        elif any(isinstance(ref, Branch) for ref in node.refs):
            ports = tuple(outside_inputs(plan, index))
            found[index] = Reads(ports, tuple(_branch_members(plan, index)), ports)
        else:
            found[index] = Reads(node.sources if isinstance(layer, CopyLayer) else tuple(node.ports))
        if node.out.dtype == "bool" and not node.out.dims:
            truths[Port(index)] = _truth(node, [truths.get(port) for port in found[index].ports])
    return found


def _truth(node: Node, sources: list[bool | None]) -> bool | None:
    layer = node.layer
    if isinstance(layer, RunStateLayer):
        return False
    if isinstance(layer, ConstantLayer):
        return bool(layer.value)
    if isinstance(layer, CopyLayer | SubnetworkLayer):
        return sources[0]
    if isinstance(layer, ActivationLayer) and layer.activation and layer.activation.text == "logical_not":
        return None if sources[0] is None else not sources[0]
    if isinstance(layer, CombineLayer) and layer.kind in ("logical_and", "logical_or"):
        decisive = layer.kind == "logical_or"
        return decisive if decisive in sources else None if None in sources else not decisive
    return None


def _branch_members(plan: Plan, index: int) -> list[int]:
    outside = (None, plan.nodes[index].branch)
    members = reachable([index], lambda at: [n for n in plan.nodes[at].needs if plan.nodes[n].branch not in outside])
    return sorted(set(members) - {index})


def _loop_reads(plan: Plan, stacked: Node, path: str) -> Reads:
    def in_loop(ports: list[Port]) -> list[int]:
        return [port.node for port in ports if plan.nodes[port.node].loop == path]

    steps = sorted(reachable(in_loop([*stacked.sources]), lambda index: in_loop(outside_inputs(plan, index))))
    frames = [port for port in [plan.loops[path].frames] if port]
    whole = [*stacked.sources]
    for index in steps:
        (frames if isinstance(plan.nodes[index].layer, StepOf) else whole).extend(outside_inputs(plan, index))
    whole = [port for port in dict.fromkeys(whole) if plan.nodes[port.node].loop is None]
    inner = sorted({*steps, *(member for index in steps for member in _branch_members(plan, index))})
    return Reads(tuple(dict.fromkeys([*frames, *whole])), tuple(inner), tuple(whole))


def given_refs(node: Node, reads: Reads) -> dict[LayerRef, Port]:
    """The layers that a node's options name, and that it is handed as values."""
    return {ref: port for ref, port in node.refs.items() if port in reads.ports and not isinstance(ref, Branch)}
