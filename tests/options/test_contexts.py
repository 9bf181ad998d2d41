"""An option that works in one place is not dropped in another without a word. These tests compare plans alone."""

import pytest

from tests.inert_options import INERT
from tests.options.cases import LAYER_OPTIONS, OTHERS, copy, layer_of, network_of
from tests.options.observing import EXTERN_DATA
from tflayers import Dim, Error, NetworkWarning, infer
from tflayers.compiler.build_plan import make_plans
from tflayers.compiler.common_options import CommonOptions, InputOptions

VALUES = {
    "dropout": 0.5,
    "dropout_noise_shape": {"*": None},
    "dropout_axis": "T",
    "dropout_on_forward": True,
    "in_dim": Dim(7),
    "n_out": 7,
    "out_dim": Dim(7),
    "out_type": {"dtype": "int8"},
    "out_shape": [Dim(7)],
    "size_target": "words",
    "lengths_from": ["gates"],  # a layer that no case reads anyway
    "batch_norm": True,
    "loss": "as_is",
    "loss_opts": {"scale": 2},
    "loss_scale": 2,
    "target": "tags",
    "only_on_eval": True,
    "loss_only_on_non_search": True,
    "only_on_search": True,
    "is_output_layer": True,
    "register_as_extern_data": "data",
    "trainable": False,
    "L2": 0.1,
    "param_variational_noise": 0.5,
    "param_dropout": 0.5,
    "param_dropout_min_ndim": 2,
    "reuse_params": "second",
    "control_dependencies_on_output": lambda layer: [],
    "name_scope": "scope",
    "param_device": "CPU",
    "initial_output": 1,
}
ALREADY_TRUE = {"is_output_layer", "only_on_search"}  # of a layer that the output of both modes needs
FOR_OTHER_LAYERS = {"register_as_extern_data"}  # it shows only if one of those reads the key
TRUE_WITHOUT_PARAMETERS = {"trainable", "name_scope", "param_device"}


def _looped(layer):
    return {"class": "rec", "unit": {"output": layer}}


def _masked(layer):
    return {"class": "masked_computation", "mask": "data:keep", "unit": layer}


def _while(layer):
    body = {"step": layer | {"from": "base:data"}, "output": copy("base:no")}
    return {"class": "while_loop", "condition": "yes", "body": body, "axis": Dim(None), "stacked": ["step"]}


PLACES = {
    "loop": _looped,
    "subnetwork": lambda layer: {"class": "subnetwork", "subnetwork": {"output": layer}},
    "subnetwork in a loop": lambda layer: _looped(PLACES["subnetwork"](layer)),
    "masked_computation": _masked,
    "masked_computation in a loop": lambda layer: _looped(_masked(layer)),
    "cond": lambda layer: {"class": "cond", "condition": "yes", "true_layer": layer, "false_layer": "first"},
    "while_loop": _while,
}


def _structure(plan):
    """Without the options that a node merely holds."""
    nodes = [plan.nodes[index] for index in plan.needed(plan.ports[name] for name in plan.layers)]
    return (
        [
            (type(node.layer), node.path, node.out.shape, node.out.dtype, getattr(node.layer, "initial", 0))
            for node in nodes
        ],
        {name: (one.trainable, one.frozen, one.l2, one.device) for name, one in plan.parameters.items()},
        [(node.param_dropout, node.param_noise) for node in nodes],
        [(one.path, one.scale, one.only_on_eval) for one in plan.objectives],
        dict(plan.targets),
    )


def assert_nothing_is_dropped(layer, place=lambda layer: layer, own=()):
    plans = make_plans(network_of(place(layer)), EXTERN_DATA, 24)
    has_params = any(one.layer.startswith("output") for one in plans[1].parameters.values())
    dropped = []
    for name in (
        VALUES.keys() - {*own} - ALREADY_TRUE - FOR_OTHER_LAYERS - (set() if has_params else TRUE_WITHOUT_PARAMETERS)
    ):
        try:
            changed = make_plans(network_of(place(layer | {name: VALUES[name]})), EXTERN_DATA, 24)
        except Error:
            continue
        is_reported = any(repr(name) in text for text in changed[0].warnings)
        if not is_reported and list(map(_structure, changed)) == list(map(_structure, plans)):
            dropped.append(name)
    assert dropped == []


def test_every_common_option_has_a_value():
    assert VALUES.keys() == {
        name for name in CommonOptions.fields | InputOptions.fields if f"common.{name}" not in INERT
    }


@pytest.mark.parametrize(
    "owner",
    [owner for owner in LAYER_OPTIONS if owner not in ("choice", "constrain_labels", "cum_concat", "rec_unstack")],
)
def test_no_class_drops_a_common_option(owner):
    assert_nothing_is_dropped(layer_of(owner, {}), own=LAYER_OPTIONS[owner].values)


