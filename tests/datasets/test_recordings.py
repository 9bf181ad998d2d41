import ast
import io
import zipfile
from unittest import mock

import numpy as np
import pytest
import soundfile

from tests.datasets.helpers import contents, tone
from tflayers.datasets import log_mel, open_dataset, read_wav
from tflayers.datasets.audio import ogg_zip
from tflayers.datasets.audio.features import AudioOptions, Features
from tflayers.errors import Error

TARGETS = {"class": "CharacterTargets", "labels": list('ab ,"')}
RAW = {"features": "raw", "peak_normalization": False}
LISTING = "[\n{'text': 'ab', 'duration': 0.1, 'file': 'x.wav', 'seq_name': 'first'},\n%s\n]\n"


def zip_options(listing, *, name="c.zip", second=None, **options):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("c.txt", listing)
        archive.writestr("c/x.wav", tone(800))
        archive.writestr("c/y.wav", second or tone(400))
    return {"class": "OggZipDataset", "path": name, "audio": RAW, "targets": TARGETS, **options}


@pytest.mark.parametrize("kind", ["raw", "mfcc", "log_mel", "db_mel_norm"])
def test_features_and_labels_are_those_of_returnn(shared, monkeypatch, kind):
    monkeypatch.chdir(shared / "formats" / "oggzip")
    stored = np.load("digits.features.npz")
    audio, targets = (ast.literal_eval(str(stored[f"options_{name}"])) for name in (kind, "targets"))
    dataset = open_dataset({"class": "OggZipDataset", "path": "digits.zip", "audio": audio, "targets": targets})
    tags = [dataset.tag(index) for index in range(len(dataset))]
    for number, tag in enumerate(stored["tags"]):
        # Vorbis decoders differ in the last bit, which shows in quiet bands. So the features get RETURNN's decoder.
        content = dataset.content(tags.index(tag))
        samples = soundfile.read(io.BytesIO(content))[0].astype(np.float32)
        np.testing.assert_allclose(read_wav(content)[0], samples, atol=1e-6)
        with mock.patch.object(ogg_zip, "decode", return_value=(samples, 8000)):
            np.testing.assert_allclose(dataset[tags.index(tag)]["data"], stored[f"{kind}_{number}"], atol=2e-5)
        assert dataset[tags.index(tag)]["classes"].tolist() == stored[f"classes_{number}"].tolist()
    assert dataset.lengths("data").tolist() == [len(seq["data"]) for seq in dataset]


def test_a_renamed_zip_with_its_list_in_any_form(save):
    with open(save("listing", LISTING % "{'text': 'b a', 'duration': 0.05, 'file': 'y.wav'},"), "rb") as listing:
        dataset = open_dataset(zip_options(listing.read(), name="renamed.zip"))
    found = [(tag, len(seq["data"]), seq["classes"], bytes(seq["orth"])) for tag, seq in contents(dataset)]
    assert found == [("first", 800, [0, 1], b"ab"), ("y.wav", 400, [1, 2, 0], b"b a")]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{'text': 'q', 'duration': 1, 'file': 'y.wav'}", "c.zip/c.txt, line 3, sequence 'y.wav': 'q' is not in"),
        ("{'text': 'a', 'duration': 1, 'file': 'z.wav'}", "c.zip/c.txt, line 3: the zip holds no file 'c/z.wav'"),
        ("{'text': 'a', 'file': 'y.wav'}", "line 3: the entry has no 'duration'"),
        ("{'text': 'a', 'duration': -1, 'file': 'y.wav'}", "line 3: 'duration' must be the length in seconds"),
        ("{'duration': 1, 'file': 'y.wav'}", "line 3, sequence 'y.wav': there is no transcript"),
    ],
)
def test_a_bad_entry_is_named_on_opening(write, entry, message):
    with pytest.raises(Error, match=message):
        open_dataset(zip_options(LISTING % entry))


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (b"OggS" + bytes(99), "this is damaged"),
        (tone(99)[:-9], "the audio is truncated"),
    ],
    ids=range(2),
)
def test_bad_audio_is_named_on_reading(write, audio, message):
    dataset = open_dataset(zip_options(LISTING % "{'text': '', 'duration': 1, 'file': 'y.wav'}", second=audio))
    with pytest.raises(Error, match=f"c.zip, sequence 'y.wav': {message}"):
        dataset[1]


def test_augmentation_follows_seed_epoch_and_sequence(write):
    def noisy(audio, sample_rate, random_state):
        return audio[:5] + random_state.normal(size=5)

    options = zip_options(LISTING % "{'text': '', 'duration': 1, 'file': 'y.wav'}", audio={**RAW, "pre_process": noisy})

    def read(index, epoch, seed, **more):
        return tuple(open_dataset(options | more).read_in_epoch(index, ["data"], epoch, seed)["data"].ravel())

    assert len({read(0, 1, 1), read(0, 1, 1), read(1, 1, 1), read(0, 2, 1), read(0, 1, 2)}) == 4
    assert read(0, 1, 1, fixed_random_seed=3) == read(0, 2, 5, fixed_random_seed=3)


def features(samples, **options):
    return Features(AudioOptions.parse(options))(np.asarray(samples, np.float32), 8000, "tag", (0,))


