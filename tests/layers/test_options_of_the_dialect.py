"""Options that the contract's cases leave out, each against NumPy, in a batch with NaN in its padding."""

import numpy as np
import pytest

import tests.layers.laws  # noqa: F401  (it registers "test_poison")
import tflayers
from tflayers import Dim, batch_dim

TIME, FEATURES = Dim(None, name="time"), Dim(3)
DATA = {"data": {"dims": [batch_dim, TIME, FEATURES]}, "count": {"shape": (), "dtype": "int32", "batch_dim_axis": None}}
SEQS = [
    {"data": np.random.default_rng(n).standard_normal((n, 3)).astype(np.float32), "count": n % 4} for n in (5, 0, 2, 7)
]
SLOPES = np.array([1, -5, 3], np.float32)


def layer(name, source="x", **options):
    return {"class": name, **({"from": source} if source else {}), **options}


def _resampled(x, count):
    at = np.arange(count) * len(x) / max(count, 1)
    return np.transpose([np.interp(at, np.arange(len(x)), column) for column in x.T]) if len(x) else x


def _gradient_through(name, **options):
    return {
        f"{name}_x": layer("scaled_grad", **options),
        f"{name}_y": layer("eval", f"{name}_x", eval="source(0) * [1.0, -5.0, 3.0]"),
        name: layer("gradient", None, y=f"{name}_y", x="x"),
    }


def _branch(output):
    return layer("subnetwork", subnetwork={"output": layer("copy", "data"), "more": output | {"is_output_layer": True}})


