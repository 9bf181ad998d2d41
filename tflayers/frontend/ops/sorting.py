"""Sorting, and the masks and draws that go by rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

from tflayers.frontend.core.dims import batched_for, has_ragged_lengths, unused_alias
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    as_dims,
    axes_of,
    is_float,
    like,
    need_float,
    need_tensor,
    own_axis_of,
    template,
    with_feature,
)
from tflayers.frontend.ops.creation import cast
from tflayers.frontend.ops.elementwise import combine_bc, compare_bc, safe_log, stop_gradient
from tflayers.frontend.ops.gather import raw_gather
from tflayers.frontend.ops.masks import mask_ragged, range_over_dim, size_of
from tflayers.frontend.ops.random import random_uniform
from tflayers.frontend.ops.reduce import Axes, cumsum, extreme, reduce_max, reduce_sum
from tflayers.frontend.ops.reshape import merged_per_sequence, renamed, replace_dim, set_sparse_dim, split_dims
from tflayers.frontend.ops.scatter import scatter
from tflayers.frontend.ops.slicing import shift_right
from tflayers.frontend.ops.top_k import top_k
from tflayers.options import Count
from tflayers.tensor import Dim


def sort(source: Tensor, *, axis: Dim, descending: bool = False, stable: bool = True) -> tuple[Tensor, Tensor, Dim]:
    """The values in order, their indices, and the new dim. Equal values always keep their order."""
    x = batched_for(need_tensor(source), [dim := own_axis_of(source, axis)])
    key = stop_gradient(x) if is_float(x.dtype) else cast(x, "int64" if x.dtype == "int64" else "int32")
    key = key if checked("descending", descending, bool) else -key if is_float(x.dtype) else -1 - key
    key = mask_ragged(key, [dim], extreme(float("-inf"), key.dtype))
    out = template([*key.remaining_dims(dim), dim], "int32", dim)
    order, new = replace_dim(out.holding(backend().top_k(key, dim, None, like(key, out.dims))[1]), in_dim=dim)
    return raw_gather(x, dim, order, "clip"), order, new


def search_sorted(
    sorted_seq: Tensor, values: Tensor, *, axis: Dim, side: str = "left", out_dtype: str = "int32"
) -> Tensor:
    """For each value, how many entries of `sorted_seq` are smaller. With `side="right"`, equal ones count too."""
    x, dim = need_tensor(sorted_seq, "sorted_seq"), own_axis_of(sorted_seq, axis)
    side = checked("side", side, Literal["left", "right"])
    if dim in need_tensor(values, "values").dims:
        x, dim = renamed(x, dim, own := unused_alias(dim, x, values)), own
    x = batched_for(x, [dim])
    out = template(dict.fromkeys([*values.dims, *x.remaining_dims(dim)]), "int32")
    if has_ragged_lengths(dim) or (raw := backend().fused("search_sorted", x, dim, values, side, out)) is None:
        counts = reduce_sum(compare_bc(x, "less" if side == "left" else "less_equal", values), axis=dim)
    else:
        counts = out.holding(raw)
    return set_sparse_dim(cast(counts, out_dtype), axis)


def _mask_by_rank(x: Tensor, axis: Axes, keep: Callable[[Tensor, Dim], Tensor]) -> Tensor:
    """`keep` gives the mask of the values in falling order."""
    flat, dim = (x, dims[0]) if len(dims := axes_of(x, axis)) == 1 else merged_per_sequence(x, dims)
    falling, order, ranks = sort(stop_gradient(flat), axis=dim, descending=True)
    mask = scatter(keep(falling, ranks), indices=order, indices_dim=ranks, out_dim=dim) > 0
    return with_feature(mask if len(dims) == 1 else split_dims(mask, axis=dim, dims=dims), x.feature_dim)


def top_k_mask(values: Tensor, *, axis: Axes, k: int | Tensor) -> Tensor:
    """True at the `k` largest values. Of equal ones, the first are taken."""
    count = k if isinstance(k, Tensor) else checked("k", k, Count)
    x = need_tensor(values, "values")
    return _mask_by_rank(x, axis, lambda _, ranks: compare_bc(range_over_dim(ranks), "less", count))


def top_p_mask(probs: Tensor, *, axis: Axes, p: Operand, one_more: bool = True, min_tokens_to_keep: int = 1) -> Tensor:
    """True at the largest probabilities whose sum is at most `p`, and with `one_more` also at the next."""

    def keep(falling: Tensor, ranks: Dim) -> Tensor:
        total = cumsum(falling, spatial_dim=ranks)
        total = shift_right(total, axis=ranks, pad_value=0.0) if checked("one_more", one_more, bool) else total
        least = checked("min_tokens_to_keep", min_tokens_to_keep, Count)
        return combine_bc(compare_bc(total, "less_equal", p), "or", range_over_dim(ranks) < least)

    return _mask_by_rank(need_float(probs, "probs"), axis, keep)


def random_choice_with_replacement(dims: Sequence[Dim], *, probs: Tensor, axis: Dim) -> Tensor:
    """Indices of `axis`, one for each position of `dims`, drawn in proportion to `probs`."""
    x = batched_for(stop_gradient(need_float(probs, "probs")), [own_axis_of(probs, axis)])
    if axis in (dims := as_dims(dims, "dims")):
        raise user_error(f"'dims' must not hold the axis {axis!r}. Give the draws another Dim.")
    total = cumsum(x, spatial_dim=axis)
    # The draw lies above 0 and reaches the sum, so that a class without probability is never chosen.
    draw = 1 - random_uniform([*x.remaining_dims([axis, *dims]), *dims], dtype=x.dtype)
    index = search_sorted(total, draw * reduce_max(total, axis=axis), axis=axis)
    return set_sparse_dim(combine_bc(index, "minimum", size_of(axis) - 1), axis)


def random_choice_without_replacement(
    *, log_probs: Tensor, axis: Axes, num_samples_dim: Dim, noise_scale: Operand = 1.0
) -> Any:
    """Different indices of `axis` along `num_samples_dim`: those that `top_k` gives after Gumbel noise is added."""
    x = batched_for(need_float(log_probs, "log_probs"), axes_of(log_probs, axis))
    noise = -safe_log(-safe_log(random_uniform(x.dims, dtype=x.dtype)))
    return top_k(stop_gradient(x) + noise * noise_scale, axis=axis, k_dim=num_samples_dim)[1]
