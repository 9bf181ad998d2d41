import numpy as np
import pytest

import tflayers
from tests.networks import EXTERN_DATA, classifier, conv, linear, sequences
from tflayers import Dim, Error, batch_dim
from tflayers.layers import Layer, LayerRef, option
from tflayers.lazy import tf


def test_one_trace_serves_all_shapes():
    traces = []

    def doubled(source):
        traces.append(1)
        return 2 * source(0)

    net = tflayers.compile({"a": conv("data"), "output": {"class": "eval", "from": "a", "eval": doubled}}, EXTERN_DATA)
    for lengths in [(3,), (1, 9, 4, 4), (6, 6), (0,)]:
        assert [len(result["output"]) for result in net.run(sequences(lengths))] == list(lengths)
    assert len(traces) == 1


def test_a_chain_of_2000_layers():
    network = {f"l{i}": {"class": "eval", "from": f"l{i - 1}", "eval": "source(0) + 1"} for i in range(1, 2000)}
    network |= {
        "l0": linear("data", 1, forward_weights_init=0),
        "output": {"class": "copy", "from": "l1999", "loss": "as_is"},
    }
    net = tflayers.compile(network, EXTERN_DATA)
    assert net.run(sequences([2]))[0]["output"].tolist() == [[1999], [1999]]
    assert net.gradients(sequences([2]))[1]["l0/b"] == 2


def test_an_empty_batch():
    net = tflayers.compile(classifier(), EXTERN_DATA)
    loss, gradients = net.gradients([])
    assert (net.run([]), loss, gradients["output/b"].tolist()) == ([], 0, [0] * 4)


def test_one_dim_serves_two_networks():
    time = Dim(None, name="time")
    network = {"output": {"class": "pad", "axes": time, "padding": (1, 1), "out_dims": 1 + time + 1}}
    for _ in range(2):
        net = tflayers.compile(network, {"data": {"dims": [batch_dim, time]}})
        assert [result["output"].tolist() for result in net.run([{"data": [5]}, {"data": [1, 2]}])] == [
            [0, 5, 0],
            [0, 1, 2, 0],
        ]


def test_the_padded_width_of_a_sum_is_its_largest_length():
    network = {
        "both": {"class": "concat", "from": [("data", "T"), ("data:b", "T")]},
        "output": {"class": "eval", "from": "both", "eval": "source(0) * 0 + tf.to_float(tf.shape(source(0))[1])"},
    }
    net = tflayers.compile(network, {"data": {"shape": (None,)}, "b": {"shape": (None,)}})
    results = net.run([{"data": np.ones(2), "b": np.ones(5)}, {"data": np.ones(3), "b": np.ones(4)}])
    assert [result["output"].tolist() for result in results] == [[7] * 7] * 2


def test_inputs_come_in_their_logical_order_and_leave_time_first():
    net = tflayers.compile({"output": {"class": "copy"}}, {"data": {"shape": (2, None)}})
    assert net.run([{"data": [[1, 2, 3], [4, 5, 6]]}])[0]["output"].tolist() == [[1, 4], [2, 5], [3, 6]]


def test_parameters_depend_on_the_seed_and_their_name_alone():
    first = tflayers.compile(classifier(), EXTERN_DATA).get_params()
    wider = tflayers.compile({"more": linear("data", is_output_layer=True), **classifier()}, EXTERN_DATA).get_params()
    assert all(np.array_equal(value, wider[name]) for name, value in first.items())
    assert not np.array_equal(
        first["hidden/W"], tflayers.compile(classifier(), EXTERN_DATA, random_seed=2).get_params()["hidden/W"]
    )


def test_set_params_changes_nothing_if_one_does_not_fit():
    net = tflayers.compile(classifier(), EXTERN_DATA)
    with pytest.raises(Error, match=r"'hidden/bias' has the shape \(4,\), not \(3,\)"):
        net.set_params({"output/b": np.ones(4), "hidden/bias": np.ones(3)})
    with pytest.raises(Error, match="Did you mean 'hidden/bias'"):
        net.set_params({"output/b": np.ones(4), "hidden/bais": np.ones(4)})
    assert not net.get_params()["output/b"].any()


@pytest.fixture(scope="module")
def net():
    spare = {"best": {"class": "reduce", "from": "output", "mode": "argmax", "axes": "F"}, "untrained": linear("data")}
    return tflayers.compile(classifier() | spare, EXTERN_DATA)


def test_a_spare_layer_runs_unless_it_needs_parameters(net):
    (result,) = net.run(sequences([4]), outputs=["best", "output"])
    assert result["best"].tolist() == result["output"].argmax(1).tolist()
    with pytest.raises(Error, match="is_output_layer"):
        net.run(sequences(), outputs=["untrained"])
    with pytest.raises(Error, match="Did you mean 'hidden'"):
        net.run(sequences(), outputs=["hiden"])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"data": np.ones((2, 3))}, "sequence 1: the key 'classes' is missing"),
        (
            {"data": np.ones((2, 5)), "classes": [0, 0]},
            r"sequence 1: 'data' has the shape \(2, 5\), but .* \(None, 3\)",
        ),
        ({"data": [[1, 2, 3], [1]], "classes": [0, 0]}, "rows differ"),
        ({"data": np.ones((2, 3)), "classes": [0.5, 1]}, "'classes' holds float64"),
        (
            {"data": np.ones((2, 3)), "classes": [0, 4]},
            "sequence 1: 'classes' holds the label 4, which is out of range",
        ),
        ({"data": np.ones((2, 3)), "classes": [0, -1]}, "label -1"),
        ({"data": np.ones((2, 3)), "classes": [0, 2**32]}, "label 4294967296"),
        (
            {"data": np.ones((2, 3)), "classes": [0, 1, 2]},
            r"sequence 1: .*\(from 'data'\) has 2 frames, .*\(from 'classes'\) has 3",
        ),
        (np.ones((2, 3)), "sequence 1 must be a dict"),
    ],
)
def test_bad_sequences(net, bad, message):
    with pytest.raises(Error, match=message):
        net.gradients([*sequences([3]), bad])


