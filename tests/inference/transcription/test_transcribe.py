import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.inference.transcription import tones
from tests.inference.transcription.tones import CONFIG, LETTER, RATE, TONE, random_words, spoken, write_wav
from tests.test_docs import blocks, run_commands, run_examples
from tflayers.checkpoints.io import save_arrays
from tflayers.cli.main import main
from tflayers.config.loading import config_from_settings
from tflayers.datasets.audio.features import AudioOptions, Features
from tflayers.datasets.description import DataDescription
from tflayers.export.speech import describe_speech
from tflayers.inference.transcription.audio_input import AudioInput

ROOT = Path(tflayers.__file__).parents[1]
# It says "ab" whatever it hears, and then the end label, which is the space.
ATTENTION = """
network["ctc"] = network.pop("output")
network["mean"] = {"class": "reduce", "from": "pool", "mode": "mean", "axes": "T"}
network["output"] = {"class": "decide", "from": "decoder"}
network["decoder"] = {"class": "rec", "from": [], "target": "classes", "max_seq_len": 5, "unit": {
    "prob": {"class": "softmax", "from": ["prev:output", "base:mean"], "target": "classes", "loss": "ce"},
    "output": {"class": "choice", "from": "prob", "target": "classes", "beam_size": 2, "initial_output": 3},
    "end": {"class": "compare", "from": "output", "value": 3},
}}
network["decoder"]["unit"]["embed"] = {"class": "linear", "from": "prev:output", "n_out": 4, "activation": None}
network["decoder"]["unit"]["prob"]["from"][0] = "embed"
model = "attention/net"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tones.write_model(folder)
        write_wav("a.wav", spoken(".ab c"))
        write_wav("b.wav", spoken("cc", 22050), 22050)
        assert main(["export", "config.py", "-o", "model.onnx"]) == 0
        yield folder


@pytest.fixture(scope="module")
def net(folder):
    return tflayers.load("config.py")


@pytest.fixture(scope="module")
def export(folder):
    return tflayers.load("model.onnx")


def run(capsys, *arguments):
    capsys.readouterr()
    return main(["transcribe", *arguments]), *capsys.readouterr()


def check_times(words, text, tolerance=0.035):
    starts = np.cumsum([0] + [1 if one == "." else LETTER for one in text])
    padded = f" {text.replace('.', ' ')} "
    expected = [starts[at] for at in range(len(text)) if padded[at] == " " != padded[at + 1]]
    assert [word.start for word in words] == pytest.approx(expected, abs=tolerance)
    lengths = [(len(word.text) - 1) * LETTER + TONE for word in words]
    assert [word.end for word in words] == pytest.approx(np.add(expected, lengths), abs=tolerance)


def test_a_network_takes_files_and_arrays(net):
    found = net.transcribe("a.wav")
    assert (str(found), found.duration) == ("ab c", pytest.approx(1 + 4 * LETTER))
    check_times(found.words, ".ab c")
    assert all(0.9 < word.confidence <= 1 for word in found.words)
    several = [Path("b.wav"), spoken("ba", 16000), (spoken("a c", 16000) * 32767).astype(np.int16), np.zeros(0)]
    assert [one.text for one in net.transcribe(several, sample_rate=16000)] == ["cc", "ba", "a c", ""]
    assert net.transcribe([]) == []


def test_a_short_file_gives_what_search_gives(net, export):
    assert main(["search", "config.py", "-o", "found.jsonl"]) == 0
    results = list(map(json.loads, Path("found.jsonl").read_text().splitlines()))
    files = [f"corpus/{Path(one['tag']).stem}.wav" for one in results]
    for model in (net, export):
        assert [one.text for one in model.transcribe(files)] == [one["hypotheses"][0]["text"] for one in results]


@pytest.mark.parametrize("window", [2, 3.33, 15])
@pytest.mark.parametrize("separators", [" ", ".", "        ."])
def test_a_long_recording_gives_the_words_of_its_pieces(export, separators, window):
    words = random_words(60) + ["a"] * 30 + ["aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"]
    text = "".join(word + separators[at % len(separators)] for at, word in enumerate(words))
    found = export.transcribe(spoken(text), sample_rate=RATE, window=window)
    assert found.text.split() == [word.text for word in found.words] == words
    check_times(found.words, text)


def test_the_alone_rule_holds_across_batches_and_pools(net, export):
    recordings = [spoken(" ".join(random_words(count, count))) for count in (1, 450, 7, 0, 30)]
    together = export.transcribe(recordings, sample_rate=RATE)
    assert together == [export.transcribe(one, sample_rate=RATE) for one in recordings]
    assert together[1].text.split() == random_words(450, 450)
    assert net.transcribe(recordings[2:], sample_rate=RATE) == together[2:]


def test_a_language_model_has_its_context_at_every_cut(net, export):
    """A chord is "b" or "c" alike. Only the word before it tells which."""
    grams = ["-1 <s> 0", "-1 </s>", *(f"-3 {word} 0" for word in ("a", "aa", "b", "c"))]
    pairs = [f"-0.1 {pair}" for pair in ("a b", "aa c", "b a", "b aa", "c a", "c aa")]
    lines = ["\\data\\", "ngram 1=6", "ngram 2=6", "", "\\1-grams:", *grams, "", "\\2-grams:", *pairs, "", "\\end\\"]
    Path("lm.arpa").write_text("\n".join(lines))
    text = " ".join(np.random.default_rng(0).choice(["a b", "aa c"], 30))
    chords = (spoken(text.replace("b", "c")) + spoken(text.replace("c", "b"))) / 2
    for model in (net, export):
        found = model.transcribe(chords, sample_rate=RATE, window=6, decoding={"lm": "lm.arpa", "lm_weight": 3})
        assert found.text == text != model.transcribe(chords, sample_rate=RATE).text


def test_a_word_list_that_is_rewritten_is_read_again(net, export):
    for model in (net, export):
        for words in ("a b", "aa c"):
            Path("changing.txt").write_text(words.replace(" ", "\n"))
            found = model.transcribe(spoken(words), sample_rate=RATE, decoding={"words": "changing.txt"})
            assert found.text == words


def test_a_network_that_computes_its_own_features(folder):
    config = (
        CONFIG.replace('"out/net"', '"raw/net"')
        + """
