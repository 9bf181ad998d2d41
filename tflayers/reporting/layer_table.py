"""The table of layers that `tflayers check` prints, and what it has in common with the other tables."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tflayers.reporting.layer_graph import count_layers
from tflayers.reporting.outline import LayerGroup, Outline, Row, flattened


def plan_table(outline: Outline, rows: Sequence[Row]) -> str:
    plan = outline.plan
    containers = {name for name, kind in plan.classes.items() if f"{name}/output" in plan.classes and kind != "rec"}
    cells = [("layer", "class", "dims", "parameters", "")]
    for depth, row in flattened(rows):
        group = row.group
        if depth and not group.children and group.name in containers and not outline.params(group):
            continue  # the row of the module says it all
        dims = printable(outline.dims(group))
        count = f"{outline.num_params(group):,}" if outline.params(group) else ""
        details = printable(_param_details(outline, group)) if count and (group.is_repeat or not row.inner) else ""
        cells.append((indented(group.name, depth), outline.kind(group), dims, count, details))
    lines = [aligned(cells, "<<<><"), *folding_note(rows, "show its first copy")]
    total = plan.num_params
    frozen = sum(math.prod(one.spec.shape) for one in plan.parameters.values() if one.frozen)
    shares = f" ({plan.num_trainable:,} trainable" + f", {frozen:,} frozen" * bool(frozen) + ")"
    layers = count_layers(plan)
    lines.append(f"\n{layers:,} layers, {total:,} parameters" + shares * (plan.num_trainable < total))
    for objective in plan.objectives:
        needs = "".join(f", which needs {own} = {other} in each sequence" for own, other in objective.agreements)
        lines.append(f"loss of {objective.path!r}: {objective.loss.class_name}{needs}")
    return "\n".join(lines)


def _param_details(outline: Outline, group: LayerGroup) -> str:
    if group.is_repeat:
        return f"{outline.num_params(group.children[0]):,} each"
    if outline.can_open(group):
        return ""
    own_name = group.name.rpartition("/")[2]  # the frontend's parameters are not named after the loop around them
    shapes = outline.params(group).items()
    return ", ".join(
        f"{name.removeprefix(f'{group.name}/').removeprefix(f'{own_name}.')} {shape}" for name, shape in shapes
    )


def folding_note(rows: Sequence[Row], meaning: str) -> list[str]:
    """The lines below a folded table. `meaning` completes the sentence "The rows within a repeat ..."."""
    if not any(row.group.children for row in rows):
        return []
    repeats = f"The rows within a repeat {meaning}. " * any(row.first_copy_only for _, row in flattened(rows))
    return [f"\n{repeats}Use --expand NAME for every layer of a module, or --all."]


def aligned(cells: Sequence[Sequence[str]], sides: str) -> str:
    """A table with a line for each row of cells. `sides` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{text:{side}{width}}" for text, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in cells
    )


def indented(name: str, depth: int) -> str:
    return "  " * depth + printable(name)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
