"""Each optimisation of an ONNX export changes the graph, and not the results."""

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest

import tflayers
from tests.export.exporting import assert_same, trained, unchecked
from tests.layers.running import stack
from tests.networks import EXTERN_DATA, conv, linear, sequences
from tflayers.export.to_onnx.builder import all_within
from tflayers.runtime.batch import make_batch

WIDE, NORM = linear("data", 8), {"class": "layer_norm"}
ATTENTION = {"class": "self_attention", "num_heads": 2, "total_key_dim": 4, "n_out": 6}
HALF = {"class": "eval", "eval": "0.5 * source(0)"}
STRIDED = {"strides": 2, "padding": "valid"}
DECODER = {
    "embedding": linear("prev:output", 8),
    "blocks": {"class": "transformer", "from": "embedding", "n_out": 8, "num_layers": 1, "num_heads": 2}
    | {"causal": True, "memory": "base:wide"},
    "output": linear("blocks", 8),
}
IN_ONNX = {
    "filled_axes": stack([conv("data", **STRIDED), conv("l0", **STRIDED), ATTENTION, conv("l2", padding=4), NORM]),
    "conv_products": stack(
        [conv("data", 128, dilation_rate=2), conv("l0", 128, **STRIDED), conv("l1", strides=2, padding="same")]
    ),
    "padded_convs": stack([conv("data", filter_size=(36,))]),
    # The second norm is not over the last axis, and the third has a scale for each of two axes.
    "fused_norms": stack(
        [
            WIDE,
            NORM,
            {"class": "split_dims", "axis": "F", "dims": (4, 2)},
            {"class": "norm", "axes": "dim:4"},
            {"class": "norm", "axes": "F", "param_shape": ["dim:4", "F"]},
        ]
    ),
    # The second product has another reader.
    "folded_scales": stack(
        [WIDE, HALF, linear("l1", 8), HALF, {"class": "combine", "kind": "add", "from": ["l2", "l3"]}]
    ),
    "early_masks": stack(
        [WIDE, ATTENTION, linear("l1", 8, with_bias=False), {"class": "norm", "axes": "T", "epsilon": 0.1}]
    ),
    "thin_norms": stack(
        [conv("data", 16, padding="valid", with_bias=False), {"class": "norm", "axes": "T", "epsilon": 0.1}]
    ),
    "fused_attention": stack([WIDE, ATTENTION, {"class": "transformer", "n_out": 6, "num_layers": 1, "num_heads": 3}]),
    "hoisted_transposes": {"wide": WIDE, "output": {"class": "rec", "from": "data", "unit": DECODER}},
}


@pytest.mark.parametrize("name", IN_ONNX)
def test_results_stay(name, tmp_path):
    net = trained(IN_ONNX[name], EXTERN_DATA)
    net.set_params({key: x / max(np.prod(x.shape[:-1]) / 8, 1) for key, x in net.get_params().items()})
    model, graph = unchecked(tmp_path, net, "onnx"), onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph)
    for lengths in [(5, 0, 30, 16, 1, 29, 12), (53,), (8,), (7, 7), (2, 4), (0, 0)]:
        seqs = sequences(lengths)
        want = net.run(seqs)
        assert_same(model.run(seqs), want)
        data, sizes = make_batch(model.inputs, seqs).arrays
        data[np.arange(data.shape[1]) >= sizes[:, None]] = np.nan
        output, counts = model._loaded.run({"data": data, "data_lengths": sizes}, ["output", "output_lengths"])
        assert output.shape[:2] == (len(seqs), counts.max())
        assert_same([{"output": row[:count]} for row, count in zip(output, counts, strict=True)], want)
    net.target = net.target.without([name])
    assert_same(unchecked(tmp_path, net, "onnx").run(seqs := sequences([9, 20])), model.run(seqs))
    plain = onnx.load(tmp_path / "model.onnx")
    assert [node.op_type for node in plain.graph.node] != [node.op_type for node in graph.graph.node]


@pytest.mark.parametrize("lengths", [(9,), (4, 4), (2, 5)])
def test_a_runtime_without_the_op_for_attention_finds_its_definition(lengths, tmp_path):
    net, seqs = trained(IN_ONNX["fused_attention"]), sequences(lengths)
    model, graph = unchecked(tmp_path, net, "onnx"), onnx.load(tmp_path / "model.onnx")
    graph = onnx.inliner.inline_local_functions(graph)
    assert {node.domain for node in all_within(graph.graph.node)} == {""}
    data, sizes = make_batch(model.inputs, seqs).arrays
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (output,) = session.run(["output"], {"data": data, "data_lengths": sizes})
    assert_same([{"output": row[:size]} for row, size in zip(output, sizes, strict=True)], net.run(seqs))


def test_a_thin_norm_keeps_the_digits_of_a_filter_that_passes_little(tmp_path):
    difference = conv("data", 2, filter_size=(2,), padding="valid", with_bias=False)
    network = stack([difference, {"class": "norm", "axes": "T", "epsilon": 1e-12}])
    net = tflayers.compile(network, {"data": {"dim": 1}})
    net.set_params({"l0/W": [[[1, 1]], [[-1, 1]]]})
    seqs = [{"data": np.sin(np.arange(4000) / 1000)[:, None]}]
    got, want = (one.run(seqs)[0]["output"] for one in (unchecked(tmp_path, net, "onnx"), net))
    np.testing.assert_allclose(got, want, atol=2e-3)


def test_the_further_sequence_fails_no_check(tmp_path):
    """It has three frames of `data`, and one of `classes`."""
    network = {
        "same": {"class": "reinterpret_data", "from": "data:classes", "size_base": "data"},
        "output": conv("data", padding="valid"),
        "sum": {"class": "combine", "kind": "add", "from": ["wide", "embedding"]},
        "wide": WIDE,
        "embedding": linear("same", 8),
    }
    network["sum"]["is_output_layer"] = True
    net, seqs, layers = trained(network), sequences([2, 1]), ["output", "sum"]
    model = unchecked(tmp_path, net, "onnx", layers)
    assert_same(model.run(seqs), net.run(seqs, layers))
    with pytest.raises(tflayers.Error):
        model.run([{**seqs[0], "classes": [1]}])
