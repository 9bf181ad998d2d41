"""Layers and loops that go on from the state which the chunk before has left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tflayers.compiler.dependencies import Dependencies, given_refs
from tflayers.compiler.plan import Node, Port
from tflayers.compiler.streaming.receptive_field import time_of
from tflayers.errors import Error
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.layer import State
from tflayers.layers.core.value import Value, without
from tflayers.layers.loop import Stacked, StepOf, step_template
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope
from tflayers.runtime.loops.step import LoopStep, from_rows, in_rows, over_steps, while_loop
from tflayers.tensor import Data, batch_dim
from tflayers.users_code import run_users_code

Outputs = dict[str | None, Value]


def resumed(space: BatchScope, node: Node, reads: Dependencies) -> ResumedLayer | ResumedLoop:
    """`space` gives what the node reads: one or more frames, without padding."""
    for port in reads.ports:  # now, and not within a loop
        space.value(port)
    return (ResumedLoop if isinstance(node.layer, Stacked) else ResumedLayer)(space, node, reads)


class ResumedLayer:
    def __init__(self, space: BatchScope, node: Node, reads: Dependencies) -> None:
        self._space, self._node, layer = space, node, node.layer
        assert layer is not None
        self._sources = [space.value(port) for port in node.sources]
        self._inputs = {ref: space.value(port) for ref, port in given_refs(node, reads).items()}
        ctx = space.context(replace(node, out=_frame_of(node.out)), inputs=self._inputs)
        frames = [_frame_of(x.data) for x in self._sources]
        self.first_state = run_users_code(
            "first_state()",
            lambda: {name: tf.convert_to_tensor(x) for name, x in layer.first_state(ctx, *frames).items()},
        )

    def resume(self, state: State, done: tf.Tensor) -> tuple[Outputs, State]:
        values, after = self._space.apply(self._node, self._sources, self._inputs, state, resumed=True)
        if not isinstance(after, Mapping) or after.keys() != state.keys():
            raise Error(f"resume() must return a state with the keys of first_state(), {sorted(state)}")
        for name, old in state.items():
            new = after[name]
            if not tf.is_tensor(new) or not tf.TensorSpec(old.shape, old.dtype).is_compatible_with(new):
                raise Error(f"resume() must return {name!r} as first_state() does: {old.shape} {old.dtype.name}")
        return values, after


class ResumedLoop:
    """`stacked` is the loop's result as it is seen from outside. Nothing is hoisted, since a chunk has few steps."""

    def __init__(self, space: BatchScope, stacked: Node, reads: Dependencies) -> None:
        self._space, self._stacked = space, stacked
        self._members = [index for index in reads.inner if space.plan.nodes[index].branch == stacked.branch]
        self._stepper = LoopStep(space, self._members)
        self._start = self._stepper.start()
        self.first_state = _flat(self._start["layers"])

    def resume(self, state: State, done: tf.Tensor) -> tuple[Outputs, State]:
        outer, plan, stepper = self._space, self._space.plan, self._stepper
        (result,), time = self._stacked.sources, self._stacked.out.dims[0]
        template, steps = with_batch(plan.template(result)), outer.layout.width(time)
        sources = {
            index: outer.value(plan.nodes[index].sources[0])
            for index in self._members
            if isinstance(plan.nodes[index].layer, StepOf)
        }

        def body(step: tf.Tensor, before: Any, array: tf.TensorArray) -> Any:
            layers = dict(before["layers"])
            with stepper.step_space(done + step) as space:
                for index, x in sources.items():
                    frame = tf.gather(x.tensor, step, axis=1)
                    space.values[Port(index)] = Value(frame, plan.nodes[index].out, without(x.dims, x.dims[1]))
                stepper.build(space, self._members, layers)
                written = in_rows(space, space.value(result), template)
                after = stepper.finish(space, layers, before["faults"], tf.constant([True]))
            return [step + 1, after, array.write(step, written)]

        layers = {key: {part: state[f"{key}/{part}"] for part in own} for key, own in self._start["layers"].items()}
        start = [tf.constant(0), self._start | {"layers": layers}, over_steps(template, steps, outer)]
        _, end, array = while_loop(lambda step, *_: step < steps, body, start)
        stepper.report(end)
        frames = array.stack()
        order = without(from_rows(outer, frames, template).dims, batch_dim)
        return {None: Value(frames, self._stacked.out, (time, batch_dim, *order))}, _flat(end["layers"])


def _frame_of(data: Data) -> Data:
    time = time_of(data)
    return data if time is None else step_template(data, time)


def _flat(layers: Mapping[str, State]) -> State:
    return {f"{key}/{part}": tensor for key, state in layers.items() for part, tensor in state.items()}
