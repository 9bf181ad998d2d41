"""The keys and values of the steps so far, as a layer's state. Both are [rows, heads, capacity, features]."""

from __future__ import annotations

from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import sizes
from tflayers.lazy import tf

_BLOCK = 32  # steps


def empty(rows: tf.Tensor, heads: int, key_size: int, value_size: int) -> State:
    keys, values = (tf.zeros([rows, heads, 0, size]) for size in (key_size, value_size))
    return {"keys": keys, "values": values, "length": tf.zeros([rows], tf.int32)}


def appended(cache: State, keys: tf.Tensor, values: tf.Tensor) -> State:
    """Copies the cache, which then has no spare capacity."""
    return {
        "keys": tf.concat([cache["keys"], keys], 2),
        "values": tf.concat([cache["values"], values], 2),
        "length": cache["length"] + sizes(keys)[2],
    }


def written_in_place(cache: State, key: tf.Tensor, value: tf.Tensor) -> State:
    """Adds one step. The cache grows by blocks, and in between TensorFlow writes into its buffer without a copy."""
    (rows, heads, _, _), length = sizes(key), cache["length"]
    capacity = (tf.reduce_max(nonempty(length, 0)) // _BLOCK + 1) * _BLOCK
    missing = tf.maximum(capacity - sizes(cache["keys"])[2], 0)
    parts = tf.range(rows)[:, None], tf.range(heads), length[:, None]
    cells = tf.stack([tf.broadcast_to(part, [rows, heads]) for part in parts], 2)

    def written(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        grown = tf.ensure_shape(tf.pad(old, [[0, 0], [0, 0], [0, missing], [0, 0]]), [None, heads, None, new.shape[3]])
        return tf.tensor_scatter_nd_update(grown, cells, new[:, :, 0])

    return {"keys": written(cache["keys"], key), "values": written(cache["values"], value), "length": length + 1}
