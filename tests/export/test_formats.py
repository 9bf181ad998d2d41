import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import tflayers
from tests.export.exporting import CONVERTED, assert_same, exported, ops_of, trained, unchecked
from tests.layers.cases import CASES
from tests.networks import classifier, conv, linear, sequences
from tflayers import Error
from tflayers.export.formats import FORMATS, load
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.export.verification import export
from tflayers.lazy import tf
from tflayers.runtime.batch import make_batch

SAMPLES = Path(__file__).parents[1] / "samples" / "v2"


def rec(source, unit, **options):
    return {"class": "rec", "from": source, "unit": unit, "n_out": 2, **options}


RECURRENT = {
    "forward": rec("data", "nativelstm2", initial_state=0.5),
    "backward": rec("data", "standardlstm", direction=-1),
    "output": rec(["forward", "backward"], "gru", direction=-1),
    "state": {"class": "get_last_hidden_state", "from": ["forward", "backward", "output"], "is_output_layer": True},
}


@pytest.mark.parametrize("form", FORMATS)
def test_a_frozen_loop_wants_no_variable_and_runs_at_other_batch_sizes_and_lengths(tmp_path, form):
    net = trained(RECURRENT)
    model, _ = exported(tmp_path, net, form, ["output", "state"])
    for lengths in [(41,), (2, 9, 4, 1), *[(3, 0), (0,)] * FORMATS[form].target.takes_empty]:
        assert_same(model.run(sequences(lengths)), net.run(sequences(lengths), ["output", "state"]))
    assert model.run([]) == []


def test_each_target_gets_its_own_lowering(tmp_path):
    net = trained(RECURRENT)
    frozen, litert = (
        ops_of(freeze(net, ExportRequest(["output"]), FORMATS[form].target)) for form in ("frozen", "litert")
    )
    assert frozen["BlockLSTMV2"] == 2 and not [op for op in frozen if "Var" in op]
    assert litert["StatelessWhile"] == 3 and not [op for op in litert if op.startswith(("Block", "TensorList", "TopK"))]
    ops = Counter(node.op_type for node in onnx.load(exported(tmp_path, net, "onnx")[1]).graph.node)
    assert (ops["LSTM"], ops["GRU"], ops["Loop"], ops["TopK"]) == (2, 1, 0, 0)


_NOT_IN_CONFORMANCE = (
    "dct",
    "while_loop",
    "scatter",
    "scatter_nd",
    "transpose",
    "edit_distance_table",
    "optimal_completions",
)


@pytest.mark.parametrize("case", [case for case in CASES if case.layer["class"] in _NOT_IN_CONFORMANCE], ids=str)
def test_further_layers_in_onnx_also_with_empty_sequences(tmp_path, case):
    net, graph_path = trained(case.network, case.extern_data, case.behavior_version), str(tmp_path / "model.onnx")
    FORMATS["onnx"].write(freeze(net, ExportRequest(["output"]), FORMATS["onnx"].target), graph_path)
    assert_same(tflayers.load_frozen(graph_path).run(case.sequences()), net.run(case.sequences()))


@pytest.mark.parametrize("form", CONVERTED)
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            {"class": "eval", "eval": "tf.math.digamma(source(0))"},
            r"layer 'odd' \(eval\) cannot be exported to .*Digamma",
        ),
        ({"class": "dropout", "dropout": 0.5, "dropout_on_forward": True}, r"layer 'odd' .* draws random numbers"),
        (
            {
                "class": "rec",
                "unit": {
                    "output": {
                        "class": "eval",
                        "from": ["data:source", "prev:output"],
                        "n_out": 3,
                        "eval": "tf.math.digamma(source(0) + source(1))",
                    }
                },
            },
            r"layer 'odd/output' \(eval\) cannot be exported to .*Digamma",
        ),
    ],
    ids=["op", "noise", "in_a_loop"],
)
def test_a_layer_is_refused_by_name_and_the_old_file_stays(tmp_path, form, layer, message):
    (path := tmp_path / f"model{FORMATS[form].suffix}").write_text("old")
    with pytest.raises(Error, match=message):
        exported(tmp_path, trained({"odd": {**layer, "from": "data"}, "output": linear("odd")}), form)
    assert [(one, one.read_text()) for one in tmp_path.iterdir()] == [(path, "old")]


def test_litert_takes_ops_that_its_converter_gets_wrong(tmp_path):
    clipped = "tf.cast(tf.clip_by_value(tf.cast(source(0) * 9, tf.int32), 0, 6), tf.float32)"
    formula = f"(0 * source(0) + 1) * tf.reduce_sum(source(0)[..., None, :] * source(0)[:, :, :, None], 2) + {clipped}"
    net = trained({"output": {"class": "eval", "from": "data", "eval": formula}})
    assert_same(exported(tmp_path, net, "litert")[0].run(sequences()), net.run(sequences()))


