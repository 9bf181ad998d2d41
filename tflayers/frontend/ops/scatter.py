"""`scatter`, and the selection of positions by a mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tflayers.frontend.core.dims import batched_for, bound_of, has_ragged_lengths, is_unset, need_lengths, unused_alias
from tflayers.frontend.core.errors import checked, named, user_error
from tflayers.frontend.core.session import backend, masking
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    as_dims,
    axes_of,
    axis_of,
    like,
    need_bool,
    need_float,
    need_int,
    need_tensor,
    own_axis_of,
    with_dims,
)
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import combine_bc, exp, is_finite, log, maximum, stop_gradient, where
from tflayers.frontend.ops.gather import raw_gather
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.masks import mask_ragged, range_over_dim, sequence_mask, size_of
from tflayers.frontend.ops.reduce import Axes, crosses_batch, cumsum, extreme, reduce, reduce_sum
from tflayers.frontend.ops.reshape import (
    joined_with_batch,
    merged_per_sequence,
    renamed,
    set_sparse_dim,
    split_dims,
    split_from_batch,
)
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import batch_first, spell

_Mode = Literal["sum", "max", "min", "mean", "logsumexp", "logmeanexp", "argmax"]
_NO_VALUE = {"sum": 0, "mean": 0, "max": -math.inf, "logsumexp": -math.inf, "min": math.inf, "argmax": -1}
_NO_VALUE["logmeanexp"] = -math.inf


def scattered(x: Tensor, index: Tensor, dims: Sequence[Dim], new: Dim, mode: str, *, drop: bool = False) -> Tensor:
    """The backend's scatter, for any dims. With `drop`, an index outside `new` is no error."""
    if any(map(has_ragged_lengths, index.dims)):
        index, drop = mask_ragged(index, index.dims, -1), True
    index = batched_for(index, [*dims, new])
    if batch_dim in dims:
        own = [dim for dim in dims if dim != batch_dim]
        y = scattered(x, index, own, new, mode, drop=drop)
        if mode != "sum":
            reached = scattered(convert_to_tensor(1), index, own, new, "sum", drop=drop) > 0
            y = where(reached, y, extreme(_NO_VALUE[mode], y.dtype))
        return reduce(y, mode=mode, axis=batch_dim)
    dims_out = [*index.remaining_dims(dims), new, *x.remaining_dims(index.dims)]
    out = like(x, batch_first(dims_out), feature_dim=None if x.feature_dim in dims else x.feature_dim)
    return out.holding(backend().scatter(x, index, dims, new, mode, drop, out))


def scatter(
    source: Tensor,
    *,
    indices: Tensor,
    indices_dim: Dim | Sequence[Dim],
    mode: str = "sum",
    fill_value: Operand | None = None,
    out_dim: Dim | Sequence[Dim] | None = None,
    use_mask: bool | None = None,
) -> Tensor:
    """The inverse of `gather`: values that meet in a slot of `out_dim` are reduced.

    `out_dim` is by default the indices' `sparse_dim`. A slot that no index names gets `fill_value`: by default 0, an
    infinity for max, min, logsumexp and logmeanexp, and -1 for argmax.
    """
    x, index, mode = need_tensor(source), need_int(indices, "indices"), checked("mode", mode, _Mode)
    if (out_dim := index.sparse_dim if out_dim is None else out_dim) is None:
        raise user_error("the argument 'out_dim' is missing, and the indices have no sparse_dim")
    need_lengths(new_dims := as_dims(out_dim, "out_dim"))
    index = with_dims(index, [dim for dim in as_dims(indices_dim, "indices_dim") if dim in x.dims])
    dims = list(axes_of(index, indices_dim, "indices_dim"))
    for joined in [dim for dim in dims if dim in backend().joined]:
        (x, _), (index, part) = split_from_batch(with_dims(x, [joined]), joined), split_from_batch(index, joined)
        dims = [batch_dim, part, *(dim for dim in dims if dim != joined)]
    x = cast(x, "int32") if x.dtype == "bool" else x
    new = math.prod(new_dims[1:], start=new_dims[0])
    slots = unused_alias(new, x, index) if new in dims else new
    with masking(use_mask, "scatter"):
        count = scattered(convert_to_tensor(1), index, dims, slots, "sum")
        if mode in ("sum", "max", "min"):
            y = scattered(x, index, dims, slots, mode)
        elif mode == "mean":
            y = scattered(x, index, dims, slots, "sum") / maximum(count, 1)
        elif mode in ("logsumexp", "logmeanexp"):
            largest = stop_gradient(scattered(need_float(x), index, dims, slots, "max"))
            shift = where(is_finite(largest), largest, 0.0)
            total = scattered(exp(x - raw_gather(shift, slots, index, "clip")), index, dims, slots, "sum")
            y = log(where(count > 0, total / maximum(count, 1) if mode == "logmeanexp" else total, 1.0)) + shift
        else:
            dim = own_axis_of(index, dims, "indices_dim")
            is_best = x == raw_gather(scattered(x, index, dims, slots, "max"), slots, index, "clip")
            y = scattered(where(is_best, range_over_dim(dim), 2**31 - 1), index, dims, slots, "min")
        if fill_value is not None or _NO_VALUE[mode]:
            y = where(count > 0, y, extreme(_NO_VALUE[mode], y.dtype) if fill_value is None else fill_value)
    y = renamed(y, slots, new)
    return y if len(new_dims) == 1 else split_dims(y, axis=new, dims=new_dims)


