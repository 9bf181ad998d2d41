"""The speech recipes and their guide, on a few utterances of AN4."""

import json
import re
import shutil
from pathlib import Path

import pytest

from network_defs.prepare_an4 import prepare
from tests.test_docs import ROOT, blocks, run_commands
from tflayers.cli.main import main, train_main
from tflayers.config.loading import load_config

GUIDE = "docs/speech-recognition.md"


@pytest.fixture
def utterances(shared):
    lines = (shared / "an4/train/text").read_text().splitlines()[:24]
    return [(tag, shared / f"an4/flac/{tag}.flac", text) for tag, text in (line.split(" ", 1) for line in lines)]


@pytest.fixture
def corpus(utterances, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, part in {"train": utterances, "dev": utterances[:3], "test": utterances[3:5]}.items():
        (folder := Path("corpus", name)).mkdir(parents=True)
        (folder / "wav.scp").write_text("".join(f"{tag} {file}\n" for tag, file, _ in part))
        (folder / "text").write_text("".join(f"{tag} {text}\n" for tag, _, text in part))
    return "corpus"


@pytest.mark.slow
def test_the_guide_runs_on_kaldi_folders(corpus, utterances, capsys):
    (config,) = blocks(GUIDE, "python")
    Path("asr.py").write_text(config.replace('"num_layers": 3', '"num_layers": 1') + "num_epochs = 1\n")
    shutil.copy(utterances[0][1], "talk.wav")
    summary, *steps = blocks(GUIDE, "sh")
    assert summary in blocks("README.md", "sh")
    for block in (*steps, summary):
        run_commands(block)
    printed = capsys.readouterr().out
    assert "audio s/s" in printed and "word error rate" in printed and "decoding = {" in printed
    assert [json.loads(line)["tag"] for line in Path("test.jsonl").read_text().splitlines()] == [
        tag for tag, _, _ in utterances[3:5]
    ]
    assert re.search(r"^talk\.wav\t", printed, re.MULTILINE) and Path("talk.srt").exists()


@pytest.mark.slow
def test_the_an4_recipe_learns(corpus, capsys):
    recipe = [str(ROOT / "network_defs/an4.py"), "++corpus", corpus]
    assert train_main([*recipe, "++num_epochs", "6", "++warmup_steps", "2", "++batch_seconds", "20"]) == 0
    first, *_, last = map(float, re.findall(r"train_score ([\d.]+)", capsys.readouterr().out))
    assert last < first / 3
    assert main(["search", *recipe, "--dataset", "corpus/tset", "-o", "found.jsonl"]) == 2
    assert "no dataset, file or folder 'corpus/tset'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_streaming_guide_runs_from_training_to_a_pipe(corpus, utterances, capsys):
    (commands,) = (block for block in blocks("docs/streaming.md", "sh") if "an4_transducer" in block)
    Path(corpus).rename("an4")
    recipe = (ROOT / "network_defs/an4_transducer.py").read_text()
    Path("short.py").write_text(f"{recipe}\nnum_epochs, warmup_steps, batch_seconds = 3, 2, 20\n")
    run_commands(commands.replace("network_defs/an4_transducer.py", "short.py"))
    printed = capsys.readouterr().out
    assert "Latency of 'output': a look-ahead of 362.5 ms" in printed
    first, *_, last = map(float, re.findall(r"train_score ([\d.]+)", printed))
    assert last < first / 2
    assert main(["transcribe", "step.onnx", "--stream", "--no-reset", str(utterances[3][1])]) == 0
    offline = json.loads(Path("test.jsonl").read_text().splitlines()[0])["hypotheses"][0]["text"]
    assert capsys.readouterr().out.split() == offline.split()


def test_the_librispeech_recipe_has_its_size(utterances, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, part in enumerate(["train-clean-100", "train-clean-360", "train-other-500", "dev-other"]):
        (folder := Path("LibriSpeech", part, str(number), "1")).mkdir(parents=True)
        own = {f"{number}-1-{index}": one for index, one in enumerate(utterances[number::4])}
        (folder / f"{number}-1.trans.txt").write_text("".join(f"{tag} {one[2]}\n" for tag, one in own.items()))
        for tag, (_, file, _) in own.items():
            shutil.copy(file, folder / f"{tag}.flac")
    config = load_config(ROOT / "network_defs/librispeech.py", {"pieces": "35"})
    assert config.warnings == () and config.plan.params["ctc/W"] == (256, 36)
    assert {"encoder/block12/ff1_hidden/W", "decoder/rec/blocks/block6/cross_key/W"} <= config.plan.params.keys()


def test_an4_is_split_by_speaker(tmp_path):
    names = {"train": [f"an{n}-{speaker}-b" for speaker in ("mzz", "faa") for n in range(100)], "test": ["an1-fcc-b"]}
    (tmp_path / "etc").mkdir()
    for part, own in names.items():
        (tmp_path / f"etc/an4_{part}.fileids").write_text("".join(f"x/{name}\n" for name in own))
        (tmp_path / f"etc/an4_{part}.transcription").write_text("".join(f"<s> GO ON </s> ({name})\n" for name in own))
    prepare(tmp_path)
    speakers = {
        name: set(re.findall(r"^\w+", (tmp_path / name / "text").read_text(), re.M)) for name in ("train", "dev")
    }
    assert speakers == {"train": {"mzz"}, "dev": {"faa"}}
    assert (tmp_path / "test/text").read_text() == "fcc-an1-b GO ON\n"
    assert (tmp_path / "test/wav.scp").read_text() == "fcc-an1-b ../wav/x/an1-fcc-b.wav\n"
