"""Checks that a training step can hand each `"keep_over_epoch"` state on to the next."""

from __future__ import annotations

from tflayers.compiler.blocks import members_of
from tflayers.compiler.layer_table import LayerTable
from tflayers.compiler.loops.hoisting import schedule
from tflayers.compiler.plan import Plan
from tflayers.errors import Error, located
from tflayers.layers.cell_state import CANNOT_CARRY
from tflayers.layers.loop import Stacked


def check_carried_states(plan: Plan, table: LayerTable) -> None:
    """Only cells that a loss needs count, so a network without losses can still run."""
    needed = plan.needed(port for objective in plan.objectives for port in objective.ports)
    for index in needed:
        node = plan.nodes[index]
        if node.layer and node.layer.carried_states() and not _runs_once(plan, index, needed):
            with located(table.entries[node.path].place):
                raise Error(CANNOT_CARRY, option="initial_state")


def check_replicas(plan: Plan, devices: int | str, workers: int = 1) -> None:
    """`devices` is the setting `num_devices`. How many "all" are is known only to TensorFlow."""
    if workers == 1 and devices in (1, "all"):
        return
    for node in plan.nodes:
        if node.layer and node.layer.carried_states():
            with located(node.place):
                raise Error(
                    "option 'initial_state': \"keep_over_epoch\" needs all rows of a batch in one place. Train on one "
                    f"device, without {'several workers' if workers > 1 else repr('num_devices')}.",
                    option="initial_state",
                )


def _runs_once(plan: Plan, index: int, needed: list[int]) -> bool:
    """Whether the node is built outside all blocks, or is hoisted out of a loop that is."""
    node = plan.nodes[index]
    if node.loop is None or node.branch:
        return not node.branch
    loop = plan.loops[node.loop]
    if loop.free or loop.within or loop.outer or loop.branch:
        return False
    results = [plan.nodes[at] for at in needed if plan.nodes[at].result_of == loop.key]
    members = members_of(plan, loop.key, (need for result in results for need in result.needs))
    stacked = [result.sources[0] for result in results if isinstance(result.layer, Stacked)]
    return index not in schedule(plan, loop, members, stacked).stepwise
