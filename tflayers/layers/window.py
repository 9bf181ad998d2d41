"""Layers that cut a sequence into overlapping frames."""

from __future__ import annotations

from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import (
    feature_of,
    means_loop_time,
    need_float,
    need_float32,
    need_number,
    own_axis,
    with_batch_if_dynamic,
    with_features_last,
)
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import AlongAxis, Builtin, State
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.target import Target
from tflayers.layers.core.value import Value, swapped, without
from tflayers.layers.kernels.reshaping import overlap_add, windows_of
from tflayers.layers.kernels.sliding_window import Window
from tflayers.lazy import tf
from tflayers.options import Count, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import batch_first
from tflayers.tensor.dim import leaves, owned_dim


def frames_to_the_left(size: int, padding: str, left: int | None, right: int | None) -> int:
    """`left` and `right` are the options `window_left` and `window_right`."""
    if padding == "valid" and (left, right) != (None, None):
        raise Error("'window_left' and 'window_right' need padding 'same': a 'valid' window starts at its frame")
    if left is None:
        left = 0 if padding == "valid" else (size - 1) // 2 if right is None else size - 1 - right
    if not 0 <= left < size or right not in (None, size - 1 - left):
        raise Error(f"'window_left' and 'window_right' must add up to {size - 1}, one less than the window's size")
    return left


class WindowLayer(AlongAxis, name="window"):
    """Gives each frame a window of its neighbours, on a new axis. Frames beyond the sequence's ends are zero.

    Inside a loop the window holds the latest steps, so `window_right` must be 0.
    """

    window_size: PositiveInt | None = option("The frames in a window.", default=None)
    window_dim: Dim | None = option("Your own static Dim for the new axis, instead of `window_size`.", default=None)
    window_left: Count | None = option("Frames before the current one. By default (size - 1) // 2.", default=None)
    window_right: Count | None = option("Frames after the current one.", default=None)
    axis: Axes = option("The axis to slide over.", default="T")
    padding: Literal["same", "valid"] = option('"valid" keeps only windows inside the sequence.', default="same")
    stride: PositiveInt = option("The step between windows.", default=1)
    out_spatial_dim: Dim | None = option("Your own Dim for the windows' positions.", default=None)

    def _extent(self, path: str) -> tuple[int, Dim, int]:
        """The window's size, its axis, and the frames to the left."""
        size = self.window_size or (self.window_dim and self.window_dim.dimension)
        if not size or (self.window_dim and self.window_dim.dimension != size):
            raise Error("give 'window_size', or a static 'window_dim'. If you give both, they must agree.")
        left = frames_to_the_left(size, self.padding, self.window_left, self.window_right)
        return size, self.window_dim or owned_dim(size, path, "window"), left

    def _plan(self, path: str, x: Data) -> tuple[Window, Dim, int]:
        size, new, left = self._extent(path)
        return Window(own_axis(x, self.axis), size, self.stride, padding=self.padding), new, left

    def _infer_step(self, ctx: InferContext, x: Data) -> Data:
        size, new, left = self._extent(ctx.path)
        if left != size - 1 or self.stride != 1 or self.out_spatial_dim is not None:
            raise Error(
                "a loop has one window for each step, and no later steps. Set 'window_right' to 0, and no 'stride'."
            )
        ctx.keeps_state()
        return x.with_dims([batch_dim, new, *without(x.dims, batch_dim)])

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        return {"window": ctx.filled_out(tf.zeros([], x.dtype), ctx.out.dims)}

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        window = tf.concat([state["window"][:, 1:], ctx.layout.batched(x).spread_over(ctx.out.dims)], 1)
        return ctx.value(window, ctx.out.dims), {"window": window}

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if ctx.in_loop and means_loop_time(x, self.axis):
            return self._infer_step(ctx, x)
        window, new, _ = self._plan(ctx.path, x)
        window.check("window_size" if self.window_size else "window_dim")
        ctx.rename([window.out_dim], self.out_spatial_dim, "out_spatial_dim")
        out = x.replacing({window.dim: window.out_dim})
        if ctx.behavior_version >= 18:
            first = (new, window.out_dim) if self.stride == 1 else (window.out_dim, new)
            rest = batch_first(without(out.dims, window.out_dim))
            if any(dim.is_static() for dim in rest):
                return out.with_dims([*first, *rest])
            return with_features_last(out, [*first, *rest])
        return with_features_last(out, batch_first(swapped(out.dims, window.out_dim, window.out_dim, new)))

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        window, _, left = self._plan(ctx.path, x)
        return window.reach(left) if window.dim == ctx.time else Reach()

    def build(self, ctx: BuildContext, x: Value) -> Value:
        window, new, left = self._plan(ctx.path, x.data)
        y = windows_of(ctx.layout, x, window.dim, window.out_dim, new, self.stride, left)
        return y.starting_with(*x.dims[:2]) if x.packed else y


