import contextlib
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tests.layers.cases import CASES
from tests.networks import EXTERN_DATA, classifier, conv, linear
from tflayers import Dim, Error, batch_dim
from tflayers.compiler.common_options import CommonOptions, InputOptions
from tflayers.layers.core.layer import LAYERS


def inside(network):
    return {"output": {"class": "subnetwork", "from": "data", "subnetwork": network}}


MISTAKES = [
    ({"output": {"class": "lineer"}}, "layer 'output': unknown class 'lineer'. Did you mean 'linear'?"),
    ({"output": {"class": "qqq"}}, "Choose from 'accumulate_mean', 'activation'"),
    ({"output": {"clas": "linear"}}, "'class' is missing. Is 'clas' meant"),
    ({"output": "linear"}, "a layer is a dict"),
    ({"output": linear("data", in_dim=Dim(7))}, "option 'in_dim': there is no axis"),
    ({"output": {"class": "copy", "out_dim": Dim(77)}}, "option 'out_dim': the axis"),
    ({"output": {"class": "copy", "from": "data:classes", "out_dim": Dim(77)}}, "option 'out_dim': the source"),
    ({"output": {"class": "pad", "axes": "F", "padding": 1, "out_dims": Dim(77)}}, "option 'out_dims': the axis"),
    ({"output": {"class": "length", "size_target": "classes"}}, "(length): option 'size_target': there is no axis"),
    ({"output": {"class": "kenlm"}}, "the class 'kenlm' is not supported"),
    ({"outptu": linear("data")}, "no layer 'output', and no loss. Is 'outptu' meant"),
    ({"output": conv("data", stride=2)}, "layer 'output' (conv): unknown option 'stride'. Did you mean 'strides'?"),
    (
        {"output": conv("data", padding="full")},
        "option 'padding' must be one of 'valid', 'same', 'same_static', 'centered' or",
    ),
    ({"output": conv("data", strides=0)}, "option 'strides' must be a whole number from 1"),
    ({"output": conv("data", darc1=0.1)}, "the option 'darc1' is not supported"),
    ({"output": {"class": "conv", "n_out": 2, "padding": "same"}}, "the option 'filter_size' is missing"),
    ({"output": {"class": "linear"}}, "the option 'n_out' is missing"),
    (
        {"output": linear("data", activation="rleu")},
        "option 'activation': unknown activation 'rleu'. Did you mean 'relu'",
    ),
    (
        {"hidden": linear("data"), "output": linear("hiden")},
        "option 'from': unknown layer 'hiden'. Did you mean 'hidden'?",
    ),
    ({"output": linear("classes")}, "Did you mean 'data:classes'?"),
    ({"output": linear("data:clases")}, "extern_data has no key 'clases'. Did you mean 'classes'?"),
    ({"output": linear("prev:output")}, "only inside a loop"),
    ({"output": linear("base:x")}, "reaches outside the network"),
    ({"output": linear([])}, "'from' is empty"),
    ({"a": linear("data"), "output": linear("a/b")}, "the layer 'a' has no sub-layer 'b'"),
    (
        {"output": {"class": "reduce", "mode": "sum", "axes": "dim:9"}},
        "no axis 'dim:9' in [batch, data:time, 3]. Its axes are",
    ),
    ({"output": {"class": "reduce", "mode": "sum", "axes": "B"}}, "must not depend on its neighbours"),
    ({"a": linear("output"), "output": linear("a")}, "cycle: 'output' -> 'a' -> 'output'"),
    (
        {"a": linear("data"), "output": {"class": "combine", "kind": "add", "from": ["a", "data"]}},
        "'a' [batch, data:time, 4] and 'data' [batch, data:time, 3] clash: 4 against 3",
    ),
    (
        {"a": conv("data", strides=2), "output": linear(["a", "data"])},
        "ceil(data:time/2) against data:time. Give both branches the same strides",
    ),
    ({"output": linear(["data", "data:classes"])}, "'data:classes'"),
    ({"output": {"class": "copy", "n_out": 5}}, "option 'n_out' is 5, but the output is [batch, data:time, 3]"),
    ({"output": {"class": "copy", "out_type": {"dtype": "int32"}}}, "option 'out_type': its 'dtype' does not agree"),
    ({"output": {"class": "combine", "kind": "add", "dropout": 0.1}}, "Put a copy layer with it before"),
    ({"output": {"class": "pad", "axes": "T", "padding": Dim(None, name="free")}}, "nothing gives the lengths of"),
    ({"output": linear("data", loss="cee")}, "unknown loss 'cee'. Did you mean 'ce'?"),
    ({"output": linear("data", loss="ce", loss_opts={"smoothing": 0.1})}, "Did you mean 'label_smoothing'?"),
    ({"output": linear("data", 9, loss="ce")}, "has 9 features, but the target 'data:classes' has 4"),
    (
        {"a": linear("data"), "output": linear("a", reuse_params="a")},
        "needs 'W' of shape (4, 4), but shares 'a/W' of shape (3, 4)",
    ),
    ({"output": linear("data", reuse_params="output")}, "goes in a circle"),
    ({"a": linear("data"), "output": linear("data", reuse_params={"map": {"W": "a"}})}, "the map lacks 'b'"),
    ({"output": linear("data", 2**30)}, "has more than 2,147,483,647 values"),
    (
        inside({"pool1": {"class": "pool", "mode": "min", "pool_size": (2,)}, "output": linear("pool1")}),
        "layer 'output/pool1' (pool): option 'mode' must be one of 'max', 'avg', not 'min'",
    ),
    ({"a": linear("data"), **inside({"output": linear("a")})}, "Did you mean 'base:a'?"),
    (inside({"a": linear("data")}), "the subnetwork has no layer 'output'"),
    ({"a/b": linear("data")}, "cannot name a layer"),
    ([], "the network must be a dict"),
]


