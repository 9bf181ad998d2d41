"""Runs a transducer's predictor and joiner one call at a time, for a search outside the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.compiler.transducer_search import TransducerSearchPlan
from tflayers.layers.core.layer import State
from tflayers.lazy import tf
from tflayers.runtime.batch import Array, Batch
from tflayers.runtime.batch_scope import BatchScope
from tflayers.runtime.loops.rows import from_rows
from tflayers.runtime.loops.run import run_loop
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.parameters import parameter_tensors
from tflayers.runtime.transducer_steps import WINDOW, TransducerSteps, is_output, padded_rows


class StepwiseTransducer:
    """The transducer on one batch. Making it runs the encoder, and `lengths` has each sequence's frames.

    In each call, `owner` has the sequence of each row.
    """

    def __init__(self, net: CompiledNetwork, plan: Plan, search: TransducerSearchPlan, batch: Batch) -> None:
        self._net, self._plan, self._search, self._seed = net, plan, search, net.next_seed()
        # Each call computes again what reads no data, such as a module's weights.
        self._fixed = [port for port in search.shared if not plan.needed_inputs([port])]
        self._by_sequence = [port for port in search.shared if port not in self._fixed]

        def encode(lowering: Lowering) -> object:
            groups = search.parts.encoder, self._by_sequence
            values = ([padded_rows(lowering.layout, lowering.value(port)) for port in ports] for ports in groups)
            return *values, lowering.layout.lengths(search.parts.axes.time)

        program = net.program(("encoder", search.parts.logits), plan, search.inputs, encode)
        self._frames, self._shared, self.lengths = program(batch, self._seed)

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in (*self._frames, *self._shared))

    def first_state(self, owner: Array) -> Any:
        return self._run("first", TransducerSteps.first_state, owner)

    def extended(self, state: Mapping[str, Array], owner: Array, labels: Array) -> Any:
        return self._run("extend", TransducerSteps.extended, owner, dict(state), labels.astype(np.int32))

    def logits(self, state: Mapping[str, Array], owner: Array, frame: int) -> Any:
        def build(steps: TransducerSteps, outputs: State, frames: Sequence[tf.Tensor]) -> tf.Tensor:
            return steps.logits(outputs, dict(zip(self._search.parts.encoder, frames, strict=True)))

        outputs = {key: one for key, one in state.items() if is_output(key)}
        return self._run("joiner", build, owner, outputs, [one[owner, frame] for one in self._frames])

    def _run(self, name: str, build: Callable[..., Any], owner: Array, *arguments: Any) -> Any:
        """`build` gets the `TransducerSteps` of these rows, and the arguments as tensors."""
        given = ([one[owner] for one in self._shared], *arguments)
        arrays = tf.nest.flatten(given)

        def finish(lowering: Lowering, *tensors: tf.Tensor) -> object:
            shared, *rest = tf.nest.pack_sequence_as(given, list(tensors))
            return build(self._steps(lowering, dict(zip(self._by_sequence, shared, strict=True))), *rest)

        def spec(one: Array) -> tf.TensorSpec:
            grows = self._search.context is None and name == "extend" and one is arguments[0][WINDOW]
            return tf.TensorSpec([None, None] if grows else [None, *one.shape[1:]], one.dtype)

        key, specs = (name, self._search.parts.logits), list(map(spec, arrays))
        program = self._net.program(key, self._plan, self._fixed, finish, arguments=specs)
        return program(Batch([], len(owner), lambda _: "a hypothesis"), self._seed, *arrays)

    def _steps(self, lowering: Lowering, by_sequence: Mapping[Port, tf.Tensor]) -> TransducerSteps:
        plan = self._plan
        params = parameter_tensors(plan, self._net.variables, plan.params_of(self._search.nodes))
        scope = BatchScope(plan, replace(lowering.trace, params=params), run_loop, lowering.value)
        scope.values |= {port: from_rows(tensor, plan.template(port)) for port, tensor in by_sequence.items()}
        return TransducerSteps(scope, self._search)
