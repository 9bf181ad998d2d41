"""Encodings of where a frame is: in its sequence, or relative to another frame."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tflayers.frontend.core.dims import has_ragged_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import (
    Operand,
    Tensor,
    feature_of,
    like,
    need_float,
    own_axis_of,
    static_size,
    with_feature,
)
from tflayers.frontend.init import Glorot
from tflayers.frontend.nn.cache import Cache
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.concat import concat
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import clip_by_value, combine_bc, cos, sin
from tflayers.frontend.ops.gather import gather
from tflayers.frontend.ops.masks import range_over_dim, size_of
from tflayers.frontend.ops.reshape import merge_dims, split, split_dims
from tflayers.layers.positional_encoding import rotation_rates
from tflayers.options import Count, Positive, PositiveInt
from tflayers.tensor import Dim, single_step_dim

_shared = Cache(32)


def _sinusoids(position: Operand, feat_dim: Dim, decay: float, dtype: str | None) -> Tensor:
    """Sines whose frequency falls by the factor `exp(-decay)` from one to the next, and then their cosines."""
    count, rest = divmod(static_size(feat_dim, "feat_dim"), 2)
    if rest:
        raise user_error(f"'feat_dim' is {feat_dim!r}, but must be even, for pairs of a sine and a cosine")
    rates = convert_to_tensor(np.tile(np.exp(-decay * np.arange(count)), 2), dims=[feat_dim])
    phases = convert_to_tensor(np.repeat([0, math.pi / 2], count), dims=[feat_dim])
    return with_feature(cast(sin(combine_bc(position, "mul", rates) + phases), dtype or "float32"), feat_dim)


def _positions(spatial_dim: Dim, offset: int | Tensor | None) -> Tensor:
    if spatial_dim == single_step_dim and offset is None:
        raise user_error("with single_step_dim, 'offset' must give the step's position")
    steps = 0 if spatial_dim == single_step_dim else range_over_dim(spatial_dim)
    return combine_bc(steps, "add", 0 if offset is None else offset)


def sinusoidal_encoding(indices: Tensor, *, feat_dim: Dim, base: float = 1e4, dtype: str | None = None) -> Tensor:
    """Sines and then cosines of each position in `indices`. Their frequencies fall from 1 to `1 / base`."""
    decay = math.log(checked("base", base, Positive)) / max(static_size(feat_dim, "feat_dim") // 2 - 1, 1)
    return _sinusoids(indices, feat_dim, decay, dtype)


def sinusoidal_positional_encoding(
    *,
    spatial_dim: Dim,
    feat_dim: Dim,
    offset: int | Tensor | None = None,
    base: float = 1e4,
    dtype: str | None = None,
    device: object = None,
) -> Tensor:
    """For the positions from `offset` on. With `single_step_dim`, for the position `offset` alone."""
    key = "absolute", spatial_dim, spatial_dim == single_step_dim, feat_dim, offset, base, dtype
    if (encoding := _shared.get(key)) is None:
        encoding = sinusoidal_encoding(_positions(spatial_dim, offset), feat_dim=feat_dim, base=base, dtype=dtype)
        _shared.set(key, encoding)
    return encoding  # type: ignore[no-any-return]


class LearnedPositionalEncoding(Module):
    """As `sinusoidal_positional_encoding`, from the rows of `pos_emb`. A position from `max_length` on is an error."""

    def __init__(self, feat_dim: Dim, *, max_length: int) -> None:
        self.feat_dim, self.max_length = feat_dim, checked("max_length", max_length, PositiveInt)
        self.position_dim = Dim(self.max_length, name="max_length")
        self.pos_emb = Parameter([self.position_dim, feat_dim], initial=Glorot())

    def __call__(self, *, spatial_dim: Dim, feat_dim: Dim | None = None, offset: int | Tensor | None = None) -> Tensor:
        if feat_dim not in (None, self.feat_dim):
            raise user_error(f"the positions were made for {self.feat_dim!r}, not {feat_dim!r}. Give both one Dim.")
        rows = gather(self.pos_emb, indices=_positions(spatial_dim, offset), axis=self.position_dim)
        return with_feature(rows, self.feat_dim)


def rotary_rates(size: int, base: float, factors: float | Sequence[float]) -> np.ndarray:
    """`rotation_rates` of a user's arguments."""
    slower = np.array(checked("factors", factors, Positive | tuple[Positive, ...]))
    if size % 2:
        raise user_error(f"a head has {size} features, but rotary positions need an even number")
    if slower.ndim and len(slower) != size // 2:
        raise user_error(f"there are {len(slower)} rotary 'factors', but a head has {size // 2} pairs of features")
    return rotation_rates(size, checked("base", base, Positive), slower)


