"""Forwarding, search, scoring and alignment with a network that passes its input on as CTC scores."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tflayers.api.network import load_selected
from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.config.loading import config_from_settings
from tflayers.datasets import ForwardCallback, HDFDataset
from tflayers.decoding.alignment import best_path
from tflayers.decoding.search import make_search
from tflayers.errors import Error
from tflayers.inference.align import align_to_hdf
from tflayers.inference.forward import forward_to_callback, forward_to_hdf
from tflayers.inference.outputs import main_output
from tflayers.inference.search import search_to_file
from tflayers.reporting.display import Display
from tflayers.training.validation import ScoreAccumulator, score_dataset, scoring_loader

CTC = {"class": "activation", "activation": "softmax", "from": "data", "loss": "ctc", "target": "classes"}
SEQS = {"long": ([0, 0, 2, 1], "unit"), "short": ([1], "it it"), "other": ([1, 2, 1], "it it")}


def source():
    for number, (tag, (frames, text)) in enumerate(SEQS.items(), start=1):
        classes = [0, 1] if text == "unit" else text
        yield {"seq_tag": tag, "data": 9 * np.eye(3)[frames], "classes": classes, "complete_frac": number / 3}


def config_of(network=None, **settings):
    extern_data = {"data": {"dim": 3}, "classes": {"vocab": {"labels": ["un@@", "it"]}}}
    return config_from_settings(
        {"network": network or {"ctc": CTC}, "extern_data": extern_data, "dev": source, "max_seqs": 2, **settings}
    )


@pytest.fixture
def display(monkeypatch):
    monkeypatch.setattr("tflayers.reporting.display._SECONDS_BETWEEN_LINES", 0)
    return Display()


def test_a_stream_is_searched_and_scored_with_progress(tmp_path, display, capsys):
    config = config_of()
    counts = search_to_file(
        SelectedCheckpoint(config, None, None),
        "dev",
        make_search(config.search_plan, "ctc"),
        str(tmp_path / "out"),
        1,
        display,
    )
    lines = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [(line["tag"], line["hypotheses"][0]["text"]) for line in lines] == [
        ("long", "unit"),
        ("short", "it"),
        ("other", "it it"),
    ]
    assert (counts["word"].deletions, counts["word"].length) == (1, 5)
    assert score_dataset(load_network(config, None), scoring_loader(config, "dev"), display)["dev_infeasible"] == 1
    assert sum("67%" in line and "remaining" in line for line in capsys.readouterr().out.splitlines()) == 2


def test_the_only_output_is_forwarded_whatever_its_name(tmp_path, display):
    assert (
        forward_to_hdf(
            SelectedCheckpoint(config := config_of(), None, None),
            "dev",
            main_output(config),
            str(tmp_path / "out.hdf"),
            display,
        )
        == 3
    )
    assert [seq["data"].argmax(1).tolist() for seq in HDFDataset(tmp_path / "out.hdf")] == [f for f, _ in SEQS.values()]
    with pytest.raises(Error, match=r"no layer 'output'. Choose one of 'a', 'b' with --layer"):
        main_output(config_of({"a": CTC, "b": CTC}))


@pytest.mark.parametrize("form", ["class", "instance", "factory", "function"])
def test_the_forward_callback(form, display):
    calls = []

    class Mine(ForwardCallback):
        def init(self, *, model):
            calls.append(model.get_params())

        def process_seq(self, *, seq_tag, outputs):
            calls.append((seq_tag, list(outputs), outputs["b"].raw_tensor.shape, float(outputs["b"].max())))

        def finish(self):
            calls.append("finished")

    forms = {"class": Mine, "instance": Mine(), "factory": lambda: Mine()}
    callback = forms.get(form, lambda tag, arrays: Mine().process_seq(seq_tag=tag, outputs=arrays))
    network = {name: {"class": "copy", "from": "data", "is_output_layer": True} for name in "ab"}
    assert (
        forward_to_callback(
            SelectedCheckpoint(config_of(network, forward_callback=callback), None, None),
            "dev",
            None,
            display,
            load_selected,
        )
        == 3
    )
    each = [(tag, ["a", "b"], (len(frames), 3), 9) for tag, (frames, _) in SEQS.items()]
    assert calls == (each if form == "function" else [{}, *each, "finished"])


def test_a_failing_callback_names_the_sequence(display):
    with pytest.raises(Error, match="sequence 'long': 'forward_callback' failed with KeyError: 'output'"):
        forward_to_callback(
            SelectedCheckpoint(config_of(forward_callback=lambda tag, outputs: outputs["output"]), None, None),
            "dev",
            None,
            display,
            load_selected,
        )


def test_alignments_are_written_and_infeasible_targets_reported(tmp_path, display, capsys):
    assert (
        align_to_hdf(SelectedCheckpoint(config_of(), None, None), "dev", None, str(tmp_path / "out.hdf"), display) == 2
    )
    written = HDFDataset(tmp_path / "out.hdf")
    assert {written.tag(i): written[i]["data"].tolist() for i in (0, 1)} == {"long": [0, 0, 2, 1], "other": [1, 2, 1]}
    assert written.labels["data"] == ["un@@", "it", "<blank>"]
    assert written[0]["score"] == pytest.approx([-4 * math.log1p(2 * math.exp(-9))], rel=1e-4)
    assert "sequence 'short': left out, because its target is infeasible" in capsys.readouterr().err
    with pytest.raises(Error, match=r"several layers have the loss 'ctc'. Choose from 'a', 'b'"):
        align_to_hdf(SelectedCheckpoint(config_of({"a": CTC, "b": CTC}), None, None), "dev", None, "unwritten", display)


@given(st.integers(0, 5), st.lists(st.integers(0, 1), max_size=3), st.booleans(), st.integers(0, 99))
def test_the_best_path_is_the_best_of_all_paths(frames, labels, merge, seed):
    blank = seed % 3
    labels = [label + (label >= blank) for label in labels]

    def spelt(path):
        return [label for label in ([key for key, _ in itertools.groupby(path)] if merge else path) if label != blank]

    scores = np.random.default_rng(seed).normal(size=(frames, 3))
    paths = [path for path in itertools.product(range(3), repeat=frames) if spelt(path) == labels]
    expected = max(((sum(scores[t, c] for t, c in enumerate(path)), path) for path in paths), default=None)
    found = best_path(scores, np.array(labels, np.int32), blank, merge_repeated=merge)
    assert (found and (found[1], tuple(found[0]))) == (expected and (pytest.approx(expected[0]), expected[1]))


def test_tallies_are_joined_through_plain_data():
    (objective,) = config_of().plan.objectives
    tally, sums = (
        ScoreAccumulator([objective]),
        {"total": 6.0, "count": 2.0, "errors": 1.0, "error_count": 4.0, "infeasible": 1},
    )
    tally.add_state([sums])
    tally.add_state(json.loads(json.dumps(tally.state())))
    assert tally.results("dev") == {"dev_score": 3, "dev_error": 0.25, "dev_infeasible": 2}
