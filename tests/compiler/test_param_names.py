"""The names of parameters are RETURNN's, and those that they had before still load."""

import numpy as np
import pytest
import tensorflow as tf

import tflayers
from tests.networks import EXTERN_DATA, linear

PLAIN = linear("data", 3, with_bias=False)
LSTM = {"class": "rec", "unit": "nativelstm2", "from": "data", "n_out": 3}
NORM = {"class": "batch_norm", "from": "data", "param_version": 0, "use_std": False, "use_shift": False}


def loop(unit, **options):
    return {"class": "rec", "from": "data", "unit": unit, **options}


def cond(branch, **options):
    return {"class": "cond", "condition": "yes", "true_layer": branch, "false_layer": "data", **options}


def masked(unit, **options):
    return {"class": "masked_computation", "mask": "keep", "unit": unit, **options}


def learned(name, **options):
    return {
        name: {"class": "copy", "initial_output": "var", **options},
        "output": {"class": "copy", "from": f"prev:{name}"},
    }


def network_of(layer):
    keep = {"class": "compare", "from": "sum", "value": 0, "kind": "less"}
    total = {"class": "reduce", "mode": "sum", "axis": "F"}
    return {"yes": {"class": "constant", "value": True}, "sum": total, "keep": keep, "output": layer}


RENAMED = [
    (loop(learned("a")), "output/rec/a/init_a_var", "output/rec/a/initial_output"),
    (loop(learned("a", name_scope="b")), "output/rec/b/init_a_var", "output/rec/b/initial_output"),
    (loop({"output": PLAIN}, name_scope="s"), "s/output/W", "s/rec/output/W"),
    (loop({"output": PLAIN}, name_scope=""), "output/W", "rec/output/W"),
    (LSTM | {"name_scope": "s"}, "s/W_re", "s/rec/W_re"),
    (LSTM | {"class": "rnn_cell", "unit": "lstmblock", "name_scope": "s"}, "s/lstm_cell/bias", "s/rec/lstm_cell/bias"),
    (loop({"output": LSTM | {"name_scope": "/s"}}), "s/W", "s/rec/W"),
    (LSTM | {"batch_norm": True}, "output/rec/batch_norm/v2_mean", "output/batch_norm/v2_mean"),
    (loop({"output": PLAIN}, batch_norm=True), "output/rec/batch_norm/v2_mean", "output/batch_norm/v2_mean"),
    (masked(LSTM, name_scope="s"), "s/b", "s/rec/b"),
    (cond(PLAIN | {"name_scope": "s"}), "s/W", "output/W"),
    (cond(NORM), "output/batch_norm/output_output_output_mean", "output/batch_norm/true_layer_true_layer_output_mean"),
    (masked(NORM), "output/batch_norm/output_output_output_mean", "output/batch_norm/unit_unit_output_mean"),
    (
        cond({"class": "variable", "shape": [3]}, false_layer={"class": "constant", "shape": [3]}),
        "output/output",
        "output/true_layer",
    ),
]


@pytest.mark.parametrize(("layer", "name", "former"), RENAMED)
def test_a_parameter_is_set_by_its_name_or_its_former_one(layer, name, former):
    net = tflayers.compile(network_of(layer), EXTERN_DATA)
    assert net.plan.former_param_names[name] == former
    ones = np.ones(net.plan.params[name])
    net.set_params({former: 2 * ones})
    assert (net.get_params()[name] == 2).all()
    net.set_params({name: 3 * ones, former: ones})
    assert (net.get_params()[name] == 3).all()


@pytest.mark.parametrize(
    "layer", [LSTM, loop({"output": LSTM}), masked(LSTM), cond(PLAIN), NORM, PLAIN | {"name_scope": "s"}]
)
def test_other_names_have_not_changed(layer):
    assert tflayers.infer(network_of(layer), EXTERN_DATA).former_param_names == {}


def test_parameters_are_shared_across_name_scopes():
    network = {"a": LSTM | {"name_scope": "s"}, "output": LSTM | {"from": "a", "reuse_params": "a"}}
    assert sorted(tflayers.infer(network, EXTERN_DATA).params) == ["s/W", "s/W_re", "s/b"]
    network = {"a": loop({"output": PLAIN}), "output": loop({"output": PLAIN}, name_scope="s", reuse_params="a")}
    assert sorted(tflayers.infer(network, EXTERN_DATA).params) == ["a/rec/output/W"]


@pytest.mark.parametrize("stored", ["s/output/W", "s/rec/output/W"])
def test_load_on_init_finds_both_names(stored, tmp_path):
    prefix, weights = str(tmp_path / "start"), np.full((3, 3), 7, np.float32)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=[stored], shape_and_slices=[""], tensors=[weights])
    inner = {"output": loop({"output": PLAIN}, name_scope="s")}
    net = tflayers.compile(
        {"output": {"class": "subnetwork", "subnetwork": inner, "load_on_init": prefix}}, EXTERN_DATA
    )
    assert (net.get_params()["output/s/output/W"] == 7).all()
