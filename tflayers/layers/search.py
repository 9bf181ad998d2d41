"""The layers of beam search."""

from __future__ import annotations

from typing import Literal

from tflayers.errors import Error
from tflayers.layers.core.activations import safe_log
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.options import PositiveInt, option
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import dynamic_dims


class ChoiceLayer(Builtin, name="choice"):
    """Chooses a loop's next label. In search it keeps the best hypotheses; otherwise it gives the target's label."""

    unsupported = ("scheduled_sampling",)

    beam_size: PositiveInt = option("The hypotheses kept for each sequence.")
    input_type: Literal["prob", "log_prob", "logits", "regression"] = option(
        'What the source holds. With "regression" there is no search: the source is fed back as it is.', default="prob"
    )
    length_normalization: bool = option("Ranks hypotheses by their score for each step.", default=True)
    prob_scale: float = option("Multiplies each step's log-probabilities.", default=1.0)
    search: bool | None = option("If False, it gives the target's label in search too.", default=None)
    cheating: bool | Literal["exclusive"] | None = option(
        "Accepted outside search, which never sees the target.", default=False
    )
    base_beam_score_scale: float = option("Multiplies a hypothesis's score so far.", default=1.0)
    random_sample_scale: float = option("Adds that much Gumbel noise: 1 samples the labels.", default=0.0)
    keep_beams: Literal[False] = option("Hypotheses are always pruned.", default=False)
    explicit_search_sources: None = option("Must be None.", default=None)
    custom_score_combine: None = option("Must be None. Combine scores in an `eval` layer.", default=None)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if not ctx.in_loop:
            raise Error(
                "a choice belongs in the unit of a rec layer. To pick each frame's best class, reduce by 'argmax'."
            )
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

    @property
    def prunes(self) -> bool:
        return self.input_type != "regression"

    def extended(self, ctx: BuildContext, so_far: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        """The score of each hypothesis with each label added."""
        if self.cheating:
            raise Error("the option 'cheating' is not supported in search, which never sees the target. Remove it.")
        to_log = {"prob": safe_log, "logits": tf.nn.log_softmax}.get(self.input_type, tf.identity)
        totals = self.base_beam_score_scale * so_far[:, None] + self.prob_scale * to_log(scores)
        if self.random_sample_scale:
            uniform = tf.random.stateless_uniform(tf.shape(scores), ctx.seed("sample"), minval=1e-20)
            totals -= self.random_sample_scale * tf.math.log(-tf.math.log(uniform))
        return totals

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class DecideLayer(Builtin, name="decide"):
    """Each sequence's best hypothesis. Outside search, a copy."""

    layout = "own"

    length_normalization: bool = option("Divides each score by the hypothesis's length first.", default=False)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        return x


class Best(DecideLayer):
    """A `decide` whose source has a beam. The runtime builds it."""

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return x.replacing({dim: ctx.new_dim(None, f"best{i or ''}") for i, dim in enumerate(dynamic_dims(x))})
