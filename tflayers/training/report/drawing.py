"""A plan as inline SVG: a box for each layer, with its class, dims and parameters."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

from tflayers.compiler.plan import Plan
from tflayers.training.report.layout import Edge, Layout, lay_out, params_by_layer
from tflayers.training.report.markup import Markup, shortened, tag

_HEIGHT, _GAP, _MARGIN, _PADDING = 54, 38, 12, 9
_LANE, _WIDEST_GUTTER = 7, 120
_NAME_WIDTH, _NOTE_WIDTH = 7.3, 6.4  # of a character in the boxes' fixed-width fonts
_NARROWEST, _WIDEST = 170, 420
_ROOM = 1160  # the page's width
KINDS = {"input": "input", "weights": "has parameters", "loss": "has a loss", "plain": "other"}


def draw_network(plan: Plan) -> Markup:
    layout = lay_out(plan)
    grid = _Grid(plan, layout)
    parameters, losses = params_by_layer(plan), {one.path: one.loss.class_name for one in plan.objectives}
    looped = {node.path for node in plan.nodes if node.loop is not None and node.path in plan.classes}
    wires: dict[tuple[str, bool], list[Edge]] = defaultdict(list)
    for edge in layout.edges:
        wires[edge.source, edge.is_back].append(edge)
    paths = [
        tag(
            "path",
            tag("title", f"{'prev:' * is_back}{source}"),
            d=grid.wire(edges),
            class_="back" if is_back else "wire",
        )
        for (source, is_back), edges in wires.items()
    ]
    heads = "".join(grid.arrowhead(reader) for reader in dict.fromkeys(edge.reader for edge in layout.edges))
    sources = defaultdict(list)
    for edge in layout.edges:
        sources[edge.reader].append("prev:" * edge.is_back + edge.source)
    boxes = []
    for layer, (row, column) in layout.cells.items():
        shapes = {name: plan.params[name] for name in parameters.get(layer, [])}
        kind = "loss" if layer in losses else "weights" if shapes else "plain" if layer in plan.classes else "input"
        what = plan.classes.get(layer, "input") + (f", loss {losses[layer]}" if layer in losses else "")
        count = f"{sum(map(math.prod, shapes.values())):,}" if shapes else ""
        tip = [f"{layer}: {what}", str(plan.layers[layer]), *(f"{name} {shape}" for name, shape in shapes.items())]
        tip += [f"from {shortened(', '.join(sources[layer]), 400)}"] * bool(sources[layer])
        room = grid.width - 2 * _PADDING
        notes = int(room / _NOTE_WIDTH)
        parts = [
            tag("title", "\n".join(tip)),
            tag("rect", width=grid.width, height=_HEIGHT, rx=6),
            tag("text", shortened(layer, int(room / _NAME_WIDTH)), x=_PADDING, y=17, class_="name"),
            tag("text", shortened(what, max(notes - len(count) - 1, 4)), x=_PADDING, y=31, class_="note"),
            tag("text", count, x=grid.width - _PADDING, y=31, class_="note", text_anchor="end"),
            tag("text", shortened(str(plan.layers[layer]), notes), x=_PADDING, y=45),
        ]
        place = f"translate({grid.lefts[column]} {_top(row)})"
        boxes.append(tag("g", parts, transform=place, class_=kind + " looped" * (layer in looped)))
    width = grid.lefts[-1] + grid.width + _MARGIN
    height = _top(max((row for row, _ in layout.cells.values()), default=0) + 1)
    parts = [*paths, tag("path", d=heads, class_="heads"), *boxes]
    return tag(
        "svg", parts, width=width, height=height, viewBox=f"0 0 {width} {height}", role="img", aria_label="network"
    )


def _top(row: int) -> int:
    return _GAP // 2 + _MARGIN + row * (_HEIGHT + _GAP)


class _Grid:
    """Turns cells and lanes into coordinates."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self._layout, counts = layout, layout.lane_counts()
        self._pitches = [min(_LANE, _WIDEST_GUTTER / max(count, 1)) for count in counts]
        gutters = [16 + math.ceil(count * pitch) for count, pitch in zip(counts, self._pitches, strict=True)]
        texts = (max(len(name) * _NAME_WIDTH, len(str(plan.layers[name])) * _NOTE_WIDTH) for name in layout.cells)
        widest = min(_WIDEST, (_ROOM - sum(gutters) - _MARGIN) // len(counts))
        self.width = max(_NARROWEST, min(math.ceil(max(texts, default=0)) + 2 * _PADDING + 2, widest))
        self.lefts = [left + self.width * column for column, left in enumerate(itertools.accumulate(gutters))]

    def _entry(self, layer: str) -> tuple[int, int]:
        row, column = self._layout.cells[layer]
        return self.lefts[column] + self.width // 2, _top(row)

    def arrowhead(self, reader: str) -> str:
        return "M{} {}l-4 -7h8z".format(*self._entry(reader))

    def wire(self, edges: list[Edge]) -> str:
        """All edges of one kind that leave a layer. They cross columns only between rows, so never a box."""
        source, _, is_back = edges[0]
        (x, top), column = self._entry(source), self._layout.cells[source][1]
        y, parts, turns = top + _HEIGHT, [], []
        lane = self._layout.lanes.get((source, is_back), 0)
        side = round(self.lefts[column] - 9 - lane * self._pitches[column], 1)
        bend = -6 if is_back else 6
        for to_x, to_y in (self._entry(edge.reader) for edge in edges):
            if to_y == y + _GAP:
                parts.append(f"M{x} {y}C{x} {y + 20} {to_x} {y + 10} {to_x} {to_y - 6}")
                continue
            level, way = to_y - 16 - 4 * is_back, 6 if to_x > side else -6
            turns.append(level - bend)
            parts.append(f"M{side} {level - bend}q0 {bend} {way} {bend}H{to_x - way}q{way} 0 {way} 6V{to_y - 6}")
        if turns:
            start, level = self.lefts[column] + (14 if is_back else 26), y + (5 if is_back else 9)
            end = min(turns) if is_back else max(turns)
            parts.append(f"M{start} {y}V{level - 5}q0 5 -5 5H{side + 6}q-6 0 -6 {bend}V{end}")
        return "".join(parts)
