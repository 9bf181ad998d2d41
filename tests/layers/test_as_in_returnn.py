"""What tools/compare_with_returnn has found, with the results that RETURNN gives."""

import numpy as np
import pytest

import tflayers
from tflayers import Dim, Error, NetworkWarning, batch_dim
from tflayers.checkpoints.io import save_arrays
from tflayers.runtime.checkpoint_reader import CheckpointReader

TIME, ROWS, FEATURES = Dim(None, name="time"), Dim(6, name="rows"), Dim(4, name="features")
DATA = {
    "data": {"dims": [batch_dim, TIME, ROWS, FEATURES]},
    "memory": {"dims": [batch_dim, Dim(None, name="steps"), FEATURES]},
    "keep": {"dims": [batch_dim, TIME], "dtype": "bool"},
    "scores": {"dims": [batch_dim, TIME]},
    "count": {"shape": (), "dtype": "int32"},
}
TIME_MAJOR = {"class": "reinterpret_data", "from": "data", "enforce_time_major": True}
POSITIONS = {"class": "relative_positional_encoding", "n_out": 2}


def axes_of(data):
    def name(dim):
        return "B" if dim == batch_dim else "T" if dim == data.time_dim else str(dim.dimension or "?")

    return " ".join("F" * (dim == data.feature_dim) + name(dim) for dim in data.dims)


@pytest.mark.parametrize(
    ("layer", "axes"),
    [
        ({"class": "repeat", "from": "time_major", "repetitions": 2}, "B T 6 F4"),
        ({"class": "repeat", "repetitions": 2, "axis": ROWS}, "B 12 T F4"),
        ({"class": "resize", "from": "time_major", "factor": 2, "axis": "F"}, "B F8 T 6"),
        ({"class": "window", "window_size": 2, "stride": 2}, "T 2 B 6 F4"),
        ({"class": "fold", "mode": "sum", "in_spatial_dim": TIME, "window_dim": ROWS}, "T B F4"),
        ({"class": "masked_computation", "mask": "data:keep", "unit": {"class": "copy"}}, "T B 6 F4"),
        (
            {"class": "combine", "kind": "add", "from": ["data", "data:memory"], "allow_broadcast_all_sources": True},
            "B T ? 6 F4",
        ),
        ({"class": "slice_nd", "from": "time_major", "size": 2}, "2 B 6 F4"),
        ({"class": "stack", "from": ["lstm", "lstm"]}, "T 2 B F3"),
        ({"class": "transpose", "perm": ["F", "B", ROWS, "T"]}, "F4 B 6 T"),
        (
            {"class": "compare", "from": ["lstm", "data:scores"], "allow_broadcast_all_sources": True},
            "T ? B F3",
        ),
        ({"class": "layer_norm", "in_dim": ROWS}, "B T 6 F4"),
        ({"class": "norm", "axes": ROWS, "in_dim": ROWS}, "B T 6 F4"),
        (POSITIONS | {"query_spatial_dim": ROWS}, "B 6 T F2"),
        (POSITIONS | {"key_value_spatial_dim": ROWS}, "B T 6 F2"),
    ],
)
def test_the_axes_and_their_order(layer, axes):
    lstm = {"class": "rec", "unit": "lstm", "from": "data:memory", "n_out": 3}
    plan = tflayers.infer({"time_major": TIME_MAJOR, "lstm": lstm, "output": {"from": "data", **layer}}, DATA)
    assert axes_of(plan.layers["output"]) == axes


@pytest.mark.parametrize(
    ("source", "axes"),
    [(TIME_MAJOR, "B T 3 6 F4"), ({"class": "transpose", "from": "data:memory", "perm": ["B", "F", "T"]}, "B 4 T F3")],
)
def test_the_axes_of_a_window_in_the_early_versions(source, axes):
    network = {"source": source, "output": {"class": "window", "from": "source", "window_size": 3}}
    assert axes_of(tflayers.infer(network, DATA, behavior_version=17).layers["output"]) == axes


def test_fold_ends_with_its_last_window():
    fold = {"class": "fold", "mode": "sum", "in_spatial_dim": TIME, "window_dim": ROWS, "window_left": 4, "stride": 3}
    net = tflayers.compile({"output": fold | {"from": "data"}}, DATA)
    results = net.run([{"data": np.ones((frames, 6, 4), np.float32)} for frames in (3, 1, 0)])
    assert [one["output"][:, 0].tolist() for one in results] == [[2, 2, 2, 2, 2, 1, 1, 1], [1, 1], []]


def test_min_size_does_not_lengthen_a_slice_of_a_given_size():
    network = {"output": {"class": "slice_nd", "from": "data:memory", "size": "data:count", "min_size": 3}}
    with pytest.warns(NetworkWarning, match="'min_size' has no effect"):
        net = tflayers.compile(network, DATA)
    memory = np.arange(20, dtype=np.float32).reshape(5, 4)
    np.testing.assert_array_equal(net.run([{"memory": memory, "count": 1}])[0]["output"], memory[:1])


def test_no_gradient_flows_through_the_update_of_a_running_mean():
    updated = {"momentum": 1.0, "use_sample": 1.0, "delay_sample_update": False, "epsilon": 0.0}
    network = {
        "shifted": {"class": "combine", "kind": "add", "from": "data", "with_bias": True},
        "output": {"class": "batch_norm", "from": "shifted", "loss": "as_is", **updated},
    }
    net = tflayers.compile(network, {"data": {"dim": 1}})
    tflayers.Trainer(net, optimizer={"class": "sgd"}, learning_rate=1.0).step([{"data": [[0.0], [4.0]]}])
    assert net.get_params()["shifted/b"] == pytest.approx([-1.0])  # two frames, each divided by the deviation 2


def test_a_batch_norm_that_returnn_has_moved_out_of_its_loop_loads(tmp_path):
    name, values = "loop/rec/norm/batch_norm/norm_norm_output_mean", np.arange(4, dtype=np.float32).reshape(1, 1, 4)
    save_arrays(prefix := str(tmp_path / "net"), {name: values, "conv/W": values})
    np.testing.assert_array_equal(CheckpointReader(prefix).read_matching({name: (1, 4)})[name], values[0], strict=True)
    with pytest.raises(Error, match="does not fit"):
        CheckpointReader(prefix).read_matching({"conv/W": (1, 4)})
