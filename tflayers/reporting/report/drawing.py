"""A network or a module as inline SVG: a box for each layer or module in it, with its class, dims and parameters."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tflayers.reporting.layer_graph import Edge
from tflayers.reporting.outline import LayerGroup, Outline
from tflayers.reporting.report.layout import Layout, lay_out
from tflayers.reporting.report.markup import Markup, shortened, tag

_HEAD, _LINE, _GAP, _MARGIN, _PADDING = 41, 13, 36, 12, 9
_LANE, _WIDEST_GUTTER = 7, 120
_NAME_WIDTH, _NOTE_WIDTH = 7.3, 6.4  # of a character in the boxes' fixed-width fonts
_NARROWEST, _WIDEST = 170, 420
_ROOM = 1160  # the page's width
_SMALLEST_SCALE = 0.75  # on a narrow screen; a drawing that is still too wide scrolls


def draw_network(
    outline: Outline, groups: Sequence[LayerGroup], search_edges: Iterable[Edge], links: Mapping[LayerGroup, str]
) -> Markup:
    """Also draws the layers from outside `groups` that they read. `links` has the id to which a group's box leads."""
    # A box goes by the name of its output layer.
    inside = {output: group for group in groups if (output := outline.output(group)) in outline.position}
    box_of = {layer: output for output, group in inside.items() for layer in group.layers}
    read = (edge.source for edge in outline.edges if edge.reader in box_of)
    outside = {layer: LayerGroup(layer, [layer]) for layer in read if layer not in box_of}
    boxes = outside | {output: inside[output] for output in sorted(inside, key=outline.position.__getitem__)}
    order = {key: index for index, key in enumerate(boxes)}
    edges = [
        Edge(source, reader, is_back or order[source] > order[reader])
        for source, reader, is_back in _between(boxes, box_of, outline.edges)
    ]
    layout = lay_out(list(boxes), edges, _between(boxes, box_of, search_edges))
    grid = _Grid(layout, {key: _labels(outline, group) for key, group in boxes.items()})

    read_as_prev = {box_of.get(edge.source, edge.source) for edge in outline.edges if edge.is_back}
    wires: dict[tuple[str, bool], list[Edge]] = defaultdict(list)
    for edge in layout.edges:
        wires[edge.source, edge.is_back].append(edge)
    parts, sources = [], defaultdict(list)
    for (source, is_back), edges in wires.items():
        is_prev = is_back and source in read_as_prev  # else two modules just call each other in turns
        name = "prev:" * is_prev + boxes[source].name
        parts.append(tag("path", tag("title", name), d=grid.wire(edges), class_="back" if is_prev else "wire"))
        for edge in edges:
            sources[edge.reader].append(name)
    parts.append(tag("path", d="".join(map(grid.arrowhead, sources)), class_="heads"))
    looped = {node.path for node in outline.plan.nodes if node.loop is not None} & outline.plan.classes.keys()
    for key, (row, column) in layout.cells.items():
        group = boxes[key]
        style = _style(outline, group) + ("" if looped.isdisjoint(group.layers) else " looped")
        style = "input" if key in outside else style
        content = _box(outline, group, grid.width, grid.height(row), grid.dims[key], sources.get(key, []))
        box = tag("g", content, transform=f"translate({grid.lefts[column]} {grid.tops[row]})", class_=style)
        parts.append(tag("a", box, href=f"#{links[group]}") if group in links else box)
    width, height = grid.lefts[-1] + grid.width + _MARGIN, grid.tops[-1]
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return tag("svg", parts, aria_label="network", **size, style=f"min-width: {width * _SMALLEST_SCALE:.0f}px")


def _between(boxes: Mapping[str, LayerGroup], box_of: Mapping[str, str], edges: Iterable[Edge]) -> list[Edge]:
    """The edges between layers as edges between their boxes."""
    found: dict[Edge, None] = {}
    for edge in edges:
        source, reader = box_of.get(edge.source, edge.source), box_of.get(edge.reader)
        if reader and source in boxes and (source != reader or not boxes[reader].children):
            found[Edge(source, reader, edge.is_back)] = None
    return list(found)


class _Labels(NamedTuple):
    name: str
    kind: str
    num_params: str
    dims: str

    @property
    def width(self) -> float:
        longest_note = max(len(self.kind) + 1 + len(self.num_params), len(self.dims))
        return max(len(self.name) * _NAME_WIDTH, longest_note * _NOTE_WIDTH)


def _labels(outline: Outline, group: LayerGroup) -> _Labels:
    kind = ", ".join([outline.kind(group), *(f"loss {name}" for name in _losses(outline, group))])
    count = f"{outline.num_params(group):,}" if outline.params(group) else ""
    return _Labels(group.name, kind, count, outline.dims(group))


