"""`Tensor`: a value whose axes are known by their dims."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias

from tflayers.errors import show, suggest
from tflayers.frontend.core.errors import checked, named, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import UNSET, DType, Unset, spell

if TYPE_CHECKING:
    from tflayers.frontend.core.backend import Raw
    from tflayers.frontend.run_ctx import RunCtx

Operand: TypeAlias = "Tensor | bool | int | float"


@dataclass(frozen=True)
class TensorOps:
    """The ops that the methods of `Tensor` call. They import this module, so `methods.py` hands them in."""

    combine: Callable[[Operand, str, Operand], Tensor]
    compare: Callable[[Operand, str, Operand], Tensor]
    neg: Callable[[Tensor], Tensor]
    logical_not: Callable[[Tensor], Tensor]
    abs: Callable[[Tensor], Tensor]
    copy_masked: Callable[[Tensor, Operand, Sequence[Dim]], Tensor]
    set_lengths: Callable[[Dim, Tensor], None]
    get_run_ctx: Callable[[], RunCtx]


def _operator(name: str, kind: str) -> Callable[[Tensor, Operand], Tensor]:
    """The method `__<name>__`. As in Python, a name that starts with "r" has the tensor on the right."""

    def method(self: Tensor, other: Operand) -> Tensor:
        op = self._ops.compare if kind.startswith(("less", "greater")) else self._ops.combine
        return op(other, kind, self) if name.startswith("r") else op(self, kind, other)

    return named(method, f"Tensor.__{name}__")


class Tensor:
    """Operators broadcast by dim, so the order of `dims` matters only to `raw_tensor`. A template has none."""

    _ops: ClassVar[TensorOps]
    __array_ufunc__ = None  # so that NumPy's numbers leave the operation to us
    device = "cpu"
    initializer: Any = None  # if a parameter can start from this tensor without computing it
    lengths_of: tuple[Dim, ...] = ()  # the dims that take their lengths from a value that is assigned to it

    @returnn_arguments("feature_dim_axis version")
    def __init__(
        self,
        name: str,
        dims: Sequence[Dim] = (),
        dtype: str | None = None,
        *,
        sparse_dim: Dim | None = None,
        feature_dim: Dim | None = None,
        raw_tensor: Any = None,
    ) -> None:
        self.name = name
        self.dims: tuple[Dim, ...] = checked("dims", dims, tuple[Dim, ...])
        self.sparse_dim: Dim | None = checked("sparse_dim", sparse_dim, Dim | None)
        if dtype is None and hasattr(raw_tensor, "dtype"):
            dtype = dtype_of_array(raw_tensor)
        self.dtype: str = checked("dtype", dtype or ("int32" if sparse_dim else "float32"), DType)
        self.feature_dim = feature_dim
        self._raw: Raw = None
        _need_distinct(self.dims)
        if raw_tensor is not None:
            self.raw_tensor = raw_tensor

    @property
    def raw_tensor(self) -> Raw:
        """On the eager backend, a `torch.Tensor` whose axes are `dims`, padded to the longest sequence."""
        return self._raw

    @raw_tensor.setter
    def raw_tensor(self, value: Any) -> None:
        self.holding(None if value is None else backend().constant(value, self))
        for dim in () if value is None else self.lengths_of:
            self._ops.set_lengths(dim, self)

    @property
    def feature_dim(self) -> Dim | None:
        return self._feature_dim

    @feature_dim.setter
    def feature_dim(self, dim: Dim | None) -> None:
        if dim is not None and dim not in self.dims:
            raise user_error(f"the feature_dim {show(dim)} is no dim of {self}")
        self._feature_dim = dim

    def holding(self, raw: Raw) -> Self:
        self._raw = raw
        return self

    @property
    def dims_set(self) -> set[Dim]:
        return set(self.dims)

    @property
    def dim_tags(self) -> tuple[Dim, ...]:
        return self.dims

    @property
    def feature_dim_or_sparse_dim(self) -> Dim | None:
        return self.sparse_dim or self.feature_dim

    @property
    def sparse(self) -> bool:
        return self.sparse_dim is not None

    def remaining_dims(self, remove: Dim | Iterable[Dim] | None = None) -> list[Dim]:
        removed = [remove] if isinstance(remove, Dim) else list(remove or ())
        return [dim for dim in self.dims if dim not in removed]

    def get_time_dim_tag(self) -> Dim:
        """The first dynamic dim."""
        if (time := next((dim for dim in self.dims if dim.is_dynamic()), None)) is None:
            raise user_error(f"{self} has no dynamic dim")
        return time

    @returnn_arguments("allow_missing_implicit_dims")
    def verify_out_shape(self, out_shape: Iterable[Dim]) -> None:
        """Fails unless those are its dims, in any order. Its `sparse_dim` may be among them."""
        if not self.dims_set <= set(dims := as_dims(out_shape, "out_shape")) <= {*self.dims, self.sparse_dim}:
            raise user_error(f"{spell(dims)} are not the dims of {self}")

    def copy(self, name: str | None = None) -> Tensor:
        """The same value, whose `feature_dim` and `sparse_dim` can be set apart."""
        return self.copy_template(name).holding(self.raw_tensor)

    def copy_template(self, name: str | None = None, *, dtype: str | None = None) -> Tensor:
        out = like(self, dtype=None if dtype in (None, self.dtype) else checked("dtype", dtype, DType))
        out.name = name or self.name
        return out

    def copy_template_excluding_time_dim(self, name: str | None = None) -> Tensor:
        return like(self, self.remaining_dims(self.get_time_dim_tag())).copy_template(name)

    @returnn_arguments("allow_int")
    def copy_transpose(self, perm: Sequence[Dim]) -> Tensor:
        if set(dims := checked("perm", perm, tuple[Dim, ...])) != self.dims_set:
            raise user_error(f"{spell(dims)} are not the dims of {self}")
        return broadcast_to(self, dims)

    @returnn_arguments("add_dims unbroadcast")
    def copy_compatible_to_dims(self, dims: Sequence[Dim]) -> Tensor:
        """In that order, and repeated along those that it lacks."""
        if extra := self.remaining_dims(dims := as_dims(dims, "dims")):
            raise user_error(f"{spell(dims)} lack {extra[0]!r} of {self}")
        return broadcast_to(self, dims)

    @returnn_arguments("add_dims unbroadcast")
    def copy_compatible_to_dims_raw(self, dims: Sequence[Dim]) -> Raw:
        return self.copy_compatible_to_dims(dims).raw_tensor

    @returnn_arguments("allow_int")
    def copy_masked(self, mask_value: Operand, *, dims: Sequence[Dim] | None = None) -> Tensor:
        """With that value in the padding of `dims`: by default of all."""
        return self._ops.copy_masked(self, mask_value, self.dims if dims is None else axes_of(self, dims, "dims"))

    def mark_as_loss(
        self,
        name: str,
        *,
        scale: float = 1.0,
        as_error: bool = False,
        use_normalized_loss: bool = False,
        custom_inv_norm_factor: Tensor | None = None,
        use_flatten_frames: bool = True,
    ) -> None:
        """Training minimises `scale` times the sum of the real values, or with `use_normalized_loss` their mean.

        A score is that sum divided by their number, or by the sum of `custom_inv_norm_factor`. An error is not trained.
        `use_flatten_frames` has no effect: padding never counts.
        """
        self._ops.get_run_ctx().mark_as_loss(
            self,
            name,
            scale=scale,
            as_error=as_error,
            use_normalized_loss=use_normalized_loss,
            custom_inv_norm_factor=custom_inv_norm_factor,
        )

    def mark_as_output(self, name: str, *, shape: Sequence[Dim] | None = None) -> None:
        """It becomes the layer `name`. `shape` orders its axes: by default batch, dynamic ones, and features last."""
        self._ops.get_run_ctx().mark_as_output(self, name, dims=shape)

    def mark_as_default_output(self, *, shape: Sequence[Dim] | None = None) -> None:
        self.mark_as_output("output", shape=shape)

    def mark_as_hypotheses(self, *, scores: Tensor, name: str = "output") -> None:
        """Marks the labels that your own search has found, on a beam dim and a time dim. `scores` has the beam dim.

        The output `name` is the best hypothesis, and `search` lists them all. Their lengths are the time dim's.
        """
        self._ops.get_run_ctx().mark_as_hypotheses(self, scores=scores, name=name)

    def __repr__(self) -> str:
        dims = ", ".join(dim.name if dim.dimension is None else f"{dim.name}({dim.dimension})" for dim in self.dims)
        kind = f"sparse({self.sparse_dim.name})" if self.sparse_dim else self.dtype
        return f"Tensor([{dims}], {kind})"

    def __bool__(self) -> NoReturn:
        raise user_error(
            "a Tensor is neither true nor false: one network serves every batch, in training and outside it. "
            "Use rf.cond or rf.where; to test for None, write `is None`."
        )

    def __getitem__(self, index: object) -> NoReturn:
        raise user_error("a Tensor's axes have dims, not places. Use rf.gather or rf.slice.")

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy()

    def __eq__(self, other: object) -> Any:
        return self._ops.compare(self, "equal", other) if isinstance(other, Tensor | int | float) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return (
            self._ops.compare(self, "not_equal", other) if isinstance(other, Tensor | int | float) else NotImplemented
        )

    __lt__, __le__ = _operator("lt", "less"), _operator("le", "less_equal")
    __gt__, __ge__ = _operator("gt", "greater"), _operator("ge", "greater_equal")
    __add__, __radd__ = _operator("add", "add"), _operator("radd", "add")
    __sub__, __rsub__ = _operator("sub", "sub"), _operator("rsub", "sub")
    __mul__, __rmul__ = _operator("mul", "mul"), _operator("rmul", "mul")
    __truediv__, __rtruediv__ = _operator("truediv", "truediv"), _operator("rtruediv", "truediv")
    __floordiv__, __rfloordiv__ = _operator("floordiv", "floordiv"), _operator("rfloordiv", "floordiv")
    __mod__, __rmod__ = _operator("mod", "mod"), _operator("rmod", "mod")
    __pow__, __rpow__ = _operator("pow", "pow"), _operator("rpow", "pow")
    __and__, __or__ = _operator("and", "logical_and"), _operator("or", "logical_or")
    __rand__, __ror__ = __and__, __or__

    def __neg__(self) -> Tensor:
        return self._ops.neg(self)

    def __invert__(self) -> Tensor:
        return self._ops.logical_not(self)

    def __abs__(self) -> Tensor:
        return self._ops.abs(self)


class TensorDict(dict[str, Tensor]):
    """Tensors by key, such as a step's `extern_data`."""

    @property
    def data(self) -> Mapping[str, Tensor]:
        return self

    def __missing__(self, key: str) -> NoReturn:
        raise user_error(f"there is no key {show(key)}. {suggest(key, self)}")


