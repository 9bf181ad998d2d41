"""The layers after `flatten_batch` and its kin treat each row as a sequence, also where they count axes by number."""

import numpy as np
import pytest

import tflayers
from tests.layers.running import stack
from tflayers.tensor.data import batch_parts

DATA = {"data": {"dim": 4}}
FLAT = {"class": "flatten_batch"}
CHUNKS = {"class": "time_chunking", "chunk_size": 2, "chunk_step": 2}
SEQS = [
    {"data": np.random.default_rng(n).uniform(1, 2, (n, 4)).astype("float32"), "other": np.ones((7 - n, 4), "float32")}
    for n in (4, 0, 6)
]


def formula(source, text, **options):
    return {"class": "eval", "from": source, "eval": text, "is_output_layer": True, **options}


def test_a_formula_has_the_rows_on_its_batch_axis():
    network = {
        "x": {"class": "elemwise_prod", "axes": "F"},
        "flat": FLAT | {"from": "x"},
        "chunks": CHUNKS,
        "halves": {"class": "split_dims", "axis": "F", "dims": (2, 2)},
        "heads": {"class": "merge_dims", "from": "halves", "axes": ["B", "static:0"]},
        "pairs": {"class": "dot", "from": ["flat", "data:other"], "reduce": "F"},
        "features": formula("flat", "tf.cumsum(tf.math.log(source(0)), axis=1)", loss="as_is"),
        "in_chunk": formula("chunks", "tf.cumsum(source(0), axis=0)"),
        "in_head": formula("heads", "tf.cumsum(source(0), axis=1, reverse=True)"),
        "in_pairs": formula("pairs", "tf.cumsum(source(0), axis=1)"),
        "mean": {"class": "reduce_batch", "from": "flat", "mode": "mean", "is_output_layer": True},
    }
    net = tflayers.compile(network, DATA | {"other": {"dim": 4}})
    frames = np.concatenate([seq["data"] for seq in SEQS])
    for seq, got in zip(SEQS, net.run(SEQS, ["features", "in_chunk", "in_head", "in_pairs", "mean"]), strict=True):
        x = seq["data"]
        np.testing.assert_allclose(got["features"], np.log(x).cumsum(1), rtol=1e-5)
        np.testing.assert_allclose(got["in_head"], x[::-1].cumsum(0)[::-1].reshape(-1, 2, 2), rtol=1e-5)
        np.testing.assert_allclose(got["mean"], frames.mean(0), rtol=1e-5)
        if len(x):
            np.testing.assert_allclose(got["in_chunk"], x.reshape(-1, 2, 4).cumsum(1), rtol=1e-5)
            np.testing.assert_allclose(got["in_pairs"], (seq["other"] @ x.T).cumsum(0), rtol=1e-5)
    np.testing.assert_allclose(net.gradients(SEQS)[1]["x/W"], len(frames) * np.arange(4, 0, -1), rtol=1e-5)


def test_a_formula_that_changes_the_length_of_a_row_is_blamed_on_its_sequence():
    layers = [
        {"class": "expand_dims", "axis": 1, "dim": 2},
        {"class": "merge_dims", "axes": ["B", "dim:2"]},
        {"class": "eval", "eval": "source(0)[:, :4]"},
    ]
    net = tflayers.compile(stack(layers), DATA)
    seqs = [{"data": seq["data"]} for seq in SEQS]
    np.testing.assert_array_equal(net.run(seqs[:1])[0]["output"][:, 0], seqs[0]["data"])
    with pytest.raises(tflayers.Error, match="sequence 2"):
        net.run(seqs)


@pytest.mark.parametrize("axis", [1, 2, -1, -2])
@pytest.mark.parametrize("layer", [{"class": "expand_dims"}, {"class": "stack"}])
def test_the_place_of_a_new_axis_passes_over_the_rows(layer, axis):
    rows = tflayers.infer(stack([FLAT, layer | {"axis": axis}]), DATA).layers["output"]
    alone = tflayers.infer(stack([layer | {"axis": axis}]), {"data": {"shape": (4,)}}).layers["output"]
    assert tuple(dim.dimension for dim in rows.dims[1:] if dim not in batch_parts(rows)) == alone.shape


def test_the_old_shapes_of_a_batch_norm_have_one_batch_axis():
    plan = tflayers.infer(stack([FLAT, {"class": "batch_norm", "param_version": 1}]), DATA)
    assert set(plan.params.values()) == {(1, 4)}
