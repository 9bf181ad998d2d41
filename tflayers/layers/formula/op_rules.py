"""For each of TensorFlow's common ops: the axes of its result, and those that it reads along."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tflayers.layers.formula.axes import BATCH, ONE, OTHER, Axes, Findings, Size, Tracked, Untraceable, reshaped
from tflayers.lazy import tf


@dataclass(frozen=True)
class Op:
    node: tf.compat.v1.NodeDef
    inputs: Sequence[Tracked]
    found: Findings

    @property
    def type(self) -> str:
        return str(self.node.op)

    def attribute(self, name: str) -> Any:
        return self.node.attr[name]

    def static_axes(self, output: int = 0) -> Axes | None:
        """The axes of an output, as far as TensorFlow knows its shape."""
        shapes = self.attribute("_output_shapes").list.shape
        if output >= len(shapes) or shapes[output].unknown_rank:
            return None
        return tuple(OTHER if dim.size < 0 else Size.of(dim.size) for dim in shapes[output].dim)

    def read_along(self, x: Tracked, places: Iterable[int]) -> None:
        for size in (x.known_axes[place] for place in places):
            self.found.note([size])
            if size.has_batch and x.is_data:
                if size != BATCH:
                    raise Untraceable
                self.found.mixing_op = self.found.mixing_op or self.type

    def resized(self, axes: Axes, places: Iterable[int], output: int = 0) -> Axes:
        """`axes` with the result's own sizes in those places."""
        changed, own = {place % len(axes) for place in places}, self.static_axes(output) or (OTHER,) * len(axes)
        return tuple(own[place] if place in changed else size for place, size in enumerate(axes))

    def common(self, sizes: Iterable[Size]) -> Size:
        """The size that these axes broadcast to."""
        different = list(dict.fromkeys(size for size in sizes if size != ONE))
        if len(different) > 1:
            if any(size.has_batch for size in different):
                raise Untraceable
            self.found.note(different)
        return different[0] if different else ONE

    def broadcast(self, shapes: Iterable[Axes]) -> Axes:
        columns = itertools.zip_longest(*(axes[::-1] for axes in shapes), fillvalue=ONE)
        return tuple(map(self.common, columns))[::-1]


Rule = Callable[..., Axes | list[Axes]]
"""Takes the `Op` and its inputs. Returns the axes of all outputs, or a list with those of each."""

RULES: dict[str, Rule] = {}
SHAPE_INPUT: dict[str, int] = {}
"""For an op that takes the shape of its result, which input that is. Sizes do not become values there."""


def _rule(names: str, *, shape_input: int | None = None) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        SHAPE_INPUT.update({} if shape_input is None else dict.fromkeys(names.split(), shape_input))
        return rule

    return register


_DIVIDING = "Div FloorDiv FloorMod Mod Pow TruncateDiv TruncateMod"


@_rule(
    f"{_DIVIDING} Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e "
    "Betainc BiasAdd BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs "
    "Conj Cos Cosh Digamma DivNoNan Elu EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor "
    "Greater GreaterEqual Identity Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less "
    "LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Ndtri Neg NotEqual "
    "OnesLike Polygamma PreventGradient Real RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt Select SelectV2 "
    "Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tan Tanh "
    "Xdivy Xlog1py Xlogy ZerosLike"
)
def _elementwise(op: Op, *inputs: Tracked) -> Axes:
    divides_integers = op.type in _DIVIDING.split() and tf.as_dtype(op.attribute("T").type).is_integer
    op.found.may_fail_on_padding |= divides_integers or op.type == "CheckNumerics"
    if op.type == "Select" and (axes := inputs[0].axes) is not None and len(axes) == 1:  # a vector selects rows
        rows = Tracked((*axes, *[ONE] * (len(inputs[1].known_axes) - 1)), inputs[0].is_data)
        inputs = (rows, *inputs[1:])
    if all(x.axes is not None for x in inputs) or not any(x.is_data for x in inputs):
        return op.broadcast(x.known_axes for x in inputs)
    # However a mask or a random value was made, it leaves each sequence's values where they are.
    if (own := op.static_axes()) is None:
        raise Untraceable
    axes = op.broadcast([(ONE,) * len(own), *(x.known_axes for x in inputs if x.is_data)])
    return tuple(static if size == ONE else size for size, static in zip(axes, own, strict=True))


@_rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduction(op: Op, x: Tracked, axes: Tracked) -> Axes:
    places = {place % len(x.known_axes) for place in axes.numbers()}
    is_whole = all(place in places or size == ONE for place, size in enumerate(x.known_axes))
    if is_whole and any(size not in (ONE, BATCH) for size in x.known_axes):
        op.found.note(x.known_axes)  # such as a peak, which means something for one sequence too
    else:
        op.read_along(x, places)
    keep = op.attribute("keep_dims").b
    return tuple(
        ONE if place in places else size for place, size in enumerate(x.known_axes) if keep or place not in places
    )


