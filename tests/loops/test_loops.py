import numpy as np
import pytest

import tflayers
from tests.loops.decoders import EXTERN_DATA, decoder, sequences
from tests.networks import linear
from tflayers import Error

NUMBERS = {"data": {"shape": (None,)}}


def loop(unit, **options):
    return {"class": "rec", "from": "data", "unit": unit, **options}


def add(*sources, **options):
    return {"class": "combine", "kind": "add", "from": list(sources), **options}


def on_odd_frames(network):
    unit = {"class": "subnetwork", "from": "data", "subnetwork": network}
    return {
        "odd": {"class": "eval", "from": "data", "eval": "source(0) % 2 > 0", "out_type": {"dtype": "bool"}},
        "output": {"class": "masked_computation", "from": "data", "mask": "odd", "unit": unit},
    }


def run(network, rows, extern_data=NUMBERS, output="output"):
    results = tflayers.compile(network, extern_data).run([{"data": row} for row in rows], [output])
    return [result[output].tolist() for result in results]


@pytest.mark.parametrize("hoisted", [True, False])
@pytest.mark.parametrize(
    ("unit", "want"),
    [
        ({"output": add("data:source", "prev:output")}, [[1, 3, 6], [], [4]]),
        ({"output": add("data:source", "prev:output", initial_output=10)}, [[11, 13, 16], [], [14]]),
        ({"output": add("data:source", "prev:output", initial_output="base:total")}, [[7, 9, 12], [], [8]]),
        (
            {"x": {"class": "copy", "from": "data", "initial_output": -1}, "output": add("prev:x")},
            [[-1, 1, 2], [], [-1]],
        ),
        ({"output": {"class": "cast", "from": ":i", "dtype": "float32"}}, [[0, 1, 2], [], [0]]),
        ({"output": add("base:total")}, [[6, 6, 6], [], [4]]),
        ({"output": add("base:data", "data:source")}, [[[2, 3, 4], [3, 4, 5], [4, 5, 6]], [], [[8]]]),
        (  # two cycles, with a layer between them and a `prev:` after
            {"a": add("data", "prev:a"), "b": add("a", "a"), "c": add("b", "prev:c"), "output": add("prev:c")},
            [[0, 2, 8], [], [0]],
        ),
        (
            {
                "odd": {"class": "eval", "from": "data", "eval": "source(0) % 2 > 0", "out_type": {"dtype": "bool"}},
                "output": {"class": "masked_computation", "from": "data", "mask": "odd", "unit": {"class": "cumsum"}},
            },
            [[1, 1, 4], [], [0]],
        ),
        (on_odd_frames({"output": add("data", "prev:output")}), [[1, 1, 4], [], [0]]),
        (on_odd_frames({"x": add("data"), "output": add("prev:x")}), [[0, 0, 1], [], [0]]),
        (
            {
                "output": {
                    "class": "cond",
                    "from": [],
                    "condition": "always",
                    "true_layer": add("data:source", "prev:output"),
                    "false_layer": add("data:source"),
                },
                "always": {"class": "constant", "value": True},
            },
            [[1, 3, 6], [], [4]],
        ),
    ],
)
def test_values(unit, want, hoisted):
    network = {
        "total": {"class": "reduce", "mode": "sum", "axes": "T"},
        "output": loop(unit, optimize_move_layers_out=hoisted),
    }
    assert run(network, [[1, 2, 3], [], [4]]) == want


def test_a_trained_first_output():
    unit = {"output": add("data", "prev:output", initial_output="var", loss="as_is")}
    net = tflayers.compile({"output": loop(unit)}, {"data": {"dim": 2}})
    gradients = net.gradients([{"data": np.ones((n, 2))} for n in (3, 1)])[1]
    assert {name: value.tolist() for name, value in gradients.items()} == {"output/rec/output/init_output_var": [4, 4]}


def test_a_loop_without_a_source_runs_until_each_sequence_ends():
    unit = {
        "output": add("base:total", "prev:output"),
        "end": {"class": "compare", "from": "output", "kind": "greater", "value": 10},
    }
    total = {"class": "reduce", "mode": "sum", "axes": "T"}
    rows = [[4], [11], [1]]
    assert run({"total": total, "output": loop(unit, max_seq_len=4) | {"from": []}}, rows) == [[4, 8], [], [1, 2, 3, 4]]
    assert run({"total": total, "output": loop(unit, include_eos=True) | {"from": []}}, rows[:2]) == [[4, 8, 12], [11]]


