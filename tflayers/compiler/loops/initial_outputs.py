"""Finds what a layer of a loop gives before its first step: to `prev:`, and where a mask has not been true yet."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from tflayers.compiler.layer_table import Ref
from tflayers.compiler.plan import Port
from tflayers.compiler.shape_inference import Inferred, ShapeInference
from tflayers.errors import Error
from tflayers.layers.cell_state import LearnedState
from tflayers.layers.concat import JoinFeatures
from tflayers.layers.constants import ConstantLayer
from tflayers.layers.core.checks import feature_of, need_fits_dtype, need_same_dtype, need_subset
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.reinterpret import Relabel

_INITIAL = LayerRef("initial")


def start_from(templates: ShapeInference, results: Mapping[str, Inferred], index: int, ref: Ref) -> None:
    """Sets the option `initial` of the node at `index` to the initial output of `ref`."""
    node, first = templates.nodes[index], _initial_output(templates, results, ref)
    assert node.layer is not None
    if isinstance(first, Port):
        if (source := templates.nodes[first.node]).loop == node.loop:
            raise Error(f"its first value {source.path!r} changes from step to step. Name a layer outside the loop.")
        need_subset(templates.data(first), node.out, "initial_output")
        need_same_dtype([node.out, templates.data(first)])
        node = replace(node, refs={**node.refs, _INITIAL: first})
    else:
        need_fits_dtype(first, node.out, "initial_output")
    options = vars(node.layer) | {"initial": _INITIAL if isinstance(first, Port) else first}
    templates.nodes[index] = replace(node, layer=type(node.layer)(**options))


def _initial_output(templates: ShapeInference, results: Mapping[str, Inferred], ref: Ref) -> float | Port:
    parsed, result = templates.added[ref.path], results[ref.path]
    out = templates.data(templates.port(Ref(ref.path, ref.part)))
    if ref.part is None and parsed.entry.get("initial_output") is not None:
        return templates.initial_output(parsed, result, out)
    if (unit := parsed.entry.masked_unit) is not None:
        return _initial_output(templates, results, Ref(unit.path))
    starts = parsed.layer.initial_parts(ref.part) if result.keeps_state else ()
    if len(set(starts)) < 2 and not isinstance(start := next(iter(starts), 0.0), LayerRef | str):
        return start

    step = functools.partial(templates.helper, parsed, result=result)
    feature, size = feature_of(out)
    ports = [
        templates.port(parsed.refs[start])
        if isinstance(start, LayerRef)
        else step(LearnedState(param_name=start, shape=(size // len(starts),)))
        if isinstance(start, str)
        else step(ConstantLayer(value=start, shape=(size // len(starts),)))
        for start in starts
    ]
    whole = ports[0] if len(ports) == 1 else step(JoinFeatures(), *ports)
    return step(Relabel(pairs={feature_of(templates.data(whole))[0]: feature}), whole)
