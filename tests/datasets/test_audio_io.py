import contextlib
import functools
import io
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from hypothesis import example, given
from hypothesis import strategies as st

from tests.datasets.helpers import tone, wav_bytes
from tflayers.datasets import read_wav
from tflayers.datasets.audio import audio_io
from tflayers.datasets.audio.audio_io import decode, measure, read_blocks, read_segment
from tflayers.datasets.audio.audio_stream import AudioStream
from tflayers.errors import Error

SIGNAL = 0.4 * np.sin(np.arange(20_001) * 0.2) * np.hanning(24_001)[2000:-2000]
LOSSLESS = "WAV/PCM_16 WAV/FLOAT WAV/ULAW RF64/PCM_24 W64/PCM_16 AIFF/PCM_16 AU/PCM_16 NIST/PCM_16 FLAC/PCM_24".split()
FORMATS = [*LOSSLESS, "OGG/VORBIS", "OGG/OPUS", "MP3/MPEG_LAYER_III"]


@functools.cache
def encoded(kind, count=None, rate=16000):
    container, subtype = kind.split("/")
    soundfile.write(file := io.BytesIO(), SIGNAL[:count], rate, format=container, subtype=subtype)
    return file.getvalue()


def with_data_size(content, size):
    return content[:40] + struct.pack("<I", size) + content[44:]


@pytest.mark.parametrize("count", [3001, 20_001])
@pytest.mark.parametrize("kind", FORMATS)
def test_formats_agree_with_libsndfile(write, kind, count):
    content = encoded(kind, count)
    samples, rate = decode(content)
    expected = soundfile.read(io.BytesIO(content), dtype="float32")[0]
    # Opus decoded at 48 kHz and resampled is about half a sample late, and the signal rises by 0.08 a sample.
    tolerance = 0 if kind in LOSSLESS else 0.05 if kind == "OGG/OPUS" else 1e-5
    np.testing.assert_allclose(samples, expected, rtol=0, atol=tolerance, strict=True)
    assert rate == 16000
    assert measure(write("concat:a", content)) == (pytest.approx(count, abs=120 * (kind == "OGG/OPUS")), 16000)


@pytest.mark.parametrize("rate", [8000, 48000])
def test_opus_keeps_the_rate_that_was_encoded(rate):
    samples, found = decode(encoded("OGG/OPUS", rate=rate))
    assert (len(samples), found) == (len(SIGNAL), rate)


def test_m4a():
    frame = av.AudioFrame.from_ndarray(SIGNAL[None].astype(np.float32), format="flt", layout="mono")
    frame.sample_rate, frame.pts = 16000, 0
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("aac", rate=16000, layout="mono")
        container.mux(stream.encode(frame) + stream.encode(None))
    np.testing.assert_allclose(decode(file.getvalue())[0][1000:19_000], SIGNAL[1000:19_000], atol=0.02)


@given(st.sampled_from([8, 16, 24, 32]), st.integers(1, 9), st.integers(0, 40), st.booleans(), st.randoms())
def test_pcm_is_scaled_and_averaged_exactly(bits, channels, count, extensible, random):
    width = bits // 8
    data = random.randbytes(count * channels * width)
    values = [int.from_bytes(data[at : at + width], "little", signed=bits > 8) for at in range(0, len(data), width)]
    scaled = (np.array(values, np.float32) - 128 * (bits == 8)) / np.float32(2 ** (bits - 1))
    samples, _ = decode(wav_bytes(data, bits=bits, channels=channels, extensible=extensible))
    np.testing.assert_array_equal(samples, scaled.reshape(-1, channels).mean(axis=1), strict=True)


def test_24_bits_in_four_bytes(write):
    content = wav_bytes(struct.pack("<3i", -(2**31), 2**30, 256), bits=32, extensible=True)
    content = content.replace(struct.pack("<HH", 22, 32), struct.pack("<HH", 22, 24))
    assert decode(content)[0].tolist() == [-1, 0.5, 2**-23]
    assert measure(write("a.wav", content)) == (3, 8000)


