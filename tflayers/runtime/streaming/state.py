"""The tensors that a stream carries from one step to the next."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from tflayers.compiler.plan import Port
from tflayers.compiler.streaming.plan import StreamPlan
from tflayers.layers.core.build_context import Trace
from tflayers.layers.core.layer import State
from tflayers.layers.core.target import IN_PROCESS, Target
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.run import run_loop
from tflayers.runtime.streaming.chunk_layout import ChunkExtent, ChunkLayout, chunk_order
from tflayers.runtime.streaming.recurrent_state import resumed
from tflayers.tensor import Data

POSITION = "position"


class Slot(NamedTuple):
    """One tensor of the state. It starts as zeros, with the size 0 where the shape has None."""

    holds: str
    shape: tuple[int | None, ...]
    dtype: str

    @property
    def first_shape(self) -> list[int]:
        return [size or 0 for size in self.shape]


def slots_of(stream: StreamPlan) -> dict[Hashable, Slot]:
    """Besides `POSITION`, the keys are pairs.

    (port, timing) has frames that wait for a slower branch, (node, port) those that a window will read again, and
    (node, name) a part of a layer's own state.
    """
    plan, flows = stream.plan, stream.flows
    slots: dict[Hashable, Slot] = {POSITION: Slot("the number of input frames so far", (1,), "int64")}
    for index in stream.nodes:
        if (stage := flows.stages.get(index)) is None:
            continue
        path = plan.nodes[index].path
        for port in flows.reads[index].ports:
            data, timing = plan.template(port), flows.of[port].timing
            if timing is not None and timing != stage.fed:
                slots[port, stage.fed] = Slot(f"frames of {data.name} that wait", _shape(data), data.dtype)
            if timing is not None and stage.reach.overlaps:
                slots[index, port] = Slot(f"frames that {path} reads again", _shape(data), data.dtype)
        for name, tensor in _first_state(stream, index).items() if stage.reach.resumes else ():
            shape = (1, *(size or None for size in tensor.shape[1:]))
            slots[index, name] = Slot(f"state of {path}", shape, tensor.dtype.name)
    return slots


def trace_for(
    stream: StreamPlan, params: Mapping[str, tf.Tensor], target: Target = IN_PROCESS, rows: int | tf.Tensor = 1
) -> Trace:
    """The `Trace` for a stream's step. In its layout, every dynamic dim has one frame."""
    plan, one = stream.plan, tf.constant(1)
    names, seed = {data.name for data in stream.inputs.values()}, tf.zeros([2], tf.int64)
    layout = ChunkLayout(lambda _: ChunkExtent(one, one), target, rows)
    return Trace(layout, plan.behavior_version, params, plan.dim_origins, names, seed)


def stand_in_trace(stream: StreamPlan, nodes: Iterable[int]) -> Trace:
    """With placeholders for the parameters of those nodes."""
    plan = stream.plan
    dtypes = {name: parameter.spec.dtype for name, parameter in plan.parameters.items()}  # a folded one has none
    names = plan.params_of(nodes)
    return trace_for(stream, {n: tf.compat.v1.placeholder(dtypes.get(n, "float32"), plan.params[n]) for n in names})


def _shape(data: Data) -> tuple[int | None, ...]:
    return tuple(1 if dim.is_batch_dim() else dim.dimension for dim in chunk_order(data))


def _first_state(stream: StreamPlan, index: int) -> State:
    """Builds a node's initial state in a throwaway graph, to learn its shapes."""
    plan, node, reads = stream.plan, stream.plan.nodes[index], stream.flows.reads[index]

    def stand_in(port: Port) -> Value:
        data = plan.template(port)
        return Value(tf.compat.v1.placeholder(data.dtype, _shape(data)), data, chunk_order(data))

    with tf.Graph().as_default(), building(index, node):
        trace = stand_in_trace(stream, [index, *reads.inner])
        return resumed(BatchScope(plan, trace, run_loop, stand_in), node, reads).first_state
