"""Computing on some frames only, and spreading the results back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    axes_of_one_sequence,
    need_fits_dtype,
    need_int,
    need_subset,
    own_axis,
    with_batch,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerRef, State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, scalar, swapped, without
from tflayers.layers.kernels.gather import gather_along
from tflayers.layers.kernels.reshaping import merge_axes, product_of
from tflayers.lazy import tf
from tflayers.options import Offset, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import row_order, spell
from tflayers.tensor.dim import alias, leaves, owned_dim, plain


def _check_mask(mask: Data, dims: Sequence[Dim]) -> None:
    if mask.dtype != "bool" or set(map(plain, mask.dims)) - {batch_dim} != set(map(plain, dims)):
        raise Error(f"option 'mask': {mask.name!r} {mask} must be bool, with the axes {spell([batch_dim, *dims])}")


def _mask_over(ctx: BuildContext, mask: Value) -> tf.Tensor:
    """[batch, time], and false in the padding."""
    return ctx.layout.masked(ctx.layout.batched(mask)).starting_with(batch_dim).tensor


class Held(Builtin):
    """Inside a loop: the source where the mask is true, and otherwise what the layer gave last."""

    mask: LayerRef = option("A bool for each step.")
    initial: float | bool | LayerRef = option("What it gives before the mask was ever true.", default=0.0)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        _check_mask(ctx.input(self.mask), [])
        ctx.keeps_state(hoistable=False)
        return with_batch(x)

    def takes_strings(self) -> bool:
        return True

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        order = row_order(ctx.out)
        if isinstance(self.initial, LayerRef):
            first = ctx.aligned(ctx.layout.padded(ctx.input(self.initial)), ctx.out, order)
        else:
            first = scalar(self.initial, tf.as_dtype(x.dtype))
        return {"held": ctx.filled_out(first, order)}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        order = row_order(ctx.out)
        held = tf.where(ctx.input(self.mask).spread_over(order), x.spread_over(order), state["held"])
        return ctx.value(held, order), {"held": held}


class _Masked(Builtin):
    holds_source_in_loop = True

    mask: LayerRef = option("A bool for each frame, or inside a loop for each step.")

    def in_loop(self) -> Layer:
        return Held(mask=self.mask)


class MaskedComputationLayer(_Masked, name="masked_computation"):
    """Runs a layer only on the frames where the mask is true. The output has only those frames.

    Inside a loop, a step whose mask is false leaves the unit's state, the output and the sub-layers unchanged. Until
    the mask is first true, the output is this layer's `initial_output`, or else the unit's.
    """

    nested_layers = "masked unit"

    unit: Mapping[str, Any] = option(
        "The dict of the layer to run. It reads the source as `data`, and owns the parameters."
    )
    masked_from: str | None = option("Outside a loop: the source with its frames already selected.", default=None)
    in_spatial_dim: Axes | None = option("Outside a loop: the axis of the frames. By default time.", default=None)
    out_spatial_dim: Dim | None = option("Outside a loop: your own new Dim for the kept frames.", default=None)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class KeptFrames(Builtin):
    """What the compiler puts before the unit of a `masked_computation` outside a loop."""

    mask: LayerRef = option("Which frames to keep.")
    in_spatial_dim: Axes | None = option("The layer's option.", default=None)
    out_spatial_dim: Dim | None = option("The layer's option.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        with in_option("in_spatial_dim" if self.in_spatial_dim else "from"):
            time, mask = own_axis(x, self.in_spatial_dim or "T"), ctx.input(self.mask)
        _check_mask(mask, [time])
        kept = owned_dim(None, mask.name, "kept")  # by the mask's name, so that layers under one mask can be joined
        if (own := self.out_spatial_dim) is not None:
            if leaves(own) != [own] or own == time:
                raise Error(f"option 'out_spatial_dim': {own!r} has its lengths already. Give a new Dim(None).")
            kept = own
        ctx.declared.new_dims.append(kept)
        out = with_batch(x.replacing({time: kept}))
        return out.with_dims([kept, batch_dim, *without(out.dims, kept, batch_dim)], time_dim=kept)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return _selected(ctx, x, own_axis(x.data, self.in_spatial_dim or "T"), _mask_over(ctx, ctx.input(self.mask)))


def _selected(ctx: BuildContext, x: Value, dim: Dim, mask: tf.Tensor) -> Value:
    """The frames where `mask` [batch, dim] is true, on the layer's new dim."""
    (kept,) = ctx.new_dims
    seen = tf.cumsum(tf.cast(nonempty(mask, 1), tf.int32), 1)
    ctx.set_lengths(kept, seen[:, -1])
    wanted = ctx.filled_out(tf.range(ctx.layout.width(kept)), (batch_dim, kept))
    return gather_along(ctx.layout, x, dim, ctx.value(tf.searchsorted(seen, wanted, side="right"), (batch_dim, kept)))


