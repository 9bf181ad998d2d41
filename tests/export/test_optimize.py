"""An export is an inference graph."""

import pytest

from tests.export.exporting import assert_same, exported, ops_of, trained, without_folding
from tests.networks import EXTERN_DATA, conv, linear, sequences
from tflayers import Dim
from tflayers.export.freezing import ExportRequest, freeze, prepared
from tflayers.layers.combine import CombineLayer
from tflayers.layers.norm import BatchNormLayer

FEATURE, INPUT = Dim(4, name="feature"), Dim(3, name="input")
NORM = {"class": "batch_norm", "from": "first"}
TRAINING = {"class": "run_state", "key": "train_flag"}


def variable(*shape):
    return {"class": "variable", "shape": shape}


def combine(kind, *sources):
    return {"class": "combine", "kind": kind, "from": list(sources)}


def left_over(net, layers=("output",)):
    """The norms and the arithmetic on frames that the export still needs."""
    plan, _ = prepared(net, ExportRequest(layers))
    nodes = [plan.nodes[index] for index in plan.needed(map(plan.port, layers))]
    return [node.path for node in nodes if isinstance(node.layer, BatchNormLayer | CombineLayer)]


FOLDED = {
    "conv": {"first": conv("data", strides=2, with_bias=False), "output": NORM},
    "option": {"output": conv("data", 6, groups=3, batch_norm={"use_std": False})},
    "transposed_weights": {"first": linear("data", 3, use_transposed_weights=True), "output": NORM},
    "embedding": {"first": linear("data:classes"), "output": {**NORM, "use_shift": False, "param_version": 0}},
    "transposed_conv": {
        "first": {"class": "transposed_conv", "from": "data", "filter_size": (3,), "strides": 2, "n_out": 3},
        "output": {**NORM, "dropout": 0.3},
    },
    "shared_weights": {
        "other": linear("data", 3),
        "first": linear("other", 3, reuse_params="other"),
        "output": NORM,
    },
    "in_a_loop": {
        "output": {
            "class": "rec",
            "from": "data",
            "unit": {"first": linear(["data:source", "prev:output"]), "output": {**NORM, "n_out": 4}},
        }
    },
    "spelt_out": {
        **{name: variable(FEATURE) for name in ("mean", "var", "bias")},
        "W": variable(FEATURE, INPUT),
        "training": TRAINING,
        "first": {
            "class": "linear",
            "from": "data",
            "out_dim": FEATURE,
            "weights": "W",
            "weights_axes": (INPUT, FEATURE),
            "bias": "bias",
        },
        "own": {"class": "reduce_batch", "from": "first", "mode": "mean", "axes": "T"},
        "centre": {"class": "cond", "condition": "training", "true_layer": "own", "false_layer": "mean"},
        "centred": combine("sub", "centre", "first"),
        "deviation": {"class": "activation", "from": "var", "activation": "sqrt"},
        "output": combine("truediv", "centred", "deviation"),
    },
}


@pytest.mark.parametrize(("name", "version"), [*((name, 24) for name in FOLDED), ("conv", 0)])
def test_batch_norm_is_folded(name, version, tmp_path):
    net = trained(FOLDED[name], behavior_version=version)
    assert left_over(net) == [] != left_over(without_folding(net))
    model, _ = exported(tmp_path, net, "frozen")
    assert_same(model.run(sequences()), net.run(sequences()))


def test_folding_takes_the_norm_out_of_the_graph():
    net = trained(FOLDED["conv"])
    assert ops_of(freeze(without_folding(net), ExportRequest(["output"])))["Rsqrt"] == 1
    assert ops_of(freeze(net, ExportRequest(["output"])))["Rsqrt"] == 0


@pytest.mark.parametrize(
    ("network", "layers", "version"),
    [
        ({"first": linear("data"), "output": {**NORM, "force_sample": True, "use_sample": 0.5}}, ["output"], 24),
        ({"first": linear("data", activation="relu"), "output": NORM}, ["output"], 24),
        ({"first": linear("data"), "output": NORM}, ["output", "first"], 24),
        ({"first": linear("data"), "norm": NORM, "output": linear(["norm", "first"])}, ["output"], 24),
        ({"first": linear("data"), "output": {**NORM, "dropout": 0.5, "dropout_on_forward": True}}, ["output"], 24),
        (
            {
                "wide": {"class": "split_dims", "from": "data", "axis": "F", "dims": (3, 1)},
                "linear": linear("wide", 3),
                "first": {"class": "reinterpret_data", "from": "linear", "set_axes": {"F": 2}},
                "output": NORM,
            },
            ["output"],
            24,
        ),
    ],
    ids=["forced", "activation", "exported", "read_twice", "noise", "other_axis"],
)
def test_batch_norm_stays_where_folding_would_change_a_result(network, layers, version):
    assert len(left_over(trained(network, behavior_version=version), layers)) == 1


def test_what_only_training_needs_is_gone(tmp_path):

    network = {
        "training": TRAINING,
        "testing": {"class": "activation", "from": "training", "activation": "logical_not"},
        "hint": linear("data:classes", 3),
        "hinted": {"class": "reinterpret_data", "from": "hint", "size_base": "data"},
        "input": {"class": "switch", "condition": "testing", "true_from": "data", "false_from": "mixed"},
        "mixed": {"class": "eval", "from": ["data", "hinted"], "eval": "source(0) + source(1)"},
        "side": {"class": "copy", "from": "input", "extra_deps": ["data:other"]},
        "output": {"class": "softmax", "from": "side", "dropout": 0.5, "loss": "ce", "L2": 0.1},
    }
    net = trained(network, {**EXTERN_DATA, "other": {"dim": 2}})
    ops = ops_of(freeze(net, ExportRequest(["output"])))
    assert ops["Placeholder"] == 2
    assert not [op for op in ops if any(word in op for word in ("Var", "Random", "Assert", "If", "Entropy"))]
    model, _ = exported(tmp_path, net, "frozen")
    whole = [{**seq, "other": [[0, 0]]} for seq in sequences()]
    assert_same(model.run([{"data": seq["data"]} for seq in whole]), net.run(whole))
