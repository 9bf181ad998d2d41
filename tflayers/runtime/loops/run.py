"""Runs a loop of the plan, and gives the nodes that read it their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tflayers.compiler.blocks import members_of
from tflayers.compiler.plan import Port
from tflayers.layers.loop import LastState, Stacked
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope
from tflayers.runtime.loops.fixed_length import FixedLengthLoop
from tflayers.runtime.loops.free_running import FreeRunningLoop
from tflayers.runtime.loops.rows import from_rows


def run_loop(
    scope: BatchScope, index: int, among: Sequence[int], earlier: FreeRunningLoop | None = None
) -> FixedLengthLoop | FreeRunningLoop | None:
    """If the node `index` is the first result of its loop in `among`, runs that loop for all of them.

    The results go into `scope`, or after a search into the scope of its hypotheses. A search may go on from an
    `earlier` one, whose scope is then `scope`.
    """
    plan = scope.plan
    loop = plan.loops[plan.nodes[index].result_of or ""]
    results = {at: plan.nodes[at] for at in among if plan.nodes[at].result_of == loop.key}
    if index != min(results):
        return None
    members = members_of(plan, loop.key, (need for node in results.values() for need in node.needs))
    stacked = dict.fromkeys(node.sources[0] for node in results.values() if isinstance(node.layer, Stacked))
    with tf.name_scope("loop"):
        runner = FreeRunningLoop(scope, loop, earlier) if loop.free else FixedLengthLoop(scope, loop)
        runner.run(members, stacked)
    for at, node in results.items():
        if isinstance(node.layer, Stacked):
            x = runner.stacked(node.sources[0], node.out)
        else:
            x = runner.last_value(node) if isinstance(node.layer, LastState) else from_rows(runner.steps, node.out)
        runner.scope.values[Port(at)] = x if loop.back_prop else replace(x, tensor=tf.stop_gradient(x.tensor))
    return runner