train["audio"] = {"features": "raw"}
network["stft"] = {"class": "stft", "from": "data", "frame_size": 160, "frame_shift": 80, "fft_size": 160}
network["magnitude"] = {"class": "activation", "from": "stft", "activation": "abs"}
network["pool"]["from"] = "magnitude"
"""
    )
    weights = np.zeros((81, 5), np.float32)
    weights[[hertz // 50 for hertz in tones.HERTZ.values()], range(4)] = 1
    tones.write_model(folder, config, {"logits/W": weights, "logits/b": np.float32([0, 0, 0, 0, 10])}, "raw.py")
    assert main(["export", "raw.py", "-o", "raw.onnx"]) == 0
    text = " ".join(random_words(50))
    found = tflayers.load("raw.onnx").transcribe(spoken(text), sample_rate=RATE)
    assert found.text == text
    check_times(found.words, text)


def test_a_bad_file_is_named_and_the_others_are_transcribed(folder, capsys):
    Path("junk.mp3").write_text("no audio")
    write_wav("cut.wav", spoken("abc " * 500))
    os.truncate("cut.wav", os.path.getsize("cut.wav") - 50_000)
    write_wav("empty.wav", spoken(""))
    status, out, err = run(capsys, "model.onnx", "junk.mp3", "a.wav", "gone.wav", "cut.wav", "empty.wav", "b.wav")
    assert (status, out) == (2, "a.wav\tab c\nempty.wav\t\nb.wav\tcc\n")
    assert [line.split(": ")[1] for line in err.splitlines()] == ["junk.mp3", "gone.wav", "cut.wav"]


def test_a_recording_that_the_network_fails_on_is_named(export, monkeypatch):
    run_export = export.run

    def failing(seqs, outputs):
        return [{"output": one["output"] * (np.nan if len(one["output"]) > 50 else 1)} for one in run_export(seqs)]

    failed = tflayers.load("model.onnx")
    monkeypatch.setattr(failed, "run", failing)
    with pytest.raises(tflayers.Error, match=r"^a\.wav: the search found no hypothesis"):
        failed.transcribe(["b.wav", "a.wav"])


def test_outputs(folder, capsys):
    assert run(capsys, "model.onnx", "a.wav", "b.wav", "-o", "all.json") == (0, "", "")
    first, second = map(json.loads, Path("all.json").read_text().splitlines())
    assert (first["file"], first["text"], second["text"]) == ("a.wav", "ab c", "cc")
    assert list(first["words"][0]) == ["word", "start", "end", "confidence"]
    assert run(capsys, "model.onnx", "a.wav", "b.wav", "--format", "srt", "-o", "subtitles/")[0] == 0
    assert [Path(f"subtitles/{name}.srt").read_text().splitlines()[2] for name in "ab"] == ["ab c", "cc"]
    out = run(capsys, "model.onnx", "a.wav", "b.wav", "--format", "ctm", "--beam", "2")[1]
    assert [line.split()[::4] for line in out.splitlines()] == [["a", "ab"], ["a", "c"], ["b", "cc"]]
    assert run(capsys, "model.onnx", "gone.wav", "-o", "all.json")[0] == 2
    assert len(Path("all.json").read_text().splitlines()) == 2


REFUSED = {
    "gone.onnx a.wav": "gone.onnx cannot be read",
    "a.wav b.wav": "The model comes first",
    "config.py a.wav --language de": "--language 'de' is for multilingual models",
    "config.py a.wav --window 0": "--window",
    "config.py a.wav --beam 0": "--beam",
    "config.py a.wav --lm gone.arpa": "gone.arpa",
    "config.py a.wav --epoch 7": "7",
    "config.py a.wav -o mean.txt": "mean.txt is a file",
    "config.py a.wav corpus/one.wav -o corpus/": "corpus/one.txt is a file of the dataset",
    "corpus a.wav -o corpus/one.wav": "is the input",
    "config.py a.wav -o ./config.py": "is the input config.py",
    "model.onnx a.wav -o model.onnx": "is the input model.onnx",
    "model.onnx b.wav -o a.wav": "has the name of a recording",
    "model.onnx a.wav b.wav --format srt": "name a folder",
    "model.onnx a.wav corpus/a.flac -o texts/": "the same name",
    "model.onnx a.wav --epoch 1": "Leave out --epoch",
    "model.onnx a.wav --layer log": "Choose from 'output'",
    f"{ROOT}/tests/samples/v2/model.onnx a.wav": "export it again",
}


def test_an_export_and_the_refusals_need_no_tensorflow(folder):
    script = f"""
