"""What `tflayers check` prints about each layer's frames."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.compiler.plan import Plan
from tflayers.compiler.streaming.plan import obstacle_of
from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.compiler.streaming.search import plan_search_stream
from tflayers.compiler.transducer import transducers_of
from tflayers.errors import Error
from tflayers.reporting.layer_table import aligned, indented, printable
from tflayers.reporting.outline import Outline, Row, flattened


def time_table(outline: Outline, rows: Sequence[Row], *, is_brief: bool = False) -> str:
    """A module or repeat has the figures of its output. Empty if no layer has frames.

    If it `is_brief`, a layer within a module is left out where it has the figures of the layer before it.
    """
    plan = outline.plan
    flows = Flows(plan)
    cells = [("layer", "receptive field", "look-ahead", "frame rate", "in frames of")]
    previous = None
    for depth, row in flattened(rows):
        port = plan.ports.get(outline.output(row.group))
        if port and (flow := flows.of.get(port)) and flow.field and plan.nodes[port.node].layer is not None:
            size, ahead = ("all" if n is None else f"{n:,}" for n in (flow.field.size, flow.field.look_ahead))
            size = "all earlier" if size == "all" != ahead else size
            rate, key = str(1 / flow.field.step), printable(flow.clock or "")
            figures = (size, ahead, rate, key)
            if not is_brief or not depth or row.group.is_repeat or figures != previous:
                cells.append((indented(row.group.name, depth), *figures))
            previous = previous if row.inner else figures
    if len(cells) == 1:
        return ""
    lines = [aligned(cells, "<>>><")]
    if is_brief and any(row.inner for row in rows):
        lines.append("\nWithin a module, only the layers that change these figures are shown.")
    obstacles = {"output": obstacle_of(flows, "output")} if "output" in plan.ports else {}
    obstacles |= (searched := {name: _search_obstacle(plan, name) for name in transducers_of(plan)})
    lines += [""] * bool(obstacles)
    for name, obstacle in obstacles.items():
        verdict = f"cannot stream: {obstacle}" if obstacle else f"can stream{' with its search' * (name in searched)}."
        lines.append(printable(f"{name!r} {verdict}"))
    return "\n".join(lines)


def _search_obstacle(plan: Plan, layer: str) -> str | None:
    try:
        plan_search_stream(plan, layer)
    except Error as error:
        return str(error).rpartition(" cannot stream: ")[2]
    return None
