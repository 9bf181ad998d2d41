"""Layers that read an axis by a fixed rule: slices, shifts and upsampling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    need_fits_dtype,
    need_float,
    need_number,
    need_subset,
    own_axis,
    resampled,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, swapped, without
from tflayers.layers.kernels.gather import length_like, positions_like
from tflayers.lazy import tf
from tflayers.options import Limit, Offset, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes


def slice_range(dim: Dim, start: int | None, end: int | None, step: int) -> tuple[Dim | int, Dim]:
    """How many positions are skipped in the direction of the step, and the new dim."""
    if step < 0:  # the same slice of the reversed sequence
        start, end = (None if bound is None else -bound - 1 for bound in (start, end))
    skipped = start or 0 if start is None or start >= 0 else dim + start
    stop = dim if end is None else dim + end if end < 0 else dim - (dim - end)
    return skipped, (stop - skipped).ceildiv_right(abs(step))


class SliceLayer(Builtin, name="slice"):
    """Python's `x[start:end:step]` on one axis. Negative positions count from each sequence's own end."""

    input_format = "own"

    axis: Axes = option("The axis to slice.")
    slice_start: Offset | None = option("The first position.", default=None)
    slice_end: Offset | None = option("The position to stop before.", default=None)
    slice_step: Annotated[int, Limit("a whole number other than 0", lambda n: 0 < abs(n) <= 2**30)] | None = option(
        "The step, which may be negative.", default=None
    )

    def _range(self, dim: Dim) -> tuple[Dim | int, Dim]:
        return slice_range(dim, self.slice_start, self.slice_end, self.slice_step or 1)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim = own_axis(x, self.axis)
        out_dim = ctx.distinct(self._range(dim)[1], without(x.dims, dim))
        if out_dim.dimension == 0:
            bounds = ":".join("" if bound is None else str(bound) for bound in (self.slice_start, self.slice_end))
            step = f":{self.slice_step}" if self.slice_step else ""
            raise Error(
                f"'slice_start' and 'slice_end' give [{bounds}{step}], which leaves nothing of the axis {dim} of {x}. "
                "Widen the slice."
            )
        ctx.rename_to_out_dim(out_dim)
        return x.replacing({dim: out_dim})

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if own_axis(x, self.axis) != ctx.time:
            return Reach()
        start, end, step = self.slice_start or 0, self.slice_end, self.slice_step or 1
        if step < 0 or start < 0:
            return Reach.everything("it counts from the sequence's end. Use a 'slice_start' and a step from 0.")
        if end is not None and end >= 0:
            return Reach.everything("it ends before the stream does. Remove 'slice_end', or make it negative.")
        return Reach(before=-start, after=start, stride=step, extra=(end or 0) - start)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, step = own_axis(x.data, self.axis), self.slice_step or 1
        out_dim = ctx.out.dims[x.data.dims.index(dim)]
        if dim.is_static():
            cut = (*[slice(None)] * x.axis(dim), slice(self.slice_start, self.slice_end, step))
            return x.like(x.tensor[cut], swapped(x.dims, dim, out_dim), fill=x.fill)
        skipped = self._range(dim)[0]

        def rule(position: tf.Tensor, length_of: Callable[[Dim], Any]) -> tf.Tensor:
            at = position * abs(step) + (skipped if isinstance(skipped, int) else length_of(skipped))
            return at if step > 0 else length_of(dim) - 1 - at

        return ctx.layout.remap(x, dim, out_dim, rule)


class ShiftAxisLayer(Builtin, name="shift_axis"):
    """Shifts along an axis."""

    input_format = "own"

    axis: Axes = option("The axis to shift along.")
    amount: Offset = option("How far: to the right if positive, to the left if negative.")
    pad: bool = option("Fills the positions that become free. If False, they are cut.", default=True)
    pad_value: float | bool = option("The value for the positions that become free.", default=0)
    adjust_size_info: bool = option(
        "Whether a shift to the left shortens a dynamic axis, instead of filling its end.", default=True
    )

    def idle_options(self) -> dict[str, str]:
        return idle_if(not self.pad, "without 'pad'", "pad_value", "adjust_size_info")

    def _out_dim(self, dim: Dim) -> Dim:
        shorter = not self.pad or (self.adjust_size_info and self.amount < 0 and dim.is_dynamic())
        return dim - abs(self.amount) if shorter else dim

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_fits_dtype(self.pad_value, x, "pad_value")
        dim = own_axis(x, self.axis)
        if self._out_dim(dim).dimension == 0:
            raise Error(f"option 'amount' is {self.amount}, which cuts all of the axis of size {dim}. Set 'pad'.")
        return x.replacing({dim: self._out_dim(dim)})

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if own_axis(x, self.axis) != ctx.time:
            return Reach()
        amount = self.amount if self.pad else min(self.amount, 0)
        return Reach(before=amount, after=-amount, extra=-abs(self.amount) * (self._out_dim(ctx.time) != ctx.time))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim = own_axis(x.data, self.axis)
        amount = self.amount if self.pad else min(self.amount, 0)
        return ctx.layout.remap(x, dim, self._out_dim(dim), lambda position, _: position - amount, fill=self.pad_value)


class TileLayer(Builtin, name="tile"):
    """Repeats whole axes, like `np.tile`. No padding is left between the copies."""

    multiples: Mapping[Axes, PositiveInt] = option("For each axis, the number of copies.")
    out_dims: Mapping[Axes, Dim] | None = option("For such an axis, your own Dim for the result.", default=None)

    def _tiled(self, x: Data) -> dict[Dim, Dim]:
        return {(dim := own_axis(x, axis)): dim * count for axis, count in self.multiples.items()}

    def infer(self, ctx: InferContext, x: Data) -> Data:
        tiled = self._tiled(x)
        for axis, own in (self.out_dims or {}).items():
            ctx.rename([tiled.get(dim := own_axis(x, axis), dim)], own, "out_dims")
        return x.replacing(tiled)

    def reads_along(self, x: Data) -> Collection[Dim]:
        return self._tiled(x)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        for dim, new in self._tiled(x.data).items():
            x = ctx.layout.remap(x, dim, new, functools.partial(_wrapped, dim))
        return x


def _wrapped(dim: Dim, position: tf.Tensor, length_of: Callable[[Dim], Any]) -> tf.Tensor:
    return position % tf.maximum(length_of(dim), 1)


class ResizeLayer(Builtin, name="resize"):
    """Resamples an axis: T frames become ceil(T * factor). Frame i reads the source at i times the lengths' ratio."""

    input_format = "own"
    unsupported = ("fill_dropout",)

    axis: Axes = option("The axis to resample.")
    factor: PositiveInt | Annotated[float, Limit("a number from 0.001", lambda x: 1e-3 <= x < 2**20)] | LayerRef = (
        option("The number of output frames for each input frame, or a layer with that number for each sequence.")
    )
    kind: Literal["nn", "nearest_neighbor", "linear", "cubic", "fill"] = option(
        '"nn" and "nearest_neighbor" repeat each frame, "linear" and "cubic" interpolate, and "fill" inserts '
        "`fill_value` after each frame.",
        default="nn",
    )
    fill_value: float | None = option('The value for "fill". By default 0.', default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if self.kind in ("linear", "cubic"):
            need_float(x)
        if self.fill_value is not None and self.kind != "fill":
            raise Error(f"option 'fill_value' is for the kind 'fill', not {self.kind!r}. Remove one of them.")
        need_fits_dtype(self.fill_value or 0, x, "fill_value")
        dim = own_axis(x, self.axis)
        if self.kind == "fill" and not isinstance(self.factor, int):
            raise Error("option 'factor' must be a whole number for the kind 'fill'")
        if isinstance(self.factor, LayerRef):
            need_number(ctx.input(self.factor))
            need_subset(ctx.input(self.factor), Data("", [batch_dim]), "factor")
            new = ctx.new_dim(None, "resized")
        else:
            ratio = Fraction(self.factor).limit_denominator(1000)
            new = (dim * ratio.numerator).ceildiv_right(ratio.denominator)
        ctx.rename_to_out_dim(new)
        return resampled(x, dim, new)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if own_axis(x, self.axis) != ctx.time and not isinstance(self.factor, LayerRef):
            return Reach()
        if not isinstance(self.factor, int) or self.kind == "cubic":
            return Reach.everything("only a whole number as its 'factor' streams, and not with the kind \"cubic\".")
        return Reach(before=self.factor - 1, after=self.factor - 1 if self.kind == "linear" else 0, factor=self.factor)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        layout, dim, factor = ctx.layout, own_axis(x.data, self.axis), self.factor
        (new,) = without(ctx.out.dims, batch_dim, *without(x.dims, dim))
        if isinstance(factor, LayerRef):
            lengths = tf.cast(ctx.lengths(dim), tf.float32) * tf.cast(
                tf.reshape(ctx.input(factor).tensor, [-1]), tf.float32
            )
            fits = (lengths >= 0) & (lengths < 2**30)
            ctx.require(fits, "option 'factor' must be finite, and not negative")
            ctx.set_lengths(new, tf.math.ceil(tf.where(fits, lengths, 0)))

        def place(at: tf.Tensor, length_of: Callable[[Dim], Any]) -> tuple[tf.Tensor, tf.Tensor]:
            """The frame that an output position lies in, and how far into it."""
            if isinstance(factor, int):
                return at // factor, tf.cast(at % factor, tf.float32) / factor
            far, count = tf.cast(at, tf.int64) * tf.cast(length_of(dim), tf.int64), tf.maximum(length_of(new), 1)
            whole, rest = far // tf.cast(count, tf.int64), far % tf.cast(count, tf.int64)
            return tf.cast(whole, tf.int32), tf.cast(rest, tf.float32) / tf.cast(count, tf.float32)

        def read(offset: int) -> Value:
            def rule(at: tf.Tensor, length_of: Callable[[Dim], Any]) -> tf.Tensor:
                frame = place(at, length_of)[0]
                return tf.minimum(tf.maximum(frame + offset, 0), length_of(dim) - 1) if offset else frame

            return layout.remap(x, dim, new, rule)

        if self.kind == "fill":
            fill = self.fill_value or 0
            return layout.remap(x, dim, new, lambda at, _: tf.where(at % factor > 0, -1, at // factor), fill=fill)
        if self.kind not in ("linear", "cubic"):
            return read(0)
        x = layout.padded(x)
        y = read(0)
        progress = place(positions_like(layout, new, y), lambda of: length_like(layout, of, y))[1]
        progress = tf.cast(progress, y.tensor.dtype)
        if self.kind == "linear":
            return y.like(y.tensor + (read(1).tensor - y.tensor) * progress)
        return y.like(sum(read(offset).tensor * _cubic(tf.abs(progress - offset)) for offset in (-1, 0, 1, 2)))


def _cubic(distance: tf.Tensor) -> tf.Tensor:
    """The weight of a frame at a distance up to 2: Keys's kernel with a = -0.75, as in `tf.compat.v1.image`."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return tf.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)
