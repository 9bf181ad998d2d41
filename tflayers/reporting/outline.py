"""A network as a tree of modules with its repeats folded, and the rows of that tree which a table shows."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tflayers.compiler.plan import Plan
from tflayers.errors import Error, closest, show
from tflayers.reporting.layer_graph import count_layers, layer_graph, params_by_layer
from tflayers.reporting.repeats import RepeatFinder

MOST_ROWS = 60
"""A network of at most so many layers is never folded. A larger one is opened as far as fits in so many rows."""

_DEEPEST = 20  # modules within modules; the tree is walked by recursion


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """One layer, a module of several, or a repeat, whose children are its copies."""

    name: str
    layers: Sequence[str]
    children: Sequence[LayerGroup] = ()
    is_repeat: bool = False

    @property
    def contents(self) -> Sequence[LayerGroup]:
        """What opening the group shows. For a repeat, that is the inside of its first copy."""
        return self.children[0].children if self.is_repeat else self.children


class Row(NamedTuple):
    group: LayerGroup
    inner: Sequence[Row] = ()
    first_copy_only: bool = False  # whether `inner` shows one copy of a repeat in place of all


class Outline:
    """Modules follow from the layers' names: see `scopes_of`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.is_small = plan, count_layers(plan) <= MOST_ROWS
        self._layers, self.edges = layer_graph(plan)
        self._params = params_by_layer(plan)
        self.position = {layer: index for index, layer in enumerate(self._layers)}  # sub-outputs have none

    @cached_property
    def top(self) -> list[LayerGroup]:
        """The outermost groups, in the order in which they run."""
        if self.is_small:
            return [LayerGroup(layer, [layer]) for layer in self._layers]
        return self._groups(list(self.plan.layers), 0)

    def rows(self, expand: Collection[str] = (), *, unfolded: bool = False) -> list[Row]:
        """`expand` names modules or layers, of which every layer gets a row."""
        wanted = {layer for name in expand for layer in self._layers_named(name)}
        if unfolded or self.is_small:
            return [Row(LayerGroup(layer, [layer])) for layer in self.plan.layers]
        opened = self._opened_by_default()

        def row(group: LayerGroup) -> Row:
            is_named = any(name.startswith(group.name) for name in expand)
            if not wanted.isdisjoint(group.layers) and (group.is_repeat or self.can_open(group) or is_named):
                return Row(group, list(map(row, group.children)))
            return Row(group, list(map(row, group.contents)), group.is_repeat) if group in opened else Row(group)

        return list(map(row, self.top))

    def can_open(self, group: LayerGroup) -> bool:
        """A module that is one layer with its variables, as `rf.Linear` is, says all in one row."""
        count = len(self._operations(group.children[0] if group.is_repeat else group))
        return count > 1 or (count == 0 and any(inner.children for inner in group.contents))

    def output(self, group: LayerGroup) -> str:
        """The layer that stands for the group: its last one, or the loop or subnetwork that holds the others."""
        layers = self._operations(group) or group.layers
        return max(layers, key=lambda one: (one not in self._updates, -one.count("/"), self.position.get(one, -1)))

    def dims(self, group: LayerGroup) -> str:
        """Those of its output. Empty for a module that has nothing but variables."""
        return "" if group.children and not self._operations(group) else str(self.plan.layers[self.output(group)])

    def kind(self, group: LayerGroup) -> str:
        """A layer's class, a module's size, or how often a repeat occurs."""
        output = self.output(group)
        layer_class = self.plan.classes.get(output, "input")
        if group.is_repeat:
            count = f"{len(group.children):,} times"
        elif self.can_open(group):
            count = f"{sum(layer in self.position for layer in group.layers):,} layers"
        else:
            return layer_class
        is_container = output == group.name and any(one.startswith(f"{output}/") for one in self._operations(group))
        return f"{layer_class}, {count}" if is_container or not self.can_open(group) else count

    def params(self, group: LayerGroup) -> dict[str, tuple[int, ...]]:
        return {name: self.plan.params[name] for layer in group.layers for name in self._params.get(layer, ())}

    def num_params(self, group: LayerGroup) -> int:
        return sum(map(math.prod, self.params(group).values()))

    def counterparts(self, repeat: LayerGroup) -> dict[str, str]:
        """From each layer of a repeat to the layer that has its place in the first copy."""
        first, *others = (self._repeats.compared(copy.layers) for copy in repeat.children)
        return {layer: twin for copy in others for layer, twin in zip(copy, first, strict=True)}

    def _operations(self, group: LayerGroup) -> list[str]:
        """Its layers without variables and sub-outputs."""
        return [one for one in group.layers if one in self.position and self.plan.classes.get(one) != "variable"]

    @cached_property
    def _updates(self) -> set[str]:
        """The layers that only serve to update a parameter, such as batch norm's statistics. They run last."""
        readers = defaultdict(set)
        for source, reader, _ in self.edges:
            readers[source].add(reader)
        updates: set[str] = set()
        for layer in reversed(self._layers):
            if self.plan.classes.get(layer) == "assign" or (readers[layer] and readers[layer] <= updates):
                updates.add(layer)
        return updates

    @cached_property
    def _repeats(self) -> RepeatFinder:
        return RepeatFinder(self.plan, self._layers, self.edges)

    @cached_property
    def _scopes(self) -> Mapping[str, Sequence[str]]:
        """For each layer, the names of the modules around it, outermost first, and then its own name."""
        scopes = {layer: scopes_of(layer) for layer in self.plan.layers}
        # The frontend keeps variables outside of loops. Those of a module that runs in a loop are shown with it.
        for source, reader, _ in reversed(self.edges):
            loop, _, inner_name = reader.rpartition("/")
            module = source.rpartition(".")[0]
            if self.plan.classes.get(source) == "variable" and loop and inner_name.startswith(f"{module}."):
                scopes[source] = scopes_of(f"{loop}/{source}")
        return scopes

    def _groups(self, layers: Sequence[str], depth: int) -> list[LayerGroup]:
        """The groups within the module that holds `layers`, and that lies inside `depth - 1` others."""
        groups, members = [], defaultdict(list)
        for layer in layers:
            if len(scopes := self._scopes[layer]) > depth:
                members[scopes[depth]].append(layer)
            else:  # it has the module's own name
                groups.append(LayerGroup(layer, [layer]))
        for name, own in members.items():
            inner = self._groups(own, depth + 1) if len(own) > 1 else [LayerGroup(own[0], own)]
            groups.append(inner[0] if len(inner) == 1 and not inner[0].is_repeat else _joined(name, inner))
        return self._folded(sorted(groups, key=lambda group: self.position.get(self.output(group), math.inf)))

    def _folded(self, groups: Sequence[LayerGroup]) -> list[LayerGroup]:
        folded, start = [], 0
        for period, count in self._repeats.runs([one.name for one in groups], [one.layers for one in groups]):
            run = groups[start : start + period * count]
            start += len(run)
            if period > 1:
                pieces = (run[index : index + period] for index in range(0, len(run), period))
                copies = [_joined(_range_name(piece, period), self._folded(piece)) for piece in pieces]
            else:
                copies = list(run)
            folded.append(_joined(_range_name(run, period), copies, is_repeat=True) if count > 1 else run[0])
        return folded

    def _opened_by_default(self) -> set[LayerGroup]:
        """The largest groups are opened first, and those of one size together."""
        opened: set[LayerGroup] = set()
        closed, room = list(filter(self.can_open, self.top)), MOST_ROWS - len(self.top)
        while closed:
            size = max(len(group.layers) for group in closed)
            largest = [group for group in closed if len(group.layers) == size]
            closed = [group for group in closed if len(group.layers) < size]
            inner = [one for group in largest for one in group.contents]
            if len(inner) > room:
                break
            opened.update(largest)
            closed += filter(self.can_open, inner)
            room -= len(inner)
        return opened

    def _layers_named(self, name: str) -> list[str]:
        start = re.compile(re.escape(name) + "($|[./_])")
        found = [layer for layer, scopes in self._scopes.items() if start.match(layer) or start.match(scopes[-1])]
        groups = list(self.top)
        for group in groups:  # which grows meanwhile; a repeat has a name that none of its layers starts with
            groups += group.children
            found += group.layers if group.name == name else ()
        if not found:
            near = closest(name, {scope: None for scopes in self._scopes.values() for scope in scopes})
            advice = f"Did you mean {near!r}?" if near else "Take a name from the table's first column."
            raise Error(f"--expand: there is no module or layer {show(name)}. {advice}")
        return found


