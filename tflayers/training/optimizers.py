"""Parameter updates, with one fused op for each parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tflayers.config.optimizer_options import Adam, AdamW, Sgd
from tflayers.lazy import tf


def slot_names(optimizer: Sgd | Adam) -> tuple[str, ...]:
    """What the optimizer keeps for each parameter. Checkpoints store it under these names."""
    if isinstance(optimizer, Adam):
        return "adam_m", "adam_v"
    return ("momentum",) if optimizer.momentum else ()


def clipped(
    gradients: Mapping[str, tf.Tensor], by_value: float, by_norm: float
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """The gradients within their limits, and whether all of them were finite."""
    tensors = list(gradients.values())
    rough = tf.cast(tf.linalg.global_norm(tensors), tf.float64)
    # The squares of gradients that need clipping can overflow float32.
    norm = tf.cond(
        tf.math.is_inf(rough), lambda: tf.linalg.global_norm([tf.cast(x, tf.float64) for x in tensors]), lambda: rough
    )
    scale = tf.cast(tf.minimum(by_norm / tf.maximum(norm, 1e-30), 1.0), tf.float32)
    result = {name: gradient * scale if by_norm else gradient for name, gradient in gradients.items()}
    if by_value:
        result = {name: tf.clip_by_value(gradient, -by_value, by_value) for name, gradient in result.items()}
    return result, tf.math.is_finite(norm)


def apply_updates(
    optimizer: Sgd | Adam,
    variables: Mapping[str, tf.Variable],
    slots: Mapping[str, Sequence[tf.Variable]],
    gradients: Mapping[str, tf.Tensor],
    rate: tf.Tensor,
    updates_done: tf.Tensor,
) -> None:
    if isinstance(optimizer, Sgd):
        for name, gradient in gradients.items():
            handle = variables[name].handle
            if optimizer.momentum:
                tf.raw_ops.ResourceApplyMomentum(
                    var=handle,
                    accum=slots[name][0].handle,
                    lr=rate,
                    grad=gradient,
                    momentum=optimizer.momentum,
                    use_nesterov=optimizer.nesterov,
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=rate, delta=gradient)
        return
    count = tf.cast(updates_done + 1, tf.float32)
    beta1, beta2, epsilon = map(tf.constant, (optimizer.beta1, optimizer.beta2, optimizer.epsilon))
    constants = {
        "beta1": beta1,
        "beta2": beta2,
        "beta1_power": beta1**count,
        "beta2_power": beta2**count,
        "epsilon": epsilon,
    }
    for name, gradient in gradients.items():
        variable, (mean, square) = variables[name], slots[name]
        if isinstance(optimizer, AdamW) and optimizer.weight_decay:
            variable.assign_sub(variable * (rate * optimizer.weight_decay), read_value=False)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle, m=mean.handle, v=square.handle, lr=rate, grad=gradient, **constants
        )
