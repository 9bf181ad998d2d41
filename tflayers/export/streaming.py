"""Exports the step of a stream, with its state as inputs and outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.compiler.labels import labels_key
from tflayers.compiler.plan import Plan
from tflayers.compiler.streaming.plan import StreamPlan, plan_stream
from tflayers.compiler.streaming.search import searched_frames
from tflayers.errors import Error, located, show, suggest
from tflayers.export.comparison import Arrays, compare
from tflayers.export.description import Endpoint, NodeNamer
from tflayers.export.formats import Format, LoadedExport, written
from tflayers.export.freezing import ExportRequest, params_of, prepared, refuse_complex
from tflayers.export.traced_graph import Tensors, TracedGraph, trace_graph
from tflayers.export.verification import batch_of, random_sequences
from tflayers.layers.core.build_context import Check
from tflayers.layers.core.target import Target
from tflayers.lazy import tf
from tflayers.runtime.batch import Array, Batch, Seq, Signature, make_batch, unpadded
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import input_signatures
from tflayers.runtime.streaming.state import Slot
from tflayers.runtime.streaming.step_graph import SAMPLES, SEARCH_RESULTS, StepGraph
from tflayers.runtime.streaming.stream import StepFunction

KIND = "step"


def freeze_step(net: CompiledNetwork, request: ExportRequest, target: Target) -> TracedGraph:
    if request.search:
        read = searched_frames(request.plan_of(net), request.layers[0])
        plan, values = prepared(net, request, read)
        graph = replace(StepGraph.searching(plan, request.layers[0]), features=request.features)
    else:
        plan, values = prepared(net, request)
        graph = StepGraph(plan_stream(plan, request.layers))
    slots, (inputs, outputs) = graph.slots, _endpoints(graph, plan, request)
    refuse_complex([*inputs, *outputs], target)
    if target.converted and (kept := [slot.holds for slot in slots.values() if slot.dtype == "complex64"]):
        raise Error(f"the {kept[0]} are complex, as no state of {target.name} can be. Take 'abs' right after the stft.")
    taken = {one.nodes[0].lower() for one in (*inputs, *outputs)}

    def free(name: str) -> str:
        return free(f"{name}_") if name in taken else name

    last = free("last")
    state = [
        {"name": free(f"state_{n}"), "next": free(f"next_state_{n}"), "shape": slot.first_shape, "dtype": slot.dtype}
        | {"varying_axes": [axis for axis, size in enumerate(slot.shape) if size is None], "holds": slot.holds}
        for n, slot in enumerate(slots.values())
    ]
    before, after = ([str(entry[side]) for entry in state] for side in ("name", "next"))
    specs = {one.nodes[0]: tf.TensorSpec([1, *one.signature.shape], one.signature.dtype) for one in inputs}
    specs[last] = tf.TensorSpec([], tf.bool)
    specs |= {name: tf.TensorSpec(slot.shape, slot.dtype) for name, slot in zip(before, slots.values(), strict=True)}

    def build(feeds: Tensors, params: Tensors, seed: tf.Tensor) -> tuple[Tensors, Sequence[Check]]:
        chunks, state = [feeds[one.nodes[0]] for one in inputs], [feeds[name] for name in before]
        results, state, checks = graph.build(params, target.without(net.target.disabled), chunks, feeds[last], state)
        return dict(zip([*(one.nodes[0] for one in outputs), *after], [*results, *state], strict=True)), checks

    timing = [_timing(graph.stream, name) for name in graph.stream.outputs]
    description = {"kind": KIND, "batch_size": 1, **request.describe(inputs, outputs)}
    description |= {"last": last, "state": state, "timing": timing}
    used = params_of(plan, graph.nodes, values)
    return trace_graph(build, specs, used, description, target, [node.place for node in plan.nodes])


def _endpoints(graph: StepGraph, plan: Plan, request: ExportRequest) -> tuple[list[Endpoint], list[Endpoint]]:
    """A chunk has no padding, and so no lengths."""
    namer, stream = NodeNamer(plan, request.names, request.vocabularies, request.reserved), graph.stream
    inputs = [namer.named(SAMPLES)] if graph.features else list(map(namer.input, stream.inputs))
    if graph.search is None:
        outputs = list(map(namer.output, stream.outputs))
    else:
        read = zip(graph.outputs[len(SEARCH_RESULTS) :], map(plan.template, graph.search.ports), strict=True)
        outputs = list(map(namer.named, [*SEARCH_RESULTS, *itertools.starmap(Signature.of, read)]))
        key = labels_key(plan, plan.port(request.layers[0]))
        outputs[0] = replace(outputs[0], vocabulary=key if key in request.vocabularies else None)
    return [replace(one, nodes=one.nodes[:1]) for one in inputs], [replace(one, nodes=one.nodes[:1]) for one in outputs]


def _timing(stream: StreamPlan, name: str) -> dict[str, Any]:
    field = stream.flows.of[stream.outputs[name]].field
    assert field is not None
    rate = {"input_frames": field.step.numerator, "output_frames": field.step.denominator}
    chunk = {"chunk": math.ceil(field.chunk)} if field.chunk else {}
    return {"layer": name, "receptive_field": field.size, "look_ahead": field.look_ahead, **rate, **chunk}


def export_step(
    net: CompiledNetwork, request: ExportRequest, form: Format, path: str, samples: Batch | None = None
) -> float:
    """Returns the largest difference from the offline network. Without `samples`, it compares on random sequences."""
    graph = freeze_step(net, replace(request, reserved=form.reserved), form.target)
    plan, layers = net.plan, request.layers
    ports = [plan.port(name) for name in layers]
    signatures = input_signatures(plan, ports)
    samples = samples or make_batch(signatures, random_sequences(plan, ports))
    seqs = unpadded(signatures, samples.arrays, samples.size)

    def run(given: Arrays) -> Arrays:
        return net.run_batch(batch_of(signatures, given, range(samples.size), samples), layers)

    with written(graph, form, path) as loaded, located("comparing the streaming export with the offline network"):
        step = StoredStep(loaded, layers)
        return compare(net, run, seqs, [_in_chunks(step, seq) for seq in seqs])


def export_search_step(
    net: CompiledNetwork,
    request: ExportRequest,
    form: Format,
    path: str,
    seqs: Arrays,
    features: Callable[[Array], Seq] | None = None,
) -> float:
    """Like `export_step`. `seqs` have the step's inputs, which are samples if `features` makes the network's of them.

    Besides the labels, it compares the frames that the search reads, since a network may find no label at all.
    """
    graph = freeze_step(net, replace(request, reserved=form.reserved), form.target)
    plan, (layer,) = net.search_plan, request.layers
    ports = [plan.port(layer), *searched_frames(plan, layer)]
    labels, *others = (entry["name"] for entry in graph.description["outputs"])
    names = [labels, *others[len(SEARCH_RESULTS) - 1 :]]
    signatures = [Signature.of(name, plan.template(port)) for name, port in zip(names, ports, strict=True)]
    program = net.program(("step", layer), plan, ports, lambda lowering: [x for p in ports for x in lowering.result(p)])

    def run(given: Arrays) -> Arrays:
        inputs = [features(seq[SAMPLES.name]) for seq in given] if features else given
        batch = make_batch([replace(one, axes=None) for one in program.inputs], inputs)
        return unpadded(signatures, program(batch, net.next_seed()), len(given))

    with written(graph, form, path) as loaded, located("comparing the streaming export with the offline search"):
        step = StoredStep(loaded, names)
        return compare(net, run, seqs, [_in_chunks(step, seq) for seq in seqs])


def _in_chunks(step: StoredStep, seq: Mapping[str, Array]) -> dict[str, Array]:
    """Chunks of no frame, of one and of many. The last one comes with the end."""
    axes = {one.name: one.dynamic_axes[0] for one in step.inputs if one.dynamic_axes}
    length = next(seq[key].shape[axis] for key, axis in axes.items())
    ends = itertools.accumulate(itertools.cycle((0, 1, length // 11 + 1, 2, length // 5 + 1)), initial=0)
    state, pieces = step.first_state(), []
    for start, end in itertools.pairwise(ends):
        chunk = {key: seq[key].take(range(start, min(end, length)), axis) for key, axis in axes.items()}
        feeds = [chunk.get(one.name, seq[one.name])[None] for one in step.inputs]
        outputs, state = step(feeds, state, last=end >= length)
        pieces.append(outputs)
        if end >= length:
            break
    parts = zip(step.results, zip(*pieces, strict=True), strict=True)
    return {one.signature.name: np.concatenate(own, 1 + one.signature.dynamic_axes[0])[0] for one, own in parts}


class StoredStep(StepFunction):
    def __init__(self, loaded: LoadedExport, layers: Sequence[str]) -> None:
        self._loaded, description = loaded, loaded.description
        inputs, outputs = ([Endpoint.from_json(x) for x in description[side]] for side in ("inputs", "outputs"))
        by_name = {one.signature.name: one for one in outputs}
        for name in layers:
            if name not in by_name:
                raise Error(f"the layer {show(name)} was not exported. {suggest(name, by_name)}")
        self.inputs, self.outputs = [one.signature for one in inputs], list(layers)
        self.results = [by_name[name] for name in layers]
        self.slots = [Slot(one["holds"], tuple(one["shape"]), one["dtype"]) for one in description["state"]]
        self._feeds = [
            description["last"],
            *(one.nodes[0] for one in inputs),
            *(x["name"] for x in description["state"]),
        ]
        self._fetches = [*(one.nodes[0] for one in self.results), *(x["next"] for x in description["state"])]

    def __call__(self, feeds: Sequence[Array], state: Sequence[Any], *, last: bool) -> tuple[list[Array], list[Any]]:
        arrays = self._loaded.run(dict(zip(self._feeds, (np.array(last), *feeds, *state), strict=True)), self._fetches)
        return arrays[: len(self.outputs)], arrays[len(self.outputs) :]
