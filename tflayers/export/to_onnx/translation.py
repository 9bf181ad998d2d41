"""Walks a graph and its functions: each op goes to its rule, loops and branches become subgraphs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tflayers import __version__
from tflayers.compiler.traversal import in_dependency_order
from tflayers.export.to_onnx import array_ops, math_ops  # noqa: F401  (they register their rules)
from tflayers.export.to_onnx.attention_op import attention, attention_definition
from tflayers.export.to_onnx.builder import (
    MICROSOFT,
    OPSET,
    RULES,
    Attributes,
    Builder,
    OnnxValue,
    Unsupported,
    all_within,
    info,
    needed_nodes,
)
from tflayers.export.to_onnx.conv_ops import OF_COMPLEX, ON_EACH_PART, Complex
from tflayers.export.to_onnx.each_sequence import for_each_sequence
from tflayers.export.to_onnx.fusions import FUSIONS
from tflayers.export.to_onnx.int8_weights import Int8Weights
from tflayers.export.to_onnx.rewriting import rewritten
from tflayers.export.to_onnx.rnn_ops import recurrence
from tflayers.export.traced_graph import DESCRIPTION_NODE, TracedGraph, default_feeds, is_parameter
from tflayers.lazy import tf
from tflayers.runtime.batch import Array

_IR_VERSION = 8  # the oldest that has the opset, so that older runtimes load the file
_SECOND_OUTPUTS = ("indices",)  # in a function, an output goes by its name: these are not their op's first


@dataclass(frozen=True)
class _Written:
    """A `tf.TensorArray`, as the items that were written and their indices. Each is in stacked pieces."""

    indices: tuple[OnnxValue, ...] = ()
    items: tuple[OnnxValue, ...] = ()


def translate(graph: TracedGraph) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model without its initializers, and those."""
    walk = _Translator(graph)
    b = walk.builder
    inputs = {name: b.declared(_dtype(graph, name, x), _shape(x.shape), name) for name, x in graph.inputs.items()}
    outputs = [OnnxValue(name, _dtype(graph, name, x), _shape(x.shape)) for name, x in graph.outputs.items()]
    weights = {name: b.constant(array, array.dtype) for name, array in graph.weights.items()}
    b.parameters |= {x.name for x in weights.values()}

    def run(feeds: dict[str, OnnxValue]) -> list[OnnxValue]:
        shaped = {name: replace(x, shape=inputs[name].shape) for name, x in feeds.items()}
        return walk.run(graph.graph_def.node, shaped | weights, list(graph.outputs), "")

    entries = graph.description.get("inputs", ())
    results = for_each_sequence(b, inputs, outputs, entries, run) if graph.quantization else run(inputs)
    for name, result in zip(graph.outputs, results, strict=True):
        b.nodes.append(helper.make_node("Identity", [result.name], [name], name))
    nodes = needed_nodes(b.nodes, list(graph.outputs))
    rewrites = [rewrite for name, rewrite in FUSIONS.items() if name not in b.disabled]
    if graph.quantization:
        rewrites.append(Int8Weights(b))
    for rewrite in rewrites:
        nodes = rewritten(b, nodes, list(graph.outputs), rewrite)
    borders = [[_border(graph, x) for x in side] for side in (inputs.values(), outputs)]
    defaults = [numpy_helper.from_array(row, name) for name, row in default_feeds(graph.description).items()]
    constants, first = b.initializers(nodes)
    attends = any(node.op_type == "MultiHeadAttention" for node in all_within(nodes))
    versions = {"": OPSET} | ({MICROSOFT: 1} if graph.quantization or attends else {})
    model = helper.make_model(
        helper.make_graph([*first, *nodes], "tflayers", borders[0], borders[1], defaults),
        opset_imports=[helper.make_opsetid(*one) for one in versions.items()],
        functions=[attention_definition()] if attends else [],
        ir_version=_IR_VERSION,
        producer_name="tflayers",
        producer_version=__version__,
    )
    helper.set_model_props(model, {DESCRIPTION_NODE: json.dumps(graph.description)})
    return model, constants


def _dtype(graph: TracedGraph, name: str, spec: tf.TensorSpec) -> np.dtype[Any]:
    if spec.dtype.is_complex:
        raise graph.refusal("", f"{name!r} is complex, which no input or output can be there. Take its 'abs'")
    return np.dtype(str(spec.dtype.name))


def _border(graph: TracedGraph, x: OnnxValue) -> onnx.ValueInfoProto:
    """Each dynamic axis has a name of its own. A runtime may take a shared one as a promise of equal sizes."""
    border = info(x)
    for axis, dim in enumerate(border.type.tensor_type.shape.dim):
        if not dim.HasField("dim_value"):
            dim.dim_param = f"{x.name}_{axis}"
    return border


