"""`Loss`, the registry of loss names, and the sums that all losses take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.value import Value, without
from tflayers.lazy import tf
from tflayers.options import Options, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.dim import constant_dim

LOSSES: dict[str, type[Loss]] = {}


@dataclass(frozen=True)
class Score:
    """One loss on one batch."""

    total: tf.Tensor
    count: tf.Tensor  # the frames or labels that a reported score is divided by
    errors: tf.Tensor | None = None
    infeasible: tf.Tensor | None = None  # for each sequence, whether its target cannot fit
    error_count: tf.Tensor | None = None  # what `errors` is divided by, if not `count`


@dataclass(frozen=True)
class Prediction:
    """A layer's output or, for a loss that `reads_logits`, what comes before its softmax, log_softmax or exp."""

    value: Value
    is_logits: bool
    normalised: bool  # whether the activation divides by the sum


class Loss(Options):
    """The entries of `loss_opts`."""

    class_name: ClassVar[str]
    needs_target: ClassVar[bool] = True
    extra_classes: ClassVar[int] = 0

    scale: float = option("Multiplies the loss, as `loss_scale` does.", default=1.0)
    use_normalized_loss: bool = option("Trains on the mean over the batch's frames, not the sum.", default=False)
    count: str | None = option("A layer whose sum stands for the number of frames in scores and means.", default=None)
    count_once: bool = option("Whether that layer holds one value for the batch, not for each sequence.", default=False)

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is not None:
            cls.class_name, LOSSES[name] = name, cls

    @property
    def is_trained(self) -> bool:
        """If not, it is only reported."""
        return True

    def idle_options(self) -> Mapping[str, str]:
        """As for a layer."""
        idle = {} if self.count else {"count_once": "without 'count'"}
        return idle | ({"scale": "on a loss that is only reported"} if self.scale and not self.is_trained else {})

    def counts_once(self, output: Data) -> bool:
        """Whether it counts once a step, like L2, however many sequences and replicas the step has."""
        return batch_dim not in output.dims

    def reads_logits(self, activation: str | None) -> bool:
        """Whether it is given what comes before that last activation of its layer."""
        return False

    def check(self, ctx: InferContext, output: Data, target: Any, activation: str | None) -> list[tuple[Dim, Dim]]:
        """Refuses what does not fit. Returns the pairs of dims whose lengths each batch must show to agree."""
        raise NotImplementedError

    def build(self, ctx: BuildContext, prediction: Prediction, target: Any) -> Score:
        raise NotImplementedError


def masked_total(ctx: BuildContext, x: Value) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(ctx.layout.masked(x).tensor, tf.float32))


def total_of(ctx: BuildContext, x: Value, *, once: bool) -> tf.Tensor:
    """A value without a batch counts for each sequence, unless it is to count `once` for the joined batch."""
    total = masked_total(ctx, ctx.layout.batched(x))
    return total * share_of_batch(ctx) if once else total


def share_of_batch(ctx: BuildContext) -> tf.Tensor:
    """One sequence's share of the joined batch."""
    return 1 / tf.maximum(ctx.trace.summed_over_replicas(tf.cast(ctx.layout.batch_size, tf.float32)), 1)


def frame_count(ctx: BuildContext, dims: Sequence[Dim], *, once: bool) -> tf.Tensor:
    per_sequence = math.prod(
        (ctx.layout.length(dim) for dim in without(dims, batch_dim)), start=ctx.lengths(constant_dim(1))
    )
    count = tf.cast(tf.reduce_sum(per_sequence), tf.float32)
    return count * share_of_batch(ctx) if once else count


def has_logits(activation: str | None, *, said_log_space: bool) -> bool:
    """Where an option says that the layer gives logarithms, the loss takes its word, and skips no softmax."""
    return activation == "log_softmax" or (activation in ("softmax", "exp") and not said_log_space)


def warn_if_probabilities(ctx: InferContext, activation: str | None, option: str) -> None:
    if activation in ("softmax", "exp"):
        ctx.warn(f"the loss's option {option!r} has it read the result of {activation} as logarithms. Remove one.")


def warn_if_no_probabilities(ctx: InferContext, activation: str | None, loss: str) -> None:
    if activation == "identity":
        ctx.warn(f"the loss {loss!r} reads this layer as probabilities, but it has no activation. Use class 'softmax'.")
