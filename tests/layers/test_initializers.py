import math

import numpy as np
import pytest

import tflayers
from tflayers.layers.core.initializers import NAMED, Initializer

SHAPE = (2, 100, 300)  # a conv kernel: the fans are 200 and 600
CUT = 2 / 0.8796  # the largest value of a truncated normal, in its own standard deviations
FLAT = math.sqrt(3)  # and that of a uniform one


def drawn(given, shape=SHAPE, name="a/W", seed=1):
    return Initializer.parse(given).draw(name, shape, "float32", seed)


@pytest.mark.parametrize(
    ("given", "mean", "variance", "reach"),
    [
        ("variance_scaling_initializer(mode='fan_in', distribution='uniform', scale=0.78)", 0, 0.78 / 200, FLAT),
        ({"class": "VarianceScaling", "distribution": "normal", "mode": "fan_out", "scale": 2}, 0, 2 / 600, CUT),
        ("variance_scaling(1 / 4, 'FAN_AVG', 'untruncated_normal')", 0, 0.25 / 400, None),
        ("random_normal_initializer(mean=-1.0, stddev=0.1)", -1, 0.01, None),
        ("tf.truncated_normal_initializer(stddev=2)", 0, (2 * 0.8796) ** 2, CUT),
        ("random_uniform_initializer(-1, 3)", 1, 16 / 12, FLAT),
        ("xavier", 0, 1 / 400, FLAT),
        ("glorot_uniform", 0, 1 / 400, FLAT),
        ("glorot_normal", 0, 1 / 400, CUT),
        ("he_normal", 0, 2 / 200, CUT),
        ("he_uniform", 0, 2 / 200, FLAT),
        ("lecun_normal", 0, 1 / 200, CUT),
        ("lecun_uniform", 0, 1 / 200, FLAT),
    ],
)
def test_statistics(given, mean, variance, reach):
    values = (drawn(given) - mean) / math.sqrt(variance)
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.02)
    assert np.abs(values).max() == pytest.approx(reach, rel=0.01) if reach else np.abs(values).max() > 3


@pytest.mark.parametrize(
    ("given", "values"),
    [
        (2, 2),
        ("-0.5", -0.5),
        ("zeros", 0),
        ("ones_initializer()", 1),
        ("constant_initializer(value=3)", 3),
        ([1, 2], [1, 2]),
        ("identity(2)", [[2, 0], [0, 2]]),
        (lambda shape: np.full(shape, 4), 4),
    ],
)
def test_exact_values(given, values):
    assert drawn(given, (2, 2)).tolist() == np.broadcast_to(values, (2, 2)).tolist()


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_orthogonal(shape):
    np.testing.assert_allclose(np.linalg.svd(drawn("orthogonal(gain=2)", shape))[1], 2, rtol=1e-5)


@pytest.mark.parametrize("name", sorted(set(NAMED) - {"orthogonal", "identity"}))
def test_scalars_and_vectors(name):
    assert [drawn(name, shape).shape for shape in ((), (3,))] == [(), (3,)]


def test_values_depend_on_the_seed_and_the_name_unless_it_has_its_own_seed():
    def distinct(given):
        return len({drawn(given, (3,), *key).tobytes() for key in (("a", 1), ("a", 1), ("b", 1), ("a", 2))})

    assert (distinct("xavier"), distinct("xavier(seed=3)")) == (3, 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("xaver", "forward_weights_init.*Did you mean 'xavier'"),
        ("random_normal(std=1)", "forward_weights_init.*Did you mean 'stddev'"),
        ("random_normal(stddev=-1)", "'stddev' must be a number from 0"),
        ("random_normal(stddev=np.sqrt(2))", "must be a plain value"),
        ("xavier(1)", "Give them by name"),
        ({"scale": 1}, "'forward_weights_init' must be an initializer"),
        ([1, 2, 3], r"cannot fill the shape \(3, 2\)"),
        (lambda shape: "text", "the initializer failed"),
        (lambda shape: None, "the initializer failed"),
        (lambda: 1, "the initializer failed"),
    ],
)
def test_mistakes(given, message):
    network = {"output": {"class": "linear", "from": "data", "n_out": 2, "forward_weights_init": given}}
    with pytest.raises(tflayers.Error, match=f"layer 'output'.*{message}"):
        tflayers.compile(network, {"data": {"dim": 3}})
