"""What a step learns from its batch. With replicas, that is the joined batch, and all learn the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tflayers.compiler.plan import Objective
from tflayers.layers.core.build_context import Replica
from tflayers.layers.losses import Score
from tflayers.lazy import tf
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.objective import l2_terms, loss_and_gradients, scaled_losses, total, with_gradients


class StepResult(NamedTuple):
    loss: tf.Tensor
    gradients: dict[str, tf.Tensor]
    statistics: dict[str, tf.Tensor]  # the new values of the parameters that layers set themselves
    checks_hold: tf.Tensor


def step_result(lowering: Lowering, objectives: Sequence[Objective], scores: Sequence[Score]) -> StepResult:
    trace = lowering.trace
    holds = tf.reduce_all([tf.constant(True), *(tf.reduce_all(check.holds) for check in trace.checks)])
    if trace.replica is None:
        return StepResult(*loss_and_gradients(lowering, objectives, scores), trace.updates, holds)
    loss, gradients = with_gradients(lowering, total(scaled_losses(lowering, objectives, scores)))
    own = loss, gradients, tf.cast(~holds, tf.float32)
    loss, gradients, failures = _summed(trace.replica, own, tf.float32)
    if terms := l2_terms(lowering):  # once, however many replicas there are
        penalty, pulls = with_gradients(lowering, total(terms))
        loss, gradients = loss + penalty, {name: gradient + pulls[name] for name, gradient in gradients.items()}
    statistics = {}
    if trace.updates:  # a layer may have set one from its own sequences alone, but the copies must stay the same
        count, sums = _summed(trace.replica, (tf.constant(1.0), trace.updates), tf.float64)
        statistics = {name: tf.cast(sums[name] / count, value.dtype) for name, value in trace.updates.items()}
    return StepResult(loss, gradients, statistics, tf.equal(failures, 0))


def _summed(replica: Replica, nest: Any, dtype: tf.DType) -> Any:
    """The sum of each tensor over the replicas, in one exchange."""
    tensors = tf.nest.flatten(nest)
    flat = replica.summed(tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], 0))
    parts = tf.split(flat, tf.stack([tf.size(tensor) for tensor in tensors]), num=len(tensors))
    shaped = [tf.reshape(part, tf.shape(tensor)) for part, tensor in zip(parts, tensors, strict=True)]
    return tf.nest.pack_sequence_as(nest, shaped)
