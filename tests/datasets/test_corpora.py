"""The layouts of NeMo, lhotse, SpeechBrain, Common Voice and LJSpeech, plain folders, and loose files."""

import builtins
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.helpers import tone, wav_bytes
from tflayers.config.loading import config_from_settings
from tflayers.datasets import open_dataset
from tflayers.errors import Error, NetworkWarning
from tflayers.training.data_loader import DataLoader

RAW = {"features": "raw", "peak_normalization": False}
BYTES = {"class": "Utf8ByteTargets"}


@pytest.fixture(autouse=True)
def recordings(write):
    """Each sample is its own number. The second channel has 10,000 more."""
    ramp = np.arange(16_000, dtype="<i2")
    write("c/audio/a.wav", wav_bytes(ramp.tobytes()))
    write("c/audio/two.wav", wav_bytes(np.stack([ramp, ramp + 10_000], 1).tobytes(), channels=2))


def options_of(path, **options):
    return {"class": "AudioDataset", "path": path, "audio": RAW, "targets": BYTES, **options}


def read(path, **options):
    """Each sequence's tag, first sample, length and transcript."""
    dataset = open_dataset(options_of(path, **options))
    return [
        (dataset.tag(index), seq["data"][0, 0] * 2**15, len(seq["data"]), dataset.transcript(index, "classes"))
        for index, seq in enumerate(dataset)
    ]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_nemo(save):
    parts = [
        {"duration": 1.98},
        {"offset": 0.5, "duration": 1},
        {"offset": 1.5},
        {"offset": 0, "duration": 0.25},
        {"offset": None, "duration": 1.0},
    ]
    manifest = save("c/m.json", lines(*({"audio_filepath": "audio/a.wav", "text": "x", **part} for part in parts)))
    assert read(manifest) == [
        ("audio/a", 0, 16_000, "x"),
        ("audio/a@0.5", 4000, 8000, "x"),
        ("audio/a@1.5", 12_000, 4000, "x"),
        ("audio/a", 0, 2000, "x"),
        ("audio/a", 0, 8000, "x"),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"file": "audio/a.wav", "duration": 1.5}, "'duration' is '1.5', but the file has 2.00 seconds"),
        ({"file": "audio/a.wav", "offset": 500, "duration": 1000}, "the file has only 2.00 seconds"),
        ({"file": "audio/a.wav", "offset": 0.5, "end": 1}, "'end' is '1'"),
        ({"audio_filepath": "audio/a.wav", "duration": 9}, "the file has only 2.00 seconds"),
        ({"ID": "x", "duration": 1, "wav": "audio/a.wav", "start": 1, "stop": 2}, "must be whole numbers of samples"),
        *(
            ({"file": "audio/a.wav", "offset": bad}, "'offset' must be in seconds")
            for bad in ("0,5", -1, "n/a", np.nan)
        ),
        ({"file": "audio/a.wav", "offset": 1, "duration": "n/a"}, "'duration' must be in seconds"),
    ],
)
def test_times_that_do_not_fit_the_file(write, row, message):
    with pytest.raises(Error, match=message):
        read(write("c/m.json", lines(row | {"text": "x"})))


def test_speechbrain(save):
    table = (
        "ID,duration,wav,start,stop,channel,spk_id,wrd\n"
        'u1,0.5,$data_root/audio/a.wav,8000,12000,,s,"A, B"\n'
        "u2,2.0,$data_root/audio/a.wav,0,0,,s,C\n"
        "u3,1.0,{data_root}/audio/two.wav,1,8001,B,s,D\n"
    )
    expected = [("u1", 8000, 4000, "A, B"), ("u2", 0, 16_000, "C"), ("u3", 10_001, 8000, "D")]
    assert read(save("c/t.csv", table)) == read(save("save/t.csv", table), data_root=Path("c")) == expected
    assert read("c/t.csv", audio=RAW | {"sample_rate": 16000})[0][1:3] == (pytest.approx(8000, abs=0.1), 8000)
    with pytest.raises(Error, match=r"t.csv, line \d: there is no file '\$data_root/audio/a.wav'.* set 'data_root'"):
        read("save/t.csv")


