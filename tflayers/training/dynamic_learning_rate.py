"""The setting `dynamic_learning_rate`: a function in plain Python, or in TensorFlow ops."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tflayers.errors import Error, listing, located, show
from tflayers.layers.formula.scope import View, current_config
from tflayers.lazy import tf
from tflayers.users_code import accepted_keywords, describe_failure

_PLACE = "setting 'dynamic_learning_rate'"
_DTYPES = {"global_train_step": "int64", "learning_rate": "float32", "epoch": "int64", "epoch_continuous": "float32"}


class DynamicLearningRate:
    """The function gets Python numbers. If it cannot work with those, it is traced with tensors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traced: Callable[..., Any] | None = None
        offered = [*_DTYPES, "network"]
        try:
            signature = inspect.signature(function)
            self.named = list(signature.parameters)
            self.taken = accepted_keywords(function, dict.fromkeys(offered))
            signature.bind(**self.taken)
        except (TypeError, ValueError) as error:
            raise Error(f"{_PLACE}: it cannot be called ({error}). It gets {listing(offered)}, by keyword.") from None

    def __call__(self, *values: float) -> float:
        """Takes the step, the epoch's learning rate, the epoch, and the epochs done so far."""
        with located(f"{_PLACE}, at step {values[0]}"):
            try:
                result = self._traced(*values) if self._traced else self._in_python(values)
                result = result.numpy() if hasattr(result, "numpy") else result
            except Error:
                raise
            except Exception as error:
                raise Error(f"it failed with {describe_failure(error)}") from error
            if not isinstance(result, int | float | np.number | np.ndarray) or np.ndim(result) or result is True:
                raise Error(f"it must return a number, not {show(result)}")
            if not 0 <= (lr := float(result)) < math.inf:
                raise Error(f"it returned {lr}, but a learning rate is a finite number from 0")
        return lr

    def _call(self, *values: Any) -> Any:
        arguments = dict(zip(_DTYPES, values, strict=True))
        arguments["network"] = View("network", global_train_step=values[0], get_config=current_config)
        return self._function(**{name: arguments[name] for name in self.taken})

    def _in_python(self, values: tuple[float, ...]) -> Any:
        try:
            result = self._call(*values)
        except Exception as error:
            try:
                return self._trace(values)
            except Exception as traced_error:
                # Where Python numbers only lacked what tensors have, the real error is the one of the trace.
                raise traced_error if isinstance(error, AttributeError) else error from None
        # Outside a graph, TensorFlow 1's decay schedules give a function.
        return self._trace(values) if callable(result) else result

    def _trace(self, values: tuple[float, ...]) -> Any:
        specs = [tf.TensorSpec([], dtype) for dtype in _DTYPES.values()]
        traced = tf.function(lambda *tensors: self._call(*tensors), input_signature=specs, autograph=False)
        result = traced(*values)
        self._traced = traced
        return result