import sys
from tflayers.cli.main import main
assert [main(["transcribe", *line.split()]) for line in {list(REFUSED)}] == [2] * {len(REFUSED)}
import os, shutil
os.mkdir("elsewhere")
for name in ("model.onnx", "a.wav"):
    shutil.copy(name, "elsewhere")
os.chdir("elsewhere")
assert main(["transcribe", "model.onnx", "a.wav", "--word-bonus", "1"]) == 0
assert "tensorflow" not in sys.modules
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert (done.returncode, done.stdout) == (0, "a.wav\tab c\n"), done.stderr
    for line, expected in zip(done.stderr.splitlines(), REFUSED.values(), strict=True):
        assert expected in line


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros(9), None, "sample_rate=16000"),
        ("a.wav", 8000, "A file says its own"),
        (np.zeros((9, 2)), 8000, "Average the channels"),
        (np.zeros(9, int), 8000, "floats"),
        (np.full(9, np.nan), 8000, "NaN"),
        (b"RIFF", None, "takes a path"),
        (["gone.wav", "a.wav", "lost.wav"], None, "(?s)gone.wav.*lost.wav"),
    ],
)
def test_wrong_arguments(export, audio, rate, message):
    with pytest.raises(tflayers.Error, match=message):
        export.transcribe(audio, sample_rate=rate)


