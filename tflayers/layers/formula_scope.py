"""The objects that a formula can use: `tf`, the helper functions, `self`, and a source with `as_data`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tflayers.errors import Error, closest, suggest
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import with_batch_at
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis

# TensorFlow 1 names that tf.compat.v1 has only behind a deprecation notice.
_CASTS = {"to_float": "float32", "to_double": "float64", "to_int32": "int32", "to_int64": "int64"}


class _NoSuchName(Error, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


class _TensorFlow:
    """`tf` inside an expression: TensorFlow 2, and the names of TensorFlow 1 that it dropped."""

    def __getattr__(self, name: str) -> Any:
        if name in _CASTS:
            return lambda x, dtype=_CASTS[name], name=None: tf.cast(x, dtype)
        if name == "random_uniform":
            return tf.random.uniform
        for module in (tf, tf.math, tf.compat.v1):
            if hasattr(module, name):
                return getattr(module, name)
        near = closest(name, dir(tf.compat.v1))
        raise _NoSuchName(f"TensorFlow has no 'tf.{name}'." + (f" Did you mean 'tf.{near}'?" if near else ""))


class View:
    """Some attributes of the object that RETURNN has in this place."""

    def __init__(self, what: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, _what=what)

    def __getattr__(self, name: str) -> Any:
        known = dict(vars(self))
        what = known.pop("_what", "it")
        raise _NoSuchName(f"{what} has no attribute {name!r}. {suggest(name, known)}")


def expression_globals() -> dict[str, Any]:
    helpers = {"safe_log": safe_log, "safe_exp": _safe_exp, "where_bc": tf.where}
    return {"tf": _TensorFlow(), "np": np, "numpy": np, **helpers}


def _safe_exp(x: tf.Tensor, eps: float = 1e-20) -> tf.Tensor:
    return tf.exp(tf.clip_by_value(x, np.log(eps), -np.log(eps)))


def data_view(ctx: BuildContext, tensor: tf.Tensor, data: Data) -> View:
    def axis(dim: Dim | None) -> int | None:
        return data.dims.index(dim) if dim is not None and dim in data.dims else None

    def copy_as_batch_major() -> View:
        moved = with_batch_at(data, 0)
        return data_view(ctx, Value(tensor, data, data.dims).arranged(moved.dims).tensor, moved)

    return View(
        "a source with as_data",
        placeholder=tensor,
        raw_tensor=tensor,
        dims=data.dims,
        dim=data.dim,
        dtype=data.dtype,
        batch_dim_axis=axis(batch_dim),
        time_dim_axis=axis(data.time_dim),
        feature_dim_axis=axis(data.feature_dim),
        is_batch_major=axis(batch_dim) == 0,
        copy_as_batch_major=copy_as_batch_major,
        get_sequence_lengths=lambda: ctx.lengths(find_axis(data, "T")),
    )


def layer_view(ctx: BuildContext) -> View:
    network = View(
        "self.network",
        train_flag=ctx.training,
        global_train_step=ctx.trace.seed[1] if ctx.training else tf.constant(0, tf.int64),
        cond_on_train=lambda in_training, otherwise: in_training() if ctx.training else otherwise(),
    )
    return View("self", name=ctx.path.rpartition("/")[2], output=ctx.out, network=network)
