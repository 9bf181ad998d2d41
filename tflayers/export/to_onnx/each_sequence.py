"""Runs a graph on each sequence of the batch by itself, without its padding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tflayers.export.to_onnx.builder import Builder, OnnxValue, info, needed_nodes


def for_each_sequence(
    b: Builder,
    inputs: Mapping[str, OnnxValue],
    outputs: Sequence[OnnxValue],
    entries: Sequence[Mapping[str, Any]],
    run: Callable[[dict[str, OnnxValue]], Sequence[OnnxValue]],
) -> list[OnnxValue]:
    """`run` builds the graph, which cuts its inputs to their lengths. `entries` describe those.

    One loop collects the results and their largest shapes, and a second one pads them to those.
    """
    given = next((one for one in entries if one.get("default") is None), entries[0])
    count = b.reshape(b.size(inputs[given["nodes"][0]], 0), [])
    with b.subgraph():
        row, goes_on = _counters(b)
        shapes = [b.declared(np.int64, (x.rank,)) for x in outputs]
        lists = [b.declared(x.dtype, None) for x in outputs]
        # An input that has a default may hold one row for all.
        results = run({name: b("Gather", x, b("Mod", row, b.size(x, 0))) for name, x in inputs.items()})
        wider = [b("Max", shape, b("Shape", y)) for shape, y in zip(shapes, results, strict=True)]
        longer = [b("SequenceInsert", one, y) for one, y in zip(lists, results, strict=True)]
        sides = (
            [*map(info, plain), *map(_list_info, own)]
            for plain, own in (([row, goes_on, *shapes], lists), ([b("Identity", goes_on), *wider], longer))
        )
        body = _body(b, *sides)
    least = [b.constant([size or 0 for size in x.shape or ()], np.int64) for x in outputs]
    empty = [b.several("SequenceEmpty", [], [x.dtype], dtype=_enum(x))[0] for x in outputs]
    found = b.several("Loop", [count, None, *least, *empty], [x.dtype for x in (*least, *empty)], body=body)
    with b.subgraph() as finish:
        row, goes_on = _counters(b)
        padded = []
        for x, shape, collected in zip(outputs, found, found[len(outputs) :], strict=False):
            y = b("SequenceAt", collected, row)
            y = (
                b("Pad", y, b.joined([0] * x.rank, b("Sub", shape, b("Shape", y))))
                if None in (x.shape or ())[1:]
                else y
            )
            padded.append(replace(b("Squeeze", y, [0]), shape=(x.shape or ())[1:]))
        body = finish([row, goes_on], [goes_on, *padded])
    return b.several("Loop", [count, None], [x.dtype for x in outputs], body=body)


def _counters(b: Builder) -> list[OnnxValue]:
    return [b.declared(dtype, ()) for dtype in (np.int64, bool)]


def _body(b: Builder, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.GraphProto:
    return helper.make_graph(needed_nodes(b.nodes, [one.name for one in outputs]), b.new_name(), inputs, outputs)


def _list_info(x: OnnxValue) -> onnx.ValueInfoProto:
    return helper.make_tensor_sequence_value_info(x.name, _enum(x), None)


def _enum(x: OnnxValue) -> int:
    return int(helper.np_dtype_to_tensor_dtype(x.dtype))
