"""Runs a loop until each sequence ends by itself, and beam search in it.

The rows are each sequence's hypotheses. Limits and ranks are each sequence's own, so search obeys the alone rule.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tflayers.compiler.plan import Loop, Port
from tflayers.layers.core.build_context import Beam, Check, Grid
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, sizes, swapped
from tflayers.layers.kernels.step_stack import scanned, step_array
from tflayers.layers.search import ChoiceLayer
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.fixed_length import frames_of
from tflayers.runtime.loops.rows import while_loop
from tflayers.runtime.loops.step import LoopStep
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.data import dynamic_dims, row_order
from tflayers.tensor.dim import alias


class _Beam(NamedTuple):
    """One entry for each row."""

    total: Any  # the sum of the log-probabilities
    steps: Any  # the steps that it took, the one that ended it included
    ended: Any  # by the loop's condition, and not by its limit


class FreeRunningLoop:
    def __init__(self, outer: BatchScope, loop: Loop) -> None:
        self._outer, self._loop, self._plan = outer, loop, outer.plan
        layer = None if loop.choice is None else outer.plan.nodes[loop.choice].layer
        self._choice = layer if isinstance(layer, ChoiceLayer) else None
        self.size = self._choice.beam_size if self._choice else 1
        self._owner = tf.repeat(tf.range(outer.layout.batch_size), self.size)
        self._first_rows = tf.range(outer.layout.batch_size) * self.size
        self.scope = outer.for_rows(self._owner, Grid(self._by_sequence, self._as_rows)) if self._choice else outer

    def run(self, members: Sequence[int], stacked: Collection[Port]) -> None:
        loop, layout = self._loop, self.scope.layout
        step = LoopStep(self.scope, loop, members, [*stacked, *filter(None, [loop.end])])
        inputs = [Port(index) for index in members if self._plan.nodes[index].is_frame]
        given, limit = {port: self._frames(step, port) for port in inputs}, step_limits(self.scope, loop)

        def is_live(n: tf.Tensor, beam: _Beam) -> tf.Tensor:
            return ~beam.ended & (n < limit) & (beam.total > -math.inf)

        def body(n: tf.Tensor, beam: _Beam, state: State, arrays: list[tf.TensorArray]) -> Any:
            frames = {port: array.read(tf.minimum(n, last)) for port, (array, last) in given.items()}
            live, labels, written = is_live(n, beam), None, []
            if self._choice is not None:
                self.scope.trace.beam = Beam(beam.total)
                prune = functools.partial(self._prune, beam=beam, live=live)
                (parents, labels, beam), state = step.until_choice(state, n, frames, live, prune)
                if self.size > 1:  # otherwise each row is its own parent, and a copy of the state would be wasted
                    state, live = step.reorder(state, parents), tf.gather(live, parents)
                written, self.scope.trace.beam = [parents], Beam(beam.total, parents % self.size)
            outputs, state = step.step(state, n, frames, live, labels)
            ends = loop.end is not None and live & (outputs[loop.end] if loop.ends_on else ~outputs[loop.end])
            beam = _Beam(beam.total, beam.steps + tf.cast(live, tf.int32), beam.ended | ends)
            written = [*(outputs[port] for port in stacked), *written]
            return [n + 1, beam, state, [array.write(n, y) for array, y in zip(arrays, written, strict=True)]]

        # Only the first hypothesis exists at the start. At least one step runs, so that the results have a shape.
        total = tf.tile(tf.constant([0.0] + [-math.inf] * (self.size - 1)), [self._outer.layout.batch_size])
        ended = ~layout.batched(self.scope.value(loop.start)).tensor if loop.start else tf.zeros_like(limit, tf.bool)
        arrays = [step.array(port, 0) for port in stacked]
        arrays += [step_array(layout, tf.int32, 0, [batch_dim])] if self._choice else []
        start = [tf.constant(0), _Beam(total, tf.zeros_like(limit), ended), step.initial_state(), arrays]
        _, beam, state, arrays = while_loop(
            lambda n, beam, *_: tf.equal(n, 0) | tf.reduce_any(is_live(n, beam)), body, start
        )
        step.report_checks(state)
        self.last_value = functools.partial(step.last_value, state)
        self.scores, self.cut_off = self._rank(beam.total, beam.steps), ~beam.ended & (loop.end is not None)
        if self._choice:
            self.scope.trace.beam = Beam(self.scores if loop.back_prop else tf.stop_gradient(self.scores))
        self.steps = beam.steps - tf.cast(beam.ended & (not loop.include_eos), tf.int32)
        if loop.time != loop.frames_time:
            layout.set_lengths(loop.time, self.steps)
        elif stacked and (loop.start or loop.end):
            message = f"{loop.place}: it took ", " steps, but its axis has ", ""
            holds = tf.equal(self.steps, limit) | (beam.total == -math.inf)
            self.scope.trace.checks.append(Check(holds, message, (self.steps, limit)))
        stacks = [array.stack() for array in arrays]
        self._stacks = dict(zip(stacked, self._traced_back(stacks) if self._choice else stacks, strict=True))

    def _traced_back(self, stacks: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Each final hypothesis's own value at each step. The last of `stacks` has the parent rows."""
        *values, parents = stacks
        final = tf.range(self.scope.layout.batch_size)
        earlier = scanned(self.scope.layout, lambda row, parent: tf.gather(parent, row), parents, final, reverse=True)
        trail = tf.concat([earlier[1:], [final]], 0)
        return [tf.gather(stack, trail, batch_dims=1) for stack in values]

    def stacked(self, port: Port, template: Data) -> Value:
        time, step_dims = self._loop.time, row_order(with_batch(self._plan.template(port)))
        width, dims = self.scope.layout.width(time), (time, *swapped(step_dims, time, alias(time, "step")))
        tensor = nonempty(self._stacks[port], 0, width)[:width]
        tensor = tf.ensure_shape(tensor, [dim.dimension for dim in dims]) if time.is_static() else tensor
        return Value(tensor, template, dims).starting_with(batch_dim)

    def best_rows(self, x: Value, *, normalised: bool) -> tf.Tensor:
        scores = self.scores
        if normalised:
            scores /= tf.cast(tf.maximum(self.scope.layout.lengths(find_axis(x.data, "T")), 1), tf.float32)
        return self._first_rows + tf.argmax(self._by_sequence(scores), 1, output_type=tf.int32)

    def best(self, x: Value, template: Data, *, normalised: bool) -> Value:
        """The best row of each sequence, in the outer scope. `template` has a new dim for each dynamic one of `x`."""
        rows, outer, row = self.scope.layout, self._outer.layout, self.best_rows(x, normalised=normalised)
        new_dims = dict(zip(x.data.dims, template.dims, strict=True))
        for old in dynamic_dims(x.data):
            outer.set_lengths(new_dims[old], tf.gather(rows.lengths(old), row))
        x = rows.batched(rows.padded(x)).starting_with(batch_dim)
        dims = [new_dims.get(dim, dim) for dim in x.dims]
        tensor = tf.gather(x.tensor, row)[tuple(slice(outer.width(dim) if dim.is_dynamic() else None) for dim in dims)]
        return Value(tensor, template, tuple(dims))

    def adopt_checks(self) -> None:
        if self._choice:
            self._outer.adopt_checks(self.scope, self._owner)

    def _by_sequence(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, [self._outer.layout.batch_size, self.size, *sizes(tensor)[1:]])

    def _as_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, [self._outer.layout.batch_size * self.size, *sizes(tensor)[2:]])

    def _frames(self, step: LoopStep, port: Port) -> tuple[tf.TensorArray, tf.Tensor]:
        """The source of a `StepOf`, and the index of a last frame that serves every step beyond the end."""
        node, layout = self._plan.nodes[port.node], self._outer.layout
        with building(port.node, node):
            x = layout.masked(layout.padded(frames_of(self._outer, node, self._loop.frames_time)))
            x = x.arranged([x.dims[1], *row_order(node.out)])
            frames = nonempty(x.tensor, 0)
            if self._loop.frames_time and self._outer.trace.differentiating:
                # Only ended sequences read the padding. A real frame is harmless to the gradients, and 0 may not be.
                longest = tf.argmax(nonempty(layout.lengths(x.dims[0]), 0), output_type=tf.int32)
                frames = nonempty(tf.where(layout.real(x), x.tensor, nonempty(frames, 1)[0, longest]), 0)
            frames = tf.concat([frames, tf.zeros_like(frames[:1])], 0)
            frames = tf.gather(frames, self._owner, axis=1) if self._choice else frames
            return step.array(port, count := tf.shape(frames)[0]).unstack(frames), count - 1

    def _rank(self, total: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
        """The score to rank by. It is the same for hypotheses that have ended, go on, or were cut off."""
        if self._choice is None or not self._choice.length_normalization:
            return total
        length, exponent = tf.cast(tf.maximum(steps, 1), tf.float32), self._choice.length_normalization_exponent
        return total / (length if exponent == 1 else length**exponent)

    def _prune(self, scope: BatchScope, beam: _Beam, live: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, _Beam]:
        """Each new hypothesis's parent row and label. One that has ended competes as itself, once."""
        assert self._choice is not None and self._loop.choice is not None
        with building(self._loop.choice, node := self._plan.nodes[self._loop.choice]):
            log_probs = self._choice.log_probs(scope.value(node.sources[0]))
            classes = log_probs.shape[1]
            unchanged = tf.one_hot(0, classes, 0.0, -math.inf)
            inputs = {ref: scope.layout.padded(scope.value(port)) for ref, port in node.refs.items()}
            ctx = scope.context(node, inputs=inputs)
            extended = self._choice.extended(ctx, beam.total, log_probs, ~live)
            totals = tf.where(live[:, None], extended, beam.total[:, None] + unchanged)
            best = self._choice.chosen(ctx, self._rank(totals, (beam.steps + tf.cast(live, tf.int32))[:, None]), live)
            best = tf.reshape(best + self._first_rows[:, None] * classes, [-1])
            parent = best // classes
            total = tf.gather(tf.reshape(totals, [-1]), best)
            return parent, best % classes, _Beam(total, tf.gather(beam.steps, parent), tf.gather(beam.ended, parent))


def step_limits(scope: BatchScope, loop: Loop) -> tf.Tensor:
    """The most steps of each row."""
    layout = scope.layout
    limits = [layout.lengths(loop.frames_time)] if loop.frames_time else []
    if loop.limit is not None:
        limits.append(tf.cast(layout.batched(scope.value(loop.limit)).tensor, tf.int32))
    return functools.reduce(tf.minimum, limits) if limits else tf.fill([layout.batch_size], tf.int32.max)
