"""The class `while_loop`, as a dict spells it."""

import numpy as np
import pytest

import tflayers
from tests.export.exporting import trained
from tests.loops.test_loops import add
from tflayers import Dim, Error, batch_dim

TIME = Dim(None, name="time")
NUMBERS = {"data": {"dims": [batch_dim, TIME]}}
ROWS = [[1, 2, 3], [], [4]]


def summing(**options):
    body = {"sum": add("data:total", "data:frame"), "twice": add("sum", "sum")} | options.pop("body", {})
    loop = {"class": "while_loop", "axis": TIME, "frames": {"frame": "data"}, "state": {"total": ("ten", "sum")}}
    return {"ten": {"class": "constant", "value": 10.0}, "output": loop | {"body": body} | options}


def run(network, name, rows=ROWS):
    return [one[name].tolist() for one in trained(network, NUMBERS).run([{"data": row} for row in rows], name)]


@pytest.mark.parametrize("hoisted", [True, False])
def test_each_sequence_has_its_own_steps_and_last_state(hoisted):
    network = summing(stacked=["twice"], optimize_move_layers_out=hoisted)
    assert run(network, "output") == [3, 0, 1]
    assert run(network, "output/total") == [16, 10, 14]
    assert run(network, "output/twice") == [[22, 26, 32], [], [28]]


def test_a_loss_on_the_steps_may_have_its_own_count():
    cost = {"class": "copy", "from": "output/sum", "loss": "as_is", "loss_opts": {"count": "data"}}
    network = summing(stacked=["sum"]) | {"cost": cost}
    assert trained(network, NUMBERS).gradients([{"data": row} for row in ROWS])[0] == 11 + 13 + 16 + 14


def test_a_shared_state_goes_on_until_the_batch_has_ended():
    network = summing(body={"sum": add("data:total", "base:ten")}, shared=["total"])
    assert run(network, "output/total") == [40, 40, 40]
    assert run(network, "output/total", [[], []]) == [10, 10]


def test_ending_before_the_frames_do_leaves_no_steps_to_stack():
    network = summing(body={"output": {"class": "compare", "from": "sum", "kind": "less", "value": 13}})
    assert run(network, "output/total") == [13, 10, 14]
    network["output"]["stacked"] = ["sum"]
    assert run(network, "output/sum", [[1, 1], [5]]) == [[11, 12], [15]]
    with pytest.raises(Error, match=r"sequence 0: layer 'output' .*it took 2 steps, but its axis has 3"):
        run(network, "output/sum")


def test_the_padding_of_the_frames_never_reaches_a_gradient():
    body = {
        "ratio": {"class": "combine", "kind": "truediv", "from": ["base:w", "data:frame"]},
        "sum": add("data:total", "ratio"),
        "output": {"class": "constant", "value": True},
    }
    network = summing(body=body) | {
        "w": {"class": "variable", "shape": ()},
        "cost": {"class": "copy", "from": "output/total", "loss": "as_is"},
    }
    _, gradients = trained(network, NUMBERS).gradients([{"data": row} for row in ROWS])
    assert gradients["w/w"] == pytest.approx(1 + 1 / 2 + 1 / 3 + 1 / 4)


@pytest.mark.parametrize("size", [0, 2])
def test_an_axis_grows_from_any_size(size):
    first, current, last, one = Dim(size), Dim(None), Dim(None), Dim(1)
    body = {
        "new": {"class": "expand_dims", "from": "data:frame", "axis": "spatial", "dim": one},
        "sum": {"class": "concat", "from": [("data:total", current), ("new", one)]},
    }
    network = summing(body=body, growing={"total": [(first, current, current + one, last)]})
    network["ten"]["shape"] = [first] if size else []
    assert run(network, "output/total") == [[10] * size + row for row in ROWS]


def test_a_loop_may_be_a_branch():
    network = summing(frames={"frame": "data"})
    unsure = {"class": "reduce_batch", "from": "positive", "mode": "any", "axes": "T"}
    network |= {
        "positive": {"class": "compare", "from": "data", "kind": "greater", "value": 0},
        "any": unsure,
        "output": {
            "class": "cond",
            "condition": "any",
            "true_layer": network["output"],
            "false_layer": {"class": "constant", "value": -1},
        },
    }
    assert (run(network, "output"), run(network, "output", [[-5]])) == ([3, 0, 1], [-1])


def test_a_hoisted_gather_does_not_copy_its_sequence_for_each_step():
    body = {
        "at": {"class": "cast", "from": "data:frame", "dtype": "int32"},
        "read": {"class": "gather", "from": "base:data", "axis": TIME, "position": "at"},
    }
    network = summing(body=body, stacked=["read"])
    assert run(network, "output/read", [[2, 0, 1], [], [0]]) == [[1, 2, 0], [], [0]]
    steps = 200_000  # the copies would take 160 GB
    assert run(network, "output/read", [np.zeros(steps)]) == [[0] * steps]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": Dim(None), "frames": {}, "body": {"sum": add("data:total")}}, "nothing ends the loop"),
        ({"max_seq_len": 3}, "gives the steps, so remove 'max_seq_len'"),
        ({"shared": ["sum"]}, "option 'shared': 'sum' is no key of 'state'"),
        ({"stacked": ["total"]}, "unknown layer 'total'"),
        ({"condition": "ten"}, "must be one bool for each sequence"),
        ({"body": {"sum": add("base:data")}}, "state 'total': its next value must be"),
        ({"body": {"sum": add("data:frame", loss="as_is")}}, "cannot have a loss"),
    ],
)
def test_errors(options, message):
    with pytest.raises(Error, match=f"layer 'output.*{message}"):
        tflayers.infer(summing(**options), NUMBERS)
