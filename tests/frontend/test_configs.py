"""Configs with get_model, through the commands."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.cases import CASES
from tests.frontend.running import EXTERN_DATA, Model, marking
from tflayers.cli.main import main, train_main
from tflayers.config.loading import config_from_settings, load_config
from tflayers.config.network_source import network_source
from tflayers.datasets import HDFDataset, SimpleHDFWriter

CONFIG = """
import returnn.frontend as rf
from returnn.tensor import Dim, Tensor, batch_dim

backend, behavior_version = "torch", 24
time, places, feat, labels = Dim(None, name="time"), Dim(None), Dim(3, name="feat"), Dim(3, name="labels")
extern_data = dict(data={"dims": [batch_dim, time, feat]}, classes={"dims": [batch_dim, places], "sparse_dim": labels})
train = dev = {"class": "HDFDataset", "files": ["data.hdf"]}
model, num_epochs, max_seqs, learning_rate, optimizer = "run/net", 2, 2, 0.05, {"class": "adam"}

class Model(rf.Module):
    def __init__(self):
        self.conv = rf.Conv1d(feat, Dim(16, name="hidden"), 3, padding="same")
        self.norm = rf.BatchNorm(self.conv.out_dim)
        self.out = rf.Linear(self.conv.out_dim, labels + 1)
        self.spare = rf.Parameter([feat])

    def __call__(self, x: Tensor):
        x, _ = self.conv(x, in_spatial_dim=time)
        return self.out(rf.dropout(rf.relu(self.norm(x)), 0.1))

def get_model(*, epoch, step, **_):
    return Model()

def train_step(*, model, extern_data, **_):
    logits = model(extern_data["data"])
    rf.ctc_loss(logits=logits, targets=extern_data["classes"], input_spatial_dim=time, targets_spatial_dim=places,
                blank_index=3).mark_as_loss("ctc")
    (rf.reduce_argmax(logits, axis=model.out.out_dim) == 3).mark_as_loss("blanks", as_error=True)

def forward_step(*, model, extern_data, **_):
    logits = model(extern_data["data"])
    rf.log_softmax(logits, axis=model.out.out_dim).mark_as_default_output()
    rf.ctc_greedy_decode(logits, in_spatial_dim=time, blank_index=3, target_dim=labels)[0].mark_as_output("best")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.py").write_text(CONFIG)
    rng = np.random.default_rng(0)
    with SimpleHDFWriter("data.hdf", 3, extra_labels={"classes": list("abc")}) as writer:
        for number in range(40):
            labels = rng.permutation(3)[: 1 + number % 3]
            frames = np.eye(3, dtype="float32")[labels].repeat(3, 0)
            writer.insert_batch(frames[None], [len(frames)], [f"seq{number}"], {"classes": [labels]})
    return tmp_path


def test_every_command_takes_a_model(folder, capsys):
    def says(*arguments):
        capsys.readouterr()
        assert main([arguments[0], "config.py", *arguments[1:]]) == 0
        return capsys.readouterr().out

    assert train_main(["config.py", "++num_epochs", "1"]) == train_main(["config.py"]) == 0
    assert train_main(["config.py", "++model", "'whole/net'"]) == 0
    scores = json.loads(says("eval", "--json", "--epoch", "2"))
    assert scores == json.loads(says("eval", "--json", "--epoch", "2", "++model", "'whole/net'"))
    assert scores["dev_error_ctc"] == 0 and 0 <= scores["dev_error_blanks"] < 1
    for layer in ((), ("--layer", "best")):
        assert "label error rate 0.00%" in says("search", "-o", "found.jsonl", *layer)
    assert json.loads((folder / "found.jsonl").read_text().splitlines()[0])["hypotheses"][0]["score"] is None
    says("forward", "-o", "out.hdf")
    says("export", "-o", "model.pb")
    seqs = list(HDFDataset("data.hdf"))
    for got, want in zip(tflayers.load_frozen("model.pb").run(seqs), HDFDataset("out.hdf"), strict=True):
        np.testing.assert_allclose(got["output"], want["data"], atol=1e-4)
    says("export", "--search", "-o", "search.pb")
    assert [one["ctc"].tolist() for one in tflayers.load_frozen("search.pb").run(seqs)] == [
        seq["classes"].tolist() for seq in seqs
    ]
    assert "40 sequences" in says("align", "-o", "aligned.hdf")
    assert "1, 2" in says("average", "-o", "mean")
    says("report", "-o", "report.html")
    assert "conv.filter" in (folder / "report.html").read_text()


