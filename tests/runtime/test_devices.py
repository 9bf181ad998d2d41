"""The lowering for a GPU, on the CPU. cuDNN's op is replaced by the arithmetic that its manual gives."""

from dataclasses import replace

import numpy as np
import pytest

import tflayers
from tests.export.exporting import trained
from tests.networks import EXTERN_DATA, sequences
from tests.test_optimizations import lstm
from tflayers.lazy import tf
from tflayers.runtime import devices


def stand_in(order):
    def op(*, input, input_h, input_c, params, sequence_lengths, is_training):
        inputs, size = input.shape[2], input_h.shape[2]
        w, r, first, second = tf.split(params, [4 * size * inputs, 4 * size * size, 4 * size, 4 * size])

        def step(state, now):
            (c, h, _), (x, time) = state, now
            gates = tf.matmul(x, tf.reshape(w, [-1, inputs]), transpose_b=True) + first + second
            gates += tf.matmul(h, tf.reshape(r, [-1, size]), transpose_b=True)
            gate = dict(zip(order, tf.split(gates, 4, 1), strict=True))
            new_c = tf.sigmoid(gate["f"]) * c + tf.sigmoid(gate["i"]) * tf.tanh(gate["j"])
            new_h, live = tf.sigmoid(gate["o"]) * tf.tanh(new_c), time < sequence_lengths[:, None]
            return tf.where(live, new_c, c), tf.where(live, new_h, h), tf.where(live, new_h, 0.0)

        with tf.control_dependencies([tf.debugging.assert_positive(tf.reduce_min(sequence_lengths))]):
            start = tuple(tf.identity(part[0]) for part in (input_c, input_h, input_h))
        c, h, y = tf.scan(step, (input, tf.range(tf.shape(input)[0])), start)
        return y, h[-1:], c[-1:], None, None

    return op


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: ["a GPU"])
    devices.cudnn_problem.cache_clear()
    yield
    devices.cudnn_problem.cache_clear()


@pytest.mark.parametrize("source", ["data", "data:classes"])
def test_cudnn_gives_the_loops_loss_and_gradients(gpu, monkeypatch, source):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", stand_in("ifjo"))
    on_gpu, plain = (trained(lstm(4, direction=-1, **{"from": source})) for _ in "ab")
    assert on_gpu.target.processor == "gpu" and on_gpu.target.uses("cudnn_lstm")
    plain.target = replace(plain.target, processor="cpu")
    for lengths in [(5, 0, 9, 1), (0,)]:
        (loss, gradients), (wanted_loss, wanted) = (net.gradients(sequences(lengths)) for net in (on_gpu, plain))
        assert loss == pytest.approx(wanted_loss, rel=1e-5)
        for name, gradient in wanted.items():
            np.testing.assert_allclose(gradients[name], gradient, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_the_real_op_and_its_gradient_can_be_traced(precision):
    net = trained(lstm(4))
    net.target = replace(net.target, processor="gpu")
    ops = [op.type for op in tflayers.Trainer(net, mixed_precision=precision).program.function.graph.get_operations()]
    assert (ops.count("CudnnRNNV3"), ops.count("CudnnRNNBackpropV3")) == (1, 1)
    assert not [op for op in ops if "While" in op]


@pytest.mark.parametrize(("op", "cause"), [(None, "fails: "), (stand_in("ifoj"), "gives other results")])
def test_an_op_that_fails_its_trial_is_not_used(gpu, monkeypatch, op, cause):
    if op:
        monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", op)
    elif tf.config.list_physical_devices("GPU"):
        pytest.skip("here the real op can run")
    with pytest.warns(UserWarning, match=f"slower loop, because cuDNN's op {cause}"):
        net = tflayers.compile(lstm(4), EXTERN_DATA)
    assert net.run(sequences())[0]["output"].shape == (5, 4)
