"""`LoopStep`: the state of a loop, and one step of it. Training, beam search and streaming all run this."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from tflayers.compiler.blocks import outside_inputs
from tflayers.compiler.plan import Loop, Node, Port
from tflayers.errors import Error
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.layer import LayerRef, State
from tflayers.layers.core.value import Value, scalar
from tflayers.layers.kernels.loop_checks import LoopChecks
from tflayers.layers.kernels.step_stack import step_array
from tflayers.layers.loop import Growth, Previous, StepIndex
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.rows import from_rows, in_rows, where_rows, while_loop
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import row_order
from tflayers.tensor.dim import leaves

_T = TypeVar("_T")
Tensors = Mapping[Port, "tf.Tensor"]
"""Values of one step, as `in_rows` gives them."""

FAILED_CHECK = "failed_check"
"""The key of the state with each row's first failed check."""

# Above any number of steps, so that each step of each of two nested loops draws its own random numbers.
_STEPS_APART = 2**24


class LoopStep:
    """Builds the nodes `members` of `loop` for one step, and gives their values at `outputs`.

    `scope` gives the values from outside the loop. Its rows are sequences or hypotheses.

    A state is a flat dict of tensors whose first axis is those rows. Start with `initial_state`, and call `step` for
    each step. Each choice cuts a step in two: `until_choice` gives the scores of its labels, the caller picks labels
    and may `reorder` the rows, and `step` does what follows the last choice. No method keeps a tensor, so each may be
    traced any number of times.
    """

    def __init__(self, scope: BatchScope, loop: Loop, members: Sequence[int], outputs: Collection[Port]) -> None:
        plan = scope.plan
        self._plan, self._loop, self._outputs = plan, loop, list(dict.fromkeys(outputs))
        self._checks = LoopChecks()
        nodes = {index: plan.nodes[index] for index in members}
        self._previous = {index: node for index, node in nodes.items() if node.feedback is not None}
        self._stateful = {index: node for index, node in nodes.items() if node.keeps_state}
        self._indices = [index for index, node in nodes.items() if isinstance(node.layer, StepIndex)]
        self._growths = {one.current: one for node in self._previous.values() for one in _growths(node)}
        inputs = {index: outside_inputs(plan, index) for index in members if not nodes[index].is_frame}
        computed = [index for index in inputs if index not in self._previous and index not in self._indices]

        # A node's stage is the number of choices that it must wait for.
        last, stage = len(loop.choices), {index: number + 1 for number, index in enumerate(loop.choices)}
        built = [index for index in computed if index not in stage]
        for index in built:
            needs = [*(port.node for port in inputs[index]), *nodes[index].after]
            stage[index] = max((stage.get(need, 0) for need in needs), default=0)
        self._stages = [[index for index in built if stage[index] == number] for number in range(last + 1)]
        self._scores = [[port for port in loop.scores if port.node in indices] for indices in self._stages]
        self._outputs += self._scores[last]
        read_in = {index: stage.get(index, last) - (index in loop.choices) for index in inputs}
        reads = [*((port, last) for port in outputs), *((port, read_in[at]) for at in inputs for port in inputs[at])]
        self._pending = [
            list(
                dict.fromkeys(
                    port for port, later in reads if port.node in built and stage[port.node] <= number < later
                )
            )
            for number in range(last)
        ]
        self._made_in = {dim: stage[at] for at in built if stage[at] < last for dim in nodes[at].new_dims}
        self._lengths_keys = {
            dim: f"lengths/{n}" for n, dim in enumerate(dict.fromkeys([*self._growths, *self._made_in]))
        }
        self._outer_ports = [port for port, _ in reads if plan.nodes[port.node].loop != loop.key]
        self._use(scope)

    def _use(self, scope: BatchScope) -> None:
        layout = scope.layout
        self.scope = scope.within(scope.trace, lambda port: layout.masked(layout.padded(scope.value(port))))
        for port in self._outer_ports:
            layout.real(self.scope.value(port))  # now, so that no step copies or masks it again

    def on_rows(self, scope: BatchScope) -> LoopStep:
        """The same step for another number of hypotheses."""
        other = copy.copy(self)
        other._use(scope)
        return other

    def initial_state(self) -> State:
        scope, layout = self.scope, self.scope.layout
        state = {FAILED_CHECK: self._checks.start(layout.batch_size)}
        state |= {self._lengths_keys[dim]: layout.lengths(one.first) for dim, one in self._growths.items()}
        for index, node in self._previous.items():
            with building(index, node):
                widths = {one.current: tf.reduce_max(layout.lengths(one.first)) for one in _growths(node)}
                # The cut changes nothing but the static shape, which lets that axis grow.
                state[str(index)] = _cut(first_value(scope, node), row_order(node.out), widths)
        for index, node in self._stateful.items():
            assert node.layer is not None
            with building(index, node):
                fixed = {ref: scope.value(at) for ref, at in node.refs.items() if at in self._outer_ports}
                own = node.layer.first_state(scope.context(node, inputs=fixed), *map(self._plan.template, node.sources))
                if node.mask is not None and any(0 in tensor.shape[1:].as_list() for tensor in own.values()):
                    raise Error("its state grows with each step, which is not supported under a masked_computation")
                state |= {f"{index}/{name}": tensor for name, tensor in own.items()}
        return state

    def until_choice(
        self,
        state: State,
        index: tf.Tensor,
        frames: Tensors,
        live: tf.Tensor | None,
        read: Callable[[BatchScope], _T],
        number: int = 0,
    ) -> tuple[_T, State]:
        """The part of a step before the choice `number`. `read` takes what it needs, such as the choice's source."""
        state = dict(state)
        with self._step_scope(state, index, frames, live) as scope:
            self._build_stage(scope, number, state)
            result = read(scope)
            known = (dim for dim in self._lengths_keys if self._made_in.get(dim, 0) <= number)
            state |= {self._lengths_keys[dim]: scope.layout.lengths(dim) for dim in known}
            state |= {_pending_key(port): self._in_rows(scope, port) for port in self._pending[number]}
        return result, state

    def scores_before(self, number: int) -> list[Port]:
        """Those of `Loop.scores` that are computed right before the choice `number`, or else after the last choice."""
        return self._scores[number]

    @staticmethod
    def reorder(state: State, parents: tf.Tensor) -> State:
        """Row i gets the state of the row `parents[i]`. Both must belong to the same sequence."""
        return {key: tf.gather(tensor, parents) for key, tensor in state.items()}

    def step(
        self, state: State, index: tf.Tensor, frames: Tensors, live: tf.Tensor | None
    ) -> tuple[dict[Port, tf.Tensor], State]:
        """The outputs of the step number `index`, and the next state.

        `frames` has the values that the members read and do not compute: `StepOf` nodes, hoisted ones, and the
        labels of the choices. A row that is not `live` has ended, and fails no check; None means that all are live.
        """
        state = dict(state)
        with self._step_scope(state, index, frames, live) as scope:
            self._build_stage(scope, len(self._pending), state)
            outputs = {port: self._in_rows(scope, port) for port in self._outputs}
            self._feed_back(scope, state, live)
        return outputs, state

    def scan(
        self, state: State, frames: Tensors, count: tf.Tensor, lengths: tf.Tensor | None, first: int | tf.Tensor = 0
    ) -> tuple[dict[Port, tf.Tensor], State]:
        """`count` steps of a loop without a choice, numbered from `first`. Row i ends after `lengths[i]` of them.

        `frames` and the outputs have the steps as a further first axis.
        """
        given = {port: self.array(port, count).unstack(tensor) for port, tensor in frames.items()}

        def body(n: tf.Tensor, state: State, arrays: list[tf.TensorArray]) -> Any:
            now, live = {port: array.read(n) for port, array in given.items()}, None if lengths is None else n < lengths
            outputs, state = self.step(state, first + n, now, live)
            return [n + 1, state, [array.write(n, y) for array, y in zip(arrays, outputs.values(), strict=True)]]

        start = [tf.constant(0), state, [self.array(port, count) for port in self._outputs]]
        _, state, arrays = while_loop(lambda n, *_: n < count, body, start)
        return {port: array.stack() for port, array in zip(self._outputs, arrays, strict=True)}, state

    def array(self, port: Port, size: int | tf.Tensor) -> tf.TensorArray:
        """For the value at `port` in each step. If `size` is an int, the array grows beyond it."""
        template = with_batch(self._plan.template(port))
        return step_array(self.scope.layout, template.dtype, size, row_order(template))

    def last_value(self, state: State, result: Node) -> Value:
        """The value of a `LastState` node. It also gives the lengths of the axes that have grown."""
        index = result.sources[0].node
        lasts = {one.current: one.last for one in _growths(self._previous[index])}
        for current, last in lasts.items():
            self.scope.layout.set_lengths(last, state[self._lengths_keys[current]])
        order = tuple(lasts.get(dim, dim) for dim in row_order(self._previous[index].out))
        widths = {dim: self.scope.layout.width(dim) for dim in lasts.values()}
        return Value(_cut(state[str(index)], order, widths), result.out, order)

    def report_checks(self, state: State) -> None:
        """Turns the checks that failed in any step into checks of the scope."""
        self.scope.trace.checks += self._checks.as_checks(state[FAILED_CHECK])

    @contextmanager
    def _step_scope(
        self, state: State, index: tf.Tensor, frames: Tensors, live: tf.Tensor | None
    ) -> Iterator[BatchScope]:
        layout, outer_step = self.scope.layout, self.scope.trace.step
        step = index if outer_step is None else tf.cast(outer_step, tf.int64) * _STEPS_APART + tf.cast(index, tf.int64)
        with layout.branch():
            scope = self.scope.within(replace(self.scope.trace, checks=[], updates={}, step=step), self.scope.value)
            for dim, key in self._lengths_keys.items():
                if key in state:
                    layout.set_lengths(dim, state[key] if dim in self._growths else state.pop(key))
            scope.values |= {port: from_rows(tensor, self._plan.template(port)) for port, tensor in frames.items()}
            for at in self._indices:
                scope.values[Port(at)] = from_rows(tf.fill([layout.batch_size], index), self._plan.nodes[at].out)
            for at, node in self._previous.items():
                scope.values[Port(at)] = self._from_state(scope, state[str(at)], node.out)
            yield scope
            state[FAILED_CHECK] = self._checks.after_step(state[FAILED_CHECK], scope.trace.checks, live)

    def _in_rows(self, scope: BatchScope, port: Port) -> tf.Tensor:
        return in_rows(scope, scope.value(port), with_batch(self._plan.template(port)))

    def _from_state(self, scope: BatchScope, tensor: tf.Tensor, template: Data) -> Value:
        """An axis that the steps make may be too wide, since its longest row may have been pruned."""
        tensor = tensor if batch_dim in template.dims else tensor[0]
        own = [dim for dim in template.dims if not self._lengths_keys.keys().isdisjoint(leaves(dim))]
        return from_rows(_cut(tensor, row_order(template), {dim: scope.layout.width(dim) for dim in own}), template)

    def _build_stage(self, scope: BatchScope, number: int, state: State) -> None:
        for port in self._pending[number - 1] if number else ():
            scope.values[port] = self._from_state(scope, state.pop(_pending_key(port)), self._plan.template(port))
        indices = self._stages[number]
        for index in indices:
            node, prefix = self._plan.nodes[index], f"{index}/"
            if node.keeps_state:
                old = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
                for name, tensor in scope.build(index, state=old).items():
                    state[prefix + name] = where_rows(_mask(scope, node), tensor, old[name])
            else:
                scope.build(index, indices)
            if scope.trace.updates:
                raise Error(
                    f"{node.place}: it keeps statistics, which no layer can do in a loop's cycle. Use layer_norm."
                )

    def _feed_back(self, scope: BatchScope, state: State, live: tf.Tensor | None) -> None:
        # Left to run on, the state of an ended sequence could overflow, and put NaN into the gradients.
        changes = live if self._loop.holds_state or scope.trace.differentiating else None
        for index, node in self._previous.items():
            assert node.feedback is not None and isinstance(node.layer, Previous)
            growths, old = _growths(node), state[str(index)]
            new = in_rows(scope, scope.value(node.feedback), node.out, {one.current: one.next for one in growths})
            own = changes if changes is None or not node.layer.shared else changes | tf.reduce_any(changes)
            if growths and own is not None:
                new, old = _equally_wide(new, old)
            state[str(index)] = where_rows(own, where_rows(_mask(scope, node), new, old), old)
            for one in growths:
                lengths = map(scope.layout.lengths, (one.next, one.current))
                state[self._lengths_keys[one.current]] = where_rows(own, *lengths)


