"""Sums and maxima over alignments, against the enumeration of all paths."""

from dataclasses import replace

import numpy as np
import pytest

import tflayers
from tests.export.exporting import exported
from tests.layers.cases.alignment import all_paths, best_path, soft_alignment
from tests.layers.test_losses import slope
from tflayers import Error, NetworkWarning
from tflayers.runtime.objective import loss_and_gradients, ports_of, scores_of

EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 2, "sparse": True}, "states": {"dim": 3, "sparse": True}}
KEYS = {"ctc": "classes", "rna": "classes", "hmm": "states"}
MODEL = {
    "shift": {"class": "variable", "shape": (3,), "init": 0, "add_batch_axis": False},
    "logits": {"class": "combine", "kind": "add", "from": ["data", "shift"]},
    "prob": {"class": "activation", "from": "logits", "activation": "softmax"},
}


def sequences(shapes=((5, [0, 1, 1]), (1, [1]), (4, [1, 0]), (3, [0, 0]))):
    rng = np.random.default_rng(0)
    return [
        {"data": rng.normal(size=(n, 3)), "classes": np.array(y, int), "states": np.array(y, int)} for n, y in shapes
    ]


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def bw(automaton, **options):
    given = {"align_target": automaton, "align_target_key": KEYS[automaton], "input_type": "prob"}
    return {"class": "fast_bw", "from": "prob", **given, **options}


def full_sum(seq, automaton, shift=0):
    totals = all_paths(log_softmax(seq["data"] + shift), seq["classes"], automaton)[1]
    return -np.logaddexp.reduce(totals) if len(totals) else 0


def assert_trains_on(layers, reference, seqs):
    loss, gradients = tflayers.compile(MODEL | layers, EXTERN_DATA).gradients(seqs)
    assert loss == pytest.approx(sum(reference(seq, 0) for seq in seqs), rel=1e-5)
    (gradient,) = gradients.values()
    np.testing.assert_allclose(gradient, slope(lambda shift: sum(reference(seq, shift) for seq in seqs)), atol=1e-4)


@pytest.mark.parametrize("automaton", KEYS)
def test_soft_and_best_alignments(automaton):
    best = {"from": "logits", "align_target": f"data:{KEYS[automaton]}", "topology": automaton, "input_type": "logits"}
    layers = {"output": bw(automaton), "best": {"class": "forced_align", **best, "is_output_layer": True}}
    net, seqs = tflayers.compile(MODEL | layers, EXTERN_DATA), sequences()
    names = ["output", "output/loss", "best", "best/scores"]
    seqs += sequences([(0, [])] + [(3, [])] * (automaton != "hmm"))
    for seq, found in zip(seqs, net.run(seqs, names), strict=True):
        scores = log_softmax(seq["data"])
        np.testing.assert_allclose(found["output"], soft_alignment(scores, seq["classes"], automaton), atol=1e-5)
        assert found["output/loss"] == pytest.approx(full_sum(seq, automaton), abs=1e-5)
        assert found["best"].tolist() == best_path(scores, seq["classes"], automaton).tolist()
        assert found["best/scores"] == pytest.approx(all_paths(scores, seq["classes"], automaton)[1].max(), abs=1e-5)
    (tied,) = net.run([seqs[0] | {"data": np.zeros((5, 3))}], names)
    assert tied["best"].tolist() in all_paths(np.zeros((5, 3)), [0, 1, 1], automaton)[0]
    with pytest.raises(Error, match=r"sequence 1.*layer 'best'.*no path spells its 3 labels in its 2 frames"):
        net.run(sequences([(1, [1]), (2, [0, 1, 0])]), names)


@pytest.mark.parametrize("automaton", KEYS)
def test_the_loss_fast_bw_is_the_full_sum(automaton):
    loss = {"loss": "fast_bw", "loss_opts": {"align_target": automaton}, "target": KEYS[automaton]}
    seqs = [*sequences(), *sequences([(1, [0, 1])])]
    with pytest.warns(NetworkWarning, match="1 infeasible"):
        assert_trains_on(
            {"output": {"class": "copy", "from": "prob", **loss}}, lambda seq, b: full_sum(seq, automaton, b), seqs
        )


def test_via_layer_trains_on_a_mix_of_soft_alignments():
    mix = {"from": ["ctc", "rna"], "eval": "0.25 * source(0) + 0.75 * source(1)", "eval_for_output_loss": True}
    options = {"align_layer": "mix", "loss_wrt_to_act_in": "softmax"}
    layers = {"ctc": bw("ctc"), "rna": bw("ctc", ctc_opts={"label_loop": False}), "mix": {"class": "eval", **mix}}
    layers["output"] = {"class": "copy", "from": "prob", "loss": "via_layer", "loss_opts": options}
    seqs = [*sequences(), *sequences([(1, [0, 1])])]  # the last has no path, and must give no gradient
    assert_trains_on(layers, lambda seq, b: 0.25 * full_sum(seq, "ctc", b) + 0.75 * full_sum(seq, "rna", b), seqs)


def test_via_layer_takes_any_gradient():
    options = {"error_signal_layer": "signal", "loss_layer": "value"}
    layers = {
        "signal": {"class": "eval", "from": "logits", "eval": "2 * source(0)"},
        "value": {"class": "activation", "from": "logits", "activation": "square"},
        "output": {"class": "copy", "from": "logits", "loss": "via_layer", "loss_opts": options},
    }
    assert_trains_on(layers, lambda seq, b: np.sum((seq["data"] + b) ** 2), sequences())


