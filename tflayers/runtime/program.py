"""A traced function of a plan, which takes batches of any shape and reports failures as `Error`s."""

from __future__ import annotations

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.errors import Error
from tflayers.layers.core.build_context import Replica, Trace
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.target import IN_PROCESS, Target
from tflayers.lazy import tf, without_collecting
from tflayers.runtime.batch import Batch, Signature
from tflayers.runtime.host_indices import HOST, indices_on_host
from tflayers.runtime.lowering import Lowering
from tflayers.runtime.parameters import parameter_tensors


def tensor_specs(signature: Signature) -> list[tf.TensorSpec]:
    lengths = [tf.TensorSpec([None], tf.int32) for _ in signature.dynamic_axes]
    return [tf.TensorSpec([None, *signature.shape], signature.dtype), *lengths]


def input_signatures(plan: Plan, ports: Iterable[Port]) -> list[Signature]:
    return [Signature.of(key, data, plan.defaults.get(key)) for key, data in plan.needed_inputs(ports).items()]


def lower(
    plan: Plan,
    ports: Sequence[Port],
    feeds: Sequence[tf.Tensor],
    params: Mapping[str, tf.Tensor],
    *,
    batch_size: tf.Tensor,
    zero_padded: bool = True,
    target: Target = IN_PROCESS,
    **modes: Any,
) -> Lowering:
    """Builds `ports` into the current graph. `feeds` are in the order of `input_signatures`.

    `modes` are fields of the `Trace`, such as `seed` and `training`.
    """
    remaining = iter(feeds)
    by_key = {one.name: [next(remaining) for _ in tensor_specs(one)] for one in input_signatures(plan, ports)}
    input_names = {plan.nodes[index].out.name for index in plan.inputs.values()}
    layout = SequenceLayout(batch_size, plan.gaps, target)
    trace = Trace(layout, plan.behavior_version, params, plan.dim_origins, input_names, **modes)
    nodes = (plan.nodes[index] for index in plan.needed(ports))
    trace.watched = {node.refs[ref].node for node in nodes if node.layer and (ref := node.layer.gradient_source())}
    trace.differentiating |= bool(trace.watched)
    trace.frozen = {name for name, parameter in plan.parameters.items() if parameter.frozen}
    lowering = Lowering(plan, trace, by_key, zero_padded=zero_padded)
    lowering.build(ports)
    return lowering


class Program:
    """`finish` takes the built ports and any further arguments, and returns a nest of tensors.

    An argument that is given by its dtype is a scalar. The results are NumPy's, unless `as_arrays` is False.

    With a `strategy`, each of its devices has a copy of the graph, and `on_replicas` runs them all.
    `modes` are passed on to `lower`.
    """

    def __init__(
        self,
        plan: Plan,
        variables: Mapping[str, tf.Variable],
        ports: Sequence[Port],
        finish: Callable[..., Any],
        *,
        arguments: Sequence[tf.DType | tf.TensorSpec] = (),
        as_arrays: bool = True,
        strategy: tf.distribute.Strategy | None = None,
        **modes: Any,
    ) -> None:
        self.inputs = input_signatures(plan, ports)
        self._plan, self._as_arrays = plan, as_arrays
        self._uses_host = modes.get("target", IN_PROCESS).uses_on_gpu("host_indices")
        self._messages: list[tuple[str, ...]] = []
        needed = [name for index in plan.needed(ports) for name in plan.nodes[index].params.values()]
        used = plan.params if modes.get("differentiating") else needed

        def traced(counts: tf.Tensor, seed: tf.Tensor, *tensors: tf.Tensor, replica: Replica | None = None) -> Any:
            size, epoch = tf.unstack(counts)
            params, feeds = parameter_tensors(plan, variables, used), tensors[len(arguments) :]
            run = {"seed": seed, "epoch": epoch, "replica": replica}
            with indices_on_host([size, epoch, seed, *feeds]) if self._uses_host else contextlib.nullcontext():
                lowering = lower(plan, ports, feeds, params, batch_size=size, **run, **modes)
                result = finish(lowering, *tensors[: len(arguments)])
            self._messages = [check.parts for check in lowering.trace.checks]
            return result, [(check.holds, check.values) for check in lowering.trace.checks]

        specs = [
            tf.TensorSpec([2], tf.int32),
            tf.TensorSpec([2], tf.int64),
            *(kind if isinstance(kind, tf.TensorSpec) else tf.TensorSpec([], kind) for kind in arguments),
        ]
        self._specs = specs + [spec for signature in self.inputs for spec in tensor_specs(signature)]
        with without_collecting():
            if strategy is None:
                # With the keyword `replica` in its signature, TensorFlow fails to bind each call's arguments at first,
                # and prints all of them into an error that it then drops.
                function = tf.function(lambda *tensors: traced(*tensors), autograph=False)
                self.function = function.get_concrete_function(*self._specs)
            else:
                self.function = _replicated(strategy, traced, self._specs)

    def __call__(self, batch: Batch, seed: tuple[int, int], *arguments: float, epoch: int = 1) -> Any:
        try:
            result, checks = self.function(*self._tensors(batch, seed, arguments, epoch))
        except tf.errors.OpError as error:
            raise self._explained(error, [batch]) from error
        return self._checked(result, checks, batch)

    def on_replicas(
        self, batches: Sequence[Batch], filler: Batch, seeds: Sequence[tuple[int, int]], *arguments: float, epoch: int
    ) -> list[Any]:
        """Each local device has a seed, and gives a result. Those beyond `batches` run on `filler`."""
        fed = [*batches, *[filler] * (len(seeds) - len(batches))]
        tensors = [
            (tf.constant(index < len(batches)), *self._tensors(batch, seed, arguments, epoch))
            for index, (batch, seed) in enumerate(zip(fed, seeds, strict=True))
        ]
        try:
            results = self.function(tensors)
        except tf.errors.OpError as error:
            if is_from_a_peer(error):
                raise
            raise self._explained(error, batches or [filler]) from error
        return [
            self._checked(result, checks, batches[index] if index < len(batches) else None)
            for index, (result, checks) in enumerate(results)
        ]

    def _tensors(self, batch: Batch, seed: tuple[int, int], arguments: Sequence[float], epoch: int) -> list[tf.Tensor]:
        values = [(batch.size, epoch), seed, *arguments, *batch.arrays]
        with tf.device(HOST) if self._uses_host else contextlib.nullcontext():
            return [tf.constant(value, spec.dtype) for value, spec in zip(values, self._specs, strict=True)]

    def _checked(self, result: Any, checks: Sequence[Any], batch: Batch | None) -> Any:
        if batch is not None and (failure := first_failure(self._messages, checks)):
            raise Error(f"{batch.name_of(failure[0])}: {failure[1]}")
        if not self._as_arrays:
            return result
        return tf.nest.map_structure(lambda tensor: None if tensor is None else tensor.numpy(), result)

    def _explained(self, error: tf.errors.OpError, batches: Sequence[Batch]) -> Error:
        names = "; ".join(map(named, batches))
        if isinstance(error, tf.errors.ResourceExhaustedError):
            if max(batch.size for batch in batches) == 1:
                return Error(f"there is not enough memory for {names}, even in a batch of its own. Cut it shorter.")
            return Error(f"there is not enough memory for the batch of {names}. Run fewer sequences at once.")
        return Error(f"{place_of(self._plan, error)} failed on the batch of {names}: {cause_of(error)}")


