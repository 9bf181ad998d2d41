"""What takes the place of a `choice` that does not search, and so gives its target's labels."""

from __future__ import annotations

import math

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Identity
from tflayers.layers.core.value import Value
from tflayers.layers.search import SCORE, label_template, log_probs_of
from tflayers.lazy import tf
from tflayers.options import option
from tflayers.tensor import Data, batch_dim


class TargetLabel(Identity):
    """Its source is the target's current label."""


class TargetLabels(Identity):
    """The same for a choice with several sources. The first label comes twice: for the output and for `out_0`."""

    takes = "each"

    def infer(self, ctx: InferContext, *labels: Data) -> Data:
        for number, x in enumerate(labels[1:]):
            ctx.sub_output(f"out_{number}", x)
        return labels[0]

    def build(self, ctx: BuildContext, *labels: Value) -> Value:
        ctx.sub_values.update({f"out_{number}": x for number, x in enumerate(labels[1:])})
        return labels[0]


class ScoredTarget(Builtin):
    """The same where another choice searches. Its sources are the labels, and then the choice's own sources."""

    takes = "each"

    input_type: str = option("The choice's.")

    def infer(self, ctx: InferContext, *sources: Data) -> Data:
        count = len(sources) // 2
        for number, (label, x) in enumerate(zip(sources[:count], sources[count:], strict=True)):
            label_template(x, label.dim)
            if not label.sparse or label.shape:
                raise Error(f"the target {label.name!r} {label} must be one class index in each step")
            ctx.sub_output(f"out_{number}", label)
        ctx.sub_output(SCORE, Data(ctx.path, [batch_dim]))
        return sources[0]

    def build(self, ctx: BuildContext, *sources: Value) -> Value:
        count, scores = len(sources) // 2, []
        for number, (label, x) in enumerate(zip(sources[:count], sources[count:], strict=True)):
            log_probs, index = log_probs_of(ctx.layout, x, self.input_type), ctx.class_indices(label)
            is_label = tf.equal(tf.range(tf.shape(log_probs)[1]), index[:, None])
            scores.append(tf.reduce_max(tf.where(is_label, log_probs, -math.inf), 1))
            ctx.sub_values[f"out_{number}"] = label
        ctx.sub_values[SCORE] = ctx.value(tf.add_n(scores), [batch_dim])
        return sources[0]
