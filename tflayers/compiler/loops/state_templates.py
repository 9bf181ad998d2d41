"""Finds a first template for each `prev:` of a unit.

A `prev:` has the template of its layer, which may depend on that very `prev:`. So entries are inferred as their inputs
become known, and wherever that stalls, one entry's template is estimated from its options and its known sources. Only
the most certain estimate is used, and the caller verifies the result. No error of a layer is caught.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tflayers.compiler.layer_table import Ref
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import Node, Port
from tflayers.compiler.shape_inference import Inferred, ShapeInference
from tflayers.compiler.traversal import reachable
from tflayers.errors import Error, located
from tflayers.layers.core.checks import with_batch
from tflayers.layers.core.value import without
from tflayers.layers.loop import Previous
from tflayers.layers.out_type import OutType
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import renamed
from tflayers.tensor.dim import owned_dim

AddEntry = Callable[[ParsedEntry], Mapping[str, Inferred]]
"""Infers an entry, which may be an inner loop."""


class _Basis(enum.IntEnum):
    """What an estimate rests on, from the most certain down."""

    WHOLE_SHAPE = enum.auto()  # the options give all axes
    SIZE_AND_SOURCES = enum.auto()  # they give the features, and only a `prev:` among the joined sources is unknown
    BROADCAST = enum.auto()  # an element-wise layer is at least as large as each of its sources
    SIZE = enum.auto()  # the options give the features, and there may be further axes
    SOURCE = enum.auto()  # most layers have the shape of their source
    ACCUMULATED = enum.auto()  # a running sum keeps its axes' first order, so it waits for its other sources if it can


def first_templates(
    templates: ShapeInference, unit: Sequence[ParsedEntry], previous: Sequence[Ref], add: AddEntry
) -> dict[Ref, Data]:
    """The estimated template of each `prev:`. It leaves `templates` unchanged."""
    mark, entries = templates.mark(), {parsed.entry.path: parsed for parsed in unit}
    needed = reachable(
        (ref.path for ref in previous),
        lambda path: (ref.read_from for ref in _inputs(entries[path]) if ref.read_from in entries),
    )
    pending = {path: parsed for path, parsed in entries.items() if path in needed}
    while missing := [ref for ref in previous if ref not in templates.ports]:
        if found := [ref for ref in missing if _is_known(templates, ref._replace(view=None, loop=None), pending)]:
            for ref in found:
                with located(entries[ref.path].entry.place):
                    add_previous(templates, ref, current_template(templates, ref))
        elif not (
            _infer_ready(templates, pending, add)
            or _estimate_one(templates, pending)
            or _infer_partly(templates, pending)
        ):
            place = entries[missing[0].path].entry.place
            raise Error(f"{place}: its shape depends only on itself one step earlier. Give it 'n_out' or 'out_type'.")
    _infer_ready(templates, pending, add)  # which replaces the estimates that are left
    result = {ref: current_template(templates, ref) for ref in previous}
    templates.undo(mark)
    return result


def current_template(templates: ShapeInference, previous: Ref) -> Data:
    """The template of the layer that a `prev:` reads."""
    return with_batch(templates.data(templates.port(Ref(previous.path, previous.part))))


def add_previous(templates: ShapeInference, ref: Ref, template: Data) -> None:
    name = f"prev:{template.name}"
    templates.nodes.append(Node(name, repr(name), Previous(), renamed(template, name), loop=ref.loop))
    templates.ports[ref] = Port(len(templates.nodes) - 1)


def _inputs(parsed: ParsedEntry) -> list[Ref]:
    """What an entry's template depends on."""
    return parsed.outer_refs if parsed.unit else [*parsed.same_step_refs, *filter(None, [parsed.target])]


def _is_known(templates: ShapeInference, ref: Ref, pending: Mapping[str, ParsedEntry]) -> bool:
    if ref.part is not None and ref.view is None and ref.path in pending:  # an estimate has no sub-layers
        return Ref(ref.path, ref.part) in templates.ports
    return templates.has(ref)


def _infer_ready(templates: ShapeInference, pending: dict[str, ParsedEntry], add: AddEntry) -> bool:
    """Infers the entries whose inputs are all known. Returns whether there were any."""
    count = len(pending)
    for path, parsed in list(pending.items()):
        if all(_is_known(templates, ref, pending) for ref in _inputs(parsed)):
            add(pending.pop(path))
    return len(pending) < count


