"""Times a transducer's joiner, loss and gradient beside torchaudio's `rnnt_loss`, and measures their memory.

    python -m tools.benchmark_transducer [--peer-python PYTHON]

Each system runs in a process of its own, on the same batch and weights. The joiner projects the encoder and the
predictor, adds them, and applies tanh and a linear layer. Memory is how far the steps raise the process's peak,
after a step on a tiny batch has loaded and compiled all code.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tflayers
from tools.benchmark.machine import describe, peak_memory

UTTERANCES, PRUNE_RANGE = 8, 5
Arrays = dict[str, Any]
Step = Callable[[list[Arrays]], tuple[float, Arrays]]
"""Gives the loss, and the gradient of each weight."""


class Sizes(NamedTuple):
    frames: int = 250
    labels: int = 50
    classes: int = 500  # with the blank
    width: int = 512


class Result(NamedTuple):
    loss: float
    gradient: float  # the norm for the joiner's weights
    seconds: float
    memory: int


def workload(sizes: Sizes) -> tuple[list[Arrays], Arrays]:
    """The utterances, whose lengths are spread evenly from the largest to half of that, and the joiner's weights."""
    rng, width = np.random.default_rng(0), sizes.width
    seqs = []
    for share in np.linspace(1, 0.5, UTTERANCES):
        frames, labels = round(share * sizes.frames), round(share * sizes.labels)
        encoder, predictor = (rng.standard_normal((count, width), np.float32) for count in (frames, labels + 1))
        seqs.append({"data": encoder, "predictor": predictor, "classes": rng.integers(0, sizes.classes - 1, labels)})
    columns = {"encoder": width, "predictor": width, "output": sizes.classes}
    return seqs, {name: rng.standard_normal((width, n), np.float32) / math.sqrt(width) for name, n in columns.items()}


def with_tflayers(weights: Arrays, *, pruned: bool) -> Step:
    width, classes = weights["output"].shape
    sides = {"encoder": "data", "predictor": "data:predictor"}
    network: dict[str, Any] = {"output": {"class": "linear", "from": "joint", "loss": "transducer"}}
    for name, source in sides.items():
        network[name] = {"class": "linear", "from": source, "n_out": width}
        network[f"simple_{name}"] = {"class": "linear", "from": source, "n_out": classes}
    network["joint"] = {"class": "combine", "kind": "add", "from": list(sides), "activation": "tanh"}
    network["joint"]["allow_broadcast_all_sources"] = True
    if pruned:
        simple = {f"simple_{name}": f"simple_{name}" for name in sides}
        network["output"]["loss_opts"] = {"prune_range": PRUNE_RANGE, **simple}
    extern_data = {"data": {"dim": width}, "predictor": {"dim": width}, "classes": {"dim": classes - 1, "sparse": True}}
    net = tflayers.compile(network, extern_data)
    net.set_params({f"{name}/W": value for name, value in weights.items()})

    def step(seqs: list[Arrays]) -> tuple[float, Arrays]:
        loss, gradients = net.gradients(seqs)
        return loss, {name: gradients[f"{name}/W"] for name in weights}

    return step


def with_torchaudio(weights: Arrays, *, padded: bool) -> Step:
    torch, functional = map(importlib.import_module, ("torch", "torchaudio.functional"))
    layers = {name: torch.nn.Linear(*value.shape) for name, value in weights.items()}
    for name, layer in layers.items():
        layer.load_state_dict({"weight": torch.tensor(weights[name].T), "bias": torch.zeros(layer.out_features)})

    def backward(batch: Sequence[Arrays]) -> float:
        encoder, predictor, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.as_tensor(seq[key]) for seq in batch], batch_first=True)
            for key in ("data", "predictor", "classes")
        )
        lengths = (torch.tensor([len(seq[key]) for seq in batch], dtype=torch.int32) for key in ("data", "classes"))
        hidden = (layers["encoder"](encoder)[:, :, None] + layers["predictor"](predictor)[:, None]).tanh_()
        loss = functional.rnnt_loss(layers["output"](hidden), labels.int(), *lengths, reduction="sum")
        del hidden  # so that the backward pass can free it
        loss.backward()
        return float(loss.detach())

    def step(seqs: list[Arrays]) -> tuple[float, Arrays]:
        for layer in layers.values():
            layer.zero_grad()
        loss = sum(map(backward, [seqs] if padded else [[seq] for seq in seqs]))
        return loss, {name: layer.weight.grad.numpy() for name, layer in layers.items()}

    return step


SYSTEMS: dict[str, Callable[[Arrays], Step]] = {
    "torchaudio": functools.partial(with_torchaudio, padded=True),
    "torchaudio, one utterance at a time": functools.partial(with_torchaudio, padded=False),
    "tflayers, full": functools.partial(with_tflayers, pruned=False),
    "tflayers, pruned": functools.partial(with_tflayers, pruned=True),
}


def measure(system: str, sizes: Sizes, steps: int) -> Result:
    seqs, weights = workload(sizes)
    step = SYSTEMS[system](weights)
    step([{"data": seq["data"][:2], "predictor": seq["predictor"][:2], "classes": seq["classes"][:1]} for seq in seqs])
    before, seconds = peak_memory(), []
    for _ in range(steps + 1):
        start = time.perf_counter()
        loss, gradients = step(seqs)
        seconds.append(time.perf_counter() - start)
    norm = math.hypot(*map(np.linalg.norm, gradients.values()))
    return Result(loss, norm, statistics.median(seconds[1:]), peak_memory() - before)


def report(results: dict[str, Result]) -> str:
    """A table against the first system. All but the pruned loss must give its results."""
    (baseline, first), *_ = results.items()
    lines = [f"| System | Step | Memory | Speed against {baseline} | Memory against it |", "|---|--:|--:|--:|--:|"]
    for system, own in results.items():
        if "pruned" not in system and not np.allclose(own[:2], first[:2], rtol=1e-3):
            raise SystemExit(f"{system} gives the loss and gradient {own[:2]}, but {baseline} gives {first[:2]}")
        figures = f"{1000 * own.seconds:,.0f} ms | {own.memory / 1e6:,.0f} MB"
        lines.append(f"| {system} | {figures} | {first.seconds / own.seconds:.1f} | {own.memory / first.memory:.2f} |")
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torchaudio")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS), metavar="SYSTEM")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not timed")
    for name, default in Sizes()._asdict().items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--worker", choices=SYSTEMS, help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    sizes = Sizes(*(getattr(args, name) for name in Sizes._fields))
    if args.worker:
        print(json.dumps(measure(args.worker, sizes, args.steps)))
        return
    results = {}
    for system in args.systems:
        python = args.peer_python if "torchaudio" in system else sys.executable
        command = [python, "-m", "tools.benchmark_transducer", *arguments, "--worker", system]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
        if done.returncode:
            parser.exit(1, f"{system} failed with {python}. --peer-python names a Python that has torchaudio.\n")
        results[system] = Result(*json.loads(done.stdout.splitlines()[-1]))
    print(f"{UTTERANCES} utterances, {sizes}, on {describe()}\n\n{report(results)}")


if __name__ == "__main__":
    main(sys.argv[1:])
