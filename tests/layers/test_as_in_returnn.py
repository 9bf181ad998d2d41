"""What tools/compare_with_returnn has found, with the results that RETURNN gives."""

import pickle

import numpy as np
import pytest

import tflayers
from tflayers import Dim, Error, NetworkWarning, batch_dim
from tflayers.checkpoints.io import save_arrays
from tflayers.config.returnn.helpers import DimensionTag, feature_dim
from tflayers.runtime.checkpoint_reader import CheckpointReader
from tflayers.tensor.rewriting import source_of

TIME, ROWS, FEATURES = Dim(None, name="time"), Dim(6, name="rows"), Dim(4, name="features")
DATA = {
    "data": {"dims": [batch_dim, TIME, ROWS, FEATURES]},
    "memory": {"dims": [batch_dim, Dim(None, name="steps"), FEATURES]},
    "keep": {"dims": [batch_dim, TIME], "dtype": "bool"},
    "scores": {"dims": [batch_dim, TIME]},
    "count": {"shape": (), "dtype": "int32"},
}
TIME_MAJOR = {"class": "reinterpret_data", "from": "data", "enforce_time_major": True}
TIME_LAST = {"class": "transpose", "from": "data:memory", "perm": ["B", "F", "T"]}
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
        ({"class": "slice_nd", "from": "time_major", "size": "data:count"}, "T B 6 F4"),
        ({"class": "window", "from": "lstm", "window_size": 5, "axis": "F", "stride": 2}, "2 F5 B T"),
        ({"class": "dct", "from": "time_major"}, "B T 6 F4"),
        ({"class": "dct", "from": "time_last"}, "B T F4"),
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
        ({"class": "search_sorted", "from": [], "sorted_sequence": "time_major", "values": "data"}, "B 6 F4 T"),
        ({"class": "reinterpret_data", "set_axes": {"T": ROWS}, "enforce_time_major": True}, "? B T F4"),
        ({"class": "reinterpret_data", "switch_axes": "tf", "enforce_time_major": True}, "F? B 6 T"),
        ({"class": "reduce", "from": "time_major", "mode": "sum", "axes": 2}, "B T F4"),
        ({"class": "math_norm", "from": "time_major", "p": 2, "axes": 1}, "B 6 F4"),
        ({"class": "math_norm", "from": "time_major", "p": 2, "axes": [2]}, "B T F4"),
        ({"class": "math_norm", "from": "time_major", "p": 2, "axes": "F"}, "T B F6"),
        ({"class": "expand_dims", "from": "data:scores", "axis": "spatial"}, "B F1 T"),
        ({"class": "expand_dims", "from": "time_last", "axis": "F"}, "B 4 F1 T"),
        ({"class": "expand_dims", "from": "time_last", "axis": 2}, "B 4 F1 T"),
        ({"class": "expand_dims", "from": "time_major", "axis": -1}, "B T 6 4 F1"),
        ({"class": "expand_dims", "in_dim": ROWS, "axis": "spatial"}, "B T F6 1 4"),
        ({"class": "rec", "from": "time_major", "unit": "lstm", "n_out": 3, "axis": ROWS}, "T ? B F3"),
        ({"class": "activation", "from": "time_last", "activation": "log_softmax"}, "B T F4"),
        ({"class": "softmax", "from": "time_last", "n_out": 3}, "B F3 T"),
    ],
)
def test_the_axes_and_their_order(layer, axes):
    lstm = {"class": "rec", "unit": "lstm", "from": "data:memory", "n_out": 3}
    sources = {"time_major": TIME_MAJOR, "time_last": TIME_LAST, "lstm": lstm}
    plan = tflayers.infer({**sources, "output": {"from": "data", **layer}}, DATA)
    assert axes_of(plan.layers["output"]) == axes


@pytest.mark.parametrize(
    ("source", "axes"),
    [(TIME_MAJOR, "B T 3 6 F4"), (TIME_LAST, "B 4 T F3")],
)
def test_the_axes_of_a_window_in_the_early_versions(source, axes):
    network = {"source": source, "output": {"class": "window", "from": "source", "window_size": 3}}
    assert axes_of(tflayers.infer(network, DATA, behavior_version=17).layers["output"]) == axes


@pytest.mark.parametrize("version", [0, 24])
def test_split_features_go_to_the_feature_dim(version):
    made = feature_dim("channels", 2)
    copies = pickle.loads(pickle.dumps(made)), eval(source_of(made, str))
    for channels in (made, DimensionTag(2, kind=DimensionTag.Types.Feature), *copies):
        split = {"class": "split_dims", "from": "data", "axis": ROWS, "in_dim": ROWS, "dims": [channels, Dim(3)]}
        assert (
            axes_of(tflayers.infer({"output": split}, DATA, behavior_version=version).layers["output"]) == "B T F2 3 4"
        )


