"""Functions that add, rename, merge and split axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from tflayers.frontend.core.dims import (
    batched_for,
    bound_of,
    by_lengths,
    has_lengths,
    has_padding,
    has_ragged_lengths,
    is_unset,
    need_lengths,
    unused_alias,
)
from tflayers.frontend.core.errors import checked, placed, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    as_dims,
    axes_of,
    broadcast_to,
    like,
    need_int,
    need_tensor,
    own_axis_of,
    replacing,
    static_size,
    with_dims,
    with_feature,
)
from tflayers.frontend.ops.elementwise import combine_bc, maximum
from tflayers.frontend.ops.gather import raw_gather, take
from tflayers.frontend.ops.lengths import new_dim, set_lengths, whole_batch
from tflayers.frontend.ops.masks import mask_ragged, range_over_dim, size_of, size_tensor
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import spell
from tflayers.tensor.rewriting import detached, unaliased


def expand_dims(source: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Repeats the source along new axes."""
    need_lengths(dims := as_dims(dims, "dims"))
    return broadcast_to(source, [*need_tensor(source).dims, *dims])


def expand_dim(source: Tensor, dim: Dim) -> Tensor:
    return expand_dims(source, [dim])


def squeeze(source: Tensor, axis: Dim) -> Tensor:
    if own_axis_of(need_tensor(source), axis).dimension != 1:
        raise user_error(f"{axis!r} is not of size 1. Use rf.gather or rf.merge_dims.")
    return raw_gather(source, axis, 0, "error")


def set_sparse_dim(source: Tensor, sparse_dim: Dim) -> Tensor:
    y = need_int(source, "source").copy()
    y.sparse_dim = checked("sparse_dim", sparse_dim, Dim)
    return y


def renamed(x: Tensor, old: Dim, new: Dim | None) -> Tensor:
    """`x` with `new` for `old`. A new dynamic Dim gets the lengths of `old`; any other must have them."""
    if new is None or checked("out_dim", new, Dim) == old:
        return x
    if new == batch_dim or (None not in (old.dimension, new.dimension) and old.dimension != new.dimension):
        raise user_error(f"the axis {old!r} of {x} cannot become {new!r}: the sizes differ")
    if is_new := is_unset(new):
        set_lengths(new, size_tensor(old))
    need_lengths([new])
    if has_ragged_lengths(old) or has_ragged_lengths(new):  # their largest lengths may differ
        return resized(x, old, new)
    if batch_dim not in x.dims and not is_new and by_lengths(old) != by_lengths(new):
        x = batched_for(x, [old])  # so that each sequence's lengths are compared
    out = replacing(x, {old: new})
    return out.holding(backend().rename(x, old, new, out))


def resized(x: Tensor, old: Dim, new: Dim) -> Tensor:
    """`x` along `new` instead of `old`: cut, or filled up with zeros."""
    if old == new:
        return x
    return with_feature(raw_gather(x, old, range_over_dim(new), 0), new if x.feature_dim == old else x.feature_dim)


def widened(x: Tensor, dim: Dim) -> tuple[Tensor, Dim]:
    """`x` with the padding of `dim` as real zeros, along a dim that has one length for the whole batch."""
    wide = whole_batch(dim)
    wide = unused_alias(wide, x) if wide != dim and wide in x.dims else wide
    return resized(mask_ragged(x, [dim], 0), dim, wide), wide


