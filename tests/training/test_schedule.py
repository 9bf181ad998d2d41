import math
from pathlib import Path

import numpy as np
import pytest

from tests.networks import classifier
from tests.training.records import config_of, history_with, touch_checkpoint
from tests.training.runs import scores
from tflayers import Error, NetworkWarning
from tflayers.checkpoints.history import History
from tflayers.checkpoints.score_names import measure_of, with_exp
from tflayers.cli.main import train_main
from tflayers.config.loading import load_config
from tflayers.lazy import tf
from tflayers.reporting.display import Display
from tflayers.training.chief import in_charge
from tflayers.training.resuming import EpochPosition
from tflayers.training.schedule import LearningRateSchedule

SCORES = [3.0, 2.5, 2.48, 2.2, 2.25, 2.1, 2.09, 2.0, 2.01, 1.995, 1.9, 1.93]
ERRORS = [0.5, 0.5, 0.4, 0.41, 0.35, 0.3, 0.3, 0.28, 0.29, 0.2, 0.19, 0.195]
NEWBOB = {"learning_rate_control": "newbob"}
MULTI = {"learning_rate_control": "newbob_multi_epoch", "newbob_multi_num_epochs": 3, "newbob_multi_update_interval": 1}
THRESHOLD, MEASURE = "newbob_relative_error_threshold", "learning_rate_control_error_measure"
HOLD, RELATIVE = "learning_rate_control_min_num_epochs_per_new_lr", "learning_rate_control_relative_error_relative_lr"

pytestmark = pytest.mark.usefixtures("experiment")


def rates(scores, **settings):
    config = config_of(**settings)
    schedule, result = LearningRateSchedule(config, history := History.of(config)), []
    for epoch, one in enumerate([*scores, {}], 1):
        result.append(schedule.lr_of_epoch(epoch))
        history.scores[epoch] = {"learning_rate": result[-1], **one}
    return result


def dev(*values):
    return [{"dev_score": value} for value in values]


# What RETURNN 1.20261022 chose on these scores, as 1 / rate.
@pytest.mark.parametrize(
    ("settings", "inverses"),
    [
        ({"learning_rates": {3: 0.5}, "min_learning_rate": 0.9}, "1 1 2 2 2 2 2 2 2 2 2 2 2"),
        (NEWBOB, "1 1 1 2 2 4 4 8 8 16 32 32 64"),
        ({"learning_rate_control": "newbob_rel", THRESHOLD: -0.044}, "1 1 1 2 2 4 4 8 8 16 32 32 64"),
        (NEWBOB | {THRESHOLD: -0.044, "newbob_relative_error_div_by_old": True}, "1 1 1 2 2 4 4 8 16 32 64 64 128"),
        ({"learning_rate_control": "newbob_abs", "newbob_error_threshold": -0.12}, "1 1 1 2 2 4 4 8 16 32 64 128 256"),
        (NEWBOB | {MEASURE: "dev_error"}, "1 1 2 2 4 4 4 8 8 16 16 16 32"),
        (NEWBOB | {HOLD: 3}, "1 1 1 2 2 2 2 4 4 4 8 8 8"),
        (
            NEWBOB | {"newbob_learning_rate_growth": 2, "newbob_learning_rate_decay": 0.25},
            "1 1 .5 2 1 4 2 8 4 16 64 32 128",
        ),
        (NEWBOB | {"learning_rates": [0.125, 0.25, 0.5, 1], "min_learning_rate": 0.2}, "8 4 2 1 1 2 2 4 4 5 5 5 5"),
        (NEWBOB | {RELATIVE: True}, "1 1 1 2 2 4 4 4 4 8 8 8 16"),
        ({"learning_rate_control": "newbob_multi_epoch", THRESHOLD: -0.05}, "1 1 1 1 1 1 1 1 1 1 2 2 2"),
        (MULTI | {THRESHOLD: -0.03}, "1 1 1 1 1 1 1 2 2 4 8 16 32"),
        (MULTI | {THRESHOLD: -0.03, "newbob_multi_update_interval": 2}, "1 1 1 1 1 1 1 1 1 1 2 2 4"),
        (
            MULTI | {"newbob_relative_error_grow_threshold": -0.05, "newbob_learning_rate_growth": 2},
            "1 1 .5 .25 .125 .125" + " .0625" * 7,
        ),
        (
            MULTI | {THRESHOLD: -0.04, RELATIVE: True, HOLD: 2, "learning_rates": [0.25, 0.5, 1]},
            "4 2 1 1 1 2 2 2 2 4 4 4 4",
        ),
    ],
)
def test_the_controls_choose_as_returnn_does(settings, inverses):
    scores = [{"dev_score": score, "dev_error": error} for score, error in zip(SCORES, ERRORS, strict=True)]
    assert rates(scores, **settings) == pytest.approx([1 / float(one) for one in inverses.split()])


