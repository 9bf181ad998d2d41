"""`Loss`, the base of every loss, and the registry of loss names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from tflayers.datasets.text.spelling import Spelling
from tflayers.errors import Error, located, show
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Layer, LayerRef, is_builtin
from tflayers.layers.core.value import Value, without
from tflayers.layers.formula.random_ops import seeded_random_ops
from tflayers.layers.losses.sums import frame_count, total_of, with_unknown_wrong
from tflayers.lazy import tf
from tflayers.options import Options, option
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import dynamic_dims, outer_order, spell
from tflayers.users_code import run_users_code

LOSSES: dict[str, type[Loss]] = {}
VALUE = LayerRef(":value")  # the input that `Loss.value_layer` asks for


class Score(NamedTuple):
    """One loss on one batch. It holds tensors in a graph, and their NumPy values after a run."""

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
    spelling: Spelling | None = None  # of the target's labels, for a loss that `spells_words`


class Topology(NamedTuple):
    """How one class for each frame spells a sequence of labels. Search and alignment follow it."""

    blank: int  # a negative one counts from the end
    merges_repeats: bool
    collapses_target: bool  # whether the target's repeated labels are merged first
    in_log_space: bool  # whether the layer's own output holds logarithms
    normalises: bool  # whether the loss takes a softmax of them


class DecodedLabels(Builtin):
    """The sub-layer `labels` that a loss may add to its layer: the result of a search in the graph."""

    greedy: bool = option("Takes each frame's best class, which needs no op of TensorFlow's.", default=False)


class Loss(Options):
    """`class MyLoss(Loss, name="my")` registers a loss. Its fields are the entries of `loss_opts`.

    A subclass defines `build`, and may define `check`. The built-in losses define `score` and `infer` instead.
    """

    class_name: ClassVar[str] = ""

    needs_target: ClassVar[bool] = True
    """If False, `check` and `build` get None as the target."""

    frame_wise: ClassVar[bool] = True
    """Whether the target and the further inputs have the output's frames. If not, `build` scores whole sequences."""

    reads_weights: ClassVar[bool] = False  # whether it scores with `in_place_of` its layer
    has_blank: ClassVar[bool] = False
    scores_hypotheses: ClassVar[bool] = False  # whether its layer has a value for each hypothesis of a search

    scale: float = option("Multiplies the loss, as `loss_scale` does.", default=1.0)
    use_normalized_loss: bool = option(
        "Trains on the mean over the batch's frames instead of their sum.", default=False
    )
    count: LayerRef | None = option(
        "A layer whose sum replaces the number of frames as the divisor of the score and of `use_normalized_loss`.",
        default=None,
    )
    count_once: bool = option(
        "True if `count` holds one value for the whole batch, and not one for each sequence.", default=False
    )

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is None:
            return
        if name in LOSSES and is_builtin(LOSSES[name]):  # a user's may be defined again
            raise Error(f"the loss name {name!r} is taken by a built-in loss. Choose another.")
        cls.class_name, LOSSES[name] = name, cls

    def check(self, ctx: InferContext, output: Data, target: Any) -> None:
        """Raises an `Error` for templates that do not fit. Never uses TensorFlow."""

    def build(self, ctx: BuildContext, output: Value, target: Any) -> Any:
        """The loss of each sequence or frame: a tensor with the first axes of `output`. Or that and the errors.

        Each value, also `ctx.input(ref)`, has the batch first, time second, features last, and zeros in its padding.
        Whatever the result holds in the padding does not count.
        """
        raise Error(f"{type(self).__name__} must define build()")

    @property
    def refs(self) -> list[LayerRef]:
        """The further layers that its options name."""
        values = (value if isinstance(value, tuple | list) else [value] for value in vars(self).values())
        return list(dict.fromkeys(ref for items in values for ref in items if isinstance(ref, LayerRef)))

    @property
    def extra_classes(self) -> int:
        """What a layer without `n_out` has beyond the target's classes."""
        return 0

    @property
    def topology(self) -> Topology | None:
        """For a loss that sums over the alignments of its target."""
        return None

    @property
    def counts_label_errors(self) -> bool:
        """Whether its error is the edit distance to the target as it is stored, so that a search can count it too."""
        return False

    @property
    def spells_words(self) -> bool:
        """Whether it needs the target's vocabulary."""
        return False

    def value_layer(self) -> tuple[LayerRef | None, str, str] | None:
        """If it reads a sub-layer as `VALUE`: whose (None for its own layer's), its name, and what to do without it."""
        return None

    def labels_layer(self, is_logits: bool) -> DecodedLabels | None:
        return None

    def in_place_of(self, layer: Layer | None, sources: Sequence[Data]) -> Layer:
        """For a loss that `reads_weights`: the layer whose output it scores. That reads the target as "target"."""
        raise NotImplementedError

    def check_labels(self, output: Data, target: Data, names: Sequence[str]) -> list[str]:
        """As `check`, given the names of the target's classes as far as they are known. Returns warnings."""
        return []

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

    def counts_target(self, output: Data, target: Data) -> bool:
        """Whether a loss that needs no target still reads one that its layer names, to count its frames."""
        return False

    def reads_logits(self, activation: str | None) -> bool:
        """Whether it is given what comes before that last activation of its layer."""
        return False

    def infer(self, ctx: InferContext, output: Data, target: Any, activation: str | None) -> list[tuple[Dim, Dim]]:
        """Refuses what does not fit. Returns the pairs of dims whose lengths each batch must show to agree."""
        run_users_code("check()", lambda: self.check(ctx, output, target))
        others = [x for x in (target, *(x for ref, x in ctx.inputs.items() if ref != self.count)) if x is not None]
        return list(dict.fromkeys(pair for x in others for pair in self._frame_pairs(output, x)))

    def score(self, ctx: BuildContext, prediction: Prediction, target: Any, unknown: int | None) -> Score:
        """`unknown` is the target's label for what its vocabulary lacks."""
        x = prediction.value
        once = all(batch_dim not in one.dims for one in (x, target, *ctx.inputs.values()) if one is not None)
        output, target = (one and self._for_build(ctx, one, x.data) for one in (x, target))
        inputs = {ref: self._for_build(ctx, one, x.data) for ref, one in ctx.inputs.items()}
        with located(f"{ctx.place}: loss {self.class_name!r}"), seeded_random_ops(ctx):
            result = run_users_code("build()", lambda: self.build(replace(ctx, inputs=inputs), output, target))
            losses, errors = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
            losses, errors = self._fitted(ctx, losses, output), errors is not None and self._fitted(ctx, errors, output)
        if errors and target is not None and errors.dims == target.dims:
            errors = errors.like(with_unknown_wrong(errors.tensor, target.tensor, unknown))
        count = frame_count(ctx, [dim for dim in losses.dims if dim.is_dynamic()], once=once)
        if not errors:
            return Score(total_of(ctx, losses, once=once), count)
        totals = (total_of(ctx, one, once=once) for one in (losses, errors))
        return Score(next(totals), count, next(totals), error_count=frame_count(ctx, errors.dims, once=once))

    def _frame_pairs(self, output: Data, x: Data) -> list[tuple[Dim, Dim]]:
        """The dynamic dims that only `x` has, each after the output's dim that it stands for."""
        dims = without(dynamic_dims(x), *output.dims) if self.frame_wise else ()
        if dims and len(dims) != len(own := without(dynamic_dims(output), *x.dims)):
            raise Error(
                f"{x.name!r} {x} does not have the frames of the output {output}. "
                f"If it need not, give {type(self).__name__} the attribute frame_wise = False."
            )
        return list(zip(own, dims, strict=True)) if dims else []

    def _for_build(self, ctx: BuildContext, x: Value, output: Data) -> Value:
        x, order = ctx.layout.batched(ctx.layout.padded(x)), [batch_dim, *without(outer_order(x.data), batch_dim)]
        for own, dim in self._frame_pairs(output, x.data):
            x, order[order.index(dim)] = same_frames(ctx, x, dim, own, "input"), own
        # Also where the padding holds zeros already: the mask stops the NaN gradients of ops such as log.
        return ctx.layout.masked(replace(x, fill=None)).arranged(order)

    def _fitted(self, ctx: BuildContext, result: object, output: Value) -> Value:
        """A result of `build`, on the first axes of the output."""
        choices = [output.dims[: rank + 1] for rank in range(len(output.dims) if self.frame_wise else 1)]
        for dims in choices:
            if isinstance(result, tf.Tensor) and result.shape.is_compatible_with([dim.dimension for dim in dims]):
                return output.like(ctx.layout.reshaped(result, dims, False), dims)
        got = f"the shape {result.shape}" if isinstance(result, tf.Tensor) else show(result)
        raise Error(
            f"build() must return a tensor with the axes {' or '.join(map(spell, choices))}, not {got}. "
            "Leave the sum over the batch to tflayers."
        )


def same_frames(ctx: BuildContext, x: Value, dim: Dim, own: Dim, role: str, *, packed: bool = False) -> Value:
    """`x` with the output's dim `own` in place of `dim`. Each batch must show that their lengths agree."""
    fix = "A frame-wise loss needs them equal: check the data, and the strides and padding."
    ctx.require_same_lengths(own, dim, "the output", f"the {role} {x.data.name!r}", fix)
    return ctx.layout.remap(x, dim, own, packed=packed)


def has_logits(activation: str | None, *, said_log_space: bool) -> bool:
    """Where an option says that the layer gives logarithms, the loss takes its word, and skips no softmax."""
    return activation == "log_softmax" or (activation in ("softmax", "exp") and not said_log_space)


def warn_if_probabilities(ctx: InferContext, activation: str | None, option: str) -> None:
    if activation in ("softmax", "exp"):
        ctx.warn(f"the loss's option {option!r} has it read the result of {activation} as logarithms. Remove one.")


def warn_if_no_probabilities(ctx: InferContext, activation: str | None, loss: str) -> None:
    if activation == "identity":
        ctx.warn(f"the loss {loss!r} reads this layer as probabilities, but it has no activation. Use class 'softmax'.")
