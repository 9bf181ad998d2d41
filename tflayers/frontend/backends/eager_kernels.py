"""The eager backend's operations that slide over axes or align them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from tflayers.frontend.backends.eager_lengths import EagerLengths, at_least, fitted, spread
from tflayers.frontend.core.tensor import Tensor
from tflayers.layers.kernels.sliding_window import Window
from tflayers.layers.transposed_conv import Stretch
from tflayers.tensor import Dim, batch_dim


def _laid_out(layout: EagerLengths, raw: torch.Tensor, order: Sequence[Dim], window: Window) -> torch.Tensor:
    """Each sequence with its own padding, so that an operation without any writes at least one frame."""
    axis, width = order.index(window.dim), max(layout.width(window.out_dim) - 1, 0) * window.stride + window.span
    left = window.left(layout.length_over(window.dim, order), at_least)
    if isinstance(left, int):
        return fitted(raw, axis, width, -left)
    index = spread(torch.arange(width), [window.dim], order) + window.span - left
    return torch.take_along_dim(fitted(raw, axis, width + window.span, -window.span), index, axis)


def conv(
    layout: EagerLengths,
    x: Tensor,
    in_dim: Dim,
    slides: Sequence[Window] | Sequence[Stretch],
    weights: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> torch.Tensor:
    spatial, strides = [one.dim for one in slides], [one.stride for one in slides]
    outer = x.remaining_dims([in_dim, *spatial])
    order = [*outer, in_dim, *spatial]
    raw, kernel = layout.read(x, order), layout.read(weights)
    for one in slides:
        axis = order.index(one.dim)
        raw = _laid_out(layout, raw, order, one) if isinstance(one, Window) else fitted(raw, axis, raw.shape[axis] or 1)
    rows = raw.reshape([math.prod(layout.shape(outer)), *raw.shape[len(outer) :]])
    if windows := [one for one in slides if isinstance(one, Window)]:
        rates, groups = [one.dilation for one in windows], rows.shape[1] // kernel.shape[1]
        y = getattr(functional, f"conv{len(slides)}d")(rows, kernel, None, strides, 0, rates, groups)
    else:
        y = getattr(functional, f"conv_transpose{len(slides)}d")(rows, kernel, None, strides)
    for one in slides:
        y = fitted(
            y, 2 + spatial.index(one.dim), layout.width(one.out_dim), one.crop if isinstance(one, Stretch) else 0
        )
    y = y.movedim(1, -1).reshape(layout.shape(out.dims))
    return y if bias is None else y + layout.read(bias)


def stft(layout: EagerLengths, x: Tensor, window: Window, fft_length: int, out: Tensor) -> torch.Tensor:
    order = [*x.remaining_dims(window.dim), window.dim]
    frames = _laid_out(layout, layout.read(x, order), order, window).unfold(-1, window.size, window.stride)
    if not frames.numel():
        return torch.zeros(layout.shape(out.dims), dtype=torch.complex64)
    weights = torch.hann_window(window.size, periodic=window.size % 2 == 0)
    return torch.fft.rfft(frames * weights, fft_length)[..., : layout.width(window.out_dim), :]


def ctc_loss(layout: EagerLengths, logits: Tensor, classes: Dim, targets: Tensor, blank: int) -> torch.Tensor:
    (time,), (places,) = logits.remaining_dims([batch_dim, classes]), targets.remaining_dims(batch_dim)
    rows = [batch_dim] if batch_dim in logits.dims else []
    scores, labels = layout.read(logits, [time, *rows, classes]), layout.read(targets, [*rows, places]).long()
    wrong = (labels < 0) | (labels >= scores.shape[-1]) | (labels == blank)
    message = f"a target is the blank, {blank}, or outside the {scores.shape[-1]} classes"
    layout.require_none(wrong, [*rows, places], message)
    if not scores.numel():
        return scores.sum([0, -1])
    scores, labels, wrong = (scores, labels, wrong) if rows else (scores[:, None], labels[None], wrong[None])
    frames, counts = (torch.as_tensor(layout.length(dim)).expand(len(labels)) for dim in (time, places))
    labels = fitted(torch.where(wrong, int(blank == 0), labels), 1, labels.shape[1] or 1)
    losses = functional.ctc_loss(scores.log_softmax(-1), labels, frames.clamp(min=1), counts, blank, "none", True)
    return torch.where(frames > 0, losses, 0.0).reshape(layout.shape(rows))
