"""The decoding options: as a setting, as flags, and in Python."""

import ast
import contextlib
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.decoding import language_models as lms
from tests.decoding.test_joint import CTC, ctc_score
from tests.loops.decoders import decoder
from tflayers import Error
from tflayers.cli.main import main
from tflayers.config.settings.decoding import DecodingOptions, flag
from tflayers.decoding.search import Search
from tflayers.inference.tuning import best_trial

LABELS = ["</s>", "a", "b", " "]
EXTERN_DATA = {
    "data": {"dim": 3},
    "classes": {"vocab": {"class": "CharacterTargets", "labels": LABELS, "unknown_label": None, "seq_postfix": [0]}},
}
TEXTS = ["a b", "ab", "b a a", "ba"]
SEQS = [{"data": np.random.default_rng(row).normal(size=(8, 3)), "classes": text} for row, text in enumerate(TEXTS)]
INPUTS = [{"data": seq["data"]} for seq in SEQS]
SETTINGS = {
    "behavior_version": 24,
    "network": decoder(max_seq_len=4) | {"ctc": CTC},
    "extern_data": EXTERN_DATA,
    "train": SEQS,
    "dev": SEQS,
    "eval_datasets": {"test": SEQS[:2]},
    "load": "acoustic/weights",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("fusion")):
        Path("config.py").write_text(f"from {__name__} import SETTINGS\nglobals().update(SETTINGS)\n")
        lms.saved(SETTINGS | {"load": None}, "acoustic")
        for name, text in {"lm": "\n".join(TEXTS), "words": "a\nab", "boost": "b a"}.items():
            Path(f"{name}.txt").write_text(text)
        assert main(["lm", "lm.txt", "-o", "lm.arpa"]) == 0
    return folder


@pytest.fixture(scope="module")
def neural(folder):
    with contextlib.chdir(folder):
        return lms.saved(lms.MODELS["lstm"], "neural")


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def searched(*arguments, config="config.py"):
    assert main(["search", config, "-o", "found", "--nbest", "9", *map(str, arguments)]) == 0
    return [json.loads(line)["hypotheses"] for line in Path("found").read_text().splitlines()]


ALL = {
    "beam": 60,
    "lm": "lm.arpa",
    "lm_weight": 0.3,
    "unknown_penalty": 0.2,
    "word_bonus": 3,
    "boost": "boost.txt",
    "boost_weight": 0.5,
    "ctc_weight": 0.4,
}


def flags(options):
    return [word for name, value in options.items() for word in (flag(name), value)]


def as_json(beams):
    return [[(one.labels, pytest.approx(one.score, abs=1e-5)) for one in beam[:9]] for beam in beams]


def as_pairs(beams):
    return [[(one["labels"], one["score"]) for one in beam] for beam in beams]


@pytest.fixture(scope="module")
def net(folder):
    with contextlib.chdir(folder):
        return tflayers.load("config.py")


def test_each_option_changes_the_search_as_a_setting_and_as_a_flag(net):
    options = ALL | {"lm_units": "words"}
    found, usual = searched(*flags(options)), net.search(INPUTS, decoding=options)
    assert as_pairs(found) == as_json(usual)
    assert found == searched(
        "++decoding", options | {"lm_weight": 9, "words": "words.txt"}, "--lm-weight", 0.3, "--words", "none"
    )
    weights = {"model": 0.6, "ctc": 0.4, "lm": 0.3, "words": 3, "unknown_letters": 0.2, "boosted_words": 0.5}
    for one in found[0]:
        assert one["score"] == pytest.approx(sum(weight * one["scores"][name] for name, weight in weights.items()))
    others = {"beam": 1, "lm": None, "words": "words.txt", "boost": "words.txt"}
    for name, value in ({name: 0.1 for name, value in ALL.items() if not isinstance(value, str)} | others).items():
        changed = ALL | {name: value} | ({"lm_weight": None, "unknown_penalty": None} if name == "lm" else {})
        assert net.search(INPUTS, decoding=changed) != usual, name
    assert net.search(INPUTS, decoding={"lm": "lm.arpa", "lm_units": "labels"}) != net.search(
        INPUTS, decoding={"lm": "lm.arpa"}
    )


@pytest.mark.parametrize("ctc_weight", [0, 0.4])
def test_a_wide_beam_with_a_neural_model_equals_exhaustive_search(net, neural, ctc_weight):
    seq, decoding = INPUTS[0], {"beam": 200, "lm": "neural", "lm_weight": 0.7}
    (found,) = net.search([seq], decoding=decoding | {"ctc_weight": ctc_weight})
    texts, expected = [text for length in range(4) for text in itertools.product((1, 2, 3), repeat=length)], {}
    forced = net.run([seq | {"classes": [*text, 0]} for text in texts], ["decoder/prob", "ctc"])
    own = [[lms.LABELS.index(LABELS[label]) for label in (*text, 0)] for text in texts]
    predicted = neural.run([{"delayed": [lms.START, *labels[:-1]]} for labels in own])
    for text, result, labels, lm in zip(texts, forced, own, predicted, strict=True):
        steps = range(len(labels))
        ctc = np.logaddexp(*(ctc_score(np.log(result["ctc"]), one, 4) for one in (text, (*text, 0))))
        scores = np.log(result["decoder/prob"][steps, [*text, 0]]).sum(), ctc, np.log(lm["output"][steps, labels]).sum()
        expected[text] = np.dot(scores, [1 - ctc_weight, ctc_weight, 0.7]) / len(steps)
    assert {tuple(one.labels): one.score for one in found if not one.cut_off} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("lm", ["lm.arpa", "neural"])
