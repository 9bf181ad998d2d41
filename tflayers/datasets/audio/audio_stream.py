"""The audio of an open file, which PyAV decodes block by block from any position."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.datasets.audio.truncation import TruncationCheck, stated_seconds
from tflayers.errors import Error

Samples: TypeAlias = NDArray[np.float32]

_MAX_RATE = 1_000_000
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
_FILLED_FORMATS = ("ogg", "au", "nistsphere")  # FFmpeg may return what fills up their last block
_WARM_UP_SECONDS = 1.0  # after a seek, a lossy codec needs some earlier frames to give the right samples
_SETTLING_FRAMES = 2
_FFMPEG_OPTIONS = {
    # FFmpeg also knows playlists, which would make it open the files and URLs that they name.
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,ogg,mp3,aac,mov,matroska",
    "protocol_whitelist": "none",
    # Searching a WAV file's samples for a hidden codec would take longer than decoding them.
    "max_probe_packets": "1",
}
_BETTER_DECODERS = {
    "pcm_f24le": "pcm_s32le",  # FFmpeg takes 24-bit integers in four bytes for an old kind of float
    "opus": "libopus",  # the reference decoder; FFmpeg's own distorts some frames
}
_DECODER_OPTIONS = {
    "flac": {"err_detect": "crccheck+explode"},  # by default, a block with a wrong checksum becomes noise
    "opus": {"request_sample_fmt": "flt"},
}


@contextmanager
def open_stream(file: IO[bytes]) -> Iterator[AudioStream]:
    """Takes an open file, because FFmpeg would read a name such as "concat:a" as a URL."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    with open_container(file, "Copy it again, or convert it to WAV or FLAC.") as stream:
        yield AudioStream(stream, file, size)


@contextmanager
def open_container(file: Any, advice: str, **options: str) -> Iterator[Any]:
    """FFmpeg's first stream of audio."""
    import av  # here, because it is slow to import

    try:
        with av.open(file, "r", container_options=_FFMPEG_OPTIONS | options, metadata_errors="replace") as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise Error("the file holds no audio in a known encoding. Convert it to WAV or FLAC.")
            yield container.streams.audio[0]
    except BrokenPipeError:  # that of the caller's output
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(f"this is damaged or truncated, or no audio file ({reason}). {advice}") from None


def check_rate(rate: int) -> int:
    if not 0 < rate <= _MAX_RATE:
        raise Error(f"the audio's header is damaged: it gives a sample rate of {rate} Hz.")
    return rate


def piped_blocks(stream: Any) -> Iterator[Samples]:
    """The samples of a container that cannot seek, and whose header need not know its length."""
    decoder, rate = _decoder(stream), stream.codec_context.sample_rate
    for packet in itertools.chain((one for one in stream.container.demux(stream) if one.size), [None]):
        for frame in decoder.decode(packet):
            _check_same_rate(frame, rate)
            yield _mono(frame, ())


def _check_same_rate(frame: Any, rate: int) -> None:
    if frame.sample_rate != rate:
        raise Error(f"the sample rate changes from {rate} to {frame.sample_rate} Hz. Resample the file.")


