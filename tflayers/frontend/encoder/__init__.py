"""Ready-made encoders."""

from tflayers.frontend.encoder import conformer, transformer

__all__ = ["conformer", "transformer"]
