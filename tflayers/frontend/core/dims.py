"""The lengths of dims, as tensors.

A backend knows one length for each sequence. Where lengths vary within a sequence, as between hypotheses, it knows
their largest, and the frontend masks the rest: such a dim is called finer.
"""

from __future__ import annotations

import functools
import itertools
import math
import types
import weakref
from collections.abc import Iterable, Sequence

import tflayers.frontend as rf
from tflayers.frontend.core.errors import checked, mistake
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Operand, Tensor, as_dims, need_int, template, with_dims
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import evaluate, leaves
from tflayers.tensor.rewriting import detached, substituted, unaliased

_PRIORITY = "in"
_templates: weakref.WeakKeyDictionary[Dim, Tensor] = weakref.WeakKeyDictionary()  # what a Dim was made from


def has_lengths(dim: Dim) -> bool:
    return all(map(backend().has_lengths, leaves(dim)))


def is_unset(dim: Dim) -> bool:
    """Whether it is a new dynamic Dim, which the next function to be given it defines."""
    return leaves(dim) == [dim] and not has_lengths(dim)


def need_lengths(dims: Iterable[Dim]) -> None:
    for leaf in (leaf for dim in dims for leaf in leaves(dim)):
        if not backend().has_lengths(leaf):
            fix = "Use rf.feed, or Dim(lengths)." if backend().eager else "Make it a dim of a key in extern_data."
            raise mistake(f"nothing gives the lengths of {leaf!r} here. {fix}")


def is_finer(dim: Dim) -> bool:
    return bool(backend().finer) and any(leaf in backend().finer for leaf in leaves(dim))


def is_per_sequence(dim: Dim) -> bool:
    """Whether the backend's lengths differ between sequences."""
    return any(backend().per_sequence.get(leaf) for leaf in leaves(dim))


def is_ragged(dim: Dim) -> bool:
    return is_per_sequence(dim) or is_finer(dim)


def batched_for(x: Tensor, dims: Iterable[Dim]) -> Tensor:
    """`x` with the batch, if what is done along `dims` depends on each sequence's length."""
    return with_dims(x, [batch_dim]) if batch_dim not in x.dims and any(map(is_per_sequence, dims)) else x


def bound_of(dim: Dim) -> Tensor:
    need_lengths([dim])
    out = template([batch_dim] if is_per_sequence(dim) else [], "int32")
    return out.holding(backend().lengths(dim, out))


def size_of(dim: Dim) -> int | Tensor:
    """The size of a static dim, or else the lengths."""
    if dim.dimension is not None:
        return dim.dimension
    if not is_finer(dim):
        return bound_of(dim)
    need_lengths([dim])
    finer = backend().finer
    known = {leaf: finer[leaf] if leaf in finer else bound_of(leaf) for leaf in leaves(dim)}
    common = [other for size in known.values() for other in size.dims]
    size: Tensor = evaluate(dim, {leaf: with_dims(size, common) for leaf, size in known.items()}, rf.maximum)
    return size


def size_tensor(dim: Dim) -> Tensor:
    return rf.convert_to_tensor(size_of(dim))


def width_of(dim: Dim) -> int | Tensor:
    size = size_of(dim)
    return size if isinstance(size, int) else rf.reduce_max(size, axis=size.dims)


def set_lengths(dim: Dim, lengths: Tensor | Sequence[int]) -> None:
    """Gives a new dynamic Dim its lengths: a tensor of whole numbers, or a list with one for each sequence."""
    if leaves(checked("dim", dim, Dim)) != [dim] or (has_lengths(dim) and not backend().eager):
        raise mistake(f"{dim!r} has its lengths already. Use a new Dim(None).")
    if not isinstance(lengths, Tensor):
        lengths = rf.convert_to_tensor(lengths, dims=[batch_dim])
    raw, lengths = need_int(lengths, "lengths").raw_tensor, rf.cast(lengths, "int32")
    backend().set_lengths(dim, rf.reduce_max(lengths, axis=lengths.remaining_dims(batch_dim)))
    note_lengths(dim, lengths)
    backend().given[detached(dim)] = raw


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


