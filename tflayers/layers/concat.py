"""Layers that copy, join and split along an existing or a new axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from tflayers.errors import Error, located
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_same_dtype, own_axis, with_features_last, with_new_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongAxis, Builtin, Identity, LayerRef, Pointwise
from tflayers.layers.core.value import Value, sizes, swapped, without
from tflayers.layers.formula.scope import data_view, view_of_layer
from tflayers.lazy import tf
from tflayers.options import Count, Offset, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import row_order, spell
from tflayers.tensor.dim import owned_dim
from tflayers.tensor.matching import broadcast, match_dims
from tflayers.users_code import run_users_code


class CopyLayer(Identity, name="copy"):
    """Returns its source unchanged. Several sources are concatenated on the feature axis."""

    out_dim_selects_features = True

    extra_deps: tuple[LayerRef, ...] = option("Layers to keep in the network along with this one.", default=())


class DropoutLayer(CopyLayer, name="dropout"):
    """Dropout, at the rate that the common option `dropout` gives. Otherwise the same as `copy`."""


class IdentityLayer(Identity, name="identity"):
    """Returns its source unchanged."""

    control_dependencies: tuple[LayerRef, ...] | None = option(
        "Layers to build along with this one, such as a `variable_assign`.", default=None
    )


class PrintLayer(Builtin, name="print"):
    """Returns its source, and prints the padded batch to the standard error stream. An export prints nothing."""

    input_format = "logical"
    stream_obstacle = None

    summarize: Count | None = option("The most values to print from each end of an axis.", default=99, recorded=False)
    extra_print_args: tuple[str | int | float, ...] = option("Printed before the values.", default=(), recorded=False)

    def is_identity(self) -> bool:
        return True

    def is_self_contained(self) -> bool:
        return False  # it prints its own name

    def build(self, ctx: BuildContext, x: Value) -> Value:
        if ctx.layout.target.stored:
            return x
        label = tf.constant(" ".join([f"{ctx.path} {ctx.out}:", *map(str, self.extra_print_args)]))
        with tf.control_dependencies([tf.print(label, x.tensor, summarize=self.summarize or -1)]):
            return x.like(tf.identity(x.tensor), fill=x.fill)


class WithDependencies(Builtin):
    """What the common option `control_dependencies_on_output` puts after a layer."""

    input_format = "logical"

    function: Callable[..., Any] = option("Gives the ops.")

    def is_identity(self) -> bool:
        return True

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        layer = view_of_layer("the layer", ctx, output=data_view(ctx, x.tensor, x.data))

        def run() -> tf.Tensor:
            with tf.control_dependencies(self.function(layer=layer)):
                return tf.identity(x.tensor)

        return run_users_code("option 'control_dependencies_on_output'", run)


def _rest(x: Data, dim: Dim) -> Data:
    feature, time = (None if role == dim else role for role in (x.feature_dim, x.time_dim))
    return Data(x.name, without(x.dims, dim), x.dtype, feature_dim=feature, time_dim=time)


class ConcatLayer(Builtin, name="concat"):
    """Concatenates sources along an axis, as in `"from": [("a", "T"), ("b", "T")]`, with no padding between them."""

    stream_obstacle = "it joins whole sequences. To add frames, use pad or prefix_in_time."
    takes = "pairs"

    axes: tuple[Axes, ...] = option("The axis of each source, if `from` holds plain names.")
    allow_broadcast: bool = option("Broadcasts a source along any other axes that it lacks.", default=False)

    def _parts(self, sources: Sequence[Data]) -> list[Dim]:
        if len(self.axes) != len(sources):
            raise Error(f"option 'axes' needs one axis for each of the {len(sources)} sources")
        return [own_axis(x, axis) for x, axis in zip(sources, self.axes, strict=True)]

    def _common(self, rests: Sequence[Data], shown: Sequence[Data]) -> Data:
        return broadcast(rests, outer=None, shown=shown)

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        need_same_dtype(sources)
        parts = self._parts(sources)
        rests = [_rest(x, dim) for x, dim in zip(sources, parts, strict=True)]
        common = self._common(rests, sources)
        for x, rest in zip(sources, rests, strict=True):
            pairs = match_dims(rest, common)
            if not self.allow_broadcast and (lacking := without(common.dims, batch_dim, *pairs.values())):
                raise Error(f"{x.name!r} {x} lacks the axis {lacking[0]}. To repeat it there, set allow_broadcast.")
        joined = ctx.distinct(functools.reduce(operator.add, parts), common.dims)
        ctx.rename_to_out_dim(joined)
        first, part = max(zip(sources, parts, strict=True), key=lambda pair: len(pair[0].dims))
        dims = list(common.dims)
        dims.insert(len(dims) + 1 - len(first.dims) + first.dims.index(part), joined)
        feature = joined if part == first.feature_dim else common.feature_dim
        time = joined if part == first.time_dim else common.time_dim
        return first.with_dims(dims, feature_dim=feature, time_dim=time)

    def reads_along(self, *sources: Data) -> Collection[Dim]:
        return self._parts(sources)

    def build(self, ctx: BuildContext, *sources: Value) -> Value:
        parts = self._parts([x.data for x in sources])
        rests = [_rest(x.data, part) for x, part in zip(sources, parts, strict=True)]
        common = self._common(rests, ())
        (joined,) = without(ctx.out.dims, *common.dims)
        order = row_order(ctx.out)
        order = (batch_dim, joined, *without(order, batch_dim, joined)) if joined.is_dynamic() else order
        tensors, zeroed = [], True
        for x, part, rest in zip(sources, parts, rests, strict=True):
            pairs = match_dims(rest, common) | {part: joined}
            stretched = [axis for axis, dim in enumerate(x.dims) if dim not in pairs]
            tensor = tf.squeeze(x.tensor, stretched) if stretched else x.tensor
            tensor = x.like(tensor, [pairs[dim] for dim in x.dims if dim in pairs]).spread_over(order)
            tensors.append(tensor if len(pairs) == len(order) else ctx.filled_out(tensor, swapped(order, joined, part)))
            zeroed &= x.fill == 0 and len(pairs) == len(order)
        tensor = tf.concat(tensors, order.index(joined))
        if joined.is_static():
            return ctx.value(tensor, order, fill=0 if zeroed else None)
        to = ctx.layout.frames(joined, False)
        index, end = to.position, 0
        for part in parts[:-1]:  # step over the padding after each part
            length = ctx.lengths(part)[:, None]
            end += length
            index += tf.where(to.position >= end, ctx.layout.width(part) - length, 0)
        width = sizes(tensor)[1]
        return ctx.value(ctx.layout.take(tensor, to.sequence * width, width, tf.where(to.real, index, -1), 0), order)


class JoinFeatures(ConcatLayer):
    """What the compiler puts before a layer that has several sources and takes one."""

    joins_features = True

    axes: tuple[Axes, ...] = option("Unused.", default=())
    allow_broadcast: bool = option("Always.", default=True)
    lattice: bool = option("Pairs the frames of different time axes, and puts those axes first.", default=False)

    def _common(self, rests: Sequence[Data], shown: Sequence[Data]) -> Data:
        if not self.lattice:
            return super()._common(rests, shown)
        common = broadcast(rests, outer=True, shown=shown)
        return common.with_dims(sorted(common.dims, key=lambda dim: not dim.is_dynamic()))

    def _parts(self, sources: Sequence[Data]) -> list[Dim]:
        with located("several sources are joined on the feature axis, but"):
            return [feature_of(x)[0] for x in sources]


class StackLayer(Pointwise, name="stack"):
    """Stacks its sources on a new axis."""

    takes = "each"

    axis: Offset | None = option("Where the new axis goes. By default after the other spatial ones.", default=None)
    out_spatial_dim: Dim | None = option("Your own Dim for the new axis.", default=None)

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        need_same_dtype(sources)
        common, new = broadcast(sources), ctx.new_dim(len(sources), "stacked")
        ctx.rename([new], self.out_spatial_dim, "out_spatial_dim")
        is_time_major = self.axis is None and common.dims[1:] == (batch_dim, common.feature_dim)
        return with_features_last(common, with_new_axis(common, new, 1 if is_time_major else self.axis).dims)

    def build(self, ctx: BuildContext, *sources: Value) -> Value:
        common = broadcast([x.data for x in sources])
        order = ctx.order_for(sources, common)
        tensors = [ctx.filled_out(ctx.aligned(x, common, order), order) for x in sources]
        axis = len(order) - (bool(order) and order[-1] == common.feature_dim)
        return ctx.value(tf.stack(tensors, axis), [*order[:axis], *without(ctx.out.dims, *order), *order[axis:]])


class SplitLayer(AlongAxis, name="split"):
    """Splits a static axis. Read the parts as `<layer>/0`, `<layer>/1`, ... The layer itself returns its source."""

    axis: Axes = option("The axis to split.", default="F")
    num_splits: PositiveInt | None = option("The number of equal parts.", default=None)
    size_splits: tuple[PositiveInt, ...] | None = option("The size of each part.", default=None)
    out_dims: tuple[Dim, ...] | None = option("A static Dim for each part.", default=None)

    def _parts(self, path: str, x: Data) -> tuple[Dim, Sequence[Dim]]:
        dim = own_axis(x, self.axis)
        if dim.dimension is None:
            raise Error(f"the axis {dim} of {x.name!r} {x} is dynamic. Use slice layers.")
        count = self.num_splits or len(self.size_splits or self.out_dims or ())
        if not 0 < count <= dim.dimension:
            raise Error(f"give 'num_splits', 'size_splits' or 'out_dims', for 1 to {dim.dimension} parts")
        widths = self.size_splits or [dim.dimension // count] * count
        parts = self.out_dims or [owned_dim(width, path, f"part{i}") for i, width in enumerate(widths)]
        found = [part.dimension or 0 for part in parts]
        if sum(found) != dim.dimension or len(found) != count or (self.size_splits and found != list(widths)):
            raise Error(
                f"{count} parts of the sizes {spell(parts)} do not make up the axis of size {dim}. "
                "Give 'size_splits' that add up to it."
            )
        return dim, parts

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim, parts = self._parts(ctx.path, x)
        for i, part in enumerate(parts):
            ctx.sub_output(str(i), x.replacing({dim: part}))
        return x

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim, parts = self._parts(ctx.path, x.data)
        for i, tensor in enumerate(tf.split(x.tensor, [part.dimension for part in parts], x.axis(dim))):
            ctx.sub_values[str(i)] = replace(x, tensor=tensor, dims=swapped(x.dims, dim, parts[i]))
        return x
