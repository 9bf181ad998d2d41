"""The transducer (RNN-T) as a loss, and as a layer that gives that loss's values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Annotated, ClassVar, NamedTuple, TypeAlias

from tflayers.errors import Error, in_option
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_int, own_axis
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef, idle_if
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value, sizes, without
from tflayers.layers.kernels.label_errors import label_axis
from tflayers.layers.kernels.transducer import (
    Cells,
    Lattice,
    all_cells,
    arc_scores,
    band,
    lattice_loss,
    simple_arc_scores,
    with_delay_penalty,
)
from tflayers.layers.losses.base import DecodedLabels, Loss
from tflayers.layers.losses.blank import LossWithBlank
from tflayers.lazy import tf
from tflayers.options import Count, Limit, NonNegative, PositiveInt, Rate, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import Axes
from tflayers.tensor.data import row_order
from tflayers.tensor.dim import evaluate, leaves, plain

BandSize: TypeAlias = Annotated[int, Limit("a whole number from 2", lambda n: 2 <= n <= 2**30)]

_FIRST_PRUNED_SCALE = 0.1  # of the warm-up


class LatticeAxes(NamedTuple):
    time: Dim
    position: Dim


class SequenceLosses(NamedTuple):
    losses: tf.Tensor
    feasible: tf.Tensor
    labels: tf.Tensor  # how many each sequence has, or 0 if it is infeasible


class TransducerLoss(LossWithBlank, name="transducer"):
    """The [transducer's](transducers.md) loss (RNN-T). Its layer gives logits over time, label position and classes.

    There is one more position than the target has labels. If no path spells a target, it adds 0 to the loss and the
    gradient. Such targets are counted and reported. The reported error is the label error rate of greedy search.
    """

    blank_name = "the transducer's blank"

    one_label_per_frame: bool = option(
        "A label moves on to the next frame, as the blank does. A target then needs a frame for each label.",
        default=False,
    )
    max_labels_per_frame: PositiveInt = option(
        "A search moves on to the next frame after so many labels. Training has no such limit.", default=10
    )
    blank_penalty: NonNegative = option(
        "A search subtracts this from the blank's logit. It helps a model that leaves out words.", default=0.0
    )
    delay_penalty: NonNegative = option(
        "What a label costs for each frame that it comes later. Streaming models use about 0.005.", default=0.0
    )
    delay_warmup_steps: Count = option(
        "Training has no `delay_penalty` during these first steps. With 0 it has it at once, as suits a trained model.",
        default=2000,
    )
    position_axis: Axes | None = option(
        "The axis of the label positions. By default the one whose lengths follow from the target's, or else the one "
        "that is not time.",
        default=None,
    )
    prune_range: BandSize | None = option(
        "Runs the joiner on only so many positions in each frame, such as 5. See [pruning](transducers.md#pruning).",
        default=None,
    )
    simple_encoder: LayerRef | None = option("For pruning: a layer with logits for each frame.", default=None)
    simple_predictor: LayerRef | None = option("For pruning: a layer with logits for each position.", default=None)
    simple_scale: NonNegative = option("The weight of the simple loss, on the sum of those two.", default=0.5)
    simple_smoothing: Rate = option("The share of `simple_predictor` alone in the simple loss's scores.", default=0.25)
    prune_warmup_steps: Count = option(
        "During these training steps, the weight of the pruned loss rises from 0.1 to 1, and that of the simple loss "
        "goes from 1 to `simple_scale`.",
        default=2000,
    )

    def idle_options(self) -> Mapping[str, str]:
        names = "simple_encoder", "simple_predictor", "simple_scale", "simple_smoothing", "prune_warmup_steps"
        idle = idle_if(self.one_label_per_frame, "with 'one_label_per_frame'", "max_labels_per_frame")
        idle |= idle_if(not self.delay_penalty, "without 'delay_penalty'", "delay_warmup_steps")
        return {**super().idle_options(), **idle, **idle_if(not self.prune_range, "without 'prune_range'", *names)}

    def recorded_options(self, output: Data) -> dict[str, object]:
        return super().recorded_options(output) | {"one_label_per_frame": self.one_label_per_frame}

    @property
    def counts_label_errors(self) -> bool:
        return True

    def reads_logits(self, activation: str | None) -> bool:
        return activation in ("softmax", "log_softmax")

    def infer(self, ctx: InferContext, output: Data, target: Data, activation: str | None) -> list[tuple[Dim, Dim]]:
        self.check_lattice(ctx, output, target)
        self.check_classes(output, target)
        return []

    def axes_of(self, output: Data, target: Data) -> LatticeAxes:
        axes = without(output.dims, batch_dim, feature_of(output)[0])
        if len(axes) != 2 or batch_dim not in output.dims:
            raise Error(
                f"the logits {output} must be [batch, time, label position, classes]. Join the encoder and the "
                "predictor in a combine layer with 'allow_broadcast_all_sources', or use the class 'transducer'."
            )
        labels = label_axis(target, "target", "Declare it sparse.")

        def likeness(dim: Dim) -> tuple[bool, ...]:
            return plain(dim) == plain(labels + 1), leaves(dim) == leaves(labels), dim != output.time_dim

        with in_option("position_axis"):
            position = max(axes, key=likeness) if self.position_axis is None else own_axis(output, self.position_axis)
            if position not in axes:
                raise Error(f"it names the classes of {output}. Name the axis of the label positions.")
        return LatticeAxes(without(axes, position)[0], position)

    def check_lattice(self, ctx: InferContext, output: Data, target: Data) -> None:
        need_float32(output)
        time, position = self.axes_of(output, target)
        self.blank_of(output)
        (labels,) = without(target.dims, batch_dim)
        if leaves(position) == leaves(labels):
            trials = (dict.fromkeys(leaves(labels), length) for length in (1, 7, 24))
            if all(evaluate(position, known) != evaluate(labels, known) + 1 for known in trials):
                raise Error(
                    f"the logits {output} need one more position than the target {target} has labels, but have "
                    f"{position}. Put one frame before the predictor's input, with prefix_in_time or rf.pad."
                )
        if not self.prune_range:
            return
        for name, dim in (("simple_encoder", time), ("simple_predictor", position)):
            if (ref := getattr(self, name)) is None:
                raise Error(
                    f"option 'prune_range' needs {name!r} too: a linear layer after the {name.partition('_')[2]}, "
                    f"with {output.dim} outputs. The class 'transducer' has both."
                )
            with in_option(name):
                need_float32(x := ctx.input(ref))
                if set(map(plain, without(x.dims, x.feature_dim))) != {batch_dim, plain(dim)} or x.dim != output.dim:
                    raise Error(
                        f"{x.name!r} {x} must have the axis {dim} and the {output.dim} classes of the logits. Use a "
                        f"linear layer with that 'n_out' after the {name.partition('_')[2]}."
                    )

    def losses(
        self, ctx: BuildContext, logits: Data, logits_at: Callable[[Cells], tf.Tensor], target: Value
    ) -> SequenceLosses:
        """`logits_at` gives the logits of any list of cells, as [cells, classes]."""
        lattice, feasible = self._lattice(ctx, self.axes_of(logits, target.data), target)
        following = tf.cast(tf.pad(self.checked_labels(ctx, logits, target), [[0, 0], [0, 1]]), tf.int64)
        classes = tf.stack([tf.zeros_like(following) + self.blank_of(logits), following], -1)

        def summed(cells: Cells, scores_of: Callable[[tf.Tensor], tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            arcs = scores_of(tf.gather_nd(classes, tf.stack([cells.sequence, cells.position], 1)))
            if self.delay_penalty:
                arcs = with_delay_penalty(lattice, cells, arcs, self._current_delay_penalty(ctx))
            return lattice_loss(lattice, cells, arcs)

        def joined(cells: Cells) -> tf.Tensor:
            return summed(cells, functools.partial(arc_scores, logits_at(cells)))[0]

        cells = all_cells(lattice)
        if not (self.prune_range and self.simple_encoder and self.simple_predictor):
            return SequenceLosses(joined(cells), feasible, lattice.labels)
        encoder, predictor = (_padded(ctx, ctx.input(ref)) for ref in (self.simple_encoder, self.simple_predictor))
        simple, shares = summed(
            cells, lambda own: simple_arc_scores(encoder, predictor, cells, own, self.simple_smoothing)
        )
        pruned = joined(band(lattice, cells, shares, self.prune_range))
        # At first the band is a poor guess, so the simple loss leads.
        to_go = 0.0
        if ctx.training and self.prune_warmup_steps:
            to_go = tf.maximum(1 - tf.cast(ctx.trace.seed[1], tf.float32) / self.prune_warmup_steps, 0)
        pruned_scale, simple_scale = self.scales(to_go)
        return SequenceLosses(pruned_scale * pruned + simple_scale * simple, feasible, lattice.labels)

    def _current_delay_penalty(self, ctx: BuildContext) -> float | tf.Tensor:
        """A model that cannot hear yet would learn to give all labels in the first frames, and never recover."""
        if not ctx.training:
            return self.delay_penalty
        return tf.cast(ctx.trace.seed[1] >= self.delay_warmup_steps, tf.float32) * self.delay_penalty

    def scales(self, to_go: float) -> tuple[float, float]:
        """The weights of the pruned and the simple loss, with that share of the warm-up still to go."""
        return 1 + to_go * (_FIRST_PRUNED_SCALE - 1), self.simple_scale + to_go * (1 - self.simple_scale)

    def _lattice(self, ctx: BuildContext, axes: LatticeAxes, target: Value) -> tuple[Lattice, tf.Tensor]:
        """Also whether each sequence has a path. One without has no cells."""
        frames, positions, labels = map(ctx.lengths, (*axes, *without(target.dims, batch_dim)))
        fits = tf.equal(positions, labels + 1)
        ctx.require(
            fits,
            "the logits have ",
            positions,
            f" positions on {axes.position}, but need one more than the ",
            labels,
            " labels of the target. Check the data, and the loss's option 'position_axis'.",
        )
        feasible = fits & (frames >= (labels if self.one_label_per_frame else tf.minimum(labels, 1)))
        frames, labels = (tf.cast(tf.where(feasible, count, 0), tf.int64) for count in (frames, labels))
        return Lattice(frames, labels, self.one_label_per_frame), feasible


def _padded(ctx: BuildContext, x: Value) -> tf.Tensor:
    # Also where the padding holds zeros already: the mask stops the NaN gradients of ops such as log.
    x = ctx.layout.masked(replace(ctx.layout.padded(x), fill=None))
    return x.starting_with(batch_dim).ending_in(feature_of(x.data)[0]).tensor


def at_cells(layout: SequenceLayout, x: Value, axes: LatticeAxes, cells: Cells) -> tf.Tensor:
    """A value with one or both of `axes`, at each cell. Its other axes follow in their `row_order`."""
    places = {dim: place for dim, place in zip(axes, cells[1:], strict=True) if dim in x.dims}
    x = x.arranged([batch_dim, *places, *without(row_order(x.data), batch_dim, *places)])
    shape = sizes(x.tensor)
    first, *second = places.items()
    index = tf.gather(tf.cast(layout.frames(first[0], x.packed).starts, tf.int64), cells.sequence) + first[1]
    rows = shape[0] * shape[1]
    for _, place in second:
        index, rows = index * tf.cast(shape[2], tf.int64) + place, rows * shape[2]
    return tf.gather(tf.reshape(x.tensor, [rows, *shape[1 + len(places) :]]), index)


class TransducerLossLayer(Builtin, name="transducer_loss"):
    """Computes each sequence's transducer loss from logits. It is 0 if no path spells the target."""

    input_format = "own"

    targets: LayerRef = option("The labels, as indices of the source's features.")
    opts: TransducerLoss | None = option("The options of the loss `transducer`.", default=None, recorded=False)

    @property
    def loss(self) -> TransducerLoss:
        return self.opts or TransducerLoss()

    def further_refs(self) -> Collection[LayerRef]:
        return self.loss.refs

    def infer(self, ctx: InferContext, x: Data) -> Data:
        for name, field in Loss.fields.items():
            if getattr(self.loss, name) != field.default:
                raise Error(f"option 'opts': {name!r} is for a loss that is trained on. Move it to 'loss_opts'.")
        need_int(targets := ctx.input(self.targets), "targets")
        self.loss.check_lattice(ctx, x, targets)
        for warning in self.loss.check_labels(x, targets, ()):
            ctx.warn(warning)
        return Data(x.name, [batch_dim])

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        target = ctx.input(self.targets)
        logits_at = functools.partial(at_cells, ctx.layout, x, self.loss.axes_of(x.data, target.data))
        return self.loss.losses(ctx, x.data, logits_at, target).losses


class TransducerLabels(DecodedLabels):
    """The labels of greedy search. The runtime builds it from the predictor's and the joiner's nodes."""

    details: ClassVar = {"label_frames": "int32", "label_probabilities": "float32"}  # its sub-outputs

    def is_self_contained(self) -> bool:
        return False

    def reach(self, ctx: ReachContext, *sources: Data) -> Reach:
        return Reach.everything("these are the labels of a whole sequence. Stream with its search instead.")
