"""The modules around `conv` and `transposed_conv`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from tflayers.frontend.core.dims import dim_match_priority_when_needed
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.tensor import Tensor, as_dims, static_size
from tflayers.frontend.init import Glorot
from tflayers.frontend.nn.module import Module
from tflayers.frontend.nn.parameter import Parameter
from tflayers.frontend.ops.conv import Paddings, Sizes, Steps, conv, sizes_of, transposed_conv, windows_of
from tflayers.options import PositiveInt
from tflayers.tensor import Dim


class _Filtering(Module):
    nd: ClassVar[int]

    def __init__(self, in_dim: Dim, out_dim: Dim, filter_size: Sizes, channels: Sequence[Dim], with_bias: bool) -> None:
        """`channels` are the filter's first two dims."""
        self.in_dim, self.out_dim, self.with_bias = in_dim, out_dim, checked("with_bias", with_bias, bool)
        sizes = sizes_of(filter_size, self.nd, "filter_size")
        given = filter_size if isinstance(filter_size, Sequence) else [filter_size] * self.nd
        self.filter_size: list[Dim] = []
        for own, size in zip(given, sizes, strict=True):
            is_usable = isinstance(own, Dim) and own not in (*channels, *self.filter_size)
            self.filter_size.append(own if is_usable else Dim(size, name=f"filter{len(self.filter_size)}"))  # type: ignore[arg-type]
        start = Glorot().described([*sizes, *(static_size(dim, "in_dim") for dim in channels)])
        self.filter = Parameter([*channels, *self.filter_size], initial=start)
        self.bias = Parameter([out_dim]) if with_bias else None

    def _arguments(self, in_spatial_dims: Sequence[Dim]) -> dict[str, Any]:
        if len(dims := as_dims(in_spatial_dims, "in_spatial_dims")) != self.nd:
            raise user_error(f"'in_spatial_dims' must hold {self.nd} dims, but holds {len(dims)}")
        weights = {"filter": self.filter, "filter_size": self.filter_size, "bias": self.bias}
        return {"in_dim": self.in_dim, "out_dim": self.out_dim, "in_spatial_dims": dims, **weights}


class _Conv(_Filtering):
    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim,
        filter_size: Sizes,
        *,
        padding: Paddings,
        strides: Steps = None,
        dilation_rate: Steps = None,
        groups: int | None = None,
        with_bias: bool = True,
    ) -> None:
        count = checked("groups", 1 if groups is None else groups, PositiveInt)
        inputs, outputs = static_size(in_dim, "in_dim"), static_size(out_dim, "out_dim")
        if inputs % count or outputs % count:
            raise user_error(f"'groups' is {groups}, which must divide the {inputs} inputs and the {outputs} outputs")
        windows_of([Dim() for _ in range(self.nd)], filter_size, "filter_size", strides, dilation_rate, padding)
        self.padding, self.strides, self.dilation_rate, self.groups = padding, strides, dilation_rate, groups
        self.filter_in_dim = dim_match_priority_when_needed(in_dim // count, out_dim)
        super().__init__(in_dim, out_dim, filter_size, [out_dim, self.filter_in_dim], with_bias)

    def __call__(
        self, source: Tensor, *, in_spatial_dims: Sequence[Dim], out_spatial_dims: Sequence[Dim] | None = None
    ) -> tuple[Tensor, Any]:
        return conv(
            source,
            **self._arguments(in_spatial_dims),
            out_spatial_dims=out_spatial_dims,
            padding=self.padding,
            strides=self.strides,
            dilation_rate=self.dilation_rate,
            groups=self.groups,
        )


class _TransposedConv(_Filtering):
    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim,
        filter_size: Sizes,
        *,
        padding: str,
        remove_padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int | None] | None = None,
        strides: Steps = None,
        with_bias: bool = True,
    ) -> None:
        static_size(in_dim, "in_dim")
        static_size(out_dim, "out_dim")
        self.padding, self.strides = padding, strides
        self.remove_padding, self.output_padding = remove_padding, output_padding
        self.filter_in_dim = dim_match_priority_when_needed(in_dim, out_dim)
        super().__init__(in_dim, out_dim, filter_size, [self.filter_in_dim, out_dim], with_bias)

    def __call__(
        self, source: Tensor, *, in_spatial_dims: Sequence[Dim], out_spatial_dims: Sequence[Dim] | None = None
    ) -> tuple[Tensor, Any]:
        return transposed_conv(
            source,
            **self._arguments(in_spatial_dims),
            out_spatial_dims=out_spatial_dims,
            padding=self.padding,
            remove_padding=self.remove_padding,
            output_padding=self.output_padding,
            strides=self.strides,
        )


class _OneAxis(_Filtering):
    nd = 1

    def __call__(
        self, source: Tensor, *, in_spatial_dim: Dim, out_spatial_dim: Dim | None = None
    ) -> tuple[Tensor, Dim]:
        given = None if out_spatial_dim is None else [out_spatial_dim]
        y, (dim,) = super().__call__(source, in_spatial_dims=[in_spatial_dim], out_spatial_dims=given)
        return y, dim


class Conv1d(_OneAxis, _Conv):  # type: ignore[misc]
    """Convolution over one axis. `filter` is out, in / groups, then its own axis."""


class Conv2d(_Conv):
    nd = 2


class Conv3d(_Conv):
    nd = 3


class TransposedConv1d(_OneAxis, _TransposedConv):  # type: ignore[misc]
    """Upsamples one axis by `strides`: by default the filter's size. `filter` is in, out, then its own axis."""


class TransposedConv2d(_TransposedConv):
    nd = 2


class TransposedConv3d(_TransposedConv):
    nd = 3
