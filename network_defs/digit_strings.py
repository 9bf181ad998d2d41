"""Strings of spoken digits as raw audio, joined from the single recordings with pauses between them."""

from __future__ import annotations

import functools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tflayers import Error
from tflayers.datasets.audio.log_mel import read_wav
from tflayers.errors import located

RATE = 8000
_TAKES = {"test": range(5), "dev": range(5, 8), "train": range(8, 1000)}
_NAME = re.compile(r"(?:^|/)(\d)_[^/]*_(\d+)\.wav$")


@functools.cache
def _recordings(source: str, part: str) -> list[tuple[int, Any]]:
    """Each one's digit and samples."""

    def wanted(name: str) -> bool:
        return (found := _NAME.search(name)) is not None and int(found[2]) in _TAKES[part]

    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            files = {name: archive.read(name) for name in archive.namelist() if wanted(name)}
    else:
        files = {path.name: path.read_bytes() for path in Path(source).rglob("*.wav") if wanted(path.name)}
    if not files:
        raise Error(f"{source} has no recordings for {part}. Name the spoken digits' folder or zip with ++recordings.")
    found = []
    for name, content in sorted(files.items()):
        with located(name):
            samples, rate = read_wav(content)
            if rate != RATE:
                raise Error(f"it has {rate} samples a second, and the network is for {RATE}")
        found.append((int(Path(name).name[0]), samples))
    return found


def strings(source: str, part: str, seed: int) -> Iterator[dict[str, Any]]:
    """Each recording once, in strings of 1 to 5. For training, their speed and loudness vary."""
    rng, recordings = np.random.default_rng(seed), _recordings(source, part)
    left = rng.permutation(len(recordings)).tolist()
    while left:
        chosen = [recordings[left.pop()] for _ in range(min(len(left), int(rng.integers(1, 6))))]
        pieces = []
        for _, samples in chosen:
            if part == "train":
                times = np.arange(0, len(samples) - 1, rng.uniform(0.9, 1.1))
                samples = np.interp(times, np.arange(len(samples)), samples) * rng.uniform(0.5, 2)
            pieces += [samples, np.zeros(rng.integers(RATE // 5))]
        audio = np.concatenate(pieces)
        audio += rng.normal(0, 10 ** rng.uniform(-5, -3.5), len(audio))
        yield {"data": audio.astype(np.float32), "classes": [digit for digit, _ in chosen]}
