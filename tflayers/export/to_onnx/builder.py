"""Builds an ONNX graph, and computes at once whatever needs constants alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tflayers.runtime.batch import Array

OPSET = 18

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
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)  # of all subgraphs too
    scope: str = ""  # the name of the op that is being translated
    sigmoids: dict[str, str] = field(default_factory=dict)  # by the name of each, that of its argument
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _small: dict[object, OnnxValue] = field(default_factory=dict)

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> OnnxValue:
        (result,) = self.several(op, inputs, [_result_type(op, inputs)], **attributes)
        return result

    def several(self, op: str, inputs: Sequence[Operand], dtypes: Sequence[Any], **attributes: Any) -> list[OnnxValue]:
        given = [x if x is None or isinstance(x, OnnxValue) else self.constant(x, np.int64) for x in inputs]
        names = [self.new_name() for _ in dtypes]
        node = helper.make_node(op, [x.name if x else "" for x in given], names, names[0], **attributes)
        if op in _FOLDED and all(x is not None and x.value is not None for x in given):
            feeds = {x.name: x.value for x in given if x is not None}
            results = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, feeds)
            return [self.constant(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]
        self.nodes.append(node)
        return [OnnxValue(name, np.dtype(dtype)) for name, dtype in zip(names, dtypes, strict=True)]

    def new_name(self) -> str:
        return f"{self.scope}:{next(self._numbers)}"

    def constant(self, value: Any, dtype: Any) -> OnnxValue:
        array = np.asarray(value, dtype)
        tensor = OnnxValue(self.new_name(), array.dtype, array.shape, array)
        if array.size <= 8:
            tensor = self._small.setdefault((array.dtype, array.shape, array.tobytes()), tensor)
        self.constants[tensor.name] = array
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

    def initializers(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.TensorProto]:
        read = {name for node in nodes for name in _read_by(node)}
        return [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in read]


def info(x: OnnxValue) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(_read_by(node))
    return kept[::-1]


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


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