def rotary_encoding(
    source: Tensor,
    *,
    spatial_dim: Dim,
    head_dim: Dim | int | None = None,
    offset: int | Tensor | None = None,
    base: float = 1e4,
    factors: float | Sequence[float] = 1.0,
) -> Tensor:
    """Rotates queries or keys by their positions, from `offset` on, as the layer `rotary_encoding` does.

    The `feature_dim` holds heads of the size `head_dim`, by default one. Feature i of a head's first half turns with
    feature i of its second half. With `single_step_dim`, the position is `offset`.
    """
    x = need_float(source)
    feature = feature_of(x)
    width, given = static_size(feature, "feature_dim"), head_dim.dimension if isinstance(head_dim, Dim) else head_dim
    if width % (size := checked("head_dim", given, PositiveInt | None) or width):
        raise user_error(f"'head_dim' is {size}, which must divide the features of {x}")
    rates = rotary_rates(size, base, factors)
    if spatial_dim != single_step_dim:
        time, is_first = own_axis_of(x, spatial_dim, "spatial_dim"), not isinstance(offset, Tensor) and not offset
        options = {"head_dim": size, "base": base, "factors": np.array(factors).tolist()}
        if is_first and not has_ragged_lengths(time) and (raw := backend().fused("rotary", x, time, options)):
            return like(x).holding(raw)
    heads, head, half = Dim(width // size, name="heads"), Dim(size, name="head"), Dim(size // 2, name="pairs")
    position = cast(_positions(spatial_dim, offset), x.dtype)
    angle = combine_bc(position, "mul", convert_to_tensor(rates, dims=[half], dtype=x.dtype))
    halves = split(split_dims(x, axis=feature, dims=[heads, head]), axis=head, out_dims=[half, half])
    (a_cos, b_cos), (a_sin, b_sin) = ([combine_bc(x, "mul", f) for x in halves] for f in (cos(angle), sin(angle)))
    y, _ = concat((a_cos - b_sin, half), (b_cos + a_sin, half), out_dim=head)
    return with_feature(merge_dims(y, dims=[heads, head], out_dim=feature)[0], feature)


def _distances(queries: Dim, keys: Dim, query_offset: int | Tensor | None) -> tuple[Tensor, Dim]:
    """Each distance from a query to a key, in rising order: from the last query to the first key, and so on."""
    offset = 0 if query_offset is None else query_offset
    if queries == single_step_dim:  # without an offset, the step is the last key
        first = 1 - size_of(keys) if isinstance(offset, int) and not offset else -offset
        return combine_bc(range_over_dim(keys), "add", first), keys
    dim = (queries - 1 + keys).alias("distance")
    return combine_bc(range_over_dim(dim), "sub", combine_bc(size_of(queries) - 1, "add", offset)), dim


def relative_positional_encoding(
    *,
    query_spatial_dim: Dim,
    key_value_spatial_dim: Dim,
    feat_dim: Dim,
    query_offset: int | Tensor | None = 0,
    dtype: str | None = None,
    device: object = None,
) -> tuple[Tensor, Dim]:
    """Sinusoids of each distance from a query to a key, and their dim. For T frames there are 2T - 1, centred on 0."""
    is_step = query_spatial_dim == single_step_dim
    key = "relative", query_spatial_dim, is_step, key_value_spatial_dim, feat_dim, query_offset, dtype
    distances, dim = _distances(query_spatial_dim, key_value_spatial_dim, query_offset)
    if (encoding := _shared.get((key, dim))) is None:
        encoding = _sinusoids(distances, feat_dim, 2 * math.log(1e4) / static_size(feat_dim, "feat_dim"), dtype)
        _shared.set((key, dim), encoding)
    return encoding, dim


class LearnedRelativePositionalEncoding(Module):
    """As `relative_positional_encoding`, from the rows of `pos_emb`. Beyond `clipping`, the outer ones serve."""

    @returnn_arguments("dtype causal")
    def __init__(self, feat_dim: Dim, *, clipping: int = 16) -> None:
        self.feat_dim, self.clipping = feat_dim, checked("clipping", clipping, Count)
        self.clipped_spatial_dim = Dim(2 * self.clipping + 1, name="distance")
        self.pos_emb = Parameter([self.clipped_spatial_dim, feat_dim], initial=Glorot())

    def __call__(
        self, *, query_spatial_dim: Dim, key_value_spatial_dim: Dim, query_offset: int | Tensor | None = None
    ) -> tuple[Tensor, Dim]:
        distances, dim = _distances(query_spatial_dim, key_value_spatial_dim, query_offset)
        rows = clip_by_value(distances, -self.clipping, self.clipping) + self.clipping
        return with_feature(gather(self.pos_emb, indices=rows, axis=self.clipped_spatial_dim), self.feat_dim), dim
