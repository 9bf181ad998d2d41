"""Which changes to a network the model record notices."""

import json
import re

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.loops.decoders import decoder
from tests.networks import EXTERN_DATA, conv, linear
from tflayers import Dim, batch_dim
from tflayers.compiler.build_plan import make_plan
from tflayers.compiler.network_description import describe_network, network_differences
from tflayers.config.loading import config_from_settings

BASE = {
    "first": conv("data", activation="relu"),
    "second": linear("data"),
    "sum": {"class": "combine", "kind": "sub", "from": ["first", "second"]},
    "output": {"class": "softmax", "from": "sum", "loss": "ce"},
}
DATA = EXTERN_DATA | {"other": {"dim": 3}, "tags": {"dim": 4, "sparse": True}}


def described(network, extern_data=DATA, version=24):
    plan = make_plan(network, extern_data, version)
    return json.loads(json.dumps(describe_network(plan, plan.layers), allow_nan=False))


def differences(old, new):
    return network_differences(described(old), described(new))


def changed(**layers):
    return BASE | {name: BASE.get(name, {}) | options for name, options in layers.items()}


def formula(source_code, **names):
    exec(compile(source_code, __file__, "exec"), names)
    return BASE | {"sum": {"class": "eval", "from": ["first", "second"], "eval": names["f"]}}


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (changed(first={"activation": "tanh"}), {"first": "the option 'activation' was 'relu' and is 'tanh'"}),
        (changed(first={"dilation_rate": 2}), {"first": "the option 'dilation_rate' was the default and is 2"}),
        (changed(sum={"kind": "add"}), {"sum": "the option 'kind' was 'sub' and is 'add'"}),
        (changed(sum={"from": ["first", "second", "first"]}), {"sum": "'from' named 2 layers and names 3"}),
        (changed(output={"target": "tags"}), {"output": "its target was 'classes' and is 'tags'"}),
        (changed(second={"n_out": 1}), {"second": "its shape was (None, 4) and is (None, 1)"}),
        (
            changed(sum={"from": ["second", "first"]}),
            {"sum": "it read 'first' (activation) and reads 'second' (linear)"},
        ),
        (
            changed(output={"dropout": 0.1, "dropout_on_forward": True}),
            {"output": "it read 'sum' (combine) and reads 'output' (dropout)"},
        ),
    ],
)
def test_a_change_is_named(new, expected):
    assert differences(BASE, new) == expected


def test_a_removed_activation_and_another_input_are_named():
    assert "first" in differences(BASE, changed(first={"activation": None}))
    one = {"output": linear("data")}
    assert "reads 'other'" in differences(one, {"output": linear("data:other")})["output"]


@pytest.mark.parametrize(
    "new",
    [
        changed(first={"dropout": 0.3, "L2": 0.1, "trainable": False, "forward_weights_init": 0.5, "bias_init": 1}),
        changed(first={"strides": 1, "padding": "SAME"}, output={"loss_opts": {"label_smoothing": 0.1}}),
        changed(drop={"class": "dropout", "from": "sum", "dropout": 0.1}, output={"from": "drop"}),
        changed(difference=BASE["sum"], output={"from": "difference"}),
        changed(watched={"class": "reduce", "from": "sum", "mode": "max", "axis": "F", "is_output_layer": True}),
        dict(reversed(BASE.items())),
    ],
    ids=["training", "defaults", "dropout_layer", "renamed", "further_output", "order"],
)
def test_what_cannot_change_a_result_passes(new):
    assert differences(BASE, new) == differences(new, BASE) == {}


def test_a_search_may_change_but_its_decoder_may_not():
    assert differences(decoder(), decoder(choice={"beam_size": 9}, max_seq_len=50)) == {}
    other = decoder()
    other["decoder"]["unit"]["state"]["from"] = ["prev:context", "prev:embed"]
    assert list(differences(decoder(), other)) == ["decoder/state"]


