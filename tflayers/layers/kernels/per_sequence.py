"""Runs code that knows nothing of padding: on the real frames or rows only, or on each sequence by itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from tflayers.layers.core.build_context import BuildContext, Check
from tflayers.layers.core.sequence_layout import SequenceLayout, nonempty
from tflayers.layers.core.value import Value, sizes, without
from tflayers.layers.kernels.loop_checks import LoopChecks
from tflayers.layers.kernels.step_stack import invariant, step_array
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import batch_parts, dynamic_dims
from tflayers.tensor.dim import plain

Compute = Callable[[BuildContext, Sequence[Value]], Value]
"""Gives the output in another batch, from the context and the sources of that one."""

_ROW_SALT = 2**32  # far from the steps of a loop, which count in the same number of the seed


def in_other_batch(ctx: BuildContext, size: tf.Tensor, lengths: dict[Dim, tf.Tensor], **changes: Any) -> BuildContext:
    """`ctx` for `size` padded sequences with those lengths. `changes` are to its `Trace`."""
    layout = SequenceLayout(size, {}, ctx.layout.target.without(["packed_frames"]))
    for dim, own in lengths.items():
        layout.set_lengths(plain(dim), own)
    return replace(ctx, packed=False, trace=replace(ctx.trace, layout=layout, checks=[], sharing=None, **changes))


def on_real_frames(ctx: BuildContext, sources: Sequence[Value], compute: Compute) -> Value:
    """Makes each real frame a sequence of length 1. The dynamic dims of `sources` must be among the output's."""
    dynamic = dynamic_dims(ctx.out)
    varying = (batch_dim, *dynamic)
    real = ctx.layout.real(ctx.value(tf.constant(0), varying))
    cells = tf.cast(tf.where(real), tf.int32)
    count = tf.shape(cells)[0]

    def frames(x: Value) -> Value:
        rows = _at_cells(x, cells, varying)
        return x if rows is x else rows.like(rows.spread_over(x.dims), x.dims)

    ones = dict.fromkeys(dynamic, tf.ones([count], tf.int32))
    y = compute(in_other_batch(ctx, count, ones), list(map(frames, sources))).starting_with(*varying)
    static = [dim.dimension for dim in y.dims[len(varying) :]]
    rows = tf.broadcast_to(tf.squeeze(y.tensor, list(range(1, len(varying)))), [count, *static])
    return ctx.value(_from_cells(ctx, rows, real, y.dims), y.dims, fill=0)


def on_rows(ctx: BuildContext, sources: Sequence[Value], compute: Compute) -> Value:
    """Makes the axes that were merged into the output's batch a part of the batch axis. `sources` must be padded."""
    layout, parts = ctx.layout, batch_parts(ctx.out)
    varying = (batch_dim, *parts)
    real = ctx.filled_out(layout.real(ctx.value(tf.constant(0), varying)), varying)
    cells = tf.cast(tf.where(real), tf.int32)

    def of_a_row(data: Data) -> Data:
        return data.with_dims(without(data.dims, *parts))

    dynamic = [dim for data in (ctx.out, *(x.data for x in sources)) for dim in dynamic_dims(of_a_row(data))]
    lengths = {dim: tf.gather(layout.lengths(dim), cells[:, 0]) for dim in dynamic}
    inner = replace(in_other_batch(ctx, tf.shape(cells)[0], lengths), out=of_a_row(ctx.out))

    def rows_of(x: Value) -> Value:
        rows = _at_cells(x, cells, varying)
        # The longest sequence along another axis may have no rows.
        cuts = tuple(slice(inner.layout.width(dim) if dim in lengths else None) for dim in rows.dims)
        return Value(rows.tensor[cuts] if lengths and cuts else rows.tensor, of_a_row(x.data), rows.dims)

    y = compute(inner, list(map(rows_of, sources))).starting_with(batch_dim)
    missing = [[0, layout.width(dim) - inner.layout.width(dim) if dim in lengths else 0] for dim in y.dims]
    ctx.trace.checks += [_of_owners(check, cells[:, 0], layout.batch_size) for check in inner.trace.checks]
    dims = (*varying, *y.dims[1:])
    return ctx.value(_from_cells(ctx, tf.pad(y.tensor, missing), real, dims), dims)


