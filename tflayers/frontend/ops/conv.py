"""Functions that slide a window over axes. docs/networks.md explains the paddings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tflayers.frontend.core.backend import Slides
from tflayers.frontend.core.dims import batched_for, has_ragged_lengths, matching
from tflayers.frontend.core.errors import checked, placed, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend, masking, session, setting
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    as_dims,
    axes_of,
    axis_of,
    feature_of,
    like,
    need_float,
    need_tensor,
    own_axis_of,
    replacing,
    static_size,
    template,
)
from tflayers.frontend.ops.concat import pad
from tflayers.frontend.ops.creation import cast, ones
from tflayers.frontend.ops.elementwise import combine_bc, maximum, where
from tflayers.frontend.ops.gather import take_along
from tflayers.frontend.ops.masks import mask_ragged, range_over_dim, size_of
from tflayers.frontend.ops.reduce import reduce, reduce_sum
from tflayers.frontend.ops.reshape import expand_dims, renamed, split_dims, squeeze
from tflayers.layers.conv import Extent, Padding, PerAxis, make_windows
from tflayers.layers.core.checks import per_axis
from tflayers.layers.kernels.sliding_window import Window
from tflayers.layers.transposed_conv import Stretch, make_stretches
from tflayers.layers.window import frames_to_the_left
from tflayers.options import Count, PositiveInt
from tflayers.tensor import Dim
from tflayers.tensor.data import spell
from tflayers.tensor.dim import evaluate

Sizes = int | Dim | Sequence[int | Dim]
Steps = int | Sequence[int] | None
Paddings = str | int | Sequence[int]


def sizes_of(given: Sizes, count: int, name: str) -> tuple[int, ...]:
    with placed():
        return per_axis(checked(name, given, Extent | tuple[Extent, ...]), count, name)


def _padding_name(padding: Any, strides: Any) -> Any:
    """The frontend's "same" does not depend on a sequence's length. Without a stride, neither does the layers'."""
    strided = strides not in (1, None) and (isinstance(strides, int) or max(strides) > 1)
    consistent = setting("rf_use_consistent_same_padding", session().behavior_version >= 24)
    return "centered" if padding == "same" and strided and consistent else padding


def windows_of(
    dims: Sequence[Dim], size: Sizes, name: str, strides: Steps, dilation_rate: Steps, padding: Paddings
) -> list[Window]:
    steps = checked("strides", 1 if strides is None else strides, PerAxis)
    rates = checked("dilation_rate", 1 if dilation_rate is None else dilation_rate, PerAxis)
    if not 1 <= len(dims) <= 3:
        raise user_error(f"'in_spatial_dims' must hold 1 to 3 dims, not {spell(dims)}")
    with placed():
        kind = _padding_name(checked("padding", padding, Padding), steps)
        windows = make_windows(dims, sizes_of(size, len(dims), name), steps, rates, kind)
        for one in windows:
            one.check(name)
    return windows


def _spatial(x: Tensor, given: object) -> list[Dim]:
    return [own_axis_of(x, dim, "in_spatial_dims") for dim in axes_of(x, given, "in_spatial_dims")]


def _named(y: Tensor, dims: Sequence[Dim], given: object) -> tuple[Tensor, list[Dim]]:
    own = dims if given is None else as_dims(given, "out_spatial_dims")
    if len(own) != len(dims):
        raise user_error(f"'out_spatial_dims' must hold {len(dims)} dims, one for each axis")
    for old, new in zip(dims, own, strict=True):
        y = renamed(y, old, new)
    return y, list(own)


def make_conv_out_spatial_dims(
    in_spatial_dims: Sequence[Dim],
    *,
    filter_size: Sizes,
    padding: Paddings,
    strides: Steps = 1,
    dilation_rate: Steps = 1,
    description_prefix: str | None = None,
) -> list[Dim]:
    """The dims that `conv` or `pool` would make. They are named by their expressions, not by `description_prefix`."""
    dims = as_dims(in_spatial_dims, "in_spatial_dims")
    return [one.out_dim for one in windows_of(dims, filter_size, "filter_size", strides, dilation_rate, padding)]


def _stretches_of(
    dims: Sequence[Dim], size: Sizes, strides: Steps, padding: str, remove_padding: Steps, output_padding: object
) -> Sequence[Stretch]:
    sizes = sizes_of(size, len(dims), "filter_size")
    steps = checked("strides", sizes if strides is None else strides, PerAxis)
    with placed():
        return make_stretches(
            dims,
            sizes,
            steps,
            _padding_name(checked("padding", padding, Literal["same", "valid"]), steps),
            checked("remove_padding", remove_padding, Count | tuple[Count, ...]),
            checked("output_padding", output_padding, Count | tuple[Count | None, ...] | None),
        )


