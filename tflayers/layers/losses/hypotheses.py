"""Measures of whole hypotheses, and the loss that is their expected value over a beam."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from tflayers.errors import Error, listing, show
from tflayers.layers.beam import beam_of
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import LayerRef, idle_if
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.label_errors import Tokens, edit_distances, label_axis, sentence_bleu, tokens_of
from tflayers.layers.losses.base import VALUE, Loss, Prediction, Score
from tflayers.layers.losses.frame_wise import AsIs
from tflayers.layers.losses.sums import frame_count
from tflayers.lazy import tf
from tflayers.options import Mismatch, Parsed, from_mapping, option
from tflayers.tensor import Data, Dim, batch_dim


class _Measure(Loss):
    """Compares a sequence of labels with the target. It has no gradient, so the loss itself is 0."""

    unit: Literal["labels", "words"] = option(
        'What is compared. "words" spells the labels with the `vocab` of the target in `extern_data`.', default="labels"
    )

    @property
    def spells_words(self) -> bool:
        return self.unit == "words"

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        label_axis(output, "output", "Put the loss on a decide layer, or use the loss 'ctc' for its own error.")
        label_axis(target, "target", "Declare it sparse.")
        return []

    def compare(self, found: Tokens, wanted: Tokens) -> tuple[tf.Tensor, tf.Tensor]:
        """Each sequence's error, and what it adds to the divisor of the error rate."""
        raise NotImplementedError

    def errors(
        self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        spelling = prediction.spelling
        return self.compare(tokens_of(ctx, prediction.value, spelling), tokens_of(ctx, target, spelling, unknown))

    def score(self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None) -> Score:
        errors, count = map(tf.reduce_sum, self.errors(ctx, prediction, target, unknown))
        return Score(tf.constant(0.0), count, errors)


class EditDistance(_Measure, name="edit_distance"):
    """The error rate of a sequence of class indices, such as a search result. The loss itself is always 0."""

    unsupported = ("debug_print", "label_map", "ctc_decode", "output_in_log_space")

    @property
    def counts_label_errors(self) -> bool:
        return self.unit == "labels"

    def compare(self, found: Tokens, wanted: Tokens) -> tuple[tf.Tensor, tf.Tensor]:
        return edit_distances(found, wanted), tf.cast(wanted.counts, tf.float32)


class Bleu(_Measure, name="bleu"):
    """Reports, as the error, minus the mean of each sequence's own smoothed BLEU score. The loss itself is always 0."""

    def compare(self, found: Tokens, wanted: Tokens) -> tuple[tf.Tensor, tf.Tensor]:
        return -(scores := sentence_bleu(found, wanted)), tf.ones_like(scores)


class SearchScore(Loss, name="search_score"):
    """On a `decide` layer, minus the score of each sequence's best hypothesis."""

    needs_target = False

    def value_layer(self) -> tuple[LayerRef | None, str, str]:
        return None, "score", "Put the loss on a decide layer."

    def infer(self, ctx: InferContext, output: Data, target: None, activation: str | None) -> list[tuple[Dim, Dim]]:
        return []

    def score(self, ctx: BuildContext, prediction: Prediction, target: None, unknown: int | None) -> Score:
        frames = [dim for dim in prediction.value.dims if dim.is_dynamic()]
        return Score(-tf.reduce_sum(ctx.input(VALUE).tensor), frame_count(ctx, frames, once=False))


_COSTS: dict[str, type[_Measure | AsIs]] = {"edit_distance": EditDistance, "bleu": Bleu, "as_is": AsIs}


@dataclass(frozen=True)
class _Cost(Parsed):
    loss: _Measure | AsIs
    expected = 'a dict such as {"class": "edit_distance"}'

    @classmethod
    def parse(cls, value: Any) -> Self:
        if not isinstance(value, dict) or not isinstance(name := value.get("class"), str):
            raise Mismatch
        if name not in _COSTS:
            raise Error(f"the loss {show(name)} gives no cost for each hypothesis. Choose from {listing(_COSTS)}.")
        if idle := [key for key in value if key in AsIs.fields]:
            raise Error(f"the option {idle[0]!r} has no meaning for the cost of a hypothesis. Remove it.")
        return cls(from_mapping(_COSTS[name], {key: item for key, item in value.items() if key != "class"}))


class ExpectedLoss(Loss, name="expected_loss"):
    """Weights the cost of each hypothesis of a search by its probability, for minimum word error rate training.

    The reported error is the expected error rate. See [Sequence-level training](sequence-training.md).
    """

    scores_hypotheses = True

    loss: _Cost = option(
        'The cost: the loss `"edit_distance"`, `"bleu"` or `"as_is"` as `"class"`, with that loss\'s options.'
    )
    loss_kind: Literal["error", "value"] | None = option(
        'Only checked: "value" for `as_is`, and "error" for the others.', default=None
    )
    norm_scores: bool = option("Divides the probabilities by their sum over the beam.", default=True)
    norm_scores_stop_gradient: bool = option("Takes that sum as a constant for the gradient.", default=True)
    divide_beam_size: bool = option("Divides the loss by the beam size.", default=True)
    subtract_average_loss: bool = option("Subtracts the plain mean of the beam's costs from each.", default=True)
    loss_correction_grad_only: bool = option("Subtracts that mean only for the gradient.", default=False)

    @property
    def needs_target(self) -> bool:  # type: ignore[override]
        return self.loss.loss.needs_target

    @property
    def spells_words(self) -> bool:
        return self.loss.loss.spells_words

    def idle_options(self) -> dict[str, str]:
        return {
            **super().idle_options(),
            **idle_if(not self.subtract_average_loss, "without 'subtract_average_loss'", "loss_correction_grad_only"),
        }

    def infer(self, ctx: InferContext, output: Data, target: Any, activation: str | None) -> list[tuple[Dim, Dim]]:
        cost = self.loss.loss
        if self.loss_kind not in (None, kind := "value" if isinstance(cost, AsIs) else "error"):
            raise Error(f"the loss {cost.class_name!r} has no {self.loss_kind} to weight. Set 'loss_kind' to {kind!r}.")
        return cost.infer(ctx, output, target, activation)

    def score(self, ctx: BuildContext, prediction: Prediction, target: Any, unknown: int | None) -> Score:
        assert ctx.trace.sharing is not None
        if isinstance(cost := self.loss.loss, AsIs):
            x = ctx.layout.masked(ctx.layout.batched(ctx.layout.padded(prediction.value))).starting_with(batch_dim)
            costs = tf.reduce_sum(tf.cast(x.tensor, tf.float32), list(range(1, len(x.dims))))
            sizes, count = tf.ones_like(costs), frame_count(ctx, [], once=False)
        else:
            costs, sizes = cost.errors(ctx, prediction, target, unknown)
            count = frame_count(ctx, target.dims, once=False)
        scores, costs, sizes = map(ctx.trace.sharing.grid.by_sequence, (beam_of(ctx).scores, costs, sizes))
        exists = tf.not_equal(scores, -math.inf)  # a beam can be wider than the number of label sequences
        scores, costs = tf.where(exists, scores, -1e30), tf.where(exists, costs, 0.0)
        log_sum = tf.reduce_logsumexp(scores, 1, keepdims=True)
        expected = tf.reduce_sum(tf.exp(scores - log_sum) * costs)
        if self.norm_scores:
            scores -= tf.stop_gradient(log_sum) if self.norm_scores_stop_gradient else log_sum
        weights = tf.exp(scores)
        total = tf.reduce_sum(weights * costs)
        if self.subtract_average_loss:
            mean = tf.reduce_sum(costs, 1) / tf.maximum(tf.reduce_sum(tf.cast(exists, tf.float32), 1), 1)
            baseline = tf.reduce_sum(weights * mean[:, None])
            total -= baseline - tf.stop_gradient(baseline) if self.loss_correction_grad_only else baseline
        if self.divide_beam_size:
            total /= tf.cast(tf.shape(scores)[1], tf.float32)
        return Score(total, count, expected, error_count=tf.reduce_sum(sizes[:, 0]))