def test_a_model_folder_takes_its_setting_and_files_along(neural, lm, tmp_path):
    options = {"lm": lm, "words": "words.txt", "ctc_weight": 0.4}
    Path("tuned.py").write_text(Path("config.py").read_text() + f"decoding = {options}")
    net = tflayers.load("tuned.py")
    expected = net.search(INPUTS, "ctc")
    assert len(expected[0][0].scores) == 3
    for _ in range(2):  # the second replaces the first
        net.save(tmp_path / "saved")
    with contextlib.chdir(tmp_path):
        assert tflayers.load(Path("saved").rename("moved")).search(INPUTS, "ctc") == expected


def test_tuning_finds_the_fewest_errors_on_dev_and_encodes_it_once(capsys, monkeypatch):
    sizes, encode = [], Search.encode
    monkeypatch.setattr(Search, "encode", lambda *given: sizes.append(given[2].size) or encode(*given))
    found = searched("--tune", "--layer", "ctc", "--lm", "lm.arpa", "--unknown-penalty", 1, "--dataset", "test")
    assert sizes == [len(SEQS), len(found)] == [4, 2]
    lines = capsys.readouterr().out.splitlines()
    assert "lm_weight  word_bonus  word errors on dev  label errors" in lines
    table = {
        tuple(map(float, line.split()[:2])): int(line.split()[2]) for line in lines if re.match(r" +[\d.]+ ", line)
    }
    kept = ast.literal_eval(next(line for line in lines if line.startswith("decoding = ")).partition(" = ")[2])
    assert (kept["lm"], kept["unknown_penalty"]) == ("lm.arpa", 1)
    assert table[kept["lm_weight"], kept["word_bonus"]] == min(table.values()) < table[0, 0]
    assert searched("--layer", "ctc", "++decoding", kept, "--dataset", "test") == found
    searched("--layer", "ctc", "++decoding", kept)
    assert f"word error rate {min(table.values()) / 7:.2%}" in capsys.readouterr().out


def test_tuning_gives_the_same_if_the_encodings_do_not_fit(capsys, monkeypatch):
    monkeypatch.setattr("tflayers.reporting.display._SECONDS_BETWEEN_LINES", 1e9)
    first = searched("--tune"), capsys.readouterr().out
    assert "decoding = {'ctc_weight': " in first[1]
    monkeypatch.setattr("tflayers.inference.tuning._KEPT_BYTES", 0)
    assert (searched("--tune"), capsys.readouterr().out) == first


def test_a_file_that_has_changed_is_read_again(net):
    for word, labels in {"a": {1, 3}, "bb": {2, 3}}.items():
        Path("changing.txt").write_text(word)
        (found,) = net.search(INPUTS[:1], "ctc", decoding={"words": "changing.txt"})
        assert {label for one in found for label in one.labels} - {0} == labels


def test_a_tie_goes_to_the_middle_or_to_no_bonus():
    errors = [(3, 1), (2, 5), (2, 5), (2, 5), (2, 6)]
    for name, expected in {"lm_weight": 1, "word_bonus": 0}.items():
        assert best_trial([{name: value} for value in range(-1, 4)], errors, name) == {name: expected}


def test_a_change_replaces_only_what_it_names():
    options = DecodingOptions(lm="a.arpa", lm_weight=0.2, lm_units="words", word_bonus=1)
    assert options.overridden({"lm": "b.arpa"}).given() == {"lm": "b.arpa", "lm_weight": 0.2, "word_bonus": 1}
    assert options.overridden({"lm": None}).given() == {"word_bonus": 1}
    with pytest.raises(Error, match=r"--lm-weight .* does nothing without --lm"):
        options.overridden({"lm": None, "lm_weight": 1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--lm-weight 1", "--lm-weight (the decoding option 'lm_weight') does nothing without --lm"),
        ("--boost-weight 1", "does nothing without --boost"),
        ("--ctc-weight 2", "'--ctc-weight' must be a number from 0 to 1"),
        ("--word-bonus nan", "'--word-bonus' must be a finite number"),
        ("--ctc-weight 0.5 --layer ctc", "'ctc' is CTC alone"),
        ("--words nowhere", "--words (the decoding option 'words'): there is no file nowhere"),
        ("--lm config.py", "the language model config.py: it is no language model, because it predicts 'classes' from"),
        ("--tune --layer ctc", "--tune has no weight to choose"),
        ("--tune --ctc-weight 0.2", "--tune has no weight to choose"),
        ("--tune ++dev None --dataset test", "on the dataset 'dev', and config.py has none"),
        ("--tune --dataset tset", "Did you mean 'test'?"),
        ("--lm config.py --unknown-penalty 1", "is for an ARPA file"),
        ("++decoding {'lm_wieght':1}", "Did you mean 'lm_weight'?"),
    ],
)
def test_what_cannot_apply_is_refused_before_a_network_loads(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("tflayers.runtime.network.CompiledNetwork.__init__", None)
    assert main(["search", "config.py", "-o", "found", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
