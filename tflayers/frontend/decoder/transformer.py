"""The Transformer's decoder (Vaswani et al., 2017), with the norm before each block. Without an encoder, an LM."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import session
from tflayers.frontend.core.structures import State
from tflayers.frontend.core.tensor import Tensor, static_size
from tflayers.frontend.nn.attention import CrossAttention
from tflayers.frontend.nn.blocks import (
    FeedForward,
    FeedForwardGated,
    Function,
    Recipe,
    WithDropout,
    as_dim,
    as_positions,
    given,
    made,
    make_norm,
)
from tflayers.frontend.nn.causal_attention import CausalSelfAttention
from tflayers.frontend.nn.linear import Embedding, Linear
from tflayers.frontend.nn.module import Sequential
from tflayers.frontend.nn.normalization import LayerNorm
from tflayers.frontend.nn.positional_encoding import sinusoidal_positional_encoding
from tflayers.frontend.ops.creation import zeros
from tflayers.frontend.ops.elementwise import combine_bc
from tflayers.frontend.ops.gather import gather
from tflayers.frontend.ops.masks import size_of
from tflayers.options import Count, Share
from tflayers.tensor import Dim, single_step_dim

__all__ = ["FeedForward", "FeedForwardGated", "TransformerDecoder", "TransformerDecoderLayer", "make_norm"]

_DEFAULT_DIM = Dim(512, name="decoder")


class TransformerDecoderLayer(WithDropout):
    """`ff`, `self_att`, `cross_att` and `norm` each take a class, what `rf.build_dict` gives, or a module to copy."""

    def __init__(
        self,
        encoder_dim: Dim | None,
        out_dim: Dim = _DEFAULT_DIM,
        *,
        ff: Recipe = FeedForward,
        ff_dim: Dim | int | None = None,
        ff_activation: Function | None = None,
        dropout: float = 0.1,
        num_heads: int | Dim = 8,
        self_att: Recipe = None,
        self_att_opts: Mapping[str, Any] | None = None,
        att_dropout: float = 0.1,
        cross_att: Recipe = None,
        norm: Recipe = LayerNorm,
    ) -> None:
        super().__init__(dropout)
        self.encoder_dim, self.out_dim = encoder_dim, out_dim
        heads: dict[str, Any] = dict.fromkeys(("proj_dim", "key_dim_total", "value_dim_total"), out_dim)
        heads |= {"num_heads": num_heads, "att_dropout": att_dropout}
        attention = CausalSelfAttention if self_att is None else self_att
        self.self_att = made(attention, "self_att", own=self_att_opts, in_dim=out_dim, **heads)
        self.self_att_layer_norm = make_norm(norm, out_dim)
        self.cross_att: Any = None
        if encoder_dim is not None:
            attention = CrossAttention if cross_att is None else cross_att
            self.cross_att = made(attention, "cross_att", encoder_dim=encoder_dim, query_in_dim=out_dim, **heads)
            self.cross_att_layer_norm = make_norm(norm, out_dim)
        elif cross_att is not None:
            raise user_error("'cross_att' needs an 'encoder_dim'")
        self.ff = made(ff, "ff", out_dim, own=given(ff_dim=ff_dim, activation=ff_activation), dropout=dropout)
        self.ff_layer_norm = make_norm(norm, out_dim)

    @returnn_arguments("capacity")
    def default_initial_state(self, *, batch_dims: Iterable[Dim]) -> State:
        return State(self_att=self.self_att.default_initial_state(batch_dims=batch_dims))

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        if self.cross_att is None:
            raise user_error("the decoder was made without an 'encoder_dim', so it reads no encoder")
        return State(cross_att=self.cross_att.transform_encoder(encoder, axis=axis))

    def __call__(
        self, x: Tensor, *, spatial_dim: Dim, state: State, encoder: State | None = None
    ) -> tuple[Tensor, State]:
        attended, history = self.self_att(self.self_att_layer_norm(x), axis=spatial_dim, state=state["self_att"])
        x += self._dropped(attended, self.out_dim)
        if self.cross_att is not None:
            if encoder is None:
                raise user_error("the argument 'encoder' is missing. Give what transform_encoder returns.")
            x += self._dropped(self.cross_att(self.cross_att_layer_norm(x), encoder["cross_att"]), self.out_dim)
        return x + self._dropped(self.ff(self.ff_layer_norm(x)), self.out_dim), State(self_att=history)


class TransformerDecoder(WithDropout):
    """From labels to the logits of those that follow, over an axis or one step at a time.

    From behavior_version 20, the logits share the embedding, which is scaled by the root of `model_dim`, and the input
    has `dropout` too. `share_embedding`, `input_embedding_scale` and `input_dropout` choose otherwise.
    """

    @returnn_arguments("input_embedding")
    def __init__(
        self,
        encoder_dim: Dim | None,
        vocab_dim: Dim,
        model_dim: Dim | int = _DEFAULT_DIM,
        *,
        num_layers: int,
        ff: Recipe = None,
        ff_dim: Dim | int | None = None,
        ff_activation: Function | None = None,
        pos_enc: Function | None = sinusoidal_positional_encoding,
        dropout: float = 0.1,
        num_heads: int | Dim = 8,
        att_dropout: float = 0.1,
        norm: Recipe = LayerNorm,
        layer: Recipe = None,
        layer_opts: Mapping[str, Any] | None = None,
        embed_dim: Dim | None = None,
        share_embedding: bool | None = None,
        input_embedding_scale: float | None = None,
        input_dropout: float | None = None,
        logits_with_bias: bool = False,
        sequential: Callable[..., Any] = Sequential,
    ) -> None:
        super().__init__(dropout)
        self.encoder_dim, self.vocab_dim, self.embed_dim = encoder_dim, vocab_dim, embed_dim
        self.model_dim = model_dim = as_dim(model_dim, "model_dim")
        is_recent = session().behavior_version >= 20
        self.input_embedding = Embedding(vocab_dim, embed_dim or model_dim)
        self.input_embedding_proj = None if embed_dim is None else Linear(embed_dim, model_dim, with_bias=False)
        self.pos_enc = as_positions(pos_enc, embed_dim or model_dim)
        usual = math.sqrt(static_size(model_dim, "model_dim")) if is_recent else 1.0
        self.input_embedding_scale = usual if input_embedding_scale is None else input_embedding_scale
        input_dropout = dropout * is_recent if input_dropout is None else input_dropout
        self.input_dropout = checked("input_dropout", input_dropout, Share)
        own = given(ff=ff, ff_dim=ff_dim, ff_activation=ff_activation) | dict(layer_opts or {})
        shared = {"encoder_dim": encoder_dim, "out_dim": model_dim, "dropout": dropout, "norm": norm}
        shared |= {"num_heads": num_heads, "att_dropout": att_dropout}
        layer, count = TransformerDecoderLayer if layer is None else layer, checked("num_layers", num_layers, Count)
        self.layers = sequential([made(layer, "layer", own=own, **shared) for _ in range(count)])
        self.final_layer_norm = make_norm(norm, model_dim)
        self.logits = Linear(model_dim, vocab_dim, with_bias=logits_with_bias)
        can_share = embed_dim in (None, model_dim)
        if share_embedding and not can_share:
            raise user_error("'share_embedding' needs an embedding of the model_dim. Leave out 'embed_dim'.")
        if share_embedding or (share_embedding is None and can_share and is_recent and not logits_with_bias):
            self.logits.weight = self.input_embedding.weight

    @returnn_arguments("capacity")
    def default_initial_state(self, *, batch_dims: Iterable[Dim]) -> State:
        dims = list(batch_dims)
        states = {name: layer.default_initial_state(batch_dims=dims) for name, layer in self.layers.items()}
        return State(states, pos=zeros([], dtype="int32"))

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        """The keys and values of the encoder's frames, for each layer."""
        return State({name: layer.transform_encoder(encoder, axis=axis) for name, layer in self.layers.items()})

    def __call__(
        self,
        source: Tensor,
        *,
        spatial_dim: Dim,
        state: State,
        encoder: State | None = None,
        collected_outputs: dict[str, Tensor] | None = None,
        output_only_last_frame: bool = False,
    ) -> tuple[Tensor, State]:
        """The logits, and the state for what follows. `spatial_dim` may be `single_step_dim`."""
        if not isinstance(state, dict) or "pos" not in state:
            raise user_error(f"'state' must be what default_initial_state or the last call gave, not {show(state)}")
        if encoder is not None and not isinstance(encoder, dict):
            raise user_error(f"'encoder' must be what transform_encoder gave, not {show(encoder)}")
        x, feature = self.input_embedding(source) * self.input_embedding_scale, self.input_embedding.out_dim
        if self.pos_enc is not None:
            x = combine_bc(x, "add", self.pos_enc(spatial_dim=spatial_dim, feat_dim=feature, offset=state["pos"]))
        x = self._dropped(x, feature, self.input_dropout)
        x = x if self.input_embedding_proj is None else self.input_embedding_proj(x)
        after = State(pos=state["pos"] + (1 if spatial_dim == single_step_dim else size_of(spatial_dim)))
        for name, layer in self.layers.items():
            x, after[name] = layer(x, spatial_dim=spatial_dim, state=state[name], encoder=encoder and encoder[name])
            if collected_outputs is not None:
                collected_outputs[name] = x
        if output_only_last_frame and spatial_dim != single_step_dim:
            x = gather(x, indices=size_of(spatial_dim) - 1, axis=spatial_dim, clip_to_valid=True)
        return self.logits(self.final_layer_norm(x)), after