def test_check_needs_no_tensorflow_and_both_steps_share_their_layers(folder):
    script = "import sys; sys.modules['tensorflow'] = sys.modules['torch'] = None; import tflayers.__main__"
    done = subprocess.run(
        [sys.executable, "-c", script, "check", "config.py", "--dict"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count('"class": "conv"') == 1 and "# config.py, line 19" in done.stdout
    (folder / "printed.py").write_text(done.stdout)
    assert load_config("printed.py").plan.params == load_config("config.py").plan.params


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_printed_dict_is_the_same_network(case):
    network = rf.to_network(Model, marking(case), EXTERN_DATA, behavior_version=24)
    config, names = config_from_settings({"network": network, "extern_data": EXTERN_DATA, "behavior_version": 24}), {}
    exec(source := network_source(config).text, names)
    plan = tflayers.infer(names["network"], names["extern_data"])
    assert {name: str(data) for name, data in plan.layers.items()} == {
        name: str(data) for name, data in config.plan.layers.items()
    }
    code = [line for line in source.splitlines() if "#" not in line and " = " not in line]
    again = network_source(config_from_settings({key: names[key] for key in ("network", "extern_data")})).text
    assert [line for line in again.splitlines() if " = " not in line] == code


def test_a_model_may_change_with_the_epoch(folder):
    assert (plain := load_config("config.py")).stage(1) is plain.stage(7)
    more = "def get_model(**given): return rf.ModuleList(Model(), rf.Parameter([Dim(1 + (given['epoch'] > 2))]))\n"
    more += "def forward_step(extern_data): extern_data['data'].mark_as_default_output()\ntrain_step = None"
    (folder / "config.py").write_text(CONFIG + more)
    config = load_config("config.py")
    assert config.stage(1) is config.stage(2) and config.stage(3) is config.stage(4)
    assert [config.stage(epoch).plan.params["1"] for epoch in (2, 3)] == [(1,), (2,)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("network = {}\npretrain = True", "'get_model' and 'pretrain' exclude each other"),
        ("train_step = forward_step = None", "needs 'train_step' or 'forward_step'"),
        ("rf_use_masks = False", "Did you mean 'rf_use_mask'?"),
        ("feat = Dim(3)", "config.py, line 19: Conv1d: the argument 'in_dim'"),
        ("def forward_step(**_): rf.lin(1)", "forward_step failed with AttributeError"),
        ("get_model = None\nnetwork = {'output': {'class': 'copy'}}", "'train_step' needs 'get_model'"),
    ],
)
def test_a_mistake_in_a_config(folder, capsys, change, message):
    (folder / "config.py").write_text(CONFIG + change)
    assert main(["check", "config.py"]) == 2
    assert message in capsys.readouterr().err


def test_a_global_that_only_starts_like_a_setting_is_the_users_own(folder):
    (folder / "config.py").write_text(CONFIG + "rf_size = 5")
    assert "conv.filter" in load_config("config.py").plan.params


def test_a_dict_with_a_function_is_printed_with_it():
    network = {"output": {"class": "eval", "from": "data", "eval": lambda source, **_: source(0)}}
    source = network_source(config_from_settings({"network": network, "extern_data": EXTERN_DATA}))
    assert "lambda source, **_: source(0)" in source.text
