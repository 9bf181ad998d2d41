import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.training.records import config_of, history_with, touch_checkpoint
from tflayers import Error
from tflayers.checkpoints.history import History
from tflayers.checkpoints.learning_rate_file import (
    EpochEntry,
    format_learning_rates,
    parse_learning_rates,
    read_learning_rate_file,
)

TEXT = """{
1: EpochData(learningRate=np.float64(0.01), error={
':meta:device': 'GPU “0”',
':meta:effective_learning_rate': np.float32(0.01),
':meta:shape': (1, [2, None]),
'dev_error_ctc': nan,
'dev_score_ctc': -inf,
'dev_score_output': numpy.float32(1.5),
'train_score_output': float('inf'),
}),
2: EpochData(learning_rate=5e-3, error={'dev_score_output': array(1.25, dtype=float32), 'train_score_output': 2}),
3: EpochData(0.002, 1.75),  # as the oldest versions wrote it
9: EpochData(learningRate=0.001, error={}),
}
"""
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
ENTRIES = st.builds(
    lambda rate, scores, notes: EpochEntry(rate, dict(sorted((scores | notes).items()))),
    st.none() | st.floats(0, 1e30),
    st.dictionaries(st.text(), st.floats(), max_size=3),
    st.dictionaries(st.text().map(":meta:".__add__), PLAIN, max_size=2),
)


def test_values_are_read_as_python_would():
    entries = parse_learning_rates(TEXT)
    assert [entry.rate for entry in entries.values()] == [0.01, 0.005, 0.002, 0.001]
    assert entries[1].scores == pytest.approx(
        {
            "dev_error_ctc": math.nan,
            "dev_score_ctc": -math.inf,
            "dev_score_output": 1.5,
            "train_score_output": math.inf,
        },
        nan_ok=True,
    )
    assert (entries[2].scores["dev_score_output"], entries[3].scores) == (1.25, {"dev_score": 1.75})


@given(st.dictionaries(st.integers(1, 10**6), ENTRIES, max_size=3))
def test_what_is_written_is_read_again_and_is_what_returnn_evaluates(entries):
    text, expected = format_learning_rates(entries), repr(dict(sorted(entries.items())))
    assert repr(parse_learning_rates(text)) == expected
    names = {"nan": math.nan, "inf": math.inf, "EpochData": lambda learningRate, error: EpochEntry(learningRate, error)}
    assert repr(eval(text, names)) == expected


@pytest.mark.filterwarnings("error")
@given(st.integers(0, len(TEXT)), st.integers(0, 30), st.text("{}[](),:'-.=*#\\\n\0 019eanf", max_size=5))
def test_damage_is_an_error_or_harmless(start, cut, inserted):
    try:
        entries = parse_learning_rates(TEXT[:start] + inserted + TEXT[start + cut :])
    except Error:
        return
    assert format_learning_rates(parse_learning_rates(format_learning_rates(entries))) == format_learning_rates(entries)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{1: EpochData(learningRate=open('made', 'w'), error={})}", "line 1, column .*never run"),
        ("{1: EpochData(learningRate=9**9**9, error={})}", "expected a plain value"),
        (TEXT[:200], r"line \d+: it is damaged or cut off"),
        ("{1: EpochData(learningRate=0,01, error={})}", "line 1: it is damaged"),
        ("{1: EpochData(0.1, {'dev_score': '1,5'})}", "'dev_score' must be a number"),
        ("{1: EpochData(-1, {})}", "the learning rate must be a number from 0"),
        ("{1: EpochData(1, {}),\n1: EpochData(2, {})}", "line 2: epoch 1 is there twice"),
        ("{1: EpochData(" + "-" * 100_000 + "1)}", "nested too deeply"),
        ('{"1": {"learningRate": 0.1}}', "expected an epoch's number"),
        ("[1, 2]", "it must be one dict"),
    ],
    ids=range(10),
)
def test_what_is_refused(experiment, text, message):
    Path("rates").write_text(text, encoding="utf-8")
    with pytest.raises(Error, match=f"the learning_rate_file rates: .*{message}"):
        read_learning_rate_file("rates")
    assert not Path("made").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(experiment, encoding):
    Path("rates").write_bytes(f"# edited\n\n  {TEXT.strip()}".replace("\n", "\r\n").encode(encoding))
    assert repr(read_learning_rate_file("rates")) == repr(parse_learning_rates(TEXT))


def test_adding_an_epoch_loses_nothing(experiment):
    Path("rates").write_text(TEXT, encoding="utf-8")
    touch_checkpoint("out/net.pretrain.001")
    touch_checkpoint("out/net.003")
    history = History.of(config_of(learning_rate_file="rates"))
    assert (history.epochs, history.checkpoint(1)) == ([1, 3], "out/net.pretrain.001")
    scores = {"dev_score": 3.0, "dev_score_ctc": math.nan, "dev_score_output": 1.0, "dev_infeasible": 2}
    history.record(4, {"learning_rate": 0.25, **scores})
    history.save_learning_rate_file()
    written = read_learning_rate_file("rates")
    assert repr(written.pop(4)) == repr(EpochEntry(0.25, {"dev_score_ctc": math.nan, "dev_score_output": 1.0}))
    assert format_learning_rates(written) == format_learning_rates(parse_learning_rates(TEXT))


def test_an_epoch_that_is_trained_again_replaces_its_entry(experiment):
    Path("rates").write_text("{1: EpochData(0.5, {'train_score': 9.0, 'dev_score': 0.1, ':meta:old': 1})}")
    history = history_with(config_of(learning_rate_file="rates"), [{"learning_rate": 1.0, "train_score": 2.0}])
    assert history.scores == {1: {"learning_rate": 1.0, "train_score": 2.0}}
    history.save_learning_rate_file()
    assert read_learning_rate_file("rates") == {1: EpochEntry(1.0, {"train_score": 2.0})}


def test_the_best_epoch_is_on_disk_and_compared_by_a_score_that_all_have(experiment):
    entries = {epoch: EpochEntry(1.0, {"dev_score_ctc": 9.0, "dev_score_output": float(epoch)}) for epoch in (1, 2, 3)}
    Path("rates").write_text(format_learning_rates(entries))
    for epoch in (2, 3, 4):
        touch_checkpoint(f"out/net.00{epoch}")
    history = History.of(config_of(learning_rate_file="rates"))
    history.record(4, {"dev_score": 11.5, "dev_score_ctc": 9.0, "dev_score_output": 2.5})
    assert history.best_epochs() == [2, 4, 3]
