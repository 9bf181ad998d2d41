"""One step of a loop, whether its length is known or it runs free."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tflayers.compiler.loops.hoisting import outside_inputs
from tflayers.compiler.plan import Node, Port
from tflayers.errors import Error
from tflayers.layers.core.layer import LayerRef, State
from tflayers.layers.core.value import Value, scalar
from tflayers.layers.kernels.loop_checks import LoopChecks
from tflayers.layers.kernels.step_stack import step_array
from tflayers.layers.loop import Previous, StepIndex, StepOf
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.tensor import Data, batch_dim


def in_rows(space: BatchScope, x: Value, template: Data) -> tf.Tensor:
    """`x` as state is carried: padded, with a batch, and in the usual order of the template's axes."""
    ctx = space.context(Node("", "", None, template))
    order = ctx.order_for([], template)
    tensor = ctx.aligned(space.layout.padded(x), template, order)
    tensor = tensor if len(x.dims) == len(order) else ctx.filled_out(tensor, order)
    return tf.ensure_shape(tensor, [dim.dimension for dim in order])


def from_rows(space: BatchScope, tensor: tf.Tensor, template: Data) -> Value:
    return Value(tensor, template, space.context(Node("", "", None, template)).order_for([], template))


def first_output(space: BatchScope, node: Node) -> tf.Tensor:
    """What a `prev:` layer is at the first step."""
    assert isinstance(node.layer, Previous)
    given = node.layer.initial
    if isinstance(given, LayerRef):
        return in_rows(space, space.value(node.refs[given]), node.out)
    return in_rows(space, Value(scalar(given, tf.as_dtype(node.out.dtype)), Data("", []), ()), node.out)


class LoopStep:
    """Builds the nodes `members` for one step. `space` gives what does not change from step to step."""

    def __init__(self, space: BatchScope, members: Sequence[int]) -> None:
        self.space, self.plan, self.members = space, space.plan, members
        self._faults = LoopChecks()

    def start(self) -> dict[str, Any]:
        """The state before the first step. All of its tensors have the rows as their first axis."""
        layers: dict[str, State] = {}
        for index in self.members:
            node = self.plan.nodes[index]
            with building(index, node):
                # Fetched now, so that no step copies them again.
                fixed = [port for port in outside_inputs(self.plan, index) if self.plan.nodes[port.node].loop is None]
                for x in map(self.space.value, [] if isinstance(node.layer, StepOf) else fixed):
                    self.space.layout.real(x)
                if isinstance(node.layer, Previous):
                    layers[str(index)] = {"output": first_output(self.space, node)}
                elif node.keeps_state and node.layer is not None:
                    inputs = {ref: self.space.value(port) for ref, port in node.refs.items() if port in fixed}
                    ctx = self.space.context(node, inputs=inputs)
                    layers[str(index)] = node.layer.first_state(ctx, *map(self.plan.template, node.sources))
                    if node.mask is not None and any(
                        0 in tensor.shape[1:].as_list() for tensor in layers[str(index)].values()
                    ):
                        raise Error("its state grows with each step, which is not supported under a masked_computation")
        return {"layers": layers, "faults": self._faults.start(self.space.layout.batch_size)}

    @contextmanager
    def step_space(self, step: tf.Tensor) -> Iterator[BatchScope]:
        with self.space.layout.branch():
            yield self.space.within(replace(self.space.trace, checks=[], updates={}, step=step), self.space.value)

    def build(self, space: BatchScope, indices: Iterable[int], layers: dict[str, State]) -> None:
        """Replaces the state of each node in `layers`. A `prev:` layer's follows in `finish`."""
        for index in indices:
            node = self.plan.nodes[index]
            if isinstance(node.layer, Previous):
                space.values[Port(index)] = from_rows(space, layers[str(index)]["output"], node.out)
            elif isinstance(node.layer, StepIndex):
                space.values[Port(index)] = Value(
                    tf.fill([space.layout.batch_size], space.trace.step), node.out, (batch_dim,)
                )
            elif node.keeps_state:
                old, new = layers[str(index)], space.build(index, layers[str(index)])
                layers[str(index)] = _under_mask(space, node, new, old)
            elif Port(index) not in space.values:
                space.build(index)
            if space.trace.updates:
                raise Error(
                    f"{node.place}: it keeps statistics, which no layer can do in a loop's cycle. Use layer_norm."
                )

    def finish(self, space: BatchScope, layers: dict[str, State], faults: tf.Tensor, live: tf.Tensor) -> dict[str, Any]:
        for index in self.members:
            if (node := self.plan.nodes[index]).feedback is not None:
                new = {"output": in_rows(space, space.value(node.feedback), node.out)}
                layers[str(index)] = _under_mask(space, node, new, layers[str(index)])
        return {"layers": layers, "faults": self._faults.after_step(faults, space.trace.checks, live)}

    def report(self, state: Mapping[str, Any]) -> None:
        """Turns the faults of all steps into checks of the space."""
        self.space.trace.checks += self._faults.as_checks(state["faults"])


def _under_mask(space: BatchScope, node: Node, new: State, old: State) -> State:
    return new if node.mask is None else chosen(space.layout.batched(space.value(node.mask)).tensor, new, old)


def chosen(condition: tf.Tensor, new: State, old: State) -> State:
    """Row by row. State that grows is always the new one."""

    def pick(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.where(condition[(..., *[None] * (a.shape.rank - 1))], a, b)

    return {name: pick(tensor, old[name]) for name, tensor in new.items()}


def while_loop(condition: Callable[..., tf.Tensor], body: Callable[..., Any], start: Sequence[Any]) -> Any:
    """`tf.while_loop`, in which the batch is of any size and an axis that starts at 0 may grow."""

    def shape(item: Any) -> tf.TensorShape | None:
        if not isinstance(item, tf.Tensor):
            return None
        return tf.TensorShape([size if size and axis else None for axis, size in enumerate(item.shape)])

    return tf.while_loop(condition, body, list(start), shape_invariants=tf.nest.map_structure(shape, list(start)))


def over_steps(template: Data, size: int | tf.Tensor, space: BatchScope) -> tf.TensorArray:
    order = space.context(Node("", "", None, template)).order_for([], template)
    return step_array(space.layout, template.dtype, size, order)
