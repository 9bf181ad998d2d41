"""A stream's step for many sequences at once, each with one new frame. A language model scores hypotheses so."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.compiler.streaming.plan import StreamPlan
from tflayers.errors import Error
from tflayers.layers.core.target import Target
from tflayers.layers.loop import StepIndex
from tflayers.lazy import tf
from tflayers.runtime.batch import Array
from tflayers.runtime.parameters import parameter_tensors
from tflayers.runtime.program import cause_of, first_failure, place_of
from tflayers.runtime.streaming.state import POSITION, slots_of, trace_for
from tflayers.runtime.streaming.step import Step


class BatchedStep:
    """For a stream with one output. A state is a list of arrays, whose first axis is the sequences.

    The sequences of a call must be equally far. All positions from `steady_from` on count as equal.
    """

    def __init__(self, stream: StreamPlan, variables: Mapping[str, tf.Variable], target: Target) -> None:
        slots = {key: slot for key, slot in slots_of(stream).items() if key != POSITION}
        self.first_state = [np.zeros(slot.first_shape, slot.dtype) for slot in slots.values()]
        self.steady_from = _steady_from(stream)
        self._stream = stream
        self._messages: list[tuple[str, ...]] = []

        def traced(position: tf.Tensor, *tensors: tf.Tensor) -> Any:
            params = parameter_tensors(stream.plan, variables, stream.params)
            trace = trace_for(stream, params, target, rows=tf.shape(tensors[0])[0])
            feeds = {key: frame[:, None] for key, frame in zip(stream.inputs, tensors, strict=False)}
            state = {POSITION: position, **dict(zip(slots, tensors[len(feeds) :], strict=True))}
            step = Step(stream, trace, feeds, tf.constant(False), state)
            self._messages = [check.parts for check in trace.checks]
            checks = [(check.holds, check.values) for check in trace.checks]
            return step.outputs[0], [step.next_state[key] for key in slots], checks

        self._specs = [tf.TensorSpec([1], tf.int64)]
        self._specs += [tf.TensorSpec([None, *data.shape[1:]], data.dtype) for data in stream.inputs.values()]
        self._specs += [tf.TensorSpec([None, *slot.shape[1:]], slot.dtype) for slot in slots.values()]
        self._function = tf.function(traced, autograph=False).get_concrete_function(*self._specs)

    def __call__(self, position: int, frames: Mapping[str, Array], state: Sequence[Array]) -> tuple[Array, list[Array]]:
        """`position` counts the frames so far. Returns the output's new frames, and the next state."""
        given = [[min(position, self.steady_from)], *(frames[key] for key in self._stream.inputs), *state]
        tensors = [tf.constant(one, spec.dtype) for one, spec in zip(given, self._specs, strict=True)]
        try:
            output, after, checks = self._function(*tensors)
        except tf.errors.OpError as error:
            raise Error(f"{place_of(self._stream.plan, error)} failed: {cause_of(error)}") from error
        if failure := first_failure(self._messages, checks):
            raise Error(failure[1])
        return output.numpy(), [tensor.numpy() for tensor in after]


def _steady_from(stream: StreamPlan) -> float:
    """Once every window is full, only a stride or a loop's step number tells one position from the next."""
    reaches = [stream.flows.stages[index].reach for index in stream.nodes if index in stream.flows.stages]
    counts_steps = any(isinstance(stream.plan.nodes[index].layer, StepIndex) for index in stream.inner)
    if counts_steps or any(reach.stride > 1 or reach.factor > 1 for reach in reaches):
        return math.inf
    spans = (span for one in reaches if one.slides for span in (one.before, one.after, one.head, one.tail, one.extra))
    return 1 + sum(abs(span or 0) for span in spans)
