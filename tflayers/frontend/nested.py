"""Functions of tuples, lists, dicts and `State`s that hold tensors and dims."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tflayers.errors import show
from tflayers.frontend.core.dims import has_padding
from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.structures import Path, differing_dims, flattened, need_alike, rebuilt, spell_path
from tflayers.frontend.core.tensor import Tensor, as_dims, need_bool, need_int
from tflayers.frontend.ops.creation import as_number, convert_to_tensor
from tflayers.frontend.ops.elementwise import where
from tflayers.frontend.ops.gather import gather
from tflayers.frontend.ops.lengths import new_dim, whole_batch
from tflayers.frontend.ops.masks import size_of, size_tensor
from tflayers.frontend.ops.reshape import resized
from tflayers.frontend.ops.scatter import masked_scatter, masked_select
from tflayers.tensor import Dim, batch_dim

__all__ = ["gather_nested", "mask_nested", "masked_scatter_nested", "masked_select_nested"]


def _with_dims(leaf: Any, pairs: Mapping[Dim, Dim]) -> Any:
    """A tensor cut or filled up to the new dims, or the new dim for an old one."""
    if isinstance(leaf, Dim):
        return pairs.get(leaf, leaf)
    for dim in leaf.dims if isinstance(leaf, Tensor) else ():
        leaf = resized(leaf, dim, pairs.get(dim, dim))
    return leaf


def _need_same(path: Path, a: Any, b: Any) -> Any:
    if a is not b and (isinstance(a, Tensor) or isinstance(b, Tensor) or a != b):
        raise user_error(f"{spell_path('value', path)} is {show(a)} on one side and {show(b)} on the other")
    return a


def mask_nested(
    s: Any,
    *,
    mask: Tensor,
    mask_value: Any,
    dim_map: dict[Dim, Dim] | None = None,
    allow_dim_extension: bool = True,
    mask_cpu: object = None,
) -> Any:
    """`where(mask, s, mask_value)` on every leaf. `mask_value` is nested alike, or one number.

    A dim that differs between the two sides becomes a new one with the selected lengths, which `dim_map` is told. A
    leaf that lacks the mask's dims gains them, unless `allow_dim_extension` is False or its `mask_value` is 0.
    """
    own, mask = flattened(s), need_bool(mask, "mask")
    other = flattened(mask_value) if as_number(mask_value) is None else dict.fromkeys(own, mask_value)
    need_alike(own, other, "'s'", "'mask_value'")
    made: dict[tuple[Dim, Dim], Dim] = {}
    result = dict(own)
    for path, a, b in list(differing_dims(own, other)):
        if (a, b) not in made:
            made[a, b] = new_dim(where(mask, size_tensor(a), size_of(b), allow_broadcast_all_sources=True), a.name)
        result[path], other[path] = _with_dims(result[path], {a: made[a, b]}), _with_dims(other[path], {b: made[a, b]})
    if dim_map is not None:
        dim_map.update({dim: new for pair, new in made.items() for dim in pair})
    for path, x in result.items():
        y = other[path]
        if as_number(x) is not None and (isinstance(y, Tensor) or (as_number(y) is not None and x != y)):
            x = convert_to_tensor(x)
        if isinstance(x, Tensor) and x is not y:
            may_extend = allow_dim_extension and as_number(y) != 0
            if may_extend or mask.dims_set <= x.dims_set | (y.dims_set if isinstance(y, Tensor) else set()):
                y = bool(y) if x.dtype == "bool" and as_number(y) is not None else y
                result[path] = where(mask, x, y, allow_broadcast_all_sources=True)
        elif as_number(y) is None:
            _need_same(path, x, y)
    return rebuilt(s, result)


def _moved(s: Any, move: Callable[[Tensor], Tensor], over: Sequence[Dim], dim_map: dict[Dim, Dim]) -> Any:
    """`move` on each tensor that has one of the dims `over`, and on the lengths of dims that vary along those."""
    leaves = flattened(s)

    def is_moved(x: Tensor) -> bool:
        return any(dim in x.dims for dim in over)

    wide: dict[Dim, Dim] = {}  # what is packed has no sequences, and so no lengths for each, until it has its new dim
    for leaf in leaves.values():
        for dim in leaf.dims if isinstance(leaf, Tensor) else [leaf] if isinstance(leaf, Dim) else ():
            if dim in over or not has_padding(dim):
                continue
            if dim not in dim_map and is_moved(lengths := size_tensor(dim)):
                dim_map[dim] = new_dim(move(lengths), dim.name)
            if batch_dim in over and dim in dim_map:
                wide[dim] = whole_batch(dim).alias(f"packed{len(wide)}") if dim not in wide else wide[dim]
    pairs = {wide[dim]: dim_map[dim] for dim in wide} | dim_map
    for path, leaf in leaves.items():
        is_source = isinstance(leaf, Tensor) and is_moved(leaf)
        leaves[path] = _with_dims(move(_with_dims(leaf, wide)) if is_source else leaf, pairs)
    return rebuilt(s, leaves)


def gather_nested(s: Any, *, indices: Tensor, dim_map: dict[Dim, Dim] | None = None) -> Any:
    """`gather` along the indices' `sparse_dim`, on each tensor and each dim's lengths that have it."""
    if (axis := need_int(indices, "indices").sparse_dim) is None:
        raise user_error(f"{indices} has no sparse_dim to name the axis. Use rf.set_sparse_dim.")
    return _moved(s, lambda x: gather(x, indices=indices, axis=axis), [axis], {} if dim_map is None else dim_map)


def masked_select_nested(
    s: Any,
    *,
    mask: Tensor,
    dims: Sequence[Dim],
    out_dim: Dim | None = None,
    dim_map: dict[Dim, Dim] | None = None,
    mask_cpu: object = None,
) -> tuple[Any, Dim, dict[Dim, Dim]]:
    """`masked_select` on each leaf that has one of `dims`. Also returns the new dim, and the dims that changed."""
    dim_map, new = {} if dim_map is None else dim_map, masked_select(mask, mask=mask, dims=dims, out_dim=out_dim)[1]

    def select(x: Tensor) -> Tensor:
        return masked_select(x, mask=mask, dims=dims, out_dim=new)[0]

    return _moved(s, select, as_dims(dims, "dims"), dim_map), new, dim_map


def masked_scatter_nested(
    s: Any,
    backup: Any,
    *,
    mask: Tensor,
    dims: Sequence[Dim],
    in_dim: Dim,
    masked_select_dim_map: Mapping[Dim, Dim] | None = None,
    masked_scatter_dim_map: dict[Dim, Dim] | None = None,
    mask_cpu: object = None,
) -> Any:
    """The inverse of `masked_select_nested`: `s` where the mask is true, and `backup` elsewhere.

    The dims of both sides pair up by their places, so `masked_select_dim_map` is not needed.
    """
    spread = _moved(s, lambda x: masked_scatter(x, mask=mask, dims=dims, in_dim=in_dim), [in_dim], {})
    return mask_nested(spread, mask=mask, mask_value=backup, dim_map=masked_scatter_dim_map)
