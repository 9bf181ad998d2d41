"""A hand-written gradient that is freed with its graph.

`tf.custom_gradient` registers each call's gradient function for the life of the process. That keeps the tensors which
the function reads, and so the whole graph. Here one gradient is registered, and it finds the function on its op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tflayers.lazy import tf


def with_custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]], *inputs: tf.Tensor) -> Any:
    """As `tf.custom_gradient(function)(*inputs)`, in a graph whose gradients `tf.gradients` takes."""
    tensors = list(map(tf.convert_to_tensor, inputs))
    result, gradients = function(*tensors)
    outputs = tf.nest.flatten(result)
    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": _registered_name()}):
        marked = tf.identity_n([*outputs, *tensors])[: len(outputs)]
    count = len(outputs)
    marked[0].op.tflayers_gradients = lambda given: [None] * count + tf.nest.flatten(gradients(*given[:count]))
    return tf.nest.pack_sequence_as(result, marked)


@functools.cache
def _registered_name() -> str:
    tf.RegisterGradient(name := "TflayersCustomGradient")(lambda op, *given: op.tflayers_gradients(given))
    return name