def test_masked_computation_outside_a_loop_and_unmask():
    network = {
        "big": {"class": "compare", "kind": "greater", "value": 2},
        "kept": {"class": "masked_computation", "mask": "big", "unit": {"class": "cumsum"}},
        "output": {"class": "unmask", "from": "kept", "mask": "big", "initial_output": -1},
    }
    rows = [[1, 3, 2, 5], [], [1], [7, 7]]
    assert run(network, rows, output="kept") == [[3, 8], [], [], [7, 14]]
    again = network["kept"] | {"masked_from": "kept"}
    assert run(network | {"again": again}, rows, output="again") == [[3, 11], [], [], [7, 21]]
    assert run(network, rows) == [[-1, 3, 3, 8], [], [-1], [7, 14]]


@pytest.mark.parametrize("feedback", [True, False])
def test_a_decoder_trains_alike_hoisted_or_not_and_alone(feedback):
    hoisted, stepwise = (
        tflayers.compile(decoder(feedback=feedback, optimize_move_layers_out=on), EXTERN_DATA) for on in (True, False)
    )
    loss, gradients = hoisted.gradients(sequences())
    alone = [stepwise.gradients([seq]) for seq in sequences()]
    assert loss == pytest.approx(sum(one for one, _ in alone), rel=1e-5)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, sum(one[name] for _, one in alone), rtol=1e-3, atol=1e-4)


def test_a_transformer_decoder_trains_with_no_loop():
    def loops(feedback):
        graph = tflayers.Trainer(tflayers.compile(decoder(feedback=feedback), EXTERN_DATA)).program.function.graph
        return sum("While" in op.type for op in graph.get_operations())

    assert (loops(False), loops(True)) == (0, 2)


@pytest.mark.parametrize("hoisted", [True, False])
def test_a_failed_check_in_a_loop_names_the_sequence(hoisted):
    unit = {"output": {"class": "gather", "from": "base:data", "axis": "T", "position": "at"}, "at": add(":i", ":i")}
    network = {"output": loop(unit, optimize_move_layers_out=hoisted)}
    assert run(network, [[5], []]) == [[5], []]
    with pytest.raises(Error, match=r"sequence 1: layer 'output/output' .*outside the axis"):
        run(network, [[5], [1, 2]])


def test_a_target_must_have_the_frames_of_the_source():
    unit = {"output": linear(["data:source", "prev:embed"]), "embed": linear("data:classes")}
    net = tflayers.compile({"output": loop(unit)}, EXTERN_DATA)
    with pytest.raises(Error, match=r"sequence 0: .*\(from 'data'\) has 5 frames, .*\(from 'classes'\) has 3"):
        net.run(sequences())


def tangled(**mistake):
    unit = {"l0": linear(["data", "prev:output"]), "l1": linear("l0")}
    unit |= {f"l{i}": linear([f"l{i - 1}", f"l{i - 2}"]) for i in range(2, 30)}
    return unit | {"l17": unit["l17"] | mistake, "output": linear("l29")}


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (tangled(activaton="relu"), r"^layer 'output/l17' \(linear\): unknown option 'activaton'"),
        (tangled(in_dim=tflayers.Dim(9)), r"^layer 'output/l17' \(linear\): .*no axis"),
        ({"output": {"class": "window", "from": "data", "window_size": 5}}, "Set 'window_right' to 0"),
        ({"output": add("data", "a"), "a": add("output")}, "cycle.*Read one of them with 'prev:'"),
        ({"output": add("prev:output")}, "depends only on itself.*'n_out' or 'out_type'"),
        ({"output": {"class": "copy", "from": ["data", "prev:output"]}}, "must have one shape at every step"),
        ({"output": add("prev:data")}, "must name a layer of the loop"),
        ({"output": add("data", "prev:nothing")}, "unknown layer 'nothing'"),
        ({"output": add("data", "prev:output", initial_output="base:data")}, "option 'initial_output'.*has the axis"),
        ({"hidden": linear("data")}, "the unit has no layer 'output'"),
        ({"output": loop({"output": linear("data")})}, "no time axis to loop over"),
    ],
)
@pytest.mark.parametrize("hoisted", [True, False])
def test_mistakes(unit, message, hoisted):
    with pytest.raises(Error, match=message):
        tflayers.infer({"output": loop(unit, optimize_move_layers_out=hoisted)}, EXTERN_DATA)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            {"class": "softmax", "n_out": 3, "loss": "fast_bw", "loss_opts": {"tdp_scale": 0}},
            "loss 'fast_bw'.*need the external RASR program",
        ),
        ({"class": "fast_bw", "sprint_opts": {}, "loss": "as_is"}, "need the external RASR program"),
        ({"class": "softmax", "n_out": 3, "loss": "sprint"}, "needs the external RASR program"),
    ],
)
def test_what_cannot_run_is_refused_only_when_it_must(layer, message):
    net = tflayers.compile({"output": linear("data"), "aux": layer}, EXTERN_DATA)
    assert len(net.run(sequences())) == 5
    with pytest.raises(Error, match=f"layer 'aux'.*{message}"):
        net.gradients(sequences())