NETWORK = {
    "x": layer("test_poison", "data"),
    "stretched": layer("resize", axis="T", factor=1.5, kind="linear"),
    "scaled": layer("resize", axis="T", factor="data:count"),
    "prefixed": layer("prefix_in_time", prefix=2, repeat="data:count"),
    "best": layer("top_k", axis=["T", "F"], k="data:count"),
    "swapped": layer("transpose", perm={"T": "F", "F": "T"}),
    "added": layer("combine", ["x", "x"], kind="logaddexp"),
    "mean": layer("reduce", mode="mean", axes="BT"),
    "rows": layer("merge_dims", axes="BT"),
    "frames": layer("split_dims", "rows", axis="B", dims=(batch_dim, TIME)),
    "first": layer(
        "cond",
        None,
        condition=layer("compare", "data:count", kind="greater", value=0),
        true_layer=_branch(layer("gather", "data", axis="T", position=0)),
        false_layer=_branch(layer("constant", None, value=7.0, shape=[FEATURES])),
    ),
    "table": layer("constant", None, value=SLOPES, shape=[FEATURES]),
    "labels": layer("reduce", mode="argmax", axes="F"),
    "distances": layer("edit_distance_table", "labels", target="layer:labels", blank_idx=0),
    "inserted": layer("gather", "distances", axis="dyn:1", position=0),
    "looked_up": layer("dot", ["labels", "table"], reduce=FEATURES),
    "positions": layer(
        "relative_positional_encoding",
        n_out=2,
        fixed=True,
        clipping=9,
        query_spatial_dim=None,
        query_offset="data:count",
    ),
    **_gradient_through("reversed", scale=-2),
    **_gradient_through("shifted", scale=2, shift=0.5, scale_shift_by_sum_over_axis="F", clip_max_axis="F"),
}
EXPECTED = {
    "stretched": lambda x, n: _resampled(x, -(-3 * len(x) // 2)),
    "scaled": lambda x, n: np.repeat(x, n, 0),
    "prefixed": lambda x, n: np.r_[np.full((n, 3), 2), x],
    "best": lambda x, n: -np.sort(-x.ravel())[:n],
    "best/indices0": lambda x, n: np.argsort(-x.ravel())[:n] // 3,
    "best/indices1": lambda x, n: np.argsort(-x.ravel())[:n] % 3,
    "swapped": lambda x, n: x.T,
    "added": lambda x, n: x + np.log(2),
    "mean": lambda x, n: x.sum(0) / max(len(x), 1),
    "frames": lambda x, n: x,
    "first/more": lambda x, n: x[0] if n else [7, 7, 7],
    "inserted": lambda x, n: np.cumsum(x.argmax(1) != 0),
    "looked_up": lambda x, n: SLOPES[x.argmax(1)],
    "positions": lambda x, n: np.c_[np.sin(at := np.arange(len(x)) - n + 9), np.cos(at)],
    "reversed": lambda x, n: np.tile(-2 * SLOPES, (len(x), 1)),
    "shifted": lambda x, n: np.tile([5, -5, 5], (len(x), 1)),
}


@pytest.fixture(scope="module")
def results():
    with pytest.warns(tflayers.errors.NetworkWarning, match="'mean'.*reduces each sequence by itself") as warnings:
        net = tflayers.compile({name: one | {"is_output_layer": True} for name, one in NETWORK.items()}, DATA)
    assert len(warnings) == 1
    return net.run(SEQS, list(EXPECTED))


@pytest.mark.parametrize("name", EXPECTED)
def test_each_sequence_gets_what_it_gives_alone(results, name):
    for seq, got in zip(SEQS, results, strict=True):
        want = np.asarray(EXPECTED[name](seq["data"], seq["count"]))
        assert got[name].shape == want.shape
        np.testing.assert_allclose(got[name], want, atol=1e-5, equal_nan=False)


def test_training_changes_variables_and_the_running_mean():
    network = {
        "total": layer("variable", None, shape=[FEATURES], trainable=False),
        "add": layer("variable_assign", None, var="total", value="prior", op="add"),
        "prior": layer("accumulate_mean", "data", exp_average=0.25, initial_value=1),
        "output": layer("linear", "kept", n_out=1, loss="as_is"),
        "kept": layer("identity", "data", control_dependencies=["add"]),
    }
    net = tflayers.compile(network, DATA)
    net.run(SEQS)
    tflayers.Trainer(net).step(SEQS)
    params, mean = net.get_params(), np.concatenate([seq["data"] for seq in SEQS]).mean(0)
    np.testing.assert_allclose(params["prior/mean_1"], 0.75 + 0.25 * mean, rtol=1e-5)
    np.testing.assert_allclose(params["total/total"], 1)


def test_only_a_variable_can_be_read_as_one():
    network = {"fixed": {"class": "constant"}, "output": {"class": "variable_read", "var": "fixed"}}
    with pytest.raises(tflayers.Error, match="option 'var': 'fixed' is no variable layer"):
        tflayers.infer(network, {"data": {"dim": 1}})


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_gradient_follows_every_path_from_x_and_no_other(in_branch):
    network = {
        "before": layer("linear", "data", n_out=2),
        "x": layer("copy", "before"),
        "after": layer("linear", n_out=2),
        "y": layer("combine", ["before", "x", "after"], kind="add"),
        "output": {"class": "gradient", "y": "y", "x": "x"},
    }
    if in_branch:
        branches = {"true_layer": layer("subnetwork", "data", subnetwork=network), "false_layer": network["before"]}
        network = {
            "yes": {"class": "constant", "value": True},
            "output": {"class": "cond", "condition": "yes"} | branches,
        }
    net = tflayers.compile(network, {"data": {"dim": 3}})
    (weights,) = (array for name, array in net.get_params().items() if name.endswith("after/W"))
    got = net.run([np.ones((4, 3)), np.ones((2, 3))])[1]["output"]
    np.testing.assert_allclose(got, [1 + weights.sum(1)] * 2, atol=1e-6)


def test_a_constant_keeps_its_value_if_the_array_changes():
    value = np.ones(3, np.float32)
    network = {"x": {"class": "constant", "value": value}, "output": layer("combine", ["data", "x"], kind="mul")}
    net = tflayers.compile(network, {"data": {"dim": 3}})
    value *= 5
    assert net.run([np.ones((1, 3))])[0]["output"].tolist() == [[1, 1, 1]]
