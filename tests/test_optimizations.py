"""Each optimisation changes the graph, and not the results."""

import re
import typing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tests.export.exporting import assert_same, exported, ops_of, trained
from tests.export.test_onnx_passes import IN_ONNX
from tests.layers import laws
from tests.layers.running import stack
from tests.networks import EXTERN_DATA, classifier, conv, linear, sequences
from tflayers.checkpoints.io import network_of
from tflayers.config.loading import load_config
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.layers.core.target import Optimization, Target
from tflayers.layers.kernels import conv_gradients, winograd
from tflayers.lazy import tf
from tflayers.runtime.network import CompiledNetwork

assert laws  # it registers the layer class test_poison

BATCHES = [sequences(lengths) for lengths in [(5, 0, 30, 16, 1, 29, 12), (53,), (6, 6, 6), (0, 0)]]
COST = {"class": "activation", "activation": "sin", "loss": "as_is"}
WIDE = linear("data", 8)
ATTENTION = {"class": "self_attention", "num_heads": 2, "total_key_dim": 4, "n_out": 6}
DEPTHWISE = {"class": "conv", "filter_size": (10,), "padding": "same", "groups": 8, "n_out": 8}
CTC_ON_SIGNS = {
    "labels": {"class": "reduce", "from": "output", "mode": "argmax", "axes": "F"},
    "few": {"class": "slice", "from": "labels", "axis": "T", "slice_step": 3},
    "logits": linear("data", 3),
    "ctc": {"class": "ctc_loss", "from": "logits", "targets": "few", "loss": "as_is"},
}


def lstm(size, **options):
    start = {"c": "start", "h": "start"}
    return {
        "start": {"class": "variable", "shape": (size,), "add_batch_axis": True},
        "rec": {"class": "rec", "from": "data", "unit": "lstm", "n_out": size, "initial_state": start, **options},
        "last": {"class": "get_last_hidden_state", "from": "rec", "loss": "as_is"},
        "output": {**COST, "from": "rec"},
    }


def chain(*layers):
    return stack([*layers, COST])


IN_TRAINING = [
    ("packed_frames", chain(WIDE, DEPTHWISE, conv("l1", strides=2))),
    ("attention_groups", chain(WIDE, ATTENTION, {**ATTENTION, "attention_left_only": True, "history": 3})),
    ("attention_groups", chain(WIDE, {"class": "transformer", "n_out": 8, "num_layers": 1, "num_kv_heads": 4})),
    ("conv_gradients", chain(WIDE, conv("l0", 8, filter_size=(4,)), conv("l1", padding="valid"))),
    ("layer_norm_kernel", chain(WIDE, {"class": "layer_norm"})),
    ("lstm_kernel", lstm(3, direction=-1)),
    ("spaced_weights", lstm(256)),
    ("ctc_op", {"output": linear("data", 2, loss="as_is"), **CTC_ON_SIGNS}),
]
WITH_ONEDNN = [
    ("conv_gradients", chain(WIDE, DEPTHWISE, {**DEPTHWISE, "strides": 2})),
    ("split_weights", lstm(256)),
]
IN_EXPORTS = [
    ("block_lstm", lstm(64, direction=-1)),
    ("spaced_weights", chain(linear("data", 256, activation="relu"), linear("l0", 256, with_bias=False))),
    ("attention_groups", chain(WIDE, ATTENTION)),
]
ELSEWHERE = {
    "winograd",
    "shared_blocks",
    "update_function",
    "kv_cache",
    "short_noise",
    "cudnn_lstm",
    "resolve_train_flag",
    "fold_batch_norm",
    "split_batches",
    "rounded_shapes",
    "host_indices",
    "single_sequence",
    "split_frames",
}


def both_ways(name, network):
    """The same parameters, with the optimisation and without. They are small enough to keep an LSTM stable."""
    params = {key: array / max(array.shape[0] / 16, 1) for key, array in trained(network).get_params().items()}
    plan = tflayers.infer(network, EXTERN_DATA)
    nets = [CompiledNetwork(plan, plan, 1, params=params, disabled=disabled) for disabled in ([], [name])]
    for net in nets:  # whatever this machine is
        net.target = Target(net.target.name, disabled=net.target.disabled)
    return nets


def op_types(net):
    return [
        (op.type, *(x.shape for x in op.outputs)) for op in net._programs["gradients"].function.graph.get_operations()
    ]


