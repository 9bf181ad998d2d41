import numpy as np
import pytest

import tflayers
from tests.networks import EXTERN_DATA, classifier, sequences
from tflayers import Error


def sgd(value, gradient, state, step, momentum=0.0, nesterov=False):
    state["v"] = momentum * state.get("v", 0) + gradient
    return value - 0.1 * (gradient + momentum * state["v"] if nesterov else state["v"])


def adam(value, gradient, state, step, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.0):
    state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * gradient
    state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * gradient**2
    rate = 0.1 * np.sqrt(1 - beta2**step) / (1 - beta1**step)
    return value * (1 - 0.1 * weight_decay) - rate * state["m"] / (np.sqrt(state["v"]) + epsilon)


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("sgd", {}, sgd),
        ("SGD", {"momentum": 0.5, "nesterov": True}, sgd),
        ("adam", {"beta1": 0.5, "epsilon": 0.01}, adam),
        ("AdamW", {"weight_decay": 0.3}, adam),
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
        ({"class": "nadam"}, "'nadam' is not supported. Choose from 'adam', 'adamw', 'sgd'"),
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
