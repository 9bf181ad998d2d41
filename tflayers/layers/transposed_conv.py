"""Transposed convolution."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tflayers.errors import Error
from tflayers.layers.conv import Filtering, PerAxis, Sizes, channels_of, in_order
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, per_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import LayerRef, idle_if
from tflayers.layers.core.properties import FoldableWeights
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import SequenceLayout, nonempty
from tflayers.layers.core.value import Value, sizes, swapped
from tflayers.layers.kernels.sliding_window import over_spatial
from tflayers.layers.linear import given_weights, weights_of
from tflayers.lazy import tf
from tflayers.options import Count, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.dim import alias, leaves, plain


@dataclass(frozen=True)
class Stretch:
    """One spatial axis: frame t adds the filter at t * stride, and the output starts `crop` frames into that."""

    dim: Dim
    size: int
    stride: int
    crop: int
    extra: int  # the output's frames beyond T * stride
    out_dim: Dim
    options: tuple[str, int, int | None]  # the padding, `remove_padding` and `output_padding` that give those
    fitted: bool = False  # whether `out_dim` is the user's, with lengths of its own

    @property
    def overhang(self) -> int:
        return max(self.size - self.stride, 0)

    @property
    def can_fit(self) -> bool:
        """Whether the options leave the output's length open: a strided conv gives T frames for several lengths."""
        return self.options[1:] == (0, None)

    @property
    def undone(self) -> Dim:
        """What the conv that this one transposes makes of `out_dim`."""
        return (self.out_dim - (self.size - 1 if self.options[0] == "valid" else 0)).ceildiv_right(self.stride)

    def crop_for(self, length: Any, out_length: Any, maximum: Callable[[Any, int], Any]) -> Any:
        """The conv's padding on the left. With "same", it depends on the length that the conv reads."""
        if not self.fitted or self.options[0] != "same":
            return self.crop
        return maximum((length - 1) * self.stride + self.size - out_length, 0) // 2


