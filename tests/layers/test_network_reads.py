"""What a formula can ask `self.network` for, and other small parts of RETURNN's dialect that published configs use."""

import numpy as np
import pytest

import tflayers
from tflayers import Error
from tflayers.lazy import tf

KEY = "speaker"
EXTERN_DATA = {"data": {"dim": 2}, KEY: {"dim": 5, "sparse": True}, "classes": {"dim": 5, "sparse": True}}
SEQS = [
    {"data": np.random.default_rng(frames).normal(size=(frames, 2)), KEY: [frames], "classes": [0] * frames}
    for frames in (3, 0, 4)
]


def mean_of(network):
    return tf.reduce_mean(network.parent_net.get_layer("twice").output.get_placeholder_as_batch_major(), 1)


def asking(self, source, **_):
    speaker = self.network.parent_net.extern_data.data[KEY].placeholder
    earlier = self.network.get_layer("prev:output").output.placeholder
    step = tf.cast(self.network.get_rec_step_index(), "float32")
    return source(0) * step + mean_of(self.network) + tf.cast(speaker, "float32") + 0.5 * earlier


def test_a_formula_reads_layers_and_the_step_by_the_alone_rule():
    unit = {
        "output": {"class": "eval", "from": "data:source", "eval": asking},
        "step": {"class": "eval", "eval": "source(0) * 0 + tf.cast(self.network.get_rec_step_index(), 'float32')"},
    }
    unit["step"]["is_output_layer"] = True
    network = {"twice": {"class": "eval", "eval": "2 * source(0)"}, "output": {"class": "rec", "unit": unit}}
    results = tflayers.compile(network, EXTERN_DATA).run(SEQS, ["output", "output/step"])
    for seq, result in zip(SEQS, results, strict=True):
        values = [0]
        for step, frame in enumerate(seq["data"]):
            values.append(frame * step + 2 * seq["data"].mean(0) + seq[KEY][0] + 0.5 * values[-1])
        np.testing.assert_allclose(result["output"], np.reshape(values[1:], (-1, 2)), atol=1e-5)
        assert result["output/step"][:, 0].tolist() == list(range(len(seq["data"])))


def test_a_hoisted_formula_that_asks_for_the_time_axis_gets_the_steps():
    def backwards(source, **_):
        x = source(0, as_data=True)
        assert x.is_batch_major
        return tf.reverse(x.placeholder, [x.time_dim_axis])

    unit = {"back": {"class": "eval", "eval": backwards}, "output": {"class": "copy", "from": "prev:back"}}
    results = tflayers.compile({"output": {"class": "rec", "unit": unit}}, EXTERN_DATA).run(SEQS)
    for seq, result in zip(SEQS, results, strict=True):
        np.testing.assert_allclose(result["output"][1:], seq["data"][:0:-1], atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("self.network.get_layer('dta').output", "option 'eval': unknown layer 'dta'"),
        ("self.network.get_layer('data:%s' % key).output", "no key 'other'"),
        ("self.network.get_layer(key.upper()).output", "whose name is computed"),
        ("self.network.get_rec_step_index()", "only inside a loop"),
    ],
)
def test_the_layers_are_found_without_running_the_formula(formula, message):
    with pytest.raises(Error, match=message):
        tflayers.infer({"output": {"class": "eval", "eval": formula, "eval_locals": {"key": "other"}}}, EXTERN_DATA)


def test_a_registered_key_hides_the_dataset_s_and_a_dynamic_axis_can_be_squeezed():
    network = {
        "one": {"class": "squeeze", "from": f"data:{KEY}", "axis": "T", "register_as_extern_data": "classes"},
        "output": {"class": "copy", "from": "data:classes"},
    }
    net = tflayers.compile(network, EXTERN_DATA)
    assert [result["output"] for result in net.run(SEQS)] == [3, 0, 4]
    with pytest.raises(Error, match="has 2 frames, not 1"):
        net.run([SEQS[0], {KEY: [1, 2]}])


def test_one_number_is_scattered_to_one_position():
    network = {
        "value": {"class": "constant", "value": [2.0], "with_batch_dim": True},
        "place": {"class": "constant", "value": [1], "with_batch_dim": True},
        "output": {"class": "scatter_nd", "from": "value", "position": "place", "position_axis": "static:-1"},
    }
    network["output"]["output_dim_via_time_from"] = "data"
    assert tflayers.compile(network, EXTERN_DATA).run(SEQS[:1])[0]["output"].tolist() == [0, 2, 0]


def test_a_limit_may_use_casts_and_a_minimum():
    limit = "tf.minimum(tf.to_int32(tf.to_float(max_len_from('data')) * 1.4) * 2, 9)"
    loop = {"class": "rec", "from": [], "unit": {"output": {"class": "copy", "from": ":i"}}, "max_seq_len": limit}
    assert [len(result["output"]) for result in tflayers.compile({"output": loop}, EXTERN_DATA).run(SEQS)] == [8, 0, 9]


def test_param_dropout_drops_weights_in_training_alone():
    output = {"class": "linear", "n_out": 400, "loss": "as_is", "param_dropout": 0.25, "param_dropout_min_ndim": 2}
    net = tflayers.compile({"output": output}, EXTERN_DATA)
    before, seqs = net.get_params(), [{"data": np.ones((1, 2))}]
    np.testing.assert_allclose(net.run(seqs)[0]["output"][0], before["output/W"].sum(0), atol=1e-6)
    tflayers.Trainer(net, optimizer={"class": "sgd"}, learning_rate=1).step(seqs)
    weights, bias = (before[name] - net.get_params()[name] for name in ("output/W", "output/b"))
    np.testing.assert_allclose(np.where(weights == 0, 4 / 3, weights / bias), 4 / 3, rtol=1e-3)
    assert 0.18 < np.mean(weights == 0) < 0.32
