"""Runs the systems in turns, so that a busy moment of the machine slows all of them alike."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools.benchmark.check_time import LAYERS, check_seconds
from tools.benchmark.workload import KINDS, WORKLOADS

# TensorFlow turns oneDNN on by itself on some processors only, so Keras runs both ways.
PEERS = {
    "Keras, oneDNN on": ("keras", {"TF_ENABLE_ONEDNN_OPTS": "1"}),
    "Keras, oneDNN off": ("keras", {"TF_ENABLE_ONEDNN_OPTS": "0"}),
    "PyTorch": ("torch", {}),
}


class Worker:
    def __init__(
        self, stack: contextlib.ExitStack, python: str, system: str, workload: str, environment: dict[str, str]
    ) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = stack.enter_context(
            subprocess.Popen(
                [python, "-m", "tools.benchmark.worker", system, workload],
                cwd=Path(__file__).resolve().parents[2],
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
            )
        )
        self.facts = self._answer()

    def time(self, kind: str) -> list[float]:
        print(kind, file=self._process.stdin, flush=True)
        return list(self._answer())

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline() if self._process.stdout else ""):
            self._log.seek(0)
            raise ChildProcessError(self._log.read().strip().rpartition("\n")[2])
        return json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has Keras and PyTorch")
    parser.add_argument("--workload", choices=WORKLOADS, default="conv")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        workers = {"tflayers": Worker(stack, sys.executable, "tflayers", args.workload, {})}
        ours = workers["tflayers"].facts
        for name, (system, environment) in PEERS.items():
            try:
                workers[name] = Worker(stack, args.peer_python, system, args.workload, environment)
            except ChildProcessError as error:
                print(f"{name} is left out: {error}")
                continue
            theirs = workers[name].facts
            if theirs["parameters"] != ours["parameters"] or not math.isclose(
                theirs["loss"], ours["loss"], rel_tol=1e-5
            ):
                sys.exit(f"{name} does not compute the same network: {theirs}, against {ours}")
        seconds: dict[tuple[str, str], list[float]] = {(name, kind): [] for kind in KINDS for name in workers}
        for _ in range(args.rounds):
            for name, kind in seconds:
                seconds[name, kind] += workers[name].time(kind)

    print(f"{args.workload}: {ours['parameters']:,} parameters and the loss {ours['loss']:.2f} in every system")
    print(f"{'ms a step: median (quartiles)':32}" + "".join(f"{kind:>20}" for kind in KINDS))
    for name in workers:
        quartiles = [statistics.quantiles([1000 * one for one in seconds[name, kind]]) for kind in KINDS]
        print(f"{name:32}" + "".join(f"{f'{mid:.0f} ({low:.0f}-{high:.0f})':>20}" for low, mid, high in quartiles))
    if peers := [name for name in workers if name != "tflayers"]:
        medians = {key: statistics.median(values) for key, values in seconds.items()}
        ratios = [min(medians[name, kind] for name in peers) / medians["tflayers", kind] for kind in KINDS]
        print(f"{'speed against the fastest peer':32}" + "".join(f"{ratio:>19.2f}x" for ratio in ratios))
    print(f"tflayers check, {LAYERS} layers: {statistics.median(check_seconds(args.rounds)):.2f} s")


if __name__ == "__main__":
    main()
