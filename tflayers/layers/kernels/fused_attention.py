"""Attention as one op of ONNX Runtime, which never stores the weights. It is fast only without a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.lazy import tf
from tflayers.tensor import Dim


def has_attention_op(layout: SequenceLayout) -> bool:
    return layout.target.has_attention_op and "fused_attention" not in layout.target.disabled


def fused_if_unpadded(
    layout: SequenceLayout,
    time: Dim,
    sources: Callable[[], Sequence[tf.Tensor]],
    heads: int,
    scale: float,
    general: Callable[[], tf.Tensor],
) -> tf.Tensor:
    """Each frame's attention over all frames of `time`. In a batch with padding, it is `general()`.

    The result and the `sources`, which are the queries, keys and values, are [batch, time, features of all heads].
    """

    def is_unpadded() -> tf.Tensor:
        frames = tf.reduce_sum(layout.lengths(time))
        return (frames > 0) & tf.equal(frames, layout.batch_size * layout.width(time))

    def fused() -> tf.Tensor:
        # The translation replaces this function, so its body need only give the shape.
        marked = tf.function(
            lambda q, k, v, heads, scale: v, autograph=False, experimental_implements="tflayers.attention"
        )
        return marked(*sources(), tf.constant(heads), tf.constant(scale))

    def otherwise() -> tf.Tensor:
        with layout.branch():
            return general()

    return tf.cond(layout.once(("unpadded", time), is_unpadded), fused, otherwise)
