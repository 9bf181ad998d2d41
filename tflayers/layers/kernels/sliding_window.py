"""Windows that slide over axes: their output dims, and the layout that lets one op serve every sequence."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tflayers.errors import Error
from tflayers.layers.core.reach import Reach
from tflayers.layers.core.sequence_layout import SequenceLayout, nonempty, rounded_up
from tflayers.layers.core.value import Value, as_rows, packable_dim, scalar, sizes, without
from tflayers.layers.kernels.row_permutation import between, moved
from tflayers.lazy import tf
from tflayers.tensor import Dim, batch_dim

PaddingName: TypeAlias = Literal["valid", "same", "same_static", "centered"]


@dataclass(frozen=True)
class Window:
    """One spatial axis of a conv or pool."""

    dim: Dim
    size: int
    stride: int = 1
    dilation: int = 1
    padding: PaddingName | int = "valid"

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def out_dim(self) -> Dim:
        if self.padding in ("same", "same_static", "centered"):
            return self.dim.ceildiv_right(self.stride)
        added = 2 * self.padding if isinstance(self.padding, int) else 0
        return (self.dim + (added - self.span + 1)).ceildiv_right(self.stride)

    @property
    def keeps_dim(self) -> bool:
        return self.out_dim == self.dim

    @property
    def gap(self) -> int:
        """How many output frames must lie between packed sequences so that no window sees two of them."""
        return self.span // 2 if self.keeps_dim else max(0, (self.span - 1) // self.stride)

    def check(self, size_option: str, fix: str = "set 'padding' to 'same'") -> None:
        if self.out_dim.dimension == 0:
            raise Error(
                f"option {size_option!r}: a window of {self.span} does not fit the axis of size {self.dim}. "
                f"Shrink it, or {fix}."
            )

    def reach(self, left: int | None = None) -> Reach:
        """`left` replaces the padding's own."""
        obstacle = None
        if left is None:
            left = self.left(self.stride, max)  # the least, of any length
            if left != self.left(1, max):
                obstacle = (
                    "with strides, where the padding 'same' starts depends on the sequence's length. "
                    "Use the padding 'same_static'."
                )
        padding = 0 if self.padding == "valid" else self.padding
        extra = 2 * padding - self.span + 1 if isinstance(padding, int) else 0
        return Reach(before=left, after=self.span - 1 - left, stride=self.stride, extra=extra, obstacle=obstacle)

    def left(self, length: Any, maximum: Callable[[Any, int], Any] | None = None) -> Any:
        """The frames of padding before a sequence of that length."""
        if isinstance(self.padding, int):
            return self.padding
        if self.padding == "valid":
            return 0
        if self.padding == "centered":
            return (self.span - 1) // 2
        if self.stride == 1 or (self.padding == "same_static" and self.dim.is_dynamic()):
            return max(0, self.span - self.stride) // 2
        total = self.span - 1 - (length - 1) % self.stride
        return (maximum or (max if isinstance(total, int) else tf.maximum))(total, 0) // 2


SpatialOp: TypeAlias = Callable[[Any, Sequence[Dim]], Any]
"""Takes a tensor [N, spatial axes, channels] and those axes' dims in their order; returns one of the same rank."""

WindowOp: TypeAlias = Callable[[Any, Sequence[Window], str], Any]
"""The same, with the windows in that order and TensorFlow's padding mode."""


