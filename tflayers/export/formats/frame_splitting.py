"""The optimisation `split_frames`: each core takes a stretch of a single sequence's frames through the graph.

If threads share each op, they wait for each other after every one. Here they wait only where an op reads other frames
than its own, as the keys of attention or a convolution's window. An op without a rule runs on the joined frames.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tflayers.compiler.traversal import in_dependency_order
from tflayers.lazy import tf, without_collecting
from tflayers.runtime.graph_parts import ops_read_by

_ELEMENT_WISE = frozenset(
    "Abs AddV2 BiasAdd Elu Erf Exp LeakyRelu Log Maximum Minimum Mul Neg RealDiv Relu Relu6 Rsqrt Selu Sigmoid "
    "Softplus Sqrt Square SquaredDifference Sub Tanh".split()
)
_RESHAPING = frozenset(["EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"])
_PRODUCTS = {"MatMul": "transpose_a", "BatchMatMulV2": "adj_x"}  # with the attribute that turns the first factor
_CONVOLUTIONS = frozenset(["Conv2D", "DepthwiseConv2dNative"])
_COSTLY = frozenset([*_PRODUCTS, *_CONVOLUTIONS, "Einsum"])  # worth cutting joined frames for

_OnStretch: TypeAlias = Callable[["tf.Tensor"], Sequence["tf.Tensor"]]


class _FrameAxis(NamedTuple):
    """The axis along which a tensor can be cut."""

    axis: int  # from the end, as in broadcasting
    origin: str  # the name of a tensor. Those with the same origin have the same length.


class _Rule(NamedTuple):
    """How an op runs on a stretch of its frames."""

    frames: _FrameAxis  # of its outputs
    build: Callable[[int], Sequence[tf.Tensor]]  # the outputs for the stretch with that number


def in_stretches(outputs: Sequence[tf.Tensor], count: int) -> list[str]:
    """Adds ops to the graph that compute the same in `count` parallel stretches. Returns the names of their results."""
    splitter = _Splitter(count)
    with outputs[0].graph.as_default(), tf.name_scope("stretches"), without_collecting():
        for op in in_dependency_order((x.op for x in outputs), ops_read_by)[0]:
            splitter.add(op)
        return [tf.identity(splitter.whole(x)).op.name for x in outputs]


class _Splitter:
    """Its tables go by the names of the original tensors. A stretch may lack leading axes of size 1."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._frames: dict[str, _FrameAxis] = {}
        self._stretches: dict[str, Sequence[tf.Tensor]] = {}
        self._wholes: dict[str, tf.Tensor] = {}  # those that were built again
        self._copies: dict[tf.Operation, tf.Operation] = {}
        self._split_ops: set[tf.Operation] = set()
        self._cuts: dict[str, list[tf.Tensor]] = {}  # by origin

    def add(self, op: tf.Operation) -> None:
        rule = None if op.control_inputs else self._rule(op)
        if rule:
            self._frames |= {y.name: rule.frames for y in op.outputs}
        if rule and (op.type in _COSTLY or any(x.op in self._split_ops for x in op.inputs)):
            self._split_ops.add(op)
            results = zip(*map(rule.build, range(self._count)), strict=True)
            self._stretches |= {y.name: own for y, own in zip(op.outputs, results, strict=True)}
            return
        inputs, after = list(map(self.whole, op.inputs)), [self._copies.get(one, one) for one in op.control_inputs]
        if after != op.control_inputs or any(new is not old for new, old in zip(inputs, op.inputs, strict=True)):
            with tf.control_dependencies(after):
                self._copies[op] = _again(op, *inputs)
            for old, new in zip(op.outputs, self._copies[op].outputs, strict=True):
                new.set_shape(old.shape)
                self._wholes[old.name] = new

    def whole(self, x: tf.Tensor) -> tf.Tensor:
        if x.op in self._split_ops and x.name not in self._wholes:
            joined = tf.concat(self._stretches[x.name], self._frames[x.name].axis)
            self._wholes[x.name] = _with_rank(joined, x.shape.rank)
        return self._wholes.get(x.name, x)

    def _frames_of(self, x: tf.Tensor) -> _FrameAxis | None:
        """By default, the first axis whose size is not known."""
        if x.name in self._frames or x.dtype != tf.float32 or not x.shape.rank or x.shape.is_fully_defined():
            return self._frames.get(x.name)
        return _FrameAxis(x.shape.as_list().index(None) - x.shape.rank, x.name)

    def _stretch(self, x: tf.Tensor, number: int) -> tf.Tensor:
        if x.name not in self._stretches:
            frames, whole = self._frames_of(x), self.whole(x)
            assert frames is not None
            bounds = itertools.pairwise(self._cuts_of(frames, tf.shape(whole)[frames.axis]))
            self._stretches[x.name] = [_cut(whole, frames.axis, start, end) for start, end in bounds]
        return self._stretches[x.name][number]

    def _cuts_of(self, frames: _FrameAxis, length: tf.Tensor) -> list[tf.Tensor]:
        if frames.origin not in self._cuts:
            self._cuts[frames.origin] = tf.unstack(tf.range(self._count + 1) * length // self._count, self._count + 1)
        return self._cuts[frames.origin]

    def _rule(self, op: tf.Operation) -> _Rule | None:
        if not op.inputs or any(x.shape.rank is None for x in (*op.inputs, *op.outputs)):
            return None
        if op.type in _ELEMENT_WISE:
            return self._element_wise(op)
        x = op.inputs[op.type == "Split"]
        if (frames := self._frames_of(x)) is None:
            return None
        if op.type in _RESHAPING:
            return self._reshaping(op, frames)
        if op.type in _CONVOLUTIONS:
            return self._convolution(op, frames)
        if op.type == "Einsum":
            return self._einsum(op, frames)
        if op.type == "Transpose" and (order := _numbers(op.inputs[1])):
            axis = order.index(frames.axis + len(order)) - len(order)
            return _Rule(
                frames._replace(axis=axis), lambda n: [tf.transpose(_with_rank(self._stretch(x, n), len(order)), order)]
            )
        apply = self._on_last_axis(op, x, frames.axis) if frames.axis != -1 else None
        return _Rule(frames, lambda number: apply(self._stretch(x, number))) if apply else None

    def _element_wise(self, op: tf.Operation) -> _Rule | None:
        """Each operand has the same frames, or is broadcast along them."""
        known = [self._frames.get(x.name) for x in op.inputs]
        frames = next(filter(None, [*known, *map(self._frames_of, op.inputs)]), None)
        if frames is None or (op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC"):
            return None
        are_cut = [self._frames_of(x) == frames for x in op.inputs]
        others = (x for x, is_cut in zip(op.inputs, are_cut, strict=True) if not is_cut)
        if any(x.shape.rank >= -frames.axis and x.shape[frames.axis] != 1 for x in others):
            return None

        def build(number: int) -> Sequence[tf.Tensor]:
            pairs = zip(op.inputs, are_cut, strict=True)
            return list(_again(op, *(self._stretch(x, number) if cut else self.whole(x) for x, cut in pairs)).outputs)

        return _Rule(frames, build)

    def _reshaping(self, op: tf.Operation, frames: _FrameAxis) -> _Rule | None:
        """Only the axes after the frames are rearranged. If they stay too, no op is needed, which lets others fuse."""
        x, (y,) = op.inputs[0], op.outputs
        before, after = _frame_shape(x), _frame_shape(y)
        if before is None or after is None or math.prod(before) != math.prod(after):
            return None

        def build(number: int) -> Sequence[tf.Tensor]:
            stretch = self._stretch(x, number)
            return [stretch if stretch.shape.as_list() == [None, *after] else tf.reshape(stretch, [-1, *after])]

        return _Rule(frames._replace(axis=-1 - len(after)), build)

    def _on_last_axis(self, op: tf.Operation, x: tf.Tensor, axis: int) -> _OnStretch | None:
        """For an op that mixes the values on the last axis of `x`, and no others. The frames are on `axis`."""
        last, widths = ([-1], [x.shape.rank - 1]), [y.shape[-1] if y.shape.rank else None for y in op.outputs]
        given = [_numbers(one) for one in op.inputs if one.dtype == tf.int32]
        if op.type in ("Softmax", "LogSoftmax"):
            return lambda stretch: _again(op, stretch).outputs
        if op.type in _PRODUCTS and axis == -2 and not op.get_attr(_PRODUCTS[op.type]):
            return lambda stretch: _again(op, stretch, self.whole(op.inputs[1])).outputs
        if op.type == "Mean" and given and given[0] in last and op.get_attr("keep_dims"):
            return lambda stretch: [tf.reduce_mean(stretch, -1, keepdims=True)]
        if op.type in ("Split", "SplitV") and given[-1] in last and None not in widths:
            return lambda stretch: tf.split(stretch, widths, -1)
        if op.type == "Slice" and given == [[0, 0], [-1, *widths]]:  # the cut of `spaced_weights`
            return lambda stretch: [stretch if widths == [x.shape[-1]] else stretch[..., : widths[0]]]
        return None

    def _einsum(self, op: tf.Operation, frames: _FrameAxis) -> _Rule | None:
        """The frames of the first factor must be its own, and stay in the result."""
        first, *others, result = re.split(",|->", equation := op.get_attr("equation").decode())
        label = "" if "." in equation else first[frames.axis]
        if not label or first.count(label) != 1 or result.count(label) != 1 or label in "".join(others):
            return None

        def build(number: int) -> Sequence[tf.Tensor]:
            stretch = _with_rank(self._stretch(op.inputs[0], number), len(first))
            return list(_again(op, stretch, *map(self.whole, op.inputs[1:])).outputs)

        return _Rule(frames._replace(axis=result.index(label) - len(result)), build)

    def _convolution(self, op: tf.Operation, frames: _FrameAxis) -> _Rule | None:
        """Each stretch of the output is computed from the frames that its windows cover."""
        (x, kernel), (y,), axis = op.inputs, op.outputs, frames.axis
        shape, padding = _frame_shape(y), op.get_attr("padding")
        if axis not in (-3, -2) or op.get_attr("data_format") != b"NHWC" or shape is None or len(shape) != -1 - axis:
            return None
        size, stride = kernel.shape[axis - 1], op.get_attr("strides")[axis]
        if size is None or not (padding == b"VALID" or (padding, stride) == (b"SAME", 1)):
            return None
        reach, whole = (size - 1) * op.get_attr("dilations")[axis], self.whole(x)
        length = tf.shape(whole)[axis]
        if padding == b"VALID":
            frames, length = _FrameAxis(axis, y.name), (length - reach + stride - 1) // stride
        cuts = self._cuts_of(frames, length)

        def build(number: int) -> Sequence[tf.Tensor]:
            start, end = cuts[number : number + 2]
            if padding == b"VALID":  # a stretch without frames still gets one window
                first = tf.minimum(start, length - 1) * stride
                covered = first, tf.maximum((end - 1) * stride, first) + reach + 1
                kept: tuple[Any, Any] = 0, end - start
            else:
                covered = tf.maximum(start - reach // 2, 0), tf.minimum(end + reach - reach // 2 + 1, length)
                kept = start - covered[0], end - covered[0]
            (result,) = _again(op, _with_rank(_cut(whole, axis, *covered), 4), self.whole(kernel)).outputs
            return [_cut(result, axis, *kept)]

        return _Rule(frames, build)


def _numbers(x: tf.Tensor) -> list[int] | None:
    """Those of a constant."""
    return None if (array := tf.get_static_value(x)) is None else [int(number) for number in array.flat]


def _again(op: tf.Operation, *inputs: tf.Tensor) -> tf.Operation:
    attributes = {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}
    return op.graph.create_op(op.type, list(inputs), name=op.name, attrs=attributes)


def _frame_shape(x: tf.Tensor) -> list[int] | None:
    """The sizes after the frames, if those are known and all before the frames are 1."""
    _, *rest = [*itertools.dropwhile(lambda size: size == 1, x.shape.as_list())] or [0]
    return rest if rest and all(rest) and not x.shape.is_fully_defined() else None


def _with_rank(x: tf.Tensor, rank: int) -> tf.Tensor:
    for _ in range(rank - x.shape.rank):
        x = tf.expand_dims(x, 0)
    return x


def _cut(x: tf.Tensor, axis: int, start: Any, end: Any) -> tf.Tensor:
    """On the first axis, a slice needs no copy."""
    if (shape := _frame_shape(x)) is not None and axis == -1 - len(shape):
        x = tf.reshape(x, [-1, *shape])
    return x[(..., slice(start, end), *[slice(None)] * (-1 - axis))]
