"""Sharing a block's trace, and computing its activations again, change no step."""

import functools
import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.layers.running import stack
from tests.networks import EXTERN_DATA, linear, sequences
from tflayers import Dim, batch_dim
from tflayers.checkpoints.io import network_of
from tflayers.compiler import segments
from tflayers.compiler.blocks import members_of
from tflayers.compiler.recompute_scopes import scope_segments
from tflayers.config.loading import config_from_settings
from tflayers.lazy import tf

OUTPUT = {"class": "softmax", "loss": "ce"}
WIDE = {"class": "linear", "n_out": 4}
TIME, FEATURES = Dim(None, name="time"), Dim(3, name="features")
CONFORMER = {"class": "conformer", "n_out": 4, "num_layers": 2, "num_heads": 2, "subsampling": 1}


@pytest.fixture(autouse=True)
def short_runs_are_shared(monkeypatch):
    monkeypatch.setattr(segments, "_LEAST_SAVED", 1)


def residual(depth, **last_block):
    network, source = {"x": linear("data")}, "x"
    for n in range(depth):
        options = {"activation": "tanh", "dropout": 0.3, "batch_norm": True} | (last_block if n == depth - 1 else {})
        network[f"inner{n}"] = linear(source, **options)
        network[f"sum{n}"] = {"class": "combine", "kind": "add", "from": [source, f"inner{n}"]}
        source = f"sum{n}"
    return network | {"output": {**OUTPUT, "from": source}}


def recurrent():
    """An LSTM has a gradient of its own, while TensorFlow differentiates a GRU's loop."""
    lstm, gru = ({"class": "rec", "unit": unit, "n_out": 4} for unit in ("lstm", "gru"))
    return stack([WIDE, lstm, gru, lstm, gru, {**lstm, "direction": -1}, OUTPUT])


def noisy():
    """Two layers draw the same numbers, and a frozen batch norm gets its mean through a copy."""
    noise = {"class": "random", "shape": (batch_dim, FEATURES), "distribution": "normal", "seed": 3}
    return {
        "stored": {"class": "variable", "shape": (FEATURES,), "trainable": False},
        "mean": {"class": "copy", "from": "stored"},
        "x": linear("data", 3, out_dim=FEATURES),
        "last": {"class": "reduce", "from": "x", "mode": "sum", "axes": "T"},
        "first_noise": {**noise, "mean": "last"},
        "squashed": {"class": "activation", "from": "first_noise", "activation": "tanh"},
        "second_noise": {**noise, "mean": "squashed"},
        "sum": {"class": "combine", "kind": "add", "from": ["data", "second_noise"]},
        "own": {"class": "eval", "from": ["sum", "mean"], "eval": lambda source, **_: source(0) + source(1)},
        "norm": {"class": "batch_norm", "from": "own", "mean": "mean"},
        "output": {**OUTPUT, "from": "norm"},
    }


class Model(rf.Module):
    def __init__(self):
        self.linears = rf.ModuleList(rf.Linear(FEATURES, FEATURES) for _ in range(5))
        self.norms = rf.ModuleList(rf.BatchNorm(FEATURES, use_mask=True) for _ in range(5))

    def __call__(self, x):
        for transform, norm in zip(self.linears, self.norms, strict=True):
            x += rf.dropout(rf.tanh(norm(transform(x))), 0.2)
        return x


DICT = {"behavior_version": 24, "extern_data": EXTERN_DATA}
MODULES = {
    "behavior_version": 24,
    "extern_data": {"data": {"dims": [batch_dim, TIME, FEATURES]}},
    "get_model": lambda **_: Model(),
    "train_step": lambda *, model, extern_data, **_: rf.sin(model(extern_data["data"])).mark_as_loss("sin"),
    "freeze": ["norms.1*"],
}
SETTINGS = {
    "conformer": DICT | {"network": stack([CONFORMER, OUTPUT])},
    "partly frozen": DICT | {"network": residual(5), "freeze": ["x", "inner0", "inner3"]},
    "lora": DICT | {"network": residual(4), "lora": {"layers": "inner*"}},
    "tied weights": DICT | {"network": residual(4, reuse_params="inner1", batch_norm=False)},
    "modules": MODULES,
    "recurrent": DICT | {"network": recurrent()},
    "noisy": DICT | {"network": noisy(), "freeze": ["stored"]},
}


def calls(trainer):
    """The functions that its step calls, once for each call."""
    ops = trainer.program.function.graph.get_operations()
    return [op.get_attr("f").name for op in ops if op.type == "PartitionedCall"]


