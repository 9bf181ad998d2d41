"""From samples to words in one step: in Python, as an export, and from a pipe."""

import itertools
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.inference.transcription import tones
from tests.inference.transcription.tones import RATE, spoken, write_model, write_wav
from tests.streaming.chunks import noise
from tflayers.cli.main import main
from tflayers.datasets.audio.features import AudioOptions, Features
from tflayers.datasets.text.spelling import Spelling
from tflayers.inference.transcription.live import StepTimes, WordStream
from tflayers.lazy import tf
from tflayers.runtime.streaming.features import ChunkFeatures
from tflayers.runtime.streaming.state import Slot
from tflayers.runtime.streaming.stream import StepFunction

CONFIG = tones.CONFIG.replace('"norm_std_dev"', '"peak_normalization": False, "norm_std_dev"')
CHUNKED = """
network["encoder"] = {"class": "conformer", "from": "data", "n_out": 4, "num_layers": 1, "chunk_size": 8, "history": 8}
network["logits"]["from"] = "encoder"
"""
TEXT = "ab cca.. b aac"
SAMPLE = Path(__file__).parents[1] / "samples" / "streaming_v2" / "search.onnx"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_model(folder, CONFIG)
        write_wav("talk.wav", spoken(TEXT))
        assert main(["save", "config.py", "-o", "saved"]) == 0
        for name in ("step.onnx", "step.pb"):
            assert main(["export", "config.py", "--streaming", "--search", "-o", name]) == 0
    return folder


@pytest.fixture
def folder(exported, monkeypatch):
    monkeypatch.chdir(exported)
    return exported


def heard(stream, samples, sizes):
    ends = itertools.takewhile(lambda end: end < len(samples), itertools.accumulate(itertools.cycle(sizes)))
    return [word for chunk in np.split(samples, list(ends)) for word in stream.push(chunk)] + stream.finish()


@pytest.mark.parametrize(
    "options",
    [
        {"features": "db_mel_filterbank", "window_len": 0.0251, "preemphasis": 0.9, "norm_mean": 3.0},
        {"features": "log_mel_filterbank", "step_len": 0.04, "join_frames": 3, "norm_std_dev": 2.0},
        {"features": "raw", "join_frames": 2},
    ],
    ids=lambda options: options["features"],
)
def test_the_features_of_chunks_are_the_datasets(options):
    offline = Features(AudioOptions(**options, sample_rate=RATE + 10, peak_normalization=False))
    features = ChunkFeatures(offline.settings())
    for length, cuts in [(0, [0]), (1, []), (2001, [0, 1, 2, 150, 151, 700]), (2240, [2240])]:
        samples, pieces = noise(length), []
        state = {name: tf.zeros(slot.first_shape, slot.dtype) for name, slot in features.slots.items()}
        for number, chunk in enumerate(np.split(samples, cuts)):
            frames, state = features.resume(state, tf.constant(chunk[None]), tf.constant(number == len(cuts)))
            pieces.append(frames.numpy())
            if number < len(cuts) and (count := sum(map(len, pieces))):
                assert features.samples_for(count) <= cuts[number] < features.samples_for(count + 1)
        np.testing.assert_allclose(np.concatenate(pieces), offline(samples, RATE + 10, "", ()), atol=2e-3)


@pytest.mark.parametrize("name", ["config.py", "saved", "step.onnx", "step.pb"])
def test_every_chunk_size_gives_the_offline_words(folder, name):
    model, samples = tflayers.load(name), spoken(TEXT)
    want = tflayers.load("config.py").transcribe(samples, sample_rate=RATE).words
    found = [heard(model.stream_words(), samples, sizes) for sizes in ([10**6], [0, 1, 333], [4000])]
    assert [word.text for word in want] == TEXT.replace(".", "").split()
    for words in found:
        assert [word[:2] for word in words] == [word[:2] for word in want]
    resampled = heard(model.stream_words(sample_rate=11025), (spoken(TEXT, 11025) * 2**15).astype(np.int16), [999])
    assert [word.text for word in resampled] == [word.text for word in want]