class FoldLayer(Builtin, name="fold"):
    """The inverse of `window`: each frame gets the sum or the mean of its copies in all windows."""

    mode: Literal["sum", "mean"] = option("How overlapping frames are combined.")
    in_spatial_dim: Axes = option("The axis of the windows' positions.")
    window_dim: Axes = option("The static axis within a window.")
    out_spatial_dim: Dim | None = option(
        "The output's axis. If its lengths are known, as those of the `window` layer's source are, they apply.",
        default=None,
    )
    padding: Literal["same", "valid"] = option("As in `window`.", default="same")
    window_left: Count | None = option("As in `window`.", default=None)
    window_right: Count | None = option("As in `window`.", default=None)
    stride: PositiveInt = option("As in `window`.", default=1)

    def _axes(self, x: Data) -> tuple[Dim, Dim, int]:
        """The positions, the window, and the frames to the left."""
        steps, window = own_axis(x, self.in_spatial_dim), own_axis(x, self.window_dim)
        if window.dimension is None or window == steps:
            raise Error(f"option 'window_dim' must name a static axis of {x}, other than 'in_spatial_dim'")
        return steps, window, frames_to_the_left(window.dimension, self.padding, self.window_left, self.window_right)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        (need_float if self.mode == "mean" else need_number)(x)
        steps, window, left = self._axes(x)
        beyond = (window.dimension or 0) - left - self.stride  # how far the last window reaches past its stride
        new = steps * self.stride
        new = new - abs(beyond) if beyond < 0 else new + (beyond if self.padding == "valid" else 0)
        if (own := self.out_spatial_dim) is not None and all(leaf in ctx.known_dims for leaf in leaves(own)):
            new = own
        ctx.rename([new], own, "out_spatial_dim")
        out = x.replacing({steps: new})
        return with_batch_if_dynamic(out.with_dims([new, *without(out.dims, window, new)]))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        steps, window, left = self._axes(x.data)
        (new,) = without(ctx.out.dims, batch_dim, *without(x.dims, steps, window))
        x = ctx.layout.batched(x) if new.is_dynamic() else x
        return overlap_add(ctx.layout, x, steps, window, new, self.stride, left, mean=self.mode == "mean")


