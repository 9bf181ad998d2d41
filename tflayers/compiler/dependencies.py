"""For streaming: what each node reads, where a loop or a `cond` counts as one node."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tflayers.compiler.blocks import outside_inputs, with_inner_nodes
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.layers.containers import Branch
from tflayers.layers.core.layer import LayerRef


class Dependencies(NamedTuple):
    ports: tuple[Port, ...]
    inner: tuple[int, ...] = ()  # the nodes that it runs itself: a loop's, or those of its branches
    whole: tuple[Port, ...] = ()  # of `ports`, those that are not read frame by frame


def reads_of(plan: Plan, wanted: Iterable[Port]) -> dict[int, Dependencies]:
    """What each node outside a loop reads. A loop's result is listed only if it is `wanted` or read."""
    read = {port.node for port in wanted} | {port.node for node in plan.nodes for port in node.ports}
    read |= {loop.frames.node for loop in plan.loops.values() if loop.frames}
    return {
        index: _reads(plan, index)
        for index, node in enumerate(plan.nodes)
        if node.loop is None and (node.result_of is None or index in read)
    }


def _reads(plan: Plan, index: int) -> Dependencies:
    node = plan.nodes[index]
    if node.result_of is None and not any(isinstance(ref, Branch) for ref in node.refs):
        return Dependencies(node.sources if node.layer and node.layer.is_identity() else tuple(node.ports))
    ports, inner = outside_inputs(plan, index), sorted(with_inner_nodes(plan, index)[1:])
    if node.result_of is None:
        return Dependencies(tuple(ports), tuple(inner), tuple(ports))
    loop, members = plan.loops[node.result_of], [at for at in inner if plan.nodes[at].block == node.result_of]
    steps = [at for at in members if plan.nodes[at].is_frame]
    frames = [plan.nodes[at].sources[0] for at in steps]
    if loop.frames and not any(loop.frames_time in plan.template(port).dims for port in frames):
        frames.insert(0, loop.frames)
    read = {*node.sources, *(port for at in members if at not in steps for port in outside_inputs(plan, at))}
    whole = [port for port in ports if port in read]
    return Dependencies(tuple(dict.fromkeys([*frames, *whole])), tuple(inner), tuple(whole))


def given_refs(node: Node, reads: Dependencies) -> dict[LayerRef, Port]:
    """The layers that a node's options name, and that it is handed as values."""
    return {ref: port for ref, port in node.refs.items() if port in reads.ports and not isinstance(ref, Branch)}
