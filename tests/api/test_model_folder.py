"""Saving, loading and exporting from Python."""

import functools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.test_configs import folder  # noqa: F401
from tests.networks import EXTERN_DATA, classifier, linear, sequences
from tflayers import Dim, Layer, Loss, batch_dim
from tflayers.cli.main import main, train_main
from tflayers.layers.losses import LOSSES
from tflayers.lazy import tf

pytestmark = pytest.mark.usefixtures("experiment")
SCALE = 3.0
OPTIONS = SimpleNamespace(shift=0.5)
DEV = ["++dev", "{'class': 'HDFDataset', 'files': ['dev.hdf']}"]


def scaled(source, by=SCALE + 1, **_):
    return doubled(source(0)) * by + OPTIONS.shift


@functools.cache
def factor():
    return 2


def doubled(x):
    return tf.tanh(x) * factor()


def shifting(shift):
    return lambda source, **_: source(0) + shift


class SavedSquare(Layer, name="saved_square"):
    def infer(self, ctx, x):
        return x

    def build(self, ctx, x):
        return tf.square(x.tensor) * SCALE


class SavedLoss(Loss, name="saved_loss"):
    needs_target = False

    def build(self, ctx, output, target):
        return tf.square(output.tensor)


def with_weights_set(network, extern_data=EXTERN_DATA):
    net, rng = tflayers.compile(network, extern_data), np.random.default_rng(0)
    net.set_params({name: rng.uniform(0.1, 1, shape).astype("float32") for name, shape in net.plan.params.items()})
    return net


def assert_same(net, other, seqs=None):
    seqs = seqs or sequences()
    for want, got in zip(net.run(seqs), other.run(seqs), strict=True):
        np.testing.assert_allclose(got["output"], want["output"], atol=1e-5)


def test_weights_that_were_only_set_are_saved_and_the_folder_can_move():
    net = with_weights_set(classifier(batch_norm=True))
    net.save("saved")
    assert sorted(os.listdir("saved")) == ["config.py", "weights.data-00000-of-00001", "weights.index"]
    loaded = tflayers.load(shutil.move("saved", "it's [moved]"))
    assert_same(net, loaded)
    assert loaded.evaluate(sequences()) == net.evaluate(sequences())


@pytest.mark.parametrize(
    "layer",
    [
        {"class": "eval", "eval": scaled},
        {"class": "eval", "eval": functools.partial(scaled, by=-1.0)},
        {"class": "eval", "eval": shifting(np.arange(3, dtype="float32"))},
        {"class": "eval", "eval": lambda source, **_: np.pi * source(0)},
        {"class": "eval", "eval": "source(0) * k", "eval_locals": {"k": 0.25}},
        {"class": "saved_square"},
    ],
)
def test_your_own_code_is_saved_with_the_values_that_it_reads(layer, monkeypatch):
    net = with_weights_set({"own": {"from": "data", **layer}, "output": linear("own")})
    net.save("saved")
    expected = net.run(sequences())
    monkeypatch.setitem(globals(), "SCALE", 0.0)
    assert "tests" not in Path("saved/config.py").read_text()
    assert_same(SimpleNamespace(run=lambda _: expected), tflayers.load("saved"))


def test_your_own_loss_is_saved(monkeypatch):
    (net := with_weights_set({"output": linear("data", loss="saved_loss")})).save("saved")
    expected = net.evaluate(sequences())
    monkeypatch.delitem(LOSSES, "saved_loss")
    assert tflayers.load("saved").evaluate(sequences()) == expected


def test_code_without_source_is_refused_and_leaves_nothing():
    net = with_weights_set({"output": {"class": "eval", "from": "data", "eval": eval("lambda source, **_: source(0)")}})
    before = os.listdir()
    with pytest.raises(tflayers.Error, match="source of <lambda> is not available"):
        net.save("saved")
    assert os.listdir() == before


def test_a_vocabulary_travels_with_it():
    Path("words").write_text("a\nb\nc\n")
    extern_data = {"data": {"dim": 3}, "classes": {"vocab": {"vocab_file": "words"}}}
    net = with_weights_set({"output": {"class": "softmax", "from": "data", "loss": "ctc"}}, extern_data)
    net.save("saved")
    expected = net.evaluate(seqs := [{"data": np.ones((6, 3), "float32"), "classes": "c a"}], search=True)
    os.remove("words")
    loaded = tflayers.load("saved")
    assert loaded.evaluate(seqs, search=True) == expected
    loaded.export("model.pb")
    assert tflayers.load("model.pb").text([2, 0]) == "c a"


