"""`TracedGraph`: a traced function with named inputs and outputs, from which every format is written."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tflayers.compiler.traversal import reachable
from tflayers.errors import Error
from tflayers.export.quantization import Quantization
from tflayers.layers.core.build_context import Check
from tflayers.layers.core.target import Target
from tflayers.lazy import tf
from tflayers.runtime.batch import Array

FORMAT_VERSION = 2
DESCRIPTION_NODE = "tflayers/description"
SEED_NODE = "tflayers/noise_seed"
CHECK_NODE = "tflayers/failed_check"
_PARAMETER_NODE = "tflayers/weights"
SINGLE_PREFIX = "tflayers/single/"  # of the outputs of the graph for a single sequence
LEAST_WEIGHT_BYTES = 2**18  # a smaller parameter is an ordinary constant

# Ops that call back into this process, and so cannot be stored.
_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")

Tensors: TypeAlias = Mapping[str, "tf.Tensor"]
Build: TypeAlias = Callable[[Tensors, Tensors, "tf.Tensor"], tuple[Tensors, Sequence[Check]]]
"""Takes the inputs, the parameters and a seed for noise. Returns the outputs, and the conditions on the data."""


@dataclass(frozen=True)
class TracedGraph:
    graph_def: tf.compat.v1.GraphDef
    target: Target
    inputs: Mapping[str, tf.TensorSpec]
    outputs: Mapping[str, tf.TensorSpec]
    description: Mapping[str, Any]
    places: Sequence[str]  # how messages name each node of the plan
    weights: Mapping[str, Array]  # the values of the placeholders that are no inputs. Each format stores them its way.
    quantization: Quantization | None = None

    def quantizes(self, op_name: str) -> bool:
        """Whether that op's weights are to become int8."""
        return self.quantization is not None and self._plan_node(op_name) not in self.quantization.in_float

    def unread_inputs(self) -> set[str]:
        return self.inputs.keys() - _needed(self.graph_def, self._roots())

    def _roots(self) -> list[str]:
        return [*self.outputs, *(SINGLE_PREFIX + name for name in self.outputs if "single" in self.description)]

    def with_inputs(self, names: Sequence[str], changes: Mapping[str, Any]) -> TracedGraph:
        """Without the others, which must be unread, and with those changes to the description."""
        if len(names) == len(self.inputs):
            return self
        graph_def = _pruned(self.graph_def, [DESCRIPTION_NODE, *names, *self._roots()])
        description, inputs = {**self.description, **changes}, {name: self.inputs[name] for name in names}
        (node,) = (node for node in graph_def.node if node.name == DESCRIPTION_NODE)
        node.attr["value"].tensor.string_val[0] = json.dumps(description).encode()
        return replace(self, graph_def=graph_def, inputs=inputs, description=description)

    def refusal(self, op_name: str, cause: str) -> Error:
        """Names the layer that built the op."""
        place = "the network" if (index := self._plan_node(op_name)) is None else self.places[index]
        return Error(
            f"{place} cannot be exported to {self.target.name}: {cause}. "
            "Export the layers before it with --layer, or use --format frozen."
        )

    def _plan_node(self, op_name: str) -> int | None:
        """The one that built the op, which the op's name scope tells."""
        indices = map(int, reversed(re.findall(r"(?:^|/)n(\d+)_", op_name)))
        return next((index for index in indices if index < len(self.places)), None)


def trace_graph(
    build: Build,
    inputs: Mapping[str, tf.TensorSpec],
    params: Mapping[str, Array],
    description: Mapping[str, Any],
    target: Target,
    places: Sequence[str] = (),
    build_single: Build | None = None,
) -> TracedGraph:
    """Of the ops of `build`, those stay that an output or a check needs. `build_single` gives the same once more."""
    with tf.Graph().as_default() as graph:
        defaults = {} if target.converted else default_feeds(description)
        feeds = {
            name: tf.compat.v1.placeholder_with_default(tf.constant(defaults[name]), spec.shape, name)
            if name in defaults
            else tf.compat.v1.placeholder(spec.dtype, spec.shape, name)
            for name, spec in inputs.items()
        }
        with tf.name_scope("tflayers"):
            seed = tf.identity(tf.random.uniform([2], maxval=2**56, dtype=tf.int64), _leaf(SEED_NODE))
            if not target.converted:
                # A session forgets the shape of what is fed, and a conv of unknown rank makes oneDNN abort the process.
                feeds = {name: tf.ensure_shape(feed, feed.shape) for name, feed in feeds.items()}
            tensors = {name: _parameter(array) for name, array in params.items()}
            results, checks = build(feeds, tensors, seed)
            description = {"format_version": FORMAT_VERSION, **description}
            description["checks"] = ["?".join(check.parts) for check in checks]
            tf.constant(json.dumps(description), name=_leaf(DESCRIPTION_NODE))
            guarded = _guarded(results, checks) if target.converted and checks else results
            assertions = [] if target.converted else [_assertion(check) for check in checks]
            second, second_checks = build_single(feeds, tensors, seed) if build_single else ({}, [])
            second_assertions = list(map(_assertion, second_checks))
        with tf.control_dependencies(second_assertions):
            roots = [tf.identity(tensor, SINGLE_PREFIX + name).op.name for name, tensor in second.items()]
        with tf.control_dependencies(assertions):
            for name, tensor in guarded.items():
                if tf.identity(tensor, name).op.name != name:
                    raise Error(f"two tensors of the export would be called {name!r}. Rename a layer or a key.")
    outputs = {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in results.items()}
    graph_def = _pruned(graph.as_graph_def(add_shapes=target.converted), [DESCRIPTION_NODE, *inputs, *outputs, *roots])
    fed = {node.name for node in graph_def.node if node.op == "Placeholder"}
    weights = {tensor.op.name: params[name] for name, tensor in tensors.items() if tensor.op.name in fed}
    traced = TracedGraph(graph_def, target, dict(inputs), outputs, description, places, weights)
    for name, node in all_nodes(graph_def):
        if node.op in _PYTHON_OPS:
            raise Error(f"the node {name!r} calls Python, so plain TensorFlow could not run it. Use TensorFlow ops.")
        node.device = ""
        node.attr.pop("_gradient_op_type", None)  # a name in this process, of which loading would warn
    if target.converted and (noisy := _readers(graph_def, SEED_NODE)):
        raise traced.refusal(noisy[0], "it draws random numbers outside training")
    return traced


