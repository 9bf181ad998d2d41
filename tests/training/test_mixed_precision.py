import numpy as np
import pytest

import tflayers

EXTERN_DATA = {"data": {"dim": 8}, "classes": {"dim": 3, "sparse": True}}
CONV = {"class": "conv", "filter_size": (3,), "padding": "same", "n_out": 8}
LAYERS = {
    "linear": {"class": "linear", "n_out": 8},
    "conv": CONV,
    "dilated": CONV | {"dilation_rate": 2},
    "attention": {"class": "self_attention", "n_out": 8, "total_key_dim": 8, "num_heads": 2},
    "lstm": {"class": "rec", "unit": "nativelstm2", "n_out": 8},
}


def test_a_step_is_near_that_in_float32_and_inference_is_the_same():
    network = {name: layer | {"from": "data"} for name, layer in LAYERS.items()}
    network["output"] = {"class": "softmax", "from": list(LAYERS), "loss": "ce"}
    rng = np.random.default_rng(0)
    seqs = [{"data": rng.standard_normal((n, 8)), "classes": rng.integers(3, size=n)} for n in (9, 4, 0)]
    full, mixed = (tflayers.compile(network, EXTERN_DATA) for _ in "ab")
    start = full.get_params()
    trainers = tflayers.Trainer(full, "sgd", 1.0), tflayers.Trainer(mixed, "sgd", 1.0, mixed_precision="bfloat16")
    np.testing.assert_array_equal(full.run(seqs)[0]["output"], mixed.run(seqs)[0]["output"])
    losses = [trainer.step(seqs) for trainer in trainers]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)
    for name, after in mixed.get_params().items():
        want = full.get_params()[name]
        assert after.dtype == np.float32
        assert np.abs(after - want).max() < 0.03 * np.abs(want - start[name]).max(), name
    with pytest.raises(tflayers.Error, match="'mixed_precision' must be 'bfloat16'"):
        tflayers.Trainer(full, mixed_precision="float16")
