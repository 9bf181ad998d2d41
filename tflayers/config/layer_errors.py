"""Looks at each layer by itself, to find the mistakes behind the first one that stops the compiler."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping

from tflayers.compiler.extern_data import read_extern_data
from tflayers.compiler.layer_table import LayerEntry, LayerTable
from tflayers.compiler.parsing import parse_entry
from tflayers.compiler.plan import Plan
from tflayers.errors import Error, listing
from tflayers.layers.unsupported import FastBaumWelchLayer, Unrunnable, UnrunnableLoss

_MAX_MISTAKES = 300  # finding a suggestion takes time in proportion to the network
_SHOWN_LAYERS = 3
_OF_ANY_CLASS = ("loss", "loss_opts", "target")


def has_unrunnable(plan: Plan) -> bool:
    return any(isinstance(node.layer, Unrunnable | FastBaumWelchLayer) for node in plan.nodes) or any(
        isinstance(objective.loss, UnrunnableLoss) for objective in plan.objectives
    )


def extern_data_errors(extern_data: object) -> Iterator[str]:
    for key, entry in extern_data.items() if isinstance(extern_data, Mapping) else ():
        try:
            read_extern_data({key: entry})
        except Error as error:
            yield str(error)


def layer_errors(network: object, extern_data: object, target: str, first: str | None = None) -> list[str]:
    """One line for each kind of mistake. `first` is the compiler's message, which may be among them."""
    try:
        table = LayerTable(network, [*extern_data] if isinstance(extern_data, Mapping) else _AnyKey())
    except Error as error:
        return list(dict.fromkeys([first or str(error), str(error)]))
    entries_by_text: dict[str, list[LayerEntry]] = {}
    count = 0
    for entry in table.entries.values():
        for text in _mistakes(table, copy.copy(entry), target) if count < _MAX_MISTAKES else ():
            entries_by_text.setdefault(text, []).append(entry)
            count += 1
    is_found = any(f"{one.place}: {text}" == first for text, entries in entries_by_text.items() for one in entries)
    lines = [f"{_place(entries)}: {text}" for text, entries in entries_by_text.items()]
    return lines if first is None or is_found else [first, *lines]


class _AnyKey(list[str]):
    """The data keys of a config whose `extern_data` is a problem of its own."""

    def __contains__(self, key: object) -> bool:
        return True


def _place(entries: list[LayerEntry]) -> str:
    if len(entries) == 1:
        return entries[0].place
    rest = f" and {len(entries) - _SHOWN_LAYERS} more" if len(entries) > _SHOWN_LAYERS else ""
    return f"layers {listing(entry.path for entry in entries[:_SHOWN_LAYERS])}{rest}"


def _mistakes(table: LayerTable, entry: LayerEntry, target: str) -> Iterator[str]:
    """Parses the entry again and again, each time without the option that was wrong. It changes `entry`."""
    removed: set[str] = set()
    while True:
        try:
            parsed = parse_entry(table, entry, target, False)
            break
        except Error as error:
            text = str(error)
        named = [name for name in re.findall(r"option '([^']*)'", text) if name != "class"]
        if named and named[0] in removed:
            return
        yield text
        if not isinstance(entry.spec, Mapping) or entry.shown_as is not None:
            return
        if named and named[0] in entry.spec:
            removed.add(named[0])
            entry.spec = {name: value for name, value in entry.spec.items() if name != named[0]}
        elif re.match(r"(unknown|the) class ", text) and entry.get("class") != "constant":
            entry.spec = {"class": "constant"} | {key: entry.spec[key] for key in _OF_ANY_CLASS if key in entry.spec}
        else:
            return
    if isinstance(parsed.layer, FastBaumWelchLayer):
        yield "the class 'fast_bw' needs the external RASR program, and is not supported. Use the loss 'ctc'."
    if isinstance(parsed.loss, UnrunnableLoss):
        yield parsed.loss.reason
    if parsed.unrunnable:
        yield f"{parsed.unrunnable} is not supported, so the layer cannot run."