def test_a_cell_along_a_static_axis_does_not_depend_on_the_order_of_the_others():
    cell = {"class": "rec", "unit": "gru", "n_out": 3, "axis": ROWS, "is_output_layer": True}
    network = {"time_major": TIME_MAJOR, "a": cell | {"from": "data"}}
    net = tflayers.compile(network | {"output": cell | {"from": "time_major", "reuse_params": "a"}}, DATA)
    batch = [{"data": np.random.default_rng(frames).random((frames, 6, 4), np.float32)} for frames in (2, 5)]
    for one in net.run(batch, outputs=["a", "output"]):
        np.testing.assert_allclose(one["output"], one["a"], atol=1e-6)


def dot_of_projections(version, **options):
    a = {"class": "linear", "from": "data:memory", "n_out": 3}
    network = {"a": a, "b": a, "output": {"class": "dot", "from": ["a", "b"], "reduce": "T", **options}}
    return tflayers.infer(network, DATA, behavior_version=version)


def test_dot_warns_where_returnn_would_not_match_by_size():
    with pytest.warns(NetworkWarning, match="only by size.*Give 'var1' and 'var2'"):
        assert axes_of(dot_of_projections(14).layers["output"]) == "B F3"


@pytest.mark.parametrize(
    ("version", "options", "axes"),
    [
        (13, {}, "B F3"),
        (24, {"var1": None, "var2": None}, "B F3"),
        (24, {"var1": "F", "var2": "F"}, "B 3 F3"),
        (24, {"from": ["a", "a"]}, "B F3"),
    ],
)
def test_dot_agrees_without_a_warning(version, options, axes):
    plan = dot_of_projections(version, **options)
    assert (axes_of(plan.layers["output"]), plan.warnings) == (axes, ())


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"reduce": "F", "var1": "T", "var2": None}, "B T F1"),
        ({"reduce": "F", "var2": None}, "B T F1"),
        ({"reduce": "F", "var2": None, "add_var2_if_empty": False}, "B T"),
        ({"reduce": "F", "var1": "auto", "var2": "auto"}, "B T"),
        ({"red1": "F", "red2": "F", "var1": "auto", "var2": "auto"}, "B T"),
        ({"from": ["time_last", "data:memory"], "reduce": "T"}, "B 4 F4"),
    ],
)
def test_dot_has_its_old_defaults_below_version_3(options, axes):
    network = {
        "mean": {"class": "reduce", "from": "data:memory", "mode": "mean", "axes": "T"},
        "time_last": TIME_LAST,
        "output": {"class": "dot", "from": ["data:memory", "mean"], **options},
    }
    assert axes_of(tflayers.infer(network, DATA, behavior_version=2).layers["output"]) == axes


@pytest.mark.parametrize(
    ("layer", "axes"),
    [
        ({"class": "copy"}, "B T F6 4"),
        ({"class": "dropout"}, "B T F6 4"),
        ({"class": "cast", "dtype": "bool"}, "B T F6 4"),
        ({"class": "scaled_grad", "scale": 2}, "B T F6 4"),
        ({"class": "batch_norm"}, "B T F6 4"),
        ({"class": "activation", "activation": "softmax"}, "B T 4 F6"),
        ({"class": "identity"}, "B T 6 F4"),
    ],
)
def test_out_dim_selects_the_features_among_the_sources_axes(layer, axes):
    plan = tflayers.infer({"output": layer | {"from": "data", "out_dim": ROWS}}, DATA)
    assert axes_of(plan.layers["output"]) == axes


def test_scatter_nd_keeps_the_classes_of_labels():
    scatter = {"class": "scatter_nd", "from": "data", "position": "data", "position_axis": "T", "out_spatial_dim": ROWS}
    output = tflayers.infer({"output": scatter}, {"data": {"dim": 3, "sparse": True}}).layers["output"]
    assert (output.sparse, output.dim) == (True, 3)


@pytest.mark.parametrize(("options", "loss"), [({}, 12 / 6), ({"target": "memory"}, 12 / 3)])
def test_as_is_divides_by_the_frames_of_its_target(options, loss):
    layer = {"class": "copy", "from": "data:scores", "loss": "as_is", "loss_opts": {"use_normalized_loss": True}}
    net = tflayers.compile({"output": layer | options}, DATA)
    batch = [{"scores": np.full(2 * steps, 2.0), "memory": np.ones((steps, 4))} for steps in (1, 2)]
    assert net.gradients(batch)[0] == pytest.approx(loss)


@pytest.mark.parametrize("search", [True, False])
def test_decide_puts_the_batch_first(search):
    unit = {
        "scores": {"class": "softmax", "from": "prev:output", "target": "data"},
        "output": {"class": "choice", "from": "scores", "target": "data", "beam_size": 2, "initial_output": 0},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    loop = {"class": "rec", "from": [], "unit": unit, "target": "data", "max_seq_len": 3}
    network = {"loop": loop, "output": {"class": "decide", "from": "loop"}}
    plan = tflayers.infer(network, {"data": {"dim": 3, "sparse": True}}, search=search)
    assert [axes_of(plan.layers[name]) for name in ("loop", "output")] == ["T B", "B T"]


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
