"""The workloads in Keras 3 on TensorFlow: masked where frames mix, and one tf.function for the whole step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from tools.benchmark.workload import (
    CLASSES,
    DEPTHWISE,
    FEATURES,
    HEADS,
    LEARNING_RATE,
    LSTM_LAYERS,
    LSTM_SIZE,
    NORM_EPSILON,
    Array,
    Batch,
    Inference,
    Training,
    Weights,
    Workload,
    lstm_weights,
    output_lengths,
)

PACKAGES = ("keras", "tensorflow")
_PADDED, _LENGTHS = tf.TensorSpec([None, None, FEATURES]), tf.TensorSpec([None], tf.int32)


def training(workload: Workload, weights: Weights) -> Training:
    model, optimizer = _model(workload, weights, masked=True), keras.optimizers.Adam(LEARNING_RATE)
    forward = _forward(workload, model, training=True)

    def step(features: tf.Tensor, lengths: tf.Tensor, labels: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        real = tf.sequence_mask(lengths)
        with tf.GradientTape() as tape:
            logits = forward([features, real])
            if workload.name == "conv":
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits) * tf.cast(real, tf.float32)
            else:
                at = tf.where(tf.sequence_mask(counts))  # sparse labels select the fused kernel
                sparse = tf.SparseTensor(at, tf.gather_nd(labels, at), tf.shape(labels, tf.int64))
                frames = output_lengths(workload.name, lengths)
                losses = tf.nn.ctc_loss(sparse, logits, None, frames, logits_time_major=False, blank_index=-1)
            loss = tf.reduce_sum(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    optimizer.build(model.trainable_variables)  # or the step would be traced twice
    traced = tf.function(step, input_signature=[_PADDED, _LENGTHS, tf.TensorSpec([None, None], tf.int32), _LENGTHS])

    def prepare(batch: Batch) -> Callable[[], float]:
        tensors = [tf.constant(array) for array in (batch.features, batch.lengths, *batch.targets(workload.name))]
        return lambda: float(traced(*tensors))

    return Training(model.count_params(), prepare, lambda: _load(model, weights))


def inference(workload: Workload, weights: Weights) -> Inference:
    """A single sequence gets a model without masks."""
    models = {masked: _model(workload, weights, masked=masked) for masked in (True, False)}

    def prepare(batch: Batch) -> Callable[[], Array]:
        masked = len(batch.lengths) > 1
        forward = _forward(workload, models[masked], training=False)

        def run(features: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
            return tf.nn.softmax(forward([features, tf.sequence_mask(lengths)] if masked else features))

        traced = tf.function(run).get_concrete_function(_PADDED, _LENGTHS)
        tensors = tf.constant(batch.features), tf.constant(batch.lengths)
        return lambda: traced(*tensors).numpy()

    return Inference(models[True].count_params(), prepare)


def _forward(workload: Workload, model: keras.Model, *, training: bool) -> Any:
    def forward(inputs: Any) -> tf.Tensor:
        return model(inputs, training=training)

    return tf.function(forward, jit_compile=True) if workload.compiled else forward  # XLA has no CTC kernel


def _model(workload: Workload, weights: Weights, *, masked: bool) -> keras.Model:
    features = keras.Input((None, FEATURES))
    mask = keras.Input((None,), dtype="bool") if masked else None
    if workload.name == "conformer":
        hidden = _conformer(features, mask, workload)
    else:
        hidden = {"conv": _convs, "blstm": _blstms}[workload.name](features, mask)
    model = keras.Model([features, mask] if masked else features, layers.Dense(CLASSES, name="output")(hidden))
    _load(model, weights)
    return model


def _load(model: keras.Model, weights: Weights) -> None:
    for layer in (layer for layer in model.layers if layer.weights):
        if isinstance(layer, layers.Bidirectional):
            arrays = [array for way in ("fw", "bw") for array in lstm_weights(weights, way + layer.name[-1])]
        else:
            names = (f"{layer.name}/{key}" for key in ("W", "QKV", "scale", "b", "bias"))
            arrays = [weights[name] for name in names if name in weights]
        layer.set_weights([array.reshape(own.shape) for array, own in zip(arrays, layer.weights, strict=True)])


def _zeroed(x: Any, mask: Any) -> Any:
    if mask is None:
        return x
    factor = ops.cast(mask, "float32")[..., None]
    return x * (factor[..., None] if len(x.shape) == 4 else factor)


def _convs(x: Any, mask: Any) -> Any:
    x = layers.Conv2D(32, 3, padding="same", activation="relu", name="image1")(x[..., None])
    x = layers.Conv2D(32, 3, padding="same", activation="relu", name="image2")(_zeroed(x, mask))
    x = layers.Reshape((-1, 640))(layers.MaxPooling2D((1, 2))(x))
    for name in ("time1", "time2", "time3"):
        x = layers.Conv1D(256, 5, padding="same", activation="relu", name=name)(_zeroed(x, mask))
    return x


def _blstms(x: Any, mask: Any) -> Any:
    for n in range(LSTM_LAYERS):
        x = layers.Bidirectional(layers.LSTM(LSTM_SIZE, return_sequences=True), name=f"both{n}")(x, mask=mask)
    return x


class _Attention(layers.Layer):  # type: ignore[misc]
    """`MultiHeadAttention` with one matrix multiplication for queries, keys and values."""

    def call(self, projected: tf.Tensor, real: tf.Tensor | None = None) -> tf.Tensor:
        (size, frames, _), width = ops.shape(projected), projected.shape[2] // 3
        heads = ops.unstack(ops.reshape(projected, (size, frames, HEADS, 3, width // HEADS)), axis=3)
        attended = ops.dot_product_attention(*heads, mask=None if real is None else real[:, None, None])
        return ops.reshape(attended, (size, frames, width))

    def compute_output_shape(self, projected_shape: tuple[Any, ...]) -> tuple[int | None, ...]:
        return *projected_shape[:2], projected_shape[2] // 3


def _conformer(x: Any, mask: Any, workload: Workload) -> Any:
    rate, width = workload.dropout, workload.width

    def norm(name: str, x: Any) -> Any:
        return layers.LayerNormalization(epsilon=NORM_EPSILON, name=f"{name}_norm")(x)

    def out(name: str, x: Any) -> Any:
        return layers.Dropout(rate)(layers.Dense(width, name=f"{name}_out")(x))

    def feed_forward(name: str, x: Any) -> Any:
        hidden = layers.Dense(4 * width, "silu", name=f"{name}_in")(norm(name, x))
        return x + 0.5 * out(name, layers.Dropout(rate)(hidden))

    for n in (1, 2):
        x = layers.ZeroPadding1D(1)(x if n == 1 else _zeroed(x, mask))
        x = layers.Conv1D(width, 3, 2, activation="relu", name=f"strided{n}")(x)
        mask = None if mask is None else mask[:, ::2]
    for n in range(workload.blocks):
        x = feed_forward(f"before{n}", x)
        y = layers.Dense(3 * width, use_bias=False, name=f"attention{n}_heads")(norm(f"attention{n}", x))
        x = x + out(f"attention{n}", _Attention()(y, mask))
        y = _zeroed(ops.glu(layers.Dense(2 * width, name=f"conv{n}_in")(norm(f"conv{n}", x))), mask)
        y = layers.DepthwiseConv1D(DEPTHWISE, padding="same", name=f"conv{n}_depthwise")(y)
        x = x + out(f"conv{n}", ops.silu(norm(f"conv{n}_depthwise", y)))
        x = norm(f"block{n}", feed_forward(f"after{n}", x))
    return x
