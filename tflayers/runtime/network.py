"""`CompiledNetwork`: a plan with values for its parameters."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.compiler.build_plan import warn_all
from tflayers.compiler.plan import Objective, ParamInfo, Plan, Port
from tflayers.compiler.streaming.plan import plan_stream
from tflayers.errors import Error, in_option, located, show, suggest
from tflayers.layers.core.checks import dtype_of
from tflayers.layers.core.target import Optimization
from tflayers.lazy import tf
from tflayers.options import convert_option
from tflayers.runtime.batch import Array, Batch, Seq, Signature, batches_of, check_sequences, make_batch, unpadded
from tflayers.runtime.checkpoint_reader import CheckpointReader
from tflayers.runtime.devices import target_for
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.objective import loss_and_gradients, objectives_of, ports_of, scores_of
from tflayers.runtime.parameters import merged_params
from tflayers.runtime.program import Program
from tflayers.runtime.streaming.step_graph import StepGraph
from tflayers.runtime.streaming.stream import Stream
from tflayers.runtime.streaming.traced_step import TracedStep


class CompiledNetwork:
    """Runs a plan. Sequences are dicts of unpadded arrays."""

    def __init__(
        self,
        plan: Plan,
        search_plan: Plan,
        seed: int,
        *,
        params: Mapping[str, Array] | None = None,
        disabled: Collection[Optimization] = (),
    ) -> None:
        self.plan, self.search_plan, self.seed = plan, search_plan, seed
        self.target = target_for([plan, search_plan], disabled)
        parameters = {**search_plan.parameters, **plan.parameters}
        values = first_values(parameters, seed) if params is None else params
        self.variables: dict[str, tf.Variable] = {}
        with tf.init_scope():
            for name, parameter in parameters.items():
                with tf.device(parameter.device) if parameter.device else contextlib.nullcontext():
                    self.variables[name] = tf.Variable(np.asarray(values[name], parameter.spec.dtype), trainable=False)
        former = {**search_plan.former_param_names, **plan.former_param_names}
        self._renamed = [(old, new) for new, old in former.items() if old not in parameters]
        self._programs: dict[object, Program] = {}
        self._steps: dict[tuple[str, ...], TracedStep] = {}
        self._calls = itertools.count(1)

    def get_params(self) -> dict[str, Array]:
        """A copy of every parameter, by name."""
        return {name: np.array(variable.numpy()) for name, variable in self.variables.items()}

    def set_params(self, arrays: Mapping[str, Any]) -> None:
        """Sets the parameters named, also by their former names. If one does not fit, none is changed."""
        if not isinstance(arrays, Mapping):
            raise Error(f"set_params takes a dict from name to array, not {show(arrays)}")
        former = {old for old, _ in self._renamed}
        current = {name: value for name, value in arrays.items() if name not in former}
        checked = {}
        for name, value in ({new: arrays[old] for old, new in self._renamed if old in arrays} | current).items():
            if name not in self.variables:
                raise Error(f"the network has no parameter {show(name)}. {suggest(name, self.variables)}")
            variable = self.variables[name]
            dtype_of(value)
            if np.shape(value) != tuple(variable.shape):
                raise Error(f"the parameter {name!r} has the shape {tuple(variable.shape)}, not {np.shape(value)}")
            checked[name] = np.array(value, variable.dtype.name)
        for name, array in checked.items():
            self.variables[name].assign(array)

    def run(
        self, seqs: Iterable[Seq], outputs: Sequence[str] = ("output",), search: bool = False
    ) -> list[dict[str, Array]]:
        """For each sequence, a dict of the layers named: unpadded, with time first and features last.

        `seqs` is a list of dicts from data key to array, or an array or a list of arrays for the key "data".
        """
        names = convert_option("outputs", [outputs] if isinstance(outputs, str) else outputs, list[str], "argument")
        inputs = self.forward_program(names, search=search).inputs
        return [one for batch in batches_of(inputs, seqs) for one in self.run_batch(batch, names, search=search)]

    def stream(self, outputs: str | Sequence[str] = "output") -> Stream:
        """Starts one sequence that arrives in chunks. For one name it gives arrays, and for a list dicts by name."""
        names = convert_option("outputs", [outputs] if isinstance(outputs, str) else outputs, list[str], "argument")
        step = self.traced_step(("layers", *names), lambda: StepGraph(plan_stream(self.plan, names)))
        return Stream(step, by_name=not isinstance(outputs, str))

    def traced_step(self, key: tuple[str, ...], graph: Callable[[], StepGraph]) -> TracedStep:
        """It is traced once for each key."""
        if key not in self._steps:
            self._steps[key] = TracedStep(graph(), self.variables, self.target)
        return self._steps[key]

    def gradients(self, seqs: Iterable[Seq]) -> tuple[float, dict[str, Array]]:
        """The loss, summed over the sequences, and its gradient for each trainable parameter. There is no dropout."""
        objectives = objectives_of(self.plan, for_training=True)

        def finish(lowering: Lowering) -> object:
            scores = scores_of(lowering, objectives)
            return *loss_and_gradients(lowering, objectives, scores), [score.infeasible for score in scores]

        program = self.program("gradients", self.plan, ports_of(objectives), finish, differentiating=True)
        batch = make_batch(program.inputs, check_sequences(seqs))
        if not batch.size:
            trainable = (name for name, parameter in self.plan.parameters.items() if parameter.trainable)
            return 0.0, {name: np.zeros(self.plan.params[name], np.float32) for name in trainable}
        loss, gradients, infeasible = program(batch, self.next_seed())
        warn_all(infeasible_reports(objectives, infeasible, batch))
        return float(loss), gradients

    def run_batch(
        self, batch: Batch, names: Sequence[str], *, search: bool = False, seed: tuple[int, int] | None = None
    ) -> list[dict[str, Array]]:
        if not batch.size:
            return []
        plan = self.search_plan if search else self.plan
        arrays = self.forward_program(names, search=search)(batch, seed or self.next_seed())
        return unpadded([Signature.of(name, plan.template(plan.ports[name])) for name in names], arrays, batch.size)

    def forward_program(self, names: Sequence[str], *, search: bool) -> Program:
        plan = self.search_plan if search else self.plan
        key = (plan is self.plan, *names)
        if key in self._programs:
            return self._programs[key]
        ports = [plan.port(name) for name in names]
        return self.program(key, plan, ports, lambda lowering: [t for port in ports for t in lowering.result(port)])

    def program(
        self, key: object, plan: Plan, ports: Sequence[Port], finish: Callable[..., Any], **modes: Any
    ) -> Program:
        if key not in self._programs:
            self._programs[key] = Program(plan, self.variables, ports, finish, target=self.target, **modes)
        return self._programs[key]

    def param_views(self) -> dict[str, Array]:
        """As `get_params`, but read-only, and on a CPU without a copy."""
        return {name: np.asarray(variable.value()) for name, variable in self.variables.items()}

    def merged_params(self) -> dict[str, Array]:
        """The parameters of the same network without `lora`. They may be read-only views."""
        return merged_params(self.param_views(), {**self.search_plan.low_rank, **self.plan.low_rank})

    def next_seed(self) -> tuple[int, int]:
        """For random numbers outside training. Training steps count upwards from 0, so these count downwards."""
        return self.seed, -next(self._calls)


def infeasible_reports(objectives: Sequence[Objective], marks: Sequence[Array | None], batch: Batch) -> list[str]:
    return [
        infeasible_report(objective, int(marked.sum()), batch.name_of(int(marked.argmax())))
        for objective, marked in zip(objectives, marks, strict=True)
        if marked is not None and marked.any()
    ]


def infeasible_report(objective: Objective, count: int, first: str) -> str:
    kind = "CTC" if objective.loss.topology else objective.loss.class_name
    return (
        f"{objective.place}: {count} infeasible {kind} {'target does' if count == 1 else 'targets do'} not fit "
        f"the frames and so added 0 to the loss (first: {first})"
    )


def first_values(parameters: Mapping[str, ParamInfo], seed: int) -> dict[str, Array]:
    open_checkpoint = functools.cache(CheckpointReader)
    values = {}
    for name, parameter in parameters.items():
        spec = parameter.spec
        with located(f"layer {parameter.layer!r}"):
            if parameter.stored_as is None:
                values[name] = spec.init.draw(name, spec.shape, spec.dtype, seed)
            else:
                with in_option("load_on_init"):
                    prefix, names = parameter.stored_as
                    stored = open_checkpoint(prefix)
                    stored_name = next((one for one in names if one in stored.shapes), names[0])
                    values[name] = stored.read_matching({stored_name: spec.shape})[stored_name]
    return values