def test_the_steps_after_the_features(save):
    squares = np.arange(12.0) ** 2
    derived = features(squares, **RAW, with_delta=2)
    np.testing.assert_allclose(derived[:, 1:], np.stack([2 * np.arange(12).clip(4, 7), np.full(12, 2)], 1), atol=1e-5)
    assert features([1, 2, 3], **RAW, join_frames=2).tolist() == [[1, 2], [3, 3]]
    assert features([2, 4, 8], features="raw", preemphasis=0.5).ravel().tolist() == pytest.approx([1 / 3, 0.5, 1])
    assert features([3, 5], **RAW, norm_mean=save("mean", "1.0e+00\n"), norm_std_dev=2).tolist() == [[1], [2]]
    assert features([3, 5], **RAW, post_process=lambda x, seq_name: x * len(seq_name)).tolist() == [[9], [15]]


@pytest.mark.parametrize("count", [0, 1, 79, 80, 1000])
@pytest.mark.parametrize(
    "options", [{}, {"window_len": 0.0251, "join_frames": 3, "with_delta": 2, "norm_std_dev": "per_seq"}]
)
def test_lengths_are_foreseen_and_silence_is_finite(count, options):
    found, extractor = features(np.zeros(count), **options), Features(AudioOptions.parse(options))
    assert found.shape == (extractor.lengths(np.array([count]), 8000)[0], extractor.dim)
    assert np.isfinite(found).all()


@pytest.fixture
def folder(write):
    write("corpus/sub/x.wav", tone(800))
    soundfile.write(flac := io.BytesIO(), np.ones((400, 2)) * [0.5, 0], 8000, format="FLAC")
    write("corpus/y.flac", flac.getvalue())
    return {"class": "AudioDataset", "path": "corpus", "audio": RAW, "targets": TARGETS}


def texts(options):
    dataset = open_dataset(options)
    return {tag: (len(seq["data"]), bytes(seq["orth"]).decode()) for tag, seq in contents(dataset)}


def test_a_folder_with_transcripts_beside_the_audio(folder, save):
    save("corpus/sub/x.txt", "a b\nab\n")
    with pytest.raises(Error, match=r"y.flac: there is no transcript. Put it in y.txt"):
        open_dataset(folder)
    save("corpus/1-2.trans.txt", "y b, a\n")
    assert texts(folder) == {"sub/x": (800, "a b ab"), "y": (400, "b, a")}


@pytest.mark.parametrize(
    "manifest",
    [
        'sub/x.wav\t"a" b\ny.flac\tb, a\n',
        'sub\\x.wav|"a" b\n./y.flac|b, a\n',
        'Title\nsize,Transcript,File Name\n1,"""a""\nb",sub/x.wav\n,,\n2,"b, a",y.flac\n',
        'path;text;\nsub/x.wav;"""a"" b";\ny.flac;b, a;\n',
        '# by hand\n{"audio_filepath": "corpus/sub/x.wav", "text": "\\"a\\" b"}\n{"file": "y.flac", "text": "b, a"}\n',
        '[{"file": "sub/x.wav", "text": "\\"a\\" b"},\n{"file": "y.flac", "text": "b, a"}]\n',
    ],
    ids=range(6),
)
def test_manifests(folder, save, manifest):
    found = texts({**folder, "path": save("corpus/list", manifest)})
    assert {tag.removeprefix("corpus/"): one for tag, one in found.items()} == {
        "sub/x": (800, '"a" b'),
        "y": (400, "b, a"),
    }


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("file,text\n\ny.flac,b, a\n", "line 3: the columns are 'file', 'text', but this line has 3"),
        ('file,text\ny.flac,"b\ny.flac,a\n', "line 2: a quote is out of place or never closed"),
        ('file,text\ny.flac,"b\ny.flac,a"\n', "line 2: a stray quote joins several rows"),
        ("y.flac\ta\nz.wav\ta\n", "line 2: there is no file 'z.wav'"),
        ("y.flac\ta\ny.flac\tq\n", "line 2, sequence 'y': 'q' is not in"),
        ("file,words\ny.flac,a\n", "line 2, sequence 'y': there is no transcript"),
        (
            '{"file": "y.flac", "text": "a", "start": 2}',
            "line 1: 'start' is '2'. Reading a part of a file is not supported",
        ),
        ('{"file": "y.flac", "text": "a"}\n{"file": "y', "line 2: this is neither JSON"),
        ("one\ty.flac\ta\n", "this is no manifest"),
        ("file,text\n", "there are no audio files"),
    ],
)
def test_bad_manifests(folder, write, manifest, message):
    with pytest.raises(Error, match=f"corpus/list.*{message}"):
        open_dataset({**folder, "path": write("corpus/list", manifest)})


def test_channels_are_averaged_and_the_first_file_gives_the_rate(folder, write):
    write("corpus/z.wav", tone(900, rate=24000))
    dataset = open_dataset({**folder, "targets": None})
    assert dataset[0]["data"][0] == pytest.approx(0.25)
    assert (dataset.tag(1), len(dataset[1]["data"]), dataset.lengths("data")[1]) == ("z", 300, 300)


def test_read_wav_and_log_mel_give_the_features_of_a_dataset(folder):
    options = {"class": "AudioDataset", "path": "corpus/sub", "audio": {"features": "log_mel_filterbank"}}
    np.testing.assert_allclose(open_dataset(options)[0]["data"], log_mel(*read_wav("corpus/sub/x.wav")), atol=1e-5)