@functools.cache
def trained(name, *disabled, **options):
    net = network_of(config_from_settings(SETTINGS[name] | {"disabled_optimizations": disabled}), None)
    trainer = tflayers.Trainer(net, "sgd", 0.01, **options)
    losses = [trainer.step(sequences(lengths)) for lengths in ((5, 0, 12, 1), (4, 4), (7,))]
    return trainer, losses


def assert_same_training(got, wanted):
    assert got[1] == pytest.approx(wanted[1], rel=1e-4)
    params = got[0].net.get_params()
    for name, array in wanted[0].net.get_params().items():
        np.testing.assert_allclose(params[name], array, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "noisy"])
def test_shared_blocks_take_the_same_steps_with_the_same_dropout(name):
    shared, plain = trained(name), trained(name, "shared_blocks")
    assert_same_training(shared, plain)
    assert len(set(calls(shared[0]))) < len(calls(shared[0]))
    assert not calls(plain[0])


@pytest.mark.parametrize("name", ["recurrent", "modules", "noisy"])
def test_recomputing_takes_the_same_steps_and_keeps_few_tensors(name):
    recomputing = trained(name, recompute_activations=True)
    assert_same_training(recomputing, trained(name, "shared_blocks"))
    ops = recomputing[0].program.function.graph.get_operations()
    forward = [op for op in ops if op.type == "PartitionedCall" and "gradients" not in op.name]
    forward = [op for op in forward if "segment" in op.get_attr("f").name]  # a formula is a function too
    assert forward
    assert all(sum(x.shape.rank != 1 for x in op.outputs) <= 1 for op in forward)  # besides batch norm's statistics


def test_the_setting_reaches_the_trainer(monkeypatch):
    seen, step = [], tflayers.Trainer.step_on_devices
    monkeypatch.setattr(tflayers.Trainer, "step_on_devices", lambda self, *x: seen.append(self) or step(self, *x))
    network = stack([linear("data", activation="tanh"), OUTPUT])
    tflayers.train(
        **DICT, network=network, train=sequences(), num_epochs=1, learning_rate=0.1, recompute_activations=True
    )
    assert calls(seen[0])


def test_recomputing_is_refused_where_a_loss_needs_a_gradient_layer():
    network = {"x": linear("data"), "y": linear("x"), "slope": {"class": "gradient", "y": "y", "x": "x"}}
    settings = DICT | {"recompute_activations": True}
    config_from_settings(settings | {"network": network | {"output": {**OUTPUT, "from": "y"}}})
    network["output"], message = {**OUTPUT, "from": "slope"}, r"layer 'slope'.*'recompute_activations'.*Remove"
    with pytest.raises(tflayers.Error, match=message):
        config_from_settings(settings | {"network": network})
    with pytest.raises(tflayers.Error, match=message):
        tflayers.Trainer(tflayers.compile(network, EXTERN_DATA), recompute_activations=True).step(sequences())


def test_a_subnetwork_passes_its_recompute_scope_on():
    inner = {"class": "subnetwork", "subnetwork": stack([WIDE, WIDE]), "recompute_scope": "block"}
    plan = tflayers.infer(stack([WIDE, inner]), EXTERN_DATA)
    (segment,) = scope_segments(plan, members_of(plan, "", [plan.port("output").node]), [plan.port("output")], ())
    assert len(segment.params) == 4


def test_the_functions_are_freed_with_their_trainer():
    def graphs_after_a_step():
        tflayers.Trainer(tflayers.compile(residual(3, batch_norm=False), EXTERN_DATA), "sgd").step(sequences())
        gc.collect()
        return sum(issubclass(type(x), tf.Graph | tf.Variable) for x in gc.get_objects())

    assert graphs_after_a_step() >= graphs_after_a_step()


def test_a_shared_block_gives_each_sequence_its_result_alone():
    net, seqs = trained("conformer")[0].net, sequences((9, 3, 0, 14))
    seqs[0]["data"][:] = np.nan
    for got, seq in zip(net.run(seqs)[1:], seqs[1:], strict=True):
        np.testing.assert_allclose(got["output"], net.run([seq])[0]["output"], atol=1e-4, equal_nan=False)


def test_a_failed_check_names_its_own_copy():
    network, source = {}, "data"
    for n in range(4):
        network[f"scores{n}"] = linear(source, 4, bias_init=[0, 0, 0, 9 * (n == 2)], forward_weights_init=0)
        network[f"best{n}"] = {"class": "reduce", "from": f"scores{n}", "mode": "argmax", "axes": "F"}
        network[f"few{n}"] = {"class": "reinterpret_data", "from": f"best{n}", "set_sparse_dim": 2}
        network[source := f"embedded{n}"] = linear(f"few{n}", 3)
    with pytest.raises(tflayers.Error, match=r"embedded2.*class outside"):
        tflayers.compile(network | {"output": {"class": "copy", "from": source}}, EXTERN_DATA).run(sequences())


