"""Writes an export only after loading it again and comparing it with the network."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.errors import located
from tflayers.export.comparison import Arrays, compare
from tflayers.export.formats import Format, written
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.export.frozen_model import FrozenModel
from tflayers.export.traced_graph import TracedGraph
from tflayers.layers.alignment import ForcedAlignLayer
from tflayers.layers.core.value import without
from tflayers.runtime.batch import Array, Batch, Seq, Signature, make_batch, unpadded
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import input_signatures
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import INT_TYPES, dynamic_dims
from tflayers.tensor.dim import evaluate, leaves


class Trial:
    """An export that has been loaded again, beside its network. `samples` are the sequences to compare them on."""

    def __init__(
        self,
        net: CompiledNetwork,
        request: ExportRequest,
        graph: TracedGraph,
        model: FrozenModel,
        samples: Batch | None,
    ) -> None:
        self._net, self._request, self._graph, self._model, self._seed = net, request, graph, model, net.next_seed()
        plan = request.plan_of(net)
        ports = [plan.port(name) for name in request.layers]
        self._signatures = input_signatures(plan, ports)
        if samples is None or not self.usable(samples)[1]:
            samples = make_batch(self._signatures, random_sequences(plan, ports))
        self._samples, (self._seqs, rows) = samples, self.usable(samples)
        self._rows = rows or list(range(samples.size))

    def usable(self, batch: Batch) -> tuple[Arrays, list[int]]:
        """Its sequences, and the rows of those that are long enough for the format."""
        seqs = unpadded(self._signatures, batch.arrays, batch.size)
        return seqs, _long_enough(batch, self._graph, self._signatures)

    def of_network(self, seqs: Arrays, rows: Sequence[int], batch: Batch) -> Arrays:
        run = functools.partial(self._net.run_batch, search=self._request.search, seed=self._seed)
        return [one for x in self._batches(self._signatures, seqs, rows, batch) for one in run(x, self._request.layers)]

    def of_export(self, seqs: Arrays, rows: Sequence[int], batch: Batch) -> Arrays:
        batches = self._batches(self._model.inputs, seqs, rows, batch)  # the export may read fewer keys
        return [one for x in batches for one in self._model.run_batch(x, self._request.layers, self._seed)]

    def sample_results(self) -> tuple[Arrays, Arrays]:
        """Those of the network, and those of the export."""
        given = self._seqs, self._rows, self._samples
        return self.of_network(*given), self.of_export(*given)

    def largest_difference(self) -> float:
        """Raises an error if it is more than rounding."""
        differences = []
        for rows in (self._rows, self._rows[:1])[: 1 + ("single" in self._graph.description)]:  # each has its graph
            run = functools.partial(self.of_network, rows=rows, batch=self._samples)
            differences.append(compare(self._net, run, self._seqs, self.of_export(self._seqs, rows, self._samples)))
        return max(differences)

    def _batches(self, inputs: Sequence[Signature], seqs: Arrays, rows: Sequence[int], batch: Batch) -> Iterator[Batch]:
        for own in [[row] for row in rows] if self._graph.target.batch_size else [rows]:
            yield batch_of(inputs, seqs, own, batch)


@contextmanager
def on_trial(
    net: CompiledNetwork, request: ExportRequest, form: Format, path: str, samples: Batch | None
) -> Iterator[Trial]:
    """The export gets its name only if the block ends without an error."""
    graph = freeze(net, replace(request, reserved=form.reserved), form.target)
    with written(graph, form, path) as loaded, located("comparing the export with the network"):
        yield Trial(net, request, graph, FrozenModel(loaded), samples)


def export(
    net: CompiledNetwork, request: ExportRequest, form: Format, path: str, samples: Batch | None = None
) -> float:
    """Returns the largest difference seen. Without `samples`, it compares on random sequences."""
    with on_trial(net, request, form, path, samples) as trial:
        return trial.largest_difference()


def batch_of(inputs: Sequence[Signature], seqs: Arrays, rows: Sequence[int], samples: Batch) -> Batch:
    """`seqs` have their axes as `unpadded` gives them, and the names of `samples`."""
    turned = [replace(one, axes=None) for one in inputs]
    return make_batch(turned, [seqs[row] for row in rows], lambda at: samples.name_of(rows[at]))


def _long_enough(samples: Batch, graph: TracedGraph, signatures: Sequence[Signature]) -> list[int]:
    least, arrays = graph.description.get("least_lengths", {}), iter(samples.arrays)
    nodes = {entry["name"]: entry["nodes"][1:] for entry in graph.description["inputs"]}
    fits = np.ones(samples.size, bool)
    for signature in signatures:
        _, *all_lengths = (next(arrays) for _ in range(1 + len(signature.dynamic_axes)))
        for node, lengths in zip(nodes.get(signature.name, ()), all_lengths, strict=False):
            fits &= lengths >= least.get(node, 0)
    return list(map(int, np.flatnonzero(fits)))


def random_sequences(plan: Plan, ports: Sequence[Port]) -> list[Seq]:
    """Three of different lengths, long enough for every layer to have frames."""
    rng, inputs = np.random.default_rng(0), plan.needed_inputs(ports)
    free = {leaf for data in inputs.values() for dim in dynamic_dims(data) for leaf in leaves(dim)}
    dims = [
        dim
        for index in plan.needed(ports)
        for dim in dynamic_dims(plan.nodes[index].out)
        if free.issuperset(leaves(dim))
    ]
    unit = next((n for n in (12, 96, 768, 6144) if all(evaluate(dim, dict.fromkeys(free, n)) for dim in dims)), 12)

    def array(data: Data, lengths: Mapping[Dim, int]) -> Array:
        shape = [evaluate(dim, dict(lengths)) for dim in without(data.dims, batch_dim)]
        if data.dtype in INT_TYPES or data.dtype == "bool":
            return rng.integers(0, data.dim if data.sparse and data.dim else 2, shape)
        return rng.uniform(0.1, 1, shape)  # positive, in case a layer takes the logarithm

    def sequence(length: int) -> Seq:
        lengths, blanks = dict.fromkeys(free, length), dict[str, int | None]()
        for time, target, blank in _alignments(plan, ports):  # which stop the run unless a path spells the labels
            labels = free & {leaf for dim in dynamic_dims(plan.template(target)) for leaf in leaves(dim)}
            frames = evaluate(time, dict(lengths)) if free.issuperset(leaves(time)) else 1
            lengths |= {dim: min(lengths[dim], max(frames // 3, 1)) for dim in labels.difference(leaves(time))}
            blanks |= {key: blank for key, data in plan.needed_inputs([target]).items() if data.sparse}
        arrays = {key: array(data, lengths) for key, data in inputs.items() if key not in plan.defaults}
        return {
            key: x if blanks.get(key) is None else np.where(x == blanks[key], int(blanks[key] == 0), x)
            for key, x in arrays.items()
        }

    return list(map(sequence, (2 * unit + 1, unit, 3 * unit)))


def _alignments(plan: Plan, ports: Sequence[Port]) -> Iterator[tuple[Dim, Port, int | None]]:
    """The frames, the target and the blank of each `forced_align`."""
    for node in (plan.nodes[index] for index in plan.needed(ports)):
        if isinstance(layer := node.layer, ForcedAlignLayer):
            blank = None if layer.topology == "hmm" else layer.blank_idx % (node.out.dim or 1)
            yield node.out.dims[1], node.refs[layer.align_target], blank
