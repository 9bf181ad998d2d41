import os
import re
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.datasets.helpers import wav_bytes
from tflayers.datasets import HDFDataset, log_mel, read_wav

main = runpy.run_path(str(Path(__file__).parents[2] / "tools/wav_to_hdf.py"))["main"]

TAGS = ["no_0.wav", "sub/ja_1.WAV", "yes_0.wav", "yes_1.wav"]


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    files = {tag: wav_bytes(rng.integers(-9000, 9000, 800, dtype="<i2").tobytes()) for tag in TAGS}
    for name, content in (files | dict.fromkeys(["._no_0.wav", "__MACOSX/x_0.wav", "notes.txt"], b"junk")).items():
        Path("wavs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("wavs", name).write_bytes(content)


def fails(capsys, *arguments):
    before = sorted(os.listdir())
    assert main(arguments) == 2
    assert sorted(os.listdir()) == before
    return capsys.readouterr().err


@pytest.mark.parametrize("source", ["wavs", "wavs.zip"])
def test_features_and_tags(source, capsys):
    shutil.make_archive("wavs", "zip", "wavs")
    assert main([source, "out.hdf", "--num-filters", "12"]) == 0
    assert "4 sequences, 44 frames" in capsys.readouterr().out
    dataset = HDFDataset("out.hdf")
    assert [dataset.tag(i) for i in range(len(dataset))] == TAGS
    for tag, sequence in zip(TAGS, dataset, strict=True):
        np.testing.assert_array_equal(sequence["data"], log_mel(*read_wav(f"wavs/{tag}"), num_filters=12))


def test_splits_number_the_classes_alike():
    for option, classes in [("--only", [[1], [2]]), ("--skip", [[0], [2]])]:
        assert main(["wavs", "out.hdf", "--label", "^([a-z]+)_", option, r"_0\."]) == 0
        dataset = HDFDataset("out.hdf")
        assert dataset.labels == {"classes": ["ja", "no", "yes"]}
        assert [sequence["classes"].tolist() for sequence in dataset] == classes


def test_patterns_and_classes_ignore_how_accents_are_stored():
    for name in ("ne\u0301_0.wav", "n\u00e9_1.wav", "ne\u0301_2.wav"):
        shutil.copy("wavs/no_0.wav", f"wavs/{name}")
    assert main(["wavs", "out.hdf", "--label", "^(.+)_", "--only", "e\u0301", "--skip", "\u00e9_2"]) == 0
    dataset = HDFDataset("out.hdf")
    assert [dataset.labels["classes"][sequence["classes"][0]] for sequence in dataset] == ["n\u00e9"] * 2


def test_a_class_may_hold_spaces_and_the_file_has_no_further_keys():
    shutil.copy("wavs/no_0.wav", "wavs/not  now_0.wav")
    assert main(["wavs", "out.hdf", "--label", "^(.+)_", "--only", "now"]) == 0
    dataset = HDFDataset("out.hdf")
    assert (dataset.labels["classes"][dataset[0]["classes"].item()], [*dataset.keys]) == (
        "not  now",
        ["data", "classes"],
    )


def test_members_of_a_zip_are_only_tags_whatever_their_paths_say(tmp_path):
    tags = ["../up.wav", f"{tmp_path}/absolute.wav"]
    with zipfile.ZipFile("odd.zip", "w") as archive:
        for tag in tags:
            archive.writestr(tag, wav_bytes(bytes(20)))
    assert main(["odd.zip", "out.hdf"]) == 0
    assert [HDFDataset("out.hdf").tag(index) for index in range(2)] == tags
    assert sorted(os.listdir()) == ["odd.zip", "out.hdf", "wavs"]


def test_normalize():
    assert main(["wavs", "out.hdf", "--normalize"]) == 0
    features = HDFDataset("out.hdf")[0]["data"]
    np.testing.assert_allclose([features.mean(0), features.var(0)], [[0] * 40, [1] * 40], atol=1e-5)


@pytest.mark.parametrize("samples", [0, 1, 79])
def test_silent_and_short_audio_is_normalized_to_zeros(samples):
    Path("wavs/silent.wav").write_bytes(wav_bytes(bytes(2 * samples)))
    assert main(["wavs", "out.hdf", "--normalize", "--only", "silent"]) == 0
    np.testing.assert_array_equal(HDFDataset("out.hdf")[0]["data"], np.zeros((min(samples, 1), 40)))


def test_linked_folders_are_read_once():
    Path("wavs/sub/again").symlink_to("..")
    assert main(["wavs", "out.hdf"]) == 0
    assert len(HDFDataset("out.hdf")) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent: there is no such file"),
        (["wavs/notes.txt"], "notes.txt: this is not a whole zip file"),
        (["out.hdf"], "this is the source"),
        (["wavs", "--only", "maybe"], "leave none of the 4 WAV files"),
        (["wavs", "--skip", "("], "not a regular expression"),
        (["wavs", "--label", "yes"], "has no group"),
        (["wavs", "--label", "(yes)"], "no_0.wav: the label pattern '(yes)' finds no class"),
        (["wavs", "--step-len", "10"], "'step_len' must be seconds"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert message in fails(capsys, arguments[0], "out.hdf", *arguments[1:])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (wav_bytes(bytes(20))[:-4], "the audio is truncated"),
        (wav_bytes(bytes(2**20)), "the file is larger than 1 MB"),
    ],
    ids=["truncated", "large"],
)
def test_a_bad_file_leaves_no_output(capsys, content, message):
    Path("wavs/z.wav").write_bytes(content)
    assert re.search(f"wavs/z.wav.*: {message}", fails(capsys, "wavs", "out.hdf", "--max-megabytes", "1"))


def test_a_zip_that_unpacks_to_too_much(capsys):
    with zipfile.ZipFile("big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(6):
            archive.writestr(f"{number}.wav", wav_bytes(bytes(2**19)))
    assert "unpacks to 3 MB" in fails(capsys, "big.zip", "out.hdf", "--max-megabytes", "1")


def test_a_damaged_zip_member(capsys):
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr("a.wav", wav_bytes(b"samples!"))
    Path("bad.zip").write_bytes(Path("bad.zip").read_bytes().replace(b"samples!", b"samples?"))
    assert "bad.zip: 'a.wav' cannot be unpacked" in fails(capsys, "bad.zip", "out.hdf")
