"""python -m tools.compare_with_returnn FIRST_SEED [COUNT], with RETURNN on the path."""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import multiprocessing
import os
import re
import signal
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple

from tools.compare_with_returnn import with_returnn
from tools.compare_with_returnn.case import Case, specs
from tools.compare_with_returnn.comparing import PEER_REFUSES, SAME, WE_REFUSE, Verdict, compare, shrunk
from tools.compare_with_returnn.documented import documented_as
from tools.compare_with_returnn.networks import Drawer, behavior_version_of

_CPU_SECONDS_A_SEED = 30


class Outcome(NamedTuple):
    seed: int
    kind: str
    group: str
    report: str


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.compare_with_returnn", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="the number of networks")
    parser.add_argument("--classes", nargs="+", default=(), help="layer classes to draw far more often")
    parser.add_argument("--refused", type=float, default=0.05, help="how often to end in a layer that tflayers refuses")
    parser.add_argument("--no-shrinking", action="store_true", help="print each difference as it was drawn")
    parser.add_argument("--verbose", action="store_true", help="also print the networks that a system refuses")
    args = parser.parse_args()
    drawer = Drawer(with_returnn.is_known, args.classes, args.refused)
    groups: dict[str, dict[str, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    outcomes = _outcomes(drawer, range(args.first, args.first + args.count), shrinks=not args.no_shrinking)
    for outcome in _until_interrupted(outcomes):
        seeds = groups[outcome.kind][outcome.group]
        seeds.append(outcome.seed)
        is_quiet = outcome.kind in (SAME, "documented") or (
            outcome.kind in (PEER_REFUSES, WE_REFUSE) and not args.verbose
        )
        if args.count == 1 or (len(seeds) == 1 and not is_quiet):
            print(outcome.report, end="\n\n", flush=True)
    for kind, by_group in groups.items():
        print(f"{kind}: {sum(map(len, by_group.values()))}")
        for group, seeds in sorted(by_group.items(), key=lambda item: -len(item[1])):
            if group and (kind != PEER_REFUSES or args.verbose):
                print(f"  {len(seeds):4} {group} (seed {seeds[0]})")
    raise SystemExit(bool(groups.keys() - {SAME, PEER_REFUSES, WE_REFUSE, "documented"}))


def _until_interrupted(outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
    with contextlib.suppress(KeyboardInterrupt):
        yield from outcomes


def _outcomes(drawer: Drawer, seeds: Sequence[int], *, shrinks: bool) -> Iterator[Outcome]:
    """One forked process at a time does the work: each behavior_version needs its own, and TensorFlow may abort."""
    context = multiprocessing.get_context("fork")
    while seeds:
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(drawer, seeds, shrinks, writer), daemon=True)
        worker.start()
        writer.close()
        try:
            while outcome := reader.recv():
                yield outcome
                seeds = seeds[1:]
        except EOFError:
            yield Outcome(seeds[0], "aborted", "", f"seed {seeds[0]}: the process has crashed, or run out of time")
            seeds = seeds[1:]
        worker.join()


def _work(drawer: Drawer, seeds: Sequence[int], shrinks: bool, writer: Connection) -> None:
    gc.disable()  # the process is short-lived
    for stream in (1, 2):  # RETURNN prints much about each network that it refuses
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for seed in seeds:
        if behavior_version_of(seed) != behavior_version_of(seeds[0]):
            break
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_A_SEED)
        try:
            writer.send(_outcome(drawer.draw(seed), shrinks))
        except Exception:
            writer.send(Outcome(seed, "crash", "in drawing", f"seed {seed}: {traceback.format_exc(-4)}"))
    writer.send(None)


def _outcome(case: Case, shrinks: bool) -> Outcome:
    verdict = compare(case, with_returnn.run)
    while verdict.kind == PEER_REFUSES and len(case.layers) > 1 and case.mode != "search":
        case = replace(case, layers=dict([*case.layers.items()][:-1]))
        verdict = compare(case, with_returnn.run)
    if verdict.is_difference and shrinks and not documented_as(case, verdict):
        case, verdict = shrunk(case, verdict, with_returnn.run)
    report = f"{case}\n  {verdict.kind}{f' of {verdict.layer}' if verdict.layer else ''}: {verdict.detail}"
    if verdict.is_difference and (topic := documented_as(case, verdict)):
        return Outcome(case.seed, "documented", topic, f"{report}\n  This is documented: {topic}")
    return Outcome(case.seed, verdict.kind, _group(case, verdict), report)


def _group(case: Case, verdict: Verdict) -> str:
    if not verdict.is_difference:
        cause = re.sub(r"^Error: (layer '[^']*' )?", "", verdict.detail).partition(". ")[0]
        return re.sub(r"(?<!option )'[^']*'(?=[ ,:.]|$)|\[[^]]*\]|\d+", "_", cause)[:110]
    return " ".join(
        f"{spec['class']}({', '.join(sorted(spec.keys() - {'class', 'from'}))})" for spec in specs(case.layers)
    )


if __name__ == "__main__":
    main()
