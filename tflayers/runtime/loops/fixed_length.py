"""Runs a loop whose numbers of steps are known beforehand, as in training.

Hoisted nodes run once, in a scope whose rows are all steps of all sequences. That has no padding, and they see the same
templates as in a step, so hoisting cannot change what a layer means.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tflayers.compiler.blocks import outside_inputs
from tflayers.compiler.loops.hoisting import schedule
from tflayers.compiler.plan import Loop, Node, Port
from tflayers.layers.combine import CombineLayer
from tflayers.layers.core.build_context import Grid
from tflayers.layers.core.checks import with_batch, with_batch_at
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, packable_dim, sizes, swapped, without
from tflayers.layers.loop import Previous, StepIndex, StepOf, stacked_template
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.rows import from_rows, in_rows, where_rows
from tflayers.runtime.loops.step import LoopStep, first_value
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.dim import alias, plain


class FixedLengthLoop:
    def __init__(self, outer: BatchScope, loop: Loop) -> None:
        self._outer, self._loop, self._plan = outer, loop, outer.plan
        self.steps = outer.layout.lengths(loop.time)
        self._starts = tf.cumsum(self.steps, exclusive=True)
        rows = tf.range(tf.reduce_sum(self.steps))
        self._owner = tf.searchsorted(self._starts + self.steps, rows, side="right")
        self._position = rows - tf.gather(self._starts, self._owner)
        self._rows = outer.for_rows(self._owner, Grid(lambda tensor: self._spread(tensor, False), self._gathered))
        self.scope = outer  # of its results
        self._last: dict[int, Callable[[Node], Value]] = {}

    def run(self, members: Sequence[int], stacked: Collection[Port]) -> None:
        plan = schedule(self._plan, self._loop, members, stacked)
        for index in plan.before:
            self._hoisted(index)
        if plan.stepwise:
            later = [*stacked, *(port for index in plan.after for port in outside_inputs(self._plan, index))]
            self._stepwise(plan.stepwise, [port for port in later if port.node in plan.stepwise])
        for index in plan.after:
            self._hoisted(index)
        self._outer.adopt_checks(self._rows, self._owner)

    def stacked(self, port: Port, template: Data) -> Value:
        """A value of the rows as one of the sequences, with the loop's time."""
        layout, time = self._rows.layout, self._loop.time
        x = layout.batched(layout.padded(self._rows.value(port))).starting_with(batch_dim)
        dims = (batch_dim, time, *swapped(x.dims[1:], time, alias(time, "step")))
        packed = packable_dim(dims) == time
        tensor = self._spread(x.tensor, packed)
        tensor = tf.ensure_shape(tensor, [dim.dimension for dim in dims]) if time.is_static() else tensor
        return Value(tensor, template, dims, packed, 0 if packed else None)

    def last_value(self, result: Node) -> Value:
        state = self._plan.nodes[index := result.sources[0].node]
        if index in self._last:
            return self._last[index](result)
        last = self._fed_back(state, self._starts + self.steps - 1)
        return from_rows(where_rows(self.steps > 0, last, first_value(self._outer, state)), result.out)

    def _fed_back(self, state: Node, rows: tf.Tensor) -> tf.Tensor:
        """The next value of a hoisted state at those rows. A row below 0 gives any value."""
        assert state.feedback is not None
        values = in_rows(self._rows, self._rows.value(state.feedback), state.out)
        return tf.gather(nonempty(values, 0), tf.maximum(rows, 0))

    def _spread(self, tensor: tf.Tensor, packed: bool) -> tf.Tensor:
        to = self._outer.layout.frames(self._loop.time, packed)
        return self._outer.layout.take(
            tensor[None], to.spread(self._starts), to.spread(self.steps), tf.where(to.real, to.position, -1), 0
        )

    def _gathered(self, tensor: tf.Tensor, packed: bool = False) -> tf.Tensor:
        rows, columns, *rest = sizes(tensor)
        starts = self._outer.layout.frames(self._loop.time, packed).starts
        return tf.gather(tf.reshape(tensor, [rows * columns, *rest]), tf.gather(starts, self._owner) + self._position)

    def _unstacked(self, x: Value, time: Dim, template: Data) -> Value:
        x = self._outer.layout.leading(x, time)
        return Value(self._gathered(x.tensor, x.packed), template, without(x.dims, time))

    def _hoisted(self, index: int) -> None:
        node, time, rows = self._plan.nodes[index], self._loop.time, self._rows
        if not node.keeps_state and not isinstance(node.layer, Previous | StepOf | StepIndex):
            rows.build(index)
            return
        with building(index, node):
            if isinstance(node.layer, StepIndex):
                y = from_rows(self._position, node.out)
            elif node.is_frame:
                y = self._unstacked(frames_of(self._outer, node, time), time, node.out)
            elif node.feedback is not None:
                earlier = self._fed_back(node, tf.range(rows.layout.batch_size) - 1)
                y = from_rows(where_rows(self._position > 0, earlier, first_value(rows, node)), node.out)
            else:
                y = self._unstacked(self._over_time(node), time, node.out)
        rows.values[Port(index)] = y

    def _over_time(self, node: Node) -> Value:
        """A layer with state runs as it does outside a loop."""

        def with_time(step: Data) -> Data:
            # Only a formula can tell the order of its axes. RETURNN's expect a target's, with the batch first.
            is_formula = isinstance(node.layer, CombineLayer)
            return with_batch_at(stacked_template(step, self._loop.time), 0 if is_formula else None)

        def timed(port: Port) -> Value:
            return self.stacked(port, with_time(self._plan.template(port)))

        def referred(port: Port) -> Value:
            if self._plan.nodes[port.node].loop != self._loop.key:
                return self._outer.value(port)
            return timed(port) if batch_dim in self._plan.template(port).dims else self._rows.value(port)

        inputs = {ref: referred(port) for ref, port in node.refs.items()}
        whole = replace(node, out=with_time(node.out), parts={})
        return self._outer.apply(whole, list(map(timed, node.sources)), inputs)[0][None]

    def _stepwise(self, members: Sequence[int], outputs: Sequence[Port]) -> None:
        outer, plan, rows = self._outer, self._plan, self._rows
        for index in members:
            if plan.nodes[index].is_frame:
                self._hoisted(index)
        count = tf.maximum(outer.layout.width(self._loop.time), 1)
        # A sequence that has ended reads its last frame again. That is as harmless to the gradients as real data.
        row = self._starts + tf.minimum(tf.range(count)[:, None], tf.maximum(self.steps - 1, 0))
        row = tf.minimum(row, tf.maximum(rows.layout.batch_size - 1, 0))
        read = dict.fromkeys([*outputs, *(port for index in members for port in outside_inputs(plan, index))])
        frames = {
            port: tf.gather(nonempty(in_rows(rows, x, x.data), 0), row)
            for port in read
            if (x := rows.values.get(port)) is not None and batch_dim in x.dims
        }
        # A hoisted value without a batch is the same at every step.
        fixed = outer.within(outer.trace, lambda port: rows.values.get(port) or outer.value(port))
        step = LoopStep(fixed, self._loop, members, outputs)
        stacks, state = step.scan(step.initial_state(), frames, count, self.steps)
        step.report_checks(state)
        self._last = dict.fromkeys(members, functools.partial(step.last_value, state))
        cell = tf.stack([self._position, self._owner], 1)
        for port, stack in stacks.items():
            rows.values[port] = from_rows(tf.gather_nd(stack, cell), with_batch(plan.template(port)))


def frames_of(outer: BatchScope, node: Node, time: Dim | None) -> Value:
    """The source of a `StepOf`, along `time`, or else along its own axis. That axis comes second."""
    assert isinstance(node.layer, StepOf)
    x = outer.value(node.sources[0])
    own = node.layer.frames_axis(x.data)
    time = time or own
    if plain(own) == plain(time):
        return outer.layout.leading(x.like(x.tensor, swapped(x.dims, own, time)), time)
    outer.context(node).require_same_lengths(time, own, "the loop", repr(x.data.name), "Check the data.")
    return outer.layout.leading(outer.layout.remap(x, own, time), time)