def test_keys_that_share_a_dim_must_agree():
    time = Dim(None, name="time")
    extern_data = {key: {"dims": [batch_dim, time]} for key in ("data", "b")}
    net = tflayers.compile({"output": {"class": "combine", "kind": "add", "from": ["data", "data:b"]}}, extern_data)
    assert net.run([{"data": [1, 2], "b": [3, 4]}])[0]["output"].tolist() == [4, 6]
    with pytest.raises(Error, match=r"sequence 1: extern_data 'b': it has 1 frames, but .* shares with 'data' has 2"):
        net.run([{"data": [1], "b": [3]}, {"data": [1, 2], "b": [3]}])


def test_l2_counts_once_a_batch_and_for_a_whole_subnetwork():
    def gradients(**options):
        block = {
            "class": "subnetwork",
            "subnetwork": {"output": linear("data", bias_init=1)},
            "loss": "as_is",
            **options,
        }
        net = tflayers.compile({"output": block}, EXTERN_DATA)
        return net.get_params(), *net.gradients(sequences())

    (params, plain_loss, plain), (_, loss, decayed) = gradients(), gradients(L2=0.5)
    assert loss - plain_loss == pytest.approx(0.5 * sum(np.sum(value**2) for value in params.values()), rel=1e-4)
    for name, value in params.items():
        np.testing.assert_allclose(decayed[name] - plain[name], value, atol=1e-5)
    assert gradients(trainable=False)[2] == {}


class Shifted(Layer, name="test_shifted"):
    """A user's layer that mixes frames, has a parameter and reads a second layer."""

    by: LayerRef = option("Added to each frame.")
    gain: float = option("The parameter's first value.", default=2.0)

    def infer(self, ctx, x):
        ctx.param("gain", [x.dim], self.gain)
        return x

    def build(self, ctx, x):
        return tf.reduce_sum(x.tensor, 1, keepdims=True) * ctx.param("gain") + ctx.input(self.by).tensor


class EveryOther(Layer, name="test_every_other"):
    """A user's layer with lengths of its own."""

    def infer(self, ctx, x):
        return x.replacing({x.time_dim: ctx.new_dim(None, "kept")})

    def build(self, ctx, x):
        ctx.set_lengths(ctx.out.time_dim, (ctx.lengths(x.data.time_dim) + 1) // 2)
        return x.tensor[:, ::2]


class Broken(Layer, name="test_broken"):
    how: str = option("What goes wrong.")

    def build(self, ctx, x):
        return {"features": lambda: x.tensor[..., :1], "time": lambda: x.tensor[:, 2:], "raises": lambda: 1 / 0}[
            self.how
        ]()


def test_users_layers_get_zeros_in_the_padding():
    network = {
        "a": linear("data", 3, forward_weights_init=0, bias_init=1),
        "b": {"class": "test_shifted", "from": "a", "by": "a", "gain": 3},
        "output": {"class": "test_every_other", "from": "b", "loss": "as_is"},
    }
    net = tflayers.compile(network, EXTERN_DATA)
    assert [result["output"][:, 0].tolist() for result in net.run(sequences([1, 5, 2]))] == [[4], [16] * 3, [7]]
    assert net.gradients(sequences([1, 5, 2]))[1]["b/gain"].tolist() == [1 + 15 + 2] * 3


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("features", r"the result is \[\?, \?, 1\] float32, but the template is"),
        ("time", "the size 5 on axis 1, where the template .* has 7"),
        ("raises", r"ZeroDivisionError.*test_network.py, line"),
    ],
)
def test_a_users_layer_is_checked_against_its_template(how, message):
    with pytest.raises(Error, match=rf"layer 'output' \(test_broken\).*{message}"):
        tflayers.compile({"output": {"class": "test_broken", "how": how}}, EXTERN_DATA).run(sequences())


def test_built_in_names_stay_ours():
    with pytest.raises(Error, match="taken by a built-in layer"):
        type("Mine", (Layer,), {}, name="linear")


def test_control_dependencies_run_with_the_layer():
    def positive(layer):
        return [tf.debugging.assert_non_negative(layer.output.placeholder)]

    net = tflayers.compile(
        {"output": {"class": "copy", "control_dependencies_on_output": positive}}, {"data": {"dim": 1}}
    )
    assert net.run([{"data": [[2]]}])[0]["output"].tolist() == [[2]]
    with pytest.raises(Error, match="layer 'output'"):
        net.run([{"data": [[-2]]}])


def test_a_call_formats_no_tensor_as_text():
    """TensorFlow does so for an error that it drops, if a call fits only its function's flat signature."""
    net, formatted = tflayers.compile({"output": {"class": "copy"}}, {"data": {"dim": 1}}), []
    with np.printoptions(formatter={"all": lambda value: formatted.append(value) or ""}):
        net.run([{"data": [[1.0]]}])
    assert formatted == []
