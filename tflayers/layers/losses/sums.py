"""Sums and counts over the real frames of a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.value import Value, without
from tflayers.lazy import tf
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import constant_dim


def masked_total(ctx: BuildContext, x: Value) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(ctx.layout.masked(x).tensor, tf.float32))


def total_of(ctx: BuildContext, x: Value, *, once: bool) -> tf.Tensor:
    """A value without a batch counts for each sequence, unless it is to count `once` for the joined batch."""
    total = masked_total(ctx, ctx.layout.batched(x))
    return total * share_of_batch(ctx) if once else total


def share_of_batch(ctx: BuildContext) -> tf.Tensor:
    """One sequence's share of the joined batch."""
    return 1 / tf.maximum(ctx.trace.summed_over_replicas(tf.cast(ctx.layout.batch_size, tf.float32)), 1)


def frame_count(ctx: BuildContext, dims: Sequence[Dim], *, once: bool) -> tf.Tensor:
    per_sequence = math.prod(
        (ctx.layout.length(dim) for dim in without(dims, batch_dim)), start=ctx.lengths(constant_dim(1))
    )
    count = tf.cast(tf.reduce_sum(per_sequence), tf.float32)
    return count * share_of_batch(ctx) if once else count


def with_unknown_wrong(wrong: tf.Tensor, labels: tf.Tensor, unknown: int | None) -> tf.Tensor:
    """Predicting the unknown label is never right: it does not say which word it was."""
    wrong = tf.cast(wrong, tf.float32)
    return wrong if unknown is None else tf.where(tf.equal(tf.cast(labels, tf.int32), unknown), 1.0, wrong)
