"""A loop that runs until each sequence ends by itself, and beam search in it.

The rows are each sequence's hypotheses. Limits and ranks are each sequence's own, so search obeys the alone rule.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tflayers.compiler.loops.hoisting import outside_inputs
from tflayers.compiler.plan import Loop, Port
from tflayers.layers.core.build_context import Check, Grid
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.target import LITERT
from tflayers.layers.core.value import Value, sizes, swapped
from tflayers.layers.kernels.step_stack import scanned, step_array
from tflayers.layers.loop import DEFAULT_MAX_STEPS, StepOf
from tflayers.layers.search import ChoiceLayer
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.fixed_length import frames_of
from tflayers.runtime.loops.step import LoopStep, from_rows, in_rows, over_steps, while_loop
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import alias, constant_dim


class _Beam(NamedTuple):
    """One entry for each row."""

    total: Any  # the sum of the log-probabilities
    steps: Any  # the steps that it took, the one that ended it included
    ended: Any  # by the layer `end`


class FreeRunningLoop:
    def __init__(self, outer: BatchScope, loop: Loop) -> None:
        self._outer, self._loop, self._plan = outer, loop, outer.plan
        layer = None if loop.choice is None else outer.plan.nodes[loop.choice].layer
        self._choice = layer if isinstance(layer, ChoiceLayer) else None
        self.size = self._choice.beam_size if self._choice else 1
        self._owner = tf.repeat(tf.range(outer.layout.batch_size), self.size)
        self._first_rows = tf.range(outer.layout.batch_size) * self.size
        self.rows = outer.for_rows(self._owner, Grid(self._by_sequence, self._as_rows)) if self._choice else outer
        self._stacks: dict[Port, tf.Tensor] = {}

    def run(self, members: Sequence[int], results: Collection[Port]) -> None:
        plan, rows, loop, results = self._plan, self.rows, self._loop, list(results)
        limit = tf.gather(self._limit(), self._owner)
        frames = {Port(index): self._frames(index) for index in members if isinstance(plan.nodes[index].layer, StepOf)}
        stepper = LoopStep(
            rows
            if self._choice
            else rows.within(rows.trace, lambda port: rows.layout.masked(rows.layout.padded(rows.value(port)))),
            members,
        )
        for port in results:
            if plan.nodes[port.node].loop is None:
                stepper.space.value(port)
        templates = [with_batch(plan.template(port)) for port in results]

        def is_live(step: tf.Tensor, beam: _Beam) -> tf.Tensor:
            return ~beam.ended & (step < limit) & (beam.total > -math.inf)

        def body(
            step: tf.Tensor, beam: _Beam, state: Any, parents: tf.TensorArray, arrays: list[tf.TensorArray]
        ) -> Any:
            live, layers, faults = is_live(step, beam), dict(state["layers"]), state["faults"]
            parent = tf.range(rows.layout.batch_size)
            with stepper.step_space(step) as space:
                for port, tensor in frames.items():
                    space.values[port] = from_rows(
                        space, tensor[tf.minimum(step, tf.shape(tensor)[0] - 1)], plan.template(port)
                    )
                late = self._after_choice(members)
                stepper.build(space, [index for index in members if index not in late], layers)
                if loop.choice is not None:
                    parent, labels, beam = self._prune(space, loop.choice, beam, live)
                    live, faults, layers = tf.nest.map_structure(lambda x: tf.gather(x, parent), (live, faults, layers))
                    space.trace.checks[:] = [_reordered(check, parent) for check in space.trace.checks]
                    space = _following(space, parent)
                    space.values[Port(loop.choice)] = Value(labels, plan.nodes[loop.choice].out, (batch_dim,))
                    stepper.build(space, late, layers)
                ends = live & space.layout.batched(space.value(loop.end)).tensor if loop.end else False
                written = [
                    in_rows(space, space.value(port), data) for port, data in zip(results, templates, strict=True)
                ]
                state = stepper.finish(space, layers, faults, live)
            beam = _Beam(beam.total, beam.steps + tf.cast(live, tf.int32), beam.ended | ends)
            arrays = [array.write(step, tensor) for array, tensor in zip(arrays, written, strict=True)]
            return [step + 1, beam, state, parents.write(step, parent), arrays]

        # Only the first hypothesis exists at the start. At least one step runs, so that the results have a shape.
        total = tf.tile(tf.constant([0.0] + [-math.inf] * (self.size - 1)), [self._outer.layout.batch_size])
        beam = _Beam(total, tf.zeros_like(limit), tf.zeros_like(limit, tf.bool))
        parents = step_array(rows.layout, tf.int32, 0, [batch_dim])
        start = [tf.constant(0), beam, stepper.start(), parents, [over_steps(data, 0, rows) for data in templates]]
        _, beam, state, parents, arrays = while_loop(
            lambda step, beam, *_: tf.equal(step, 0) | tf.reduce_any(is_live(step, beam)), body, start
        )
        stepper.report(state)
        self.scores, self.cut_off = self._rank(beam.total, beam.steps), ~beam.ended & (loop.end is not None)
        if loop.time != loop.frames_time:
            rows.layout.set_lengths(
                loop.time, beam.steps - tf.cast(beam.ended & (not loop.layer.include_eos), tf.int32)
            )
        # Each final hypothesis, followed back: the row that it was in after each step.
        final = tf.range(rows.layout.batch_size)
        earlier = scanned(rows.layout, lambda row, parent: tf.gather(parent, row), parents.stack(), final, reverse=True)
        trail = tf.concat([earlier[1:], [final]], 0)
        self._stacks = {
            port: tf.gather(array.stack(), trail, batch_dims=1) for port, array in zip(results, arrays, strict=True)
        }

    def stacked(self, port: Port, template: Data) -> Value:
        time = self._loop.time
        step_dims = from_rows(self.rows, self._stacks[port], with_batch(self._plan.template(port))).dims
        tensor = nonempty(self._stacks[port], 0, self.rows.layout.width(time))[: self.rows.layout.width(time)]
        return Value(tensor, template, (time, *swapped(step_dims, time, alias(time, "step")))).starting_with(batch_dim)

    def best(self, x: Value, template: Data, *, normalised: bool) -> Value:
        """The best row of each sequence, in the outer space. `template` has a new dim for each dynamic one of `x`."""
        rows, outer = self.rows.layout, self._outer.layout
        scores = self.scores
        if normalised:
            scores /= tf.cast(tf.maximum(rows.lengths(find_axis(x.data, "T")), 1), tf.float32)
        row = self._first_rows + tf.argmax(self._by_sequence(scores), 1, output_type=tf.int32)
        new_dims = dict(zip(x.data.dims, template.dims, strict=True))
        for old in dynamic_dims(x.data):
            outer.set_lengths(new_dims[old], tf.gather(rows.lengths(old), row))
        x = rows.batched(rows.padded(x)).starting_with(batch_dim)
        dims = [new_dims.get(dim, dim) for dim in x.dims]
        tensor = tf.gather(x.tensor, row)[tuple(slice(outer.width(dim) if dim.is_dynamic() else None) for dim in dims)]
        return Value(tensor, template, tuple(dims))

    def adopt_checks(self) -> None:
        if self._choice:
            self._outer.adopt_checks(self.rows, self._owner)

    def _by_sequence(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, [self._outer.layout.batch_size, self.size, *sizes(tensor)[1:]])

    def _as_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, [self._outer.layout.batch_size * self.size, *sizes(tensor)[2:]])

    def _limit(self) -> tf.Tensor:
        loop, layout = self._loop, self._outer.layout
        limit = layout.lengths(loop.frames_time or constant_dim(DEFAULT_MAX_STEPS))
        if loop.layer.max_seq_len is None or loop.time == loop.frames_time:
            return limit
        given = loop.layer.max_seq_len.steps(
            lambda ref: layout.lengths(find_axis(self._plan.template(loop.limits[ref]), "T")),
            "float32" if layout.target.name == LITERT.name else "float64",
        )
        return tf.minimum(limit, given) if loop.frames_time else tf.broadcast_to(given, [layout.batch_size])

    def _frames(self, index: int) -> tf.Tensor:
        """The source of a `StepOf`, as [time, rows, ...]. A last frame of zeros serves every step beyond the end."""
        node, outer = self._plan.nodes[index], self._outer
        with building(index, node):
            time = self._loop.frames_time or find_axis(self._plan.template(node.sources[0]), "T")
            x = outer.layout.masked(outer.layout.padded(frames_of(outer, node, time)))
            order = from_rows(outer, x.tensor, node.out).dims
            frames = nonempty(x.arranged([time, *order]).tensor, 0)
            return tf.gather(tf.concat([frames, tf.zeros_like(frames[:1])], 0), self._owner, axis=1)

    def _after_choice(self, members: Sequence[int]) -> list[int]:
        """The nodes that need this step's choice."""
        late = {} if self._loop.choice is None else {self._loop.choice: None}
        for index in members:
            is_previous = self._plan.nodes[index].feedback is not None
            if not is_previous and any(port.node in late for port in outside_inputs(self._plan, index)):
                late[index] = None
        return list(late)

    def _rank(self, total: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
        """One rule for hypotheses that ended, that go on, and that the limit cut off."""
        normalised = self._choice is not None and self._choice.length_normalization
        return total / tf.cast(tf.maximum(steps, 1), tf.float32) if normalised else total

    def _prune(self, space: BatchScope, index: int, beam: _Beam, live: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, _Beam]:
        """Each new hypothesis's parent row and label. One that is over competes as itself, once."""
        node = self._plan.nodes[index]
        assert self._choice is not None
        with building(index, node):
            scores = space.value(node.sources[0]).starting_with(batch_dim).tensor
            classes = scores.shape[1]
            unchanged = tf.one_hot(0, classes, 0.0, -math.inf)
            ctx = space.context(
                node, inputs={ref: space.layout.padded(space.value(port)) for ref, port in node.refs.items()}
            )
            extended = self._choice.extended(ctx, beam.total, scores, ~live)
            totals = tf.where(live[:, None], extended, beam.total[:, None] + unchanged)
            best = self._choice.chosen(ctx, self._rank(totals, (beam.steps + tf.cast(live, tf.int32))[:, None]), live)
            best = tf.reshape(best + self._first_rows[:, None] * classes, [-1])
            parent = best // classes
            total = tf.gather(tf.reshape(totals, [-1]), best)
            return parent, best % classes, _Beam(total, tf.gather(beam.steps, parent), tf.gather(beam.ended, parent))


def _following(before: BatchScope, parent: tf.Tensor) -> BatchScope:
    """The rest of a step, whose rows are the new hypotheses."""

    def fetch(port: Port) -> Value:
        x = before.value(port)
        if port not in before.values or batch_dim not in x.dims:  # the same for all hypotheses of a sequence
            return x
        x = before.layout.padded(x)
        return x.like(tf.gather(x.tensor, parent, axis=x.axis(batch_dim)), fill=x.fill)

    return before.within(before.trace, fetch)


def _reordered(check: Check, parent: tf.Tensor) -> Check:
    return Check(
        tf.gather(check.holds, parent), check.parts, tuple(tf.gather(values, parent) for values in check.values)
    )
