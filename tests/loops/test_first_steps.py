"""What a loop's layers give before their first step, and on the steps that a mask skips."""

import numpy as np
import pytest

import tflayers
from tests.networks import linear
from tests.streaming.chunks import pieces
from tflayers import Dim

FRAMES = {"same_dim_tags_as": {"T": Dim(None, name="time")}}
FLAG = {"shape": (None,), "dtype": "bool", **FRAMES}
EXTERN_DATA = {"data": {"dim": 1, **FRAMES}, "keep": FLAG, "also": FLAG}
SEQUENCES = [
    {"data": [[1.0], [2], [3], [4], [5]], "keep": np.bool_([0, 1, 0, 1, 1]), "also": np.bool_([1, 1, 1, 0, 1])},
    {"data": [[7.0]], "keep": np.bool_([1]), "also": np.bool_([1])},
]


def copy(source, **options):
    return {"class": "copy", "from": source, **options}


def masked(unit, mask="data:keep", source="data:source", **options):
    return {"class": "masked_computation", "from": source, "mask": mask, "unit": unit, **options}


def subnetwork(source="data", **layers):
    return {"class": "subnetwork", "from": source, "subnetwork": layers}


def compiled(unit, **options):
    network = {
        "total": {"class": "reduce", "from": "data", "mode": "sum", "axis": "T"},
        "output": {"class": "rec", "from": "data", "unit": unit, **options},
    }
    return tflayers.compile(network, EXTERN_DATA)


def frames(unit, layer="output", **options):
    return compiled(unit, **options).run(SEQUENCES, [layer])[0][layer].squeeze().tolist()


@pytest.mark.parametrize("hoisted", [True, False])
@pytest.mark.parametrize(
    ("kind", "unit", "state", "read", "want"),
    [
        ("rec", "nativelstm2", "ones", "prev:cell", [1]),
        ("rnn_cell", "gru", "base:total", "prev:cell", [15]),
        ("rec", "zoneoutlstm", {"c": 2, "h": "base:total"}, "prev:cell", [15]),
        ("rec", "standardlstm", [2, 3], "prev:cell/c", [2]),
        ("rnn_cell", "lstmblock", ["base:total", 3], "prev:cell/state", [15, 3]),
        ("rec", "layernormvariantslstm", [2, 3], "prev:cell/state", [2, 3]),
    ],
)
def test_prev_of_a_cell_starts_from_its_initial_state(kind, unit, state, read, want, hoisted):
    cell = {"class": kind, "unit": unit, "from": "data:source", "n_out": 1, "initial_state": state}
    net = compiled({"cell": cell, "output": copy(read)}, optimize_move_layers_out=hoisted)
    assert net.run(SEQUENCES)[0]["output"][0].tolist() == want


def test_initial_output_goes_before_initial_state():
    cell = {"class": "rec", "unit": "gru", "from": "data:source", "n_out": 1, "initial_state": 1, "initial_output": 5}
    assert frames({"cell": cell, "output": copy("prev:cell")})[0] == 5


def test_a_cell_may_have_its_own_dim_beside_that_of_its_initial_state():
    cell = {"class": "rec", "unit": "gru", "from": "data:source", "out_dim": Dim(1), "initial_state": "start"}
    start = {"class": "constant", "value": 3.0, "shape": [Dim(1)]}
    assert frames({"start": start, "cell": cell, "output": copy("prev:cell")})[0] == 3


TWICE = {"class": "eval", "from": "data", "eval": "2 * source(0)"}
SUM = {"class": "cumsum", "from": "data"}


