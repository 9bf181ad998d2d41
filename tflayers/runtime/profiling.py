"""Times each op of a network's graph, and finds the layer that it belongs to."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tflayers.compiler.plan import Plan, Port
from tflayers.errors import Error
from tflayers.layers.core.build_context import Precision
from tflayers.lazy import tf
from tflayers.runtime.batch import Batch
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.objective import loss_and_gradients, objectives_of, ports_of, scores_of
from tflayers.runtime.parameters import parameter_tensors
from tflayers.runtime.program import cause_of, input_signatures, lower, tensor_specs

_WARM_UP, _RUNS = 2, 5


class Place(NamedTuple):
    layer: str  # empty for what belongs to none, such as the sum of the losses
    op: str
    backward: bool


class Cost(NamedTuple):
    seconds: float
    allocated: float  # bytes, including those that are freed at once


def profiled_ports(plan: Plan, layers: Sequence[str] | None) -> list[Port]:
    return ports_of(objectives_of(plan, for_training=True)) if layers is None else list(map(plan.port, layers))


def profile(
    net: CompiledNetwork, batch: Batch, layers: Sequence[str] | None = None, mixed_precision: Precision | None = None
) -> dict[Place, Cost]:
    """The medians for the loss and gradients of a training step, or else for inference of `layers`.

    The ops run one after the other, each on all cores, so that none is charged for another's time.
    """
    plan, training = net.plan, layers is None
    ports, values = profiled_ports(plan, layers), net.get_params()
    with tf.Graph().as_default() as graph:
        params = {name: tf.compat.v1.placeholder(value.dtype, value.shape) for name, value in values.items()}
        specs = [spec for signature in input_signatures(plan, ports) for spec in tensor_specs(signature)]
        feeds = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        size, seed = tf.compat.v1.placeholder(tf.int32, []), tf.compat.v1.placeholder(tf.int64, [2])
        modes: dict[str, Any] = {"training": training, "differentiating": training}
        modes["mixed_precision"] = mixed_precision if training else None
        tensors = parameter_tensors(plan, params, params)
        target = net.target.without(["shared_blocks"])  # whose ops belong to no single layer
        lowering = lower(plan, ports, feeds, tensors, batch_size=size, seed=seed, target=target, **modes)
        if training:
            objectives = objectives_of(plan, for_training=True)
            results: object = loss_and_gradients(lowering, objectives, scores_of(lowering, objectives))
        else:
            results = [lowering.result(port) for port in ports]
    given = {size: batch.size, seed: (net.seed, 0), **dict(zip(feeds, batch.arrays, strict=True))}
    given |= {params[name]: value for name, value in values.items()}
    measured = []
    with tf.compat.v1.Session(graph=graph, config=tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)) as session:
        for _ in range(_WARM_UP + _RUNS):
            options, record = tf.compat.v1.RunOptions(trace_level="SOFTWARE_TRACE"), tf.compat.v1.RunMetadata()
            try:
                session.run(results, given, options, record)
            except tf.errors.OpError as error:
                raise Error(f"the network failed on the batch: {cause_of(error)}") from error
            measured.append(_costs(plan, record))
    return {
        place: Cost(
            statistics.median(nanoseconds[place] for nanoseconds, _ in measured[_WARM_UP:]) / 1e9,
            statistics.median(allocated[place] for _, allocated in measured[_WARM_UP:]),
        )
        for place in measured[-1][0]
    }


def _costs(plan: Plan, record: tf.compat.v1.RunMetadata) -> tuple[Counter[Place], Counter[Place]]:
    nanoseconds, allocated = Counter[Place](), Counter[Place]()
    for device in record.step_stats.dev_stats:
        for op in device.node_stats:
            scopes = re.findall(r"\bn(\d+)_", op.node_name)
            kind = op.timeline_label.partition(" = ")[2].partition("(")[0]
            kind = re.sub("^_Mkl(Native)?", "", kind)  # oneDNN's kernel for that op
            place = Place(plan.nodes[int(scopes[-1])].path if scopes else "", kind, "gradients/" in op.node_name)
            nanoseconds[place] += op.op_end_rel_nanos - op.op_start_rel_nanos
            allocated[place] += sum(memory.total_bytes for memory in op.memory)
    return nanoseconds, allocated
