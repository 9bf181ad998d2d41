"""Choosing the device, on a machine without a GPU. NVIDIA's driver and cuDNN's op are replaced by stand-ins."""

import ctypes
import os
import tomllib
import warnings
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tflayers
from tests.experiment import write_experiment
from tests.export.exporting import trained
from tests.networks import EXTERN_DATA, sequences
from tests.test_optimizations import lstm
from tflayers.cli.main import train_main
from tflayers.lazy import set_tensorflow_defaults, tf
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


NO_DEVICE = 100  # what cuInit returns if CUDA_VISIBLE_DEVICES hides every GPU


def machine(monkeypatch, *, status=0, count=1, usable=(), has_cuda=True):
    """`status` is cuInit's, or None without a driver. `usable` are the GPUs that TensorFlow finds."""

    def count_devices(result):
        result[0] = count
        return 0

    def load(name):
        if status is None:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=count_devices)

    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: list(usable))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: has_cuda)
    monkeypatch.setattr(devices, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))


@pytest.mark.parametrize(
    ("setting", "state", "warning"),
    [
        (None, {}, 'pip install ".[cuda]"'),
        ("gpu", {}, 'pip install ".[cuda]"'),
        (None, {"has_cuda": False}, "has no CUDA support"),
        ("gpu", {"status": NO_DEVICE}, "TensorFlow finds none"),
        ("cpu", {}, None),
        (None, {"status": None}, None),
        (None, {"status": NO_DEVICE}, None),
        (None, {"count": 0}, None),
        (None, {"usable": ["a GPU that the caller has hidden from TensorFlow"]}, None),
    ],
    ids=str,
)
def test_a_gpu_that_tensorflow_cannot_use_is_reported(monkeypatch, setting, state, warning):
    machine(monkeypatch, **state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        devices.choose_device(setting)
    assert [warning in str(one.message) for one in caught] == [True] * bool(warning)


def test_training_names_its_device_and_gives_the_install_command(monkeypatch, tmp_path, capsys):
    machine(monkeypatch)
    write_experiment(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert not train_main(["config.py", "++num_epochs", "1"])
    printed = "".join(capsys.readouterr())
    assert "\nDevice: CPU, " in printed and printed.count('pip install ".[cuda]"') == 1


def test_the_gpus_in_use_are_named(monkeypatch):
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in (2, 3, 4)]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {"device_name": "NVIDIA L4"})
    assert devices.describe_devices(2) == "GPU 2 (NVIDIA L4), GPU 3 (NVIDIA L4)"


def test_the_extra_asks_for_one_that_tensorflow_has():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["cuda"]
    extra = requirement.removeprefix("tensorflow[").partition("]")[0]
    assert extra in metadata.metadata("tensorflow").get_all("Provides-Extra")


@pytest.mark.parametrize(("given", "wanted"), [({}, "true"), ({"TF_FORCE_GPU_ALLOW_GROWTH": "false"}, "false")])
def test_gpu_memory_grows_unless_the_user_says_otherwise(monkeypatch, given, wanted):
    monkeypatch.setattr(os, "environ", dict(given))
    set_tensorflow_defaults()
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == wanted
