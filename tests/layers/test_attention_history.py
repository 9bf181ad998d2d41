"""Attention with a limited history, on sequences that are long enough to be cut into blocks."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tests.export.exporting import assert_same, exported
from tests.streaming.chunks import assert_streams, noise, randomised
from tflayers.compiler.traversal import reachable
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest
from tflayers.export.streaming import export_step
from tflayers.layers.core.target import IN_PROCESS, LITERT, ONNX, STORED
from tflayers.lazy import tf
from tflayers.runtime.program import lower

EXTERN_DATA = {"data": {"dim": 3}}
CLIPPING = 4


def network(history, chunk):
    attention = {"class": "self_attention", "from": "data", "num_heads": 2, "total_key_dim": 4, "n_out": 6}
    attention |= {"chunk_size": chunk} if chunk > 1 else {"attention_left_only": True}
    return {
        "rel": {"class": "relative_positional_encoding", "from": "data", "n_out": 2, "clipping": CLIPPING},
        "output": attention | {"history": history, "key_shift": "rel"},
        "cost": {"class": "activation", "from": "output", "activation": "sin", "loss": "as_is"},
    }


@functools.cache
def net_with(history, chunk=1):
    return randomised(network(history, chunk), EXTERN_DATA)


def reference(x, params, history, chunk=1):
    heads = []
    for columns in np.split(params["output/QKV"].astype(float), 2, axis=1):
        queries, keys, values = np.split(x @ columns, [2, 4], axis=1)
        distance = np.arange(len(x)) - np.arange(len(x))[:, None]
        shifted = keys + params["rel/encoding_matrix"][distance.clip(-CLIPPING, CLIPPING) + CLIPPING]
        weights = np.exp(np.einsum("qf,qkf->qk", queries, shifted) / 2**0.5)
        from_start = distance + np.arange(len(x))[:, None] % chunk
        weights *= (from_start < chunk) * (from_start >= -history)
        heads.append(weights / weights.sum(1, keepdims=True) @ values)
    return np.hstack(heads)


@pytest.mark.parametrize(("history", "chunk"), [(3, 1), (20, 1), (7, 5), (3, 24)])
@settings(max_examples=25)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=5))
def test_values_at_any_lengths(history, chunk, lengths):
    net, seqs = net_with(history, chunk), [{"data": noise(n, 3)} for n in lengths]
    for seq, result in zip(seqs, net.run(seqs), strict=True):
        np.testing.assert_allclose(
            result["output"], reference(seq["data"], net.get_params(), history, chunk), atol=1e-5
        )


@pytest.mark.parametrize("limits", [(20, 1), (7, 5)])
def test_the_gradient_is_the_slope_of_the_reference(limits):
    net, seqs = net_with(*limits), [{"data": noise(n, 3)} for n in (45, 0, 21)]
    for name, gradient in net.gradients(seqs)[1].items():
        step, params = 1e-6 * noise(*gradient.shape).astype(float), net.get_params()
        up, down = (
            sum(np.sin(reference(seq["data"], params | {name: params[name] + move}, *limits)).sum() for seq in seqs)
            for move in (step, -step)
        )
        assert (gradient * step).sum() == pytest.approx((up - down) / 2, rel=1e-3)


def test_a_stream_takes_long_chunks(tmp_path):
    assert_streams(net_with(20), {"data": noise(120, 3)}, [[1000], [7, 50, 0, 1]])
    export_step(net_with(20), ExportRequest(["output"]), FORMATS["onnx"], str(tmp_path / "step"))
    stream, x = tflayers.load_streaming(tmp_path / "step").stream(), noise(120, 3)
    got = np.concatenate([stream.push(x[:7]), stream.push(x[7:]), stream.finish()])
    np.testing.assert_allclose(got, reference(x, net_with(20).get_params(), 20), atol=1e-5)


@pytest.mark.parametrize("form", ["frozen", "onnx", "litert"])
def test_exports(tmp_path, form):
    model, _ = exported(tmp_path, net_with(20), form)
    for lengths in [(1, 20, 21, 67), *[(0, 33), (0,)] * FORMATS[form].target.takes_empty]:
        seqs = [{"data": noise(n, 3)} for n in lengths]
        assert_same(model.run(seqs), net_with(20).run(seqs))


@pytest.mark.parametrize("form", ["onnx", "litert"])
def test_chunks_in_an_export(tmp_path, form):
    model, _ = exported(tmp_path, net_with(7, 5), form)
    seqs = [{"data": noise(n, 3)} for n in (1, 20, 21, 67)]
    assert_same(model.run(seqs), net_with(7, 5).run(seqs))


def largest_tensors(net, target, lengths):
    """For each length, the most values that a tensor holds. In this process, the gradients count too."""
    plan, port, values, training = net.plan, net.plan.port("output"), net.get_params(), target is IN_PROCESS
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        length, params = tf.compat.v1.placeholder(tf.int32, []), tf.nest.map_structure(tf.constant, dict(values))
        options = {"batch_size": tf.constant(1), "seed": tf.zeros([2], tf.int64), "target": target}
        feeds = [tf.ones([1, length, 3]), length[None]]
        y = lower(plan, [port], feeds, params, training=training, differentiating=training, **options).result(port)[0]
        ends = [y, *(tf.gradients(y, list(params.values())) if training else [])]
        ops = reachable([tf.convert_to_tensor(end).op for end in ends], lambda op: [x.op for x in op.inputs])
        largest = tf.reduce_max([tf.size(x) for op in ops for x in op.outputs])
        return [session.run(largest, {length: n}) for n in lengths]


@pytest.mark.parametrize("target", [IN_PROCESS, STORED, ONNX, LITERT], ids=lambda target: target.name)
def test_memory_is_linear_in_the_length(target):
    short, long = largest_tensors(net_with(20), target, [200, 2000])
    assert long <= 10.1 * short


def test_a_history_beyond_the_length_costs_no_more_than_none():
    assert largest_tensors(net_with(10**6), STORED, [100]) == largest_tensors(net_with(None), STORED, [100])
