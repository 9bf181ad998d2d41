"""Features from samples, and SpecAugment."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from tflayers.frontend.core.dims import batched_for
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    axes_of,
    axis_of,
    feature_of,
    like,
    need_float,
    need_int,
    need_tensor,
    own_axis_of,
    static_size,
    with_dims,
    with_feature,
)
from tflayers.frontend.ops.concat import pad
from tflayers.frontend.ops.cond import cond
from tflayers.frontend.ops.conv import stft
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import abs, combine_bc, compare_bc, maximum, minimum, safe_log, square, where
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.masks import range_over_dim, size_of
from tflayers.frontend.ops.matmul import affine
from tflayers.frontend.ops.random import random_uniform
from tflayers.frontend.ops.reduce import reduce_any, reduce_max
from tflayers.frontend.ops.reshape import squeeze
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.layers.filterbank import MelScale, mel_filters
from tflayers.layers.log_mel import FramePadding
from tflayers.options import Count, NonNegative, Positive, PositiveInt
from tflayers.tensor import Dim

__all__ = ["log_mel_filterbank_from_raw", "mask", "mel_filterbank", "random_mask", "specaugment"]


def mel_filterbank(
    x: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    sampling_rate: int,
    fft_length: int | None = None,
    f_min: float | None = None,
    f_max: float | None = None,
    mel_scale: str = "htk",
    unit_area: bool = False,
) -> Tensor:
    """Sums a spectrum's bins under triangles, evenly spaced on the mel scale. Their height is 1, or else their area."""
    bins, rate = static_size(axis_of(need_float(x, "x"), in_dim, "in_dim"), "in_dim"), sampling_rate
    if (size := checked("fft_length", fft_length or 2 * (bins - 1), PositiveInt)) // 2 + 1 != bins:
        raise user_error(f"'fft_length' is {size}, which gives {size // 2 + 1} bins, but 'in_dim' is {in_dim!r}")
    high = checked("sampling_rate", rate, PositiveInt) / 2 if f_max is None else checked("f_max", f_max, NonNegative)
    if (low := checked("f_min", f_min or 0, NonNegative)) >= high:
        raise user_error(f"'f_min' is {low:g}, but must be below 'f_max', which is {high:g}")
    shape = checked("mel_scale", mel_scale, MelScale), checked("unit_area", unit_area, bool)
    filters = mel_filters(rate, size, static_size(out_dim, "out_dim"), low, high, *shape)
    return with_feature(affine(x, convert_to_tensor(filters, dims=[in_dim, out_dim]), None, in_dim), out_dim)