def make_stretches(
    dims: Sequence[Dim],
    filter_size: tuple[int, ...],
    strides: PerAxis | None,
    padding: str,
    remove_padding: int | tuple[int, ...],
    output_padding: int | tuple[int | None, ...] | None,
) -> list[Stretch]:
    steps = per_axis(strides or filter_size, len(dims), "strides")
    removed = per_axis(remove_padding, len(dims), "remove_padding")
    extras: Sequence[int | None] = per_axis(output_padding, len(dims), "output_padding")
    result = []
    for dim, size, stride, remove, extra in zip(dims, filter_size, steps, removed, extras, strict=True):
        if extra is None:
            beyond = max(size - stride, 0) if padding == "valid" else 0
        else:
            beyond = size - stride + extra - (0 if padding == "valid" else size // 2 * 2)
        crop = (size - 1) // 2 if padding == "centered" else max(size - stride - beyond, 0) // 2
        out_dim = dim * stride + (beyond - 2 * remove)
        result.append(Stretch(dim, size, stride, crop + remove, beyond - 2 * remove, out_dim, (padding, remove, extra)))
        if out_dim.dimension == 0:
            raise Error(
                f"nothing is left of the axis of size {dim} after 'remove_padding' and 'output_padding'. "
                "Lower the first, or raise the second."
            )
    return result


class TransposedConvLayer(Filtering, name="transposed_conv"):
    """Transposed convolution over 1 to 3 axes, which upsamples.

    Parameters: `bias`, and `W_native_transposed_conv` of shape (*filter_size, n_out, input features), where a 1D
    filter's size is followed by a 1. If `out_spatial_dims` names a Dim whose lengths are already known, the output gets
    those lengths. So the layer can restore the exact length from before a strided conv or pool.
    """

    filter_size: Sizes = option("The kernel size on each spatial axis.")
    strides: PerAxis | None = option("The upsampling factor. By default `filter_size`.", default=None)
    padding: Literal["same", "centered", "valid"] = option(
        '"same" and "centered" give T * stride frames, and transpose a conv with that padding. "valid" also keeps '
        "the frames by which the filter overhangs.",
        default="same",
    )
    remove_padding: Count | tuple[Count, ...] = option("Frames to cut from both ends of the output.", default=0)
    output_padding: Count | tuple[Count | None, ...] | None = option(
        'Sets the output length to (T - 1) * stride + size + output_padding. With "same", 2 * (size // 2) is '
        "subtracted.",
        default=None,
    )
    with_bias: bool = option("Whether to add `bias`.", default=True)

    filter: LayerRef | None = option("A layer whose output replaces the parameter.", default=None)
    filter_axes: tuple[Dim, ...] | None = option(
        "The Dims of `filter`, in the order: spatial axes, output features, input features.", default=None
    )

    def idle_options(self) -> dict[str, str]:
        return self.idle_for(self.filter, "filter", self.with_bias) | idle_if(
            not self.filter, "without 'filter'", "filter_perm"
        )

    def foldable_weights(self) -> FoldableWeights | None:
        return (
            None
            if self.filter_perm
            else FoldableWeights("W_native_transposed_conv", "bias", "filter", -2, max(len(self.filter_size), 2) + 2)
        )

    @property
    def _own_dims(self) -> tuple[Dim, ...]:
        return (self.out_spatial_dims,) if isinstance(self.out_spatial_dims, Dim) else self.out_spatial_dims or ()

    def _stretches(self, x: Data, known: Collection[Dim]) -> list[Stretch]:
        """Those of `out_spatial_dims` that are `known` have their lengths already."""
        dims = self.spatial_dims(x, len(self.filter_size), "filter_size")
        stretches = make_stretches(
            dims, self.filter_size, self.strides, self.padding, self.remove_padding, self.output_padding
        )
        for axis, (one, own) in enumerate(zip(stretches, self._own_dims, strict=False)):
            if own in known and one.can_fit and own.is_static() == one.dim.is_static():
                stretches[axis] = replace(one, out_dim=own, fitted=plain(own) != plain(one.out_dim))
        return stretches

    def infer(self, ctx: InferContext, x: Data) -> Data:
        stretches = self._stretches(x, [dim for dim in self._own_dims if ctx.known_dims.keys() >= set(leaves(dim))])
        _, inputs = channels_of(x, [stretch.dim for stretch in stretches])
        for stretch in stretches:
            if stretch.fitted and stretch.dim.dimension != stretch.undone.dimension:
                raise Error(
                    f"option 'out_spatial_dims': this conv makes {stretch.undone} frames of {stretch.out_dim!r}, but "
                    f"the source has {stretch.dim}. Give the axis a new Dim."
                )
            ctx.keep_apart(stretch.dim, -(-stretch.overhang // stretch.stride))
        out = self.slid(ctx, x, {stretch.dim: stretch.out_dim for stretch in stretches}, ctx.out_feature())
        outputs = feature_of(out)[1]
        window = self.filter_size if len(self.filter_size) > 1 else (*self.filter_size, 1)
        if self.filter is None:
            ctx.param("W_native_transposed_conv", (*window, outputs, inputs), self.forward_weights_init)
        else:
            given_weights(
                ctx,
                self.filter,
                self.filter_order(ctx.input(self.filter), self.filter_axes),
                (*self.filter_size, outputs, inputs),
                "filter",
            )
        self.declare_bias(ctx, "bias", outputs, wanted=self.with_bias)
        return out

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        for one in self._stretches(x, ctx.out.dims):
            if one.dim == ctx.time and one.fitted:
                return Reach.everything("its frames depend on the length of 'out_spatial_dims'. Remove that option.")
            if one.dim == ctx.time:
                return Reach(before=one.size - 1 - one.crop, after=one.crop, factor=one.stride, extra=one.extra)
        return Reach()

    def build(self, ctx: BuildContext, x: Value) -> Value:
        stretches = {stretch.dim: stretch for stretch in self._stretches(x.data, ctx.out.dims)}
        for one in stretches.values():
            if one.fitted and one.dim.is_dynamic():
                undone = f"this conv of the Dim {one.out_dim.name!r}"
                ctx.require_same_lengths(one.dim, one.undone, "the source", undone, "Give the axis a new Dim.")
        channels, out_channels = feature_of(x.data)[0], feature_of(ctx.out)[0]
        kernel = weights_of(
            ctx,
            self.filter,
            self.filter_order(ctx.input(self.filter).data, self.filter_axes) if self.filter else None,
            "W_native_transposed_conv",
        )
        kernel = tf.squeeze(kernel, [1]) if len(stretches) == 1 and self.filter is None else kernel
        if max(self.filter_size) == 1 and max(strides := [one.stride for one in stretches.values()]) > 1:
            # With strides, oneDNN gets the gradient of a filter of one place wrong. So it gets a second, of zeros.
            widened = strides.index(max(strides))
            kernel = tf.pad(kernel, [(0, int(axis == widened)) for axis in range(len(strides) + 2)])

        def op(tensor: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
            for axis in range(1, len(dims) + 1):
                tensor = nonempty(tensor, axis)
            rows, *widths, _ = sizes(tensor)
            ordered = [stretches[dim] for dim in dims]
            full = [width * one.stride + one.overhang for width, one in zip(widths, ordered, strict=True)]
            weights = in_order(kernel, [list(stretches).index(dim) for dim in dims])
            shape = [rows, *full, out_channels.dimension]
            y = tf.nn.conv_transpose(tensor, weights, shape, [one.stride for one in ordered], "VALID")
            return tf.ensure_shape(y, [size if isinstance(size, int) else None for size in shape])

        y = over_spatial(ctx.layout, ctx.layout.masked(ctx.layout.packed(x)), list(stretches), channels, op)
        names = {channels: out_channels}
        for stretch in stretches.values():
            # One axis may become the Dim that another still is, so it goes by a stand-in until all are cut.
            taken = stretch.out_dim != stretch.dim and stretch.out_dim in y.dims
            new = alias(stretch.out_dim, ctx.path) if taken else stretch.out_dim
            y = _cropped(ctx.layout, y, replace(stretch, out_dim=new))
            names[new] = stretch.out_dim
        y = y.like(y.tensor, [names.get(dim, dim) for dim in y.dims]).ending_in(out_channels)
        return y if (bias := self.bias_tensor(ctx, "bias")) is None else y.like(y.tensor + bias)


def _cropped(layout: SequenceLayout, y: Value, stretch: Stretch) -> Value:
    """Cuts each sequence's own output from the full one."""
    dim, out_dim = stretch.dim, stretch.out_dim
    if out_dim.dimension is not None:
        crop = stretch.crop_for(dim.dimension, out_dim.dimension, max)
        end = crop + out_dim.dimension
        tensor = nonempty(y.tensor, y.axis(dim), end)[(*[slice(None)] * y.axis(dim), slice(crop, end))]
        shape = [out_dim.dimension if other == dim else n for other, n in zip(y.dims, tensor.shape, strict=True)]
        return y.like(tf.ensure_shape(tensor, shape), swapped(y.dims, dim, out_dim))
    y = y.starting_with(batch_dim, dim)
    source, to = layout.frames(dim, y.packed), layout.frames(out_dim, y.packed)
    row = source.starts // source.columns if y.packed else tf.range(layout.batch_size)
    start = row * sizes(y.tensor)[1] + (source.starts - row * source.columns) * stretch.stride
    length = layout.lengths(dim) * stretch.stride + stretch.overhang
    crop = stretch.crop_for(layout.lengths(dim), layout.lengths(out_dim), tf.maximum)
    index = tf.where(to.real, to.position + (crop if isinstance(crop, int) else to.spread(crop)), -1)
    return y.like(layout.take(y.tensor, to.spread(start), to.spread(length), index, 0), swapped(y.dims, dim, out_dim))
