import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.experiment import DEV_LENGTHS
from tests.networks import EXTERN_DATA, classifier, conv, linear, sequences
from tflayers import Error
from tflayers.export import traced_graph
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.export.verification import export

SAMPLES = Path(__file__).parents[1] / "samples"

CLIENT = """
import json, sys
import numpy as np, tensorflow as tf

graph_def = tf.compat.v1.GraphDef.FromString(open(sys.argv[1], "rb").read())
wrapped = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph_def, name=""), [])
model = wrapped.prune(["data:0", "data_lengths:0"], ["output:0", "output_lengths:0"])
data = np.load(sys.argv[2])
output, lengths = model(tf.constant(data), tf.constant([5, 2, 7]))
nothing = model(tf.constant(data[:0]), tf.zeros([0], tf.int32))[0]
assert "tflayers" not in sys.modules
print(json.dumps([output.numpy().tolist(), lengths.numpy().tolist(), nothing.shape.as_list()]))
"""


def exported(tmp_path, network, layers=("output",), extern_data=EXTERN_DATA):
    net = tflayers.compile(network, extern_data)
    export(net, ExportRequest(layers), FORMATS["frozen"], str(tmp_path / "model.pb"))
    return net, tflayers.load_frozen(tmp_path / "model.pb")


def test_plain_tensorflow_runs_it_whatever_the_padding_holds(tmp_path):
    net, _ = exported(tmp_path, classifier(strides=2, dropout=0.5, batch_norm=True))
    padded = np.full((3, 10, 3), np.nan, np.float32)
    for row, seq in zip(padded, sequences(), strict=True):
        row[: len(seq["data"])] = seq["data"]
    np.save(tmp_path / "data.npy", padded)
    done = subprocess.run(
        [sys.executable, "-c", CLIENT, "model.pb", "data.npy"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    output, lengths, empty_shape = json.loads(done.stdout)
    assert (lengths, empty_shape) == ([3, 1, 4], [0, 0, 4])
    for got, length, want in zip(np.array(output), lengths, net.run(sequences()), strict=True):
        np.testing.assert_allclose(got[:length], want["output"], rtol=1e-5)
        assert not got[length:].any()


def test_it_holds_no_variable_noise_or_target():
    graph_def = freeze(tflayers.compile(classifier(dropout=0.5), EXTERN_DATA), ExportRequest(["output"])).graph_def
    assert [node.name for node in graph_def.node if node.op == "Placeholder"] == ["data", "data_lengths"]
    assert not [node.op for node in graph_def.node if "Var" in node.op or "Random" in node.op]


def test_any_layer_name_can_be_exported(tmp_path):
    names = ["größe ${x}", "Data", "output_lengths", "tflayers", "_a", "output", "sub/output"]
    network = {name: linear("data", is_output_layer=True) for name in names[:-1]}
    network["sub"] = {"class": "subnetwork", "subnetwork": {"output": conv("data")}, "is_output_layer": True}
    net, model = exported(tmp_path, network, names)
    for name in names:
        np.testing.assert_allclose(model.run(sequences())[0][name], net.run(sequences(), [name])[0][name], rtol=1e-5)


def test_checks_and_branches_travel_with_the_graph(tmp_path):
    branch = {"class": "gather", "from": "data", "axis": "T", "position": 3}
    network = {
        "yes": {"class": "constant", "value": True},
        "output": {"class": "cond", "condition": "yes", "true_layer": branch, "false_layer": {**branch, "position": 0}},
    }
    _, model = exported(tmp_path, network)
    assert model.run(sequences([5]))[0]["output"].tolist() == sequences([5])[0]["data"][3].tolist()
    with pytest.raises(Error, match=r"^sequence 1: layer 'output/true_layer' .* outside the axis"):
        model.run(sequences([5, 2]))


def test_noise_that_was_asked_for_stays(tmp_path):
    noise = {"class": "dropout", "dropout": 0.5, "dropout_on_forward": True, "dropout_noise_shape": {"*": None}}
    _, model = exported(tmp_path, {"output": noise})
    assert not np.array_equal(*(model.run(sequences([50]))[0]["output"] for _ in "ab"))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("source(0) + tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32)", "differs, so nothing was written"),
        ("tf.sqrt(-source(0))", "gives NaN"),
        ("tf.numpy_function(abs, [source(0)], tf.float32)", "calls Python"),
    ],
)
def test_a_failed_export_leaves_the_old_file(tmp_path, formula, message):
    (tmp_path / "model.pb").write_text("old")
    with pytest.raises(Error, match=message):
        exported(tmp_path, {"output": {"class": "eval", "eval": formula}})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.pb", "old")]


def test_version_1_still_runs():
    seqs = sequences(DEV_LENGTHS, seed=1)
    results = tflayers.load_frozen(SAMPLES / "v1" / "model.pb").run(seqs)
    losses = [
        -np.log(result["output"][np.arange(len(seq["classes"])), seq["classes"]])
        for seq, result in zip(seqs, results, strict=True)
    ]
    recorded = json.loads((SAMPLES / "v1" / "net.scores.json").read_text())["epochs"]["1"]["dev_score"]
    assert np.concatenate(losses).mean() == pytest.approx(recorded, rel=1e-5)


def test_files_that_cannot_be_loaded(tmp_path, monkeypatch):
    with pytest.raises(Error, match="cannot be read"):
        tflayers.load_frozen(tmp_path / "model.pb")
    for content in (b"", b"text", (SAMPLES / "v1" / "model.pb").read_bytes()[:3000]):
        (tmp_path / "model.pb").write_bytes(content)
        with pytest.raises(Error, match=r"model.pb is damaged"):
            tflayers.load_frozen(tmp_path / "model.pb")
    monkeypatch.setattr(traced_graph, "FORMAT_VERSION", 3)
    (tmp_path / "model.pb").write_bytes(
        freeze(tflayers.compile(classifier(), EXTERN_DATA), ExportRequest(["output"])).graph_def.SerializeToString()
    )
    with pytest.raises(Error, match="format version 3"):
        tflayers.load_frozen(tmp_path / "model.pb")
