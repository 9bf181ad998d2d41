"""Parameter updates, with one fused op for each parameter."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

from tflayers.config.settings.optimizers import Adam, AdamW, Nadam, Sgd
from tflayers.lazy import tf


def slot_names(optimizer: Sgd | Adam) -> tuple[str, ...]:
    """What the optimizer keeps for each parameter. Checkpoints store it under these names."""
    if isinstance(optimizer, Adam):
        return "adam_m", "adam_v"
    return ("momentum",) if optimizer.momentum else ()


def global_norm(gradients: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """The norm of all gradients together. It is a float64, and so finite if all gradients are."""
    rough = rough_norm(gradients)

    def exact() -> tf.Tensor:
        return rough_norm({name: tf.cast(x, tf.float64) for name, x in gradients.items()})

    return tf.cond(tf.math.is_inf(rough), exact, lambda: rough)


def rough_norm(gradients: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """As `global_norm`, but infinite if the squares overflow, as those of gradients that need clipping can."""
    # `tf.linalg.global_norm` places each term with its tensor, which TensorFlow is slow to work out.
    return tf.cast(tf.sqrt(2 * tf.add_n(list(map(tf.nn.l2_loss, gradients.values())))), tf.float64)


def with_noise(
    gradients: Mapping[str, tf.Tensor], deviation: float, seed: int, step: tf.Tensor
) -> dict[str, tf.Tensor]:
    def noise(name: str, gradient: tf.Tensor) -> tf.Tensor:
        own_seed = tf.stack([seed + (zlib.crc32(name.encode()) << 24), step])
        return tf.random.stateless_truncated_normal(tf.shape(gradient), own_seed, stddev=deviation)

    return {name: gradient + noise(name, gradient) for name, gradient in gradients.items()}


def scaled_down(gradients: Mapping[str, tf.Tensor], norm: tf.Tensor, limit: float) -> dict[str, tf.Tensor]:
    """`gradients`, whose norm is `norm`, with a norm of at most `limit`."""
    scale = tf.cast(tf.minimum(limit / tf.maximum(norm, 1e-30), 1.0), tf.float32)
    return {name: gradient * scale for name, gradient in gradients.items()}


def apply_updates(
    optimizer: Sgd | Adam,
    variables: Mapping[str, tf.Variable],
    slots: Mapping[str, Sequence[tf.Variable]],
    gradients: Mapping[str, tf.Tensor],
    lrs: Mapping[str, tf.Tensor],
    updates_done: tf.Tensor,
) -> None:
    if isinstance(optimizer, Sgd):
        for name, gradient in gradients.items():
            handle, lr = variables[name].handle, lrs[name]
            if optimizer.momentum:
                tf.raw_ops.ResourceApplyMomentum(
                    var=handle,
                    accum=slots[name][0].handle,
                    lr=lr,
                    grad=gradient,
                    momentum=optimizer.momentum,
                    use_nesterov=optimizer.nesterov,
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=lr, delta=gradient)
        return
    count = tf.cast(updates_done + 1, tf.float32)
    beta1, beta2, epsilon = map(tf.constant, (optimizer.beta1, optimizer.beta2, optimizer.epsilon))
    constants = {
        "beta1": beta1,
        "beta2": beta2,
        "beta1_power": beta1**count,
        "beta2_power": beta2**count,
        "epsilon": epsilon,
        "use_nesterov": isinstance(optimizer, Nadam),
    }
    for name, gradient in gradients.items():
        variable, (mean, square), lr = variables[name], slots[name], lrs[name]
        if isinstance(optimizer, AdamW) and optimizer.weight_decay:
            tf.raw_ops.AssignSubVariableOp(resource=variable.handle, value=variable * (lr * optimizer.weight_decay))
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle, m=mean.handle, v=square.handle, lr=lr, grad=gradient, **constants
        )


def assign(variables: Mapping[str, tf.Variable], values: Mapping[str, tf.Tensor]) -> None:
    """Of a mirrored variable, this sets the copy of the replica that is being traced."""
    for name, value in values.items():
        tf.raw_ops.AssignVariableOp(resource=variables[name].handle, value=value)