def _need_distinct(dims: Sequence[Dim]) -> None:
    if len(set(dims)) < len(dims):
        twice = next(dim for dim in dims if dims.count(dim) > 1)
        raise user_error(f"a tensor cannot have {twice!r} twice. Give one axis a new Dim, with rf.replace_dim.")


def template(dims: Iterable[Dim], dtype: str, sparse_dim: Dim | None = None, feature_dim: Dim | None = None) -> Tensor:
    """As `Tensor(...)`, for arguments that need no checks. A feature dim that is not there is dropped."""
    out = object.__new__(Tensor)
    out.name, out.dims, out.dtype, out.sparse_dim, out._raw = "", tuple(dims), dtype, sparse_dim, None
    out._feature_dim = feature_dim if feature_dim in out.dims else None
    _need_distinct(out.dims)
    if (joined := backend().joined) and sum(dim in joined or dim == batch_dim for dim in out.dims) > 1:
        raise user_error(
            f"{out} would hold the batch twice, because a packed dim holds it. Pack both sides, or neither."
        )
    return out


def like(
    x: Tensor, dims: Iterable[Dim] | None = None, *, dtype: str | None = None, feature_dim: Dim | Unset | None = UNSET
) -> Tensor:
    """The template of `x`, changed. With a `dtype` it holds no class indices."""
    feature = x.feature_dim if feature_dim is UNSET else feature_dim
    return template(x.dims if dims is None else dims, dtype or x.dtype, None if dtype else x.sparse_dim, feature)


