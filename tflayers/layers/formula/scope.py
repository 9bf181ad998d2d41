"""The objects that a formula can use: the helper functions, `self`, and a source with `as_data`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.errors import Error, suggest
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.layer import LayerRef, SourcePart
from tflayers.layers.core.value import Value, without
from tflayers.layers.formula.tf_names import NoSuchName, TensorFlowNames
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis

STEP_INDEX, BEST_SCORE = LayerRef(":i"), SourcePart("score")

CONFIGS: list[Any] = []
"""The `config` objects that are in use, the innermost last. Replicas trace in threads, so it is no ContextVar."""


class View:
    """Some attributes of the object that RETURNN has in this place."""

    def __init__(self, what: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, _what=what)

    def __getattr__(self, name: str) -> Any:
        known = dict(vars(self))
        what = known.pop("_what", "it")
        raise NoSuchName(f"{what} has no attribute {name!r}. {suggest(name, known)}")


def expression_globals() -> dict[str, Any]:
    helpers = {"safe_log": safe_log, "safe_exp": safe_exp, "where_bc": tf.where}
    versions = {"tf": TensorFlowNames(2), "tf_compat": TensorFlowNames(2, "compat")}
    return {"np": np, "numpy": np, "log_sigmoid": tf.math.log_sigmoid, **versions, **helpers}


def safe_exp(x: tf.Tensor, eps: float = 1e-20) -> tf.Tensor:
    return tf.exp(tf.clip_by_value(x, np.log(eps), -np.log(eps)))


def data_view(ctx: BuildContext, tensor: tf.Tensor, data: Data) -> View:
    def axis(dim: Dim | None) -> int | None:
        return data.dims.index(dim) if dim is not None and dim in data.dims else None

    def with_first(*dims: Dim) -> View:
        moved = data.with_dims([*dims, *without(data.dims, *dims)])
        return data_view(ctx, Value(tensor, data, data.dims).arranged(moved.dims).tensor, moved)

    def copy_as_batch_major() -> View:
        return with_first(*(dim for dim in data.dims if dim == batch_dim))

    def get_sequence_lengths() -> tf.Tensor:
        return ctx.lengths(find_axis(data, "T"))

    def get_sequence_mask() -> tf.Tensor:
        time = data.dims.index(find_axis(data, "T"))
        mask = tf.sequence_mask(get_sequence_lengths(), tf.shape(tensor)[time])
        return tf.transpose(mask) if time < (axis(batch_dim) or 0) else mask

    return View(
        "a source with as_data",
        name=data.name,
        placeholder=tensor,
        raw_tensor=tensor,
        dims=data.dims,
        dim_tags=data.dims,
        dim=data.dim,
        dtype=data.dtype,
        sparse=data.sparse,
        shape=data.shape,
        ndim=len(data.shape),
        batch_shape=tuple(dim.dimension for dim in data.dims),
        batch_ndim=len(data.dims),
        batch_dim_axis=axis(batch_dim),
        time_dim_axis=axis(data.time_dim),
        feature_dim_axis=axis(data.feature_dim),
        is_batch_major=axis(batch_dim) == 0,
        is_time_major=axis(data.time_dim) == 0,
        copy_as_batch_major=copy_as_batch_major,
        copy_as_time_major=lambda: with_first(find_axis(data, "T")),
        get_placeholder_as_batch_major=lambda: copy_as_batch_major().placeholder,
        get_placeholder_as_time_major=lambda: with_first(find_axis(data, "T")).placeholder,
        get_batch_dim=lambda: ctx.layout.batch_size,
        time_dimension=lambda: tf.shape(tensor)[data.dims.index(find_axis(data, "T"))],
        get_sequence_lengths=get_sequence_lengths,
        get_sequence_mask=get_sequence_mask,
    )


def current_config() -> Any:
    if not CONFIGS:
        raise Error("there is no config to get: the network does not come from one. Pass the value in 'eval_locals'.")
    return CONFIGS[-1]


def view_of_layer(what: str, ctx: BuildContext, **attributes: Any) -> View:
    return View(what, name=ctx.path.rpartition("/")[2], **attributes)


def source_view(ctx: BuildContext, x: Value, **attributes: Any) -> View:
    """A layer that a function reads."""
    output = data_view(ctx, x.arranged(x.data.dims).tensor, x.data)
    return View("a layer", name=x.data.name.rpartition("/")[2], output=output, **attributes)


class _Keys:
    """`extern_data.data`."""

    def __init__(self, get_layer: Callable[[str], View]) -> None:
        self._get_layer = get_layer

    def __getitem__(self, key: str) -> Any:
        return self._get_layer(f"data:{key}").output


class _Network(View):
    """`layers` are those that `layers_read` has found. `outside` is "base:" for each level above the layer's own."""

    def __init__(self, ctx: BuildContext, layers: Mapping[LayerRef, View], outside: str = "") -> None:
        def found(ref: LayerRef) -> View:
            if ref not in layers:
                raise Error(
                    f"it asks the network for {ref.name!r} in a way that does not show before it runs. "
                    f"Call self.network.get_layer({ref.name!r}) in the function itself."
                )
            return layers[ref]

        def get_layer(name: str) -> View:
            return found(LayerRef(outside + name))

        super().__init__(
            "self.network",
            train_flag=ctx.training,
            global_train_step=ctx.trace.seed[1] if ctx.training else tf.constant(0, tf.int64),
            cond_on_train=lambda fn_train, fn_eval: fn_train() if ctx.training else fn_eval(),
            get_config=current_config,
            get_layer=get_layer,
            extern_data=View("extern_data", data=_Keys(get_layer)),
            get_rec_step_index=lambda: found(STEP_INDEX).output.placeholder,
        )
        self._around = ctx, layers, f"base:{outside}"

    @property
    def parent_net(self) -> _Network:
        return _Network(*self._around)


def asked_values(ctx: BuildContext, refs: Sequence[LayerRef]) -> dict[LayerRef, Value]:
    """The layers that a function asks the network for. All rows are in one step, so its number is a scalar."""
    values = {ref: ctx.layout.padded(ctx.input(ref)) for ref in refs}
    if index := values.get(STEP_INDEX):
        values[STEP_INDEX] = Value(tf.reduce_max(index.tensor), index.data.with_dims([]), ())
    return values


def layer_view(ctx: BuildContext, what: str, asked: Mapping[LayerRef, View], **attributes: Any) -> View:
    return view_of_layer(what, ctx, output=ctx.out, network=_Network(ctx, asked), **attributes)