def test_a_choice_drops_no_common_option():
    assert_nothing_is_dropped({}, LAYER_OPTIONS["choice"].layer, own=TRUE_WITHOUT_PARAMETERS)


@pytest.mark.parametrize(
    "layer", [{"class": "cum_concat", "out_spatial_dim": Dim(None)}, {"class": "rec_unstack", "from": "base:data"}]
)
def test_no_class_of_a_unit_drops_a_common_option(layer):
    assert_nothing_is_dropped(layer, lambda inner: _rec({"inner": inner, "output": copy(":i", extra_deps=["inner"])}))


def test_constrain_labels_drops_no_common_option():
    assert_nothing_is_dropped({"class": "constrain_labels", "suppress": [0]}, _looped)


@pytest.mark.parametrize("place", PLACES)
def test_no_place_drops_a_common_option(place):
    assert_nothing_is_dropped({"class": "linear", "n_out": 4}, PLACES[place])


def _rec(unit, **options):
    return {"class": "rec", "unit": unit, **options}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (layer_of("linear", {"with_bias": False, "bias_init": 1}), "'bias_init' has no effect without a bias"),
        (layer_of("linear", {"with_bias": False, "bias": "row"}), "'with_bias' has no effect with 'bias'"),
        (layer_of("conv", {"filter": "filter", "forward_weights_init": 1}), "'forward_weights_init'.*with 'filter'"),
        (layer_of("transposed_conv", {"filter_axes": [Dim(1)]}), "'filter_axes' has no effect without 'filter'"),
        (layer_of("batch_norm", {"use_std": False, "gamma_init": 2}), "'gamma_init'"),
        (copy("data", batch_norm={"use_shift": False, "beta_init": 2}), "in 'batch_norm', the option 'beta_init'"),
        (layer_of("norm", {"scale": False, "bias": False, "param_shape": "dim:3"}), "'param_shape'"),
        (layer_of("shift_axis", {"pad": False, "pad_value": 1}), "'pad_value'"),
        (layer_of("split_dims", {"pad_to_multiples": False, "pad_value": 1}), "'pad_value'"),
        (layer_of("relative_positional_encoding", {"fixed": True, "forward_weights_init": 1}), "'forward_weights_"),
        (layer_of("rec", {"recurrent_weights_axes": [Dim(1)]}), "'recurrent_weights_axes'"),
        (layer_of("choice", {"custom_score_combine": print, "prob_scale": 2}), "'output/output'.*'prob_scale'"),
        (layer_of("choice", {"explicit_search_sources": ["prob"]}), "'explicit_search_sources'"),
        (layer_of("choice", {"search": False, "keep_beams": True}), "'keep_beams'.*never searches"),
        (layer_of("ce", {"count_once": True}), "in 'loss_opts', the option 'count_once'"),
        (layer_of("as_is", {"as_error": True}) | {"loss_scale": 2}, "'loss_scale'.*only reported"),
        (layer_of("sampling_loss", {"nce_log_norm_term": 1}), "'nce_log_norm_term'"),
        (_rec({"output": copy("data")}, include_eos=True), "'include_eos' has no effect without a layer 'end'"),
        (_rec({"output": copy(":i")}, target="words", max_seq_len=3, **{"from": []}), "'max_seq_len'.*its target"),
        (_rec({"output": copy(":i")}, dropout=0.1), "'dropout' has no effect because no layer inside reads"),
        (PLACES["cond"](copy("data", is_output_layer=True)), "'is_output_layer' has no effect in a branch"),
    ],
)
def test_an_option_that_others_make_idle_is_a_warning(layer, message):
    with pytest.warns(NetworkWarning, match=message):
        infer(network_of(layer), EXTERN_DATA)


@pytest.mark.parametrize(
    "layer",
    [
        copy("data", initial_output=0, L2=0.0, trainable=False, dropout=0, dropout_noise_shape={"*": None}),
        layer_of("linear", {"with_bias": False, "bias_init": 0}),
        _rec({"output": copy("data", initial_output=1), "for_search": copy("prev:output", only_on_search=True)}),
        _rec({"output": copy("data"), "for_search": layer_of("linear", {"only_on_search": True})}, L2=0.1),
    ],
)
def test_a_value_that_asks_for_nothing_or_serves_search_is_no_warning(layer):
    assert make_plans({"output": layer}, EXTERN_DATA, 24)[0].warnings == ()


def test_batch_norm_as_an_option_names_no_layer():
    with pytest.raises(Error, match="option 'batch_norm': 'gamma' cannot name a layer"):
        infer({"row": OTHERS["row"], "output": copy("data", batch_norm={"gamma": "row"})}, EXTERN_DATA)
