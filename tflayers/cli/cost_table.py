"""The table that `tflayers profile` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from tflayers.cli.table import printable
from tflayers.compiler.plan import Plan
from tflayers.runtime.profiling import Cost, Place


def cost_table(plan: Plan, costs: Mapping[Place, Cost], *, by_op: bool) -> str:
    """The slowest come first."""
    sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for place, cost in costs.items():
        own = sums[place.op if by_op else place.layer]
        own[place.backward] += cost.seconds * 1000
        own[2] += cost.allocated / 2**20
    total = [sum(own[column] for own in sums.values()) for column in range(3)]
    entries = [
        (printable(name) or "(no layer)", "" if by_op else plan.classes.get(name, ""), own)
        for name, own in sorted(sums.items(), key=lambda item: -sum(item[1][:2]))
    ]
    rows = [
        ("op" if by_op else "layer", "" if by_op else "class", "forward ms", "backward ms", "share", "allocated MB")
    ]
    for name, kind, (forward, backward, memory) in [*entries, ("total", "", total)]:
        share = (forward + backward) / (sum(total[:2]) or 1)
        rows.append((name, kind, f"{forward:.2f}", f"{backward:.2f}", f"{share:.1%}", f"{memory:.1f}"))
    widths = [max(len(row[column]) for row in rows) for column in range(6)]
    return "\n".join(
        "  ".join(f"{text:{'<' if column < 2 else '>'}{widths[column]}}" for column, text in enumerate(row))
        for row in rows
    )