def test_the_options_of_ctc_loss():
    def layer(**options):
        return {"class": "ctc_loss", "logits": "logits", "targets": "data:classes", "loss": "as_is", **options}

    def reference(seq, shift):
        scores, labels = seq["data"] + shift, seq["classes"]
        raw, best = all_paths(scores, labels, "ctc")[1], all_paths(log_softmax(scores), labels, "rna")[1].max()
        return -np.logaddexp.reduce(raw) - 2 * best

    layers = {"output": layer(logits_normalized=True), "best": layer(max_approx=True, label_loop=False, loss_scale=2)}
    assert_trains_on(layers, reference, sequences())


def ctc(**options):
    loss = {"loss": "ctc", "loss_opts": {"output_in_log_space": True, "ctc_opts": options}}
    return tflayers.compile(MODEL | {"output": {"class": "copy", "from": "logits", **loss}}, EXTERN_DATA)


def test_grad_wrt_softmax_in_adds_the_probabilities():
    seqs = sequences()
    loss, gradients = ctc(logits_normalize=False, grad_wrt_softmax_in=True).gradients(seqs)
    assert loss == pytest.approx(-sum(np.logaddexp.reduce(all_paths(s["data"], s["classes"], "ctc")[1]) for s in seqs))
    wanted = sum((np.exp(s["data"]) - soft_alignment(s["data"], s["classes"], "ctc")).sum(0) for s in seqs)
    np.testing.assert_allclose(*gradients.values(), wanted, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"ctc_merge_repeated": False, "logits_normalize": False}], ids=str)
@pytest.mark.filterwarnings("ignore:.*infeasible")
def test_ctc_for_a_gpu_has_the_same_results(options):
    on_gpu, on_cpu = ctc(**options), ctc(**options)
    on_gpu.target, on_cpu.target = (replace(on_cpu.target, processor=name) for name in ("gpu", "cpu"))
    long = [(700, np.random.default_rng(0).integers(0, 2, 150)), (2, [0, 0, 1]), (3, []), (0, [])]
    confident = sequences([(3, [0, 0])])
    confident[0]["data"] = 1e6 * np.eye(3)[[1, 2, 0]]
    for seqs in (sequences(), sequences(long), sequences([(0, [])]), confident):
        (loss, gradients), (wanted_loss, wanted) = on_gpu.gradients(seqs), on_cpu.gradients(seqs)
        assert loss == pytest.approx(wanted_loss, rel=1e-5)
        np.testing.assert_allclose(*gradients.values(), *wanted.values(), atol=1e-3, equal_nan=False)


def test_a_training_step_for_a_gpu_has_no_op_that_needs_the_host():
    """CTCLoss has no GPU kernel, and the host must wait for the size of a Where."""
    used = {}
    for processor in ("cpu", "gpu"):
        net = ctc()
        net.target, losses = replace(net.target, processor=processor), net.plan.objectives

        def finish(lowering, losses=losses):
            return loss_and_gradients(lowering, losses, scores_of(lowering, losses))

        step = net.program("step", net.plan, ports_of(losses), finish, training=True, differentiating=True)
        used[processor] = {op.type for op in step.function.graph.get_operations()}
    assert {"CTCLoss", "Where"} <= used["cpu"] - used["gpu"]


def via(**options):
    return {"class": "copy", "from": "prob", "loss": "via_layer", "loss_opts": options}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (bw("ctc", align_target_key=None), "'align_target_key' is missing"),
        (bw("hmm", align_target_key="classes"), "have 3 classes, but need the target's 2"),
        (bw("ctc", sprint_opts={"a": 1}), "'sprint_opts' needs the external RASR"),
        (bw("ctc", ctc_opts={"blank_idx": 3}), "'blank_idx' is 3"),
        (bw("ctc", align_target="staircase"), "'align_target' must be"),
        ({"class": "forced_align", "align_target": "data:states", "topology": "ctc", "input_type": "prob"}, "included"),
        ({"class": "ctc_loss", "from": "data", "logits": "logits", "targets": "data:classes"}, "another name"),
        (via(), "exactly one of the options 'align_layer' and 'error_signal_layer'"),
        (via(align_layer="logits"), "sub-layer 'loss' of 'logits'.*'loss_layer'"),
        (via(align_layer="soft", loss_wrt_to_act_in="exp"), "must end in the activation 'exp'"),
    ],
)
def test_mistakes_are_named(layer, message):
    with pytest.raises(Error, match=f"layer 'output'.*{message}"):
        tflayers.infer(MODEL | {"soft": bw("ctc"), "output": layer}, EXTERN_DATA)


@pytest.mark.parametrize(
    "options",
    [{"align_target": "data:classes"}, {"align_target": "data:states", "blank_included": True, "blank_idx": 0}],
    ids=["further blank", "blank among the labels"],
)
def test_an_export_is_verified_on_labels_that_fit_their_frames(tmp_path, options):
    network = {
        "fewer": {"class": "pool", "from": "data", "mode": "max", "pool_size": (2,)},
        "output": {"class": "forced_align", "from": "fewer", "topology": "ctc", "input_type": "logits", **options},
    }
    net, seqs = tflayers.compile(network, EXTERN_DATA), sequences([(8, [1, 1])])
    model, _ = exported(tmp_path, net, "frozen")
    assert model.run(seqs)[0]["output"].tolist() == net.run(seqs)[0]["output"].tolist()
