"""Builds an ONNX graph, and computes at once whatever needs constants alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tflayers.compiler.traversal import reachable
from tflayers.export.quantization import LEAST_QUANTIZED
from tflayers.layers.core.target import Optimization
from tflayers.runtime.batch import Array

OPSET = 18
MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own ops
_LEAST_SHARED = 1024  # the bytes from which a second copy of a constant is worth avoiding

_GIVE_BOOL = "Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf".split()
_GIVE_INT64 = "Shape Size ArgMax ArgMin NonZero".split()
_FOLDED = "Add Cast Concat Gather Mul Range Reshape Slice Split Squeeze Sub Transpose Unsqueeze".split()


class Unsupported(Exception):
    """An op, or a use of one, that has no translation. The text says what the layer does."""


@dataclass(frozen=True, eq=False)
class OnnxValue:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None = None  # as TensorFlow knows it, so only for the inputs of a rule
    value: Array | None = None

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise Unsupported("it makes a tensor whose number of axes depends on the data")
        return len(self.shape)

    def constant(self) -> Any:
        """A number, or a list of them."""
        if self.value is None:
            raise Unsupported("it computes an argument that must be a constant, such as an axis")
        return self.value.tolist()


Operand: TypeAlias = OnnxValue | Sequence[int] | None
"""Plain numbers are int64, as ONNX takes axes and sizes. None leaves an optional input out."""


@dataclass
class Builder:
    disabled: Collection[Optimization] = ()
    is_quantized: Callable[[str], bool] = lambda scope: False
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    values: dict[str, OnnxValue] = field(default_factory=dict)  # all so far, by name
    parameters: set[str] = field(default_factory=set)  # the constants that the network has learned
    constants: dict[str, Array] = field(default_factory=dict)  # of all subgraphs too
    scope: str = ""  # the name of the op that is being translated
    sigmoids: dict[str, str] = field(default_factory=dict)  # by the name of each, that of its argument
    halves: dict[str, str] = field(default_factory=dict)  # by the name of a tensor's first half, that of its second
    packed: dict[str, Sequence[OnnxValue]] = field(default_factory=dict)  # by a vector's name, its numbers
    folded: dict[str, onnx.NodeProto] = field(default_factory=dict)  # what each large constant was computed by
    strided: set[str] = field(default_factory=set)  # the scopes of the convolutions with a stride that become int8
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _small: dict[object, OnnxValue] = field(default_factory=dict)

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> OnnxValue:
        (result,) = self.several(op, inputs, [_result_type(op, inputs)], **attributes)
        return result

    def several(self, op: str, inputs: Sequence[Operand], dtypes: Sequence[Any], **attributes: Any) -> list[OnnxValue]:
        given = [x if x is None or isinstance(x, OnnxValue) else self.constant(x, np.int64) for x in inputs]
        if op == "Concat" and len(given) == 1 and given[0] is not None:
            return [given[0]]
        names = [self.new_name() for _ in dtypes]
        node = helper.make_node(op, [x.name if x else "" for x in given], names, names[0], **attributes)
        if op in _FOLDED and all(x is not None and x.value is not None for x in given):
            feeds = {x.name: x.value for x in given if x is not None}
            results = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, feeds)
            folded = [self.constant(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]
            if all(self.constants[x.name].nbytes >= _LEAST_SHARED for x in folded):
                node.output[:] = [x.name for x in folded]
                self.folded |= dict.fromkeys(node.output, node)
            return folded
        self.nodes.append(node)
        self.values |= {name: OnnxValue(name, np.dtype(dtype)) for name, dtype in zip(names, dtypes, strict=True)}
        return [self.values[name] for name in names]

    def declared(self, dtype: Any, shape: tuple[int | None, ...] | None, name: str | None = None) -> OnnxValue:
        """An input of a graph."""
        x = OnnxValue(name or self.new_name(), np.dtype(dtype), shape)
        return self.values.setdefault(x.name, x)

    def is_weight(self, x: OnnxValue) -> bool:
        """Whether it is a parameter or was computed from one, as a table of sines or a filterbank is not."""
        return x.value is not None and not self.parameters.isdisjoint(self._sources(x.name))

    def quantizes(self, x: OnnxValue) -> bool:
        """Whether the op at hand is to read it as int8."""
        if x.value is None or x.dtype != np.float32 or x.value.size < LEAST_QUANTIZED:
            return False
        return self.is_quantized(self.scope) and self.is_weight(x) and bool(np.isfinite(x.value).all())

    def new_name(self) -> str:
        return f"{self.scope}:{next(self._numbers)}"

    def constant(self, value: Any, dtype: Any) -> OnnxValue:
        array = np.asarray(value, dtype)
        tensor = OnnxValue(self.new_name(), array.dtype, array.shape, array)
        if array.size <= 8:
            tensor = self._small.setdefault((array.dtype, array.shape, array.tobytes()), tensor)
        self.constants[tensor.name], self.values[tensor.name] = array, tensor
        return tensor

    def like(self, x: OnnxValue, value: float) -> OnnxValue:
        return self.constant(value, x.dtype)

    def cast(self, x: OnnxValue, dtype: Any) -> OnnxValue:
        if x.dtype == dtype:
            return x
        return self.several("Cast", [x], [dtype], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))[0]

    def long(self, x: OnnxValue) -> OnnxValue:
        return self.cast(x, np.int64)

    def vector(self, x: OnnxValue) -> OnnxValue:
        """One number or several, as ONNX takes sizes."""
        return self("Reshape", self.long(x), [-1])

    def joined(self, *parts: Operand) -> OnnxValue:
        return self("Concat", *parts, axis=0)

    def reshape(self, x: OnnxValue, shape: Operand) -> OnnxValue:
        # Without allowzero, a size of 0 would mean "as it was".
        return self("Reshape", x, shape, allowzero=1)

    def size(self, x: OnnxValue, axis: int) -> OnnxValue:
        """As a vector of one number."""
        return self("Shape", x, start=axis, **({} if axis == -1 else {"end": axis + 1}))

    def range(self, count: OnnxValue) -> OnnxValue:
        return self("Range", self.constant(0, np.int64), self.reshape(count, []), self.constant(1, np.int64))

    def where(self, condition: OnnxValue, yes: OnnxValue, no: OnnxValue) -> OnnxValue:
        if yes.dtype == bool:  # ONNX Runtime has no Where for it
            return self("Or", self("And", condition, yes), self("And", self("Not", condition), no))
        return self("Where", condition, yes, no)

    @contextmanager
    def subgraph(self) -> Iterator[Callable[[Sequence[OnnxValue], Sequence[OnnxValue]], onnx.GraphProto]]:
        """Collects the nodes that are added. What it gives makes a graph of them, from its inputs and outputs."""

        def finish(inputs: Sequence[OnnxValue], outputs: Sequence[OnnxValue]) -> onnx.GraphProto:
            own = [self("Identity", x) for x in outputs]  # an output cannot be an outer value, or come twice
            nodes = needed_nodes(self.nodes, [x.name for x in own])
            return helper.make_graph(nodes, self.new_name(), list(map(info, inputs)), list(map(info, own)))

        outside, self.nodes = self.nodes, []
        try:
            yield finish
        finally:
            self.nodes = outside

    def initializers(self, nodes: Sequence[onnx.NodeProto]) -> tuple[dict[str, Array], list[onnx.NodeProto]]:
        """The constants that `nodes` need, and further nodes to go before them.

        Where folding has made several copies of a weight, as of a tied embedding, those nodes make them instead.
        """
        read = {name for node in nodes for name in read_by(node)} & self.constants.keys()
        copies: dict[str, list[str]] = {}
        for name in read:
            for source in self._sources(name):
                if source not in self.folded and self.constants[source].nbytes >= _LEAST_SHARED:
                    copies.setdefault(source, []).append(name)
        unfolded = set()
        for weight, names in copies.items():
            if names[1:] and sum(self.constants[name].nbytes for name in names) > self.constants[weight].nbytes:
                unfolded |= {source for name in names for source in self._sources(name)}
        steps = list({node.name: node for name, node in self.folded.items() if name in unfolded}.values())
        stored = (read | unfolded) - {name for node in steps for name in node.output}
        return {name: array for name, array in self.constants.items() if name in stored}, steps

    def _sources(self, name: str) -> Collection[str]:
        """A constant, and all that it was computed from."""
        return reachable([name], lambda one: self.folded[one].input if one in self.folded else ())


def info(x: OnnxValue) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(read_by(node))
    return kept[::-1]


def all_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_within(attribute.g.node)


def read_by(node: onnx.NodeProto) -> Iterator[str]:
    return (name for one in all_within([node]) for name in one.input)


def _result_type(op: str, inputs: Sequence[Operand]) -> Any:
    first = inputs[1 if op == "Where" else 0]
    return (
        bool if op in _GIVE_BOOL else np.int64 if op in _GIVE_INT64 or not isinstance(first, OnnxValue) else first.dtype
    )


Rule: TypeAlias = Callable[..., Any]
"""Takes the builder, the op's attributes and its inputs. Returns its output, or a list of them."""

RULES: dict[str, Rule] = {}
_R = TypeVar("_R", bound=Rule)


def translates(*ops: str) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


Attributes: TypeAlias = dict[str, Any]
"""An op's attributes as Python values, and under "op" its type."""
