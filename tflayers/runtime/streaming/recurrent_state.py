"""Layers and loops that go on from the state which the chunk before has left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tflayers.compiler.blocks import members_of
from tflayers.compiler.dependencies import Dependencies, given_refs
from tflayers.compiler.plan import Node, Port
from tflayers.compiler.streaming.receptive_field import time_of
from tflayers.errors import Error
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value
from tflayers.layers.loop import step_template
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope
from tflayers.runtime.loops.step import FAILED_CHECK, LoopStep
from tflayers.tensor import Data
from tflayers.tensor.data import row_order
from tflayers.users_code import run_users_code

Outputs = dict[str | None, Value]


def resumed(scope: BatchScope, node: Node, reads: Dependencies) -> ResumedLayer | ResumedLoop:
    """`scope` gives what the node reads: one or more frames, without padding."""
    for port in reads.ports:  # now, and not within a loop
        scope.value(port)
    return (ResumedLoop if node.result_of else ResumedLayer)(scope, node, reads)


class ResumedLayer:
    def __init__(self, scope: BatchScope, node: Node, reads: Dependencies) -> None:
        self._scope, self._node, layer = scope, node, node.layer
        assert layer is not None
        self._sources = [scope.value(port) for port in node.sources]
        self._inputs = {ref: scope.value(port) for ref, port in given_refs(node, reads).items()}
        ctx = scope.context(replace(node, out=_frame_of(node.out)), inputs=self._inputs)
        frames = [_frame_of(x.data) for x in self._sources]
        self.first_state = run_users_code(
            "first_state()",
            lambda: {name: tf.convert_to_tensor(x) for name, x in layer.first_state(ctx, *frames).items()},
        )

    def resume(self, state: State, done: tf.Tensor) -> tuple[Outputs, State]:
        values, after = self._scope.apply(self._node, self._sources, self._inputs, state, resumed=True)
        if not isinstance(after, Mapping) or after.keys() != state.keys():
            raise Error(f"resume() must return a state with the keys of first_state(), {sorted(state)}")
        for name, old in state.items():
            new = after[name]
            if not tf.is_tensor(new) or not tf.TensorSpec(old.shape, old.dtype).is_compatible_with(new):
                raise Error(f"resume() must return {name!r} as first_state() does: {old.shape} {old.dtype.name}")
        return values, after


class ResumedLoop:
    """`stacked` is the loop's result as it is seen from outside. Nothing is hoisted, since a chunk has few steps."""

    def __init__(self, scope: BatchScope, stacked: Node, reads: Dependencies) -> None:
        plan, loop = scope.plan, scope.plan.loops[stacked.result_of or ""]
        self._scope, self._stacked, self._time = scope, stacked, loop.time
        members = members_of(plan, loop.key, stacked.needs)
        self._inputs = [Port(index) for index in members if plan.nodes[index].is_frame]
        # A step has no time axis. Its dynamic axes, such as those of a state that grows, have lengths of their own.
        layout = SequenceLayout(scope.layout.batch_size, {}, scope.layout.target)
        self._step = LoopStep(
            scope.within(replace(scope.trace, layout=layout), scope.value), loop, members, stacked.sources
        )
        self.first_state = self._step.initial_state()
        self._no_failed_check = {FAILED_CHECK: self.first_state.pop(FAILED_CHECK)}  # each chunk reports its own

    def resume(self, state: State, done: tf.Tensor) -> tuple[Outputs, State]:
        plan, frames = self._scope.plan, {}
        for port in self._inputs:
            x = self._scope.value(plan.nodes[port.node].sources[0])
            frames[port] = x.arranged([x.dims[1], *row_order(plan.template(port))]).tensor
        count = self._scope.layout.width(self._time)
        stacks, after = self._step.scan(state | self._no_failed_check, frames, count, None, done)
        self._step.report_checks(after)
        ((port, stack),) = stacks.items()
        dims = (self._time, *row_order(with_batch(plan.template(port))))
        return {None: Value(stack, self._stacked.out, dims)}, {key: after[key] for key in state}


def _frame_of(data: Data) -> Data:
    time = time_of(data)
    return data if time is None else step_template(data, time)