@pytest.mark.parametrize(("name", "layer"), [("m.pb", "logits"), ("m.tflite", "log"), ("saved", "output")])
def test_every_format_and_kind_of_scores(net, name, layer):
    net.export(name, layers=layer)
    found, expected = tflayers.load(name).transcribe("a.wav"), net.transcribe("a.wav")
    assert found == expected


def test_a_model_folder_and_an_export_of_the_search(net, capsys):
    net.save("model")
    assert run(capsys, "model", "a.wav") == (0, "a.wav\tab c\n", "")
    net.export("greedy.onnx", search=True, greedy=True)
    words = random_words(40)
    found = tflayers.load("greedy.onnx").transcribe(spoken(".".join(words)), sample_rate=RATE)
    assert (found.text, found.words) == (" ".join(words), None)
    assert "without --search" in run(capsys, "greedy.onnx", "a.wav", "--format", "ctm")[2]
    assert "--beam cannot change it" in run(capsys, "greedy.onnx", "a.wav", "--beam", "3")[2]


def test_an_attention_decoder_gets_its_times_from_ctc(folder, capsys):
    following = np.zeros((20, 4), np.float32)
    following[[3, 0, 1], [0, 1, 3]] = 20
    params = {"decoder/rec/embed/W": np.eye(4, dtype=np.float32), "decoder/rec/prob/W": following}
    tones.write_model(folder, CONFIG + ATTENTION, params | tones.tone_params(), "joint.py")
    joint = tflayers.load("joint.py")
    right, wrong, short = joint.transcribe([spoken(".ab."), spoken("ac"), spoken("a")[:400]], sample_rate=RATE)
    assert right.text == wrong.text == short.text == "ab"
    check_times(right.words, ".ab.")
    assert right.words[0].confidence > 0.9 and wrong.words[0].confidence < 0.1
    assert joint.transcribe(spoken(".ab."), sample_rate=RATE, decoding={"ctc_weight": 0.3}).words == right.words

    tones.write_model(folder, CONFIG + ATTENTION + "del network['ctc'], network['log']", params, "alone.py")
    assert run(capsys, "alone.py", "a.wav")[:2] == (0, "a.wav\tab\n")
    Path("short.py").write_text(Path("alone.py").read_text().replace('"max_seq_len": 5', '"max_seq_len": 1'))
    with pytest.warns(tflayers.NetworkWarning, match="words may be missing"):
        assert tflayers.load("short.py").transcribe("a.wav").text == "a"
    status, out, err = run(capsys, "alone.py", "a.wav", "--format", "srt")
    assert (status, out) == (2, "") and "a layer with the loss 'ctc'" in err


def test_a_post_process_comes_from_the_config(folder, capsys):
    config = CONFIG.replace('"out/net"', '"negated/net"') + "audio['post_process'] = lambda x: -x"
    params = {name: -value for name, value in tones.tone_params().items()}
    tones.write_model(folder, config, params, "negated.py")
    negated = tflayers.load("negated.py")
    assert negated.transcribe("a.wav").text == "ab c"
    assert main(["export", "negated.py", "-o", "negated.onnx"]) == 0
    assert "a function of the config" in run(capsys, "negated.onnx", "a.wav")[2]


def test_weights_without_a_record_take_their_features_and_labels_from_dev(folder, capsys):
    save_arrays("bare/net", tones.tone_params())
    keys = 'extern_data = {"data": {"dim": 16}, "classes": {"dim": 4, "sparse": True}}\n'
    config = CONFIG.replace("train = dev", "dev").replace('model = "out/net"', 'load = "bare/net"') + keys
    Path("bare.py").write_text(config + "audio['pre_process'] = lambda x: x")
    with pytest.warns(UserWarning, match="does not keep the function 'pre_process'"):
        tflayers.load("bare.py").save("bare/folder")
    for model in ("bare.py", "bare/folder"):
        assert run(capsys, model, "a.wav")[:2] == (0, "a.wav\tab c\n")