def slide(
    layout: SequenceLayout,
    x: Value,
    windows: Sequence[Window],
    op: WindowOp,
    *,
    channels: Dim | None,
    out_channels: Dim | None = None,
    fill: float,
    implicit_padding: bool = True,
) -> Value:
    """Runs `op` so that each sequence gets the result it gets alone, with `fill` beyond its ends.

    `implicit_padding` says that the op's own "SAME" padding acts like `fill`. A window that keeps its dim and has the
    `fill` 0 need not have declared its gap.
    """
    by_dim = {window.dim: window for window in windows}
    packed = packable_dim(x.dims) is not None
    pads = {window.dim: (0, 0) for window in windows}
    same = implicit_padding
    in_place = (window for window in windows if packed and window.dim.is_dynamic() and window.keeps_dim)
    tight = next((window for window in in_place if not layout.keeps_apart(window.dim, window.gap)), None)
    for window in windows:
        if window.dim.dimension is not None:
            left = window.left(window.dim.dimension)
            needed = ((window.out_dim.dimension or 0) - 1) * window.stride + window.span
            pads[window.dim] = left, max(0, needed - left - window.dim.dimension)
            same &= window.padding in ("same", "same_static") or window.keeps_dim
        elif packed and window.keeps_dim:
            if window is tight:
                x = _respaced(layout, layout.packed(x), window, widen=True)
            elif window.span > 1:
                x = layout.masked(layout.packed(x, fill), fill)
            pads[window.dim] = (window.span - 1) // 2, window.span // 2
        else:
            x = _laid_out(layout, x, window, fill, packed)
            same = False

    def padded_op(tensor: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
        if not same and any(sum(pads[dim]) for dim in dims):
            amounts = [(0, 0), *(pads[dim] for dim in dims), (0, 0)]
            tensor = tf.pad(tensor, amounts, constant_values=scalar(fill, tensor.dtype) if fill else 0)
        return op(tensor, [by_dim[dim] for dim in dims], "SAME" if same else "VALID")

    y = over_spatial(layout, layout.packed(x), list(by_dim), channels, padded_op)
    new_dims = {window.dim: window.out_dim for window in windows}
    dims = [out_channels or dim if dim == channels else new_dims.get(dim, dim) for dim in y.dims]
    if tight:
        return _respaced(layout, y.like(y.tensor, dims), tight, widen=False)
    if packed or not any(window.dim.is_dynamic() for window in windows):
        return y.like(y.tensor, dims)
    return y.like(y.tensor[tuple(slice(layout.width(dim) if dim.is_dynamic() else None) for dim in dims)], dims)


def over_spatial(
    layout: SequenceLayout, x: Value, spatial: Sequence[Dim], channels: Dim | None, op: SpatialOp
) -> Value:
    """Runs `op` with all other axes as its batch. The spatial axes keep their order in memory: no transpose.

    Unless `x` is packed, its dynamic spatial axes may come back too wide.
    """
    inner = [dim for dim in x.dims if dim in spatial]
    outer = without(x.dims, *inner, channels)
    arranged = x.arranged([*outer, *inner, *([channels] if channels else [])])
    tensor = arranged.tensor if channels else arranged.tensor[..., None]
    # Without rows, the gradient of oneDNN's pooling aborts the process, and that of a depthwise conv stays unwritten.
    may_be_empty = layout.may_have_no_rows and not layout.target.stored
    may_be_empty |= len(outer) > 1 and not x.packed and any(dim.is_dynamic() for dim in outer)

    def run(rows: tf.Tensor) -> tf.Tensor:
        if layout.target.uses_on_gpu("rounded_shapes") and not x.packed:  # a packed one has a rounded width already
            return op(_with_rounded_sizes(rows, inner), inner)[: tf.shape(rows)[0]]
        return op(nonempty(rows, 0), inner)[: tf.shape(rows)[0]] if may_be_empty else op(rows, inner)

    if len(outer) == 1:
        tensor = run(tensor)
    else:
        shape = sizes(tensor)
        tensor = run(tf.reshape(tensor, [math.prod(shape[: len(outer)]), *shape[len(outer) :]]))
        tensor = tf.reshape(tensor, [*shape[: len(outer)], *sizes(tensor)[1:]])
    y = arranged.like(tensor if channels else tensor[..., 0])
    return y.starting_with(batch_dim, x.dims[1]) if x.packed else y


def _with_rounded_sizes(tensor: tf.Tensor, spatial: Sequence[Dim]) -> tf.Tensor:
    """Pads the first axis of [N, spatial axes, channels], and those that are dynamic."""
    varies, shape = [True, *(dim.is_dynamic() for dim in spatial), False], tf.shape(tensor)
    amounts = [[0, rounded_up(shape[axis]) - shape[axis] if free else 0] for axis, free in enumerate(varies)]
    known = [None if free else size for free, size in zip(varies, tensor.shape, strict=True)]
    return tf.ensure_shape(tf.pad(tensor, amounts), known)


def _respaced(layout: SequenceLayout, x: Value, window: Window, *, widen: bool) -> Value:
    """Moves packed sequences as far apart as the window needs, or back. The gaps get zeros."""
    grids = layout.frames(window.dim, True), layout.spaced_frames(window.dim, window.gap)
    source, to = grids if widen else grids[::-1]
    _, _, *rest = x.tensor.shape
    rows = moved(as_rows(x.tensor, math.prod(rest)), between(layout, source, to), between(layout, to, source))
    return x.like(tf.reshape(rows, [to.rows, to.columns, *rest]), fill=0)


def _laid_out(layout: SequenceLayout, x: Value, window: Window, fill: float, packed: bool) -> Value:
    """Places each sequence, with its own padding, so that a "VALID" op writes the frames of the output dim."""
    x = layout.leading(x, window.dim)
    if (layout.target.converted or layout.is_whole(window.out_dim)) and packed and window.padding == "valid":
        # Each sequence has a row of its own there, and the windows of its real frames read no padding.
        tensor = x.tensor if layout.is_filled(window.out_dim) else nonempty(x.tensor, 1, window.span)
        return Value(tensor, x.data, x.dims, packed)
    to = layout.frames(window.out_dim, packed)
    columns = tf.maximum(to.columns, 1)
    cell = tf.range((columns - 1) * window.stride + window.span)
    sequence, offset = to.sequence[:, :1] if layout.target.converted else to.sequence, cell[None, :]
    if packed and not layout.target.converted:
        column = tf.minimum(cell // window.stride, columns - 1)
        sequence = tf.gather(to.sequence, column, axis=1)
        offset -= (column - tf.gather(to.position, column, axis=1)) * window.stride
    length = tf.gather(layout.lengths(window.dim), sequence)
    start = tf.gather(layout.frames(window.dim, x.packed).starts, sequence)
    return Value(layout.take(x.tensor, start, length, offset - window.left(length), fill), x.data, x.dims, packed)


def taps(tensor: tf.Tensor, windows: Sequence[Window]) -> list[tf.Tensor]:
    """For each place in the window, in row-major order, what it sees at every step of a "VALID" slide."""
    cuts: list[tuple[slice, ...]] = [(slice(None),)]
    for window in windows:
        offsets = range(0, window.span, window.dilation)
        cuts = [(*cut, slice(at, at + 1 - window.span or None, window.stride)) for cut in cuts for at in offsets]
    return [tensor[cut] for cut in cuts]
