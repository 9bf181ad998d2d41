"""Whether an audio file is as long as it says. FFmpeg decodes what is left of a truncated file without an error."""

from __future__ import annotations

import functools
from typing import IO, Any

from tflayers.errors import Error

# A program that writes to a pipe cannot go back to the header, and leaves a size of about 2 or 4 GB there.
_PLACEHOLDER_BYTES = 0x7F000000
_PLACEHOLDER_SAMPLES = _PLACEHOLDER_BYTES // 8
_EXACT_FORMATS = ("wav", "aiff", "au", "nistsphere", "flac")
_CODEC_DELAY_SECONDS = 0.1  # the other formats may count the encoder's delay and filling
_OGG_PAGE, _OGG_HEADER_BYTES, _OGG_LAST_PAGE = b"OggS\0", 27, 4
_OGG_TAIL_BYTES = 2**17  # a page has less than 64 kB, and a tag may follow it


def stated_seconds(stream: Any) -> float | None:
    """The length in the header, or FFmpeg's estimate from the file's size."""
    if stream.codec_context.name == "pcm_f24le":  # FFmpeg counts three bytes for each of its samples, not four
        return None
    if stream.duration:
        return float(stream.duration * stream.time_base)
    container = stream.container
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None


class TruncationCheck:
    """It is shown each packet as that is read, and judges the file once its end is reached."""

    def __init__(self, stream: Any, file: IO[bytes], size: int) -> None:
        self._stream, self._format, self._file, self._size = stream, stream.container.format.name, file, size
        self._first_byte: int | None = None
        self._has_corrupt_packet = False

    def note(self, packet: Any) -> None:
        self._has_corrupt_packet |= packet.is_corrupt
        if self._first_byte is None:
            self._first_byte = packet.pos or 0

    @functools.cached_property
    def is_empty_wav(self) -> bool:
        """FFmpeg takes a size of 0 for a recording that was never closed, and would decode the tags of an empty one."""
        return self._wav_size() == 0 and self._bytes_at(self._start, 4) in (b"LIST", b"id3 ", b"ID3 ")

    def check(self, seconds: float) -> None:
        """Raise an `Error` if the file, whose audio ended at `seconds`, shows that it had more."""
        if problem := self._missing(seconds):
            raise Error(f"the audio is truncated or damaged: {problem}. Copy or write the file again.")

    def _missing(self, seconds: float) -> str | None:
        stream = self._stream
        if (size := self._wav_size()) is not None:
            found = self._size - self._start
            return f"it has {found:,} of {size:,} bytes" if found < size < _PLACEHOLDER_BYTES else None
        if self._has_corrupt_packet or (self._format == "ogg" and self._ends_within_ogg_page()):
            return "it ends within a block"
        stated, rate = stated_seconds(stream) or 0, stream.codec_context.sample_rate
        # A length that fits the file's size may be a mere estimate, which tags or a varying bit rate make too high.
        if self._format in ("aac", "mp3") and stated * (stream.bit_rate or 0) / 8 <= self._size:
            return None
        tolerance = 0.5 / rate if self._format in _EXACT_FORMATS else _CODEC_DELAY_SECONDS
        if seconds + tolerance < stated < _PLACEHOLDER_SAMPLES / rate:
            return f"it has {seconds:g} of {stated:g} seconds"
        return None

    @property
    def _start(self) -> int:
        return self._size if self._first_byte is None else self._first_byte

    def _wav_size(self) -> int | None:
        """The size that stands before the samples. FFmpeg replaces it with the file's where that is less."""
        if self._format != "wav" or self._bytes_at(0, 4) != b"RIFF":
            return None
        header = self._bytes_at(self._start - 8, 8)
        return int.from_bytes(header[4:], "little") if header[:4] == b"data" else None

    def _ends_within_ogg_page(self) -> bool:
        """Ogg states no length, but each page states its size (RFC 3533, section 6)."""
        tail = self._bytes_at(self._size - _OGG_TAIL_BYTES, _OGG_TAIL_BYTES)
        page = tail[tail.rfind(_OGG_PAGE) :]
        if len(page) < _OGG_HEADER_BYTES:
            return True
        body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
        size = body + sum(page[_OGG_HEADER_BYTES:body])
        return len(page) < size or (len(page) > size and not page[5] & _OGG_LAST_PAGE)

    def _bytes_at(self, position: int, count: int) -> bytes:
        """FFmpeg reads the same file, so its position is restored."""
        before = self._file.tell()
        self._file.seek(max(position, 0))
        found = self._file.read(count)
        self._file.seek(before)
        return found
