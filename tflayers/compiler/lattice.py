"""Finds the layers of a loop that form a transducer's lattice of all frames and all labels.

A `masked_computation` with `masked_from` gives one value for each label. A layer that reads it without an `unmask` gets
all those values at every step. Such layers are laid out after the loop, where they also see all of its steps.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tflayers.compiler.layer_table import LayerEntry
from tflayers.compiler.pipeline import Pipeline
from tflayers.compiler.traversal import reachable
from tflayers.layers.masked_computation import UnmaskLayer


def lattice_layers(passes: Pipeline, roots: Sequence[str]) -> set[str]:
    """Their paths. Each lies right in the unit of its loop."""
    entries = passes.table.entries
    if not (starts := [path for path, entry in entries.items() if starts_lattice(entry)]):
        return set()
    readers: dict[str, set[str]] = {}
    stepwise: set[str] = set()  # the layers that are of no use without their steps
    for path in passes.needed(roots):
        if (reader := _in_unit(entries[path])) is None:
            continue
        parsed = passes.parsed[path]
        if isinstance(parsed.layer, UnmaskLayer) or parsed.layer.is_choice:
            stepwise.add(reader.path)
        # In a lattice, `masked_from` replaces the layer's source and its mask.
        is_unused = reader.path in starts and reader in (parsed.entry, parsed.entry.shown_as)
        for ref in () if is_unused else [*parsed.sources, *parsed.refs.values(), *parsed.loss_refs.values()]:
            read = _in_unit(entries[ref.path]) if ref.path in entries else None
            if ref.view == "previous" and read is not None:
                stepwise |= {read.path, reader.path}
            elif read is not None and read is not reader:
                readers.setdefault(read.path, set()).add(reader.path)
                stepwise |= {reader.path}.intersection(starts)
    found: list[Collection[str]] = [
        reachable([path], lambda path: readers.get(path, ())) for path in starts if path in passes.parsed
    ]
    return {path for paths in found if stepwise.isdisjoint(paths) for path in paths}


def starts_lattice(entry: LayerEntry) -> bool:
    if entry.masked_unit is None or not entry.get("masked_from") or _in_unit(entry) is not entry:
        return False
    return entry.parent is not None and entry.parent.get("optimize_move_layers_out") is not False


def _in_unit(entry: LayerEntry) -> LayerEntry | None:
    """The entry, or the one around it, that lies right in the unit of an outermost loop."""
    inside = [one for one in entry.family if one.scope.loop is not None]
    return inside[-1] if inside and inside[-1].parent is inside[-1].scope.loop else None
