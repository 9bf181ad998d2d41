"""A `tf.cond` whose one branch reads every parameter's gradient."""

from __future__ import annotations

from collections.abc import Callable

from tflayers.lazy import tf


def replaced_if(condition: tf.Tensor, branch: Callable[[], tf.Tensor], default: tf.Tensor, *, whole: bool) -> tf.Tensor:
    """`branch()` if the condition holds, and otherwise `default`.

    `tf.cond` adds several ops for each tensor that a branch reads, and then merges the branches into the graph. With
    hundreds of parameters that takes seconds. With `whole` the branch stays a function, which runs on one device.
    """
    if not whole:
        return tf.cond(condition, branch, lambda: default)
    taken = tf.function(lambda unused: branch(), autograph=False).get_concrete_function(
        tf.TensorSpec([], default.dtype)
    )
    specs = [tf.TensorSpec(None, x.dtype) for x in taken.inputs]
    other = tf.compat.v1.wrap_function(lambda first, *_: first, specs)
    inputs = [default, *taken.captured_inputs]
    (result,) = tf.raw_ops.If(cond=condition, input=inputs, Tout=[default.dtype], then_branch=taken, else_branch=other)
    result.set_shape([])
    return result
