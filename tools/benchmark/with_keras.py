"""The workloads in Keras 3 on TensorFlow: masked where frames mix, and one tf.function for the whole step."""

from __future__ import annotations

from collections.abc import Callable

import keras
import tensorflow as tf

from tools.benchmark.workload import CLASSES, FEATURES, LEARNING_RATE, LSTM_LAYERS, LSTM_SIZE, Batch, System, Weights


def build(weights: Weights) -> System:
    layers = keras.layers
    features, mask = keras.Input((None, FEATURES, 1)), keras.Input((None, 1))
    hidden = layers.Conv2D(32, 3, padding="same", activation="relu", name="image1")(features)
    hidden = layers.Conv2D(32, 3, padding="same", activation="relu", name="image2")(hidden * mask[..., None])
    hidden = layers.Reshape((-1, 640))(layers.MaxPooling2D((1, 2))(hidden))
    for name in ("time1", "time2", "time3"):
        hidden = layers.Conv1D(256, 5, padding="same", activation="relu", name=name)(hidden * mask)
    model = keras.Model([features, mask], layers.Dense(CLASSES, name="output")(hidden))
    for name, arrays in weights.items():
        model.get_layer(name).set_weights(arrays)
    optimizer = keras.optimizers.Adam(LEARNING_RATE)

    def step(padded: tf.Tensor, labels: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        real = tf.sequence_mask(lengths, dtype=tf.float32)
        with tf.GradientTape() as tape:
            logits = model([padded[..., None], real[..., None]], training=True)
            loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits) * real)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    specs = [
        tf.TensorSpec([None, None, FEATURES]),
        tf.TensorSpec([None, None], tf.int32),
        tf.TensorSpec([None], tf.int32),
    ]
    traced = tf.function(step, input_signature=specs)

    def prepare(batch: Batch) -> Callable[[], float]:
        tensors = [tf.constant(array) for array in (batch.features, batch.labels, batch.lengths)]
        return lambda: float(traced(*tensors))

    return System(model.count_params(), prepare)


def build_blstm(weights: Weights) -> System:
    features, mask = keras.Input((None, FEATURES)), keras.Input((None,), dtype="bool")
    hidden = features
    for n in range(LSTM_LAYERS):
        both = keras.layers.Bidirectional(keras.layers.LSTM(LSTM_SIZE, return_sequences=True))
        hidden = both(hidden, mask=mask)
        both.set_weights([*weights[f"fw{n}"], *weights[f"bw{n}"]])
    model = keras.Model([features, mask], keras.layers.Dense(CLASSES, name="output")(hidden))
    model.get_layer("output").set_weights(weights["output"])
    optimizer = keras.optimizers.Adam(LEARNING_RATE)

    def step(padded: tf.Tensor, lengths: tf.Tensor, labels: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        real = tf.where(tf.sequence_mask(counts))  # sparse labels select the fused kernel
        sparse = tf.SparseTensor(real, tf.gather_nd(labels, real), tf.shape(labels, tf.int64))
        with tf.GradientTape() as tape:
            logits = model([padded, tf.sequence_mask(lengths)], training=True)
            loss = tf.reduce_sum(tf.nn.ctc_loss(sparse, logits, None, lengths, logits_time_major=False, blank_index=-1))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    ints = [tf.TensorSpec([None] * rank, tf.int32) for rank in (1, 2, 1)]
    traced = tf.function(step, input_signature=[tf.TensorSpec([None, None, FEATURES]), *ints])

    def prepare(batch: Batch) -> Callable[[], float]:
        tensors = [tf.constant(array) for array in (batch.features, batch.lengths, *batch.ctc_targets())]
        return lambda: float(traced(*tensors))

    return System(model.count_params(), prepare)
