"""Starts the systems on one workload, checks that they compute the same, and times them."""

from __future__ import annotations

import math
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmark.parameters import make_weights
from tools.benchmark.systems import OURS, PEER_KEYS, Failure, System, Worker, peers_for
from tools.benchmark.turns import LEAST_ROUNDS, Times, take_turns
from tools.benchmark.workload import Workload

_DEEP = System("tflayers, deep", OURS.module)
_SCALED = ("conv", "blstm")
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Settings:
    peer_python: str
    seconds: float
    rounds: int
    compiled: bool = False
    scaling: bool = True
    without: tuple[str, ...] = ()
    peers: tuple[str, ...] = PEER_KEYS
    inference: bool = True
    replicas: int = 1


@dataclass
class Results:
    """Filled as the run goes on, so that an interrupted one keeps what it has."""

    workload: str
    parameters: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    training: Times = field(default_factory=dict)
    inference: Times = field(default_factory=dict)  # or search
    first_step: dict[System, float] = field(default_factory=dict)
    idle_memory: dict[System, int] = field(default_factory=dict)
    peak_memory: dict[System, int] = field(default_factory=dict)
    scaling: dict[str, list[float]] = field(default_factory=dict)  # times of the kinds "equal", "long" and "deep"
    left_out: dict[System, str] = field(default_factory=dict)
    differs: bool = False


def difference(workload: str, peer: System, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """How a peer's network differs from ours. One that reads the padding is compared on batches that have none."""
    if theirs["parameters"] != ours["parameters"]:
        return f"it has {theirs['parameters']:,} parameters, and tflayers {ours['parameters']:,}"
    for kind, got in theirs["results"].items():
        want = ours["results"][kind]
        if workload == "search":
            if wrong := sum(a != b for a, b in zip(got, want, strict=True)):
                return f"{wrong} of its {len(want)} best hypotheses differ"
        elif (kind not in ("ragged", "bucketed") or peer.masks(workload)) and not math.isclose(
            got, want, rel_tol=_TOLERANCE
        ):
            return f"its loss on the {kind} batch is {got:.7g}, and that of tflayers {want:.7g}"
    return None


def measure(results: Results, settings: Settings) -> None:
    with ExitStack() as stack:
        contest = _Contest(stack, results, settings)
        if results.workload != "search":
            contest.train()
        if settings.inference and results.workload != "large":
            contest.infer()
        if settings.scaling and results.workload in _SCALED:
            contest.scale()


class _Contest:
    def __init__(self, stack: ExitStack, results: Results, settings: Settings) -> None:
        self._stack, self._results, self._settings = stack, results, settings
        self._workload = Workload.named(results.workload)
        self._workers: dict[System, Worker] = {}
        ours = [OURS, *(replace(OURS, disabled=(name,)) for name in settings.without)]
        ours += [replace(OURS, replicas=settings.replicas)] * (settings.replicas > 1)
        self._start([*ours, *peers_for(results.workload, settings.peers, compiled=settings.compiled)], self._workload)
        for system, versions in self._ask_together(self._workers, "versions").items():
            results.versions |= {
                name if name != "tensorflow" or not system.is_peer else "the peers' tensorflow": version
                for name, version in versions.items()
                if results.versions.get(name) != version
            }

    def train(self) -> None:
        results, has_dropout = self._results, self._workload.name == "conformer"
        kinds = ["ragged", "bucketed" if self._workload.large else "equal"]
        # A large batch would hide the start-up in its own time. And RETURNN is compared only where nothing is padded.
        first = ["single", *kinds] if self._workload.large else kinds
        results.idle_memory = self._ask_together(self._workers, "memory")
        answers: dict[System, Any] = {}
        for system in list(self._workers):  # one at a time, because this is timed
            answers |= self._ask_together([system], "start_training", first)
        if not has_dropout:
            self._compare(answers)
        times = self._time("training", kinds, self._settings.seconds)
        memory = self._ask_together(self._workers, "memory")
        if has_dropout:  # only now, because a second network adds to the peak
            variants = {replace(system, onednn=None): system for system in self._workers}
            self._compare(self._ask_together(variants.values(), "train_without_dropout", first[:2]))
        results.training = {entry: found for entry, found in times.items() if entry[0] in self._workers}
        results.first_step = {system: answers[system]["first_step"] for system in self._workers}
        results.peak_memory = {system: memory[system] for system in self._workers}

    def infer(self) -> None:
        kinds = ["ragged"] if self._workload.name == "search" else ["ragged", "single"]
        self._compare(self._ask_together(self._workers, "start_inference", kinds))
        self._results.inference = self._time("inference", kinds, self._settings.seconds / 2)

    def scale(self) -> None:
        self._start([_DEEP], replace(self._workload, repeats=10))
        ours, deep = self._workers[OURS], self._workers[_DEEP]
        ours.ask("also_train_on", "long")
        deep.ask("start_training", ["equal"])
        ours.answer()
        deep.answer()

        def run(_: System, kind: str, seconds: float) -> list[float]:
            worker = deep if kind == "deep" else ours
            worker.ask("times", "training", "long" if kind == "long" else "equal", seconds)
            return list(worker.answer())

        entries, rounds = [(OURS, kind) for kind in ("equal", "long", "deep")], self._settings.rounds
        times = take_turns(entries, run, self._settings.seconds, min(rounds, LEAST_ROUNDS))
        self._results.scaling = {kind: found for (_, kind), found in times.items()}

    def _start(self, systems: Sequence[System], workload: Workload) -> None:
        path = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "weights.npz")
        np.savez(path, allow_pickle=False, **make_weights(workload))
        for system in systems:
            python = self._settings.peer_python if system.is_peer else sys.executable
            with self._leaving_out(system):
                self._workers[system] = Worker(self._stack, python, system, workload, path)

    def _ask_together(self, systems: Iterable[System], *call: object) -> dict[System, Any]:
        workers, answers = {system: self._workers[system] for system in systems if system in self._workers}, {}
        for worker in workers.values():
            worker.ask(*call)
        for system, worker in workers.items():
            with self._leaving_out(system):
                answers[system] = worker.answer()
        return answers

    def _compare(self, answers: Mapping[System, Any]) -> None:
        self._results.parameters = answers[OURS]["parameters"]
        for peer in (system for system in answers if system != OURS):
            if found := difference(self._results.workload, peer, answers[peer], answers[OURS]):
                self._results.differs = True
                self._leave_out(peer, f"it does not compute the same network: {found}")

    def _time(self, task: str, kinds: Sequence[str], seconds: float) -> Times:
        def run(system: System, kind: str, seconds: float) -> list[float]:
            return list(self._ask_together([system], "times", task, kind, seconds).get(system, []))

        entries = [(system, kind) for kind in kinds for system in self._workers]
        times = take_turns(entries, run, seconds, self._settings.rounds)
        return {entry: found for entry, found in times.items() if entry[0] in self._workers}

    @contextmanager
    def _leaving_out(self, system: System) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            if not system.is_peer:
                raise
            self._leave_out(system, str(failure))

    def _leave_out(self, peer: System, why: str) -> None:
        self._workers.pop(peer, None)
        self._results.left_out[peer] = why
        print(f"{self._results.workload}: {peer.name} is left out: {why}", file=sys.stderr, flush=True)
