"""`export` and `inspect` as the manual shows them."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.datasets.helpers import wav_bytes
from tests.experiment import write_hdf
from tests.test_docs import blocks
from tflayers.cli.main import main, train_main

SAMPLES = Path(__file__).parents[1] / "samples"
TRAINING = """
behavior_version = 24
model = "net"
optimizer = {"class": "adam"}
learning_rate = 0.01
"""
CLASSIFIER = """
labels = [f"class {n}" for n in range(30)]
extern_data = {"data": {"dim": 40}, "classes": {"vocab": {"labels": labels, "unknown_label": None}}}
network = {
    "lstm": {"class": "rec", "unit": "lstm", "from": "data", "n_out": 8},
    "output": {"class": "softmax", "from": "lstm", "loss": "ce"},
}
train = {"class": "HDFDataset", "files": ["train.hdf"]}
num_epochs = 1
batch_size = 100
"""
RECOGNIZER = """
targets = {"class": "CharacterTargets", "labels": ["l", "h"], "unknown_label": None}
train = dev = {"class": "AudioDataset", "path": "audio", "audio": audio, "targets": targets}
extern_data = {"data": {"dim": 1}, "classes": {"dim": 2, "sparse": True}}
batch_size = 10000
num_epochs = 16
"""


def test_the_clients_of_the_manual_give_the_same_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_hdf("train.hdf", [{"data": np.ones((n, 40), np.float32), "classes": [n] * n} for n in (3, 5)])
    Path("config.py").write_text(TRAINING + CLASSIFIER)
    assert train_main(["config.py"]) == 0
    for line in blocks("docs/export.md", "sh")[0].splitlines():
        capsys.readouterr()
        assert main(shlex.split(line, comments=True)[1:]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line][:6] == [
        "onnx, format version 2: a network",
        "input dims dtype tensors labels",
        "data [batch, data:time, 40] float32 data, data_lengths",
        "output dims dtype tensors labels",
        "output [batch, data:time, 30] float32 output, output_lengths classes",
        f"vocabulary 'classes', 30 labels: {' '.join(repr(f'class {n}') for n in range(12))} ...",
    ]
    own, *clients = blocks("docs/export.md", "python")[:5]
    exec(own, {})
    assert all(len(client.splitlines()) <= 10 for client in clients)
    script = "import sys; sys.modules['tflayers'] = None\n" + "".join(f"exec({client!r}, {{}})\n" for client in clients)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == capsys.readouterr().out * 4, done.stderr


def tones(text):
    """A low or a high tone for each letter, with silence around it."""
    sounds = [np.sin(np.arange(480) * {"l": 0.3, "h": 1.5}[letter]) * 0.3 for letter in text]
    return np.concatenate([np.pad(sound, 320) for sound in sounds])


def test_a_graph_takes_raw_audio_and_gives_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("audio").mkdir()
    for text in ["l", "h", "lh", "hl", "ll", "hh", "lhl", "hhl", "llh", "hlh"]:
        Path("audio", f"{text}.wav").write_bytes(wav_bytes((tones(text) * 2**15).astype("<i2").tobytes()))
        Path("audio", f"{text}.txt").write_text(text)
    Path("config.py").write_text(blocks("docs/export.md", "python")[5] + TRAINING + RECOGNIZER)
    assert train_main(["config.py"]) == 0
    for form in ("frozen", "onnx", "litert"):
        assert main(["export", "config.py", "-o", form, "--format", form, "--search", "--greedy"]) == 0
        capsys.readouterr()
        assert main(["inspect", form, "--json"]) == 0
        description = json.loads(capsys.readouterr().out)
        labels = description["vocabularies"][description["outputs"][0]["vocabulary"]]
        results = tflayers.load_frozen(form).run([{"data": tones(text)[:, None]} for text in ("hllhh", "lhhl")])
        assert ["".join(labels[n] for n in result["output"]) for result in results] == ["hllhh", "lhhl"]
    assert main(["export", "config.py", "-o", "beam.onnx", "--format", "onnx", "--search"]) == 2
    assert "Add --greedy" in capsys.readouterr().err and not Path("beam.onnx").exists()


def test_inspect_reads_version_1(capsys):
    assert main(["inspect", str(SAMPLES / "v1" / "model.pb")]) == 0
    assert "format version 1" in (out := capsys.readouterr().out) and "[batch, ?, 3]" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect missing.onnx", "missing.onnx cannot be read"),
        ("inspect config.py", "config.py is damaged, or is no model"),
        ("inspect .", "For a model folder: tflayers check ."),
        ("inspect config.py ++model x", "no use for ++model"),
        ("export config.py -o x --greedy", "Give --search too"),
        ("export config.py -o . --format saved-model", "holds 'config.py'"),
    ],
)
def test_mistakes(experiment, capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
