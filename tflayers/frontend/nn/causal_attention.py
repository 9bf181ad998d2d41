"""Self-attention that can continue from the keys and values of earlier frames."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.dims import has_ragged_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.structures import State
from tflayers.frontend.core.tensor import Tensor, feature_of, like, need_float, own_axis_of, replacing, static_size
from tflayers.frontend.nn.attention import Heads, RelPosSelfAttention, SelfAttentionBase, as_keys, energies, up_to
from tflayers.frontend.nn.dropout import dropout
from tflayers.frontend.nn.linear import Linear
from tflayers.frontend.nn.positional_encoding import rotary_encoding, rotary_rates
from tflayers.frontend.ops.concat import concat, cum_concat_step
from tflayers.frontend.ops.creation import zeros
from tflayers.frontend.ops.elementwise import combine_bc
from tflayers.frontend.ops.masks import range_over_dim, size_of
from tflayers.frontend.ops.reshape import merge_dims, split_dims
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.options import PositiveInt
from tflayers.tensor import Dim, single_step_dim


class CausalSelfAttentionState(State):
    """`k_accum` and `v_accum`: the keys and values so far, along `accum_axis`."""

    def __init__(
        self, *args: Any, k_accum: Tensor | None = None, v_accum: Tensor | None = None, accum_axis: Dim | None = None
    ) -> None:
        super().__init__(*args, **{} if args else {"k_accum": k_accum, "v_accum": v_accum, "accum_axis": accum_axis})


def _earlier(state: object) -> Dim:
    if not isinstance(state, dict) or not isinstance(earlier := state.get("accum_axis"), Dim):
        raise user_error(f"'state' must be what default_initial_state or the last call gave, not {show(state)}")
    return earlier


def _extended(state: State, k: Tensor, v: Tensor, axis: Dim) -> CausalSelfAttentionState:
    """The state with the keys and values of one more step, or of the frames along `axis`."""
    earlier = _earlier(state)
    if axis == single_step_dim:
        k, every = cum_concat_step(k, prev_accum=state["k_accum"], axis=earlier)
        v, _ = cum_concat_step(v, prev_accum=state["v_accum"], axis=earlier)
    else:
        k, v, every = as_keys(axis, k, v)
        if earlier.dimension != 0:
            k, joined = concat((state["k_accum"], earlier), (k, every), allow_broadcast=True)
            v, every = concat((state["v_accum"], earlier), (v, every), allow_broadcast=True)[0], joined
    return CausalSelfAttentionState(k_accum=k, v_accum=v, accum_axis=every)


class _WithHistory(Heads):
    @returnn_arguments("capacity")
    def default_initial_state(self, *, batch_dims: Iterable[Dim]) -> CausalSelfAttentionState:
        none = Dim(0, name="history")
        outer = [*batch_dims, none, self._head_dims[0]]
        k, v = (zeros([*outer, dim]) for dim in (self.key_dim_per_head, self.value_dim_per_head))
        return CausalSelfAttentionState(k_accum=k, v_accum=v, accum_axis=none)

    @property
    def _is_plain(self) -> bool:
        """Whether the layer `attention` computes what the method of that name does."""
        is_replaced = type(self).attention is not Heads.attention or "attention" in vars(self)
        return not is_replaced and not (self.att_dropout and self.att_dropout_broadcast)

    def _as_layer(self, name: str, *arguments: Any) -> Any:
        heads = self.num_heads.dimension, self._head_dims[0].dimension
        att_dropout = self.att_dropout, get_run_ctx().is_train_flag_enabled(func=dropout)
        return backend().fused(name, *arguments, heads, att_dropout)

    def _step(self, q: Tensor, k: Tensor, v: Tensor, state: State) -> tuple[Tensor, CausalSelfAttentionState]:
        history = state["k_accum"], state["v_accum"]
        after = _extended(state, k, v, single_step_dim)
        keys, values, every = after.k_accum, after.v_accum, after.accum_axis
        if not self._is_plain:
            return self.attention(q, keys, values, kv_axis=every), after
        y = self._joined(energies(q, keys, self.key_dim_per_head), values, every)
        own = [*self._head_dims, self.key_dim_per_head, self.value_dim_per_head]
        flat = [merge_dims(x, dims=[dim for dim in own if dim in x.dims])[0] for x in (q, k, v)]
        raw = self._as_layer("cached_attention", flat, list(zip(history, (keys, values), strict=True)), y)
        return self._projected(y if raw is None else like(y).holding(raw)), after

    def _frames(
        self, q: Tensor, k: Tensor, v: Tensor, axis: Dim, state: State, fused: Tensor | None
    ) -> tuple[Tensor, CausalSelfAttentionState]:
        """`fused` is the result, if one layer has given it already."""
        after = _extended(state, k, v, axis)
        if fused is None:
            k, v, every = after.k_accum, after.v_accum, after.accum_axis
            own = combine_bc(range_over_dim(axis), "add", size_of(_earlier(state)))
            fused = self._attended(up_to(own, energies(q, k, self.key_dim_per_head), every), v, every)
        return fused, after


class CausalSelfAttention(SelfAttentionBase, _WithHistory):
    """Each frame attends to itself and to earlier ones, those in `state` included."""

    def __call__(
        self, source: Tensor, axis: Dim, *, state: State | None = None
    ) -> tuple[Tensor, CausalSelfAttentionState]:
        """`axis` may be `single_step_dim`."""
        state = self.default_initial_state(batch_dims=[]) if state is None else state
        is_first = _earlier(state).dimension == 0
        if axis == single_step_dim:
            q, k, v = self.forward_qkv(source)
            return self._step(q, k, v, state)
        fused, (q, k, v) = (
            self._fused(source, axis, attention_left_only=True) if is_first else (None, self.forward_qkv(source))
        )
        return self._frames(q, k, v, own_axis_of(source, axis), state, fused)


class RelPosCausalSelfAttention(RelPosSelfAttention, _WithHistory):
    """`RelPosSelfAttention` in which each frame attends to itself and to earlier ones, those in `state` included."""

    def __call__(  # type: ignore[override]
        self, source: Tensor, *, axis: Dim, state: State | None = None
    ) -> tuple[Tensor, CausalSelfAttentionState]:
        """`axis` may be `single_step_dim`."""
        if self.chunk_size:
            raise user_error("causal attention has no 'chunk_size'. Use rf.RelPosSelfAttention.")
        state = self.default_initial_state(batch_dims=[]) if state is None else state
        (q, k, v), earlier = self.forward_qkv(source), _earlier(state)
        after = _extended(state, k, v, axis if axis == single_step_dim else own_axis_of(source, axis))
        every = after.accum_axis
        energy = self._energies(q, after.k_accum, axis, every, None if earlier.dimension == 0 else size_of(earlier))
        if axis != single_step_dim:
            energy = up_to(combine_bc(range_over_dim(axis), "add", size_of(earlier)), energy, every)
        return self._attended(energy, after.v_accum, every), after


class WithRotation(_WithHistory):
    """Attention that has rotary positions if it has a `rotary_base`. It is one layer where that can be."""

    rotary_base: float | None
    rotary_factors: float | Sequence[float] = 1.0

    def _flat_qkv(self, source: Tensor) -> list[Tensor]:
        """The queries, keys and values, each with all heads in its `feature_dim`."""
        raise NotImplementedError

    def _rotated_attention(self, source: Tensor, axis: Dim, state: State | None, *, causal: bool) -> tuple[Tensor, Any]:
        """The result, and the next state if it is `causal`."""
        is_step, before = axis == single_step_dim, self.default_initial_state(batch_dims=[]) if state is None else state
        earlier, axis = _earlier(before), axis if is_step else own_axis_of(need_float(source), axis)
        q, k, v = self._flat_qkv(source)
        if self.rotary_base is not None:
            rotary: dict[str, Any] = {"base": self.rotary_base, "factors": self.rotary_factors}
            rotary |= {"spatial_dim": axis, "head_dim": self.key_dim_per_head, "offset": size_of(earlier)}
            q, k = rotary_encoding(q, **rotary), rotary_encoding(k, **rotary)
        y = None
        if not is_step and earlier.dimension == 0 and self._is_plain and not has_ragged_lengths(axis):
            out = replacing(q, {self.key_dim_total: self.value_dim_total})
            raw = self._as_layer("attention", [q, k, v], axis, causal, out)
            y = None if raw is None else self._projected(out.holding(raw))
        q = split_dims(q, axis=feature_of(q), dims=[*self._head_dims, self.key_dim_per_head])
        k = split_dims(k, axis=feature_of(k), dims=[self._head_dims[0], self.key_dim_per_head])
        v = split_dims(v, axis=feature_of(v), dims=[self._head_dims[0], self.value_dim_per_head])
        if causal:
            return self._step(q, k, v, before) if is_step else self._frames(q, k, v, axis, before, y)
        k, v, kv_axis = as_keys(axis, k, v)
        return self.attention(q, k, v, kv_axis=kv_axis) if y is None else y, None


class GroupedQueryAttention(WithRotation):
    """Self-attention with the separate projections `q`, `k` and `v`, and rotary positions if it has a `rotary_base`.

    The totals count all `num_heads`. With fewer `num_kv_heads`, consecutive query heads share their keys and values.
    A `causal` one also takes a `state`, and then returns the next state too, as `CausalSelfAttention` does.
    """

    def __init__(
        self,
        in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        num_kv_heads: int | None = None,
        causal: bool = False,
        rotary_base: float | None = None,
        rotary_factors: float | Sequence[float] = 1.0,
        with_bias: bool = True,
        key_bias: bool | None = None,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(proj_dim, key_dim_total, value_dim_total, num_heads, att_dropout, att_dropout_broadcast)
        count = static_size(self.num_heads, "num_heads")
        if count % (shared := checked("num_kv_heads", num_kv_heads, PositiveInt | None) or count):
            raise user_error(f"'num_kv_heads' is {shared}, which must divide 'num_heads', {count}")
        if rotary_base is not None:
            rotary_rates(static_size(self.key_dim_per_head, "key_dim_total"), rotary_base, rotary_factors)
        elif rotary_factors != 1.0:
            raise user_error("'rotary_factors' has no effect without 'rotary_base'. Give that too, such as 10000.")
        self.in_dim, self.causal = in_dim, checked("causal", causal, bool)
        self.rotary_base, self.rotary_factors = rotary_base, rotary_factors
        self.num_kv_heads, self.group_dim = Dim(shared, name="kv_heads"), Dim(count // shared, name="group")
        key_bias = with_bias if key_bias is None else checked("key_bias", key_bias, bool)
        self.q = Linear(in_dim, key_dim_total, with_bias=with_bias)
        self.k = Linear(in_dim, self.num_kv_heads * self.key_dim_per_head, with_bias=key_bias)
        self.v = Linear(in_dim, self.num_kv_heads * self.value_dim_per_head, with_bias=with_bias)
        self.proj = None if proj_dim is None else Linear(value_dim_total, proj_dim, with_bias=with_bias)

    @property
    def _head_dims(self) -> list[Dim]:
        return [self.num_kv_heads, self.group_dim]

    def __call__(self, source: Tensor, axis: Dim, *, state: State | None = None) -> Any:
        """With a `state`, `axis` may be `single_step_dim`."""
        if (state is not None and not self.causal) or (axis == single_step_dim and state is None):
            raise user_error("to continue from earlier frames, set 'causal' to True and give a 'state'")
        y, after = self._rotated_attention(source, axis, state, causal=self.causal)
        return y if state is None else (y, after)

    def _flat_qkv(self, source: Tensor) -> list[Tensor]:
        return [self.q(source), self.k(source), self.v(source)]
