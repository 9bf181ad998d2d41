"""Whether an audio file is as long as it says. FFmpeg decodes what is left of a truncated file without an error."""

from __future__ import annotations

from typing import Any

from tflayers.errors import Error

# A program that writes to a pipe cannot go back to the header, and leaves a size of about 2 or 4 GB there.
_PLACEHOLDER_BYTES = 0x7F000000
_PLACEHOLDER_SAMPLES = _PLACEHOLDER_BYTES // 8
_EXACT_FORMATS = ("wav", "aiff", "au", "nistsphere", "flac")
_CODEC_DELAY_SECONDS = 0.1  # the other formats may count the encoder's delay and filling
_OGG_PAGE, _OGG_HEADER_BYTES, _OGG_LAST_PAGE = b"OggS\0", 27, 4


def stated_seconds(stream: Any) -> float | None:
    """The length in the header, or FFmpeg's estimate from the file's size."""
    if stream.codec_context.name == "pcm_f24le":  # FFmpeg counts three bytes for each of its samples, not four
        return None
    if stream.duration:
        return float(stream.duration * stream.time_base)
    container = stream.container
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None


def is_empty_wav(stream: Any, packets: list[Any], content: bytes) -> bool:
    """FFmpeg takes a size of 0 for a recording that was never closed, and would decode the tags of an empty one."""
    start = _first_byte(packets, content)
    return _wav_size(stream, content, start) == 0 and content[start : start + 4] in (b"LIST", b"id3 ", b"ID3 ")


def check_complete(stream: Any, packets: list[Any], content: bytes, seconds: float) -> None:
    """Raise an `Error` if the file, which gave `seconds` of audio, shows that it had more."""
    if problem := _missing(stream, packets, content, seconds):
        raise Error(f"the audio is truncated or damaged: {problem}. Copy or write the file again.")


def _missing(stream: Any, packets: list[Any], content: bytes, seconds: float) -> str | None:
    name, start = stream.container.format.name, _first_byte(packets, content)
    if (size := _wav_size(stream, content, start)) is not None:
        found = len(content) - start
        return f"it has {found:,} of {size:,} bytes" if found < size < _PLACEHOLDER_BYTES else None
    if any(packet.is_corrupt for packet in packets) or (name == "ogg" and _ends_within_ogg_page(content)):
        return "it ends within a block"
    stated, rate = stated_seconds(stream) or 0, stream.codec_context.sample_rate
    # A length that fits the file's size may be a mere estimate, which tags or a varying bit rate make too high.
    if name in ("aac", "mp3") and stated * (stream.bit_rate or 0) / 8 <= len(content):
        return None
    tolerance = 0.5 / rate if name in _EXACT_FORMATS else _CODEC_DELAY_SECONDS
    if seconds + tolerance < stated < _PLACEHOLDER_SAMPLES / rate:
        return f"it has {seconds:g} of {stated:g} seconds"
    return None


def _first_byte(packets: list[Any], content: bytes) -> int:
    return (packets[0].pos or 0) if packets else len(content)


def _wav_size(stream: Any, content: bytes, start: int) -> int | None:
    """The size that stands before the samples. FFmpeg replaces it with the file's where that is less."""
    if stream.container.format.name != "wav" or content[:4] != b"RIFF" or content[start - 8 : start - 4] != b"data":
        return None
    return int.from_bytes(content[start - 4 : start], "little")


def _ends_within_ogg_page(content: bytes) -> bool:
    """Ogg states no length, but each page states its size (RFC 3533, section 6)."""
    page = content[content.rfind(_OGG_PAGE) :]
    if len(page) < _OGG_HEADER_BYTES:
        return True
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    size = body + sum(page[_OGG_HEADER_BYTES:body])
    return len(page) < size or (len(page) > size and not page[5] & _OGG_LAST_PAGE)