@pytest.mark.parametrize(
    ("reader", "width"),
    [({"class": "get_last_hidden_state", "from": "state"}, 10), ({"class": "copy", "from": "state/c"}, 5)],
)
def test_the_state_of_a_cell_that_reads_only_previous_steps(reader, width):
    network = decoder()
    unit = network["decoder"]["unit"]
    unit["x"] = reader
    unit["prob"]["from"].append("x")
    assert tflayers.infer(network, EXTERN_DATA).params["decoder/rec/prob/W"] == (10 + width, 4)


def test_a_limit_that_cannot_apply_is_a_warning():
    with pytest.warns(UserWarning, match=r"^layer 'output' \(rec\): .*'max_seq_len' has no effect"):
        tflayers.infer({"output": loop({"output": add("data", "prev:output")}, max_seq_len=2)}, NUMBERS)


@pytest.mark.parametrize("hoisted", [True, False])
def test_a_masked_embedding_never_sees_the_blank(hoisted):
    unit = {
        "emits": {"class": "compare", "from": "data", "kind": "not_equal", "value": 2},
        "label": {"class": "reinterpret_data", "from": "data", "set_sparse_dim": 2},
        "output": {
            "class": "masked_computation",
            "from": "label",
            "mask": "emits",
            "unit": {"class": "linear", "n_out": 1, "with_bias": False},
        },
    }
    net = tflayers.compile(
        {"output": loop(unit, optimize_move_layers_out=hoisted)}, {"data": {"dim": 3, "sparse": True}}
    )
    (name,) = net.get_params()
    net.set_params({name: [[10], [20]]})
    results = net.run([{"data": [2, 1, 2, 0]}, {"data": [0]}])
    assert [result["output"][:, 0].tolist() for result in results] == [[0, 20, 20, 10], [10]]


_ATTENTION = {
    "weights": {"class": "softmax_over_spatial", "from": "energy"},
    "output": {"class": "generic_attention", "weights": "weights", "base": "base:data"},
}
CYCLES = {
    "through a cell's sub-layer": (
        {"s": {"class": "rnn_cell", "unit": "lstmblock", "from": ["data", "prev:output"], "n_out": 5}}
        | {"output": {"class": "get_last_hidden_state", "from": "s"}},
        (10,),
    ),
    "a buffer that fills up": (
        {"output": {"class": "slice", "from": ["data", "prev:output"], "axis": "F", "slice_end": 8}},
        (8,),
    ),
    "a small source beside a declared size": (
        {"gate": linear("data", 1), "back": linear("prev:output", 6), "sum": add("gate", "back")}
        | {"output": {"class": "gating", "from": "sum", "activation": None}},
        (3,),
    ),
    "a conv over the last weights": (
        {"near": {"class": "conv", "from": "prev:weights", "filter_size": (3,), "padding": "same", "n_out": 3}}
        | {"sum": add("near", "base:data"), "energy": linear("sum", 1), **_ATTENTION},
        None,
    ),
    "through an option": (
        {"peak": {"class": "reduce", "from": "prev:weights", "mode": "argmax", "axis": "T"}, **_ATTENTION}
        | {"energy": linear("base:data", 1)}
        | {"weights": _ATTENTION["weights"] | {"window_start": "peak", "window_size": 2}},
        None,
    ),
}


@pytest.mark.parametrize("name", CYCLES)
def test_the_state_is_found_without_a_failed_attempt(name, monkeypatch):
    unit, shape = CYCLES[name]
    made = []
    monkeypatch.setattr(Error, "at", lambda error, *_: made.append(error))  # as any error of a layer passes
    plan = tflayers.infer({"output": loop(unit)}, EXTERN_DATA)
    assert made == []
    assert plan.layers["output"].shape[1:] == shape if shape else plan.layers["output"].dim == 3
