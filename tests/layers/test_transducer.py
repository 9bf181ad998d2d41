import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
import tflayers.frontend as rf
from tests.layers.transducer_reference import log_softmax, over_all_paths
from tflayers import Dim, Error, batch_dim
from tflayers.compiler.transducer import transducer_of
from tflayers.errors import NetworkWarning
from tflayers.layers.kernels.transducer import Lattice, all_cells, arc_scores, band, lattice_loss, with_delay_penalty

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 4, "sparse": True}}
SIZES = st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=1, max_size=4)
seeded = settings(max_examples=25, deadline=None, derandomize=True)


@functools.cache
def kernels(by_frame):
    def run(frames, labels, logits, classes, size):
        cells = all_cells(lattice := Lattice(frames, labels, by_frame))
        arcs = with_delay_penalty(lattice, cells, arc_scores(logits, classes), 0.3 * by_frame)
        losses, shares = lattice_loss(lattice, cells, arcs)
        return losses, tf.gradients(losses, logits)[0], band(lattice, cells, shares, size)

    counts = tf.TensorSpec([None], tf.int64)
    specs = counts, counts, tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2], tf.int64), tf.TensorSpec([], tf.int64)
    return tf.function(run, specs, autograph=False)


def through_kernels(lattices, *, by_frame=False, size=2):
    """Each lattice is its logits over two labels and the blank, and its target."""
    classes = [np.tile([[2, label] for label in [*labels, 0]], (len(x), 1)) for x, labels in lattices]
    logits = np.concatenate([x.reshape(-1, 3) for x, _ in lattices]).astype(np.float32)
    frames, counts = ([len(one[part]) for one in lattices] for part in (0, 1))
    result = kernels(by_frame)(frames, counts, logits, np.concatenate(classes), size)
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), result)


def random_lattices(sizes, seed, spread=2):
    rng = np.random.default_rng(seed)
    return [(rng.normal(0, spread, (frames, count + 1, 3)), rng.integers(0, 2, count)) for frames, count in sizes]


