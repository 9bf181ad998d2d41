"""Writes an export only after loading it again and comparing it with the network."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.errors import located
from tflayers.export.comparison import Arrays, compare
from tflayers.export.formats import Format, written
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.export.frozen_model import FrozenModel
from tflayers.export.traced_graph import TracedGraph
from tflayers.layers.core.value import without
from tflayers.runtime.batch import Array, Batch, Seq, Signature, make_batch, unpadded
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.program import input_signatures
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import INT_TYPES, dynamic_dims
from tflayers.tensor.dim import evaluate, leaves


def export(
    net: CompiledNetwork, request: ExportRequest, form: Format, path: str, samples: Batch | None = None
) -> float:
    """Returns the largest difference seen. Without `samples`, it compares on random sequences."""
    graph = freeze(net, replace(request, reserved=form.reserved), form.target)
    plan, layers = request.plan_of(net), request.layers
    ports = [plan.port(name) for name in layers]
    signatures = input_signatures(plan, ports)
    if samples is None or not _long_enough(samples, graph, signatures):
        samples = make_batch(signatures, random_sequences(plan, ports))
    kept = _long_enough(samples, graph, signatures) or list(range(samples.size))
    seed = net.next_seed()
    seqs = unpadded(signatures, samples.arrays, samples.size)

    def batches(inputs: Sequence[Signature], given: Arrays) -> Iterator[Batch]:  # the export may read fewer keys
        for rows in [[row] for row in kept] if form.target.batch_size else [kept]:
            yield batch_of(inputs, given, rows, samples)

    def run(given: Arrays) -> Arrays:
        results = (net.run_batch(x, layers, search=request.search, seed=seed) for x in batches(signatures, given))
        return list(itertools.chain(*results))

    with written(graph, form, path) as loaded, located("comparing the export with the network"):
        model = FrozenModel(loaded)
        got = [one for batch in batches(model.inputs, seqs) for one in model.run_batch(batch, layers, seed)]
        return compare(net, run, seqs, got)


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

    def array(data: Data, length: int) -> Array:
        shape = [evaluate(dim, dict.fromkeys(free, length)) for dim in without(data.dims, batch_dim)]
        if data.dtype in INT_TYPES or data.dtype == "bool":
            return rng.integers(0, data.dim if data.sparse and data.dim else 2, shape)
        return rng.uniform(0.1, 1, shape)  # positive, in case a layer takes the logarithm

    inputs = {key: data for key, data in inputs.items() if key not in plan.defaults}
    return [{key: array(data, length) for key, data in inputs.items()} for length in (2 * unit + 1, unit, 3 * unit)]
