"""The E-Branchformer (Kim et al., 2022): attention and a gated convolution side by side, merged by a convolution."""

from __future__ import annotations

from typing import Any

from tflayers.frontend.core.tensor import Tensor, static_size
from tflayers.frontend.encoder.conformer import DEFAULT_DIM, ConformerPositionwiseFeedForward, make_ff
from tflayers.frontend.nn.attention import RelPosSelfAttention
from tflayers.frontend.nn.blocks import Function, Recipe, WithDropout, as_dim, as_function, given, made, make_norm
from tflayers.frontend.nn.conv import Conv1d
from tflayers.frontend.nn.linear import Linear, gating
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.normalization import LayerNorm
from tflayers.frontend.ops.concat import concat
from tflayers.frontend.ops.elementwise import gelu, identity
from tflayers.tensor import Dim

__all__ = ["EBranchformerLayer", "FeedForwardConvGated", "Merge"]


class FeedForwardConvGated(WithDropout):
    """A depthwise convolution of one half of `linear_ff` gates the other. `ff_dim` is by default 3 times `out_dim`."""

    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: Dim | int | None = None,
        kernel_size: int = 31,
        dropout: float = 0.1,
        activation: Function = gelu,
        gate_activation: Function = identity,
        with_bias: bool = True,
        norm: Recipe = LayerNorm,
    ) -> None:
        super().__init__(dropout)
        self.ff_dim = inner = as_dim(3 * static_size(out_dim, "out_dim") if ff_dim is None else ff_dim, "ff_dim")
        self.out_dim, self.activation = out_dim, as_function(activation, "activation")
        self.gate_activation = as_function(gate_activation, "gate_activation")
        self.linear_ff = Linear(out_dim, 2 * inner, with_bias=with_bias)
        self.norm = make_norm(norm, inner)
        self.conv = Conv1d(inner, inner, kernel_size, groups=inner.dimension, padding="same", with_bias=with_bias)
        self.linear_out = Linear(inner, out_dim, with_bias=with_bias)

    def __call__(self, x: Tensor, *, spatial_dim: Dim) -> Tensor:
        def gate(half: Tensor) -> Any:
            return self.gate_activation(self.conv(self.norm(half), in_spatial_dim=spatial_dim)[0])

        x, _ = gating(self.activation(self.linear_ff(x)), act_func=gate, gate_func=identity, out_dim=self.ff_dim)
        return self.linear_out(self._dropped(x, self.ff_dim))


class Merge(Module):
    """Joins the features of two branches, adds a depthwise convolution of them, and projects the sum."""

    def __init__(self, *, in_dim1: Dim, in_dim2: Dim, out_dim: Dim, merge_conv_kernel: int = 3) -> None:
        self.in_dim1, self.in_dim2, self.out_dim, both = in_dim1, in_dim2, out_dim, in_dim1 + in_dim2
        self.depthwise_conv_fusion = Conv1d(both, both, merge_conv_kernel, groups=both.dimension, padding="same")
        self.merge_proj = Linear(both, out_dim)

    def __call__(self, x1: Tensor, x2: Tensor, *, spatial_dim: Dim) -> Tensor:
        x, _ = concat((x1, self.in_dim1), (x2, self.in_dim2))
        return self.merge_proj(x + self.depthwise_conv_fusion(x, in_spatial_dim=spatial_dim)[0])


class EBranchformerLayer(WithDropout):
    """An `encoder_layer` for `ConformerEncoder`. `ff`, `self_att`, `cgmlp` and `norm` are given as in the Conformer."""

    def __init__(
        self,
        out_dim: Dim = DEFAULT_DIM,
        *,
        ff: Recipe = ConformerPositionwiseFeedForward,
        ff_dim: Dim | int | None = None,
        ff_activation: Function | None = None,
        dropout: float = 0.1,
        num_heads: int | Dim = 4,
        self_att: Recipe = RelPosSelfAttention,
        att_dropout: float = 0.1,
        cgmlp: Recipe = FeedForwardConvGated,
        cgmlp_ff_dim: Dim | int | None = None,
        cgmlp_conv_kernel: int = 31,
        merge_conv_kernel: int = 3,
        norm: Recipe = LayerNorm,
    ) -> None:
        super().__init__(dropout)
        self.out_dim = out_dim
        self.ffn1, self.ffn2 = (
            make_ff(out_dim=out_dim, ff=ff, ff_dim=ff_dim, ff_activation=ff_activation, dropout=dropout) for _ in "12"
        )
        dims: dict[str, Any] = dict.fromkeys(("in_dim", "proj_dim", "key_dim_total", "value_dim_total"), out_dim)
        self.self_att = made(self_att, "self_att", **dims, num_heads=num_heads, att_dropout=att_dropout)
        offered = {"kernel_size": cgmlp_conv_kernel, "dropout": dropout}
        self.cgmlp = made(cgmlp, "cgmlp", out_dim, own=given(ff_dim=cgmlp_ff_dim), **offered)
        self.merge = Merge(in_dim1=out_dim, in_dim2=out_dim, out_dim=out_dim, merge_conv_kernel=merge_conv_kernel)
        norms = [make_norm(norm, out_dim) for _ in range(5)]
        self.ffn1_layer_norm, self.self_att_layer_norm, self.cgmlp_layer_norm, self.ffn2_layer_norm = norms[:4]
        self.final_layer_norm = norms[4]

    def __call__(self, inp: Tensor, *, spatial_dim: Dim) -> Tensor:
        x = inp + 0.5 * self._dropped(self.ffn1(self.ffn1_layer_norm(inp)), self.out_dim)
        attended = self.self_att(self.self_att_layer_norm(x), axis=spatial_dim)
        attended = self._dropped(attended[0] if isinstance(attended, tuple) else attended, self.out_dim)
        local = self._dropped(self.cgmlp(self.cgmlp_layer_norm(x), spatial_dim=spatial_dim), self.out_dim)
        x += self._dropped(self.merge(attended, local, spatial_dim=spatial_dim), self.out_dim)
        x += 0.5 * self._dropped(self.ffn2(self.ffn2_layer_norm(x)), self.out_dim)
        y: Tensor = self.final_layer_norm(x)
        return y
