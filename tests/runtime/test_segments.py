"""Sharing a block's trace, and computing its activations again, change no step."""

import functools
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
from tflayers.config.loading import config_from_settings
from tflayers.lazy import tf

OUTPUT = {"class": "softmax", "loss": "ce"}
TIME, FEATURES = Dim(None, name="time"), Dim(3, name="features")
CONFORMER = {"class": "conformer", "n_out": 4, "num_layers": 2, "num_heads": 2, "subsampling": 1}


@pytest.fixture(autouse=True)
def short_runs_are_shared(monkeypatch):
    monkeypatch.setattr(segments, "_LEAST_SAVED", 1)


def blstm(depth):
    network, source = {}, "data"
    for n in range(depth):
        for name, direction in ((f"fw{n}", 1), (f"bw{n}", -1)):
            network[name] = {"class": "rec", "from": source, "unit": "lstm", "n_out": 3, "direction": direction}
        source = [f"fw{n}", f"bw{n}"]
    return network | {"output": {**OUTPUT, "from": source}}


def residual(depth, **last_block):
    network, source = {"x": linear("data")}, "x"
    for n in range(depth):
        options = {"activation": "tanh", "dropout": 0.3, "batch_norm": True} | (last_block if n == depth - 1 else {})
        network[f"inner{n}"] = linear(source, **options)
        network[f"sum{n}"] = {"class": "combine", "kind": "add", "from": [source, f"inner{n}"]}
        source = f"sum{n}"
    return network | {"output": {**OUTPUT, "from": source}}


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
    "blstm": DICT | {"network": blstm(3)},
    "partly frozen": DICT | {"network": residual(6), "freeze": ["x", "inner0", "inner3"]},
    "lora": DICT | {"network": residual(4), "lora": {"layers": "inner*"}},
    "tied weights": DICT | {"network": residual(4, reuse_params="inner1", batch_norm=False)},
    "modules": MODULES,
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


@pytest.mark.parametrize("name", SETTINGS)
def test_shared_blocks_take_the_same_steps_with_the_same_dropout(name):
    shared, plain = trained(name), trained(name, "shared_blocks")
    assert_same_training(shared, plain)
    assert len(set(calls(shared[0]))) < len(calls(shared[0]))
    assert not calls(plain[0])


@pytest.mark.parametrize(("name", "disabled"), [("partly frozen", ["shared_blocks"]), ("blstm", []), ("modules", [])])
def test_recomputing_takes_the_same_steps_and_keeps_few_tensors(name, disabled):
    recomputing = trained(name, *disabled, recompute_activations=True)
    assert_same_training(recomputing, trained(name, "shared_blocks"))
    ops = recomputing[0].program.function.graph.get_operations()
    forward = [op for op in ops if op.type == "PartitionedCall" and "gradients" not in op.name]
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


def test_a_shared_block_gives_each_sequence_its_result_alone():
    net, seqs = tflayers.compile(stack([CONFORMER]), EXTERN_DATA), sequences((9, 3, 0, 14))
    plain = tflayers.compile(stack([CONFORMER]), EXTERN_DATA, disabled_optimizations=["shared_blocks"])
    seqs[0]["data"][:] = np.nan
    for got, seq in zip(net.run(seqs)[1:], seqs[1:], strict=True):
        np.testing.assert_allclose(got["output"], plain.run([seq])[0]["output"], atol=1e-4, equal_nan=False)


def test_a_failed_check_names_its_own_copy():
    network, source = {}, "data"
    for n in range(4):
        network[f"scores{n}"] = linear(source, 4, bias_init=[0, 0, 0, 9 * (n == 2)], forward_weights_init=0)
        network[f"best{n}"] = {"class": "reduce", "from": f"scores{n}", "mode": "argmax", "axes": "F"}
        network[f"few{n}"] = {"class": "reinterpret_data", "from": f"best{n}", "set_sparse_dim": 2}
        network[source := f"embedded{n}"] = linear(f"few{n}", 3)
    with pytest.raises(tflayers.Error, match=r"embedded2.*class outside"):
        tflayers.compile(network | {"output": {"class": "copy", "from": source}}, EXTERN_DATA).run(sequences())


def repeats(network):
    plan = tflayers.infer(network, EXTERN_DATA)
    port = plan.port("output")
    found = segments.SegmentFinder(plan, members_of(plan, "", [port.node]), [port]).take_repeats()
    return [plan.nodes[segment.nodes[-1]].path for segment in found]


@pytest.mark.parametrize(
    "change",
    [{"dropout": 0.4}, {"activation": "relu"}, {"with_bias": False}, {"is_output_layer": True, "loss": "as_is"}],
)
def test_a_block_that_differs_is_no_copy(change):
    assert repeats(residual(4, forward_weights_init=0.5)) == ["sum0", "sum1", "sum2", "sum3"]
    assert repeats(residual(4, **change)) == ["sum0", "sum1", "sum2"]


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
