"""Attention over a limited history, cut into blocks of queries so that its memory is linear in the length."""

from __future__ import annotations

import math

from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import sizes
from tflayers.lazy import tf

_LEAST_BLOCK = 16  # queries; smaller matrix multiplications cost more in overhead than they save


class AttentionBlocks:
    """Each block has some consecutive queries, their own keys, and the `history` keys before those.

    Whole tensors are [batch, head, time, features], and cut ones [batch * head, block, time, features]. The queries
    belong to the last of the keys. A sequence no longer than `history` is one block, and so costs nothing extra.
    The queries of a block are whole chunks of the size `chunk`.
    """

    def __init__(self, queries: tf.Tensor, keys: tf.Tensor, history: int, chunk: int = 1) -> None:
        self._batch, self._heads, self._length, _ = sizes(queries)
        filled, key_count = tf.maximum(self._length, 1), sizes(keys)[2]
        self._count = (filled - 1) // (math.ceil(max(history, _LEAST_BLOCK) / chunk) * chunk) + 1
        self._size = (filled - 1) // self._count + 1
        if chunk > 1:
            self._size = tf.minimum((self._size + chunk - 1) // chunk * chunk, filled)
        starts = key_count - self._length + tf.range(self._count) * self._size
        before = tf.minimum(starts[-1], history)
        # Places within a block, which are the same for all of them.
        self.key_position = tf.range(before + self._size)
        self.query_position = before + tf.range(self._size)
        index = tf.expand_dims(starts - before, 1) + self.key_position
        self._unclipped = tf.expand_dims(index, 1)
        self._index = tf.maximum(tf.minimum(index, key_count - 1), 0)

    def has_key(self, lengths: tf.Tensor | None) -> tf.Tensor:
        """Which keys of each block are real. Causal attention needs no `lengths`: it never reaches the padding."""
        if lengths is None:
            return self._unclipped >= 0
        ends = tf.reshape(tf.tile(tf.reshape(lengths, [-1, 1]), [1, self._heads]), [-1, 1, 1, 1])
        return (self._unclipped >= 0) & (self._unclipped < ends)

    def of_queries(self, x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, [[0, 0], [0, 0], [0, self._count * self._size - self._length], [0, 0]])
        return tf.reshape(padded, [self._batch * self._heads, self._count, self._size, x.shape[-1]])

    def of_keys(self, x: tf.Tensor) -> tf.Tensor:
        """Cuts keys or values into blocks."""
        _, _, length, size = sizes(x := nonempty(x, 2))
        return tf.gather(tf.reshape(x, [self._batch * self._heads, length, size]), self._index, axis=1)

    def joined(self, x: tf.Tensor) -> tf.Tensor:
        """The inverse of `of_queries`."""
        return tf.reshape(x, [self._batch, self._heads, self._count * self._size, x.shape[-1]])[:, :, : self._length]