class StftLayer(Builtin, name="stft"):
    """The short-time Fourier transform with a Hann window. The result is complex, and an incomplete frame is dropped.

    The default window is TensorFlow's: periodic for an even `frame_size`, symmetric for an odd one.
    """

    frame_size: PositiveInt = option("The samples in a frame.")
    frame_shift: PositiveInt = option("The samples between frames.")
    fft_size: PositiveInt | None = option("The transform's size. By default `frame_size`.", default=None)
    window: tuple[float, ...] | None = option("Your own window: a weight for each sample of a frame.", default=None)
    in_spatial_dims: Axes = option("The axis of the samples.", default="T")
    out_spatial_dims: Dim | tuple[Dim, ...] | None = option("Your own Dim for the frames.", default=None)
    use_time_mask: bool = option("No effect: no frame reads padding.", default=True, recorded=False)

    def _window(self, x: Data) -> Window:
        return Window(own_axis(x, self.in_spatial_dims), self.frame_size, self.frame_shift)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        window = self._window(x)
        window.check("frame_size", "put a pad layer before this one")
        if self.window is not None and len(self.window) != self.frame_size:
            raise Error(f"'window' has {len(self.window)} weights, but 'frame_size' is {self.frame_size}")
        ctx.rename([window.out_dim], self.out_spatial_dims, "out_spatial_dims")
        bins = ctx.new_dim((self.fft_size or self.frame_size) // 2 + 1, "frequency")
        others = without(x.dims, window.dim, x.feature_dim if x.dim == 1 else None)
        return Data(x.name, [*others, window.out_dim, bins], "complex64", feature_dim=bins)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        window = self._window(x)
        return window.reach() if window.dim == ctx.time else Reach()

    def build(self, ctx: BuildContext, x: Value) -> Value:
        window = self._window(x.data)
        *_, frames, bins = ctx.out.dims
        others = [dim for dim in x.dims if dim in ctx.out.dims and dim != window.dim]
        samples = ctx.layout.reshaped(x.ending_in(window.dim).tensor, [*others, window.dim], False)
        sizes = self.frame_size, self.frame_shift, self.fft_size or self.frame_size
        y = spectra(ctx.layout.target, samples, ctx.layout.width(frames), *sizes, self.window)
        return ctx.value(y, [*others, frames, bins])


class IstftLayer(Builtin, name="istft"):
    """The inverse of `stft`, by overlap-add. The output has one feature: the samples."""

    frame_size: PositiveInt = option("The samples in a frame.")
    frame_shift: PositiveInt = option("The samples between frames.")
    fft_size: PositiveInt | None = option("The transform's size. By default `frame_size`.", default=None)
    in_spatial_dims: Axes = option("The axis of the frames.", default="T")
    out_spatial_dims: Dim | tuple[Dim, ...] | None = option("Your own Dim for the samples.", default=None)
    use_time_mask: bool = option("No effect: padding never counts.", default=True, recorded=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        frames, bins = own_axis(x, self.in_spatial_dims), (self.fft_size or self.frame_size) // 2 + 1
        if x.dtype != "complex64" or x.dim != bins or frames == x.feature_dim:
            raise Error(f"the source {x.name!r} {x} must have {bins} complex features, as stft gives for 'fft_size'")
        samples = frames * self.frame_shift + (self.frame_size - self.frame_shift)
        ctx.rename([samples], self.out_spatial_dims, "out_spatial_dims")
        return Data(x.name, [*without(x.dims, frames, x.feature_dim), samples, ctx.new_dim(1, "channel")])

    def build(self, ctx: BuildContext, x: Value) -> Value:
        frames, window, size = own_axis(x.data, self.in_spatial_dims), Dim(self.frame_size), self.frame_size
        x = x.ending_in(feature_of(x.data)[0])
        pieces = nonempty(tf.signal.irfft(x.tensor, [self.fft_size or size]), len(x.dims) - 1, size)[..., :size]
        x = x.like(
            pieces * tf.signal.inverse_stft_window_fn(self.frame_shift)(size, tf.float32), (*x.dims[:-1], window)
        )
        y = overlap_add(ctx.layout, x, frames, window, ctx.out.dims[-2], self.frame_shift, 0)
        return ctx.value(y.spread_over(ctx.out.dims), ctx.out.dims)


def spectra(
    target: Target,
    samples: tf.Tensor,
    count: int | tf.Tensor,
    size: int,
    shift: int,
    fft_size: int,
    weights: tuple[float, ...] | None = None,
) -> tf.Tensor:
    """The transforms of the first `count` frames along the last axis: [..., count, bins]."""
    axis = samples.shape.rank - 1
    samples = nonempty(samples, axis, size)
    window = tf.signal.hann_window(size) if weights is None else tf.constant(weights, tf.float32)
    if not target.converted:
        return tf.signal.stft(samples, size, shift, fft_size, lambda *_, dtype: window)[..., :count, :]
    if not target.has_any_fft_size and fft_size & (fft_size - 1):
        raise Error(f"LiteRT has no transform of size {fft_size}. Train with a power of two as 'fft_size'.")
    # TensorFlow cuts the frames with a long chain of reshapes.
    cut = tf.gather(samples, tf.range(count)[:, None] * shift + tf.range(size), axis=axis)
    return tf.signal.rfft(cut * window, [fft_size])
