"""Losses that users define."""

import numpy as np
import pytest

import tflayers
from tests.layers.test_losses import scored
from tests.networks import linear
from tflayers import Error
from tflayers.layers import LayerRef, Loss, option
from tflayers.lazy import tf

EXTERN_DATA = {"data": {"dim": 2}, "classes": {"dim": 2}, "weights": {"shape": (None,)}}
RNG = np.random.default_rng(0)
SEQS = [
    {"data": RNG.uniform(1, 2, (n, 2)), "classes": RNG.uniform(1, 2, (n, 2)), "weights": RNG.uniform(1, 2, n)}
    for n in (6, 0, 1, 3)
]


class LogRatio(Loss, name="log_ratio"):
    """It is NaN on padding, and so is its gradient."""

    weights: LayerRef = option("A weight for each frame.")

    def check(self, ctx, output, target):
        if ctx.input(self.weights).sparse:
            raise Error("the weights must be floats")

    def build(self, ctx, output, target):
        squares = tf.square(tf.math.log(output.tensor) - tf.math.log(target.tensor))
        return squares / ctx.input(self.weights).tensor[..., None], output.tensor > target.tensor


class MeanDistance(Loss, name="mean_distance"):
    frame_wise = False

    def build(self, ctx, output, target):
        a, b = (
            tf.reduce_sum(x.tensor, [1, 2]) / tf.cast(ctx.lengths(x.dims[1]) + 1, tf.float32) for x in (output, target)
        )
        return tf.abs(a - b)


def network_of(loss, place="outside", **opts):
    layer = linear("data", 2, forward_weights_init="identity", with_bias=False, loss=loss, loss_opts=opts)
    return {"output": layer if place == "outside" else {"class": "rec", "unit": {"output": layer}}}


@pytest.mark.parametrize(("place", "weights"), [("outside", ""), ("loop", ""), ("loop", "base:")])
def test_a_frame_wise_loss_sees_each_sequence_as_if_alone(place, weights):
    net = tflayers.compile(network_of("log_ratio", place, weights=f"{weights}data:weights"), EXTERN_DATA)
    x, y, weights = (np.concatenate([seq[key] for seq in SEQS]) for key in EXTERN_DATA)
    loss, gradients = net.gradients(SEQS)
    assert loss == pytest.approx((np.log(x / y) ** 2 / weights[:, None]).sum(), rel=1e-5)
    (gradient,) = gradients.values()
    np.testing.assert_allclose(gradient, x.T @ (2 * np.log(x / y) / x / weights[:, None]), atol=1e-5)
    score = scored(net, SEQS)
    assert (score.count, score.errors, score.error_count) == (10, (x > y).sum(), 20)
    with pytest.raises(Error, match=r"sequence 0: .* has 6 frames, but .*'(data:)?weights'.* has 1"):
        net.gradients([SEQS[0] | {"weights": [1.0]}])


def test_a_loss_of_whole_sequences_has_inputs_of_any_lengths():
    seqs = [seq | {"classes": other["classes"]} for seq, other in zip(SEQS, SEQS[::-1], strict=True)]
    score = scored(tflayers.compile(network_of("mean_distance"), EXTERN_DATA), seqs)
    means = np.array([[seq[key].sum() / (len(seq[key]) + 1) for key in ("data", "classes")] for seq in seqs])
    assert (score.total, score.count) == (pytest.approx(np.abs(np.diff(means)).sum(), rel=1e-5), 4)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (network_of("log_ratio"), "layer 'output'.*the option 'weights' is missing"),
        (network_of("log_ratio", weights="data:wieghts"), "option 'loss_opts'.*Did you mean 'weights'"),
        (
            network_of("log_ratio", weights="best") | {"best": {"class": "reduce", "mode": "argmax", "axes": "F"}},
            "layer 'output'.*loss 'log_ratio': the weights must be floats",
        ),
        (
            {
                "mean": {"class": "reduce", "mode": "mean", "axes": "T"},
                "output": network_of("log_ratio", weights="mean")["output"] | {"from": "mean"},
            },
            "does not have the frames of the output.*frame_wise = False",
        ),
    ],
)
def test_errors_before_tensorflow(network, message):
    with pytest.raises(Error, match=message):
        tflayers.infer(network, EXTERN_DATA)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tf.reduce_sum(x), "must return a tensor with the axes .* Leave the sum over the batch"),
        (lambda x: x[..., :1], r"not the shape \(None, None, 1\)"),
        (lambda x: x.missing, "build.. failed with AttributeError.*test_own_loss.py"),
    ],
)
def test_errors_in_build(function, message):
    class Faulty(Loss, name="faulty"):
        def build(self, ctx, output, target):
            return function(output.tensor)

    with pytest.raises(Error, match=f"layer 'output'.*loss 'faulty': .*{message}"):
        tflayers.compile(network_of("faulty"), EXTERN_DATA).gradients(SEQS)


def test_a_built_in_name_is_not_taken_over():
    with pytest.raises(Error, match="'ce' is taken"):
        type("Mine", (Loss,), {}, name="ce")