@returnn_arguments("dilation_rate")
def make_transposed_conv_out_spatial_dims(
    in_spatial_dims: Sequence[Dim],
    *,
    filter_size: Sizes,
    padding: str,
    output_padding: int | Sequence[int | None] | None = None,
    strides: Steps = None,
    description_prefix: str | None = None,
) -> list[Dim]:
    """The dims that `transposed_conv` would make."""
    dims = as_dims(in_spatial_dims, "in_spatial_dims")
    return [one.out_dim for one in _stretches_of(dims, filter_size, strides, padding, 0, output_padding)]


def _length_after(length: Any, make_dims: Callable[..., list[Dim]], **options: Any) -> Any:
    (out,) = make_dims([dim := length if isinstance(length, Dim) else Dim()], **options)
    return out if isinstance(length, Dim) else evaluate(out, {dim: length}, maximum)


def calc_conv_out_length(
    in_length: Any, *, filter_size: int, stride: int, padding: str | int, dilation_rate: int = 1, name: object = None
) -> Any:
    """The length after `conv` or `pool`, of a number, a tensor or a dim."""
    options = {"filter_size": filter_size, "strides": stride, "padding": padding, "dilation_rate": dilation_rate}
    return _length_after(in_length, make_conv_out_spatial_dims, **options)


@returnn_arguments("dilation_rate")
def calc_transposed_conv_out_length(
    in_length: Any,
    *,
    filter_size: int,
    padding: str,
    output_padding: int | None = None,
    stride: int | None = None,
    name: object = None,
) -> Any:
    options = {"filter_size": filter_size, "strides": stride, "padding": padding, "output_padding": output_padding}
    return _length_after(in_length, make_transposed_conv_out_spatial_dims, **options)


def _convolved(x: Tensor, in_dim: Dim, out_dim: Dim, slides: Slides, weights: Tensor, bias: Tensor | None) -> Tensor:
    spatial = [one.dim for one in slides]
    if axis_of(x, in_dim, "in_dim") in spatial or x.dtype != "float32":
        raise user_error(f"{x} must be float32, with an 'in_dim' that is not spatial. Add one with rf.expand_dim.")
    if bias is not None and need_float(bias, "bias").dims != (out_dim,):
        raise user_error(f"'bias' is {bias}, but must have the one dim {out_dim!r}")
    x = batched_for(mask_ragged(x, spatial, 0), spatial)
    dims = [*x.remaining_dims([*spatial, in_dim]), *(one.out_dim for one in slides), out_dim]
    out = template(dims, "float32", None, out_dim)
    return out.holding(backend().conv(x, in_dim, slides, weights, bias, out))


def _filter_in_order(weights: Tensor, first: Dim, second: Dim | None, sizes: Sizes, wanted: Sequence[int]) -> Tensor:
    """The filter with its two channel axes first. `second` is None where only its size is known."""
    given = [size for size in (sizes if isinstance(sizes, Sequence) else [sizes]) if isinstance(size, Dim)]
    rest = need_float(weights, "filter").remaining_dims([first, *given, *([second] if second else [])])
    order = [first, *([second] if second else rest[:1]), *given, *(rest if second else rest[1:])]
    if set(order) != weights.dims_set or [dim.dimension for dim in order] != list(wanted):
        raise user_error(f"'filter' is {weights}, but must have the sizes {list(wanted)}, and the dim {first!r}")
    return weights.copy_transpose(order)