def replacing(x: Tensor, pairs: Mapping[Dim, Dim]) -> Tensor:
    feature = x.feature_dim and pairs.get(x.feature_dim, x.feature_dim)
    return like(x, (pairs.get(dim, dim) for dim in x.dims), feature_dim=feature)


def broadcast_to(x: Tensor, dims: Iterable[Dim]) -> Tensor:
    out = like(x, dims)
    return x if out.dims == x.dims else out.holding(backend().broadcast(x, out))


def with_dims(x: Tensor, dims: Iterable[Dim]) -> Tensor:
    """`x`, repeated along those of `dims` that it lacks."""
    return broadcast_to(x, [*(dim for dim in dict.fromkeys(dims) if dim not in x.dims), *x.dims])


def with_feature(x: Tensor, feature_dim: Dim | None) -> Tensor:
    y = x.copy()
    y.feature_dim = feature_dim
    return y


def feature_of(x: Tensor) -> Dim:
    if x.feature_dim is None:
        raise user_error(f"{x} has no feature_dim. Set it, or name the axis.")
    return x.feature_dim


def need_tensor(x: object, name: str = "source") -> Tensor:
    if not isinstance(x, Tensor):
        pair = isinstance(x, tuple) and bool(x) and isinstance(x[0], Tensor)
        hint = "Unpack it: a function that makes an axis returns that too." if pair else "Use rf.convert_to_tensor."
        raise user_error(f"the argument {name!r} must be a Tensor, not {show(x)}. {hint}")
    if x.raw_tensor is None:
        raise user_error(f"the argument {name!r} is the template {x}, which has no value")
    return x


