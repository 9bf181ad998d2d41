"""Layers that multiply the features by a matrix of weights."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from tflayers.errors import Error, in_option
from tflayers.layers.activation import Activated
from tflayers.layers.core.activations import Activation
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import class_count, feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import LayerRef, idle_if
from tflayers.layers.core.properties import FoldableWeights
from tflayers.layers.core.value import Value, as_rows, without
from tflayers.layers.kernels.low_rank import terms_of
from tflayers.layers.kernels.weight_padding import SPACED, add_bias, narrowed, spaced_projection
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, Dim
from tflayers.tensor.data import spell


class Weighted(Activated):
    """The options that layers with a weight and a bias share."""

    prefers_packed = uses_target = True

    forward_weights_init: Initializer = option("The initializer of the weights.", default="glorot_uniform")
    bias_init: Initializer = option("The initializer of the bias.", default=0.0)
    bias: LayerRef | None = option("A layer whose output is used as the bias.", default=None)

    def declare_bias(self, ctx: InferContext, name: str, size: int, *, wanted: bool) -> None:
        if self.bias is not None:
            given_weights(ctx, self.bias, None, (size,), "bias")
        elif wanted:
            ctx.param(name, (size,), self.bias_init)

    def idle_for(self, weights: LayerRef | None, option: str, with_bias: bool | None) -> dict[str, str]:
        """`idle_options` of a layer whose `option` names the layer `weights`."""
        return (
            idle_if(weights, f"with {option!r}", "forward_weights_init")
            | idle_if(not weights, f"without {option!r}", f"{option}_axes")
            | idle_if(with_bias is False, "without a bias", "bias_init")
            | idle_if(self.bias, "with 'bias'", "bias_init", *["with_bias"] * (with_bias is False))
        )

    def bias_tensor(self, ctx: BuildContext, name: str) -> tf.Tensor | None:
        return ctx.input(self.bias).tensor if self.bias else ctx.param(name) if name in ctx.param_names else None


def given_weights(
    ctx: InferContext, ref: LayerRef, axes: Sequence[Dim] | None, shape: tuple[int, ...], option: str
) -> None:
    """Checks a layer that stands for a parameter of that shape. `axes` are its Dims in the parameter's order."""
    x = ctx.input(ref)
    with in_option(option):
        need_float32(x)
        if axes is not None and (len(axes) != len(x.dims) or set(axes) != set(x.dims)):
            raise Error(f"{x.name!r} is {x}, so '{option}_axes' cannot be {spell(axes)}")
        if tuple(dim.dimension for dim in axes or x.dims) != shape:
            raise Error(f"{x.name!r} is {spell(axes or x.dims)}, but must have the shape {shape}, and no batch")


def weights_of(ctx: BuildContext, ref: LayerRef | None, axes: Sequence[Dim] | None, name: str) -> tf.Tensor:
    return ctx.param(name) if ref is None else ctx.input(ref).arranged(axes or ctx.input(ref).data.dims).tensor


def project(
    ctx: BuildContext, rows: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor | None, *, transposed: bool = False
) -> tf.Tensor:
    if terms := terms_of(weights):
        base, *factors = terms
        update = rows
        for factor in reversed(factors) if transposed else factors:
            update = tf.matmul(update, factor, transpose_b=transposed)
        return project(ctx, rows, base, bias, transposed=transposed) + update
    target = ctx.layout.target
    # Spacing pays where the weights are constants, which are widened once. In a loop that would be once a step.
    if target.stored and not transposed and ctx.trace.step is None:
        with tf.name_scope(SPACED):
            return narrowed(spaced_projection(target, rows, weights, bias), weights.shape[1])
    return add_bias(ctx.heavy(functools.partial(tf.matmul, transpose_b=transposed), rows, weights), bias)


class LinearLayer(Weighted, name="linear", aliases=("hidden", "forward")):
    """A dense layer, `activation(x W + b)`. If the source holds class indices, an embedding. Parameters: `W`, `b`."""

    unsupported = ("grad_filter",)

    with_bias: bool = option("Whether to add `b`.", default=True)
    use_transposed_weights: bool = option("Stores `W` as (out, in) instead of (in, out).", default=False)
    weights: LayerRef | None = option("A layer whose output is used as `W`.", default=None)
    weights_axes: tuple[Dim, ...] | None = option("The Dims of `weights`, in the axis order of `W`.", default=None)
    with_blank: bool = option(
        "The output has the classes of `target` and one more, as it has with the loss `ctc` or `transducer`.",
        default=False,
        recorded=False,
    )

    def _out_feature(self, ctx: InferContext) -> Dim:
        if not self.with_blank:
            return ctx.out_feature()
        if ctx.wanted.target_classes is None:
            raise Error("option 'with_blank' needs a 'target' that has classes. Give one, or use 'n_out'.")
        return ctx.new_dim(ctx.wanted.target_classes + 1, "feature")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        feature = ctx.distinct(self._out_feature(ctx), without(x.dims, x.feature_dim))
        if x.sparse:
            inputs, out = class_count(x), Data(x.name, [*x.dims, feature], feature_dim=feature, time_dim=x.time_dim)
        else:
            need_float32(x)
            old, inputs = feature_of(x)
            out = x.replacing({old: feature})
        outputs = feature_of(out)[1]
        shape = (outputs, inputs) if self.use_transposed_weights else (inputs, outputs)
        if self.weights is None:
            ctx.param("W", shape, self.forward_weights_init)
        else:
            given_weights(ctx, self.weights, self.weights_axes, shape, "weights")
        self.declare_bias(ctx, "b", outputs, wanted=self.with_bias)
        return out

    def idle_options(self) -> dict[str, str]:
        return self.idle_for(self.weights, "weights", self.with_bias)

    def weight_matrix(self, x: Data) -> str | LayerRef | None:
        return None if x.sparse else self.weights or "W"

    def foldable_weights(self) -> FoldableWeights:
        return FoldableWeights("W", "b", "weights", 0 if self.use_transposed_weights else -1)

    def param_blocks(self, name: str, shape: Sequence[int], inputs: list[int], out: Data) -> dict[int, list[int]]:
        return {int(self.use_transposed_weights): inputs} if name == "W" else {}

    def reads_along(self, x: Data) -> Collection[Dim]:
        return [] if x.sparse else [feature_of(x)[0]]

    def build(self, ctx: BuildContext, x: Value) -> Value:
        weights, bias = weights_of(ctx, self.weights, self.weights_axes, "W"), self.bias_tensor(ctx, "b")
        if x.data.sparse:
            y = tf.gather(weights, tf.reshape(ctx.class_indices(x), [-1]), axis=int(self.use_transposed_weights))
            y = add_bias(tf.transpose(y) if self.use_transposed_weights else y, bias)
        else:
            feature, size = feature_of(x.data)
            x = x.ending_in(feature)
            y = project(ctx, as_rows(x.tensor, size), weights, bias, transposed=self.use_transposed_weights)
        dims = (*without(x.dims, x.data.feature_dim), feature_of(ctx.out)[0])
        return ctx.value(ctx.layout.reshaped(y, dims, x.packed), dims)


class SoftmaxLayer(LinearLayer, name="softmax"):
    """A linear layer whose activation is softmax. Its size comes from `n_out` or from the target."""

    activation: Activation | None = option("Applied to the result.", default="softmax")
