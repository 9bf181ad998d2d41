"""Self-attention with rotary positions (Su et al., 2021), in which neighbouring features turn together."""

from __future__ import annotations

from typing import Any

from tflayers.frontend.core.structures import State
from tflayers.frontend.core.tensor import Tensor, static_size, with_feature
from tflayers.frontend.nn.attention import SelfAttention, SelfAttentionBase
from tflayers.frontend.nn.causal_attention import CausalSelfAttention, CausalSelfAttentionState, WithRotation
from tflayers.frontend.nn.positional_encoding import rotary_rates
from tflayers.frontend.ops.reshape import merge_dims, split_dims
from tflayers.tensor import Dim


class _RotaryPos(SelfAttentionBase, WithRotation):
    rotary_base = 1e4

    def _flat_qkv(self, source: Tensor) -> list[Tensor]:
        """`rotary_encoding` pairs a head's halves. So the even features go first, which changes no dot product."""
        key = self.key_dim_per_head
        rates = rotary_rates(static_size(key, "key_dim_total"), self.rotary_base, self.rotary_factors)
        (q, k, v), pairs, two = self.forward_qkv(source), Dim(len(rates), name="pairs"), Dim(2, name="pair")
        parts = [(split_dims(x, axis=key, dims=[pairs, two]), [two, pairs], self.key_dim_total) for x in (q, k)]
        return [
            with_feature(*merge_dims(x, dims=[self.num_heads, *dims], out_dim=total))
            for x, dims, total in [*parts, (v, [self.value_dim_per_head], self.value_dim_total)]
        ]


class RotaryPosSelfAttention(SelfAttention, _RotaryPos):
    """`SelfAttention` whose queries and keys are rotated by their positions."""

    def __call__(self, source: Tensor, *, axis: Dim) -> Any:
        return self._rotated_attention(source, axis, None, causal=False)[0]


class RotaryPosCausalSelfAttention(CausalSelfAttention, _RotaryPos):
    """`CausalSelfAttention` whose queries and keys are rotated by their positions."""

    def __call__(
        self, source: Tensor, axis: Dim, *, state: State | None = None
    ) -> tuple[Tensor, CausalSelfAttentionState]:
        return self._rotated_attention(source, axis, state, causal=True)