def dtype_of_array(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.").replace("float64", "float32")


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def is_int(dtype: str) -> bool:
    return "int" in dtype


def need_float(x: object, name: str = "source") -> Tensor:
    if not is_float((x := need_tensor(x, name)).dtype):
        fix = "Embed it with rf.Embedding." if x.sparse else "Use rf.cast."
        raise user_error(f"the argument {name!r} must hold floats, but is {x}. {fix}")
    return x


def need_int(x: object, name: str) -> Tensor:
    if not is_int((x := need_tensor(x, name)).dtype):
        raise user_error(f"the argument {name!r} must hold whole numbers, but is {x}. Use rf.cast.")
    return x


def need_bool(x: object, name: str) -> Tensor:
    if (x := need_tensor(x, name)).dtype != "bool":
        raise user_error(f"the argument {name!r} must hold bools, but is {x}. Compare it with something.")
    return x


def as_dims(given: object, name: str) -> tuple[Dim, ...]:
    dims = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(dim, Dim) for dim in dims):
        raise user_error(f"the argument {name!r} must be a Dim or a list of Dims, not {show(given)}")
    if len(set(dims)) < len(dims):
        raise user_error(f"the argument {name!r} holds one Dim twice: {spell(dims)}")
    return dims


def axes_of(x: Tensor, given: object, name: str = "axis") -> tuple[Dim, ...]:
    for dim in (dims := as_dims(given, name)):
        if dim not in x.dims:
            twin = any(dim.dimension is not None and dim.dimension == other.dimension for other in x.dims)
            hint = " Two Dims are different even at one size: use the same object, or rf.replace_dim." * twin
            raise user_error(f"the argument {name!r}: {dim!r} is no dim of {x}.{hint}")
    return dims


def axis_of(x: Tensor, given: object, name: str = "axis") -> Dim:
    if len(dims := axes_of(x, given, name)) != 1:
        raise user_error(f"the argument {name!r} must be one Dim, not {show(given)}")
    return dims[0]


def own_axis_of(x: Tensor, given: object, name: str = "axis") -> Dim:
    """An axis whose positions lie within one sequence."""
    if (dim := axis_of(x, given, name)) == batch_dim or dim in backend().joined:
        raise user_error(
            f"the argument {name!r} is {dim!r}, which runs over the sequences. Name an axis of a sequence."
        )
    return dim


def static_size(dim: object, name: str) -> int:
    if not isinstance(dim, Dim) or dim.dimension is None:
        raise user_error(f"the argument {name!r} must be a static Dim, such as Dim(128, name=...), not {show(dim)}")
    return dim.dimension
