"""Runs a loop until each sequence ends by itself, and beam search in it.

The rows are each sequence's hypotheses. Limits and ranks are each sequence's own, so search obeys the alone rule.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tflayers.compiler.plan import Loop, Port
from tflayers.layers.core.build_context import Beam, Check, Grid
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, sizes, swapped, without
from tflayers.layers.kernels.step_stack import scanned, step_array
from tflayers.layers.search import ChoiceLayer
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.fixed_length import frames_of
from tflayers.runtime.loops.rows import while_loop
from tflayers.runtime.loops.step import LoopStep
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.data import batch_first, dynamic_dims, row_order
from tflayers.tensor.dim import alias


class _Beam(NamedTuple):
    """One entry for each row."""

    total: Any  # the sum of the log-probabilities
    steps: Any  # the steps that it took, the one that ended it included
    ended: Any  # by the loop's condition, and not by its limit


class FreeRunningLoop:
    """`size` is the number of rows in `scope` for each sequence.

    After an `earlier` search, each hypothesis of that has rows of its own, but all of a sequence share one beam.
    """

    def __init__(self, outer: BatchScope, loop: Loop, earlier: FreeRunningLoop | None = None) -> None:
        self._outer, self._loop, self._plan, self._earlier = outer, loop, outer.plan, earlier
        layers = (outer.plan.nodes[index].layer for index in loop.choices)
        self._choices = [layer for layer in layers if isinstance(layer, ChoiceLayer)]
        self._normalising = next((n for n, one in enumerate(self._choices) if one.length_normalization), None)
        self._width = self._choices[-1].beam_size if self._choices else 1  # the rows for each of `outer`
        self._owner = tf.repeat(tf.range(outer.layout.batch_size), self._width)
        self._sequences: BatchScope = earlier._sequences if earlier else outer
        self.size: int = self._width * (earlier.size if earlier else 1)
        self.scope = self._scope_of(self._width) if self._choices else outer

    def _scope_of(self, width: int) -> BatchScope:
        count = self._outer.layout.batch_size
        grid = Grid(
            lambda tensor: tf.reshape(tensor, [count, width, *sizes(tensor)[1:]]),
            lambda tensor: tf.reshape(tensor, [count * width, *sizes(tensor)[2:]]),
        )
        return self._outer.for_rows(self._owner if width == self._width else tf.repeat(tf.range(count), width), grid)

    def run(self, members: Sequence[int], stacked: Collection[Port]) -> None:
        loop, layout = self._loop, self.scope.layout
        step = LoopStep(self.scope, loop, members, [*stacked, *filter(None, [loop.end])])
        widths = [self._width, *(choice.beam_size for choice in self._choices)]
        steps = {w: step if w == self._width else step.on_rows(self._scope_of(w)) for w in dict.fromkeys(widths)}
        inputs = [Port(index) for index in members if self._plan.nodes[index].is_frame]
        given, limit = {port: self._frames(step, port) for port in inputs}, step_limits(self.scope, loop)

        def is_live(n: tf.Tensor, beam: _Beam) -> tf.Tensor:
            return ~beam.ended & (n < limit) & (beam.total > -math.inf)

        def body(n: tf.Tensor, beam: _Beam, state: State, arrays: list[tf.TensorArray]) -> Any:
            frames = {port: array.read(tf.minimum(n, last)) for port, (array, last) in given.items()}
            live, trail = is_live(n, beam), list[tf.Tensor]()
            if self._choices:
                step.scope.trace.beam = Beam(beam.total)
            for number, (width, next_width) in enumerate(itertools.pairwise(widths)):
                prune = functools.partial(self._prune, step=step, number=number, width=width, beam=beam, live=live)
                (parents, labels, beam), state = steps[width].until_choice(state, n, frames, live, prune, number)
                if max(widths) > 1:  # otherwise each row is its own parent, and a copy of the state would be wasted
                    state, live = step.reorder(state, parents), tf.gather(live, parents)
                if len(widths) > 2:  # the loop's own frames are the same for all rows of a sequence
                    frames = {port: tf.gather(tensor, parents) for port, tensor in frames.items()}
                frames, trail = frames | labels, [tf.gather(trail[0], parents) if trail else parents]
                steps[next_width].scope.trace.beam = Beam(beam.total, parents % width)
            outputs, state = step.step(state, n, frames, live)
            beam = _with_scores(beam, [outputs[port] for port in step.scores_before(len(self._choices))], live)
            ends = loop.end is not None and live & (outputs[loop.end] if loop.ends_on else ~outputs[loop.end])
            beam = _Beam(beam.total, beam.steps + tf.cast(live, tf.int32), beam.ended | ends)
            written = [*(outputs[port] for port in stacked), *trail]
            return [n + 1, beam, state, [array.write(n, y) for array, y in zip(arrays, written, strict=True)]]

        # Only the first hypothesis exists at the start. At least one step runs, so that the results have a shape.
        total = tf.tile(tf.constant([0.0] + [-math.inf] * (self._width - 1)), [self._outer.layout.batch_size])
        if self._earlier is not None:
            total = tf.where(self._earlier_scores(self._width) > -math.inf, total, -math.inf)
        ended = ~layout.batched(self.scope.value(loop.start)).tensor if loop.start else tf.zeros_like(limit, tf.bool)
        arrays = [step.array(port, 0) for port in stacked]
        arrays += [step_array(layout, tf.int32, 0, [batch_dim])] if self._choices else []
        start = [tf.constant(0), _Beam(total, tf.zeros_like(limit), ended), step.initial_state(), arrays]
        _, beam, state, arrays = while_loop(
            lambda n, beam, *_: tf.equal(n, 0) | tf.reduce_any(is_live(n, beam)), body, start
        )
        step.report_checks(state)
        self.last_value = functools.partial(step.last_value, state)
        self.scores, self.cut_off = self._rank(beam.total, beam.steps), ~beam.ended & (loop.end is not None)
        if self._earlier is not None:
            self.scores += self._earlier_scores(self._width)
        if self._choices:
            self.scope.trace.beam = Beam(self.scores if loop.back_prop else tf.stop_gradient(self.scores))
        self.steps = beam.steps - tf.cast(beam.ended & (not loop.include_eos), tf.int32)
        if loop.time != loop.frames_time:
            layout.set_lengths(loop.time, self.steps)
        elif stacked and (loop.start or loop.end):
            message = f"{loop.place}: it took ", " steps, but its axis has ", ""
            holds = tf.equal(self.steps, limit) | (beam.total == -math.inf)
            self.scope.trace.checks.append(Check(holds, message, (self.steps, limit)))
        stacks = [array.stack() for array in arrays]
        self._stacks = dict(zip(stacked, self._traced_back(stacks) if self._choices else stacks, strict=True))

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
        count = self._sequences.layout.batch_size
        return tf.range(count) * self.size + tf.argmax(tf.reshape(scores, [count, self.size]), 1, output_type=tf.int32)

    def at_rows(self, x: Value, template: Data, row: tf.Tensor) -> Value:
        """`x` at each sequence's `row`, in the outer scope. `template` has a new dim where the lengths may differ."""
        rows, outer = self.scope.layout, self._sequences.layout
        new_dims = dict(zip(batch_first(x.data.dims), batch_first(template.dims), strict=True))
        for old in without(dynamic_dims(x.data), *template.dims):
            outer.set_lengths(new_dims[old], tf.gather(rows.lengths(old), row))
        x = rows.batched(rows.padded(x)).starting_with(batch_dim)
        dims = [new_dims.get(dim, dim) for dim in x.dims]
        tensor = tf.gather(x.tensor, row)[tuple(slice(outer.width(dim) if dim.is_dynamic() else None) for dim in dims)]
        return Value(tensor, template, tuple(dims))

    def adopt_checks(self) -> None:
        if self._choices:
            self._outer.adopt_checks(self.scope, self._owner)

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
            frames = tf.gather(frames, self._owner, axis=1) if self._choices else frames
            return step.array(port, count := tf.shape(frames)[0]).unstack(frames), count - 1

    def _rank(self, total: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
        """The score to rank by. It is the same for hypotheses that have ended, go on, or were cut off."""
        if self._normalising is None:
            return total
        length = tf.cast(tf.maximum(steps, 1), tf.float32)
        exponent = self._choices[self._normalising].length_normalization_exponent
        return total / (length if exponent == 1 else length**exponent)

    def _earlier_scores(self, width: int) -> tf.Tensor:
        assert self._earlier is not None
        return tf.repeat(self._earlier.scores, width)

    def _prune(
        self, scope: BatchScope, step: LoopStep, number: int, width: int, beam: _Beam, live: tf.Tensor
    ) -> tuple[tf.Tensor, dict[Port, tf.Tensor], _Beam]:
        """Each new hypothesis's parent row and labels. One that has ended competes as itself, once."""
        choice, index = self._choices[number], self._loop.choices[number]
        beam = _with_scores(beam, [scope.value(port).tensor for port in step.scores_before(number)], live)
        with building(index, node := self._plan.nodes[index]):
            inputs = {ref: scope.layout.padded(scope.value(port)) for ref, port in node.refs.items()}
            ctx = scope.context(node, inputs=inputs)
            log_probs, labels_of = choice.candidates(ctx, width, *map(scope.value, node.sources))
            classes, so_far = sizes(log_probs)[1], choice.merged(ctx, width, beam.total)
            extended = choice.extended(ctx, width, so_far, log_probs, ~live)
            totals = tf.where(live[:, None], extended, so_far[:, None] + tf.one_hot(0, classes, 0.0, -math.inf))
            # A step counts from the choice on that normalises by the length.
            steps = beam.steps + tf.cast(live, tf.int32) * (number >= (self._normalising or 0))
            ranks = self._rank(totals, steps[:, None])
            best = choice.chosen(ctx, width, ranks, live, started=tf.greater(ctx.trace.step, 0) | (number > 0))
            best = tf.reshape(best + tf.range(self._outer.layout.batch_size)[:, None] * (width * classes), [-1])
            parent, total = best // classes, tf.gather(tf.reshape(totals, [-1]), best)
            if self._earlier is not None:
                joint = tf.gather(tf.reshape(ranks, [-1]), best) + self._earlier_scores(choice.beam_size)
                joint = tf.reshape(joint, [-1, self._earlier.size * choice.beam_size])
                is_kept = (
                    tf.reduce_sum(tf.one_hot(tf.math.top_k(joint, choice.beam_size).indices, joint.shape[1]), 1) > 0
                )
                total = tf.where(tf.reshape(is_kept, [-1]), total, -math.inf)
            labels = {Port(index, part): tensor for part, tensor in labels_of(parent, best % classes).items()}
            return parent, labels, _Beam(total, tf.gather(beam.steps, parent), tf.gather(beam.ended, parent))


def _with_scores(beam: _Beam, scores: Sequence[tf.Tensor], live: tf.Tensor) -> _Beam:
    return beam._replace(total=beam.total + tf.where(live, tf.add_n(scores), 0.0)) if scores else beam


def step_limits(scope: BatchScope, loop: Loop) -> tf.Tensor:
    """The most steps of each row."""
    layout = scope.layout
    limits = [layout.lengths(loop.frames_time)] if loop.frames_time else []
    if loop.limit is not None:
        limits.append(tf.cast(layout.batched(scope.value(loop.limit)).tensor, tf.int32))
    return functools.reduce(tf.minimum, limits) if limits else tf.fill([layout.batch_size], tf.int32.max)
