"""The lengths of the eager backend's dims, and the masks that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.tensor import Tensor
from tflayers.frontend.ops.reduce import extreme
from tflayers.layers.kernels.sliding_window import Window
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import evaluate, leaves


def at_least(values: Any, least: int) -> Any:
    return max(values, least) if isinstance(values, int) else values.clamp(min=least)


def spread(raw: torch.Tensor, dims: Sequence[Dim], order: Sequence[Dim]) -> torch.Tensor:
    """`raw` with its axes in `order`, and an axis of size 1 for each dim that it lacks."""
    raw = raw.permute([dims.index(dim) for dim in order if dim in dims])
    return raw[tuple(slice(None) if dim in dims else None for dim in order)]


class EagerLengths:
    def __init__(self) -> None:
        self.batch_size: int | None = None
        self.known: dict[Dim, Any] = {}  # a dynamic leaf -> one int, or a vector with a length for each sequence
        self.masks = True
        self.live: torch.Tensor | None = None

    def length(self, dim: Dim) -> Any:
        if dim != batch_dim:
            return evaluate(dim, {leaf: self.known[leaf] for leaf in leaves(dim)}, at_least)
        if self.batch_size is None:
            raise user_error(
                "nothing gives the number of sequences yet. Use rf.feed, or convert an array with batch_dim."
            )
        return self.batch_size

    def width(self, dim: Dim) -> int:
        length = dim.dimension if dim.dimension is not None else self.length(dim)
        return length if isinstance(length, int) else max(length.tolist(), default=0)

    def shape(self, dims: Sequence[Dim]) -> list[int]:
        return [self.width(dim) for dim in dims]

    def length_over(self, dim: Dim, order: Sequence[Dim]) -> Any:
        """The length of `dim`, ready to broadcast against `order`. Without the batch there, it is the largest."""
        length = self.length(dim)
        if isinstance(length, int):
            return length
        return spread(length, [batch_dim], order) if batch_dim in order else self.width(dim)

    def positions(self, dim: Dim, order: Sequence[Dim]) -> torch.Tensor:
        return spread(torch.arange(self.width(dim)), [dim], order)

    def real(self, dims: Sequence[Dim]) -> torch.Tensor:
        """Broadcasts to a value with these dims: true where that is no padding."""
        mask = torch.ones([1] * len(dims), dtype=torch.bool)
        for dim in dims:
            if dim.is_dynamic() and not isinstance(length := self.length_over(dim, dims), int):
                mask = mask & (self.positions(dim, dims) < length)
        return mask

    def read(self, x: Tensor, order: Sequence[Dim] | None = None, fill: float = 0) -> torch.Tensor:
        """The values, ready to broadcast against `order`, with `fill` in the padding that they have there.

        Every operation reads this way, so neither a value nor a gradient ever leaves the padding.
        """
        if not isinstance(raw := x.raw_tensor, torch.Tensor):
            raise user_error(f"{x} belongs to the layers backend. Make it after rf.select_backend.")
        if list(raw.shape) != self.shape(x.dims):
            raise user_error(f"{x} has the shape {tuple(raw.shape)}, from before its dims got other lengths")
        order = x.dims if order is None else order
        raw = spread(raw, x.dims, order)
        real = self.real(order) if fill else spread(self.real(x.dims), x.dims, order)
        if not self.masks or real.all():
            return raw
        return torch.where(real, raw, torch.tensor(extreme(fill, x.dtype), dtype=raw.dtype))

    def laid_out(self, raw: torch.Tensor, order: Sequence[Dim], window: Window) -> torch.Tensor:
        """Each sequence with its own padding, so that an operation without any writes at least one frame."""
        axis, width = order.index(window.dim), max(self.width(window.out_dim) - 1, 0) * window.stride + window.span
        left = window.left(self.length_over(window.dim, order), at_least)
        if isinstance(left, int):
            return fitted(raw, axis, width, -left)
        index = spread(torch.arange(width), [window.dim], order) + window.span - left
        return torch.take_along_dim(fitted(raw, axis, width + window.span, -window.span), index, axis)

    def require_none(self, wrong: torch.Tensor, dims: Sequence[Dim], message: str) -> None:
        """`wrong` broadcasts to `dims`. It counts on the real positions of the live sequences."""
        wrong = wrong & self.real(dims)
        if self.live is not None:
            per_sequence = self.live.ndim and batch_dim in dims
            wrong = wrong & (spread(self.live, [batch_dim], dims) if per_sequence else self.live.any())
        if (wrong := wrong.expand(self.shape(dims))).any():
            which = f"sequence {wrong.nonzero()[0, dims.index(batch_dim)]}: " if batch_dim in dims else ""
            raise user_error(which + message)


def fitted(raw: torch.Tensor, axis: int, width: int, start: int = 0) -> torch.Tensor:
    """`width` positions of an axis from `start`, which may be negative. Those outside it are zero."""
    before, after = max(-start, 0), max(start + width - raw.shape[axis], 0)
    if before or after:
        raw = torch.nn.functional.pad(raw, [0, 0] * (raw.ndim - 1 - axis % raw.ndim) + [before, after])
    return raw.narrow(axis, max(start, 0), width)
