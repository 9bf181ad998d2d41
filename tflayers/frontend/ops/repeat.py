"""Repeats each frame by its duration."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from tflayers.frontend.core.dims import batched_for
from tflayers.frontend.core.errors import checked
from tflayers.frontend.core.tensor import Tensor, need_int, need_tensor, own_axis_of, with_dims
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import maximum, where
from tflayers.frontend.ops.gather import take_along
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.masks import size_tensor
from tflayers.frontend.ops.reduce import cumsum, reduce_sum
from tflayers.frontend.ops.reshape import resized
from tflayers.frontend.ops.scatter import scattered
from tflayers.options import Limit
from tflayers.tensor import Dim

_Factor: TypeAlias = Annotated[float, Limit("a number from 1", lambda x: x >= 1)]


def _counts(repeats: Tensor, dim: Dim) -> Tensor:
    counts: Tensor = maximum(cast(need_int(repeats, "repeats"), "int32"), 0)
    return batched_for(with_dims(counts, [dim]), [dim])


def limit_repeats(repeats: Tensor, *, in_spatial_dim: Dim, max_len_factor: float) -> Tensor:
    """Scales them down until a sequence grows by at most `max_len_factor`. A frame that is kept stays at least once."""
    counts = _counts(repeats, dim := own_axis_of(repeats, in_spatial_dim, "in_spatial_dim"))
    kept = cast(counts > 0, "int32")
    limit = cast(size_tensor(dim) * checked("max_len_factor", max_len_factor, _Factor), "int32")
    room, wanted = limit - reduce_sum(kept, axis=dim), reduce_sum(counts - kept, axis=dim)
    scaled = cast(counts - kept, "int64") * room // maximum(wanted, 1)
    return where(wanted > room, kept + cast(scaled, "int32"), counts)


def repeat(
    values: Tensor,
    *,
    in_spatial_dim: Dim,
    repeats: Tensor,
    out_spatial_dim: Dim | None = None,
    max_len_factor: float | None = None,
) -> tuple[Tensor, Dim]:
    """Each frame as often as `repeats` says, and the new dim. `max_len_factor` is that of `limit_repeats`."""
    dim = own_axis_of(need_tensor(values, "values"), in_spatial_dim, "in_spatial_dim")
    counts = _counts(convert_to_tensor(repeats), dim)
    if max_len_factor is not None:
        counts = limit_repeats(counts, in_spatial_dim=dim, max_len_factor=max_len_factor)
    new = new_dim(reduce_sum(counts, axis=dim), "repeated", out_spatial_dim)
    # An output frame's source is the number of frames whose repeats have ended.
    ends = scattered(convert_to_tensor(1), cumsum(counts, spatial_dim=dim), [dim], new, "sum", drop=True)
    y = take_along(values, dim, cumsum(ends, spatial_dim=new), new)
    return resized(y, new, out_spatial_dim or new), out_spatial_dim or new
