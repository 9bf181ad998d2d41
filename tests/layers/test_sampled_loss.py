import numpy as np
import pytest

import tflayers
from tflayers.layers.losses.sampled import SamplingLoss
from tflayers.lazy import tf

EXTERN = {"data": {"dim": 1}, "classes": {"dim": 3, "sparse": True}}
SEQS = [
    {"data": np.float32([[1], [2]]), "classes": np.int32([0, 2])},
    {"data": np.zeros((0, 1), np.float32), "classes": np.int32([])},
]
LOGITS = np.array([[1.0, 0.5, -1.0], [2.0, 0.5, -2.0]])
CROSS_ENTROPY = np.log(np.exp(LOGITS).sum(1)).sum() - (1 - 2)


def _network(transposed=True, **opts):
    layer = {"class": "softmax", "from": "data", "use_transposed_weights": transposed, "target": "classes"}
    return {"output": {**layer, "loss": "sampling_loss", "loss_opts": opts}}


def _net(transposed=True, **opts):
    net = tflayers.compile(_network(transposed, **opts), EXTERN, behavior_version=24)
    weights = np.float32([[1], [0], [-1]])
    net.set_params({"output/W": weights if transposed else weights.T, "output/b": np.float32([0, 0.5, 0])})
    return net


def _softplus(x):
    return np.log1p(np.exp(x))


@pytest.mark.parametrize(
    ("opts", "want"),
    [
        ({"num_sampled": 3}, CROSS_ENTROPY),
        ({"num_sampled": 1, "use_full_softmax": True, "transposed": False}, CROSS_ENTROPY),
        (
            {"num_sampled": 3, "nce_loss": True, "nce_log_norm_term": 1.0, "transposed": False},
            _softplus(LOGITS - 1).sum() + _softplus(-(1 - 1)) + _softplus(-(-2 - 1)),
        ),
    ],
)
def test_training_loss_when_no_class_is_left_out(opts, want):
    assert tflayers.Trainer(_net(**opts)).step(SEQS) == pytest.approx(want, rel=1e-5)


def test_outside_training_the_loss_is_the_cross_entropy():
    loss, gradients = _net(num_sampled=1, nce_loss=True).gradients(SEQS)
    probabilities = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
    assert loss == pytest.approx(CROSS_ENTROPY, rel=1e-5)
    np.testing.assert_allclose(gradients["output/b"], probabilities.sum(0) - [1, 0, 1], rtol=1e-5)


def test_a_step_touches_only_sampled_classes_and_depends_on_its_number_alone():
    net = tflayers.compile(_network(num_sampled=5), EXTERN | {"classes": {"dim": 1000, "sparse": True}})
    trainer, start = tflayers.Trainer(net, "sgd", learning_rate=1), net.get_params()

    def touched(step):
        net.set_params(start)
        trainer.steps_done = step
        trainer.step(SEQS)
        return set(np.flatnonzero(net.get_params()["output/b"]))

    first = touched(0)
    assert {0, 2} < first
    assert 5 <= len(first) <= 7
    assert touched(1) != first
    assert touched(0) == first


@pytest.mark.parametrize("sampler", ["uniform", "log_uniform"])
def test_samples_weighed_by_their_chance_count_each_class_once(sampler):
    loss = SamplingLoss(num_sampled=4, sampler=sampler)

    def weighed(step):
        sampled, log_chance = loss._draw(tf.stack([1, step]), 8)
        return tf.reduce_sum(tf.one_hot(sampled, 8), 0) / tf.exp(log_chance)

    draws = tf.function(lambda: tf.map_fn(weighed, tf.range(4000), fn_output_signature=tf.float32), autograph=False)()
    assert (np.count_nonzero(draws, axis=1) == 4).all()
    np.testing.assert_allclose(np.mean(draws, 0), 1, atol=0.1)
    assert (np.count_nonzero(draws[:, 0]) > 2 * np.count_nonzero(draws[:, 7])) == (sampler == "log_uniform")


def test_the_loss_must_sit_on_the_layer_with_the_weights():
    network = {
        "prob": {"class": "softmax", "from": "data", "n_out": 3},
        "output": {"class": "copy", "from": "prob", "loss": "sampling_loss", "target": "classes"},
    }
    with pytest.raises(tflayers.Error, match=r"layer 'output'.*sampling_loss.*Put it on that layer"):
        tflayers.infer(network, EXTERN)


def test_a_dense_target_is_refused():
    with pytest.raises(tflayers.Error, match="Declare it sparse"):
        tflayers.infer(_network(), EXTERN | {"classes": {"dim": 3}})


def test_in_a_loop():
    unit = {"output": _network(num_sampled=3)["output"] | {"from": "data:source"}}
    net = tflayers.compile({"output": {"class": "rec", "from": "data", "unit": unit}}, EXTERN, behavior_version=24)
    net.set_params(
        {"output/rec/output/W": np.float32([[1], [0], [-1]]), "output/rec/output/b": np.float32([0, 0.5, 0])}
    )
    assert tflayers.Trainer(net).step(SEQS) == pytest.approx(CROSS_ENTROPY, rel=1e-5)
