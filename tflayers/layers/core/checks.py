"""Conditions that many layers put on their sources."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tflayers.errors import Error, show
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes, find_axes, find_axis
from tflayers.tensor.data import FLOAT_TYPES, INT_TYPES, batch_parts, dynamic_dims
from tflayers.tensor.matching import match_dims

_T = TypeVar("_T")


def need_float(x: Data) -> None:
    if x.dtype not in FLOAT_TYPES:
        fix = "Embed it with a linear layer first." if x.sparse else "Put a cast layer before this one."
        raise Error(f"the source {x.name!r} {x} must hold floats. {fix}")


def need_float32(x: Data) -> None:
    """For a source that meets parameters."""
    need_float(x)
    if x.dtype != "float32":
        raise Error(
            f"the source {x.name!r} {x} must be float32, like the parameters. Put a cast layer before this one."
        )


def need_number(x: Data) -> None:
    if x.dtype not in (*FLOAT_TYPES, *INT_TYPES):
        raise Error(f"the source {x.name!r} {x} must hold real numbers. Put a cast layer before this one.")


def need_reducible(x: Data, mode: str) -> None:
    if mode not in ("any", "all"):
        (need_float if mode in ("mean", "avg", "logsumexp") else need_number)(x)
    elif x.dtype != "bool":
        raise Error(f"mode {mode!r} needs a bool source, but {x.name!r} is {x.dtype}. Use a compare layer.")


def need_int(x: Data, option: str) -> None:
    if x.dtype not in INT_TYPES:
        raise Error(f"option {option!r}: {x.name!r} {x} must hold whole numbers. Put a cast layer after it.")


def need_same_dtype(sources: Sequence[Data]) -> None:
    for other in sources[1:]:
        if other.dtype != sources[0].dtype:
            raise Error(
                f"{sources[0].name!r} is {sources[0].dtype} but {other.name!r} is {other.dtype}. "
                "Put a cast layer after one of them."
            )


def can_hold(dtype: str, value: Any) -> bool:
    """Whether a number, or each of an array, stays what it is in `dtype`. Floats may round."""
    if dtype in (*FLOAT_TYPES, "complex64"):
        return True
    low, high = (0, int(dtype == "bool")) if dtype in ("bool", "string") else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return all(low <= number <= high and number % 1 == 0 for number in np.ravel(value).tolist())


def need_fits_dtype(value: Any, x: Data, option: str) -> None:
    if not can_hold(x.dtype, value):
        raise Error(
            f"option {option!r} is {show(value)}, which the {x.dtype} values of {x.name!r} cannot hold. "
            "Change it, or use another dtype."
        )


def feature_of(x: Data) -> tuple[Dim, int]:
    """The feature dim and its size."""
    if x.feature_dim is None or x.feature_dim.dimension is None:
        fix = "Embed it with a linear layer first." if x.sparse else "Add one with expand_dims."
        raise Error(f"the source {x.name!r} {x} has no feature axis of a fixed size. {fix}")
    return x.feature_dim, x.feature_dim.dimension


def own_axes(x: Data, axes: Axes | None) -> tuple[Dim, ...]:
    """The axes named, none of which may be the batch."""
    dims = find_axes(x, axes)
    if batch_dim in dims:
        raise Error(
            f"{show(axes)} includes the batch axis, but a sequence's result must not depend on its neighbours. "
            "Name the other axes only."
        )
    return dims


def axes_of_one_sequence(x: Data, axes: Axes | None) -> tuple[Dim, ...]:
    """The axes named, where the batch stands for what a sequence has of it: the axes that were merged into it."""
    return tuple(part for dim in find_axes(x, axes) for part in (batch_parts(x) if dim == batch_dim else (dim,)))


def own_axis(x: Data, axis: Axes) -> Dim:
    own_axes(x, axis)
    return find_axis(x, axis)


def class_count(x: Data) -> int:
    """The number of classes of a sparse template, or of features of a dense one."""
    if x.dim is None:
        raise Error(f"the number of classes of {x.name!r} is unknown. Give it with set_sparse_dim.")
    return x.dim


def means_loop_time(x: Data, axis: Axes) -> bool:
    """Inside a loop, "T" is the loop's own time wherever the source has no other."""
    return isinstance(axis, str) and axis.lower() in ("t", "time") and x.time_dim is None and not dynamic_dims(x)


def per_axis(value: _T | tuple[_T, ...], count: int, option: str) -> tuple[_T, ...]:
    """One value for each of `count` axes, from one for all or one for each."""
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise Error(f"option {option!r} needs one value, or one for each of the {count} axes, but has {len(value)}")
    return value


def one_of(**options: _T | None) -> _T:
    """The value of whichever of these options is given."""
    given = [value for value in options.values() if value is not None]
    if len(given) != 1:
        raise Error(f"give exactly one of the options {' and '.join(map(repr, options))}")
    return given[0]


def with_batch_at(x: Data, axis: int | None) -> Data:
    """`x` with the batch moved, for options whose axis numbers assume a place for it."""
    if axis is None or batch_dim not in x.dims:
        return x
    batch = (batch_dim, *batch_parts(x))
    dims = [dim for dim in x.dims if dim not in batch]
    return x.with_dims([*dims[:axis], *batch, *dims[axis:]])


def with_batch(x: Data) -> Data:
    return x if batch_dim in x.dims else x.with_dims([batch_dim, *x.dims])


def with_batch_if_dynamic(x: Data) -> Data:
    """Lengths belong to sequences, so a template with a dynamic dim always has the batch too."""
    return with_batch(x) if dynamic_dims(x) else x


def resampled(x: Data, dim: Dim, new: Dim) -> Data:
    """With `new` in place of `dim`, and right after the batch, as RETURNN orders the axes."""
    out = with_batch_if_dynamic(x.replacing({dim: new}))
    return out.with_dims(sorted(out.dims, key=lambda one: (one != batch_dim, one != new)))


def need_subset(part: Data, whole: Data, option: str) -> None:
    pairs = match_dims(part, whole)
    if extra := [dim for dim in part.dims if dim not in pairs and dim.dimension != 1]:
        raise Error(f"option {option!r}: {part.name!r} {part} has the axis {extra[0]}, which {whole} lacks")


def dtype_of(value: Any) -> str:
    """The dtype that a user's number or array of numbers becomes."""
    try:
        return {"f": "float32", "i": "int32", "u": "int32", "b": "bool"}[np.asarray(value).dtype.kind]
    except (KeyError, ValueError):
        raise Error(f"{show(value)} must be a number, a bool, or an array of them") from None


def with_features_last(x: Data, dims: Sequence[Dim]) -> Data:
    """`x` with other dims. If its features are its last static axis, the result's are too, as in RETURNN."""
    out = x.with_dims(dims)
    if x.sparse or x.feature_dim != Data(x.name, x.dims, time_dim=x.time_dim).feature_dim:
        return out
    return Data(x.name, dims, x.dtype, time_dim=out.time_dim)


def with_new_axis(x: Data, new: Dim, axis: int | None) -> Data:
    """`x` with `new` at `axis`: by default last, but before features that are last."""
    if axis is None:
        axis = len(x.dims) - (bool(x.dims) and x.dims[-1] == x.feature_dim)
    else:
        places = [*(place for place, dim in enumerate(x.dims) if dim not in batch_parts(x)), len(x.dims)]
        if not -len(places) <= axis < len(places):
            raise Error(f"option 'axis' is {axis}, but {x} has places from 0 to {len(places) - 1}")
        axis = places[axis]
    return x.with_dims([*x.dims[:axis], new, *x.dims[axis:]])
