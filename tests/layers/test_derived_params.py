"""`reuse_params` with `custom` and `layer_output`, `init_by_layer`, and noise on parameters."""

import numpy as np
import pytest

import tflayers
from tflayers.lazy import tf

DATA = {"data": {"dim": 3}}
X = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)


def tied(function=lambda reuse_layer, **_: tf.transpose(reuse_layer.params["W"]), key="W", **options):
    reuse = {"map": {key: {"reuse_layer": "embed", "custom": function}}, "auto_create_missing": True}
    return {
        "embed": {"class": "linear", "from": "data", "n_out": 2, "with_bias": False},
        "output": {"class": "linear", "from": "embed", "n_out": 3, "reuse_params": reuse, **options},
    }


def test_tied_weights_get_the_gradients_of_both_uses():
    net = tflayers.compile(tied(loss="as_is"), DATA)
    assert dict(net.plan.params) == {"embed/W": (3, 2), "output/b": (3,)}
    weights, ones = net.get_params()["embed/W"], np.ones_like(X)
    loss, gradients = net.gradients([{"data": X}])
    assert loss == pytest.approx((X @ weights @ weights.T).sum(), rel=1e-4)
    np.testing.assert_allclose(gradients["embed/W"], X.T @ ones @ weights + ones.T @ X @ weights, rtol=1e-4)


def test_tied_weights_are_exported_beside_a_batch_norm(tmp_path):
    net = tflayers.compile(tied(batch_norm=True), DATA)
    net.export(tmp_path / "model.pb")
    np.testing.assert_allclose(
        tflayers.load(tmp_path / "model.pb").run([X])[0]["output"], net.run([X])[0]["output"], rtol=1e-4
    )


def test_mistakes_name_the_option():
    with pytest.raises(tflayers.Error, match="'reuse_params': this layer has no parameter 'V'"):
        tflayers.infer(tied(key="V"), DATA)
    with pytest.raises(tflayers.Error, match=r"'reuse_params'.*gives the shape \(3, 2\), but 'W' has \(2, 3\)"):
        tflayers.compile(tied(lambda reuse_layer, **_: reuse_layer.params["W"]), DATA).run([X])


def test_a_variable_starts_from_a_random_layer():
    noise = {"class": "random", "shape": [500], "distribution": "uniform", "minval": 2, "maxval": 3, "static": True}
    network = {
        "noise": {"class": "subnetwork", "from": [], "subnetwork": {"output": noise}},
        "output": {"class": "variable", "shape": [500], "init_by_layer": "noise"},
    }
    values = tflayers.compile(network, DATA).get_params()["output/output"]
    assert 2 <= values.min() < 2.05 and 2.95 < values.max() <= 3
    with pytest.raises(tflayers.Error, match=r"'init_by_layer'.*must be a constant or random layer"):
        tflayers.infer(network | {"noise": {"class": "linear", "n_out": 500}}, DATA)


def test_weight_noise_has_its_deviation_in_training_alone():
    noisy = {"class": "variable", "shape": [4000], "param_variational_noise": 0.5}
    square = {"class": "activation", "from": "noisy", "activation": "square", "loss": "as_is"}
    net = tflayers.compile({"noisy": noisy, "output": square}, DATA)
    assert not net.run([X])[0]["output"].any()
    assert tflayers.Trainer(net).step([X]) == pytest.approx(4000 * 0.5**2, rel=0.1)
