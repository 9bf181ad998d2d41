"""The Conformer (Gulati et al., 2020): attention and convolution between two half feed-forward steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import Tensor, axis_of, need_float, static_size, with_feature
from tflayers.frontend.nn.attention import RelPosSelfAttention
from tflayers.frontend.nn.blocks import (
    FeedForward,
    Function,
    Recipe,
    WithDropout,
    as_dim,
    as_function,
    as_positions,
    given,
    made,
    make_norm,
)
from tflayers.frontend.nn.conv import Conv1d, Conv2d
from tflayers.frontend.nn.linear import Linear, gating
from tflayers.frontend.nn.module import Module, ModuleList, Sequential
from tflayers.frontend.nn.normalization import BatchNorm, LayerNorm
from tflayers.frontend.ops.concat import pad
from tflayers.frontend.ops.conv import Sizes, make_conv_out_spatial_dims, max_pool
from tflayers.frontend.ops.elementwise import relu, swish
from tflayers.frontend.ops.reshape import expand_dim, merge_dims
from tflayers.options import Count, Share
from tflayers.tensor import Dim

__all__ = [
    "ConformerConvBlock",
    "ConformerConvSubsample",
    "ConformerEncoder",
    "ConformerEncoderLayer",
    "ConformerPositionwiseFeedForward",
    "make_ff",
    "make_norm",
]

DEFAULT_DIM = Dim(512, name="encoder")
_SHAWS_ATTENTION = {"class": RelPosSelfAttention, "learnable_pos_emb": True} | dict.fromkeys(
    ("with_linear_pos", "with_pos_bias", "separate_pos_emb_per_head"), False
)


class ConformerPositionwiseFeedForward(FeedForward):
    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: Dim | int | None = None,
        dropout: float = 0.1,
        activation: Function = swish,
        with_bias: bool = True,
    ) -> None:
        super().__init__(out_dim, ff_dim=ff_dim, dropout=dropout, activation=activation, with_bias=with_bias)


def make_ff(
    *,
    out_dim: Dim,
    ff: Recipe = None,
    ff_dim: Dim | int | None = None,
    ff_activation: Function | None = None,
    dropout: float = 0.1,
) -> Any:
    """A new feed-forward module from the options of a Conformer layer."""
    own = given(ff_dim=ff_dim, activation=ff_activation)
    return made(ConformerPositionwiseFeedForward if ff is None else ff, "ff", out_dim, own=own, dropout=dropout)


class ConformerConvBlock(Module):
    """A gated linear unit, a depthwise convolution, `norm`, swish and a linear map.

    If it is `causal`, it reads no later frames.
    """

    def __init__(
        self, out_dim: Dim, *, kernel_size: int, norm: Callable[[Tensor], Tensor], causal: bool = False
    ) -> None:
        self.out_dim, self._before = out_dim, kernel_size - 1 if checked("causal", causal, bool) else 0
        padding = "valid" if causal else "same"
        self.positionwise_conv1 = Linear(out_dim, 2 * out_dim)
        self.depthwise_conv = Conv1d(out_dim, out_dim, kernel_size, groups=out_dim.dimension, padding=padding)
        self.positionwise_conv2 = Linear(out_dim, out_dim)
        self.norm = norm

    def __call__(self, inp: Tensor, *, spatial_dim: Dim) -> Tensor:
        x, _ = gating(self.positionwise_conv1(inp), out_dim=self.out_dim)
        if self._before:
            x, (spatial_dim,) = pad(x, axes=[spatial_dim], padding=[(self._before, 0)], value=0.0)
        x, _ = self.depthwise_conv(x, in_spatial_dim=spatial_dim)
        return self.positionwise_conv2(swish(self.norm(x)))


class ConformerConvSubsample(Module):
    """2D convolutions over time and features, each with an activation and perhaps a max pool.

    `out_dims` are their channels. The result's `out_dim` joins what is left of the features with the last of them.
    """

    def __init__(
        self,
        in_dim: Dim,
        *,
        out_dims: Sequence[Dim | int],
        filter_sizes: Sequence[Sizes],
        strides: Sequence[int | Sequence[int]] | None = None,
        pool_sizes: Sequence[int | Sequence[int]] | None = None,
        activation: Function = relu,
        padding: str = "same",
    ) -> None:
        strides = [1] * len(out_dims) if strides is None else strides
        if not 0 < len(out_dims) == len(filter_sizes) == len(strides) >= len(pool_sizes or ()):
            raise user_error(
                "'out_dims', 'filter_sizes' and 'strides' need one entry for each conv; 'pool_sizes' at most"
            )
        self.in_dim, self.pool_sizes = in_dim, list(pool_sizes or ())
        self.activation, self._channel = as_function(activation, "activation"), Dim(1, name="channel")
        channels = [self._channel, *(as_dim(dim, "out_dims") for dim in out_dims)]
        self.conv_layers = ModuleList(
            Conv2d(channels[n], channels[n + 1], size, padding=padding, strides=stride)
            for n, (size, stride) in enumerate(zip(filter_sizes, strides, strict=True))
        )
        self.out_dim = self._spatial_dims(Dim())[1] * channels[-1]

    def _spatial_dims(self, time: Dim) -> list[Dim]:
        dims = [time, self.in_dim]
        for number, conv in enumerate(self.conv_layers):
            options = {"filter_size": conv.filter_size, "padding": conv.padding, "strides": conv.strides}
            dims = make_conv_out_spatial_dims(dims, **options)
            for size in self.pool_sizes[number : number + 1]:
                dims = make_conv_out_spatial_dims(dims, filter_size=size, padding="same", strides=size)
        return dims

    def get_out_spatial_dim(self, in_spatial_dim: Dim) -> Dim:
        return self._spatial_dims(in_spatial_dim)[0]

    def __call__(self, source: Tensor, *, in_spatial_dim: Dim) -> tuple[Tensor, Dim]:
        dims = [in_spatial_dim, axis_of(need_float(source), self.in_dim, "in_dim")]
        x = expand_dim(source, self._channel)
        for number, conv in enumerate(self.conv_layers):
            x, dims = conv(x, in_spatial_dims=dims)
            x = self.activation(x)
            for size in self.pool_sizes[number : number + 1]:
                x, dims = max_pool(x, in_spatial_dims=dims, pool_size=size, padding="same")
        x, _ = merge_dims(x, dims=[dims[1], self.conv_layers[-1].out_dim], out_dim=self.out_dim)
        return with_feature(x, self.out_dim), dims[0]


class ConformerEncoderLayer(WithDropout):
    """`ff`, `conv_norm`, `self_att` and `norm` each take a class, what `rf.build_dict` gives, or a module to copy.

    `chunk_size` and `history` go to `self_att`, and make the convolution causal. The attention is then by default
    Shaw's form of `RelPosSelfAttention`, so that the layer streams.
    """

    def __init__(
        self,
        out_dim: Dim = DEFAULT_DIM,
        *,
        ff: Recipe = ConformerPositionwiseFeedForward,
        ff_dim: Dim | int | None = None,
        ff_activation: Function | None = None,
        dropout: float = 0.1,
        conv_kernel_size: int = 32,
        conv_norm: Recipe = BatchNorm,
        conv_norm_opts: Mapping[str, Any] | None = None,
        num_heads: int | Dim = 4,
        self_att: Recipe = None,
        self_att_opts: Mapping[str, Any] | None = None,
        att_dropout: float = 0.1,
        norm: Recipe = LayerNorm,
        chunk_size: int | None = None,
        history: int | None = None,
    ) -> None:
        super().__init__(dropout)
        self.out_dim = out_dim
        self.ffn1, self.ffn2 = (
            make_ff(out_dim=out_dim, ff=ff, ff_dim=ff_dim, ff_activation=ff_activation, dropout=dropout) for _ in "12"
        )
        conv_norm = made(conv_norm, "conv_norm", out_dim, own=conv_norm_opts)
        self.conv_block = ConformerConvBlock(
            out_dim, kernel_size=conv_kernel_size, norm=conv_norm, causal=bool(chunk_size)
        )
        heads: dict[str, Any] = dict.fromkeys(("in_dim", "proj_dim", "key_dim_total", "value_dim_total"), out_dim)
        heads |= {"num_heads": num_heads, "att_dropout": att_dropout}
        usual = _SHAWS_ATTENTION if chunk_size else RelPosSelfAttention
        own = given(chunk_size=chunk_size, history=history) | dict(self_att_opts or {})
        self.self_att = made(usual if self_att is None else self_att, "self_att", own=own, **heads)
        norms = [make_norm(norm, out_dim) for _ in range(5)]
        self.ffn1_layer_norm, self.self_att_layer_norm, self.conv_layer_norm, self.ffn2_layer_norm = norms[:4]
        self.final_layer_norm = norms[4]

    def __call__(self, inp: Tensor, *, spatial_dim: Dim) -> Tensor:
        x = inp + 0.5 * self._dropped(self.ffn1(self.ffn1_layer_norm(inp)), self.out_dim)
        attended = self.self_att(self.self_att_layer_norm(x), axis=spatial_dim)
        x += self._dropped(attended[0] if isinstance(attended, tuple) else attended, self.out_dim)
        x += self._dropped(self.conv_block(self.conv_layer_norm(x), spatial_dim=spatial_dim), self.out_dim)
        x += 0.5 * self._dropped(self.ffn2(self.ffn2_layer_norm(x)), self.out_dim)
        y: Tensor = self.final_layer_norm(x)
        return y


class ConformerEncoder(WithDropout):
    """`input_layer`, which may be None, a projection to `out_dim`, and `num_layers` of `encoder_layer`."""

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim | int = DEFAULT_DIM,
        *,
        num_layers: int,
        input_layer: Recipe,
        input_embedding_scale: float | None = None,
        pos_enc: Function | None = None,
        input_dropout: float = 0.1,
        ff_dim: Dim | int | None = None,
        ff_activation: Function | None = None,
        dropout: float = 0.1,
        conv_kernel_size: int | None = None,
        conv_norm: Recipe = None,
        num_heads: int | Dim = 4,
        att_dropout: float = 0.1,
        encoder_layer: Recipe = None,
        encoder_layer_opts: Mapping[str, Any] | None = None,
        sequential: Callable[..., Any] = Sequential,
        chunk_size: int | None = None,
        history: int | None = None,
    ) -> None:
        super().__init__(dropout)
        self.in_dim, self.out_dim = in_dim, as_dim(out_dim, "out_dim")
        self.input_layer = made(input_layer, "input_layer", in_dim) if isinstance(input_layer, Mapping) else input_layer
        inner = in_dim if self.input_layer is None else getattr(self.input_layer, "out_dim", None)
        if not isinstance(inner, Dim):
            raise user_error("'in_dim' must be a Dim, and 'input_layer' None or a module that has an out_dim")
        is_needed = self.input_layer is not None or inner != self.out_dim
        self.input_projection = Linear(inner, self.out_dim, with_bias=False) if is_needed else None
        self.pos_enc = as_positions(pos_enc, self.out_dim)
        usual = 1.0 if pos_enc is None else math.sqrt(static_size(self.out_dim, "out_dim"))
        self.input_embedding_scale = usual if input_embedding_scale is None else input_embedding_scale
        self.input_dropout = checked("input_dropout", input_dropout, Share)
        own = given(ff_dim=ff_dim, ff_activation=ff_activation, conv_kernel_size=conv_kernel_size, conv_norm=conv_norm)
        own |= given(chunk_size=chunk_size, history=history) | dict(encoder_layer_opts or {})
        shared = {"out_dim": self.out_dim, "dropout": dropout, "num_heads": num_heads, "att_dropout": att_dropout}
        layer = ConformerEncoderLayer if encoder_layer is None else encoder_layer
        count = checked("num_layers", num_layers, Count)
        self.layers = sequential([made(layer, "encoder_layer", own=own, **shared) for _ in range(count)])

    def __call__(
        self, source: Tensor, *, in_spatial_dim: Dim, collected_outputs: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Dim]:
        """The encoded frames and their dim. `collected_outputs` is given each layer's."""
        x, time = source, in_spatial_dim
        if self.input_layer is not None:
            x, time = self.input_layer(source, in_spatial_dim=in_spatial_dim)
        x = x if self.input_projection is None else self.input_projection(x)
        x *= self.input_embedding_scale
        x = x if self.pos_enc is None else x + self.pos_enc(spatial_dim=time, feat_dim=self.out_dim)
        x = self._dropped(x, self.out_dim, self.input_dropout)
        return self.layers(x, spatial_dim=time, collected_outputs=collected_outputs), time
