"""An experiment that RETURNN began."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.training.runs import checkpoints, logged, stored
from tflayers.checkpoints.learning_rate_file import read_learning_rate_file
from tflayers.cli.main import main, train_main
from tflayers.datasets import HDFDataset


def test_it_gives_its_stored_results_and_continues_at_epoch_4(shared, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(shared / "formats" / "experiment", tmp_path / "run", copy_function=shutil.copyfile)
    for path in (folder, folder / "net-model"):
        path.chmod(0o755)
    monkeypatch.chdir(folder)
    want, rates = np.load("dev_forward.npz"), Path("learning_rates").read_text()
    before = read_learning_rate_file("learning_rates")

    assert main(["eval", "digits.config", "--json"]) == 0
    got = json.loads(capsys.readouterr().out)
    assert got == pytest.approx({"epoch": 3, **{key: want[key].item() for key in ("dev_score", "dev_error")}}, abs=1e-5)
    assert main(["forward", "digits.config", "-o", "out.hdf"]) == 0
    outputs = HDFDataset("out.hdf")
    by_tag = {outputs.tag(index): outputs[index]["data"] for index in range(len(outputs))}
    for index, tag in enumerate(want["tags"]):
        np.testing.assert_allclose(by_tag[tag], want[f"output_{index}"], atol=1e-5)

    assert train_main(["digits.config"]) == 0
    assert "Nothing to do" in capsys.readouterr().out
    assert Path("learning_rates").read_text() == rates

    assert train_main(["digits.config", "++num_epochs", "4"]) == 0
    printed = capsys.readouterr().out
    assert "Resuming after epoch 3" in printed
    assert checkpoints("net-model") == ["network.003", "network.004"]
    entries, (*steps, end) = read_learning_rate_file("learning_rates"), logged("net-model/network")
    assert (entries[4].rate, {epoch: entries[epoch] for epoch in (1, 2, 3)}) == (0.0025, before)
    assert entries[4].scores["dev_score"] < want["dev_score"]
    assert [line["step"] for line in steps] == list(range(231, stored("net-model/network.004")["global_step"] + 1))

    figures = ("frames_per_second", "gradient_norm", "padding_share", "waiting_share")
    assert all(end["values"][name] > 0 for name in figures)
    assert all(name in steps[0]["values"] and name not in entries[4].scores for name in figures)
    assert all(words in printed for words in ("frames/s", "gradient norm", "% padding", "% waiting for data"))
