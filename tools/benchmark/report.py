"""The results as Markdown: a table for each workload, and one of the targets."""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import median

import numpy as np

from tools.benchmark import machine
from tools.benchmark.measuring import Results
from tools.benchmark.parameters import flops
from tools.benchmark.systems import OURS, System
from tools.benchmark.turns import Times
from tools.benchmark.workload import Workload, make_batch

_NONE, _TIMES = "\N{EN DASH}", "\N{MULTIPLICATION SIGN}"
_SCALED = {"equal": "as it is", "long": "at ten times the length", "deep": "with ten times the layers"}


def workload_table(results: Results, product_rate: float) -> str:
    timed = [(True, kind, results.training) for kind in dict.fromkeys(kind for _, kind in results.training)]
    timed += [(False, kind, results.inference) for kind in dict.fromkeys(kind for _, kind in results.inference)]
    running = "Search" if results.workload == "search" else "Inference"
    head = ["", *(f"{'Training' if training else running}, {kind}" for training, kind, _ in timed)]
    systems = list(dict.fromkeys(system for system, _ in (*results.training, *results.inference)))
    rows = [[one.name, *(_spread(times.get((one, kind), [])) for _, kind, times in timed)] for one in systems]
    rates, workload = ["tflayers' GFLOP/s (share of the product rate)"], Workload.named(results.workload)
    for training, kind, times in timed:
        lengths = make_batch(kind, large=workload.large).lengths
        rate = flops(workload, lengths, training=training) / median(times[OURS, kind])
        rates.append(f"{rate / 1e9:.0f} ({rate / product_rate:.0%})")
    if results.training:
        head += ["First step, s", "Peak MB (after imports)"]
        rates += ["", ""]
        for row, one in zip(rows, systems, strict=True):
            peak, idle = results.peak_memory[one] / 1e6, results.idle_memory[one] / 1e6
            row += [f"{results.first_step[one]:.1f}", f"{peak:.0f} ({idle:.0f})"]
    notes = [f"{peer.name} is left out: {why}" for peer, why in results.left_out.items()]
    notes += dict.fromkeys(
        f"{one.family} does not mask here, so only its results on batches without padding are compared."
        for one in systems
        if not one.masks(results.workload)
    )
    if results.scaling:
        steps = ", ".join(f"{_spread(results.scaling[kind])} {words}" for kind, words in _SCALED.items())
        notes.append(f"tflayers' training step on the equal batch: {steps}.")
    title = f"`{results.workload}`, {results.parameters:,} parameters. Times in ms: median (quartiles; runs)."
    return "\n\n".join([title, table(head, [*rows, rates]), *notes])


def target_table(all_results: Sequence[Results]) -> str:
    rows = [[measure, target, *(cell(results) for results in all_results)] for measure, target, cell in _TARGETS]
    head = ["Measure", "Target", *(f"`{results.workload}`" for results in all_results)]
    return table(head, (row for row in rows if set(row[2:]) != {_NONE}))


def setting(all_results: Sequence[Results], product_rate: float) -> str:
    versions = {"Python": platform.python_version()}
    for results in all_results:
        versions |= results.versions
    return (
        f"Measured in float32 on {machine.describe()}, where a large matrix product reaches "
        f"{product_rate / 1e9:.0f} GFLOP/s, with {', '.join(map(' '.join, versions.items()))}."
    )


def _speed(times: Times, kind: str, least: float) -> str:
    return _against({one: median(found) for (one, on), found in times.items() if on == kind}, least)


def _against(costs: Mapping[System, float], least: float) -> str:
    """How many times ours fits into the best peer's cost. It rounds towards a miss."""
    peers = [one for one in costs if one.is_peer]
    if not peers:
        return "no peer" if costs else _NONE
    best = min(peers, key=costs.__getitem__)
    ratio = costs[best] / costs[OURS]
    return f"{math.floor(100 * ratio) / 100:.2f}{_TIMES} {best.family}: {_verdict(ratio >= least)}"


def _of(family: str, costs: Mapping[System, float]) -> dict[System, float]:
    return {one: cost for one, cost in costs.items() if one == OURS or one.family == family}


def _at_most(costs: Mapping[System, float]) -> str:
    peers = [one for one in costs if one.is_peer]
    if not peers:
        return "no peer" if costs else _NONE
    return within(costs[OURS] / min(costs[one] for one in peers), 1)


def within(ratio: float, most: float) -> str:
    return f"{math.ceil(100 * ratio) / 100:.2f}{_TIMES}: {_verdict(ratio <= most)}"


def _training(results: Results, kind: str, least: float, *, large: bool) -> str:
    return _speed(results.training, kind, least) if (results.workload == "large") == large else _NONE


def _inference(results: Results, kind: str, least: float, *, search: bool = False) -> str:
    return _speed(results.inference, kind, least) if (results.workload == "search") == search else _NONE


def _growth(results: Results, kind: str) -> str:
    return within(median(results.scaling[kind]) / median(results.scaling["equal"]), 11) if results.scaling else _NONE


_TARGETS: list[tuple[str, str, Callable[[Results], str]]] = [
    *(
        (measure, f"≥ {least:g}{_TIMES} the fastest peer", partial(_training, kind=kind, least=least, large=large))
        for measure, kind, least, large in (
            ("Training speed, ragged batch", "ragged", 1.5, False),
            ("Training speed, equal lengths", "equal", 1.25, False),
            ("Training speed at real size, ragged batch", "ragged", 2, True),
            ("Training speed at real size, bucketed batch", "bucketed", 1.4, True),
        )
    ),
    (
        "Frozen graph's speed, ragged batch",
        f"≥ 1.5{_TIMES} the fastest peer",
        partial(_inference, kind="ragged", least=1.5),
    ),
    (
        "Frozen graph's speed, single sequence",
        f"≥ 1{_TIMES} the fastest peer",
        partial(_inference, kind="single", least=1),
    ),
    ("Beam search's speed", f"≥ 2{_TIMES} RETURNN", partial(_inference, kind="ragged", least=2, search=True)),
    ("Time to the first training step", f"≤ 1{_TIMES} Keras", lambda one: _at_most(_of("Keras", one.first_step))),
    ("Peak memory in training", f"≤ 1{_TIMES} RETURNN", lambda one: _at_most(_of("RETURNN", one.peak_memory))),
    ("Time for ten times the length", f"≤ 11{_TIMES}", partial(_growth, kind="long")),
    ("Time for ten times the layers", f"≤ 11{_TIMES}", partial(_growth, kind="deep")),
]


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _spread(seconds: Sequence[float]) -> str:
    if not seconds:
        return _NONE
    low, mid, high = 1000 * np.percentile(seconds, [25, 50, 75])
    digits = int(mid < 100)
    return f"{mid:.{digits}f} ({low:.{digits}f}-{high:.{digits}f}; {len(seconds)})"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head_line, *lines = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return "\n".join([head_line, "|---" * len(head) + "|", *lines])
