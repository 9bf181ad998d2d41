"""Gives new dynamic dims their lengths."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.frontend.core.dims import has_lengths, has_padding, is_unset, note_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Tensor, need_int
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.reduce import reduce_max, width_of
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import leaves
from tflayers.tensor.rewriting import detached


def set_lengths(dim: Dim, lengths: Tensor | Sequence[int]) -> None:
    """Gives a new dynamic Dim its lengths: a tensor of whole numbers, or a list with one for each sequence."""
    if leaves(checked("dim", dim, Dim)) != [dim] or (has_lengths(dim) and not backend().eager):
        raise user_error(f"{dim!r} has its lengths already. Use a new Dim(None).")
    if not isinstance(lengths, Tensor):
        lengths = convert_to_tensor(lengths, dims=[batch_dim])
    raw, lengths = need_int(lengths, "lengths").raw_tensor, cast(lengths, "int32")
    backend().set_lengths(dim, reduce_max(lengths, axis=lengths.remaining_dims(batch_dim)))
    note_lengths(dim, lengths)
    backend().given[detached(dim)] = raw


def new_dim(lengths: Tensor, name: str, given: Dim | None = None) -> Dim:
    """A dim with these lengths: `given`, unless that has lengths of its own."""
    dim = given if given is not None and is_unset(given) else Dim(name=name)
    set_lengths(dim, lengths)
    return dim


def whole_batch(dim: Dim) -> Dim:
    """A dim whose length, for every sequence, is the padded length of `dim`."""
    if not has_padding(dim):
        return dim
    if dim not in backend().widths or not has_lengths(backend().widths[dim]):
        backend().widths[detached(dim)] = new_dim(convert_to_tensor(width_of(dim)), f"max({dim.name})")
    return backend().widths[dim]