def _at_cells(x: Value, cells: tf.Tensor, varying: Sequence[Dim]) -> Value:
    """`x` with one row for each of `cells`, which are positions on the axes `varying`."""
    if not (own := [dim for dim in varying if dim in x.dims]):
        return x
    index = cells if len(own) == len(varying) else tf.gather(cells, list(map(varying.index, own)), axis=1)
    return Value(tf.gather_nd(x.starting_with(*own).tensor, index), x.data, (batch_dim, *without(x.dims, *own)))


def _from_cells(ctx: BuildContext, rows: tf.Tensor, real: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
    """Puts `rows` where `real` is true, and zeros elsewhere."""
    flat = tf.reshape(real, [1, -1])
    index = tf.where(flat, tf.cumsum(tf.cast(flat, tf.int32), 1) - 1, -1)
    return ctx.layout.reshaped(ctx.layout.take(rows[None], tf.constant(0), sizes(rows)[0], index, 0), dims, ctx.packed)


def _of_owners(check: Check, owner: tf.Tensor, size: tf.Tensor) -> Check:
    """A check of rows as one of `size` sequences. The owner of the first row that fails it is blamed."""
    first = tf.argmin(tf.pad(tf.cast(check.holds, tf.int32), [[0, 1]]), output_type=tf.int32)
    blamed, *values = (tf.pad(x, [[0, 1]], constant_values=-1)[first] for x in (owner, *check.values))
    return Check(tf.not_equal(tf.range(size), blamed), check.parts, tuple(tf.fill([size], x) for x in values))


def on_each_sequence(
    ctx: BuildContext,
    sources: Sequence[Value],
    compute: Compute,
    further_dims: Sequence[Dim],
    *,
    in_groups: bool,
    seeded: bool,
) -> Value:
    """A loop over the padded `sources`, in which each sequence is cut to its length and draws its own numbers.

    `compute` may read the lengths of `further_dims` too. With `in_groups`, sequences of the same lengths share an
    iteration, as a decoder's steps and hypotheses of one sequence then do. Only if `seeded` does the loop read the
    seed, which an export takes as a sign of randomness.
    """
    layout, order = ctx.layout, (batch_dim, *without(ctx.out.dims, batch_dim))
    dynamic = [dim for data in (ctx.out, *(x.data for x in sources)) for dim in dynamic_dims(data)]
    lengths = {dim: layout.lengths(dim) for dim in (*dynamic, *further_dims)}
    has_result = tf.ones([layout.batch_size], tf.bool)
    for dim in dynamic_dims(ctx.out):
        has_result &= lengths[dim] > 0
    if layout.target.converted:
        turns: _InTurn | _Scattered = _InTurn(ctx, order, has_result)
    else:
        turns = _Scattered(ctx, order, has_result, list(lengths.values()) if in_groups else None)
    readers = [turns.reader(x.starting_with(batch_dim).tensor) if batch_dim in x.dims else None for x in sources]
    widths, loop_checks, every_row = layout.shape(order, False), LoopChecks(), tf.range(layout.batch_size)

    def body(turn: tf.Tensor, results: Any, failed: tf.Tensor) -> tuple[tf.Tensor, Any, tf.Tensor]:
        rows = turns.rows(turn)
        own = {dim: tf.gather(nonempty(all_lengths, 0), rows) for dim, all_lengths in lengths.items()}
        salt = tf.cast(rows[0], tf.int64) * tf.constant([_ROW_SALT, 0], tf.int64)
        inner = in_other_batch(ctx, tf.size(rows), own, seed=ctx.trace.seed + salt if seeded else salt)

        def cut(x: Value, read: Callable[[tf.Tensor], tf.Tensor] | None) -> Value:
            if read is None:
                return x
            dims = (batch_dim, *without(x.dims, batch_dim))
            return x.like(read(rows)[tuple(slice(own[dim][0] if dim in own else None) for dim in dims)], dims)

        y = compute(inner, list(map(cut, sources, readers))).arranged(order).tensor
        missing = [width - size if dim in own else 0 for dim, width, size in zip(order, widths, sizes(y), strict=True)]
        y = tf.ensure_shape(tf.pad(y, [[0, amount] for amount in missing]), [dim.dimension for dim in order])
        checks = [_for_all(check, layout.batch_size) for check in inner.trace.checks]
        failed = loop_checks.after_step(failed, checks, tf.equal(every_row, rows[0]))
        return turn + 1, turns.written(results, turn, rows, y), failed

    start = tf.constant(0), turns.no_results(), loop_checks.start(layout.batch_size)
    shapes = tf.TensorShape([]), invariant(start[1]), tf.TensorShape([None, start[2].shape[1]])
    _, results, failed = tf.while_loop(lambda turn, *_: turn < turns.count, body, start, shapes)
    ctx.trace.checks += loop_checks.as_checks(failed)
    return ctx.value(tf.ensure_shape(results.stack()[: layout.batch_size], [dim.dimension for dim in order]), order)


def _for_all(check: Check, size: tf.Tensor) -> Check:
    """The checks here are of shapes, which the sequences of an iteration share."""
    return Check(tf.fill([size], check.holds[0]), check.parts, tuple(tf.fill([size], x[0]) for x in check.values))


class _Scattered:
    """The iterations in TensorFlow. Sequences without a result are left out."""

    def __init__(
        self, ctx: BuildContext, order: Sequence[Dim], has_result: tf.Tensor, lengths: Collection[tf.Tensor] | None
    ) -> None:
        self._zeros = ctx.filled_out(tf.zeros([], ctx.out.dtype), order)
        self._zeros.set_shape([dim.dimension for dim in order])
        self._rows = tf.cast(tf.reshape(tf.where(has_result), [-1]), tf.int32)
        self.count, self._group = tf.size(self._rows), None
        if lengths is not None:
            self._group = tf.zeros_like(self._rows)
            for own in lengths:
                pairs = tf.cast(tf.gather(own, self._rows), tf.int64) * 2**32 + tf.cast(self._group, tf.int64)
                self._group = tf.unique(pairs).idx
            self.count = tf.reduce_max(tf.concat([[0], self._group + 1], 0))

    def rows(self, turn: tf.Tensor) -> tf.Tensor:
        if self._group is None:
            return tf.gather(self._rows, [turn])
        return tf.gather(self._rows, tf.reshape(tf.where(tf.equal(self._group, turn)), [-1]))

    def reader(self, tensor: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
        # With a plain gather, the gradient would add up a whole batch in each iteration.
        array = _as_array(tensor)
        return lambda rows: array.gather(rows)

    def no_results(self) -> tf.TensorArray:
        return _as_array(self._zeros)

    def written(self, results: tf.TensorArray, turn: tf.Tensor, rows: tf.Tensor, y: tf.Tensor) -> tf.TensorArray:
        return results.scatter(rows, y)


def _as_array(tensor: tf.Tensor) -> tf.TensorArray:
    tensor = nonempty(tensor, 0)
    return tf.TensorArray(tensor.dtype, tf.shape(tensor)[0], element_shape=tensor.shape[1:]).unstack(tensor)


class _InTurn:
    """Other runtimes collect one item in each iteration, and need one at least. So every row has its turn."""

    def __init__(self, ctx: BuildContext, order: Sequence[Dim], has_result: tf.Tensor) -> None:
        self._ctx, self._order = ctx, order
        self.count = tf.maximum(ctx.layout.batch_size, 1)
        # A sequence without a result repeats one that has, because not all code runs on no frames.
        flags = nonempty(tf.cast(has_result, tf.int32), 0)
        self._rows = tf.where(flags > 0, tf.range(self.count), tf.argmax(flags, output_type=tf.int32))

    def rows(self, turn: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._rows, [turn])

    def reader(self, tensor: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
        filled = nonempty(tensor, 0)
        return lambda rows: tf.gather(filled, rows)

    def no_results(self) -> Any:
        return step_array(self._ctx.layout, self._ctx.out.dtype, self.count, self._order[1:])

    def written(self, results: Any, turn: tf.Tensor, rows: tf.Tensor, y: tf.Tensor) -> Any:
        return results.write(turn, y[0])
