"""Functions that keep the values, and change their gradient or how it is computed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    axes_of,
    feature_of,
    like,
    need_float,
    own_axis_of,
    static_size,
)
from tflayers.frontend.ops.creation import convert_to_tensor
from tflayers.frontend.ops.masks import mask_ragged
from tflayers.options import Count, Share
from tflayers.tensor import Dim


@contextlib.contextmanager
def gradient_checkpoint_scope() -> Iterator[None]:
    """Saves memory: what is computed inside is not kept for the backward pass, but computed again."""
    own, outer = backend(), backend().is_checkpointing
    own.is_checkpointing = True
    try:
        with contextlib.nullcontext() if outer else own.checkpoint_scope():
            yield
    finally:
        own.is_checkpointing = outer


def scaled_gradient(source: Tensor, scale: Operand) -> Tensor:
    """The same values, with `scale` times the gradient."""
    return _with_gradient(need_float(source), scale, 0.0, None)


def scaled_gradient_ext(
    source: Tensor, *, scale: Operand, shift: Operand | None = None, scale_shift_by_sum_over_axis: Dim | None = None
) -> Tensor:
    """The same values. Their gradient g becomes `g * scale + shift`. An axis multiplies `shift` by `sum(abs(g))`."""
    x, axis = need_float(source), scale_shift_by_sum_over_axis
    if axis is not None and shift is None:
        raise user_error("'scale_shift_by_sum_over_axis' needs a 'shift'")
    axis = axis and own_axis_of(x, axis, "scale_shift_by_sum_over_axis")
    x = mask_ragged(x, x.dims, 0)  # which keeps the shift out of the padding
    return _with_gradient(x, scale, 0.0 if shift is None else shift, axis)


def _with_gradient(x: Tensor, scale: Operand, shift: Operand, axis: Dim | None) -> Tensor:
    scale, shift = (convert_to_tensor(given, dtype=x.dtype) for given in (scale, shift))
    axes_of(x, scale.dims, "scale")
    axes_of(x, shift.dims, "shift")
    return (out := like(x)).holding(backend().scaled_gradient(x, scale, shift, axis, out))


def label_smoothed_log_prob_gradient(
    log_prob: Tensor, smoothing: Operand, *, axis: Dim | None = None, exclude_labels: Sequence[int] | None = None
) -> Tensor:
    """The same values. A loss on them, such as CTC, gets the gradient that it would have with smoothed targets.

    The classes in `exclude_labels`, such as the blank, neither give nor get any probability.
    """
    share = smoothing if isinstance(smoothing, Tensor) else checked("smoothing", smoothing, Share)
    count = static_size(classes := own_axis_of(need_float(log_prob, "log_prob"), axis or feature_of(log_prob)), "axis")
    excluded = checked("exclude_labels", exclude_labels or (), tuple[Count, ...])
    if max(excluded, default=0) >= count:
        raise user_error(f"'exclude_labels' holds {max(excluded)}, but there are only {count} classes")
    smoothed = np.isin(np.arange(count), excluded, invert=True)
    weights = convert_to_tensor(smoothed, dims=[classes], dtype=log_prob.dtype)
    floor = weights * (share / max(int(smoothed.sum()) - 1, 1))
    scale = 1 - weights * share - floor
    return scaled_gradient_ext(log_prob, scale=scale, shift=-floor, scale_shift_by_sum_over_axis=classes)
