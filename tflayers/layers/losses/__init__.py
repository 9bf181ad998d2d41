"""The losses that a layer's `loss` option names. Each is summed over real frames and sequences."""

from tflayers.layers.losses import ctc, frame_wise, hypotheses, transducer, via_layer  # noqa: F401
from tflayers.layers.losses.base import LOSSES, Loss, Prediction, Score

__all__ = ["LOSSES", "Loss", "Prediction", "Score"]
