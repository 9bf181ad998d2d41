"""The checkpoints of RETURNN's PyTorch backend."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import tflayers
from tests.training.runs import stored
from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.preloading import preloaded
from tflayers.checkpoints.select_checkpoint import select_checkpoint
from tflayers.cli.main import main, train_main
from tflayers.config.loading import load_config
from tflayers.runtime.checkpoint_reader import CheckpointReader

CONFIG = """
import returnn.frontend as rf
from returnn.tensor import Dim, batch_dim

backend, behavior_version = "torch", 38
time, labels = Dim(None, name="time"), Dim(3, name="labels")
extern_data = {"data": {"dims": [batch_dim, time], "sparse_dim": labels}}
train = dev = {"class": "StaticDataset", "data": [{"data": [0, 2, 1]}]}
model, learning_rate_file, learning_rate, num_epochs = "net/model", "rates", 1e-9, 4

class Model(rf.Module):
    def __init__(self):
        self.embed = rf.Embedding(labels, hidden := Dim(2))
        self.out = rf.Linear(hidden, labels)
        self.out.weight = self.embed.weight

    def __call__(self, x):
        return self.out(self.embed(x))

def get_model(**_):
    return Model()

def train_step(*, model, extern_data, **_):
    x = extern_data["data"]
    rf.cross_entropy(estimated=model(x), estimated_type="logits", target=x, axis=labels).mark_as_loss("ce")

def forward_step(*, model, extern_data, **_):
    model(extern_data["data"]).mark_as_default_output()
"""
WEIGHT = torch.arange(6.0).reshape(2, 3).T


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Three epochs, of which the second is the best. The bias holds the epoch."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("net")
    Path("config.py").write_text(CONFIG)
    rates = {}
    for epoch, loss in enumerate([0.9, 0.5, 0.7], 1):
        state = {"embed.weight": WEIGHT, "out.weight": WEIGHT.detach(), "out.bias": torch.full([3], epoch).bfloat16()}
        notes = {"epoch": epoch, "step": 10 * epoch, "effective_learning_rate": np.float64(0.1), "returnn_version": "1"}
        torch.save({"model": state, **notes}, f"net/model.{epoch:03}.pt")
        rates[epoch] = f"{epoch}: EpochData(learningRate=1e-9, error={{'dev_loss_ce': {loss}, 'train_loss_ce': 1}})"
    torch.save({"optimizer": {"state": {}}, "epoch": 3}, "net/model.003.opt.pt")
    Path("rates").write_text("{" + ",".join(rates.values()) + "}")


def config_with(line):
    Path("more.py").write_text(line)
    return load_config(["config.py", "more.py"])


def test_the_best_epoch_gives_the_outputs_of_pytorch():
    (result,) = tflayers.load("config.py").run([{"data": [2, 0]}])
    np.testing.assert_allclose(result["output"], WEIGHT[[2, 0]] @ WEIGHT.T + 2)


@pytest.mark.parametrize("name", ["net/model.001", "net/model.001.pt"])
def test_each_place_that_takes_a_checkpoint_takes_one_of_pytorch(name, capsys):
    for line in ("import_model_train_epoch1 = {!r}", "preload_from_files = {{'old': {{'filename': {!r}}}}}"):
        config = config_with(line.format(name))
        assert preloaded(config, first_epoch=True, training="import" in line)["out.bias"].tolist() == [1, 1, 1]
    for line, given in ((f"load, task = {name!r}, 'eval'", None), ("", name)):
        chosen = select_checkpoint(config_with(line), checkpoint=given)
        assert load_network(chosen.config, chosen.checkpoint).get_params()["out.bias"].tolist() == [1, 1, 1]
    assert main(["inspect", name, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["out.weight"] == [3, 2]


def test_training_goes_on_and_keeps_the_files_of_pytorch(capsys):
    before = {path: path.read_bytes() for path in Path("net").iterdir()}
    cleanup = "{'keep_last_n': 1, 'keep_best_n': 1, 'keep': []}"
    assert train_main(["config.py", "++cleanup_old_models", cleanup, "++optimizer", "adam"]) == 0
    said, last = "".join(capsys.readouterr()), stored("net/model.004")
    assert (last["global_step"], last["out.bias"]) == (31, [3, 3, 3])
    assert "model.003.pt has no state for this optimizer, so that starts anew. PyTorch's .opt.pt files are not" in said
    assert "dropped" not in said and "Removed" not in said
    assert main(["export", "config.py", "-o", "net/model.001.pt", "--format", "frozen"]) == 2
    assert "is a file of the model" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before
    assert select_checkpoint(load_config("config.py")).checkpoint == "net/model.002.pt"


def test_a_plain_state_dict_in_the_old_format():
    torch.save({"weight": WEIGHT}, "plain.pt", _use_new_zipfile_serialization=False)
    assert CheckpointReader("plain.pt").read("weight").tolist() == WEIGHT.tolist()


class _MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_code_damage_and_other_files_are_refused():
    torch.save({"model": {"weight": WEIGHT}, "epoch": _MakesAFolder()}, "code.pt")
    Path("cut.pt").write_bytes(Path("net/model.001.pt").read_bytes()[:-99])
    Path("text.pt").write_text("hello")
    messages = {
        "code.pt": r"code\.pt: loading it would run \w+\.mkdir",
        "cut.pt": "it is damaged",
        "text.pt": "it is damaged",
        "net/model.003.opt.pt": "not the optimizer's",
        "absent.pt": r"the file absent\.pt is missing",
    }
    for name, message in messages.items():
        with pytest.raises(tflayers.Error, match=message):
            CheckpointReader(name)
    assert not os.path.exists("made")


def test_a_pytorch_whose_safe_loading_can_be_broken_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(tflayers.Error, match=r"cannot read it safely\. Install version 2\.10"):
        CheckpointReader("net/model.001.pt")
