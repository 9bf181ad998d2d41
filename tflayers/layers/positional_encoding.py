"""Encodings of where a frame is: in its sequence, or relative to another frame."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    feature_of,
    need_float32,
    need_int,
    need_number,
    need_subset,
    own_axis,
    with_batch,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import Builtin, LayerRef, State, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, sizes, without
from tflayers.layers.linear import given_weights, weights_of
from tflayers.lazy import tf
from tflayers.options import Count, Offset, Positive, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axis
from tflayers.tensor.data import UNSET, Unset, dynamic_dims
from tflayers.tensor.dim import single_step_dim

_LONGEST_TIMESCALE = 1e4


def is_one_step(ctx: InferContext, x: Data) -> bool:
    """Whether the time of `x` is that of the loop around it."""
    return ctx.in_loop and x.time_dim is None and not dynamic_dims(x)


def sinusoids(position: tf.Tensor, size: int) -> tf.Tensor:
    """For `position` with a last axis of size 1: sines of falling frequency, their cosines, and 0 if `size` is odd."""
    count = size // 2
    rates = [math.pow(_LONGEST_TIMESCALE, -index / max(count - 1, 1)) for index in range(count)]
    position = tf.cast(position, tf.float32)
    angle = position * tf.constant(rates, tf.float32)
    return tf.concat([tf.sin(angle), tf.cos(angle), *[tf.zeros_like(position)] * (size % 2)], -1)


def rotation_rates(size: int, base: float, factors: ArrayLike = 1.0) -> np.ndarray:
    """For each pair of a head's features, the angle by which rotary positions turn it from one frame to the next."""
    return np.asarray(base ** (-np.arange(0, size, 2) / size) / np.asarray(factors))