@pytest.mark.parametrize("size", [0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_wav_whose_size_was_never_written(write, size):
    content = with_data_size(tone(3000), size)
    np.testing.assert_array_equal(decode(content)[0], decode(tone(3000))[0])
    assert measure(write("a.wav", content)) == (3000, 8000)


def test_a_flac_of_unknown_length(write):
    content = bytearray(encoded("FLAC/PCM_16"))
    content[22:26] = bytes(4)
    np.testing.assert_allclose(decode(bytes(content))[0], SIGNAL, atol=1e-4)
    assert measure(write("a.flac", content)) == (len(SIGNAL), 16000)
    with pytest.raises(Error, match="truncated"):
        decode(bytes(content[:-99]))


def test_an_mp3_without_a_stated_length(write):
    content = encoded("MP3/MPEG_LAYER_III").replace(b"Xing", bytes(4))
    assert measure(write("a.mp3", content))[0] == len(decode(content)[0]) > len(SIGNAL)


def test_tags_are_no_samples():
    latin = b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe4\xf6\xfc\0"
    assert len(decode(wav_bytes(bytes(4), before_data=latin) + latin)[0]) == 2
    assert len(decode(wav_bytes(b"") + latin)[0]) == 0
    for kind in FORMATS:
        assert len(decode(encoded(kind) + b"TAG" + b"x" * 125)[0]) == len(SIGNAL)
    assert len(decode(encoded("MP3/MPEG_LAYER_III") + bytes(3000))[0]) == pytest.approx(len(SIGNAL), abs=1152)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused(kind):
    content = encoded(kind)
    # What an MP3 lacks of its last frames cannot be told from the encoder's delay.
    late = [] if kind.startswith("MP3") else [len(content) * 9 // 10, len(content) - 4]
    for cut in [*(len(content) * tenths // 10 for tenths in range(7)), *late]:
        with pytest.raises(Error, match="truncated"):
            decode(content[:cut])


@pytest.mark.parametrize("kept", [0, 1024, 4096, 8192])
def test_a_wav_cut_between_packets_is_refused(kept):
    with pytest.raises(Error, match=f"it has {kept:,} of 20,000 bytes"):
        decode(tone(10_000)[: 44 + kept])


@pytest.mark.parametrize("kind", ["FLAC/PCM_24", "OGG/OPUS"])
def test_a_wrong_checksum_is_refused(kind):
    content = bytearray(encoded(kind))
    content[len(content) // 2] ^= 1
    with pytest.raises(Error, match="damaged"):
        decode(bytes(content))


@given(st.sampled_from(FORMATS), st.lists(st.tuples(st.integers(0, 120), st.integers(0, 255)), max_size=3))
def test_a_damaged_header_gives_samples_or_an_error(kind, changes):
    content = bytearray(encoded(kind, 3001))
    for position, byte in changes:
        content[position] = byte
    with contextlib.suppress(Error):
        assert np.isfinite(decode(bytes(content))[0]).all()


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(write, playlist):
    write("other.wav", tone(800))
    for read in (read_wav, measure):
        with pytest.raises(Error, match="no audio file"):
            read(write("a.m3u8", playlist))


def test_a_small_file_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr(audio_io, "_MAX_SAMPLES", 9000)
    assert len(decode(encoded("WAV/PCM_16"))[0]) == len(SIGNAL)
    with pytest.raises(Error, match="more than 9,000 samples"):
        decode(encoded("OGG/VORBIS"))


def test_pyav_is_imported_on_first_use_and_needs_no_other_package():
    code = (
        "import sys; sys.modules['soundfile'] = None\n"
        "from tflayers.datasets import open_dataset, read_wav\n"
        "assert 'av' not in sys.modules; print(len(read_wav(sys.stdin.buffer.read())[0]))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code], input=encoded("FLAC/PCM_24"))) == len(SIGNAL)


def muxed(container_format, codec, rate, repeats):
    frame = av.AudioFrame.from_ndarray(
        np.tile(SIGNAL, repeats * 3 // 2)[None].astype(np.float32), format="flt", layout="mono"
    )
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := io.BytesIO(), "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@functools.cache
def long_file(kind, repeats=6):
    if kind in ("WEBM", "MKA"):
        return muxed(*{"WEBM": ("webm", "libopus", 24000), "MKA": ("matroska", "flac", 22050)}[kind], repeats)
    container, subtype = kind.split("/")
    soundfile.write(file := io.BytesIO(), np.tile(SIGNAL, repeats), 16000, format=container, subtype=subtype)
    return file.getvalue()


@functools.cache
def whole(kind, rate):
    return decode(long_file(kind), rate)[0]


SEEKABLE = [*FORMATS, "WAV/IMA_ADPCM", "WEBM", "MKA"]


@given(st.sampled_from(SEEKABLE), st.sampled_from([8000, 16000, 22050]), st.floats(0, 6), st.none() | st.floats(0, 0.6))
@example(kind="WAV/PCM_16", rate=16000, start=1.0, seconds=0.0)
def test_a_segment_is_that_slice_of_the_whole_file(write, kind, rate, start, seconds):
    end = None if seconds is None else start + seconds
    expected = whole(kind, rate)[round(start * rate) : None if end is None else round(end * rate)]
    found = read_segment(write("a", long_file(kind)), start, end, rate)
    # Opus restarts its prediction after a seek.
    np.testing.assert_allclose(found, expected, atol=1e-3 if kind in ("OGG/OPUS", "WEBM") else 1e-5, strict=True)


@pytest.mark.parametrize("kind", [kind for kind in SEEKABLE if "ADPCM" not in kind])
def test_what_is_before_a_segment_is_not_decoded(write, monkeypatch, kind):
    decoded, frames = [], AudioStream._frames
    path = write("a", long_file(kind, 24))
    monkeypatch.setattr(
        AudioStream, "_frames", lambda self: (decoded.append(one.samples / self.rate) or one for one in frames(self))
    )
    read_segment(path, 28.0, 28.1)
    assert 0.1 < sum(decoded) < 10  # a page of Ogg or a cluster of Matroska holds some seconds


@pytest.mark.parametrize("rate", [None, 8000, 44100])
def test_blocks_join_to_the_whole_file(write, rate):
    blocks = list(read_blocks(write("a", long_file("FLAC/PCM_24")), rate))
    np.testing.assert_allclose(np.concatenate(blocks), whole("FLAC/PCM_24", rate), atol=1e-6, strict=True)
    assert len(blocks) > 10
