import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.helpers import wav_bytes
from tflayers.datasets import log_mel, read_wav
from tflayers.datasets.audio import log_mel as audio
from tflayers.errors import Error

PCM16 = struct.pack("<4h", -32768, 0, 16384, 8192)
NOISE = np.random.default_rng(0).normal(size=2000).astype(np.float32)


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(
    ("encoding", "bits", "data"),
    [
        (1, 8, bytes([0, 128, 192, 160])),
        (1, 16, PCM16),
        (1, 24, bytes.fromhex("000080 000000 000040 000020")),
        (1, 32, struct.pack("<4i", -(2**31), 0, 2**30, 2**29)),
        (3, 32, struct.pack("<4f", -1, 0, 0.5, 0.25)),
        (3, 64, struct.pack("<4d", -1, 0, 0.5, 0.25)),
    ],
)
def test_encodings(encoding, bits, data, extensible):
    options = {"encoding": encoding, "bits": bits, "extensible": extensible}
    samples, rate = read_wav(wav_bytes(data, rate=22050, **options))
    assert (samples.tolist(), samples.dtype, rate) == ([-1, 0, 0.5, 0.25], np.float32, 22050)
    assert read_wav(wav_bytes(data, channels=2, **options))[0].tolist() == [-0.5, 0.375]
    assert read_wav(wav_bytes(b"", **options))[0].shape == (0,)


def test_odd_chunks_and_open_ended_data(tmp_path):
    content = wav_bytes(PCM16, before_data=b"JUNK\3\0\0\0abc\0").replace(b"data\x08\0\0\0", b"data\xff\xff\xff\xff")
    (tmp_path / "a.wav").write_bytes(content)
    assert read_wav(tmp_path / "a.wav")[0].tolist() == [-1, 0, 0.5, 0.25]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"OggS" + bytes(40), "no audio file"),
        (wav_bytes(PCM16)[:-2], "truncated or damaged: it has 6 of 8 bytes"),
        (wav_bytes(PCM16)[:38], "damaged or truncated"),
        (wav_bytes(PCM16, encoding=0x7777), "no audio in a known encoding"),
        (wav_bytes(PCM16, rate=0), "damaged"),
        (wav_bytes(PCM16, rate=10**7), "header is damaged"),
        (wav_bytes(struct.pack("<f", np.nan), bits=32, encoding=3), "NaN"),
        ("absent.wav", "absent.wav: the file cannot be read"),
    ],
    ids=range(8),
)
def test_bad_files(source, message):
    with pytest.raises(Error, match=message):
        read_wav(source)


@given(st.integers(0, 51), st.integers(0, 255), st.integers(0, 52))
def test_damage_gives_samples_or_an_error(position, byte, cut):
    content = bytearray(wav_bytes(PCM16))
    content[position] = byte
    for damaged in (content, content[:cut]):
        with contextlib.suppress(Error):
            assert np.isfinite(read_wav(bytes(damaged))[0]).all()


@pytest.mark.parametrize("j", [0, 1])
def test_log_mel_matches_returnn(shared, j):
    expected = np.load(shared / "formats/oggzip/digits.features.npz")
    features = log_mel(expected[f"raw_{j}"], 8000, num_filters=20)
    np.testing.assert_allclose(features, expected[f"log_mel_{j}"], atol=1e-5, strict=True)


def test_a_tone_peaks_in_its_filter():
    # 1 kHz is mel 15 of 35.16, and 41 steps span the scale: nearest to the 17th and 18th centres.
    features = log_mel(np.sin(2 * np.pi * 1000 * np.arange(8000) / 8000), 8000)
    assert features.shape == (101, 40)
    assert set(np.argsort(features[50])[-2:]) == {16, 17}


def test_volume_matters_only_without_peak_normalization():
    np.testing.assert_allclose(log_mel(NOISE / 64, 8000), log_mel(NOISE, 8000), atol=1e-5)
    loud, quiet = (log_mel(NOISE * gain, 8000, peak_normalization=False) for gain in (20, 10))
    np.testing.assert_allclose(loud - quiet, np.log(4), atol=1e-5)


def test_blocks_do_not_show(monkeypatch):
    whole = log_mel(NOISE, 8000)
    monkeypatch.setattr(audio, "_SAMPLES_PER_BLOCK", 700)
    np.testing.assert_allclose(log_mel(NOISE, 8000), whole, atol=1e-6)


@pytest.mark.parametrize("rate", [8000, 22050])
@pytest.mark.parametrize(("num_samples", "num_frames"), [(0, 0), (1, 1), (79, 1)])
def test_silent_and_short_audio(rate, num_samples, num_frames):
    features = log_mel(np.zeros(num_samples), rate)
    np.testing.assert_allclose(features, np.full((num_frames, 40), np.log(1e-3), np.float32), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_len": 25}, "window_len is in seconds"),
        ({"step_len": 0}, "step_len is in seconds"),
        ({"num_filters": 0}, "'num_filters' must be"),
        ({"samples": np.zeros((9, 2))}, "Average the channels"),
        ({"samples": [np.inf]}, "infinite"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Error, match=message):
        log_mel(**{"samples": NOISE, "rate": 8000} | options)
