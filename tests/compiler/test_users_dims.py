"""What the Dims that a user creates mean to the layers that they are given to."""

import copy
import pickle

import numpy as np
import pytest

import tflayers
from tests.networks import linear
from tflayers import Dim, batch_dim

TIME, STEPS = Dim(None, name="time"), Dim(None, name="steps")
ROWS, COLUMNS, TWO, ONE = Dim(4, name="rows"), Dim(4, name="columns"), Dim(2, name="two"), Dim(1, name="one")


def frames(*dims):
    return {"dims": [batch_dim, TIME, *dims]}


APART = {"data": frames(ROWS), "other": frames(COLUMNS)}
BOTH = ["data", "data:other"]
PAIRING = [
    {"class": "combine", "kind": "add", "from": BOTH},
    {"class": "eval", "eval": "source(0) + source(1)", "from": BOTH},
    {"class": "compare", "from": BOTH},
    {"class": "stack", "from": BOTH},
    {"class": "concat", "from": [(name, "T") for name in BOTH]},
    {"class": "switch", "condition": True, "true_from": "data", "false_from": "data:other"},
]


def output(layer, extern_data, version=24, **others):
    return tflayers.infer({**others, "output": layer}, extern_data, behavior_version=version).layers["output"]


@pytest.mark.parametrize("layer", PAIRING, ids=lambda layer: layer["class"])
def test_two_dims_of_one_size_are_two_axes_from_version_16(layer):
    assert output(layer, APART, 15).shape.count(4) == 1
    with pytest.raises(
        tflayers.Error, match=r"behavior_version 16, Dim\(4, name='rows'\) and Dim\(4, name='columns'\)"
    ):
        output(layer, APART, 16)


@pytest.mark.parametrize("layer", PAIRING, ids=lambda layer: layer["class"])
@pytest.mark.parametrize("other", [{"dim": 4}, {"shape": (None, 4)}])
def test_a_size_still_pairs_with_a_dim(layer, other):
    assert output(layer, APART | {"other": other | {"same_dim_tags_as": {"T": TIME}}}).shape.count(4) == 1


@pytest.mark.parametrize(
    ("options", "apart"), [({"n_out": 4}, False), ({"out_dim": COLUMNS}, True), ({"out_dim": 2 * TWO}, True)]
)
@pytest.mark.parametrize("version", [15, 16])
def test_every_pair_of_both_axes(options, apart, version):
    product = {"class": "combine", "kind": "mul", "from": ["data", "made"], "allow_broadcast_all_sources": True}
    made = {"class": "linear", "from": "data", "forward_weights_init": 0, "bias_init": [1, 2, 3, 4], **options}
    net = tflayers.compile({"made": made, "output": product}, APART, behavior_version=version)
    x, factors = np.array([1.0, 10, 100, 1000]), np.arange(1, 5)
    want = np.outer(x, factors) if apart and version == 16 else x * factors
    assert net.run([{"data": [x]}])[0]["output"][0].tolist() == want.tolist()


def test_dot_keeps_both_axes():
    assert output({"class": "dot", "from": BOTH, "reduce": "T"}, APART).shape == (4, 4)


def test_prev_has_the_dim_of_its_layer():
    unit = {
        "state": {"class": "linear", "from": "sum", "out_dim": COLUMNS},
        "sum": {"class": "combine", "kind": "add", "from": ["prev:state", "data:source"]},
        "output": {"class": "copy", "from": "sum"},
    }
    with pytest.raises(tflayers.Error, match="are different axes"):
        output({"class": "rec", "unit": unit}, APART)


def test_a_loss_still_compares_features_with_features():
    net = tflayers.compile({"output": {"class": "copy", "loss": "l1", "target": "other"}}, APART)
    assert net.gradients([{"data": [[1.0, 2, 3, 4]], "other": [[0.0, 2, 3, 6]]}])[0] == 3


@pytest.mark.parametrize("twin", [copy.copy, lambda dim: pickle.loads(pickle.dumps(dim))])
def test_copies_of_dims_stay_apart(twin):
    with pytest.raises(tflayers.Error, match="are different axes"):
        output(PAIRING[0], {"data": frames(twin(ROWS)), "other": frames(twin(COLUMNS))})


