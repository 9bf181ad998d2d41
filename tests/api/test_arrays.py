"""Arrays as data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tflayers
from tests.networks import classifier, sequences
from tflayers.datasets.arrays import ArraySequences, infer_extern_data

FRAMES = np.zeros((4, 5, 3))
RAGGED = [np.zeros((2, 3)), np.zeros((5, 3))]
LABEL = {"dim": 3, "sparse": True}
FLAT = {"data": {"dim": 3}, "classes": {"shape": (None,)}}


def pair(lengths=(5, 2, 7, 4), seed=0):
    seqs = sequences(lengths, seed)
    return [seq["data"] for seq in seqs], [seq["classes"] for seq in seqs]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ((FRAMES, np.array([0, 2, 1, 1])), {"data": {"dim": 3}, "classes": LABEL | {"shape": ()}}),
        ((FRAMES, np.full((4, 5), 2)), {"data": {"dim": 3}, "classes": LABEL}),
        ((RAGGED, [[0, 2], []]), {"data": {"dim": 3}, "classes": LABEL}),
        ((FRAMES, np.zeros((4, 2))), {"data": {"dim": 3}, "classes": {"shape": (2,)}}),
        ((FRAMES, np.zeros((4, 5))), {"data": {"dim": 3}, "classes": {"shape": (None,)}}),
        ((FRAMES, np.zeros(4)), {"data": {"dim": 3}, "classes": {"shape": ()}}),
        (([[1, 2], [0]], [True, False]), {"data": LABEL, "classes": {"dim": 2, "sparse": True, "shape": ()}}),
        (({"data": RAGGED}, {"words": [[0, 2], []]}), {"data": {"dim": 3}, "words": LABEL}),
        (np.zeros((4, 7)), {"data": {"shape": (7,)}}),
    ],
)
def test_extern_data_follows_from_them(data, expected):
    assert infer_extern_data([ArraySequences(data)]) == expected


@given(st.lists(st.lists(st.integers(0, 9), max_size=5), min_size=1, max_size=5), st.integers(0, 5))
def test_the_classes_cover_all_datasets(labels, split):
    parts = [ArraySequences(([np.zeros((1, 2))] * len(part), part)) for part in (labels[:split], labels[split:])]
    assert infer_extern_data(parts)["classes"]["dim"] == max([2, *(label + 1 for row in labels for label in row)])


def test_they_train_as_a_list_of_dicts_does(tmp_path):
    settings = {"network": classifier(), "learning_rate": 0.1, "num_epochs": 2}
    run = tflayers.train(**settings, train=pair(), dev=pair(seed=1))
    as_dicts = tflayers.train(
        **settings,
        extern_data={"data": {"dim": 3}, "classes": LABEL},
        train=sequences((5, 2, 7, 4)),
        dev=sequences((5, 2, 7, 4), seed=1),
        model=str(tmp_path / "net"),
    )
    assert run.scores == as_dicts.scores
    net, (inputs, labels) = run.load(2), pair(seed=1)
    assert net.evaluate((inputs, labels)) == pytest.approx(
        {name: run.scores[2][f"dev_{name}"] for name in ("score", "error")}
    )
    found = np.concatenate([result["output"].argmax(1) for result in net.run(inputs)])
    assert (found != np.concatenate(labels)).mean() == pytest.approx(run.scores[2]["dev_error"])
    assert net.gradients((inputs, labels))[0] == pytest.approx(18 * run.scores[2]["dev_score"], rel=1e-5)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ((FRAMES, np.zeros(3, int)), "need a row for each sequence, but have {'data': 4, 'classes': 3}"),
        ((FRAMES, ["a", "b", "a", "b"]), "Give numbers, or extern_data with a 'vocab'"),
        ((FRAMES, np.full((4, 5), -1)), "-1, which is no class index"),
        ((FRAMES, None), "'classes' must be an array"),
    ],
)
def test_bad_arrays_are_refused(train, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.train(network=classifier(), train=train, learning_rate=0.1, num_epochs=1)


def test_the_number_of_epochs_has_one_name():
    with pytest.raises(tflayers.Error, match="'num_epochs'"):
        tflayers.train(network=classifier(), train=pair(), learning_rate=0.1, num_epochs=1, epochs=3)


@pytest.mark.parametrize(
    ("loss", "y"),
    [("mse", [0.5, -2.0]), ("l1", [np.arange(2.0), np.arange(5.0)]), ("bin_ce", [True, False])],
)
def test_one_output_feature_takes_a_target_without_a_feature_axis(loss, y):
    X, by_frame = [np.ones((2, 3)), np.full((5, 3), 2.0)], loss == "l1"
    network = {
        "mean": {"class": "reduce", "from": "data", "mode": "mean", "axes": "T"},
        "output": {"class": "linear", "from": "data" if by_frame else "mean", "n_out": 1, "loss": loss},
    }
    net = tflayers.compile(network, infer_extern_data([ArraySequences((X, y))]))
    found, wanted = np.concatenate([one["output"].ravel() for one in net.run(X)]), np.hstack(y)
    losses = {
        "mse": (found - wanted) ** 2,
        "l1": abs(found - wanted),
        "bin_ce": np.logaddexp(0, found) - wanted * found,
    }
    assert net.evaluate((X, y))["score"] == pytest.approx(losses[loss].mean(), rel=1e-5)
    with pytest.raises(tflayers.Error, match="loss 'ce'"):
        tflayers.infer({"output": network["output"] | {"from": "data", "loss": "ce"}}, FLAT)


def test_a_target_that_does_not_fit_says_how_it_was_read():
    network = {"output": {"class": "softmax", "from": "data", "n_out": 5, "loss": "ce"}}
    settings = {"network": network, "train": (RAGGED, [[0, 2], [1] * 5]), "learning_rate": 0.1, "num_epochs": 1}
    with pytest.raises(tflayers.Error, match=r"extern_data was taken to be \{'classes': \{'dim': 3"):
        tflayers.train(**settings)
    with pytest.raises(tflayers.Error, match=r"the target's size\.$"):
        tflayers.train(**settings, extern_data={"data": {"dim": 3}, "classes": LABEL})


def test_any_iterable_of_arrays_runs_and_errors_show_shapes():
    net = tflayers.compile({"output": {"class": "copy", "from": "data"}}, {"data": {"dim": 3}})
    assert [len(one["output"]) for one in net.run(iter(RAGGED))] == [2, 5]
    with pytest.raises(tflayers.Error, match=r"\[<array of shape \(2, 3\)>, <array of shape \(5, 3\)>\]"):
        net.run({"data": RAGGED})