def test_scores_that_are_missing_zero_or_not_finite():
    assert rates([*dev(1, 1), {}, *dev(1, 1)], **NEWBOB) == [1, 1, 0.5, 0.5, 0.5, 0.25]
    assert rates(dev(1, None, math.inf, 1), **NEWBOB) == [1] * 5
    assert rates(dev(1, 0, 0), **NEWBOB) == [1, 1, 1, 0.5]


@pytest.mark.parametrize(("always", "inverses"), [(False, [5, 5, 5, 5, 1, 2, 4]), (True, [1, 4, 8, 16, 32, 64, 128])])
def test_the_control_waits_for_the_end_of_pretraining(always, inverses):
    pretrain = {"construction_algo": lambda idx, net_dict: net_dict if idx < 1 else None, "repetitions": 2}
    settings = {"pretrain": pretrain, "pretrain_learning_rate": 0.2, "learning_rates": {2: 0.25}}
    got = rates(dev(*[1] * 6), **NEWBOB, **settings, use_learning_rate_control_always=always)
    assert got == pytest.approx([1 / one for one in inverses])


def test_a_networks_own_rate_wins():
    def get_network(epoch, **_):
        return classifier() | ({"#config": {"learning_rate": 0.3}} if epoch == 3 else {})

    assert rates(dev(1, 1, 1), **NEWBOB, network=None, get_network=get_network) == [1, 1, 0.3, 0.15]


SEVERAL = {
    "dev_score": 1,
    "dev_error": 2,
    "dev_score_ctc": 3,
    "dev_error_ctc": 4,
    "dev_score_output/output_prob": 5,
    "dev_error_output/output_prob": 6,
}


@pytest.mark.parametrize(
    ("scores", "names", "value"),
    [
        (SEVERAL, [], 5),
        (SEVERAL, ["dev_error_output/output_prob"], 6),
        (SEVERAL, ["dev_error_output"], 6),
        (SEVERAL, ["dev_error"], 6),
        (SEVERAL, ["dev_score_other", "dev_score_ctc"], 3),
        (SEVERAL, ["dev_score_ctc:exp"], math.exp(3)),
        (SEVERAL, ["dev_score_other"], None),
        ({"dev_score": 1, "dev_error": 2}, ["dev_error_output/output_prob"], 2),
        ({"dev_score": 1, "dev_error": 2}, ["dev_score_output:exp"], math.e),
        ({"dev_score_output": 1, "dev_score_output:exp": 2.7, "dev_error": 2}, [], 1),
        ({"dev_score_b": 1, "dev_score_a": 2, "dev_error_a": 3}, [], 3),
        ({"train_error": 1, "train_score": 2, "devtrain_score": 3}, [], 2),
    ],
)
def test_measures_in_returnns_spellings(scores, names, value):
    assert measure_of(scores, names) == value


def test_exponentials_are_named_as_in_returnn():
    got = with_exp(config_of(calculate_exp_loss=True), {"dev_score": 2.0, "dev_error": 0.5, "train_score": 1e4})
    assert (got["dev_score_output"], got["dev_score_output:exp"]) == (2, math.exp(2))
    assert (got["train_score_output:exp"], len(got)) == (math.inf, 7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (NEWBOB | {MEASURE: "dev_eror"}, "no epoch will have the score 'dev_eror'. Did you mean 'dev_error'?"),
        (NEWBOB | {MEASURE: "dev_score_ctc"}, "no epoch will have the score 'dev_score_ctc'"),
        (NEWBOB | {MEASURE: "dev_score", "dev": None}, "no epoch will have the score 'dev_score'"),
        ({"learning_rate_control": "newbob_multi"}, "Did you mean 'newbob_multi_epoch'?"),
        ({"learning_rate": None}, "the setting 'learning_rate' is missing"),
        ({"dynamic_learning_rate": lambda steps: 1}, "it cannot be called .*'steps'.*'global_train_step'"),
    ],
)
def test_mistakes_come_before_the_first_step(settings, message):
    with pytest.raises(Error, match=message):
        rates([], **settings)


def test_a_rate_that_was_planned_or_edited_in_returnns_file_counts():
    config = config_of(**NEWBOB, learning_rate_file="rates")
    history = history_with(config, [{"learning_rate": 1.0, "train_score": 1.0, "dev_score": 1.0}] * 2)
    history.save_learning_rate_file()
    text = Path("rates").read_text()
    Path("rates").write_text(text.replace("2: EpochData(learningRate=1.0", "2: EpochData(learningRate=0.6"))
    assert LearningRateSchedule(config, History.of(config)).lr_of_epoch(3) == 0.3
    Path("rates").write_text(text.rstrip("}\n") + "3: EpochData(learningRate=0.7, error={}),\n}")
    assert LearningRateSchedule(config, History.of(config)).lr_of_epoch(3) == 0.7


