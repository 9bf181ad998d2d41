"""What a published network may hold but tflayers cannot run. It is inferred, and refused only when it must run."""

from __future__ import annotations

from typing import Any

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin
from tflayers.layers.core.value import Value
from tflayers.layers.losses import Prediction, Score
from tflayers.layers.losses.base import Loss
from tflayers.options import option
from tflayers.tensor import Data, Dim

UNRUNNABLE_LOSSES = ("fast_bw", "sprint", "via_layer", "search_score", "expected_loss", "bleu")


class Unrunnable(Builtin):
    """What the compiler puts after a layer that needs a search pass during training."""

    what: str = option("What cannot run.")

    def build(self, ctx: BuildContext, x: Value) -> Value:
        raise Error(f"{self.what} is not supported, so the layer cannot run. Remove it, or the losses that need it.")


class FastBaumWelchLayer(Builtin, name="fast_bw"):
    """RETURNN's soft alignment by the external program RASR. A network with it can be checked, but it cannot run."""

    align_target: Any = option("Not read.", default=None)
    sprint_opts: Any = option("Not read.", default=None)
    tdp_scale: Any = option("Not read.", default=None)

    def build(self, ctx: BuildContext, x: Value) -> Value:
        raise Error("the class 'fast_bw' needs the external RASR program, and is not supported. Use the loss 'ctc'.")


class UnrunnableLoss(Loss):
    class_name = "unsupported"
    needs_target = False

    reason: str = option("Why it cannot run.")

    def infer(self, ctx: InferContext, output: Data, target: object, activation: str | None) -> list[tuple[Dim, Dim]]:
        return []

    def score(self, ctx: BuildContext, prediction: Prediction, target: object, unknown: int | None) -> Score:
        raise Error(f"{ctx.place}: {self.reason}")