def _estimate_one(templates: ShapeInference, pending: Mapping[str, ParsedEntry]) -> bool:
    unknown = (parsed for path, parsed in pending.items() if Ref(path) not in templates.ports)
    estimates = [(*found, parsed.entry) for parsed in unknown if (found := _estimate(templates, parsed, pending))]
    if estimates:
        _, template, entry = min(estimates, key=lambda estimate: estimate[0])
        templates.nodes.append(Node(entry.path, entry.place, None, renamed(template, entry.path), loop=entry.loop_path))
        templates.ports[Ref(entry.path)] = Port(len(templates.nodes) - 1)
    return bool(estimates)


def _infer_partly(templates: ShapeInference, pending: dict[str, ParsedEntry]) -> bool:
    """The last resort, for a cycle through a cell's sub-layer: infers the cell from the sources that are known."""
    for path, parsed in pending.items():
        part = replace(parsed, sources=tuple(ref for ref in parsed.sources if _is_known(templates, ref, pending)))
        if parsed.layer.recurrent_direction():  # its option `state` may name its own `prev:`
            part = replace(
                part, refs={name: ref for name, ref in part.refs.items() if _is_known(templates, ref, pending)}
            )
        is_ready = part.sources and all(_is_known(templates, ref, pending) for ref in _inputs(part))
        if is_ready and parsed.layer.takes == "joined":
            with located(parsed.entry.place):
                templates.add(part)
            del pending[path]
            return True
    return False


def _estimate(
    templates: ShapeInference, parsed: ParsedEntry, pending: Mapping[str, ParsedEntry]
) -> tuple[_Basis, Data] | None:
    layer, path, declared = parsed.layer, parsed.entry.path, _out_type(parsed)
    if declared.shape is not None and None not in declared.shape:
        whole = declared.applied_to(Data(path, [batch_dim]), lambda n, role: owned_dim(n, path, role))
        return _Basis.WHOLE_SHAPE, whole
    if parsed.unit:
        return None
    unknown = [ref for ref in _inputs(parsed) if not _is_known(templates, ref, pending)]
    known = [templates.data(templates.port(ref)) for ref in parsed.sources if ref not in unknown]
    sized = _with_declared_size(templates, parsed, Data(path, [batch_dim]))
    if layer.picks_class():
        if sized is None and known and known[0].feature_dim is not None and parsed.sources[0] not in unknown:
            sized = Data(path, [batch_dim], sparse_dim=known[0].feature_dim)
        return sized and (_Basis.WHOLE_SHAPE, sized)
    if known and layer.broadcast_type(known[0]) is not None:
        others = (pending[ref.path] for ref in unknown if ref.path in pending and ref.part is None)
        known += filter(None, (_with_declared_size(templates, other, Data(path, [batch_dim])) for other in others))
        x = _widest(known)
        dtype = declared.dtype or layer.broadcast_type(x) or x.dtype
        x = x if dtype == x.dtype else x.with_type(dtype)
        waits = any(ref.path == path for ref in unknown) and any(ref.view != "previous" for ref in unknown)
        return _Basis.ACCUMULATED if waits else _Basis.BROADCAST, _with_declared_size(templates, parsed, x) or x
    lacks_only_state = all(ref.view == "previous" and ref in parsed.sources for ref in unknown)
    if sized and known and lacks_only_state and layer.takes == "joined":
        x = _widest(known).with_type("float32")
        return _Basis.SIZE_AND_SOURCES, _with_declared_size(templates, parsed, x) or sized
    return (_Basis.SIZE, sized) if sized else (_Basis.SOURCE, known[0]) if known else None


def _out_type(parsed: ParsedEntry) -> OutType:
    return parsed.common.out_type if isinstance(parsed.common.out_type, OutType) else OutType()


def _widest(templates: Sequence[Data]) -> Data:
    return max(map(with_batch, templates), key=lambda x: (len(x.dims), math.prod(filter(None, x.shape))))


def _with_declared_size(templates: ShapeInference, parsed: ParsedEntry, x: Data) -> Data | None:
    """`x` with the features or classes that the entry's options or its target give, if they give any."""
    common, declared, path = parsed.common, _out_type(parsed), parsed.entry.path
    size = common.n_out or declared.dim or (common.out_dim and common.out_dim.dimension)
    if not size and parsed.target and templates.has(parsed.target):
        size = templates.data(templates.port(parsed.target)).dim
    if not size:
        return None
    if x.dim == size and not declared.sparse and parsed.layer.broadcast_type(x):
        return x
    dim = common.out_dim if common.out_dim and common.out_dim.dimension == size else owned_dim(size, path, "feature")
    others = without(x.dims, x.feature_dim)
    if declared.sparse or parsed.layer.picks_class():
        return Data(path, others, sparse_dim=dim)
    return Data(path, [*others, dim], declared.dtype or x.dtype, feature_dim=dim)
