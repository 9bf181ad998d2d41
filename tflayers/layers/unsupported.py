"""The losses of published networks that need RASR. They are inferred, and refused only when they must run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tflayers.errors import Error
from tflayers.layers.alignment import NEEDS_RASR
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.losses import Prediction, Score
from tflayers.layers.losses.base import Loss
from tflayers.options import option
from tflayers.tensor import Data, Dim


class UnrunnableLoss(Loss):
    class_name = "unsupported"
    needs_target = False

    reason: str = option("Why it cannot run.")

    def infer(self, ctx: InferContext, output: Data, target: object, activation: str | None) -> list[tuple[Dim, Dim]]:
        return []

    def score(self, ctx: BuildContext, prediction: Prediction, target: object, unknown: int | None) -> Score:
        raise Error(f"{ctx.place}: {self.reason}")


def unrunnable_loss(name: str, options: Mapping[str, Any]) -> UnrunnableLoss | None:
    if name == "sprint":
        return UnrunnableLoss(reason="the loss 'sprint' needs the external RASR program, and is not supported.")
    if name == "fast_bw" and options.get("align_target", "sprint") == "sprint":
        return UnrunnableLoss(reason=f"loss 'fast_bw': {NEEDS_RASR}")
    return None
