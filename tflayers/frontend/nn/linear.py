"""Modules that map the features by a matrix."""

from __future__ import annotations

from collections.abc import Callable

from tflayers.frontend.core.dims import dim_match_priority_when_needed
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import Tensor, axis_of, feature_of, need_float, need_int, static_size, with_feature
from tflayers.frontend.init import Glorot
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.elementwise import identity, sigmoid
from tflayers.frontend.ops.gather import gather
from tflayers.frontend.ops.matmul import affine
from tflayers.frontend.ops.reshape import split
from tflayers.tensor import Dim


class Linear(Module):
    """`source @ weight + bias`, from `in_dim` to `out_dim`."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        static_size(in_dim, "in_dim")
        static_size(out_dim, "out_dim")
        self.in_dim, self.out_dim, self.with_bias = in_dim, out_dim, checked("with_bias", with_bias, bool)
        self.weight = Parameter([dim_match_priority_when_needed(in_dim, out_dim), out_dim], initial=Glorot())
        self.bias = Parameter([out_dim]) if with_bias else None

    def __call__(self, source: Tensor) -> Tensor:
        x = need_float(source)
        if self.out_dim in x.remaining_dims(axis_of(x, self.in_dim, "in_dim")):
            raise user_error(f"{x} has the out_dim {self.out_dim!r} already. Give one of them a new Dim.")
        return with_feature(affine(x, self.weight, self.bias, self.in_dim), self.out_dim)


class Embedding(Module):
    """A row of `weight` for each class index."""

    def __init__(self, in_dim: Dim, out_dim: Dim) -> None:
        static_size(in_dim, "in_dim")
        static_size(out_dim, "out_dim")
        self.in_dim, self.out_dim = in_dim, out_dim
        self.weight = Parameter([dim_match_priority_when_needed(in_dim, out_dim), out_dim], initial=Glorot())

    def __call__(self, source: Tensor) -> Tensor:
        classes = need_int(source, "source").sparse_dim
        if classes is not None and (classes.dimension or 0) > (self.in_dim.dimension or 0):
            raise user_error(f"{source} has {classes.dimension} classes, but the in_dim is {self.in_dim!r}")
        return with_feature(gather(self.weight, indices=source, axis=self.in_dim), self.out_dim)


def gating(
    x: Tensor,
    *,
    axis: Dim | None = None,
    gate_func: Callable[[Tensor], Tensor] = sigmoid,
    act_func: Callable[[Tensor], Tensor] = identity,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """The first half of the features, times the gate that the second half gives: a gated linear unit."""
    axis = feature_of(need_float(x, "x")) if axis is None else axis
    half = axis // 2 if out_dim is None else out_dim
    signal, gate = split(x, axis=axis, out_dims=[half, half])
    return act_func(signal) * gate_func(gate), half
