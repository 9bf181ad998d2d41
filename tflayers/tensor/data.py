"""`Data`: the template of a tensor."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Literal, TypeAlias, final, get_args

from tflayers.errors import Error, show, suggest
from tflayers.tensor.dim import Dim, batch_dim, is_in_batch

FLOAT_TYPES = ("float16", "float32", "float64")
INT_TYPES = ("int8", "int16", "int32", "int64", "uint8")
DType: TypeAlias = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool", "complex64"
]
DTYPES: tuple[str, ...] = get_args(DType)


class Unset(enum.Enum):
    """Marks an argument that was left out, where None has a meaning of its own."""

    UNSET = enum.auto()


UNSET: Final = Unset.UNSET


@final
@dataclass(frozen=True, init=False, repr=False)
class Data:
    """A name, dims in their logical order, a dtype, and which dims are time, features or classes.

    By default time is the first dynamic dim, and the features of dense data are the last other static dim.
    """

    name: str
    dims: tuple[Dim, ...]
    dtype: str
    feature_dim: Dim | None
    sparse_dim: Dim | None
    time_dim: Dim | None
    _keeps_order: bool = False

    def __init__(
        self,
        name: str,
        dims: Sequence[Dim],
        dtype: str | None = None,
        *,
        feature_dim: Dim | Unset | None = UNSET,
        sparse_dim: Dim | None = None,
        time_dim: Dim | Unset | None = UNSET,
    ) -> None:
        if not isinstance(dims, list | tuple) or not all(isinstance(dim, Dim) for dim in dims):
            raise Error(f"dims must be a list of Dim objects, got {show(dims)}")
        dims = tuple(dims)
        if len(set(dims)) < len(dims):
            raise Error(f"the dims {spell(dims)} hold one Dim twice. Give each axis a Dim of its own.")
        dtype = dtype or ("float32" if sparse_dim is None else "int32")
        if dtype not in (*DTYPES, "string"):  # only a formula can make strings
            raise Error(f"unknown dtype {show(dtype)}. {suggest(dtype, DTYPES)}")
        if sparse_dim is not None:
            if not isinstance(sparse_dim, Dim):
                raise Error(f"sparse_dim must be a Dim, got {show(sparse_dim)}")
            if dtype not in (*INT_TYPES, "bool"):
                raise Error(f"sparse data holds class indices, so its dtype cannot be {dtype}. Use int32.")
            if feature_dim not in (UNSET, None):
                raise Error("data has a feature_dim or a sparse_dim, not both")
            feature_dim = None
        if time_dim is UNSET:
            time_dim = next((dim for dim in dims if dim.is_dynamic() and _is_free(dim, feature_dim)), None)
        if feature_dim is UNSET:
            feature_dim = next((dim for dim in reversed(dims) if dim.is_static() and _is_free(dim, time_dim)), None)
        for role, dim in (("feature_dim", feature_dim), ("time_dim", time_dim)):
            if dim is not None and (dim not in dims or dim == batch_dim):
                raise Error(f"{role} {show(dim)} must be one of the dims {spell(dims)}, and not the batch")
        vars(self).update(
            name=name, dims=dims, dtype=dtype, feature_dim=feature_dim, sparse_dim=sparse_dim, time_dim=time_dim
        )

    @property
    def sparse(self) -> bool:
        """Whether the values are class indices."""
        return self.sparse_dim is not None

    @property
    def dim(self) -> int | None:
        """The number of features or classes."""
        dim = self.sparse_dim or self.feature_dim
        return None if dim is None else dim.dimension

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes of all dims but the batch."""
        return tuple(dim.dimension for dim in self.dims if dim != batch_dim)

    def with_dims(self, dims: Iterable[Dim], *, feature_dim: Dim | None = None, time_dim: Dim | None = None) -> Data:
        """A copy with other dims. Time and features stay what they were if they are still there."""
        dims = tuple(dims)
        if feature_dim is None and self.feature_dim in dims and self.feature_dim != time_dim:
            feature_dim = self.feature_dim
        if time_dim is None and self.time_dim in dims and self.time_dim != feature_dim:
            time_dim = self.time_dim
        return Data(
            self.name,
            dims,
            self.dtype,
            feature_dim=UNSET if self.sparse else feature_dim or UNSET,
            sparse_dim=self.sparse_dim,
            time_dim=time_dim or UNSET,
        )

    def replacing(self, dims: Mapping[Dim, Dim]) -> Data:
        """A copy in which each new dim takes the place and the role of an old one."""
        return self.with_dims(
            (dims.get(dim, dim) for dim in self.dims),
            feature_dim=self.feature_dim and dims.get(self.feature_dim),
            time_dim=self.time_dim and dims.get(self.time_dim),
        )

    def with_type(self, dtype: str, *, sparse_dim: Dim | None = None) -> Data:
        """A copy with another dtype. It is dense unless `sparse_dim` is given."""
        feature_dim = UNSET if self.sparse or sparse_dim else self.feature_dim
        return Data(self.name, self.dims, dtype, feature_dim=feature_dim, sparse_dim=sparse_dim, time_dim=self.time_dim)

    def __str__(self) -> str:
        kind = f" sparse({self.sparse_dim})" if self.sparse else "" if self.dtype == "float32" else f" {self.dtype}"
        return spell(self.dims) + kind

    def __repr__(self) -> str:
        return f"Data({self.name!r}, {self})"


def _is_free(dim: Dim, taken: object) -> bool:
    return dim != taken and not is_in_batch(dim)


def batch_parts(data: Data) -> tuple[Dim, ...]:
    """The axes that a layer such as `flatten_batch` has merged into the batch."""
    return tuple(filter(is_in_batch, data.dims))


def spell(dims: Iterable[Dim]) -> str:
    return f"[{', '.join(map(str, dims))}]"


def renamed(data: Data, name: str) -> Data:
    copy = object.__new__(Data)
    vars(copy).update(vars(data), name=name)
    return copy


def in_fixed_order(data: Data) -> Data:
    """A copy that leaves a network with its axes as they are listed. What is derived from it does not."""
    copy = renamed(data, data.name)
    vars(copy).update(_keeps_order=True)
    return copy


def dynamic_dims(data: Data) -> tuple[Dim, ...]:
    return tuple(dim for dim in data.dims if dim.is_dynamic())


def batch_first(dims: Iterable[Dim]) -> list[Dim]:
    return sorted(dims, key=lambda dim: dim != batch_dim)


def row_order(data: Data) -> tuple[Dim, ...]:
    """The usual order in memory: the batch, the dynamic axes, the static ones, and the features."""
    return tuple(sorted(data.dims, key=lambda dim: (dim != batch_dim, dim.is_static(), dim == data.feature_dim)))


def outer_order(data: Data) -> tuple[Dim, ...]:
    """The order in which results leave a network: batch first, time second, features last."""
    if data._keeps_order:
        return tuple(batch_first(data.dims))
    rows = batch_parts(data) if data.time_dim and data.time_dim.is_static() else ()  # as a list of chunks has them
    return tuple(sorted(row_order(data), key=lambda dim: (dim != batch_dim, dim not in rows, dim != data.time_dim)))
