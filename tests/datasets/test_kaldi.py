import wave

import numpy as np
import pytest

from tests.datasets.helpers import tone
from tflayers.datasets import open_dataset, read_wav
from tflayers.errors import Error

OPTIONS = {
    "class": "AudioDataset",
    "path": "data/train",
    "audio": {"features": "raw", "peak_normalization": False},
    "targets": {"class": "Utf8ByteTargets"},
}


@pytest.fixture(autouse=True)
def folder(write):
    write("data/audio/a b.wav", tone(8000)), write("data/audio/c.wav", tone(4000, pitch=0.1))
    write("data/train/wav.scp", "one ../audio/a b.wav\ntwo\tdata/audio/c.wav\n")
    write("data/train/text", "two\none A  B\n")


@pytest.mark.parametrize("path", ["data/train", "data/train/wav.scp"])
def test_paths_start_at_the_folder_or_the_working_one(path):
    dataset = open_dataset(OPTIONS | {"path": path})
    found = [(dataset.tag(index), len(seq["data"]), bytes(seq["orth"].tolist())) for index, seq in enumerate(dataset)]
    assert found == [("one", 8000, b"A B"), ("two", 4000, b"")]


def test_segments(save):
    save("data/train/wav.scp", "one ../audio/a b.wav\n")
    save("data/train/segments", "x one 0.25 0.5\ny one 0.5 -1\nz one 0.75 1.1 0\n")
    save("data/train/text", "x A\ny B\nz C\n")
    dataset, whole = open_dataset(OPTIONS), read_wav("data/audio/a b.wav")[0]
    for seq, expected in zip(dataset, (whole[2000:4000], whole[4000:], whole[6000:]), strict=True):
        np.testing.assert_array_equal(seq["data"][:, 0], expected)
    assert dataset.lengths("data").tolist()[:2] == [2000, 4000]


def test_the_sides_of_a_call_read_their_own_channels(write):
    with wave.open("data/train/call.wav", "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.tile(np.array([2**13, -(2**14)], "<i2"), 800).tobytes())
    write("data/train/wav.scp", "one call.wav\ntwo call.wav\nmono ../audio/c.wav\n")
    write("data/train/reco2file_and_channel", "one call A\ntwo call B\nmono other B\ngone call A\n")
    one, two, mono = (seq["data"] for seq in open_dataset(OPTIONS | {"targets": None}))
    assert (set(one.flat), set(two.flat), len(mono)) == ({0.25}, {-0.5}, 4000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wav.scp", "one touch ran |\ntwo x", r"wav.scp, line 1: 'touch ran \|' is a piped command"),
        ("wav.scp", "one a.ark:17\ntwo x", "wav.scp, line 1: 'a.ark:17' is an offset into an ark file"),
        ("wav.scp", "one x.wav\ntwo x", "wav.scp, line 1: there is no file 'x.wav'"),
        ("wav.scp", "one x\none y", "wav.scp, line 2: the ID 'one' is also in line 1"),
        ("text", "one A", "wav.scp, line 2: 'two' has no transcript in data/train/text"),
        ("text", "one A\ntwo B\nsix C", "text, line 3: 'six' has no audio in data/train/wav.scp"),
        ("segments", "one six 0 1\ntwo two 0 1", "segments, line 1: the recording 'six' is not in"),
        ("segments", "one one 0,5 1\ntwo two 0 1", "segments, line 1: the start must be in seconds"),
        ("segments", "one one 1 0.5\ntwo two 0 1", "segments, line 1: the end 0.5 is not after the start 1"),
        ("segments", "one one 1\ntwo two 0 1", "segments, line 1: a line holds"),
        ("segments", "one one 0 1\ntwo two 0 2", "c.wav, sequence 'two': .* the file has only 0.50 seconds"),
        ("segments", "one one 3 -1\ntwo two 0 -1", "b.wav, sequence 'one': .* the file has only 1.00 seconds"),
        ("segments", "one one 0 1 1\ntwo two 0 -1", "there is no channel 1"),
        ("utt2dur", "one long", "utt2dur, line 1: the duration must be in seconds"),
    ],
)
def test_mistakes(write, name, content, message):
    write(f"data/train/{name}", content)
    with pytest.raises(Error, match=message):
        list(open_dataset(OPTIONS))
