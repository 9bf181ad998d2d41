"""Layers whose values come from no source's values: constants, variables, lengths and positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import dtype_of, need_fits_dtype, need_int, own_axis, with_batch_if_dynamic
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import Builtin, Layer, LayerFinder, LayerRef, State
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.options import PositiveInt, from_mapping, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import UNSET, DType, spell
from tflayers.tensor.dim import leaves, owned_dim


def dims_of(ctx: InferContext, shape: Sequence[int | Dim]) -> list[Dim]:
    return [size if isinstance(size, Dim) else ctx.new_dim(size, f"axis{axis}") for axis, size in enumerate(shape)]


class ConstantLayer(Builtin, name="constant"):
    """A constant."""

    stream_obstacle = None
    takes = "none"

    value: Any = option("A number, a bool or an array.", default=0.0)
    shape: tuple[PositiveInt | Dim, ...] | None = option("The axes to fill. By default those of `value`.", default=None)
    dtype: DType | None = option("By default float32, int32 or bool, as `value` is.", default=None)
    with_batch_dim: bool = option("Adds the batch axis.", default=False)
    feature_dim: Dim | None = option("Which of `shape` holds the features.", default=None)
    sparse_dim: Dim | None = option("Makes the values indices of these classes.", default=None)
    shape_deps: tuple[LayerRef, ...] = option("Layers that give the lengths of dynamic axes.", default=())

    def _converted(self, name: str, value: Any) -> Any:
        # Graphs are traced when they are first needed, and by then the caller may have changed the array.
        return super()._converted(name, value.copy() if isinstance(value, np.ndarray | list) else value)

    def infer(self, ctx: InferContext) -> Data:
        with in_option("value"):
            dtype = dtype_of(self.value)
        own_shape = np.shape(self.value)
        dims = dims_of(ctx, own_shape if self.shape is None else self.shape)
        if own_shape and own_shape != tuple(dim.dimension for dim in dims[len(dims) - len(own_shape) :]):
            raise Error(f"option 'value' has the shape {own_shape}, which does not end 'shape' {spell(dims)}")
        if self.with_batch_dim and batch_dim not in dims:
            dims.insert(0, batch_dim)
        out = Data(
            ctx.path, dims, self.dtype or dtype, sparse_dim=self.sparse_dim, feature_dim=self.feature_dim or UNSET
        )
        need_fits_dtype(self.value, out, "value")
        return with_batch_if_dynamic(out)

    def known_truth(self, *sources: bool | None) -> bool:
        return bool(self.value)

    def as_initializer(self) -> object:
        return np.asarray(self.value)

    def build(self, ctx: BuildContext) -> tf.Tensor:
        return ctx.filled_out(tf.constant(np.asarray(self.value).astype(ctx.out.dtype)), ctx.out.dims)


class VariableLayer(Builtin, name="variable"):
    """A parameter as a layer. It is stored as `<layer>/<layer's own name>`."""

    takes = "none"
    may_be_assigned = True
    unsupported = ("non_critical_for_restore",)

    shape: tuple[PositiveInt | Dim, ...] = option("The parameter's shape.")
    dtype: DType = option("Only a float32 variable is trained.", default="float32")
    init: Initializer | None = option("The initializer. By default zeros.", default=None)
    init_by_layer: str | None = option(
        "Instead of `init`: a `constant`, `random` or `random_state_init` layer that needs no other layer.",
        default=None,
    )
    add_batch_axis: bool = option("Repeats it for each sequence.", default=False)
    add_time_axis: bool = option("Adds a time axis of size 1.", default=False)
    saveable: Literal[True] = option("Must be True, because checkpoints hold every parameter.", default=True)
    param_name: str | None = option("Its name within the layer.", default=None)

    def with_named_layers(self, find: LayerFinder) -> Layer:
        if self.init_by_layer is None:
            return self
        with in_option("init_by_layer"):
            if self.init is not None:
                raise Error("'init' is given too. Remove one of them.")
            if (source := find(self.init_by_layer, True)) is None or (init := source.as_initializer()) is None:
                raise Error(f"{self.init_by_layer!r} must be a constant or random layer that needs no other layer")
            if isinstance(source, ConstantLayer) and np.ndim(init) > 1 and source.shape not in (None, self.shape):
                raise Error(f"{self.init_by_layer!r} must have the same 'shape', in the same order")
        return from_mapping(VariableLayer, vars(self) | {"init": init, "init_by_layer": None})

    def _name(self, path: str) -> str:
        return self.param_name or path.rpartition("/")[2]

    def stored_name(self, name: str, layer_name: str, *, has_name_scope: bool) -> str:
        return self.param_name or layer_name

    def infer(self, ctx: InferContext) -> Data:
        dims = dims_of(ctx, self.shape)
        if not all(dim.is_static() for dim in dims):
            raise Error(f"option 'shape' must be static, not {spell(dims)}")
        shape = [dim.dimension or 0 for dim in dims]
        ctx.param(self._name(ctx.path), shape, self.init or 0, dtype=self.dtype, statistic=self.dtype != "float32")
        time = [ctx.new_dim(1, "time")] if self.add_time_axis else []
        batch = [batch_dim] if self.add_batch_axis else []
        return Data(ctx.path, [*batch, *time, *dims], self.dtype, time_dim=time[0] if time else None)

    def build(self, ctx: BuildContext) -> tf.Tensor:
        return ctx.filled_out(ctx.param(self._name(ctx.path)), ctx.out.dims)


class LearnedStart(VariableLayer):
    """The parameter behind `"initial_output": "var"`."""

    param_name: str = option("Its name within the layer.", default="initial_output")

    def stored_name(self, name: str, layer_name: str, *, has_name_scope: bool) -> str:
        return f"init_{layer_name}_var"


class LengthLayer(Builtin, name="length"):
    """Each sequence's length on an axis."""

    input_format = "own"

    axis: Axes = option("The axis to measure.", default="T")
    dtype: DType = option("The result's dtype.", default="int32")
    add_time_axis: bool = option("Adds a time axis of size 1.", default=False)
    sparse: bool = option("No effect, as in RETURNN.", default=False, recorded=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dims = [batch_dim] if own_axis(x, self.axis).is_dynamic() else []
        time = [ctx.new_dim(1, "time")] if self.add_time_axis else []
        return Data(x.name, dims + time, self.dtype, time_dim=time[0] if time else None)

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        if own_axis(x, self.axis).is_static():
            return Reach(constant_parts=True)
        return Reach.everything("the length is known only once the sequence has ended. Count with range_in_axis.")

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        length = tf.cast(ctx.layout.length(own_axis(x.data, self.axis)), self.dtype)
        return length[..., None] if self.add_time_axis else length


class RangeLayer(Builtin, name="range"):
    """The numbers of Python's `range(start, limit, delta)`, which may be floats too."""

    takes = "none"
    stream_obstacle = None

    limit: int | float = option("The end, which is left out.")
    start: int | float = option("The first number.", default=0)
    delta: int | float = option("The step.", default=1)
    dtype: DType | None = option("By default int32, or float32 if one of the three is a float.", default=None)
    sparse: bool = option("Makes the numbers class indices.", default=False)
    out_spatial_dim: Dim | None = option("Your own Dim for the axis.", default=None)

    def infer(self, ctx: InferContext) -> Data:
        count = (self.limit - self.start) / self.delta if self.delta else 0
        if not 0 < count <= 2**30:
            raise Error("'start', 'limit' and 'delta' must give at least one number, and at most 2**30")
        dim, dtype = ctx.new_dim(math.ceil(count), "range"), dtype_of([self.start, self.limit, self.delta])
        ctx.rename([dim], self.out_spatial_dim, "out_spatial_dim")
        classes = owned_dim(None, ctx.path, "classes") if self.sparse else None
        out = Data(ctx.path, [dim], self.dtype or dtype, sparse_dim=classes)
        need_fits_dtype([self.start + self.delta * i for i in (0, count > 1, math.ceil(count) - 1)], out, "limit")
        return out

    def build(self, ctx: BuildContext) -> tf.Tensor:
        return tf.constant((self.start + self.delta * np.arange(ctx.out.dims[0].dimension or 0)).astype(ctx.out.dtype))


class RangeInAxisLayer(Builtin, name="range_in_axis"):
    """Returns the positions 0, 1, 2, ... of one axis of the source."""

    input_format = "own"
    unsupported = ("unbroadcast", "keepdims")

    axis: Axes = option("The axis to count along.")
    dtype: DType = option("The result's dtype.", default="int32")
    sparse: bool = option("Makes the positions class indices.", default=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        dim = own_axis(x, self.axis)
        return with_batch_if_dynamic(Data(x.name, [dim], self.dtype, sparse_dim=dim if self.sparse else None))

    def reach(self, ctx: ReachContext, x: Data) -> Reach:
        return Reach(resumes=True) if own_axis(x, self.axis) == ctx.time else Reach(constant_parts=True)

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        return {"position": tf.zeros([ctx.layout.batch_size], tf.int32)}

    def resume(self, ctx: BuildContext, state: State, x: Value) -> tuple[tf.Tensor, State]:
        count = ctx.layout.width(ctx.out.dims[-1])
        positions = tf.cast(state["position"][:, None] + tf.range(count), self.dtype)
        return positions, {"position": state["position"] + count}

    def build(self, ctx: BuildContext, x: Value) -> Value:
        dim = ctx.out.dims[-1]
        if x.packed and dim.is_dynamic():
            return x.like(tf.cast(ctx.layout.frames(dim, True).position, self.dtype), ctx.out.dims)
        return ctx.value(
            ctx.filled_out(tf.cast(tf.range(ctx.layout.width(dim)), self.dtype), ctx.out.dims), ctx.out.dims
        )


class RangeFromLengthLayer(Builtin, name="range_from_length"):
    """Returns 0, 1, 2, ... on a new axis. The source gives each sequence's length, and a negative one counts as 0."""

    out_spatial_dim: Dim | None = option("Your own new Dim for the axis.", default=None)
    dtype: DType = option("The result's dtype.", default="int32")
    sparse: bool = option("Makes the positions class indices.", default=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_int(x, "from")
        if x.shape:
            raise Error(f"the source {x.name!r} {x} must hold one number for each sequence. Use reduce.")
        dim = self.out_spatial_dim or owned_dim(None, ctx.path, "range")
        if leaves(dim) != [dim] or dim in ctx.known_dims:
            raise Error(f"option 'out_spatial_dim': {dim!r} has its lengths already. Give a new Dim(None).")
        ctx.declared.new_dims.append(dim)
        return Data(x.name, [batch_dim, dim], self.dtype, sparse_dim=dim if self.sparse else None)

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        dim = ctx.out.dims[1]
        ctx.set_lengths(dim, tf.maximum(ctx.layout.batched(x).tensor, 0))
        return ctx.filled_out(tf.cast(tf.range(ctx.layout.width(dim)), self.dtype), ctx.out.dims)