def test_a_model_of_modules_is_saved(folder):  # noqa: F811
    net = tflayers.train("config.py", num_epochs=1).load()
    net.save("saved")
    loaded = tflayers.load("saved")
    assert_same(net, loaded)
    dev = {"class": "HDFDataset", "files": ["data.hdf"]}
    assert loaded.evaluate(dev) == pytest.approx(net.evaluate(dev))
    assert loaded.evaluate(dev, search=True) == net.evaluate(dev, search=True)


def test_modules_need_no_config_file():
    time, features, classes = Dim(None), Dim(3), Dim(4)

    def train_step(*, model, extern_data, **_):
        logits = model(extern_data["data"])
        rf.cross_entropy(
            estimated=logits, estimated_type="logits", target=extern_data["classes"], axis=classes
        ).mark_as_loss("ce")

    net = tflayers.train(
        extern_data={
            "data": {"dims": [batch_dim, time, features]},
            "classes": {"dims": [batch_dim, time], "sparse_dim": classes},
        },
        get_model=lambda **_: rf.Linear(features, classes),
        train_step=train_step,
        forward_step=lambda model, extern_data, **_: model(extern_data["data"]).mark_as_default_output(),
        train=sequences(),
        learning_rate=0.1,
        num_epochs=1,
    ).load()
    net.save("saved")
    assert_same(net, tflayers.load("saved"))


def test_every_command_takes_the_folder(capsys):
    run = tflayers.train("config.py")
    run.load().save("saved")
    shutil.rmtree("out")
    capsys.readouterr()
    assert main(["eval", "saved", "--json", *DEV]) == 0
    assert json.loads(capsys.readouterr().out)["dev_score"] == pytest.approx(run.scores[run.best_epoch]["dev_score"])
    train = ["++train", DEV[1], "++learning_rate", "1e-9", "++num_epochs", "1"]
    for arguments in (
        ["check"],
        ["forward", "-o", "out.hdf", *DEV],
        ["export", "-o", "model.pb"],
        ["report", "-o", "page.html"],
        ["profile", "--forward", *DEV],
        ["dump", "-o", "copy.hdf", "--dataset", "dev", *DEV],
    ):
        assert main([arguments[0], "saved", *arguments[1:]]) == 0, capsys.readouterr().err
    assert train_main(["saved", *train, *DEV, "++model", "tuned/net"]) == 0
    tuned = json.loads(Path("tuned/net.scores.json").read_text())["epochs"]["1"]
    assert tuned["dev_score"] == pytest.approx(run.scores[run.best_epoch]["dev_score"], rel=0.2)


@pytest.mark.parametrize("name", ["model.pb", "model.onnx", "model.tflite", "saved_model"])
def test_the_ending_chooses_the_exports_format(name):
    net = with_weights_set(classifier())
    net.export(name)
    assert_same(net, tflayers.load(name))


def test_load_takes_a_config_and_its_epoch():
    run = tflayers.train("config.py")
    assert_same(run.load(1), tflayers.load("config.py", epoch=1))
    assert_same(run.load(), tflayers.load(Path("config.py")))
    with pytest.raises(tflayers.Error, match="is a checkpoint"):
        tflayers.load(run.checkpoint)
    with pytest.raises(tflayers.Error, match=r"does not end in \.pb"):
        run.load().export("model.h5")
    with pytest.raises(tflayers.Error, match="missing"):
        tflayers.load("missing")


def test_saving_replaces_only_an_earlier_saved_model():
    with_weights_set(classifier()).save("saved")
    (net := with_weights_set({"output": linear("data")})).save("saved")
    assert_same(net, tflayers.load("saved"))
    Path("saved/notes.txt").write_text("mine")
    for name in ("saved", ".", "config.py"):
        with pytest.raises(tflayers.Error, match="Name a new folder"):
            net.save(name)
    assert Path("saved/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["eval"], "Give one with ++dev"),
        (["eval", "--epoch", "3"], "no trained epochs"),
        (["inspect"], "For a model folder: tflayers check"),
    ],
)
def test_commands_say_what_a_folder_lacks(tmp_path, capsys, command, message):
    tflayers.compile(classifier(), EXTERN_DATA).save(tmp_path / "saved")
    assert main([*command, str(tmp_path / "saved")]) == 2
    assert message in capsys.readouterr().err


def test_keys_whose_dims_pair_by_size_are_saved():
    time = tflayers.Dim(None, name="time")
    extern_data = {key: {"dim": 2, "same_dim_tags_as": {"T": time}} for key in ("data", "more")}
    network = {"output": {"class": "combine", "from": ["data", "data:more"], "kind": "add"}}
    tflayers.compile(network, extern_data).save("saved")
    (found,) = tflayers.load("saved").run([{"data": [[1.0, 2.0]], "more": [[3.0, 5.0]]}])
    assert found["output"].tolist() == [[4, 7]]
