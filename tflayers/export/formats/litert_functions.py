"""Functions that LiteRT gets right on mild inputs only, written so that it does on all.

Its converter spells some out naively, and XNNPACK, which runs a model by default, approximates others.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tflayers.lazy import tf

_HUGE, _SHRUNK = 2.0**120, 2.0**-8  # XNNPACK's logarithm and roots go wrong from about 2**126
_SATURATED = 128.0  # the sigmoid is 0 or 1 beyond it, and XNNPACK's NaN far beyond
_SMALL = 0.02  # below it, 1 + x loses too many digits, and three terms of a series are enough


def _sigmoid(x: tf.Tensor) -> tf.Tensor:
    return tf.sigmoid(tf.clip_by_value(x, -_SATURATED, _SATURATED))


def _exp(x: tf.Tensor) -> tf.Tensor:
    """XNNPACK's overflows a little early."""
    return tf.square(tf.exp(x * 0.5))


def _expm1(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < _SMALL, x * (1 + x * (1 / 2 + x * (1 / 6))), _exp(x) - 1)


def _scale_for(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x > _HUGE, _SHRUNK, 1.0)


def _log(x: tf.Tensor) -> tf.Tensor:
    """With AVX2, XNNPACK's is finite at infinity."""
    y = tf.math.log(x * _scale_for(x)) - tf.where(x > _HUGE, math.log(_SHRUNK), 0.0)
    return tf.where(x > tf.float32.max, x, y)


def _log1p(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < _SMALL, x * (1 + x * (-1 / 2 + x * (1 / 3))), _log(1 + x))


def _softplus(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x) + _log1p(tf.exp(-tf.abs(x)))


def _sqrt(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(x * _scale_for(x)) * tf.where(x > _HUGE, _SHRUNK**-0.5, 1.0)


def _rsqrt(x: tf.Tensor) -> tf.Tensor:
    """XNNPACK's is NaN at 0."""
    return 1 / _sqrt(x)


def _erfc(x: tf.Tensor) -> tf.Tensor:
    """Formula 7.1.26 of Abramowitz and Stegun, which is off by 1.5e-7 at most."""
    t = 1 / (1 + 0.3275911 * tf.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = series * tf.exp(-tf.square(x))
    return tf.where(x < 0, 2 - tail, tail)


def _in_plain_kernel(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """XNNPACK's sine and cosine leave [-1, 1] for large angles. It passes over a tensor of more than six axes."""
    return lambda x: tf.reshape(function(tf.reshape(x, [1, 1, 1, 1, 1, 1, -1])), tf.shape(x))


FOR_FLOAT32: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "Cos": _in_plain_kernel(lambda x: tf.cos(x)),
    "Exp": _exp,
    "Expm1": _expm1,
    "Log": _log,
    "Log1p": _log1p,
    "Rsqrt": _rsqrt,
    "Sigmoid": _sigmoid,
    "Sin": _in_plain_kernel(lambda x: tf.sin(x)),
    "Softplus": _softplus,
    "Sqrt": _sqrt,
}
ERROR_FUNCTIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {"Erf": lambda x: 1 - _erfc(x), "Erfc": _erfc}
"""LiteRT lacks them, but has a gelu. So they are spelt out only if the converter cannot fuse them into that."""
