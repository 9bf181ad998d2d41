"""Convolution, and the options that it shares with pooling and its transpose."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, own_axes, per_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import Builtin, LayerRef, idle_if
from tflayers.layers.core.properties import FoldableWeights
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, without
from tflayers.layers.kernels.convolution import convolve, convolve_at_once, takes_same_padding
from tflayers.layers.kernels.sliding_window import PaddingName, Window, slide
from tflayers.layers.linear import Weighted, given_weights, weights_of
from tflayers.lazy import tf
from tflayers.options import Count, Limit, Mismatch, Parsed, PositiveInt, option
from tflayers.tensor import Data, Dim
from tflayers.tensor.axes import Axes, permuted
from tflayers.tensor.data import batch_first, spell
from tflayers.tensor.dim import owned_dim

_ZEROS = Initializer.parse(0.0)
_WIDE_GAP = 4  # frames; fewer cost less than moving the sequences apart and back


class Extent(int, Parsed):
    """A window's size, which a static Dim may give."""

    expected = "a whole number from 1"

    @classmethod
    def parse(cls, value: Any) -> Any:
        size = value.dimension if isinstance(value, Dim) else value
        if not isinstance(size, numbers.Integral) or isinstance(size, bool) or not 1 <= int(size) <= 2**30:
            raise Mismatch
        return int(size)


Sizes: TypeAlias = Annotated[
    tuple[Extent, ...], Limit("a list of 1 to 3 whole numbers from 1", lambda sizes: 1 <= len(sizes) <= 3)
]
PerAxis: TypeAlias = PositiveInt | tuple[PositiveInt, ...]
Padding: TypeAlias = PaddingName | Count | tuple[Count, ...]


class Spatial(Builtin):
    """A layer that slides over spatial axes."""

    input_format = "own"

    in_spatial_dims: Axes | None = option(
        "The axes to slide over. By default all but batch and features, in their order.", default=None
    )
    out_spatial_dims: Dim | tuple[Dim, ...] | None = option("Your own Dims for the output's axes.", default=None)
    use_time_mask: bool = option("No effect: padding is always masked.", default=True, recorded=False)

    def spatial_dims(self, x: Data, count: int, size_option: str) -> tuple[Dim, ...]:
        with in_option("in_spatial_dims"):
            dims = own_axes(x, "spatial" if self.in_spatial_dims is None else self.in_spatial_dims)
        if len(dims) != count:
            fix = "Name them in 'in_spatial_dims'." if len(dims) > count else "Make another with split_dims."
            where = f"{x.name!r} {x} has"
            if self.in_spatial_dims is not None:
                where, fix = "'in_spatial_dims' names", f"Name one for each size, out of {x}."
            raise Error(f"{size_option!r} is for {count} spatial axes, but {where} {len(dims)}: {spell(dims)}. {fix}")
        return dims

    def slid(self, ctx: InferContext, x: Data, new_dims: dict[Dim, Dim], feature: Dim | None) -> Data:
        """The output's template: other axes first, then the spatial ones, then the features."""
        ctx.rename(list(new_dims.values()), self.out_spatial_dims, "out_spatial_dims")
        dims = [*without(x.dims, *new_dims, x.feature_dim), *new_dims.values(), *([feature] if feature else [])]
        return x.with_dims(batch_first(dims), feature_dim=feature, time_dim=x.time_dim and new_dims.get(x.time_dim))


def make_windows(
    dims: Sequence[Dim], size: Sequence[int], strides: PerAxis, dilation_rate: PerAxis, padding: Padding
) -> list[Window]:
    paddings: Sequence[PaddingName | int] = per_axis(padding, len(dims), "padding")
    steps, rates = per_axis(strides, len(dims), "strides"), per_axis(dilation_rate, len(dims), "dilation_rate")
    return [Window(*values) for values in zip(dims, size, steps, rates, paddings, strict=True)]


def declare_windows(
    ctx: InferContext, windows: Sequence[Window], size_option: str, *, light: bool = False
) -> dict[Dim, Dim]:
    """A `light` layer moves the sequences apart for itself, so that the others need not work on its gaps."""
    for window in windows:
        window.check(size_option)
        if not (light and window.keeps_dim and window.gap >= _WIDE_GAP):
            ctx.keep_apart(window.out_dim, window.gap)
    return {window.dim: window.out_dim for window in windows}


