"""The CTC loss: its options, its checks and its error rate."""

from __future__ import annotations

from tflayers.errors import Error
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.ctc import as_sparse, best_path, ctc_decode, ctc_loss, repeats
from tflayers.layers.losses.base import (
    Loss,
    Prediction,
    Score,
    has_logits,
    warn_if_no_probabilities,
    warn_if_probabilities,
)
from tflayers.lazy import tf
from tflayers.options import Options, PositiveInt, option
from tflayers.tensor import Data, Dim, batch_dim

DEFAULT_CTC_BEAM = 8


class CtcOpts(Options):
    ctc_merge_repeated: bool = option("Whether a path's repeated labels merge.", default=True)
    preprocess_collapse_repeated: bool = option("The same as `target_collapse_repeated`.", default=False)
    ignore_longer_outputs_than_inputs: bool = option("No effect: they never stop the run.", default=True)
    logits_normalize: bool = option("If False, the scores count as they are, without a softmax.", default=True)


class Ctc(Loss, name="ctc"):
    """Connectionist temporal classification. The blank is one more, last class. The error is the label error rate.

    A target that cannot fit its frames is counted and reported, and adds 0 to the loss and the gradient.
    """

    extra_classes = 1
    unsupported = ("auto_clip_target_len", "use_viterbi")

    beam_width: PositiveInt = option("The beam for the reported error. 1 is the best path.", default=1)
    output_in_log_space: bool = option("Whether the layer gives logits or log-probabilities.", default=False)
    target_collapse_repeated: bool = option("Merges the target's repeated labels first.", default=False)
    ctc_opts: CtcOpts | None = option(
        "`ctc_merge_repeated`, `preprocess_collapse_repeated`, `logits_normalize` and others.",
        default=None,
    )
    use_native: bool = option("No effect: there is one implementation.", default=False)

    @property
    def merges_repeats(self) -> bool:
        return self.ctc_opts is None or self.ctc_opts.ctc_merge_repeated

    def reads_logits(self, activation: str | None) -> bool:
        return has_logits(activation, said_log_space=self.output_in_log_space)

    def check(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        need_float32(output)
        if not target.sparse or len(target.dims) != 2 or batch_dim not in target.dims:
            raise Error(f"the target {target.name!r} {target} must be a sequence of class indices. Declare it sparse.")
        if len(output.dims) != 3 or batch_dim not in output.dims:
            raise Error(f"the output {output} must be [batch, time, classes]. Merge its other axes with merge_dims.")
        if target.dim is None:
            raise Error(f"the number of classes of {target.name!r} is unknown. Give it with set_sparse_dim.")
        if feature_of(output)[1] not in (target.dim + 1, max(target.dim, 2)):
            raise Error(
                f"the output has {output.dim} classes, but needs the target's {target.dim} and a blank. Remove n_out."
            )
        if self.beam_width > 1 and not self.merges_repeats:
            raise Error("a 'beam_width' above 1 needs 'ctc_merge_repeated'. Set it to 1.")
        if self.output_in_log_space:
            warn_if_probabilities(ctx, activation, "output_in_log_space")
        else:
            warn_if_no_probabilities(ctx, activation, "ctc")
        return []

    def build(self, ctx: BuildContext, prediction: Prediction, target: Value) -> Score:
        opts = self.ctc_opts or CtcOpts()
        x = ctx.layout.padded(prediction.value)
        feature, classes = feature_of(x.data)
        x = ctx.layout.masked(x).starting_with(batch_dim).ending_in(feature)
        logits = nonempty(x.tensor if prediction.is_logits or self.output_in_log_space else safe_log(x.tensor), 1)
        target = ctx.layout.padded(target).starting_with(batch_dim)
        labels = ctx.class_indices(target)
        if target.data.dim == classes:  # the target's own classes include the blank
            ctx.require_none(target.like(labels >= classes - 1), f"the target holds the blank, class {classes - 1}")
            labels = tf.minimum(labels, classes - 2)
        labels, frames = nonempty(labels, 1), ctx.lengths(x.dims[1])
        keep = tf.sequence_mask(ctx.lengths(target.dims[1]), tf.shape(labels)[1])
        if self.target_collapse_repeated or opts.preprocess_collapse_repeated:
            wanted = tf.sparse.to_dense(as_sparse(labels, keep := keep & ~repeats(labels)))
            labels, keep = wanted, tf.sequence_mask(tf.reduce_sum(tf.cast(keep, tf.int32), 1), tf.shape(labels)[1])
        losses, feasible = ctc_loss(logits, frames, labels, keep, merge_repeated=opts.ctc_merge_repeated)
        if not opts.logits_normalize:  # every path has each frame's normaliser once
            counted = tf.sequence_mask(tf.where(feasible, frames, 0), tf.shape(logits)[1])
            losses -= tf.reduce_sum(tf.where(counted, tf.reduce_logsumexp(logits, -1), 0.0), 1)
        count = tf.reduce_sum(tf.cast(keep & feasible[:, None], tf.float32))  # the others would dilute the score
        if ctx.training:  # decoding would slow every step
            return Score(tf.reduce_sum(losses), count, infeasible=~feasible)
        found = ctc_decode(logits, frames, merge_repeated=opts.ctc_merge_repeated, beam_width=self.beam_width)
        errors = tf.reduce_sum(tf.edit_distance(found, as_sparse(labels, keep), normalize=False))
        return Score(tf.reduce_sum(losses), count, errors, ~feasible, tf.reduce_sum(tf.cast(keep, tf.float32)))


class CtcLabels(Builtin):
    """The sub-layer `labels` of a layer with the loss "ctc": the best labels of a prefix beam search."""

    input_format = "logical"

    in_log_space: bool = option("Whether the source holds logits, and not probabilities.")
    greedy: bool = option(
        "Takes the labels of the best path instead, which needs no op of TensorFlow's.", default=False
    )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return Data(x.name, [batch_dim, ctx.new_dim(None, "labels")], sparse_dim=feature_of(x)[0] - 1)

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        x = x.starting_with(batch_dim).ending_in(feature_of(x.data)[0])
        if self.greedy:
            labels, counts = best_path(nonempty(x.tensor, 1), ctx.lengths(x.dims[1]))
            ctx.set_lengths(ctx.out.dims[1], counts)
            return labels[:, : ctx.layout.width(ctx.out.dims[1])]
        if ctx.layout.target.converted:
            raise Error(
                f"{ctx.layout.target.name} has no op for CTC's beam search. Add --greedy, or use --format frozen."
            )
        logits = nonempty(x.tensor if self.in_log_space else safe_log(x.tensor), 1)
        found = ctc_decode(logits, ctx.lengths(x.dims[1]), merge_repeated=True, beam_width=DEFAULT_CTC_BEAM)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(found.values), found.indices[:, 0], ctx.layout.batch_size)
        ctx.set_lengths(ctx.out.dims[1], counts)
        return tf.ensure_shape(tf.sparse.to_dense(found), [None, None])[:, : ctx.layout.width(ctx.out.dims[1])]
