"""Layers that read what a beam search knows of each hypothesis."""

from __future__ import annotations

from tflayers.errors import Error
from tflayers.layers.core.build_context import Beam, BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, Identity
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.tensor import Data, batch_dim


def beam_of(ctx: BuildContext) -> Beam:
    assert ctx.trace.beam is not None  # the compiler has checked it
    return ctx.trace.beam


class BeamScoresLayer(Builtin, name="choice_get_beam_scores"):
    """Gives the score of each hypothesis of its source. Gradients flow through it into the search.

    After the loop, that is the [score that ranks it](loops.md#search). Inside the loop, it is the sum so far: with
    this step's label if the source depends on the `choice`, and otherwise without.
    """

    input_format = "own"
    reads_beam = ("inside", "after")

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return Data(x.name, [batch_dim])

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        return beam_of(ctx).scores


class SourceBeamsLayer(Builtin, name="choice_get_src_beams"):
    """Inside a loop that searches, gives the place that each hypothesis had in the beam before the `choice`."""

    input_format = "own"
    reads_beam = ("inside",)

    def infer(self, ctx: InferContext, x: Data) -> Data:
        return Data(x.name, [batch_dim], "int32")

    def build(self, ctx: BuildContext, x: Value) -> tf.Tensor:
        if (parents := beam_of(ctx).parents) is None:
            raise Error("its source must be this step's choice. For the step before, read this layer with 'prev:'.")
        return parents


class DecideKeepBeamLayer(Identity, name="decide_keep_beam"):
    """After a search, passes all hypotheses of its source on as they are."""

    def infer(self, ctx: InferContext, x: Data) -> Data:
        if ctx.in_loop or ctx.in_body:
            raise Error("it is not supported inside a loop, where each value follows its hypothesis. Use copy.")
        return x
