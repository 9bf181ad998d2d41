"""Times `tflayers check` on a deep network, process start included."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS = 500
_CONFIG = f"""
behavior_version = 24
extern_data = {{"data": {{"dim": 40}}, "classes": {{"dim": 30, "sparse": True}}}}
network, last = {{}}, "data"
for i in range({LAYERS - 1}):
    network[f"layer{{i}}"] = [
        {{"class": "conv", "from": last, "filter_size": (3,), "padding": "same", "n_out": 64, "activation": "relu"}},
        {{"class": "layer_norm", "from": last}},
        {{"class": "linear", "from": last, "n_out": 64, "activation": "swish", "dropout": 0.1}},
        {{"class": "combine", "from": [last, f"layer{{i - 3}}"], "kind": "add"}},
    ][i % 4]
    last = f"layer{{i}}"
network["output"] = {{"class": "softmax", "from": last, "loss": "ce"}}
"""


def check_seconds(runs: int) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "deep.py")
        config.write_text(_CONFIG)
        for _ in range(runs):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "tflayers", "check", str(config)], check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
    return seconds
