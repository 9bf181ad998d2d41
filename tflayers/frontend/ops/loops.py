"""`while_loop` and `scan`. A sequence's state stops changing at its own last step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tflayers.errors import show
from tflayers.frontend.backends.layers import LayersBackend
from tflayers.frontend.core.backend import LoopControl
from tflayers.frontend.core.dims import has_padding, is_unset, need_lengths, note_lengths
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend, eager_backend
from tflayers.frontend.core.structures import flattened, map_leaves, need_alike, rebuilt, spell_path
from tflayers.frontend.core.tensor import Tensor, as_dims, broadcast_to, need_bool, need_int, own_axis_of, with_dims
from tflayers.frontend.nested import mask_nested
from tflayers.frontend.ops.concat import stack
from tflayers.frontend.ops.creation import as_number, cast, constant, convert_to_tensor, with_tensors
from tflayers.frontend.ops.elementwise import combine_bc, compare_bc
from tflayers.frontend.ops.gather import raw_gather
from tflayers.frontend.ops.lengths import set_lengths
from tflayers.frontend.ops.loop_tracing import BodyResult, Step, any_per_sequence, check_next, traced_loop
from tflayers.frontend.ops.masks import size_of
from tflayers.frontend.ops.reshape import resized
from tflayers.frontend.tensor_array import TensorArray
from tflayers.options import Count
from tflayers.tensor import Dim, batch_dim


def _truth(value: object) -> Tensor:
    return need_bool(value if as_number(value) is None else convert_to_tensor(value), "the result of cond")


def _held(state: Any, later: Any, live: Tensor) -> Any:
    """The next state, which for a sequence that has ended is the one that it had."""
    before = flattened(state)
    after = check_next(before, flattened(with_tensors(later)))
    if live.remaining_dims(batch_dim) or (live.dims and backend().eager):
        return mask_nested(rebuilt(state, after), mask=live, mask_value=state)
    # A compiled loop holds each sequence's state itself. A mask would put all state in a cycle, and so stop hoisting.
    for path, y in after.items():
        if isinstance(y, Tensor) and y.raw_tensor is not before[path].raw_tensor:
            after[path] = with_dims(y, live.dims)
    return rebuilt(state, after)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any) -> Any:
    """`state = body(state)` while `cond(state)`. Where that has dims, each of their positions stops by itself."""
    state = with_tensors(initial)

    def step(loop: Any, _: Any) -> BodyResult:
        later = _held(loop["state"], body(loop["state"]), loop["live"])
        going = _truth(cond(later))
        return BodyResult({"state": later, "live": combine_bc(loop["live"], "and", going)}, [], going)

    live = _truth(cond(state))
    return _run(step, {"state": state, "live": live}, None, Dim(name="steps"), LoopControl(live))[0]["state"]


def scan(
    *,
    spatial_dim: Dim | None = None,
    cond_dims: Sequence[Dim] | None = None,
    cond_before_body: bool = True,
    initial: Any = None,
    xs: Any = None,
    ys: Any = None,
    cond: Callable[[Any, Any], Any] | None = None,
    body: Callable[[Any, Any], tuple[Any, Any]],
    max_seq_len: int | Tensor | None = None,
    return_tensor_arrays: bool = False,
) -> tuple[Any, Any, Dim]:
    """Runs `y, state = body(x, state)` for each frame `x` of `xs`, or else while `cond(x, state)`.

    Returns all `y` along the steps' dim, the last state, and that dim. `ys` may give templates that `y` must fit.
    """
    axis = Dim(name="steps") if spatial_dim is None else checked("spatial_dim", spatial_dim, Dim)
    if is_new := is_unset(axis):
        if xs is not None or (cond is None and max_seq_len is None):
            raise user_error("nothing gives the steps. Give a 'spatial_dim' that has lengths, or 'cond' and no 'xs'.")
    elif cond is not None or max_seq_len is not None:
        raise user_error(f"{axis!r} gives the steps, so leave out 'cond' and 'max_seq_len', or give a new Dim(None)")
    else:
        need_lengths([axis])
    for x in flattened(xs).values():
        if isinstance(x, Tensor):
            own_axis_of(x, axis, "spatial_dim")
    limit = max_seq_len if is_new else size_of(axis)
    limit = need_int(limit, "max_seq_len") if isinstance(limit, Tensor) else checked("max_seq_len", limit, Count | None)
    shaped: list[Any] = [None]  # the nesting of y

    def asked(state: Any) -> Tensor | None:
        return None if cond is None else _truth(cond(None, state))

    def is_live(going: Tensor | None, count: Tensor) -> Tensor:
        live = _truth(True) if going is None else going
        return live if limit is None else combine_bc(live, "and", compare_bc(count, "<", limit))

    def step(loop: Any, x: Any) -> BodyResult:
        if not isinstance(result := body(x, loop["state"]), tuple | list) or len(result) != 2:
            raise user_error(f"'body' must return (y, state), not {show(result)}")
        shaped[0] = y = _fitted(with_tensors(result[0]), ys)
        state, count = _held(loop["state"], result[1], loop["live"]), loop["count"] + cast(loop["live"], "int32")
        live = combine_bc(loop["live"], "and", is_live(going := asked(state), count))
        stacked = [leaf for leaf in flattened(y).values() if leaf is not None]
        return BodyResult({"state": state, "count": count, "live": live}, stacked, going)

    state = with_tensors(initial)
    going = asked(state) if checked("cond_before_body", cond_before_body, bool) else None
    live = with_dims(is_live(going, convert_to_tensor(0)), as_dims(cond_dims or (), "cond_dims"))
    start = {"state": state, "count": constant(0, dims=live.dims), "live": live}
    last, stacked = _run(step, start, xs, axis, LoopControl(going, None, limit) if is_new else None)
    if has_padding(axis):
        stacked = [with_dims(y, [batch_dim] if batch_dim in last["live"].dims else []) for y in stacked]
    as_arrays = checked("return_tensor_arrays", return_tensor_arrays, bool)
    results = (TensorArray.unstack(y, axis=axis) if as_arrays else y for y in stacked)
    return map_leaves(lambda leaf: None if leaf is None else next(results), shaped[0]), last["state"], axis


def _fitted(y: Any, templates: Any) -> Any:
    leaves = flattened(y)
    if templates is not None:
        need_alike(wanted := flattened(templates), leaves, "'ys'", "the body's y")
    for path, leaf in leaves.items():
        if leaf is not None and not isinstance(leaf, Tensor):
            raise user_error(f"{spell_path('y', path)} must be a Tensor, not {show(leaf)}")
        if leaf is not None and templates is not None and isinstance(like := wanted[path], Tensor):
            if leaf.remaining_dims([batch_dim, *like.dims]) or leaf.dtype != like.dtype:
                raise user_error(f"{spell_path('y', path)} is {leaf}, but 'ys' says {like}")
            leaves[path] = broadcast_to(leaf, [*leaf.remaining_dims(like.dims), *like.dims]).copy()
            leaves[path].sparse_dim = like.sparse_dim or leaf.sparse_dim
            leaves[path].feature_dim = like.feature_dim or leaf.feature_dim
    return rebuilt(y, leaves)


def _run(step: Step, start: Any, xs: Any, axis: Dim, control: LoopControl | None) -> tuple[Any, list[Tensor]]:
    """Steps while any of `start["live"]` holds. With a `control`, `axis` is new, and gets the last "count"."""
    counts = control is not None and "count" in start
    if isinstance(tracer := backend(), LayersBackend):
        last, stacked = traced_loop(tracer, step, start, xs, axis, control)
        if counts:
            note_lengths(axis, last["count"])
        return last, stacked
    last, steps = start, list[list[Tensor]]()

    def run(live: Tensor) -> BodyResult:
        with eager_backend().only_for(live):
            frames = map_leaves(lambda x: raw_gather(x, axis, len(steps), "clip") if isinstance(x, Tensor) else x, xs)
            return step(last, frames)

    while eager_backend().array(live := any_per_sequence(last["live"])).any():
        last, ys, _ = run(live)
        steps.append(ys)
    if not steps:  # a step for no sequence shows the dims that the results would have
        later, ys, _ = run(live)
        steps.append(ys)
        last = later if last["live"].dims else last
    if counts:
        set_lengths(axis, last["count"])
    return last, [_stacked(ys, axis) for ys in zip(*steps, strict=True)]


def _stacked(ys: Sequence[Tensor], axis: Dim) -> Tensor:
    if any(not y.dims_set <= ys[-1].dims_set for y in ys):
        raise user_error(f"y has an axis that changes from step to step: {ys[0]} and {ys[-1]}. Carry it in the state.")
    y, steps = stack(ys)
    y = resized(y, steps, axis)
    return broadcast_to(y, [*y.remaining_dims([axis, *ys[-1].dims]), axis, *ys[-1].dims])
