"""Traces a network once more with its parameters as constants, which needs no private TensorFlow API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tflayers.compiler.plan import Plan
from tflayers.errors import Error, listing
from tflayers.export.description import Namer, Names
from tflayers.export.formats.base import MAX_BYTES
from tflayers.export.graphs import Graph, Tensors, trace_graph
from tflayers.layers.core.build_context import Check
from tflayers.layers.core.target import STORED, Target
from tflayers.lazy import tf
from tflayers.runtime.feeding import Array
from tflayers.runtime.network import Network
from tflayers.runtime.program import lower, tensor_specs


@dataclass(frozen=True)
class Request:
    """What to export of a network, in any format."""

    layers: Sequence[str]
    search: bool = False
    names: Names = "tflayers"
    vocabularies: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by key of `extern_data`

    def plan_of(self, net: Network) -> Plan:
        return net.search_plan if self.search else net.plan


def freeze(net: Network, request: Request, target: Target = STORED) -> Graph:
    plan, values = request.plan_of(net), net.get_params()
    ports = [plan.port(name) for name in request.layers]
    namer = Namer(plan, request.names, request.vocabularies)
    inputs = [namer.input(key) for key in plan.needed_inputs(ports)]
    if not inputs:
        raise Error(f"there is nothing to export: {listing(request.layers)} reads no data")
    outputs = [namer.output(name) for name in request.layers]
    specs = {
        node: tf.TensorSpec([target.batch_size, *spec.shape[1:]], spec.dtype)
        for endpoint in inputs
        for node, spec in zip(endpoint.nodes, tensor_specs(endpoint.signature), strict=True)
    }

    def build(feeds: Tensors, seed: tf.Tensor) -> tuple[Tensors, Sequence[Check]]:
        tensors = list(feeds.values())
        lowering = lower(
            plan,
            ports,
            tensors,
            constants(plan, plan.needed(ports), values),
            batch_size=tf.constant(target.batch_size) if target.batch_size else tf.shape(tensors[0])[0],
            seed=seed,
            zero_padded=False,
            packing=net.packing,
            target=target,
        )
        results = [tensor for port in ports for tensor in lowering.result(port, zero_padded=True)]
        nodes = [node for endpoint in outputs for node in endpoint.nodes]
        return dict(zip(nodes, results, strict=True)), lowering.trace.checks

    keys = dict.fromkeys(endpoint.vocabulary for endpoint in (*inputs, *outputs) if endpoint.vocabulary)
    description = {
        "kind": "search" if request.search else "network",
        "batch_size": target.batch_size,
        "inputs": [endpoint.to_json() for endpoint in inputs],
        "outputs": [endpoint.to_json() for endpoint in outputs],
        "vocabularies": {key: list(request.vocabularies[key]) for key in keys},
    }
    return trace_graph(build, specs, description, target, [node.place for node in plan.nodes])


def constants(plan: Plan, nodes: Sequence[int], values: Mapping[str, Array]) -> dict[str, tf.Tensor]:
    """The parameters of those nodes, in the graph that is being traced."""
    used = sorted({name for index in nodes for name in plan.nodes[index].params.values()})
    if sum(values[name].nbytes for name in used) > MAX_BYTES - 2**24:
        raise Error("the parameters take more than 2 GB, which is the limit of an export")
    return {name: tf.constant(values[name]) for name in used}
