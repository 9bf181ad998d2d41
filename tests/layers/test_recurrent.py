import subprocess
import sys

import numpy as np
import pytest

import tflayers
from tests.layers.cases.recurrent import gru, native, unrolled
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.kernels.lstm import lstm, lstm_step
from tflayers.layers.kernels.packed_scan import PackedSteps, joined, scan_to_lists
from tflayers.lazy import tf
from tflayers.runtime.batch import make_batch
from tflayers.runtime.program import Program

EXTERN = {"data": {"dim": 3}, "speaker": {"shape": (2,)}}


def rec(unit="nativelstm2", **options):
    return {"class": "rec", "from": "data", "unit": unit, "n_out": 2, **options}


def last(source, **options):
    return {"class": "get_last_hidden_state", "from": source, **options}


def sequences(*lengths):
    rng = np.random.default_rng(0)
    return [{"data": rng.standard_normal((n, 3), "f"), "speaker": rng.standard_normal(2, "f")} for n in lengths]


def params_of(net, layer):
    return {name.removeprefix(f"{layer}/"): value for name, value in net.get_params().items()}


def in_training(net, seqs):
    """A function from the step's number to the padded output."""
    port = net.plan.port("output")
    program = Program(net.plan, net.variables, [port], lambda lowering: lowering.result(port)[0], training=True)
    return lambda step: program(make_batch(program.inputs, seqs), (1, step))


@pytest.mark.parametrize(("order", "reverse"), [("jifo", False), ("ijfo", True)])
def test_the_written_gradient_equals_the_automatic_one(order, reverse):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    def both(lengths):
        size, time = tf.size(lengths), tflayers.Dim(name="time")
        layout, count = SequenceLayout(size, {}), tf.reduce_sum(lengths)
        layout.set_lengths(time, lengths)
        steps = PackedSteps.along(layout, time, reverse=reverse)
        shapes = [[count, 12], [3, 12], [size, 3], [size, 3]]
        inputs, weights, *initial = sources = [tf.random.stateless_normal(s, [n, 0]) for n, s in enumerate(shapes)]

        def advance(now, state):
            return lstm_step(now[0] + state[1] @ weights, state[0], order)[:2]

        def scanned():
            return [
                joined(x, 3) for x in scan_to_lists(steps, advance, [inputs], initial, [3, 3], differentiating=True)
            ]

        def gradients(run):
            c, h = run()
            loss = tf.reduce_sum(tf.sin(3 * h)) + tf.reduce_sum(tf.cos(steps.last(initial[0], c)))
            return [tf.convert_to_tensor(one) for one in tf.gradients(loss, sources)]

        return (
            gradients(lambda: lstm(steps, inputs, weights, initial, order, gradient=True)),
            gradients(scanned),
        )

    for lengths in ([3, 0, 9, 1, 9, 4], [5], [0, 0]):
        for written, automatic in zip(*both(lengths), strict=True):
            assert np.any(automatic) or not any(lengths)
            np.testing.assert_allclose(written, automatic, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_the_parts_of_the_last_state():
    network = {
        "a": rec(initial_state={"h": "data:speaker", "c": "zeros"}),
        "b": rec("gru", direction=-1),
        "c": last("a", key="c", n_out=2),
        "sum": last(["a", "b"], key="h", combine="add"),
        "joined": last(["b", "a"]),
        "output": {"class": "copy", "from": ["c", "sum", "joined", "a/h"]},
    }
    net, seqs = tflayers.compile(network, EXTERN), sequences(4, 0, 6)
    for seq, result in zip(seqs, net.run(seqs), strict=True):
        _, c, h = unrolled(native(params_of(net, "a")), seq["data"], h=seq["speaker"])
        other = unrolled(gru(params_of(net, "b")), seq["data"][::-1])[2]
        np.testing.assert_allclose(result["output"], np.r_[c, h + other, other, c, h, h], atol=1e-5)


def test_the_output_is_time_major():
    time, batch, feature = tflayers.infer({"output": rec()}, EXTERN).layers["output"].dims
    assert (time.is_dynamic(), batch.is_batch_dim(), feature.dimension) == (True, True, 2)


def test_first_values():
    inits = {"forward_weights_init": 2.0, "recurrent_weights_init": 3.0}
    network = {
        "a": rec(**inits, bias_init=4.0),
        "b": rec("gru", **inits),
        "c": rec("standardlstm", forward_weights_init=2.0),
        "d": rec("layernormvariantslstm", **inits, unit_opts={"cell_norm": False}),
        "e": rec(recurrent_weights_init=3.0),
        "output": {"class": "copy", "from": list("abcde")},
    }
    with pytest.warns(tflayers.NetworkWarning, match="layer 'b'.*'forward_weights_init' has no effect"):
        plan = tflayers.infer(network, EXTERN)
    assert {
        name.replace("/rec", ""): np.unique(one.spec.init.draw(name, one.spec.shape, "float32", 1)).item()
        for name, one in plan.parameters.items()
    } == {
        "a/W": 2,
        "a/W_re": 3,
        "a/b": 4,
        "c/lstm_cell/kernel": 2,
        "c/lstm_cell/bias": 0,
        "b/gru_cell/gates/kernel": 3,
        "b/gru_cell/gates/bias": 1,
        "b/gru_cell/candidate/kernel": 3,
        "b/gru_cell/candidate/bias": 0,
        "e/W": 3,
        "e/W_re": 3,
        "e/b": 0,
        "d/W_ff": 2,
        "d/W_re": 3,
        "d/gamma_input_below": 1,
        "d/beta_input_below": 0,
        "d/gamma_state_below": 1,
    }


def test_rec_weight_dropout_uses_one_mask_for_all_frames_in_training_alone():
    net = tflayers.compile({"output": rec(n_out=1, unit_opts={"rec_weight_dropout": 0.5})}, EXTERN)
    seqs, p = sequences(6, 6), params_of(net, "output")

    def outputs(mask):
        return [unrolled(native(p | {"rec/W_re": p["rec/W_re"] * mask}), seq["data"], size=1)[0] for seq in seqs]

    np.testing.assert_allclose([result["output"] for result in net.run(seqs)], outputs(1), atol=1e-5)
    run, found = in_training(net, seqs), set()
    for step in range(6):
        got = run(step)
        (mask,) = (mask for mask in np.ndindex(2, 2, 2, 2) if np.allclose(got, outputs(2 * np.array(mask)), atol=1e-6))
        found.add(mask)
    assert len(found) > 2


def test_zoneout_in_training_keeps_values_by_chance():
    layer = rec("zoneoutlstm", n_out=50, unit_opts={"zoneout_factor_output": 0.3})
    h = in_training(tflayers.compile({"output": layer}, EXTERN), sequences(40, 40))(0)
    kept = np.abs(np.diff(h, axis=1)) < 1e-7
    assert kept.mean() == pytest.approx(0.3, abs=0.03)
    assert (kept[0] != kept[1]).any() and (kept[:, 0] != kept[:, 1]).any()


def test_the_layer_norm_lstm_has_finite_gradients_from_a_state_of_zeros():
    network = {"a": rec("layernormvariantslstm", n_out=4), "output": {"class": "copy", "from": "a", "loss": "as_is"}}
    _, gradients = tflayers.compile(network, EXTERN).gradients(sequences(5, 0, 1))
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in gradients.values())


