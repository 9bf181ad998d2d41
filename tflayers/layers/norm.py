"""Normalisation. Statistics count real frames only."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_subset, one_of, own_axes
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import AlongFeatures, Builtin, LayerRef, idle_if
from tflayers.layers.core.properties import FoldContext
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value, as_rows, without
from tflayers.layers.kernels.layer_norm import layer_norm
from tflayers.layers.linear import given_weights, weights_of
from tflayers.lazy import tf
from tflayers.options import NonNegative, Share, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axes
from tflayers.tensor.data import batch_parts, spell


def moments(layout: SequenceLayout, x: Value, dims: Sequence[Dim]) -> tuple[tf.Tensor, tf.Tensor]:
    """Mean and variance over the real positions along `dims`, which keep a size of 1."""
    axes = [x.axis(dim) for dim in dims]
    if not any(dim.is_dynamic() for dim in dims):
        mean = tf.reduce_mean(x.tensor, axes, keepdims=True)
        return mean, tf.reduce_mean(tf.math.squared_difference(x.tensor, tf.stop_gradient(mean)), axes, keepdims=True)
    x, real = layout.masked(x), tf.cast(layout.real(x), x.tensor.dtype)
    count = tf.reduce_sum(real, axes, keepdims=True) * math.prod(dim.dimension or 1 for dim in dims)
    share = 1 / tf.maximum(count, 1)
    mean = tf.reduce_sum(x.tensor, axes, keepdims=True) * share
    squares = tf.math.squared_difference(x.tensor, tf.stop_gradient(mean)) * real
    return mean, tf.reduce_sum(squares, axes, keepdims=True) * share


def _centred_in_time(layout: SequenceLayout, x: Value) -> tuple[tf.Tensor, tf.Tensor]:
    """(batch, time, features) less its mean, and its variance. ONNX Runtime is slow to sum over a middle axis."""
    x, real = layout.masked(x), tf.cast(layout.frames(x.dims[1], False).real, x.tensor.dtype)[:, None, :]
    shares = real / tf.maximum(tf.reduce_sum(real, -1, keepdims=True), 1)
    centred = x.tensor - tf.matmul(shares, x.tensor)
    return centred, tf.matmul(shares, centred * centred)


def batch_moments(ctx: BuildContext, x: Value, dims: Sequence[Dim]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """`moments` over the batches of all replicas, and whether those have any real position.

    `dims` hold the batch and every dynamic dim.
    """
    if ctx.trace.replica is None:
        return *moments(ctx.layout, x, dims), tf.reduce_any(ctx.layout.real(x))
    axes, summed = [x.axis(dim) for dim in dims], ctx.trace.summed_over_replicas
    kept = [1 if dim in dims else dim.dimension for dim in x.dims]
    x, real = ctx.layout.masked(x), tf.cast(ctx.layout.real(x), x.tensor.dtype)
    sums = [tf.reduce_sum(one, axes) for one in (x.tensor, tf.broadcast_to(real, tf.shape(x.tensor)))]
    total, count = tf.unstack(summed(tf.reshape(tf.stack(sums), [2, *kept])))
    share = 1 / tf.maximum(tf.stop_gradient(count), 1)
    squares = tf.math.squared_difference(x.tensor, tf.stop_gradient(total * share)) * real
    return total * share, summed(tf.reshape(tf.reduce_sum(squares, axes), kept)) * share, tf.reduce_any(count > 0)


class NormLayer(Builtin, name="norm"):
    """Normalises each sequence to mean 0 and variance 1 over some axes. Parameters: `scale`, `bias`."""

    stream_obstacle = "its statistics are those of the whole sequence. Use layer_norm or batch_norm."
    keeps_feature_axis = True

    axes: Axes | None = option("The axes to compute the mean and variance over.", default=None)
    axis: Axes | None = option("The same as `axes`.", default=None)
    param_shape: Axes = option("The static axes that the parameters have.", default="F")
    scale: bool | LayerRef = option("Whether to multiply by `scale`, or a layer to multiply by.", default=True)
    bias: bool | LayerRef = option("Whether to add `bias`, or a layer to add.", default=True)
    epsilon: NonNegative = option("Added to the variance.", default=1e-6)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        self.reads_along(x)
        for name, given in self._layers().items():
            need_float32(ctx.input(given))
            need_subset(ctx.input(given), x, name)
        if True in (self.scale, self.bias):
            dims = own_axes(x, self.param_shape)
            if not all(dim.is_static() for dim in dims):
                raise Error(f"option 'param_shape' must name static axes, not {spell(dims)}")
            for name, wanted, init in (("scale", self.scale, 1), ("bias", self.bias, 0)):
                if wanted is True:
                    ctx.param(name, [dim.dimension or 0 for dim in dims], init)
        return x

    def reads_along(self, x: Data) -> Sequence[Dim]:
        return own_axes(x, one_of(axes=self.axes, axis=self.axis))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dims = own_axes(x.data, self.param_shape) if True in (self.scale, self.bias) else ()
        given = {name: ctx.matched(ctx.input(ref), x.data) for name, ref in self._layers().items()}
        return _normalised(ctx, x, self.reads_along(x.data), self.epsilon, _own_params(ctx, dims) | given)

    def idle_options(self) -> dict[str, str]:
        return idle_if(True not in (self.scale, self.bias), "without parameters", "param_shape")

    def _layers(self) -> dict[str, LayerRef]:
        return {name: ref for name, ref in (("scale", self.scale), ("bias", self.bias)) if isinstance(ref, LayerRef)}


class LayerNormLayer(AlongFeatures, name="layer_norm"):
    """Normalises each frame over its features. Parameters: `scale`, `bias`."""

    out_dim_selects_features = True
    keeps_feature_axis = True

    epsilon: NonNegative = option("Added to the variance.", default=1e-6)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        ctx.param("scale", [feature_of(x)[1]], 1)
        ctx.param("bias", [feature_of(x)[1]], 0)
        return x

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dims = self.reads_along(x.data)
        return _normalised(ctx, x, dims, self.epsilon, _own_params(ctx, dims))


class RmsNormLayer(Builtin, name="rms_norm"):
    """Divides each frame by the root mean square of its features. Parameter: `scale`."""

    epsilon: NonNegative = option("Added to the mean square.", default=1e-6)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        ctx.param("scale", [feature_of(x)[1]], 1)
        return x

    def reads_along(self, x: Data) -> Sequence[Dim]:
        return [feature_of(x)[0]]

    def build(self, ctx: BuildContext, x: Value) -> Value:
        x = x.ending_in(feature_of(x.data)[0])
        x = x if self.epsilon else ctx.guarded(x, 1)
        factor = tf.math.rsqrt(tf.reduce_mean(tf.square(x.tensor), -1, keepdims=True) + self.epsilon)
        return x.like(x.tensor * factor * ctx.param("scale"))


def _own_params(ctx: BuildContext, dims: Sequence[Dim]) -> dict[str, Value]:
    return {name: Value(ctx.param(name), Data(name, dims), tuple(dims)) for name in ctx.param_names}


def _normalised(ctx: BuildContext, x: Value, dims: Sequence[Dim], epsilon: float, affine: dict[str, Value]) -> Value:
    is_usual = [tuple(dims), *(one.dims for one in affine.values())] == [x.dims[-1:]] * 3
    if is_usual and epsilon and (size := dims[0].dimension) and ctx.layout.target.uses("layer_norm_kernel"):
        scale, bias = affine["scale"].tensor, affine["bias"].tensor
        rows = layer_norm(as_rows(x.tensor, size), scale, bias, epsilon, gradient=ctx.trace.differentiating)
        return x.like(ctx.layout.reshaped(rows, x.dims, x.packed))
    is_in_time = len(x.dims) == 3 and x.dims[:2] == (batch_dim, *dims) and x.dims[2].is_static()
    # This form also holds fewer copies of `x`. A GPU's matrix products are too rough for it.
    is_lean = ctx.layout.target.converted or (ctx.layout.target.processor == "cpu" and not ctx.trace.differentiating)
    if is_lean and is_in_time and dims[0].is_dynamic() and epsilon and not x.packed:
        centred, variance = _centred_in_time(ctx.layout, x)
        factor = tf.math.rsqrt(variance + epsilon)
        tensor = centred * (factor * affine["scale"].spread_over(x.dims) if "scale" in affine else factor)
        return x.like(tensor + affine["bias"].spread_over(x.dims) if "bias" in affine else tensor)
    x = x if epsilon else ctx.guarded(x)
    mean, variance = moments(ctx.layout, x, dims)
    y = x.like((x.tensor - mean) * tf.math.rsqrt(variance + epsilon))
    tensor = (y if epsilon else ctx.guarded(y)).tensor
    tensor = tensor * affine["scale"].spread_over(x.dims) if "scale" in affine else tensor
    return x.like(tensor + affine["bias"].spread_over(x.dims) if "bias" in affine else tensor)


class BatchNormLayer(Builtin, name="batch_norm"):
    """Batch normalisation of each feature, which ignores the padding.

    Training uses the batch's statistics and updates the running statistics. Inference uses the running statistics. The
    parameters `gamma`, `beta`, `mean` and `variance` are under `batch_norm/`.
    """

    out_dim_selects_features = True
    input_format = "own"

    epsilon: NonNegative = option("Added to the variance.", default=1e-3)
    momentum: Share | None = option(
        "The new batch's weight in the running statistics, as in PyTorch (Keras's momentum is 1 minus this). By "
        "default 0.1, or 0.99 below behavior_version 12.",
        default=None,
        recorded=False,
    )
    update_sample_only_in_training: bool = option(
        "No effect: only training updates the statistics.", default=True, recorded=False
    )
    delay_sample_update: bool | None = option(
        "Whether `use_sample` reads the running statistics from before this step's update. On by default from "
        "behavior_version 12.",
        default=None,
        recorded=False,
    )
    param_version: Literal[0, 1, 2] | None = option(
        "Selects the parameters' names and shapes in a checkpoint. By default 2, or 0 below behavior_version 12.",
        default=None,
        recorded=False,
    )
    use_shift: bool = option("Whether to add `beta`.", default=True)
    use_std: bool = option("Whether to multiply by `gamma`.", default=True)
    use_sample: Share = option(
        "In training, mixes the running statistics into the batch's with this weight.", default=0.0
    )
    force_sample: bool = option("Applies `use_sample` outside training too.", default=False)
    gamma_init: Initializer = option("The initializer of `gamma`.", default=1.0)
    beta_init: Initializer = option("The initializer of `beta`.", default=0.0)
    mean: LayerRef | None = option(
        "A layer whose output is used as the running mean. `<layer>/mean` is then the updated mean, to store with "
        "`assign`.",
        default=None,
    )
    variance: LayerRef | None = option("As `mean`, for the running variance.", default=None)
    gamma: LayerRef | None = option("A layer whose output replaces this parameter.", default=None)
    beta: LayerRef | None = option("A layer whose output replaces this parameter.", default=None)
    axes: Axes | None = option(
        "Only checked: it must name the feature axis, or all other axes.", default=None, recorded=False
    )
    masked_time: bool = option("No effect: padding never counts.", default=True, recorded=False)
    fused: bool = option("No effect: the compiler chooses the ops.", default=True, recorded=False)
    fused_bn: bool = option("No effect: the compiler chooses the ops.", default=True, recorded=False)

    def idle_options(self) -> dict[str, str]:
        idle = idle_if(self.gamma or not self.use_std, "without the parameter 'gamma'", "gamma_init")
        return idle | idle_if(self.beta or not self.use_shift, "without the parameter 'beta'", "beta_init")

    def _version(self, behavior_version: int) -> int:
        return (2 if behavior_version >= 12 else 0) if self.param_version is None else self.param_version

    def _is_fixed(self, behavior_version: int) -> bool:
        """Whether, outside training, it uses the stored statistics alone."""
        return not self._shares(behavior_version, training=False)[1]

    def scale_and_shift(self, ctx: FoldContext) -> tuple[Any, Any] | None:
        if ctx.out.feature_dim != ctx.feature or not self._is_fixed(ctx.behavior_version):
            return None
        own = {name.rpartition("/")[2].rpartition("_")[2]: np.ravel(array) for name, array in ctx.params.items()}
        own |= {name: ctx.input(ref) for name in ("mean", "variance", "gamma", "beta") if (ref := vars(self)[name])}
        if any(array is None for array in own.values()):
            return None
        scale = own.get("gamma", 1) / np.sqrt(own["variance"] + self.epsilon)
        return scale, own.get("beta", 0) - own["mean"] * scale

    def _prefix(self, path: str, behavior_version: int) -> str:
        name = path.rpartition("/")[2]
        return "batch_norm/" + (f"{name}_{name}_output_", "", "v2_")[self._version(behavior_version)]

    def stored_name(self, name: str, layer_name: str, *, has_name_scope: bool) -> str:
        _, of_version_0, kind = name.rpartition("_output_")
        return f"batch_norm/{layer_name}_{layer_name}_output_{kind}" if of_version_0 else name

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        (feature, size), own = feature_of(x), without(x.dims, *batch_parts(x))
        if self.axes is not None:
            named = set(find_axes(x, self.axes)) - {batch_dim}
            if named not in ({feature}, set(without(own, batch_dim, feature))):
                raise Error(f"option 'axes': statistics for each feature of {x} are the only kind. Use a norm layer.")
        flat = self._version(ctx.behavior_version) == 2
        shape = [size] if flat else [size if dim == feature else 1 for dim in own]
        prefix = self._prefix(ctx.path, ctx.behavior_version)
        starts = {"mean": 0, "variance": 1, "gamma": self.gamma_init, "beta": self.beta_init}
        used = {"gamma": self.use_std, "beta": self.use_shift}
        for name, start in starts.items():
            if (given := vars(self)[name]) is not None:
                if not used.get(name, True):
                    raise Error(f"option {name!r} has no effect without 'use_std' or 'use_shift'. Remove it.")
                given_weights(ctx, given, None, (size,), name)
                if name not in used:
                    ctx.sub_output(name, ctx.input(given))
            elif used.get(name, True):
                ctx.param(prefix + name, shape, start, statistic=name not in used)
        return x

    def _shares(self, behavior_version: int, *, training: bool) -> tuple[float, float, bool]:
        """The momentum, the weight of the batch's own statistics, and whether the rest are the updated running ones."""
        new_defaults = behavior_version >= 12
        momentum = (0.1 if new_defaults else 0.99) if self.momentum is None else self.momentum
        delayed = new_defaults if self.delay_sample_update is None else self.delay_sample_update
        running_weight = self.use_sample if training or self.force_sample else 1.0
        return momentum, 1 - running_weight, training and not delayed

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if self._is_fixed(ctx.behavior_version):
            return Reach(constant_parts=True)
        return Reach.everything(
            "it uses the whole sequence's statistics besides the stored ones. Remove 'force_sample'."
        )

    def build(self, ctx: BuildContext, x: Value) -> Value:
        prefix = self._prefix(ctx.path, ctx.behavior_version)
        training = ctx.training and not ctx.is_frozen(weights_of(ctx, self.mean, None, prefix + "mean"))
        momentum, own_weight, updated_first = self._shares(ctx.behavior_version, training=training)
        feature, size = feature_of(x.data)
        x = (ctx.layout.padded(x) if own_weight and not training else x).ending_in(feature)

        def stored(name: str) -> tf.Tensor:
            return tf.reshape(weights_of(ctx, vars(self)[name], None, prefix + name), [size])

        mean, variance = stored("mean"), stored("variance")
        later = {"mean": mean, "variance": variance}
        if own_weight or training:
            if training:
                *own, any_real = batch_moments(ctx, x, without(x.dims, feature))
                step = momentum * tf.cast(any_real, tf.float32)
                for (name, old), new in zip(dict(later).items(), own, strict=True):
                    later[name] = old + step * (tf.stop_gradient(tf.reshape(new, [size])) - old)
            else:  # "the batch" is each sequence by itself
                own = list(moments(ctx.layout, x, without(x.dims, feature, batch_dim)))
            mean, variance = later.values() if updated_first else (mean, variance)
            mean = own_weight * own[0] + (1 - own_weight) * mean
            variance = own_weight * own[1] + (1 - own_weight) * variance
        for name, value in later.items():
            if (given := vars(self)[name]) is not None:
                ctx.sub_values[name] = ctx.input(given).like(value)
            elif training:
                ctx.update_param(prefix + name, tf.reshape(value, ctx.param(prefix + name).shape))
        factor = tf.math.rsqrt(variance + self.epsilon)
        factor = factor * stored("gamma") if self.use_std else factor
        shift = stored("beta") - mean * factor if self.use_shift else -mean * factor
        return x.like(x.tensor * factor + shift)
