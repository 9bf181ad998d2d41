"""`TensorArray`: a list of tensors that a loop can extend."""

from __future__ import annotations

import copy
from typing import Any, Self

from tflayers.frontend.core.dims import is_unset
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.structures import State
from tflayers.frontend.core.tensor import Tensor, need_tensor, own_axis_of
from tflayers.frontend.ops.concat import cum_concat_step
from tflayers.frontend.ops.creation import zeros
from tflayers.frontend.ops.gather import gather
from tflayers.frontend.ops.reshape import renamed, replace_dim, resized
from tflayers.tensor import Dim, batch_dim

__all__ = ["TensorArray"]


class TensorArray(State):
    """Tensors with the dims of `tensor_template`. It may be part of a loop's state, and needs no `capacity`.

    `push_back` copies the entries so far. So to collect each step's result, return that from the body of `scan`.
    """

    def __init__(self, tensor_template: Tensor, *, capacity: int | None = None) -> None:
        x, none = checked("tensor_template", tensor_template, Tensor), Dim(0, name="entries")
        entries = zeros([none, *x.dims], dtype=x.dtype, sparse_dim=x.sparse_dim, feature_dim=x.feature_dim)
        super().__init__(entries=entries, axis=none)

    def _holding(self, entries: Tensor, axis: Dim) -> Self:
        twin = copy.copy(self)
        twin.update(entries=entries, axis=axis)
        return twin

    @classmethod
    def unstack(cls, tensor: Tensor, *, axis: Dim) -> Self:
        """An entry for each position of `axis`."""
        x, own = replace_dim(tensor, in_dim=own_axis_of(need_tensor(tensor, "tensor"), axis))
        return cls.__new__(cls)._holding(x, own)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return super().__getitem__(index)
        return gather(self._filled(), indices=index, axis=self.axis)

    def push_back(self, tensor: Tensor) -> Self:
        """A new array, with one more entry."""
        if extra := need_tensor(tensor, "tensor").remaining_dims([batch_dim, *self.entries.dims]):
            raise user_error(f"{tensor} has {extra[0]!r}, which the array's 'tensor_template' has not")
        return self._holding(*cum_concat_step(tensor, prev_accum=self.entries, axis=self.axis))

    def stack(self, *, axis: Dim) -> Tensor:
        """The entries along `axis`. If that has lengths already, each sequence is cut to its own."""
        return (renamed if is_unset(checked("axis", axis, Dim)) else resized)(self._filled(), self.axis, axis)

    def _filled(self) -> Tensor:
        if self.axis.dimension == 0:
            raise user_error("the TensorArray is empty. Use what push_back returns: it does not change the array.")
        return need_tensor(self.entries)
