"""`tflayers profile`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tflayers.checkpoints.io import load_network
from tflayers.cli.common import active_config
from tflayers.cli.config_argument import add_config
from tflayers.config.loading import Config
from tflayers.export import verification
from tflayers.inference.outputs import main_output
from tflayers.options import PositiveInt, convert_option
from tflayers.reporting.layer_graph import enclosing_layer
from tflayers.reporting.layer_table import aligned, folding_note, indented
from tflayers.reporting.outline import Outline, Row
from tflayers.runtime import profiling
from tflayers.runtime.batch import make_batch
from tflayers.runtime.profiling import Cost, Place
from tflayers.runtime.program import input_signatures
from tflayers.training.data_loader import DataLoader


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--epoch", type=int, metavar="N", help="take that epoch's network")
    parser.add_argument("--forward", action="store_true", help="time inference instead of a training step")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--expand", action="append", default=[], metavar="NAME", help="show every layer of that module")
    view.add_argument("--all", action="store_true", help="show every layer, also of a large network")
    view.add_argument("--ops", action="store_true", help="a line for each kind of TensorFlow op, not for each layer")


def run(args: Namespace) -> None:
    with active_config(args) as config:
        _profile(config, args)


def _profile(config: Config, args: Namespace) -> None:
    epoch = convert_option("--epoch", args.epoch, PositiveInt | None)
    stage = config if epoch is None else config.stage(epoch)
    with stage.active():
        outline = Outline(stage.plan)
        rows = outline.rows(args.expand, unfolded=args.all)
        layers = [main_output(stage)] if args.forward or not stage.plan.objectives else None
        ports = profiling.profiled_ports(stage.plan, layers)
        if "train" in stage.datasets:
            with DataLoader(stage, "train", ports).training_batches(epoch or 1) as batches:
                batch, _ = next(batches)
        else:
            batch = make_batch(input_signatures(stage.plan, ports), verification.random_sequences(stage.plan, ports))
        costs = profiling.profile(load_network(stage, None), batch, layers, stage.settings.mixed_precision or None)
    what = "the first batch of training" if "train" in stage.datasets else "random data"
    print(f"{'Inference' if layers else 'The loss and its gradients'} on {what}, {batch.size:,} sequences:\n")
    print(cost_table(outline, rows, costs, by_op=args.ops))


class _Line(NamedTuple):
    name: str
    kind: str
    costs: Sequence[tuple[Place, Cost]]
    inner: Sequence[_Line] = ()


def cost_table(outline: Outline, rows: Sequence[Row], costs: Mapping[Place, Cost], *, by_op: bool) -> str:
    """Within each module, the slowest come first."""
    is_folded = not by_op and any(row.group.children for row in rows)
    in_rows, others = defaultdict(list), defaultdict(list)
    for place, cost in costs.items():
        if is_folded and (layer := enclosing_layer(place.layer, outline.plan.layers)):
            in_rows[layer].append((place, cost))
        else:
            others[place.op if by_op else place.layer].append((place, cost))
    classes = {} if by_op else outline.plan.classes
    lines = _lines(outline, rows, in_rows)
    lines += [_Line(name or "(no layer)", classes.get(name, ""), own) for name, own in others.items()]
    total = _Line("total", "", list(costs.items()))
    titles = ("op", "") if by_op else ("layer", "class")
    cells = [(*titles, "forward ms", "backward ms", "share", "allocated MB")]
    for depth, line in [*_slowest_first(lines, 0), (0, total)]:
        forward, backward = (
            sum(cost.seconds for at, cost in line.costs if at.backward == way) for way in (False, True)
        )
        share, memory = _seconds(line) / (_seconds(total) or 1), sum(cost.allocated for _, cost in line.costs)
        figures = f"{forward * 1000:.2f}", f"{backward * 1000:.2f}", f"{share:.1%}", f"{memory / 2**20:.1f}"
        cells.append((indented(line.name, depth), line.kind, *figures))
    return "\n".join([aligned(cells, "<<>>>>"), *folding_note(rows if is_folded else [], "add up all its copies")])


def _lines(outline: Outline, rows: Sequence[Row], costs: Mapping[str, list[tuple[Place, Cost]]]) -> list[_Line]:
    """A line for each row in which some op ran. `costs` are by layer."""
    lines = []
    for row in rows:
        counterparts = outline.counterparts(row.group) if row.first_copy_only else {}
        inner: dict[str, list[tuple[Place, Cost]]] = defaultdict(list)
        for layer in row.group.layers:
            inner[counterparts.get(layer, layer)] += costs.get(layer, [])
        if own := [cost for each in inner.values() for cost in each]:
            lines.append(_Line(row.group.name, outline.kind(row.group), own, _lines(outline, row.inner, inner)))
    return lines


def _slowest_first(lines: Sequence[_Line], depth: int) -> Iterator[tuple[int, _Line]]:
    for line in sorted(lines, key=_seconds, reverse=True):
        yield depth, line
        yield from _slowest_first(line.inner, depth + 1)


def _seconds(line: _Line) -> float:
    return sum(cost.seconds for _, cost in line.costs)
