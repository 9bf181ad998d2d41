import numpy as np
import pytest

import tflayers

EXTERN_DATA = {"data": {"dim": 200}}
SEQS = [{"data": np.ones((length, 200))} for length in (30, 2, 0, 3)]
# A linear layer hands on packed frames.
PACKED = {"class": "linear", "from": "data", "n_out": 200, "forward_weights_init": "identity"}


def dropping(**options):
    return {"packed": PACKED, "output": {"class": "dropout", "from": "packed", "dropout": 0.2, **options}}


@pytest.mark.parametrize(
    ("noise_shape", "by_sequence", "by_frame", "by_feature"),
    [
        (None, False, False, True),
        ({"*": None}, True, True, True),
        ({"T": 1, "*": None}, True, False, True),
        ((1, None, 1), False, True, False),
    ],
)
def test_noise_shape(noise_shape, by_sequence, by_frame, by_feature):
    net = tflayers.compile(dropping(dropout_on_forward=True, dropout_noise_shape=noise_shape), EXTERN_DATA)
    first, second, empty, _ = (result["output"] for result in net.run(SEQS))
    assert set(first.ravel()) == {0, 1.25}
    assert empty.shape == (0, 200)
    assert (first[:2] != second).any() == by_sequence
    assert (first != first[:1]).any() == by_frame
    assert (first != first[:, :1]).any() == by_feature
    assert (net.run(SEQS)[0]["output"] != first).any()


def test_it_is_on_in_training_only_and_keeps_the_mean():
    net = tflayers.compile(dropping(dropout_noise_shape={"*": None}, loss="as_is"), EXTERN_DATA)
    assert (net.run(SEQS)[0]["output"] == 1).all()
    assert net.gradients(SEQS)[0] == 7000
    trainer = tflayers.Trainer(net, "sgd", learning_rate=0)
    losses = [trainer.step(SEQS) for _ in range(3)]
    assert len(set(losses)) == 3
    assert losses == pytest.approx([7000] * 3, rel=0.03)


def test_each_layer_has_its_own_noise():
    network = dropping(dropout_on_forward=True)
    net = tflayers.compile(network | {"twin": network["output"] | {"is_output_layer": True}}, EXTERN_DATA)
    result = net.run(SEQS, ["output", "twin"])[0]
    assert (result["output"] != result["twin"]).any()