def test_a_frozen_lstm_runs_in_plain_tensorflow_at_any_batch_size_and_length(tmp_path):
    network = {"fw": rec(), "output": {**rec("gru", direction=-1), "from": "fw"}}
    net = tflayers.compile(network, {"data": {"dim": 3}})
    (tmp_path / "model.pb").write_bytes(freeze(net, ExportRequest(["output"])).graph_def.SerializeToString())
    batches = {}
    for n, lengths in enumerate([(5,), (2, 0, 9, 4), (0, 0)]):
        seqs = [{"data": seq["data"]} for seq in sequences(*lengths)]
        data, want = np.full((len(seqs), 11, 3), np.nan, "f"), np.zeros((len(seqs), max(lengths), 2))
        for row, (seq, result) in enumerate(zip(seqs, net.run(seqs), strict=True)):
            data[row, : lengths[row]], want[row, : lengths[row]] = seq["data"], result["output"]
        batches |= {f"data{n}": data, f"lengths{n}": lengths, f"want{n}": want}
    np.savez(tmp_path / "batches.npz", **batches)
    script = """
import sys
sys.modules["tflayers"] = None
import numpy as np, tensorflow as tf
batches = np.load("batches.npz")
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    tf.import_graph_def(tf.compat.v1.GraphDef.FromString(open("model.pb", "rb").read()), name="")
    for n in range(3):
        got = session.run("output:0", {"data:0": batches[f"data{n}"], "data_lengths:0": batches[f"lengths{n}"]})
        np.testing.assert_allclose(got, batches[f"want{n}"], atol=1e-6)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (rec("nativelstm3"), "option 'unit'.*Did you mean 'nativelstm"),
        (rec(n_out=None), "'n_out' is missing"),
        (rec(direction=2), "option 'direction'"),
        (rec(unit_opts={"forget_bias": 1}), "unit 'nativelstm2'.*'forget_bias' is not supported"),
        (rec("zoneoutlstm", unit_opts={"zoneout_factor_cel": 0.1}), "Did you mean 'zoneout_factor_cell'"),
        (rec("standardlstm", unit_opts={"num_proj": 2}), "'num_proj' is not supported"),
        (rec("layernormvariantslstm", unit_opts={"per_gate_norm": True}), "'global_norm' and 'per_gate_norm'"),
        (rec("layernormvariantslstm", bias_init=1), "option 'bias_init'"),
        (rec(input_projection=False), "linear layer with n_out 8"),
        (rec(input_projection=False, n_out=1, **{"from": "gates"}, bias_init=1), "option 'bias_init'.*Remove"),
        (rec("gru", input_projection=False), "'input_projection' cannot be False"),
        (rec(initial_state="data:speaker"), "each part of the state"),
        (rec(initial_state={"h": 0}), "each part of the state"),
        (rec(initial_state=["data", 0]), "'c' must be 2 float32 values"),
        (rec(include_eos=True), "option 'include_eos' must be False"),
        (rec(axis="F"), "option 'axis'.*names the features"),
        (rec(**{"from": "data:speaker"}), "has no time axis"),
        (last("gates"), "'gates' has no sub-layer 'state'"),
        (last("gru", key="c"), "'gru' has no sub-layer 'c'"),
        (last("lstm", n_out=2), "'n_out' is 2"),
        (last(["gru", "lstm"], combine="add"), "cannot add the states"),
    ],
)
def test_mistakes(layer, message):
    others = {
        "image": {"class": "split_dims", "from": "data", "axis": "F", "dims": (-1, 1)},
        "gates": {"class": "linear", "from": "data", "n_out": 4},
        "gru": rec("gru"),
        "lstm": rec(),
    }
    with pytest.raises(tflayers.Error, match=f"layer 'output'.*{message}"):
        tflayers.infer({**others, "output": layer}, EXTERN)


def test_a_loop_cannot_run_a_cell_backwards():
    unit = {"output": {**rec(direction=-1), "from": "data:source"}}
    with pytest.raises(tflayers.Error, match="steps only run forward"):
        tflayers.infer({"output": {"class": "rec", "from": "data", "unit": unit}}, EXTERN)
