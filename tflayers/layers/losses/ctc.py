"""CTC as a loss, as a layer that gives that loss's values, and as a search in the graph."""

from __future__ import annotations

from typing import NamedTuple

from tflayers.errors import Error
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_int
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, without
from tflayers.layers.kernels.ctc import as_sparse, best_path, ctc_decode, ctc_loss, label_errors, repeats
from tflayers.layers.kernels.forward_backward import Trellis
from tflayers.layers.losses.base import (
    DecodedLabels,
    Prediction,
    Score,
    Topology,
    has_logits,
    warn_if_no_probabilities,
    warn_if_probabilities,
)
from tflayers.layers.losses.blank import LossWithBlank, labels_in_range
from tflayers.lazy import tf
from tflayers.options import Offset, Options, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim

DEFAULT_CTC_BEAM = 8


class CtcOpts(Options):
    ctc_merge_repeated: bool = option("Whether a path's repeated labels merge.", default=True)
    preprocess_collapse_repeated: bool = option("The same as `target_collapse_repeated`.", default=False)
    ignore_longer_outputs_than_inputs: bool = option("No effect: they never stop the run.", default=True)
    logits_normalize: bool = option("If False, the scores count as they are, without a softmax.", default=True)
    grad_wrt_softmax_in: bool | None = option(
        "Without `logits_normalize`, True adds exp of the scores to their gradient, as a softmax would.", default=None
    )


class _Paths(NamedTuple):
    """One batch of the loss."""

    losses: tf.Tensor  # of each sequence
    feasible: tf.Tensor
    logits: tf.Tensor
    frames: tf.Tensor
    labels: tf.Tensor
    keep: tf.Tensor  # which of the labels are real


