"""The edit distance to a target: as a number, as a table, and as the cost of each next label."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, ClassVar, Self

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_int, own_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef, State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, sizes, swapped, without
from tflayers.layers.kernels.label_errors import Tokens, edit_distances, label_axis, labels_of
from tflayers.layers.kernels.step_stack import scanned
from tflayers.layers.positional_encoding import is_one_step
from tflayers.lazy import tf
from tflayers.options import Count, Mismatch, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.dim import plain

_FAR = 2**30  # beyond every distance, with room to add to it


class TargetRef(LayerRef):
    """Written as the common option `target` is: a data key, or "layer:" and a layer's name."""

    expected = 'a data key, or "layer:" and a name'

    @classmethod
    def parse(cls, value: Any) -> Self:
        if not isinstance(value, str):
            raise Mismatch
        return cls(value.removeprefix("layer:") if value.startswith("layer:") else f"data:{value}")


class _AgainstTarget(Builtin):
    unsupported: ClassVar[Collection[str]] = ("blank_idx", "axis", "debug")

    target: TargetRef = option('The whole target sequence. In a loop, "layer:base:data:classes" or the like.')

    def _prefixes(self, target: Data) -> Dim:
        """The axis of the target's prefixes, from the empty one on."""
        fix = 'In a loop, name the whole sequence: "layer:base:data:<key>".'
        return label_axis(target, "target", fix) + 1


