"""The graph for a GPU: where its ops would run, which shapes its convs see, and its results on the CPU."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tflayers
from tests.export.exporting import trained
from tests.layers import laws
from tests.layers.running import outputs, stack
from tests.networks import conv, linear, sequences
from tests.runtime.gpu_placement import bodies_of, gpu_kernel, needed_ops, waits, waits_in_loops
from tflayers.layers.core.sequence_layout import rounded_up
from tflayers.lazy import tf

assert laws  # it registers the layer class test_packed_poison

COST = {"class": "activation", "activation": "sin", "loss": "as_is"}
HEADS = {
    "ctc": {"class": "softmax", "from": "encoder", "loss": "ctc"},
    "output": {"class": "transducer", "from": "encoder", "target": "classes", "predictor": 2, "predictor_dim": 4}
    | {"joiner_dim": 4, "loss_opts": {"prune_range": 3}},
}
RECOGNIZER = {
    "masked": {"class": "specaugment", "from": "data"},
    "blocks": {"class": "conformer", "from": "masked", "n_out": 8, "num_layers": 1, "num_heads": 2},
    "encoder": {"class": "rec", "from": "blocks", "unit": "lstm", "n_out": 4},
    **HEADS,
}
SLIDING = {
    "wide": linear("data", 4),
    "poisoned": {"class": "test_packed_poison", "from": "wide"},
    "depthwise": conv("poisoned", filter_size=(10,), groups=4),
    "strided": conv("depthwise", strides=2),
    "pooled": {"class": "pool", "from": "strided", "mode": "avg", "pool_size": (2,), "padding": "same"},
    "encoder": {"class": "transposed_conv", "from": "pooled", "n_out": 4, "filter_size": (5,), "strides": (4,)},
    **HEADS,
}
IMAGES = {"data": {"shape": (None, None, 2)}}
ON_IMAGES = [
    conv("data", 2, filter_size=(3, 3), strides=(2, 1)),
    {"class": "pool", "mode": "max", "pool_size": (2, 2), "padding": "same"},
    {"class": "transposed_conv", "n_out": 2, "filter_size": (3, 2), "strides": (2, 2)},
]


@pytest.fixture
def gpu_kernels():
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow lists no GPU kernels")


def on(processor, net, *without):
    net.target = replace(net.target, processor=processor).without(without)
    return net


def training_graph(network, *without):
    extern_data = {"data": {"dim": 16}, "classes": {"dim": 4, "sparse": True}}
    net = on("gpu", trained(network, extern_data), *without)
    return tflayers.Trainer(net, gradient_clip_global_norm=1).program.function.graph


def with_bodies(graph):
    for op in needed_ops(graph):
        yield op
        for body in bodies_of(op):
            yield from with_bodies(body)


def test_a_training_step_stays_on_the_gpu(gpu_kernels):
    graph = training_graph(RECOGNIZER)
    for op in with_bodies(graph):
        if "CPU" in op.device:
            assert op.graph is graph and not any(x.dtype.is_floating for x in (*op.inputs, *op.outputs)), op.name
        else:
            assert gpu_kernel(op), op.name
    # Whether the gradients' norm has overflowed, and whether to update.
    assert [reader.type.removeprefix("Stateless") for reader in waits(graph).values()] == ["If", "If"]
    assert sum(op.type.endswith("While") for op in needed_ops(graph)) >= 3 and not waits_in_loops(graph)
    assert not [op.name for op in needed_ops(graph) if op.type == "TensorScatterUpdate" and "loss" not in op.name]


def test_the_host_would_wait_for_indices_and_for_tensorflows_scan(gpu_kernels):
    graph = training_graph(stack([conv("data", dropout=0.1, filter_size=(10,), groups=4), COST]), "host_indices")
    assert {"Where", "GatherV2", "AddV2"} <= {op.type for op in waits(graph)}
    scan = tf.function(lambda x: tf.scan(tf.add, x), autograph=False).get_concrete_function(tf.TensorSpec([None]))
    assert "LogicalAnd" in {op.type for op in waits_in_loops(scan.graph)}


def assert_same_as_for_a_cpu(network, batches, **options):
    for_gpu, for_cpu = (on(processor, trained(network, **options)) for processor in ("gpu", "cpu"))
    for seqs in batches:
        (loss, gradients), (wanted_loss, wanted) = for_gpu.gradients(seqs), for_cpu.gradients(seqs)
        assert loss == pytest.approx(wanted_loss, rel=1e-4, abs=1e-4)
        for name, gradient in wanted.items():
            atol = 1e-4 * max(np.abs(gradient).max(), 1)
            np.testing.assert_allclose(gradients[name], gradient, atol=atol, equal_nan=False, err_msg=name)


@pytest.mark.filterwarnings("ignore:.*infeasible")
def test_packed_frames_give_the_cpus_loss_and_gradients():
    batches = [sequences(lengths) for lengths in [(5, 0, 30, 16, 1, 29, 12), (53,), (6, 6, 6), (0, 0)]]
    assert_same_as_for_a_cpu(SLIDING, [[seq | {"classes": seq["classes"][::4]} for seq in seqs] for seqs in batches])


def test_two_dynamic_axes_give_the_cpus_loss_and_gradients():
    rng, shapes = np.random.default_rng(0), [[(37, 19), (4, 35), (0, 3)], [(3, 2)] * 17, [(0, 0)]]
    batches = [[{"data": rng.standard_normal((*shape, 2))} for shape in batch] for batch in shapes]
    assert_same_as_for_a_cpu(stack([*ON_IMAGES, COST]), batches, extern_data=IMAGES)


@pytest.fixture
def conv_shapes(monkeypatch):
    """For each conv op, the input shapes that it has seen."""
    seen = defaultdict(set)

    def watched(op):
        def call(x, *arguments):
            def note(shape):
                seen[x.name].add(tuple(shape))

            with tf.control_dependencies([tf.numpy_function(note, [tf.shape(x)], [])]):
                return op(x, *arguments)

        return call

    for name in ("conv2d", "depthwise_conv2d", "conv_transpose"):
        monkeypatch.setattr(tf.nn, name, watched(getattr(tf.nn, name)))
    return seen


def speech_batches(count):
    """Utterances of 1 to 16 s, sorted in groups of 200, in batches of up to 100 s with their padding."""
    rng, batches = np.random.default_rng(0), [[]]
    while len(batches) <= count:
        for length in np.sort(rng.integers(100, 1600, 200)):
            if (len(batches[-1]) + 1) * max([length, *batches[-1]]) > 10_000:
                batches.append([])
            batches[-1].append(length)
    return batches[:count]


@pytest.mark.parametrize(("without", "counts"), [((), range(1, 13)), (["rounded_shapes"], range(150, 201))])
def test_the_convs_of_a_speech_model_see_few_shapes(conv_shapes, without, counts):
    layers = [conv("data", 2, strides=2), conv("l0", 2, strides=2), conv("l1", 2, filter_size=(31,), groups=2)]
    net = on("gpu", trained(stack(layers), {"data": {"dim": 1}}), *without)
    for lengths in speech_batches(200):
        net.run([{"data": np.zeros((length, 1), np.float32)} for length in lengths])
    assert [len(shapes) in counts for shapes in conv_shapes.values()] == [True] * 3


def test_each_dynamic_axis_of_an_image_is_rounded(conv_shapes):
    net = on("gpu", trained(stack(ON_IMAGES), IMAGES))
    for more in range(4):
        outputs(net, [np.zeros((131 + 2 * more, 133 + more, 2), np.float32)] * (33 + more))
    assert [len(shapes) for shapes in conv_shapes.values()] == [1, 1]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 15 << 27))
@example(0)
def test_rounding_adds_at_most_an_eighth(size):
    rounded = int(rounded_up(tf.constant(size)))
    assert size <= rounded <= max(size * 9 // 8, 1) and rounded == int(rounded_up(tf.constant(rounded))) > 0
