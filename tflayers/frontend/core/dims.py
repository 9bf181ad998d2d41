"""What the backend knows of the lengths of dims.

A backend stores one length for each sequence. A dim is *ragged* if its lengths also vary within a sequence, for example
between the hypotheses of a beam. The backend then stores the largest, and the frontend masks the rest.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Tensor, template, with_dims
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import leaves
from tflayers.tensor.rewriting import detached, substituted, unaliased

_PRIORITY = "in"


def has_lengths(dim: Dim) -> bool:
    return all(map(backend().has_lengths, leaves(dim)))


def is_unset(dim: Dim) -> bool:
    """Whether it is a new dynamic Dim, which the next function to be given it defines."""
    return leaves(dim) == [dim] and not has_lengths(dim)


def need_lengths(dims: Iterable[Dim]) -> None:
    for leaf in (leaf for dim in dims for leaf in leaves(dim)):
        if not backend().has_lengths(leaf):
            fix = "Use rf.feed, or Dim(lengths)." if backend().eager else "Make it a dim of a key in extern_data."
            raise user_error(f"nothing gives the lengths of {leaf!r} here. {fix}")


def has_ragged_lengths(dim: Dim) -> bool:
    return bool(backend().ragged) and any(leaf in backend().ragged for leaf in leaves(dim))


def is_per_sequence(dim: Dim) -> bool:
    """Whether the lengths that the backend stores differ between sequences."""
    return any(backend().per_sequence.get(leaf) for leaf in leaves(dim))


def has_padding(dim: Dim) -> bool:
    return is_per_sequence(dim) or has_ragged_lengths(dim)


def batched_for(x: Tensor, dims: Iterable[Dim]) -> Tensor:
    """`x` with the batch, if what is done along `dims` depends on each sequence's length."""
    return with_dims(x, [batch_dim]) if batch_dim not in x.dims and any(map(is_per_sequence, dims)) else x


def bound_of(dim: Dim) -> Tensor:
    """The lengths that the backend stores. For a ragged dim, that is the largest within each sequence."""
    need_lengths([dim])
    out = template([batch_dim] if is_per_sequence(dim) else [], "int32")
    return out.holding(backend().lengths(dim, out))


def note_lengths(dim: Dim, lengths: Tensor) -> None:
    """Records whether a dim's lengths vary between sequences, and whether they are ragged."""
    facts, key = backend(), detached(dim)
    facts.per_sequence[key] = batch_dim in lengths.dims
    facts.ragged.pop(key, None)
    if lengths.remaining_dims(batch_dim):
        facts.ragged[key] = lengths


def by_lengths(dim: Dim) -> Dim:
    """A canonical form of `dim`: all dims that were made from the same tensor of lengths give the first of them."""
    given, dim = backend().given, unaliased(dim)
    twins = {
        leaf: next(other for other, raw in given.items() if raw is given[leaf]) for leaf in leaves(dim) if leaf in given
    }
    return substituted(dim, twins)


def unused_alias(dim: Dim, *tensors: Tensor) -> Dim:
    """Another axis of the same lengths, which none of the tensors has."""
    taken = {other for x in tensors for other in x.dims}
    return next(new for count in itertools.count() if (new := dim.alias(f"apart{count}")) not in taken)


def dim_match_priority_when_needed(dim: Dim, *other_dims: Dim) -> Dim:
    """For the input axis of a square weight: a stand-in for `dim` that `matmul` and `conv` take for `dim` itself."""
    return dim.alias(_PRIORITY) if dim in other_dims else dim


def matching(x: Tensor, dim: Dim) -> Dim:
    """What `dim` is called in the weight `x`."""
    return stand_in if isinstance(dim, Dim) and (stand_in := dim.alias(_PRIORITY)) in x.dims else dim
