"""Places boxes in rows and columns, and the long edges between them in lanes beside them."""

from __future__ import annotations

import contextlib
import graphlib
import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tflayers.reporting.layer_graph import Edge

_COLUMNS = 4


@dataclass(frozen=True)
class Layout:
    cells: Mapping[str, tuple[int, int]]  # layer -> row, column
    edges: list[Edge]
    lanes: Mapping[tuple[str, bool], int]  # a source's long edges of one kind share a lane left of its column

    def lane_counts(self) -> list[int]:
        counts = [0] * (1 + max((column for _, column in self.cells.values()), default=0))
        for (source, _), lane in self.lanes.items():
            counts[self.cells[source][1]] = max(counts[self.cells[source][1]], lane + 1)
        return counts


def lay_out(layers: list[str], edges: list[Edge], search_edges: list[Edge]) -> Layout:
    """Search adds the edge from a `choice`'s source, without which a decoder would fall apart."""
    sources = _sources(layers, edges)
    with contextlib.suppress(graphlib.CycleError):
        joined = _sources(layers, both := list(dict.fromkeys(edges + search_edges)))
        sources, edges = {layer: joined[layer] for layer in graphlib.TopologicalSorter(joined).static_order()}, both
    position = {layer: index for index, layer in enumerate(layers)}
    cells = _cells([sorted(rank, key=position.__getitem__) for rank in _ranks(sources)], sources)
    return Layout(cells, edges, _lanes(cells, edges))


def _sources(layers: list[str], edges: list[Edge]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {layer: [] for layer in layers}
    for edge in edges:
        if not edge.is_back:
            sources[edge.reader].append(edge.source)
    return sources


def _ranks(sources: Mapping[str, list[str]]) -> list[list[str]]:
    """Each layer lies just above its first reader, or else just below its last source."""
    rank: dict[str, int] = {}
    for layer, read in sources.items():
        rank[layer] = 1 + max((rank[source] for source in read), default=-1)
    latest: dict[str, int] = {}
    for layer in reversed(list(sources)):
        rank[layer] = latest.get(layer, rank[layer])
        for source in sources[layer]:
            latest[source] = min(latest.get(source, rank[layer]), rank[layer] - 1)
    grouped = defaultdict(list)
    for layer, number in rank.items():
        grouped[number].append(layer)
    return [grouped[number] for number in sorted(grouped)]


def _cells(ranks: list[list[str]], sources: Mapping[str, list[str]]) -> dict[str, tuple[int, int]]:
    cells: dict[str, tuple[int, int]] = {}
    row = 0
    for layers in ranks:
        above = {layer: [cells[one][1] for one in sources[layer] if cells[one][0] == row - 1] for layer in layers}
        # Layers that continue a line from the row above choose first, and stay below it.
        layers = sorted(layers, key=lambda layer: min(above[layer], default=_COLUMNS))
        for start in range(0, len(layers), _COLUMNS):
            free, chunk = list(range(_COLUMNS)), layers[start : start + _COLUMNS]
            for layer in chunk:
                wanted = min(above[layer], default=0) if len(chunk) > 1 else 0
                free.remove(column := next((one for one in free if one >= wanted), free[-1]))
                cells[layer] = row, column
            row += 1
    return cells


def _lanes(cells: Mapping[str, tuple[int, int]], edges: list[Edge]) -> dict[tuple[str, bool], int]:
    spans: dict[tuple[str, bool], tuple[int, int]] = {}  # in gaps: gap n lies above row n
    for source, reader, is_back in edges:
        below, above = cells[source][0] + 1, cells[reader][0]
        if below != above:
            first, last = spans.get((source, is_back), (below, below))
            spans[source, is_back] = min(first, above), max(last, above)
    lanes: dict[tuple[str, bool], int] = {}
    busy: dict[int, list[tuple[int, int]]] = defaultdict(list)
    free: dict[int, list[int]] = defaultdict(list)
    for key, (first, last) in sorted(spans.items(), key=lambda item: item[1]):
        column = cells[key[0]][1]
        while busy[column] and busy[column][0][0] <= first:
            heapq.heappush(free[column], heapq.heappop(busy[column])[1])
        lanes[key] = heapq.heappop(free[column]) if free[column] else len(busy[column])
        heapq.heappush(busy[column], (last + key[1], lanes[key]))  # a back edge may turn within its gap
    return lanes
