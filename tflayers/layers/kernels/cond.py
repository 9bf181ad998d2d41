"""A `tf.cond` whose branches build layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tflayers.layers.core.build_context import Check, Trace
from tflayers.lazy import tf

Tensors = list["tf.Tensor"]


def cond(trace: Trace, condition: tf.Tensor, yes: Callable[[], Tensors], no: Callable[[], Tensors]) -> Tensors:
    """The results of the branch that runs. Its checks and updates are handed out as further results."""
    outside, earlier = (trace.checks, trace.updates), trace.updates
    found: list[tuple[list[Check], dict[str, tf.Tensor]]] = []

    def traced(branch: Callable[[], Tensors]) -> tuple[Tensors, list[Check], dict[str, tf.Tensor]]:
        trace.checks, trace.updates = [], dict(earlier)
        try:
            with trace.layout.branch():
                results = branch()
            return results, trace.checks, {name: x for name, x in trace.updates.items() if x is not earlier.get(name)}
        finally:
            trace.checks, trace.updates = outside

    def probe(branch: Callable[[], Tensors]) -> Callable[[], Tensors]:
        def run() -> Tensors:
            tensor, checks, updates = traced(branch)
            found.append((checks, updates))
            return tensor

        return run

    result: Tensors = tf.nest.flatten(tf.cond(condition, probe(yes), probe(no)))
    if not any(checks or updates for checks, updates in found):
        return result

    # Both branches must return the same structure, which is known only now: trace them again.
    def full(index: int) -> tuple[Tensors, list[Any], dict[str, tf.Tensor]]:
        tensor, checks, updates = traced((yes, no)[index])
        zeros = tf.zeros([trace.layout.batch_size], tf.int32)
        tensors = [[(tf.equal(zeros, 0), (zeros,) * len(check.values)) for check in other] for other, _ in found]
        tensors[index] = [(check.holds, check.values) for check in checks]
        unchanged = {name: earlier.get(name, trace.params[name]) for _, other in found for name in other}
        return tensor, tensors, unchanged | updates

    result, tensors, updates = tf.cond(condition, lambda: full(0), lambda: full(1))
    for (checks, _), results in zip(found, tensors, strict=True):
        trace.checks += [
            Check(holds, check.parts, values) for check, (holds, values) in zip(checks, results, strict=True)
        ]
    trace.updates |= updates
    return result