def supervision(start, text, channel=0, duration=0.2):
    return {"id": text, "recording_id": "r", "start": start, "duration": duration, "channel": channel, "text": text}


def cut(recording=(), **fields):
    sources = [
        {"type": "file", "channels": [0], "source": "c/audio/a.wav"},
        {"type": "file", "channels": [1, 2], "source": "audio/two.wav"},
    ]
    return {
        "id": "cut",
        "start": 0.5,
        "duration": 1.0,
        "channel": 0,
        "supervisions": [supervision(0.5, "b"), supervision(0, "a"), supervision(0, "other", 2)],
        "recording": {"id": "r", "sources": sources, "sampling_rate": 8000, "duration": 2.0, **dict(recording)},
        "type": "MonoCut",
        **fields,
    }


def test_lhotse(save):
    resampled = {"transforms": [{"name": "Resample", "kwargs": {}}]}
    cuts = lines(cut(), cut(resampled, channel=2), cut(type="MultiCut", channel=[1, 2]))
    expected = [("cut", 4000, 8000, "a b"), ("cut", 14_000, 8000, "other"), ("cut", 9000, 8000, "other")]
    assert read(save("c/cuts.jsonl", cuts)) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": "x", "type": "MixedCut", "tracks": []}, "the cut type 'MixedCut' is not supported"),
        (cut({"transforms": [{"name": "Speed"}]}), "the transform 'Speed' is not supported"),
        (cut({"sources": [{"type": "command", "channels": [0], "source": "true"}]}), "the source type 'command'"),
        (cut({"sources": [{"type": "url", "channels": [0], "source": "x"}]}), "the source type 'url'"),
        (cut(type="MultiCut", channel=[0, 1]), "no single file"),
        (cut(supervisions=[supervision(0.9, "late")]), "the supervision 'late' reaches beyond its cut"),
        (cut(supervisions=[supervision(-0.1, "early")]), "the supervision 'early' reaches beyond its cut"),
        (cut(supervisions=[]), "there is no transcript"),
        ({name: value for name, value in cut().items() if name != "recording"}, "lacks the field 'recording'"),
        (supervision(0, "a"), "this is a recording or supervision of lhotse"),
    ],
)
def test_cuts_that_are_refused(write, row, message):
    with pytest.raises(Error, match=f"cuts.jsonl, line 1.*{message}"):
        read(write("c/cuts.jsonl", lines(row)))


VALUES = st.recursive(
    st.none() | st.integers(-1, 9999) | st.floats() | st.text("a1.", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["sources", "start", "text"]), inner),
    max_leaves=3,
)
ROWS = [cut(), {"ID": "x", "duration": 1, "wav": "audio/a.wav", "start": 0, "stop": 8000, "wrd": "a", "offset": None}]


@given(st.sampled_from([(row, name) for row in ROWS for name in row]), VALUES)
def test_any_value_in_a_field_gives_a_sequence_or_an_error(write, where, value):
    row, name = where
    try:
        (seq,) = open_dataset(options_of(write("c/m.jsonl", lines(row | {name: value}))))
    except Error as error:
        assert "m.jsonl, line 1" in str(error) or ".wav" in str(error)
    else:
        assert len(seq["data"]) <= 16_000


def test_ljspeech(write, save):
    write("lj/wavs/LJ001-0001.wav", tone(80)), write("lj/wavs/LJ001-0002.wav", tone(90))
    save("lj/metadata.csv", 'LJ001-0001|"In 1455, he|"In fourteen fifty-five, he\nLJ001-0002|said."|\n')
    expected = [("LJ001-0001", 0, 80, '"In fourteen fifty-five, he'), ("LJ001-0002", 0, 90, 'said."')]
    assert read("lj") == read("lj/metadata.csv") == expected
    assert read(save("lj/quoted.csv", '"LJ001-0002"|"said."""\n')) == expected[1:]


