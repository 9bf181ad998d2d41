import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.datasets.helpers import tone
from tflayers.cli.main import main, train_main

MORE = """
import pathlib, numpy as np
from beside import NAME

extern_data["classes"] = {"vocab": {"vocab_file": "words.txt"}}
mean, notes = np.load("mean" + ".npy"), pathlib.Path("notes").read_text()
forward_data = {"class": "HDFDataset", "files": ["forward.hdf"]}
search_data = "config:{'class': 'HDFDataset', 'files': [NAME]}"

def generated():
    yield from np.load("arrays.npz")

eval_datasets = {
    "generated": generated,
    "folder": {"class": "AudioDataset", "path": "corpus"},
    "listed": {"class": "AudioDataset", "path": "broken.tsv"},
}
preload_from_files = {"lm": {"filename": "lm.003"}}
log, learning_rate_file, tf_log_dir = "train.log", "rates", "board"
layers = network
del network

def get_network(epoch, **_):
    return layers | ({"#config": {"train": {"class": "HDFDataset", "files": "late.hdf"}}} if epoch > 1 else {})
"""
READ = (
    "config.py beside.py train.hdf forward.hdf search.hdf late.hdf words.txt mean.npy notes arrays.npz corpus/a.wav "
    "corpus/a.txt broken.tsv listed.wav lm.003.index lm.003.meta"
).split()
WRITTEN = (
    "out/net.007.index out/net.007.data-00000-of-00001 out/net.partial.001.000004.index out/net.scores.json "
    "out/net.log.jsonl out/net.tensorboard/events.out.tfevents.1 board/events.out.tfevents.1 train.log rates"
).split()


@pytest.fixture
def folder(experiment, monkeypatch):
    monkeypatch.delitem(sys.modules, "beside", raising=False)
    monkeypatch.syspath_prepend(experiment)
    Path("corpus").mkdir()
    for name in READ:
        Path(name).touch()
    Path("config.py").write_text(Path("config.py").read_text() + MORE)
    Path("beside.py").write_text("NAME = 'search.hdf'")
    Path("words.txt").write_text("a\nb\nc\nd\n")
    Path("broken.tsv").write_text("missing.wav\tone\nlisted.wav\ttwo\n")
    Path("corpus/a.wav").write_bytes(tone(100))
    np.save("mean.npy", 0)


@pytest.mark.parametrize("command", ["report", "dump", "forward", "export"])
def test_no_output_replaces_what_the_config_reads_or_the_run_writes(folder, capsys, command):
    os.symlink("words.txt", "symbolic")
    os.link("words.txt", "hard")
    os.symlink("out", "linked_folder")
    for name in [*READ, *WRITTEN, "symbolic", "hard", "linked_folder/net.scores.json", "./corpus/../notes"]:
        if (command, name) != ("dump", "late.hdf"):  # it builds no network
            assert main([command, "config.py", "-o", name]) == 2, name
            assert capsys.readouterr().err.endswith("Write to another name.\n"), name


def test_the_log_cannot_replace_them_either(folder, capsys):
    assert train_main(["config.py", "++log", "words.txt"]) == 2
    assert "words.txt is the vocabulary of 'classes'" in capsys.readouterr().err


def test_an_earlier_output_is_replaced(folder):
    for name in ("report.html", "corpus/report.html", "out/net.html"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
        assert main(["report", "config.py", "-o", name]) == 0
        assert Path(name).stat().st_size


@pytest.mark.parametrize(
    "code",
    [
        "dev = list(HDFDataset(['dev.hdf']))",
        "def dev():\n    for part in ['dev']:\n        yield from HDFDataset([f'{part}.hdf'])",
        "import h5py\nwith h5py.File('dev.hdf') as file:\n    mean = file['inputs'][:].mean(0)\ndev = train",
    ],
)
def test_a_file_that_only_your_own_code_reads_is_safe(experiment, code):
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    text = Path("config.py").read_text().replace("dev.hdf", "train.hdf")
    Path("config.py").write_text(f"from tflayers.datasets import HDFDataset\n{text}\n{code}")
    before = Path("dev.hdf").read_bytes()
    assert main(["forward", "config.py", "-o", "dev.hdf"]) == 2
    assert Path("dev.hdf").read_bytes() == before
