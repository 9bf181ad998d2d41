"""Looks at each layer by itself, to find the errors behind the first one that stops the compiler."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping

from tflayers.compiler.extern_data import read_extern_data
from tflayers.compiler.layer_table import LayerEntry, LayerTable
from tflayers.compiler.parsing import parse_entry
from tflayers.compiler.plan import Plan
from tflayers.errors import Error, listing
from tflayers.layers.alignment import NEEDS_RASR, FastBaumWelchLayer
from tflayers.layers.unsupported import UnrunnableLoss

_MAX_ERRORS = 300  # finding a suggestion takes time in proportion to the network
_SHOWN_LAYERS = 3
_OF_ANY_CLASS = ("loss", "loss_opts", "target")


def has_unrunnable(plan: Plan) -> bool:
    return any(_needs_rasr(node.layer) for node in plan.nodes) or any(
        isinstance(objective.loss, UnrunnableLoss) for objective in plan.objectives
    )


def _needs_rasr(layer: object) -> bool:
    return isinstance(layer, FastBaumWelchLayer) and layer.align_target == "sprint"


def extern_data_errors(extern_data: object) -> Iterator[Error]:
    for key, entry in extern_data.items() if isinstance(extern_data, Mapping) else ():
        try:
            read_extern_data({key: entry})
        except Error as error:
            yield error


def layer_errors(network: object, extern_data: object, target: str, first: Error | None = None) -> list[Error]:
    """Layers with the same error share one. `first` is the error that stopped the compiler, which may be among them."""
    from_compiler = {str(part): part for part in first.parts} if first else {}
    try:
        table = LayerTable(network, [*extern_data] if isinstance(extern_data, Mapping) else _AnyKey())
    except Error as refusal:
        return [*from_compiler.values(), refusal]
    written = list(table.entries.values())  # parsing may add "extra:" versions
    found = ((entry, error) for entry in written for error in _errors(table, copy.copy(entry), target))
    groups: dict[str, tuple[Error, list[LayerEntry]]] = {}
    for entry, error in itertools.islice(found, _MAX_ERRORS):
        groups.setdefault(str(error), (error, []))[1].append(entry)
        from_compiler.pop(str(copy.copy(error).at(entry.place)), None)
    return [*from_compiler.values(), *(error.at(_place(entries)) for error, entries in groups.values())]


class _AnyKey(list[str]):
    """The data keys of a config whose `extern_data` is a problem of its own."""

    def __contains__(self, key: object) -> bool:
        return True


def _place(entries: list[LayerEntry]) -> str:
    if len(entries) == 1:
        return entries[0].place
    rest = f" and {len(entries) - _SHOWN_LAYERS} more" if len(entries) > _SHOWN_LAYERS else ""
    return f"layers {listing(entry.path for entry in entries[:_SHOWN_LAYERS])}{rest}"


def _errors(table: LayerTable, entry: LayerEntry, target: str) -> Iterator[Error]:
    """Parses the entry again and again, each time without the options that were wrong. It changes `entry`."""
    removed: set[str | None] = set()
    while True:
        try:
            parsed = parse_entry(table, entry, target, False)
            break
        except Error as error:
            new = [part for part in error.parts if part.option not in removed]
        yield from new
        if not isinstance(entry.spec, Mapping) or entry.shown_as is not None:
            return
        if not (wrong := {part.option for part in new} & entry.spec.keys()):
            return
        removed |= wrong
        if "class" in wrong:
            entry.spec = {"class": "constant"} | {key: entry.spec[key] for key in _OF_ANY_CLASS if key in entry.spec}
        else:
            entry.spec = {name: value for name, value in entry.spec.items() if name not in wrong}
    if _needs_rasr(parsed.layer):
        yield Error(NEEDS_RASR)
    if isinstance(parsed.loss, UnrunnableLoss):
        yield Error(parsed.loss.reason)
