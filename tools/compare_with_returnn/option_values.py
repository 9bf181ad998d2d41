"""Draws a value for an option from its type."""

from __future__ import annotations

import enum
import random
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tflayers import Data, Dim, batch_dim
from tflayers.layers.core.activations import FUNCTIONS, Activation
from tflayers.layers.core.initializers import Initializer
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.formula.option import Formula
from tflayers.layers.loop import StepLimit
from tflayers.options import Limit, Options, field_types
from tflayers.tensor.axes import Axes
from tools.compare_with_returnn.case import CLASSES, FEATURES, ROWS, STEPS, TIME, Spec

_NUMBERS: dict[type, Sequence[float]] = {
    int: (1, 2, 2, 2, 3, 3, 4, 5, 0, 0, -1, -1, -2),
    float: (0.0, 0.25, 0.5, 0.5, 1.0, 1.5, 2.0, -0.5),
}
_ACTIVATIONS = (*FUNCTIONS, *["tanh", "sigmoid", "softmax", "log_softmax", "relu"] * 6, "2 * sigmoid")
_FORMULAS = (
    "source(0) * 2",
    "tf.cumsum(source(0), axis=1)",
    "tf.cumsum(source(0, auto_convert=False), axis=0)",
    "tf.reverse(source(0), [-1])",
    "tf.nn.softmax(source(0, enforce_batch_major=True), axis=1)",
)
_GROUPS = ("static", "dynamic", "spatial", "except_batch", "except_time", "s:0", "s:1", "s:-1", "static:0", "dyn:-1")
_SMALL_TYPES = ("float16", "int8", "int16", "uint8", "complex64")  # TensorFlow lacks most of their kernels
_LEFT_OUT: Any = object()


@dataclass
class OptionValues:
    """For the options of one layer. `source` is the template of its first source, and `names` are what it may read."""

    random: random.Random
    source: Data
    names: Sequence[str]
    behavior_version: int
    is_known: Callable[[type[Options], str], bool]
    by_name: Mapping[str, Callable[[], object]]  # for the options whose type does not say enough

    def optional(self, cls: Any, count: int) -> list[str]:
        """Up to that many of the options that a class does not require."""
        names = [name for name, field in cls.fields.items() if not field.required and self.is_known(cls, name)]
        names = [name for name in names if Initializer not in (kind := field_types(cls)[name], *typing.get_args(kind))]
        return self.random.sample(names, min(count, len(names)))

    def options(self, cls: Any, optional: Collection[str]) -> Spec:
        rank = self.random.choice((1, 1, 1, 2, max(1, len(self.source.dims) - 2)))  # lists mostly go by the same axes
        names = [name for name, field in cls.fields.items() if field.required or name in optional]
        drawn = {
            name: self.by_name[name]() if name in self.by_name else self._value(field_types(cls)[name], name, rank)
            for name in names
        }
        return {name: value for name, value in drawn.items() if value is not _LEFT_OUT}

    def some_options(self, cls: Any) -> Spec:
        return self.options(cls, self.optional(cls, self.random.choice((1, 2, 3))))

    def _value(self, kind: Any, name: str, rank: int) -> Any:
        choice, origin, args = self.random.choice, typing.get_origin(kind), typing.get_args(kind)
        if kind == Axes and name.endswith("_dim") and self.random.random() < 0.8:
            return choice(self._users_dims())
        if kind == Axes:
            return self._axes(
                several=name.endswith(("dims", "perm")) or (name == "axes" and self.random.random() < 0.75)
            )
        if origin in (typing.Union, types.UnionType):
            members = [one for one in args if one is not type(None) and not isinstance(one, enum.EnumType)]
            members = members[1:] if members[:2] == [Dim, tuple[Dim, ...]] else members  # RETURNN needs the list
            return self._value(choice(members), name, rank) if members else _LEFT_OUT
        if origin is Annotated:
            drawn = (self._value(args[0], name, rank) for _ in range(20))
            limits = [limit for limit in args[1:] if isinstance(limit, Limit)]
            return next(
                (one for one in drawn if one is not _LEFT_OUT and all(limit.holds(one) for limit in limits)), _LEFT_OUT
            )
        if origin is Literal:
            return choice([one for one in args if one not in _SMALL_TYPES])
        if origin in (tuple, list):
            kinds = args if origin is tuple and args[-1] is not ... else [args[0]] * rank
            items = tuple(self._value(one, name, rank) for one in kinds)
            return _LEFT_OUT if any(one is _LEFT_OUT for one in items) else items
        if origin in (dict, Mapping) and args[1] is not Any:
            key = self._axes(several=False) if args[0] == Axes else self._value(args[0], name, rank)
            value = self._value(args[1], name, rank)
            return _LEFT_OUT if key is _LEFT_OUT or value is _LEFT_OUT else {key: value}
        if kind is Any:
            return choice((True, 2, 1.5))
        return self._plain(kind, name) if origin is None else _LEFT_OUT

    def _plain(self, kind: type, name: str) -> Any:
        choice = self.random.choice
        if kind is Dim:
            is_new = self.random.random() < (0.9 if name.startswith("out") else 0.4)
            size = None if "spatial" in name and self.random.random() < 0.7 else choice((None, 1, 2, 2, 3, 4, 8))
            return Dim(size, name=f"{name}{self.random.randrange(1000)}") if is_new else choice(self._users_dims())
        if kind is str and name.endswith("name"):
            return "own"
        if kind is str or issubclass(kind, LayerRef):
            return choice(self.names)
        if issubclass(kind, Options):
            return self.some_options(kind)
        values: dict[type, Sequence[object]] = {bool: (True, False), StepLimit: (3, 5), **_NUMBERS}
        return choice((values | {Activation: _ACTIVATIONS, Formula: _FORMULAS}).get(kind, [_LEFT_OUT]))

    def _users_dims(self) -> list[Dim]:
        known = [TIME, STEPS, FEATURES, ROWS, CLASSES]
        return [dim for dim in known if dim in self.source.dims] * 4 + known

    def _axes(self, *, several: bool) -> Any:
        if self.random.random() < 0.1:
            return self.random.choice(_GROUPS if self.behavior_version < 7 else _GROUPS[:2])
        dims = [dim for dim in self.source.dims if dim != batch_dim] or [TIME]
        chosen = self.random.sample(dims, min(len(dims), self.random.choice((1, 2, 2, 3)) if several else 1))
        axes = tuple(map(self.axis, chosen))
        return axes if several else axes[0]

    def axis(self, dim: Dim) -> Any:
        """One of the ways to name an axis of the source."""
        x = self.source
        ways: list[object] = [role for role, one in (("T", x.time_dim), ("F", x.feature_dim)) if one == dim]
        ways += [dim] * 2 * (dim in (TIME, STEPS, FEATURES, ROWS, CLASSES)) + [f"dim:{dim.dimension}"] * dim.is_static()
        if dim in x.dims and self.behavior_version < 5 and (not ways or self.random.random() < 0.1):
            return x.dims.index(dim) - self.random.choice((0, len(x.dims)))
        return self.random.choice(ways or ["T"])
