"""The model's output is fixed: its features are the path that it then finds."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.datasets.helpers import tone
from tests.loops.decoders import decoder
from tflayers.cli.main import main, train_main
from tflayers.datasets import SimpleHDFWriter
from tflayers.lazy import tf

CONFIG = """
import numpy as np
behavior_version, learning_rate, num_epochs, model, max_unknown_share = 24, 0, 1, "net", 1
network = {"output": {"class": "softmax", "from": "data", "loss": "ctc", "forward_weights_init": "identity"}}
size = len(targets["labels"])
extern_data = {"data": {"dim": size + 1}, "classes": {"dim": size, "sparse": True}}
path = 20 * np.eye(size + 1)[[label for name in said for label in (targets["labels"].index(name), size)]]
audio = {"num_feature_filters": size + 1, "post_process": lambda features: path}
train = dev = {"class": "AudioDataset", "path": "corpus", "audio": audio, "targets": targets}
"""
WORDS = {"labels": ["UNK", "go", "un@@", "it"]}


def letters(*labels):
    return {"class": "CharacterTargets", "labels": ["<unk>", *labels], "unknown_label": "<unk>"}


def searched(capsys, *arguments):
    """The text, and the label and word error rates, on which `search` and `eval --search` must agree."""
    capsys.readouterr()
    assert main(["search", "config.py", "-o", "found.jsonl", *arguments]) == 0
    rates = [float(rate) / 100 for rate in re.findall(r"error rate ([\d.]+)%", capsys.readouterr().out)]
    assert main(["eval", "config.py", "--search", "--json", *arguments]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert [scores["dev_error"], scores["dev_word_error"]] == pytest.approx(rates, abs=1e-4)
    return json.loads(Path("found.jsonl").read_text().splitlines()[0])["hypotheses"][0]["text"], rates


@pytest.mark.parametrize(
    ("targets", "transcript", "said", "text", "rates"),
    [
        (WORDS, "go zebra un@@ it", ["go", "UNK", "un@@", "it"], "go UNK unit", (1 / 4, 1 / 3)),
        (WORDS, "go UNK", ["go", "UNK"], "go UNK", (0, 0)),
        (letters("|", "a"), "aa ax", ["a", "a", "|", "a", "<unk>"], "aa a<unk>", (1 / 5, 1 / 2)),
        (letters("a"), "a a a", ["a", "<unk>", "a", "<unk>", "a"], "a<unk>a<unk>a", (2 / 5, 1)),
    ],
)
def test_errors_are_counted_against_the_transcript(
    tmp_path, monkeypatch, capsys, targets, transcript, said, text, rates
):
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    Path("corpus/a.wav").write_bytes(tone(800))
    Path("corpus/a.txt").write_text(transcript)
    Path("config.py").write_text(f"targets, said = {targets}, {said}{CONFIG}")
    # Only search reads the transcript, and so knows where that itself says "UNK".
    assert tflayers.train("config.py").scores[1]["dev_error"] == pytest.approx(rates[0] or 0.5)
    assert searched(capsys) == (text, pytest.approx(rates, abs=1e-4))
    if "a a a" not in transcript:  # a dump has no transcripts, but its unknown labels are still wrong
        assert main(["dump", "config.py", "-o", "dump.hdf"]) == 0
        dumped = searched(capsys, "++dev", "{'class': 'HDFDataset', 'files': 'dump.hdf'}")
        assert dumped == (text, pytest.approx(rates if rates[0] else (0.5, 0.5), abs=1e-4))
    assert main(["export", "config.py", "-o", "model.pb", "--search"]) == 0
    assert tflayers.load_frozen("model.pb").text(map(targets["labels"].index, said)) == text


@pytest.mark.parametrize("include_eos", [False, True])
def test_the_end_label_is_no_error(tmp_path, monkeypatch, capsys, include_eos):
    monkeypatch.chdir(tmp_path)
    for name, references in (("train", [[1, 2, 0], [3, 0]]), ("dev", [[1, 2, 3, 0], [3, 0]])):
        with SimpleHDFWriter(f"{name}.hdf", 3, extra_labels={"classes": ["</s>", "a", "b", "<space>"]}) as writer:
            writer.insert_batch(np.eye(3)[[[0, 0], [1, 1]]] * 3, [2, 1], ["long", "short"], {"classes": references})
    network = decoder(include_eos=include_eos)
    network["output"] |= {"loss": "edit_distance", "target": "classes"}
    Path("config.py").write_text(
        f"network, extern_data, behavior_version = {network}, {{'data': (3, 2), 'classes': (4, 1)}}, 24\n"
        "train = {'class': 'HDFDataset', 'files': ['train.hdf'] * 40}\ndev = train | {'files': ['dev.hdf']}\n"
        "model, num_epochs, max_seqs, optimizer, learning_rate = 'net', 1, 2, 'adam', 0.05"
    )
    assert train_main(["config.py"]) == 0
    assert searched(capsys) == ("ab", [0.25, 0])
    assert main(["search", "config.py", "-o", "wide.jsonl", "--beam", "5", "--nbest", "9"]) == 0
    wide = json.loads(Path("wide.jsonl").read_text().splitlines()[0])["hypotheses"]
    assert (len(wide), wide[0]["text"], list(wide[0])) == (5, "ab", ["text", "labels", "score", "cut_off"])
    assert main(["export", "config.py", "-o", "model.pb", "--search"]) == 0
    model = tflayers.load_frozen("model.pb")
    labels = model.run([{"data": [[3, 0, 0]] * 2}])[0]["output"]
    assert (labels.tolist(), model.text(labels)) == ([1, 2, 0][: 2 + include_eos], "ab")


class WrongClass(tflayers.Loss, name="wrong_class"):
    def build(self, ctx, output, target):
        return output.tensor[..., 0], tf.not_equal(tf.argmax(output.tensor, -1, tf.int32), target.tensor)


def test_an_unknown_label_is_never_right_in_any_loss(tmp_path):
    scores = {"class": "softmax", "from": "data", "target": "classes", "forward_weights_init": "identity"}
    network = {loss: scores | {"loss": loss} for loss in ("ce", "sampling_loss", "wrong_class")} | {
        "bin_ce": {"class": "eval", "eval": "source(0) - 10", "loss": "bin_ce"},
        "output": {"class": "rec", "unit": {"output": scores | {"loss": "ce"}}},
        "copied": {"class": "copy", "from": "data:classes"},
        "indirect": scores | {"loss": "ce", "target": "layer:copied"},
        "edits": {"class": "reduce", "mode": "argmax", "axes": "F", "loss": "edit_distance"},
    }
    data = [{"data": 20 * np.eye(2)[labels], "classes": text} for labels, text in (([0, 1, 0], "go x go"), ([0], "go"))]
    extern_data = {"data": {"dim": 2}, "classes": {"vocab": {"labels": ["go", "UNK"]}}}
    settings = {"model": str(tmp_path / "net"), "num_epochs": 1, "learning_rate": 0}
    found = tflayers.train(network=network, extern_data=extern_data, train=data, dev=data, **settings).scores[1]
    errors = {key: value for key, value in found.items() if "_error" in key}
    assert set(errors.values()) == {0.25}
    assert sum(key.startswith("dev_error_") for key in errors) == 7 and "train_error_ce" in errors
