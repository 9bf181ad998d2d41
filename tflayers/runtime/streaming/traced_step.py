"""The step of a network, traced once for all of its streams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tflayers.errors import Error
from tflayers.layers.core.target import Target
from tflayers.lazy import tf
from tflayers.runtime.batch import Array
from tflayers.runtime.parameters import parameter_tensors
from tflayers.runtime.program import cause_of, first_failure, place_of
from tflayers.runtime.streaming.step_graph import StepGraph
from tflayers.runtime.streaming.stream import StepFunction


class TracedStep(StepFunction):
    def __init__(self, graph: StepGraph, variables: Mapping[str, tf.Variable], target: Target) -> None:
        self.inputs, self.outputs, self.slots = graph.inputs, graph.outputs, list(graph.slots.values())
        self._plan = plan = graph.stream.plan
        self._messages: list[tuple[str, ...]] = []

        def traced(last: tf.Tensor, *tensors: tf.Tensor) -> Any:
            params, count = parameter_tensors(plan, variables, plan.params_of(graph.nodes)), len(self.inputs)
            outputs, state, checks = graph.build(params, target, tensors[:count], last, tensors[count:])
            self._messages = [check.parts for check in checks]
            return outputs, state, [(check.holds, check.values) for check in checks]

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
