"""Gather, slice_nd and repeat, beyond the contract that all layers share."""

import re

import numpy as np
import pytest

import tflayers
from tests.layers.running import column, compiled, outputs, refusal, stack
from tflayers import Dim, batch_dim

_TIME = Dim(name="time")
_EXTERN_DATA = {
    "data": {"dims": [batch_dim, _TIME, Dim(1, name="feature")]},
    "each": {"dims": [batch_dim, _TIME], "dtype": "int64"},
    "one": {"dims": [batch_dim], "dtype": "int64"},
}
_GATHER = {"class": "gather", "axis": "T", "position": "data:one"}
_SLICE = {"class": "slice_nd", "start": "data:one", "size": 2}
_REPEAT = {"class": "repeat", "repetitions": "data:each"}


def _run(layer, number):
    """The result for [1, 2, 3] with `number` as its index, after a longer sequence whose index is 1."""
    seqs = [
        {"data": column(range(1, length + 1)), "each": np.full(length, n), "one": np.int64(n)}
        for length, n in ((6, 1), (3, number))
    ]
    return compiled(stack([layer]), _EXTERN_DATA).run(seqs)[1]["output"].ravel().tolist()


@pytest.mark.parametrize(
    ("layer", "number", "message"),
    [
        (_GATHER, 3, "position.*outside.*clip_to_valid"),
        (_GATHER, -1, "position.*outside.*clip_to_valid"),
        (_GATHER, 2**32, "position.*outside.*clip_to_valid"),
        (_GATHER | {"position": 3}, 0, "position.*outside.*clip_to_valid"),
        (_GATHER | {"position": "data:each"}, 3, "position.*outside.*clip_to_valid"),
        (_REPEAT, -1, "'repetitions' holds a negative count"),
        (_REPEAT, -(2**32), "'repetitions' holds a negative count"),
        (_REPEAT, 2**30, "'repetitions' adds up to more than"),
        (_REPEAT, 2**32 + 1, "'repetitions' adds up to more than"),
    ],
)
def test_a_bad_index_names_the_layer_and_the_sequence(layer, number, message):
    with pytest.raises(tflayers.Error, match=f"sequence 1.*layer 'output'.*{message}"):
        _run(layer, number)


@pytest.mark.parametrize(
    ("layer", "number", "expected"),
    [
        (_GATHER | {"clip_to_valid": True}, 2**32, [3]),
        (_GATHER | {"clip_to_valid": True}, -5, [1]),
        (_SLICE, 2, [3, 0]),
        (_SLICE, -1, [0, 1]),
        (_SLICE, 2**32, [0, 0]),
        (_SLICE | {"size": None}, 5, []),
        (_SLICE | {"size": _TIME}, 1, [2, 3, 0]),
        (_SLICE | {"size": "data:one"}, -2, []),
        (_REPEAT, 0, []),
        (_REPEAT | {"repetitions": "data:one"}, 2, [1, 1, 2, 2, 3, 3]),
    ],
)
def test_indices_at_the_edges(layer, number, expected):
    assert _run(layer, number) == expected


def test_a_table_is_read_and_trained_by_position():
    network = {
        "table": {"class": "variable", "shape": (4, 1), "init": 2.0},
        "output": {"class": "gather", "from": "table", "axis": "dim:4", "position": "data", "loss": "as_is"},
    }
    net = compiled(network, {"data": {"dim": 4, "sparse": True}})
    batch = [np.array(labels, np.int32) for labels in ([3, 3, 1], [], [1])]
    assert [y.ravel().tolist() for y in outputs(net, batch)] == [[2, 2, 2], [], [2]]
    (gradient,) = net.gradients([{"data": x} for x in batch])[1].values()
    assert gradient.ravel().tolist() == [0, 2, 0, 2]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (_GATHER | {"position": "data"}, "'position'.*whole numbers.*cast"),
        (_GATHER | {"position": -1}, "'position' is -1.*use slice"),
        (_GATHER | {"axis": "F", "position": 1}, "'position' is 1, outside"),
        (_GATHER | {"axis": "B"}, "batch axis"),
        (_SLICE | {"size": "data:each"}, "'size'.*has the axis"),
        (_SLICE | {"size": None, "start": "data:each"}, "'start'.*has the axis"),
        (_SLICE | {"size": _TIME, "start": "data:each"}, "Dim of its own"),
        (_SLICE | {"min_size": 1}, "'min_size'.*Remove"),
        (_REPEAT | {"repetitions": "data"}, "'repetitions'.*whole numbers"),
        (_REPEAT | {"axis": "F"}, "'repetitions'.*has the axis"),
        (_REPEAT | {"repetitions": -1}, "'repetitions'.*from 1"),
    ],
)
def test_mistakes_are_explained(layer, message):
    assert re.search(message, refusal(layer, _EXTERN_DATA))
