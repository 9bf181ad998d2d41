"""Activation functions by name, and arithmetic on them such as "10 * sigmoid"."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from tflayers.errors import Error, listing, show, suggest
from tflayers.layers.core.expressions import OPERATORS, constant_value, parse_expression
from tflayers.lazy import tf
from tflayers.options import Mismatch, Parsed, convert_option


def softmax(x: tf.Tensor) -> tf.Tensor:
    """Over the last axis. oneDNN's kernel fails on more than five axes."""
    if x.shape.rank <= 5:
        return tf.nn.softmax(x)
    shape = tf.shape(x)
    rows = tf.reshape(x, [tf.reduce_prod(shape[:-1]), shape[-1]])
    return tf.ensure_shape(tf.reshape(tf.nn.softmax(rows), shape), x.shape)


def safe_log(x: tf.Tensor, eps: float = 1e-20, use_fake_grad: bool = True) -> tf.Tensor:
    """log(max(x, eps)). With `use_fake_grad`, the gradient also passes where x was raised to eps."""
    raised = tf.maximum(x, eps)
    if not use_fake_grad:
        return tf.math.log(raised)
    finite = tf.clip_by_value(x, raised.dtype.min, raised.dtype.max)  # inf - inf would be NaN
    return tf.math.log(tf.stop_gradient(raised) + (finite - tf.stop_gradient(finite)))


def _gelu(x: tf.Tensor, approximate: bool = False) -> tf.Tensor:
    if not approximate:
        # ONNX Runtime fuses this form into one op. TensorFlow's has erfc, which is slower too.
        return (x * 0.5) * (tf.math.erf(x / math.sqrt(2)) + 1)
    # TensorFlow's starts with 0.5 * x. If other ops have that too, ONNX Runtime's fusion breaks the model.
    return x * (0.5 * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


# Finite input gives a finite value and gradient, so these may run on whatever the padding holds.
_TAME: dict[str, Callable[..., tf.Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: tf.nn.relu(x),
    "relu6": lambda x: tf.nn.relu6(x),
    "leaky_relu": lambda x, **opts: tf.nn.leaky_relu(x, **opts),
    "elu": lambda x: tf.nn.elu(x),
    "selu": lambda x: tf.nn.selu(x),
    "gelu": _gelu,
    "swish": lambda x: x * tf.sigmoid(x),
    "silu": lambda x: x * tf.sigmoid(x),
    "tanh": lambda x: tf.tanh(x),
    "sigmoid": lambda x: tf.sigmoid(x),
    "log_sigmoid": lambda x: tf.math.log_sigmoid(x),
    "softplus": lambda x: tf.nn.softplus(x),
    "softsign": lambda x: tf.nn.softsign(x),
    "softmax": softmax,
    "log_softmax": lambda x: tf.nn.log_softmax(x),
    "abs": lambda x: tf.abs(x),
    "negative": lambda x: -x,
    "sign": lambda x: tf.sign(x),
    "sin": lambda x: tf.sin(x),
    "cos": lambda x: tf.cos(x),
    "floor": lambda x: tf.floor(x),
    "ceil": lambda x: tf.math.ceil(x),
    "round": lambda x: tf.round(x),
    "stop_gradient": lambda x: tf.stop_gradient(x),
    "logical_not": lambda x: tf.logical_not(x),
}
FUNCTIONS: dict[str, Callable[..., tf.Tensor]] = _TAME | {
    "exp": lambda x: tf.exp(x),
    "expm1": lambda x: tf.math.expm1(x),
    "log": lambda x: tf.math.log(x),
    "log1p": lambda x: tf.math.log1p(x),
    "safe_log": safe_log,
    "square": lambda x: tf.square(x),
    "sqrt": lambda x: tf.sqrt(x),
    "rsqrt": lambda x: tf.math.rsqrt(x),
    "reciprocal": lambda x: tf.math.reciprocal(x),
}
_OPTS: dict[str, dict[str, type]] = {
    "leaky_relu": {"alpha": float},
    "gelu": {"approximate": bool},
    "safe_log": {"eps": float, "use_fake_grad": bool},
}


@dataclass(frozen=True)
class Activation(Parsed):
    """A function of one tensor."""

    text: str
    names: frozenset[str]
    tree: ast.expr = field(compare=False, repr=False)
    expected = "an activation's name"

    @classmethod
    def parse(cls, value: Any) -> Self:
        if not isinstance(value, str):
            raise Mismatch
        tree = parse_expression(value or "identity")
        if not (names := frozenset(_names(tree))):
            raise Error(f"{show(value)} names no activation. Choose from {listing(sorted(FUNCTIONS))}.")
        return cls(ast.unparse(tree), names, tree)

    @property
    def reads_features(self) -> bool:
        return bool(self.names & {"softmax", "log_softmax"})

    @property
    def is_tame(self) -> bool:
        return self.text in _TAME

    def check_opts(self, opts: dict[str, Any]) -> None:
        known = _OPTS.get(self.text, {})
        for name, value in opts.items():
            if name not in known:
                raise Error(f"the activation {self.text!r} has no option {name!r}. {suggest(name, known)}")
            convert_option(name, value, known[name])

    def __call__(self, x: tf.Tensor, **opts: Any) -> tf.Tensor:
        """The features must be the last axis if it `reads_features`."""
        return _apply(self.tree, x, opts)


def _names(node: ast.expr) -> list[str]:
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS and (names := _names(node.left) + _names(node.right)):
        return names
    if isinstance(node, ast.Name):
        if node.id not in FUNCTIONS:
            raise Error(f"unknown activation {node.id!r}. {suggest(node.id, FUNCTIONS)}")
        return [node.id]
    if isinstance(node, ast.Call) or not isinstance(constant_value(node), int | float):
        raise Error(f"{show(ast.unparse(node))} is neither an activation's name nor a number")
    return []


def _apply(node: ast.expr, x: tf.Tensor, opts: dict[str, Any]) -> Any:
    if isinstance(node, ast.BinOp):
        return OPERATORS[type(node.op)](_apply(node.left, x, opts), _apply(node.right, x, opts))
    return FUNCTIONS[node.id](x, **opts) if isinstance(node, ast.Name) else float(constant_value(node))
