import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.training.records import config_of
from tflayers import Error
from tflayers.lazy import tf
from tflayers.reporting import display
from tflayers.reporting.logs import LogRecord, RunLog, read_log

LOG = "out/net.log.jsonl"
SAMPLE = Path(__file__).parents[1] / "samples" / "logs" / "v1.log.jsonl"
pytestmark = pytest.mark.usefixtures("experiment")


def events(folder):
    files = sorted(map(str, Path(folder).glob("events.out.tfevents.*")))
    return [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(files)]


def test_a_resumed_run_replaces_the_steps_that_it_repeats():
    with RunLog(config_of()) as log:
        log.step(1, 1, {"score": np.float32(0.5)})
        log.epoch(1, 1, {"dev_score": math.nan})
        log.step(2, 2, {"score": 9})
        log.step(2, 3, {"score": 9})
    with open(LOG, "a") as file:
        file.write('{"format_version": 1, "ki')
    with RunLog(config_of()) as log:
        log.step(2, 2, {"score": 0.25})
    lines = [json.loads(line) for line in Path(LOG).read_text().splitlines()]
    assert [(line["kind"], line["step"], line["values"]) for line in lines] == [
        ("step", 1, {"score": 0.5}),
        ("epoch", 1, {"dev_score": None}),
        ("step", 2, {"score": 0.25}),
    ]
    *_, restart, last = written = events("out/net.tensorboard")
    assert (restart.step, restart.session_log.status) == (2, tf.compat.v1.SessionLog.START)
    assert [(one.tag, one.simple_value) for one in last.summary.value] == [("step/score", 0.25)]
    assert written[3].summary.value[0].tag == "epoch/dev_score"


def test_version_1_is_read_and_a_newer_one_is_refused():
    Path("out").mkdir()
    shutil.copy(SAMPLE, LOG)
    assert list(read_log(LOG)) == [LogRecord(1, False, 1, {"score": 1.5}), LogRecord(1, True, 1, {"dev_score": None})]
    Path(LOG).write_text('{"format_version": 2}\n')
    with pytest.raises(Error, match="format version 2"):
        RunLog(config_of())


def test_a_log_that_cannot_be_written_costs_one_warning(capsys):
    with RunLog(config_of(tf_log_dir="config.py/events")) as log:
        log.step(1, 1, {"score": 1})
        log.step(1, 2, {"score": 1})
    assert capsys.readouterr().err.count("cannot be written") == 1
    assert len(list(read_log(LOG))) == 2


def test_remaining_time_follows_the_pace_since_the_first_report(monkeypatch):
    now, stream = [0.0], io.StringIO()
    monkeypatch.setattr(display.time, "monotonic", lambda: now[0])
    with display.logging_to(["logs/run.log"]), display.Display(stream).fractions("epoch 2") as report:
        for now[0], fraction in ((5, 0.5), (6, 0.51), (65, 0.6), (100, None)):
            report(fraction, "score 1")
    expected = "epoch 2: 60%, 0:01:05 elapsed, 0:04:00 remaining, score 1\nepoch 2: 0:01:40 elapsed, score 1\n"
    assert stream.getvalue() == Path("logs/run.log").read_text() == expected


def test_a_run_that_only_scores_its_last_epoch_keeps_that_epochs_steps_in_tensorboard():
    with RunLog(config_of()) as log:
        log.epoch(1, 7, {"dev_score": 1})
    _, restart, scores = events("out/net.tensorboard")
    assert (restart.step, scores.step) == (8, 7)
