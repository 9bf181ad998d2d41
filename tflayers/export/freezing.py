"""Traces a network once more with its parameters as constants, which needs no private TensorFlow API."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from tflayers.compiler.graphs import reachable
from tflayers.errors import Error, listing
from tflayers.export.frozen_model import DESCRIPTION_NODE, FORMAT_VERSION, MAX_BYTES, SEED_NODE, Endpoint
from tflayers.layers.core.build_context import Check
from tflayers.lazy import tf
from tflayers.runtime.feeding import Signature
from tflayers.runtime.network import Network
from tflayers.runtime.program import input_signatures, lower, tensor_specs

# Ops that call back into this process, and so cannot be stored.
_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def freeze(net: Network, layers: Sequence[str], *, search: bool = False) -> tf.compat.v1.GraphDef:
    plan, values = net.search_plan if search else net.plan, net.get_params()
    ports = [plan.port(name) for name in layers]
    signatures = input_signatures(plan, ports)
    if not signatures:
        raise Error(f"there is nothing to export: {listing(layers)} reads no data")
    used = {name for index in plan.needed(ports) for name in plan.nodes[index].params.values()}
    if sum(values[name].nbytes for name in used) > MAX_BYTES - 2**24:
        raise Error("the parameters take more than 2 GB, which is the limit of a frozen graph")
    taken = {"tflayers"}
    inputs = [_endpoint(signature, taken) for signature in signatures]
    outputs = [
        _endpoint(Signature.of(name, plan.template(port)), taken) for name, port in zip(layers, ports, strict=True)
    ]
    description = {
        "format_version": FORMAT_VERSION,
        "inputs": [endpoint.to_json() for endpoint in inputs],
        "outputs": [endpoint.to_json() for endpoint in outputs],
    }
    with tf.Graph().as_default() as graph:
        feeds = [
            tf.compat.v1.placeholder(spec.dtype, spec.shape, node)
            for endpoint in inputs
            for spec, node in zip(tensor_specs(endpoint.signature), endpoint.nodes, strict=True)
        ]
        with tf.name_scope("tflayers"):
            tf.constant(json.dumps(description), name=DESCRIPTION_NODE.partition("/")[2])
            seed = tf.identity(tf.random.uniform([2], maxval=2**56, dtype=tf.int64), SEED_NODE.partition("/")[2])
            params = {name: tf.constant(values[name]) for name in sorted(used)}
            lowering = lower(
                plan,
                ports,
                feeds,
                params,
                batch_size=tf.shape(feeds[0])[0],
                seed=seed,
                zero_padded=False,
                packing=net.packing,
            )
            results = [tensor for port in ports for tensor in lowering.result(port, zero_padded=True)]
            assertions = [_assertion(check) for check in lowering.trace.checks]
        with tf.control_dependencies(assertions):
            for tensor, node in zip(results, (node for endpoint in outputs for node in endpoint.nodes), strict=True):
                tf.identity(tensor, node)
    return _pruned(
        graph.as_graph_def(), [DESCRIPTION_NODE, *(node for one in (*inputs, *outputs) for node in one.nodes)]
    )


def _endpoint(signature: Signature, taken: set[str]) -> Endpoint:
    """Node names allow few characters, and must differ even without their case."""
    base = re.sub(r"[^A-Za-z0-9_.\-/]", "_", signature.name)
    base = base if base[0].isalnum() and not base.lower().startswith("tflayers/") else f"x{base}"
    suffixes = ["", *(f"_lengths_{i}" if i else "_lengths" for i in range(len(signature.dynamic_axes)))]
    while any(f"{base}{suffix}".lower() in taken for suffix in suffixes):
        base += "_"
    taken.update(f"{base}{suffix}".lower() for suffix in suffixes)
    return Endpoint(signature, tuple(base + suffix for suffix in suffixes))


def _assertion(check: Check) -> tf.Operation:
    # The appended entry keeps an empty batch valid.
    first = tf.argmin(tf.cast(tf.concat([check.holds, [True]], 0), tf.int32))
    pieces = ["sequence ", tf.strings.as_string(first), f": {check.parts[0]}"]
    for numbers, text in zip(check.values, check.parts[1:], strict=True):
        pieces += [tf.strings.as_string(tf.pad(numbers, [[0, 1]])[first]), text]
    return tf.raw_ops.Assert(condition=tf.reduce_all(check.holds), data=[tf.strings.join(pieces)])


def _pruned(graph_def: tf.compat.v1.GraphDef, roots: Sequence[str]) -> tf.compat.v1.GraphDef:
    by_name = {node.name: node for node in graph_def.node}
    kept = reachable(roots, lambda name: (source.lstrip("^").partition(":")[0] for source in by_name[name].input))
    result = tf.compat.v1.GraphDef(versions=graph_def.versions, library=graph_def.library)
    result.node.extend(node for node in graph_def.node if node.name in kept)
    for node in (*result.node, *(node for function in result.library.function for node in function.node_def)):
        if node.op in _PYTHON_OPS:
            raise Error(
                f"the node {node.name!r} calls Python, so plain TensorFlow could not run it. Use TensorFlow ops."
            )
        node.device = ""
    return result
