"""Reads the mono samples of an audio file at any sample rate: all at once, block by block, or a segment of them."""

from __future__ import annotations

import io
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np

from tflayers.datasets.audio.audio_stream import AudioStream, Samples, check_rate, open_stream
from tflayers.errors import Error

MAX_BYTES = 2**30
_MAX_SAMPLES = 2**28  # over four hours at 16 kHz
_MAX_OVERSHOOT_SECONDS = 0.5  # as in Kaldi's extract-segments
_RESAMPLER_REACH = 256  # the samples on each side that matter to its filter, at the lower of the two rates


def decode(content: bytes, rate: int | None = None) -> tuple[Samples, int]:
    """The samples, with full scale at 1 and the channels averaged, and their rate in Hz: by default the file's."""
    with open_stream(io.BytesIO(content)) as stream:
        rate = rate or stream.recorded_rate
        return resample(_joined(stream.blocks(), stream), stream.rate, rate), rate


def read_blocks(path: str, rate: int | None = None) -> Iterator[Samples]:
    """The samples that `decode` gives, in blocks of any size but 0. Memory does not grow with the file's length.

    A damaged or truncated file raises an `Error` after the blocks that come before the damage.
    """
    with _open_file(path) as stream:
        resampled = resampler(stream.rate, rate or stream.recorded_rate)
        yield from filter(len, (resampled(block, False) for block in stream.blocks()))
        yield from filter(len, [resampled(np.zeros(0, np.float32), True)])


def resampler(rate: int, new_rate: int) -> Callable[[Samples, bool], Samples]:
    """Takes one block after another, and whether it is the last."""
    if rate == new_rate:
        return lambda block, last: block
    import soxr

    return soxr.ResampleStream(rate, new_rate, num_channels=1).resample_chunk  # type: ignore[no-any-return]


def read_segment(
    path: str, start: float = 0.0, end: float | None = None, rate: int | None = None, channels: Sequence[int] = ()
) -> Samples:
    """That slice of the whole file's samples, from `start` to `end` in seconds. It seeks, and skips what is before.

    `channels` are those to average, counted from 0; by default all. An `end` just past the file's counts as that.
    """
    with _open_file(path) as stream:
        rate = rate or stream.recorded_rate
        first, last = round(start * rate), None if end is None else round(end * rate)
        # The resampler needs a margin, and must start at a time at which both rates have a sample.
        margin = 0 if rate == stream.rate else _RESAMPLER_REACH * math.ceil(rate / stream.rate)
        origin = max(first - margin, 0)
        origin -= origin % (rate // math.gcd(rate, stream.rate))
        stop = None if last is None else math.ceil((max(last, first + 1) + margin) * stream.rate / rate)
        blocks = stream.blocks(origin * stream.rate // rate, stop, channels)
        samples = resample(_joined(blocks, stream), stream.rate, rate)
    segment = samples[first - origin : None if last is None else last - origin]
    is_outside = first > 0 and first >= origin + len(samples)
    if is_outside or (end is not None and end - start - len(segment) / rate > _MAX_OVERSHOOT_SECONDS):
        count, file_rate = measure(path)
        until = "the end" if end is None else f"{end:g} seconds"
        raise Error(
            f"the segment is from {start:g} to {until}, but the file has only {count / file_rate:.2f} seconds. "
            "Correct the times or their unit."
        )
    return segment


def resample(samples: Samples, rate: float, new_rate: float) -> Samples:
    if rate == new_rate or not len(samples):
        return samples
    if len(samples) * new_rate / rate > max(_MAX_SAMPLES, len(samples)):
        raise Error(f"at {new_rate:g} Hz, the audio has more than {_MAX_SAMPLES:,} samples. Cut it into utterances.")
    import soxr  # here, because most corpora do not need it

    return np.asarray(soxr.resample(samples, rate, new_rate), np.float32)


def recorded_rate(path: str) -> int:
    with _open_file(path) as stream:
        return stream.recorded_rate


def measure(path: str) -> tuple[int, int]:
    """The number of samples and their rate, from the header if it has them. The number may be a little off."""
    with readable(path) as file:
        return measure_file(file)


def measure_file(file: IO[bytes]) -> tuple[int, int]:
    # FLAC states both at its start (RFC 9639, section 8.2). FFmpeg would seek to the end, which unpacks a zip's member.
    if len(head := file.read(26)) == 26 and head.startswith((b"fLaC\0", b"fLaC\x80")):
        fields = int.from_bytes(head[18:])
        if 0 < (count := fields % 2**36) <= _MAX_SAMPLES:
            return count, check_rate(fields >> 44)
    with open_stream(file) as stream:
        rate = stream.recorded_rate
        count = round((stream.undecoded_seconds() or 0) * rate)
    if not 0 < count <= _MAX_SAMPLES:
        with open_stream(file) as stream:
            count = round(sum(map(len, stream.blocks())) * rate / stream.rate)
    return count, rate


def _joined(blocks: Iterable[Samples], stream: AudioStream) -> Samples:
    limit = max(_MAX_SAMPLES, stream.size)  # a small compressed file can unpack to any length
    kept, count = [np.zeros(0, np.float32)], 0
    for block in blocks:
        if (count := count + len(block)) > limit:
            raise Error(f"the audio has more than {limit:,} samples. Cut it into utterances.")
        kept.append(block)
    return np.concatenate(kept)


@contextmanager
def _open_file(path: str) -> Iterator[AudioStream]:
    with readable(path) as file, open_stream(file) as stream:
        yield stream


@contextmanager
def readable(path: str) -> Iterator[IO[bytes]]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise Error("this is no regular file, but a folder, a pipe or a device.")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise Error(f"the file cannot be read ({error.strerror}).") from None
