"""Traces a network once more with its parameters as constants, which needs no private TensorFlow API."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tflayers.compiler.optimize import InferenceNetwork, for_inference
from tflayers.compiler.plan import Plan, Port
from tflayers.errors import Error, listing
from tflayers.export.batch_splitting import GraphCost
from tflayers.export.description import Endpoint, Names, NodeNamer, least_lengths
from tflayers.export.filled_axes import FilledAxes, without_added
from tflayers.export.quantization import Quantization
from tflayers.export.traced_graph import Tensors, TracedGraph, trace_graph
from tflayers.layers.core.build_context import Check
from tflayers.layers.core.target import STORED, Target
from tflayers.lazy import tf
from tflayers.runtime.batch import Array
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import lower, tensor_specs
from tflayers.runtime.streaming.features import ChunkFeatures
from tflayers.tensor.data import outer_order


@dataclass(frozen=True)
class ExportRequest:
    """What to export of a network, in any format."""

    layers: Sequence[str]
    search: bool = False
    names: Names = "tflayers"
    vocabularies: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by key of `extern_data`
    record: Mapping[str, Any] | None = None  # the model record
    speech: Mapping[str, Any] | None = None  # how to transcribe with it
    reserved: Collection[str] = ()  # names that the format allows no input
    features: ChunkFeatures | None = None  # for a step that takes samples
    quantization: Quantization | None = None

    def plan_of(self, net: CompiledNetwork) -> Plan:
        return net.search_plan if self.search else net.plan

    def describe(self, inputs: Sequence[Endpoint], outputs: Sequence[Endpoint]) -> dict[str, Any]:
        """The entries that the description of every export has."""
        keys = dict.fromkeys(endpoint.vocabulary for endpoint in (*inputs, *outputs) if endpoint.vocabulary)
        return {
            "inputs": [endpoint.to_json() for endpoint in inputs],
            "outputs": [endpoint.to_json() for endpoint in outputs],
            "vocabularies": {key: list(self.vocabularies[key]) for key in keys},
            "record": self.record,
            **({"quantized": "int8"} if self.quantization else {}),
            **({"speech": self.speech} if self.speech else {}),
        }


def prepared(
    net: CompiledNetwork, request: ExportRequest, kept: Sequence[Port] = ()
) -> tuple[Plan, Mapping[str, Array]]:
    """The plan and the parameters, after the passes for inference. Those also keep the values at `kept`."""
    plan = replace(request.plan_of(net), low_rank={})
    whole = InferenceNetwork(plan, [*map(plan.port, request.layers), *kept], net.merged_params(), _evaluated)
    result = for_inference(whole, net.target.disabled)
    return result.plan, result.params


def _evaluated(net: InferenceNetwork, port: Port) -> Array:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        params = {name: tf.constant(net.params[name]) for name in net.plan.params_of(net.plan.needed([port]))}
        lowering = lower(net.plan, [port], [], params, batch_size=tf.constant(1), seed=tf.zeros([2], tf.int64))
        array: Array = session.run(lowering.result(port)[0])[0]
    data = net.plan.template(port)
    return array.transpose([outer_order(data).index(dim) for dim in data.dims])


def freeze(net: CompiledNetwork, request: ExportRequest, target: Target = STORED) -> TracedGraph:
    plan, values = prepared(net, request)
    target = target.without(net.target.disabled)
    ports = [plan.port(name) for name in request.layers]
    namer = NodeNamer(plan, request.names, request.vocabularies, request.reserved)
    inputs = [namer.input(key) for key in plan.needed_inputs(ports)]
    if not inputs:
        raise Error(f"there is nothing to export: {listing(request.layers)} reads no data")
    outputs = [namer.output(name) for name in request.layers]
    refuse_complex([*inputs, *outputs], target)
    specs = {
        node: tf.TensorSpec([target.batch_size, *spec.shape[1:]], spec.dtype)
        for endpoint in inputs
        for node, spec in zip(endpoint.nodes, tensor_specs(endpoint.signature), strict=True)
    }

    main = min(inputs, key=lambda one: (one.signature.default is not None, one.signature.name != "data"))
    cost, axes = GraphCost.of(plan, ports), FilledAxes.of(plan, ports, inputs)
    filling = axes if target.converted and target.takes_empty and "filled_axes" not in target.disabled else None
    single = axes if target.has_second_graph and target.uses("single_sequence") and cost.is_deep else None
    target = replace(target, filled=filling.dims) if filling else target

    def build(
        feeds: Tensors, params: Tensors, seed: tf.Tensor, own: Target = target
    ) -> tuple[Tensors, Sequence[Check]]:
        size = tf.constant(own.batch_size) if own.batch_size else tf.shape(feeds[main.nodes[-1]])[0]
        optional = {one.nodes[0]: one.signature.shape for one in inputs if one.signature.default is not None}
        feeds = {
            node: tf.broadcast_to(x, [size, *optional[node]]) if node in optional else x for node, x in feeds.items()
        }
        tensors, rows = filling.added(inputs, feeds, size) if filling else (list(feeds.values()), size)
        lowering = lower(plan, ports, tensors, params, batch_size=rows, seed=seed, zero_padded=False, target=own)
        results: dict[str, tf.Tensor] = {}
        for output, port in zip(outputs, ports, strict=True):
            result = lowering.result(port, zero_padded=True)
            results |= zip(output.nodes, without_added(output, result, size) if filling else result, strict=True)
        checks = lowering.trace.checks
        return results, [replace(check, holds=check.holds[:size]) for check in checks] if filling else checks

    def build_single(feeds: Tensors, params: Tensors, seed: tf.Tensor) -> tuple[Tensors, Sequence[Check]]:
        assert single is not None
        own = replace(target, batch_size=1, filled=single.dims).without(["packed_frames", "attention_groups"])
        feeds = {node: tf.ensure_shape(x, [1, *x.shape[1:]]) for node, x in feeds.items()}
        return build(feeds, params, seed, own)

    def description(read: Sequence[Endpoint]) -> dict[str, Any]:
        return {
            "kind": "search" if request.search else "network",
            "batch_size": target.batch_size,
            **request.describe(read, outputs),
            **({"work": asdict(cost)} if target.uses("split_batches") else {}),
            **({"single": single.lengths, "split_frames": target.uses("split_frames")} if single else {}),
            **({} if target.takes_empty else {"least_lengths": least_lengths(plan, ports, read)}),
        }

    used = params_of(plan, plan.needed(ports), values)
    places = [node.place for node in plan.nodes]
    graph = trace_graph(build, specs, used, description(inputs), target, places, build_single if single else None)
    graph = replace(graph, quantization=request.quantization)
    unread = graph.unread_inputs()
    read = [endpoint for endpoint in inputs if endpoint is main or not unread.issuperset(endpoint.nodes)]
    return graph.with_inputs([node for endpoint in read for node in endpoint.nodes], description(read))


def refuse_complex(endpoints: Sequence[Endpoint], target: Target) -> None:
    for one in (endpoint.signature for endpoint in endpoints):
        if target.converted and one.dtype.startswith("complex"):
            raise Error(f"{one.name!r} is complex, as no input or output of {target.name} can be. Export its 'abs'.")


def params_of(plan: Plan, nodes: Sequence[int], values: Mapping[str, Array]) -> dict[str, Array]:
    return {name: values[name] for name in plan.params_of(nodes)}
