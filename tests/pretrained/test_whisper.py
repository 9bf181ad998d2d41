"""Whisper gives what transformers gives, and trains, searches and exports as one network."""

import json
import re
import wave

import numpy as np
import pytest

import tflayers
from tests.pretrained.reference import imported, randomised, real_model
from tflayers.cli.main import main
from tflayers.datasets.audio.audio_io import read_segment
from tflayers.datasets.text.normalization import normalized_words
from tflayers.metrics import edit_distance

SPECIAL = "endoftext startoftranscript en de fr translate transcribe nospeech notimestamps 0.00".split()
END, START, EN, DE, FR, TRANSLATE, TRANSCRIBE, _, NO_TIMESTAMPS, _ = range(9, 19)
SIZES = {"vocab_size": 19, "d_model": 16, "max_source_positions": 100, "max_target_positions": 12}
SIZES |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
SIZES |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 20}
SIZES |= {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": END, "bos_token_id": END}
RULES = {"suppress_tokens": [1, *range(START, 19)], "begin_suppress_tokens": [0, END]}
LANGUAGES = {"is_multilingual": True, "lang_to_id": {"<|en|>": EN, "<|de|>": DE, "<|fr|>": FR}}
LANGUAGES |= {"task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE}, "alignment_heads": [[0, 3], [1, 1]]}


def sound(length):
    rng = np.random.default_rng(length)
    return (rng.standard_normal(length) * np.repeat(rng.choice([0.01, 0.3], 20), 3000)[:length]).astype(np.float32)


RECORDINGS = [sound(length) for length in (9000, 32000, 20011)]


class Pair:
    """A small random model of transformers, and its import."""

    def __init__(self, folder, generation, **options):
        import tokenizers
        import transformers

        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate("\u0120abcdefgh")}, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_tokens([f"<|{name}|>" for name in SPECIAL])
        config = transformers.WhisperConfig(**SIZES | options)
        self.model = randomised(transformers.WhisperForConditionalGeneration(config), 0.6)
        generation = generation | RULES | {"no_timestamps_token_id": NO_TIMESTAMPS, "max_length": 12}
        generation |= {name: SIZES[name] for name in SIZES if name.endswith("token_id")}
        self.model.generation_config = transformers.GenerationConfig(**generation)
        self.extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=2)
        files = {"tokenizer.json": json.loads(tokenizer.to_str()), "preprocessor_config.json": self.extractor.to_dict()}
        self.folder = imported(self.model, folder, files)
        self.net = tflayers.load(self.folder)

    def features(self, samples):
        return self.extractor(samples, sampling_rate=16000, return_tensors="pt").input_features

    def logits(self, samples, labels):
        import torch

        with torch.no_grad():
            return self.model(self.features(samples), decoder_input_ids=torch.tensor([[START, *labels]])).logits[0]


@pytest.fixture(scope="module")
def multilingual(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("whisper"), LANGUAGES)


def assert_searches_alike(pair, seqs, **prompt):
    """In a ragged batch."""
    found = pair.net.run(seqs, ["output", "decoder/logits"], search=True)
    for seq, result in zip(seqs, found, strict=True):
        samples, labels = seq["data"][:, 0], result["output"].tolist()
        tokens = pair.model.generate(pair.features(samples), return_dict_in_generate=True, **prompt).sequences[0]
        assert labels == [label for label in tokens[1:12].tolist() if label != END]
        np.testing.assert_allclose(result["decoder/logits"], pair.logits(samples, labels[:-1]), atol=3e-4)


def test_it_detects_the_language_and_finds_the_same_labels(multilingual):
    assert_searches_alike(multilingual, [{"data": one[:, None]} for one in RECORDINGS], task="transcribe")


def test_the_prompt_chooses_the_language_and_the_task(multilingual):
    seqs = [{"data": one[:, None], "prompt": [FR, TRANSLATE, NO_TIMESTAMPS]} for one in RECORDINGS]
    assert_searches_alike(multilingual, seqs, language="fr", task="translate")


def test_a_model_for_english_with_other_shapes(tmp_path):
    options = {"num_mel_bins": 128, "encoder_layers": 2, "decoder_layers": 1, "tie_word_embeddings": False}
    pair = Pair(tmp_path, {"is_multilingual": False}, **options)
    assert_searches_alike(pair, [{"data": one[:, None]} for one in RECORDINGS])
    assert pair.net.transcribe([], language="English") == []
    for options, flag in (({"language": "de"}, "--language 'de'"), ({"translate": True}, "--translate")):
        with pytest.raises(tflayers.Error, match=f"{flag} is for multilingual models"):
            pair.net.transcribe([], **options)


def corpus(folder, recordings):
    folder.mkdir()
    for number, samples in enumerate(recordings):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    (folder / "wav.scp").write_text("".join(f"r{n} {n}.wav\n" for n in range(len(recordings))))
    (folder / "text").write_text("".join(f"r{n} bad\n" for n in range(len(recordings))))
    return str(folder)


@pytest.mark.parametrize("language", [None, "fr"])
def test_transcripts_are_scored_after_the_right_prompt(multilingual, tmp_path, language, capsys):
    path, losses = corpus(tmp_path / "corpus", RECORDINGS), []
    (tmp_path / "more.py").write_text(f"dev = dataset({path!r})\nset_prompt({language!r})\n")
    for number in range(len(RECORDINGS)):
        samples = read_segment(f"{path}/{number}.wav")
        detected = EN + int(multilingual.logits(samples, [])[0, EN : FR + 1].argmax())
        assert detected == DE  # so that neither the first language nor the chosen one passes by chance
        labels = [FR if language else detected, TRANSCRIBE, NO_TIMESTAMPS, 0, 2, 1, 4, END]
        losses += (-multilingual.logits(samples, labels[:-1]).log_softmax(-1)[range(8), labels]).tolist()
    assert not main(["eval", multilingual.folder, str(tmp_path / "more.py"), "--json"])
    assert json.loads(capsys.readouterr().out)["dev_score"] == pytest.approx(np.mean(losses), rel=1e-4)


