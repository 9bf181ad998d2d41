"""Functions that read an axis at positions."""

from __future__ import annotations

import tflayers.frontend as rf
from tflayers.frontend.core.backend import Outside
from tflayers.frontend.core.dims import (
    batched_for,
    is_finer,
    is_unset,
    masked_finer,
    matching,
    new_dim,
    range_over_dim,
    size_of,
)
from tflayers.frontend.core.errors import checked, mistake
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Operand, Tensor, like, need_int, need_tensor, own_axis_of, replacing
from tflayers.frontend.ops.creation import as_number
from tflayers.layers.core.checks import can_hold
from tflayers.layers.slicing import slice_range
from tflayers.options import Count, Offset
from tflayers.tensor import Dim, batch_dim


def raw_gather(x: Tensor, dim: Dim, index: Tensor | int, outside: Outside) -> Tensor:
    """The backend's own, which knows nothing of finer dims."""
    if dim.dimension != 0:
        x = batched_for(x, [dim])
    brought = [] if isinstance(index, int) else index.remaining_dims(x.remaining_dims(dim))
    dims = [new for own in x.dims for new in (brought if own == dim else [own])]
    out = like(x, sorted(dims, key=lambda own: own != batch_dim) if batch_dim in brought else dims)
    if dim.dimension == 0:
        return out.holding(backend().constant(0 if isinstance(outside, str) else outside, out))
    return out.holding(backend().gather(x, dim, index, outside, out))


def take(x: Tensor, dim: Dim, index: Tensor, fill: Operand, *, strict: bool = False) -> Tensor:
    """`x` at `index`, and `fill` where that is outside the sequence. With `strict`, that is an error."""
    if strict:
        return raw_gather(x, dim, index, "error")
    if not isinstance(fill, Tensor):
        if (number := as_number(fill)) is None or not can_hold(x.dtype, number):
            raise mistake(f"{x} cannot be filled with {fill!r}")
        return raw_gather(masked_finer(x, [dim], number), dim, index, number)
    inside = rf.combine_bc(index >= 0, "logical_and", rf.compare_bc(index, "less", size_of(dim)))
    return rf.where(inside, raw_gather(x, dim, index, 0), fill, allow_broadcast_all_sources=True)


def gather(source: Tensor, *, indices: Tensor | int, axis: Dim | None = None, clip_to_valid: bool = False) -> Tensor:
    """The source at `indices`, whose dims take the place of `axis`: by default their `sparse_dim`.

    Dims that both have stay paired. A position out of range is an error, unless it is clipped. Otherwise a negative
    int counts from each sequence's own end.
    """
    x = need_tensor(source)
    index = need_int(indices, "indices") if as_number(indices) is None else checked("indices", indices, Offset)
    if axis is None and (axis := getattr(index, "sparse_dim", None)) is None:
        raise mistake("the argument 'axis' is missing, and the indices have no sparse_dim")
    dim = own_axis_of(x, matching(x, axis))
    if isinstance(index, int) and not clip_to_valid:
        if dim.dimension and not -dim.dimension <= index < dim.dimension:
            raise mistake(f"the position {index} is outside {dim!r}")
        index = size_of(dim) + index if index < 0 else index
    if clip_to_valid and is_finer(dim):
        index = rf.combine_bc(index, "minimum", size_of(dim) - 1)
    if isinstance(index, Tensor):
        index = masked_finer(index, index.dims, 0)
    return raw_gather(x, dim, index, "clip" if clip_to_valid else "error")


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
        raise mistake("give 'end' or 'size', not both, and a 'step' other than 0")
    first, last = (
        need_int(given, name) if isinstance(given, Tensor) else checked(name, given, Offset | None)
        for name, given in (("start", start), ("end", end))
    )
    if size is None and not isinstance(first, Tensor) and not isinstance(last, Tensor):
        skipped, new = slice_range(dim, first, last, step)
        out = replacing(x, {dim: new})
        if new == dim and step == 1:
            y = x
        elif not is_finer(dim) and (raw := backend().fused("slice", x, dim, first, last, step, out)) is not None:
            y = out.holding(raw)
        else:
            at = rf.combine_bc(
                range_over_dim(new) * abs(step), "add", skipped if isinstance(skipped, int) else size_of(skipped)
            )
            y = _along(x, dim, at if step > 0 else rf.combine_bc(size_of(dim) - 1, "sub", at), new)
        return rf.ops.reshape.renamed(y, new, out_dim), out_dim or new
    if step < 0:
        raise mistake("with a size or a tensor as a bound, 'step' must be positive. Use rf.reverse_sequence.")
    first = _from_start(0 if first is None else first, dim)
    if size is None:
        last = size_of(dim) if last is None else rf.combine_bc(_from_start(last, dim), "minimum", size_of(dim))
        size = rf.maximum(rf.combine_bc(last, "sub", first), 0)
    if out_dim is not None and not is_unset(out_dim) and not isinstance(size, int | Dim):
        new = out_dim
    elif isinstance(size, Tensor):
        new = new_dim((need_int(size, "size") + (step - 1)) // step, "slice", out_dim)
    else:
        new = (size if isinstance(size, Dim) else Dim(checked("size", size, Count), name="slice")).ceildiv_right(step)
    y = _along(x, dim, rf.combine_bc(range_over_dim(new) * step, "add", first), new)
    return rf.ops.reshape.renamed(y, new, out_dim), out_dim or new


def _from_start(position: int | Tensor, dim: Dim) -> Operand:
    if isinstance(position, int):
        return position if position >= 0 else rf.maximum(size_of(dim) + position, 0)
    counted_back = rf.maximum(rf.combine_bc(position, "add", size_of(dim)), 0)
    return rf.where(position < 0, counted_back, position)


def _along(x: Tensor, dim: Dim, index: Tensor, new: Dim) -> Tensor:
    y = take(x, dim, index, 0).copy()
    y.feature_dim = new if x.feature_dim == dim else x.feature_dim
    return y


def reverse_sequence(tensor: Tensor, *, axis: Dim, handle_dynamic_dims: bool = True) -> Tensor:
    """Each sequence from its own end. With `handle_dynamic_dims=False`, the padded array, along a whole-batch dim."""
    x = need_tensor(tensor, "tensor")
    if not handle_dynamic_dims:
        x, axis = rf.ops.reshape.widened(x, own_axis_of(x, axis))
    return slice(x, axis=axis, step=-1)[0]


def _shifted(source: Tensor, axis: Dim, pad_value: Operand, amount: int) -> Tensor:
    x = need_tensor(source)
    dim = own_axis_of(x, axis)
    if not isinstance(pad_value, Tensor) and not is_finer(dim) and can_hold(x.dtype, pad_value):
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


def sparse_to_dense(labels: Tensor, *, label_value: Operand, other_value: Operand, axis: Dim | None = None) -> Tensor:
    if (classes := axis or need_int(labels, "labels").sparse_dim) is None:
        raise mistake(f"{labels} has no sparse_dim. Give 'axis'.")
    y = rf.where(rf.compare_bc(labels, "equal", range_over_dim(classes)), label_value, other_value)
    y.feature_dim = classes
    return y


def one_hot(source: Tensor) -> Tensor:
    return sparse_to_dense(source, label_value=1.0, other_value=0.0)
