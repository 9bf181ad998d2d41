import functools
import itertools
import math

import numpy as np
import pytest

import tflayers
from tflayers.errors import NetworkWarning
from tflayers.layers.core.layer import is_builtin
from tflayers.layers.losses import LOSSES
from tflayers.runtime.batch import make_batch
from tflayers.runtime.objective import ports_of, scores_of

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 3, "sparse": True}, "dense": {"dim": 3}}


def compiled(loss, activation, opts, target, extern_data=EXTERN_DATA):
    """The logits are the data, and the gradient of `logits/b` is the sum of theirs."""
    network = {
        "logits": {"class": "linear", "from": "data", "n_out": 3, "forward_weights_init": "identity"},
        "output": {"class": "activation", "from": "logits", "activation": activation, "loss": loss, "loss_opts": opts},
    }
    network["output"] |= {"target": target} if target else {}
    return tflayers.compile(network, extern_data)


def scored(net, seqs):
    objectives = net.plan.objectives
    program = net.program("score", net.plan, ports_of(objectives), lambda built: scores_of(built, objectives))
    return program(make_batch(program.inputs, seqs), (0, 0))[0]


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def frames(lengths):
    rng = np.random.default_rng(0)
    return [
        {"data": rng.normal(size=(n, 3)), "classes": rng.integers(0, 3, n), "dense": softmax(rng.normal(size=(n, 3)))}
        for n in lengths
    ]


def ce(x, y):
    return -(y * np.log(softmax(x))).sum(1)


def smoothed(x, y):
    wanted = np.where(y, 0.8, 0.1)
    return (wanted * np.log(wanted / softmax(x))).sum(1)


def bin_ce(x, y, weight=1):
    return -(weight * y * np.log(sigmoid(x)) + (1 - y) * np.log(sigmoid(-x))).mean(1)


# loss, activation, options, target, and each frame's loss from the logits and the target as a distribution
FRAME_WISE = [
    ("ce", "softmax", {"use_fused": False}, "classes", ce),
    ("ce", "log_softmax", {}, "dense", ce),
    ("ce", "softmax", {"label_smoothing": 0.2}, "classes", smoothed),
    ("ce", "softmax", {"focal_loss_factor": 0.5}, "classes", lambda x, y: ce(x, y) * (1 - np.exp(-ce(x, y))) ** 0.5),
    ("ce", "sigmoid", {}, "classes", lambda x, y: -(y * np.log(sigmoid(x))).sum(1)),
    ("ce", "exp", {}, "classes", lambda x, y: -(y * x).sum(1)),
    ("ce", None, {"input_type": "logits", "scale": 3}, "classes", lambda x, y: 3 * ce(x, y)),
    ("ce", None, {"input_type": "log_prob"}, "dense", lambda x, y: -(y * x).sum(1)),
    ("bin_ce", None, {}, "classes", bin_ce),
    ("bin_ce", None, {"pos_weight": 2}, "dense", lambda x, y: bin_ce(x, y, 2)),
    ("mse", None, {"use_normalized_loss": True}, "dense", lambda x, y: ((x - y) ** 2).mean(1) / len(x)),
    ("l1", None, {}, "dense", lambda x, y: abs(x - y).sum(1)),
    ("mean_l1", None, {}, "classes", lambda x, y: abs(x - y).mean(1)),
    ("as_is", "exp", {}, None, lambda x, y: np.exp(x).sum(1)),
]


def slope(function, step=1e-4):
    return [(function(step * unit) - function(-step * unit)) / (2 * step) for unit in np.eye(3)]


def test_every_loss_is_tested():
    elsewhere = {"edit_distance", "sampling_loss", "transducer", "fast_bw", "via_layer"}
    elsewhere |= {"expected_loss", "bleu", "search_score"}
    assert {row[0] for row in FRAME_WISE} | {"ctc"} | elsewhere == {
        name for name, cls in LOSSES.items() if is_builtin(cls)
    }


