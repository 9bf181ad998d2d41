"""Times the way from a network to its first training step, for a deep Conformer and a deep BLSTM."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from tools.benchmark import machine, report
from tools.benchmark.parameters import make_weights
from tools.benchmark.systems import OURS, System, Worker
from tools.benchmark.workload import Workload

_PLAIN = replace(OURS, disabled=("shared_blocks", "update_function"))
_LARGE = Workload.named("large")
_RUNS = ((OURS, _LARGE), (_PLAIN, _LARGE), (OURS, Workload("blstm", repeats=10)), (OURS, Workload("blstm")))
_ROWS = (("`large`", _PLAIN.name, 1 / 3), ("`blstm` with 30 layers", "3 layers", 3))


def first_step(system: System, workload: Workload) -> float:
    """In a new process after its imports, and on a single sequence, so that the step's own time counts for little."""
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "weights.npz")
        np.savez(path, allow_pickle=False, **make_weights(workload))
        worker = Worker(stack, sys.executable, system, workload, path)
        worker.ask("start_training", ["single"])
        return float(worker.answer()["first_step"])


def startup_table(seconds: Sequence[float]) -> str:
    """`seconds` has the time of each of `_RUNS`."""
    rows = [
        [name, f"{own:.1f}", f"{base:.1f} ({other})", f"{most:.2g}", report.within(own / base, most)]
        for (name, other, most), own, base in zip(_ROWS, seconds[::2], seconds[1::2], strict=True)
    ]
    return report.table(["First step of", "Seconds", "Compared with", "Target", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark.startup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is shown (default: %(default)s)")
    if (rounds := parser.parse_args().rounds) < 1:
        parser.error("--rounds must be at least 1")
    times = [[first_step(*run) for run in _RUNS] for _ in range(rounds)]
    print(startup_table(list(map(statistics.median, zip(*times, strict=True)))))
    print(f"\nMeasured on {machine.describe()}.")


if __name__ == "__main__":
    main()
