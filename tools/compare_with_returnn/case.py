"""A network with its data and parameters, and what a system computes from them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tflayers import Dim, batch_dim
from tflayers.compiler.build_plan import make_plan
from tflayers.compiler.plan import Plan
from tflayers.lazy import tf
from tflayers.runtime.batch import Array

Spec = dict[str, Any]
Network = dict[str, Spec]

TIME, STEPS = Dim(None, name="time"), Dim(None, name="steps")
FEATURES, ROWS, CLASSES = Dim(4, name="features"), Dim(6, name="rows"), Dim(3, name="classes")
INPUTS: dict[str, tuple[tuple[Dim, ...], str]] = {
    "data": ((TIME, FEATURES), "float32"),
    "other": ((TIME, FEATURES), "float32"),
    "grid": ((TIME, ROWS, FEATURES), "float32"),
    "memory": ((STEPS, FEATURES), "float32"),
    "vector": ((FEATURES,), "float32"),
    "scores": ((TIME,), "float32"),
    "shares": ((TIME, CLASSES), "float32"),
    "classes": ((TIME,), "sparse"),
    "words": ((STEPS,), "sparse"),
    "label": ((), "sparse"),
    "counts": ((TIME,), "int32"),
    "count": ((), "int32"),
    "keep": ((TIME,), "bool"),
}
HELPERS: Network = {
    "row": {"class": "variable", "shape": [FEATURES]},
    "matrix": {"class": "variable", "shape": [FEATURES, CLASSES]},
    "yes": {"class": "constant", "value": True},
    "no": {"class": "constant", "value": False},
    "attend": {"class": "softmax_over_spatial", "from": "data:shares"},
    "time_major": {"class": "reinterpret_data", "from": "data:grid", "enforce_time_major": True},
    "time_first": {"class": "reinterpret_data", "from": "data", "enforce_time_major": True},
    "time_last": {"class": "transpose", "from": "data", "perm": ["B", "F", "T"]},
    "lstm": {"class": "rec", "unit": "standardlstm", "from": "data", "n_out": 3},
}
"""Layers that a network gains by naming them."""


@dataclass(frozen=True)
class Case:
    seed: int
    behavior_version: int
    layers: Network = field(default_factory=dict)
    mode: str = "eval"  # or "train" or "search"
    with_dims: bool = True  # whether extern_data has Dim objects for its static axes, or only sizes
    frames: int = 7

    def _names(self) -> set[str]:
        return {text.removeprefix("layer:").removeprefix("base:").partition("/")[0] for text in strings(self.layers)}

    @property
    def network(self) -> Network:
        names = self._names()
        helpers = {name: spec for name, spec in HELPERS.items() if name in names}
        return helpers | {name: spec | {"is_output_layer": True} for name, spec in self.layers.items()}

    @property
    def extern_data(self) -> dict[str, Spec]:
        names = {"data", *(text.rpartition(":")[2] for text in strings(self.network))}
        return {key: self._declared(*INPUTS[key]) for key in INPUTS if key in names}

    def _declared(self, dims: tuple[Dim, ...], dtype: str) -> Spec:
        spec: Spec = {"dtype": "int32" if dtype == "sparse" else dtype, "available_for_inference": True}
        if self.with_dims:
            return spec | {"dim_tags": [batch_dim, *dims]} | ({"sparse_dim": CLASSES} if dtype == "sparse" else {})
        if dims and dims[0].is_dynamic():
            spec["same_dim_tags_as"] = {"T": dims[0]}
        spec["shape"] = tuple(dim.dimension for dim in dims)
        return spec | ({"sparse": True, "dim": CLASSES.dimension} if dtype == "sparse" else {})

    def plan(self) -> Plan:
        return make_plan(self.network, self.extern_data, self.behavior_version, search=self.mode == "search")

    def input(self, key: str) -> Array:
        """The one sequence, in a batch of its own."""
        dims, dtype = INPUTS[key]
        shape = [1, *(dim.dimension or (self.frames if dim == TIME else 2) for dim in dims)]
        random = self._random(key)
        if key == "shares":
            return random.dirichlet(np.ones(shape[-1]), shape[:-1]).astype(dtype)
        if dtype == "float32":
            return random.uniform(-1, 1, shape).astype(dtype)
        return random.random(shape) < 0.6 if dtype == "bool" else random.integers(0, 3, shape, np.int32)

    def parameter(self, name: str, shape: tuple[int, ...], dtype: str) -> Array:
        return np.asarray(self._random(name).uniform(-1, 1, shape) + 2 * ("variance" in name)).astype(dtype)

    def _random(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    def __str__(self) -> str:
        inputs = "Dims" if self.with_dims else "sizes"
        head = f"seed {self.seed}: version {self.behavior_version}, {self.mode}, {self.frames} frames, {inputs}"
        return "\n".join([head, *(f"  {name!r}: {spec}," for name, spec in self.layers.items())])


class Output(NamedTuple):
    """A layer's result for the sequence, without the batch axis, and with the other axes in their logical order."""

    values: Array
    batch_axis: int | None  # where it was
    time_axis: int | None
    feature_axis: int | None
    classes: int | None


class Result(NamedTuple):
    outputs: dict[str, Output]
    params: dict[str, tuple[int, ...]]
    loss: float
    gradients: dict[str, Array]  # of the loss, L2 and `probe`, for each trainable parameter and each dense input


def probe(outputs: list[tf.Tensor]) -> tf.Tensor:
    """A number that depends on each value of the outputs, but not on the order of their axes."""
    terms = (tf.reduce_sum(tf.sin(tf.clip_by_value(x, -5, 5) + 0.5)) for x in outputs if x.dtype == tf.float32)
    return sum(terms, tf.constant(0.0))


def gradients_of(total: tf.Tensor, tensors: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    floats = {name: x for name, x in tensors.items() if x.dtype.is_floating}
    found = tf.gradients(total, list(floats.values())) if floats else []
    return {name: tf.convert_to_tensor(one) for name, one in zip(floats, found, strict=True) if one is not None}


def new_session() -> Any:
    """Optimising a graph takes longer than running it once."""
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return tf.compat.v1.Session(config=config)


def strings(value: object) -> Iterator[str]:
    """All in a nest, apart from the keys of dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from strings(part)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a nest with each leaf changed, and each Dim that is a key."""
    if isinstance(value, dict):
        return {change(key) if isinstance(key, Dim) else key: mapped(change, one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, one) for one in value)
    return change(value)


def specs(value: object) -> Iterator[Spec]:
    """The dict of each layer, at any depth."""
    if isinstance(value, dict):
        if "class" in value:
            yield value
        for part in value.values():
            yield from specs(part)