class _Translator:
    def __init__(self, graph: TracedGraph) -> None:
        self.builder, self._graph = Builder(graph.target.disabled, graph.quantizes), graph
        self._functions = {function.signature.name: function for function in graph.graph_def.library.function}

    def run(self, nodes: Iterable[Any], given: dict[str, Any], wanted: Sequence[str], scope: str) -> list[Any]:
        by_name, values = {node.name: node for node in nodes}, {name: [x] for name, x in given.items()}

        def sources(name: str) -> list[str]:
            return [] if name in given else [source for source in by_name[name].input if source[0] != "^"]

        def value(source: str) -> Any:
            name, *where = source.split(":")
            return values[name][int(where[-1]) + (where[0] in _SECOND_OUTPUTS) if where else 0]

        order, _ = in_dependency_order(
            (source.partition(":")[0] for source in wanted), lambda name: (s.partition(":")[0] for s in sources(name))
        )
        for name in order:
            if name not in given:
                values[name] = self._translated(by_name[name], list(map(value, sources(name))), scope + name)
        return list(map(value, wanted))

    def _translated(self, node: Any, inputs: list[Any], name: str) -> list[Any]:
        at = {key: _attribute(value) for key, value in node.attr.items() if key[0] != "_"} | {"op": node.op}
        self.builder.scope = name
        try:
            result = self._applied(at, inputs, name)
        except Unsupported as error:
            raise self._graph.refusal(name, str(error)) from None
        results = result if isinstance(result, list) else [result]
        shapes = [_shape(tf.TensorShape(shape)) for shape in node.attr["_output_shapes"].list.shape]
        results = list(map(_shaped, results, shapes)) if len(shapes) == len(results) else results
        self.builder.values |= {x.name: x for x in results if isinstance(x, OnnxValue) and x.shape is not None}
        if is_parameter(name):
            self.builder.parameters.add(results[0].name)
        return results

    def _applied(self, at: Attributes, inputs: list[Any], name: str) -> Any:
        op, b = at["op"].removeprefix("Stateless").removeprefix("Stateful"), self.builder
        own: dict[str, Callable[..., Any]] = {"While": self._loop, "If": self._branches, "PartitionedCall": self._call}
        if op in own:
            return own[op](at, inputs, name)
        if op == "Const":
            return _constant(b, at["value"])
        if op.startswith("TensorList"):
            return _of_list(b, op.removeprefix("TensorList"), inputs)
        if op == "Identity":
            return inputs[0]
        if any(isinstance(x, Complex) for x in inputs):
            if op in OF_COMPLEX:
                return OF_COMPLEX[op](b, at, *inputs)
            if op not in ON_EACH_PART:
                raise Unsupported(f"it applies {op} to complex numbers")
            parts = ([x[part] if isinstance(x, Complex) else x for x in inputs] for part in (0, 1))
            return Complex(*(RULES[op](b, at, *own) for own in parts))
        if op == "Cast" and at["DstT"] == np.complex64:
            return Complex(real := b.cast(inputs[0], np.float32), RULES["ZerosLike"](b, at, real))
        if op not in RULES:
            raise Unsupported(f"it needs TensorFlow's op {at['op']}")
        return RULES[op](b, at, *inputs)

    def _inlined(
        self, function_name: str, arguments: Sequence[Any], name: str, shapes: Sequence[Any] = ()
    ) -> list[Any]:
        """`shapes` are those of the results. TensorFlow renames some ops that give one, and then omits its shape."""
        function = self._functions[function_name]
        given = dict(zip((arg.name for arg in function.signature.input_arg), arguments, strict=True))
        wanted = [function.ret[arg.name] for arg in function.signature.output_arg]
        known = {source.partition(":")[0]: shape for source, shape in zip(wanted, shapes, strict=False)}
        for node in function.node_def:
            if node.name in known and not node.attr["_output_shapes"].list.shape:
                node.attr["_output_shapes"].list.shape.append(known[node.name])
        return self.run(function.node_def, given, wanted, f"{name}/")

    def _call(self, at: Attributes, inputs: list[Any], name: str) -> list[Any]:
        attributes = self._functions[at["f"]].attr
        kind, *details = (attributes["_implements"].s.decode() if "_implements" in attributes else "").split(".")
        if (kind, details) == ("tflayers", ["attention"]):
            return attention(self.builder, *inputs)
        if kind == "tflayers":
            return recurrence(self.builder, *details, *inputs)
        return self._inlined(at["f"], inputs, name)

    def _branches(self, at: Attributes, inputs: list[Any], name: str) -> list[OnnxValue]:
        b, (condition, *arguments), branches = self.builder, inputs, {}
        for branch in ("then_branch", "else_branch"):
            with b.subgraph() as finish:
                results = _plain(self._inlined(at[branch], arguments, name, at["output_shapes"]))
                branches[branch] = finish([], results)
        return b.several("If", [b.cast(condition, bool)], [x.dtype for x in results], **branches)

    def _loop(self, at: Attributes, inputs: list[Any], name: str) -> list[Any]:
        """What the body hands on unchanged is read from outside. What it writes to a list, the loop stacks."""
        b, fixed = self.builder, self._unchanged(at["body"])
        lists = [n for n, x in enumerate(inputs) if n not in fixed and _is_list(at["T"][n])]
        carried = [n for n in range(len(inputs)) if n not in fixed and n not in lists]
        first = _plain([inputs[n] for n in carried])
        (starts,) = self._inlined(at["cond"], inputs, name)
        with b.subgraph() as finish:
            shapes = [_shape(tf.TensorShape(shape)) for shape in at["output_shapes"]]
            state = {n: b.declared(x.dtype, shapes[n]) for n, x in zip(carried, first, strict=True)}
            arguments = [state.get(n, _Written() if n in lists else x) for n, x in enumerate(inputs)]
            results = self._inlined(at["body"], arguments, name, at["output_shapes"])
            (goes_on,) = self._inlined(at["cond"], results, name)
            if not all(isinstance(results[n], _Written) and len(results[n].items) == 1 for n in lists):
                raise Unsupported("its loop does not write one item to a list in each step")
            stacked = [b("Squeeze", x, [0]) for n in lists for x in (*results[n].indices, *results[n].items)]
            counters = [b.declared(dtype, ()) for dtype in (np.int64, bool)]
            body = finish([*counters, *state.values()], [goes_on, *(results[n] for n in carried), *stacked])
        b.scope = name
        outputs = iter(b.several("Loop", [None, starts, *first], [x.dtype for x in (*first, *stacked)], body=body))
        after = {n: next(outputs) for n in carried}
        written = {n: _appended(b, inputs[n], next(outputs), next(outputs)) for n in lists}
        return [after.get(n) or written.get(n) or x for n, x in enumerate(inputs)]

    def _unchanged(self, body: str) -> set[int]:
        function = self._functions[body]
        copies = {node.name: node.input[0] for node in function.node_def if node.op == "Identity"}
        found = set()
        for n, (given, result) in enumerate(
            zip(function.signature.input_arg, function.signature.output_arg, strict=True)
        ):
            source = function.ret[result.name]
            while source.partition(":")[0] in copies:
                source = copies[source.partition(":")[0]]
            found |= {n} if source == given.name else set()
        return found


