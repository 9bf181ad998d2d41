"""LSTMs, over an axis or one step at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.dims import has_ragged_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.structures import State
from tflayers.frontend.core.tensor import Tensor, axis_of, need_float, own_axis_of, static_size, template, with_feature
from tflayers.frontend.init import Glorot
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.cond import cond
from tflayers.frontend.ops.creation import zeros
from tflayers.frontend.ops.elementwise import sigmoid, tanh, where
from tflayers.frontend.ops.loops import scan
from tflayers.frontend.ops.matmul import affine
from tflayers.frontend.ops.random import random_uniform
from tflayers.frontend.ops.reshape import split
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.options import Share
from tflayers.tensor import Dim, batch_dim, single_step_dim


class LstmState(State):
    """`h`, the last output, and `c`, the cell."""

    def __init__(self, *args: Any, h: Tensor | None = None, c: Tensor | None = None) -> None:
        super().__init__(*args, **{} if args else {"h": h, "c": c})


class LSTM(Module):
    """Parameters: `ff_weight` (gates, in), `rec_weight` (gates, out) and `bias`.

    The gates are input, forget, cell input and output. It has no dropout, so its train flag changes nothing.
    """

    parts_order, forget_bias = "ifco", 0.0

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        static_size(in_dim, "in_dim")
        self.in_dim, self.out_dim = in_dim, out_dim
        self.gates_dim = Dim(4 * static_size(out_dim, "out_dim"), name="gates")
        self.ff_weight = Parameter([self.gates_dim, in_dim], initial=Glorot())
        self.rec_weight = Parameter([self.gates_dim, out_dim], initial=Glorot())
        self.bias = Parameter([self.gates_dim]) if checked("with_bias", with_bias, bool) else None

    def default_initial_state(self, *, batch_dims: Iterable[Dim]) -> LstmState:
        start = zeros([*batch_dims, self.out_dim], feature_dim=self.out_dim)
        return LstmState(h=start, c=start.copy())

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, LstmState]:
        """The outputs along `spatial_dim`, which may be `single_step_dim`, and each sequence's last state."""
        gates, start, weight = self._prepared(source, state, spatial_dim)
        if spatial_dim != single_step_dim and not has_ragged_lengths(spatial_dim):
            out = template([batch_dim, spatial_dim, self.out_dim], "float32", None, self.out_dim)
            if raws := backend().fused("lstm", gates, spatial_dim, weight, start.c, start.h, out):
                c, h = (template([batch_dim, self.out_dim], "float32", None, self.out_dim) for _ in "ch")
                return out.holding(raws[0]), LstmState(h=h.holding(raws[2]), c=c.holding(raws[1]))

        def step(frame: Tensor, before: LstmState) -> tuple[Tensor, LstmState]:
            after = self._advanced(frame, before, weight)
            return after.h, after

        return self._over(gates, start, spatial_dim, step)

    def _prepared(self, source: Tensor, state: State, spatial_dim: Dim) -> tuple[Tensor, LstmState, Tensor]:
        """The projected source, the state, and the recurrent weights, whose weight dropout is drawn once a call."""
        x = need_float(source)
        axis_of(x, self.in_dim, "in_dim")
        if spatial_dim != single_step_dim:
            own_axis_of(x, spatial_dim, "spatial_dim")
        if not isinstance(state, dict) or not all(isinstance(state.get(part), Tensor) for part in "hc"):
            raise user_error(f"'state' must hold h and c, as default_initial_state gives them, not {show(state)}")
        for part in "hc":
            axis_of(need_float(state[part], "state"), self.out_dim, "out_dim")
        gates = affine(x, self.ff_weight, self.bias, self.in_dim)
        return gates, LstmState(h=state["h"], c=state["c"]), self.rec_weight

    def _advanced(self, frame: Tensor, state: LstmState, weight: Tensor) -> LstmState:
        gates = frame + affine(state.h, weight, None, self.out_dim)
        parts = dict(zip(self.parts_order, split(gates, axis=self.gates_dim, out_dims=[self.out_dim] * 4), strict=True))
        c = state.c * sigmoid(parts["f"] + self.forget_bias) + sigmoid(parts["i"]) * tanh(parts["c"])
        return LstmState(h=sigmoid(parts["o"]) * tanh(c), c=c)

    def _over(self, gates: Tensor, state: LstmState, spatial_dim: Dim, step: Any) -> tuple[Tensor, LstmState]:
        if spatial_dim == single_step_dim:
            y, last = step(gates, state)
        else:
            y, last, _ = scan(spatial_dim=spatial_dim, initial=state, xs=gates, body=step)
        y, h, c = (with_feature(x, self.out_dim) for x in (y, last.h, last.c))
        return y, LstmState(h=h, c=c)


class ZoneoutLSTM(LSTM):
    """An LSTM in which each value of the state stays as it was: in training by chance, otherwise by that share."""

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim,
        *,
        with_bias: bool = True,
        zoneout_factor_cell: float = 0.0,
        zoneout_factor_output: float = 0.0,
        use_zoneout_output: bool = True,
        forget_bias: float = 0.0,
        parts_order: str = "ifco",
    ) -> None:
        super().__init__(in_dim, out_dim, with_bias=with_bias)
        self.zoneout_factor_cell = checked("zoneout_factor_cell", zoneout_factor_cell, Share)
        self.zoneout_factor_output = checked("zoneout_factor_output", zoneout_factor_output, Share)
        self.use_zoneout_output = checked("use_zoneout_output", use_zoneout_output, bool)
        self.forget_bias = checked("forget_bias", forget_bias, float)
        self.parts_order = checked("parts_order", parts_order, str).replace("j", "c").replace("g", "c")
        if sorted(self.parts_order) != sorted("ifco"):
            raise user_error(f"'parts_order' must hold each of i, f, o and c once, not {parts_order!r}")

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, LstmState]:
        gates, start, weight = self._prepared(source, state, spatial_dim)
        flag = get_run_ctx().is_train_flag_enabled(func=ZoneoutLSTM.__call__)

        def zoned(old: Tensor, new: Tensor, share: float) -> Tensor:
            if not share:
                return new
            y: Tensor = cond(
                flag, lambda: where(random_uniform(new.dims) < share, old, new), lambda: new + (old - new) * share
            )
            return y

        def step(frame: Tensor, before: LstmState) -> tuple[Tensor, LstmState]:
            new = self._advanced(frame, before, weight)
            h, c = zoned(before.h, new.h, self.zoneout_factor_output), zoned(before.c, new.c, self.zoneout_factor_cell)
            return h if self.use_zoneout_output else new.h, LstmState(h=h, c=c)

        return self._over(gates, start, spatial_dim, step)