def test_it_trains_on_transcripts_and_is_searched(multilingual, tmp_path, capsys):
    (tmp_path / "tuning.py").write_text(
        f"train = dev = dataset({corpus(tmp_path / 'corpus', RECORDINGS)!r})\nmodel = {str(tmp_path / 'net')!r}\n"
        "learning_rate, num_epochs, max_seqs = 0.03, 8, 1\nfreeze = ['conv*', 'encoder']\nsuppress.remove(1)\n"
        "step['allowed']['suppress_first'] = []\nsearch['output']['beam_size'] = 2\nset_prompt('fr')\n"
    )
    config = [multilingual.folder, str(tmp_path / "tuning.py")]
    tflayers.train(config)
    assert not main(["save", *config, "-o", tuned := str(tmp_path / "tuned")])
    assert tflayers.load(tuned).transcribe(RECORDINGS[0], sample_rate=16000).text == "bad"
    assert not main(["search", *config, "-o", str(tmp_path / "found.jsonl"), "--normalize"])
    assert "word error rate 0.00%" in capsys.readouterr().out


def test_a_recording_beyond_the_window_is_refused_and_not_cut(multilingual, tmp_path):
    path, tuning = corpus(tmp_path / "corpus", [sound(9000), sound(40000)]), tmp_path / "tuning.py"
    for name, fix in (("train", "skip them with max_seq_length"), ("dev = train", "Cut them into segments")):
        tuning.write_text(f"{name} = dataset({path!r})\nmodel, num_epochs = {str(tmp_path / 'net')!r}, 1\n")
        with pytest.raises(tflayers.Error, match=f"at most 32,000 frames of 'data'. 1 of .*r1.* with 40,000.*{fix}"):
            tflayers.train([multilingual.folder, str(tuning)])
    with pytest.raises(tflayers.Error, match=r"has 32001 samples, and 'pad_to' is 32000 \(2 s\)"):
        multilingual.net.run([sound(32001)[:, None]], ["output", "decoder/logits"], search=True)


def test_the_alignment_is_the_mean_of_the_listed_heads(multilingual):
    import torch

    layers = ["output", "decoder/alignment", "decoder/confidence", "decoder/no_speech"]
    (found,) = multilingual.net.run([RECORDINGS[0][:, None]], layers, search=True)
    multilingual.model.set_attn_implementation("eager")
    labels = torch.tensor([[START, *found["output"][:-1]]])
    result = multilingual.model(multilingual.features(RECORDINGS[0]), decoder_input_ids=labels, output_attentions=True)
    first, second = (weights[0].detach().numpy() for weights in result.cross_attentions)
    np.testing.assert_allclose(found["decoder/alignment"], (first[3] + second[1]) / 2, atol=1e-4)


@pytest.mark.parametrize("ending", [".onnx", ".pb"])
def test_an_export_transcribes_as_the_network_does(multilingual, tmp_path, ending):
    multilingual.net.export(tmp_path / f"model{ending}")
    export, audio, texts = tflayers.load(tmp_path / f"model{ending}"), [RECORDINGS[0], sound(60000)], set()
    for options in ({"language": "French", "translate": True}, {}):
        got, want = (one.transcribe(audio, sample_rate=16000, **options) for one in (export, multilingual.net))
        assert [[word[:3] for word in one.words] for one in got] == [[word[:3] for word in one.words] for one in want]
        texts.add(tuple(one.text for one in got))
    assert len(texts) == 2


def test_a_beam_outside_the_graph_gives_times_too(multilingual):
    plain, stepwise = (
        multilingual.net.transcribe(RECORDINGS[0], sample_rate=16000, decoding=one) for one in ({}, {"beam": 1})
    )
    assert [word[:3] for word in plain.words] == [word[:3] for word in stepwise.words] != []


@pytest.mark.slow
def test_the_real_model(shared, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("TFLAYERS_CACHE", str(tmp_path))
    net = tflayers.load(name := real_model("openai/whisper-tiny"))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    rows = [line.split(" ", 1) for line in (shared / "an4" / "dev" / "text").read_text().splitlines()[:14]]
    recordings = [read_segment(str(shared / "an4" / "flac" / f"{tag}.flac")) for tag, _ in rows]
    layers = ["output", "decoder/alignment", "decoder/confidence", "decoder/no_speech"]
    found = net.run([one[:, None] for one in recordings[3:4]], layers, search=True)
    for samples, result in zip(recordings[3:4], found, strict=True):
        features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt")
        assert result["output"][3:].tolist() == model.generate(features.input_features)[0].tolist()

    noise = np.random.default_rng(0).normal(0, 0.05, 80000)
    long, hiss = net.transcribe([np.concatenate(recordings), noise], sample_rate=16000)
    said = normalized_words(" ".join(text for _, text in rows))
    letters = [re.sub(r"\W", "", "".join(words)) for words in (normalized_words(long.text), said)]
    assert long.duration > 30 and edit_distance(*letters) < 0.1 * len(letters[1])
    (enter,) = (word for word in long.words if word.text.lower().startswith("enter"))
    assert 0 < enter.start - sum(map(len, recordings[:10])) / 16000 < 0.7
    assert hiss.text == ""
