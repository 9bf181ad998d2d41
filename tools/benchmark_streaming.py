"""The word errors, the words' delay and the speed of a streaming step on one core.

    python -m tools.benchmark_streaming step.onnx an4/test

The audio is pushed 10 ms at a time. A word's delay runs from its end until the push that returns it. The ends are
those that wav2vec2-base finds, so only the words count on which both models agree. It needs the extras `onnx` and
`pretrained`.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tflayers
from tflayers.datasets import read_wav
from tflayers.datasets.base import Array
from tflayers.metrics import EditCounts, edit_alignment, edit_counts
from tools.benchmark.machine import describe

ALIGNER, _PUSH_SECONDS = "facebook/wav2vec2-base-960h", 0.01


def utterances(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """The files and the words of a Kaldi folder."""
    paths = dict(line.split(" ", 1) for line in (folder / "wav.scp").read_text().splitlines())
    for tag, *words in map(str.split, (folder / "text").read_text().splitlines()):
        yield folder / paths[tag], words


def streamed(model: Any, samples: Array, rate: int) -> list[tuple[str, float]]:
    """Each word, and the seconds of audio that had been pushed when it came."""
    stream, size, words = model.stream_words(sample_rate=rate, reset=False), round(rate * _PUSH_SECONDS), []
    for start in range(0, len(samples), size):
        words += [(word.text, (start + size) / rate) for word in stream.push(samples[start : start + size])]
    return words + [(word.text, len(samples) / rate) for word in stream.finish()]


def delays(found: list[tuple[str, float]], spoken: list[tuple[str, float]]) -> Iterator[float]:
    """`spoken` has the end of each word."""
    came, ended = iter(found), iter(spoken)
    for theirs, ours in edit_alignment(*([text.upper() for text, _ in words] for words in (found, spoken))):
        times = [next(words)[1] for text, words in ((ours, came), (theirs, ended)) if text is not None]
        if ours == theirs:
            yield times[0] - times[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", help="an export with --streaming --search")
    parser.add_argument("folder", type=Path, help="a Kaldi folder with one file for each utterance")
    parser.add_argument("--no-delay", action="store_true", help="leave out the delay, which needs a model's download")
    args, cores = parser.parse_args(), os.sched_getaffinity(0)
    print(describe())
    os.sched_setaffinity(0, [max(cores)])
    model, (paths, texts) = tflayers.load(args.step), zip(*utterances(args.folder), strict=True)
    recordings, start = list(map(read_wav, paths)), time.perf_counter()
    found = [streamed(model, *one) for one in recordings]
    speed = sum(len(samples) / rate for samples, rate in recordings) / (time.perf_counter() - start)
    errors = sum(map(edit_counts, ([text for text, _ in words] for words in found), texts), EditCounts())
    print(f"Word error rate {errors.rate:.2%} ({errors.errors} of {errors.length}), {speed:.0f} times real time")
    if not args.no_delay:
        os.sched_setaffinity(0, cores)
        aligner: Any = tflayers.load(ALIGNER)
        spoken = ([(word.text, word.end) for word in aligner.transcribe(path).words] for path in paths)
        late = [delay for pair in zip(found, spoken, strict=True) for delay in delays(*pair)]
        median, high = 1000 * np.percentile(late, [50, 90])
        print(f"Delay of {len(late)} words: median {median:.0f} ms, 90th percentile {high:.0f} ms")


if __name__ == "__main__":
    main()
