"""Attention whose queries, keys and values come from three layers."""

from __future__ import annotations

import functools
from typing import Any

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, State
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, as_rows, sizes, without
from tflayers.layers.kernels import kv_cache
from tflayers.layers.kernels.dropout import dropout_factors
from tflayers.layers.kernels.fused_attention import fused_if_unpadded, has_attention_op
from tflayers.layers.kernels.length_groups import LengthGroups
from tflayers.layers.positional_encoding import is_one_step
from tflayers.lazy import tf
from tflayers.options import NonNegative, PositiveInt, Rate, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.dim import owned_dim, plain
from tflayers.tensor.matching import clash

# Not -inf: a row with no key to attend to then stays finite, and so do its gradients.
EXCLUDED = -1e30


class SplitHeadsLayer(Builtin, name="split_heads"):
    """Splits the features into heads, and stores them as `attention` reads them: [batch, heads, time, features].

    Use it for keys and values that each step of a loop attends to. They are then rearranged once, and not in each step.
    """

    num_heads: PositiveInt = option("The number of heads. It must divide the number of features.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        time = find_axis(x, "T")
        _need_axes(x, time)
        heads, feature = ctx.new_dim(self.num_heads, "heads"), ctx.new_dim(_head_size(x, self.num_heads), "feature")
        return Data(x.name, [batch_dim, heads, time, feature], x.dtype, time_dim=time)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach()

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return ctx.value(_by_head(ctx, x, self.num_heads), ctx.out.dims, fill=0)


class AttentionLayer(Builtin, name="attention"):
    """Scaled dot-product attention with several heads. `from` lists the queries, the keys and the values.

    It has no parameters: put `linear` layers before and after it, or use `transformer`. The keys and values may have
    another time axis than the queries, and may come from `split_heads`. In a `rec` or a `while_loop`, keys and values
    without a time axis are those of the current step, and the layer caches them for the later steps. If the keys have
    another time axis than the queries, the sub-layer `weights` holds the attention weights of each head.
    """

    takes = "each"
    input_format = "own"

    num_heads: PositiveInt = option("The number of heads of the queries.")
    num_kv_heads: PositiveInt | None = option(
        "The number of heads of the keys and values, by default `num_heads`. With fewer, consecutive query heads share "
        "one (grouped-query attention).",
        default=None,
    )
    causal: bool = option("A frame attends only to itself and to earlier frames.", default=False)
    scale: NonNegative | None = option(
        "The factor on each dot product, by default 1 over the square root of a head's size.", default=None
    )
    attention_dropout: Rate = option("Dropout on the attention weights.", default=0.0, recorded=False)

    @property
    def _heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def _group(self) -> int:
        """The query heads that share a key head. They are computed as that many more queries of one head."""
        return self.num_heads // self._heads

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        if len(sources) != 3:
            raise Error(f"option 'from' must list the queries, the keys and the values, but has {len(sources)} layers")
        if self.num_heads % self._heads:
            raise Error(f"option 'num_kv_heads' is {self._heads}, which must divide 'num_heads', {self.num_heads}")
        queries, keys, values = sources
        for x in sources:
            need_float32(x)
        _need_axes(queries, queries.time_dim)
        if is_one_step(ctx, keys) or (ctx.in_body and keys.time_dim is None):
            if not self.causal:
                raise Error("a step of a loop cannot attend to later steps. Set 'causal' to True.")
            for x in sources:
                _need_axes(x, None)
            ctx.keeps_state()
        else:
            time = find_axis(keys, "T")
            for x in (values, queries) if self.causal else (values,):
                if plain(find_axis(x, "T")) != plain(time):
                    raise clash(x, keys, find_axis(x, "T"), time)
        size, key_size, value_size = _head_size(queries, self.num_heads), *map(self._kv_size, (keys, values))
        if size != key_size:
            raise Error(
                f"a head of the queries {queries.name!r} has {size} features, but one of the keys {keys.name!r} has "
                f"{key_size}. Check their 'n_out', and the options 'num_heads' and 'num_kv_heads'."
            )
        frames = list(filter(None, [queries.time_dim]))
        if keys.time_dim and keys.time_dim not in frames:
            axes = [batch_dim, ctx.new_dim(self.num_heads, "heads"), *frames, keys.time_dim]
            ctx.sub_output("weights", Data(queries.name, axes, time_dim=keys.time_dim, feature_dim=axes[1]))
        dims = [batch_dim, *frames, ctx.new_dim(self.num_heads * value_size, "feature")]
        return Data(queries.name, dims, time_dim=queries.time_dim)

    def _kv_size(self, x: Data) -> int:
        if (heads := _heads_axis(x)) is None or heads.dimension != self._heads:
            _need_axes(x, x.time_dim)
            return _head_size(x, self._heads)
        return feature_of(x)[1]

    def reach(self, ctx: ReachContext, queries: Data, keys: Data, values: Data) -> Reach:
        if self.causal:
            return Reach(before=None, resumes=True)
        return Reach.everything("each frame attends to all keys, also to later ones. Set 'causal' to True.")

    def build(self, ctx: BuildContext, queries: Value, keys: Value, values: Value) -> Value:
        layout, time, sources = ctx.layout, find_axis(keys.data, "T"), (queries, keys, values)
        is_plain = all(x.data.time_dim == time and not _heads_axis(x.data) for x in sources)
        in_groups = layout.target.uses("attention_groups") and layout.target.processor != "gpu" and time.is_dynamic()
        if is_plain and in_groups:
            return self._in_groups(ctx, time, *sources)
        general = functools.partial(self._in_padded_batch, ctx, time, *sources)
        # The op takes a scale of 0 for its default.
        if not (is_plain and has_attention_op(layout)) or self.causal or self._group > 1 or self.scale == 0:
            return general()
        frames = [layout.leading(layout.padded(x), time).tensor for x in sources]
        scale = self.scale or self._kv_size(keys.data) ** -0.5
        y = fused_if_unpadded(layout, time, lambda: frames, self.num_heads, scale, lambda: general().tensor)
        return ctx.value(y, (batch_dim, time, feature_of(ctx.out)[0]))

    def _in_padded_batch(self, ctx: BuildContext, time: Dim, queries: Value, keys: Value, values: Value) -> Value:
        layout = ctx.layout
        k, v, lengths = _by_head(ctx, keys, self._heads), _by_head(ctx, values, self._heads), ctx.lengths(time)
        q, sharing = _by_head(ctx, queries, self._heads), ctx.trace.sharing
        if self.causal or not sharing or not {k.ref(), v.ref()} <= sharing.originals.keys():
            y, weights = self._attend(ctx, q, k, v, self._penalty(time, layout.width(time), lengths))
        else:
            # The rows are steps or hypotheses. Those of one sequence become its queries, so its keys are not copied.
            q = tf.transpose(sharing.grid.by_sequence(q), [0, 2, 1, 3, 4])
            count, heads, rows, frames, size = sizes(q)
            penalty = self._penalty(time, layout.width(time), tf.reduce_max(sharing.grid.by_sequence(lengths), 1))
            k, v = sharing.originals[k.ref()], sharing.originals[v.ref()]
            results = self._attend(ctx, tf.reshape(q, [count, heads, rows * frames, size]), k, v, penalty)
            split = (tf.reshape(x, [count, heads, rows, frames, sizes(x)[-1]]) for x in results)
            y, weights = (sharing.grid.as_rows(tf.transpose(x, [0, 2, 1, 3, 4])) for x in split)
        if time != ctx.out.time_dim:
            weights = tf.reshape(weights, [*sizes(weights)[:3], self._group, layout.width(time)])
            dims = (batch_dim, owned_dim(self.num_heads, ctx.path, "heads"), *filter(None, [ctx.out.time_dim]), time)
            ctx.sub_values["weights"] = ctx.value(
                layout.reshaped(tf.transpose(weights, [0, 1, 3, 2, 4]), dims, False), dims
            )
        return self._joined(ctx, y)

    def _in_groups(self, ctx: BuildContext, time: Dim, *sources: Value) -> Value:
        layout, packed = ctx.layout, all(x.packed for x in sources)
        groups = LengthGroups.along(layout, time, self._heads, packed=packed, differentiating=ctx.trace.differentiating)
        grids = (layout.leading(x if packed else layout.padded(x), time) for x in sources)
        parts = [groups.split(as_rows(x.tensor, feature_of(x.data)[1])) for x in grids]
        results = []
        for number, (group, q, k, v) in enumerate(zip(groups.groups, *parts, strict=True)):
            make = functools.partial(self._penalty, time, group.width, group.lengths)
            penalty = layout.once(("attention penalty", id(group), self.causal, self._group), make)
            results.append(self._attend(ctx, q, k, v, penalty, f"attention{number}")[0])
        dims = (batch_dim, time, feature_of(ctx.out)[0])
        return Value(layout.reshaped(groups.joined(results), dims, packed), ctx.out, dims, packed, fill=0)

    def first_state(self, ctx: BuildContext, queries: Data, keys: Data, values: Data) -> State:
        return kv_cache.empty(ctx.layout.batch_size, self._heads, self._kv_size(keys), self._kv_size(values))

    def step(self, ctx: BuildContext, state: State, *sources: Value) -> tuple[Value, State]:
        q, k, v = (_by_head(ctx, x, self._heads) for x in sources)
        if ctx.layout.target.uses("kv_cache") and not ctx.trace.differentiating:
            state = kv_cache.written_in_place(state, k, v)
            penalty = _beyond(sizes(state["keys"])[2], state["length"])
        else:
            state, penalty = kv_cache.appended(state, k, v), None
        return self._joined(ctx, self._attend(ctx, q, state["keys"], state["values"], penalty)[0]), state

    def resume(self, ctx: BuildContext, state: State, *sources: Value) -> tuple[Value, State]:
        q, k, v = (_by_head(ctx, x, self._heads) for x in sources)
        earlier, state = sizes(state["keys"])[2], kv_cache.appended(state, k, v)
        penalty = self._later(earlier, sizes(state["keys"])[2])
        return self._joined(ctx, self._attend(ctx, q, state["keys"], state["values"], penalty)[0]), state

    def _penalty(self, time: Dim, width: Any, lengths: tf.Tensor) -> tf.Tensor | None:
        """What to add to the dot products of whole sequences."""
        if self.causal:  # this hides the padding from real frames too
            return self._later(0, width)
        return None if time.is_static() else _beyond(width, lengths)

    def _later(self, first: Any, end: Any) -> tf.Tensor:
        """Hides the later keys from the queries at the positions from `first` on."""
        position = tf.range(first * self._group, end * self._group) // self._group
        return tf.where(tf.range(end)[None, :] <= position[:, None], 0.0, EXCLUDED)

    def _attend(
        self,
        ctx: BuildContext,
        queries: tf.Tensor,
        keys: tf.Tensor,
        values: tf.Tensor,
        penalty: tf.Tensor | None,
        role: str = "attention",
    ) -> list[tf.Tensor]:
        """The result and the weights. All are [batch, key heads, time, features], and a query's frame holds a group."""
        count, heads, frames, _ = sizes(queries)
        size = keys.shape[-1]
        queries = tf.reshape(queries, [count, heads, frames * self._group, size]) if self._group > 1 else queries
        energy = tf.matmul(queries * (size**-0.5 if self.scale is None else self.scale), keys, transpose_b=True)
        weights = tf.nn.softmax(energy if penalty is None else energy + penalty)
        if ctx.training and (rate := self.attention_dropout):
            weights *= dropout_factors(ctx.layout.target, tf.shape(weights), rate, ctx.seed(role), weights.dtype)
        results = [tf.matmul(weights, values), weights]
        if self._group == 1:
            return results
        return [tf.reshape(x, [count, heads, frames, self._group * sizes(x)[-1]]) for x in results]

    def _joined(self, ctx: BuildContext, y: tf.Tensor) -> Value:
        dims = (batch_dim, *filter(None, [ctx.out.time_dim]), feature_of(ctx.out)[0])
        y = tf.transpose(y, [0, 2, 1, 3]) if ctx.out.time_dim else y
        return ctx.value(ctx.layout.reshaped(y, dims, False), dims)


def _beyond(width: Any, lengths: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.range(width) < tf.reshape(lengths, [-1, 1, 1, 1]), 0.0, EXCLUDED)


def _need_axes(x: Data, time: Dim | None) -> None:
    if extra := without(x.dims, batch_dim, time, feature_of(x)[0]):
        raise Error(f"the source {x.name!r} {x} has the further axis {extra[0]}. Merge it with merge_dims.")


def _head_size(x: Data, heads: int) -> int:
    if (size := feature_of(x)[1]) % heads:
        raise Error(f"{x.name!r} has {size} features, which {heads} heads cannot share. Check the option 'num_heads'.")
    return size // heads


def _heads_axis(x: Data) -> Dim | None:
    others = without(x.dims, batch_dim, x.time_dim, x.feature_dim)
    return others[0] if len(others) == 1 and x.time_dim else None


def _by_head(ctx: BuildContext, x: Value, heads: int) -> tf.Tensor:
    """[batch, heads, time, features], with zeros in the padding. A value without a time axis gets one frame."""
    layout, time, (feature, size) = ctx.layout, x.data.time_dim, feature_of(x.data)
    x = layout.masked(layout.batched(layout.padded(x)))
    if time is None:
        return tf.reshape(x.arranged((batch_dim, feature)).tensor, [layout.batch_size, heads, 1, size // heads])
    if own := _heads_axis(x.data):
        return x.arranged((batch_dim, own, time, feature)).tensor
    shape = [layout.batch_size, layout.width(time), heads, size // heads]
    return tf.transpose(tf.reshape(x.arranged((batch_dim, time, feature)).tensor, shape), [0, 2, 1, 3])
