"""Layers that keep a range of each sequence, and leave out the rest."""

from __future__ import annotations

from collections.abc import Collection

from tflayers.errors import Error, in_option
from tflayers.layers.core.activations import softmax
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import need_fits_dtype, need_float32, need_number, need_subset, own_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value, is_huge, packable_dim, scalar, without
from tflayers.layers.kernels.gather import length_like, positions_like
from tflayers.lazy import tf
from tflayers.options import Count, Offset, option
from tflayers.tensor import Data, Dim
from tflayers.tensor.axes import Axes, find_axis


class _Ranged(Builtin):
    start: Offset | LayerRef | None = option("The first position to keep.", default=None)
    window_start: Offset | LayerRef | None = option("Where a window to keep starts.", default=None)
    window_size: Count | LayerRef | None = option("How long that window is.", default=None)

    def _check_range(self, ctx: InferContext, x: Data, dim: Dim) -> None:
        if (self.window_start is None) != (self.window_size is None):
            raise Error("give both 'window_start' and 'window_size', or neither")
        for name in ("start", "window_start", "window_size"):
            if isinstance(ref := getattr(self, name), LayerRef):
                need_number(ctx.input(ref))
                need_subset(ctx.input(ref), x.with_dims(without(x.dims, dim)), name)

    def _kept(self, ctx: BuildContext, x: Value, dim: Dim, length: int | tf.Tensor) -> tf.Tensor:
        def bound(given: int | LayerRef) -> int | tf.Tensor:
            if not isinstance(given, LayerRef):
                return given
            return tf.cast(ctx.aligned(ctx.input(given), x.data.with_dims(without(x.data.dims, dim)), x.dims), tf.int32)

        position = positions_like(ctx.layout, dim, x)
        keep = position < length
        if self.start is not None:
            keep &= position >= bound(self.start)
        if self.window_start is not None and self.window_size is not None:
            offset = position - bound(self.window_start)
            keep &= (offset >= 0) & (offset < bound(self.window_size))
        return keep


class SoftmaxOverSpatialLayer(_Ranged, name="softmax_over_spatial"):
    """Softmax over an axis such as time, as for attention weights. That axis becomes the output's last.

    Padding and positions outside the chosen range get 0, or -1e30 with `log_space`.
    """

    axis: Axes | None = option("The axis to normalise over. By default time.", default=None)
    energy_factor: float | None = option("Multiplies the source first.", default=None)
    log_space: bool = option("Gives the logarithm.", default=False)
    use_time_mask: bool | None = option("No effect: padding never counts.", default=True, recorded=False)

    def _dim(self, x: Data) -> Dim:
        return own_axis(x, "T" if self.axis is None else self.axis)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        self._check_range(ctx, x, dim := self._dim(x))
        return x.with_dims([*without(x.dims, dim), dim])

    def reads_along(self, x: Data) -> Collection[Dim]:
        return [self._dim(x)]

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim = self._dim(x.data)
        x = x.ending_in(dim)
        energy = x.tensor if self.energy_factor is None else x.tensor * self.energy_factor
        op = tf.nn.log_softmax if self.log_space else softmax
        if dim.is_static() and self.start is None and self.window_start is None:
            return x.like(op(energy))
        keep = self._kept(ctx, x, dim, length_like(ctx.layout, dim, x))
        # The lowest float, not -inf: a row with nothing to keep then stays finite, and so do its gradients.
        weights = op(tf.where(keep, energy, tf.float32.min))
        y = x.like(tf.where(keep, weights, -1e30 if self.log_space else 0.0))
        if self.log_space:
            return ctx.guarded(y)
        return y.like(y.tensor, fill=0) if packable_dim(x.dims) == dim else y


class SeqLenMaskLayer(_Ranged, name="seq_len_mask"):
    """Sets the positions outside a range to a value."""

    mask_value: float = option("The value for the positions outside the range.")
    axis: Axes = option("The axis of the range.", default="T")
    seq_len_source: LayerRef | None = option("A layer whose sequence lengths give the end of the range.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_fits_dtype(self.mask_value, x, "mask_value")
        self._check_range(ctx, x, own_axis(x, self.axis))
        if self.seq_len_source:
            with in_option("seq_len_source"):
                find_axis(ctx.input(self.seq_len_source), "T")
                find_axis(x, "B")
        return x

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        ranged = (self.start, self.window_start) != (None, None) and own_axis(x, self.axis) == ctx.time
        if ranged or self.seq_len_source:
            return Reach.everything("its range is one of the whole sequence. Use range_in_axis and switch.")
        return Reach()

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim = own_axis(x.data, self.axis)
        end = find_axis(ctx.input(self.seq_len_source).data, "T") if self.seq_len_source else dim
        keep = self._kept(ctx, x, dim, length_like(ctx.layout, end, x))
        y = x.like(tf.where(keep, x.tensor, scalar(self.mask_value, x.tensor.dtype)))
        return ctx.guarded(y) if is_huge(self.mask_value) else y