def first_value(scope: BatchScope, node: Node) -> tf.Tensor:
    """What a `Previous` node is at the first step."""
    assert isinstance(node.layer, Previous)
    if isinstance(given := node.layer.initial, LayerRef):
        x = scope.value(node.refs[given])
    else:
        x = Value(scalar(given, tf.as_dtype(node.out.dtype)), Data("", []), ())
    return in_rows(scope, x, node.out, {one.current: one.first for one in node.layer.growths})


def _growths(node: Node) -> list[Growth]:
    assert isinstance(node.layer, Previous)
    return node.layer.growths


def _pending_key(port: Port) -> str:
    return f"pending/{port.node}/{port.part}"


def _mask(scope: BatchScope, node: Node) -> tf.Tensor | None:
    return node.mask and scope.layout.batched(scope.value(node.mask)).tensor


def _cut(tensor: tf.Tensor, order: Sequence[Dim], widths: Mapping[Dim, int | tf.Tensor]) -> tf.Tensor:
    return tensor[tuple(slice(widths.get(dim)) for dim in order)] if widths else tensor


def _equally_wide(a: tf.Tensor, b: tf.Tensor) -> list[tf.Tensor]:
    """Two tensors, each padded with zeros where the other is larger."""
    shape = tf.maximum(tf.shape(a), tf.shape(b))
    padded = (tf.pad(x, tf.stack([tf.zeros_like(shape), shape - tf.shape(x)], 1)) for x in (a, b))
    return [tf.ensure_shape(x, a.shape.most_specific_compatible_shape(b.shape)) for x in padded]