OPEN = Dim(None, name="open")


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        ({"class": "merge_dims", "axes": [TWO, ROWS], "out_dim": OPEN, "out_shape": [batch_dim, TIME, OPEN]}, 8),
        ({"class": "split_dims", "axis": ROWS, "dims": [OPEN, Dim(2)]}, 2),
        ({"class": "concat", "from": [("data", ROWS), ("data", ROWS)], "out_dim": OPEN}, 8),
        ({"class": "slice", "axis": ROWS, "slice_end": 3, "out_dim": OPEN}, 3),
        ({"class": "pad", "axes": TWO, "padding": 2, "out_dims": OPEN}, 6),
        ({"class": "stack", "from": ["data"] * 3, "out_spatial_dim": OPEN}, 3),
        ({"class": "pool", "mode": "max", "pool_size": (2,), "in_spatial_dims": TWO, "out_spatial_dims": OPEN}, 1),
        ({"class": "reinterpret_data", "set_dim_tags": {TWO: OPEN}}, 2),
    ],
    ids=lambda value: value["class"] if isinstance(value, dict) else "",
)
def test_a_dim_without_a_size_takes_that_of_its_static_axis(layer, size):
    """Later layers may name it, also in an expression."""
    network = {"named": layer, "output": {"class": "constant", "shape": [OPEN + 1], "lengths_from": ["named"]}}
    network["along"] = {"class": "cumsum", "from": "named", "axis": OPEN}
    net = tflayers.compile(network, {"data": frames(TWO, ROWS)})
    assert (net.plan.layers["output"].shape, net.plan.layers["named"].shape.count(None)) == ((size + 1,), 1)
    assert net.run([{"data": np.ones((1, 2, 4))}], ["along"])[0]["along"].max() >= min(size, 2)


@pytest.mark.parametrize(
    ("dims", "want"), [([ROWS, ONE], 4), ([ONE, ROWS], 4), ([ONE, ROWS, Dim(1)], 4), ([-1, 1], 1), ([COLUMNS, ONE], 1)]
)
def test_features_that_are_split_into_themselves_stay_the_features(dims, want):
    assert output({"class": "split_dims", "axis": "F", "dims": dims}, {"data": frames(ROWS)}).dim == want


THREE = Dim(3, name="three")


@pytest.mark.parametrize(
    ("source", "positions", "want"),
    [
        ([TWO, TIME], [TWO, THREE, STEPS], [TWO, THREE, STEPS]),
        ([TWO, TIME], [THREE], [TWO, THREE]),
        ([TIME, TWO], [THREE, TWO], [TWO, THREE]),
        ([TIME, TWO], [THREE], [THREE, TWO]),
        ([TIME, ROWS, TWO], [TWO], [TWO, ROWS]),
    ],
)
def test_the_axes_after_a_gather(source, positions, want):
    extern_data = {"data": {"dims": [batch_dim, *source]}, "at": {"dims": [batch_dim, *positions], "dtype": "int32"}}
    out = output({"class": "gather", "position": "data:at", "axis": TIME}, extern_data)
    assert (out.dims, out.feature_dim) == ((batch_dim, *want), [dim for dim in want if dim.is_static()][-1])


@pytest.mark.parametrize("layer", [{"class": "slice_nd", "size": 3}, {"class": "stack", "from": ["data"] * 3}])
def test_a_new_last_static_axis_becomes_the_features(layer):
    assert output(layer, {"data": {"dims": [batch_dim, TWO, TIME]}}).dim == 3
    assert output(layer, {"data": frames(TWO)}).dim == 2


def upsampling(size, padding, time=TIME):
    window = {"filter_size": (size,), "strides": 2, "padding": padding, "with_bias": False}
    return {
        "x": linear("data", 2),
        "down": {"class": "conv", "from": "x", "n_out": 2, **window},
        "output": {"class": "transposed_conv", "from": "down", "n_out": 2, "out_spatial_dims": [time], **window},
    }


@pytest.mark.parametrize("padding", ["same", "valid", "centered"])
@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("time", [TIME, Dim(7), Dim(8)], ids=str)
def test_a_transposed_conv_to_a_known_dim_is_the_transpose_of_the_conv(size, padding, time):
    """With the same filter, <x, transposed(conv(x))> is <conv(x), conv(x)>, for every length."""
    net = tflayers.compile(upsampling(size, padding, time), {"data": {"dims": [batch_dim, time, TWO]}})
    net.set_params({"output/W_native_transposed_conv": net.get_params()["down/W"][:, None]})
    lengths = [time.dimension] if time.dimension else [7, 0, 8, 1, 5, 2]
    seqs = [{"data": np.random.default_rng(length).normal(size=(length, 2))} for length in lengths]
    for result in net.run(seqs, ["x", "down", "output"]):
        assert result["output"].shape == result["x"].shape
        assert np.sum(result["x"] * result["output"]) == pytest.approx(np.sum(result["down"] ** 2), abs=1e-4)


def test_a_known_dim_that_no_such_conv_had_is_refused():
    net = tflayers.compile(upsampling(3, "same", STEPS), {"data": frames(TWO), "other": {"dims": [batch_dim, STEPS]}})
    assert len(net.run([{"data": np.ones((6, 2)), "other": np.ones(5)}])[0]["output"]) == 5
    with pytest.raises(tflayers.Error, match=r"the source .* has 3 frames, but this conv of the Dim 'steps' .* has 2"):
        net.run([{"data": np.ones((6, 2)), "other": np.ones(4)}])
    with pytest.raises(tflayers.Error, match=r"makes 2 frames of Dim\(4, name='rows'\), but the source has 3"):
        tflayers.infer(upsampling(3, "same", ROWS), {"data": {"shape": (6, 2)}})
