import numpy as np
import pytest

import tflayers
from tests.networks import EXTERN_DATA, classifier, sequences
from tflayers import Error
from tflayers.config.settings.optimizers import Adam, Nadam, Sgd
from tflayers.config.settings.training import TrainingSettings
from tflayers.lazy import tf


def sgd(value, gradient, state, step, momentum=0.0, nesterov=False):
    state["v"] = momentum * state.get("v", 0) + gradient
    return value - 0.1 * (gradient + momentum * state["v"] if nesterov else state["v"])


def adam(value, gradient, state, step, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.0):
    state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * gradient
    state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * gradient**2
    rate = 0.1 * np.sqrt(1 - beta2**step) / (1 - beta1**step)
    return value * (1 - 0.1 * weight_decay) - rate * state["m"] / (np.sqrt(state["v"]) + epsilon)


def nadam(value, gradient, state, step, epsilon):
    plain = value - adam(value, gradient, state, step, epsilon=epsilon)
    return value - plain * (0.9 * state["m"] + 0.1 * gradient) / state["m"]


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("sgd", {}, sgd),
        ("SGD", {"momentum": 0.5, "nesterov": True}, sgd),
        ("adam", {"beta1": 0.5, "epsilon": 0.01}, adam),
        ("AdamW", {"weight_decay": 0.3}, adam),
        ("Nadam", {"epsilon": 0.01}, nadam),
    ],
)
def test_steps_follow_the_formula(name, options, reference):
    net = tflayers.compile(classifier(), EXTERN_DATA)
    trainer, states = tflayers.Trainer(net, optimizer={"class": name, **options}, learning_rate=0.1), {}
    for step in (1, 2, 3):
        seqs, before = sequences(seed=step), net.get_params()
        loss, gradients = net.gradients(seqs)
        assert trainer.step(seqs) == pytest.approx(loss)
        for key, value in net.get_params().items():
            want = reference(before[key], gradients[key], states.setdefault(key, {}), step, **options)
            np.testing.assert_allclose(value, want, atol=2e-5)


@pytest.mark.parametrize(
    ("option", "size"), [("gradient_clip", lambda x: np.abs(x).max()), ("gradient_clip_global_norm", np.linalg.norm)]
)
def test_clipping(option, size):
    net = tflayers.compile(classifier(), EXTERN_DATA)
    before = net.get_params()
    tflayers.Trainer(net, "sgd", 1.0, **{option: 0.01}).step(sequences())
    moved = np.concatenate([(value - before[name]).ravel() for name, value in net.get_params().items()])
    assert size(moved) == pytest.approx(0.01, rel=1e-3)


def test_a_refused_step_changes_nothing():
    net = tflayers.compile(classifier(batch_norm=True), EXTERN_DATA)
    trainer, before = tflayers.Trainer(net), net.get_params()
    with_nan, too_short = sequences(), sequences()
    with_nan[1]["data"][0, 0], too_short[1]["classes"] = np.nan, [0]
    with pytest.raises(Error, match=r"non-finite.*sequence 1 \(its input holds NaN or inf\); sequence 0; sequence 2"):
        trainer.step(with_nan)
    with pytest.raises(Error, match=r"sequence 1: .* has 1"):
        trainer.step(too_short)
    assert all(np.array_equal(value, before[name]) for name, value in net.get_params().items())
    assert np.isfinite(trainer.step(sequences()))


def test_frozen_layers_stay_and_dropout_differs_by_step():
    net = tflayers.compile(classifier(trainable=False, dropout=0.5, dropout_noise_shape={"*": None}), EXTERN_DATA)
    trainer, before = tflayers.Trainer(net, learning_rate=0), net.get_params()
    assert trainer.step(sequences()) != trainer.step(sequences())
    trainer.learning_rate = 0.1
    trainer.step(sequences())
    assert [name for name, value in net.get_params().items() if not np.array_equal(value, before[name])] == [
        "output/W",
        "output/b",
    ]


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"class": "rmsprop"}, "'rmsprop' is not supported. Choose from 'adam', 'adamw', 'nadam', 'sgd'"),
        ({"class": "adam", "weight_decay": 0.1}, "Use 'adamw'"),
        ({"class": "adam", "epsilom": 0.1}, "Did you mean 'epsilon'"),
        ({"momentum": 0.9}, "give a dict such as"),
    ],
)
def test_bad_optimizers(optimizer, message):
    with pytest.raises(Error, match=message):
        tflayers.Trainer(tflayers.compile(classifier(), EXTERN_DATA), optimizer)


