"""The device that graphs run on in this process, and the `Target` that follows from it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from tflayers.compiler.build_plan import warn_all
from tflayers.compiler.plan import Plan
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.target import IN_PROCESS, Optimization, Target
from tflayers.layers.kernels.cudnn_lstm import cudnn_lstm
from tflayers.layers.kernels.lstm import lstm
from tflayers.layers.kernels.packed_scan import PackedSteps
from tflayers.lazy import core_count, has_fast_onednn, tf
from tflayers.runtime.program import cause_of
from tflayers.tensor import Dim


def choose_device(device: str | None) -> None:
    if device == "cpu" and tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # too late if the caller's own code has used TensorFlow
            tf.config.set_visible_devices([], "GPU")
    if device != "cpu" and not tf.config.list_physical_devices("GPU") and _driver_has_gpu():
        fix = 'In a clone, run: pip install ".[cuda]". If that does not help, TF_CPP_MIN_LOG_LEVEL=0 shows the cause.'
        if not tf.test.is_built_with_cuda():
            fix = "This build of TensorFlow has no CUDA support. The one for Linux on x86-64 has, also in WSL 2."
        warn_all([f"this machine has an NVIDIA GPU that TensorFlow cannot use, so the CPU is used. {fix}"])
    elif device == "gpu" and not tf.config.get_visible_devices("GPU"):
        warn_all(["the setting 'device' is 'gpu', but TensorFlow finds none. The CPU is used."])


def _driver_has_gpu() -> bool:
    """The driver needs no other library, and heeds CUDA_VISIBLE_DEVICES and the limits of a container or a job."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return bool(driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.pointer(count)) == 0 and count.value)


def describe_devices(count: int) -> str:
    """Names the first `count` devices, which are those that this process trains on."""
    if not (gpus := tf.config.get_visible_devices("GPU")[:count]):
        return f"CPU, {core_count()} core{'s' * (core_count() > 1)}"
    models = (tf.config.experimental.get_device_details(gpu).get("device_name", "unknown model") for gpu in gpus)
    return ", ".join(f"GPU {gpu.name.rpartition(':')[2]} ({model})" for gpu, model in zip(gpus, models, strict=True))


def target_for(plans: Iterable[Plan], disabled: Collection[Optimization]) -> Target:
    target = IN_PROCESS.without(disabled)
    if not tf.config.get_visible_devices("GPU"):
        return replace(target, processor="onednn" if has_fast_onednn() else "cpu")
    is_recurrent = any(node.layer and node.layer.recurrent_direction() for plan in plans for node in plan.nodes)
    if is_recurrent and target.uses("cudnn_lstm") and (problem := cudnn_problem()):
        warn_all([f"LSTMs run as a slower loop, because cuDNN's op {problem}"])
        target = target.without(["cudnn_lstm"])
    return replace(target, processor="gpu")


@functools.cache
def cudnn_problem() -> str | None:
    """Tries the op on a small batch. Its parameters' layout is not promised, and other makers' GPUs have their own."""
    rng, lengths, size = np.random.default_rng(0), [2, 0, 4], 8
    shapes = [(sum(lengths), 5), (5, 4 * size), (size, 4 * size), (4 * size,), *[(len(lengths), size)] * 2]

    def both_ways(*given: tf.Tensor) -> list[list[tf.Tensor]]:
        x, for_input, for_state, bias, *initial = given
        layout, time = SequenceLayout(tf.constant(len(lengths)), {}), Dim(name="time")
        layout.set_lengths(time, tf.constant(lengths))
        steps = PackedSteps.along(layout, time, reverse=False)
        ways = (
            cudnn_lstm(steps, x, [for_input, for_state, bias], initial, "ijfo", gradient=True),
            lstm(steps, x @ for_input + bias, for_state, initial, "ijfo", gradient=True),
        )
        results = [[h, steps.last(initial[0], c)] for c, h in ways]
        return [[*one, *map(tf.convert_to_tensor, tf.gradients(one, given))] for one in results]

    try:
        with tf.init_scope():
            given = [tf.constant(rng.uniform(-0.5, 0.5, shape), tf.float32) for shape in shapes]
            got, wanted = tf.function(both_ways, autograph=False)(*given)
    except tf.errors.OpError as error:
        return f"fails: {cause_of(error)}"
    # A matrix multiplication on a GPU may keep only ten bits of each factor.
    agree = all(np.allclose(one, other, rtol=1e-2, atol=1e-2) for one, other in zip(got, wanted, strict=True))
    return None if agree else "gives other results than that loop"