def note_lengths(dim: Dim, lengths: Tensor) -> None:
    """Records what the lengths depend on, for a dim whose largest ones the backend has."""
    facts, key = backend(), detached(dim)
    facts.per_sequence[key] = batch_dim in lengths.dims
    facts.finer.pop(key, None)
    if lengths.remaining_dims(batch_dim):
        facts.finer[key] = lengths


def new_dim(lengths: Tensor, name: str, given: Dim | None = None) -> Dim:
    """A dim with these lengths: `given`, unless that has lengths of its own."""
    dim = given if given is not None and is_unset(given) else Dim(name=name)
    set_lengths(dim, lengths)
    return dim


def by_lengths(dim: Dim) -> Dim:
    """Of the dims that were made from one tensor of lengths, the first stands for all."""
    given, dim = backend().given, unaliased(dim)
    twins = {
        leaf: next(other for other, raw in given.items() if raw is given[leaf]) for leaf in leaves(dim) if leaf in given
    }
    return substituted(dim, twins)


def whole_batch(dim: Dim) -> Dim:
    """A dim that is as long, for every sequence, as `dim` is for the longest."""
    if not is_ragged(dim):
        return dim
    if dim not in backend().widths or not has_lengths(backend().widths[dim]):
        backend().widths[detached(dim)] = new_dim(rf.convert_to_tensor(width_of(dim)), f"max({dim.name})")
    return backend().widths[dim]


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


def range_over_dim(dim: Dim, *, dtype: str | None = None, device: object = None) -> Tensor:
    """0, 1, 2, ... along `dim`. As whole numbers, they are indices of that dim."""
    need_lengths([checked("dim", dim, Dim)])
    if dim == batch_dim or dim in backend().joined:
        raise mistake("a sequence has no position in the batch: its result must not depend on its neighbours")
    out = template([dim], "int32", dim)
    return rf.cast(out.holding(backend().positions(dim, out)), dtype or "int32")


def sequence_mask(dims: Dim | Sequence[Dim], *, device: object = None) -> Tensor:
    """True where no dim is in its padding."""
    masks = [
        rf.compare_bc(range_over_dim(dim), "less", size_of(dim)) for dim in as_dims(dims, "dims") if is_ragged(dim)
    ]
    return functools.reduce(lambda a, b: rf.combine_bc(a, "logical_and", b), masks or [rf.convert_to_tensor(True)])


def masked_finer(x: Tensor, dims: Iterable[Dim], value: Operand) -> Tensor:
    """`x` with `value` wherever it is padding along `dims` and the backend cannot know."""
    finer = [dim for dim in dims if is_finer(dim)]
    return rf.where(sequence_mask(finer), x, value, allow_broadcast_all_sources=True) if finer else x


def num_elements_of_shape(dims: Dim | Sequence[Dim], *, use_mask: bool = True, device: object = None) -> int | Tensor:
    """The number of real positions. It is one for each sequence, unless `dims` hold the batch or none is dynamic.

    Without `use_mask`, the padding of the whole batch counts too.
    """
    dims = as_dims(dims, "dims")
    if not checked("use_mask", use_mask, bool):
        return math.prod(map(width_of, dims))
    if all(dim.is_static() for dim in dims):
        return math.prod(dim.dimension or 0 for dim in dims)
    counted = dims if any(map(is_finer, dims)) else [dim for dim in dims if not dim.is_static()]
    others = math.prod(dim.dimension or 0 for dim in dims if dim not in counted)
    return rf.reduce_sum(rf.constant(others, dims=counted), axis=counted)


Dim._frontend = types.SimpleNamespace(
    is_tensor=lambda value: isinstance(value, Tensor),
    set_lengths=_take_lengths,
    assignable_lengths=_assignable_lengths,
    width_as_number=_width_as_number,
    size_tensor=size_tensor,
    width_of=width_of,
)
