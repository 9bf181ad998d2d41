"""`split_frames`: the stretches of a single sequence give what the whole gives."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tests.export.exporting import assert_same, exported, trained
from tests.layers.running import stack
from tests.networks import conv, linear, sequences
from tflayers.compiler.traversal import reachable
from tflayers.export import batch_splitting
from tflayers.export.batch_splitting import GraphCost
from tflayers.export.formats import tensorflow
from tflayers.export.formats.frame_splitting import in_stretches
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.lazy import tf

NETWORKS = {
    "conformer": stack(
        [conv("data", 8, strides=2), {"class": "conformer", "n_out": 8, "num_layers": 1, "subsampling": 2}]
    ),
    "causal": stack([linear("data", 8), {"class": "transformer", "n_out": 8, "num_layers": 1, "causal": True}]),
    "over time": stack(
        [linear("data", 256), {"class": "norm", "axes": "T", "epsilon": 0.1}, {"class": "cumsum"}, linear("l2")]
    ),
}


@pytest.fixture
def three_cores(monkeypatch):
    """On which no network is too small."""
    monkeypatch.setattr(batch_splitting, "_DEEP", 1)
    monkeypatch.setattr(batch_splitting, "_LEAST_STRETCHED", 0)
    monkeypatch.setattr(tensorflow, "_usable_cores", lambda: 3)


def op_counts(tensor):
    return Counter(op.type for op in reachable([tensor.op], lambda op: (x.op for x in op.inputs)))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_the_same(name, three_cores, tmp_path):
    net = trained(NETWORKS[name])
    model, _ = exported(tmp_path, net, "frozen")
    for length in (0, 1, 2, 5, 47):
        assert_same(model.run(sequences([length])), net.run(sequences([length])))
    ((result, _),), graph = model._loaded._in_stretches.values(), model._loaded._session.graph
    split, whole = (op_counts(graph.get_tensor_by_name(f"{one}:0")) for one in (result, "tflayers/single/output"))
    assert split["MatMul"] == 3 * whole["MatMul"]


def test_it_can_be_switched_off(three_cores, tmp_path):
    net = trained(NETWORKS["causal"])
    net.target = net.target.without(["split_frames"])
    model, _ = exported(tmp_path, net, "frozen")
    assert_same(model.run(sequences([9])), net.run(sequences([9])))
    assert not model._loaded._in_stretches


def test_a_failed_check_still_stops_the_run(three_cores, tmp_path):
    labels = {"class": "eval", "from": "data:classes", "eval": "source(0) + 1"}
    extern_data = {"classes": {"dim": 3, "sparse": True, "available_for_inference": True}}
    net = trained({"next": labels, "embedding": linear("next"), "output": linear("embedding")}, extern_data)
    tensorflow.Frozen().write(freeze(net, ExportRequest(["output"]), tensorflow.Frozen.target), tmp_path / "model.pb")
    model = tflayers.load_frozen(tmp_path / "model.pb")
    with pytest.raises(tflayers.Error, match="holds a class outside 0 to 2"):
        model.run([{"classes": [0, 1, 2]}])
    assert model._loaded._in_stretches


def compare(function, lengths, count):
    """`function` takes a [1, time, 4] for each length. Returns the ops of its stretches."""
    rng = np.random.default_rng(0)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        feeds = {tf.compat.v1.placeholder(tf.float32, [1, None, 4]): rng.normal(size=(1, n, 4)) for n in lengths}
        whole = function(*feeds)
        split = graph.get_tensor_by_name(f"{in_stretches([whole], count)[0]}:0")
        np.testing.assert_allclose(*session.run([split, whole], feeds), atol=1e-4, rtol=1e-4, strict=True)
    return op_counts(split)


def weights(*shape):
    return tf.constant(np.random.default_rng(1).normal(size=shape), tf.float32)


@settings(max_examples=40, deadline=None)
@given(
    size=st.integers(1, 6),
    step=st.sampled_from([("SAME", 1, 1), ("SAME", 1, 2), ("VALID", 1, 1), ("VALID", 1, 3), ("VALID", 3, 1)]),
    is_tall=st.booleans(),
    spare=st.integers(0, 12),
    count=st.integers(2, 4),
)
def test_a_convolution_is_split(size, step, is_tall, spare, count):
    padding, stride, rate = step

    def convolved(x):
        if is_tall:
            x, kernel = tf.reshape(x, [1, -1, 2, 2]), weights(size, 2, 2, 3)
            return tf.nn.conv2d(x, kernel, [stride, 1], padding, dilations=[rate, 1])
        return tf.nn.conv2d(x[:, None], weights(1, size, 4, 3), [1, stride], padding, dilations=[1, rate])

    least = 1 if padding == "SAME" else (size - 1) * rate + 1
    assert compare(convolved, [least + spare], count)["Conv2D"] == count


def test_attention_by_einsum_is_split():
    def attention(x):
        weights = tf.nn.softmax(tf.einsum("btf,bsf->bts", x, x))
        return tf.einsum("bts,bsf->fbt", weights, x)

    counts = compare(attention, [7], 3)
    assert (counts["Einsum"], counts["Softmax"]) == (6, 3)


@pytest.mark.parametrize("lengths", [(1, 2), (2, 1), (5, 5)])
def test_an_axis_of_one_frame_is_still_broadcast(lengths):
    compare(lambda x, y: tf.tanh(x @ weights(4, 4) + y @ weights(4, 4)) @ weights(4, 2), lengths, 2)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x: x - tf.reduce_mean(x, 1, keepdims=True),
        lambda x: tf.nn.softmax(tf.transpose(x, [0, 2, 1])),
        lambda x: tf.matmul(x, x, transpose_a=True),
        lambda x: tf.matmul(x, x, transpose_b=True) @ x,
        lambda x: (square := tf.matmul(x, x, transpose_b=True)) + tf.transpose(square, [0, 2, 1]),
        lambda x: tf.einsum("btf,btg->bfg", x, x),
        lambda x: tf.einsum("btf,btf->tb", x, x),
        lambda x: tf.einsum("...tf,...sf->...st", x, x),
        lambda x: tf.reshape(x, [1, -1, 8]) @ weights(8, 2),
        lambda x: tf.reshape(x, [2, -1, 2]) @ weights(2, 2),
        lambda x: tf.reshape(x, [-1]) * 2,
        lambda x: tf.split(x, 2, 1)[1],
        lambda x: x + weights(6, 1),
        lambda x: tf.nn.bias_add(tf.transpose(x, [0, 2, 1]), weights(6)),
        lambda x: (x[0] * weights(3, 1, 4)) @ weights(4, 2),
        lambda x: tf.slice(tf.reshape(x, [-1, 4]), [1, 0], [-1, 4]),
        lambda x: tf.cast(tf.shape(x), tf.float32),
    ],
)
def test_ops_that_mix_frames_see_them_all(mixing):
    compare(lambda x: mixing(x @ weights(4, 4)), [6], 4)


def test_only_sequences_of_middling_length_are_split():
    conformer = GraphCost(True, 4_600_000, 111, 0, 1, weights=18_400_000)
    assert [conformer.stretches(frames, 2) for frames in (50, 300, 1000, 10_000)] == [1, 2, 2, 1]
    assert [conformer.stretches(frames, 16) for frames in (150, 1000)] == [4, 1]
