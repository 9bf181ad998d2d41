"""Records a loop's body for the layers backend.

A state may gain dims, a wider dtype or a growing axis in its first steps, as a sum that starts from 0 does. So the body
is recorded again with what the last pass has shown, until it returns the state with the templates that it was given.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tflayers.errors import show
from tflayers.frontend.backends.layers import LayersBackend
from tflayers.frontend.core.backend import LoopControl, LoopState
from tflayers.frontend.core.dims import note_lengths
from tflayers.frontend.core.errors import user_error
from tflayers.frontend.core.structures import Path, differing_dims, flattened, need_alike, rebuilt, spell_path
from tflayers.frontend.core.tensor import Tensor, like, replacing, with_dims
from tflayers.frontend.ops.creation import cast, constant, zeros
from tflayers.frontend.ops.elementwise import common_dtype
from tflayers.frontend.ops.masks import size_tensor
from tflayers.frontend.ops.reduce import reduce_any
from tflayers.layers.loop import Growth
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import leaves

if TYPE_CHECKING:
    from tflayers.frontend.nn.parameter import Parameter


class BodyResult(NamedTuple):
    loop: Any  # the next value of the dict with the user's "state", and with "live" and perhaps "count"
    stacked: list[Tensor]
    going: Tensor | None  # what the user's `cond` says of the next state


Step = Callable[[Any, Any], BodyResult]
"""Takes the loop's dict and the frames."""

_MAX_PASSES = 20


def any_per_sequence(live: Tensor) -> Tensor:
    return reduce_any(live, axis=live.remaining_dims(batch_dim))


def check_next(state: Mapping[Path, Any], later: Mapping[Path, Any]) -> dict[Path, Any]:
    """The next state, with all the dims and the dtype that the state has. It may have more dims, and changed ones."""
    need_alike(state, later, "the state", "the next state")
    changed, result = list(differing_dims(state, later)), dict(later)
    for path, x in state.items():
        y, name = later[path], spell_path("state", path)
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            lost = x.remaining_dims([*y.dims, *(old for at, old, _ in changed if at == path)])
            gained = y.remaining_dims([batch_dim, *x.dims, *(new for at, _, new in changed if at == path)])
            if gained and set(lost) - {batch_dim}:
                raise user_error(
                    f"{name} is {x}, but after a step {y}. Keep its Dims; for one that grows, put it in the state too."
                )
            result[path] = with_dims(cast(y, common_dtype([x, y])), lost)
        elif isinstance(x, Tensor) or isinstance(y, Tensor) or not (x == y or type(x) is type(y) is Dim):
            raise user_error(f"{name} is {show(x)}, but after a step {show(y)}. Only tensors and dims can change.")
    return result


@dataclass
class _StateAxis:
    """An axis whose lengths change from step to step."""

    first: Dim
    sizes: Tensor  # the first lengths, with every dim that they come to vary along
    places: set[Path]


