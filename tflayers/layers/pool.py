"""Max and average pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

from tflayers.layers.conv import Padding, PerAxis, Sizes, Spatial, declare_windows, make_windows, reach_of
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_float
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, scalar, sizes
from tflayers.layers.kernels.sliding_window import Window, slide, taps
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data


class PoolLayer(Spatial, name="pool"):
    """Reduces each window to its maximum or mean. A window with no real frame gives 0."""

    mode: Literal["max", "avg"] = option("How a window is reduced.")
    pool_size: Sizes = option("The window's size on each spatial axis.")
    padding: Padding = option("See [Padding](networks.md#padding).", default="valid")
    strides: PerAxis | None = option("The step between windows. By default `pool_size`.", default=None)
    dilation_rate: PerAxis = option("The dilation: the spacing of a window's elements.", default=1)
    use_channel_first: bool = option("No effect: the compiler chooses the layout.", default=True, recorded=False)

    def _windows(self, x: Data) -> list[Window]:
        dims = self.spatial_dims(x, len(self.pool_size), "pool_size")
        return make_windows(dims, self.pool_size, self.strides or self.pool_size, self.dilation_rate, self.padding)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float(x)
        new_dims = declare_windows(ctx, self._windows(x), "pool_size")
        if x.feature_dim is None or x.feature_dim not in new_dims:
            return self.slid(ctx, x, new_dims, x.feature_dim)
        ctx.rename(list(new_dims.values()), self.out_spatial_dims, "out_spatial_dims")
        return x.replacing(new_dims)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return reach_of(self._windows(x), ctx.time)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        windows = [window for window in self._windows(x.data) if window.span > 1 or not window.keeps_dim]
        if not windows:
            return x
        channels = None if any(window.dim == x.data.feature_dim for window in windows) else x.data.feature_dim

        def pooled(source: Value, mode: str) -> Value:
            op = functools.partial(_pool, mode)
            implicit = mode == "max" and _is_native(source.tensor, windows)
            fill = -math.inf if mode == "max" else 0
            return slide(ctx.layout, source, windows, op, channels=channels, fill=fill, implicit_padding=implicit)

        def real_share() -> tf.Tensor:
            one_channel = x.tensor[tuple(slice(1 if dim == channels else None) for dim in x.dims)]
            return pooled(x.like(tf.ones_like(one_channel)), "avg").tensor

        y = pooled(x, self.mode)
        if self.mode == "avg":
            on_real_frames = any(window.padding in ("same", "centered") for window in windows)
            return y.like(tf.math.divide_no_nan(y.tensor, real_share())) if on_real_frames else y
        if any(map(_may_miss_all_frames, windows)):
            return y.like(tf.where(real_share() > 0, y.tensor, scalar(0, y.tensor.dtype)))
        return ctx.guarded(y) if any(window.dim.is_dynamic() for window in windows) else y


def _may_miss_all_frames(window: Window) -> bool:
    if isinstance(window.padding, int) and window.padding:
        return window.dilation > 1 or 2 * window.padding >= window.span
    return window.dilation > 1 and window.padding not in ("valid", 0)


def _is_native(tensor: tf.Tensor, windows: Sequence[Window]) -> bool:
    return tensor.dtype == tf.float32 and all(window.dilation == 1 for window in windows)


def _pool(mode: str, tensor: tf.Tensor, windows: Sequence[Window], padding: str) -> tf.Tensor:
    if not _is_native(tensor, windows):
        views = taps(tensor, windows)
        return functools.reduce(tf.maximum, views) if mode == "max" else tf.add_n(views) / len(views)
    if mode == "max" and len(windows) == 3:
        return _max_in_two_passes(tensor, windows, padding)
    op = tf.nn.max_pool if mode == "max" else tf.nn.avg_pool
    return op(tensor, [window.size for window in windows], [window.stride for window in windows], padding)


def _max_in_two_passes(tensor: tf.Tensor, windows: Sequence[Window], padding: str) -> tf.Tensor:
    """TensorFlow's op for three axes gives the whole gradient to every value that is close to the maximum."""
    first, *others = windows
    rows, depth, *rest = sizes(tensor)
    tensor = _pool("max", tf.reshape(tensor, [rows * depth, *rest]), others, padding)
    _, height, width, channels = sizes(tensor)
    tensor = _pool("max", tf.reshape(tensor, [rows, depth, height * width * channels]), [first], padding)
    return tf.reshape(tensor, [rows, sizes(tensor)[1], height, width, channels])
