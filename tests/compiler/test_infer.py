import pytest

import tflayers
from tests.networks import EXTERN_DATA, classifier, conv, linear
from tflayers import Data, Dim, Error, NetworkWarning, batch_dim


def test_templates_and_parameters():
    plan = tflayers.infer(classifier(strides=2), EXTERN_DATA)
    assert plan.params == {"hidden/W": (3, 3, 4), "hidden/bias": (4,), "output/W": (4, 4), "output/b": (4,)}
    time = plan.layers["data"].dims[1]
    assert plan.layers["output"].dims[:2] == (batch_dim, time.ceildiv_right(2))
    assert plan.objectives[0].agreements == ((time.ceildiv_right(2), plan.layers["data:classes"].dims[1]),)
    with pytest.raises(TypeError):
        plan.params["more"] = (1,)


def test_branches_whose_lengths_agree_can_be_added():
    network = {
        "same": conv("data", strides=2),
        "int": conv("data", strides=2, padding=1),
        "left": {"class": "pad", "from": "data", "axes": "T", "padding": (Dim(2), 0)},
        "causal": conv("left", strides=2, padding="valid"),
        "output": {"class": "combine", "kind": "add", "from": ["same", "int", "causal"]},
    }
    plan = tflayers.infer(network, EXTERN_DATA)
    assert plan.layers["output"].dims[1] == plan.layers["data"].dims[1].ceildiv_right(2)


def test_a_plan_holds_only_what_its_mode_needs():
    network = {
        **classifier(),
        "unused": linear("data"),
        "kept": linear("data", is_output_layer=True),
        "late": linear("data", only_on_search=True),
        "aux": linear("data", activation="softmax", loss="ce", loss_only_on_non_search=True),
        "#info": {"note": "no layer"},
    }
    names = {"data", "data:classes", "hidden", "output", "kept"}
    assert set(tflayers.infer(network, EXTERN_DATA).layers) == names | {"aux"}
    assert set(tflayers.infer(network, EXTERN_DATA, search=True).layers) == names | {"late"}
    assert {name.split("/")[0] for name in tflayers.compile(network, EXTERN_DATA).get_params()} == {
        "hidden",
        "output",
        "kept",
        "aux",
        "late",
    }


@pytest.mark.parametrize(
    "spare",
    [
        {"a": {"class": "nonsense"}},
        {"a": linear("nowhere"), "b": linear("a")},
        {"a": linear("b"), "b": linear("a")},
        {"a": linear("data:classes", dropout=0.5)},
        {"a": linear("data", reuse_params="hidden")},
    ],
)
def test_a_mistake_that_nothing_needs_is_one_warning(spare):
    with pytest.warns(NetworkWarning, match="layer 'a'.*No output or loss needs") as caught:
        plan = tflayers.infer(classifier() | spare, EXTERN_DATA)
    assert len(caught) == 1
    assert "a" not in plan.layers


@pytest.mark.parametrize(
    ("entry", "shape", "dtype", "dim"),
    [
        ({"dim": 3}, (None, 3), "float32", 3),
        ({"dim": 3, "sparse": True}, (None,), "int32", 3),
        ({"dim": 3, "sparse": True, "shape": ()}, (), "int32", 3),
        ({"shape": (None, 5, 2), "dtype": "int32"}, (None, 5, 2), "int32", 2),
        ({"shape": (None, None)}, (None, None), "float32", None),
        ((3, 1), (None,), "int32", 3),
        ((3, 2), (None, 3), "float32", 3),
        ({"dims": [batch_dim, Dim(None)], "sparse_dim": Dim(7)}, (None,), "int32", 7),
        (Data("any", [batch_dim, Dim(2)]), (2,), "float32", 2),
    ],
)
def test_extern_data_forms(entry, shape, dtype, dim):
    out = tflayers.infer({"output": {"class": "copy"}}, {"data": entry}).layers["output"]
    assert (out.shape, out.dtype, out.dim) == (shape, dtype, dim)


def test_keys_have_their_own_time_unless_they_share_it():
    network, time = {"output": {"class": "combine", "kind": "add", "from": ["data", "data:b"]}}, Dim(None, name="time")
    with pytest.raises(Error, match="same_dim_tags_as"):
        tflayers.infer(network, {"data": {"dim": 3}, "b": {"dim": 3}})
    shared = {"data": {"dims": [batch_dim, time, Dim(3)]}, "b": {"dim": 3, "same_dim_tags_as": {"t": time}}}
    assert tflayers.infer(network, shared).layers["output"].dims[1] == time


def test_own_dims_and_names():
    hidden, frames = Dim(8, name="hidden"), Dim(None, name="frames")
    network = {
        "a": {
            **conv("data", strides=2, out_spatial_dims=[frames], name_scope="first"),
            "n_out": None,
            "out_dim": hidden,
        },
        "b": {
            "class": "copy",
            "from": "a",
            "register_as_extern_data": "again",
            "out_shape": {batch_dim, frames, hidden},
        },
        "output": {"class": "copy", "from": "data:again"},
    }
    plan = tflayers.infer(network, EXTERN_DATA)
    assert plan.layers["output"].dims == (batch_dim, frames, hidden)
    assert list(plan.params) == ["first/W", "first/bias"]


def test_sharing_with_a_later_layer_and_between_subnetworks():
    block = {"class": "subnetwork", "subnetwork": {"output": linear("data")}}
    network = {
        "embed": linear("data:classes", with_bias=False, reuse_params={"map": {"W": {"reuse_layer": "output"}}}),
        "one": {**block, "from": "embed"},
        "two": {**block, "from": "one", "reuse_params": "one"},
        "output": linear("two", use_transposed_weights=True),
    }
    assert set(tflayers.infer(network, EXTERN_DATA).params) == {"output/W", "output/b", "one/output/W", "one/output/b"}


def test_options_in_their_other_spellings():
    off = {"dropout": None, "updater_opts": {}, "debug_print_layer_output": False}
    network = {
        "hidden": conv("data", filter_size=[Dim(3)], dropout=0.1, dropout_axis="T"),
        "output": {"class": "softmax", "from": "hidden", "loss": "ce", "target": ["classes"], **off},
    }
    assert tflayers.infer(network, EXTERN_DATA).params == tflayers.infer(classifier(), EXTERN_DATA).params


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (linear("data", loss_scale=2), "no effect without 'loss'"),
        (linear("data", reuse_params="first", L2=0.1), "no effect on shared parameters"),
        ({"class": "copy", "target": "bpe"}, "no key 'bpe'.*no use for a target"),
        (linear("data", 9, loss="ce", loss_scale=0), "so the loss is left out"),
    ],
)
def test_an_option_without_effect_is_a_warning(layer, message):
    with pytest.warns(NetworkWarning, match=f"layer 'output'.*{message}"):
        tflayers.infer({"first": linear("data"), "output": layer}, EXTERN_DATA)
