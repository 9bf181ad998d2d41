"""Runs a loop with a choice one step at a time, for a search outside the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.compiler.blocks import members_of, outside_inputs
from tflayers.compiler.plan import Loop, Plan, Port
from tflayers.layers.core.build_context import Grid
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, sizes
from tflayers.layers.search import ChoiceLayer
from tflayers.lazy import tf
from tflayers.runtime.batch import Array, Batch
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.fixed_length import frames_of
from tflayers.runtime.loops.free_running import step_limits
from tflayers.runtime.loops.rows import where_rows
from tflayers.runtime.loops.run import run_loop
from tflayers.runtime.loops.step import LoopStep
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.parameters import parameter_tensors
from tflayers.tensor import batch_dim
from tflayers.tensor.data import dynamic_dims, row_order
from tflayers.tensor.dim import leaves


class StepwiseLoop:
    """The loop on one batch. Making it runs the layers before the loop, and the first step up to the choice.

    `limits` has each sequence's most steps, `first_log_probs` its scores for the first label, and `first_state` its
    state. A state stays in TensorFlow's tensors. `beside` has the values of further layers, as `Lowering.result`
    gives them, so that the encoder need not run again for those.
    """

    def __init__(self, net: CompiledNetwork, port: Port, batch: Batch, beside: tuple[Port, ...] = ()) -> None:
        """`port` has the loop's hypotheses, and `batch` the data keys that it needs."""
        plan = self._plan = net.search_plan
        loop = plan.loops[plan.nodes[port.node].beam or ""]
        assert loop.choice is not None
        self._variables, self._loop, self._choice = net.variables, loop, loop.choice
        self._batch, self._seed = Batch([], batch.size, batch.name_of), net.next_seed()
        self._members = members_of(plan, loop.key, [loop.choice])
        self._outer_ports = _outer_ports(plan, loop, self._members)
        dims = (dim for port in self._outer_ports for dim in dynamic_dims(plan.template(port)))
        self._dims = list(dict.fromkeys(leaf for dim in dims for leaf in leaves(dim)))

        ports = [*(Port(plan.inputs[key]) for key in plan.needed_inputs([port])), *self._outer_ports, *beside]

        def first_step(lowering: Lowering) -> object:
            return self._first_step(lowering), list(map(lowering.result, beside))

        start = net.program(("first step", port, beside), plan, ports, first_step, as_arrays=False)
        (self._fixed, limits, log_probs, self.first_state, _), others = start(batch, self._seed)
        self.beside = [[tensor.numpy() for tensor in one] for one in others]
        self.limits, self.first_log_probs = limits.numpy(), log_probs.numpy()

        ((fixed, _, _, state, initial), _), _ = start.function.structured_outputs
        specs = (
            tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), fixed),
            {key: _state_spec(initial.get(key, x)) for key, x in state.items()},
            tf.TensorSpec([], tf.int32),
            *[tf.TensorSpec([None], tf.int32)] * 4,
        )

        def next_step(lowering: Lowering, *flat: tf.Tensor) -> object:
            return self._next_step(lowering, *tf.nest.pack_sequence_as(specs, list(flat)))

        arguments = tf.nest.flatten(specs)
        self._next = net.program(("next step", port), plan, [], next_step, arguments=arguments, as_arrays=False)

    @property
    def nbytes(self) -> int:
        arrays = tf.nest.flatten((self._fixed, self.first_state, self.first_log_probs, self.beside))
        return sum(np.asarray(one).nbytes for one in arrays)

    def step(self, state: State, index: int, rows: Array, owner: Array, labels: Array) -> tuple[Array, State]:
        """Ends the step `index` of those `rows` of the state with `labels`, and runs the next one up to the choice.

        `owner` has each row's sequence. Returns the next label's log-probabilities, and the state of these rows.
        """
        order = np.argsort(owner, kind="stable")
        places = np.empty_like(order)  # of each row among those of its sequence
        places[order] = np.arange(len(order)) - np.searchsorted(owner[order], owner[order])
        numbers = (np.asarray(one, np.int32) for one in (index, rows, owner, places, labels))
        log_probs, state = self._next(self._batch, self._seed, *tf.nest.flatten((self._fixed, state, *numbers)))
        return log_probs.numpy(), state

    def _first_step(self, lowering: Lowering) -> object:
        scope = self._scope(lowering)
        scope.values |= {port: lowering.value(port) for port in self._outer_ports}
        layout, limits = scope.layout, step_limits(scope, self._loop)
        if self._loop.start is not None:
            limits = tf.where(layout.batched(scope.value(self._loop.start)).tensor, limits, 0)
        step = LoopStep(scope, self._loop, self._members, [])
        index, initial = tf.constant(0), step.initial_state()
        frames = self._frames(scope, index, tf.range(layout.batch_size))
        log_probs, state = step.until_choice(initial, index, frames, limits > 0, self._log_probs)
        step.report_checks(state)
        values = map(step.scope.value, self._outer_ports)  # padded with zeros
        fixed = [x.arranged(x.data.dims).tensor for x in values], list(map(layout.lengths, self._dims))
        return fixed, limits, log_probs, state, initial

    def _next_step(self, lowering: Lowering, fixed: Any, state: State, index: tf.Tensor, *per_row: tf.Tensor) -> object:
        (tensors, lengths), (rows, owner, places, labels), outer = fixed, per_row, self._scope(lowering)
        for dim, own in zip(self._dims, lengths, strict=True):
            outer.layout.set_lengths(dim, own)
        for port, tensor in zip(self._outer_ports, tensors, strict=True):
            template = self._plan.template(port)
            outer.values[port] = Value(tensor, template, template.dims, fill=0)
        scope = outer.for_rows(owner, _grid(outer.layout.batch_size, owner, places))
        step = LoopStep(scope, self._loop, self._members, [])
        _, state = step.step(
            step.reorder(state, rows), index, self._frames(outer, index, owner) | {Port(self._choice): labels}, None
        )
        frames = self._frames(outer, index + 1, owner)
        log_probs, state = step.until_choice(state, index + 1, frames, None, self._log_probs)
        step.report_checks(state)
        outer.adopt_checks(scope, owner)
        return log_probs, state

    def _scope(self, lowering: Lowering) -> BatchScope:
        """An empty one that can read the loop's parameters."""
        nodes = (self._plan.nodes[index] for index in self._plan.needed([Port(self._choice)]))
        names = {name for node in nodes if node.block for name in node.params.values()}
        params = parameter_tensors(self._plan, self._variables, sorted(names))
        return BatchScope(self._plan, replace(lowering.trace, params=params), run_loop)

    def _frames(self, outer: BatchScope, index: tf.Tensor, owner: tf.Tensor) -> dict[Port, tf.Tensor]:
        """Each row's frame of the values that the loop steps through. Beyond their end it is zero."""
        frames = {}
        for at in self._members:
            if (node := self._plan.nodes[at]).is_frame:
                with building(at, node):
                    x = outer.layout.padded(frames_of(outer, node, self._loop.frames_time))
                    x = x.starting_with(batch_dim, x.dims[1], *row_order(node.out)[1:])
                    whole = nonempty(x.tensor, 1)
                    frame = tf.gather(whole, tf.minimum(index, tf.shape(whole)[1] - 1), axis=1)
                    frame = where_rows(index < outer.layout.lengths(x.dims[1]), frame, tf.zeros_like(frame))
                    frames[Port(at)] = tf.gather(frame, owner)
        return frames

    def _log_probs(self, scope: BatchScope) -> tf.Tensor:
        node = self._plan.nodes[self._choice]
        assert isinstance(node.layer, ChoiceLayer)
        return node.layer.prob_scale * node.layer.log_probs(scope.layout, scope.value(node.sources[0]))


def _outer_ports(plan: Plan, loop: Loop, members: Sequence[int]) -> list[Port]:
    """The values from outside the loop that its members and its limit read."""
    ports = [port for index in members for port in (*outside_inputs(plan, index), *map(Port, plan.nodes[index].after))]
    return [port for port in dict.fromkeys([*ports, *loop.ports]) if plan.nodes[port.node].loop is None]


def _grid(count: tf.Tensor, owner: tf.Tensor, places: tf.Tensor) -> Grid:
    """The sequences have different numbers of rows, so some cells stay zero."""
    width = tf.reduce_max(places) + 1
    cells = owner * width + places

    def by_sequence(rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.math.unsorted_segment_sum(rows, cells, count * width), [count, width, *sizes(rows)[1:]])

    return Grid(by_sequence, lambda grid: tf.gather(tf.reshape(grid, [count * width, *sizes(grid)[2:]]), cells))


def _state_spec(initial: tf.Tensor) -> tf.TensorSpec:
    """The rows are of any number, and an axis that starts at 0 grows."""
    shape = [size if size and axis else None for axis, size in enumerate(initial.shape)]
    return tf.TensorSpec(shape, initial.dtype)
