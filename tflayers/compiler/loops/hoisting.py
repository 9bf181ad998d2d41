"""Decides which nodes of a loop must run step by step. The others run once, on all steps together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tflayers.compiler.plan import Loop, Plan, Port
from tflayers.compiler.traversal import in_dependency_order, reachable


class LoopSchedule(NamedTuple):
    before: list[int]
    stepwise: list[int]
    after: list[int]


def outside_inputs(plan: Plan, index: int) -> list[Port]:
    """What a node reads. A cond reads whatever its branches do."""
    branch = plan.nodes[index].branch

    def inner(other: int) -> list[int]:
        return [need for need in plan.nodes[other].needs if plan.nodes[need].branch not in (None, branch)]

    members = reachable([index], inner)
    ports = [port for member in members for port in plan.nodes[member].ports]
    return [port for port in ports if port.node == index or port.node not in members]


def schedule(plan: Plan, loop: Loop, members: Sequence[int], results: Iterable[Port]) -> LoopSchedule:
    """`members` are the loop's needed nodes in order, and `results` what is read of them from outside."""
    if loop.free or not loop.layer.optimize_move_layers_out:
        return LoopSchedule([], list(members), [])
    inputs = {index: outside_inputs(plan, index) for index in members}
    needs = {index: [port.node for port in ports if port.node in inputs] for index, ports in inputs.items()}
    users: dict[int, list[int]] = {index: [] for index in members}
    for index in members:
        for need in needs[index]:
            users[need].append(index)
    # Over time, a layer with state gives its sub-outputs for the last step alone.
    parts_read = {port.node for ports in (results, *inputs.values()) for port in ports if port.part is not None}
    bound = [
        index
        for index in members
        if (node := plan.nodes[index]).keeps_state
        and (not node.hoistable or node.mask is not None or index in parts_read)
    ]
    bound += [
        index
        for index in members
        if (node := plan.nodes[index]).feedback and (node.mask or index in reachable(needs[index], needs.__getitem__))
    ]
    upstream, downstream = reachable(bound, needs.__getitem__), reachable(bound, users.__getitem__)
    # Outside a cycle, a `prev:` comes after its layer.
    order, _ = in_dependency_order(
        members, lambda index: [] if index in upstream and index in downstream else needs[index]
    )
    return LoopSchedule(
        [index for index in order if index not in downstream],
        [index for index in members if index in upstream and index in downstream],
        [index for index in order if index in downstream and index not in upstream],
    )
