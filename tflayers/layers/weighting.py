"""Layers with one trained weight for each position on some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_float32, own_axes
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.layers.core.value import Value, without
from tflayers.layers.kernels.reshaping import windows_of
from tflayers.layers.kernels.sliding_window import Window
from tflayers.lazy import tf
from tflayers.options import PositiveInt, option
from tflayers.tensor import Data, Dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import spell


class _Weighting(Builtin):
    axes: Axes = option("The axes that `W` has, in the source's order.")

    def reads_along(self, x: Data) -> Sequence[Dim]:
        return sorted(own_axes(x, self.axes), key=x.dims.index)

    def _whole_shape(self, x: Data) -> tuple[int, ...]:
        dims = self.reads_along(x)
        if any(dim.is_dynamic() for dim in dims):
            raise Error(f"option 'axes' must name static axes, to give each position a weight, but names {spell(dims)}")
        return tuple(dim.dimension or 0 for dim in dims)


class ElemwiseProdLayer(_Weighting, name="elemwise_prod"):
    """Multiplies the source element-wise by the parameter `W`."""

    size: tuple[PositiveInt, ...] | None = option("The shape that you expect `W` to have.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        if self.size not in (None, shape := self._whole_shape(x)):
            raise Error(f"option 'size' is {self.size}, but the axes have the sizes {shape}. Correct or remove it.")
        ctx.param("W", shape, 1.0)
        return x

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x.like(x.tensor * x.like(ctx.param("W"), self.reads_along(x.data)).spread_over(x.dims))


class WeightedSumLayer(_Weighting, name="weighted_sum"):
    """A sum with the trained weights `W`, over whole static axes or over a window that slides along the axes.

    It starts as the mean.
    """

    size: tuple[PositiveInt, ...] | None = option("The window's size on each axis.", default=None)
    padding: Literal["valid", "same"] | None = option('As in `conv`. By default "valid".', default=None)
    keep_dims: bool | None = option("Keeps the summed axes. On by default with `size`.", default=None)

    def _windows(self, x: Data) -> list[Window]:
        dims, shape = self.reads_along(x), self.size or self._whole_shape(x)
        if len(shape) != len(dims):
            raise Error(f"option 'size' needs one number for each of the axes {spell(dims)}")
        return [Window(dim, size, 1, padding=self.padding or "valid") for dim, size in zip(dims, shape, strict=True)]

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        windows = self._windows(x)
        for window in windows:
            window.check("size")
        shape = [window.size for window in windows]
        ctx.param("W", shape, 1 / math.prod(shape))
        if self.keep_dims or (self.keep_dims is None and self.size):
            return x.replacing({window.dim: window.out_dim for window in windows})
        if any(window.out_dim.dimension != 1 for window in windows):
            raise Error("option 'keep_dims' must be True, because a window has several places on its axis")
        return x.with_dims(without(x.dims, *self.reads_along(x)))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        y, summed = x, []
        for window in self._windows(x.data):
            summed.append(Dim(window.size) if window.out_dim in ctx.out.dims else window.dim)
            if summed[-1] != window.dim:
                left = (window.size - 1) // 2 if self.padding == "same" else 0
                y = windows_of(ctx.layout, y, window.dim, window.out_dim, summed[-1], 1, left)
        y = y.starting_with(*x.dims[:2]) if x.packed else y
        weighted = y.tensor * y.like(ctx.param("W"), summed).spread_over(y.dims)
        return y.like(tf.reduce_sum(weighted, list(map(y.axis, summed))), without(y.dims, *summed))
