"""Connectionist temporal classification on built-in ops."""

from __future__ import annotations

from tflayers.lazy import tf

# The op takes the log of a softmax, which in float64 underflows 708 below a frame's best logit.
_FLOOR = -600.0


def as_sparse(labels: tf.Tensor, keep: tf.Tensor) -> tf.SparseTensor:
    """The entries of `labels` [B, L] that `keep` marks, closed up to the left."""
    cells = tf.where(keep)
    column = tf.gather_nd(tf.cumsum(tf.cast(keep, tf.int64), axis=1, exclusive=True), cells)
    shape = tf.maximum(tf.shape(labels, tf.int64), [0, 1])
    return tf.SparseTensor(tf.stack([cells[:, 0], column], 1), tf.gather_nd(labels, cells), shape)


def label_errors(found: tf.SparseTensor, wanted: tf.SparseTensor, unknown: int | None) -> tf.Tensor:
    """The summed edit distances. The unknown label matches nothing: it does not say which word it was."""
    if unknown is not None:
        wanted = wanted.with_values(tf.where(tf.equal(wanted.values, unknown), -1, wanted.values))
    return tf.reduce_sum(tf.edit_distance(found, wanted, normalize=False))


def with_blank_last(logits: tf.Tensor, blank: int) -> tf.Tensor:
    """TensorFlow's ops want it there. The classes after the blank move down by one."""
    if blank == logits.shape[-1] - 1:
        return logits
    return tf.concat([logits[..., :blank], logits[..., blank + 1 :], logits[..., blank : blank + 1]], -1)


def repeats(labels: tf.Tensor) -> tf.Tensor:
    """Marks each label that equals the one before it."""
    return tf.equal(labels, tf.pad(labels, [[0, 0], [1, 0]], constant_values=-1)[:, :-1])


def ctc_loss(
    logits: tf.Tensor, frames: tf.Tensor, labels: tf.Tensor, keep: tf.Tensor, blank: int, *, merge_repeated: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each sequence's loss, and whether it has a path at all. Without one, its loss and gradient are 0.

    `logits` is [B, T, C] with T >= 1 and finite padding. `keep` marks the real entries of `labels` [B, L], L >= 1.
    """
    logits, labels = with_blank_last(logits, blank), labels - tf.cast(labels > blank, tf.int32)
    count = tf.reduce_sum(tf.cast(keep, tf.int32), 1)
    blanks_needed = tf.reduce_sum(tf.cast(keep & repeats(labels), tf.int32), 1) if merge_repeated else 0
    feasible = count + blanks_needed <= frames
    # The op refuses an empty target. It gets one label and no frames for those, and for targets without a path.
    active = feasible & (count > 0)
    first = tf.equal(tf.range(tf.shape(labels)[1]), 0)
    sparse = as_sparse(tf.where(active[:, None], labels, 0), tf.where(active[:, None], keep, first))
    by_time = tf.transpose(logits, [1, 0, 2])
    shifted = tf.maximum(by_time - tf.stop_gradient(tf.reduce_max(by_time, -1, keepdims=True)), -1e30)
    fixed = tf.stop_gradient(shifted)
    raised = tf.maximum(fixed, _FLOOR)
    loss, slope = tf.raw_ops.CTCLoss(
        inputs=tf.cast(raised + (shifted - fixed), tf.float64),  # the gradient passes the floor
        labels_indices=sparse.indices,
        labels_values=sparse.values,
        sequence_length=tf.where(active, frames, 0),
        ctc_merge_repeated=merge_repeated,
        ignore_longer_outputs_than_inputs=True,
    )
    # What the floor took off the loss, to first order.
    loss = tf.cast(loss, logits.dtype)
    loss += tf.stop_gradient(tf.reduce_sum(tf.cast(slope, logits.dtype) * (fixed - raised), [0, 2]))
    empty = tf.where(tf.equal(count, 0))
    silent = tf.nn.log_softmax(tf.gather_nd(logits, empty))[..., -1]
    silent = tf.where(tf.sequence_mask(tf.gather_nd(frames, empty), tf.shape(logits)[1]), silent, 0.0)
    return tf.tensor_scatter_nd_sub(loss, empty, tf.reduce_sum(silent, 1)), feasible


def best_path(scores: tf.Tensor, frames: tf.Tensor, blank: int) -> tuple[tf.Tensor, tf.Tensor]:
    """For `scores` [B, T, C], the labels of each frame's best class, closed up to the left; and their numbers."""
    best = tf.argmax(scores, -1, output_type=tf.int32)
    keep = (tf.range(tf.shape(best)[1]) < frames[:, None]) & tf.not_equal(best, blank) & ~repeats(best)
    order, counts = closed_up(keep)
    return tf.gather(best, order, batch_dims=1), counts


def closed_up(keep: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For `keep` [B, T]: each row's columns, those that it marks first and in their order; and how many it marks."""
    width = tf.shape(keep)[1]
    return tf.math.top_k(tf.where(keep, width - tf.range(width), 0), width).indices, tf.reduce_sum(
        tf.where(keep, 1, 0), 1
    )


def ctc_decode(
    logits: tf.Tensor, frames: tf.Tensor, blank: int, *, merge_repeated: bool, beam_width: int
) -> tf.SparseTensor:
    """The best labels for `logits` [B, T, C]: the best path if `beam_width` is 1."""
    if beam_width > 1:
        by_time = tf.transpose(with_blank_last(logits, blank), [1, 0, 2])
        (found,), _ = tf.nn.ctc_beam_search_decoder(by_time, frames, beam_width)
        labels = tf.cast(found.values, tf.int32) + tf.cast(found.values >= blank, tf.int32)
        return tf.SparseTensor(found.indices, labels, tf.maximum(found.dense_shape, [0, 1]))
    best = tf.argmax(logits, -1, output_type=tf.int32)
    keep = tf.sequence_mask(frames, tf.shape(best)[1]) & tf.not_equal(best, blank)
    return as_sparse(best, keep & ~repeats(best) if merge_repeated else keep)
