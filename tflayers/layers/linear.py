"""Matrix products over the features."""

from __future__ import annotations

from collections.abc import Collection

from tflayers.errors import Error
from tflayers.layers.activation import Activated
from tflayers.layers.core.activations import Activation
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.value import Value, as_rows, without
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim


class Weighted(Activated):
    """The options that layers with a weight and a bias share."""

    prefers_packed = True

    forward_weights_init: Initializer = option("The weights' first values.", default="glorot_uniform")
    bias_init: Initializer = option("The bias's first values.", default=0.0)


class LinearLayer(Weighted, name="linear", aliases=("hidden",)):
    """`activation(x W + b)` over the features. For class indices, an embedding. Parameters: `W`, `b`."""

    unsupported = ("grad_filter",)

    with_bias: bool = option("Whether to add `b`.", default=True)
    use_transposed_weights: bool = option("Stores `W` as (out, in) instead of (in, out).", default=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        feature = ctx.distinct(ctx.out_feature(), without(x.dims, x.feature_dim))
        if x.sparse:
            if x.dim is None:
                raise Error(f"the number of classes of {x.name!r} is unknown. Give it with set_sparse_dim.")
            inputs, out = x.dim, Data(x.name, [*x.dims, feature], feature_dim=feature, time_dim=x.time_dim)
        else:
            need_float32(x)
            old, inputs = feature_of(x)
            out = x.replacing({old: feature})
        outputs = feature_of(out)[1]
        ctx.param(
            "W", (outputs, inputs) if self.use_transposed_weights else (inputs, outputs), self.forward_weights_init
        )
        if self.with_bias:
            ctx.param("b", (outputs,), self.bias_init)
        return out

    def reads_along(self, x: Data) -> Collection[Dim]:
        return [] if x.sparse else [feature_of(x)[0]]

    def build(self, ctx: BuildContext, x: Value) -> Value:
        weights = ctx.param("W")
        if x.data.sparse:
            table = tf.transpose(weights) if self.use_transposed_weights else weights
            y = tf.gather(table, tf.reshape(ctx.class_indices(x), [-1]))
        else:
            feature, size = feature_of(x.data)
            x = x.ending_in(feature)
            y = tf.matmul(as_rows(x.tensor, size), weights, transpose_b=self.use_transposed_weights)
        if self.with_bias:
            y = tf.nn.bias_add(y, ctx.param("b"))
        dims = (*without(x.dims, x.data.feature_dim), feature_of(ctx.out)[0])
        return ctx.value(ctx.geo.reshaped(y, dims, x.packed), dims)


class SoftmaxLayer(LinearLayer, name="softmax"):
    """A linear layer whose activation is softmax. Its size comes from `n_out` or from the target."""

    activation: Activation | None = option("Applied to the result.", default="softmax")