def replace_dim(source: Tensor, *, in_dim: Dim, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """The same values along another Dim of the same lengths: by default, a new one."""
    own_axis_of(need_tensor(source), in_dim, "in_dim")
    out_dim = unaliased(in_dim).alias(f"replaced{next(backend().counter)}") if out_dim is None else out_dim
    return renamed(source, in_dim, out_dim), out_dim


def replace_dim_v2(
    source: Tensor, *, in_dim: Dim, out_dim: Dim, allow_expand: bool = True, allow_shrink: bool = True
) -> Tensor:
    """Along `out_dim`, whose lengths may be others: each sequence is cut, or filled up with zeros."""
    x, dim = need_tensor(source), own_axis_of(source, in_dim, "in_dim")
    if is_unset(checked("out_dim", out_dim, Dim)) or not (allow_expand or allow_shrink):
        return renamed(x, dim, out_dim)
    if not (allow_expand and allow_shrink):
        kind, name = ("minimum", "allow_expand") if allow_shrink else ("maximum", "allow_shrink")
        if dim.dimension is None or out_dim.dimension is None:  # the batch then shows whether the lengths fit
            allowed = new_dim(combine_bc(size_tensor(dim), kind, size_of(out_dim)), f"{kind}({dim.name})")
            return renamed(resized(mask_ragged(x, [dim], 0), dim, allowed), allowed, out_dim)
        if out_dim.dimension != (min if allow_shrink else max)(dim.dimension, out_dim.dimension):
            raise user_error(f"{dim!r} cannot become {out_dim!r}, because {name!r} is False")
    return resized(mask_ragged(x, [dim], 0), dim, out_dim)


def expand_make_non_empty(source: Tensor, *, axis: Dim, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """An empty sequence gets one frame of zeros."""
    if own_axis_of(need_tensor(source), axis).dimension:
        return renamed(source, axis, out_dim), out_dim or axis
    new = (axis - 1) + 1
    return renamed(replace_dim_v2(source, in_dim=axis, out_dim=new), new, out_dim), out_dim or new


def _product(dims: Sequence[Dim]) -> Dim:
    with placed():
        return functools.reduce(operator.mul, dims)


def _merged(x: Tensor, dims: Sequence[Dim]) -> tuple[Tensor, Dim]:
    if len(dims) == 1:
        return x, dims[0]
    if not dims:
        return expand_dim(x, one := Dim(1, name="merged")), one
    merged, place = _product(dims), min(map(x.dims.index, dims))
    others = x.remaining_dims(dims)
    feature = merged if x.feature_dim in dims else x.feature_dim
    out = like(x, [*others[:place], merged, *others[place:]], feature_dim=feature)
    return out.holding(backend().merge(x, dims, out)), merged


def merged_per_sequence(x: Tensor, dims: Sequence[Dim]) -> tuple[Tensor, Dim]:
    """With no padding between the real positions. A ragged dim counts as long as its largest lengths."""
    bounded = []
    for dim in dims:
        bounded.append(new_dim(bound_of(dim), dim.name) if has_ragged_lengths(dim) else dim)
        x = resized(x, dim, bounded[-1])
    if not any(map(has_padding, bounded[1:])):
        return _merged(x, bounded)
    merged = _product(bounded)
    position = range_over_dim(merged)
    for dim in reversed(bounded):
        size = maximum(size_of(dim), 1)
        x, position = raw_gather(x, dim, position % size, 0), position // size
    return x, merged


def joined_with_batch(x: Tensor, dim: Dim, given: Dim | None, name: str) -> tuple[Tensor, Dim]:
    """The real positions of all sequences along `dim`, end to end."""
    joined = Dim(name=name) if given is None else checked("out_dim", given, Dim)
    if is_new := is_unset(joined):
        backend().joined[detached(joined)] = dim
    elif joined not in backend().joined:
        raise user_error(f"'out_dim' must be a new Dim(None), or one that packed the batch before, not {joined!r}")
    x = with_dims(x, [batch_dim])
    out = like(x, [joined, *x.remaining_dims([batch_dim, dim])])
    out.holding(backend().join_batch(x, dim, joined, out))
    if is_new:
        backend().per_sequence[detached(joined)] = False
    return out, joined


def split_from_batch(x: Tensor, joined: Dim) -> tuple[Tensor, Dim]:
    dim = backend().joined[joined]
    out = like(x, [batch_dim, dim, *x.remaining_dims(joined)])
    return out.holding(backend().split_batch(x, joined, dim, out)), dim


def merge_dims(source: Tensor, *, dims: Sequence[Dim], out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """One axis for several, of which the last varies fastest.

    If a dynamic dim is not the first, padding would lie inside. It then counts as zeros, and the new dim has one length
    for the whole batch. With `batch_dim` first, the result holds the batch, as after `pack_padded`.
    """
    x = need_tensor(source)
    dims = axes_of(x, dims, "dims")
    with_batch = dims[:1] == (batch_dim,)
    own = [own_axis_of(x, dim, "dims") for dim in dims[with_batch:]]
    if with_batch and not own:
        return x, batch_dim
    if with_batch and (ragged := [dim for dim in x.remaining_dims(dims) if has_padding(dim)]):
        raise user_error(
            f"the lengths of {ragged[0]!r} need the batch dim. Leave that out: other dims act as a batch too."
        )
    if any(map(has_padding, own[not with_batch :])):
        for index, dim in enumerate(own):
            x, own[index] = widened(x, dim)
    x, merged = _merged(x, own)
    if with_batch:
        return joined_with_batch(x, merged, out_dim, "merged")
    return renamed(x, merged, out_dim), out_dim or merged


def split_dims(
    source: Tensor,
    *,
    axis: Dim,
    dims: Sequence[Dim],
    pad_to_multiples: bool | None = None,
    pad_value: Operand | None = None,
) -> Tensor:
    """Several axes for one. One of them may be a new Dim(None), for what remains.

    A dynamic axis is padded until it divides, and a static one with `pad_to_multiples`.
    """
    x, parts = need_tensor(source), as_dims(dims, "dims")
    if axes_of(x, axis)[0] in backend().joined and parts[:1] == (batch_dim,):
        x, axis = split_from_batch(x, axis)
        parts = parts[1:]
    if batch_dim in parts or not parts:
        raise user_error(f"{own_axis_of(x, axis)!r} cannot be split into {spell(dims)}")
    feature = parts[-1] if x.feature_dim == own_axis_of(x, axis) else x.feature_dim
    out = like(x, (new for dim in x.dims for new in (parts if dim == axis else [dim])), feature_dim=feature)
    if len(unset := [dim for dim in parts if not has_lengths(dim)]) > 1:
        raise user_error(f"at most one of {spell(parts)} can be a Dim without lengths")
    if unset:
        set_lengths(unset[0], size_tensor(axis.ceildiv_right(_product([d for d in parts if d not in unset] or [axis]))))
    elif axis.dimension is not None and all(dim.is_static() for dim in parts):
        size = math.prod(dim.dimension or 0 for dim in parts)
        if size == axis.dimension:
            return out.holding(backend().unmerge(x, axis, parts, out))
        if size < axis.dimension or not pad_to_multiples:
            raise user_error(f"{spell(parts)} make {size}, but the axis is {axis!r}")
    index: Operand = 0
    for dim in parts:  # an axis with one length for the whole batch was merged from the padded array
        stride = size_of(dim if has_padding(axis) else whole_batch(dim))
        index = combine_bc(combine_bc(index, "mul", stride), "add", range_over_dim(dim))
    assert isinstance(index, Tensor)
    y = take(x, axis, index, 0 if pad_value is None else pad_value, strict=pad_to_multiples is False)
    return with_feature(broadcast_to(y, dict.fromkeys([*y.remaining_dims(out.dims), *out.dims])), feature)


def split(source: Tensor, *, axis: Dim, out_dims: Sequence[Dim]) -> tuple[Tensor, ...]:
    """Cuts an axis into parts, one after the other."""
    x, parts = need_tensor(source), checked("out_dims", out_dims, tuple[Dim, ...])
    own_axis_of(x, axis)
    outs = [replacing(x, {axis: part}) for part in parts]
    if axis.is_static() and all(part.is_static() for part in parts):
        if sum(part.dimension for part in parts) != axis.dimension:
            raise user_error(f"the sizes {spell(parts)} do not add up to {axis!r}")
        if (raws := backend().fused("split", x, axis, parts)) is not None:
            return tuple(out.holding(raw) for out, raw in zip(outs, raws, strict=True))
    start: Operand = 0
    results = []
    for part, out in zip(parts, outs, strict=True):
        results.append(raw_gather(x, axis, combine_bc(range_over_dim(part), "add", start), "error").copy())
        results[-1].feature_dim = out.feature_dim
        start = start + size_of(part)
    return tuple(results)


def unstack(source: Tensor, *, axis: Dim) -> tuple[Tensor, ...]:
    count = static_size(own_axis_of(need_tensor(source), axis), "axis")
    return tuple(raw_gather(source, axis, index, "error") for index in range(count))


def reshape(source: Tensor, in_dims: Sequence[Dim], out_dims: Sequence[Dim]) -> Tensor:
    x, merged = merge_dims(source, dims=in_dims)
    return split_dims(x, axis=merged, dims=out_dims)
