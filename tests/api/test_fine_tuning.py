"""Fine-tuning a model folder, from the first command to the export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.networks import linear, sequences
from tests.training.runs import stored
from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.new_vocabulary import vocabulary_change
from tflayers.checkpoints.record import read_record
from tflayers.cli.main import main, train_main
from tflayers.config.loading import load_config

NETWORK = {"hidden": linear("data", activation="tanh"), "output": {"class": "softmax", "from": "hidden", "loss": "ce"}}
TUNING = """
from tests.networks import sequences
train, dev = sequences((5, 2, 7, 4)), sequences((6, 3), seed=1)
optimizer, learning_rate, num_epochs, batch_size, tf_log_dir = "adam", 0.05, 1, 10, False
"""
LORA = 'lora = {"layers": "hidden", "rank": 2, "alpha": 8, "also_train": "output"}'
SEQS = sequences()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    extern_data = {"data": {"dim": 3}, "classes": {"vocab": {"labels": list("abcd"), "unknown_label": None}}}
    tflayers.compile(NETWORK, extern_data, random_seed=7).save(folder := tmp_path_factory.mktemp("base") / "base")
    return folder


@pytest.fixture(autouse=True)
def in_folder(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(original, "base")


def tuning(*lines):
    Path("tuning.py").write_text("\n".join([TUNING, *lines]))
    return ["base", "tuning.py"]


def with_labels(labels):
    return f'extern_data["classes"] = {{"vocab": {{"labels": {list(labels)}, "unknown_label": None}}}}'


def outputs(model):
    return np.concatenate([one["output"] for one in model.run([{"data": seq["data"]} for seq in SEQS])])


@pytest.mark.parametrize("appended", [False, True])
def test_afterwards_every_command_takes_the_fine_tuned_epoch(appended, capsys):
    weights, configs = stored("base/weights"), tuning()
    if appended:
        Path("base/config.py").write_text(Path("base/config.py").read_text() + TUNING)
        configs = ["base"]
    assert train_main(configs) == 0
    score = json.loads(Path("base/runs/net.scores.json").read_text())["epochs"]["1"]["dev_score"]
    capsys.readouterr()
    assert main(["eval", *configs, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dev_score"] == pytest.approx(score)
    assert train_main([*configs, "--task", "eval", "++eval_output_file", "scores"]) == 0
    assert f"{score:.4f}"[:-1] in Path("scores").read_text()
    assert main(["save", *configs, "-o", "tuned"]) == 0
    assert stored("tuned/weights")["output/W"] == stored("base/runs/net.001")["output/W"] != weights["output/W"]
    assert stored("base/weights") == weights


def test_lora_resumes_exactly_and_is_merged_wherever_it_leaves(capsys):
    configs = tuning(LORA, "num_epochs = 2")
    assert train_main([*configs, "++model", "whole/net"]) == 0
    assert "Training 34 of 50 parameters" in capsys.readouterr().out
    assert train_main([*configs, "++num_epochs", "1"]) == train_main(configs) == 0
    last = stored("base/runs/net.002")
    assert last == stored("whole/net.002") and last["hidden/W"] == stored("base/weights")["hidden/W"]
    net = tflayers.load(configs)
    net.save("tuned")
    net.export("model.pb")
    assert b"lora" not in Path("model.pb").read_bytes() and not any("lora" in name for name in stored("tuned/weights"))
    for other in ("tuned", "model.pb", "base"):  # the last reads the checkpoint without the setting
        np.testing.assert_allclose(outputs(tflayers.load(other)), outputs(net), atol=1e-6)
    assert main(["average", *configs, "-o", "mean", "--epochs", "1", "2"]) == 0
    each = [tflayers.load(configs, epoch=epoch).merged_params()["hidden/W"] for epoch in (1, 2)]
    np.testing.assert_allclose(stored("mean")["hidden/W"], np.mean(each, 0), atol=1e-6)


def test_another_alpha_goes_on_from_the_same_outputs():
    configs = tuning(LORA)
    assert train_main(configs) == 0
    before = outputs(tflayers.load(configs))
    np.testing.assert_allclose(outputs(tflayers.load(tuning(LORA, 'lora["alpha"] = 1'))), before, atol=1e-6)


@pytest.mark.parametrize("labels", ["vwxyz", "wxyz", "dcba"])
def test_a_new_vocabulary_starts_its_layers_afresh(labels, capsys):
    configs = tuning(with_labels(labels))
    assert train_main([*configs, "++learning_rate", "0"]) == 0
    assert "So 'output/W', 'output/b' start afresh" in capsys.readouterr().out.replace(" and ", ", ")
    old, new = stored("base/weights"), stored("base/runs/net.001")
    assert new["hidden/W"] == old["hidden/W"] and new["output/W"] != old["output/W"]
    assert main(["save", *configs, "-o", "tuned"]) == 0
    assert outputs(tflayers.load("tuned")).shape[1] == len(labels)
    assert main(["eval", "base"]) == 2
    assert "name that one too" in capsys.readouterr().err


def test_other_labels_after_each_text_keep_every_layer():
    configs = tuning(with_labels("abcd"), 'extern_data["classes"]["vocab"]["seq_postfix"] = [1]')
    config = load_config(configs)
    change = vocabulary_change(read_record("base/weights"), config, data_of_config(config))
    assert change.changed == {"classes"} and not change.fresh


def test_a_key_that_may_mismatch_keeps_its_layers():
    assert train_main([*tuning(with_labels("wxyz"), "allow_mismatch = ['classes']"), "++learning_rate", "0"]) == 0
    assert stored("base/runs/net.001")["output/W"] == stored("base/weights")["output/W"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('network["hidden"]["n_out"] = 5', "layer 'hidden': its shape was"),
        ('lora = {"layers": "hidden"}', "'output' is frozen, and would stay random. Name it in 'also_train'"),
        ('freeze = "output"', "Take it out of 'freeze'"),
    ],
)
def test_a_new_vocabulary_excuses_nothing_else(line, message, capsys):
    assert train_main(tuning(with_labels("vwxyz"), line)) == 2
    assert message in capsys.readouterr().err


def test_the_saved_folder_keeps_the_default_of_a_key():
    extern_data = {"data": {"dim": 3}, "shift": {"shape": (3,), "default": [1, 2, 3]}}
    network = {"output": {"class": "copy", "from": ["data", "data:shift"]}}
    tflayers.compile(network, extern_data).save("saved")
    assert tflayers.load("saved").run([np.zeros((1, 3))])[0]["output"].tolist() == [[0, 0, 0, 1, 2, 3]]
