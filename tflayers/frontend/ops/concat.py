"""Functions that lengthen an axis. On a dynamic one, what is added starts at each sequence's own end."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.dims import batched_for, has_padding, has_ragged_lengths, need_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    axes_of,
    need_tensor,
    own_axis_of,
    replacing,
    with_dims,
    with_feature,
)
from tflayers.frontend.ops.creation import cast
from tflayers.frontend.ops.elementwise import combine_bc, common_dtype, maximum, where
from tflayers.frontend.ops.gather import take, take_along
from tflayers.frontend.ops.lengths import whole_batch
from tflayers.frontend.ops.masks import range_over_dim, size_of
from tflayers.frontend.ops.reshape import expand_dim, renamed, widened
from tflayers.layers.core.checks import can_hold
from tflayers.layers.pad import Amount, Mode
from tflayers.tensor import Dim, batch_dim


def concat(
    *sources: tuple[Tensor, Dim],
    allow_broadcast: bool = False,
    out_dim: Dim | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, Dim]:
    """Joins `(tensor, dim)` pairs. The new dim is the sum of theirs.

    With `handle_dynamic_dims=False`, the padded arrays are joined. If padding then lies inside, it counts as zeros, and
    the new dim has one length for the whole batch.
    """
    if not sources or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in sources):
        raise user_error(
            f"give pairs of a tensor and its dim, as in rf.concat((a, time), (b, time)), not {show(sources)}"
        )
    parts = [(need_tensor(x), own_axis_of(x, dim)) for x, dim in sources]
    if checked("handle_dynamic_dims", handle_dynamic_dims, bool | None) is False:
        parts = [widened(x, dim) for x, dim in parts] if any(has_padding(dim) for _, dim in parts[:-1]) else parts
    common = list(dict.fromkeys(other for x, dim in parts for other in x.remaining_dims(dim)))
    for x, dim in parts:
        lacking = [other for other in common if other not in x.remaining_dims(dim) and other != batch_dim]
        if lacking and (not allow_broadcast or dim in lacking):
            raise user_error(f"{x} lacks {lacking[0]!r} beside its axis. To repeat it there, set allow_broadcast.")
    joined, dtype = functools.reduce(operator.add, (dim for _, dim in parts)), common_dtype([x for x, _ in parts])
    parts = [(x, dim) for x, dim in parts if dim.dimension != 0] or parts[:1]
    parts = [(batched_for(with_dims(cast(x, dtype), common), [joined]), dim) for x, dim in parts]
    y, own = _concatenated(parts)
    return renamed(renamed(y, own, joined), joined, out_dim), out_dim or joined


def _concatenated(parts: Sequence[tuple[Tensor, Dim]]) -> tuple[Tensor, Dim]:
    if len(parts) == 1:
        return parts[0]
    joined = functools.reduce(operator.add, (dim for _, dim in parts))
    out = replacing(parts[0][0], {parts[0][1]: joined})
    if not has_ragged_lengths(joined) and (raw := backend().concat(parts, out)) is not None:
        return out.holding(raw), joined
    position, y = range_over_dim(joined), None
    for x, dim in parts:
        part = take(x, dim, position, 0)
        y = part if y is None else where(position >= 0, part, y, allow_broadcast_all_sources=True)
        position = combine_bc(position, "sub", size_of(dim))
    assert y is not None
    y.feature_dim = out.feature_dim
    return y, joined


def concat_features(*sources: Tensor, allow_broadcast: bool = False) -> Tensor:
    """Joins tensors along their `feature_dim`."""
    pairs = []
    for x in sources:
        if (feature := need_tensor(x).feature_dim) is None:
            raise user_error(f"{x} has no feature_dim. Set it, or use rf.concat.")
        pairs.append((x, feature))
    y, joined = concat(*pairs, allow_broadcast=allow_broadcast)
    return with_feature(y, joined)


def stack(sources: Sequence[Tensor], *, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """The tensors along a new axis."""
    one = Dim(1, name="stacked")
    pairs = [(expand_dim(x, one), one) for x in sources]
    return concat(*pairs, allow_broadcast=True, out_dim=out_dim or Dim(len(sources), name="stacked"))


def cum_concat_step(
    source: Tensor, *, prev_accum: Tensor, axis: Dim, out_spatial_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """Appends one frame to what a loop has gathered along `axis`. The new dim is `axis + 1`."""
    one = Dim(1, name="step")
    y, joined = concat((prev_accum, axis), (expand_dim(source, one), one), allow_broadcast=True, out_dim=axis + 1)
    return renamed(y, joined, out_spatial_dim), out_spatial_dim or joined


def pad(
    source: Tensor,
    *,
    axes: Sequence[Dim],
    padding: Sequence[tuple[int | Dim, int | Dim]],
    out_dims: Sequence[Dim] | None = None,
    mode: str = "constant",
    value: Operand | None = None,
    handle_dynamic_dims: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Adds `(left, right)` frames on each axis. The modes are those of the layer `pad`.

    With `handle_dynamic_dims=False`, the right side follows the padded array, as in `concat`.
    """
    x, mode = need_tensor(source), checked("mode", mode, Mode)
    dims = [own_axis_of(x, dim, "axes") for dim in axes_of(x, axes, "axes")]
    amounts = checked("padding", padding, tuple[tuple[Amount, Amount], ...])
    given = [None] * len(dims) if out_dims is None else checked("out_dims", out_dims, tuple[Dim, ...])
    if not len(amounts) == len(given) == len(dims):
        raise user_error(f"'padding' and 'out_dims' need one entry for each of the {len(dims)} axes")
    if value is not None and mode != "constant":
        raise user_error(f"'value' is for the mode 'constant', not {mode!r}")
    new_dims = []
    for dim, (left, right), out_dim in zip(dims, amounts, given, strict=True):
        need_lengths(side for side in (left, right) if isinstance(side, Dim))
        inside = [one for one in ((left, dim) if right != 0 else (left,)) if isinstance(one, Dim) and has_padding(one)]
        if checked("handle_dynamic_dims", handle_dynamic_dims, bool | None) is False and inside:
            x, dim = widened(x, dim)
            left, right = (whole_batch(side) if isinstance(side, Dim) else side for side in (left, right))
        new = left + dim + right
        x = x if new == dim else _padded(x, dim, left, right, mode, 0 if value is None else value)
        x = renamed(x, new, out_dim)
        new_dims.append(out_dim or new)
    return x, new_dims


def _padded(x: Tensor, dim: Dim, left: Any, right: Any, mode: str, value: Operand) -> Tensor:
    new = left + dim + right
    out = replacing(x := batched_for(x, [new]), {dim: new})
    is_number = not isinstance(value, Tensor) and can_hold(x.dtype, value)
    is_plain = is_number and not has_ragged_lengths(new) and dim.dimension != 0
    if is_plain and (raw := backend().fused("pad", x, dim, left, right, mode, value, out)) is not None:
        return out.holding(raw)
    at = combine_bc(range_over_dim(new), "sub", size_of(left) if isinstance(left, Dim) else left)
    length = size_of(dim)
    if mode in ("replicate", "replication"):
        at = combine_bc(maximum(at, 0), "minimum", length - 1)
    elif mode == "circular":
        at = combine_bc(at, "mod", maximum(length, 1))
    elif mode != "constant":
        period = maximum(2 * length if mode == "symmetric" else 2 * length - 2, 1)
        at = combine_bc(at, "mod", period)
        at = where(at < length, at, period - at - int(mode == "symmetric"))
    return take_along(x, dim, at, new, value)
