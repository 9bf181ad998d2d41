"""Aligns labels to frames: softly by the sum over all paths, or by the best one. And the losses that train on that."""

from __future__ import annotations

import math
from typing import Any, Literal

from tflayers.errors import Error
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef, idle_if
from tflayers.layers.core.value import Value, without
from tflayers.layers.edit_distance import TargetRef
from tflayers.layers.kernels.forward_backward import Automaton, FullSum, Trellis
from tflayers.layers.kernels.label_errors import label_axis
from tflayers.layers.losses.base import Loss, Prediction, Score, has_logits, warn_if_no_probabilities
from tflayers.layers.losses.ctc import frames_and_labels
from tflayers.lazy import tf
from tflayers.options import Offset, Options, Positive, Rate, option
from tflayers.tensor import Data, Dim, batch_dim

InputType = Literal["log_prob", "prob", "logits"]
NEEDS_RASR = (
    "the automata of 'sprint' need the external RASR program, and are not supported. "
    "Set 'align_target' to 'ctc', 'rna' or 'hmm'."
)


def _time_axis(x: Data, target: Data, automaton: Automaton, blank: int, *, blank_included: bool | None = None) -> Dim:
    """Refuses what does not fit. With None, the blank may be one of the target's classes or a further one."""
    need_float32(x)
    label_axis(target, "target", "Declare it sparse.")
    feature, classes = feature_of(x)
    if len(x.dims) != 3 or batch_dim not in x.dims:
        raise Error(
            f"the scores {x.name!r} {x} must be [batch, time, classes]. Merge their other axes with merge_dims."
        )
    extra = [0] if automaton == "hmm" or blank_included else [1] if blank_included is False else [1, 0]
    if target.dim is not None and classes - target.dim not in extra:
        fix = "" if not extra[0] else " and a blank"
        fix += ". If one of those is the blank, set 'blank_included'" * (
            blank_included is False and classes == target.dim
        )
        raise Error(f"the scores {x.name!r} have {classes} classes, but need the target's {target.dim}{fix}.")
    if automaton != "hmm" and not (-classes <= blank < classes and classes > 1):
        raise Error(f"option 'blank_idx' is {blank}, but the scores have {classes} classes")
    return without(x.dims, batch_dim, feature)[0]


def _trellis(
    ctx: BuildContext,
    x: Value,
    target: Value,
    automaton: Automaton,
    blank: int,
    input_type: InputType,
    *,
    scale: float = 1.0,
    min_prob: float = 0.0,
) -> Trellis:
    blank %= feature_of(x.data)[1]
    scores, frames, labels, counts = frames_and_labels(ctx, x, target, None if automaton == "hmm" else blank)
    scores = {"prob": safe_log, "logits": tf.nn.log_softmax}.get(input_type, tf.identity)(scores)
    scores = tf.maximum(scores, math.log(min_prob)) if min_prob else scores
    return Trellis(ctx.layout, automaton, scores * scale, frames, labels, counts, blank)


class BlankOpts(Options):
    blank_idx: Offset = option("The blank's index among the classes.", default=-1)
    label_loop: bool = option('If False, a label takes exactly one frame, as with "rna".', default=True)


class _FullSum(Options):
    unsupported = ("staircase_seq_len_source",)

    align_target: Automaton | Literal["sprint"] = option(
        'The [automaton](sequence-training.md#full-sum-training-and-alignments). With "sprint", which needs RASR, '
        "the network can be checked, but cannot run.",
        default="sprint",
    )
    ctc_opts: BlankOpts | None = option("`blank_idx` (by default -1) and `label_loop`.", default=None)
    am_scale: Positive = option("Multiplies the log-probabilities.", default=1.0)
    min_prob: Rate = option("Raises smaller probabilities to this one first.", default=0.0)
    tdp_scale: float = option("No effect: these automata have no transition scores.", default=1.0, recorded=False)
    sprint_opts: Any = option('For "sprint" only.', default=None)

    @property
    def _automaton(self) -> Automaton:
        if self.align_target == "sprint":
            raise Error(NEEDS_RASR)
        return "rna" if self.align_target == "ctc" and not self._blank.label_loop else self.align_target

    @property
    def _blank(self) -> BlankOpts:
        return self.ctc_opts or BlankOpts()

    def _check(self, x: Data, target: Data) -> None:
        if self.sprint_opts:
            raise Error("the option 'sprint_opts' needs the external RASR program, and is not supported. Remove it.")
        if self.align_target == "hmm" and self.ctc_opts:
            raise Error("the automaton 'hmm' has no blank. Remove 'ctc_opts'.")
        _time_axis(x, target, self._automaton, self._blank.blank_idx)

    def _full_sum(self, ctx: BuildContext, x: Value, target: Value, input_type: InputType) -> FullSum:
        given = self._automaton, self._blank.blank_idx, input_type
        return _trellis(ctx, x, target, *given, scale=self.am_scale, min_prob=self.min_prob).full_sum()


