"""An export is refused if it is wrong, and only then. Nothing of the user's is replaced."""

import os

import numpy as np
import pytest

import tflayers
from tests.export.exporting import assert_same, exported, trained
from tests.networks import linear, sequences
from tflayers import Error
from tflayers.export.comparison import compare
from tflayers.export.formats import FORMATS, written
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.export.streaming import export_step
from tflayers.export.verification import export
from tflayers.runtime.batch import make_batch


@pytest.mark.parametrize("write", [export, export_step])
def test_the_logarithm_of_quiet_frequencies_may_round_in_another_way(tmp_path, write):
    network = {
        "spectrum": {"class": "stft", "from": "data", "frame_size": 256, "frame_shift": 80},
        "magnitude": {"class": "activation", "from": "spectrum", "activation": "abs"},
        "log": {"class": "activation", "from": "magnitude", "activation": "safe_log"},
        "output": linear("log"),
    }
    net, layers = trained(network, {"data": {"dim": 1}}), ["magnitude", "log", "output"]
    tone = np.round(np.sin(np.arange(2000) * 0.1) * 2**14)[:, None]
    samples = make_batch(net.forward_program(layers, search=False).inputs, [{"data": tone}])
    before = net.get_params()
    assert write(net, ExportRequest(layers), FORMATS["onnx"], str(tmp_path / "model.onnx"), samples) > 1e-3
    np.testing.assert_equal(net.get_params(), before)


def test_more_than_rounding_is_refused_and_labels_must_be_equal():
    labels = {"class": "constant", "value": 30_000, "with_batch_dim": True}
    net, seqs = trained({"output": linear("data"), "label": labels}), [{"data": x["data"]} for x in sequences()]

    def run(given):
        return net.run(given, ["output", "label"])

    assert compare(net, run, seqs, run(seqs)) == 0
    for name, error in (("output", 1e-3), ("label", 1)):
        with pytest.raises(Error, match=f"'{name}' differs, so nothing was written. Find"):
            compare(net, run, seqs, [{**one, name: one[name] + error} for one in run(seqs)])


def test_an_op_that_the_runtime_lacks_for_a_dtype_is_refused_by_name(tmp_path):
    formula = "tf.cast(tf.maximum(tf.cast(source(0), tf.int16), 1), tf.float32)"
    net = trained({"odd": {"class": "eval", "from": "data", "eval": formula}, "output": linear("odd")})
    with pytest.raises(Error, match=r"layer 'odd' \(eval\) cannot be exported to ONNX: its runtime cannot load it"):
        exported(tmp_path, net, "onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("form", "key"), [("saved-model", "self"), ("saved-model", "class"), ("frozen", "class")])
def test_a_key_may_be_a_word_of_python(tmp_path, form, key):
    net, seqs = trained({"output": linear(f"data:{key}")}, {key: {"dim": 2}}), [{key: np.ones((3, 2))}]
    model, _ = exported(tmp_path, net, form)
    assert model.description["inputs"][0]["nodes"][0] == key + "_" * (form != "frozen")
    assert_same(model.run(seqs), net.run(seqs))


def test_a_saved_model_touches_nothing_outside_a_folder_that_exists(tmp_path):
    """It may be a disk of its own, or lie in a folder that cannot be written."""
    net, form, folder = trained({"output": linear("data")}), FORMATS["saved-model"], tmp_path / "model"
    (folder / ".saved_model.pb.unfinished").mkdir(parents=True)  # as a crash leaves it
    with written(freeze(net, ExportRequest(["output"])), form, str(folder)):
        assert os.listdir(tmp_path) == ["model"]
    assert os.listdir(folder) == ["saved_model.pb"]
    assert_same(tflayers.load_frozen(folder).run(sequences()), net.run(sequences()))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "model.pb")
    with pytest.raises(Error, match="a device or a pipe"):
        exported(tmp_path, trained({"output": linear("data")}), "frozen")
    assert (tmp_path / "model.pb").is_fifo()
