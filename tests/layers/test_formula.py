import numpy as np
import pytest

import tflayers
from tflayers import Data, Dim, batch_dim
from tflayers.lazy import tf

TIME = Dim(name="time")
EXTERN_DATA = {"data": {"dims": [batch_dim, TIME, Dim(3)]}}
SEQS = [{"data": np.random.default_rng(n).uniform(0.5, 4, (n, 3)).astype(np.float32)} for n in (4, 0, 2, 1)]
OTHERS = {
    "shifted": {"class": "eval", "from": "data", "eval": "source(0) + 1"},  # fills the padding
    "time_major": {"class": "reinterpret_data", "from": "shifted", "enforce_time_major": True},
    "sum": {"class": "reduce", "from": "data", "mode": "sum", "axis": "T"},
}


def compiled(formula, **options):
    return tflayers.compile(
        {**OTHERS, "output": {"class": "eval", "from": "data", "eval": formula, **options}}, EXTERN_DATA
    )


def lengths_as_data(source, **_):
    x = source(0, as_data=True)
    assert (x.batch_dim_axis, x.time_dim_axis, x.feature_dim_axis, x.dim) == (1, 0, 2, 3)
    assert x.copy_as_batch_major().is_batch_major
    return x.placeholder * tf.cast(x.get_sequence_lengths(), tf.float32)[:, None]


def without_shape(tensor):
    return tf.numpy_function(lambda x: x, [tensor], tensor.dtype)


def first_feature(sources, **_):
    return Data("any", sources[0].output.dims[:2])


FORMULAS = [
    ("tf.log(source(0)) + tf.log_sigmoid(source(0))", {}, lambda x: np.log(x) - np.log1p(np.exp(-x))),
    ("tf.to_float(tf.floordiv(tf.to_int32(source(0)), 2))", {}, lambda x: x // 2),
    ("tf.clip_by_value(source(0), -3.0, 3.0) * a", {"eval_locals": {"a": 2}}, lambda x: x.clip(-3, 3) * 2),
    ("safe_log(source(0) * 0) + safe_exp(source(0))", {}, lambda x: np.log(1e-20) + np.exp(x)),
    ("where_bc(source(0) > 2, source(1), 0.)", {"from": ["data", "sum"]}, lambda x: np.where(x > 2, x.sum(0), 0)),
    ("source(1, auto_convert=False)[:, None]", {"from": ["data", "sum"]}, lambda x: x * 0 + x.sum(0)),
    ("tf.concat([source(0)] * 2, -1)", {"n_out": 6}, lambda x: np.tile(x, 2)),
    ("source(0) > 2", {"out_type": {"dtype": "bool"}}, lambda x: x > 2),
    (
        "tf.argmax(source(0), -1, output_type=tf.int32)",
        {"out_type": {"shape": (None,), "sparse": True, "dim": 3}},
        lambda x: x.argmax(1),
    ),
    ("tf.reduce_sum(source(0), 1)", {"from": "shifted", "out_type": {"shape": (3,)}}, lambda x: (x + 1).sum(0)),
    ("tf.reduce_sum(source(0), 0, keepdims=True)", {"from": "time_major"}, lambda x: x * 0 + (x + 1).sum(0)),
    ("tf.transpose(source(0, enforce_batch_major=True), [1, 0, 2])", {"from": "time_major"}, lambda x: x + 1),
    ("source(0)[..., 0]", {"out_type": first_feature}, lambda x: x[:, 0]),
    ("source(0, as_data=True)", {}, lambda x: x),
    (lengths_as_data, {"from": "time_major"}, lambda x: (x + 1) * len(x)),
    (lambda source, a: source(0) * a, {"eval_locals": {"a": 3}}, lambda x: x * 3),
    (lambda self, source: source(0) * len(self.name), {}, lambda x: x * len("output")),
    (lambda source: without_shape(source(0)), {}, lambda x: x),
]


@pytest.mark.parametrize(("formula", "options", "reference"), FORMULAS)
def test_values(formula, options, reference):
    net = compiled(formula, **options)
    for batch in (SEQS, SEQS[1:2]):
        for seq, result in zip(batch, net.run(batch), strict=True):
            assert result["output"].shape == reference(seq["data"]).shape
            np.testing.assert_allclose(result["output"], reference(seq["data"]), rtol=1e-5, atol=1e-5)


def test_infer_never_runs_it():
    layer = {"class": "eval", "from": "data", "eval": lambda source: 1 / 0, "n_out": 5}
    assert tflayers.infer({"output": layer}, EXTERN_DATA).layers["output"].shape == (None, 5)


def test_it_knows_the_mode_and_the_step():
    formula = "source(0) + self.network.cond_on_train(lambda: tf.to_float(self.network.global_train_step), lambda: 9.)"
    network = {
        "zero": {"class": "variable", "shape": ()},
        "output": {"class": "eval", "from": "zero", "eval": formula},
        "cost": {"class": "combine", "kind": "mul", "from": ["output", "data"], "loss": "as_is"},
    }
    net, seqs = tflayers.compile(network, {"data": {"shape": ()}}), [{"data": 1.0}]
    trainer = tflayers.Trainer(net, "sgd", learning_rate=0)
    assert [trainer.step(seqs), trainer.step(seqs), net.gradients(seqs)[0]] == [0, 1, 9]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("source(0) +", "not a Python expression"),
        ("sorce(0)", "unknown name 'sorce'. Did you mean 'source'"),
        ("source(1)", r"source\(1\), but 'from' gives 1"),
        ("source(0 + 1)", r"source\(1\), but 'from' gives 1"),
        ("tf.sigmod(source(0))", "Did you mean 'tf.sigmoid'"),
        ("source(0, as_data=True).placeholdr", "Did you mean 'placeholder'"),
        ("self.network.layers['a']", "self.network has no attribute 'layers'"),
        ("source(0) + tf.ones([5])", "Dimensions must be equal"),
        ("source(0)[..., :2]", r"the result is \[\?, \?, 2\] float32.*n_out"),
        ("tf.to_int32(source(0))", "int32, but the template is .* float32.*out_type"),
        ("2.0", r"the result is \[\] float32"),
        ("object()", "failed with"),
        (lambda source: None, "returned None"),
        (lambda source: 1 / 0, r"ZeroDivisionError.*test_formula.py, line"),
        (lambda x: x, "unexpected keyword argument 'source'"),
    ],
)
def test_mistakes_name_the_layer_and_the_option(formula, message):
    with pytest.raises(tflayers.Error, match=f"layer 'output'.*option 'eval'.*{message}"):
        compiled(formula)


@pytest.mark.parametrize(
    ("formula", "mixes", "message"),
    [
        ("source(0)[:, 1:]", None, "size 3 on axis 1, where the template .* has 4.*out_type"),
        ("tf.concat([source(0)] * 2, 1)", None, "size 8 on axis 1"),
        ("source(0)[:2]", True, "size 2 on axis 0"),
        (lambda source: without_shape(source(0)[..., :1]), None, "size 1 on axis 2"),
        (lambda source: without_shape(source(0)[0]), False, "failed on the batch"),
        ("tf.reshape(source(0), [5, -1, 3])", False, "failed on the batch"),
        ("tf.debugging.check_numerics(source(0) / 0, 'no')", None, "failed on the batch"),
    ],
)
def test_wrong_shapes_that_only_a_run_shows(formula, mixes, message):
    net = compiled(formula, mixes_sequences=mixes)
    with pytest.raises(tflayers.Error, match=f"layer 'output'.*{message}"):
        net.run(SEQS)