class EditDistanceTableLayer(_AgainstTarget, name="edit_distance_table"):
    """Computes the edit distance between each prefix of the source's labels and each prefix of the target."""

    unsupported = ("axis", "debug")

    blank_idx: Count | None = option("A label of the source that does not count: it keeps the row.", default=None)

    def _advanced(self, row: tf.Tensor, label: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        new = _next_row(row, label, target)
        return new if self.blank_idx is None else tf.where(tf.equal(label, self.blank_idx)[:, None], row, new)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        prefixes = self._prefixes(ctx.input(self.target))
        if is_one_step(ctx, x) and not x.shape:
            need_int(x, "from")
            ctx.keeps_state(hoistable=False)
            return Data(x.name, [batch_dim, prefixes], "int32", feature_dim=None)
        time = label_axis(x, "source", "Read a choice layer or sparse data.")
        return Data(x.name, [batch_dim, time, ctx.distinct(prefixes, [time])], "int32", feature_dim=None)

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        source, target = labels_of(ctx, x)[0], labels_of(ctx, ctx.input(self.target))[0]
        steps = nonempty(tf.transpose(source), 0)
        rows = scanned(ctx.layout, lambda row, label: self._advanced(row, label, target), steps, _first_row(target))
        return tf.transpose(rows[: tf.shape(source)[1]], [1, 0, 2])

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        return {"row": _first_row(labels_of(ctx, ctx.input(self.target))[0])}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[tf.Tensor, State]:
        label = tf.cast(ctx.layout.batched(x).tensor, tf.int32)
        row = self._advanced(state["row"], label, labels_of(ctx, ctx.input(self.target))[0])
        return row, {"row": row}


def _first_row(target: tf.Tensor) -> tf.Tensor:
    batch, width = sizes(target)
    return tf.tile(tf.range(width + 1)[None, :], [batch, 1])


def _next_row(row: tf.Tensor, label: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """An entry depends on none to its right, so the target's padding does no harm."""
    replaced = row[:, :-1] + tf.cast(tf.not_equal(target, label[:, None]), tf.int32)
    direct = tf.minimum(row + 1, tf.pad(replaced, [[0, 0], [1, 0]], constant_values=_FAR))
    # Any number of the target's labels may then be skipped. TensorFlow has no running minimum, so all pairs are tried.
    prefix = tf.range(tf.shape(row)[1])
    skipped = prefix[:, None] - prefix[None, :]
    return tf.ensure_shape(tf.reduce_min(direct[:, None, :] + tf.where(skipped < 0, _FAR, skipped), 2), row.shape)


class OptimalCompletionsLayer(_AgainstTarget, name="optimal_completions"):
    """For each class, the least edit distance to the target that can still be reached if that class comes next.

    The source is an `edit_distance_table`; in a loop, usually its `prev:`.
    """

    def _axis(self, x: Data, target: Data) -> Dim:
        prefixes = plain(self._prefixes(target))
        found = [dim for dim in x.dims if plain(dim) == prefixes]
        if x.dtype != "int32" or not found:
            raise Error(f"the source {x.name!r} {x} must be an edit_distance_table with the same 'target'")
        return found[-1]

    def infer(self, ctx: InferContext, x: Data) -> Data:
        target = ctx.input(self.target)
        rest = without(x.dims, batch_dim, self._axis(x, target))
        if target.sparse_dim is None or target.dim is None:
            raise Error(f"the number of classes of {target.name!r} is unknown. Give it with set_sparse_dim.")
        return Data(x.name, [batch_dim, *rest, ctx.distinct(target.sparse_dim, rest)], "int32")

    def build(self, ctx: BuildContext, x: Value) -> Value:
        target = ctx.input(self.target).starting_with(batch_dim)
        prefixes, classes = self._axis(x.data, target.data), ctx.out.dims[-1]
        x = ctx.layout.leading(ctx.layout.masked(x), prefixes)
        # No row of a table lies below this. It turns the zeros of `prev:` at the first step into the first row.
        least = x.like(tf.range(ctx.layout.width(prefixes)), [prefixes]).spread_over(x.dims) - x.tensor[:, :1]
        rows = tf.where(ctx.layout.real(x), tf.maximum(x.tensor, least), _FAR)
        # A class costs nothing more after a prefix that the target continues with it, and otherwise 1.
        count, batch = ctx.layout.width(classes), ctx.layout.batch_size
        cell = tf.where(labels_of(ctx, target)[1], ctx.class_indices(target) + tf.range(batch)[:, None] * count, -1)
        dims = swapped(x.dims, prefixes, classes)
        matching = ctx.layout.reshaped(tf.math.unsorted_segment_min(rows[:, :-1], cell, batch * count), dims, False)
        return ctx.value(tf.minimum(matching, tf.reduce_min(rows, 1, keepdims=True) + 1), dims)


class EditDistanceLayer(Builtin, name="edit_distance"):
    """Counts the fewest insertions, deletions and substitutions that turn one sequence of labels into another.

    Further static axes are broadcast. On the hypotheses of a search, it gives each one's distance.
    """

    takes = "none"

    a: LayerRef = option("The one sequence.")
    b: LayerRef = option("The other.")
    a_spatial_dim: Axes = option("The axis of the labels of `a`.", default="T")
    b_spatial_dim: Axes = option("The axis of the labels of `b`.", default="T")

    def _sides(self) -> dict[str, tuple[LayerRef, Axes]]:
        return {"a": (self.a, self.a_spatial_dim), "b": (self.b, self.b_spatial_dim)}

    def infer(self, ctx: InferContext) -> Data:
        along, others = [], [batch_dim]
        for name, (ref, axis) in self._sides().items():
            need_int(x := ctx.input(ref), name)
            with in_option(f"{name}_spatial_dim"):
                along.append(own_axis(x, axis))
            others += without(x.dims, along[-1], *others)
        if wrong := [dim for dim in others if dim.is_dynamic() or dim in along]:
            raise Error(f"the further axis {wrong[0]} must be static, and not that of the other side's labels")
        return Data(ctx.path, others, "int32")

    def build(self, ctx: BuildContext) -> tf.Tensor:
        shape = ctx.layout.shape(ctx.out.dims, False)

        def in_rows(ref: LayerRef, axis: Axes) -> Tokens:
            order = (*ctx.out.dims, along := own_axis((x := ctx.input(ref)).data, axis))
            parts = (
                x.like(tf.cast(x.tensor, tf.int32)),
                x.like(ctx.layout.frames(along, False).real, [batch_dim, along]),
            )
            flat = [math.prod(shape), ctx.layout.width(along)]
            rows = (tf.reshape(ctx.filled_out(part.spread_over(order), order), flat) for part in parts)
            return Tokens(*(nonempty(one, 1) for one in rows))

        return tf.reshape(
            tf.cast(edit_distances(*(in_rows(*side) for side in self._sides().values())), tf.int32), shape
        )
