"""The rules for ONNX give what TensorFlow gives, also for the arguments that only users' formulas have."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from tflayers.export.to_onnx.builder import RULES
from tflayers.export.to_onnx.translation import translate
from tflayers.export.traced_graph import trace_graph
from tflayers.layers.core.target import ONNX
from tflayers.lazy import tf

X = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)


def whole(x):
    return tf.cast(x * 4, tf.int32)


def check(function, x=X):
    def build(feeds, params, seed):
        return {f"y{n}": y for n, y in enumerate(tf.nest.flatten(function(feeds["x"])))}, []

    graph = trace_graph(build, {"x": tf.TensorSpec([None, None, 5])}, {}, {}, ONNX)
    model, constants = translate(graph)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    got = onnxruntime.InferenceSession(model.SerializeToString()).run(list(graph.outputs), {"x": x})
    for one, want in zip(got, tf.nest.flatten(function(tf.constant(x))), strict=True):
        np.testing.assert_allclose(one, want.numpy(), rtol=1e-4, atol=1e-6, strict=True)


UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv IsFinite IsInf IsNan Log "
    "Log1p LogSoftmax Neg OnesLike Rank Reciprocal Relu Relu6 Rint Round Rsqrt Selu Shape Sigmoid Sign Sin Sinh "
    "Size Softmax Softplus Softsign Sqrt Square Tan Tanh ZerosLike "
).split()
BINARY = (
    "AddV2 Div Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual Sub".split()
)


def raw(op, *inputs):
    function = getattr(tf.raw_ops, op)
    return function(**dict(zip(function.__wrapped__.__code__.co_varnames, inputs, strict=False)))


FUNCTIONS = {
    "unary": lambda x: [raw(op, y) for op in UNARY for y in (x, x * 1e-3)],
    "binary": lambda x: [raw(op, *ys) for op in BINARY for ys in ((x, x[0] + 9), (whole(x), whole(x[0]) * 2 + 1))],
    "no_nan": lambda x: [tf.math.divide_no_nan(x, tf.round(x)), tf.math.multiply_no_nan(1 / tf.round(x), tf.round(x))],
    "select": lambda x: [tf.where(x > 0, x > 1, x < -1), tf.compat.v1.where(x[:, 0, 0] > 0, x, -x), tf.where(x > 1)],
    "reduce": lambda x: [tf.reduce_all(x > -1, -1), tf.reduce_any(x > 2), tf.reduce_prod(x, [0, -1]), tf.argmin(x, -2)],
    "logsumexp": lambda x: tf.reduce_logsumexp(x, 1),
    "cumsum": lambda x: tf.cumsum(x, 1, exclusive=True, reverse=True),
    "sort": lambda x: [
        tf.argsort(x),
        tf.searchsorted(tf.sort(x[0]), x[1]),
        tf.math.invert_permutation(tf.argsort(x[0, 0])),
    ],
    "products": lambda x: [
        tf.matmul(x, x, transpose_a=True),
        tf.einsum("btf,buf->ub", x, x),
        tf.tensordot(x, x[0, 0], 1),
    ],
    "empty_products": lambda x: (
        [
            tf.einsum(equation, a, b)
            for equation in ("btf,buf->but", "btf,buf->fb", "...tf,...uf->...tu", "btf,buf->")
            for a, b in ((x, x[:, :0]), (x[:, :0], x), (x[:0], x[:0]), (x, x))
        ]
        + [tf.einsum("...tf,...uf->...tu", x[:1], x[:, :0]), tf.matmul(x[:, :0], x[:, :0], transpose_a=True)]
    ),
    "split": lambda x: [tf.split(x, [1, -1], 1), tf.split(x, 2, -2), tf.unstack(x, axis=2), tf.stack([x, x], -1)],
    "pad": lambda x: [tf.pad(x, [[0, 2], [3, 0], [1, 2]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
    "gather": lambda x: [tf.gather(x, whole(x[:, :2, :3]) % 4, axis=axis, batch_dims=1) for axis in (1, 2)],
    "one_hot": lambda x: [tf.one_hot(whole(x), 3, axis=axis) for axis in (0, 1, -1)],
    "segments": lambda x: [
        function(x, whole(x[..., 0]) % 4 - 1, 5)
        for function in (tf.math.unsorted_segment_sum, tf.math.unsorted_segment_max, tf.math.unsorted_segment_prod)
    ],
    "scatter": lambda x: [
        tf.tensor_scatter_nd_max(x, [[0], [0]], x[1:]),
        tf.scatter_nd([[1], [1], [0]], x, tf.shape(x)),
    ],
    "moves": lambda x: [tf.reverse(x, [0, -1]), tf.tile(x, [1, 2, 1]), tf.slice(x, [1, 0, 2], [-1, 2, 1]), x[:0] + 1],
    "computed_bounds": lambda x: [x[1:, n // 1 - 2 : n // 3 + 2, n - 1] for n in [tf.shape(x)[1]]],
    "scan": lambda x: [tf.scan(tf.subtract, x, x[0], reverse=True), tf.map_fn(tf.reduce_sum, x)],
    "branches": lambda x: tf.cond(x[0, 0, 0] > 0, lambda: tf.function(tf.sin)(x), lambda: x),
    "spectrum": lambda x: [
        f(tf.signal.rfft(x, [8]) * tf.math.conj(tf.signal.rfft(-x, [8]))[:1]) for f in (tf.abs, tf.math.real)
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rules(name):
    assert RULES.keys() >= {*UNARY, *BINARY}
    check(FUNCTIONS[name])


bounds = st.none() | st.integers(-6, 6)
entries = st.none() | st.integers(-3, 2) | st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1, -2]))


@settings(max_examples=60)
@given(st.lists(entries, max_size=3), st.none() | st.integers(0, 3))
def test_slices(index, ellipsis):
    index = index if ellipsis is None else [*index[:ellipsis], ..., *index[ellipsis:]]
    check(lambda x: x[tuple(index)])
