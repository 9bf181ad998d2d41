import os
from pathlib import Path

import pytest

from tests.training.records import config_of, history_with, touch_checkpoint
from tflayers.checkpoints.cleanup import remove_old_checkpoints
from tflayers.checkpoints.history import History

pytestmark = pytest.mark.usefixtures("experiment")
NOTHING = {"keep_last_n": 0, "keep_best_n": 0, "keep": []}


def kept(scores, cleanup, **settings):
    config = config_of(cleanup_old_models=cleanup, **settings)
    remove_old_checkpoints(config, history := history_with(config, scores))
    assert history.epochs == History.of(config).epochs
    assert len(History.of(config).scores) == len(scores)
    return history.epochs


# What RETURNN 1.20261022 kept.
@pytest.mark.parametrize(
    ("last", "epochs"), [(24, [5, 10, 20, 23, 24]), (90, [10, 20, 40, 80, 89, 90]), (126, [20, 40, 80, 125, 126])]
)
def test_milestones_get_sparser(last, epochs):
    assert kept([{"dev_score": -epoch} for epoch in range(last)], {"keep_best_n": 1}) == epochs


def test_epoch_by_epoch_the_same_ones_stay():
    config = config_of(cleanup_old_models={"keep_best_n": 1})
    for epoch in range(1, 165):
        (history := History.of(config)).record(epoch, {"dev_score": -epoch})
        touch_checkpoint(history.checkpoint(epoch))
        remove_old_checkpoints(config, history := History.of(config))
        if epoch == 24:
            assert history.epochs == [5, 10, 20, 23, 24]
    assert history.epochs == [20, 40, 80, 160, 163, 164]


def test_an_epoch_without_a_score_stays():
    scores = [{}, {"train_score": 1}, {"dev_score": 3}, {"dev_score": float("nan")}, {"dev_score": 2}, {"dev_score": 1}]
    assert kept(scores, NOTHING) == [1, 2, 6]


def test_the_best_by_every_score_stay_and_of_equals_both_ends():
    scores = [
        {"train_score": train, "dev_score": dev} for train, dev in ((5, 1), (5, 1), (5, 1), (0, 2), (5, 2), (5, 2))
    ]
    assert kept(scores, NOTHING | {"keep_best_n": 1}) == [1, 3, 4, 6]


@pytest.mark.parametrize(
    ("cleanup", "epochs"),
    [
        (False, [1, 2, 3, 4, 5, 6, 7]),
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        (NOTHING, [3, 7]),
        (NOTHING | {"keep_best_n": 1}, [3, 5, 7]),
        (NOTHING | {"keep_last_n": 3, "keep": {1, 99}}, [1, 3, 5, 6, 7]),
        (NOTHING | {"keep": range(2, 9, 2)}, [2, 3, 4, 6, 7]),
    ],
)
def test_the_last_and_the_best_always_stay(cleanup, epochs):
    scores = [{"dev_score": abs(epoch - 3), "dev_error": abs(epoch - 5)} for epoch in range(1, 8)]
    assert kept(scores, cleanup) == epochs


def test_only_this_models_checkpoints_go():
    others = [
        "net.001.hdf",
        "net.001.index.bak",
        "net.0010.index",
        "net.avg.index",
        "net2.001.index",
        "my.net.001.index",
    ]
    Path("out").mkdir()
    for name in [*others, "net.001.meta"]:
        Path("out", name).touch()
    sources = {"preload_from_files": {"a": {"filename": "out/net.002"}}}
    assert kept([{"dev_score": -epoch} for epoch in range(4)], NOTHING, **sources) == [2, 4]
    assert sorted(name for name in os.listdir("out") if ".001" in name or "avg" in name) == sorted(others)


def test_a_checkpoint_that_was_only_loaded_stays():
    touch_checkpoint("other/net.005")
    config = config_of(cleanup_old_models=NOTHING, load="other/net.005.index")
    history = History.of(config)
    assert (history.last_epoch, history.checkpoint(5)) == (5, "other/net.005")
    history.epochs.append(6)
    assert remove_old_checkpoints(config, history) == []