def test_gradients_whose_squares_overflow_are_clipped():
    net = tflayers.compile(
        {"output": {"class": "linear", "n_out": 1, "loss": "as_is", "forward_weights_init": 0}}, {"data": {"dim": 1}}
    )
    tflayers.Trainer(net, "sgd", 1.0, gradient_clip_global_norm=1).step([{"data": [[1e20]]}])
    assert net.get_params()["output/W"].item() == pytest.approx(-1)


@pytest.mark.parametrize(
    ("flags", "optimizer"),
    [
        ({}, Sgd()),
        ({"momentum": 0.9}, Sgd(momentum=0.9)),
        ({"nadam": True, "momentum": 0.9, "optimizer_epsilon": 0.1}, Nadam(epsilon=0.1)),
        ({"adam": True, "nadam": True}, Adam()),
        ({"adam": True, "optimizer": {"class": "NadamOptimizer", "beta2": 0.5}}, Nadam(beta2=0.5)),
    ],
)
def test_flags_choose_the_optimizer(flags, optimizer):
    assert TrainingSettings(**flags).chosen_optimizer() == optimizer


def with_constant_gradient(size=1, **options):
    """Each weight's gradient is the input, so SGD at rate 1 leaves minus the sum of its updates."""
    layer = {"class": "linear", "n_out": 1, "loss": "as_is", "forward_weights_init": 0}
    net = tflayers.compile({"output": layer}, {"data": {"dim": size}})
    return tflayers.Trainer(net, "sgd", 1.0, **options), lambda: -net.get_params()["output/W"].ravel()


def test_accumulating_over_2_of_100_steps_makes_50_updates():
    trainer, moved = with_constant_gradient(accum_grad_multiple_step=2)
    seen = []
    for _ in range(100):
        step = trainer.steps_done
        trainer.step([{"data": [[1.0]]}])
        seen.append((step, moved().item()))
    assert seen == [(step, (step + 1) // 2 * 2) for step in range(100)]
    assert trainer.updates_done == 50


def test_the_accumulated_sum_is_clipped_and_a_refused_step_is_no_part_of_it():
    trainer, moved = with_constant_gradient(accum_grad_multiple_step=2, gradient_clip=5)
    trainer.step([{"data": [[3.0]]}])
    assert trainer.gradient_norm is None
    with pytest.raises(Error, match="non-finite"):
        trainer.step([{"data": [[np.inf]]}])
    trainer.step([{"data": [[4.0]]}])
    assert moved().item() == 5
    assert trainer.gradient_norm == pytest.approx(np.hypot(7, 2))  # with the bias's


def test_each_parameter_is_clipped_by_its_own_norm():
    trainer, moved = with_constant_gradient(2, gradient_clip_norm=2.5)
    trainer.step([{"data": [[3.0, 4.0]]}])
    np.testing.assert_allclose([*moved(), *trainer.net.get_params()["output/b"]], [1.5, 2, -1], rtol=1e-6)


def test_the_limits_apply_in_returnns_order():
    trainer, moved = with_constant_gradient(3, gradient_clip=4, gradient_clip_norm=2.5, gradient_clip_global_norm=6.5)
    trainer.step([{"data": [[3.0, np.sqrt(159), 0]]}])  # with the bias's, a norm of 13
    np.testing.assert_allclose(moved(), np.array([3, 4, 0]) * (2.5 / 5) * (6.5 / 13), rtol=1e-6)


def test_noise_is_a_truncated_normal_that_follows_from_the_step():
    trainer, moved = with_constant_gradient(5000, gradient_noise=0.1)
    sums = [moved()]
    for step in (0, 1, 0):
        trainer.steps_done = step
        trainer.step([{"data": np.zeros((1, 5000))}])
        sums.append(moved())
    first, second, again = np.diff(sums, axis=0)
    assert (first.std(), np.abs(first).max()) == pytest.approx((0.088, 0.2), rel=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    np.testing.assert_allclose(again, first, atol=1e-6)


def test_the_graph_reads_the_epoch():
    class TimesEpoch(tflayers.Layer, name="times_epoch"):
        def infer(self, ctx, x):
            return x

        def build(self, ctx, x):
            return x.tensor * tf.cast(ctx.trace.epoch, tf.float32)

    network = {
        "one": {"class": "linear", "n_out": 1, "forward_weights_init": 0, "bias_init": 1},
        "output": {"class": "times_epoch", "from": "one", "loss": "as_is"},
    }
    trainer, seqs = tflayers.Trainer(tflayers.compile(network, EXTERN_DATA), learning_rate=0), sequences([1])
    first, trainer.epoch = trainer.step(seqs), 7
    assert (first, trainer.step(seqs)) == (1, 7)
