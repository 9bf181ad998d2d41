"""Greedy searches that go on from chunk to chunk, within a stream's step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tflayers.compiler.blocks import members_of
from tflayers.compiler.plan import Objective, Plan, Port
from tflayers.compiler.transducer_search import plan_transducer_search
from tflayers.layers.core.build_context import Trace
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value
from tflayers.layers.losses.ctc import Ctc
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope
from tflayers.runtime.loops.run import run_loop
from tflayers.runtime.transducer_greedy import greedy_search
from tflayers.runtime.transducer_steps import TransducerSteps
from tflayers.tensor.data import row_order


class ChunkLabels(NamedTuple):
    """Three vectors, with an entry for each label that a chunk has added."""

    labels: tf.Tensor
    frames: tf.Tensor  # counted from the chunk's first
    probabilities: tf.Tensor


class ChunkSearch(ABC):
    """It never takes a label back. Making one needs no TensorFlow."""

    ports: Sequence[Port]
    """The values whose frames it reads."""
    nodes: Sequence[int] = ()
    """Further nodes that it builds itself. The trace has their parameters."""

    @abstractmethod
    def first_state(self, trace: Trace) -> State:
        """Tensors of fixed shapes, with a batch of 1."""

    @abstractmethod
    def resume(self, trace: Trace, state: State, frames: Sequence[Value]) -> tuple[ChunkLabels, State]:
        """`frames` has the new frames of each port, with a batch of 1 first and time second. They may be none."""


class CtcChunkSearch(ChunkSearch):
    """The best path. Its state is the last frame's class, so that a repeat merges across chunks."""

    def __init__(self, plan: Plan, objective: Objective, loss: Ctc) -> None:
        self.ports = objective.ports[:1]
        self._blank = loss.blank_of(plan.template(self.ports[0]))
        self._is_log = objective.logits is not None or loss.topology.in_log_space

    def first_state(self, trace: Trace) -> State:
        return {"previous": tf.constant([self._blank])}

    def resume(self, trace: Trace, state: State, frames: Sequence[Value]) -> tuple[ChunkLabels, State]:
        count, scores = tf.shape(frames[0].tensor)[1], nonempty(frames[0].tensor, 1)[0]
        path = tf.concat([state["previous"], tf.argmax(scores, -1, output_type=tf.int32)[:count]], 0)
        best = path[1:]
        found = tf.cast(
            tf.reshape(tf.where(tf.not_equal(best, path[:-1]) & tf.not_equal(best, self._blank)), [-1]), tf.int32
        )
        peaks = tf.reduce_max(tf.nn.softmax(scores) if self._is_log else scores, -1)
        return ChunkLabels(tf.gather(best, found), found, tf.gather(peaks, found)), {"previous": path[-1:]}


class TransducerChunkSearch(ChunkSearch):
    """Greedy search. Its state is the predictor's."""

    def __init__(self, plan: Plan, layer: str) -> None:
        self._plan, self._search = plan, plan_transducer_search(plan, layer)
        self.ports, self.nodes = self._search.parts.encoder, [*plan.needed(self._search.shared), *self._search.nodes]

    def first_state(self, trace: Trace) -> State:
        return {key: _one_row(x) for key, x in self._steps(trace).first_state().items()}

    def resume(self, trace: Trace, state: State, frames: Sequence[Value]) -> tuple[ChunkLabels, State]:
        encoder = {port: x.arranged(row_order(x.data)).tensor for port, x in zip(self.ports, frames, strict=True)}
        found, state = greedy_search(self._steps(trace), state, encoder, tf.shape(encoder[self.ports[0]])[1:2])
        return ChunkLabels(*(one[0] for one in found[:3])), {key: _one_row(x) for key, x in state.items()}

    def _steps(self, trace: Trace) -> TransducerSteps:
        def make() -> TransducerSteps:
            scope = BatchScope(self._plan, trace, run_loop)
            for index in (members := members_of(self._plan, "", (port.node for port in self._search.shared))):
                scope.build(index, members)
            return TransducerSteps(scope, self._search)

        return trace.layout.once(self, make)  # for the first state and for the step


def _one_row(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [1, *tensor.shape[1:]])


def chunk_search(plan: Plan, layer: str) -> ChunkSearch:
    """For a layer that `plan_search_stream` accepts."""
    (objective,) = (one for one in plan.objectives if one.path == layer)
    if isinstance(objective.loss, Ctc):
        return CtcChunkSearch(plan, objective, objective.loss)
    return TransducerChunkSearch(plan, layer)
