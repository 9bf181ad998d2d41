"""The layers of beam search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from tflayers.errors import Error
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Identity, Layer, LayerRef, idle_if
from tflayers.layers.core.value import Value
from tflayers.layers.formula.random_ops import seeded_random_ops
from tflayers.layers.formula.scope import View, data_view, view_of_layer
from tflayers.lazy import tf
from tflayers.options import PositiveInt, option
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import dynamic_dims
from tflayers.users_code import run_users_code

TARGET = LayerRef("target")  # the current label, for a choice that cheats


class ChoiceLayer(Builtin, name="choice"):
    """Chooses a decoder's next label: by beam search during search, and otherwise from the target (teacher forcing)."""

    is_choice = uses_target = True
    unsupported = ("scheduled_sampling",)

    beam_size: PositiveInt = option("The number of hypotheses kept for each sequence.")
    input_type: Literal["prob", "log_prob", "logits", "regression"] = option(
        'What the source holds. With "regression" there is no search: the source is fed back as it is.', default="prob"
    )
    length_normalization: bool = option(
        "Ranks hypotheses by their score divided by their number of steps.", default=True
    )
    length_normalization_exponent: float = option("The power of the steps in that division.", default=1.0)
    prob_scale: float = option("Multiplies each step's log-probabilities.", default=1.0)
    search: bool | None = option(
        "If False, it gives the target's label in search too. If True, it always searches.", default=None
    )
    cheating: bool | Literal["exclusive"] | None = option(
        'Forces the target sequence into the beam as its last hypothesis, and ends the search with it. "exclusive" '
        "also keeps other hypotheses from being equal to it.",
        default=False,
    )
    base_beam_score_scale: float = option("Multiplies a hypothesis's score so far.", default=1.0)
    random_sample_scale: float = option(
        "The scale of Gumbel noise added to the scores. With 1, the labels are sampled.", default=0.0
    )
    keep_beams: bool = option("After the first step, each hypothesis goes on with its own best label.", default=False)
    custom_score_combine: Callable[..., Any] | None = option(
        "A [function](loops.md#search) that gives each extended hypothesis its score.", default=None
    )
    explicit_search_sources: tuple[LayerRef, ...] | None = option(
        "Layers that `custom_score_combine` can read.", default=None
    )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if self.input_type == "regression":
            if self.beam_size != 1:
                raise Error("with the input_type 'regression' there is nothing to search. Set 'beam_size' to 1.")
            return x
        need_float32(x)
        classes, size = feature_of(x)
        if set(x.dims) != {batch_dim, classes}:
            raise Error(f"the source {x.name!r} {x} must be one score for each class. Merge or squeeze its other axes.")
        if ctx.wanted.target_size not in (None, size):
            raise Error(f"the source {x.name!r} has {size} classes, but the target has {ctx.wanted.target_size}")
        return Data(x.name, [batch_dim], sparse_dim=classes)

    def idle_options(self) -> dict[str, str]:
        scales = ("prob_scale", "base_beam_score_scale", "random_sample_scale")
        others = ("length_normalization", "cheating", "keep_beams", "custom_score_combine", "explicit_search_sources")
        return (
            idle_if(self.custom_score_combine, "with 'custom_score_combine'", *scales)
            | idle_if(not self.custom_score_combine, "without 'custom_score_combine'", "explicit_search_sources")
            | idle_if(not self.length_normalization, "without 'length_normalization'", "length_normalization_exponent")
            | idle_if(
                self.search is False or not self.picks_class(), "on a choice that never searches", *scales, *others
            )
        )

    def picks_class(self) -> bool:
        return self.input_type != "regression"

    def log_probs(self, x: Value) -> tf.Tensor:
        """The source as log-probabilities: [rows, classes]."""
        to_log = {"prob": safe_log, "logits": tf.nn.log_softmax}.get(self.input_type, tf.identity)
        return to_log(x.starting_with(batch_dim).tensor)

    def extended(self, ctx: BuildContext, so_far: tf.Tensor, log_probs: tf.Tensor, over: tf.Tensor) -> tf.Tensor:
        """The score of each hypothesis with each label added: [rows, classes]."""
        if self.custom_score_combine is not None:
            return self._custom(ctx, self.custom_score_combine, so_far, log_probs, over)
        totals = self.base_beam_score_scale * so_far[:, None] + self.prob_scale * log_probs
        if self.random_sample_scale:
            uniform = tf.random.stateless_uniform(tf.shape(log_probs), ctx.seed("sample"), minval=1e-20)
            totals -= self.random_sample_scale * tf.math.log(-tf.math.log(uniform))
        return totals

    def _custom(
        self, ctx: BuildContext, combine: Callable[..., Any], so_far: tf.Tensor, log_probs: tf.Tensor, over: tf.Tensor
    ) -> tf.Tensor:
        values = [ctx.layout.masked(ctx.input(ref)) for ref in self.explicit_search_sources or ()]
        values = [x.arranged(x.data.dims) for x in values]
        sources = [View("a search source", name=x.data.name, output=data_view(ctx, x.tensor, x.data)) for x in values]
        shape = [-1, self.beam_size, log_probs.shape[1]]
        arguments = {
            "layer": view_of_layer("the layer", ctx, output=ctx.out, explicit_search_sources=sources),
            "scores_in": tf.reshape(log_probs, shape),
            "scores_base": tf.reshape(so_far, [-1, self.beam_size, 1]),
            "end_flags": tf.reshape(over, [-1, self.beam_size]),
            "t": ctx.trace.step,
            "batch_dim": ctx.layout.batch_size // self.beam_size,
            "scores_beam_in": self.beam_size,
            "base_beam_in": self.beam_size,
        }
        with seeded_random_ops(ctx):
            return run_users_code(
                "option 'custom_score_combine'",
                lambda: tf.reshape(tf.ensure_shape(combine(**arguments), [None, *shape[1:]]), [-1, shape[2]]),
            )

    def chosen(self, ctx: BuildContext, ranks: tf.Tensor, live: tf.Tensor) -> tf.Tensor:
        """From `ranks` [rows, classes], each sequence's new beam: [sequences, beam] of hypothesis * classes + label."""
        size, classes = self.beam_size, ranks.shape[1]
        flat, started = tf.reshape(ranks, [-1, size * classes]), tf.greater(ctx.trace.step, 0)
        if self.cheating:
            # The target's hypothesis is the first at the start, and from then on the last.
            row = tf.where(started, size - 1, 0)
            label = tf.where(live, ctx.class_indices(ctx.input(TARGET)), 0)
            true = row * classes + tf.reshape(label, [-1, size])[:, row]
            if self.cheating == "exclusive":
                flat += tf.one_hot(true, size * classes, -math.inf, 0.0)
        best = tf.math.top_k(flat, size).indices
        if self.keep_beams:
            own = tf.reshape(tf.argmax(ranks, 1, output_type=tf.int32), [-1, size]) + tf.range(size) * classes
            best = tf.where(started, own, best)
        return tf.concat([best[:, :-1], true[:, None]], 1) if self.cheating else best

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class TargetLabel(Identity):
    """Takes the place of a `choice` that does not search. Its source is the target's current label."""


class DecideLayer(Builtin, name="decide"):
    """Picks each sequence's best hypothesis from the beam, whose score is the sub-layer `score`.

    Outside search it returns its source.
    """

    input_format = "own"

    length_normalization: bool = option("Divides each score by the hypothesis's length first.", default=False)

    def on_hypotheses(self) -> Layer:
        return BestHypothesis(length_normalization=self.length_normalization)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class BestHypothesis(DecideLayer):
    """A `decide` whose source has a beam. The runtime builds it."""

    picks_hypothesis = True

    def infer(self, ctx: InferContext, x: Data) -> Data:
        ctx.sub_output("score", Data(x.name, [batch_dim]))
        return x.replacing({dim: ctx.new_dim(None, f"best{i or ''}") for i, dim in enumerate(dynamic_dims(x))})
