"""Layers that map each value, or each frame, of one source."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from tflayers.errors import Error, in_option
from tflayers.layers.core.activations import Activation
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float, need_number
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongFeatures, Builtin, Layer, Pointwise
from tflayers.layers.core.value import Value, swapped, without
from tflayers.layers.kernels.dropout import dropout_factors
from tflayers.lazy import tf
from tflayers.options import Count, Rate, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axes
from tflayers.tensor.data import INT_TYPES, DType, dynamic_dims

# oneDNN fuses these into the conv or matrix multiplication right before them.
_FUSED = ("relu", "relu6", "elu", "leaky_relu", "tanh")


class ActivationLayer(Builtin, name="activation"):
    """Applies an activation function. `softmax` and `log_softmax` run over the features, and put them last."""

    out_dim_selects_features = True

    activation: Activation | None = option('A name such as "relu", or an expression such as "10 * sigmoid".')
    opts: Mapping[str, Any] | None = option("Arguments of the function, such as `eps` of `safe_log`.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        activation = self.activation or Activation.parse("identity")
        with in_option("opts"):
            activation.check_opts(dict(self.opts or {}))
        if activation.text == "abs" and x.dtype == "complex64":
            return x.with_type("float32")
        if activation.text == "logical_not":
            if x.dtype != "bool":
                raise Error(f"'logical_not' needs a bool source, but {x.name!r} is {x.dtype}. Use a compare layer.")
        elif activation.text in ("abs", "negative", "sign", "square"):
            need_number(x)
            if x.dtype == "uint8" and activation.text != "square":
                raise Error(f"{activation.text!r} needs signed numbers, but {x.name!r} is uint8. Cast it to int32.")
        elif activation.text not in ("identity", "stop_gradient"):
            need_float(x)
        if activation.reads_features:
            feature = feature_of(x)[0]
            return x.with_dims([*without(x.dims, feature), feature])
        return x

    def reads_along(self, x: Data) -> Collection[Dim]:
        return [feature_of(x)[0]] if self.activation and self.activation.reads_features else []

    def known_truth(self, *sources: bool | None) -> bool | None:
        is_negation = self.activation is not None and self.activation.text == "logical_not"
        return not sources[0] if is_negation and sources[0] is not None else None

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return activate(ctx, x, self.activation, **self.opts or {})


def activate(ctx: BuildContext, x: Value, activation: Activation | None, **opts: Any) -> Value:
    if activation is None or activation.text == "identity":
        return x
    if activation.reads_features:
        x = x.ending_in(feature_of(x.data)[0])
    if not activation.is_tame:
        return ctx.guarded(x.like(activation(ctx.guarded(x).tensor, **opts)))
    maker = x.tensor.op
    if activation.text in _FUSED and maker.type in ("Reshape", "Squeeze") and maker.inputs[0].op.type == "BiasAdd":
        return x.like(ctx.layout.reshaped(activation(maker.inputs[0], **opts), x.dims, x.packed))
    return x.like(activation(x.tensor, **opts))


class _FinalActivation(ActivationLayer):
    """The option `activation` of another layer, which keeps the order of that layer's axes."""

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return super().infer(ctx, x).with_dims(x.dims)


class Activated(Builtin):
    """A layer that ends in an activation. That is a node of its own, so that a loss can reach the logits."""

    activation: Activation | None = option("Applied to the result.", default=None)

    def followers(self) -> tuple[Layer, ...]:
        return () if self.activation is None else (_FinalActivation(activation=self.activation),)


class GatingLayer(AlongFeatures, name="gating"):
    """A gated unit such as GLU: splits the features in half, and returns `activation(a) * gate_activation(b)`."""

    activation: Activation | None = option("Applied to the first half.")
    gate_activation: Activation | None = option("Applied to the second half.", default="sigmoid")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float(x)
        feature, size = feature_of(x)
        if size % 2:
            raise Error(f"gating needs an even number of features, but {x.name!r} {x} has {size}. Change its n_out.")
        return x.replacing({feature: ctx.new_dim(size // 2, "feature")})

    def build(self, ctx: BuildContext, x: Value) -> Value:
        feature = feature_of(x.data)[0]
        x = x.ending_in(feature)
        dims = swapped(x.dims, feature, feature_of(ctx.out)[0])
        signal, gate = (ctx.value(half, dims) for half in tf.split(x.tensor, 2, axis=-1))
        signal, gate = activate(ctx, signal, self.activation), activate(ctx, gate, self.gate_activation)
        return ctx.value(signal.tensor * gate.tensor, dims)


class CastLayer(Pointwise, name="cast"):
    """Converts to another dtype. A float becomes an integer by rounding towards zero."""

    out_dim_selects_features = True

    dtype: DType = option("The new dtype.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return x.with_type(self.dtype, sparse_dim=x.sparse_dim if self.dtype in INT_TYPES else None)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x.like(tf.cast(x.tensor, self.dtype), fill=0 if x.fill == 0 else None)


NoiseShape = Mapping[Axes, Count | None] | tuple[Count | None, ...]


class Dropout(Builtin):
    """What the common option `dropout` puts before a layer."""

    stream_obstacle = None

    rate: Rate = option("The share of values set to zero.")
    noise_shape: NoiseShape | None = option("See `dropout_noise_shape`.", default=None)
    on_forward: bool = option("Whether to drop outside training too.", default=False)

    def _varying(self, x: Data) -> list[Dim]:
        """The dims along which the mask differs."""
        extents: dict[Dim, int | None] = {dim: None if dim == x.feature_dim else 1 for dim in x.dims}
        if isinstance(self.noise_shape, tuple):
            if len(self.noise_shape) != len(x.dims):
                raise Error(f"option 'dropout_noise_shape' needs one entry for each axis of {x}")
            extents = dict(zip(x.dims, self.noise_shape, strict=True))
        elif self.noise_shape:
            for axes, extent in sorted(self.noise_shape.items(), key=lambda item: item[0] != "*"):
                with in_option("dropout_noise_shape"):
                    extents |= dict.fromkeys(find_axes(x, axes), extent)
        for dim, extent in extents.items():
            if extent not in (None, 1, dim.dimension):
                raise Error(f"option 'dropout_noise_shape' gives {extent} for the axis {dim}. Use 1, or None for all.")
        return [dim for dim, extent in extents.items() if extent != 1]

    def infer(self, ctx: InferContext, x: Data) -> Data:
        with in_option("dropout"):
            need_float(x)
        self._varying(x)
        return x

    def is_identity(self) -> bool:
        return not self.on_forward

    def is_random(self, *, training: bool) -> bool:
        return training or self.on_forward

    def reads_along(self, x: Data) -> Collection[Dim]:
        varying = self._varying(x)
        return [dim for dim in dynamic_dims(x) if (dim in varying) != (batch_dim in varying)]

    def build(self, ctx: BuildContext, x: Value) -> Value:
        if not (ctx.training or self.on_forward):
            return x
        varying = self._varying(x.data)
        full = ctx.layout.shape(x.dims, x.packed)
        shape = tf.convert_to_tensor(
            [n if dim in varying else 1 for dim, n in zip(x.dims, full, strict=True)], tf.int32
        )
        factors = dropout_factors(ctx.layout.target, shape, self.rate, ctx.seed("dropout"), x.tensor.dtype)
        return x.like(x.tensor * factors, fill=0 if x.fill == 0 else None)
