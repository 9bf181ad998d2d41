"""Reads audio from a pipe, and hands on each block as soon as it has arrived."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tflayers.datasets.audio.audio_stream import Samples, check_rate, full_scale, open_container, piped_blocks
from tflayers.errors import Error

_MOST_BYTES = 2**16  # in one read
_LONGEST_HEADER = 2**20
_INTEGERS, _FLOATS, _EXTENSIBLE = 1, 3, 0xFFFE
_DTYPES = {(_INTEGERS, 1): "u1", (_INTEGERS, 2): "<i2", (_INTEGERS, 3): "<i4", (_INTEGERS, 4): "<i4"}
_DTYPES |= {(_FLOATS, 4): "<f4", (_FLOATS, 8): "<f8"}


class _Pcm(NamedTuple):
    rate: int
    channels: int = 1
    width: int = 2  # the bytes of a sample
    dtype: str = "<i2"
    size: float = math.inf  # the bytes of all samples


class _Replayed(io.RawIOBase):
    """A pipe, of which `head` has been read already."""

    def __init__(self, head: bytes, pipe: io.BufferedReader) -> None:
        self._head, self._pipe = io.BytesIO(head), pipe

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._pipe.read1(size)


@contextmanager
def open_pipe(pipe: io.BufferedReader, raw_rate: int | None = None) -> Iterator[tuple[int, Iterator[Samples]]]:
    """The sample rate, and the mono samples. With `raw_rate`, the pipe holds 16-bit samples without a header."""
    head = bytearray()
    # FFmpeg reads two seconds of a WAV file before it gives the first sample, so it only gets the other formats.
    if pcm := _Pcm(raw_rate) if raw_rate else _wav_header(pipe, head):
        yield check_rate(pcm.rate), _pcm_blocks(pipe, pcm)
    elif not head:
        raise Error("there is no audio: the input is empty.")
    else:
        advice = "For samples without a header, give --raw RATE."
        with open_container(_Replayed(bytes(head), pipe), advice, probesize="32") as stream:
            yield check_rate(stream.codec_context.sample_rate), piped_blocks(stream)


def _wav_header(pipe: io.BufferedReader, head: bytearray) -> _Pcm | None:
    """Reads up to the samples, into `head`. None unless it is a WAV file of plain integers or floats."""

    def read(size: int) -> bytes:
        if len(head) + size > _LONGEST_HEADER or len(content := pipe.read(size)) < size:
            raise Error("the WAV header is damaged or truncated.")
        head.extend(content)
        return content

    head += pipe.read(12)
    if head[:4] != b"RIFF" or head[8:] != b"WAVE":
        return None
    form = b""
    while (chunk := struct.unpack("<4sI", read(8)))[0] != b"data":
        content = read(chunk[1] + chunk[1] % 2)
        form = content if chunk[0] == b"fmt " else form
    kind, channels, rate, frame = struct.unpack("<HHI4xH", form[:14].ljust(14, b"\0"))
    kind = int.from_bytes(form[24:26], "little") if kind == _EXTENSIBLE else kind
    if not channels or frame % channels or (dtype := _DTYPES.get((kind, frame // channels))) is None:
        return None
    # A recorder cannot know the length, and writes any number. It counts only if further chunks are to follow.
    is_known = int.from_bytes(head[4:8], "little") + 8 > len(head) + chunk[1] + 1 and chunk[1] > 0
    return _Pcm(rate, channels, frame // channels, dtype, chunk[1] if is_known else math.inf)


def _pcm_blocks(pipe: io.BufferedReader, pcm: _Pcm) -> Iterator[Samples]:
    rest, left = b"", pcm.size
    while content := pipe.read1(int(min(left, _MOST_BYTES))):
        left, content = left - len(content), rest + content
        whole = len(content) - len(content) % (pcm.channels * pcm.width)
        raw, rest = np.frombuffer(content, np.uint8, whole), content[whole:]
        if pcm.width == 3:
            raw = np.pad(raw.reshape(-1, 3), ((0, 0), (1, 0)))
        yield full_scale(raw.view(pcm.dtype).reshape(-1, pcm.channels))