def _losses(outline: Outline, group: LayerGroup) -> list[str]:
    return list({one.loss.class_name: None for one in outline.plan.objectives if one.path in group.layers})


def _style(outline: Outline, group: LayerGroup) -> str:
    if _losses(outline, group):
        return "loss"
    return "weights" if outline.params(group) else "plain" if outline.output(group) in outline.plan.classes else "input"


def _box(
    outline: Outline, group: LayerGroup, width: int, height: int, dims: list[str], sources: list[str]
) -> list[Markup]:
    room, (name, what, count, all_dims) = width - 2 * _PADDING, _labels(outline, group)
    tip = [f"{name}: {what}", all_dims]
    if not (group.is_repeat or outline.can_open(group)):
        tip += [f"{param} {shape}" for param, shape in outline.params(group).items()]
    if sources:
        tip.append(f"from {shortened(', '.join(sources), 400)}")
    what = shortened(what, max(int(room / _NOTE_WIDTH) - len(count) - 1, 4))
    shifts = (6, 3, 0) if group.is_repeat else (0,)  # a repeat looks like a pile of boxes
    return [
        tag("title", "\n".join(tip)),
        *(tag("rect", x=shift, y=shift, width=width, height=height, rx=6) for shift in shifts),
        tag("text", shortened(name, int(room / _NAME_WIDTH)), x=_PADDING, y=17, class_="name"),
        tag("text", what, x=_PADDING, y=31, class_="note"),
        *([tag("text", count, x=width - _PADDING, y=31, class_="note", text_anchor="end")] if count else []),
        *(tag("text", line, x=_PADDING, y=45 + _LINE * n) for n, line in enumerate(dims)),
    ]


class _Grid:
    """Turns cells and lanes into coordinates."""

    def __init__(self, layout: Layout, labels: Mapping[str, _Labels]) -> None:
        self._layout, counts = layout, layout.lane_counts()
        self._pitches = [min(_LANE, _WIDEST_GUTTER / max(count, 1)) for count in counts]
        gutters = [16 + math.ceil(count * pitch) for count, pitch in zip(counts, self._pitches, strict=True)]
        texts = (one.width for one in labels.values())
        widest = min(_WIDEST, (_ROOM - sum(gutters) - _MARGIN) // len(counts))
        self.width = max(_NARROWEST, min(math.ceil(max(texts, default=0)) + 2 * _PADDING + 2, widest))
        self.lefts = [left + self.width * column for column, left in enumerate(itertools.accumulate(gutters))]
        letters = int((self.width - 2 * _PADDING) / _NOTE_WIDTH)
        self.dims = {key: textwrap.wrap(one.dims, letters, break_on_hyphens=False) for key, one in labels.items()}
        lines: dict[int, int] = defaultdict(int)
        for name, (row, _) in layout.cells.items():
            lines[row] = max(lines[row], len(self.dims[name]))
        heights = (_HEAD + _LINE * lines[row] + _GAP for row in range(len(lines)))
        self.tops = list(itertools.accumulate(heights, initial=_GAP))

    def height(self, row: int) -> int:
        return self.tops[row + 1] - self.tops[row] - _GAP

    def _entry(self, layer: str) -> tuple[int, int]:
        row, column = self._layout.cells[layer]
        return self.lefts[column] + self.width // 2, self.tops[row]

    def arrowhead(self, reader: str) -> str:
        return "M{} {}l-4 -7h8z".format(*self._entry(reader))

    def wire(self, edges: list[Edge]) -> str:
        """All edges of one kind that leave a layer. They cross columns only between rows, so never a box."""
        source, _, is_back = edges[0]
        row, column = self._layout.cells[source]
        x, y, parts = self._entry(source)[0], self.tops[row + 1] - _GAP, []
        side = round(self.lefts[column] - 9 - self._layout.lanes.get((source, is_back), 0) * self._pitches[column], 1)
        start, leaving = (self.lefts[column] + 14, y + 5) if is_back else (self.lefts[column] + 26, y + 9)
        ends: dict[int, list[int]] = defaultdict(list)  # by direction along the lane
        for to_x, to_y in (self._entry(edge.reader) for edge in edges):
            if to_y == y + _GAP:
                parts.append(f"M{x} {y}C{x} {y + 20} {to_x} {y + 10} {to_x} {to_y - 6}")
                continue
            level, bend, way = to_y - 15 - 4 * is_back, 6 if to_y > y else -6, 6 if to_x > side else -6
            ends[bend].append(level - bend)
            parts.append(f"M{side} {level - bend}q0 {bend} {way} {bend}H{to_x - way}q{way} 0 {way} 6V{to_y - 6}")
        for bend, levels in ends.items():
            end = max(levels) if bend > 0 else min(levels)
            parts.append(f"M{start} {y}V{leaving - 5}q0 5 -5 5H{side + 6}q-6 0 -6 {bend}V{end}")
        return "".join(parts)
