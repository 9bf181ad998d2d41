"""The step of a network, traced once for all of its streams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tflayers.compiler.streaming.plan import StreamPlan
from tflayers.errors import Error
from tflayers.layers.core.target import Target
from tflayers.lazy import tf
from tflayers.runtime.batch import Array, Signature
from tflayers.runtime.parameters import parameter_tensors
from tflayers.runtime.program import cause_of, first_failure, place_of
from tflayers.runtime.streaming.state import slots_of, trace_for
from tflayers.runtime.streaming.step import Step
from tflayers.runtime.streaming.stream import StepFunction


class TracedStep(StepFunction):
    def __init__(self, stream: StreamPlan, variables: Mapping[str, tf.Variable], target: Target) -> None:
        slots = slots_of(stream)
        self.inputs = [Signature.of(key, data) for key, data in stream.inputs.items()]
        self.outputs, self.slots = list(stream.outputs), list(slots.values())
        self._plan = stream.plan
        self._messages: list[tuple[str, ...]] = []

        def traced(last: tf.Tensor, *tensors: tf.Tensor) -> Any:
            trace = trace_for(stream, parameter_tensors(stream.plan, variables, stream.params), target)
            feeds, state = zip(stream.inputs, tensors, strict=False), zip(slots, tensors[-len(slots) :], strict=True)
            step = Step(stream, trace, dict(feeds), last, dict(state))
            self._messages = [check.parts for check in trace.checks]
            checks = [(check.holds, check.values) for check in trace.checks]
            return step.outputs, [step.next_state[key] for key in slots], checks

        specs = [tf.TensorSpec([1, *one.shape], one.dtype) for one in self.inputs]
        specs += [tf.TensorSpec(slot.shape, slot.dtype) for slot in self.slots]
        self._function = tf.function(traced, autograph=False).get_concrete_function(tf.TensorSpec([], tf.bool), *specs)

    def __call__(self, feeds: Sequence[Array], state: Sequence[Any], *, last: bool) -> tuple[list[Array], list[Any]]:
        try:
            outputs, state, checks = self._function(*map(tf.convert_to_tensor, (last, *feeds, *state)))
        except tf.errors.OpError as error:
            raise Error(f"{place_of(self._plan, error)} failed on this chunk: {cause_of(error)}") from error
        if failure := first_failure(self._messages, checks):
            raise Error(failure[1])
        return [tensor.numpy() for tensor in outputs], list(state)
