"""What the Conformer and the Transformer share."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import Tensor, static_size
from tflayers.frontend.nn.dropout import dropout, dropout_broadcast_default
from tflayers.frontend.nn.linear import Linear, gating
from tflayers.frontend.nn.module import Module, build_from_dict
from tflayers.frontend.nn.positional_encoding import LearnedPositionalEncoding
from tflayers.frontend.ops.elementwise import identity, relu, silu
from tflayers.options import PositiveInt, Share
from tflayers.tensor import Dim
from tflayers.users_code import accepted_keywords

Function = Callable[..., Tensor] | Mapping[str, Any]
Recipe = Any
"""How an option names a module: its class, what `build_dict` gives, or an instance to copy."""


def made(recipe: Recipe, option: str, *args: Any, own: Mapping[str, Any] | None = None, **offered: Any) -> Any:
    """A new module. Its class gets the arguments in `own`, and those of `offered` that it has."""
    options = dict(recipe) if isinstance(recipe, Mapping) else {"class": recipe}
    if not callable(cls := options.get("class")):
        raise user_error(f"{option!r} must be a module, its class or what rf.build_dict gives, not {show(recipe)}")
    if not isinstance(cls, type):
        if own:
            raise user_error(f"{option!r} is made already, so it cannot be given {next(iter(own))!r}")
        return build_from_dict(options) if len(options) > 1 else copy.deepcopy(cls)
    return build_from_dict(options | dict(own or {}), *args, **accepted_keywords(cls, offered))


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def make_norm(norm: Recipe, out_dim: Dim) -> Any:
    """A new module from a class, from what `rf.build_dict` gives, or as a copy of a module."""
    return made(norm, "norm", out_dim)


def as_dim(size: int | Dim, option: str, name: str | None = None) -> Dim:
    return size if isinstance(size, Dim) else Dim(checked(option, size, PositiveInt), name=name or option)


def as_function(function: Any, option: str) -> Any:
    function = build_from_dict(function) if isinstance(function, Mapping) else function
    if not callable(function):
        raise user_error(f"{option!r} must be a function, such as rf.relu, not {show(function)}")
    return function


def as_positions(pos_enc: Function | None, feat_dim: Dim) -> Any:
    """What the option `pos_enc` names. Learned positions that are yet to be made get the `feat_dim`."""
    cls = pos_enc.get("class") if isinstance(pos_enc, Mapping) else pos_enc
    if isinstance(cls, type) and issubclass(cls, LearnedPositionalEncoding):
        return made(pos_enc, "pos_enc", feat_dim=feat_dim)
    return None if pos_enc is None else as_function(pos_enc, "pos_enc")


class WithDropout(Module):
    """A module with dropout, whose mask all frames share unless `rf_dropout_broadcast` is False."""

    def __init__(self, rate: float) -> None:
        self.dropout, self.dropout_broadcast = checked("dropout", rate, Share), dropout_broadcast_default()

    def _dropped(self, x: Tensor, feature: Dim, rate: float | None = None) -> Tensor:
        return dropout(x, self.dropout if rate is None else rate, axis=feature if self.dropout_broadcast else None)


class FeedForward(WithDropout):
    """Two linear maps with an activation between them. By default `ff_dim` is four times `out_dim`."""

    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: Dim | int | None = None,
        dropout: float = 0.1,
        activation: Function = relu,
        with_bias: bool = True,
    ) -> None:
        super().__init__(dropout)
        inner = as_dim(4 * static_size(out_dim, "out_dim") if ff_dim is None else ff_dim, "ff_dim")
        self.out_dim, self.activation = out_dim, as_function(activation, "activation")
        self.linear_ff = Linear(out_dim, inner, with_bias=with_bias)
        self.linear_out = Linear(inner, out_dim, with_bias=with_bias)

    def __call__(self, inp: Tensor) -> Tensor:
        return self.linear_out(self._dropped(self.activation(self.linear_ff(inp)), self.linear_out.in_dim))


class FeedForwardGated(WithDropout):
    """SwiGLU by default: `activation` of the first half of `linear_ff`, times `gate_activation` of the second half.

    By default `ff_dim` is 8/3 of `out_dim`, rounded up to a multiple of 256.
    """

    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: Dim | int | None = None,
        dropout: float = 0.1,
        activation: Function = silu,
        gate_activation: Function = identity,
        with_bias: bool = False,
    ) -> None:
        super().__init__(dropout)
        usual = 256 * math.ceil(8 * static_size(out_dim, "out_dim") / (3 * 256))
        inner = as_dim(usual if ff_dim is None else ff_dim, "ff_dim")
        self.out_dim, self.activation = out_dim, as_function(activation, "activation")
        self.gate_activation = as_function(gate_activation, "gate_activation")
        self.linear_ff = Linear(out_dim, 2 * inner, with_bias=with_bias)
        self.linear_out = Linear(inner, out_dim, with_bias=with_bias)

    def __call__(self, inp: Tensor) -> Tensor:
        inner = self.linear_out.in_dim
        x, _ = gating(self.linear_ff(inp), act_func=self.activation, gate_func=self.gate_activation, out_dim=inner)
        return self.linear_out(self._dropped(x, inner))
