"""Scaled dot-product attention with several heads."""

from __future__ import annotations

import math
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.dims import has_ragged_lengths, unused_alias
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend, session, setting
from tflayers.frontend.core.structures import State
from tflayers.frontend.core.tensor import Tensor, like, need_float, own_axis_of, static_size, with_feature
from tflayers.frontend.init import Glorot
from tflayers.frontend.nn.dropout import dropout
from tflayers.frontend.nn.linear import Linear
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.nn.positional_encoding import LearnedRelativePositionalEncoding, relative_positional_encoding
from tflayers.frontend.ops.elementwise import combine_bc, compare_bc, where
from tflayers.frontend.ops.gather import gather
from tflayers.frontend.ops.masks import range_over_dim, size_of
from tflayers.frontend.ops.matmul import matmul
from tflayers.frontend.ops.reduce import softmax
from tflayers.frontend.ops.reshape import merge_dims, renamed, split, split_dims
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.layers.multi_head_attention import EXCLUDED
from tflayers.options import PositiveInt, Share
from tflayers.tensor import Dim, single_step_dim


def _broadcasts(given: bool | None) -> bool:
    return setting("rf_att_dropout_broadcast", session().behavior_version < 19) if given is None else given


def _weighted(energy: Tensor, values: Tensor, axis: Dim, rate: float, broadcast: bool | None) -> Tensor:
    weights = dropout(softmax(energy, axis=axis), rate, axis=axis if _broadcasts(broadcast) else None)
    y = matmul(weights, values, reduce=axis)
    return with_feature(y, values.feature_dim if values.feature_dim in y.dims else None)


def energies(query: Tensor, keys: Tensor, key_dim: Dim, scale: float | None = None) -> Tensor:
    return matmul(query * (static_size(key_dim, "key_dim") ** -0.5 if scale is None else scale), keys, reduce=key_dim)


def up_to(position: Tensor, energy: Tensor, axis: Dim) -> Tensor:
    visible = compare_bc(range_over_dim(axis), "less_equal", position)
    return where(visible, energy, -math.inf, allow_broadcast_all_sources=True)


def dot_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    key_dim: Dim,
    axis: Dim,
    att_dropout: float = 0.0,
    att_dropout_broadcast: bool | None = None,
    causal_query_spatial_dim: Dim | None = None,
    scale: float | None = None,
) -> Tensor:
    """The values' mean along `axis`, weighted by the softmax of the keys' scaled dot products with the query.

    Along `causal_query_spatial_dim`, which may be `axis`, a query sees the keys up to its own position.
    """
    own_axis_of(need_float(keys, "keys"), own_axis_of(need_float(values, "values"), axis))
    if causal_query_spatial_dim is not None and axis in need_float(query, "query").dims:
        keys, values, axis = as_keys(axis, keys, values)
    energy = energies(need_float(query, "query"), keys, key_dim, checked("scale", scale, float | None))
    if causal_query_spatial_dim is not None:
        own = range_over_dim(own_axis_of(query, causal_query_spatial_dim, "causal_query_spatial_dim"))
        energy = up_to(own, energy, axis)
    return _weighted(energy, values, axis, att_dropout, att_dropout_broadcast)


