"""Padding, slices and shifts, beyond the contract that all layers share."""

import itertools
import re

import numpy as np
import pytest

import tflayers
from tests.layers import sliding_reference as ref
from tests.layers.running import column, compiled, outputs, refusal, stack
from tflayers import Dim, batch_dim
from tflayers.tensor.data import DTYPES

_PAD = {"class": "pad", "axes": "T", "padding": 1}


def test_one_dim_serves_two_networks():
    time = Dim(name="time")
    extern_data = {"data": {"dims": [batch_dim, time, Dim(1, name="feature")]}}
    for _ in range(2):
        net = compiled(stack([_PAD | {"out_dims": 1 + time + 1, "handle_dynamic_dims": False}]), extern_data)
        assert net.plan.layers["output"].time_dim == 1 + time + 1
        assert [y.ravel().tolist() for y in outputs(net, [column([1]), column([2, 3])])] == [[0, 1, 0], [0, 2, 3, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_can_be_padded(dtype):
    layers = [{"class": "cast", "dtype": dtype}, _PAD | {"axes": ["T", "F"], "value": 1}, _PAD | {"mode": "reflect"}]
    batch = [column([0, 1, 0]), column([]), column([0])]
    for x, y in zip(batch, outputs(compiled(stack(layers), {"data": {"dim": 1}}), batch), strict=True):
        assert y.dtype == dtype
        np.testing.assert_array_equal(y, ref.pad(ref.pad(x, {0: (1, 1), 1: (1, 1)}, value=1), {0: (1, 1)}, "reflect"))


@pytest.mark.parametrize("added", [0, 3])
def test_slices_follow_python(added):
    """With frames added, the dim has a least length, and some slices of it have a fixed size."""
    bounds = [None, -4, -1, 0, 2]
    cuts = [slice(*parts) for parts in itertools.product(bounds, bounds, [1, -2])]
    cuts = {f"cut{i}": cut for i, cut in enumerate(cuts) if any(range(n)[cut] for n in range(added, 9))}
    network = {"output": _PAD | {"from": "data", "padding": (added, 0), "value": -1}}
    for name, cut in cuts.items():
        options = {"slice_start": cut.start, "slice_end": cut.stop, "slice_step": cut.step}
        network[name] = {"class": "slice", "from": "output", "axis": "T", "is_output_layer": True, **options}
    seqs = [{"data": column(range(n))} for n in range(7)]
    for result in compiled(network, {"data": {"dim": 1}}).run(seqs, ["output", *cuts]):
        for name, cut in cuts.items():
            assert result[name].tolist() == result["output"][cut].tolist(), cut


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"amount": 2}, [0, 0, 1]),
        ({"amount": 5}, [0, 0, 0]),
        ({"amount": 2, "pad": False}, [1]),
        ({"amount": -2, "pad": False}, [3]),
        ({"amount": -2, "adjust_size_info": False, "pad_value": 9}, [3, 9, 9]),
        ({"amount": -5}, []),
    ],
)
def test_shifts(options, expected):
    net = compiled(stack([{"class": "shift_axis", "axis": "T", **options}]), {"data": {"dim": 1}})
    assert outputs(net, [column([1, 2, 3]), column([7] * 6)])[0].ravel().tolist() == expected


def test_lengths_are_checked_against_an_existing_dim():
    other, feature = Dim(name="other"), Dim(1, name="feature")
    extern_data = {"data": {"dim": 1}, "other": {"dims": [batch_dim, other, feature]}}
    net = compiled(stack([_PAD | {"out_dims": other}]), extern_data)
    assert net.run([{"data": column([1]), "other": column([5] * 3)}])[0]["output"].ravel().tolist() == [0, 1, 0]
    with pytest.raises(tflayers.Error, match=r"layer 'output'.* 3 frames.* 4"):
        net.run([{"data": column([1]), "other": column([5] * 4)}])


_PLAIN, _LABELS = {"dim": 3}, {"dim": 6, "sparse": True}


@pytest.mark.parametrize(
    ("layer", "data", "message"),
    [
        (_PAD | {"padding": [(1, 1), (2, 2)]}, _PLAIN, "'padding' has 2 pairs, but 'axes' names 1"),
        (_PAD | {"padding": (-1, 1)}, _PLAIN, "'padding'.*from 0"),
        (_PAD | {"padding": (Dim(name="lost"), 1)}, _PLAIN, "'lost'.*extern_data"),
        (_PAD | {"padding": batch_dim}, _PLAIN, "batch dim"),
        (_PAD | {"axes": "B"}, _PLAIN, "batch axis"),
        (_PAD | {"mode": "wrap"}, _PLAIN, "'mode'.*circular"),
        (_PAD | {"mode": "reflect", "value": 1}, _PLAIN, "'value'.*Remove"),
        (_PAD | {"value": 0.5}, _LABELS, "'value' is 0.5"),
        (_PAD | {"axes": "F", "out_dims": Dim(4, name="four")}, _PLAIN, "four.*5|5.*four"),
        ({"class": "prefix_in_time", "prefix": "data"}, _PLAIN, "'prefix'.*has the axis"),
        ({"class": "postfix_in_time", "postfix": 0.5}, _LABELS, "'postfix' is 0.5"),
        ({"class": "slice", "axis": "T", "slice_step": 0}, _PLAIN, "'slice_step'.*other than 0"),
        ({"class": "slice", "axis": "F", "slice_start": 3}, _PLAIN, r"'slice_start'.*\[3:\].*nothing"),
        ({"class": "shift_axis", "axis": "F", "amount": 3, "pad": False}, _PLAIN, "'amount' is 3.*'pad'"),
        ({"class": "resize", "axis": "T", "factor": 2, "kind": "linear"}, _LABELS, "must hold floats"),
        ({"class": "resize", "axis": "T", "factor": 2, "fill_value": 1}, _PLAIN, "'fill_value'.*Remove"),
    ],
)
def test_mistakes_are_explained(layer, data, message):
    assert re.search(message, refusal(layer, {"data": data}))