def test_common_voice(write):
    write("cv/clips/a.mp3", tone(800)), write("cv/clips/b.mp3", tone(400))
    table = write("cv/validated.tsv", 'client_id\tpath\tsentence\tsegment\n1\ta.mp3\t"No\t\n2\tb.mp3\tYes."\t\n')
    write("cv/clip_durations.tsv", "clip\tduration[ms]\na.mp3\t125\n")
    assert read("cv") == read(table) == [("a", 0, 800, '"No'), ("b", 0, 400, 'Yes."')]
    assert open_dataset(options_of(table)).lengths("data").tolist() == [1000, 400]
    write("cv/test.tsv", "client_id\tpath\tsentence\n")
    with pytest.raises(Error, match=r"has several tables\. Give one as 'path'"):
        read("cv")


def test_a_loose_file(write):
    assert read("c/audio/a.wav", targets=None) == [("a", 0, 16_000, None)]
    write("b.dat", tone(80)), write("b.txt", "one\n")
    assert read("b.dat") == [("b", 0, 80, "one")]
    with pytest.raises(Error, match=r"absent\.wav: there is no such file"):
        read("absent.wav")


def test_no_audio_in_a_folder_is_skipped_in_silence(write):
    for name in ("a.M4A", "b.webm", "c", "d.bin"):
        write(f"f/{name}", tone(80))
    write("f/README", "RIFF is a format"), write("f/e.ini", "{}".encode("utf-16"))
    assert [tag for tag, *_ in read("f", targets=None)] == ["a", "b", "c", "d"]
    write("f/metadata.csv", "file,text\nb.webm,x\n")
    with pytest.warns(NetworkWarning, match="leaves out 1 of the audio files in its folder, first f/a.M4A"):
        read("f")
    with warnings.catch_warnings(action="error"):
        read("f/metadata.csv")
    write("g/a.wma", bytes(99))
    with pytest.raises(Error, match=r"a\.wma: this is damaged or truncated, or no audio file"):
        read("g", targets=None)


@pytest.mark.parametrize(
    "files",
    [
        {"m": lines(*[{"audio_filepath": "audio/a.wav", "duration": 2, "text": "x"}] * 9)},
        {"m": lines(*[{"file": "audio/a.wav", "offset": 1, "duration": 1, "text": "x"}] * 9)},
        {"m": lines(*[cut()] * 9)},
        {"m": "file\tduration\ttext\n" + "audio/a.wav\t2.0\tx\n" * 9},
        {"m": "ID,duration,wav,start,stop,wrd\n" + "u,1,audio/a.wav,0,8000,x\n" * 9},
        {"wav.scp": "r audio/a.wav", "segments": "u r 0 1", "text": "u x"},
        {"wav.scp": "u audio/a.wav", "utt2dur": "u 2", "text": "u x"},
    ],
)
def test_planning_an_epoch_opens_no_audio_if_durations_are_given(write, monkeypatch, files):
    path, *_ = [write(f"c/{name}", text) for name, text in files.items()]
    opened, real_open = [], builtins.open
    monkeypatch.setattr(
        builtins, "open", lambda file, *more, **named: opened.append(file) or real_open(file, *more, **named)
    )
    train = options_of(path, audio={"sample_rate": 16000}, seq_ordering="laplace:2", speed_perturbation=[0.9, 1.1])
    network = {"output": {"class": "softmax", "from": "data", "loss": "ctc"}}
    config = config_from_settings({"network": network, "train": train, "batch_seconds": 5})
    loader = DataLoader(config, "train", [config.plan.port("output")])
    loader.check_training(1)
    assert not [file for file in opened if str(file).endswith(".wav")]
    loader.sample(1)
    assert [file for file in opened if str(file).endswith(".wav")]
