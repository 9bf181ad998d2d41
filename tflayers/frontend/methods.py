"""Connects the methods of `Tensor` and `Dim` to the ops, which those classes lie below and cannot import."""

from __future__ import annotations

import types
import weakref

from tflayers.frontend.core.dims import is_unset
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Tensor, TensorOps, template
from tflayers.frontend.ops.elementwise import abs, combine, compare, logical_not, neg
from tflayers.frontend.ops.lengths import set_lengths
from tflayers.frontend.ops.masks import copy_masked, size_tensor
from tflayers.frontend.ops.reduce import width_of
from tflayers.frontend.run_ctx import get_run_ctx
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.rewriting import detached

_templates: weakref.WeakKeyDictionary[Dim, Tensor] = weakref.WeakKeyDictionary()  # what a Dim was made from


def _take_lengths(dim: Dim, lengths: Tensor) -> None:
    """For `Dim(lengths)`. A template gives them once it is assigned a value."""
    if lengths.raw_tensor is None:
        lengths.lengths_of += (detached(dim),)
        _templates[dim] = lengths
    else:
        set_lengths(dim, lengths)


def _assignable_lengths(dim: Dim) -> Tensor:
    """For `dyn_size_ext`."""
    if is_unset(dim) and backend().eager:
        lengths = _templates[dim].copy_template() if dim in _templates else template([batch_dim], "int32")
    else:
        lengths = size_tensor(dim).copy()
    lengths.lengths_of = (dim,)
    return lengths


def _width_as_number(dim: Dim) -> int | Tensor:
    width = width_of(dim)
    return int(width.raw_tensor) if isinstance(width, Tensor) and backend().eager else width


def connect_methods() -> None:
    Tensor._ops = TensorOps(combine, compare, neg, logical_not, abs, copy_masked, set_lengths, get_run_ctx)
    Dim._frontend = types.SimpleNamespace(
        is_tensor=lambda value: isinstance(value, Tensor),
        set_lengths=_take_lengths,
        assignable_lengths=_assignable_lengths,
        width_as_number=_width_as_number,
        size_tensor=size_tensor,
        width_of=width_of,
    )
