"""A transducer's predictor and joiner as a search runs them: label by label, with one hypothesis in each row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tflayers.compiler.plan import Port
from tflayers.compiler.transducer_search import TransducerSearchPlan
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.rows import from_rows, where_rows
from tflayers.runtime.loops.run import run_loop
from tflayers.runtime.streaming.chunk_layout import ChunkExtent, ChunkLayout
from tflayers.runtime.streaming.recurrent_state import resumed
from tflayers.runtime.transducer import joiner_logits
from tflayers.tensor.data import dynamic_dims, row_order

WINDOW, COUNT = "last labels", "number of last labels"


class TransducerSteps:
    """`scope` has the search's `shared` values, and a row for each hypothesis.

    A state holds the last labels, closed up to the left, the recurrent states, and the predictor's outputs.
    """

    def __init__(self, scope: BatchScope, search: TransducerSearchPlan) -> None:
        self.search, self._scope, self._rows = search, scope, scope.layout.batch_size
        self._shared = {port: scope.value(port) for port in search.shared}  # now, and not within a loop

    def first_state(self) -> State:
        window = tf.zeros([self._rows, self.search.context or 1], tf.int32)
        return self._predicted({WINDOW: window, COUNT: tf.zeros([self._rows], tf.int32)}, is_first=True)

    def extended(self, state: State, labels: tf.Tensor, emits: tf.Tensor | None = None) -> State:
        """With one more label in the rows where `emits` holds, or in all."""
        window, count, context = tf.pad(state[WINDOW], [[0, 0], [0, 1]]), state[COUNT], self.search.context
        window = tf.where(tf.equal(tf.range(tf.shape(window)[1]), count[:, None]), labels[:, None], window)
        if context is None:
            count += 1
            window = window[:, : tf.maximum(tf.reduce_max(count), tf.shape(state[WINDOW])[1])]
        else:
            window, count = where_rows(count < context, window[:, :-1], window[:, 1:]), tf.minimum(count + 1, context)
        after = self._predicted({**state, WINDOW: window, COUNT: count}, is_first=False)
        before = state if context else {**state, WINDOW: window}  # what lies beyond `count` is never read
        return {key: where_rows(emits, tensor, before[key]) for key, tensor in after.items()}

    def logits(self, state: State, frames: Mapping[Port, tf.Tensor], each: int | tf.Tensor = 1) -> tf.Tensor:
        """For `each` cells in every row, whose encoder values `frames` has one after the other: [cells, classes]."""
        owner = tf.range(self._rows * each) // each
        predictions = {port: tf.gather(state[_output_key(port)], owner) for port in self.search.parts.predictor}
        # The checks of a label's range hold by construction, and could not leave a loop.
        scope = self._scope.within(replace(self._scope.trace, checks=[]), self._shared.__getitem__)
        logits = joiner_logits(scope, self.search.parts, {**frames, **predictions}, owner)
        if penalty := self.search.parts.loss.blank_penalty:
            return logits - [penalty * (label == self.search.blank) for label in range(logits.shape[1])]
        return logits

    def _predicted(self, state: State, *, is_first: bool) -> State:
        search, reads, plan = self.search, self.search.flows.reads, self.search.flows.plan
        windowed, after = self._windowed(state[WINDOW], state[COUNT]), dict(state)

        def newest(port: Port) -> Value:
            if port in self._shared or not dynamic_dims(plan.template(port)):
                return windowed.value(port)
            rows = padded_rows(windowed.layout, windowed.value(port))
            return from_rows(tf.gather(rows, state[COUNT][:, None], batch_dims=1), plan.template(port))

        one = tf.constant(1)
        scope = self._within(
            ChunkLayout(lambda _: ChunkExtent(one, one), self._scope.layout.target, self._rows), newest
        )
        for index in search.stepped:
            if not search.flows.stages[index].reach.resumes:
                self._build(scope, index)
                continue
            with building(index, plan.nodes[index]):
                layer = resumed(scope, plan.nodes[index], reads[index])
                keys = {name: f"state {name} of node {index}" for name in layer.first_state}
                old = layer.first_state if is_first else {name: state[key] for name, key in keys.items()}
                values, new = layer.resume(old, tf.constant(0))
            scope.values |= {Port(index, part): x for part, x in values.items()}
            after |= {keys[name]: tensor for name, tensor in new.items()}
        for port in search.parts.predictor:
            static = [dim.dimension for dim in row_order(plan.template(port))[2:]]
            after[_output_key(port)] = tf.reshape(padded_rows(scope.layout, scope.value(port)), [self._rows, *static])
        return after

    def _windowed(self, window: tf.Tensor, count: tf.Tensor) -> BatchScope:
        """An empty text gets one label, which its first position does not read: many kernels refuse an empty axis."""
        search = self.search
        template = search.flows.plan.template(search.labels)
        layout = SequenceLayout(self._rows, {}, self._scope.layout.target.without(["packed_frames"]))
        layout.set_lengths(dim := dynamic_dims(template)[0], tf.maximum(count, 1))
        labels = tf.cast(window[:, : layout.width(dim)], template.dtype)
        scope = self._within(layout, {**self._shared, search.labels: from_rows(labels, template)}.__getitem__)
        for index in search.windowed:
            self._build(scope, index)
        return scope

    def _within(self, layout: SequenceLayout, fetch: Callable[[Port], Value]) -> BatchScope:
        trace = replace(self._scope.trace, layout=layout, checks=[], sharing=None)
        return BatchScope(self.search.flows.plan, trace, run_loop, fetch)

    def _build(self, scope: BatchScope, index: int) -> None:
        with building(index, scope.plan.nodes[index]):
            scope.values |= scope.outputs(index, self.search.flows.reads[index])


def padded_rows(layout: SequenceLayout, x: Value) -> tf.Tensor:
    return layout.batched(layout.padded(x)).arranged(row_order(with_batch(x.data))).tensor


def _output_key(port: Port) -> str:
    return f"output {port.part} of node {port.node}"


def is_output(key: str) -> bool:
    """Whether the joiner reads that part of a state."""
    return key.startswith("output ")