def test_litert_keeps_a_relu_after_a_product_of_two_results(tmp_path):
    def mixing(activation):
        def product(source, **_):
            x = source(0, auto_convert=False)
            rows = tf.reshape(x, [-1, 8])
            weights = tf.reshape(tf.tile(rows[0], [8]), [8, 8]) * np.arange(-32, 32, dtype="float32").reshape(8, 8)
            return tf.reshape(activation(tf.matmul(rows, weights)), tf.shape(x))

        return {"class": "eval", "from": "wide", "eval": product, "mixes_sequences": True, "is_output_layer": True}

    net = trained({"wide": linear("data", 8), "output": mixing(tf.nn.relu), "six": mixing(tf.nn.relu6)})
    seqs, layers = sequences([9]), ["output", "six"]
    assert_same(unchecked(tmp_path, net, "litert", layers).run(seqs), net.run(seqs, layers))


def test_litert_refuses_a_transform_whose_size_it_lacks(tmp_path):
    network = {
        "spectrum": {"class": "stft", "from": "data", "frame_size": 6, "frame_shift": 2},
        "output": {"class": "activation", "from": "spectrum", "activation": "abs"},
    }
    net = trained(network, {"data": {"dim": 1}})
    with pytest.raises(Error, match=r"layer 'spectrum' .* power of two"):
        exported(tmp_path, net, "litert")
    exported(tmp_path, net, "onnx")


def test_a_sequence_that_is_too_short_for_litert_is_not_compared_and_not_run(tmp_path):
    valid = {"padding": "valid", "strides": 2}
    net, path = trained({"first": conv("data", **valid), "output": conv("first", **valid)}), tmp_path / "model.tflite"
    samples = make_batch(net.forward_program(["output"], search=False).inputs, sequences([5, 20, 0]))
    export(net, ExportRequest(["output"]), FORMATS["litert"], str(path), samples)
    with pytest.raises(Error, match="sequence 1: 'data_lengths' is 6, but LiteRT needs at least 7"):
        tflayers.load_frozen(path).run(sequences([7, 6]))


@pytest.mark.parametrize("form", ["saved-model", *CONVERTED])
def test_a_condition_on_the_data_stops_the_run(tmp_path, form):
    net = trained({"output": {"class": "gather", "from": "data", "axis": "T", "position": 3}})
    model, _ = exported(tmp_path, net, form)
    with pytest.raises(Error, match=r"layer 'output' .* outside the axis"):
        model.run(sequences([5, 2]))


def test_a_saved_model_replaces_only_an_export_and_only_when_it_is_right(tmp_path):
    noise = {"class": "dropout", "from": "data", "dropout": 0.5, "dropout_on_forward": True}
    exported(tmp_path, trained({"output": noise}), "saved-model")
    _, path = exported(tmp_path, net := trained(classifier()), "saved-model")
    with pytest.raises(Error, match="gives NaN"):
        exported(tmp_path, trained({"output": {"class": "eval", "eval": "tf.sqrt(-source(0))"}}), "saved-model")
    assert sorted(tmp_path.rglob("*")) == [path, path / "saved_model.pb"]
    assert_same(tflayers.load_frozen(path).run(sequences()), net.run(sequences()))
    (text,) = tf.saved_model.load(str(path)).signatures["description"]().values()
    assert json.loads(text.numpy()) == load(str(path)).description
    (path / "notes.txt").write_text("mine")
    for place, message in ((path, "holds 'notes.txt'"), (path / "notes.txt", "is a file")):
        with pytest.raises(Error, match=message):
            export(net, ExportRequest(["output"]), FORMATS["saved-model"], str(place))


@pytest.mark.parametrize("form", FORMATS)
def test_the_names_of_returnn(tmp_path, form):
    network = {"lstm_fw": rec("data", "lstm"), "output": linear("lstm_fw")}
    _, path = exported(tmp_path, net := trained(network), form, ["output", "lstm_fw"], names="returnn")
    (seq,) = sequences([4])
    feeds = {
        "extern_data/placeholders/data/data": seq["data"][None],
        "extern_data/placeholders/data/data_dim0_size": np.array([4], np.int32),
    }
    output, hidden = load(str(path)).run(feeds, ["output/output_batch_major", "lstm_fw/rec/output_batch_major"])
    assert_same([{"output": output[0], "lstm_fw": hidden[0]}], net.run([seq], ["output", "lstm_fw"]))


@pytest.mark.parametrize("form", FORMATS)
def test_version_2_still_runs_and_its_damaged_files_are_reported(tmp_path, form):
    path = SAMPLES / f"model{FORMATS[form].suffix}"
    model, seqs = tflayers.load_frozen(path), sequences()
    assert model.description["vocabularies"] == {"classes": ["a", "b", "c", "d"]}
    assert_same(model.run(seqs), trained(classifier()).run(seqs))
    whole = path / "saved_model.pb" if path.is_dir() else path
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:900])
    with pytest.raises(Error, match="is damaged"):
        tflayers.load_frozen(tmp_path if path.is_dir() else tmp_path / whole.name)


@pytest.mark.parametrize(("form", "module"), [("onnx", "onnxruntime"), ("litert", "ai_edge_litert")])
def test_a_missing_extra_gives_its_install_command(monkeypatch, form, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Error, match=rf'pip install "\.\[{form}\]"'):
        tflayers.load_frozen(SAMPLES / f"model{FORMATS[form].suffix}")
