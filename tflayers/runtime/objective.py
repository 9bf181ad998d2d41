"""The sum of a plan's losses, and its gradients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tflayers.compiler.labels import labels_key
from tflayers.compiler.plan import Objective, Plan, Port
from tflayers.errors import Error
from tflayers.layers.losses import Score
from tflayers.lazy import tf
from tflayers.runtime.lowering import Lowering


def objectives_of(plan: Plan, *, for_training: bool) -> list[Objective]:
    objectives = [objective for objective in plan.objectives if not (for_training and objective.only_on_eval)]
    if not objectives:
        raise Error("the network has no loss. Give a layer the options 'loss' and 'target', such as 'loss': 'ce'.")
    return objectives


def ports_of(objectives: Iterable[Objective]) -> list[Port]:
    return [port for objective in objectives for port in objective.ports]


def scores_of(
    lowering: Lowering, objectives: Sequence[Objective], unknown_labels: Mapping[str, int] | None = None
) -> list[Score]:
    """`unknown_labels` has, by data key, the label for what its vocabulary lacks. That never counts as right."""
    plan, unknown = lowering.plan, unknown_labels or {}
    keys = (plan.targets.get(one.path) or (one.target and labels_key(plan, one.target)) for one in objectives)
    return [lowering.score(one, unknown.get(key or "")) for one, key in zip(objectives, keys, strict=True)]


def loss_and_gradients(
    lowering: Lowering, objectives: Sequence[Objective], scores: Sequence[Score]
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The scaled losses plus the L2 terms, and the gradient for each trainable parameter."""
    return with_gradients(lowering, total([*scaled_losses(lowering, objectives, scores), *l2_terms(lowering)]))


def scaled_losses(lowering: Lowering, objectives: Sequence[Objective], scores: Sequence[Score]) -> list[tf.Tensor]:
    def divided(score: Score) -> tf.Tensor:
        return score.total / tf.maximum(lowering.trace.summed_over_replicas(score.count), 1)

    return [
        objective.scale * (divided(score) if objective.loss.use_normalized_loss else score.total)
        for objective, score in zip(objectives, scores, strict=True)
        if objective.scale  # so that a loss that is only watched cannot bring in a NaN
    ]


def l2_terms(lowering: Lowering) -> list[tf.Tensor]:
    parameters, tensors = lowering.plan.parameters, lowering.trace.params
    return [2 * parameter.l2 * tf.nn.l2_loss(tensors[name]) for name, parameter in parameters.items() if parameter.l2]


def total(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n(terms) if terms else tf.constant(0.0)


def with_gradients(lowering: Lowering, loss: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    tensors = lowering.trace.params
    names = [name for name, parameter in lowering.plan.parameters.items() if parameter.trainable]
    gradients = tf.gradients(loss, [tensors[name] for name in names]) if names else []
    return loss, {
        name: tf.zeros_like(tensors[name]) if gradient is None else tf.convert_to_tensor(gradient)
        for name, gradient in zip(names, gradients, strict=True)
    }
