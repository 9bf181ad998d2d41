"""Layers that add frames at the ends of each sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    need_fits_dtype,
    need_int,
    need_same_dtype,
    need_subset,
    own_axes,
    own_axis,
    with_batch,
    with_batch_if_dynamic,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerFinder, LayerRef
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value, scalar, swapped, without
from tflayers.layers.kernels.gather import length_like, positions_like
from tflayers.lazy import tf
from tflayers.options import Count, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import spell

Amount: TypeAlias = Count | Dim
Mode: TypeAlias = Literal["constant", "reflect", "symmetric", "replication", "replicate", "circular"]


class PadLayer(Builtin, name="pad"):
    """Pads axes. The padding on the right follows each sequence's own last frame.

    The modes work like those of `np.pad`, for any amount: "replication" and "replicate" are its "edge", and "circular"
    is its "wrap". An empty sequence is padded with zeros.
    """

    input_format = "own"

    axes: Axes = option("The axes to pad.")
    padding: Amount | tuple[Amount, Amount] | tuple[tuple[Amount, Amount], ...] = option(
        "One amount for every side, one (left, right), or one such pair for each axis. A Dim may be dynamic."
    )
    mode: Mode = option("What the new frames hold.", default="constant")
    value: float | bool | None = option('The value for "constant". By default 0.', default=None)
    out_dims: Dim | tuple[Dim, ...] | None = option("Your own Dims for the padded axes.", default=None)
    handle_dynamic_dims: bool | None = option(
        "No effect: a sequence is always padded at its own end.", default=True, recorded=False
    )

    def _amounts(self, x: Data) -> dict[Dim, tuple[Amount, Amount]]:
        dims = own_axes(x, self.axes)
        given: Any = self.padding if isinstance(self.padding, tuple) else (self.padding, self.padding)
        pairs = given if not given or isinstance(given[0], tuple) else (given,) * len(dims)
        if len(pairs) != len(dims):
            raise Error(f"option 'padding' has {len(pairs)} pairs, but 'axes' names {len(dims)}: {spell(dims)}")
        return dict(zip(dims, pairs, strict=True))

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if self.value and self.mode != "constant":
            raise Error(f"option 'value' is for the mode 'constant', not {self.mode!r}. Remove one of them.")
        need_fits_dtype(self.value or 0, x, "value")
        new_dims = {dim: left + dim + right for dim, (left, right) in self._amounts(x).items()}
        ctx.rename(list(new_dims.values()), self.out_dims, "out_dims")
        return with_batch_if_dynamic(x.replacing(new_dims))

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        left, right = (n if isinstance(n, int) else n.dimension for n in self._amounts(x).get(ctx.time, (0, 0)))
        if left is None or right is None:
            return Reach.everything("its amount of padding is a dynamic Dim. Give a number.")
        if self.mode == "circular" and left + right:
            return Reach.everything("the mode 'circular' joins the sequence's two ends. Use 'reflect' or 'constant'.")

        def read(amount: int) -> int:
            if self.mode == "constant" or not amount:
                return 0
            return {"reflect": amount + 1, "symmetric": amount}.get(self.mode, 1)

        return Reach(before=left, after=-left, extra=left + right, head=read(left), tail=read(right))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        todo = self._amounts(x.data)
        while todo:
            # An axis waits if it would become the Dim that another still is. Axes only grow, so one can always go next.
            dim = next(dim for dim, (left, right) in todo.items() if left + dim + right not in without(x.dims, dim))
            x = padded(ctx.layout, x, dim, *todo.pop(dim), self.mode, self.value or 0)
        return x


def padded(layout: SequenceLayout, x: Value, dim: Dim, left: Amount, right: Amount, mode: str, value: float) -> Value:
    out_dim = left + dim + right
    if out_dim == dim:
        return x
    if mode == "constant" and out_dim.is_static():
        sides = [side if isinstance(side, int) else side.dimension for side in (left, right)]
        amounts = [sides if other == dim else [0, 0] for other in x.dims]
        tensor = tf.pad(x.tensor, amounts, constant_values=scalar(value, x.tensor.dtype))
        return x.like(tensor, swapped(x.dims, dim, out_dim))

    def rule(position: tf.Tensor, length_of: Callable[[Dim], Any]) -> tf.Tensor:
        at, length = position - (left if isinstance(left, int) else length_of(left)), length_of(dim)
        if mode == "constant":
            return at
        if mode in ("replication", "replicate"):
            return tf.minimum(tf.maximum(at, 0), length - 1)
        if mode == "circular":
            return at % tf.maximum(length, 1)
        period = tf.maximum(2 * length if mode == "symmetric" else 2 * length - 2, 1)
        at %= period
        return tf.where(at < length, at, period - at - int(mode == "symmetric"))

    return layout.remap(x, dim, out_dim, rule, fill=value)


class _Affix(Builtin):
    side: ClassVar[Literal["prefix", "postfix"]]  # also the name of the option with the new frames' value

    repeat: Count = option("How many frames to add.", default=1)
    axis: Axes = option("The axis to lengthen.", default="T")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim, affix = own_axis(x, self.axis), vars(self)[self.side]
        out = x.replacing({dim: dim + self.repeat})
        if isinstance(affix, LayerRef):
            frame = ctx.input(affix)
            need_same_dtype([x, frame])
            need_subset(frame, x.with_dims(without(x.dims, dim)), self.side)
        else:
            need_fits_dtype(affix, x, self.side)
        ctx.rename_to_out_dim(dim + self.repeat)
        return out

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        left = self.repeat if self.side == "prefix" else 0
        return Reach(before=left, after=-left, extra=self.repeat) if own_axis(x, self.axis) == ctx.time else Reach()

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, affix, at_start = own_axis(x.data, self.axis), vars(self)[self.side], self.side == "prefix"
        left, right = (self.repeat, 0) if at_start else (0, self.repeat)
        if not isinstance(affix, LayerRef):
            return padded(ctx.layout, x, dim, left, right, "constant", affix)
        y = padded(ctx.layout, x, dim, left, right, "constant", 0)
        position = positions_like(ctx.layout, dim + self.repeat, y)
        is_new = position < self.repeat if at_start else position >= length_like(ctx.layout, dim, y)
        return self._filled(ctx, x.data, y, is_new)

    def _filled(self, ctx: BuildContext, x: Data, y: Value, is_new: tf.Tensor) -> Value:
        if isinstance(affix := vars(self)[self.side], LayerRef):
            frame = ctx.aligned(ctx.input(affix), x.with_dims(without(x.dims, own_axis(x, self.axis))), y.dims)
        else:
            frame = scalar(affix, y.tensor.dtype)
        return y.like(tf.where(is_new, frame, y.tensor))


class PrefixInTimeLayer(_Affix, name="prefix_in_time"):
    """Adds frames before each sequence."""

    side = "prefix"

    prefix: float | LayerRef = option("The new frames' value, or a layer that gives one frame.", default=0.0)

    repeat: Count | LayerRef = option(  # type: ignore[assignment]
        "How many frames to add: a number, or a layer with one for each sequence.", default=1
    )
    size_base: LayerRef | None = option(
        "A layer whose time dim the output takes. The lengths must agree.", default=None
    )

    def with_named_layers(self, find: LayerFinder) -> Layer:
        is_plain = isinstance(self.repeat, int) and self.size_base is None
        return self if is_plain else _VaryingPrefix(**vars(self))


class _VaryingPrefix(PrefixInTimeLayer):
    """A prefix whose length is known only at run time."""

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if isinstance(self.repeat, LayerRef):
            need_int(ctx.input(self.repeat), "repeat")
            need_subset(ctx.input(self.repeat), Data("", [batch_dim]), "repeat")
        PrefixInTimeLayer(prefix=self.prefix, axis=self.axis).infer(ctx, x)
        with in_option("size_base"):
            new = find_axis(ctx.input(self.size_base), "T") if self.size_base else ctx.new_dim(None, "prefixed")
        ctx.rename_to_out_dim(new)
        return with_batch(x.replacing({own_axis(x, self.axis): new}))

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach.everything("the length of its prefix is not fixed. Give a number in 'repeat', and no 'size_base'.")

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, added = own_axis(x.data, self.axis), Dim(None)
        (new,) = without(ctx.out.dims, batch_dim, *without(x.dims, dim))
        count = tf.reshape(ctx.input(self.repeat).tensor, [-1]) if isinstance(self.repeat, LayerRef) else self.repeat
        ctx.set_lengths(added, ctx.filled_out(tf.maximum(tf.cast(count, tf.int32), 0), [batch_dim]))
        if ctx.new_dims:
            ctx.set_lengths(new, ctx.lengths(added + dim))
        have, want = ctx.lengths(added + dim), ctx.lengths(new)
        ctx.require(tf.equal(have, want), "the result has ", have, " frames, but 'size_base' has ", want, "")
        y = ctx.layout.remap(x, dim, new, lambda position, length_of: position - length_of(added))
        return self._filled(ctx, x.data, y, positions_like(ctx.layout, new, y) < length_like(ctx.layout, added, y))


class PostfixInTimeLayer(_Affix, name="postfix_in_time"):
    """Adds frames at each sequence's own end."""

    side = "postfix"

    postfix: float | LayerRef = option("The new frames' value, or a layer that gives one frame.", default=0.0)
