"""The two-dimensional LSTM as a decoder, which adds one row of its grid with each step."""

import numpy as np
import pytest

import tflayers
from tests.layers.cases.twod_lstm import reference
from tests.loops.decoders import EXTERN_DATA, sequences
from tests.networks import linear


def network(pooling, **loop):
    grid = {"class": "twod_lstm", "from": ["base:data", "embed"], "n_out": 2, "pooling": pooling}
    unit = {
        "embed": linear("prev:output", 4, with_bias=False),
        "grid": grid | {"size_target": "classes"},
        "prob": {"class": "softmax", "from": "grid", "loss": "ce", "with_bias": False},
        "output": {
            "class": "choice",
            "from": "prob",
            "beam_size": 3,
            "target": "classes",
            "length_normalization": False,
        },
    }
    return {"output": {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": 4, **loop}}


def compiled(pooling, **loop):
    net, rng = tflayers.compile(network(pooling, **loop), EXTERN_DATA), np.random.default_rng(0)
    net.set_params({name: rng.normal(size=shape) for name, shape in sorted(net.plan.params.items())})
    return net


def log_probability(net, source, labels, pooling):
    p = {name.removeprefix("output/rec/").removeprefix("grid/"): value for name, value in net.get_params().items()}
    logits = reference(source, p["embed/W"][np.r_[0, labels][:-1]], p, pooling) @ p["prob/W"]
    return np.sum(logits[np.arange(len(labels)), labels] - np.log(np.exp(logits).sum(1)))


@pytest.mark.parametrize("pooling", ["last", "weighted"])
def test_training_is_the_same_hoisted_and_step_by_step(pooling):
    net, seqs = compiled(pooling), sequences()
    loss, gradients = net.gradients(seqs)
    stepwise_loss, stepwise = compiled(pooling, optimize_move_layers_out=False).gradients(seqs)
    want = -sum(log_probability(net, seq["data"], seq["classes"], pooling) for seq in seqs)
    assert [loss, stepwise_loss] == pytest.approx([want, want], rel=1e-4)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(stepwise[name], gradient, rtol=1e-3, atol=1e-5, equal_nan=False)


def test_the_state_follows_the_beam():
    net, seqs = compiled("max"), [{"data": seq["data"]} for seq in sequences()]
    for seq, found in zip(seqs, net.search(seqs), strict=True):
        assert [len(one.labels) for one in found] == [4, 4, 4]
        want = [log_probability(net, seq["data"], one.labels, "max") for one in found]
        np.testing.assert_allclose([one.score for one in found], want, rtol=1e-4)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["data"], "must name two layers"),
        (["data", "data:classes"], "Embed it"),
        (["data", "mean"], "'mean' .* has no time axis"),
        (["window", "data"], "'window' .* only a time and a feature axis"),
    ],
)
def test_wrong_sources_are_named(sources, message):
    layers = {
        "mean": {"class": "reduce", "from": "data", "mode": "mean", "axis": "T"},
        "window": {"class": "window", "from": "data", "window_size": 3},
        "output": {"class": "twod_lstm", "from": sources, "n_out": 2},
    }
    with pytest.raises(tflayers.Error, match=f"layer 'output' .*{message}"):
        tflayers.infer(layers, EXTERN_DATA)