def test_the_manual_runs(folder):
    write_wav("talk.wav", spoken("ab c"))
    write_wav("call.wav", spoken("b"))
    run_commands(blocks("docs/transcribing.md", "sh")[0])
    assert [one.text for one in run_examples("docs/transcribing.md")["transcripts"]] == ["b", ""]
    assert Path("talk.srt").read_text().endswith("ab c\n\n")


def test_a_network_without_audio_settings_is_refused():
    network = {"output": {"class": "softmax", "from": "data", "loss": "ctc"}}
    net = tflayers.compile(network, {"data": {"dim": 3}, "classes": {"dim": 3, "sparse": True}})
    with pytest.raises(tflayers.Error, match="how its input is computed from audio"):
        net.transcribe(np.zeros(9), sample_rate=RATE)


def conv(size, stride, padding):
    return {"class": "conv", "filter_size": (size,), "strides": stride, "padding": padding, "n_out": 2}


STFT = [{"class": "stft", "frame_size": 200, "frame_shift": 80}, {"class": "activation", "activation": "abs"}]


@pytest.mark.parametrize(
    ("audio", "layers", "context", "expected"),
    [
        ({}, [conv(3, 2, "same"), conv(3, 2, "same")], 1, (0.04, 0)),
        ({"step_len": 0.00999, "join_frames": 3}, [conv(1, 1, "same")], 1, (3 * 79 / 8000, 0)),
        ({}, [conv(21, 1, "valid"), conv(3, 3, "valid")], 1, (0.03, 0.1)),
        ({}, [conv(21, 1, "valid")], 21, (0.01, 0)),
        ({}, [conv(3, 3, "same"), {"class": "resize", "axis": "T", "factor": 2}], 1, (0.015, 0)),
        ({"features": "raw"}, [*STFT, conv(2, 2, "valid")], 1, (0.02, 60 / 8000)),
        ({}, [{"class": "reduce", "mode": "mean", "axes": "T"}], 1, None),
    ],
)
def test_the_frame_shift_follows_from_the_dims(audio, layers, context, expected):
    features, names = Features(AudioOptions(**audio)), ["data", *map("l{}".format, range(len(layers) - 1)), "output"]
    network = {name: layer | {"from": source} for source, name, layer in zip(names, names[1:], layers, strict=False)}
    plan = tflayers.infer(network, {"data": {"dim": features.dim}})
    reader = AudioInput(DataDescription(audio={"data": features.settings(RATE)}), ["data"], {"data": context})
    found = reader.frame_times(plan, plan.port("output"))
    assert found == (expected and pytest.approx(expected))


@pytest.mark.parametrize(("finish", "holds"), [("softmax", "probabilities"), ("log_softmax", "logits"), ("", "logits")])
def test_an_export_of_modules_knows_what_its_output_holds(finish, holds):
    import tflayers.frontend as rf

    features, classes = tflayers.Dim(40), tflayers.Dim(2)
    time, labels = tflayers.Dim(None), tflayers.Dim(None)
    extern_data = {
        "data": {"dims": [tflayers.batch_dim, time, features]},
        "classes": {"dims": [tflayers.batch_dim, labels], "sparse_dim": classes},
    }

    def train_step(*, model, extern_data):
        lengths = {"input_spatial_dim": time, "targets_spatial_dim": labels}
        logits = model(extern_data["data"])
        rf.ctc_loss(logits=logits, targets=extern_data["classes"], blank_index=2, **lengths).mark_as_loss("ctc")

    def forward_step(*, model, extern_data):
        logits = model(extern_data["data"])
        (getattr(rf, finish)(logits, axis=model.out_dim) if finish else logits).mark_as_default_output()

    steps = {"get_model": lambda **_: rf.Linear(features, classes + 1), "train_step": train_step}
    config = config_from_settings(steps | {"forward_step": forward_step, "extern_data": extern_data})
    data = DataDescription(audio={"data": Features(AudioOptions()).settings(RATE)})
    data |= DataDescription.of_labels({"classes": "ab"}, {})
    entry = {"holds": holds, "frame_shift": 0.01, "frame_offset": 0}
    speech = describe_speech(config, data, config.plan, ["output"], search=False)
    assert speech == {"outputs": {"output": entry}, "batch_seconds": 60}