def test_functions_are_compared_by_their_code_and_what_they_read():
    code = "def half(x):\n return x * k\ndef f(source, **_):\n y = half(source(0))\n return y + source(1)"
    reformatted = (
        "def half(x): return x*k\n\n\ndef f(source, **_):\n  # sums\n  z = half(source(0)); return z+source(1)"
    )
    old = formula(code, k=np.array([0.5]))
    assert differences(old, formula(reformatted, k=np.array([0.5]))) == {}
    for new in (
        formula(code, k=np.array([0.6])),
        formula(code.replace("y +", "y -"), k=np.array([0.5])),
        formula(code.replace("x * k", "x / k"), k=np.array([0.5])),
    ):
        assert differences(old, new) == {"sum": "the code of 'eval', or a value that it reads, has changed"}


def test_bytecode_of_another_python_is_not_compared():
    network = formula("f = lambda source, **_: source(0) + source(1)")
    text, count = re.subn(r'"python 3.\d+": "#\w+"', '"python 2.7": "#0"', json.dumps(described(network)))
    stored = json.loads(text)
    assert count == 1
    assert network_differences(stored, described(network)) == {}


def test_an_expression_may_be_spaced_differently():
    old, spaced, other = (
        {"output": {"class": "eval", "from": "data", "eval": text}}
        for text in ("source(0)*2", " source(0) * 2", "source(0) * 3")
    )
    assert differences(old, spaced) == {}
    assert differences(old, other) == {"output": "the option 'eval' was 'source(0) * 2' and is 'source(0) * 3'"}


def test_a_dim_counts_by_its_place_and_not_by_its_name():
    def summed(place, names):
        dims = [batch_dim, *(Dim(3, name=name) for name in names)]
        layer = {"class": "reduce", "from": "data", "mode": "sum", "axis": dims[place]}
        return described({"output": layer}, {"data": {"dims": dims}})

    assert network_differences(summed(1, "ab"), summed(1, "xy")) == {}
    assert list(network_differences(summed(1, "ab"), summed(2, "ab"))) == ["output"]


def test_the_code_of_a_users_layer_class_counts():
    def network(source_code):
        names = {"Layer": tflayers.Layer, "__name__": __name__}
        exec(
            compile(f"class Own(Layer, name='recorded'):\n def build(self, ctx, x): {source_code}", __file__, "exec"),
            names,
        )
        return described({"output": {"class": "recorded", "from": "data"}})

    try:
        assert network_differences(network("return x.tensor"), network("return x.tensor")) == {}
        assert list(network_differences(network("return x.tensor"), network("return -x.tensor"))) == ["output"]
    finally:
        del tflayers.layers.core.layer.LAYERS["recorded"]


@pytest.mark.parametrize(
    ("head", "option", "value", "text"),
    [
        ({"class": "softmax", "loss": "ctc"}, "blank_index", 0, "was 3 and is 0"),
        ({"class": "transducer"}, "blank_index", 0, "was 3 and is 0"),
        ({"class": "transducer"}, "one_label_per_frame", True, "was False and is True"),
    ],
)
def test_a_loss_option_that_a_search_depends_on_is_compared_if_the_record_has_it(head, option, value, text):
    def with_options(**options):
        loss_opts = {"blank_index": 3} | options
        return described({"output": head | {"from": "data", "target": "tags", "loss_opts": loss_opts}})

    stored, given = with_options(), with_options(**{option: value})
    assert network_differences(stored, given) == {"output": f"the option {option!r} of its loss {text}"}
    assert network_differences(stored, with_options(scale=2)) == {}
    del stored["loss_options"]
    assert network_differences(stored, given) == {}


@pytest.mark.parametrize("scale", [-2.0, 1, "tensor"])
def test_a_record_that_spells_a_scaled_gradient_out_still_fits(scale):
    features = Dim(3)

    def spelt_out(x, scale):
        fixed = rf.stop_gradient(x)
        return fixed + (x - fixed) * scale

    def record(scaled, activation=rf.tanh):
        def train_step(*, model, extern_data, **_):
            factor = rf.constant(0.5, dims=[]) if scale == "tensor" else scale
            model(scaled(scaled(activation(extern_data["data"]), factor), 0.25)).mark_as_loss("sum")

        data = {"data": {"dims": [batch_dim, Dim(None), features]}}
        settings = {"get_model": lambda **_: rf.Linear(features, features), "train_step": train_step}
        return describe_network(config_from_settings(settings | {"extern_data": data}).plan, ())

    assert not network_differences(record(spelt_out), record(rf.scaled_gradient))
    assert network_differences(record(spelt_out), record(rf.scaled_gradient, rf.sin))
