"""`Parameter`: a tensor that a checkpoint stores."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from tflayers.errors import show
from tflayers.frontend.core.errors import checked, placed, user_call, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend, eager_backend, is_executing_eagerly
from tflayers.frontend.core.tensor import Operand, Tensor, as_dims, broadcast_to, is_float, static_size
from tflayers.frontend.init import Distribution, ParamInit
from tflayers.frontend.ops.creation import as_number, cast, convert_to_tensor
from tflayers.layers.core.initializers import Initializer
from tflayers.options import NonNegative
from tflayers.tensor import Dim


class Parameter(Tensor):
    """It is named by its attribute path in the model, and starts from `initial`: by default zeros.

    An `auxiliary` one, such as a running mean, is not trained unless `trainable` says so. `weight_decay` times its
    squares is added to a compiled network's loss.
    """

    @returnn_arguments("non_critical_for_restore dims_or_tensor raw_tensor")
    def __init__(
        self,
        dims: Sequence[Dim] | Tensor,
        dtype: str | None = None,
        *,
        sparse_dim: Dim | None = None,
        trainable: bool | None = None,
        auxiliary: bool = False,
        weight_decay: float | None = 0.0,
        initial: Any = None,
        device: object = None,
    ) -> None:
        if isinstance(dims, Tensor):
            dtype, sparse_dim, initial = dtype or dims.dtype, sparse_dim or dims.sparse_dim, dims
            dims = dims.dims
        self.shape = tuple(static_size(dim, "dims") for dim in as_dims(dims, "dims"))
        super().__init__("parameter", as_dims(dims, "dims"), dtype, sparse_dim=sparse_dim)
        self.trainable: bool | None = checked("trainable", trainable, bool | None)
        self.auxiliary: bool = checked("auxiliary", auxiliary, bool)
        self.weight_decay: float | None = checked("weight_decay", weight_decay, NonNegative | None)
        self.origin = user_call()[0]
        self.value: Any = None  # the eager backend's, from its first use
        self.initial = initial

    @property
    def is_trained(self) -> bool:
        return is_float(self.dtype) and (not self.auxiliary if self.trainable is None else self.trainable)

    @property
    def raw_tensor(self) -> Any:
        return backend().parameter(self)

    @raw_tensor.setter
    def raw_tensor(self, value: Any) -> None:
        self.initial = np.array(value.detach().cpu() if hasattr(value, "requires_grad") else value)
        if hasattr(value, "requires_grad") and is_executing_eagerly():
            self.value = backend().constant(value, self)

    @property
    def initial(self) -> Any:
        """A number, an array, an object of `rf.init`, a constant or random tensor, or an initializer of the layers."""
        return self._initial

    @initial.setter
    def initial(self, given: Any) -> None:
        start: Any = given.described(self.shape) if isinstance(given, Distribution) else given
        start = start(self.dims, self.dtype) if isinstance(start, ParamInit) else start
        start = self._start_from(start) if isinstance(start, Tensor) else start
        start = np.array(start.detach().cpu()) if hasattr(start, "requires_grad") else start
        if start is not None:
            start = start if (number := as_number(start)) is None else number
            with placed():
                checked("initial", start, Initializer).check("initial", self.shape)
        self._initial, self.initializer, self.value = given, start, None

    def _start_from(self, x: Tensor) -> Any:
        if x.remaining_dims(self.dims):
            raise user_error(f"'initial' is {x}, which has more dims than the parameter {self}")
        start = eager_backend().array(x) if x.initializer is None and is_executing_eagerly() else x.initializer
        if start is None:
            raise user_error(f"a parameter cannot start from the computed {x}. Compute it with NumPy, or use rf.init.")
        if not isinstance(start, np.ndarray):
            return start
        start = start.transpose([x.dims.index(dim) for dim in self.dims if dim in x.dims])
        return start[tuple(slice(None) if dim in x.dims else None for dim in self.dims)]

    def assign(self, value: Any) -> None:
        """The rest of the step reads the new value. A compiled network keeps it after a training step only."""
        x = convert_to_tensor(value, dims=self.dims if as_number(value) is None else None, dtype=self.dtype)
        if extra := x.remaining_dims(self.dims):
            raise user_error(f"{show(x)} cannot be assigned to {self}. Reduce {extra[0]!r} first.")
        backend().assign(self, broadcast_to(cast(x, self.dtype), self.dims).copy())

    def assign_add(self, value: Operand) -> None:
        self.assign(self + value)

    def __deepcopy__(self, memo: object) -> Parameter:
        """A parameter of its own. Unless it has values already, it draws others."""
        twin = copy.copy(self)
        twin.value = None if self.value is None else self.value.detach().clone()
        return twin
