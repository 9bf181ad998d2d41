"""Classes to derive an encoder from. They only say how it is called."""

from tflayers.frontend.nn.module import Module

__all__ = ["IEncoder", "ISeqDownsamplingEncoder", "ISeqFramewiseEncoder"]


class IEncoder(Module):
    """Called with a source, it gives features of its `out_dim`."""


class ISeqFramewiseEncoder(Module):
    """Called with a source and its `spatial_dim`, it gives as many frames."""


class ISeqDownsamplingEncoder(Module):
    """Called with a source and its `in_spatial_dim`, it gives fewer frames, and their dim."""
