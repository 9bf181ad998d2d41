"""The alone rule in formulas. The reference is the formula itself, run eagerly on one sequence without padding."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tests.layers.laws  # noqa: F401  (it registers the layer "test_packed_poison")
import tflayers
from tests.export.exporting import assert_same, exported, ops_of, trained
from tests.streaming.chunks import assert_streams
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.layers.formula.scope import expression_globals
from tflayers.lazy import tf

EXTERN_DATA = {"data": {"dim": 4}}
NAMES = "x, w, lengths, B, T"  # the frames, a parameter for each feature, each sequence's length, and the padded sizes

FRAME_WISE = [
    "tf.log(x) * w + 1 / x + tf.sqrt(x * w)",
    "w / (x - 1)",
    "tf.where(x > 2, tf.nn.silu(x), tf.nn.gelu(x * w))",
    "tf.nn.softmax(tf.log(x) * w, 2) + tf.reduce_logsumexp(x, -1, keepdims=True)",
    "tf.math.l2_normalize(x, -1) * w / tf.norm(x, axis=-1, keepdims=True)",
    "tf.tensordot(tf.log(x), w[:, None] * w, 1) + tf.einsum('...f,f->...', x, w)[..., None]",
    "tf.reshape(tf.nn.softmax(tf.reshape(x, [B, T, 2, 2]), 2), tf.shape(x))",
    "tf.reshape(tf.matmul(tf.reshape(tf.log(x), [-1, 4]), w[::-1, None] * w), [B, -1, 4])",
    "tf.concat(tf.split(x, [1, 3], -1)[::-1], 2) + tf.cumsum(x[:, :, ::-1], 2) + tf.one_hot(tf.argmax(x, -1), 4)",
    "tf.pad(x[..., 1:], [[0, 0], [0, 0], [1, 0]]) + tf.tile(tf.stack(tf.unstack(x, axis=2)[:2], 2), [1, 1, 2])",
    "tf.gather(w, tf.to_int32(tf.sign(x)) - 1) + tf.to_float(9 // tf.to_int32(x * 9))",
    "tf.transpose(tf.log(tf.transpose(x, [2, 1, 0])), [2, 1, 0]) + tf.ones([B, T, 1])",
    "tf.cond(tf.reduce_sum(w) > 0, lambda: tf.log(x) * w, lambda: x)",
]
ALONG_TIME = [
    "x - tf.reduce_mean(x, 1, keepdims=True)",
    "x * (w * tf.rsqrt(tf.nn.moments(x, [1], keepdims=True)[1] + 1))",
    "tf.nn.softmax(x * w, 1) + tf.cumsum(tf.log(x), 1, reverse=True)",
    "x[:, ::-1] * x[:, -1][:, None]",
    "tf.matmul(tf.nn.softmax(tf.matmul(x, x * w / 9, transpose_b=True)), x)",
    "x / tf.to_float(T) + tf.to_float(tf.range(T))[:, None]",
    "tf.reshape(tf.nn.softmax(tf.reshape(x, [B, -1])), [B, T, 4])",
    "tf.reshape(tf.transpose(x, [0, 2, 1]), [B, T, 4])",
    "x - tf.reduce_sum(x * tf.to_float(tf.sequence_mask(lengths, T))[..., None], 1)[:, None] / 9",
    "tf.reverse_sequence(x, lengths, 1) * w",
    "tf.nn.conv1d(x + 1, tf.ones([3, 4, 4]) * w / 9, 1, 'SAME')",
]
ALONG_THE_BATCH_BY_ACCIDENT = [
    "x * w / tf.reduce_max(x)",
    "x / tf.to_float(B * tf.reduce_max(lengths))",
    "x * tf.gather_nd(x, tf.stack([tf.range(B), lengths - 1], 1))[:, None]",
    "tf.map_fn(lambda one: one - tf.reduce_mean(one, 0), x * w)",
    "tf.while_loop(lambda i, y: i < T, lambda i, y: (i + 1, y * 0.9 + w), (0, x))[1]",
]
FORMULAS = [*FRAME_WISE, *ALONG_TIME, *ALONG_THE_BATCH_BY_ACCIDENT]

MIXING = [
    "0.7 * x + 0.3 * tf.gather(x, tf.random.shuffle(tf.range(B)))",
    "x + tf.random.shuffle(x)",
    "x + x[::-1]",
    "x + tf.reverse(x, [0])",
    "x + tf.roll(x, 1, 0)",
    "x + tf.concat([x[1:], x[:1]], 0)",
    "x - tf.reduce_mean(x, [0, 1])",
    "x - tf.reduce_mean(tf.reduce_sum(x, [1, 2]))",
    "tf.transpose(tf.cumsum(tf.transpose(x, [1, 0, 2]), 1), [1, 0, 2])",
    "tf.cond(tf.random.uniform([]) < 1e-6, lambda: x[::-1], lambda: x)",
    # Only a trial shows these.
    "tf.einsum('ab,btf->atf', tf.random.uniform([B, B]), x)",
    "tf.reshape(tf.reverse(tf.reshape(x, [-1, 4]), [0]), [B, T, 4])",
    "tf.reduce_mean(x[:, None] * x[None], 1)",
    "tf.map_fn(lambda i: x[(i + 1) % B], tf.range(B), tf.float32)",
    "tf.numpy_function(lambda y: y[::-1], [x], tf.float32)",
    "tf.where(tf.random.uniform([]) < 0.2, tf.gather_nd(x, tf.range(B)[::-1, None]), x)",
]


def applied(text, x, w, lengths):
    """`lengths` is a function, so that only a formula which names them reads them."""
    given = x, w, lengths() if "lengths" in text else None, tf.shape(x)[0], tf.shape(x)[1]
    return eval(f"lambda {NAMES}: {text}", expression_globals())(*given)


def layer(*texts, source="x", **options):
    """Each text is applied to the result of the one before."""

    def formula(source):
        data, w = source(0, as_data=True, auto_convert=False), source(1, auto_convert=False)
        return functools.reduce(lambda x, text: applied(text, x, w, data.get_sequence_lengths), texts, data.placeholder)

    return {"class": "eval", "from": [source, "w"], "eval": formula, **options}


def network(layers, poison=False):
    shifted = {"class": "combine", "kind": "add", "from": ["data", "offset"]}  # it fills the padding
    return {
        "w": {"class": "variable", "shape": (4,), "add_batch_axis": False},
        "offset": {"class": "variable", "shape": (), "add_batch_axis": False},
        "shifted": shifted,
        "x": {"class": "test_packed_poison" if poison else "copy", "from": "shifted"},
        **layers,
    }


PARAMS = {"w/w": np.float32([0.5, 1, 0.8, 1.2]), "offset/offset": np.float32(0.25)}


def compiled(layers, poison=False):
    net = trained(network(layers, poison), EXTERN_DATA)
    net.set_params({name: value for name, value in PARAMS.items() if name in net.variables})
    return net


def sequences(lengths):
    rng = np.random.default_rng(list(lengths))
    return [{"data": rng.uniform(1, 4, (n, 4)).astype(np.float32)} for n in lengths]


def alone(texts, seq):
    """The result, and the gradients of the sum of its sines."""
    params = {name: tf.constant(value) for name, value in PARAMS.items()}
    if not len(seq["data"]):
        return SimpleNamespace(result=seq["data"], gradients=dict.fromkeys(params, 0))
    with tf.GradientTape() as tape:
        tape.watch(params)
        x = seq["data"][None] + params["offset/offset"]
        for text in texts:
            x = applied(text, x, params["w/w"], lambda: tf.constant([len(seq["data"])]))
        cost = tf.reduce_sum(tf.sin(x))
    gradients = tape.gradient(cost, params, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return SimpleNamespace(
        result=x[0].numpy(), gradients={name: np.array(tf.convert_to_tensor(x)) for name, x in gradients.items()}
    )


def assert_alone(run, seqs, formulas):
    for seq, result in zip(seqs, run(seqs, list(formulas)), strict=True):
        for name, texts in formulas.items():
            np.testing.assert_allclose(result[name], alone(texts, seq).result, rtol=1e-4, atol=1e-5, err_msg=str(texts))


def assert_gradients_alone(formulas, batches):
    costs = {
        f"{name}_cost": {"class": "activation", "from": name, "activation": "sin", "loss": "as_is"} for name in formulas
    }
    net = compiled({name: layer(*texts) for name, texts in formulas.items()} | costs)
    for seqs in batches:
        each = [alone(texts, seq).gradients for texts in formulas.values() for seq in seqs]
        for name, gradient in net.gradients(seqs)[1].items():
            assert np.isfinite(gradient).all()
            np.testing.assert_allclose(gradient, sum(one[name] for one in each), rtol=2e-3, atol=2e-3)


def named(texts):
    return {f"l{number}": [text] for number, text in enumerate(texts)}


def outputs(formulas):
    return {name: layer(*texts, is_output_layer=True) for name, texts in formulas.items()}


@functools.cache
def all_formulas():
    return compiled(outputs(named(FORMULAS)), poison=True)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=5))
def test_each_sequence_gets_its_result_alone_with_nan_in_the_padding(lengths):
    assert_alone(all_formulas().run, sequences(lengths), named(FORMULAS))


@pytest.mark.parametrize(
    "texts", [FRAME_WISE, ALONG_TIME[1:3], ALONG_THE_BATCH_BY_ACCIDENT[:1]], ids=["frames", "time", "batch"]
)
def test_gradients_are_those_of_each_sequence_alone(texts):
    assert_gradients_alone(named(texts), [sequences([3, 0, 6, 1, 3]), sequences([0])])


_BOUNDED = "2.5 + tf.sin(x)"  # back into the range that all formulas take


@settings(max_examples=4)
@given(st.lists(st.sampled_from(FORMULAS), min_size=2, max_size=3), st.lists(st.integers(0, 5), min_size=2, max_size=4))
def test_formulas_that_are_made_of_several(texts, lengths):
    formulas = {"output": [part for text in texts for part in (_BOUNDED, text)]}
    assert_alone(compiled(outputs(formulas), poison=True).run, sequences(lengths), formulas)


@pytest.mark.parametrize("form", FORMATS)
def test_exports(tmp_path, form):
    texts = [*FRAME_WISE[:8], FRAME_WISE[10], *ALONG_TIME[2:4]]
    formulas = named(texts if form in ("onnx", "litert") else texts[2::8])
    model, _ = exported(tmp_path, compiled(outputs(formulas)), form, list(formulas))
    assert_alone(model.run, sequences([3, 6, 1, 3, *[0] * FORMATS[form].target.takes_empty]), formulas)


def test_only_a_formula_that_reads_other_frames_gets_a_loop():
    def has_loop(*texts):
        net = compiled(outputs(formulas := named(texts)))
        return any("While" in op for op in ops_of(freeze(net, ExportRequest(list(formulas)))))

    assert not has_loop(*FRAME_WISE, "tf.nn.dropout(x, 0.5) + tf.random.normal(tf.shape(x))")
    assert has_loop(ALONG_TIME[0])


def test_noise_keeps_its_shape_and_differs_between_sequences():
    noisy = layer("0 * x + tf.random.normal([B, 1, 1])", loss="as_is")
    net, seqs = compiled({"output": noisy}), sequences([3, 3, 2])
    net.next_seed = lambda: (1, 2)
    values = [np.unique(result["output"]) for result in net.run(seqs)]
    assert [len(one) for one in values] == [1, 1, 1] and len(np.unique(values)) == 3
    assert net.gradients(seqs)[0] == pytest.approx(4 * np.dot(np.ravel(values), [3, 3, 2]), rel=1e-5)


def test_whole_numbers_are_never_divided_by_their_padding():
    layers = {"output": {"class": "eval", "from": "data", "eval": "12 // (source(0) * (source(0) - 1))"}}
    net = tflayers.compile(layers, {"data": {"dim": 1, "dtype": "int32"}})
    results = net.run([{"data": [[2], [3]]}, {"data": [[4]]}])
    assert [result["output"].tolist() for result in results] == [[[6], [2]], [[1]]]
    assert_streams(net, {"data": np.array([[2], [3], [4]], np.int32)})


def test_two_time_axes():
    def pairs(source):
        return tf.math.log(source(0)) * tf.sqrt(source(1))

    options = {"class": "eval", "from": ["x", "data:other"], "allow_broadcast_all_sources": True, "loss": "as_is"}
    layers = {
        "output": options | {"eval": pairs},
        "mean": options | {"eval": "tf.reduce_mean(source(0), 1, True) * source(1)"},
    }
    net = trained(network(layers), EXTERN_DATA | {"other": {"dim": 4}})
    seqs = [a | {"other": b["data"]} for a, b in zip(sequences([3, 1, 3, 0]), sequences([2, 4, 1, 2]), strict=True)]
    assert_same(net.run(seqs, list(layers)), [net.run([seq], list(layers))[0] for seq in seqs])
    x, other = [seq["data"] + net.get_params()["offset/offset"] for seq in seqs], [seq["other"] for seq in seqs]
    want = sum(((1 / a).sum(0) * np.sqrt(b).sum(0) + len(a) * b.sum(0)).sum() for a, b in zip(x, other, strict=True))
    assert net.gradients(seqs)[1]["offset/offset"] == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("text", MIXING)
def test_a_formula_that_mixes_sequences_is_refused_with_the_option(text):
    with pytest.raises(
        tflayers.Error, match=r"layer 'output'.*(along the batch|values of others).*'mixes_sequences' to True"
    ):
        compiled({"output": layer(text)}).run(sequences([2, 2]))


def test_it_is_refused_where_nothing_can_tell():
    rng = np.random.default_rng(0)
    shaken = {"class": "eval", "eval": lambda source: tf.numpy_function(rng.permutation, [source(0)], tf.float32)}
    with pytest.raises(tflayers.Error, match=r"neither its op PyFunc nor a trial.*'mixes_sequences'"):
        tflayers.compile({"output": shaken}, EXTERN_DATA)


def test_the_option_says_which_batch_a_formula_gets():
    layers = {name: layer("x[::-1]", source="data", mixes_sequences=name == "output") for name in ("output", "alone")}
    seqs = sequences([3, 2])
    first, second = compiled(layers).run(seqs, list(layers))
    np.testing.assert_array_equal(first["output"], [*seqs[1]["data"], [0] * 4])
    np.testing.assert_array_equal(second["output"], seqs[0]["data"][:2])
    np.testing.assert_array_equal(first["alone"], seqs[0]["data"])


def test_a_result_without_a_batch_is_of_all_sequences():
    total = {"class": "eval", "eval": "tf.reduce_sum(source(0))", "out_type": {"dims": []}}
    seqs = sequences([3, 2])
    (result, _) = tflayers.compile({"output": total}, EXTERN_DATA).run(seqs)
    assert result["output"] == pytest.approx(sum(seq["data"].sum() for seq in seqs))


def test_a_loop_cannot_mix_sequences():
    unit = {"output": {"class": "eval", "from": "data:source", "eval": "source(0)[::-1]", "mixes_sequences": True}}
    with pytest.raises(tflayers.Error, match=r"'mixes_sequences': inside a rec layer"):
        tflayers.infer({"output": {"class": "rec", "from": "data", "unit": unit}}, EXTERN_DATA)


def decoder(by_formula, feedback):
    """Attention whose softmax over time, and a step's peak, are formulas or else layers."""
    energy = {"class": "dot", "from": ["base:keys", "query"], "reduce": "F", "var1": "T", "var2": None}
    unit = {
        "query": {"class": "linear", "from": "prev:scaled" if feedback else "prev:output", "n_out": 3},
        "energy": energy,
        "weights": {"class": "softmax_over_spatial", "from": "energy"},
        "context": {"class": "generic_attention", "weights": "weights", "base": "base:data"},
        "peak": {"class": "reduce", "from": "context", "mode": "max", "axes": "F"},
        "scaled": {"class": "combine", "kind": "truediv", "from": ["context", "peak"], "n_out": 4},
        "prob": {"class": "softmax", "from": "scaled", "target": "classes", "loss": "ce"},
        "output": {"class": "choice", "from": "prob", "target": "classes", "beam_size": 2},
    }
    if by_formula:
        unit["weights"] = {"class": "eval", "from": "energy", "eval": "tf.nn.softmax(source(0), 1)"}
        unit["scaled"] = {
            "class": "eval",
            "from": "context",
            "eval": "source(0) / tf.reduce_max(source(0))",
            "n_out": 4,
        }
    layers = {
        "keys": {"class": "linear", "from": "data", "n_out": 3},
        "output": {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": 3},
    }
    return trained(layers, EXTERN_DATA | {"classes": {"dim": 5, "sparse": True}})


LABELLED = [seq | {"classes": np.arange(n)} for seq, n in zip(sequences([2, 5, 3]), [3, 1, 0], strict=True)]


@pytest.mark.parametrize("feedback", [False, True], ids=["hoisted", "in_the_cycle"])
def test_a_decoder_trains_as_it_does_with_layers(feedback):
    (loss, gradients), (want, wanted) = (decoder(how, feedback).gradients(LABELLED) for how in (True, False))
    assert loss == pytest.approx(want, rel=1e-5)
    assert_same([gradients], [wanted])


def test_a_decoder_searches_as_it_does_with_layers(tmp_path):
    net = decoder(True, True)
    for got, want in zip(net.search(LABELLED), decoder(False, True).search(LABELLED), strict=True):
        assert [one.score for one in got] == pytest.approx([one.score for one in want], rel=1e-5)
    for form in ("onnx", "litert"):
        assert_same(exported(tmp_path, net, form, search=True)[0].run(LABELLED), net.run(LABELLED, search=True))


def test_a_formula_in_a_loop_streams():
    peak = {"class": "eval", "from": ["data:source", "prev:output"], "n_out": 4}
    unit = {"output": peak | {"eval": "source(0) / tf.reduce_max(source(0) + source(1))"}}
    net = tflayers.compile({"output": {"class": "rec", "from": "data", "unit": unit}}, EXTERN_DATA)
    seqs = sequences([5, 3])
    assert_streams(net, seqs[0])
    assert_same(net.run(seqs), [net.run([seq])[0] for seq in seqs])
