"""`tf` as users' formulas and configs see it: with the names of both versions, and with repeatable random ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tflayers.errors import Error, closest
from tflayers.layers.formula.random_ops import SEEDED, SEEDED_IN_VERSION_1
from tflayers.lazy import tf

_OLD_KEYWORDS = {"keep_dims": "keepdims"} | dict.fromkeys(
    ("reduction_indices", "dimension", "dim", "squeeze_dims"), "axis"
)
PARTS = ("compat", "image", "math", "nn", "random")  # the submodules that hold something to replace


class NoSuchName(Error, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


def _where(condition: Any, x: Any = None, y: Any = None, name: Any = None, *, rows_first: bool = False) -> tf.Tensor:
    """A vector selects rows in TensorFlow 1, and along the last axis in 2. Whichever fits is taken."""
    condition = tf.convert_to_tensor(condition)
    ranks = {value.shape.rank if tf.is_tensor(value) else None for value in (x, y)}
    if condition.shape.rank != 1 or len(ranks) != 1 or (rank := ranks.pop() or 0) < 2:
        return tf.where(condition, x, y, name)
    size, first, last = condition.shape[0], x.shape[0], x.shape[-1]
    may_be_rows = None in (size, first) or size == first
    if not may_be_rows or (size is not None and size in (1, last) and not (rows_first and size == first)):
        return tf.where(condition, x, y, name)
    as_rows, as_columns = [-1, *[1] * (rank - 1)], [*[1] * (rank - 1), -1]
    if rows_first:
        return tf.where(tf.reshape(condition, as_rows), x, y, name)
    width = tf.shape(x)[-1]
    are_rows = tf.equal(tf.size(condition), tf.shape(x)[0]) & tf.not_equal(tf.size(condition), width)
    spread = tf.ensure_shape(tf.reshape(condition, tf.where(are_rows, as_rows, as_columns)), [None] * rank)
    return tf.where(spread, x, y, name)


def _top_k(input: Any, k: Any = 1, *args: Any, **options: Any) -> Any:
    """SpecAugment asks for more places than a short batch has frames, and for the largest k of an empty batch."""
    values = tf.convert_to_tensor(input)
    k = tf.maximum(k, 0) if tf.is_tensor(k) else k
    if values.shape.rank and values.shape[-1] is None:
        missing = tf.maximum(tf.cast(k, tf.int32) - tf.shape(values)[-1], 0)
        lowest = float("-inf") if values.dtype.is_floating else values.dtype.min
        values = tf.pad(values, [*[[0, 0]] * (values.shape.rank - 1), [0, missing]], constant_values=lowest)
    return tf.math.top_k(values, k, *args, **options)


def _cast_to(dtype: str) -> Callable[..., tf.Tensor]:
    return lambda x, name=None: tf.cast(x, dtype, name)


def _nothing() -> None:
    """A formula is always traced into a graph, so there is no mode to switch."""


def _taking_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        own = inspect.signature(function).parameters if options.keys() & _OLD_KEYWORDS else ()
        renamed = {key if key in own else _OLD_KEYWORDS.get(key, key): value for key, value in options.items()}
        return function(*args, **renamed)

    return call


_REPLACED: dict[str, Callable[..., Any]] = {
    **SEEDED,
    "where": _where,
    "nn.top_k": _top_k,
    "math.top_k": _top_k,
    # tf.compat.v1 has these only behind a deprecation notice.
    "to_float": _cast_to("float32"),
    "to_double": _cast_to("float64"),
    "to_int32": _cast_to("int32"),
    "to_int64": _cast_to("int64"),
    "disable_eager_execution": _nothing,
    "disable_v2_behavior": _nothing,
    "disable_control_flow_v2": _nothing,
}
_REPLACED_IN_VERSION_1 = _REPLACED | SEEDED_IN_VERSION_1 | {"where": functools.partial(_where, rows_first=True)}


class TensorFlowNames(ModuleType):
    """Stands for `tensorflow` or a submodule. Where both versions have a name, `version` decides.

    TensorFlow loads when the first of its own names is read, and is never changed.
    """

    def __init__(self, version: int, part: str = "") -> None:
        super().__init__(f"tensorflow.{part}".rstrip("."))
        self._version, self._part = version, part
        self.import_name = f"tensorflow{'.compat.v1' * (version == 1)}.{part}".rstrip(".")

    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            return tf.version.VERSION
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self._part}.{name}".lstrip(".")
        if path in ("compat.v1", "compat.v2"):
            return TensorFlowNames(int(name[1]))
        if path in PARTS:
            return TensorFlowNames(self._version, path)
        if replaced := (_REPLACED_IN_VERSION_1 if self._version == 1 else _REPLACED).get(path):
            return replaced
        new, old = (getattr(root, self._part) if self._part else root for root in (tf, tf.compat.v1))
        for module in (*([old] if self._version == 1 else []), new, *([] if self._part else [tf.math]), old):
            if hasattr(module, name):
                value = getattr(module, name)
                has_changed = module is new and inspect.isfunction(value) and getattr(old, name, value) is not value
                return _taking_old_keywords(value) if has_changed else value
        near = closest(name, dir(old))
        hint = f" Did you mean 'tf.{path.removesuffix(name)}{near}'?" if near else ""
        raise NoSuchName(f"TensorFlow has no 'tf.{path}'.{hint}")
