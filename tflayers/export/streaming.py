"""Exports the step of a stream, with its state as inputs and outputs, and runs such an export."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tflayers.compiler.streaming.plan import StreamPlan, plan_stream
from tflayers.errors import Error, located, show, suggest
from tflayers.export.comparison import Arrays, compare
from tflayers.export.description import Endpoint, NodeNamer, spelled
from tflayers.export.formats import Format, LoadedExport, load, written
from tflayers.export.formats.base import reading
from tflayers.export.freezing import ExportRequest, params_of, prepared, refuse_complex
from tflayers.export.traced_graph import Tensors, TracedGraph, trace_graph
from tflayers.export.verification import batch_of, random_sequences
from tflayers.layers.core.build_context import Check
from tflayers.layers.core.target import Target
from tflayers.lazy import tf
from tflayers.options import convert_option
from tflayers.runtime.batch import Array, Batch, make_batch, unpadded
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import input_signatures
from tflayers.runtime.streaming.state import Slot, slots_of, trace_for
from tflayers.runtime.streaming.step import Step
from tflayers.runtime.streaming.stream import StepFunction, Stream

KIND = "step"


def freeze_step(net: CompiledNetwork, request: ExportRequest, target: Target) -> TracedGraph:
    plan, values = prepared(net, request)
    stream = plan_stream(plan, request.layers)
    slots = slots_of(stream)
    namer = NodeNamer(plan, request.names, request.vocabularies, request.reserved)
    inputs, outputs = (
        [replace(one, nodes=one.nodes[:1]) for one in side]  # a chunk has no padding, and so no lengths
        for side in (map(namer.input, stream.inputs), map(namer.output, stream.outputs))
    )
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
        trace = trace_for(stream, params, target.without(net.target.disabled))
        chunks = {one.signature.name: feeds[one.nodes[0]] for one in inputs}
        step = Step(stream, trace, chunks, feeds[last], dict(zip(slots, map(feeds.get, before), strict=True)))
        results = {one.nodes[0]: tensor for one, tensor in zip(outputs, step.outputs, strict=True)}
        return results | dict(zip(after, map(step.next_state.get, slots), strict=True)), trace.checks

    timing = [_timing(stream, name) for name in stream.outputs]
    description = {"kind": KIND, "batch_size": 1, **request.describe(inputs, outputs)}
    description |= {"last": last, "state": state, "timing": timing}
    used = params_of(plan, [*stream.nodes, *stream.inner], values)
    return trace_graph(build, specs, used, description, target, [node.place for node in plan.nodes])


def _timing(stream: StreamPlan, name: str) -> dict[str, Any]:
    field = stream.flows.of[stream.outputs[name]].field
    assert field is not None
    rate = {"input_frames": field.step.numerator, "output_frames": field.step.denominator}
    return {"layer": name, "receptive_field": field.size, "look_ahead": field.look_ahead, **rate}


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
        step = _StoredStep(loaded, layers)
        return compare(net, run, seqs, [_in_chunks(step, seq) for seq in seqs])


def _in_chunks(step: _StoredStep, seq: Mapping[str, Array]) -> dict[str, Array]:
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


class _StoredStep(StepFunction):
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


def load_streaming(path: str | os.PathLike[str]) -> StreamingModel:
    """Loads what `tflayers export --streaming` wrote, in any format."""
    path = os.fspath(convert_option("path", path, str | os.PathLike[str], "argument"))
    loaded = load(path)
    if loaded.description.get("kind") != KIND:
        raise Error(f"{path} takes whole sequences. Load it with load_frozen, or export with --streaming.")
    with reading(path):
        return StreamingModel(loaded)


class StreamingModel:
    """An exported step. `tflayers.load_streaming` makes one."""

    def __init__(self, loaded: LoadedExport) -> None:
        self._loaded = loaded
        self._layers = _StoredStep(loaded, [entry["name"] for entry in self.description["outputs"]]).outputs

    @property
    def description(self) -> Mapping[str, Any]:
        """What `tflayers inspect --json` prints."""
        return self._loaded.description

    def text(self, labels: Iterable[int], output: str | None = None) -> str:
        """Spells an output's labels as `tflayers search` does."""
        return spelled(self.description, labels, output)

    def stream(self, outputs: str | Sequence[str] | None = None) -> Stream:
        """As `Network.stream`. By default it gives the first layer that was exported."""
        outputs = self._layers[0] if outputs is None else outputs
        names = convert_option("outputs", [outputs] if isinstance(outputs, str) else outputs, list[str], "argument")
        return Stream(_StoredStep(self._loaded, names), by_name=not isinstance(outputs, str))