def default_feeds(description: Mapping[str, Any]) -> dict[str, Any]:
    """For each input that a client may leave out, one row, which stands for all sequences."""
    entries = [one for one in description.get("inputs", ()) if one.get("default") is not None]
    return {
        one["nodes"][0]: np.array([one["default"]], one["dtype"]) for one in entries
    }  # static axes keep their order


def _parameter(array: Array) -> tf.Tensor:
    if array.nbytes < LEAST_WEIGHT_BYTES or array.dtype != "float32":
        return tf.constant(array, name=_leaf(_PARAMETER_NODE))
    return tf.compat.v1.placeholder(tf.float32, array.shape, _leaf(_PARAMETER_NODE))


def is_parameter(node_name: str) -> bool:
    return re.fullmatch(rf"{_PARAMETER_NODE}(_\d+)?", node_name) is not None


def all_nodes(graph_def: tf.compat.v1.GraphDef) -> Iterator[tuple[str, tf.compat.v1.NodeDef]]:
    """Also those of loops and branches, whose names come after that of the op that runs them."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    pending = [(node.name, node) for node in reversed(graph_def.node)]
    while pending:
        name, node = pending.pop()
        yield name, node
        for called in _called_by(node):
            pending += [(f"{name}/{inner.name}", inner) for inner in reversed(functions[called].node_def)]


def _called_by(node: tf.compat.v1.NodeDef) -> list[str]:
    return [func.name for value in node.attr.values() for func in (value.func, *value.list.func) if func.name]


def _readers(graph_def: tf.compat.v1.GraphDef, name: str) -> list[str]:
    """The ops that read a node. For a loop or a branch that does, the random ops inside it come first."""
    direct = [node.name for node in graph_def.node if name in node.input]
    return [name for name, node in all_nodes(graph_def) if direct and node.op.startswith("StatelessRandom")] + direct


def _leaf(node: str) -> str:
    return node.partition("/")[2]


def _assertion(check: Check) -> tf.Operation:
    # The appended entry keeps an empty batch valid.
    first = tf.argmin(tf.cast(tf.concat([check.holds, [True]], 0), tf.int32))
    pieces = ["sequence ", tf.strings.as_string(first), f": {check.parts[0]}"]
    for numbers, text in zip(check.values, check.parts[1:], strict=True):
        pieces += [tf.strings.as_string(tf.pad(numbers, [[0, 1]])[first]), text]
    return tf.raw_ops.Assert(condition=tf.reduce_all(check.holds), data=[tf.strings.join(pieces)])


def _guarded(results: Tensors, checks: Sequence[Check]) -> Tensors:
    """Other runtimes have no assertions, but stop at an index out of range. It is the check's number, from 1."""
    number = tf.constant(0)
    for index, check in reversed(list(enumerate(checks, 1))):
        number = tf.where(tf.reduce_sum(tf.where(check.holds, 0, 1)) > 0, index, number)
    # The table is computed, so that no converter can tell what the result will be.
    zero = tf.raw_ops.GatherV2(params=number[None], indices=number[None], axis=0, name=_leaf(CHECK_NODE))[0]
    name = min(results, key=lambda name: (results[name].dtype != tf.int32, results[name].shape.rank))
    tensor = results[name]
    kept = tensor + zero if tensor.dtype == tf.int32 else tf.reshape(tensor, tf.shape(tensor) + zero)
    return {**results, name: kept}


def _needed(graph_def: tf.compat.v1.GraphDef, roots: Sequence[str]) -> Collection[str]:
    by_name = {node.name: node for node in graph_def.node}
    return reachable(roots, lambda name: (source.lstrip("^").partition(":")[0] for source in by_name[name].input))


def _pruned(graph_def: tf.compat.v1.GraphDef, roots: Sequence[str]) -> tf.compat.v1.GraphDef:
    kept = _needed(graph_def, roots)
    result = tf.compat.v1.GraphDef(versions=graph_def.versions)
    result.node.extend(node for node in graph_def.node if node.name in kept)
    functions = {function.signature.name: function for function in graph_def.library.function}
    used = reachable(
        (name for node in result.node for name in _called_by(node)),
        lambda name: (called for node in functions[name].node_def for called in _called_by(node)),
    )
    result.library.function.extend(function for name, function in functions.items() if name in used)
    return result