def test_an_op_that_fails_in_a_shared_block_is_named():
    network, source = {"whole": {"class": "cast", "from": "data", "dtype": "int32"}}, "whole"
    for n in range(3):
        network[f"less{n}"] = {"class": "eval", "from": source, "eval": "source(0) - 1"}
        network[source := f"ratio{n}"] = {"class": "combine", "kind": "floordiv", "from": [f"less{n}"] * 2}
    net = tflayers.compile(network | {"output": {"class": "copy", "from": source}}, EXTERN_DATA)
    with pytest.raises(tflayers.Error, match=r"block that ends in layer 'ratio1'.*division by zero"):
        net.run([{"data": np.full((2, 3), 5)}])


def finder(plan):
    port = plan.port("output")
    return segments.SegmentFinder(plan, members_of(plan, "", [port.node]), [port])


def repeats(network):
    plan = tflayers.infer(network, EXTERN_DATA)
    return [plan.nodes[segment.nodes[-1]].path for segment in finder(plan).take_repeats()]


@pytest.mark.parametrize(
    "change",
    [
        {"dropout": 0.4},
        {"param_dropout": 0.5},
        {"activation": "relu"},
        {"with_bias": False},
        {"is_output_layer": True, "loss": "as_is"},
    ],
)
def test_a_block_that_differs_is_no_copy(change):
    assert repeats(residual(4, forward_weights_init=0.5)) == ["sum0", "sum1", "sum2", "sum3"]
    assert repeats(residual(4, **change)) == ["sum0", "sum1", "sum2"]


@pytest.mark.parametrize("axis", ["stag:wanted", "STAG:wanted", "stag-single:0:wanted"])
def test_blocks_in_which_a_name_picks_another_axis_are_no_copies(axis):
    def block(*names):
        split = {"class": "split_dims", "axis": "F", "dims": [Dim(2, name=name) for name in names]}
        return [split, {"class": "cumsum", "axis": axis}, {"class": "merge_dims", "axes": "static"}, WIDE]

    names = "wanted", "other"
    found = [
        len(repeats(stack([WIDE, *block(*names), *block(*names), *block(*last)]))) for last in (names, names[::-1])
    ]
    assert found == [3, 2]


def test_blocks_whose_sequences_are_packed_with_other_gaps_are_no_copies():
    def block(name):
        return [{"class": "reinterpret_data", "set_dim_tags": {"T": time.alias(name)}}, WIDE]

    time = tflayers.infer(stack([WIDE]), EXTERN_DATA).layers["output"].time_dim
    layers = [WIDE, *block("a"), *block("b"), *block("c"), *block("d")]
    window = {"class": "conv", "filter_size": (3,), "padding": "same", "n_out": 4}
    assert len(repeats(stack([*layers, window]))) == len(repeats(stack(layers))) - 1


def test_what_the_runtime_builds_from_a_search_is_in_no_segment():
    unit = {
        "prob": {"class": "softmax", "from": "prev:output", "target": "classes"},
        "output": {"class": "choice", "from": "prob", "target": "classes", "beam_size": 2, "initial_output": 0},
    }
    network = {
        "loop": {"class": "rec", "from": "data", "unit": unit},
        "best": {"class": "decide", "from": "loop"},
        "output": linear("best", activation="tanh"),
    }
    plan = tflayers.infer(network, EXTERN_DATA, search=True)
    assert [plan.nodes[index].path for one in finder(plan).take_rest() for index in one.nodes] == ["output"] * 2


def test_users_code_is_traced_for_each_copy():
    own = {"class": "eval", "eval": lambda source, self, **_: source(0) * tf.constant(float(len(self.name)))}
    assert not repeats(stack([{"class": "linear", "n_out": 3}, own] * 4))


ON_TWO_DEVICES = """
import numpy as np, tflayers
from tests.networks import EXTERN_DATA, sequences
from tests.runtime.test_segments import residual

network = residual(3, batch_norm=False)
nets = [
    tflayers.train(
        network=network, extern_data=EXTERN_DATA, train=sequences((5, 2, 7, 3)), max_seqs=2, num_epochs=1,
        optimizer="sgd", learning_rate=0.1, device="cpu", num_devices=2, recompute_activations=recompute,
    ).load()
    for recompute in (True, False)
]
for name, array in nets[1].get_params().items():
    np.testing.assert_allclose(nets[0].get_params()[name], array, atol=1e-5, err_msg=name)
"""


@pytest.mark.slow
def test_replicas_call_segments_and_still_join_their_batch_statistics():
    command = [sys.executable, "-c", ON_TWO_DEVICES]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