def test_the_state_stays_level_and_frames_count_beyond_int32(folder):
    model = tflayers.load("step.onnx")
    stream, chunk, sizes = model.stream(["labels", "label_frames"]), spoken("ab"), set()
    for _ in range(20):
        stream.push(chunk)
        sizes.add(stream.state_bytes)
    assert len(sizes) == 1
    early = stream.push(chunk)
    stream._state[0] += 2**40
    late = stream.push(chunk)
    assert model.text(late["labels"]) == "ab"
    assert (late["label_frames"] - early["label_frames"]).tolist() == [2**39 + 14] * 2


def test_a_step_also_transcribes_files(folder, capsys):
    assert main(["transcribe", "step.onnx", "--format", "json", "talk.wav"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "ab cca b aac"
    assert main(["transcribe", "config.py", "--stream", "talk.wav"]) == 0
    assert main(["transcribe", "step.pb", "talk.wav", "--stream", "--pause", "3"]) == 0
    assert capsys.readouterr().out == "ab cca\nb aac\nab cca b aac\n"


MODULES = """
import tflayers.frontend as rf
from tflayers import Dim, batch_dim

del network
audio = dev["audio"] = {"features": "raw", "peak_normalization": False}
time, spelt, one, classes = Dim(None), Dim(None), Dim(1), Dim(4)
extern_data = {"data": {"dims": [batch_dim, time, one]}, "classes": {"dims": [batch_dim, spelt], "sparse_dim": classes}}


def get_model(**_):
    return rf.Conv1d(one, classes + 1, 80, strides=80, padding="valid")


def train_step(*, model, extern_data, **_):
    logits, frames = model(extern_data["data"], in_spatial_dim=time)
    dims = {"input_spatial_dim": frames, "targets_spatial_dim": spelt}
    rf.ctc_loss(logits=logits, targets=extern_data["classes"], blank_index=4, **dims).mark_as_loss("ctc")
"""


def test_a_module_on_raw_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path, CONFIG + MODULES, {})
    net, samples = tflayers.load("config.py"), spoken("ab")
    net.set_params({name: noise(*shape) for name, shape in net.plan.params.items()})
    net.export("step", streaming=True, search=True)
    words = heard(net.stream_words(), samples, [100])
    assert words and [one[:3] for one in words] == [
        one[:3] for one in heard(tflayers.load("step").stream_words(), samples, [999])
    ]


def test_a_stored_sample_still_gives_words():
    assert [word.text for word in heard(tflayers.load(SAMPLE).stream_words(), spoken("ab c"), [500])] == ["ab", "c"]


@pytest.mark.parametrize("ending", ["interrupt", "end", "closed output"])
def test_words_come_while_the_pipe_is_open(folder, ending):
    script = "import sys; sys.modules['tensorflow'] = None; from tflayers.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "transcribe", "step.onnx", "--stream", "--raw", str(RATE)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:

        def say(text):
            process.stdin.write((spoken(text) * 2**15).astype("<i2").tobytes())

        say("ab c..")
        assert process.stdout.readline() == b"ab c\n"
        if ending == "closed output":
            process.stdout.close()
            say("b ca")
            assert (process.wait(), process.stderr.read()) == (141, b"")
            return
        say("b ca")
        assert os.read(process.stdout.fileno(), 1) == b"b"
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdin.close()
        assert (process.stdout.read(), process.stderr.read()) == (b" ca\n", b"")
        assert process.wait() == (130 if ending == "interrupt" else 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("step.onnx --stream talk.wav --beam 4", "cannot take --beam"),
        ("config.py --stream talk.wav --format srt", "cannot take --format srt"),
        ("config.py --stream talk.wav -o out.txt", "cannot take --output"),
        ("config.py --stream talk.wav talk.wav", "reads one recording"),
        ("config.py --stream talk.wav --pause 0", "--pause"),
        ("config.py --stream talk.wav --layer log", "'log' has no search that streams"),
        ("step.onnx --stream missing.wav", "missing.wav: it cannot be read"),
        ("step.onnx talk.wav --layer log", "--layer cannot change it"),
        ("config.py talk.wav --raw 8000", "--raw is for a stream"),
        ("config.py", "name at least one recording"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folder, capsys, arguments, message):
    assert main(["transcribe", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_features_that_need_the_whole_recording_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path, tones.CONFIG.replace('"mean.txt"', '"per_seq"'))
    assert (main(["export", "config.py", "--streaming", "--search", "-o", "no.pb"]), main(["check", "config.py"])) == (
        2,
        0,
    )
    for text in capsys.readouterr():
        assert "'peak_normalization' reads the whole recording. Set it to False. Also, 'norm_mean': 'per_seq'" in text


def test_check_prints_the_latency(folder, capsys):
    Path("chunked.py").write_text(CONFIG + CHUNKED)
    assert main(["check", "chunked.py"]) == 0
    want = "a look-ahead of 322.5 ms, with a frame every 40 ms. This includes the wait for a whole chunk of 320 ms."
    assert f"Latency of 'output': {want}" in capsys.readouterr().out
    assert main(["check", "saved"]) == 0
    assert "Latency of 'output': a look-ahead of 22.5 ms, with a frame every 20 ms.\n" in capsys.readouterr().out


class Scripted(StepFunction):
    """Each sample is a frame, and holds its label. -1 is none. The last slot counts the steps."""

    slots = (Slot("frames", (1,), "int64"), Slot("steps", (1,), "int32"))

    def __call__(self, feeds, state, *, last):
        (frames,), self.steps = np.nonzero(feeds[0][0] >= 0), int(state[1][0])
        labels, count = feeds[0][:, frames].astype(int), state[0] + feeds[0].shape[1]
        return [labels, frames[None] + state[0], np.ones(labels.shape), count], [count, state[1] + 1]


@pytest.mark.parametrize(
    ("names", "labels", "words"),
    [
        (["go", "on"], [0, -1, 1], ["go", "", "on"]),
        (["go@@", "ing"], [0, 1, 0], ["", "going", ""]),
        (["▁go", "ing"], [0, 1, 0, -1, -1], ["", "", "going", "", "go"]),
        (["中", "文"], [0, 1], ["中", "文"]),
    ],
)
def test_a_word_comes_once_it_is_complete(names, labels, words):
    options = {"sample_rate": None, "pause": 0.2, "reset": False}
    stream = WordStream(Scripted(), StepTimes(10, 0.1, 0, 1, 1), Spelling.of_names(names), **options)
    assert ["".join(word.text for word in stream.push([float(label)])) for label in labels] == words
    assert stream.paused == (labels[-1] < 0)


@pytest.mark.parametrize(("reset", "steps"), [(False, 5), (True, 2)])
def test_only_reset_restarts_the_search_after_a_pause(reset, steps):
    step, options = Scripted(), {"sample_rate": None, "pause": 0.2, "reset": reset}
    stream = WordStream(step, StepTimes(10, 0.1, 0, 1, 1), Spelling.of_names(["go"]), **options)
    heard(stream, np.array([0.0, -1, -1, -1, 0]), [1])
    assert step.steps == steps


def test_the_search_restarts_again_if_the_sentence_ends_within_a_pause():
    """Otherwise a transducer that has given the end label would stay silent for ever."""
    step, spelling = Scripted(), replace(Spelling.of_names(["go", "</s>"]), postfix=[1])
    stream = WordStream(step, StepTimes(10, 0.1, 0, 1, 1), spelling, sample_rate=None, pause=0.2, reset=True)
    heard(stream, np.array([0.0, -1, -1, 1, -1, -1]), [1])
    assert step.steps == 0
