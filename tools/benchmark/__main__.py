"""Measures tflayers beside each installed peer, and prints Markdown tables. Run it on a quiet machine."""

from __future__ import annotations

import argparse
import math
import os
import signal
import statistics
import sys
import time
import typing
from collections.abc import Sequence

from tflayers.layers.core.target import Optimization
from tools.benchmark import machine, report
from tools.benchmark.check_time import LAYERS, check_seconds
from tools.benchmark.measuring import Results, Settings, measure
from tools.benchmark.systems import PEER_KEYS, Failure
from tools.benchmark.turns import LEAST_ROUNDS
from tools.benchmark.workload import WORKLOADS


def parse(arguments: Sequence[str] | None) -> tuple[list[str], Settings]:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    add = parser.add_argument
    add("--peer-python", default=sys.executable, help="the Python that has RETURNN, Keras and PyTorch")
    add("--workload", choices=(*WORKLOADS, "all"), nargs="+", default=["conv"], help="by default conv")
    add(
        "--seconds",
        type=float,
        default=20,
        help="of timed training steps for each workload, shared by all systems; inference gets half as many "
        f"(default: %(default)s). Slow steps overrun this: each system gets {LEAST_ROUNDS} turns, and those that "
        "decide a ratio get every turn.",
    )
    add("--rounds", type=int, default=6, help="the turns into which that time is cut (default: %(default)s)")
    add(
        "--compile",
        action="store_true",
        help="adds PyTorch under torch.compile and Keras under XLA, which takes minutes",
    )
    add(
        "--without",
        choices=typing.get_args(Optimization),
        nargs="+",
        default=[],
        metavar="OPTIMISATION",
        help="adds a row for tflayers without each of these",
    )
    add(
        "--peers",
        choices=PEER_KEYS,
        nargs="*",
        default=PEER_KEYS,
        help="by default all. Those on TensorFlow run with oneDNN's kernels and with Eigen's, unless one is named.",
    )
    add("--replicas", type=int, default=1, help="with --no-inference: adds a row for tflayers with that `num_devices`")
    add("--no-inference", action="store_true", help="measures only training")
    add("--no-scaling", action="store_true", help="leaves out the runs at ten times the length and the layers")
    args = parser.parse_args(arguments)
    if args.rounds < 1 or not 0 <= args.seconds < math.inf:
        parser.error("--rounds must be at least 1, and --seconds a number from 0 up")
    if args.replicas != 1 and not (args.no_inference and 1 < args.replicas <= 6):
        parser.error("--replicas needs --no-inference, and a sequence for each replica, so at most 6")
    # The workers start in the repository's root.
    python = os.path.abspath(args.peer_python) if os.sep in args.peer_python else args.peer_python
    workloads = list(WORKLOADS if "all" in args.workload else dict.fromkeys(args.workload))
    workloads = [name for name in workloads if name != "search" or not args.no_inference]
    rows = tuple(dict.fromkeys(args.without)), tuple(args.peers)
    return workloads, Settings(
        python,
        args.seconds,
        args.rounds,
        args.compile,
        not args.no_scaling,
        *rows,
        not args.no_inference,
        args.replicas,
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Fails if tflayers does, if a peer computes something else, or if it is stopped. It prints what it has even so."""
    workloads, settings = parse(arguments)
    start, rate, failed = time.perf_counter(), machine.product_rate(), False
    done: list[Results] = []
    for results in map(Results, workloads):
        stopped = False
        try:
            measure(results, settings)
        except Failure as failure:
            print(f"{results.workload}: tflayers failed: {failure}", file=sys.stderr)
            failed = True
        except KeyboardInterrupt:
            print(f"{results.workload}: stopped, so the tables are incomplete", file=sys.stderr)
            failed = stopped = True
        print(f"{results.workload}: ended after {time.perf_counter() - start:.0f} s in all", file=sys.stderr)
        if results.training or results.inference:
            done.append(results)
            print(report.workload_table(results, rate), end="\n\n", flush=True)
        if stopped:
            break
    if done:
        print(report.target_table(done), report.setting(done, rate), sep="\n\n", flush=True)
    if settings.inference and not failed:
        seconds = statistics.median(check_seconds(min(settings.rounds, LEAST_ROUNDS)))
        print(f"\n`tflayers check` takes {seconds:.2f} s on a network of {LAYERS} layers, process start included.")
    return int(failed or any(results.differs for results in done))


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends it twice
    raise KeyboardInterrupt


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _stop)
    sys.exit(main())