def test_a_lost_record_of_rates_is_reported():
    touch_checkpoint("out/net.007")
    config = config_of(**NEWBOB, learning_rate_file="gone")
    with pytest.warns(NetworkWarning, match="gone has no learning rate for epoch 7"):
        assert LearningRateSchedule(config, History.of(config)).lr_of_epoch(8) == 1


def step_rates(config):
    schedule = LearningRateSchedule(config, History.of(config))
    with config.active():
        return [schedule.lr_of_step(*moment) for moment in ((1, 0, 0.0), (1, 5, 0.5), (3, 20, 2.25))]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda *, epoch_continuous, **_: np.interp(epoch_continuous, [0, 1, 3], [0.1, 1, 0]), [0.1, 0.55, 0.375]),
        (lambda learning_rate, epoch: learning_rate / epoch, [0.5, 0.5, 0.5 / 3]),
        (lambda *, global_train_step, **_: 1 if global_train_step < 10 else 0.1, [1, 1, 0.1]),
        (lambda *, network, **_: tf.where(network.global_train_step < 3, 0.25, 0.5), [0.25, 0.5, 0.5]),
        (lambda global_train_step, learning_rate: tf.cast(global_train_step, learning_rate.dtype), [0, 5, 20]),
        (
            lambda *, global_train_step, learning_rate, **_: tf.compat.v1.train.exponential_decay(
                learning_rate, global_train_step, 5, 0.5
            ),
            [0.5, 0.25, 0.5**5],
        ),
    ],
)
def test_a_rate_for_each_step(function, expected):
    assert step_rates(config_of(dynamic_learning_rate=function, learning_rate=0.5)) == pytest.approx(expected)


def test_a_rate_in_tensorflow_1_ops_with_returnns_imports():
    with open("config.py", "a") as file:
        file.write("""
def dynamic_learning_rate(*, network, global_train_step, learning_rate, **kwargs):
    from returnn.tf.compat import v1 as tf
    step = tf.to_float(global_train_step + 1)
    warm_up = network.get_config().int("num_epochs", 0) * 5
    return tf.cond(tf.less(global_train_step, 10), lambda: learning_rate * step / warm_up, lambda: tf.rsqrt(step))
""")
    assert step_rates(load_config("config.py")) == pytest.approx([0.003, 0.018, 21**-0.5])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: None, "must return a number, not None"),
        (lambda **_: -1.0, "it returned -1.0"),
        (lambda **_: tf.constant(math.nan), "it returned nan"),
        (lambda global_train_step: global_train_step**-0.5, "at step 0: it failed with ZeroDivisionError"),
    ],
)
def test_a_bad_rate_names_the_setting(function, message):
    with pytest.raises(Error, match=f"dynamic_learning_rate.*{message}"):
        step_rates(config_of(dynamic_learning_rate=function))


def test_a_rate_that_follows_a_progress_which_is_unknown_warns_once(capsys):
    config = config_of(dynamic_learning_rate=lambda epoch_continuous: epoch_continuous)
    with in_charge(config, Display()) as chief:
        assert [chief.lr_of_step(EpochPosition(2, fraction=fraction), 0) for fraction in (0.5, None, None)] == [
            1.5,
            1,
            1,
        ]
    assert capsys.readouterr().err.count("'complete_frac'") == 1


def test_leaving_out_an_overridden_rate_asks_for_nothing(experiment):
    newbob = ["config.py", "++learning_rate_control", "newbob", "++newbob_relative_error_threshold", "-9"]
    for epochs, override in ((2, ["++learning_rate", "0.008"]), (3, []), (4, ["++learning_rate", "0.5"])):
        assert train_main([*newbob, "++num_epochs", str(epochs), *override]) == 0
    assert train_main([*newbob, "++num_epochs", "5", "++learning_rate", "0.5"]) == 0
    assert [one["learning_rate"] for one in scores().values()] == [0.008, 0.008, 0.004, 0.5, 0.25]


@pytest.mark.parametrize(
    ("shape", "later"), [("constant", 1), ("linear", 1 / 3), ("cosine", 0.25), ("inverse_sqrt", 0.2)]
)
def test_warm_up_and_decay(shape, later):
    config = config_of(learning_rate=2.0, num_epochs=3, warmup_steps=4, learning_rate_schedule=shape)
    schedule = LearningRateSchedule(config, History.of(config))
    assert [schedule.lr_of_step(1, step, 0.0) for step in range(4)] == [0.5, 1.0, 1.5, 2.0]
    assert schedule.lr_of_step(1, 99, 2.0) == pytest.approx(2 * later)
