"""The decoding options: as a setting, as flags, and in Python."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.decoding.test_joint import CTC
from tests.loops.decoders import decoder
from tflayers import Error
from tflayers.cli.main import main
from tflayers.config.settings.decoding import DecodingOptions, flag

LABELS = ["</s>", "a", "b", " "]
EXTERN_DATA = {
    "data": {"dim": 3},
    "classes": {"vocab": {"class": "CharacterTargets", "labels": LABELS, "unknown_label": None, "seq_postfix": [0]}},
}
TEXTS = ["a b", "ab", "b a a", "ba"]
SEQS = [{"data": np.random.default_rng(row).normal(size=(8, 3)), "classes": text} for row, text in enumerate(TEXTS)]
SETTINGS = {
    "behavior_version": 24,
    "network": decoder() | {"ctc": CTC},
    "extern_data": EXTERN_DATA,
    "train": SEQS,
    "dev": SEQS,
    "eval_datasets": {"test": SEQS[:2]},
    "model": "run/net",
    "num_epochs": 1,
    "learning_rate": 0.01,
    "tf_log_dir": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("fusion")):
        Path("config.py").write_text(f"from {__name__} import SETTINGS\nglobals().update(SETTINGS)\n")
        tflayers.train("config.py")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def searched(*arguments, config="config.py"):
    assert main(["search", config, "-o", "found", "--nbest", "9", *map(str, arguments)]) == 0
    return [json.loads(line)["hypotheses"] for line in Path("found").read_text().splitlines()]


def test_each_option_changes_the_search_as_a_setting_and_as_a_flag():
    options = {"beam": 2, "ctc_weight": 0.4}
    found = searched("++decoding", options)
    assert found == searched(*(word for name, value in options.items() for word in (flag(name), value)))
    for one in found[0]:
        assert one["score"] == pytest.approx(0.6 * one["scores"]["model"] + 0.4 * one["scores"]["ctc"])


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
        ("--lm config.py --unknown-penalty 1", "is for an ARPA file"),
        ("++decoding {'lm_wieght':1}", "Did you mean 'lm_weight'?"),
    ],
)
def test_what_cannot_apply_is_refused_before_a_network_loads(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("tflayers.runtime.network.CompiledNetwork.__init__", None)
    assert main(["search", "config.py", "-o", "found", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