class BooleanMaskLayer(Builtin, name="boolean_mask"):
    """Keeps the values where the mask is true, on one new axis. Each sequence keeps its own."""

    stream_obstacle = "its frame rate depends on the values. Use switch."

    mask: LayerRef = option("A bool layer with no other axes than `dims` and the batch.")
    dims: Axes = option("The axes that the new one replaces, in row-major order. The batch among them has no effect.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims, mask, kept = axes_of_one_sequence(x, self.dims), ctx.input(self.mask), ctx.new_dim(None, "kept")
        if mask.dtype != "bool":
            raise Error(f"option 'mask': {mask.name!r} {mask} must be bool. Use a compare layer.")
        need_subset(mask, Data(x.name, [batch_dim, *dims]), "mask")
        ctx.rename_to_out_dim(kept)
        return x.with_dims([batch_dim, kept, *without(x.dims, batch_dim, *dims)])

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dims = axes_of_one_sequence(x.data, self.dims)
        order, flat = (batch_dim, *dims), alias(product_of(dims), ctx.path)
        mask = ctx.filled_out(ctx.aligned(ctx.input(self.mask), Data("", order), order), order)
        x, flat_mask = (merge_axes(ctx.layout, one, dims, flat) for one in (x, ctx.value(mask, order)))
        return _selected(ctx, x, flat, _mask_over(ctx, flat_mask))


class RemoveLayer(Builtin, name="remove"):
    """Removes one label, such as a blank, from sequences of labels."""

    stream_obstacle = "its frame rate depends on the values. Use switch."

    symbol: Offset = option("The label to remove.")
    axis: Axes = option("The axis of the labels.", default="T")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_int(x, "from")
        need_fits_dtype(self.symbol, x, "symbol")
        dim, kept = own_axis(x, self.axis), ctx.new_dim(None, "kept")
        if without(x.dims, batch_dim, dim):
            raise Error(f"the source {x.name!r} {x} must hold one label for each frame. Use boolean_mask.")
        ctx.rename_to_out_dim(kept)
        return x.with_dims([batch_dim, kept])

    def build(self, ctx: BuildContext, x: Value) -> Value:
        mask = _mask_over(ctx, x.like(tf.not_equal(x.tensor, self.symbol)))
        return _selected(ctx, x, own_axis(x.data, self.axis), mask)


class KeptLabels(Builtin):
    """The same inside a loop, where the unit runs at every step: 0 replaces a skipped label, such as a blank."""

    mask: LayerRef = option("Which steps to keep.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        _check_mask(ctx.input(self.mask), [])
        return with_batch(x)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        order = row_order(ctx.out)
        labels = ctx.filled_out(ctx.layout.padded(x).spread_over(order), order)
        keep = ctx.layout.padded(ctx.input(self.mask)).spread_over(order)
        return ctx.value(tf.where(keep, labels, tf.zeros_like(labels)), order)


class UnmaskLayer(_Masked, name="unmask"):
    """Undoes `masked_computation`: each frame gets the result of the last frame at which the mask was true.

    Inside a loop, the steps before the first such frame get the initial output of the source.
    """

    initial_output: float | bool | None = option(
        "Outside a loop, the value of the frames before the mask is first true. In a loop, the first value of `prev:`.",
        default=None,
    )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_fits_dtype(self.initial_output or 0, x, "initial_output")
        with in_option("mask"):
            time = find_axis(ctx.input(self.mask), "T")
        _check_mask(ctx.input(self.mask), [time])
        return with_batch(x.replacing({find_axis(x, "T"): time}))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        kept, time = find_axis(x.data, "T"), find_axis(ctx.out, "T")
        seen = tf.cumsum(tf.cast(_mask_over(ctx, ctx.input(self.mask)), tf.int32), 1)
        have, want = ctx.lengths(kept), tf.reduce_max(nonempty(seen, 1), 1)
        ctx.require(tf.equal(have, want), "the source has ", have, " frames, but the mask is true on ", want, "")
        steps = alias(time, ctx.path)
        y = gather_along(ctx.layout, x, kept, ctx.value(seen - 1, (batch_dim, steps)), self.initial_output or 0)
        return y.like(y.tensor, swapped(y.dims, steps, time))