def scopes_of(layer: str) -> list[str]:
    """The modules that a layer's name puts it in, outermost first, and then the name itself.

    A loop or subnetwork ends at a slash, and a module at a dot: `encoder.layers.3.linear` lies in `encoder` and in
    `encoder.layers.3`. In a name without dots, a block ends after a number: `block_03_ff` lies in `block_03`.
    """
    scopes, start = [], 0
    for part in layer.split("/"):
        ends = re.finditer(r"(?<=.)\.(?!\d)" if "." in part else r"(?<=\d)_", part)
        scopes += [layer[: start + end] for end in (*(match.start() for match in ends), len(part))]
        start += len(part) + 1
    return [*scopes[:-1][:_DEEPEST], layer]


def flattened(rows: Sequence[Row], depth: int = 0) -> Iterator[tuple[int, Row]]:
    """Each row with its depth, before the rows inside it."""
    for row in rows:
        yield depth, row
        yield from flattened(row.inner, depth + 1)


def _joined(name: str, children: Sequence[LayerGroup], *, is_repeat: bool = False) -> LayerGroup:
    return LayerGroup(name, [layer for child in children for layer in child.layers], children, is_repeat)


def _range_name(groups: Sequence[LayerGroup], period: int) -> str:
    """As in "encoder.layers.0 to 11" or "lstm_1 to pool_6"."""
    first, last = groups[0].name, groups[-1].name
    stem = first.rstrip("0123456789")
    only_numbers_differ = period == 1 and stem == last.rstrip("0123456789") and stem not in (first, last)
    return f"{first} to {last.removeprefix(stem) if only_numbers_differ else last}"
