"""Weighted sums over time: with weights from another layer, or from each frame's match with the others."""

from __future__ import annotations

import functools

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float, need_float32, need_same_dtype
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import Builtin, LayerRef, State
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, as_rows, sizes, without
from tflayers.layers.kernels.attention_blocks import AttentionBlocks
from tflayers.layers.kernels.dropout import dropout_factors
from tflayers.layers.kernels.fused_attention import fused_if_unpadded, has_attention_op
from tflayers.layers.kernels.length_groups import LengthGroups
from tflayers.layers.linear import project
from tflayers.layers.multi_head_attention import EXCLUDED
from tflayers.layers.positional_encoding import is_one_step, table_rows
from tflayers.lazy import tf
from tflayers.options import PositiveInt, Rate, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.dim import alias, constant_dim, leaves, plain
from tflayers.tensor.matching import clash, match_dims

Heads = tuple["tf.Tensor", "tf.Tensor", "tf.Tensor"]
"""The scaled queries, the keys and the values, each [batch, head, time, features]."""


class TableRef(LayerRef):
    """A `relative_positional_encoding` layer, of which only the table is read."""

    part = "table"


class SelfAttentionLayer(Builtin, name="self_attention"):
    """Scaled dot-product attention of each frame over its own sequence, with several heads.

    In a loop, a source without time attends over the steps so far, whose keys and values are kept. Parameter: `QKV`,
    whose columns are the query, key and value of the first head, then those of the second, and so on.
    """

    input_format = "own"
    unsupported = ("initial_state", "restrict_state_to_last_seq", "state_var_lengths")

    num_heads: PositiveInt = option("The number of heads. It must divide `total_key_dim` and `n_out`.")
    total_key_dim: PositiveInt = option("The size of the keys of all heads together.")
    attention_left_only: bool = option(
        "Causal attention: a frame attends only to itself and to earlier frames.", default=False
    )
    chunk_size: PositiveInt | None = option(
        "Chunked attention: the sequence is cut into chunks of so many frames, and a frame attends only to its own "
        "chunk and to earlier frames. Any number of such layers stream with the look-ahead of one.",
        default=None,
    )
    history: PositiveInt | None = option(
        "With `attention_left_only`, the most earlier frames that a frame attends to, and with `chunk_size` the most "
        "frames before its chunk. Memory is then linear in the length, and a stream's state is bounded.",
        default=None,
    )
    input_projection: bool = option(
        "If False, the source holds the queries, keys and values, and there is no `QKV`.", default=True
    )
    attention_dropout: Rate = option("Dropout on the attention weights.", default=0.0, recorded=False)
    key_shift: TableRef | None = option("A `relative_positional_encoding` layer, added to each key.", default=None)
    forward_weights_init: Initializer = option("The initializer of the weights.", default="glorot_uniform")

    @property
    def _key_size(self) -> int:
        return self.total_key_dim // self.num_heads

    @property
    def _chunk(self) -> int | None:
        """Causal attention has chunks of one frame."""
        return 1 if self.attention_left_only else self.chunk_size

    def _value_size(self, out: Data) -> int:
        return feature_of(out)[1] // self.num_heads

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        feature, inputs = feature_of(x)
        time = None if is_one_step(ctx, x) else find_axis(x, "T")
        if extra := without(x.dims, batch_dim, time, feature):
            raise Error(f"the source {x.name!r} {x} has the further axis {extra[0]}. Merge it with merge_dims.")
        if self.attention_left_only and self.chunk_size:
            raise Error("with 'chunk_size', a frame also attends to later ones. Leave out 'attention_left_only'.")
        if time is None:
            if not self.attention_left_only:
                raise Error("a step of a loop cannot attend to later steps. Set 'attention_left_only' to True.")
            ctx.keeps_state()
        out = Data(x.name, [batch_dim, *([time] if time else []), ctx.out_feature()], time_dim=time)
        outputs = feature_of(out)[1]
        for name, size in (("total_key_dim", self.total_key_dim), ("n_out", outputs)):
            if size % self.num_heads:
                raise Error(f"option {name!r} is {size}. Make it a multiple of 'num_heads', which is {self.num_heads}.")
        if self.key_shift and (size := feature_of(ctx.input(self.key_shift))[1]) != self._key_size:
            raise Error(
                f"option 'key_shift': {self.key_shift.name!r} has {size} features, but one head's key has "
                f"{self._key_size}. Set its n_out to total_key_dim / num_heads."
            )
        if self.history is not None and not self._chunk:
            raise Error("option 'history' needs 'attention_left_only' or 'chunk_size'. Set one of them.")
        if self.input_projection:
            ctx.param("QKV", (inputs, 2 * self.total_key_dim + outputs), self.forward_weights_init)
        elif inputs != 2 * self.total_key_dim + outputs:
            raise Error(
                f"without 'input_projection' the source must hold 2 * total_key_dim + n_out = "
                f"{2 * self.total_key_dim + outputs} features, but {x.name!r} is {x}. Add a linear layer."
            )
        return out

    def build(self, ctx: BuildContext, x: Value) -> Value:
        time = find_axis(x.data, "T")
        x = ctx.layout.leading(x, time)
        rows = self._projected(ctx, x)
        if ctx.layout.target.uses("attention_groups") and ctx.layout.target.processor != "gpu" and time.is_dynamic():
            return self._in_groups(ctx, rows, time, x.packed)
        dims = (batch_dim, time, constant_dim(rows.shape[1]))
        projected = ctx.layout.reshaped(rows, dims, x.packed)
        # There is no bias, so zeros in the padding stay zeros.
        qkv = ctx.layout.padded(x.like(projected, dims, fill=0 if x.fill == 0 else None))
        general = functools.partial(self._in_padded_batch, ctx, qkv)
        if self._chunk or self.key_shift or not has_attention_op(ctx.layout):
            return general()

        def sources() -> list[tf.Tensor]:
            count, width, _ = sizes(qkv.tensor)
            by_head = tf.reshape(qkv.tensor, [count, width, self.num_heads, rows.shape[1] // self.num_heads])
            return [tf.reshape(x, [count, width, self.num_heads * x.shape[-1]]) for x in self._split(ctx, by_head)]

        y = fused_if_unpadded(ctx.layout, time, sources, self.num_heads, self._key_size**-0.5, lambda: general().tensor)
        return ctx.value(y, (batch_dim, time, feature_of(ctx.out)[0]))

    def _in_padded_batch(self, ctx: BuildContext, qkv: Value) -> Value:
        time = qkv.dims[1]
        heads = self._heads(ctx, ctx.layout.masked(qkv).tensor, width := ctx.layout.width(time))
        if self.history is not None:
            return self._as_frames(ctx, self._in_blocks(ctx, heads, *self._blocks(heads, ctx.lengths(time))))
        position = tf.range(width)
        return self._as_frames(ctx, self._attend(ctx, heads, position, self._penalty(position, ctx.lengths(time))))

    def _in_groups(self, ctx: BuildContext, rows: tf.Tensor, time: Dim, packed: bool) -> Value:
        layout, results = ctx.layout, []
        groups = LengthGroups.along(
            layout, time, self.num_heads, packed=packed, differentiating=ctx.trace.differentiating
        )
        for number, (group, qkv) in enumerate(zip(groups.groups, groups.split(rows), strict=True)):
            heads, role = self._parts(ctx, qkv), f"attention{number}"
            key = "penalty", id(group), self._chunk, self.history
            if self.history is not None:
                blocks, penalty = layout.once(key, functools.partial(self._blocks, heads, group.lengths))
                results.append(self._in_blocks(ctx, heads, blocks, penalty, role))
            else:
                penalty = layout.once(key, functools.partial(self._penalty, group.position, group.lengths))
                results.append(self._attend(ctx, heads, group.position, penalty, role))
        dims = (batch_dim, time, feature_of(ctx.out)[0])
        return Value(layout.reshaped(groups.joined(results), dims, packed), ctx.out, dims, packed, fill=0)

    def _blocks(self, heads: Heads, lengths: tf.Tensor) -> tuple[AttentionBlocks, tf.Tensor]:
        """With what to add to their energies. `lengths` count the keys."""
        assert self.history and self._chunk
        blocks = AttentionBlocks(heads[0], heads[1], self.history, self._chunk)
        missing = tf.where(blocks.has_key(lengths if self._chunk > 1 else None), 0.0, EXCLUDED)
        return blocks, self._earlier(blocks.query_position, blocks.key_position) + missing

    def _in_blocks(
        self, ctx: BuildContext, heads: Heads, blocks: AttentionBlocks, penalty: tf.Tensor, role: str = "attention"
    ) -> tf.Tensor:
        queries, keys, values = heads
        parts = blocks.of_queries(queries), blocks.of_keys(keys), blocks.of_keys(values)
        return blocks.joined(self._attend(ctx, parts, blocks.query_position, penalty, role))

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        parts = {"keys": self._key_size, "values": self._value_size(ctx.out)}
        return {name: tf.zeros([ctx.layout.batch_size, self.num_heads, 0, size]) for name, size in parts.items()}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        query, key, value = self._heads(ctx, self._projected(ctx, ctx.layout.batched(x).starting_with(batch_dim)), 1)
        keys, values = tf.concat([state["keys"], key], 2), tf.concat([state["values"], value], 2)
        y = self._attend(ctx, (query, keys, values), tf.shape(state["keys"])[2:3], None)
        dims = (batch_dim, feature_of(ctx.out)[0])
        return ctx.value(ctx.layout.reshaped(y, dims, False), dims), self._remembered(keys, values)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if self._chunk:
            return Reach(before=self.history, resumes=True, chunk=self._chunk)
        return Reach.everything(
            "each frame attends to all later ones. Set 'attention_left_only' or 'chunk_size', "
            "or use rf.CausalSelfAttention."
        )

    def resume(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        time = find_axis(x.data, "T")
        rows = self._projected(ctx, ctx.layout.leading(x, time))
        queries, keys, values = self._heads(ctx, rows, ctx.layout.width(time))
        keys, values = tf.concat([state["keys"], keys], 2), tf.concat([state["values"], values], 2)
        if self.history is not None:
            heads = queries, keys, values
            y = self._in_blocks(ctx, heads, *self._blocks(heads, tf.shape(keys)[2]))
        else:
            every = tf.range(sizes(keys)[2])
            position = every[sizes(state["keys"])[2] :]
            y = self._attend(ctx, (queries, keys, values), position, self._earlier(position, every))
        return self._as_frames(ctx, y), self._remembered(keys, values)

    def _projected(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        rows = as_rows(x.tensor, feature_of(x.data)[1])
        return project(ctx, rows, ctx.param("QKV"), None) if self.input_projection else rows

    def _earlier(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """From both positions: what to add to the energies, so that no query sees a key after its chunk.

        The first query starts a chunk.
        """
        chunk = self._chunk or 1
        starts = (queries if chunk == 1 else queries - tf.range(sizes(queries)[0]) % chunk)[:, None]
        visible = keys[None, :] < starts + chunk
        if self.history is not None:
            visible &= keys[None, :] >= starts - self.history
        return tf.where(visible, 0.0, EXCLUDED)

    def _penalty(self, position: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """What to add to the energies of whole sequences."""
        if self._chunk == 1:  # this hides the padding from real frames too
            return self._earlier(position, position)
        padding = tf.where(position < tf.reshape(lengths, [-1, 1, 1, 1]), 0.0, EXCLUDED)
        return padding + self._earlier(position, position) if self._chunk else padding

    def _remembered(self, keys: tf.Tensor, values: tf.Tensor) -> State:
        if self.history is None:
            return {"keys": keys, "values": values}
        first = tf.maximum(tf.shape(keys)[2] - self.history, 0)
        return {"keys": keys[:, :, first:], "values": values[:, :, first:]}

    def _as_frames(self, ctx: BuildContext, y: tf.Tensor) -> Value:
        dims = (batch_dim, find_axis(ctx.out, "T"), feature_of(ctx.out)[0])
        return ctx.value(ctx.layout.reshaped(tf.transpose(y, [0, 2, 1, 3]), dims, False), dims)

    def _heads(self, ctx: BuildContext, qkv: tf.Tensor, width: int | tf.Tensor) -> Heads:
        qkv = tf.reshape(qkv, [ctx.layout.batch_size, width, self.num_heads, qkv.shape[-1] // self.num_heads])
        return self._parts(ctx, tf.transpose(qkv, [0, 2, 1, 3]))

    def _parts(self, ctx: BuildContext, qkv: tf.Tensor) -> Heads:
        queries, keys, values = self._split(ctx, qkv)
        return queries * self._key_size**-0.5, keys, values

    def _split(self, ctx: BuildContext, qkv: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.split(qkv, [self._key_size, self._key_size, self._value_size(ctx.out)], -1))

    def _attend(
        self, ctx: BuildContext, heads: Heads, position: tf.Tensor, penalty: tf.Tensor | None, role: str = "attention"
    ) -> tf.Tensor:
        """`position` has each query's place among the keys."""
        queries, keys, values = heads
        energy = tf.matmul(queries, keys, transpose_b=True)
        if self.key_shift:
            table = ctx.input(self.key_shift)
            table = table.arranged(table.data.dims)
            energy += _relative_energy(queries, table.tensor, position, tf.range(sizes(keys)[2]))
        weights = tf.nn.softmax(energy if penalty is None else energy + penalty)
        if ctx.training and (rate := self.attention_dropout):
            weights *= dropout_factors(ctx.layout.target, tf.shape(weights), rate, ctx.seed(role), weights.dtype)
        return tf.matmul(weights, values)


def _relative_energy(queries: tf.Tensor, table: tf.Tensor, position: tf.Tensor, key_position: tf.Tensor) -> tf.Tensor:
    """Each query times the encoding of its distance to each key, without a tensor of all pairs' encodings."""
    batch, heads, count, size = sizes(queries)
    rows = table.shape[0]
    by_distance = tf.matmul(tf.reshape(queries, [-1, size]), table, transpose_b=True)
    index = table_rows(position, key_position, rows) + tf.range(count)[:, None] * rows
    return tf.gather(tf.reshape(by_distance, [batch, heads, count * rows]), index, axis=2)


def _same_lengths(dim: Dim, time: Dim) -> bool:
    """Also true for the alias of `time` that `dot` makes when both its sources have that dim."""
    is_copy = dim.is_dynamic() and dim.name.rstrip("'") == time.name and leaves(dim) == leaves(time)
    return is_copy or plain(dim) == plain(time)


class GenericAttentionLayer(Builtin, name="generic_attention"):
    """Computes an attention context: the sum of `base` over its time axis, weighted by `weights`.

    Any other axis of `base` except the features, such as the heads, must match an axis of `weights`. The output has
    those axes, then the remaining axes of `weights`, then the features.
    """

    stream_obstacle = "it sums over all frames of 'base'. Use self_attention with 'attention_left_only'."
    takes = "none"

    weights: LayerRef = option("The weights, usually from `softmax_over_spatial`.")
    base: LayerRef = option("The values to attend over, such as the encoder's output.")
    auto_squeeze: bool = option("Removes axes of size 1 that only `weights` has.", default=True)

    def _pairing(self, path: str, weights: Data, base: Data) -> tuple[dict[Dim, Dim], list[Dim]]:
        """What each dim of the base is called in the matrix multiplication, and the output's dims."""
        with in_option("base"):
            time = find_axis(base, "T")
        # Of two axes with those lengths, the last is the one that softmax_over_spatial normalised.
        summed = next((dim for dim in reversed(weights.dims) if _same_lengths(dim, time)), None)
        if summed is None:
            with in_option("weights"):
                raise clash(weights, base, find_axis(weights, "T"), time)
        heads, rest = without(base.dims, batch_dim, time, base.feature_dim), without(weights.dims, batch_dim, summed)
        pairs = match_dims(*(Data(path, dims, feature_dim=None) for dims in (heads, rest)))
        if lone := without(heads, *pairs):
            raise Error(
                f"the axis {lone[0]} of the base {base.name!r} {base} has no partner in the weights {weights.name!r} "
                f"{weights}. Give both the same number of heads, or merge it into the features with merge_dims."
            )
        own = [dim for dim in without(rest, *pairs.values()) if not (self.auto_squeeze and dim.dimension == 1)]
        out = [*([batch_dim] if batch_dim in (*weights.dims, *base.dims) else []), *map(pairs.__getitem__, heads), *own]
        if feature := base.feature_dim:
            pairs[feature] = alias(feature, path) if feature in weights.dims else feature
            out.append(pairs[feature])
        return {batch_dim: batch_dim, time: summed} | pairs, out

    def infer(self, ctx: InferContext) -> Data:
        weights, base = ctx.input(self.weights), ctx.input(self.base)
        need_float(base)
        need_same_dtype([base, weights])
        return Data(ctx.path, self._pairing(ctx.path, weights, base)[1], base.dtype)

    def build(self, ctx: BuildContext) -> Value:
        weights, base = ctx.layout.masked(ctx.input(self.weights)), ctx.layout.masked(ctx.input(self.base))
        names, out = self._pairing(ctx.path, weights.data, base.data)
        base = base.like(base.tensor, [names[dim] for dim in base.dims])
        if ones := without(weights.dims, *base.dims, *out):
            squeezed = tf.squeeze(weights.tensor, [weights.axis(dim) for dim in ones])
            weights = weights.like(squeezed, without(weights.dims, *ones))
        return ctx.shared_einsum(weights, base, out)
