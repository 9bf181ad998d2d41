from fractions import Fraction

import pytest

import tflayers
from tests.layers.cases import CASES
from tests.layers.running import stack
from tests.streaming import networks
from tests.streaming.networks import AUDIO, FEATURES, add, attention, conv
from tflayers.cli.main import main
from tflayers.compiler.streaming.plan import obstacle_of, plan_stream
from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.layers import Layer, Reach

POOL = {"class": "pool", "mode": "max", "pool_size": (2,)}
LSTM = {"class": "rec", "unit": "lstm", "n_out": 4}


def sliding(size, **options):
    return {key: value for key, value in conv("", size, **options).items() if key != "from"}


def figures(network, extern_data=FEATURES):
    plan = tflayers.infer(network, extern_data)
    field = Flows(plan).of[plan.ports["output"]].field
    return field.size, field.look_ahead, 1 / field.step


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{"class": "linear", "n_out": 2}], (1, 0, 1)),
        ([sliding(5), sliding(3, dilation_rate=4)], (13, 6, 1)),
        ([{"class": "pad", "axes": "T", "padding": (4, 0)}, sliding(5, padding="valid")], (5, 0, 1)),
        ([POOL, sliding(3), POOL], (8, 5, Fraction(1, 4))),
        ([sliding(3, strides=2), sliding(3)], (7, 4, Fraction(1, 2))),
        ([{"class": "repeat", "repetitions": 2}, sliding(3)], (2, 1, 2)),
        ([{"class": "slice", "axis": "T", "slice_end": -2}], (1, 2, 1)),
        ([sliding(3), LSTM], (None, 1, 1)),
        ([POOL, LSTM | {"direction": -1}, sliding(3)], (None, None, Fraction(1, 2))),
    ],
)
def test_field_look_ahead_and_rate(layers, expected):
    assert figures(stack(layers)) == expected


def test_branches_take_the_widest_field():
    assert figures({"a": conv("data", 7), "b": attention("data", history=9), "output": add("a", "b")}) == (13, 3, 1)
    mean = {"class": "reduce", "from": "data", "mode": "mean", "axes": "T"}
    assert figures({"mean": mean, "output": add("data", "mean")}) == (None, None, 1)
    # The window of 16, and then 1 frame of the stft and 2 of the strided conv.
    assert figures(networks.RECOGNIZER, AUDIO) == (None, 15 + 2 * 5 + 2 * 10, Fraction(1, 10))


class _Silent(Layer, name="test_silent"):
    pass


class _Wrong(Layer, name="test_wrong_reach"):
    def reach(self, ctx, x):
        return Reach(stride=2)


@pytest.mark.parametrize(
    ("culprit", "fix"),
    [
        (sliding(3, strides=2), "Use the padding 'same_static'"),
        (POOL | {"pool_size": (3,), "padding": "same"}, "Use the padding 'same_static'"),
        (LSTM | {"direction": -1}, "Set 'direction' to 1"),
        (attention("l0", attention_left_only=False), "Set 'attention_left_only' or 'chunk_size'"),
        ({"class": "norm", "axes": "T"}, "Use layer_norm"),
        ({"class": "batch_norm", "force_sample": True}, "Remove 'force_sample'"),
        ({"class": "reduce", "mode": "max", "axes": "T"}, "Use pool"),
        ({"class": "pad", "axes": "T", "padding": 1, "mode": "circular"}, "Use 'reflect'"),
        ({"class": "eval", "eval": lambda source: source(0)}, "Write it as a string"),
        ({"class": "dropout", "dropout": 0.1, "dropout_on_forward": True}, "Remove 'dropout_on_forward'"),
        ({"class": "rec", "unit": {"output": add("data:source", "base:data")}}, "reads all of 'data'"),
        ({"class": "test_silent"}, r"Give it a method reach\(\)"),
        ({"class": "test_wrong_reach"}, r"Correct its reach\(\)"),
    ],
    ids=lambda value: value["class"] if isinstance(value, dict) else "",
)
def test_a_refusal_names_the_layer_and_the_fix(culprit, fix):
    plan = tflayers.infer(stack([sliding(3), culprit, {"class": "copy"}]), FEATURES)
    with pytest.raises(tflayers.Error, match=f"'output' cannot stream: layer 'l1[^:]*: .*{fix}"):
        plan_stream(plan, ["output"])
    assert plan_stream(plan, ["l0"]).inputs.keys() == {"data"}


def test_a_decoder_is_refused_though_outside_search_it_only_repeats_its_target():
    unit = {
        "prob": {"class": "softmax", "from": "data:source", "target": "classes"},
        "output": {"class": "choice", "from": "prob", "target": "classes", "beam_size": 2},
    }
    network = {"output": {"class": "rec", "from": "data", "unit": unit}}
    plan = tflayers.infer(network, FEATURES | {"classes": {"dim": 3, "sparse": True}})
    with pytest.raises(tflayers.Error, match="the loop 'output' decides its own labels"):
        plan_stream(plan, ["output"])


def test_a_bad_reach_is_named():
    class _Bad(Layer, name="test_bad_reach"):
        def reach(self, ctx, x):
            return Reach(after=1.5)

    with pytest.raises(tflayers.Error, match=r"layer 'output'.*'after' of a Reach must be a whole number"):
        Flows(tflayers.infer(stack([{"class": "test_bad_reach"}]), FEATURES))


def test_outputs_on_two_time_axes_are_refused():
    network = {"output": conv("data", 3), "other": conv("data:more", 3, is_output_layer=True)}
    with pytest.raises(tflayers.Error, match="'data' and 'more' each have their own time axis"):
        plan_stream(tflayers.infer(network, FEATURES | {"more": {"dim": 2}}), ["output", "other"])


def test_the_contract_streams_a_case_of_these_classes():
    """The law accepts a refusal, so this keeps it from passing by refusing."""
    plans = (
        (one, tflayers.infer(one.network, one.extern_data, behavior_version=one.behavior_version)) for one in CASES
    )
    streamed = {case.layer["class"] for case, plan in plans if not obstacle_of(Flows(plan), "output")}
    wanted = """activation batch_norm cast combine compare conv cumsum eval gating layer_norm linear
    mel_filterbank merge_dims pad pool positional_encoding postfix_in_time prefix_in_time range_in_axis rec repeat
    resize rnn_cell self_attention shift_axis slice split_dims stft subnetwork switch transposed_conv window"""
    assert set(wanted.split()) - streamed == set()


def test_depth_has_no_limit():
    assert figures(stack([sliding(3)] * 2000)) == (4001, 2000, 1)


def test_check_shows_them(tmp_path, capsys):
    config = tmp_path / "config.py"
    config.write_text(f"behavior_version = 24\nextern_data = {AUDIO}\nnetwork = {networks.RECOGNIZER}")
    assert main(["check", str(config)]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"spectrum 16 15 1/5 data", "sum 66 45 1/10 data", "lstm all earlier 45 1/10 data"} <= {*rows}
    assert rows[-1] == "'output' can stream."
    config.write_text(config.read_text().replace("same_static", "same"))
    assert main(["check", str(config)]) == 0
    assert "'output' cannot stream: layer 'front' (conv): with strides" in capsys.readouterr().out