def _replicated(strategy: tf.distribute.Strategy, traced: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
    """A function of a list with, for each local device, whether it has data and the arguments of `traced`."""
    context = contextvars.copy_context()  # each replica is traced in a thread of its own

    def on_one(has_data: tf.Tensor, *tensors: tf.Tensor) -> Any:
        return context.copy().run(traced, *map(tf.identity, tensors), replica=Replica(tf.identity(has_data)))

    def on_all(parts: list[tuple[tf.Tensor, ...]]) -> Any:
        own = strategy.experimental_distribute_values_from_function(
            lambda place: parts[place.replica_id_in_sync_group % len(parts)]
        )
        return strategy.experimental_local_results(strategy.run(on_one, own))

    parts = [(tf.TensorSpec([], tf.bool), *specs) for _ in strategy.extended.worker_devices]
    return tf.function(on_all, autograph=False).get_concrete_function(parts)


def is_from_a_peer(error: tf.errors.OpError) -> bool:
    """Whether the cause is another worker, or the connection to it."""
    errors = tf.errors
    kinds = errors.UnavailableError, errors.AbortedError, errors.CancelledError, errors.DeadlineExceededError
    return isinstance(error, kinds) or "Collective ops is aborted" in error.message


def first_failure(messages: Sequence[Sequence[str]], checks: Sequence[Any]) -> tuple[int, str] | None:
    """The row and the message of the first check that has failed. Each check is its `holds` and its `values`."""
    for parts, (holds, numbers) in zip(messages, checks, strict=True):
        if (failed := np.flatnonzero(~holds.numpy())).size:
            rest = (f"{number.numpy()[failed[0]]}{part}" for number, part in zip(numbers, parts[1:], strict=True))
            return int(failed[0]), parts[0] + "".join(rest)
    return None


def place_of(plan: Plan, error: tf.errors.OpError) -> str:
    """The layer whose op has failed, found by its `scope_name`."""
    scopes = re.findall(r"\{\{node [^}]*?\bn(\d+)_", error.message)
    if scopes:
        return plan.nodes[int(scopes[-1])].place
    # A segment's ops serve all its copies, so only the call has a layer's name.
    calls = re.findall(r"\[\[[^\]]*?\bn(\d+)_[^\]]*PartitionedCall", error.message)
    return f"the block that ends in {plan.nodes[int(calls[0])].place}" if calls else "the network"


def cause_of(error: tf.errors.OpError) -> str:
    """The line of a TensorFlow error that says what went wrong, without its stack."""
    lines = [line.strip() for line in error.message.partition("[[")[0].splitlines() if line.strip()]
    return lines[-1] if lines else type(error).__name__


def named(batch: Batch) -> str:
    """The batch's sequences, each file named once. Those whose input is not finite stand out."""
    suspect = np.zeros(batch.size, bool)
    for array in batch.arrays:
        suspect |= ~np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
    by_file: dict[str, list[str]] = {}
    for row in np.argsort(~suspect, kind="stable").tolist():
        file, _, name = batch.name_of(row).partition("sequence ")
        by_file.setdefault(file, []).append(f"sequence {name}" + " (its input holds NaN or inf)" * bool(suspect[row]))
    return "; ".join(file + "; ".join(names) for file, names in by_file.items())
