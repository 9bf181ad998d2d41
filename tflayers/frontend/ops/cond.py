"""`cond`: one of two branches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tflayers.errors import show
from tflayers.frontend.backends.layers import LayersBackend
from tflayers.frontend.core.dims import has_lengths
from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.session import backend, eager_backend
from tflayers.frontend.core.structures import Path, differing_dims, flattened, need_alike, rebuilt, spell_path
from tflayers.frontend.core.tensor import Tensor, broadcast_to, like, need_bool
from tflayers.frontend.ops.creation import as_number, cast, with_tensors
from tflayers.frontend.ops.elementwise import common_dims, common_dtype, where
from tflayers.frontend.ops.lengths import new_dim
from tflayers.frontend.ops.masks import size_of, size_tensor
from tflayers.frontend.ops.reshape import resized
from tflayers.tensor import Dim


def cond(pred: bool | Tensor, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """The result of one of two functions, which may be nested. `pred` is one bool for the whole batch."""
    if not callable(true_fn) or not callable(false_fn):
        raise user_error("'true_fn' and 'false_fn' must be functions. Write `lambda: ...`, or use rf.where.")
    if isinstance(truth := as_number(pred), bool):
        return true_fn() if truth else false_fn()
    if (pred := need_bool(pred, "pred")).dims:
        raise user_error(f"'pred' is {pred}, but one branch runs for the whole batch. Use rf.where, or rf.reduce_any.")
    if isinstance(tracer := backend(), LayersBackend):
        return _traced(tracer, pred, (true_fn, false_fn))
    return with_tensors(true_fn() if eager_backend().array(pred) else false_fn())


def _traced(tracer: LayersBackend, pred: Tensor, functions: tuple[Callable[[], Any], ...]) -> Any:
    before, blocks, results, assigned = tracer.assigned, [], [], []
    for function in functions:
        blocks.append(tracer.new_block(repeats=False))
        tracer.assigned = dict(before)
        try:
            with tracer.inside(blocks[-1]):
                results.append(with_tensors(function()))
        finally:
            assigned.append({key: value for key, value in tracer.assigned.items() if before.get(key) is not value})
            tracer.assigned = before
    changed = list({**assigned[0], **assigned[1]})
    wholes = [(result, [own.get(key, key) for key in changed]) for result, own in zip(results, assigned, strict=True)]
    need_alike(flattened(results[0]), flattened(results[1]), "the true branch", "the false branch")
    sides = list(map(flattened, wholes))
    for path, leaf in (item for side in sides for item in side.items()):
        for dim in leaf.dims if isinstance(leaf, Tensor) else [leaf] if isinstance(leaf, Dim) else ():
            if not has_lengths(dim):
                raise user_error(
                    f"{_spelt(path)} has {dim!r}, whose lengths a branch makes. Make that Dim before the cond."
                )
    made: dict[tuple[Dim, Dim], Dim] = {}
    for path, a, b in list(differing_dims(*sides)):
        if (a, b) not in made:
            made[a, b] = new_dim(where(pred, size_tensor(a), size_of(b), allow_broadcast_all_sources=True), a.name)
        for block, side, old in zip(blocks, sides, (a, b), strict=True):
            with tracer.inside(block):
                side[path] = made[a, b] if isinstance(side[path], Dim) else resized(side[path], old, made[a, b])
    paths = [path for path in sides[0] if _is_chosen(path, sides[0][path], sides[1][path])]
    for path in paths:
        values = [side[path] for side in sides]
        dtype = common_dtype(values)
        dims = common_dims(values, None)
        for block, side in zip(blocks, sides, strict=True):
            with tracer.inside(block):
                side[path] = broadcast_to(cast(side[path], dtype), dims)
    if paths:
        branches = [(block, [side[path] for path in paths]) for block, side in zip(blocks, sides, strict=True)]
        for path, raw in zip(paths, tracer.cond(pred, branches), strict=True):
            sides[0][path] = like(sides[0][path]).holding(raw)
    result, values = rebuilt(wholes[0], sides[0])
    tracer.assigned.update(zip(changed, values, strict=True))
    return result


def _spelt(path: Path) -> str:
    return spell_path("the result", path[1:])


def _is_chosen(path: Path, a: Any, b: Any) -> bool:
    """Whether the leaf must be a result of the layer. Otherwise both branches must give the same."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return True
    if isinstance(a, Tensor) or isinstance(b, Tensor) or a != b:
        raise user_error(f"{_spelt(path)} is {show(a)} in the true branch, but {show(b)} in the false branch")
    return False
