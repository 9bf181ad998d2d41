"""One definition of a transducer gives words through every command, offline and in a stream."""

import json

import numpy as np
import pytest

import tflayers
from tests.inference.transcription import tones
from tests.inference.transcription.tones import LETTER, spoken, write_model, write_wav
from tests.streaming.test_words import heard
from tflayers.cli.main import main

CONFIG = (
    tones.CONFIG.replace('"norm_std_dev"', '"peak_normalization": False, "norm_std_dev"')
    + """
network = {"pool": network["pool"], "output": {"class": "transducer", "from": "pool", "target": "classes"}}
network["output"] |= {"predictor": 1, "predictor_dim": 4, "joiner_dim": 4, "activation": "relu"}
"""
)
TEXT = "ab cab.. b aca"


def params():
    """The joiner hears a tone's letter, unless that is the last label."""
    eye = np.eye(4, dtype=np.float32)
    return {
        "output/encoder_projection/W": tones.tone_params()["logits/W"][:, :4],
        "output/embedding/W": eye,
        "output/predictor/conv/W": eye[None],
        "output/predictor_projection/W": -100 * eye,
        "output/logits/W": np.eye(4, 5, dtype=np.float32),
        "output/logits/b": np.array([-3, -3, -3, -3, 0], np.float32),
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transducer")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_model(folder, CONFIG, params())
        write_wav("talk.wav", spoken(TEXT))
        assert main(["export", "config.py", "-o", "whole.onnx"]) == 0
        for name in ("step.onnx", "step.pb"):
            assert main(["export", "config.py", "--streaming", "--search", "-o", name]) == 0
    return folder


@pytest.fixture(autouse=True)
def folder(exported, monkeypatch):
    monkeypatch.chdir(exported)
    return exported


@pytest.mark.parametrize("model", ["config.py", "whole.onnx", "step.onnx"])
def test_words_have_their_times(model, capsys):
    assert main(["transcribe", model, "talk.wav", "--format", "ctm"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[4] for row in rows] == ["ab", "cab", "b", "aca"]
    assert [float(row[2]) for row in rows] == pytest.approx([0, 3 * LETTER, 7 * LETTER + 2, 9 * LETTER + 2], abs=0.06)


@pytest.mark.parametrize("model", ["config.py", "step.onnx", "step.pb"])
def test_every_chunk_size_gives_the_same_words(model):
    loaded = tflayers.load(model)
    whole, *others = (heard(loaded.stream_words(), spoken(TEXT), sizes) for sizes in ([10**6], [80], [1, 0, 999]))
    assert [word.text for word in whole] == ["ab", "cab", "b", "aca"]
    for words in others:
        assert [(word.text, word.start) for word in words] == [(word.text, word.start) for word in whole]


def test_a_word_list_a_language_model_and_boosting_guide_the_search(folder, capsys):
    write_wav("one.wav", spoken("ab"))
    (folder / "words.txt").write_text("a\nca\n")
    (folder / "text.txt").write_text("a\n" * 20 + "cc\n")
    assert main(["lm", "text.txt", "-o", "lm.arpa"]) == 0
    (folder / "boost.txt").write_text("abc\n")
    capsys.readouterr()
    for flags, wanted in [
        ([], "ab"),
        (["--words", "words.txt"], "a"),
        (["--lm", "lm.arpa", "--lm-weight", "30"], "a"),
        (["--boost", "boost.txt", "--boost-weight", "20"], "abc"),
    ]:
        assert main(["transcribe", "config.py", "one.wav", *flags]) == 0
        assert set(capsys.readouterr().out.split()[1:]) == {wanted}, flags


def test_search_and_eval_count_the_same_word_errors(folder, capsys):
    assert main(["search", "config.py", "-o", "found.jsonl"]) == 0
    texts = [json.loads(line)["hypotheses"][0]["text"] for line in (folder / "found.jsonl").read_text().splitlines()]
    assert sorted(texts) == ["ab ca", "b a c", "c"]
    capsys.readouterr()
    assert main(["eval", "config.py", "--search", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dev_word_error"] == pytest.approx(4 / 6)


def test_check_gives_the_latency(capsys):
    assert main(["check", "config.py"]) == 0
    printed = capsys.readouterr().out
    assert "'output' can stream with its search." in printed
    assert "Latency of 'output': a look-ahead of 22.5 ms, with a frame every 20 ms." in printed


@pytest.mark.parametrize("sizes", [[10**6], [80], [3001]])
def test_the_predictor_starts_afresh_after_a_pause_whatever_the_chunks(sizes):
    """This model never repeats its last label."""
    model, samples = tflayers.load("step.onnx"), spoken("ab..b..ba")
    assert [word.text for word in heard(model.stream_words(), samples, sizes)] == ["ab", "b", "ba"]
    assert [word.text for word in heard(model.stream_words(reset=False), samples, sizes)] == ["ab", "a"]