class Heads(Module):
    """The dims of the heads, and the projection of their joined results."""

    proj: Linear | None

    def __init__(
        self,
        proj_dim: Dim | None,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        att_dropout: float,
        att_dropout_broadcast: bool | None,
    ) -> None:
        count = checked("num_heads", num_heads.dimension if isinstance(num_heads, Dim) else num_heads, PositiveInt)
        sizes = static_size(key_dim_total, "key_dim_total"), static_size(value_dim_total, "value_dim_total")
        if any(size % count for size in sizes):
            raise user_error(f"'num_heads' is {count}, which must divide the {sizes[0]} keys and the {sizes[1]} values")
        self.num_heads = num_heads if isinstance(num_heads, Dim) else Dim(count, name="heads")
        self.key_dim_total, self.value_dim_total = key_dim_total, value_dim_total
        self.key_dim_per_head = Dim(sizes[0] // count, name="key")
        self.value_dim_per_head = Dim(sizes[1] // count, name="value")
        self.out_dim = proj_dim or value_dim_total
        self.att_dropout = checked("att_dropout", att_dropout, Share)
        self.att_dropout_broadcast = _broadcasts(checked("att_dropout_broadcast", att_dropout_broadcast, bool | None))

    def _split(self, x: Tensor, dim: Dim, *parts: Dim) -> tuple[Tensor, ...]:
        """`dim` holds the parts of the first head, then those of the second, and so on."""
        one_head = sum(parts[1:], parts[0])
        x = split_dims(x, axis=dim, dims=[self.num_heads, one_head])
        return split(x, axis=one_head, out_dims=parts) if len(parts) > 1 else (x,)

    def _projected(self, y: Tensor) -> Tensor:
        return with_feature(y, self.value_dim_total) if self.proj is None else self.proj(y)

    @property
    def _head_dims(self) -> list[Dim]:
        """The axes that tell the heads of the queries apart. The keys and values have only the first."""
        return [self.num_heads]

    def _joined(self, energy: Tensor, values: Tensor, axis: Dim) -> Tensor:
        y = _weighted(energy, values, axis, self.att_dropout, self.att_dropout_broadcast)
        return merge_dims(y, dims=[*self._head_dims, self.value_dim_per_head], out_dim=self.value_dim_total)[0]

    def _attended(self, energy: Tensor, values: Tensor, axis: Dim) -> Tensor:
        return self._projected(self._joined(energy, values, axis))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, kv_axis: Dim) -> Tensor:
        return self._attended(energies(q, k, self.key_dim_per_head), v, kv_axis)


class SelfAttentionBase(Heads):
    """`qkv` gives each head's query, key and value in turn. Without a `proj_dim` there is no `proj`."""

    def __init__(
        self,
        in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(proj_dim, key_dim_total, value_dim_total, num_heads, att_dropout, att_dropout_broadcast)
        self.in_dim, self.qkv_dim_total = in_dim, 2 * key_dim_total + value_dim_total
        self.qkv = Linear(in_dim, self.qkv_dim_total, with_bias=with_bias)
        self.proj = None if proj_dim is None else Linear(value_dim_total, proj_dim, with_bias=with_bias)

    def forward_qkv(self, source: Tensor) -> tuple[Tensor, ...]:
        return self._apart(self.qkv(source))

    def _apart(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return self._split(
            qkv, self.qkv_dim_total, self.key_dim_per_head, self.key_dim_per_head, self.value_dim_per_head
        )

    def _fused(
        self, source: Tensor, axis: Dim, *, table: Tensor | None = None, **limits: int | None
    ) -> tuple[Tensor | None, tuple[Tensor, ...]]:
        """The result, if the backend has one step for it, and in any case the queries, keys and values.

        `limits` are the options of the layer `self_attention` that say which keys a query sees.
        """
        own_axis_of(need_float(source), axis)
        methods = type(self).forward_qkv, type(self).attention
        if methods != (SelfAttentionBase.forward_qkv, Heads.attention) or {"forward_qkv", "attention"} & {*vars(self)}:
            return None, self.forward_qkv(source)
        qkv, raw = self.qkv(source), None
        out = like(
            qkv, [*qkv.remaining_dims(self.qkv_dim_total), self.value_dim_total], feature_dim=self.value_dim_total
        )
        if not has_ragged_lengths(axis) and not (self.att_dropout and self.att_dropout_broadcast):
            att_dropout = self.att_dropout, get_run_ctx().is_train_flag_enabled(func=dropout)
            sizes = self.num_heads.dimension, self.key_dim_total.dimension
            raw = backend().fused("self_attention", qkv, axis, sizes, limits, att_dropout, table, out)
        return None if raw is None else self._projected(out.holding(raw)), self._apart(qkv)


def as_keys(axis: Dim, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Dim]:
    """The keys' frames need a dim of their own, beside that of the queries."""
    kv_axis = unused_alias(axis, k)
    return renamed(k, axis, kv_axis), renamed(v, axis, kv_axis), kv_axis


class SelfAttention(SelfAttentionBase):
    """Each frame attends over its whole sequence."""

    def __call__(self, source: Tensor, *, axis: Dim) -> Tensor:
        y, (q, k, v) = self._fused(source, axis)
        if y is not None:
            return y
        k, v, kv_axis = as_keys(axis, k, v)
        return self.attention(q, k, v, kv_axis=kv_axis)


class RelPosSelfAttention(SelfAttentionBase):
    """Self-attention whose keys are shifted by an encoding of their distance to the query.

    By default as in Transformer-XL. With `learnable_pos_emb`, and without `with_linear_pos`, `with_pos_bias` and
    `separate_pos_emb_per_head`, it is Shaw's, which is one layer. With `chunk_size`, a frame attends only to its own
    chunk of so many frames and to the `history` before that, by default all. Shaw's form then streams.
    """

    def __init__(
        self,
        in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        with_bias: bool = True,
        with_linear_pos: bool = True,
        with_pos_bias: bool = True,
        learnable_pos_emb: bool = False,
        learnable_pos_emb_clipping: int = 16,
        separate_pos_emb_per_head: bool = True,
        pos_emb_dropout: float = 0.0,
        att_dropout: float = 0.1,
        chunk_size: int | None = None,
        history: int | None = None,
    ) -> None:
        sizes: dict[str, Any] = {"key_dim_total": key_dim_total, "value_dim_total": value_dim_total}
        super().__init__(in_dim, proj_dim, **sizes, num_heads=num_heads, with_bias=with_bias, att_dropout=att_dropout)
        self.separate_pos_emb_per_head = checked("separate_pos_emb_per_head", separate_pos_emb_per_head, bool)
        self.chunk_size = checked("chunk_size", chunk_size, PositiveInt | None)
        self.history = checked("history", history, PositiveInt | None)
        if history and not chunk_size:
            raise user_error("'history' needs 'chunk_size'. Set that to 1 for causal attention.")
        self.pos_emb_dropout = checked("pos_emb_dropout", pos_emb_dropout, Share)
        shift_dim = key_dim_total if separate_pos_emb_per_head else self.key_dim_per_head
        self.pos_emb_feat_dim = in_dim if with_linear_pos else shift_dim
        self.linear_pos = Linear(in_dim, shift_dim, with_bias=False) if with_linear_pos else None
        self.learned_pos_emb: LearnedRelativePositionalEncoding | None = None
        if learnable_pos_emb:
            clipping = learnable_pos_emb_clipping
            self.learned_pos_emb = LearnedRelativePositionalEncoding(self.pos_emb_feat_dim, clipping=clipping)
        self.pos_bias_u, self.pos_bias_v = (
            Parameter([self.num_heads, self.key_dim_per_head], initial=Glorot()) if with_pos_bias else None
            for _ in "uv"
        )

    def __call__(self, source: Tensor, *, axis: Dim) -> Tensor:
        own_axis_of(need_float(source), axis)
        is_shaws = self.linear_pos is None and self.pos_bias_u is None and not self.separate_pos_emb_per_head
        if self.learned_pos_emb is not None and is_shaws and not self.pos_emb_dropout:
            limits = {"chunk_size": self.chunk_size, "history": self.history}
            y, (q, k, v) = self._fused(source, axis, table=self.learned_pos_emb.pos_emb, **limits)
            if y is not None:
                return y
        else:
            q, k, v = self.forward_qkv(source)
        k, v, kv_axis = as_keys(axis, k, v)
        return self._attended(self._in_chunks(self._energies(q, k, axis, kv_axis), axis, kv_axis), v, kv_axis)

    def _energies(self, q: Tensor, k: Tensor, axis: Dim, kv_axis: Dim, earlier: int | Tensor | None = None) -> Tensor:
        """`earlier` counts the keys that come before the first query. A single step's query is the last key."""
        is_step = axis == single_step_dim
        shifts, distance = self._shifts(axis, kv_axis if is_step or earlier is not None else axis, earlier)
        by_content, by_distance = (
            energies(q if bias is None else q + bias, keys, self.key_dim_per_head)
            for bias, keys in ((self.pos_bias_u, k), (self.pos_bias_v, shifts))
        )
        if is_step:
            return by_content + by_distance
        index = combine_bc(combine_bc(range_over_dim(kv_axis), "sub", range_over_dim(axis)), "add", size_of(axis) - 1)
        return by_content + gather(by_distance, indices=index, axis=distance)

    def _in_chunks(self, energy: Tensor, axis: Dim, kv_axis: Dim) -> Tensor:
        if self.chunk_size is None:
            return energy
        from_start = combine_bc(
            range_over_dim(kv_axis), "sub", range_over_dim(axis) // self.chunk_size * self.chunk_size
        )
        visible = from_start < self.chunk_size
        return where(visible & (from_start >= -self.history) if self.history else visible, energy, EXCLUDED)

    def _shifts(self, queries: Dim, keys: Dim, offset: int | Tensor | None) -> tuple[Tensor, Dim]:
        dims: dict[str, Any] = {"query_spatial_dim": queries, "key_value_spatial_dim": keys, "query_offset": offset}
        if self.learned_pos_emb is None:
            shifts, distance = relative_positional_encoding(**dims, feat_dim=self.pos_emb_feat_dim)
        else:
            shifts, distance = self.learned_pos_emb(**dims)
        shifts = dropout(shifts, self.pos_emb_dropout)
        shifts = shifts if self.linear_pos is None else self.linear_pos(shifts)
        if self.separate_pos_emb_per_head:
            (shifts,) = self._split(shifts, self.key_dim_total, self.key_dim_per_head)
        return shifts, distance


class CrossAttention(Heads):
    """Queries attend over an encoder's frames, which `transform_encoder` prepares once."""

    def __init__(
        self,
        encoder_dim: Dim,
        query_in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(proj_dim, key_dim_total, value_dim_total, num_heads, att_dropout, att_dropout_broadcast)
        self.encoder_dim, self.query_in_dim = encoder_dim, query_in_dim
        self.kv = Linear(encoder_dim, key_dim_total + value_dim_total, with_bias=with_bias)
        self.q = Linear(query_in_dim, key_dim_total, with_bias=with_bias)
        self.proj = None if proj_dim is None else Linear(value_dim_total, proj_dim, with_bias=with_bias)

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        own_axis_of(need_float(encoder, "encoder"), axis)
        k, v = self._split(self.kv(encoder), self.kv.out_dim, self.key_dim_per_head, self.value_dim_per_head)
        return State(k=k, v=v, kv_axis=axis)

    def __call__(self, q: Tensor, encoder: State) -> Tensor:
        if not isinstance(encoder, dict) or not {"k", "v", "kv_axis"} <= encoder.keys():
            raise user_error(f"'encoder' must be what transform_encoder gave, not {show(encoder)}")
        (query,) = self._split(self.q(q), self.key_dim_total, self.key_dim_per_head)
        k, v, axis = encoder["k"], encoder["v"], encoder["kv_axis"]
        if axis in query.dims:
            k, v, axis = as_keys(axis, k, v)
        return self.attention(query, k, v, kv_axis=axis)
