"""First values of parameters. Drawn with NumPy, so that they depend on the seed and the name alone."""

from __future__ import annotations

import ast
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tflayers.errors import Error, closest, listing, show
from tflayers.layers.core.expressions import constant_value, parse_expression
from tflayers.options import Count, Mismatch, NonNegative, Options, Parsed, from_mapping, option

Shape = tuple[int, ...]

# The standard deviation of a unit normal cut at two standard deviations.
TRUNCATED_STD = 0.8796256610342398


def _truncated_normal(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
    values = rng.standard_normal(math.prod(shape))
    while (outside := np.abs(values) > 2).any():
        values[outside] = rng.standard_normal(int(outside.sum()))
    return values.reshape(shape)


class _Distribution(Options):
    seed: Count | None = option("Replaces the network's seed.", default=None)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        raise NotImplementedError

    def fits(self, shape: Shape) -> bool:
        return True


class _Constant(_Distribution):
    value: Any = option("A number, or an array that broadcasts to the parameter.", default=0.0)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        return np.broadcast_to(self.value, shape)

    def fits(self, shape: Shape) -> bool:
        try:
            value = np.asarray(self.value)
            return value.dtype.kind in "fiub" and np.broadcast_shapes(value.shape, shape) == shape
        except ValueError:
            return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and np.array_equal(self.value, other.value)

    __hash__ = Options.__hash__


class _Normal(_Distribution):
    mean: float = option("The centre.", default=0.0)
    stddev: NonNegative = option("The standard deviation.", default=1.0)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        return rng.normal(self.mean, self.stddev, shape)


class _TruncatedNormal(_Normal):
    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        return self.mean + self.stddev * _truncated_normal(rng, shape)


class _Uniform(_Distribution):
    minval: float = option("The lower end.", default=0.0)
    maxval: float = option("The upper end.", default=1.0)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        return self.minval + (self.maxval - self.minval) * rng.random(shape)


class _VarianceScaling(_Distribution):
    scale: NonNegative = option("The variance, times the fan.", default=1.0)
    mode: Literal["fan_in", "fan_out", "fan_avg"] = option("Which fan divides the variance.", default="fan_in")
    distribution: Literal["truncated_normal", "normal", "untruncated_normal", "uniform"] = option(
        'As in TensorFlow, "normal" is truncated.', default="truncated_normal"
    )

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        *window, inputs, outputs = shape if len(shape) > 1 else (math.prod(shape),) * 2
        fan = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}[self.mode] * math.prod(window)
        std = math.sqrt(self.scale / fan)
        if self.distribution == "uniform":
            return rng.uniform(-1, 1, shape) * math.sqrt(3) * std
        if self.distribution == "untruncated_normal":
            return rng.normal(0, std, shape)
        return _truncated_normal(rng, shape) * (std / TRUNCATED_STD)


class _Orthogonal(_Distribution):
    gain: float = option("A factor on the matrix.", default=1.0)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q *= np.sign(np.diag(r))
        return self.gain * (q if rows >= columns else q.T).reshape(shape)

    def fits(self, shape: Shape) -> bool:
        return len(shape) >= 2


class _Identity(_Distribution):
    gain: float = option("The value on the diagonal.", default=1.0)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        return self.gain * np.eye(shape[0], shape[1])

    def fits(self, shape: Shape) -> bool:
        return len(shape) == 2


class _Function(_Distribution):
    function: Callable[..., Any] = option("Takes the shape and returns the values.")

    def draw(self, rng: np.random.Generator, shape: Shape) -> Any:
        try:
            return np.broadcast_to(self.function(shape), shape).astype(np.float64, casting="same_kind")
        except Exception as error:
            raise Error(f"the initializer failed for the shape {shape}: {type(error).__name__}: {error}") from error


_GLOROT = {"mode": "fan_avg", "distribution": "uniform"}
NAMED: dict[str, tuple[type[_Distribution], dict[str, Any]]] = {
    "zeros": (_Constant, {"value": 0.0}),
    "ones": (_Constant, {"value": 1.0}),
    "constant": (_Constant, {}),
    "random_normal": (_Normal, {}),
    "truncated_normal": (_TruncatedNormal, {}),
    "random_uniform": (_Uniform, {}),
    "variance_scaling": (_VarianceScaling, {}),
    "glorot_uniform": (_VarianceScaling, _GLOROT),
    "xavier": (_VarianceScaling, _GLOROT),
    "xavier_uniform": (_VarianceScaling, _GLOROT),
    "glorot_normal": (_VarianceScaling, {"mode": "fan_avg"}),
    "xavier_normal": (_VarianceScaling, {"mode": "fan_avg"}),
    "he_normal": (_VarianceScaling, {"scale": 2.0}),
    "he_uniform": (_VarianceScaling, {"scale": 2.0, "distribution": "uniform"}),
    "lecun_normal": (_VarianceScaling, {}),
    "lecun_uniform": (_VarianceScaling, {"distribution": "uniform"}),
    "orthogonal": (_Orthogonal, {}),
    "identity": (_Identity, {}),
}
_BY_LETTERS = {name.replace("_", ""): entry for name, entry in NAMED.items()}


@dataclass(frozen=True)
class Initializer(Parsed):
    """Give a number, an array, a name, a call like "random_normal_initializer(stddev=0.1)", or a dict with "class"."""

    distribution: _Distribution
    expected = "an initializer"

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, numbers.Real | np.ndarray | list | tuple):
            return cls(_Constant(value=value))
        if isinstance(value, str):
            return cls(_from_text(value))
        if isinstance(value, Mapping) and isinstance(value.get("class"), str):
            return cls(_named(value["class"], [], {key: item for key, item in value.items() if key != "class"}))
        if callable(value):
            return cls(_Function(function=value))
        raise Mismatch

    def check(self, name: str, shape: Shape) -> None:
        if not self.distribution.fits(shape):
            raise Error(f"the initializer of {name!r} cannot fill the shape {shape}. Choose another.")

    def draw(self, name: str, shape: Shape, dtype: str, seed: int) -> NDArray[Any]:
        own_seed = self.distribution.seed
        rng = np.random.default_rng([seed, *name.encode()] if own_seed is None else own_seed)
        return np.array(self.distribution.draw(rng, shape), dtype=dtype)


def _from_text(text: str) -> _Distribution:
    node = parse_expression(text)
    if isinstance(node, ast.Name | ast.Attribute):
        return _named(ast.unparse(node), [], {})
    if isinstance(node, ast.Call):
        keywords = {str(keyword.arg): constant_value(keyword.value) for keyword in node.keywords}
        return _named(ast.unparse(node.func), [constant_value(arg) for arg in node.args], keywords)
    return _Constant(value=constant_value(node))


def _named(name: str, args: list[Any], keywords: dict[str, Any]) -> _Distribution:
    letters = name.rpartition(".")[2].lower().replace("_", "").removesuffix("initializer")
    if letters not in _BY_LETTERS:
        near = closest(letters, NAMED)
        hint = f"Did you mean {near!r}?" if near else f"Choose from {listing(NAMED)}."
        raise Error(f"unknown initializer {show(name)}. {hint}")
    cls, preset = _BY_LETTERS[letters]
    if len(args) > (0 if preset else len(cls.fields)):
        raise Error(f"too many arguments for the initializer {show(name)}. Give them by name.")
    return from_mapping(cls, preset | dict(zip(cls.fields, args, strict=False)) | keywords)
