"""Every layer gives the same step by step as hoisted, and as it does outside a loop."""

import re

import numpy as np
import pytest

import tflayers
from tests.layers.case import source_name
from tests.layers.cases import CASES

STEPS = (3, 0, 1, 4, 2, 1)


def looped(case, hoisted):
    """The case's layer runs at every step on the whole sequence, so each step must give its reference."""
    sources = {
        source_name(key): {"class": "switch", "condition": "always", "true_from": f"base:data:{key}", "false_from": 0}
        for key in case.extern_data
    }
    unit = {
        "always": {"class": "compare", "from": ":i", "kind": "greater_equal", "value": 0},
        **case.network,
        **sources,
    }
    return {"output": {"class": "rec", "from": "data:steps", "unit": unit, "optimize_move_layers_out": hoisted}}


def fits_a_loop(case):
    """A loop refuses axes whose lengths depend on values, to reduce the batch, to take a gradient and to change a
    variable. A data key means its frame there.
    """
    plan = tflayers.infer(case.network, case.extern_data, behavior_version=case.behavior_version)
    makes_lengths = any(node.new_dims for node in plan.nodes if node.layer is not None)
    return (
        not makes_lengths
        and not plan.loops
        and case.layer["class"]
        not in ("random", "reduce_batch", "accumulate_mean", "gradient", "variable_assign", "variable_read")
        and not re.search("'data:|'target'|'mask'", repr((case.layer, case.others)))
    )


ONE_FOR_EACH_CLASS = list({case.layer["class"]: case for case in reversed(CASES) if fits_a_loop(case)}.values())


@pytest.mark.parametrize("hoisted", [True, False], ids=["hoisted", "stepwise"])
@pytest.mark.parametrize("case", ONE_FOR_EACH_CLASS, ids=str)
def test_a_layer_means_the_same_inside_a_loop(case, hoisted):
    extern_data = case.extern_data | {"steps": {"dim": 1}}
    net = tflayers.compile(looped(case, hoisted), extern_data, behavior_version=case.behavior_version)
    params = {name.removeprefix("output/rec/output/"): value for name, value in net.get_params().items()}
    seqs = [seq | {"steps": np.zeros((count, 1))} for seq, count in zip(case.sequences(), STEPS, strict=False)]
    for seq, result in zip(seqs, net.run(seqs), strict=True):
        want = np.asarray(case.reference(seq, params))
        assert len(result["output"]) == len(seq["steps"])
        for got in result["output"]:
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)


def cell(unit, kind="rec", **options):
    return {"class": kind, "unit": unit, "n_out": 3, **options}


WITH_STATE = {
    "lstm": cell("nativelstm2"),
    "block": cell("LSTMBlock", "rnn_cell", unit_opts={"forget_bias": 0.5}),
    "gru": cell("gru"),
    "zoneout": cell("zoneoutlstm", "rnn_cell", unit_opts={"zoneout_factor_cell": 0.2, "zoneout_factor_output": 0.1}),
    "layer_norm_lstm": cell("layernormvariantslstm"),
    "attention": {
        "class": "self_attention",
        "n_out": 4,
        "total_key_dim": 4,
        "num_heads": 2,
        "attention_left_only": True,
    },
    "positions": {"class": "positional_encoding", "add_to_input": True},
    "cumsum": {"class": "cumsum", "additional_left_summand_per_element": 0.5},
    "window": {"class": "window", "window_size": 3, "window_right": 0},
}


@pytest.mark.parametrize("name", WITH_STATE)
def test_a_layer_with_state_equals_itself_over_time(name):
    layers = {"x": {"class": "linear", "from": "data", "n_out": 4}, "output": {**WITH_STATE[name], "from": "x"}}
    cost = {"class": "activation", "from": "output", "activation": "sin", "loss": "as_is"}
    rng = np.random.default_rng(0)
    seqs = [{"data": rng.normal(size=(length, 2))} for length in (4, 0, 7, 1)]
    outside = tflayers.compile(layers | {"cost": cost}, {"data": {"dim": 2}})
    want, (want_loss, want_gradients) = outside.run(seqs), outside.gradients(seqs)
    for hoisted in (True, False):
        loop = {"class": "rec", "from": "data", "unit": layers, "optimize_move_layers_out": hoisted}
        net = tflayers.compile({"output": loop, "cost": cost}, {"data": {"dim": 2}})
        net.set_params({f"output/rec/{key}": value for key, value in outside.get_params().items()})
        for got, expected in zip(net.run(seqs), want, strict=True):
            np.testing.assert_allclose(got["output"], expected["output"], atol=1e-5)
        loss, gradients = net.gradients(seqs)
        assert loss == pytest.approx(want_loss, abs=1e-4)
        for key, gradient in want_gradients.items():
            np.testing.assert_allclose(gradients[f"output/rec/{key}"], gradient, atol=1e-4)


def test_a_hoisted_depthwise_conv_has_no_gradient_without_steps():
    unit = {
        "pairs": {"class": "combine", "kind": "add", "from": ["base:data", "data:source"]},
        "conv": {"class": "conv", "from": "pairs", "filter_size": (3,), "padding": "same", "groups": 8, "n_out": 8},
        "output": {"class": "reduce", "from": "conv", "mode": "sum", "axis": "T"},
    }
    network = {"rec": {"class": "rec", "from": "data", "unit": unit}}
    net = tflayers.compile(
        network | {"output": {"class": "copy", "from": "rec", "loss": "as_is"}}, {"data": {"dim": 8}}
    )
    for length in (5, 0, 5, 0):  # the longer one leaves its numbers in the freed memory
        assert net.gradients([{"data": np.ones((length, 8))}])[1]["rec/rec/conv/W"].any() == bool(length)
