"""Which axes of two templates are the same axis, and what they broadcast to."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tflayers.errors import Error
from tflayers.tensor.data import Data
from tflayers.tensor.dim import Dim, batch_dim, leaves, plain


def match_dims(data: Data, target: Data) -> dict[Dim, Dim]:
    """Each dim of `data` that has a partner in `target`.

    Static dims pair up by size, features with features first, unless a user has created both.
    """
    rules: list[Callable[[Dim, Dim], bool]] = [
        lambda a, b: a == b,
        lambda a, b: (a == data.feature_dim) == (b == target.feature_dim) and _same_lengths(a, b),
        _same_lengths,
    ]
    pairs: dict[Dim, Dim] = {}
    for rule in rules:
        for dim in data.dims:
            if dim not in pairs and (found := [b for b in target.dims if b not in pairs.values() and rule(dim, b)]):
                pairs[dim] = found[0]
    return pairs


def broadcast(sources: Sequence[Data], *, outer: bool | None = False, shown: Sequence[Data] = ()) -> Data:
    """The template that holds all axes of `sources`. An axis of size 1 stretches.

    `outer` says whether the result may have more axes than any one source. None allows that unless the axes that
    differ have the same role, which is nearly always an error. A message quotes `shown` for the sources, if given.
    """
    result = max(sources, key=lambda data: (len(data.dims), sum(dim.dimension != 1 for dim in data.dims)))
    shown = shown or sources
    widest = shown[sources.index(result)]
    for data, quoted in zip(sources, shown, strict=True):
        if data.dims == result.dims:
            continue
        for dim in data.dims:
            pairs = match_dims(data, result)
            if dim in pairs or dim.dimension == 1:
                continue
            spare = [other for other in result.dims if other not in pairs.values() and other != batch_dim]
            if ones := [other for other in spare if other.dimension == 1]:
                result = result.replacing({ones[0 if dim.is_dynamic() else -1]: dim})
                continue
            if spare and dim != batch_dim and not outer:
                rival = {data.feature_dim: result.feature_dim, data.time_dim: result.time_dim}.get(dim)
                if rival in spare or outer is False:
                    raise clash(widest, quoted, rival if rival in spare else spare[-1], dim)
            result = _inserted(result, dim, is_feature=dim == data.feature_dim)
    return result


def clash(first: Data, second: Data, first_dim: Dim, second_dim: Dim) -> Error:
    """The error for two axes that should be one."""
    if first_dim.is_dynamic() != second_dim.is_dynamic():
        fix = "To get every pair of both axes, set allow_broadcast_all_sources."
    elif first_dim.is_static() and first_dim.dimension == second_dim.dimension:
        fix = (
            f"From behavior_version 16, {first_dim!r} and {second_dim!r} are different axes. Use one Dim for both, or "
            "for every pair of both set allow_broadcast_all_sources."
        )
    elif first_dim.is_static():
        fix = "Give both the same size, for example with n_out."
    elif leaves(first_dim) == leaves(second_dim):
        fix = "Give both branches the same strides and padding, or cut one with reinterpret_data and size_base."
    else:
        fix = "If their lengths always agree, share a Dim or use same_dim_tags_as in extern_data, or use size_base."
    sources = f"{first.name!r} {first} and {second.name!r} {second}"
    return Error(f"the dims of {sources} clash: {first_dim} against {second_dim}. {fix}")


def _same_lengths(a: Dim, b: Dim) -> bool:
    if a.is_static():
        return a.dimension == b.dimension and not (a._by_user and b._by_user)
    return plain(a) == plain(b)


def _inserted(data: Data, dim: Dim, *, is_feature: bool) -> Data:
    dims = list(data.dims)
    if dim == batch_dim:
        dims.insert(0, dim)
    elif dim.is_dynamic() and (static := [other for other in dims if other.is_static()]) and not is_feature:
        after_dynamic = [index + 1 for index, other in enumerate(dims) if other.is_dynamic()]
        dims.insert(min([dims.index(static[0]), *after_dynamic[-1:]]), dim)
    elif is_feature or data.feature_dim is None:
        dims.append(dim)
    else:
        dims.insert(dims.index(data.feature_dim), dim)
    return data.with_dims(dims, feature_dim=dim if is_feature else None)
