"""One system in a process of its own. It answers each line, a method and its arguments, with a line of JSON."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tools.benchmark.machine import peak_memory
from tools.benchmark.workload import Inference, Training, Workload, digest, make_batch

_SHORT_RUN = 0.2  # seconds; for longer ones cold caches do not matter


class Subject:
    def __init__(self, system: str, workload: Workload, weights: str) -> None:
        self._module, self._workload = importlib.import_module(f"tools.benchmark.with_{system}"), workload
        with np.load(weights) as stored:
            self._weights = dict(stored)
        self._runs: dict[tuple[str, str], Callable[[], object]] = {}
        self._last_seconds: dict[tuple[str, str], float] = {}

    def versions(self) -> dict[str, str]:
        return {name: importlib.import_module(name).__version__ for name in self._module.PACKAGES}

    def memory(self) -> int:
        return peak_memory()

    def start_training(self, kinds: list[str]) -> dict[str, Any]:
        """Builds the network and takes a first step on each batch, every time from the first weights."""
        return self._train(self._workload, kinds, "training")

    def train_without_dropout(self, kinds: list[str]) -> dict[str, Any]:
        return self._train(replace(self._workload, dropout=0.0), kinds, "training without dropout")

    def _train(self, workload: Workload, kinds: list[str], task: str) -> dict[str, Any]:
        batches, losses, ends = {kind: make_batch(kind, large=workload.large) for kind in kinds}, {}, list[float]()
        start = time.perf_counter()
        self._training: Training = self._module.training(workload, self._weights)
        for kind, batch in batches.items():
            if ends:
                self._training.reset()
            self._runs[task, kind] = self._training.prepare(batch)
            losses[kind] = self._runs[task, kind]()
            ends.append(time.perf_counter())
        return {"parameters": self._training.parameters, "results": losses, "first_step": ends[0] - start}

    def also_train_on(self, kind: str) -> object:
        self._runs["training", kind] = self._training.prepare(make_batch(kind))
        return self._runs["training", kind]()

    def start_inference(self, kinds: list[str]) -> dict[str, Any]:
        inference: Inference = self._module.inference(self._workload, self._weights)
        results = {}
        for kind in kinds:
            run = self._runs["inference", kind] = inference.prepare(batch := make_batch(kind))
            results[kind] = digest(self._workload.name, batch, run())
        return {"parameters": inference.parameters, "results": results}

    def times(self, task: str, kind: str, seconds: float) -> list[float]:
        """Of as many runs as fit, and at least one."""
        run, found = self._runs[task, kind], list[float]()
        if self._last_seconds.get((task, kind), _SHORT_RUN) < _SHORT_RUN:
            run()  # warms the caches that the other systems have just used
        while not found or sum(found) + found[-1] < seconds:
            start = time.perf_counter()
            run()
            found.append(time.perf_counter() - start)
        self._last_seconds[task, kind] = found[-1]
        _wait_until_idle()
        return found


def _wait_until_idle(most: float = 1.0, pause: float = 0.01) -> None:
    """Threads spin for a while after their last work, and would take a core from the next system."""
    for _ in range(int(most / pause)):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def serve(system: str, workload: str, weights: str) -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what a system prints goes to the log
        subject = Subject(system, Workload(**json.loads(workload)), weights)
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(subject, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    try:
        serve(*sys.argv[1:])
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        cause = str(error).partition("[[")[0].strip().rpartition("\n")[2]  # TensorFlow puts its stack first
        sys.exit(f"{type(error).__name__}: {cause[:300]}")
