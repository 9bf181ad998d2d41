"""A plan as inline SVG: a box for each layer, with its class, dims and parameters."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping

from tflayers.compiler.plan import Plan
from tflayers.reporting.report.layout import Edge, Layout, lay_out, params_by_layer
from tflayers.reporting.report.markup import Markup, shortened, tag

_HEAD, _LINE, _GAP, _MARGIN, _PADDING = 41, 13, 36, 12, 9
_LANE, _WIDEST_GUTTER = 7, 120
_NAME_WIDTH, _NOTE_WIDTH = 7.3, 6.4  # of a character in the boxes' fixed-width fonts
_NARROWEST, _WIDEST = 170, 420
_ROOM = 1160  # the page's width
KINDS = {"input": "input", "weights": "has parameters", "loss": "has a loss", "plain": "other"}


def draw_network(plan: Plan, search_plan: Plan) -> Markup:
    layout = lay_out(plan, search_plan)
    grid = _Grid(plan, layout)
    wires: dict[tuple[str, bool], list[Edge]] = defaultdict(list)
    sources = defaultdict(list)
    for edge in layout.edges:
        wires[edge.source, edge.is_back].append(edge)
        sources[edge.reader].append("prev:" * edge.is_back + edge.source)
    parts = [
        tag("path", tag("title", "prev:" * is_back + source), d=grid.wire(edges), class_="back" if is_back else "wire")
        for (source, is_back), edges in wires.items()
    ]
    parts.append(tag("path", d="".join(map(grid.arrowhead, sources)), class_="heads"))
    parts += _boxes(plan, layout, grid, sources)
    width, height = grid.lefts[-1] + grid.width + _MARGIN, grid.tops[-1]
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return tag("svg", parts, role="img", aria_label="network", **size)


def _boxes(plan: Plan, layout: Layout, grid: _Grid, sources: Mapping[str, list[str]]) -> list[Markup]:
    parameters, losses = params_by_layer(plan), {one.path: one.loss.class_name for one in plan.objectives}
    looped = {node.path for node in plan.nodes if node.loop is not None and node.path in plan.classes}
    room, boxes = grid.width - 2 * _PADDING, []
    for layer, (row, column) in layout.cells.items():
        shapes = {name: plan.params[name] for name in parameters.get(layer, [])}
        kind = "loss" if layer in losses else "weights" if shapes else "plain" if layer in plan.classes else "input"
        what = plan.classes.get(layer, "input") + (f", loss {losses[layer]}" if layer in losses else "")
        count = f"{sum(map(math.prod, shapes.values())):,}" if shapes else ""
        tip = [f"{layer}: {what}", str(plan.layers[layer]), *(f"{name} {shape}" for name, shape in shapes.items())]
        if layer in sources:
            tip.append(f"from {shortened(', '.join(sources[layer]), 400)}")
        what = shortened(what, max(int(room / _NOTE_WIDTH) - len(count) - 1, 4))
        parts = [
            tag("title", "\n".join(tip)),
            tag("rect", width=grid.width, height=grid.tops[row + 1] - grid.tops[row] - _GAP, rx=6),
            tag("text", shortened(layer, int(room / _NAME_WIDTH)), x=_PADDING, y=17, class_="name"),
            tag("text", what, x=_PADDING, y=31, class_="note"),
            *([tag("text", count, x=grid.width - _PADDING, y=31, class_="note", text_anchor="end")] if count else []),
            *(tag("text", line, x=_PADDING, y=45 + _LINE * n) for n, line in enumerate(grid.dims[layer])),
        ]
        place = f"translate({grid.lefts[column]} {grid.tops[row]})"
        boxes.append(tag("g", parts, transform=place, class_=kind + " looped" * (layer in looped)))
    return boxes


class _Grid:
    """Turns cells and lanes into coordinates."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self._layout, counts = layout, layout.lane_counts()
        self._pitches = [min(_LANE, _WIDEST_GUTTER / max(count, 1)) for count in counts]
        gutters = [16 + math.ceil(count * pitch) for count, pitch in zip(counts, self._pitches, strict=True)]
        dims = {name: str(plan.layers[name]) for name in layout.cells}
        texts = (max(len(name) * _NAME_WIDTH, len(text) * _NOTE_WIDTH) for name, text in dims.items())
        widest = min(_WIDEST, (_ROOM - sum(gutters) - _MARGIN) // len(counts))
        self.width = max(_NARROWEST, min(math.ceil(max(texts, default=0)) + 2 * _PADDING + 2, widest))
        self.lefts = [left + self.width * column for column, left in enumerate(itertools.accumulate(gutters))]
        letters = int((self.width - 2 * _PADDING) / _NOTE_WIDTH)
        self.dims = {name: textwrap.wrap(text, letters, break_on_hyphens=False) for name, text in dims.items()}
        lines: dict[int, int] = defaultdict(int)
        for name, (row, _) in layout.cells.items():
            lines[row] = max(lines[row], len(self.dims[name]))
        heights = (_HEAD + _LINE * lines[row] + _GAP for row in range(len(lines)))
        self.tops = list(itertools.accumulate(heights, initial=_GAP))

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
