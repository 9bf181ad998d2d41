"""The layers of beam search."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, Literal

import numpy as np

from tflayers.errors import Error, in_option
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, per_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerRef, idle_if
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value, sizes, without
from tflayers.layers.formula.network_reads import layers_read
from tflayers.layers.formula.random_ops import seeded_random_ops
from tflayers.layers.formula.scope import View, asked_values, layer_view, source_view
from tflayers.layers.kernels.per_sequence import in_other_batch
from tflayers.lazy import tf
from tflayers.options import PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import batch_first, dynamic_dims
from tflayers.users_code import run_users_code

TARGET = LayerRef("target")  # the current label, for a choice that cheats
SCORE = "score"  # a sub-output

LabelsOf = Callable[["tf.Tensor", "tf.Tensor"], dict[str | None, "tf.Tensor"]]
"""Takes the row and the column of each chosen candidate, and gives the choice's output and sub-outputs."""


class ChoiceLayer(Builtin, name="choice"):
    """Chooses a decoder's next label: by beam search during search, and otherwise from the target (teacher forcing).

    With several sources it [chooses a label from each](loops.md#several-choices): `<layer>/out_0`, `<layer>/out_1`, ...
    """

    is_choice = uses_target = True
    option_of_further_refs = "custom_score_combine"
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
    add_to_beam_scores: bool | None = option(
        "For a choice that gives the target's label while another choice of its loop searches: adds that label's "
        "log-probability to each hypothesis's score. By default it does in search mode.",
        default=None,
        recorded=False,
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
    keep_beams: bool = option(
        "After the first step, each hypothesis goes on with its own best labels, as many as `beam_size` allows.",
        default=False,
    )
    source_beam_sizes: tuple[PositiveInt, ...] | None = option(
        "With several sources: how many of each one's best labels are combined. By default `beam_size`.", default=None
    )
    custom_score_combine: Callable[..., Any] | Literal["merge_equal"] | None = option(
        'A [function](loops.md#your-own-scoring-function) that gives each extended hypothesis its score. "merge_equal" '
        "[merges the hypotheses](loops.md#merging-equal-hypotheses) whose first explicit search source is equal.",
        default=None,
    )
    explicit_search_sources: tuple[LayerRef, ...] | None = option(
        "Layers that `custom_score_combine` can read.", default=None
    )

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        (x,) = sources
        if self.source_beam_sizes is not None:
            raise Error("option 'source_beam_sizes' is for a choice with several sources. Remove it.")
        if self.input_type == "regression":
            if self.beam_size != 1:
                raise Error("with the input_type 'regression' there is nothing to search. Set 'beam_size' to 1.")
            return x
        if self.custom_score_combine == "merge_equal" and (
            not self.explicit_search_sources or dynamic_dims(ctx.input(self.explicit_search_sources[0]))
        ):
            raise Error(
                "to merge equal hypotheses, the first of 'explicit_search_sources' must be a layer of a fixed "
                "shape that tells them apart"
            )
        return label_template(x, ctx.wanted.target_size)

    def further_refs(self) -> Collection[LayerRef]:
        with in_option("custom_score_combine"):
            return layers_read(self.custom_score_combine, {})

    def takes_strings(self) -> bool:
        return True

    def idle_options(self) -> dict[str, str]:
        scales = ("prob_scale", "base_beam_score_scale", "random_sample_scale")
        others = ("length_normalization", "cheating", "keep_beams", "custom_score_combine", "explicit_search_sources")
        return (
            idle_if(callable(self.custom_score_combine), "with 'custom_score_combine'", *scales)
            | idle_if(self.search is not False, "without 'search': False", "add_to_beam_scores")
            | idle_if(not self.custom_score_combine, "without 'custom_score_combine'", "explicit_search_sources")
            | idle_if(not self.length_normalization, "without 'length_normalization'", "length_normalization_exponent")
            | idle_if(
                self.search is False or not self.picks_class(), "on a choice that never searches", *scales, *others
            )
        )

    def picks_class(self) -> bool:
        return self.input_type != "regression"

    def log_probs(self, layout: SequenceLayout, x: Value) -> tf.Tensor:
        return log_probs_of(layout, x, self.input_type)

    def candidates(self, ctx: BuildContext, width: int, *sources: Value) -> tuple[tf.Tensor, LabelsOf]:
        """The log-probabilities [rows, candidates] for `width` hypotheses of each sequence, and what they stand for."""
        log_probs, classes = self.log_probs(ctx.layout, sources[0]), sources[0].data.feature_dim
        assert classes is not None
        if (classes.dimension or 0) * width >= self.beam_size:
            return log_probs, lambda parent, label: {None: label}
        lengths = ctx.lengths(classes)
        if self.cheating:
            true = ctx.layout.batched(ctx.input(TARGET)).tensor
            true = tf.cast(true, tf.int32)
            ctx.require(
                (true >= 0) & (true < lengths), "the target is ", true, ", but there are only ", lengths, " classes"
            )
        # Places in the beam that stay empty get the label 0, which is safe to look up.
        padded = _at_least(log_probs, -(-self.beam_size // width))
        return padded, lambda parent, label: {None: tf.where(label < tf.gather(lengths, parent), label, 0)}

    def merged(self, ctx: BuildContext, width: int, so_far: tf.Tensor) -> tf.Tensor:
        """The hypotheses' scores. Of those that are to be merged, the best has their sum, and the others -inf."""
        if self.custom_score_combine != "merge_equal" or not self.explicit_search_sources:
            return so_far
        x = ctx.layout.batched(ctx.input(self.explicit_search_sources[0])).starting_with(batch_dim)
        keys = tf.reshape(x.tensor, [-1, width, math.prod(dim.dimension or 1 for dim in x.dims[1:])])
        is_equal = tf.reduce_all(tf.equal(keys[:, :, None], keys[:, None]), -1)
        scores = tf.where(is_equal, tf.reshape(so_far, [-1, 1, width]), -math.inf)
        is_best = tf.equal(tf.argmax(scores, 2, output_type=tf.int32), tf.range(width))
        return tf.reshape(tf.where(is_best, tf.reduce_logsumexp(scores, 2), -math.inf), [-1])

    def extended(
        self, ctx: BuildContext, width: int, so_far: tf.Tensor, log_probs: tf.Tensor, over: tf.Tensor
    ) -> tf.Tensor:
        """The score of each hypothesis with each label added: [rows, classes]."""
        if callable(self.custom_score_combine):
            totals = self._custom(ctx, self.custom_score_combine, width, so_far, log_probs, over)
        else:
            totals = self.base_beam_score_scale * so_far[:, None] + self.prob_scale * log_probs
        if self.random_sample_scale and not callable(self.custom_score_combine):
            uniform = tf.random.stateless_uniform(tf.shape(log_probs), ctx.seed("sample"), minval=1e-20)
            totals -= self.random_sample_scale * tf.math.log(-tf.math.log(uniform))
        is_padded = log_probs.shape[1] is None or log_probs.shape[1] != ctx.out.dim
        return tf.where(log_probs > -math.inf, totals, -math.inf) if is_padded else totals

    def _custom(
        self,
        ctx: BuildContext,
        combine: Callable[..., Any],
        width: int,
        so_far: tf.Tensor,
        log_probs: tf.Tensor,
        over: tf.Tensor,
    ) -> tf.Tensor:
        count, classes = ctx.layout.batch_size // width, sizes(log_probs)[1]

        def view(ref: LayerRef, x: Value) -> View:
            x = ctx.layout.masked(x)
            if batch_dim not in x.dims or not ref.name.startswith(("base:", "data:")):
                return source_view(ctx, x)
            # What comes from outside the loop has one row for each sequence.
            lengths = {dim: ctx.lengths(dim)[::width] for dim in dynamic_dims(x.data)}
            x = x.starting_with(batch_dim)
            return source_view(in_other_batch(ctx, count, lengths), x.like(x.tensor[::width]))

        sources = [source_view(ctx, ctx.layout.masked(ctx.input(ref))) for ref in self.explicit_search_sources or ()]
        asked = {ref: view(ref, x) for ref, x in asked_values(ctx, list(self.further_refs())).items()}
        arguments = {
            "layer": layer_view(ctx, "the layer", asked, explicit_search_sources=sources, cheating=self.cheating),
            "scores_in": tf.reshape(log_probs, [-1, width, classes]),
            "scores_base": tf.reshape(so_far, [-1, width, 1]),
            "end_flags": tf.reshape(over, [-1, width]),
            "t": ctx.trace.step,
            "batch_dim": count,
            "scores_beam_in": width,
            "base_beam_in": width,
        }
        with seeded_random_ops(ctx):
            return run_users_code(
                "option 'custom_score_combine'",
                lambda: tf.reshape(
                    tf.ensure_shape(combine(**arguments), [None, width, log_probs.shape[1]]), [-1, classes]
                ),
            )

    def chosen(
        self, ctx: BuildContext, width: int, ranks: tf.Tensor, live: tf.Tensor, *, started: tf.Tensor
    ) -> tf.Tensor:
        """From `ranks` [rows, classes], each sequence's new beam: [sequences, beam] of hypothesis * classes + label.

        Until the search has `started`, a sequence has only its first hypothesis.
        """
        size, classes = self.beam_size, sizes(ranks)[1]
        flat = tf.reshape(ranks, [-1, width * classes])
        if self.cheating:
            # The target's hypothesis is the first at the start, and from then on the last.
            row = tf.where(started, width - 1, 0)
            label = tf.clip_by_value(tf.where(live, ctx.class_indices(ctx.input(TARGET)), 0), 0, classes - 1)
            true = row * classes + tf.reshape(label, [-1, width])[:, row]
            if self.cheating == "exclusive":
                flat += tf.one_hot(true, width * classes, -math.inf, 0.0)
        best = tf.math.top_k(flat, size).indices
        if self.keep_beams:
            own = tf.reshape(tf.math.top_k(ranks, size // width).indices, [-1, size])
            best = tf.where(started, own + tf.range(size) // (size // width) * classes, best)
        return tf.concat([best[:, :-1], true[:, None]], 1) if self.cheating else best

    def build(self, ctx: BuildContext, *sources: Value) -> Value:
        return sources[0]


class JointChoice(ChoiceLayer):
    """A `choice` with several sources. Its candidates are the combinations of each source's best labels."""

    takes = "each"

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        if self.cheating or self.custom_score_combine or not self.picks_class():
            raise Error(
                "a choice with several sources cannot have 'cheating', 'custom_score_combine' or the input_type "
                "'regression'. Use one choice for each source."
            )
        per_axis(self.source_beam_sizes or self.beam_size, len(sources), "source_beam_sizes")
        for number, x in enumerate(sources):
            feature_of(x)
            ctx.sub_output(f"out_{number}", label_template(x, None))
        return label_template(sources[0], ctx.wanted.target_size)

    def candidates(self, ctx: BuildContext, width: int, *sources: Value) -> tuple[tf.Tensor, LabelsOf]:
        counts = per_axis(self.source_beam_sizes or self.beam_size, len(sources), "source_beam_sizes")
        counts = tuple(min(count, feature_of(x.data)[1]) for x, count in zip(sources, counts, strict=True))
        best = [tf.math.top_k(self.log_probs(ctx.layout, x), count) for x, count in zip(sources, counts, strict=True)]
        places = np.indices(counts).reshape(len(counts), -1)  # of each candidate's labels among the best
        log_probs = tf.add_n([tf.gather(one.values, place, axis=1) for one, place in zip(best, places, strict=True)])

        def labels_of(parent: tf.Tensor, candidate: tf.Tensor) -> dict[str | None, tf.Tensor]:
            own = tf.gather(tf.constant(places, tf.int32), tf.minimum(candidate, places.shape[1] - 1), axis=1)
            labels = [tf.gather_nd(one.indices, tf.stack([parent, own[n]], 1)) for n, one in enumerate(best)]
            return {None: labels[0], **{f"out_{n}": one for n, one in enumerate(labels)}}

        return _at_least(log_probs, -(-self.beam_size // width)), labels_of


def label_template(x: Data, target_size: int | None) -> Data:
    """The template of a label that is chosen by the scores `x`. Their number may differ between sequences."""
    need_float32(x)
    classes = x.feature_dim or feature_of(x)[0]
    if set(x.dims) != {batch_dim, classes}:
        raise Error(f"the source {x.name!r} {x} must be one score for each class. Merge or squeeze its other axes.")
    if x.dim is not None and target_size not in (None, x.dim):
        raise Error(f"the source {x.name!r} has {x.dim} classes, but the target has {target_size}")
    return Data(x.name, [batch_dim], sparse_dim=classes)


def log_probs_of(layout: SequenceLayout, x: Value, input_type: str) -> tf.Tensor:
    """[rows, classes], with -inf in the padding."""
    x = layout.batched(layout.padded(x)).starting_with(batch_dim)
    if input_type == "logits":
        x = x.like(tf.nn.log_softmax(layout.masked(x, -math.inf).tensor))
    return layout.masked(x.like(safe_log(x.tensor)) if input_type == "prob" else x, -math.inf).tensor


def _at_least(log_probs: tf.Tensor, columns: int) -> tf.Tensor:
    have = sizes(log_probs)[1]
    missing = max(columns - have, 0) if isinstance(have, int) else tf.maximum(columns - have, 0)
    return tf.pad(log_probs, [[0, 0], [0, missing]], constant_values=-math.inf)


class DecideLayer(Builtin, name="decide"):
    """Picks each sequence's best hypothesis from the beam, whose score is the sub-layer `score`.

    Outside search it returns its source. Either way, the batch comes first.
    """

    input_format = "own"

    length_normalization: bool = option("Divides each score by the hypothesis's length first.", default=False)

    def takes_strings(self) -> bool:
        return True

    def on_hypotheses(self, fixed: tuple[Dim, ...]) -> Layer:
        return BestHypothesis(length_normalization=self.length_normalization, fixed=fixed)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return x.with_dims(batch_first(x.dims))

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class BestHypothesis(DecideLayer):
    """A `decide` whose source has a beam. The runtime builds it."""

    picks_hypothesis = True

    fixed: tuple[Dim, ...] = option("The dynamic axes that it keeps.", default=(), recorded=False)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        ctx.sub_output(SCORE, Data(x.name, [batch_dim]))
        x, varying = super().infer(ctx, x), without(dynamic_dims(x), *self.fixed)
        return x.replacing({dim: ctx.new_dim(None, f"best{i or ''}") for i, dim in enumerate(varying)})
