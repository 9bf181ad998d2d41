"""Takes a training step of each published network on random data, and searches where it has a choice.

Run `python -m tools.step_published FOLDER [PATTERN ...]`. Widths are scaled down and `load_on_init` is dropped.
"""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

import tflayers
from tflayers.compiler.plan import Plan
from tflayers.layers.reinterpret import ReinterpretDataLayer
from tflayers.layers.unsupported import UnrunnableLoss
from tflayers.tensor import Data, Dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import evaluate, leaves

_SIZE_OPTIONS = ("n_out", "total_key_dim", "groups", "dim", "dims", "shape")
_LARGEST_VOCABULARY = 2000
_LABELS = 5


def shrunk(value: Any, key: str = "", kept: Collection[int] = ()) -> Any:
    """One size always gives the same smaller one, so that layers which must agree still do. Those in `kept` stay."""
    if isinstance(value, dict):
        return {name: shrunk(item, name, kept) for name, item in value.items() if name != "load_on_init"}
    if isinstance(value, list | tuple):
        return [shrunk(item, key, kept) for item in value]
    if type(value) is not int or key not in _SIZE_OPTIONS or value in kept:
        return value
    is_width = value % 32 == 0 and value % 80 != 0  # multiples of 80 are stacked mel frames
    return _LARGEST_VOCABULARY if value > 9000 else value // 4 if is_width else value


def random_sequence(plan: Plan, frames: int, rng: np.random.Generator) -> dict[str, Any]:
    inputs, lengths = {key: plan.nodes[index].out for key, index in plan.inputs.items()}, dict[Dim, int]()
    for key, x in inputs.items():
        labels = 1 if key == "speaker_label" else frames if key == "alignment" else _LABELS
        lengths |= dict.fromkeys(dynamic_dims(x), labels if x.sparse else frames * (160 if x.dim == 1 else 1))
    pairs = [pair for objective in plan.objectives for pair in objective.agreements]
    for node in plan.nodes:  # an alignment that is cut to the encoder's length
        if isinstance(node.layer, ReinterpretDataLayer) and node.layer.size_base:
            pairs.append((find_axis(node.out, "T"), find_axis(plan.template(node.sources[0]), "T")))
    for own, target in pairs:
        if target in lengths and lengths.keys() >= set(leaves(own)):
            lengths[target] = evaluate(own, dict(lengths))

    def drawn(x: Data) -> Any:
        shape = [dim.dimension or lengths[dim] for dim in x.dims[1:]]
        return rng.integers(1, max((x.dim or 0) - 1, 2), shape) if x.sparse else rng.normal(size=shape)

    return {key: drawn(x) for key, x in inputs.items()}


def try_network(case: dict[str, Any]) -> str:
    net = tflayers.compile(
        shrunk(case["network"]), shrunk(case["extern_data"]), behavior_version=case["behavior_version"]
    )
    if any(isinstance(objective.loss, UnrunnableLoss) for objective in net.plan.objectives):
        return "not run: its loss needs an external program"
    seqs = [random_sequence(net.plan, frames, np.random.default_rng(frames)) for frames in (72, 48)]
    report = f"loss {tflayers.Trainer(net).step(seqs):.1f}"
    if any(loop.free for loop in net.search_plan.loops.values()):
        report += f", searched to the lengths {[len(result['output']) for result in net.run(seqs, search=True)]}"
    return report


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.step_published", description=__doc__)
    parser.add_argument("folder", type=Path, help="one JSON file for each network")
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="part of a file's name")
    args, failed = parser.parse_args(), 0
    warnings.simplefilter("ignore", tflayers.NetworkWarning)
    for path in sorted(args.folder.glob("*.json")):
        if any(pattern in path.stem for pattern in args.patterns or [""]):
            try:
                print(f"{path.stem}: {try_network(json.loads(path.read_text(encoding='utf-8')))}", flush=True)
            except tflayers.Error as error:
                failed += 1
                print(f"{path.stem}: FAILED: {error}", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