@pytest.mark.parametrize(
    ("layer", "read", "want"),
    [
        (masked(subnetwork(twice=TWICE, output=copy("data"))), "masked/twice", [0, 4, 4, 8, 10]),
        (
            masked(subnetwork(twice=TWICE | {"initial_output": 9}, output=copy("data"))),
            "masked/twice",
            [9, 4, 4, 8, 10],
        ),
        (masked(subnetwork(twice=TWICE, output=copy("data"))), "prev:masked/twice", [0, 0, 4, 4, 8]),
        (masked(subnetwork(sum=SUM, output=copy("data"))), "masked/sum", [0, 2, 2, 6, 11]),
        (
            masked(subnetwork(inner=subnetwork(output=TWICE), output=copy("data"))),
            "masked/inner/output",
            [0, 4, 4, 8, 10],
        ),
        (
            masked(subnetwork(parts={"class": "split", "num_splits": 1}, output=TWICE)),
            "masked/parts/0",
            [0, 2, 2, 4, 5],
        ),
        (masked(copy("data", initial_output=8)), "masked", [8, 2, 2, 4, 5]),
        (masked(copy("data", initial_output=8)), "prev:masked", [8, 8, 2, 2, 4]),
        (masked(copy("data"), initial_output="base:total"), "masked", [15, 2, 2, 4, 5]),
        (masked(copy("data", initial_output=8)), "unmasked", [8, 2, 2, 4, 5]),
        (masked(masked(SUM, "data:also", "data")), "masked", [0, 2, 2, 2, 7]),
    ],
)
def test_a_mask_holds_every_value(layer, read, want):
    unmask = {"class": "unmask", "from": "masked", "mask": "data:keep"}
    unit = {"masked": layer, "unmasked": unmask, "output": copy(read)}
    assert frames(unit) == want


def test_a_masked_sub_layer_is_held_outside_the_loop_and_in_a_stream_too():
    unit = {"masked": masked(subnetwork(twice=TWICE, output=copy("twice"))), "output": copy("masked/twice")}
    assert frames(unit, "output/masked/unit/twice") == [0, 4, 4, 8, 10]
    assert np.concatenate(pieces(compiled(unit), SEQUENCES[0], [2])).ravel().tolist() == [0, 4, 4, 8, 10]


def test_a_masked_cell_gives_its_initial_state_until_it_first_runs():
    cell = {"class": "rec", "unit": "gru", "from": "data", "n_out": 1, "initial_state": 3}
    first, second, third, *_ = frames({"output": masked(cell)})
    assert first == 3 != second == third


def test_the_initial_output_of_unmask_is_for_prev_alone():
    unmask = {"class": "unmask", "from": "masked", "mask": "data:keep", "initial_output": 9}
    assert frames({"masked": masked(copy("data")), "unmask": unmask, "output": copy("prev:unmask")}) == [9, 0, 2, 2, 4]


def test_prev_of_a_subnetwork_takes_its_own_initial_output():
    inner = subnetwork("data:source", output=copy("data", initial_output=5))
    with pytest.warns(tflayers.NetworkWarning, match="'output/sub/output'.*Give it to 'output/sub'"):
        assert frames({"sub": inner, "output": copy("prev:sub")})[0] == 0
    both = {"sub": inner | {"initial_output": 3}, "output": copy(["prev:sub", "prev:sub/output"])}
    assert frames(both)[0] == [3, 5]


@pytest.mark.parametrize("hoisted", [True, False])
def test_a_running_sum_starts_from_its_initial_output(hoisted):
    unit = {"sum": SUM | {"initial_output": "base:total"}, "output": copy(["prev:sum", "sum"])}
    assert frames(unit, optimize_move_layers_out=hoisted)[:3] == [[15, 16], [16, 18], [18, 21]]


def test_a_running_sum_does_so_outside_a_loop_too():
    net = tflayers.compile({"output": SUM | {"initial_output": 5}}, EXTERN_DATA)
    assert net.run(SEQUENCES)[0]["output"].ravel().tolist() == [6, 8, 11, 15, 20]


def test_a_trained_first_output_that_nothing_reads_is_no_parameter():
    network = {"output": {"class": "rec", "unit": {"output": linear("data", initial_output="var")}}}
    with pytest.warns(tflayers.NetworkWarning, match="'initial_output' has no effect unless a layer reads"):
        assert sorted(tflayers.infer(network, EXTERN_DATA).params) == ["output/rec/output/W", "output/rec/output/b"]


def test_end_stops_a_loop_over_a_source():
    unit = {
        "output": linear("data:source", 1, forward_weights_init=1, loss="as_is"),
        "end": {"class": "compare", "from": "flat", "kind": "greater", "value": 2.5},
        "flat": {"class": "squeeze", "from": "data:source", "axis": "F"},
    }
    assert frames(unit) == [1, 2]
    assert frames(unit, include_eos=True) == [1, 2, 3]
    assert compiled(unit).gradients(SEQUENCES)[1]["output/rec/output/W"].item() == 3
