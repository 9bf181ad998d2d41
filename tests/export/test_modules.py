"""Models that are written as modules export as dicts do."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import tflayers.frontend as rf
from network_defs import spelling_modules
from tests.export.exporting import exported, ops_of, trained, without_folding
from tflayers import Dim, batch_dim
from tflayers.cli.main import main, train_main
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest, freeze

CONFIG = """
import tflayers.frontend as rf
from tflayers import Dim, batch_dim

time, feature, hidden, classes = Dim(None), Dim(3), Dim(5), Dim(4)
vocab = {"labels": list("abcd"), "unknown_label": None}
extern_data = {
    "data": {"dims": [batch_dim, time, feature]},
    "classes": {"dims": [batch_dim, time], "sparse_dim": classes, "vocab": vocab},
}
del network


class Model(rf.Module):
    def __init__(self):
        self.conv, self.norm = rf.Conv1d(feature, hidden, 3, padding="same"), rf.BatchNorm(hidden)
        self.lstm = rf.LSTM(hidden, Dim(2))
        self.out = rf.Linear(self.lstm.out_dim, classes)

    def __call__(self, x):
        x = rf.dropout(rf.relu(self.norm(self.conv(x, in_spatial_dim=time)[0])), 0.2, axis=hidden)
        x, _ = self.lstm(x, state=self.lstm.default_initial_state(batch_dims=[batch_dim]), spatial_dim=time)
        return self.out(x)


def get_model(**_):
    return Model()


def train_step(*, model, extern_data, **_):
    logits = model(extern_data["data"])
    loss = rf.cross_entropy(estimated=logits, estimated_type="logits", target=extern_data["classes"], axis=classes)
    loss.mark_as_loss("ce")


def forward_step(*, model, extern_data, **_):
    model(extern_data["data"]).mark_as_default_output()
"""


def test_a_config_of_modules_exports_in_every_format(experiment, capsys):
    Path("config.py").write_text(Path("config.py").read_text() + CONFIG)
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    for form in FORMATS:
        assert main(["export", "config.py", "-o", form, "--format", form]) == 0
    capsys.readouterr()
    assert main(["inspect", "litert", "--json"]) == 0
    description = json.loads(capsys.readouterr().out)
    assert [entry["name"] for entry in description["inputs"]] == ["data"]
    assert description["vocabularies"] == {description["outputs"][0]["vocabulary"]: list("abcd")}
    ops = Counter(node.op_type for node in onnx.load("onnx").graph.node)
    assert (ops["LSTM"], ops["Loop"], ops["Sqrt"]) == (1, 0, 0)


@pytest.fixture(scope="module")
def conformer():
    config = spelling_modules
    network = rf.to_network(config.get_model, config.forward_step, config.extern_data, behavior_version=24)
    net = trained(network, config.extern_data)
    net.set_params({name: array / 4 for name, array in net.get_params().items()})
    return net


@pytest.mark.parametrize("form", ["frozen", "onnx", "litert"])
def test_the_conformer_of_modules(conformer, tmp_path, form):
    model, _ = exported(tmp_path, conformer, form)
    seqs = [{"data": np.random.default_rng(n).normal(size=(n, 40))} for n in (1, 61)]
    for got, want in zip(model.run(seqs), conformer.run(seqs), strict=True):
        np.testing.assert_allclose(got["output"], want["output"], atol=1e-5)


@pytest.mark.parametrize("first", ["conv", "linear"])
def test_batch_norm_is_folded_into_the_module_before_it(tmp_path, first):
    time, feature, hidden = Dim(None), Dim(3), Dim(4)

    class Model(rf.Module):
        def __init__(self):
            self.first = (
                rf.Conv1d(feature, hidden, 3, padding="valid") if first == "conv" else rf.Linear(feature, hidden)
            )
            self.norm = rf.BatchNorm(hidden)

    def step(*, model, extern_data, **_):
        x = extern_data["data"]
        model.norm(
            model.first(x, in_spatial_dim=time)[0] if first == "conv" else model.first(x)
        ).mark_as_default_output()

    extern_data = {"data": {"dims": [batch_dim, time, feature]}}
    net = trained(rf.to_network(lambda **_: Model(), step, extern_data, behavior_version=24), extern_data)
    assert ops_of(freeze(without_folding(net), ExportRequest(["output"])))["Rsqrt"] == 1
    assert ops_of(freeze(net, ExportRequest(["output"])))["Rsqrt"] == 0
    exported(tmp_path, net, "frozen")
