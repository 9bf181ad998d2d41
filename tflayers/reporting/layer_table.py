"""The table that `tflayers check` prints."""

from __future__ import annotations

import math

from tflayers.compiler.plan import Plan
from tflayers.reporting.report.layout import count_layers, params_by_layer


def plan_table(plan: Plan) -> str:
    owned = params_by_layer(plan)
    rows = [("layer", "class", "dims", "parameters", "")]
    for layer, data in plan.layers.items():
        names = owned.get(layer, [])
        count = sum(math.prod(plan.params[name]) for name in names)
        shapes = ", ".join(f"{name.removeprefix(f'{layer}/')} {plan.params[name]}" for name in names)
        rows.append(
            (
                printable(layer),
                plan.classes.get(layer, "input"),
                printable(str(data)),
                f"{count:,}" if names else "",
                printable(shapes),
            )
        )
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [
        f"{layer:{widths[0]}}  {kind:{widths[1]}}  {dims:{widths[2]}}  {count:>{widths[3]}}  {shapes}".rstrip()
        for layer, kind, dims, count, shapes in rows
    ]
    total = plan.num_params
    trainable = sum(math.prod(plan.params[name]) for name, parameter in plan.parameters.items() if parameter.trainable)
    layers = count_layers(plan)
    lines.append(
        f"\n{layers:,} layers, {total:,} parameters" + (f" ({trainable:,} trainable)" if trainable < total else "")
    )
    for objective in plan.objectives:
        needs = "".join(f", which needs {own} = {other} in each sequence" for own, other in objective.agreements)
        lines.append(f"loss of {objective.path!r}: {objective.loss.class_name}{needs}")
    return "\n".join(lines)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