@_rule("FFT IFFT IRFFT LogSoftmax LRN RFFT Softmax TopKV2")
def _along_last(op: Op, x: Tracked, *_: Tracked) -> Axes:
    op.read_along(x, [-1])
    return x.known_axes if op.type.endswith("Softmax") else op.resized(x.known_axes, [-1])


@_rule("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
def _along(op: Op, x: Tracked, *others: Tracked) -> Axes:
    if any(shift.is_data for shift in others):
        raise Untraceable
    op.read_along(x, others[-1].numbers())
    return x.known_axes


@_rule("ReverseSequence")
def _reversed_sequences(op: Op, x: Tracked, lengths: Tracked) -> Axes:
    op.found.reads_time = True
    op.common([x.known_axes[op.attribute("batch_dim").i], *lengths.known_axes])
    op.read_along(x, [op.attribute("seq_dim").i])
    return x.known_axes


@_rule("Transpose")
def _transpose(op: Op, x: Tracked, order: Tracked) -> Axes:
    return tuple(x.known_axes[place] for place in order.numbers())


def _inserted(axes: Axes, place: int, size: Size) -> Axes:
    place %= len(axes) + 1
    return (*axes[:place], size, *axes[place:])


def _dropped(axes: Axes, places: Iterable[int]) -> Axes:
    gone = {place % len(axes) for place in places}
    return tuple(size for place, size in enumerate(axes) if place not in gone)


@_rule("ExpandDims")
def _expand(op: Op, x: Tracked, axis: Tracked) -> Axes:
    return _inserted(x.known_axes, axis.numbers()[0], ONE)


@_rule("Squeeze")
def _squeeze(op: Op, x: Tracked) -> Axes:
    if not (places := op.attribute("squeeze_dims").list.i):
        op.found.note(x.known_axes)  # it drops a dynamic axis too, if that happens to have the size 1
        if not all(size.is_static for size in x.known_axes):
            raise Untraceable
        return tuple(size for size in x.known_axes if size != ONE)
    op.read_along(x, places)
    return _dropped(x.known_axes, places)


@_rule("Pack")
def _stack(op: Op, *inputs: Tracked) -> Axes:
    return _inserted(op.broadcast(x.known_axes for x in inputs), op.attribute("axis").i, Size.of(len(inputs)))


@_rule("Unpack")
def _unstack(op: Op, x: Tracked) -> Axes:
    op.read_along(x, [op.attribute("axis").i])
    return _dropped(x.known_axes, [op.attribute("axis").i])


@_rule("ConcatV2")
def _concat(op: Op, *inputs: Tracked) -> Axes:
    *parts, axis = inputs
    for part in parts:
        op.read_along(part, axis.numbers())
    others = op.broadcast(_dropped(part.known_axes, axis.numbers()) for part in parts)
    return op.resized(_inserted(others, axis.numbers()[0], ONE), axis.numbers())


@_rule("Split SplitV")
def _split(op: Op, *inputs: Tracked) -> list[Axes]:
    x, axis = (inputs[1], inputs[0]) if op.type == "Split" else (inputs[0], inputs[2])
    op.read_along(x, axis.numbers())
    return [op.resized(x.known_axes, axis.numbers(), output) for output in range(op.attribute("num_split").i)]


def _changed_at(op: Op, x: Tracked, places: Sequence[int]) -> Axes:
    op.read_along(x, places)
    return op.resized(x.known_axes, places)


@_rule("MirrorPad Pad PadV2")
def _pad(op: Op, x: Tracked, amounts: Tracked, *_: Tracked) -> Axes:
    return _changed_at(op, x, [entry // 2 for entry, size in enumerate(amounts.as_shape()) if size != Size.of(0)])


@_rule("Tile", shape_input=1)
def _tile(op: Op, x: Tracked, times: Tracked) -> Axes:
    pairs = list(zip(times.as_shape(), x.known_axes, strict=True))
    op.read_along(x, [place for place, (count, size) in enumerate(pairs) if ONE not in (count, size)])
    op.found.note(count for count, size in pairs if size != ONE)
    return tuple(count * size for count, size in pairs)


@_rule("Slice", shape_input=2)
def _slice(op: Op, x: Tracked, begin: Tracked, size: Tracked) -> Axes:
    cuts = list(zip(begin.as_shape(), size.as_shape(), x.known_axes, strict=True))
    places = [
        n for n, (first, count, whole) in enumerate(cuts) if first != Size.of(0) or count not in (Size.of(-1), whole)
    ]
    op.found.note(cuts[place][1] for place in places)
    return _changed_at(op, x, places)


@_rule("StridedSlice")
def _strided_slice(op: Op, x: Tracked, begin: Tracked, end: Tracked, strides: Tracked) -> Axes:
    def marked(mask: str, entry: int) -> bool:
        return bool(op.attribute(f"{mask}_mask").i >> entry & 1)

    steps, axes, cut, place = strides.numbers(), list[Size](), list[int](), 0
    reading = sum(not marked("new_axis", entry) and not marked("ellipsis", entry) for entry in range(len(steps)))
    for entry, step in enumerate(steps):
        if marked("ellipsis", entry):
            axes += x.known_axes[place : (place := place + len(x.known_axes) - reading)]
        elif marked("new_axis", entry):
            axes.append(ONE)
        else:
            shrinks = marked("shrink_axis", entry)
            if shrinks or not (marked("begin", entry) and marked("end", entry) and step == 1):
                if x.known_axes[place].has_batch and (begin.content is None or end.content is None):
                    raise Untraceable  # as in a loop over the sequences
                op.read_along(x, [place])
                cut += [] if shrinks else [len(axes)]
            axes += [] if shrinks else [x.known_axes[place]]
            place += 1
    return op.resized((*axes, *x.known_axes[place:]), cut)


@_rule("Reshape", shape_input=1)
def _reshape(op: Op, x: Tracked, shape: Tracked) -> Axes:
    axes, wanted = x.known_axes, shape.as_shape()
    if (exact := reshaped(axes, wanted)) is not None:
        return exact
    kept = int(axes[:1] == wanted[:1] == (BATCH,))
    if any(size.has_batch for size in (*axes[kept:], *wanted[kept:])):
        raise Untraceable
    op.found.note([*axes[kept:], *wanted[kept:]])
    return op.resized(wanted, range(kept, len(wanted)))


@_rule("BroadcastTo", shape_input=1)
def _broadcast_to(op: Op, x: Tracked, shape: Tracked) -> Axes:
    return op.broadcast([x.known_axes, shape.as_shape()])


@_rule("Fill", shape_input=0)
def _fill(op: Op, shape: Tracked, value: Tracked) -> Axes:
    return op.broadcast([shape.as_shape(), value.known_axes])


RANDOM_OPS = (
    "RandomStandardNormal RandomUniform RandomUniformInt StatelessRandomNormal StatelessRandomNormalV2 "
    "StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2 "
    "StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal"
)


@_rule(RANDOM_OPS, shape_input=0)
def _random(op: Op, shape: Tracked, *others: Tracked) -> Axes:
    if any(x.is_data for x in others):
        raise Untraceable
    return shape.as_shape()


@_rule("StatelessRandomGetKeyCounter")
def _key_and_counter(op: Op, seed: Tracked) -> Axes:
    return seed.known_axes


@_rule(
    "AvgPool AvgPool3D Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D ResizeBicubic ResizeBilinear "
    "ResizeNearestNeighbor"
)
def _on_images(op: Op, x: Tracked, *others: Tracked) -> Axes:
    if any(other.is_data for other in others):
        raise Untraceable
    op.found.note(size for other in others for size in other.known_axes)
    return _changed_at(op, x, range(1, len(x.known_axes)))


@_rule("OneHot")
def _one_hot(op: Op, indices: Tracked, depth: Tracked, *_: Tracked) -> Axes:
    place = op.attribute("axis").i
    return _inserted(indices.known_axes, place, OTHER if depth.content is None else depth.as_shape()[0])


@_rule("GatherV2")
def _gather(op: Op, x: Tracked, indices: Tracked, axis: Tracked) -> Axes:
    axes, own, shared = x.known_axes, indices.known_axes, op.attribute("batch_dims").i
    place, shared = axis.numbers()[0] % len(axes), shared + len(own) * (shared < 0)
    if axes[place].has_batch and not own and indices.content is None:
        raise Untraceable  # as in a loop over the sequences
    op.found.may_fail_on_padding |= indices.is_data
    op.read_along(x, [place])
    return (*op.broadcast([axes[:shared], own[:shared]]), *axes[shared:place], *own[shared:], *axes[place + 1 :])


@_rule("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul")
def _matmul(op: Op, x: Tracked, y: Tracked) -> Axes:
    first, second = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    terms = "...ji" if op.attribute(first).b else "...ij", "...kj" if op.attribute(second).b else "...jk"
    return _contraction(op, terms, "...ik")


@_rule("Einsum")
def _einsum(op: Op, *_: Tracked) -> Axes:
    terms, _arrow, result = op.attribute("equation").s.decode().partition("->")
    return _contraction(op, terms.split(","), result)


def _contraction(op: Op, terms: Sequence[str], result: str) -> Axes:
    named: dict[str, list[Size]] = {}
    unnamed = []
    for term, x in zip(terms, op.inputs, strict=True):
        before, _, after = term.partition("...")
        end = len(x.known_axes) - len(after)
        unnamed.append(x.known_axes[len(before) : end])
        for place, label in (*enumerate(before), *enumerate(after, end)):
            named.setdefault(label, []).append(x.known_axes[place])
            op.read_along(x, [] if label in result else [place])
    before, _, after = result.partition("...")
    first, last = ([op.common(named[label]) for label in labels] for labels in (before, after))
    return (*first, *op.broadcast(unnamed), *last)