@pytest.mark.parametrize(("loss", "activation", "opts", "target", "reference"), FRAME_WISE)
def test_frame_wise_loss_and_gradient(loss, activation, opts, target, reference):
    net, seqs = compiled(loss, activation, opts, target), frames([7, 0, 1, 2])
    x, classes, dense = (np.concatenate([seq[key] for seq in seqs]) for key in EXTERN_DATA)
    y = dense if target == "dense" else np.eye(3)[classes]
    total, gradients = net.gradients(seqs)
    assert total == pytest.approx(reference(x, y).sum(), rel=1e-5)
    np.testing.assert_allclose(gradients["logits/b"], slope(lambda b: reference(x + b, y).sum()), atol=1e-4)
    total, gradients = net.gradients(frames([0, 0]))
    assert (total, np.abs(gradients["logits/W"]).max()) == (0, 0)


def test_fake_upper_bound_caps_the_loss_but_not_the_gradient():
    net = compiled("ce", "softmax", {"fake_upper_bound": 5}, "classes")
    loss, gradients = net.gradients([{"data": [[50.0, 0, 0]], "classes": [1]}])
    assert loss == pytest.approx(5)
    np.testing.assert_allclose(gradients["logits/b"], [1, -1, 0], atol=1e-6)


def test_a_confident_mistake_keeps_its_cross_entropy():
    loss, gradients = compiled("ce", "softmax", {}, "classes").gradients([{"data": [[1e4, 0, 0]], "classes": [1]}])
    assert (loss, gradients["logits/b"].tolist()) == (1e4, [1, -1, 0])


@pytest.mark.parametrize(("loss", "activation", "errors"), [("ce", "softmax", 1), ("bin_ce", None, 2 / 3)])
def test_errors_count_real_frames(loss, activation, errors):
    seqs = [{"data": [[1.0, -1, -1], [1, -1, -1]], "classes": [0, 1]}, {"data": [[-1.0, -1, 1]], "classes": [2]}]
    score = scored(compiled(loss, activation, {}, "classes"), seqs)
    assert (score.count, score.errors) == pytest.approx((3, errors))


def test_one_label_for_a_sequence():
    network = {
        "mean": {"class": "reduce", "from": "data", "mode": "mean", "axis": "T"},
        "output": {"class": "softmax", "from": "mean", "loss": "ce", "forward_weights_init": "identity"},
    }
    net = tflayers.compile(network, {"data": {"dim": 3}, "classes": {"dim": 3, "sparse": True, "shape": ()}})
    seqs = [{"data": np.zeros((0, 3)), "classes": 1}, {"data": np.log([[2, 1, 1]] * 2), "classes": 0}]
    assert net.gradients(seqs)[0] == pytest.approx(math.log(3) + math.log(2))


def test_unequal_lengths_name_both_keys():
    with pytest.raises(tflayers.Error, match=r"layer 'output'.*'data'.* 2 frames.*'classes'.* 1\."):
        compiled("ce", "softmax", {}, "classes").gradients([{"data": np.zeros((2, 3)), "classes": [0]}])


@functools.cache
def ctc_net(activation="softmax", classes=2, merge=True, **opts):
    extern_data = {"data": {"dim": 3}, "classes": {"dim": classes, "sparse": True}}
    return compiled("ctc", activation, {"ctc_opts": {"ctc_merge_repeated": merge}, **opts}, "classes", extern_data)


def collapsed(labels):
    return [label for label, _ in itertools.groupby(labels)]


def by_enumeration(logits, target, merge=True):
    log_probs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    paths = itertools.product(range(3), repeat=len(logits))
    fitting = [path for path in paths if [c for c in (collapsed(path) if merge else path) if c != 2] == list(target)]
    return -np.logaddexp.reduce([log_probs[range(len(path)), list(path)].sum() for path in fitting])


def utterance(logits, target):
    return {"data": np.array(logits, float).reshape(-1, 3), "classes": np.array(target, int)}


