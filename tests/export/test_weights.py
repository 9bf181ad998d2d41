"""Each weight is stored once, and weights that are too large for one file go beside the graph."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tests.export.exporting import assert_same, exported, trained
from tests.networks import linear, sequences
from tests.training.runs import ENVIRONMENT
from tflayers import Error
from tflayers.cli.main import main
from tflayers.export import traced_graph
from tflayers.export.formats import FORMATS, base, graph_weights, wire, written
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.lazy import tf

CLASSES, WIDTH = 400, 256
LABELS = {"data": {"dim": CLASSES, "sparse": True}, "classes": {"dim": CLASSES, "sparse": True}}
EMBEDDING = linear("data", WIDTH, with_bias=False)
TIED = {"reuse_params": "embedding", "use_transposed_weights": True, "with_bias": False}
UNIT = {
    "embedding": EMBEDDING | {"from": "prev:output", "reuse_params": "base:embedding"},
    "joined": {"class": "combine", "kind": "add", "from": ["embedding", "data:source"]},
    "prob": {"class": "softmax", "from": "joined", "target": "classes", **TIED, "reuse_params": "base:embedding"},
    "output": {"class": "choice", "from": "prob", "target": "classes", "beam_size": 2},
}
SHARING = {
    "tied": {"output": linear("embedding", CLASSES, **TIED)},
    "in_and_outside_a_search": {"output": {"class": "rec", "from": "embedding", "unit": UNIT, "target": "classes"}},
    "before_batch_norm": {
        "a": linear("embedding", CLASSES, **TIED),
        "norm": {"class": "batch_norm", "from": "a"},
        "b": linear("norm", WIDTH, with_bias=False, reuse_params="embedding"),
        "output": {"class": "batch_norm", "from": "b"},
    },
}
WIDE = {"a": linear("data", 512, activation="tanh"), "b": linear("a", 256, activation="tanh"), "output": linear("b")}


@pytest.mark.parametrize("form", ["frozen", "onnx"])
@pytest.mark.parametrize("case", SHARING)
def test_a_shared_weight_is_stored_once(tmp_path, form, case):
    net = trained({"embedding": EMBEDDING} | SHARING[case], LABELS)
    _, path = exported(tmp_path, net, form, search="search" in case)
    assert 1 < path.stat().st_size / (4 * CLASSES * WIDTH) < 1.5
    if form == "onnx":
        onnx.checker.check_model(path)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(base, "MAX_WEIGHT_BYTES", 10_000)
    monkeypatch.setattr(base, "LARGE_BYTES", 10_000)
    return monkeypatch


def test_a_large_frozen_graph_is_plain_and_is_run_with_its_weights_apart(tmp_path, low_limits):
    model, path = exported(tmp_path, net := trained(WIDE), "frozen")
    assert_same(model.run(sequences()), net.run(sequences()))
    constants = [node for node in tf.compat.v1.GraphDef.FromString(path.read_bytes()).node if node.op == "Const"]
    largest = tf.make_ndarray(max(constants, key=lambda node: node.ByteSize()).attr["value"].tensor)
    np.testing.assert_array_equal(largest, net.get_params()["b/W"])
    graph_def, weights = graph_weights.read_apart(str(path))
    assert graph_def.ByteSize() < traced_graph.LEAST_WEIGHT_BYTES
    graph_weights.pad_once(graph_def, weights)
    assert [array.shape for array in weights.values()] == [(512, 256 + 16)]


def test_a_large_onnx_model_is_replaced_as_a_pair(tmp_path, low_limits, capsys):
    net, form = trained(WIDE), FORMATS["onnx"]
    exported(tmp_path, net, "onnx")[1].rename(tmp_path / "backup.onnx")
    net.set_params({"b/W": net.get_params()["b/W"] / 2})
    _, path = exported(tmp_path, net, "onnx")
    before, want = set(os.listdir(tmp_path)), net.run(sequences())
    assert len(before) == 4 and path.stat().st_size < 30_000
    onnx.checker.check_model(path)
    net.set_params({"b/W": net.get_params()["b/W"] / 2})
    with (
        pytest.raises(ZeroDivisionError),
        written(freeze(net, ExportRequest(["output"]), form.target), form, str(path)),
    ):
        raise ZeroDivisionError
    assert set(os.listdir(tmp_path)) == before
    assert_same(tflayers.load(path).run(sequences()), want)

    assert_same(exported(tmp_path, net, "onnx")[0].run(sequences()), net.run(sequences()))
    (data,) = set(os.listdir(tmp_path)) - before
    assert len(os.listdir(tmp_path)) == 4 and tflayers.load(tmp_path / "backup.onnx")
    os.truncate(tmp_path / data, 100)
    assert main(["inspect", str(path)]) == 0 and "a network" in capsys.readouterr().out
    with pytest.raises(Error, match=f"needs its weights, .*{data}"):
        tflayers.load(path)
    low_limits.undo()
    exported(tmp_path, net, "onnx")
    assert len(os.listdir(tmp_path)) == 3


def test_a_large_saved_model_has_variables_and_replaces_only_an_export(tmp_path, low_limits):
    net = trained(WIDE)
    for _ in range(2):
        net.set_params({"b/W": net.get_params()["b/W"] / 2})
        model, path = exported(tmp_path, net, "saved-model")
        assert_same(model.run(sequences()), net.run(sequences()))
    assert sorted(os.listdir(path)) == ["saved_model.pb", "variables"]
    assert (path / "saved_model.pb").stat().st_size < 100_000 and main(["inspect", str(path)]) == 0
    low_limits.undo()
    exported(tmp_path, net, "saved-model")
    assert os.listdir(path) == ["saved_model.pb"]
    (path / "variables").mkdir()
    (path / "saved_model.pb").write_bytes(b"another program's")
    with pytest.raises(Error, match="no earlier export"):
        exported(tmp_path, net, "saved-model")


def test_litert_takes_large_weights(tmp_path):
    model, _ = exported(tmp_path, net := trained(WIDE), "litert")
    assert_same(model.run(sequences()), net.run(sequences()))


def test_a_format_of_one_file_refuses_too_many_parameters_before_tensorflow_loads(tmp_path):
    network = {"output": linear("data", 30_000)}
    (tmp_path / "config.py").write_text(f"network = {network}\nextern_data = {{'data': {{'dim': 20_000}}}}\nload = 'w'")
    (tmp_path / "w.index").touch()
    code = (
        "import sys; from tflayers.cli.main import main\n"
        "assert [main(['export', 'config.py', '-o', name]) for name in ('m.pb', 'm.tflite')] == [2, 2]\n"
        "assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, check=True)
    assert done.stderr.count(b"take 2.40 GB") == done.stderr.count(b"Use --format onnx or --format saved-model") == 2


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 40_000), st.integers(-(2**63), 2**63 - 1))
def test_fields_are_written_and_found_as_the_library_does(size, number):
    message = onnx.TensorProto(dims=[number], raw_data=bytes(size)).SerializeToString()
    _, content = wire.fields(message)
    assert message[content.whole] == b"".join(wire.field(9, bytes(size))) and message[content.content] == bytes(size)
    with pytest.raises(ValueError, match=r"cut off|no end"):
        list(wire.fields(message[:-1]))