class _Loop:
    """What is known of the state so far. Parameters that the body assigns to are part of it."""

    def __init__(self, tracer: LayersBackend, step: Step, start: Any, xs: Any, axis: Dim) -> None:
        self.tracer, self.step, self.start, self.xs, self.axis = tracer, step, start, xs, axis
        self.firsts = flattened(start)
        self.parameters: list[Parameter] = []
        self.axes: list[_StateAxis] = []
        self.constant: set[Path] = set()  # tensors that the body only hands on, such as an encoder's output
        self.frames = {path: x for path, x in flattened(xs).items() if isinstance(x, Tensor)}

    def _key(self, path: Path) -> str:
        words = [str(key) for key in path if str(key).isidentifier()]
        return f"{words[-1]}_{list(self.firsts).index(path)}"

    def _seen_as(self, dims: list[Dim], raw_of: Callable[[str, Tensor, list[Dim]], Any]) -> dict[Path, Any]:
        """The state, with `dims` for its changing axes."""
        sizes = [like(axis.sizes) for axis in self.axes]
        for number, (size, dim) in enumerate(zip(sizes, dims, strict=True)):
            note_lengths(dim, size.holding(raw_of(f"lengths{number}", size, [])))
            marker = like(size, [dim], dtype="bool")
            raw_of(f"axis{number}", marker, [dim])
        state = dict(self.firsts)
        for path, x in state.items():
            pairs = {axis.first: dim for axis, dim in zip(self.axes, dims, strict=True) if path in axis.places}
            if isinstance(x, Dim):
                state[path] = pairs.get(x, x)
            elif isinstance(x, Tensor) and path not in self.constant:
                out = replacing(x, pairs)
                if all(dim.dimension != 0 for dim in out.dims):
                    state[path] = out.holding(raw_of(self._key(path), out, []))
        return state

    def record(self) -> bool:
        """One pass over the body. Returns whether it has shown nothing new."""
        tracer, before = self.tracer, self.tracer.assigned
        self.block = tracer.new_block(repeats=True)
        self.during = [Dim(name=axis.first.name) for axis in self.axes]
        try:
            with tracer.inside(self.block):
                state = self._seen_as(self.during, tracer.carried)
                handed = before | {one: state["assigned", n] for n, one in enumerate(self.parameters)}
                tracer.assigned, frames = dict(handed), flattened(self.xs)
                for number, (path, x) in enumerate(self.frames.items()):
                    frame = like(x, x.remaining_dims(self.axis))
                    frames[path] = frame.holding(tracer.carried(f"frame{number}", frame, []))
                later, self.stacked, self.going = self.step(rebuilt(self.start, state), rebuilt(self.xs, frames))
                assigned = tracer.assigned
                next_values = {("assigned", n): assigned[one] for n, one in enumerate(self.parameters)}
                self.later = check_next(state, flattened(later) | next_values)
                changes = self._changes(state)
                sizes = {key: size_tensor(key[1]) for key in changes}
        finally:
            tracer.assigned = before
        known = set(self.parameters)  # a list would compare tensors
        new = [one for one, value in assigned.items() if handed.get(one) is not value and one not in known]
        for parameter in new:
            self.firsts["assigned", len(self.parameters)] = parameter.copy()
            self.parameters.append(parameter)
        was_constant = self.constant
        self.constant = {
            path
            for path, x in state.items()
            if path[0] == "state" and isinstance(x, Tensor) and x.raw_tensor is self.later[path].raw_tensor
            if not any(path in places for places in changes.values())
        }
        return not (self._learn(state, changes, sizes) or new or self.constant != was_constant)

    def _changes(self, state: Mapping[Path, Any]) -> dict[tuple[Dim, Dim], set[Path]]:
        """For each dim of the body's state and the dim that follows it, the places where it does."""
        changes: dict[tuple[Dim, Dim], set[Path]] = {}
        for path, old, new in differing_dims(state, self.later):
            changes.setdefault((old, new), set()).add(path)
        for axis, dim in zip(self.axes, self.during, strict=True):
            if same := axis.places.difference(*(places for (old, _), places in changes.items() if old == dim)):
                changes[dim, dim] = same
        return changes

    def _learn(
        self, state: Mapping[Path, Any], changes: Mapping[tuple[Dim, Dim], set[Path]], sizes: Mapping[Any, Tensor]
    ) -> bool:
        known = dict(zip(self.during, self.axes, strict=True))
        learnt = len(changes) != len(known)
        self.axes, self.steps = [], []
        for old, new in sorted(
            changes, key=lambda pair: self.during.index(pair[0]) if pair[0] in known else len(known)
        ):
            axis = known.get(old) or _StateAxis(old, size_tensor(old), set())
            wider = with_dims(axis.sizes, [*sizes[old, new].dims, *self.later["live",].dims])
            learnt |= old not in known or wider is not axis.sizes or changes[old, new] != axis.places
            self.axes.append(_StateAxis(axis.first, wider, changes[old, new]))
            self.steps.append((new, sizes[old, new]))
        for path, x in state.items():
            if isinstance(x, Tensor):
                y, first = self.later[path], self.firsts[path]
                gained = y.remaining_dims([*x.dims, *(new for (_, new), places in changes.items() if path in places)])
                roles = (x.sparse_dim is None and y.sparse_dim) or (
                    x.feature_dim is None and y.feature_dim in first.dims
                )
                if gained or y.dtype != x.dtype or roles:
                    first = self.firsts[path] = with_dims(cast(first, y.dtype), gained).copy()
                    first.sparse_dim = first.sparse_dim or y.sparse_dim
                    first.feature_dim = first.feature_dim or (y.feature_dim if y.feature_dim in first.dims else None)
                    learnt = True
        return learnt

    def emit(self, control: LoopControl | None) -> tuple[Any, list[Tensor]]:
        # The layer counts the steps of whole sequences. Only where positions within one end apart is more carried.
        ends_apart = bool(self.firsts["live",].remaining_dims(batch_dim))
        growths = [
            Growth(axis.first, current, following, Dim(name=axis.first.name))
            for axis, current, (following, _) in zip(self.axes, self.during, self.steps, strict=True)
        ]
        state: dict[str, LoopState] = {}
        for number, (axis, growth) in enumerate(zip(self.axes, growths, strict=True)):
            with self.tracer.inside(self.block):
                sizes, marker = with_dims(self.steps[number][1], axis.sizes.dims), constant(False, dims=[growth.next])
            if axis.sizes.remaining_dims(batch_dim):
                state[f"lengths{number}"] = LoopState(axis.sizes, sizes, axis.sizes)
            state[f"axis{number}"] = _loop_state(constant(False, dims=[growth.first]), marker, [growth])
        for path, x in self.firsts.items():
            if isinstance(x, Tensor) and path not in self.constant and (ends_apart or path[0] in ("state", "assigned")):
                own = [growth for axis, growth in zip(self.axes, growths, strict=True) if path in axis.places]
                one = _loop_state(x, self.later[path], own)
                if all(dim.dimension != 0 for dim in one.last.dims):
                    state[self._key(path)] = one._replace(shared=path[0] == "assigned")
        for y in self.stacked:
            if not all(map(self.tracer.has_lengths, (leaf for dim in y.dims for leaf in leaves(dim)))):
                raise user_error(f"y is {y}, which has an axis that changes from step to step. Carry it in the state.")
        if control is not None and ends_apart:
            with self.tracer.inside(self.block):
                further = any_per_sequence(self.later["live",])
            control = LoopControl(any_per_sequence(self.firsts["live",]), further)
        else:
            control = (control or LoopControl())._replace(further=self.going)
        frames = {f"frame{number}": x for number, x in enumerate(self.frames.values())}
        raws, stacked = self.tracer.loop(self.block, control, state, frames, self.stacked, self.axis)
        by_key = dict(zip(state, raws, strict=True))
        last = self._seen_as([growth.last for growth in growths], lambda key, *_: by_key.get(key))
        self.tracer.assigned |= {one: last["assigned", n] for n, one in enumerate(self.parameters)}
        ys = [like(y, [self.axis, *y.dims]).holding(raw) for y, raw in zip(self.stacked, stacked, strict=True)]
        return rebuilt(self.start, last), ys


def _loop_state(first: Tensor, later: Tensor, growths: list[Growth]) -> LoopState:
    last = replacing(first, {growth.first: growth.last for growth in growths})
    if any(dim.dimension == 0 for dim in first.dims):  # no layer has such an axis, so the loop adds it
        first = zeros([dim for dim in first.dims if dim.dimension != 0], dtype=first.dtype)
    return LoopState(first, later, last, growths)


def traced_loop(
    tracer: LayersBackend, step: Step, start: Any, xs: Any, axis: Dim, control: LoopControl | None
) -> tuple[Any, list[Tensor]]:
    """`control` is for a new `axis`. Returns the last value of the loop's dict, and the stacked values."""
    loop = _Loop(tracer, step, start, xs, axis)
    if not any(loop.record() for _ in range(_MAX_PASSES)):
        raise user_error("the state gains a dim in every step. Give 'initial' all the dims that it comes to have.")
    return loop.emit(control)