def conv(
    source: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    in_spatial_dims: Sequence[Dim],
    out_spatial_dims: Sequence[Dim] | None = None,
    filter: Tensor,
    filter_size: Sizes,
    padding: Paddings,
    strides: Steps = None,
    dilation_rate: Steps = None,
    groups: int | None = None,
    bias: Tensor | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """Convolution over 1 to 3 axes. `filter` has `out_dim`, then `in_dim` divided by `groups`, then its own axes."""
    x, groups = need_float(source), checked("groups", 1 if groups is None else groups, PositiveInt)
    windows = windows_of(_spatial(x, in_spatial_dims), filter_size, "filter_size", strides, dilation_rate, padding)
    inputs, outputs = static_size(in_dim, "in_dim"), static_size(out_dim, "out_dim")
    if inputs % groups or outputs % groups:
        raise user_error(f"'groups' is {groups}, which must divide the {inputs} inputs and the {outputs} outputs")
    if any(has_ragged_lengths(one.dim) and one.padding == "same" and one.stride > 1 for one in windows):
        raise user_error('lengths that vary within a sequence need the consistent "same", or "same_static"')
    own = matching(need_tensor(filter, "filter"), in_dim)
    own_in = own if groups == 1 and own in filter.dims and own != out_dim else None
    wanted = [outputs, inputs // groups, *(one.size for one in windows)]
    with masking(use_mask, "conv"):
        weights = _filter_in_order(filter, out_dim, own_in, filter_size, wanted)
        y = _convolved(x, in_dim, out_dim, windows, weights, bias)
    return _named(y, [one.out_dim for one in windows], out_spatial_dims)


def transposed_conv(
    source: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    in_spatial_dims: Sequence[Dim],
    out_spatial_dims: Sequence[Dim] | None = None,
    filter: Tensor,
    filter_size: Sizes,
    padding: str,
    remove_padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int | None] | None = None,
    strides: Steps = None,
    bias: Tensor | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """The transpose of `conv`, which upsamples by `strides`: by default the filter's size. `filter` is in, out, …"""
    x = need_float(source)
    dims = _spatial(x, in_spatial_dims)
    stretches = _stretches_of(dims, filter_size, strides, padding, remove_padding, output_padding)
    wanted = [static_size(in_dim, "in_dim"), static_size(out_dim, "out_dim"), *(one.size for one in stretches)]
    weights = _filter_in_order(filter, matching(need_tensor(filter, "filter"), in_dim), out_dim, filter_size, wanted)
    with masking(use_mask, "transposed_conv"):
        y = _convolved(x, in_dim, out_dim, stretches, weights, bias)
    return _named(y, [one.out_dim for one in stretches], out_spatial_dims)


def _framed(x: Tensor, one: Window, window_dim: Dim, left: Operand, fill: Operand) -> Tensor:
    """What each step of a window sees, along `window_dim`."""
    at = combine_bc(range_over_dim(one.out_dim) * one.stride, "add", range_over_dim(window_dim) * one.dilation)
    return take_along(x, one.dim, combine_bc(at, "sub", left), one.out_dim, fill)


def pool(
    source: Tensor,
    *,
    nd: int | None = None,
    mode: str,
    pool_size: Sizes,
    padding: Paddings = "valid",
    dilation_rate: Steps = 1,
    strides: Steps = None,
    in_spatial_dims: Dim | Sequence[Dim],
    out_spatial_dims: Dim | Sequence[Dim] | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, list[Dim]]:
    """The maximum or the mean of each window. `strides` is `pool_size` by default."""
    x, mode = need_float(source), checked("mode", mode, Literal["max", "avg"])
    dims = _spatial(x, in_spatial_dims)
    if nd not in (None, len(dims)):
        raise user_error(f"it is for {nd} axes, but 'in_spatial_dims' is {spell(dims)}")
    sizes = sizes_of(pool_size, len(dims), "pool_size")
    windows = windows_of(dims, sizes, "pool_size", sizes if strides is None else strides, dilation_rate, padding)
    out = replacing(x := batched_for(x, dims), {one.dim: one.out_dim for one in windows})
    with masking(use_mask, "pool"):
        raw = None if any(map(has_ragged_lengths, dims)) else backend().fused("pool", x, mode, windows, out)
        y = _pooled(x, mode, windows) if raw is None else out.holding(raw)
    return _named(y, [one.out_dim for one in windows], out_spatial_dims)


def _pooled(x: Tensor, mode: str, windows: Sequence[Window]) -> Tensor:
    count: Operand = 1
    for one in windows:
        taps, left = Dim(one.size, name="taps"), one.left(size_of(one.dim), maximum)
        real = reduce_sum(_framed(ones([one.dim]), one, taps, left, 0), axis=taps)
        framed = _framed(x, one, taps, left, -math.inf if mode == "max" else 0)
        x = reduce(framed, mode=mode.replace("avg", "sum"), axis=taps)
        count = combine_bc(count, "mul", real if mode == "max" or one.padding in ("same", "centered") else one.size)
    return where(count > 0, x, 0.0) if mode == "max" else x / maximum(count, 1)


def pool1d(
    source: Tensor, *, in_spatial_dim: Dim, out_spatial_dim: Dim | None = None, **options: Any
) -> tuple[Tensor, Dim]:
    """`pool` over one axis."""
    y, (dim,) = pool(source, nd=1, in_spatial_dims=in_spatial_dim, out_spatial_dims=out_spatial_dim, **options)
    return y, dim


def pool2d(source: Tensor, **options: Any) -> tuple[Tensor, list[Dim]]:
    return pool(source, nd=2, **options)


def pool3d(source: Tensor, **options: Any) -> tuple[Tensor, list[Dim]]:
    return pool(source, nd=3, **options)


def max_pool(source: Tensor, **options: Any) -> tuple[Tensor, list[Dim]]:
    return pool(source, mode="max", **options)


def max_pool1d(source: Tensor, **options: Any) -> tuple[Tensor, Dim]:
    return pool1d(source, mode="max", **options)


def window(
    source: Tensor,
    *,
    spatial_dim: Dim,
    window_dim: Dim,
    window_left: int | Dim | None = None,
    window_right: int | Dim | None = None,
    padding: str = "same",
    pad_value: Operand | None = None,
    stride: int = 1,
    out_spatial_dim: Dim | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim]:
    """Each frame with its neighbours, along `window_dim`. By default (size - 1) // 2 of them are to its left."""
    x, size = need_tensor(source), static_size(window_dim, "window_dim")
    padding = checked("padding", padding, Literal["same", "valid"])
    one = Window(own_axis_of(x, spatial_dim, "spatial_dim"), size, checked("stride", stride, PositiveInt), 1, padding)
    left, right = (
        checked(name, side.dimension if isinstance(side, Dim) else side, Count | None)
        for name, side in (("window_left", window_left), ("window_right", window_right))
    )
    with placed():
        left = frames_to_the_left(size, padding, left, right)
        one.check("window_dim")
    x = batched_for(x, [one.dim])
    out = like(x, [new for dim in x.dims for new in ((one.out_dim, window_dim) if dim == one.dim else (dim,))])
    with masking(use_mask, "window"):
        is_plain = not isinstance(pad_value, Tensor) and not pad_value and not has_ragged_lengths(one.dim)
        raw = backend().fused("window", x, one, window_dim, left, out) if is_plain else None
        fill = 0 if pad_value is None else pad_value
        y = _framed(x, one, window_dim, left, fill) if raw is None else out.holding(raw)
    return renamed(y, one.out_dim, out_spatial_dim), out_spatial_dim or one.out_dim


def stft(
    x: Tensor,
    *,
    in_spatial_dim: Dim,
    frame_step: int,
    frame_length: int,
    fft_length: int | None = None,
    window_use_frame_length: bool = True,
    align_window_left: bool = True,
    window_enforce_even: bool = True,
    out_spatial_dim: Dim | None = None,
    out_dim: Dim | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim, Dim]:
    """The complex spectrum of each whole frame under a Hann window, the frames' dim, and the frequencies'.

    The three flags are TensorFlow's ways. All False are those of `torch.stft` without centring: a frame has
    `fft_length` samples, the window lies in its middle, and an odd window is not shortened by one sample.
    """
    x = cast(need_float(x, "x"), "float32")
    size, step = checked("frame_length", frame_length, PositiveInt), checked("frame_step", frame_step, PositiveInt)
    time = own_axis_of(x, in_spatial_dim, "in_spatial_dim")
    if (fft_length := checked("fft_length", size if fft_length is None else fft_length, PositiveInt)) < size:
        raise user_error(f"'fft_length' is {fft_length}, but must be at least 'frame_length', {size}")
    width = size - size % 2 if checked("window_enforce_even", window_enforce_even, bool) else size
    start = 0 if checked("align_window_left", align_window_left, bool) else (fft_length - width) // 2
    if not checked("window_use_frame_length", window_use_frame_length, bool):
        size = fft_length
    elif (beyond := start + width - size) > 0:
        x, (time,) = pad(x, axes=[time], padding=[(0, beyond)], value=0.0)
        size += beyond
    hann = [math.sin(math.pi * n / width) ** 2 for n in range(width)]
    is_default = start == 0 and width == size - size % 2
    one, weights = Window(time, size, step), None if is_default else [*[0.0] * start, *hann, *[0.0] * size][:size]
    with placed():
        one.check("frame_length", "pad the signal")
    ones = [dim for dim in x.remaining_dims(one.dim) if dim.dimension == 1]  # a layer would take one for a channel
    for dim in ones:
        x = squeeze(x, dim)
    bins = Dim(fft_length // 2 + 1, name="frequency")
    x = batched_for(x, [one.dim])
    out = template([*x.remaining_dims(one.dim), one.out_dim, bins], "complex64", None, bins)
    with masking(use_mask, "stft"):
        y = expand_dims(out.holding(backend().stft(x, one, fft_length, weights, out)), ones)
    y = renamed(renamed(y, bins, out_dim), one.out_dim, out_spatial_dim)
    return y, out_spatial_dim or one.out_dim, out_dim or bins


def reduce_out(source: Tensor, *, mode: str, num_pieces: int, out_dim: Dim | None = None) -> Tensor:
    """Reduces each run of `num_pieces` features to one. With "max", this is maxout."""
    feature = feature_of(need_tensor(source))
    pieces = Dim(checked("num_pieces", num_pieces, PositiveInt), name="pieces")
    out_dim = out_dim or feature // num_pieces
    y = reduce(split_dims(source, axis=feature, dims=(out_dim, pieces)), mode=mode, axis=pieces)
    y.feature_dim = out_dim
    return y
