"""The option `out_type`, and the template of a formula's result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from tflayers.errors import Error, in_option
from tflayers.layers.core.checks import with_batch_if_dynamic
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.value import swapped, without
from tflayers.options import Offset, Options, PositiveInt, convert_option, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.data import FLOAT_TYPES, INT_TYPES, UNSET, DType, Unset
from tflayers.tensor.dim import owned_dim
from tflayers.users_code import run_users_code


class OutType(Options):
    """What a user says of a template. `extern_data` entries extend it."""

    dims: tuple[Dim, ...] | None = option("All axes, the batch included.", default=None)
    dim_tags: tuple[Dim, ...] | None = option("The same as `dims`.", default=None)
    shape: tuple[PositiveInt | None, ...] | None = option("The sizes without the batch; None is dynamic.", default=None)
    dim: PositiveInt | None = option("The number of features or classes.", default=None)
    dtype: DType | Literal["string"] | None = option("By default float32, or int32 if sparse.", default=None)
    sparse: bool | None = option("Whether the values are class indices.", default=None)
    sparse_dim: Dim | None = option("The Dim of the classes.", default=None)
    feature_dim: Dim | None = option("Which of `dims` holds the features.", default=None)
    batch_dim_axis: Offset | Unset | None = option("Where the batch is; None for no batch.", default=UNSET)
    time_dim_axis: Offset | Unset | None = option("Where time is, counting the batch.", default=UNSET)
    feature_dim_axis: Offset | Unset | None = option("Where the features are, counting the batch.", default=UNSET)
    name: str | None = option("No effect.", default=None)

    def applied_to(self, base: Data, new_dim: Callable[[int | None, str], Dim]) -> Data:
        """`base`, overridden by what is given here. Axes that it lacks come from `new_dim`."""
        sparse = self.sparse if self.sparse is not None else bool(self.sparse_dim) or base.sparse
        sparse &= self.sparse is not None or self.dtype not in (*FLOAT_TYPES, "string")
        dims = self._dims(base, sparse, new_dim)
        classes = self.sparse_dim or (base.sparse_dim if self.dim in (None, base.dim) else None)
        if sparse and classes is None:
            size = self.dim or base.dim
            classes = new_dim(size, "classes") if size else owned_dim(None, base.name, "classes")

        def role(axis: int | Unset | None, before: Dim | None) -> Dim | Unset | None:
            if isinstance(axis, int):
                return find_axis(Data(base.name, dims), axis)
            return axis and (before if before is not None and before in dims else UNSET)

        reshaped = self.shape is not None or self.dims is not None or self.dim_tags is not None
        data = Data(
            base.name,
            dims,
            self.dtype or (base.dtype if sparse == base.sparse else None),
            sparse_dim=classes if sparse else None,
            feature_dim=None
            if sparse
            else self.feature_dim or role(self.feature_dim_axis, None if reshaped else base.feature_dim),
            time_dim=role(self.time_dim_axis, base.time_dim),
        )
        if self.dim is not None and data.dim is not None and data.dim != self.dim:
            raise Error(f"'dim' is {self.dim}, but the other entries give {data}, whose dim is {data.dim}")
        return data

    def check(self, data: Data) -> None:
        """For a layer that cannot choose its template."""
        dims = self.dims if self.dims is not None else self.dim_tags
        shape = self.shape if dims is None else tuple(dim.dimension for dim in dims if dim != batch_dim)
        agrees = {
            "shape": shape is None or Counter(shape) == Counter(data.shape),
            "dim": self.dim in (None, data.dim),
            "dtype": self.dtype in (None, data.dtype),
            "sparse": self.sparse in (None, data.sparse),
            "sparse_dim": self.sparse_dim is None or (data.sparse and self.sparse_dim.dimension == data.dim),
            "feature_dim": self.feature_dim is None or self.feature_dim.dimension == data.dim,
        }
        for name, dim in (("batch", batch_dim), ("time", data.time_dim), ("feature", data.feature_dim)):
            axis, place = getattr(self, f"{name}_dim_axis"), data.dims.index(dim) if dim and dim in data.dims else None
            agrees[f"{name}_dim_axis"] = axis in (UNSET, place) or (
                place is not None and axis == place - len(data.dims)
            )
        if wrong := [name for name, holds in agrees.items() if not holds]:
            raise Error(f"its {wrong[0]!r} does not agree with the output {data}. Correct or remove it.")

    def _dims(self, base: Data, sparse: bool, new_dim: Callable[[int | None, str], Dim]) -> list[Dim]:
        if (given := self.dims if self.dims is not None else self.dim_tags) is not None:
            return list(given)
        dims = [dim for dim in base.dims if dim != batch_dim]
        if self.shape is not None:
            spare, dims = dims, []
            for axis, size in enumerate(self.shape):
                found = next((dim for dim in spare if dim.dimension == size and dim not in dims), None)
                is_feature = axis == len(self.shape) - 1 and size and not sparse
                is_time = size is None and None not in self.shape[:axis]
                role = "feature" if is_feature else "time" if is_time else f"axis{axis}"
                dims.append(found or new_dim(size, role))
        elif sparse:
            dims = [dim for dim in dims if dim != base.feature_dim or base.dtype in INT_TYPES]
        elif self.dim is not None and (base.sparse or self.dim != base.dim):
            feature = new_dim(self.dim, "feature")
            dims = [*swapped(dims, base.feature_dim, feature)] if base.feature_dim else [*dims, feature]
        place = self.batch_dim_axis
        if place is UNSET:
            place = base.dims.index(batch_dim) if batch_dim in base.dims else None
        elif place is not None:
            if not -len(dims) - 1 <= place <= len(dims):
                raise Error(f"'batch_dim_axis' is {place}, but the places are 0 to {len(dims)}")
            place %= len(dims) + 1
        return dims if place is None else [*dims[:place], batch_dim, *dims[place:]]


class _Template:
    """A source, as a function `out_type` sees it. Where RETURNN has a tensor of lengths, this has their Dim."""

    def __init__(self, data: Data) -> None:
        self.data, axes = data, without(data.dims, batch_dim)
        self.size_placeholder = {axis: dim for axis, dim in enumerate(axes) if dim.is_dynamic()}

    def get_sequence_lengths(self) -> Dim:
        return find_axis(self.data, "T")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.data, name)


def formula_template(ctx: InferContext, sources: Sequence[Data], common: Callable[[], Data]) -> Data:
    """The broadcast of the sources, overridden by `out_type` and `n_out`. The formula is never run for this."""
    given: Any = ctx.wanted.out_type
    size = ctx.wanted.size or (ctx.wanted.dim and ctx.wanted.dim.dimension)
    if callable(given):
        layers = [SimpleNamespace(name=x.name, output=_Template(x)) for x in sources]
        given = run_users_code("option 'out_type'", lambda: ctx.wanted.out_type(sources=layers, name=ctx.path))
        given = convert_option("out_type", given.data if isinstance(given, _Template) else given, Data | OutType)
    if isinstance(given, Data):
        return with_batch_if_dynamic(given)
    try:
        base = common()
    except Error:
        if given is None and size is None:
            raise
        base = sources[0]  # the formula joins its sources in its own way

    def new_dim(size: int | None, role: str) -> Dim:
        if size is None:
            raise Error(f"'shape' has more dynamic axes than the sources {base}, and a formula cannot give lengths")
        return ctx.new_dim(size, role)

    with in_option("out_type"):
        out = base if given is None else given.applied_to(base, new_dim)
        if size is not None and out.dim != size and (given is None or given.shape is None):
            out = OutType(dim=size).applied_to(out, new_dim)
    return with_batch_if_dynamic(out)
