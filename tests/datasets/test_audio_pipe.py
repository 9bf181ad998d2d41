import contextlib
import io
import os
import struct
import threading

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tflayers import Error
from tflayers.datasets.audio.audio_io import decode
from tflayers.datasets.audio.audio_pipe import open_pipe

SAMPLES = (np.sin(np.arange(24000) / 9) * 9000).astype(np.int16)


def encoded(form, codec, layout="mono"):
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, 8000, layout=layout)
        frame = av.AudioFrame.from_ndarray(SAMPLES[None], "s16", layout)
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def wav(riff_size, data_size, after=b""):
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, 8000, 16000, 2, 16)
    return (
        struct.pack("<4sI4s24s4sI", b"RIFF", riff_size, b"WAVE", form, b"data", data_size) + SAMPLES.tobytes() + after
    )


class Trickle(io.RawIOBase):
    def __init__(self, content):
        self._file = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._file.readinto(memoryview(buffer)[:1001])


def piped(content, raw_rate=None):
    with open_pipe(io.BufferedReader(Trickle(content)), raw_rate) as (rate, blocks):
        return np.concatenate([np.zeros(0), *blocks]), rate


@pytest.mark.parametrize(
    "kind",
    [*(f"wav pcm_{one}" for one in ("u8", "s24le", "s32le", "f32le", "mulaw")), "wav pcm_s16le stereo", "flac flac"],
)
def test_a_pipe_gives_what_the_file_does(kind):
    content = encoded(*kind.split())
    np.testing.assert_equal(piped(content), decode(content))


@pytest.mark.parametrize(
    "content",
    [
        wav(0xFFFFFFFF, 0xFFFFFFFF),
        wav(0x80000024, 0x80000000),
        wav(0, 0),
        wav(136, 100),
        wav(48048, 48000, b"LIST\4\0\0\0INFO"),
    ],
    ids=["ffmpeg", "arecord", "zeros", "first block", "trailing chunk"],
)
def test_the_length_in_a_wav_header_may_be_anything(content):
    np.testing.assert_equal(piped(content), (SAMPLES / 2**15, 8000))


@pytest.mark.parametrize("kind", ["mp3 mp3", "ogg libopus", "adts aac"])
def test_compressed_formats(kind):
    (got, rate), content = piped(encoded(*kind.split())), encoded(*kind.split())
    want = decode(content, rate)[0]
    np.testing.assert_allclose(got[: len(want)], want, atol=1e-4)


def test_raw_samples():
    np.testing.assert_equal(piped(SAMPLES.tobytes() + b"x", 100), (SAMPLES / 2**15, 100))
    with pytest.raises(Error, match="give --raw RATE"):
        piped(SAMPLES.tobytes())
    with pytest.raises(Error, match="the input is empty"):
        piped(b"")


@pytest.mark.parametrize(("content", "size"), [(wav(0, 0), 100), (encoded("au", "pcm_s16be"), 9000)], ids=["wav", "au"])
def test_samples_come_before_the_pipe_is_closed(content, size):
    reading, writing = os.pipe()
    os.write(writing, content[:size])
    (closing := threading.Timer(60, os.close, [writing])).start()
    with open(reading, "rb") as pipe, open_pipe(pipe) as (_, blocks):
        assert len(next(blocks)) and closing.is_alive()
    closing.cancel()
    os.close(writing)


@given(st.integers(0, 43), st.binary(min_size=1, max_size=4), st.integers(0, 200))
def test_a_damaged_header_gives_samples_or_an_error(place, damage, size):
    content = bytearray(wav(0, 0)[:size])
    content[place : place + len(damage)] = damage
    with contextlib.suppress(Error):
        assert np.isfinite(piped(bytes(content))[0]).all()