def table_rows(queries: tf.Tensor, keys: tf.Tensor, rows: int) -> tf.Tensor:
    """For each pair of positions, its row in a table of relative encodings. The middle row is the distance 0."""
    return tf.clip_by_value(keys[None, :] - queries[:, None] + rows // 2, 0, rows - 1)


class _ByPosition(Builtin):
    """A layer that treats each frame by its position: its index in time, or in a loop the number of the step."""

    def _encoded(self, ctx: BuildContext, x: Value, position: tf.Tensor, dims: Sequence[Dim]) -> Value:
        """`position` has the axes `dims`."""
        raise NotImplementedError

    def _along(self, x: Data) -> Dim:
        return find_axis(x, "T")

    def _counts_steps(self, ctx: InferContext, x: Data) -> bool:
        return is_one_step(ctx, x)

    def _with_position(self, ctx: InferContext, x: Data) -> Data:
        if not self._counts_steps(ctx, x):
            self._along(x)
            return x
        ctx.keeps_state()
        return with_batch(x)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        time = self._along(x.data)
        if x.packed:
            return self._encoded(ctx, x, ctx.layout.frames(time, True).position, [batch_dim, time])
        return self._encoded(ctx, x, tf.range(ctx.layout.width(time)), [time])

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        return {"position": tf.zeros([ctx.layout.batch_size], tf.int32)}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        return self._encoded(ctx, x, state["position"], [batch_dim]), {"position": state["position"] + 1}

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach(resumes=x.time_dim == ctx.time)

    def resume(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        time = self._along(x.data)
        count, x = ctx.layout.width(time), ctx.layout.padded(x)
        y = self._encoded(ctx, x, state["position"][:, None] + tf.range(count), [batch_dim, time])
        return y, {"position": state["position"] + count}


class PositionalEncodingLayer(_ByPosition, name="positional_encoding"):
    """The Transformer's sinusoidal position encoding. It replaces the source's features, or is added to them.

    In a loop, if the source has no time axis, the position is the number of the step.
    """

    axis: Axes | None = option(
        "The axis of the positions. By default time. In a loop, `single_step_dim` means its steps.", default=None
    )
    add_to_input: bool = option("Adds the encoding to the source. Otherwise `n_out` gives its size.", default=False)
    constant: Offset = option("If it is 0 or more, every frame is encoded with this position.", default=-1)
    offset: LayerRef | None = option("Added to the positions: a number for each sequence or frame.", default=None)

    def _along(self, x: Data) -> Dim:
        with in_option("axis"):
            return super()._along(x) if self.axis in (None, single_step_dim) else own_axis(x, self.axis or 0)

    def _counts_steps(self, ctx: InferContext, x: Data) -> bool:
        if self.axis == single_step_dim and not ctx.in_loop:
            raise Error("option 'axis' is single_step_dim, which has a position only inside a loop")
        return self.axis == single_step_dim or (self.axis in (None, "T") and is_one_step(ctx, x))

    def infer(self, ctx: InferContext, x: Data) -> Data:
        frames = without(x.dims, x.feature_dim)
        if self.add_to_input:
            need_float32(x)
            feature = feature_of(x)[0]
        else:
            feature = ctx.distinct(ctx.out_feature(), frames)
        dims = [feature if dim == x.feature_dim else dim for dim in x.dims] if x.feature_dim else [*frames, feature]
        out = Data(x.name, dims, feature_dim=feature, time_dim=x.time_dim)
        out = self._with_position(ctx, out) if self.constant < 0 else out
        if self.offset:
            need_number(ctx.input(self.offset))
            need_subset(ctx.input(self.offset), _frames(out), "offset")
        return out

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return super().build(ctx, x) if self.constant < 0 else self._encoded(ctx, x, tf.constant(self.constant), [])

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach(resumes=self.constant < 0 and self._along(x) == ctx.time)

    def _encoded(self, ctx: BuildContext, x: Value, position: tf.Tensor, dims: Sequence[Dim]) -> Value:
        feature, size = feature_of(ctx.out)
        order = (*without(ctx.out.dims, feature), feature)
        position = ctx.value(tf.cast(position, tf.float32), dims).spread_over(order)
        if self.offset:
            position += tf.cast(ctx.aligned(ctx.input(self.offset), _frames(ctx.out), order), tf.float32)
        signal = sinusoids(position, size)
        return ctx.value(x.spread_over(order) + signal if self.add_to_input else ctx.filled_out(signal, order), order)


def _frames(x: Data) -> Data:
    return Data(x.name, without(x.dims, x.feature_dim), feature_dim=None)


class PositionalEmbeddingLayer(_ByPosition, name="positional_embedding"):
    """Adds a learned vector for each position to the source. Parameter: `W`, with a row for each position.

    In a loop, if the source has no time axis, the position is the number of the step.
    """

    input_format = "own"

    max_length: PositiveInt = option("The number of positions. A longer sequence is an error.")
    forward_weights_init: Initializer = option("The initializer of `W`.", default="glorot_uniform")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        if x.time_dim is not None and (x.time_dim.dimension or 0) > self.max_length:
            raise Error(f"option 'max_length' is {self.max_length}, but {x.name!r} {x} has more frames")
        ctx.param("W", (self.max_length, feature_of(x)[1]), self.forward_weights_init)
        return self._with_position(ctx, x)

    def _encoded(self, ctx: BuildContext, x: Value, position: tf.Tensor, dims: Sequence[Dim]) -> Value:
        if batch_dim in dims and not x.packed:  # a step or a chunk
            needed = tf.reduce_max(position, list(range(1, len(dims)))) + 1
        else:
            needed = ctx.lengths(dims[-1])
        message = f" positions, but 'max_length' is {self.max_length}. Cut the sequence into shorter ones."
        ctx.require(needed <= self.max_length, "it needs ", needed, message)
        rows = tf.gather(ctx.param("W"), tf.clip_by_value(position, 0, self.max_length - 1))
        x = ctx.layout.batched(x) if batch_dim in dims else x
        return x.like(x.tensor + ctx.value(rows, [*dims, feature_of(x.data)[0]]).spread_over(x.dims))


class RotaryEncodingLayer(_ByPosition, name="rotary_encoding"):
    """Rotary position encoding (RoPE) of queries or keys, so that their dot products depend on their distance.

    In each head, feature i of the first half and feature i of the second half are rotated together, by the angle
    `position * base ** (-2 * i / head_dim) / factors[i]`. In a loop, the position is the number of the step.
    """

    input_format = "own"

    head_dim: PositiveInt | None = option("The size of a head. By default all features are one head.", default=None)
    base: Positive = option("The larger it is, the more slowly the later features turn.", default=10000.0)
    factors: Positive | tuple[Positive, ...] = option(
        "Slows the rotation down, to reach longer contexts: one number, or one for each pair of features.", default=1.0
    )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        size = self.head_dim or feature_of(x)[1]
        if size % 2 or feature_of(x)[1] % size:
            raise Error(f"option 'head_dim' is {size}, but must be even and divide the features of {x.name!r} {x}")
        if isinstance(self.factors, tuple) and len(self.factors) != size // 2:
            raise Error(f"option 'factors' has {len(self.factors)} numbers, but a head has {size // 2} pairs")
        return self._with_position(ctx, x)

    def _encoded(self, ctx: BuildContext, x: Value, position: tf.Tensor, dims: Sequence[Dim]) -> Value:
        feature, width = feature_of(x.data)
        size, x = self.head_dim or width, (ctx.layout.batched(x) if batch_dim in dims else x).ending_in(feature)

        def turns() -> tuple[tf.Tensor, tf.Tensor]:
            rates = rotation_rates(size, self.base, self.factors)
            along = ctx.value(tf.cast(position, tf.float32), dims).spread_over(x.dims)
            angle = tf.expand_dims(along, -1) * rates.astype(np.float32)
            return tf.cos(angle), tf.sin(angle)

        # Over whole sequences, all layers that read the same axis share the angles.
        key = "rotary", tuple(dims), x.dims[:-1], x.packed, size, self.base, self.factors
        cos, sin = ctx.layout.once(key, turns) if x.packed or batch_dim not in dims else turns()
        outer = sizes(x.tensor)[:-1]
        first, second = tf.split(tf.reshape(x.tensor, [*outer, width // size, size]), 2, -1)
        turned = tf.concat([first * cos - second * sin, second * cos + first * sin], -1)
        return x.like(tf.reshape(turned, [*outer, width]))


class RelativePositionalEncodingLayer(Builtin, name="relative_positional_encoding"):
    """An encoding of the distance between each pair of frames, for the `key_shift` of `self_attention`.

    The output is [batch, query time, key time, features]. The sub-layer `table` has one row for each distance from
    `-clipping` to `clipping`; in a loop, that is also the output. Parameter: `encoding_matrix`, unless `fixed`.
    """

    input_format = "own"  # only the source's lengths are read

    clipping: Count = option(
        "The largest distance with its own encoding. Greater distances are clipped to it.", default=16
    )
    fixed: bool = option("Uses sines and cosines instead of a parameter.", default=False)
    forward_weights_init: Initializer = option("The initializer of the table.", default="glorot_uniform")
    weights: LayerRef | None = option("A layer whose output replaces the parameter.", default=None)
    query_spatial_dim: Axes | Unset | None = option(
        "The queries' axis, or None for one query without an axis. By default the source's time, but in a loop "
        "with `key_value_spatial_dim` an axis of size 1.",
        default=UNSET,
    )
    key_value_spatial_dim: Axes | None = option(
        "The keys' axis, which the source need not have. By default the source's time.", default=None
    )
    query_offset: Offset | LayerRef = option("The first query's position among the keys.", default=0)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        feature, rows = ctx.out_feature(), 2 * self.clipping + 1
        table = Data(x.name, [ctx.new_dim(rows, "distance"), feature])
        ctx.sub_output("table", table)
        if self.weights is not None:
            if self.fixed:
                raise Error("give 'fixed' or 'weights', not both")
            given_weights(ctx, self.weights, None, (rows, feature_of(table)[1]), "weights")
        elif not self.fixed:
            ctx.param("encoding_matrix", (rows, feature_of(table)[1]), self.forward_weights_init)
        if isinstance(self.query_offset, LayerRef):
            need_int(ctx.input(self.query_offset), "query_offset")
            need_subset(ctx.input(self.query_offset), Data("", [batch_dim]), "query_offset")
        if is_one_step(ctx, x) and (self.query_spatial_dim, self.key_value_spatial_dim) in (
            (UNSET, None),
            (None, None),
        ):
            if self.query_offset:
                raise Error("option 'query_offset': in a step of a loop, it needs 'key_value_spatial_dim'")
            return table
        query, keys = self.query_spatial_dim, self.key_value_spatial_dim
        if query is UNSET:
            query = find_axis(x, "T") if keys is None or not ctx.in_loop else ctx.new_dim(1, "query")
        queries = [] if query is None else [_dim_of(x, query)]
        keys = ctx.distinct(_dim_of(x, next(one for one in (keys, x.time_dim, query, "T") if one is not None)), queries)
        return Data(x.name, [batch_dim, *queries, keys, feature], feature_dim=feature)

    def idle_options(self) -> dict[str, str]:
        return idle_if(self.fixed or self.weights, "without a parameter", "forward_weights_init")

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach(constant_parts=True)  # only the table streams

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        rows, size = 2 * self.clipping + 1, feature_of(ctx.out)[1]
        if self.fixed:
            table = sinusoids(tf.range(rows)[:, None], size)
        else:
            table = weights_of(ctx, self.weights, None, "encoding_matrix")
        ctx.sub_values["table"] = table = tf.convert_to_tensor(table)
        if batch_dim not in ctx.out.dims:
            return table
        # These ops run only if a layer reads the main output, and self_attention does not.
        *_, queries, keys, _ = ctx.out.dims
        offset = ctx.input(self.query_offset).tensor if isinstance(self.query_offset, LayerRef) else self.query_offset
        position = tf.range(1 if queries == batch_dim else ctx.layout.width(queries))
        position = tf.reshape(tf.cast(offset, tf.int32), [-1, 1]) + position
        index = table_rows(tf.reshape(position, [-1]), tf.range(ctx.layout.width(keys)), rows)
        index = tf.reshape(index, [tf.shape(position)[0], *ctx.layout.shape(ctx.out.dims[1:-1], False)])
        return ctx.filled_out(tf.gather(table, index), ctx.out.dims)


def _dim_of(x: Data, axis: Axes) -> Dim:
    return axis if isinstance(axis, Dim) else own_axis(x, axis)
