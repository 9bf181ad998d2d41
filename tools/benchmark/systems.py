"""The systems that take part, and the processes that run them."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tools.benchmark.workload import Workload

# Everything runs on the CPU. Without DISABLE_CUDA, RETURNN compiles its LSTM with any nvcc that it finds.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "DISABLE_CUDA": "1", "KERAS_BACKEND": "tensorflow"}
# tflayers chooses this allocator by itself. Any user of TensorFlow could, so the peers get it too.
_ENVIRONMENT["TF_CPU_ALLOCATOR_USE_BFC"] = "true"


@dataclass(frozen=True)
class System:
    family: str
    module: str
    onednn: bool | None = None
    compiled: bool = False
    disabled: tuple[str, ...] = ()
    replicas: int = 1

    @property
    def is_peer(self) -> bool:
        return self.module != "tflayers"

    @property
    def name(self) -> str:
        onednn = [] if self.onednn is None else ["oneDNN on" if self.onednn else "oneDNN off"]
        ways = ["compiled"] * self.compiled + [f"{self.replicas} replicas"] * (self.replicas > 1)
        return ", ".join([self.family, *onednn, *ways, *(f"no `{x}`" for x in self.disabled)])

    @property
    def key(self) -> str:
        """What `--peers` calls it."""
        return self.module + {None: "", True: "-onednn", False: "-eigen"}[self.onednn]

    def masks(self, workload: str) -> bool:
        """Whether the padding stays out of its results. RETURNN's convs read it."""
        return self.family != "RETURNN" or workload not in ("conv", "conformer", "large")


OURS = System("tflayers", "tflayers")
# TensorFlow turns oneDNN on by itself on some processors only, so the peers on it run both ways.
_PEERS = (
    *(System(family, family.lower(), onednn) for family in ("RETURNN", "Keras") for onednn in (True, False)),
    System("PyTorch", "torch"),
    System("Keras", "keras", compiled=True),
    System("PyTorch", "torch", compiled=True),
)
PEER_KEYS = tuple(dict.fromkeys(key for peer in _PEERS for key in (peer.module, peer.key)))


def peers_for(workload: str, keys: Collection[str], *, compiled: bool) -> list[System]:
    """Only RETURNN has a beam search of its own."""
    peers = [peer for peer in _PEERS if (compiled or not peer.compiled) and (peer.module in keys or peer.key in keys)]
    return [peer for peer in peers if workload != "search" or peer.family == "RETURNN"]


class Failure(Exception):
    """A system cannot take part, and why."""


class Worker:
    """Calls the methods of `worker.Subject` in another process, which ends with `stack`."""

    def __init__(self, stack: ExitStack, python: str, system: System, workload: Workload, weights: Path) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        workload = replace(workload, compiled=system.compiled, disabled=system.disabled, replicas=system.replicas)
        options = json.dumps(asdict(workload))
        onednn = {} if system.onednn is None else {"TF_ENABLE_ONEDNN_OPTS": str(int(system.onednn))}
        try:
            process = subprocess.Popen(
                [python, "-m", "tools.benchmark.worker", system.module, options, str(weights)],
                cwd=Path(__file__).resolve().parents[2],
                env=os.environ | _ENVIRONMENT | onednn,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
            )
        except OSError as error:
            raise Failure(f"{python} cannot be run: {error.strerror}") from None
        self._process = stack.enter_context(process)
        stack.callback(process.kill)

    def ask(self, *call: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `answer` says why it has ended
            self._process.stdin.write(json.dumps(call).encode() + b"\n")

    def answer(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().strip().rpartition("\n")[2]
        raise Failure(last_words if status > 0 and last_words else f"its process ended with status {status}")
