"""Measures the start of training on a large manifest: from the config to the first planned batch, without audio."""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import string
import tempfile
import time
from pathlib import Path

from tflayers.config.loading import config_from_settings
from tflayers.runtime.objective import ports_of
from tflayers.training.data_loader import DataLoader

_FILES = 10_000


def write_manifest(folder: Path, lines: int) -> Path:
    """Segments of 2 to 15 seconds with about 100 characters each. The audio files are empty, so opening one fails."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]
    for number in range(_FILES):
        (folder / f"{number}.flac").touch()
    with open(manifest := folder / "train.jsonl", "w", encoding="ascii") as file:
        for number in range(lines):
            seconds = round(rng.uniform(2, 15), 3)
            row = {"audio_filepath": f"{number % _FILES}.flac", "offset": number // _FILES * 15, "duration": seconds}
            print(json.dumps(row | {"text": " ".join(rng.choices(words, k=round(seconds * 1.8)))}), file=file)
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--ordering", default="laplace:.1000")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train = {
            "class": "AudioDataset",
            "path": os.fspath(write_manifest(Path(folder), args.lines)),
            "audio": {"features": "log_mel_filterbank", "sample_rate": 16000},
            "targets": {"class": "CharacterTargets", "labels": [" ", *string.ascii_lowercase]},
            "seq_ordering": args.ordering,
            "speed_perturbation": [0.9, 1.0, 1.1],
        }
        network = {"output": {"class": "softmax", "from": "data", "loss": "ctc"}}
        start, cpu_start = time.monotonic(), time.process_time()
        config = config_from_settings({"network": network, "train": train, "batch_seconds": 200})
        DataLoader(config, "train", ports_of(config.plan.objectives)).check_training(1)
        seconds, cpu = time.monotonic() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts kilobytes
    print(f"{args.lines:,} lines: {seconds:.1f} s, {cpu:.1f} s of CPU time, peak memory {peak:.0f} MB")


if __name__ == "__main__":
    main()