def reach_of(windows: Sequence[Window], time: Dim) -> Reach:
    return next((window.reach() for window in windows if window.dim == time), Reach())


def channels_of(x: Data, spatial: Sequence[Dim]) -> tuple[Dim, int]:
    need_float32(x)
    feature, size = feature_of(x)
    if feature in spatial:
        raise Error(f"the feature axis of {x.name!r} {x} cannot be spatial too. Add one with split_dims, dims (-1, 1).")
    return feature, size


class Filtering(Spatial, Weighted):
    """A conv or its transpose."""

    filter_perm: Mapping[Axes, Axes] | None = option(
        "Instead of `filter_axes`: reorders the axes of `filter`, as the `perm` of `transpose` does.", default=None
    )

    def filter_order(self, x: Data, axes: Sequence[Dim] | None) -> Sequence[Dim] | None:
        """The axes of the layer `filter` in the parameter's order. `axes` is the option `filter_axes`."""
        with in_option("filter_perm"):
            if self.filter_perm and axes is not None:
                raise Error("'filter_axes' is given too. Remove one of them.")
            return permuted(x, self.filter_perm) if self.filter_perm else axes


class ConvLayer(Filtering, name="conv"):
    """Convolution over 1 to 3 axes, with `n_out` filters.

    Parameters: `W` of shape (*filter_size, input features / groups, n_out), and `bias`.
    """

    filter_size: Sizes = option("The kernel size on each spatial axis.")
    padding: Padding = option("See [Padding](networks.md#padding).")
    strides: PerAxis = option("The step between windows.", default=1)
    dilation_rate: PerAxis = option("The dilation: the spacing of a window's elements.", default=1)
    groups: PositiveInt = option(
        "Splits the features into this many groups, each convolved separately. One group for each feature is a "
        "depthwise convolution.",
        default=1,
    )
    with_bias: bool | None = option("Whether to add `bias`. On by default from behavior_version 10.", default=None)
    filter: LayerRef | None = option("A layer whose output is used as `W`.", default=None)
    filter_axes: tuple[Dim, ...] | None = option(
        "The Dims of `filter`, in the order: spatial axes, input features, output features.", default=None
    )
    input_expand_dims: Annotated[int, Limit("0, 1, 2 or 3", lambda n: 0 <= n <= 3)] = option(
        "Adds that many spatial axes of size 1 to the input.", default=0
    )
    input_add_feature_dim: bool = option(
        "Treats the feature axis as a spatial axis and adds one channel, as for a 2D convolution on a spectrogram.",
        default=False,
    )
    input_split_feature_dim: PositiveInt | None = option(
        "Splits the feature axis into a spatial axis and this many channels.", default=None
    )
    pad_seq_len_to_power: float | None = option(
        "No effect: one graph serves all lengths.", default=None, recorded=False
    )
    auto_use_channel_first: bool = option("No effect: the compiler chooses the layout.", default=True, recorded=False)

    def _prepared(self, path: str, x: Data) -> Data:
        """The input after the `input_*` options, which all reshape it with the features last."""
        if not (self.input_expand_dims or self.input_add_feature_dim or self.input_split_feature_dim):
            return x
        if x.feature_dim is None and not self.input_add_feature_dim:
            raise Error(f"the source {x.name!r} {x} has no feature axis. Set 'input_add_feature_dim' to add one.")
        dims = [*without(x.dims, x.feature_dim)]
        dims += [owned_dim(1, path, f"expanded{i}") for i in range(self.input_expand_dims)]
        dims += [x.feature_dim] if x.feature_dim else []
        if pieces := self.input_split_feature_dim:
            if (size := feature_of(x)[1]) % pieces:
                raise Error(f"option 'input_split_feature_dim' is {pieces}, which does not divide the {size} features")
            dims[-1:] = owned_dim(size // pieces, path, "split"), owned_dim(pieces, path, "pieces")
        dims += [owned_dim(1, path, "channel")] if self.input_add_feature_dim else []
        return x.with_dims(dims, feature_dim=dims[-1])

    def _windows(self, x: Data) -> list[Window]:
        dims = self.spatial_dims(x, len(self.filter_size), "filter_size")
        return make_windows(dims, self.filter_size, self.strides, self.dilation_rate, self.padding)

    def idle_options(self) -> dict[str, str]:
        return self.idle_for(self.filter, "filter", self.with_bias) | idle_if(
            not self.filter, "without 'filter'", "filter_perm"
        )

    def foldable_weights(self) -> FoldableWeights | None:
        return None if self.filter_perm else FoldableWeights("W", "bias", "filter", -1)

    def _has_bias(self, behavior_version: int) -> bool:
        return behavior_version >= 10 if self.with_bias is None else self.with_bias

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        x = self._prepared(ctx.path, x)
        windows = self._windows(x)
        _, inputs = channels_of(x, [window.dim for window in windows])
        new_dims = declare_windows(ctx, windows, "filter_size", light=self.groups > 1)
        out = self.slid(ctx, x, new_dims, ctx.out_feature())
        outputs = feature_of(out)[1]
        if inputs % self.groups or outputs % self.groups:
            raise Error(f"option 'groups' is {self.groups}, which must divide the {inputs} inputs and n_out {outputs}")
        shape = (*self.filter_size, inputs // self.groups, outputs)
        if self.filter is None:
            ctx.param("W", shape, self.forward_weights_init)
        else:
            given_weights(
                ctx, self.filter, self.filter_order(ctx.input(self.filter), self.filter_axes), shape, "filter"
            )
        if self.with_bias is None and not (
            self.bias or self._has_bias(ctx.behavior_version) or self.bias_init == _ZEROS
        ):
            ctx.warn("the option 'bias_init' has no effect below behavior_version 10, unless 'with_bias' is True.")
        self.declare_bias(ctx, "bias", outputs, wanted=self._has_bias(ctx.behavior_version))
        return out

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return reach_of(self._windows(self._prepared(ctx.path, x)), ctx.time)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        if (data := self._prepared(ctx.path, x.data)) is not x.data:
            x = x.ending_in(x.data.feature_dim) if x.data.feature_dim else x
            kept = without(x.dims, x.data.feature_dim)
            dims = (*kept, *without(data.dims, *kept))
            x = Value(ctx.layout.reshaped(x.tensor, dims, x.packed), data, dims, x.packed, x.fill)
        windows = self._windows(data)
        order = self.filter_order(ctx.input(self.filter).data, self.filter_axes) if self.filter else None
        kernel = weights_of(ctx, self.filter, order, "W")
        bias = self.bias_tensor(ctx, "bias")
        target = ctx.layout.target
        tuned = ctx.trace.differentiating and target.uses("conv_gradients")
        own, tall = tuned and target.processor == "cpu", tuned and target.processor == "onednn"
        minimal = ctx.training and target.uses("winograd") and target.processor != "gpu"
        minimal &= ctx.trace.mixed_precision is None  # whose rounding errors it would magnify
        how = (
            convolve_at_once
            if target.converted
            else functools.partial(convolve, own_gradients=own, tall=tall, minimal=minimal)
        )

        def op(tensor: tf.Tensor, ordered: Sequence[Window], padding: str) -> tf.Tensor:
            weights = in_order(kernel, [windows.index(window) for window in ordered])
            if self.groups > 1:  # too little work for each value to pay for the casts
                return how(tensor, weights, bias, ordered, padding, self.groups)
            return ctx.heavy(lambda x, w, b: how(x, w, b, ordered, padding, 1), tensor, weights, bias)

        implicit = takes_same_padding(windows, kernel.shape[-2], self.groups)
        channels, out = data.feature_dim, ctx.out.feature_dim
        return slide(ctx.layout, x, windows, op, channels=channels, out_channels=out, fill=0, implicit_padding=implicit)


def in_order(kernel: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """Reorders a kernel's spatial axes, which is cheaper than reordering the frames."""
    return kernel if axes == sorted(axes) else tf.transpose(kernel, [*axes, len(axes), len(axes) + 1])
