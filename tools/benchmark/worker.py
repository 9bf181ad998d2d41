"""One system in a process of its own. It answers each line that names a kind of batch with a line of step times."""

from __future__ import annotations

import importlib
import json
import sys
import time

from tools.benchmark.workload import KINDS, System, make_batch, make_blstm_weights, make_weights

_STEPS_A_ROUND = 5


def serve(name: str, workload: str) -> None:
    module = importlib.import_module(f"tools.benchmark.with_{name}")
    system: System = module.build_blstm(make_blstm_weights()) if workload == "blstm" else module.build(make_weights())
    steps = {kind: system.prepare(make_batch(kind)) for kind in KINDS}
    print(json.dumps({"parameters": system.parameters, "loss": steps["ragged"]()}), flush=True)
    for line in sys.stdin:
        step, seconds = steps[line.strip()], []
        step()  # warms the caches that the other systems have just used
        for _ in range(_STEPS_A_ROUND):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
