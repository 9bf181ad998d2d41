"""From the bytes of an audio file to samples, with PyAV."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tflayers.datasets.audio.truncation import check_complete, is_empty_wav, stated_seconds
from tflayers.errors import Error

MAX_BYTES = 2**30
_MAX_SAMPLES = 2**28  # over four hours at 16 kHz
_MAX_RATE = 1_000_000
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
_FILLED_FORMATS = ("ogg", "au", "nistsphere")  # FFmpeg may return what fills up their last block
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


def decode(content: bytes) -> tuple[NDArray[np.float32], int]:
    """The samples, with full scale at 1 and the channels averaged, and their rate in Hz."""
    with _audio_stream(io.BytesIO(content)) as stream:
        rate = _recorded_rate(stream)
        packets = [packet for packet in stream.container.demux(stream) if packet.size]
        if is_empty_wav(stream, packets, content):
            return np.zeros(0, np.float32), rate
        # A small compressed file can unpack to any length.
        blocks = list(_blocks(_frames(stream, packets), rate, limit=max(_MAX_SAMPLES, len(content))))
        samples = np.concatenate([np.zeros(0, np.float32), *blocks])
        check_complete(stream, packets, content, len(samples) / rate)
        excess = len(samples) - round((stated_seconds(stream) or 0) * rate)
        if stream.container.format.name in _FILLED_FORMATS and blocks and 0 < excess < len(blocks[-1]):
            samples = samples[:-excess]
    if not np.isfinite(samples).all():
        raise Error("the audio holds samples that are NaN or infinite.")
    return samples, rate


def measure(path: str) -> tuple[int, int]:
    """The number of samples and their rate, from the header if it has them. The number may be a little off."""
    with _readable(path) as file, _audio_stream(file) as stream:
        rate = _recorded_rate(stream)
        count = round((stated_seconds(stream) or 0) * rate)
        if stream.container.format.name in ("aac", "mp3") and not stream.start_time:  # no header gives the length
            count = round(
                sum(packet.duration or 0 for packet in stream.container.demux(stream)) * stream.time_base * rate
            )
    return (count if 0 < count <= _MAX_SAMPLES else len(decode(read_bytes(path))[0])), rate


def read_bytes(path: str) -> bytes:
    with _readable(path) as file:
        if file.seek(0, io.SEEK_END) > MAX_BYTES:
            raise Error(f"the file is larger than {MAX_BYTES >> 20} MB. Cut it into utterances.")
        file.seek(0)
        return file.read()


@contextmanager
def _readable(path: str) -> Iterator[IO[bytes]]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise Error(f"the file cannot be read ({error.strerror}).") from None


@contextmanager
def _audio_stream(file: IO[bytes]) -> Iterator[Any]:
    """Takes an open file, because FFmpeg would read a name such as "concat:a" as a URL."""
    import av  # here, because it is slow to import

    try:
        with av.open(file, "r", container_options=_FFMPEG_OPTIONS, metadata_errors="replace") as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise Error("the file holds no audio in a known encoding. Convert it to WAV or FLAC.")
            yield container.streams.audio[0]
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(
            f"this is damaged or truncated, or no audio file ({reason}). Copy it again, or convert it to WAV or FLAC."
        ) from None


def _recorded_rate(stream: Any) -> int:
    codec = stream.codec_context
    if not 0 < codec.sample_rate <= _MAX_RATE:
        raise Error(f"the audio's header is damaged: it gives a sample rate of {codec.sample_rate} Hz.")
    # FFmpeg decodes all Opus at 48 kHz. Its header has the rate that was encoded (RFC 7845, section 5.1).
    if codec.name == "opus" and (original := int.from_bytes((codec.extradata or b"")[12:16], "little")):
        return next((rate for rate in _OPUS_RATES if rate >= original), _OPUS_RATES[-1])
    return int(codec.sample_rate)


def _frames(stream: Any, packets: list[Any]) -> Iterator[Any]:
    import av

    codec = _decoder(stream)
    if stream.container.format.name == "mp3" and packets and bytes(packets[-1])[0] != 0xFF:
        packets = packets[:-1]  # no frame, but filling or a tag
    frames = (frame for packet in (*packets, None) for frame in codec.decode(packet))
    if stream.codec_context.name != "opus":
        return frames
    resampler = av.AudioResampler(rate=_recorded_rate(stream))
    return (new for frame in itertools.chain(frames, [None]) for new in resampler.resample(frame))


def _decoder(stream: Any) -> Any:
    import av

    codec = found = stream.codec_context
    if found.name in _BETTER_DECODERS:
        codec = av.CodecContext.create(_BETTER_DECODERS[found.name], "r")
        codec.sample_rate, codec.layout, codec.extradata = found.sample_rate, found.layout, found.extradata
    codec.options = dict(_DECODER_OPTIONS.get(found.name, {}))
    return codec


def _blocks(frames: Iterable[Any], rate: int, limit: int) -> Iterator[NDArray[np.float32]]:
    count = 0
    for frame in frames:
        if frame.sample_rate != rate:
            raise Error(f"the sample rate changes from {rate} to {frame.sample_rate} Hz. Resample the file.")
        if (count := count + frame.samples) > limit:
            raise Error(f"the audio has more than {limit:,} samples. Cut it into utterances.")
        yield _mono(frame)


def _mono(frame: Any) -> NDArray[np.float32]:
    """FFmpeg's own downmix weights the channels by their position, so they are averaged here."""
    stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    with np.errstate(over="ignore", invalid="ignore"):
        samples: NDArray[np.float32] = stored.astype(np.float32)
        if stored.dtype.kind == "u":
            samples -= 128
        if stored.dtype.kind != "f":
            samples /= 2 ** (8 * stored.itemsize - 1)
        return samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1, dtype=np.float32)
