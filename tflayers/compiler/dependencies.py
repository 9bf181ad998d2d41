"""What each node reads, where a loop or a layer with branches counts as one piece."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tflayers.compiler.loops.hoisting import outside_inputs
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.compiler.traversal import reachable
from tflayers.layers.concat import CopyLayer
from tflayers.layers.containers import Branch
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.loop import Stacked, StepOf


class Dependencies(NamedTuple):
    ports: tuple[Port, ...]
    inner: tuple[int, ...] = ()  # the nodes that it runs itself: a loop's, or those of its branches
    whole: tuple[Port, ...] = ()  # of `ports`, those that are not read frame by frame


def reads_of(plan: Plan, wanted: Iterable[Port]) -> dict[int, Dependencies]:
    """For each node outside loops, in order. Of the layers in loops, for those that are `wanted` or read outside."""
    read = {port.node for port in wanted} | {port.node for node in plan.nodes for port in node.ports}
    read |= {loop.frames.node for loop in plan.loops.values() if loop.frames}
    found = {}
    for index, node in enumerate(plan.nodes):
        if node.loop is not None or (isinstance(node.layer, Stacked) and index not in read):
            continue
        layer = node.layer
        if isinstance(layer, Stacked):
            found[index] = _loop_reads(plan, node, layer.loop)
        elif any(isinstance(ref, Branch) for ref in node.refs):
            ports = tuple(outside_inputs(plan, index))
            found[index] = Dependencies(ports, tuple(_branch_members(plan, index)), ports)
        else:
            found[index] = Dependencies(node.sources if isinstance(layer, CopyLayer) else tuple(node.ports))
    return found


def _branch_members(plan: Plan, index: int) -> list[int]:
    outside = (None, plan.nodes[index].branch)
    members = reachable([index], lambda at: [n for n in plan.nodes[at].needs if plan.nodes[n].branch not in outside])
    return sorted(set(members) - {index})


def _loop_reads(plan: Plan, stacked: Node, path: str) -> Dependencies:
    def in_loop(ports: list[Port]) -> list[int]:
        return [port.node for port in ports if plan.nodes[port.node].loop == path]

    steps = sorted(reachable(in_loop([*stacked.sources]), lambda index: in_loop(outside_inputs(plan, index))))
    frames = [port for port in [plan.loops[path].frames] if port]
    whole = [*stacked.sources]
    for index in steps:
        (frames if isinstance(plan.nodes[index].layer, StepOf) else whole).extend(outside_inputs(plan, index))
    whole = [port for port in dict.fromkeys(whole) if plan.nodes[port.node].loop is None]
    inner = sorted({*steps, *(member for index in steps for member in _branch_members(plan, index))})
    return Dependencies(tuple(dict.fromkeys([*frames, *whole])), tuple(inner), tuple(whole))


def given_refs(node: Node, reads: Dependencies) -> dict[LayerRef, Port]:
    """The layers that a node's options name, and that it is handed as values."""
    return {ref: port for ref, port in node.refs.items() if port in reads.ports and not isinstance(ref, Branch)}