class FastBaumWelchLayer(_FullSum, Builtin, name="fast_bw"):
    """Computes the soft alignment: for each frame and class, its probability among the paths that spell the target.

    No gradient flows through it. The sub-layer `loss` is minus the logarithm of the paths' sum, and has a gradient.
    Both are 0 if the target does not fit the frames.
    """

    align_target_key: TargetRef | None = option('The labels: a data key, or `"layer:<name>"`.', default=None)
    input_type: InputType = option("What the source holds.", default="log_prob")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if self.align_target != "sprint":
            if self.align_target_key is None:
                raise Error("the option 'align_target_key' is missing. Give the labels' data key, such as 'classes'.")
            self._check(x, ctx.input(self.align_target_key))
        ctx.sub_output("loss", Data(x.name, [batch_dim]))
        return x

    def build(self, ctx: BuildContext, x: Value) -> Value:
        if self.align_target == "sprint" or self.align_target_key is None:
            raise Error(NEEDS_RASR)
        found = self._full_sum(ctx, x, ctx.input(self.align_target_key), self.input_type)
        time = without(x.dims, batch_dim, feature := feature_of(x.data)[0])[0]
        ctx.sub_values["loss"] = ctx.value(found.losses, [batch_dim])
        return ctx.value(found.occupancy[:, : ctx.layout.width(time)], [batch_dim, time, feature], fill=0)


class FastBaumWelch(_FullSum, Loss, name="fast_bw"):
    """Minus the logarithm of the sum over all paths that spell the target. The score is divided by the frames.

    A target that does not fit its frames adds 0, and is counted and reported.
    """

    @property
    def extra_classes(self) -> int:
        return int(self.align_target != "hmm" and self._blank.blank_idx == -1)

    def reads_logits(self, activation: str | None) -> bool:
        return has_logits(activation, said_log_space=False)

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        self._check(output, target)
        warn_if_no_probabilities(ctx, activation, "fast_bw")
        return []

    def score(self, ctx: BuildContext, prediction: Prediction, target: Value, unknown: int | None) -> Score:
        x, from_logits = prediction.value, "logits" if prediction.normalised else "log_prob"
        found = self._full_sum(ctx, x, target, from_logits if prediction.is_logits else "prob")  # type: ignore[arg-type]
        frames = ctx.lengths(without(x.dims, batch_dim, x.data.feature_dim)[0])
        count = tf.cast(tf.reduce_sum(tf.where(found.feasible, frames, 0)), tf.float32)
        return Score(tf.reduce_sum(found.losses), count, infeasible=~found.feasible)


class ForcedAlignLayer(Builtin, name="forced_align"):
    """Finds the best path that spells the target, and gives its class at each frame.

    The sub-layer `scores` is that path's log-probability. A target that does not fit its frames stops the run.
    """

    align_target: LayerRef = option('The labels, such as "data:classes".')
    topology: Automaton = option("The [automaton](sequence-training.md#full-sum-training-and-alignments).")
    input_type: InputType = option("What the source holds.")
    blank_idx: Offset = option("The blank's index among the source's classes.", default=-1)
    blank_included: bool = option("Whether the blank is one of the target's classes.", default=False)

    def idle_options(self) -> dict[str, str]:
        return idle_if(self.topology == "hmm", "with the topology 'hmm'", "blank_idx", "blank_included")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        target = ctx.input(self.align_target)
        time = _time_axis(x, target, self.topology, self.blank_idx, blank_included=self.blank_included)
        ctx.sub_output("scores", Data(x.name, [batch_dim]))
        return Data(x.name, [batch_dim, time], sparse_dim=x.feature_dim, time_dim=time)

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        target, time = ctx.input(self.align_target), ctx.out.dims[1]
        path = _trellis(ctx, x, target, self.topology, self.blank_idx, self.input_type).best_path()
        labels = ctx.lengths(without(target.dims, batch_dim)[0])
        ctx.require(path.feasible, "no path spells its ", labels, " labels in its ", ctx.lengths(time), " frames")
        ctx.sub_values["scores"] = ctx.value(-path.losses, [batch_dim])
        return path.classes[:, : ctx.layout.width(time)]