def log_mel_filterbank_from_raw(
    raw_audio: Tensor,
    *,
    in_spatial_dim: Dim,
    out_dim: Dim,
    sampling_rate: int = 16000,
    window_len: float = 0.025,
    step_len: float = 0.01,
    n_fft: int | None = None,
    log_base: float = 10,
    padding: str = "valid",
    f_min: float | None = None,
    f_max: float | None = None,
    mel_scale: str = "htk",
    unit_area: bool = False,
    floor: float = 1e-10,
    dynamic_range: float | None = None,
) -> tuple[Tensor, Dim]:
    """The logarithm of each frame's mel power, and the frames' dim. The window and the step are in seconds.

    The options from `padding` on are those of the layer `log_mel`. For a fixed length, first use `slice` with `size`.
    """
    x, rate = need_float(raw_audio, "raw_audio"), checked("sampling_rate", sampling_rate, PositiveInt)
    x = squeeze(x, x.feature_dim) if x.feature_dim is not None and x.feature_dim.dimension == 1 else x
    size, step = int(checked("window_len", window_len, float) * rate), int(checked("step_len", step_len, float) * rate)
    if min(size, step) < 1 or checked("log_base", log_base, float) <= 1:
        raise user_error("'window_len' and 'step_len' must be at least one sample long, and 'log_base' above 1")
    n_fft, time = n_fft or 1 << (size - 1).bit_length(), in_spatial_dim
    if checked("padding", padding, FramePadding) == "reflect":
        x, (time,) = pad(x, axes=[time], padding=[(size // 2, (size - 1) // 2)], mode="reflect")
    spectra, frames, bins = stft(x, in_spatial_dim=time, frame_step=step, frame_length=size, fft_length=n_fft)
    filters: dict[str, Any] = {"f_min": f_min, "f_max": f_max, "mel_scale": mel_scale, "unit_area": unit_area}
    power = square(abs(spectra))
    power = mel_filterbank(power, in_dim=bins, out_dim=out_dim, sampling_rate=rate, fft_length=n_fft, **filters)
    logs = safe_log(power, eps=checked("floor", floor, Positive)) * (1 / math.log(log_base))
    if dynamic_range is not None:
        least = reduce_max(logs, axis=[frames, out_dim]) - checked("dynamic_range", dynamic_range, Positive)
        logs = combine_bc(logs, "maximum", least)
    return with_feature(logs, out_dim), frames


def _covered(axis: Dim, start: Tensor, width: Operand) -> Tensor:
    """True along `axis` from each `start` on, for 1 to `width` positions."""
    length = random_uniform(start.dims, dtype="int32", minval=1, maxval=width + 1)
    offset = combine_bc(range_over_dim(axis), "sub", start)
    return combine_bc(offset >= 0, "and", compare_bc(offset, "less", length))


def _filled(x: Tensor, covered: Tensor, value: Operand) -> Tensor:
    y = where(covered, value, x, allow_broadcast_all_sources=True)
    return like(x, y.dims).holding(y.raw_tensor)


def mask(x: Tensor, *, mask_axis: Dim, pos: Tensor, max_amount: int | Tensor, mask_value: Operand = 0.0) -> Tensor:
    """Sets one stretch to `mask_value`. It starts at `pos`, and has a random length from 1 to `max_amount`."""
    axis, width = own_axis_of(need_tensor(x, "x"), mask_axis, "mask_axis"), _amount("max_amount", max_amount, 1)
    return _filled(x, _covered(axis, need_int(pos, "pos"), width), mask_value)


def _amount(name: str, value: int | Tensor, least: int) -> Operand:
    return need_int(value, name) if isinstance(value, Tensor) else checked(name, value, PositiveInt if least else Count)


def random_mask(
    x: Tensor,
    *,
    mask_axis: Dim,
    broadcast_axis: Dim | Collection[Dim],
    min_num: int | Tensor,
    max_num: int | Tensor,
    max_dims: int | Tensor,
    mask_value: Operand = 0.0,
    max_num_bound: int | None = None,
) -> Tensor:
    """Sets `min_num` to `max_num` random stretches to `mask_value`, also outside training.

    Each has up to `max_dims` positions, and is the same along `broadcast_axis`. `max_num_bound` is not needed.
    """
    axis = own_axis_of(need_tensor(x, "x"), mask_axis, "mask_axis")
    shared = axes_of(x, broadcast_axis if isinstance(broadcast_axis, Dim) else list(broadcast_axis), "broadcast_axis")
    least, most = _amount("min_num", min_num, 0), _amount("max_num", max_num, 0)
    x = batched_for(x, [axis])
    outer = x.remaining_dims([axis, *shared])
    count = random_uniform(outer, dtype="int32", minval=least, maxval=combine_bc(maximum(most, least), "add", 1))
    dims = [*outer, gaps := new_dim(with_dims(count, outer), "gaps")]
    start = random_uniform(dims, dtype="int32", maxval=size_of(axis))
    return _filled(x, reduce_any(_covered(axis, start, _amount("max_dims", max_dims, 1)), axis=gaps), mask_value)


def specaugment(
    x: Tensor,
    *,
    spatial_dim: Dim,
    feature_dim: Dim | None = None,
    global_train_step_dependent: bool = True,
    only_on_train: bool = True,
    max_consecutive_spatial_dims: int = 20,
    max_consecutive_feature_dims: int | None = None,
    num_spatial_mask_factor: int = 100,
    steps: tuple[int, int, int] = (0, 1000, 2000),
    num_masks_per_seq: bool | None = None,
) -> Tensor:
    """In training, zeroes random stretches of frames and of features: more from each of the three `steps` on.

    A stage brings a stretch for every `num_spatial_mask_factor` frames of a sequence, and at least two.
    """
    if checked("num_masks_per_seq", num_masks_per_seq, bool | None) is False:
        raise user_error("'num_masks_per_seq' cannot be False: each sequence's own length counts. Remove it.")
    time = own_axis_of(need_float(x, "x"), spatial_dim, "spatial_dim")
    feature, ctx = own_axis_of(x, feature_dim or feature_of(x), "feature_dim"), get_run_ctx()
    frames = checked("max_consecutive_spatial_dims", max_consecutive_spatial_dims, PositiveInt)
    widest = max_consecutive_feature_dims or max(static_size(feature, "feature_dim") // 5, 1)
    widest = checked("max_consecutive_feature_dims", widest, PositiveInt)
    factor = checked("num_spatial_mask_factor", num_spatial_mask_factor, PositiveInt)
    starts = checked("steps", steps, tuple[Count, Count, Count]) if global_train_step_dependent else (0, 0, 0)
    x = batched_for(x, [time])

    def masked() -> Tensor:
        first, second, third = (cast(ctx.get_step_tensor() >= start, "int32") for start in starts)
        length, least = size_of(time), second + third
        most = combine_bc(maximum(length // factor, 2), "mul", first + second + 2 * third)
        counts = {"min_num": minimum(least, length), "max_num": minimum(most, length)}
        y = random_mask(x, mask_axis=time, broadcast_axis=feature, **counts, max_dims=frames)
        counts = {"min_num": least, "max_num": 2 * first + second + 2 * third}
        return random_mask(y, mask_axis=feature, broadcast_axis=time, **counts, max_dims=widest)

    y = cond(not only_on_train or ctx.is_train_flag_enabled(func=specaugment), masked, lambda: x)
    return like(x, y.dims).holding(y.raw_tensor)