def _scattering(mode: str) -> Callable[..., Tensor]:
    def apply(
        source: Tensor, *, indices: Tensor, indices_dim: Axes, fill_value: Operand | None = None, out_dim: Any = None
    ) -> Tensor:
        return scatter(
            source, indices=indices, indices_dim=indices_dim, mode=mode, fill_value=fill_value, out_dim=out_dim
        )

    return named(apply, f"scatter_{mode}")


scatter_mean, scatter_logsumexp, scatter_logmeanexp = map(_scattering, ("mean", "logsumexp", "logmeanexp"))


def scatter_argmax(
    source: Tensor, *, indices: Tensor, indices_dim: Dim, invalid_idx: Operand | None = -1, out_dim: Axes | None = None
) -> Tensor:
    y = scatter(
        source, indices=indices, indices_dim=indices_dim, mode="argmax", fill_value=invalid_idx, out_dim=out_dim
    )
    return set_sparse_dim(y, as_dims(indices_dim, "indices_dim")[0])


def scatter_count(
    *, indices: Tensor, indices_dim: Axes, out_dim: Axes | None = None, fill_value: Operand | None = None
) -> Tensor:
    """How often each index occurs."""
    one = convert_to_tensor(1)
    return scatter(one, indices=indices, indices_dim=indices_dim, fill_value=fill_value, out_dim=out_dim)


def _flat_mask(mask: Tensor, dims: Sequence[Dim], *others: Tensor) -> tuple[Dim, list[Tensor]]:
    """The mask and the other tensors, with one axis for those of `dims` that lie within a sequence."""
    if batch_dim in dims[1:]:
        raise user_error(f"batch_dim must be the first of 'dims', which is {spell(dims)}")
    mask = with_dims(mask, dims)
    own = [own_axis_of(mask, dim, "dims") for dim in dims if dim != batch_dim]
    tensors = [mask_ragged(mask, mask.dims, False), *(with_dims(x, dims) for x in others)]
    if len(own) == 1:
        return own[0], tensors
    flat, dim = merged_per_sequence(tensors[0], own)
    return dim, [flat, *(renamed(*merged_per_sequence(x, own), dim) for x in tensors[1:])]


def masked_select(
    tensor: Tensor, *, mask: Tensor, dims: Sequence[Dim], out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """The real positions of `dims` where the mask is true, along one new dim.

    With `batch_dim` as the first of `dims`, those of all sequences lie end to end, and the new dim holds the batch.
    """
    x, dims = need_tensor(tensor, "tensor"), as_dims(dims, "dims")
    axes_of(with_dims(x, need_bool(mask, "mask").dims), dims, "dims")
    if batch_dim in dims and (extra := mask.remaining_dims(dims)):
        raise user_error(f"to select over the batch, 'dims' must hold every dim of the mask, {extra[0]!r} too")
    dim, (mask, x) = _flat_mask(mask, dims, x)
    joins = batch_dim in dims
    if joins and out_dim in backend().joined:
        kept = backend().joined[out_dim]
    elif out_dim is not None and not joins and not is_unset(checked("out_dim", out_dim, Dim)):
        kept = out_dim
    else:
        kept = new_dim(reduce_sum(mask, axis=dim), "selected", None if joins else out_dim)
    slot = where(mask, cumsum(mask, spatial_dim=dim) - 1, -1)
    y = raw_gather(x, dim, scattered(range_over_dim(dim), slot, [dim], kept, "sum", drop=True), 0)
    return joined_with_batch(y, kept, out_dim, "selected") if joins else (y, kept)


def masked_scatter(
    source: Tensor, backup: Tensor | None = None, *, mask: Tensor, dims: Sequence[Dim], in_dim: Dim
) -> Tensor:
    """The inverse of `masked_select`. Where the mask is false, the result is `backup`, or zero."""
    x, dims = need_tensor(source), as_dims(dims, "dims")
    if crosses_batch([axis_of(x, in_dim, "in_dim")]) != (batch_dim in dims) or in_dim == batch_dim:
        raise user_error("'dims' must hold batch_dim if, and only if, 'in_dim' was selected or packed over the batch")
    x, kept = split_from_batch(x, in_dim) if batch_dim in dims else (x, in_dim)
    dim, (flat,) = _flat_mask(need_bool(mask, "mask"), dims)
    slot = where(flat, cumsum(flat, spatial_dim=dim) - 1, -1)
    if [dim] != (own := [one for one in dims if one != batch_dim]):
        position: Tensor = convert_to_tensor(0)
        for one in own:
            size = bound_of(one) if has_ragged_lengths(one) else size_of(one)
            position = combine_bc(combine_bc(position, "mul", size), "add", range_over_dim(one))
        slot = raw_gather(slot, dim, position, -1)
    y = raw_gather(x, kept, slot, 0)
    return y if backup is None else where(mask, y, backup, allow_broadcast_all_sources=True)


def pack_padded(
    source: Tensor, *, dims: Sequence[Dim], enforce_sorted: bool = False, out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """The real positions of `dims` along one dim: `masked_select` without a mask."""
    x = need_tensor(source)
    if enforce_sorted:
        raise user_error("'enforce_sorted' is not supported: the sequences keep their order. Set it to False.")
    dims = axes_of(x, dims, "dims")
    if len(dims) == 2 and dims[0] == batch_dim and not has_ragged_lengths(own_axis_of(x, dims[1], "dims")):
        return joined_with_batch(x, dims[1], out_dim, "packed")
    return masked_select(x, mask=sequence_mask(dims), dims=dims, out_dim=out_dim)


def pad_packed(source: Tensor, *, in_dim: Dim, dims: Sequence[Dim]) -> Tensor:
    """The inverse of `pack_padded`."""
    return masked_scatter(source, mask=sequence_mask(dims), dims=dims, in_dim=in_dim)