@pytest.mark.parametrize(("network", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_gives_one_message(network, message):
    with pytest.raises(Error) as raised:
        tflayers.infer(network, EXTERN_DATA)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("extern_data", "message"),
    [
        ({"data": {"dims": 3}}, "extern_data 'data': option 'dims' must be"),
        ({"data": {"dimm": 3}}, "Did you mean 'dim'"),
        ({"data": {}}, "give 'dim', 'shape' or 'dims'"),
        ({"data": {"dim": 3, "shape": (None, 4)}}, "'dim' is 3"),
        ({"data": {"dims": [batch_dim, Dim(None) + 1]}}, "nothing gives the lengths"),
        ({"data": 40}, "an entry is a dict"),
        (None, "extern_data must be a dict"),
    ],
)
def test_bad_extern_data(extern_data, message):
    with pytest.raises(Error, match=message):
        tflayers.infer({"output": {"class": "copy"}}, extern_data)


def test_a_newer_behavior_version_is_refused():
    with pytest.raises(Error, match=r"behavior_version 39 is not supported. The highest is 38"):
        tflayers.infer(classifier(), EXTERN_DATA, behavior_version=39)


def test_endless_nesting_is_refused():
    network = {}
    network.update(inside(network))
    with pytest.raises(Error, match="nested more than 32 deep"):
        tflayers.infer(network, EXTERN_DATA)


ATOMS = st.sampled_from(
    [
        None,
        True,
        0,
        1,
        2,
        -1,
        3,
        0.5,
        float("nan"),
        10**20,
        "",
        "T",
        "F",
        "B",
        "static",
        "x",
        "data",
        "output",
        "same",
        "relu",
        "ce",
        "ctc",
        "int32",
        batch_dim,
        Dim(3),
        Dim(None),
        Dim(0),
        len,
    ]
)
VALUES = ATOMS | st.lists(ATOMS, max_size=3) | st.lists(st.tuples(ATOMS, ATOMS), max_size=2)
VALUES |= st.dictionaries(
    st.sampled_from(["T", "F", "*", "dim", "shape", "sparse", "class", "map", 1]), VALUES, max_size=2
)


@settings(max_examples=1000)
@given(st.sampled_from(CASES), st.data())
def test_any_option_value_gives_a_plan_or_an_error(case, data):
    names = ["from", *LAYERS[case.layer["class"]].fields] * 3 + [*CommonOptions.fields, *InputOptions.fields]
    changes = data.draw(st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=2))
    with contextlib.suppress(Error), warnings.catch_warnings(action="ignore"):
        plan = tflayers.infer(case.network | {"output": case.layer | changes}, case.extern_data)
        assert all(size > 0 for shape in plan.params.values() for size in shape)
