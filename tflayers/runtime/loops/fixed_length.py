"""A loop whose length is known.

Hoisted nodes run once, in a space whose rows are all steps of all sequences. That has no padding, and they see the same
templates as in a step, so hoisting cannot change what a layer means.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tflayers.compiler.loops.hoisting import outside_inputs, schedule
from tflayers.compiler.plan import Loop, Node, Port
from tflayers.layers.core.build_context import Grid
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, packable_dim, sizes, swapped, without
from tflayers.layers.loop import Previous, StepIndex, StepOf, stacked_template
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.step import LoopStep, chosen, first_output, from_rows, in_rows, over_steps, while_loop
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.dim import alias, plain


class FixedLengthLoop:
    def __init__(self, outer: BatchScope, loop: Loop) -> None:
        self._outer, self._loop, self._plan = outer, loop, outer.plan
        self._lengths = outer.layout.lengths(loop.time)
        self._starts = tf.cumsum(self._lengths, exclusive=True)
        rows = tf.range(tf.reduce_sum(self._lengths))
        self._owner = tf.searchsorted(self._starts + self._lengths, rows, side="right")
        self._position = rows - tf.gather(self._starts, self._owner)
        self.rows = outer.for_rows(self._owner, Grid(lambda tensor: self._spread(tensor, False), self._gathered))

    def run(self, members: Sequence[int], results: Collection[Port]) -> None:
        plan = schedule(self._plan, self._loop, members, results)
        for index in plan.before:
            self._hoisted(index)
        if plan.stepwise:
            later = [*results, *(port for index in plan.after for port in outside_inputs(self._plan, index))]
            self._stepwise(plan.stepwise, list(dict.fromkeys(port for port in later if port.node in plan.stepwise)))
        for index in plan.after:
            self._hoisted(index)
        self._outer.adopt_checks(self.rows, self._owner)

    def stacked(self, port: Port, template: Data) -> Value:
        """A value of the rows as one of the sequences, with the loop's time."""
        x, time = (
            self.rows.layout.batched(self.rows.layout.padded(self.rows.value(port))).starting_with(batch_dim),
            self._loop.time,
        )
        dims = (batch_dim, time, *swapped(x.dims[1:], time, alias(time, "step")))
        alone = packable_dim(dims) == time
        return Value(self._spread(x.tensor, alone), template, dims, alone, 0 if alone else None)

    def _spread(self, tensor: tf.Tensor, packed: bool) -> tf.Tensor:
        to = self._outer.layout.frames(self._loop.time, packed)
        return self._outer.layout.take(
            tensor[None], to.spread(self._starts), to.spread(self._lengths), tf.where(to.real, to.position, -1), 0
        )

    def _gathered(self, tensor: tf.Tensor, packed: bool = False) -> tf.Tensor:
        rows, columns, *rest = sizes(tensor)
        starts = self._outer.layout.frames(self._loop.time, packed).starts
        return tf.gather(tf.reshape(tensor, [rows * columns, *rest]), tf.gather(starts, self._owner) + self._position)

    def _unstacked(self, x: Value, time: Dim, template: Data) -> Value:
        x = self._outer.layout.leading(x, time)
        return Value(self._gathered(x.tensor, x.packed), template, without(x.dims, time))

    def _hoisted(self, index: int) -> None:
        node, time, rows = self._plan.nodes[index], self._loop.time, self.rows
        if not node.keeps_state and not isinstance(node.layer, Previous | StepOf | StepIndex):
            rows.build(index)
            return
        with building(index, node):
            if isinstance(node.layer, StepIndex):
                y = Value(self._position, node.out, (batch_dim,))
            elif isinstance(node.layer, StepOf):
                y = self._unstacked(frames_of(self._outer, node, time), time, node.out)
            elif node.feedback is not None:
                current = nonempty(in_rows(rows, rows.value(node.feedback), node.out), 0)
                earlier = tf.gather(current, tf.maximum(tf.range(rows.layout.batch_size) - 1, 0))
                y = from_rows(
                    rows, chosen(self._position > 0, {"": earlier}, {"": first_output(rows, node)})[""], node.out
                )
            else:
                y = self._unstacked(self._over_time(node), time, node.out)
        rows.values[Port(index)] = y

    def _over_time(self, node: Node) -> Value:
        """A layer with state runs as it does outside a loop."""

        def timed(port: Port) -> Value:
            return self.stacked(port, stacked_template(self._plan.template(port), self._loop.time))

        def referred(port: Port) -> Value:
            if self._plan.nodes[port.node].loop is None:
                return self._outer.value(port)
            return timed(port) if batch_dim in self._plan.template(port).dims else self.rows.value(port)

        inputs = {ref: referred(port) for ref, port in node.refs.items()}
        whole = replace(node, out=stacked_template(node.out, self._loop.time), parts={})
        return self._outer.apply(whole, list(map(timed, node.sources)), inputs)[0][None]

    def _stepwise(self, members: Sequence[int], results: Sequence[Port]) -> None:
        outer, plan = self._outer, self._plan
        for index in members:
            if isinstance(plan.nodes[index].layer, StepOf):
                self._hoisted(index)
        stepper = LoopStep(outer.within(outer.trace, self._fixed), members)
        steps = tf.maximum(outer.layout.width(self._loop.time), 1)
        # A sequence that has ended reads its last frame again. That is as harmless to the gradients as real data.
        row = self._starts + tf.minimum(tf.range(steps)[:, None], tf.maximum(self._lengths - 1, 0))
        row = tf.minimum(row, tf.maximum(self.rows.layout.batch_size - 1, 0))
        wanted = [*results, *(port for index in members for port in outside_inputs(plan, index))]
        given = {}
        for port in dict.fromkeys(port for port in wanted if port in self.rows.values):
            x = self.rows.value(port)
            if batch_dim in x.dims:
                tensor = nonempty(in_rows(self.rows, x, x.data), 0)
                given[port] = over_steps(x.data, steps, outer).unstack(tf.gather(tensor, row))
        templates = [with_batch(plan.template(port)) for port in results]

        def body(step: tf.Tensor, state: Any, arrays: list[tf.TensorArray]) -> Any:
            live, layers = step < self._lengths, dict(state["layers"])
            with stepper.step_space(step) as space:
                space.values |= {
                    port: from_rows(space, array.read(step), plan.template(port)) for port, array in given.items()
                }
                stepper.build(space, members, layers)
                written = [
                    in_rows(space, space.value(port), data) for port, data in zip(results, templates, strict=True)
                ]
                after = stepper.finish(space, layers, state["faults"], live)
            if outer.trace.differentiating:  # left to run on, an ended sequence's feedback could overflow
                for key in (str(index) for index in members if plan.nodes[index].feedback):
                    layers[key] = chosen(live, layers[key], state["layers"][key])
            return [step + 1, after, [array.write(step, tensor) for array, tensor in zip(arrays, written, strict=True)]]

        start = [tf.constant(0), stepper.start(), [over_steps(data, steps, outer) for data in templates]]
        _, state, arrays = while_loop(lambda step, *_: step < steps, body, start)
        stepper.report(state)
        cell = tf.stack([self._position, self._owner], 1)
        for port, array, data in zip(results, arrays, templates, strict=True):
            self.rows.values[port] = from_rows(self.rows, tf.gather_nd(array.stack(), cell), data)

    def _fixed(self, port: Port) -> Value:
        """What is the same at every step: a value from outside, masked once, or a hoisted one without a batch."""
        if port in self.rows.values:
            return self.rows.values[port]
        return self._outer.layout.masked(self._outer.layout.padded(self._outer.value(port)))


def frames_of(outer: BatchScope, node: Node, time: Dim) -> Value:
    """The source of a `StepOf`, along `time`."""
    x = outer.value(node.sources[0])
    own = find_axis(x.data, "T")
    if plain(own) == plain(time):
        return x.like(x.tensor, swapped(x.dims, own, time))
    outer.context(node).require_same_lengths(time, own, "the loop", repr(x.data.name), "Check the data.")
    return outer.layout.remap(x, own, time)
