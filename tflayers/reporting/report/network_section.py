"""The page's section on the network: one drawing, and a `<details>` with another for each module in it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tflayers.compiler.plan import Plan
from tflayers.reporting.layer_graph import Edge, layer_graph
from tflayers.reporting.outline import LayerGroup, Outline
from tflayers.reporting.report.drawing import draw_network
from tflayers.reporting.report.markup import Markup, tag


def network_section(plan: Plan, search_plan: Plan) -> list[Markup]:
    outline = Outline(plan)
    groups = _without_wrappers(outline, outline.top)
    legend = {"input": "input", "weights": "has parameters", "loss": "has a loss", "plain": "other"}
    legend |= {"looped": "inside a loop", "back": "prev:, from the step before"} if plan.loops else {}
    parts = [tag("p", (tag("span", tag("i", class_=kind), text) for kind, text in legend.items()), class_="legend")]
    if any(map(outline.can_open, groups)):
        parts.append(tag("p", "Click a box with an underlined name to see what is inside.", class_="quiet"))
    return [
        *parts,
        tag("div", _drawings(outline, groups, layer_graph(search_plan)[1], itertools.count()), class_="card"),
    ]


def _without_wrappers(outline: Outline, groups: Sequence[LayerGroup]) -> Sequence[LayerGroup]:
    """Replaces a module that is most of the network, such as `encoder`, with its parts."""
    total = sum(len(group.layers) for group in groups)
    while wrapper := next((one for one in groups if 2 * len(one.layers) > total), None):
        if wrapper.is_repeat or not outline.can_open(wrapper):
            break
        groups = [part for group in groups for part in (group.children if group is wrapper else [group])]
    return groups


def _drawings(
    outline: Outline, groups: Sequence[LayerGroup], search_edges: list[Edge], ids: Iterator[int]
) -> list[Markup]:
    links = {group: f"module{next(ids)}" for group in groups if outline.can_open(group)}
    parts = [tag("div", draw_network(outline, groups, search_edges, links), class_="network")]
    for group, link in links.items():
        facts = f"{outline.kind(group)}, {outline.num_params(group):,} parameters"
        summary = tag("summary", tag("b", group.name), " ", tag("span", facts, class_="quiet"))
        note = [tag("p", f"The first copy, {group.children[0].name}:", class_="quiet")] * group.is_repeat
        # A browser opens a <details> when a link leads into it.
        inside = tag("div", note, _drawings(outline, group.contents, search_edges, ids), id=link)
        parts.append(tag("details", summary, inside))
    return parts
