"""The lengths of dims as tensors, and the masks that follow from them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from tflayers.frontend.core.dims import bound_of, has_padding, has_ragged_lengths, need_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.returnn_arguments import returnn_arguments
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Operand, Tensor, as_dims, template, with_dims
from tflayers.frontend.ops.creation import cast, convert_to_tensor
from tflayers.frontend.ops.elementwise import combine_bc, compare_bc, maximum, where
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import evaluate, leaves


def size_of(dim: Dim) -> int | Tensor:
    """The size of a static dim, or else the lengths."""
    if dim.dimension is not None:
        return dim.dimension
    if not has_ragged_lengths(dim):
        return bound_of(dim)
    need_lengths([dim])
    ragged = backend().ragged
    known = {leaf: ragged[leaf] if leaf in ragged else bound_of(leaf) for leaf in leaves(dim)}
    common = [other for size in known.values() for other in size.dims]
    size: Tensor = evaluate(dim, {leaf: with_dims(size, common) for leaf, size in known.items()}, maximum)
    return size


def size_tensor(dim: Dim) -> Tensor:
    return convert_to_tensor(size_of(dim))


def range_over_dim(dim: Dim, *, dtype: str | None = None, device: object = None) -> Tensor:
    """0, 1, 2, ... along `dim`. As whole numbers, they are indices of that dim."""
    need_lengths([checked("dim", dim, Dim)])
    if dim == batch_dim or dim in backend().joined:
        raise user_error("a sequence has no position in the batch: its result must not depend on its neighbours")
    out = template([dim], "int32", dim)
    return cast(out.holding(backend().positions(dim, out)), dtype or "int32")


@returnn_arguments("like")
def sequence_mask(dims: Dim | Sequence[Dim], *, device: object = None) -> Tensor:
    """True where no dim is in its padding."""
    masks = [compare_bc(range_over_dim(dim), "less", size_of(dim)) for dim in as_dims(dims, "dims") if has_padding(dim)]
    return functools.reduce(lambda a, b: combine_bc(a, "logical_and", b), masks or [convert_to_tensor(True)])


def mask_ragged(x: Tensor, dims: Iterable[Dim], value: Operand) -> Tensor:
    """`x` with `value` in the padding of those of `dims` that are ragged. The backend masks the others itself."""
    ragged = [dim for dim in dims if has_ragged_lengths(dim)]
    return copy_masked(x, value, ragged) if ragged else x


def copy_masked(x: Tensor, value: Operand, dims: Sequence[Dim]) -> Tensor:
    return where(sequence_mask(dims), x, value, allow_broadcast_all_sources=True)
