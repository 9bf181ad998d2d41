"""Blocks: the branches of a `cond` and the bodies of loops. A block's nodes are built by the node that reads them."""

from __future__ import annotations

from collections.abc import Iterable

from tflayers.compiler.plan import Plan, Port
from tflayers.compiler.traversal import reachable


def members_of(plan: Plan, block: str, roots: Iterable[int]) -> list[int]:
    """The nodes right in `block` that `roots` are or need, in order."""

    def inside(indices: Iterable[int]) -> list[int]:
        return [index for index in indices if len(plan.nodes[index].block) >= len(block)]

    needed = reachable(inside(roots), lambda index: inside(plan.nodes[index].needs))
    return sorted(index for index in needed if plan.nodes[index].block == block)


def with_inner_nodes(plan: Plan, index: int) -> list[int]:
    """A node, and then those of the blocks that it runs, at any depth."""
    depth = len(plan.nodes[index].block)
    return [*reachable([index], lambda at: [n for n in plan.nodes[at].needs if len(plan.nodes[n].block) > depth])]


def outside_inputs(plan: Plan, index: int) -> list[Port]:
    """What a node reads, also from within the blocks that it runs."""
    members = with_inner_nodes(plan, index)
    nodes, inner = [plan.nodes[member] for member in members], set(members[1:])
    ports = [port for node in nodes for port in node.ports]
    ports += [port for node in nodes if node.result_of for port in plan.loops[node.result_of].ports]
    return [port for port in dict.fromkeys(ports) if port.node not in inner]
