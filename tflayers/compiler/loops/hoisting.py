"""Decides which nodes of a loop must run step by step. The others run once, on all steps together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tflayers.compiler.blocks import outside_inputs, with_inner_nodes
from tflayers.compiler.plan import Loop, Node, Plan, Port
from tflayers.compiler.traversal import in_dependency_order, reachable
from tflayers.tensor import batch_dim
from tflayers.tensor.dim import leaves


class LoopSchedule(NamedTuple):
    before: list[int]
    stepwise: list[int]
    after: list[int]


def schedule(plan: Plan, loop: Loop, members: Sequence[int], results: Iterable[Port]) -> LoopSchedule:
    """`members` are the loop's needed nodes in order, and `results` what is read of them from outside."""
    nodes = {index: [plan.nodes[inner] for inner in with_inner_nodes(plan, index)] for index in members}
    if not loop.hoists or any(_is_for_whole_batch(node) for index in members for node in nodes[index]):
        return LoopSchedule([], list(members), [])
    inputs = {index: outside_inputs(plan, index) for index in members}
    needs = {index: [port.node for port in ports if port.node in nodes] for index, ports in inputs.items()}
    for index in members:
        needs[index] += [giver for node in nodes[index] for giver in node.after if giver in nodes]
    users: dict[int, list[int]] = {index: [] for index in members}
    for index in members:
        for need in needs[index]:
            users[need].append(index)
    # Over time, a layer with state gives its sub-outputs for the last step alone.
    parts_read = {port.node for ports in (results, *inputs.values()) for port in ports if port.part is not None}
    own_dims = {dim for index in members for node in nodes[index] for dim in node.new_dims}

    def is_bound(index: int) -> bool:
        node = plan.nodes[index]
        if node.keeps_state and (not node.hoistable or node.mask is not None or index in parts_read):
            return True
        if node.feedback and (node.mask or index in reachable(needs[index], needs.__getitem__)):
            return True
        # Hoisted, an axis whose lengths change with the step would be padded to the longest at every step.
        templates = [*(one.out for one in nodes[index]), *map(plan.template, inputs[index])]
        has_own_dims = own_dims and any(own_dims.intersection(leaves(dim)) for x in templates for dim in x.dims)
        return bool(has_own_dims) or any(one.result_of for one in nodes[index])

    bound = list(filter(is_bound, members))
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


def _is_for_whole_batch(node: Node) -> bool:
    """Whether it makes one value for all rows. Hoisted, that would be one for all steps too."""
    assert node.layer is not None
    is_shared_draw = batch_dim not in node.out.dims and node.layer.is_random(training=True) is not False
    return is_shared_draw or bool(node.layer.mixes_batch(node.out))
