"""Conv, pool, transposed conv, window and STFT, beyond the contract that all layers share."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tflayers
from tests.layers import sliding_reference as ref
from tests.layers.running import column, compiled, outputs, refusal, stack
from tflayers import Dim, batch_dim
from tflayers.lazy import tf
from tflayers.runtime.batch import make_batch


@st.composite
def _layers(draw, axes):
    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(axes))

    kind = draw(st.sampled_from(["conv", "pool", "transposed_conv", "pad"]))
    if kind == "pad":
        mode = draw(st.sampled_from(["constant", "reflect", "symmetric", "replication", "circular"]))
        return {
            "class": kind,
            "axes": "spatial",
            "padding": tuple(zip(each(0, 4), each(0, 4), strict=True)),
            "mode": mode,
        }
    layer = {"class": kind, "pool_size" if kind == "pool" else "filter_size": each(1, 4), "strides": each(1, 3)}
    if kind == "transposed_conv":
        layer |= {"n_out": 2, "padding": draw(st.sampled_from(["same", "valid"])), "remove_padding": each(0, 1)}
        return layer | {"output_padding": draw(st.sampled_from([None, 0, 1]))}
    layer |= {
        "padding": draw(st.sampled_from(["same", "same_static", "valid", each(0, 3)])),
        "dilation_rate": each(1, 2),
    }
    if kind == "pool":
        return layer | {"mode": draw(st.sampled_from(["max", "avg"]))}
    return layer | {"n_out": 2, "groups": draw(st.integers(1, 2))}


@st.composite
def _stacks_and_batches(draw):
    axes = draw(st.sampled_from([1, 1, 2]))
    batch = st.lists(st.tuples(*[st.integers(0, 12 // axes)] * axes), min_size=1, max_size=7)
    return draw(st.lists(_layers(axes), min_size=2, max_size=4)), draw(st.lists(batch, min_size=3, max_size=3))


def _reference(network, params, x):
    for name, layer in network.items():
        rules = {key: value for key, value in layer.items() if key not in ("class", "from", "n_out", "filter_size")}
        if layer["class"] == "pad":
            x = ref.pad(x, dict(enumerate(layer["padding"])), layer["mode"])
        elif layer["class"] == "pool":
            x = ref.pool(x, **rules)
        elif layer["class"] == "conv":
            x = ref.conv(x, params[f"{name}/W"], params[f"{name}/bias"], **rules)
        else:
            weights = params[f"{name}/W_native_transposed_conv"].reshape(*layer["filter_size"], 2, 2)
            x = ref.transposed_conv(x, weights, params[f"{name}/bias"], **rules)
    return x


def _random_net(network, batches, packing):
    rng = np.random.default_rng(0)
    net = compiled(network, {"data": {"shape": (*[None] * len(batches[0][0]), 2)}}, packing)
    net.set_params({name: rng.uniform(-1, 1, shape) for name, shape in net.plan.params.items()})
    return net, [[rng.standard_normal((*shape, 2)).astype(np.float32) for shape in batch] for batch in batches]


# Each example traces a graph, so shrinking a failure would take many minutes.
@settings(max_examples=16, phases=[Phase.generate])
@given(_stacks_and_batches(), st.sampled_from(["always", "auto", "never"]))
def test_stacks_match_the_reference(example, packing):
    network = stack(example[0])
    net, batches = _random_net(network, example[1], packing)
    for batch in batches:
        for x, got in zip(batch, outputs(net, batch), strict=True):
            want = _reference(network, net.get_params(), x)
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, equal_nan=False)


@settings(max_examples=6, phases=[Phase.generate])
@given(_stacks_and_batches(), st.sampled_from(["always", "auto", "never"]))
def test_gradients_of_stacks_add_up_over_sequences(example, packing):
    first, last = (
        {"class": "linear", "n_out": 2},
        {"class": "linear", "n_out": 1, "activation": "tanh", "loss": "as_is"},
    )
    net, batches = _random_net(stack([first, *example[0], last]), example[1], packing)
    for batch in batches:
        loss, gradients = net.gradients([{"data": x} for x in batch])
        alone = [net.gradients([{"data": x}]) for x in batch]
        assert loss == pytest.approx(sum(one for one, _ in alone), rel=1e-3, abs=1e-3)
        for name, gradient in gradients.items():
            want = sum(one[name] for _, one in alone)
            np.testing.assert_allclose(gradient, want, rtol=2e-3, atol=2e-3, equal_nan=False)


@pytest.mark.parametrize("strides", [1, 2])
def test_sequences_stay_apart_on_a_renamed_dim(strides):
    conv = {"class": "conv", "n_out": 2, "padding": "same", "strides": strides}
    layers = [conv | {"filter_size": (1,)}, conv | {"filter_size": (7,)}]
    renamed = stack([layers[0] | {"out_spatial_dims": Dim(name="fresh")}, layers[1]])
    net, (batch,) = _random_net(renamed, [[(5,), (0,), (9,), (1,), (4,)]], "always")
    for x, got in zip(batch, outputs(net, batch), strict=True):
        np.testing.assert_allclose(got, _reference(stack(layers), net.get_params(), x), atol=1e-5)


_SUM_OF_3 = {"class": "conv", "filter_size": (3,), "padding": "same", "n_out": 1, "forward_weights_init": 1.0}
_MAX = {"class": "pool", "mode": "max", "pool_size": (2,)}


@pytest.mark.parametrize(
    ("layer", "values", "expected"),
    [
        (_SUM_OF_3, [1, 2, 3], [3, 6, 5]),
        (_SUM_OF_3 | {"strides": 2}, [1, 2, 3, 4], [6, 7]),
        (_MAX | {"padding": "same"}, [-1, -2, -3], [-1, -3]),
        (_MAX | {"padding": "same_static"}, [-1, -2, -3], [-1, -3]),
        (_MAX | {"mode": "avg", "padding": "same"}, [2, 4, 6], [3, 6]),
        (_MAX | {"mode": "avg", "padding": "same_static"}, [2, 4, 6], [3, 3]),
    ],
)
@pytest.mark.parametrize("padding_holds", [0.0, 1e30, np.nan])
def test_neither_padding_nor_a_neighbour_changes_a_result(layer, values, expected, padding_holds):
    filler = {"class": "eval", "eval": lambda source, **_: tf.where(source(0) == 0, padding_holds, source(0))}
    net = compiled(stack([filler, layer]), {"data": {"dim": 1}})
    for batch in ([column(values)], [column(values), column([9] * 5)]):
        assert outputs(net, batch)[0].ravel().tolist() == expected


def test_a_short_utterance_comes_out_empty():
    conv = _SUM_OF_3 | {"padding": "valid", "strides": 2}
    net = compiled(stack([conv, conv]), {"data": {"dim": 1}})
    assert [len(y) for y in outputs(net, [column([1] * 5)])] == [0]
    assert [len(y) for y in outputs(net, [column([1] * 5), column([1] * 20)])] == [0, 4]
    assert outputs(net, []) == []


@pytest.mark.parametrize("shape", [(None, 1), (None, None, 1)])
def test_the_graph_takes_a_batch_of_no_sequences(shape):
    """`run` never calls it with one, but the caller of an exported graph may."""
    up = {"class": "transposed_conv", "filter_size": (3,), "n_out": 1}
    layers = [_SUM_OF_3, _MAX, _MAX | {"mode": "avg"}, _SUM_OF_3 | {"dilation_rate": 2}, up]
    net = compiled(stack([layer | {"in_spatial_dims": "T"} for layer in layers]), {"data": {"shape": shape}})
    program = net.forward_program(["output"], search=False)
    y, *_ = program(make_batch(program.inputs, []), (0, 0))
    assert y.shape == (*[0] * len(shape), 1)


def test_spectra_do_not_depend_on_a_longer_neighbour():
    net = compiled(stack([{"class": "stft", "frame_size": 400, "frame_shift": 160}]), {"data": {"shape": (None,)}})
    short, long = (np.random.default_rng(n).standard_normal(n).astype(np.float32) for n in (1000, 1600))
    (alone,), (beside, _) = outputs(net, [short]), outputs(net, [short, long])
    assert alone.shape == (4, 201)
    np.testing.assert_allclose(beside, alone, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("mode", ["max", "avg"])
def test_pooling_keeps_the_float_type(mode, dtype):
    options = {"mode": mode, "pool_size": (3,), "strides": 2, "padding": "same"}
    net = compiled(stack([{"class": "pool", **options}]), {"data": {"dim": 1, "dtype": dtype}})
    batch = [column(range(-n, 0)).astype(dtype) for n in (4, 0, 7)]
    for x, y in zip(batch, outputs(net, batch), strict=True):
        assert y.dtype == dtype
        np.testing.assert_allclose(y, ref.pool(x, **options), rtol=2e-3)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_equal_values_in_a_max_window_share_one_gradient(axes):
    scale = {"class": "linear", "n_out": 1, "forward_weights_init": 1.0}
    pool = _MAX | {"pool_size": (2,) * axes, "loss": "as_is"}
    net = compiled(stack([scale, pool]), {"data": {"shape": (None, *[2] * (axes - 1), 1)}})
    loss, gradients = net.gradients([{"data": np.ones((*[2] * axes, 1), np.float32)}])
    assert (loss, gradients["l0/b"].item()) == (1, 1)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((None, 4), {"filter_size": (3,)}),
        ((None, 4), {"filter_size": (3,), "strides": 2}),
        ((None, 4), {"filter_size": (5,), "groups": 4}),
        ((None, 8, 4), {"filter_size": (3, 3)}),
    ],
)
def test_a_stack_of_convs_has_no_transpose_and_one_mask_each(shape, options):
    conv = {"class": "conv", "padding": "same", "n_out": 4, "activation": "relu", **options}
    net = tflayers.compile(stack([conv] * 4), {"data": {"shape": shape}})
    graph = net.forward_program(["output"], search=False).function.graph
    on_frames = Counter(op.type for op in graph.get_operations() if op.outputs and op.outputs[0].dtype.is_floating)
    assert on_frames["Conv2D"] + on_frames["DepthwiseConv2dNative"] == 4
    assert on_frames["Transpose"] == 0
    # One more is for the way out of the packed layout.
    assert 0 < on_frames["SelectV2"] + on_frames["TensorScatterUpdate"] + on_frames["Mul"] <= 4 + 1


_CONV = {"class": "conv", "filter_size": (3,), "padding": "same", "n_out": 4}
_UP = {"class": "transposed_conv", "filter_size": (3,), "n_out": 4}
_WINDOW = {"class": "window", "window_size": 3}
_STFT = {"class": "stft", "frame_size": 4, "frame_shift": 2}
_PLAIN, _IMAGE, _LABELS = {"dim": 6}, {"shape": (None, 2, 6)}, {"dim": 6, "sparse": True}
_BANDS = Dim(2, name="bands")
_NAMED = {"dims": [batch_dim, Dim(name="time"), _BANDS, Dim(6, name="in")]}


@pytest.mark.parametrize(
    ("layer", "data", "message"),
    [
        (_CONV, _IMAGE, "'filter_size' is for 1 .*Name them in 'in_spatial_dims'"),
        (_CONV | {"filter_size": (3, 3)}, _PLAIN, "'filter_size' is for 2 .*split_dims"),
        (
            _CONV | {"filter_size": (3, 3), "in_spatial_dims": "T"},
            _IMAGE,
            "'in_spatial_dims' names 1.*Name one for each",
        ),
        (_CONV | {"filter_size": (3,) * 4}, _PLAIN, "'filter_size'.*1 to 3"),
        (_CONV | {"strides": (1, 2)}, _PLAIN, "'strides' needs one value"),
        (_CONV | {"strides": 0}, _PLAIN, "'strides'.*from 1"),
        (_CONV | {"padding": "causal"}, _PLAIN, "'padding'.*same_static"),
        (_CONV | {"padding": (1, 2)}, _PLAIN, "'padding' needs one value"),
        (_CONV | {"groups": 4}, _PLAIN, "'groups' is 4, which must divide the 6 inputs"),
        (_CONV | {"in_spatial_dims": "B"}, _PLAIN, "'in_spatial_dims'.*batch axis"),
        (_CONV | {"in_spatial_dims": "F"}, _PLAIN, "feature axis.*split_dims"),
        (_CONV | {"in_spatial_dims": "dim:2", "padding": "valid"}, _IMAGE, "'filter_size'.*does not fit.*'same'"),
        (_CONV | {"out_spatial_dims": [Dim(), Dim()]}, _PLAIN, "'out_spatial_dims' must hold 1"),
        (_CONV | {"input_split_feature_dim": 4}, _PLAIN, "'input_split_feature_dim' is 4"),
        (_CONV | {"filter": "data"}, _PLAIN, "'filter'"),
        (_CONV, _LABELS, "Embed it"),
        (_CONV, {"shape": (None,)}, "no feature axis.*expand_dims"),
        (_CONV | {"filter_size": (3, 3), "input_expand_dims": 1}, {"shape": (None,)}, "'input_add_feature_dim'"),
        (_MAX | {"mode": "mean"}, _PLAIN, "'mode'.*avg"),
        (_MAX | {"pool_size": (2, 3)}, _IMAGE, "'pool_size'.*does not fit"),
        (_MAX | {"stride": 2}, _PLAIN, "Did you mean 'strides'"),
        (_UP | {"padding": 1}, _PLAIN, "'padding'.*valid"),
        (_UP | {"output_padding": (1, 1)}, _PLAIN, "'output_padding' needs one value"),
        (_UP | {"in_spatial_dims": "dim:2", "remove_padding": 3}, _IMAGE, "'remove_padding'.*Lower"),
        ({"class": "window"}, _PLAIN, "give 'window_size'"),
        (_WINDOW | {"window_left": 3}, _PLAIN, "'window_left'.*add up to 2"),
        (_WINDOW | {"window_left": 1, "padding": "valid"}, _PLAIN, "'window_left'.*need padding 'same'"),
        (_WINDOW | {"axis": "dim:2", "padding": "valid"}, _IMAGE, "'window_size'.*does not fit"),
        (_WINDOW | {"axis": "dim:9"}, _PLAIN, "no axis 'dim:9'.*Its axes are"),
        ({"class": "window", "window_dim": _BANDS}, _NAMED, "Dim of its own"),
        (_STFT | {"in_spatial_dims": "dim:2"}, _IMAGE, "'frame_size'.*does not fit.*pad"),
        (_STFT, _LABELS, "must hold floats"),
    ],
)
def test_mistakes_are_explained(layer, data, message):
    assert re.search(message, refusal(layer, {"data": data}))
