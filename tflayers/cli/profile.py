"""`tflayers profile`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping

from tflayers.checkpoints.io import load_network
from tflayers.cli.common import active_config
from tflayers.cli.config_argument import add_config
from tflayers.compiler.plan import Plan
from tflayers.config.loading import Config
from tflayers.export import verification
from tflayers.inference.outputs import main_output
from tflayers.options import PositiveInt, convert_option
from tflayers.reporting.layer_table import printable
from tflayers.runtime import profiling
from tflayers.runtime.batch import make_batch
from tflayers.runtime.profiling import Cost, Place
from tflayers.runtime.program import input_signatures
from tflayers.training.data_loader import DataLoader


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--epoch", type=int, metavar="N", help="take that epoch's network")
    parser.add_argument("--forward", action="store_true", help="time inference instead of a training step")
    parser.add_argument("--ops", action="store_true", help="a line for each kind of TensorFlow op, not for each layer")


def run(args: Namespace) -> None:
    with active_config(args) as config:
        _profile(config, args)


def _profile(config: Config, args: Namespace) -> None:
    epoch = convert_option("--epoch", args.epoch, PositiveInt | None)
    stage = config if epoch is None else config.stage(epoch)
    with stage.active():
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
    print(cost_table(stage.plan, costs, by_op=args.ops))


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
