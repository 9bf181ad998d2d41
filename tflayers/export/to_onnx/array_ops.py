"""Rules for ops that make, move or pick elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from tflayers.export.to_onnx.builder import RULES, Attributes, Builder, OnnxValue, Operand, translates

_FAR = 2**62  # beyond the end of any axis

_SHORT: dict[str, Any] = {
    "BroadcastTo": lambda b, at, x, shape: b("Expand", x, b.long(shape)),
    "ConcatV2": lambda b, at, *xs: b("Concat", *xs[:-1], axis=xs[-1].constant()),
    "ExpandDims": lambda b, at, x, axis: b("Unsqueeze", x, b.vector(axis)),
    "Fill": lambda b, at, shape, value: b("Expand", value, b.long(shape)),
    "IdentityN": lambda b, at, *xs: list(xs),
    "InvertPermutation": lambda b, at, x: b("ScatterElements", x, x, b.cast(b.range(b.size(x, 0)), x.dtype)),
    "OnesLike": lambda b, at, x: b("Expand", b.like(x, 1), b("Shape", x)),
    "Range": lambda b, at, start, limit, step: b("Range", start, limit, step),
    "Rank": lambda b, at, x: b.constant(x.rank, np.int32),
    "Reshape": lambda b, at, x, shape: b.reshape(x, b.long(shape)),
    "Shape": lambda b, at, x: b.cast(b("Shape", x), at["out_type"]),
    "ShapeN": lambda b, at, *xs: [b.cast(b("Shape", x), at["out_type"]) for x in xs],
    "Size": lambda b, at, x: b.cast(b("Size", x), at["out_type"]),
    "Squeeze": lambda b, at, x: b("Squeeze", x, *([at["squeeze_dims"]] if at["squeeze_dims"] else [])),
    "Tile": lambda b, at, x, times: b("Tile", x, b.long(times)),
    "Transpose": lambda b, at, x, order: b("Transpose", x, perm=order.constant()) if x.rank > 1 else x,
    "Where": lambda b, at, x: b("Transpose", b("NonZero", x)),
    "ZerosLike": lambda b, at, x: b("Expand", b.like(x, 0), b("Shape", x)),
}
RULES.update(_SHORT)


@translates("Identity", "StopGradient", "PreventGradient", "EnsureShape", "Snapshot", "CheckNumerics")
def _as_it_is(b: Builder, at: Attributes, x: OnnxValue) -> OnnxValue:
    return x


@translates("BroadcastArgs")
def _broadcast_shape(b: Builder, at: Attributes, first: OnnxValue, second: OnnxValue) -> OnnxValue:
    spread = b("Expand", b("Expand", b.constant(False, bool), b.long(first)), b.long(second))
    return b.cast(b("Shape", spread), first.dtype)


@translates("Pack")
def _pack(b: Builder, at: Attributes, *xs: OnnxValue) -> OnnxValue:
    result = b("Concat", *(b("Unsqueeze", x, [at["axis"]]) for x in xs), axis=at["axis"])
    b.packed[result.name] = xs
    return result


@translates("Unpack")
def _unpack(b: Builder, at: Attributes, x: OnnxValue) -> list[OnnxValue]:
    return [b("Gather", x, b.constant(index, np.int64), axis=at["axis"]) for index in range(at["num"])]


@translates("Split")
def _split(b: Builder, at: Attributes, axis: OnnxValue, x: OnnxValue) -> list[OnnxValue]:
    count = at["num_split"]
    parts = b.several("Split", [x], [x.dtype] * count, axis=axis.constant(), num_outputs=count) if count > 1 else [x]
    if count == 2:
        b.halves[parts[0].name] = parts[1].name
    return parts


@translates("SplitV")
def _split_by_sizes(b: Builder, at: Attributes, x: OnnxValue, sizes: OnnxValue, axis: OnnxValue) -> list[OnnxValue]:
    sizes = b.long(sizes)
    if sizes.value is None or (sizes.value < 0).any():  # -1 stands for the rest
        rest = b("Sub", b("Sub", b.size(x, axis.constant()), b("ReduceSum", sizes)), [1])
        sizes = b("Where", b("Less", sizes, [0]), rest, sizes)
    return b.several("Split", [x, sizes], [x.dtype] * at["num_split"], axis=axis.constant())


@translates("Slice")
def _slice(b: Builder, at: Attributes, x: OnnxValue, begin: OnnxValue, size: OnnxValue) -> OnnxValue:
    begin, size = b.long(begin), b.long(size)
    return b("Slice", x, begin, b("Where", b("Less", size, [0]), [_FAR], b("Add", begin, size))) if x.rank else x


@translates("StridedSlice")
def _strided_slice(
    b: Builder, at: Attributes, x: OnnxValue, begin: OnnxValue, end: OnnxValue, strides: OnnxValue
) -> OnnxValue:
    def marked(mask: str, entry: int) -> bool:
        return bool(at[f"{mask}_mask"] >> entry & 1)

    def bound(vector: OnnxValue, entry: int) -> OnnxValue:
        # TensorFlow packs the bounds of x[:, a:b] into vectors. A stream's step has a hundred such slices.
        if vector.value is None and (numbers := b.packed.get(vector.name)):
            return b("Unsqueeze", b.long(numbers[entry]), [0])
        return b("Gather", b.long(vector), [entry])

    steps = strides.constant()
    reading = sum(not marked("new_axis", entry) and not marked("ellipsis", entry) for entry in range(len(steps)))
    cuts: list[tuple[Operand, Operand, int, int]] = []
    dropped: list[tuple[int, OnnxValue]] = []
    added: list[int] = []
    axis = 0
    for entry, step in enumerate(steps):
        if marked("ellipsis", entry):
            axis += x.rank - reading
        elif marked("new_axis", entry):
            added.append(axis - len(dropped) + len(added))
        else:
            if marked("shrink_axis", entry):
                dropped.append((axis, b.reshape(bound(begin, entry), [])))
            elif not (marked("begin", entry) and marked("end", entry) and step == 1):
                first = [0 if step > 0 else -1] if marked("begin", entry) else bound(begin, entry)
                last = [_FAR if step > 0 else -_FAR] if marked("end", entry) else bound(end, entry)
                cuts.append((first, last, axis, step))
            axis += 1
    if cuts:
        firsts, lasts, axes, by = zip(*cuts, strict=True)
        x = b("Slice", x, b.joined(*firsts), b.joined(*lasts), axes, by)
    for axis, index in reversed(dropped):
        x = b("Gather", x, index, axis=axis)
    return b("Unsqueeze", x, added) if added else x


@translates("ReverseV2")
def _reverse(b: Builder, at: Attributes, x: OnnxValue, axes: OnnxValue) -> OnnxValue:
    count = len(axes.constant())
    return b("Slice", x, [-1] * count, [-_FAR] * count, axes.constant(), [-1] * count) if count else x


@translates("Pad", "PadV2", "MirrorPad")
def _pad(b: Builder, at: Attributes, x: OnnxValue, amounts: OnnxValue, fill: OnnxValue | None = None) -> OnnxValue:
    flat = b("Reshape", b("Transpose", b.long(amounts), perm=[1, 0]), [-1])
    if at["op"] != "MirrorPad":
        return b("Pad", x, flat, *([fill] if fill else []))
    for axis, (left, right) in enumerate(amounts.constant()):
        skip = int(at["mode"] == "REFLECT")
        before = b("Slice", x, [left - 1 + skip], [-_FAR if not skip else 0], [axis], [-1])
        after = b("Slice", x, [-1 - skip], [-1 - skip - right], [axis], [-1])
        x = b("Concat", *[before] * bool(left), x, *[after] * bool(right), axis=axis)
    return x


@translates("GatherV2")
def _gather(b: Builder, at: Attributes, x: OnnxValue, indices: OnnxValue, axis: OnnxValue) -> OnnxValue:
    along, shared = axis.constant() % x.rank, at["batch_dims"] + (indices.rank if at["batch_dims"] < 0 else 0)
    if not shared:
        return b("Gather", x, indices, axis=along)
    between, own = list(range(shared, along)), indices.rank - shared
    moved = b("Transpose", x, perm=[*range(shared), along, *between, *range(along + 1, x.rank)]) if between else x
    outer = b("Shape", x, end=shared)
    rows, width = b("ReduceProd", outer), b.size(x, along)
    starts = b.reshape(b("Mul", b.range(rows), width), b.joined(outer, [1] * own))
    flat = b.reshape(moved, b.joined(b("Mul", rows, width), b("Shape", moved, start=shared + 1)))
    taken = b("Gather", flat, b("Add", starts, b.long(indices)))
    if not between:
        return taken
    split = indices.rank + len(between)
    order = [*range(shared), *range(indices.rank, split), *range(shared, indices.rank), *range(split, x.rank - 1 + own)]
    return b("Transpose", taken, perm=order)


@translates("GatherNd")
def _gather_nd(b: Builder, at: Attributes, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    return b("GatherND", x, b.long(indices))


@translates("OneHot")
def _one_hot(
    b: Builder, at: Attributes, indices: OnnxValue, depth: OnnxValue, on: OnnxValue, off: OnnxValue
) -> OnnxValue:
    # The op of ONNX counts a negative index from the end.
    axis = at["axis"] % (indices.rank + 1)
    classes = b.reshape(b.range(b.long(depth)), [-1, *[1] * (indices.rank - axis)])
    return b.where(b("Equal", b("Unsqueeze", b.long(indices), [axis]), classes), on, off)


_SCATTERS = {"Update": "none", "Add": "add", "Max": "max", "Min": "min"}


@translates(*(f"TensorScatter{kind}" for kind in _SCATTERS))
def _scatter(b: Builder, at: Attributes, x: OnnxValue, indices: OnnxValue, values: OnnxValue) -> OnnxValue:
    return b("ScatterND", x, b.long(indices), values, reduction=_SCATTERS[at["op"].removeprefix("TensorScatter")])


@translates("ScatterNd")
def _scatter_into_zeros(
    b: Builder, at: Attributes, indices: OnnxValue, values: OnnxValue, shape: OnnxValue
) -> OnnxValue:
    return b("ScatterND", b("Expand", b.like(values, 0), b.long(shape)), b.long(indices), values, reduction="add")


@translates("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMax", "UnsortedSegmentMin")
def _by_segment(b: Builder, at: Attributes, x: OnnxValue, segments: OnnxValue, count: OnnxValue) -> OnnxValue:
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    kinds = {"Sum": ("add", 0), "Prod": ("mul", 1), "Max": ("max", limits.min), "Min": ("min", limits.max)}
    reduction, start = kinds[at["op"].removeprefix("UnsortedSegment")]
    rest, rows, index = b("Shape", x, start=segments.rank), b.vector(count), b.long(segments)
    # A negative segment drops its values: they go to one more row.
    index = b("Unsqueeze", b("Where", b("Less", index, b.like(index, 0)), b.long(count), index), [-1])
    empty = b("Expand", b.constant(start, x.dtype), b.joined(b("Add", rows, [1]), rest))
    return b("Slice", b("ScatterND", empty, index, x, reduction=reduction), [0], rows)
