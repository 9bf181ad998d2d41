"""Ready-made decoders."""

from tflayers.frontend.decoder import transformer

__all__ = ["transformer"]