class AudioStream:
    """It can be read once. `rate` is that of the decoded samples, and `size` is the file's in bytes."""

    def __init__(self, stream: Any, file: IO[bytes], size: int) -> None:
        self._stream, self._format = stream, stream.container.format.name
        self._truncation = TruncationCheck(stream, file, size)
        self.size, self.rate = size, check_rate(int(stream.codec_context.sample_rate))

    @property
    def recorded_rate(self) -> int:
        """FFmpeg decodes all Opus at 48 kHz. Its header has the rate that was encoded (RFC 7845, section 5.1)."""
        codec = self._stream.codec_context
        if codec.name == "opus" and (original := int.from_bytes((codec.extradata or b"")[12:16], "little")):
            return next((rate for rate in _OPUS_RATES if rate >= original), _OPUS_RATES[-1])
        return self.rate

    def undecoded_seconds(self) -> float | None:
        """The length, as far as it shows without decoding."""
        stream = self._stream
        if self._format in ("aac", "mp3") and not stream.start_time:  # no header gives the length
            return float(sum(packet.duration or 0 for packet in stream.container.demux(stream)) * stream.time_base)
        return stated_seconds(stream)

    def blocks(self, start: int = 0, stop: int | None = None, channels: Sequence[int] = ()) -> Iterator[Samples]:
        """The samples with the numbers from `start` to before `stop`, averaged over `channels` or else over all."""
        position, frames = self._frames_from(start)
        for frame, following in _with_next(frames):
            _check_same_rate(frame, self.rate)
            end = position + frame.samples
            if following is None and self._format in _FILLED_FORMATS:
                stated = round((stated_seconds(self._stream) or 0) * self.rate)
                end = stated if position < stated < end else end
            wanted = slice(max(start - position, 0), (end if stop is None else min(stop, end)) - position)
            if wanted.start < wanted.stop:
                yield _mono(frame, channels)[wanted]
            position = end
            if stop is not None and position >= stop:
                return
        self._truncation.check(position / self.rate)

    def _frames_from(self, start: int) -> tuple[int, Iterator[Any]]:
        """Decoded frames that begin no later than the sample `start`, and the number of their first sample."""
        stream, frames = self._stream, self._frames()
        # A decoder drops its delay from the first frames, so only a later one ties the file's times to the samples.
        head = list(itertools.islice(frames, _SETTLING_FRAMES + 1))
        known = sum(frame.samples for frame in head[:-1])
        margin = round(_WARM_UP_SECONDS * self.rate) + _SETTLING_FRAMES * max((one.samples for one in head), default=0)
        has_exact_times = not stream.codec_context.name.startswith("adpcm")
        if start - margin <= known or len(head) <= _SETTLING_FRAMES or head[-1].pts is None or not has_exact_times:
            return 0, itertools.chain(head, frames)
        anchor, samples_per_tick = head[-1], stream.time_base * self.rate
        stream.container.seek(anchor.pts + int((start - margin - known) / samples_per_tick), stream=stream)
        frames = itertools.islice(self._frames(), _SETTLING_FRAMES, None)
        if (first := next(frames, None)) is None:
            return start, frames  # the file ends before it
        distance = round((first.pts - anchor.pts) * samples_per_tick)
        in_frames = round(distance / anchor.samples) * anchor.samples
        if abs(in_frames - distance) < samples_per_tick:  # Matroska rounds times to milliseconds
            distance = in_frames
        if known + distance > start:
            raise Error("the file's index is damaged, so a segment cannot be found. Convert it to WAV or FLAC.")
        return known + distance, itertools.chain([first], frames)

    def _frames(self) -> Iterator[Any]:
        decoder = _decoder(self._stream)
        packets = (packet for packet in self._stream.container.demux(self._stream) if packet.size)
        for packet, following in _with_next(packets):
            self._truncation.note(packet)
            if self._truncation.is_empty_wav:
                return
            # An MP3 may end in filling or a tag, which is no frame.
            if following is not None or self._format != "mp3" or bytes(packet)[0] == 0xFF:
                yield from decoder.decode(packet)
        yield from decoder.decode(None)


def _with_next(items: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    return itertools.pairwise(itertools.chain(items, [None]))


def _decoder(stream: Any) -> Any:
    import av

    codec = found = stream.codec_context
    if found.name in _BETTER_DECODERS:
        codec = av.CodecContext.create(_BETTER_DECODERS[found.name], "r")
        codec.sample_rate, codec.layout, codec.extradata = found.sample_rate, found.layout, found.extradata
    codec.options = dict(_DECODER_OPTIONS.get(found.name, {}))
    return codec


def _mono(frame: Any, channels: Sequence[int]) -> Samples:
    """FFmpeg's own downmix weights the channels by their position, so they are averaged here."""
    stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    if channels:
        if max(channels) >= stored.shape[1]:
            raise Error(f"there is no channel {max(channels)}: the file has {stored.shape[1]}, counted from 0.")
        stored = stored[:, list(channels)]
    return full_scale(stored)


def full_scale(stored: NDArray[Any]) -> Samples:
    """From [samples, channels] of any dtype, their mean with full scale at 1."""
    with np.errstate(over="ignore", invalid="ignore"):
        samples: Samples = stored.astype(np.float32)
        if stored.dtype.kind == "u":
            samples -= 128
        if stored.dtype.kind != "f":
            samples /= 2 ** (8 * stored.itemsize - 1)
        samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1, dtype=np.float32)
    if stored.dtype.kind == "f" and not np.isfinite(samples).all():
        raise Error("the audio holds samples that are NaN or infinite.")
    return samples