@pytest.mark.parametrize(
    "opts",
    [
        {},
        {"merge": False},
        {"activation": "1 * softmax", "use_native": True},
        {"activation": None, "output_in_log_space": True},
        {"target_collapse_repeated": True},
    ],
    ids=str,
)
def test_ctc_is_the_sum_over_all_paths(opts):
    rng = np.random.default_rng(0)
    shapes = [(5, [0, 1, 1]), (3, []), (0, []), (1, [1]), (3, [0, 0]), (4, [1, 0])]
    seqs = [utterance(rng.normal(size=(n, 3)), target) for n, target in shapes]
    prepared = collapsed if "target_collapse_repeated" in opts else list

    def reference(batch, bias):
        merge = opts.get("merge", True)
        return sum(by_enumeration(seq["data"] + bias, prepared(seq["classes"]), merge) for seq in batch)

    for batch in (seqs, *([seq] for seq in seqs)):
        loss, gradients = ctc_net(**opts).gradients(batch)
        assert loss == pytest.approx(reference(batch, 0), rel=1e-5)
        np.testing.assert_allclose(gradients["logits/b"], slope(functools.partial(reference, batch)), atol=1e-4)


def test_preprocess_collapse_repeated():
    opts = {"ctc_opts": {"preprocess_collapse_repeated": True, "ignore_longer_outputs_than_inputs": True}}
    net = compiled("ctc", "softmax", opts, "classes", {"data": {"dim": 3}, "classes": {"dim": 2, "sparse": True}})
    assert net.gradients([utterance([0, 0, 0], [1, 1])])[0] == pytest.approx(math.log(3))


def test_a_target_that_cannot_fit_is_reported_and_adds_nothing():
    fits, too_short, no_frames = (utterance(np.zeros((n, 3)), [0, 1, 1]) for n in (4, 3, 0))
    alone = ctc_net().gradients([fits])
    assert alone[0] == pytest.approx(4 * math.log(3))
    with pytest.warns(NetworkWarning, match="layer 'output'.* 2 infeasible CTC targets"):
        loss, gradients = ctc_net().gradients([too_short, fits, no_frames])
    assert loss == alone[0]
    np.testing.assert_allclose(gradients["logits/b"], alone[1]["logits/b"], atol=1e-6)
    assert scored(ctc_net(), [too_short, fits, no_frames]).infeasible.tolist() == [True, False, True]
    with pytest.warns(NetworkWarning, match="1 infeasible"):
        loss, gradients = ctc_net().gradients([no_frames])
    assert (loss, gradients["logits/b"].tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize("size", [200, 1e3, 1e6])
def test_a_confident_mistake_keeps_its_ctc_loss(size):
    seq = utterance([[0, size, 0], [0, 0, size], [size, 0, 0]], [0, 0])
    loss, gradients = ctc_net().gradients([seq])
    assert loss == pytest.approx(size, rel=1e-5)
    np.testing.assert_allclose(gradients["logits/b"], [-1, 1, 0], atol=1e-4)


@pytest.mark.parametrize(("opts", "errors"), [({}, 3), ({"beam_width": 4}, 2), ({"merge": False}, 4)], ids=str)
def test_ctc_errors_are_edit_distances(opts, errors):
    seqs = [
        utterance(9 * np.eye(3)[[0, 0, 2, 1]], [0, 1]),
        utterance(np.log([[0.4, 1e-3, 0.6]] * 2), [0]),  # the best path is silent, but the best labels are [0]
        utterance([], [1]),
        utterance([9, 0, 0], []),
    ]
    score = scored(ctc_net(**opts), seqs)
    assert (score.count, score.error_count, score.errors) == (3, 4, errors)  # one label cannot fit
    assert scored(ctc_net(**opts), [utterance([], [])]).errors == 0


def test_the_targets_classes_may_include_the_blank_but_the_target_may_not():
    assert ctc_net(classes=3).gradients([utterance([0, 0, 0], [1])])[0] == pytest.approx(math.log(3))
    with pytest.raises(tflayers.Error, match=r"layer 'output'.*holds the blank, class 2"):
        ctc_net(classes=3).gradients([utterance([0, 0, 0], [2])])


def test_merged_axes_lose_no_data_to_the_mask():
    network = {
        "merged": {"class": "merge_dims", "from": "data", "axes": ["dim:2", "T"]},
        "output": {"class": "copy", "from": "merged", "loss": "as_is"},
    }
    net = tflayers.compile(network, {"data": {"shape": (2, None), "feature_dim_axis": None}})
    assert net.gradients([{"data": [[1.0, 2], [3, 4]]}, {"data": np.zeros((2, 3))}])[0] == 10