def test_each_one_is_tested_and_documented():
    names = set(typing.get_args(Optimization))
    assert {name for name, _ in IN_TRAINING + WITH_ONEDNN + IN_EXPORTS} | ELSEWHERE | IN_ONNX.keys() == names
    text = (Path(__file__).parents[1] / "docs" / "performance.md").read_text().partition("## Optimisations")[2]
    assert set(re.findall(r"^\| `(\w+)` \|", text.partition("\n## ")[0], re.MULTILINE)) == names


@pytest.mark.parametrize(("name", "network"), IN_TRAINING, ids=[name for name, _ in IN_TRAINING])
def test_loss_and_gradients_stay(name, network):
    assert_same_gradients(*both_ways(name, network))


def assert_same_gradients(fast, plain):
    for seqs in BATCHES:
        (loss, gradients), (wanted_loss, wanted) = fast.gradients(seqs), plain.gradients(seqs)
        assert loss == pytest.approx(wanted_loss, rel=1e-4, abs=1e-3)
        for key, gradient in wanted.items():
            atol = 1e-4 * max(np.abs(gradient).max(), 1)
            np.testing.assert_allclose(gradients[key], gradient, atol=atol, equal_nan=False, err_msg=key)
    assert op_types(fast) != op_types(plain)


@pytest.mark.parametrize(("name", "network"), IN_EXPORTS, ids=[name for name, _ in IN_EXPORTS])
def test_an_export_stays(name, network, tmp_path):
    fast, plain = both_ways(name, network)
    assert ops_of(freeze(fast, ExportRequest(["output"]))) != ops_of(freeze(plain, ExportRequest(["output"])))
    model, _ = exported(tmp_path, fast, "frozen")
    for seqs in BATCHES:
        assert_same(model.run(seqs), plain.run(seqs))


def test_nan_in_one_sequence_reaches_no_earlier_step_of_an_exported_lstm(tmp_path):
    net, seqs = trained(lstm(3)), sequences([9])
    model, _ = exported(tmp_path, net, "frozen")
    seqs[0]["data"][5] = np.nan
    assert np.isnan(model.run(seqs)[0]["output"]).all(1).tolist() == [False] * 5 + [True] * 4


@pytest.fixture(scope="module")
def poisoned_block():
    poison = {"class": "test_packed_poison"}
    return trained(stack([WIDE, poison, ATTENTION, linear("l2", 8), poison, DEPTHWISE, {"class": "layer_norm"}]))


@given(st.lists(st.integers(0, 14), min_size=2, max_size=9))
@settings(max_examples=30)
def test_groups_and_gaps_keep_sequences_apart(poisoned_block, lengths):
    seqs = sequences(lengths)
    seqs[0]["data"][:] = np.nan
    assert_same(poisoned_block.run(seqs)[1:], [poisoned_block.run([seq])[0] for seq in seqs[1:]])
    assert np.isfinite(poisoned_block.run(seqs)[-1]["output"]).all()


