"""Slices, reversal and shifts along an axis."""

from __future__ import annotations

from tflayers.frontend.core.dims import has_ragged_lengths, is_unset
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    broadcast_to,
    like,
    need_int,
    need_tensor,
    own_axis_of,
    replacing,
)
from tflayers.frontend.ops.elementwise import combine_bc, compare_bc, maximum, where
from tflayers.frontend.ops.gather import take, take_along
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.masks import range_over_dim, size_of
from tflayers.frontend.ops.reshape import renamed, widened
from tflayers.layers.core.checks import can_hold
from tflayers.layers.slicing import slice_range
from tflayers.options import Count, Offset
from tflayers.tensor import Dim


def slice(
    source: Tensor,
    *,
    axis: Dim,
    start: int | Tensor | None = None,
    end: int | Tensor | None = None,
    step: int | None = None,
    size: int | Tensor | Dim | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """`x[start:end:step]`, where negative numbers count from each sequence's own end. Or `size` frames from `start`.

    With `size`, frames beyond the sequence are zero.
    """
    x, step = need_tensor(source), checked("step", 1 if step is None else step, Offset)
    dim = own_axis_of(x, axis)
    if step == 0 or (size is not None and end is not None):
        raise user_error("give 'end' or 'size', not both, and a 'step' other than 0")
    first, last = (
        need_int(given, name) if isinstance(given, Tensor) else checked(name, given, Offset | None)
        for name, given in (("start", start), ("end", end))
    )
    if size is None and not isinstance(first, Tensor) and not isinstance(last, Tensor):
        skipped, new = slice_range(dim, first, last, step)
        out = replacing(x, {dim: new})
        if new == dim and step == 1:
            y = x
        elif not has_ragged_lengths(dim) and (raw := backend().fused("slice", x, dim, first, last, step, out)):
            y = out.holding(raw)
        else:
            offset = skipped if isinstance(skipped, int) else size_of(skipped)
            at = combine_bc(range_over_dim(new) * abs(step), "add", offset)
            y = take_along(x, dim, at if step > 0 else combine_bc(size_of(dim) - 1, "sub", at), new)
        return renamed(y, new, out_dim), out_dim or new
    if step < 0:
        raise user_error("with a size or a tensor as a bound, 'step' must be positive. Use rf.reverse_sequence.")
    first = _from_start(0 if first is None else first, dim)
    if size is None:
        last = size_of(dim) if last is None else combine_bc(_from_start(last, dim), "minimum", size_of(dim))
        size = maximum(combine_bc(last, "sub", first), 0)
    if out_dim is not None and not is_unset(out_dim) and not isinstance(size, int | Dim):
        new = out_dim
    elif isinstance(size, Tensor):
        new = new_dim((need_int(size, "size") + (step - 1)) // step, "slice", out_dim)
    else:
        new = (size if isinstance(size, Dim) else Dim(checked("size", size, Count), name="slice")).ceildiv_right(step)
    y = take_along(x, dim, combine_bc(range_over_dim(new) * step, "add", first), new)
    return renamed(y, new, out_dim), out_dim or new


def slice_update(target: Tensor, value: Operand, *, axis: Dim, start: int | Tensor) -> Tensor:
    """`target` with `value` as its frame at the position `start`."""
    is_there = compare_bc(range_over_dim(own_axis_of(need_tensor(target, "target"), axis)), "equal", start)
    y = where(is_there, value, target, allow_broadcast_all_sources=True)
    return broadcast_to(y, [*y.remaining_dims(target.dims), *target.dims])


def _from_start(position: int | Tensor, dim: Dim) -> Operand:
    if isinstance(position, int):
        return position if position >= 0 else maximum(size_of(dim) + position, 0)
    counted_back = maximum(combine_bc(position, "add", size_of(dim)), 0)
    return where(position < 0, counted_back, position)


def reverse_sequence(tensor: Tensor, *, axis: Dim, handle_dynamic_dims: bool = True) -> Tensor:
    """Each sequence from its own end. With `handle_dynamic_dims=False`, the padded array, along a whole-batch dim."""
    x = need_tensor(tensor, "tensor")
    if not handle_dynamic_dims:
        x, axis = widened(x, own_axis_of(x, axis))
    return slice(x, axis=axis, step=-1)[0]


def _shifted(source: Tensor, axis: Dim, pad_value: Operand, amount: int) -> Tensor:
    x = need_tensor(source)
    dim = own_axis_of(x, axis)
    if not isinstance(pad_value, Tensor) and not has_ragged_lengths(dim) and can_hold(x.dtype, pad_value):
        out = like(x)
        if (raw := backend().fused("shift", x, dim, amount, pad_value, out)) is not None:
            return out.holding(raw)
    return take(x, dim, range_over_dim(dim) - amount, pad_value)


def shift_right(source: Tensor, *, axis: Dim, pad_value: Operand, amount: int = 1) -> Tensor:
    """The same dims. The first `amount` frames are `pad_value`."""
    return _shifted(source, axis, pad_value, checked("amount", amount, Count))


def shift_left(source: Tensor, *, axis: Dim, pad_value: Operand, amount: int = 1) -> Tensor:
    """The same dims. Each sequence's last `amount` frames are `pad_value`."""
    return _shifted(source, axis, pad_value, -checked("amount", amount, Count))
