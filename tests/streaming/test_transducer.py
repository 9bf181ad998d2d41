"""One definition of a transducer gives words through every command, offline and in a stream."""

import json

import numpy as np
import pytest

import tflayers
from tests.inference.transcription import tones
from tests.inference.transcription.tones import LETTER, spoken, write_model, write_wav
from tests.streaming.test_words import heard
from tflayers.checkpoints.data_matching import data_of_config
from tflayers.cli.main import main
from tflayers.config.loading import load_config
from tflayers.export.exporter import Exporter, ExportOptions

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


@pytest.fixture(scope="module")
def from_config(exported):
    """Loaded once, so that the tests share its traces."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(exported)
        return tflayers.load("config.py")


@pytest.mark.parametrize("model", ["config.py", "whole.onnx", "step.onnx"])
def test_words_have_their_times(model, capsys):
    assert main(["transcribe", model, "talk.wav", "--format", "ctm"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[4] for row in rows] == ["ab", "cab", "b", "aca"]
    assert [float(row[2]) for row in rows] == pytest.approx([0, 3 * LETTER, 7 * LETTER + 2, 9 * LETTER + 2], abs=0.06)


@pytest.mark.parametrize("model", ["config.py", "step.onnx", "step.pb"])
def test_every_chunk_size_gives_the_same_words(model, from_config):
    loaded = from_config if model == "config.py" else tflayers.load(model)
    whole, *others = (heard(loaded.stream_words(), spoken(TEXT), sizes) for sizes in ([10**6], [80], [1, 0, 999]))
    assert [word.text for word in whole] == ["ab", "cab", "b", "aca"]
    for words in others:
        assert [(word.text, word.start) for word in words] == [(word.text, word.start) for word in whole]


def test_a_word_list_a_language_model_and_boosting_guide_the_search(folder, from_config):
    write_wav("one.wav", spoken("ab"))
    (folder / "words.txt").write_text("a\nca\n")
    (folder / "text.txt").write_text("a\n" * 20 + "cc\n")
    assert main(["lm", "text.txt", "-o", "lm.arpa"]) == 0
    (folder / "boost.txt").write_text("abc\n")
    for decoding, wanted in [
        ({}, "ab"),
        ({"words": "words.txt"}, "a"),
        ({"lm": "lm.arpa", "lm_weight": 30}, "a"),
        ({"boost": "boost.txt", "boost_weight": 20}, "abc"),
    ]:
        assert set(from_config.transcribe("one.wav", decoding=decoding).text.split()) == {wanted}, decoding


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


def test_a_step_needs_the_search(capsys):
    assert main(["export", "config.py", "--streaming", "-o", "lattice.onnx"]) == 2
    assert "streams only with its search. Give --search too" in capsys.readouterr().err


MODULES = """
import tflayers.frontend as rf
from tflayers import Dim, batch_dim

del network
time, places, features, classes = Dim(None), Dim(None), Dim(16), Dim(4)
extern_data = {"data": {"dims": [batch_dim, time, features]}}
extern_data["classes"] = {"dims": [batch_dim, places], "sparse_dim": classes}


def get_model(**_):
    return rf.Transducer(features, classes, predictor_dim=2, joiner_dim=2)


def train_step(*, model, extern_data, **_):
    labels = {"targets": extern_data["classes"], "targets_spatial_dim": places}
    model(extern_data["data"], spatial_dim=time, **labels).mark_as_loss("rnnt")
"""
FORWARD_STEP = """
def forward_step(*, model, extern_data, **_):
    model.joiner.encoder_projection(extern_data["data"]).mark_as_default_output()
"""


@pytest.mark.parametrize(("forward_step", "search", "searches"), [(0, False, True), (1, False, False), (1, True, True)])
def test_an_export_has_the_search_unless_the_model_has_outputs(folder, forward_step, search, searches):
    (folder / "modules.py").write_text(CONFIG + MODULES + FORWARD_STEP * forward_step)
    config = load_config("modules.py")
    assert Exporter(config, data_of_config(config), "modules.onnx", ExportOptions(search=search)).searches == searches


def test_check_says_whether_a_transducer_of_any_name_streams(folder, capsys):
    (folder / "modules.py").write_text(CONFIG + MODULES)
    assert main(["check", "modules.py"]) == 0
    assert "'rnnt' can stream with its search." in capsys.readouterr().out


@pytest.mark.parametrize("sizes", [[10**6], [80], [3001]])
def test_the_predictor_starts_afresh_after_a_pause_whatever_the_chunks(sizes):
    """This model never repeats its last label."""
    model, samples = tflayers.load("step.onnx"), spoken("ab..b..ba")
    assert [word.text for word in heard(model.stream_words(), samples, sizes)] == ["ab", "b", "ba"]
    assert [word.text for word in heard(model.stream_words(reset=False), samples, sizes)] == ["ab", "a"]
