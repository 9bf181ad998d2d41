"""The Transformer's encoder (Vaswani et al., 2017), with the norm before each block."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import Tensor, axis_of, need_float, static_size
from tflayers.frontend.nn.attention import SelfAttention
from tflayers.frontend.nn.blocks import FeedForward, Function, Recipe, WithDropout, as_dim, as_positions, given, made
from tflayers.frontend.nn.linear import Embedding, Linear
from tflayers.frontend.nn.module import Module, Sequential
from tflayers.frontend.nn.normalization import LayerNorm
from tflayers.frontend.nn.positional_encoding import sinusoidal_positional_encoding
from tflayers.frontend.ops.elementwise import combine_bc
from tflayers.options import Count, Share
from tflayers.tensor import Dim

__all__ = ["TransformerEncoder", "TransformerEncoderLayer"]

_DEFAULT_DIM = Dim(512, name="encoder")


class TransformerEncoderLayer(WithDropout):
    """`ff`, `self_att` and `norm` each take a class, what `rf.build_dict` gives, or a module to copy."""

    def __init__(
        self,
        out_dim: Dim = _DEFAULT_DIM,
        *,
        ff: Recipe = FeedForward,
        dropout: float = 0.1,
        num_heads: int | Dim = 8,
        self_att: Recipe = None,
        att_dropout: float = 0.1,
        norm: Recipe = LayerNorm,
    ) -> None:
        super().__init__(dropout)
        self.out_dim = out_dim
        dims: dict[str, Any] = dict.fromkeys(("in_dim", "proj_dim", "key_dim_total", "value_dim_total"), out_dim)
        attention = SelfAttention if self_att is None else self_att
        self.self_att = made(attention, "self_att", **dims, num_heads=num_heads, att_dropout=att_dropout)
        self.self_att_layer_norm = made(norm, "norm", out_dim)
        self.ff = made(ff, "ff", out_dim, dropout=dropout)
        self.ff_layer_norm = made(norm, "norm", out_dim)

    def __call__(self, x: Tensor, *, spatial_dim: Dim) -> Tensor:
        x += self._dropped(self.self_att(self.self_att_layer_norm(x), axis=spatial_dim), self.out_dim)
        return x + self._dropped(self.ff(self.ff_layer_norm(x)), self.out_dim)


class TransformerEncoder(WithDropout):
    """Encodes labels of `vocab_dim`. For features of that dim, set `input_embedding` to `rf.Linear`.

    With `input_embedding=None`, the source has the `model_dim` already, and is not scaled. By default, an embedding is
    scaled by the root of `model_dim`, and the input has `dropout` too.
    """

    def __init__(
        self,
        vocab_dim: Dim,
        model_dim: Dim | int = _DEFAULT_DIM,
        *,
        num_layers: int,
        ff: Recipe = None,
        pos_enc: Function | None = sinusoidal_positional_encoding,
        dropout: float = 0.1,
        num_heads: int | Dim = 8,
        att_dropout: float = 0.1,
        norm: Recipe = LayerNorm,
        layer: Recipe = None,
        layer_opts: Mapping[str, Any] | None = None,
        embed_dim: Dim | None = None,
        input_embedding: Recipe = Embedding,
        input_embedding_scale: float | None = None,
        input_dropout: float | None = None,
        sequential: Callable[..., Any] = Sequential,
    ) -> None:
        super().__init__(dropout)
        self.vocab_dim, self.embed_dim = vocab_dim, embed_dim
        self.model_dim = self.out_dim = model_dim = as_dim(model_dim, "model_dim")
        idle = given(embed_dim=embed_dim, input_embedding_scale=input_embedding_scale)
        if input_embedding is None and idle:
            raise user_error(f"{next(iter(idle))!r} needs an 'input_embedding'. Leave it out.")
        self.input_embedding = input_embedding
        if input_embedding is not None and not isinstance(input_embedding, Module):
            self.input_embedding = made(input_embedding, "input_embedding", vocab_dim, embed_dim or model_dim)
        self.input_embedding_proj = None if embed_dim is None else Linear(embed_dim, model_dim, with_bias=False)
        self.pos_enc = as_positions(pos_enc, embed_dim or model_dim)
        scale = checked("input_embedding_scale", input_embedding_scale, float | None)
        self.input_embedding_scale = math.sqrt(static_size(model_dim, "model_dim")) if scale is None else scale
        self.input_dropout = checked("input_dropout", dropout if input_dropout is None else input_dropout, Share)
        own = given(ff=ff) | dict(layer_opts or {})
        shared = {"out_dim": model_dim, "dropout": dropout, "norm": norm}
        shared |= {"num_heads": num_heads, "att_dropout": att_dropout}
        layer, count = TransformerEncoderLayer if layer is None else layer, checked("num_layers", num_layers, Count)
        self.layers = sequential([made(layer, "layer", own=own, **shared) for _ in range(count)])
        self.final_layer_norm = made(norm, "norm", model_dim)

    def __call__(
        self, source: Tensor, *, spatial_dim: Dim, collected_outputs: dict[str, Tensor] | None = None
    ) -> Tensor:
        """`collected_outputs` is given each layer's."""
        x = source if self.input_embedding is None else self.input_embedding(source)
        feature = axis_of(need_float(x), self.embed_dim or self.model_dim, "model_dim")
        x = x if self.input_embedding is None else x * self.input_embedding_scale
        if self.pos_enc is not None:
            x = combine_bc(x, "add", self.pos_enc(spatial_dim=spatial_dim, feat_dim=feature))
        x = self._dropped(x, feature, self.input_dropout)
        x = x if self.input_embedding_proj is None else self.input_embedding_proj(x)
        y: Tensor = self.final_layer_norm(self.layers(x, spatial_dim=spatial_dim, collected_outputs=collected_outputs))
        return y
