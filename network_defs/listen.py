"""Feeds a WAV file to the export of `streaming_digits.py` in chunks of 100 ms, and prints each digit as it comes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import tflayers
from network_defs.digit_strings import RATE
from tflayers.cli.main import run_command
from tflayers.datasets.audio.log_mel import read_wav
from tflayers.errors import located

_CHUNK = RATE // 10


def run(graph: str, wav: str) -> None:
    with located(wav):
        try:
            samples, rate = read_wav(Path(wav).read_bytes())
        except OSError as error:
            raise tflayers.Error(f"it cannot be read: {error.strerror}") from None
        if rate != RATE:
            raise tflayers.Error(f"it has {rate} samples a second. Resample it to {RATE}.")
    stream = tflayers.load_streaming(graph).stream("labels")
    for start in range(0, len(samples) + _CHUNK, _CHUNK):
        for digit in stream.push(samples[start : start + _CHUNK]) if start < len(samples) else stream.finish():
            print(f"{min(start + _CHUNK, len(samples)) / RATE:5.1f} s  {digit}", flush=True)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m network_defs.listen", description=__doc__)
    parser.add_argument("graph", help="from `tflayers export --streaming --search`")
    parser.add_argument("wav", help=f"at {RATE} Hz")
    args = parser.parse_args(argv)
    return run_command(lambda: run(args.graph, args.wav))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