def frames_and_labels(
    ctx: BuildContext, x: Value, target: Value, blank: int | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """The scores [B, T, C] and their lengths, and the labels [B, L] and theirs. T and L are at least 1."""
    feature, classes = feature_of(x.data)
    x = ctx.layout.masked(ctx.layout.batched(ctx.layout.padded(x))).starting_with(batch_dim).ending_in(feature)
    labels, counts = labels_in_range(ctx, target, classes, blank), ctx.lengths(*without(target.dims, batch_dim))
    return nonempty(x.tensor, 1), ctx.lengths(x.dims[1]), nonempty(labels, 1), counts


class Ctc(LossWithBlank, name="ctc"):
    """Connectionist temporal classification. The reported error is the label error rate.

    If a target is too long for its frames, it adds 0 to the loss and the gradient. Such targets are counted and
    reported.
    """

    unsupported = ("auto_clip_target_len",)
    blank_name = "CTC's blank"

    beam_width: PositiveInt = option("The beam size for computing the reported error. 1 is greedy decoding.", default=1)
    output_in_log_space: bool = option(
        "True if the layer gives logits or log-probabilities, and not probabilities.", default=False
    )
    target_collapse_repeated: bool = option("Merges the target's repeated labels first.", default=False)
    ctc_opts: CtcOpts | None = option(
        "`ctc_merge_repeated`, `preprocess_collapse_repeated`, `logits_normalize` and others.",
        default=None,
    )
    use_viterbi: bool = option("Scores only the best path, instead of the sum over all.", default=False)
    use_native: bool = option("No effect: the compiler chooses the ops.", default=False)

    @property
    def topology(self) -> Topology:
        opts = self.ctc_opts or CtcOpts()
        collapses = self.target_collapse_repeated or opts.preprocess_collapse_repeated
        return Topology(
            self.blank_index, opts.ctc_merge_repeated, collapses, self.output_in_log_space, opts.logits_normalize
        )

    @property
    def counts_label_errors(self) -> bool:
        return self.topology.merges_repeats and not self.topology.collapses_target

    def labels_layer(self, is_logits: bool) -> CtcLabels | None:
        if not self.topology.merges_repeats:
            return None
        return CtcLabels(in_log_space=is_logits or self.output_in_log_space, blank_index=self.blank_index)

    def reads_logits(self, activation: str | None) -> bool:
        return has_logits(activation, said_log_space=self.output_in_log_space)

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        need_float32(output)
        if len(output.dims) != 3 or batch_dim not in output.dims:
            raise Error(f"the output {output} must be [batch, time, classes]. Merge its other axes with merge_dims.")
        self.check_classes(output, target)
        if self.ctc_opts and self.ctc_opts.logits_normalize and self.ctc_opts.grad_wrt_softmax_in is False:
            raise Error("'grad_wrt_softmax_in': False would skip the softmax's gradient. Set 'logits_normalize' False.")
        if self.beam_width > 1 and not self.topology.merges_repeats:
            raise Error("a 'beam_width' above 1 needs 'ctc_merge_repeated'. Set it to 1.")
        if self.output_in_log_space:
            warn_if_probabilities(ctx, activation, "output_in_log_space")
        else:
            warn_if_no_probabilities(ctx, activation, "ctc")
        return []

    def paths(self, ctx: BuildContext, x: Value, target: Value, *, is_logits: bool) -> _Paths:
        topology, blank = self.topology, self.blank_of(x.data)
        logits, frames, labels, counts = frames_and_labels(ctx, x, target, blank)
        logits = logits if is_logits or topology.in_log_space else safe_log(logits)
        keep = tf.sequence_mask(counts, tf.shape(labels)[1])
        if topology.collapses_target:
            wanted = tf.sparse.to_dense(as_sparse(labels, keep := keep & ~repeats(labels)))
            counts = tf.reduce_sum(tf.cast(keep, tf.int32), 1)
            labels, keep = wanted, tf.sequence_mask(counts, tf.shape(labels)[1])

        def over_frames(values: tf.Tensor) -> tf.Tensor:
            counted = tf.sequence_mask(tf.where(feasible, frames, 0), tf.shape(logits)[1])
            return tf.reduce_sum(tf.where(counted, values, 0.0), 1)

        if ctx.layout.target.uses("ctc_op") and ctx.layout.target.processor != "gpu" and not self.use_viterbi:
            losses, feasible = ctc_loss(logits, frames, labels, keep, blank, merge_repeated=topology.merges_repeats)
            if not topology.normalises:  # every path has each frame's normaliser once
                losses -= over_frames(tf.reduce_logsumexp(logits, -1))
        else:
            scores = tf.nn.log_softmax(logits) if topology.normalises else logits
            paths = Trellis(
                ctx.layout, "ctc" if topology.merges_repeats else "rna", scores, frames, labels, counts, blank
            )
            losses, feasible, _ = paths.best_path() if self.use_viterbi else paths.full_sum()
        if self.ctc_opts and self.ctc_opts.grad_wrt_softmax_in and not topology.normalises:
            mass = over_frames(tf.reduce_sum(tf.exp(logits), -1))
            losses += mass - tf.stop_gradient(mass)
        return _Paths(losses, feasible, logits, frames, labels, keep)

    def score(self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None) -> Score:
        x = prediction.value
        losses, feasible, logits, frames, labels, keep = self.paths(ctx, x, target, is_logits=prediction.is_logits)
        count = tf.reduce_sum(tf.cast(keep & feasible[:, None], tf.float32))  # the others would dilute the score
        if ctx.training:  # decoding would slow every step
            return Score(tf.reduce_sum(losses), count, infeasible=~feasible)
        merges = self.topology.merges_repeats
        found = ctc_decode(logits, frames, self.blank_of(x.data), merge_repeated=merges, beam_width=self.beam_width)
        errors = label_errors(found, as_sparse(labels, keep), unknown)
        return Score(tf.reduce_sum(losses), count, errors, ~feasible, tf.reduce_sum(tf.cast(keep, tf.float32)))


class CtcLossLayer(Builtin, name="ctc_loss"):
    """Computes each sequence's CTC loss from logits. It is 0 if the target is too long for the frames."""

    source_option = "logits"

    targets: LayerRef = option("The labels, as indices of the source's features.")
    blank_index: Offset = option("The blank's index among the features.", default=-1)
    logits: str | None = option("Another name for `from`.", default=None, recorded=False)
    logits_normalized: bool = option("Takes the source as log-probabilities, without a softmax.", default=False)
    max_approx: bool = option("Scores only the best path, instead of the sum over all.", default=False)
    label_loop: bool = option("If False, each label takes exactly one frame.", default=True)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        need_int(targets := ctx.input(self.targets), "targets")
        if len(x.shape) != 2 or len(targets.shape) != 1:
            raise Error(f"the source {x} must be [batch, time, classes], and the targets {targets} [batch, labels]")
        for warning in Ctc(blank_index=self.blank_index).check_labels(x, targets, ()):
            ctx.warn(warning)
        return Data(x.name, [batch_dim])

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        opts = {"ctc_merge_repeated": self.label_loop, "logits_normalize": not self.logits_normalized}
        loss = Ctc(blank_index=self.blank_index, use_viterbi=self.max_approx, ctc_opts=CtcOpts(**opts))
        return loss.paths(ctx, x, ctx.input(self.targets), is_logits=True).losses


class CtcLabels(DecodedLabels):
    """The best labels of a prefix beam search, or of the best path."""

    input_format = "logical"

    in_log_space: bool = option("Whether the source holds logits, and not probabilities.")
    blank_index: Offset = option("That of the loss.")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        feature, classes = feature_of(x)
        labels = feature - 1 if self.blank_index in (-1, classes - 1) else feature
        return Data(x.name, [batch_dim, ctx.new_dim(None, "labels")], sparse_dim=labels)

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        feature, classes = feature_of(x.data)
        x, blank = x.starting_with(batch_dim).ending_in(feature), self.blank_index % classes
        if self.greedy:
            labels, counts = best_path(nonempty(x.tensor, 1), ctx.lengths(x.dims[1]), blank)
            ctx.set_lengths(ctx.out.dims[1], counts)
            return labels[:, : ctx.layout.width(ctx.out.dims[1])]
        if ctx.layout.target.converted:
            raise Error(
                f"{ctx.layout.target.name} has no op for CTC's beam search. Add --greedy, or use --format frozen."
            )
        logits = nonempty(x.tensor if self.in_log_space else safe_log(x.tensor), 1)
        found = ctc_decode(logits, ctx.lengths(x.dims[1]), blank, merge_repeated=True, beam_width=DEFAULT_CTC_BEAM)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(found.values), found.indices[:, 0], ctx.layout.batch_size)
        ctx.set_lengths(ctx.out.dims[1], counts)
        return tf.ensure_shape(tf.sparse.to_dense(found), [None, None])[:, : ctx.layout.width(ctx.out.dims[1])]