@given(st.tuples(*[st.integers(1, 4)] * 2), st.sampled_from(["SAME", "VALID"]), st.sampled_from([3, 65]))
@settings(max_examples=25)
def test_the_written_conv_gradients_equal_tensorflows(window, padding, outputs):
    rng = np.random.default_rng(0)
    sources = [tf.constant(rng.standard_normal(shape), tf.float32) for shape in ((2, 5, 4, 8), (*window, 8, outputs))]

    def gradients(convolve):
        return tf.function(lambda *xs: tf.gradients(tf.sin(convolve(*xs, padding)), xs), autograph=False)(*sources)

    wanted = gradients(lambda x, kernel, padding: tf.nn.conv2d(x, kernel, 1, padding))
    for got, want in zip(gradients(conv_gradients.conv2d), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.parametrize(("size", "padding"), [(3, "SAME"), (4, "SAME"), (5, "VALID")])
def test_winograd_equals_a_convolution_at_every_length(size, padding):
    rng, specs = np.random.default_rng(0), [tf.TensorSpec([None, None, 6]), tf.TensorSpec([size, 6, 7])]

    @tf.function(input_signature=specs, autograph=False)
    def both(x, kernel):
        ways = winograd.conv1d(x, kernel, padding), tf.nn.conv1d(x, kernel, 1, padding)
        return [[y, *tf.gradients(tf.sin(y), [x, kernel])] for y in ways]

    for length in range(1 if padding == "SAME" else size, 14):
        arrays = (rng.standard_normal(shape, np.float32) for shape in ((2, length, 6), (size, 6, 7)))
        for got, wanted in zip(*both(*arrays), strict=True):
            np.testing.assert_allclose(got, wanted, atol=5e-4)


def test_winograd_takes_the_same_steps_and_is_left_out_of_inference():
    network = chain(linear("data", 192), conv("l0", 192, filter_size=(5,)), conv("l1", 192, dilation_rate=2))
    nets = [tflayers.compile(network, EXTERN_DATA, disabled_optimizations=names) for names in ([], ["winograd"])]
    trainers, start = [tflayers.Trainer(net, "sgd", 1.0) for net in nets], nets[0].get_params()
    for seqs in BATCHES:
        for net in nets:
            net.set_params(start)
        assert trainers[0].step(seqs) == pytest.approx(trainers[1].step(seqs), rel=1e-4, abs=1e-3)
        got, wanted = (net.get_params() for net in nets)
        for name, array in start.items():
            np.testing.assert_allclose(got[name], wanted[name], atol=1e-4 * np.abs(wanted[name] - array).max())
    programs = [*(trainer.program for trainer in trainers), nets[0].forward_program(["output"], search=False)]
    assert [[op.type for op in one.function.graph.get_operations()].count("Conv2D") for one in programs] == [0, 2, 2]


@pytest.mark.parametrize("rate", [0.004, 0.1, 0.75])
def test_short_noise_drops_the_same_share_and_no_value_follows_another(rate):
    layer = {"class": "copy", "dropout": rate, "dropout_noise_shape": {"*": None}, "dropout_on_forward": True}
    masks = []
    for disabled in ([], ["short_noise"]):
        net = tflayers.compile(stack([layer]), {"data": {"dim": 256}}, disabled_optimizations=disabled)
        kept = net.run([{"data": np.ones((1000, 256))}])[0]["output"]
        masks.append(dropped := kept == 0)
        np.testing.assert_allclose(kept[~dropped], 1 / (1 - rate), rtol=1e-6)
        z = (dropped - rate) / np.sqrt(rate * (1 - rate))
        square = z[1:, 1:] * z[1:, :-1] * z[:-1, 1:] * z[:-1, :-1]
        for product in (z, z[1:] * z[:-1], z[:, 1:] * z[:, :-1], square):
            assert abs(product.mean()) < 4 / np.sqrt(product.size)
        for axis in (0, 1):  # a frame's or a feature's count varies as that of independent draws
            assert z.sum(axis).var() == pytest.approx(z.shape[axis], rel=0.3)
    assert not np.array_equal(*masks)


@pytest.mark.parametrize(("name", "network"), WITH_ONEDNN, ids=[name for name, _ in WITH_ONEDNN])
def test_loss_and_gradients_stay_with_onednn(name, network):
    nets = both_ways(name, network)
    nets[0].target = Target("oneDNN", processor="onednn")
    assert_same_gradients(*nets)


def test_the_update_as_a_function_gives_the_same_steps_and_skips_the_same():
    params, huge = [], [{**seq, "data": seq["data"] * 1e25} for seq in sequences()]
    for disabled in ([], ["update_function"]):
        net = tflayers.compile(stack([linear("data", loss="as_is")]), EXTERN_DATA, disabled_optimizations=disabled)
        trainer = tflayers.Trainer(net, gradient_clip_global_norm=1)
        trainer.step(huge)
        assert 1e25 < trainer.gradient_norm < 1e27
        with pytest.raises(tflayers.Error, match="non-finite"):
            trainer.step([{"data": np.full((2, 3), np.nan)}])
        trainer.step(sequences())
        params.append(net.get_params())
    np.testing.assert_equal(*params)


def test_the_passes_of_an_export_can_be_switched_off():
    flag = {"class": "run_state", "key": "train_flag"}
    choice = {"class": "cond", "from": [], "condition": "flag"}
    sides = {"true_layer": {"class": "copy", "from": "first"}, "false_layer": {"class": "copy", "from": "norm"}}
    network = {"flag": flag, "first": linear("data"), "norm": {"class": "batch_norm", "from": "first"}}
    network["output"] = choice | sides

    def norms(*disabled):
        net = tflayers.compile(network, EXTERN_DATA, disabled_optimizations=disabled)
        return ops_of(freeze(net, ExportRequest(["output"])))["Rsqrt"]

    # While the other side of the cond reads the first layer too, nothing can be folded into it.
    assert [norms(), norms("fold_batch_norm"), norms("resolve_train_flag")] == [0, 1, 1]


def test_the_setting_reaches_the_network_and_a_wrong_name_is_refused(experiment):
    config = load_config("config.py", {"disabled_optimizations": "['lstm_kernel']"})
    assert network_of(config, None).target.disabled == {"lstm_kernel"}
    with pytest.raises(tflayers.Error, match=r"disabled_optimizations.*lstm_kernel"):
        tflayers.compile(classifier(), EXTERN_DATA, disabled_optimizations=["lstm_kernal"])