def _of_list(b: Builder, op: str, inputs: list[Any]) -> Any:
    """A list that was made of a tensor stays that tensor."""
    if op == "Reserve":
        return _Written()
    if op == "FromTensor":
        return inputs[0]
    if op == "SetItem":
        items, index, item = inputs[0], *_plain(inputs[1:])
        return _appended(b, items, b("Unsqueeze", index, [0]), b("Unsqueeze", item, [0]))
    if op not in ("Stack", "GetItem") or (isinstance(inputs[0], _Written) and not inputs[0].items):
        raise Unsupported(f"it uses a tf.TensorArray in a way that ONNX cannot follow (TensorList{op})")
    whole = inputs[0]
    if isinstance(whole, _Written):
        indices = b.joined(*whole.indices)
        _, order = b.several("TopK", [indices, b.size(indices, 0)], [indices.dtype, np.int64], largest=0)
        whole = b("Gather", b.joined(*whole.items), order)
    return whole if op == "Stack" else b("Gather", whole, inputs[1])


def _appended(b: Builder, earlier: Any, indices: OnnxValue, items: OnnxValue) -> _Written:
    if not isinstance(earlier, _Written):
        raise Unsupported("it overwrites an item of a tf.TensorArray")
    return _Written((*earlier.indices, b("Reshape", indices, [-1])), (*earlier.items, items))


def _plain(values: Sequence[Any]) -> list[OnnxValue]:
    if not all(isinstance(x, OnnxValue) for x in values):
        raise Unsupported("it carries complex numbers or a list through a loop or a branch")
    return list(values)


def _constant(b: Builder, proto: Any) -> OnnxValue | Complex:
    array = tf.make_ndarray(proto)
    if array.dtype.kind == "c":
        return Complex(*(b.constant(part, part.dtype) for part in (array.real, array.imag)))
    if array.dtype.kind not in "biuf":
        raise Unsupported("it works on text")
    return b.constant(array, array.dtype)


def _shaped(x: Any, shape: tuple[int | None, ...] | None) -> Any:
    if isinstance(x, Complex):
        return Complex(*(replace(part, shape=shape) for part in x))
    return replace(x, shape=shape) if isinstance(x, OnnxValue) and shape is not None else x


def _shape(shape: tf.TensorShape) -> tuple[int | None, ...] | None:
    return None if shape.rank is None else tuple(shape.as_list())


def _is_list(enum: int) -> bool:
    return bool(tf.as_dtype(enum) == tf.variant)


def _attribute(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        return next((list(items) for _, items in value.list.ListFields()), [])
    if kind == "type":
        return None if tf.as_dtype(value.type) in (tf.variant, tf.resource) else tf.as_dtype(value.type).as_numpy_dtype
    item = getattr(value, kind)
    return item.decode(errors="replace") if kind == "s" else item.name if kind == "func" else item