@seeded
@given(SIZES, st.booleans(), st.integers(0, 99), st.sampled_from([0, 2, 100]))
def test_loss_and_gradient_are_those_of_all_paths(sizes, by_frame, seed, spread):
    lattices = random_lattices([(max(t, u * by_frame), u) for t, u in sizes], seed, spread)
    losses, gradient, _ = through_kernels(lattices, by_frame=by_frame)
    wanted = [over_all_paths(*one, one_label_per_frame=by_frame, delay_penalty=0.3 * by_frame) for one in lattices]
    np.testing.assert_allclose(losses, [loss for loss, _ in wanted], rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(gradient, np.concatenate([one.reshape(-1, 3) for _, one in wanted]), atol=1e-4)


def test_impossible_classes_are_no_trouble():
    ((logits, labels),) = random_lattices([(4, 2)], 0)
    logits[:2, 0, labels[0]] = logits[3, 1, 2] = -np.inf
    (loss,), gradient, _ = through_kernels([(logits, labels)])
    wanted = over_all_paths(logits, labels)
    np.testing.assert_allclose([loss, *gradient.ravel()], [wanted[0], *wanted[1].ravel()], atol=1e-5)


def test_a_long_sequence_loses_no_precision():
    ((logits, labels),) = random_lattices([(1500, 200)], 0)
    scores = log_softmax(logits.astype(np.float32))
    blank, label = scores[..., 2], scores[:, np.arange(200), labels]

    def forward(blank, label):  # in float64, a position at a time
        stayed = np.cumsum(np.pad(blank, ((1, 0), (0, 0))), 0)
        paths = stayed.copy()
        for u in range(1, 201):
            paths[:, u] += np.logaddexp.accumulate(paths[:, u - 1] + label[:, u - 1] - stayed[:, u])
        return paths

    before, after = forward(blank[:-1], label), forward(blank[-2::-1, ::-1], label[::-1, ::-1])[::-1, ::-1]
    (loss,), gradient, _ = through_kernels([(logits, labels)])
    assert loss == pytest.approx(-before[-1, -1] - blank[-1, -1], rel=1e-6)
    visits = np.exp(before + after - before[-1, -1])
    other = 1 - np.array(labels)  # no arc has this class, so its gradient is its probability times the visits
    at = slice(None), np.arange(200), other
    np.testing.assert_allclose(gradient.reshape(scores.shape)[at], np.exp(scores[at]) * visits[:, :-1], atol=2e-4)


@seeded
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 15)), min_size=1, max_size=3), st.booleans(), st.data())
def test_a_path_leads_through_every_band(sizes, by_frame, data):
    sizes, size = [(max(t, u * by_frame), u) for t, u in sizes], data.draw(st.integers(2, 5))
    lattices = random_lattices(sizes, data.draw(st.integers(0, 99)), 8)
    cells = through_kernels(lattices, by_frame=by_frame, size=size)[2]
    for row, (frames, count) in enumerate(sizes):
        reached = {0}
        for frame in range(frames):
            inside = set(cells.position[(cells.sequence == row) & (cells.frame == frame)].tolist())
            assert len(inside) == min(count + 1, max(size, 0 if by_frame else -(-count // frames) + 1))
            assert inside <= set(range(count + 1))
            reached &= inside
            reached |= {u + 1 for u in reached} if by_frame else {u for u in inside if u >= min(reached)}
        assert count in reached


@pytest.mark.parametrize("by_frame", [False, True])
def test_the_band_follows_a_sharp_alignment(by_frame):
    times, logits = [1, 2, 3, 4, 10, 11], np.zeros((12, 7, 3))
    logits[..., 2] = 20
    logits[times, range(6), 0] = 40
    cells = through_kernels([(logits, [0] * 6)], by_frame=by_frame)[2]
    path = {(frame, sum(time < frame + extra for time in times)) for frame in range(12) for extra in {0, 1 - by_frame}}
    assert path <= set(zip(cells.frame.tolist(), cells.position.tolist(), strict=True))


def sequences(sizes=((4, 2), (1, 3), (3, 0), (0, 0), (5, 4))):
    rng = np.random.default_rng(0)
    return [{"data": rng.normal(size=(t, 3)).astype("float32"), "classes": rng.integers(0, 4, u)} for t, u in sizes]


def composite(**options):
    return {"output": {"class": "transducer", "target": "classes", "predictor_dim": 4, "joiner_dim": 3, **options}}


def by_hand(**changes):
    network = {
        "encoder": {"class": "linear", "from": "data", "n_out": 3},
        "embedding": {"class": "linear", "from": "data:classes", "n_out": 3},
        "predictor": {"class": "prefix_in_time", "from": "embedding"},
        "sum": {"class": "combine", "kind": "add", "from": ["predictor", "encoder"], "activation": "tanh"},
        "output": {"class": "softmax", "from": "sum", "loss": "transducer", "target": "classes"},
    }
    network["sum"]["allow_broadcast_all_sources"] = True
    return {name: network.get(name, {}) | changes.get(name, {}) for name in network | changes}


def assert_close(got, wanted):
    np.testing.assert_allclose(got[0], wanted[0], rtol=1e-5)
    for name, gradient in wanted[1].items():
        np.testing.assert_allclose(got[1][name], gradient, atol=2e-5, err_msg=name)


def test_a_joiner_on_the_real_cells_equals_one_on_the_padded_lattice():
    """The second joiner multiplies by 1 in a formula that might read along time, so it is not split."""
    mean = {"class": "reduce", "mode": "sum", "axes": "T", "from": "encoder"}
    joiner = {"mean": mean, "gated": {"class": "combine", "kind": "mul", "from": ["sum", "mean"]}}
    joiner |= {"norm": {"class": "layer_norm", "from": "gated"}, "output": {"from": "norm"}}
    whole = {"class": "eval", "from": "norm", "eval": lambda source, **_: source(0) * 1}
    networks = by_hand(**joiner), by_hand(**joiner | {"whole": whole, "output": {"from": "whole"}})
    split, unsplit = (tflayers.compile(network, EXTERN_DATA) for network in networks)
    parts, other = (transducer_of(net.plan, net.plan.objectives[0]) for net in (split, unsplit))
    names = [[split.plan.template(port).name for port in ports] for ports in parts[5:9]]
    assert (names, parts.obstacle) == ([["encoder"], ["predictor"], ["mean"], []], None)
    assert "layer 'whole' (eval) may read along" in other.obstacle
    unsplit.set_params(split.get_params())
    seqs = sequences()
    assert_close(result := split.gradients(seqs), unsplit.gradients(seqs))
    logits = [np.log(one["output"].swapaxes(0, 1)) for one in split.run(seqs)]
    assert result[0] == pytest.approx(
        sum(over_all_paths(x, seq["classes"])[0] for x, seq in zip(logits, seqs, strict=True)), 1e-5
    )
    with pytest.warns(NetworkWarning, match="1 infeasible transducer target does not fit"):
        assert_close(split.gradients([*seqs, *sequences([(0, 2)])]), result)
    assert split.gradients(sequences([(0, 0)]))[0] == 0


def test_the_padded_lattice_is_not_computed():
    net = tflayers.compile(composite(), EXTERN_DATA)
    long_and_many = sequences([(4000, 0), (0, 4000), *[(0, 0)] * 300])  # padded, its logits would take 100 GB
    with pytest.warns(NetworkWarning, match="infeasible"):
        assert np.isfinite(net.gradients(long_and_many)[0])


def test_a_band_that_covers_everything_gives_the_full_loss():
    shared = {"one_label_per_frame": True, "delay_penalty": 0.2}
    options = shared | {"prune_range": 5, "simple_scale": 0}
    full, pruned = (
        tflayers.compile(composite(predictor="lstm", loss_opts=one), EXTERN_DATA) for one in (shared, options)
    )
    pruned.set_params(full.get_params())
    with pytest.warns(NetworkWarning, match="1 infeasible transducer target does not fit .* sequence 1"):
        assert_close(pruned.gradients(sequences()), full.gradients(sequences()))


def test_the_pruned_loss_adds_the_simple_one_and_follows_the_alone_rule():
    options = {"prune_range": 2, "simple_scale": 1e4, "simple_smoothing": 0}
    net, seqs = tflayers.compile(composite(loss_opts=options), EXTERN_DATA), sequences()
    sides = net.run(seqs, ["output/simple_encoder", "output/simple_predictor"])
    logits = [one["output/simple_encoder"][:, None] + one["output/simple_predictor"] for one in sides]
    simple = sum(over_all_paths(x, seq["classes"])[0] for x, seq in zip(logits, seqs, strict=True))
    together, alone = net.gradients(seqs), [net.gradients([seq]) for seq in seqs]
    assert 0 < together[0] - 1e4 * simple < 100
    assert together[0] == pytest.approx(sum(loss for loss, _ in alone), 1e-6)
    for name, gradient in together[1].items():
        np.testing.assert_allclose(gradient, sum(one[name] for _, one in alone), atol=1e-5 * np.abs(gradient).max())


def test_each_batch_must_have_one_more_position_than_labels():
    extern_data = {"data": {"shape": (None, None, 5)}, "classes": EXTERN_DATA["classes"]}
    net = tflayers.compile({"output": {"class": "copy", "loss": "transducer"}}, extern_data)
    seqs = [{"data": np.zeros((2, 3, 5)), "classes": [0] * count} for count in (2, 3)]
    assert net.gradients(seqs[:1])[0] == pytest.approx(-np.log(3 / 5**4))
    with pytest.raises(Error, match=r"sequence 1: .* have 3 positions .* one more than the 3 labels"):
        net.gradients(seqs)


def test_logits_may_come_from_a_loop():
    unit = {
        "sum": {"class": "combine", "kind": "add", "from": ["data:source", "base:encoder"], "activation": "tanh"},
        "output": {"class": "copy", "from": "sum"},
    }
    network = by_hand(output={"from": "loop"}, loop={"class": "rec", "from": "predictor", "unit": unit})
    del network["sum"]
    looped, plain = (tflayers.compile(one, EXTERN_DATA) for one in (network, by_hand()))
    looped.set_params(plain.get_params())
    assert_close(looped.gradients(sequences()), plain.gradients(sequences()))


@pytest.mark.parametrize("search", [False, True])
def test_modules_are_split_like_a_dict(search):
    time, labels, features, classes = Dim(None), Dim(None), Dim(3), Dim(4)
    extern_data = {"data": {"dims": [batch_dim, time, features]}}
    extern_data["classes"] = {"dims": [batch_dim, labels], "sparse_dim": classes}

    def step(*, model, extern_data):
        targets = {"targets": extern_data["classes"], "targets_spatial_dim": labels}
        model(extern_data["data"], spatial_dim=time, **targets).mark_as_loss("transducer")

    def get_model():
        return rf.Transducer(features, classes, predictor="lstm", prune_range=3)

    plan = tflayers.infer(rf.to_network(get_model, step, extern_data, behavior_version=24), extern_data, search=search)
    parts = transducer_of(plan, *plan.objectives)
    assert (len(parts.encoder), len(parts.predictor), parts.whole, parts.axes) == (1, 1, (), (time, labels + 1))
    assert plan.params_of(port.node for port in parts.shared) == ["joiner.logits.bias", "joiner.logits.weight"]


@pytest.mark.parametrize(("target", "blank", "classes"), [("data", -1, 5), ("layer:text", -1, 5), ("data", 0, 4)])
def test_the_class_takes_any_target_and_blank(target, blank, classes):
    options = {"from": "data:audio", "target": target, "loss_opts": {"blank_index": blank, "prune_range": 2}}
    network = composite(**options) | {"text": {"class": "copy", "from": "data"}}
    params = tflayers.infer(network, {"audio": {"dim": 3}, "data": EXTERN_DATA["classes"]}).params
    assert params["output/embedding/W"] == (4, 4)
    assert {params[f"output/{name}/b"] for name in ("logits", "simple_encoder", "simple_predictor")} == {(classes,)}


def test_the_warm_up_moves_the_weight_from_the_simple_loss_to_the_pruned_one():
    network = composite(dropout=0, loss_opts={"prune_range": 2, "prune_warmup_steps": 2, "simple_scale": 0})
    net, seqs = tflayers.compile(network, EXTERN_DATA), sequences()
    trainer = tflayers.Trainer(net, optimizer={"class": "sgd"}, learning_rate=1e-20)
    first, second, pruned, later = (trainer.step(seqs) for _ in range(4))
    assert (second, later) == pytest.approx(((first + pruned) / 2, pruned), 1e-5)
    assert first != pytest.approx(pruned, 0.01)


def test_training_has_the_delay_penalty_only_after_its_warm_up():
    extern_data = {"data": {"shape": (None, None, 5)}, "classes": EXTERN_DATA["classes"]}
    options = {"delay_penalty": 0.5, "delay_warmup_steps": 2}
    network = {"output": {"class": "linear", "from": "data", "loss": "transducer", "loss_opts": options}}
    net = tflayers.compile(network, extern_data)
    seqs = [{"data": np.random.default_rng(0).normal(size=(4, 3, 5)), "classes": [1, 0]}]
    logits = seqs[0]["data"] @ net.get_params()["output/W"]
    plain, penalised = (over_all_paths(logits, [1, 0], delay_penalty=one)[0] for one in (0, 0.5))
    trainer = tflayers.Trainer(net, optimizer={"class": "sgd"}, learning_rate=1e-20)
    assert [trainer.step(seqs) for _ in range(3)] == pytest.approx([plain, plain, penalised], 1e-5)


_SAME = {"class": "conv", "from": "data", "n_out": 2, "filter_size": (3,), "padding": "same"}


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (by_hand(predictor={"class": "copy"}), "one more position .* prefix_in_time"),
        (by_hand(predictor={"class": "postfix_in_time"}), "'predictor' reads the label that it is to predict"),
        (composite(predictor={"output": _SAME}), "reads the label that it is to predict"),
        (by_hand(output={"from": "encoder"}), r"must be \[batch, time, label position, classes\]"),
        (by_hand(output={"n_out": 7}), "has 7 classes, but needs the target's 4 and a blank"),
        (by_hand(output={"n_out": 4}), None),
        (by_hand(output={"loss_opts": {"prune_range": 3}}), "'prune_range' needs 'simple_encoder' too"),
        (composite(loss_opts={"prune_range": 1}), "'prune_range' must be a whole number from 2"),
        (composite(prune_range=5), "'prune_range' belongs to its loss"),
        (composite(target=None), "'target' must name the labels"),
        (composite(target="class"), "no key 'class'. Did you mean 'classes'"),
        (composite(target="data"), "'data'.* must be a sequence of class indices"),
        (composite(predictor="ltsm"), "option 'predictor' must be .* Did you mean 'lstm'"),
    ],
)
def test_mistakes_are_refused_with_their_fix(network, message):
    caught = (
        pytest.raises(Error, match=message) if message else pytest.warns(NetworkWarning, match="transducer's blank")
    )
    with caught:
        tflayers.infer(network, EXTERN_DATA)


def test_what_cannot_be_shown_to_be_right_is_warned_of():
    backwards = {"output": {"class": "rec", "unit": "lstm", "direction": -1, "n_out": 2, "from": "data"}}
    with pytest.warns(NetworkWarning, match="may read the label that it is to predict"):
        tflayers.infer(composite(predictor=backwards), EXTERN_DATA)
    simple = {"class": "linear", "target": "classes", "with_blank": True}
    options = {"prune_range": 2, "simple_encoder": "a", "simple_predictor": "b"}
    network = by_hand(
        a=simple | {"from": "encoder"},
        b=simple | {"from": "predictor"},
        summed={"class": "cumsum", "from": "sum", "axis": "T"},
        output={"from": "summed", "loss_opts": options},
    )
    with pytest.warns(NetworkWarning, match=r"layer 'summed' \(cumsum\) may read along .* in spite of 'prune_range'"):
        tflayers.infer(network, EXTERN_DATA)
