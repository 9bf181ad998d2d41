"""Batch norm in training. The contract suite covers it outside training."""

import numpy as np
import pytest

import tflayers

SEQS = [{"data": np.array(values, float).reshape(-1, 1)} for values in ([1, 2, 3, 4], [], [5])]
VALUES = np.arange(1.0, 6)  # mean 3, variance 2


def trainer_for(layer, behavior_version=24, **others):
    cost = {"class": "activation", "from": "output", "activation": "exp", "loss": "as_is"}
    network = {"output": layer, "cost": cost, **others}
    net = tflayers.compile(network, {"data": {"dim": 1}}, behavior_version=behavior_version)
    return tflayers.Trainer(net, "sgd", learning_rate=0)


def statistics(net):
    params = net.get_params()
    return [next(value.item() for key, value in params.items() if key.endswith(name)) for name in ("mean", "variance")]


def cost(mean, variance):
    return np.exp((VALUES - mean) / np.sqrt(variance + 1e-3)).sum()


@pytest.mark.parametrize(
    ("options", "behavior_version", "used", "stored"),
    [
        ({}, 24, (3, 2), (0.3, 1.1)),
        ({}, 0, (3, 2), (2.97, 1.99)),
        ({"momentum": 0.5, "use_sample": 0.5}, 24, (1.5, 1.5), (1.5, 1.5)),
        ({"momentum": 0.5, "use_sample": 1, "delay_sample_update": False}, 24, (1.5, 1.5), (1.5, 1.5)),
    ],
)
def test_statistics_count_real_frames(options, behavior_version, used, stored):
    trainer = trainer_for({"class": "batch_norm", "from": "data", **options}, behavior_version)
    assert trainer.step(SEQS) == pytest.approx(cost(*used), rel=1e-5)
    assert statistics(trainer.net) == pytest.approx(stored)
    assert trainer.step(SEQS[1:2]) == 0
    trainer.net.run(SEQS)
    assert statistics(trainer.net) == pytest.approx(stored)


def test_as_an_option_on_packed_frames():
    layer = {"class": "linear", "from": "data", "n_out": 1, "forward_weights_init": 1, "bias_init": 7}
    trainer = trainer_for(layer | {"batch_norm": {"momentum": 1}})
    assert trainer.step(SEQS) == pytest.approx(cost(3, 2), rel=1e-5)
    assert statistics(trainer.net) == pytest.approx([10, 2])


@pytest.mark.parametrize(("flag", "stored"), [(True, (0.3, 1.1)), (False, (0, 1))])
def test_inside_a_cond_only_the_branch_that_runs_updates(flag, stored):
    layer = {
        "class": "cond",
        "condition": "flag",
        "true_layer": {"class": "batch_norm", "from": "data"},
        "false_layer": {"class": "copy", "from": "data"},
    }
    trainer = trainer_for(layer, flag={"class": "constant", "value": flag})
    assert trainer.step(SEQS) == pytest.approx(cost(3, 2) if flag else np.exp(VALUES).sum(), rel=1e-5)
    assert statistics(trainer.net) == pytest.approx(stored)


def test_the_gradient_passes_through_the_batch_statistics():
    shifted = {"class": "linear", "from": "data", "n_out": 1, "forward_weights_init": 1}
    trainer = trainer_for({"class": "batch_norm", "from": "shifted", "epsilon": 0}, shifted=shifted)
    trainer.learning_rate = 1
    trainer.step(SEQS)
    params, normalised = trainer.net.get_params(), (VALUES - 3) / np.sqrt(2)
    assert (params["shifted/W"].item(), params["shifted/b"].item()) == pytest.approx((1, 0), abs=1e-5)
    assert params["output/batch_norm/v2_gamma"] == pytest.approx(1 - normalised @ np.exp(normalised), rel=1e-5)


def test_dropout_outside_training_leaves_batch_norm_as_it_is():
    layer = {"class": "batch_norm", "from": "data", "epsilon": 0, "dropout": 0.5, "dropout_on_forward": True}
    net = trainer_for(layer | {"dropout_noise_shape": {"*": None}}).net
    assert set(net.run([{"data": np.ones((50, 1))}])[0]["output"].ravel().round(4)) == {0, 2}
    assert statistics(net) == [0, 1]
