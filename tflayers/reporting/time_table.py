"""What `tflayers check` prints about each layer's frames."""

from __future__ import annotations

from tflayers.compiler.plan import Plan
from tflayers.compiler.streaming.plan import obstacle_of
from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.reporting.layer_table import printable


def time_table(plan: Plan) -> str:
    """Empty if no layer has frames."""
    flows = Flows(plan)
    rows = [("layer", "receptive field", "look-ahead", "frame rate", "in frames of")]
    for name in plan.layers:
        flow = flows.of.get(plan.ports[name]) if name in plan.ports else None
        if flow and flow.field and plan.nodes[plan.ports[name].node].layer is not None:
            size, ahead = ("all" if n is None else f"{n:,}" for n in (flow.field.size, flow.field.look_ahead))
            size = "all earlier" if size == "all" != ahead else size
            rows.append((printable(name), size, ahead, str(1 / flow.field.step), printable(flow.clock or "")))
    if len(rows) == 1:
        return ""
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [
        f"{name:{widths[0]}}  {size:>{widths[1]}}  {ahead:>{widths[2]}}  {rate:>{widths[3]}}  {key}"
        for name, size, ahead, rate, key in rows
    ]
    if "output" in plan.ports:
        obstacle = obstacle_of(flows, "output")
        lines.append(f"\n'output' cannot stream: {printable(obstacle)}" if obstacle else "\n'output' can stream.")
    return "\n".join(lines)
