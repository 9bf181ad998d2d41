"""One step of a stream as TensorFlow ops. `Network.stream` and the exports run this same graph.

A chunk is a tensor [1, frames, ...] that holds just the frames which are new in this step, and they may be none.
If the trace's layout has more rows, so has each chunk.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from tflayers.compiler.plan import Node, Port
from tflayers.compiler.streaming.plan import StreamPlan
from tflayers.compiler.streaming.receptive_field import Stage, lengths_key, time_of
from tflayers.compiler.streaming.timing import Timing
from tflayers.layers.core.build_context import Trace
from tflayers.layers.core.reach import Reach
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.run import run_loop
from tflayers.runtime.streaming.chunk_layout import ChunkExtent, ChunkLayout, chunk_order
from tflayers.runtime.streaming.frame_counts import FrameCounts, difference
from tflayers.runtime.streaming.recurrent_state import resumed
from tflayers.runtime.streaming.state import POSITION
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import outer_order


class Step:
    """Builds `outputs` and `next_state` into the current graph. `state` has the keys of `slots_of`."""

    def __init__(
        self,
        stream: StreamPlan,
        trace: Trace,
        feeds: Mapping[str, tf.Tensor],
        last: tf.Tensor,
        state: Mapping[Hashable, tf.Tensor],
    ) -> None:
        self._plan, self._flows, self._trace, self._last, self._state = stream.plan, stream.flows, trace, last, state
        self._constants: dict[Port, Value] = {}
        self._chunks: dict[tuple[Port, Timing], tf.Tensor] = {}
        self._scopes: dict[Timing | None, BatchScope] = {}

        given = {key: Value(feeds[key], data, outer_order(data)) for key, data in stream.inputs.items()}
        given = {key: x.arranged(chunk_order(x.data)) for key, x in given.items()}
        position = state[POSITION] + tf.cast(tf.shape(given[stream.clock].tensor)[1], tf.int64)
        self.next_state: dict[Hashable, tf.Tensor] = {POSITION: position}
        self._counts = FrameCounts(tf.concat([state[POSITION], position], 0), last)
        for index in stream.nodes:
            with building(index, node := self._plan.nodes[index]):
                if node.layer is not None:
                    self._node(index, node)
                elif time_of(node.out) is not None:
                    self._chunks[Port(index), Timing()] = given[node.path].tensor
                else:
                    self._constants[Port(index)] = given[node.path]
        self.outputs = [self._result(port) for port in stream.outputs.values()]

    def span(self, port: Port) -> tf.Tensor:
        """How many frames that value has had before this step, and after it."""
        return self._counts.span(self._timing(port))

    def _node(self, index: int, node: Node) -> None:
        stage = self._flows.stages.get(index)
        if stage is None or not (stage.reach.resumes or stage.reach.slides):
            scope = self._scope(stage and stage.fed)
            scope.values |= self._with_frames(scope.outputs(index, self._flows.reads[index]))
        else:
            values, first, end = (self._resumed if stage.reach.resumes else self._slid)(index, stage)
            for port, x in self._with_frames(values).items():
                self._chunks[port, stage.made] = self._cut(x, first, end)
        if stage is not None and stage.expected is not None:
            spans = self._counts.span(stage.made), self._counts.length(stage.expected)
            have, want = (tf.cast(span[1:], tf.int32) for span in spans)
            holds = ~self._last | tf.equal(have, want)
            self._scope(None).context(node).require(holds, "it ends with ", have, " frames, but its Dim has ", want, "")

    def _with_frames(self, ports: dict[Port, Value]) -> dict[Port, Value]:
        """Those of a node's outputs that stream. The constant ones are kept for all scopes."""
        self._constants |= {port: x for port, x in ports.items() if self._flows.of[port].is_constant}
        return {port: x for port, x in ports.items() if self._flows.of[port].timing is not None}

    def _scope(self, timing: Timing | None) -> BatchScope:
        """Frame-wise layers of one timing share a scope, so nothing lies between them that the offline graph lacks."""
        if timing not in self._scopes:
            length = tf.constant(0) if timing is None else self._counts.new(timing)
            extent = ChunkExtent(length, tf.maximum(length, 1))
            self._scopes[timing] = self._piece(lambda _: extent, lambda port: self._chunk(port, timing or Timing()))
        return self._scopes[timing]

    def _piece(
        self, extent: Callable[[Dim], ChunkExtent], frames: Callable[[Port], tf.Tensor], least: int = 1
    ) -> BatchScope:
        rows = self._trace.layout.width(batch_dim)
        layout = ChunkLayout(extent, self._trace.layout.target, rows)

        def fetch(port: Port) -> Value:
            if port in self._constants:
                return self._constants[port]
            data, tensor = self._plan.template(port), frames(port)
            order, filler = chunk_order(data), tf.zeros([rows, least, *tensor.shape[2:]], tensor.dtype)
            return Value(tf.concat([tensor, filler], 1)[:, : layout.width(order[1])], data, order, fill=0)

        return BatchScope(self._plan, replace(self._trace, layout=layout), run_loop, fetch)

    def _chunk(self, port: Port, timing: Timing) -> tf.Tensor:
        """The port's new frames at `timing`. Where that is slower than its own, the frames wait in the state."""
        if (port, timing) not in self._chunks:
            own, count = self._timing(port), self._counts.new(timing)
            if own == timing:
                self._chunks[port, timing] = self._cut(self._scopes[own].values[port], 0, count)
            else:
                self._chunks[port, timing] = self._queued((port, timing), self._chunk(port, own), count)[:, :count]
        return self._chunks[port, timing]

    def _queued(self, key: Hashable, chunk: tf.Tensor, dropped: tf.Tensor) -> tf.Tensor:
        """The frames that were kept, and then the chunk. All but the first `dropped` are kept for the next step."""
        joined = tf.concat([self._state[key], chunk], 1)
        self.next_state[key] = joined[:, dropped:]
        return joined

    def _slid(self, index: int, stage: Stage) -> tuple[dict[Port, Value], tf.Tensor, tf.Tensor]:
        """Builds the layer on the frames that its new ones read, as if those were a sequence. Says which are new."""
        reach, fed, made = stage.reach, self._counts.span(stage.fed), self._counts.span(stage.made)
        start = _first_kept(reach, fed, made) if reach.overlaps else fed
        length = tf.cast(fed[1] - start[0], tf.int32)
        least = max(1, -((reach.extra - 1) // reach.factor))  # for one frame of output
        source, added = ChunkExtent(length, tf.maximum(length, least)), reach.extra + reach.stride - 1
        out = ChunkExtent(*(tf.maximum(n * reach.factor + added, 0) // reach.stride for n in source))
        templates = map(self._plan.template, self._flows.reads[index].ports)
        source_dims = {lengths_key(time) for time in map(time_of, templates) if time is not None}

        def frames(port: Port) -> tf.Tensor:
            chunk = self._chunk(port, stage.fed)
            return self._queued((index, port), chunk, difference(start)) if reach.overlaps else chunk

        scope = self._piece(lambda dim: source if lengths_key(dim) in source_dims else out, frames, least)
        first, end = tf.unstack(tf.cast(made - start[0] * reach.factor // reach.stride, tf.int32))
        return scope.outputs(index, self._flows.reads[index]), first, end

    def _resumed(self, index: int, stage: Stage) -> tuple[dict[Port, Value], int, tf.Tensor]:
        """A step without frames runs the layer on one of zeros, and then keeps the old state."""
        done, count = self._counts.span(stage.fed)[0], self._counts.new(stage.fed)
        width = tf.maximum(count, 1)
        scope = self._piece(lambda _: ChunkExtent(width, width), lambda port: self._chunk(port, stage.fed))
        scope.trace.checks = []
        layer = resumed(scope, self._plan.nodes[index], self._flows.reads[index])
        state = {name: _either(done > 0, self._state[index, name], x) for name, x in layer.first_state.items()}
        values, after = layer.resume(state, tf.cast(done, tf.int32))
        self.next_state |= {(index, name): _either(count < 1, old, after[name]) for name, old in state.items()}
        self._trace.checks += [replace(check, holds=check.holds | (count < 1)) for check in scope.trace.checks]
        return {Port(index, part): x for part, x in values.items()}, 0, count

    def _result(self, port: Port) -> tf.Tensor:
        data = self._plan.template(port)
        return Value(self._chunk(port, self._timing(port)), data, chunk_order(data)).arranged(outer_order(data)).tensor

    def _timing(self, port: Port) -> Timing:
        timing = self._flows.of[port].timing
        assert timing is not None
        return timing

    def _cut(self, x: Value, first: int | tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        order, rows = chunk_order(x.data), self._trace.layout.width(batch_dim)
        tensor = x.arranged(order).tensor[:, first:end]
        tensor.set_shape([rows if isinstance(rows, int) else None, None, *(dim.dimension for dim in order[2:])])
        return tensor


def _first_kept(reach: Reach, fed: tf.Tensor, made: tf.Tensor) -> tf.Tensor:
    """Where the piece starts from which the output after `made` comes. The layer's strides start there too."""
    read = tf.maximum(made * reach.stride - max(reach.before or 0, 0), 0) // reach.factor
    period = reach.stride // math.gcd(reach.stride, reach.factor)
    return tf.maximum(tf.minimum(read, fed) - reach.tail, 0) // period * period


def _either(condition: tf.Tensor, kept: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """`kept` has the shape of its slot, and so has the result."""
    fixed = kept.shape.is_fully_defined()
    chosen = tf.where(condition, kept, other) if fixed else tf.cond(condition, lambda: kept, lambda: other)
    chosen.set_shape(kept.shape)
    return chosen
