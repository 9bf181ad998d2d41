"""Ready-made encoders."""

from tflayers.frontend.encoder import conformer

__all__ = ["conformer"]
