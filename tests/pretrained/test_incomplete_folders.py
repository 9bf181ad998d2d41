"""A model imports without its tokenizer or feature extractor, and with the files of a slow tokenizer."""

import json

import numpy as np
import pytest

import tflayers
from tests.pretrained import test_language_models as lm
from tests.pretrained import test_wav2vec2 as wav2vec2
from tests.pretrained import test_whisper as whisper
from tests.pretrained.reference import imported, randomised, saved, tokenizer_json
from tflayers.cli.main import main
from tflayers.config.loading import load_config
from tflayers.datasets import Vocabulary
from tflayers.pretrained.importing import import_model


def imported_with_warnings(model, tmp_path, *messages):
    with pytest.warns() as caught:
        folder = imported(model, tmp_path)
    for message in messages:
        assert any(message in str(one.message) for one in caught)
    assert main(["check", folder]) == 0
    return tflayers.load(folder)


def test_wav2vec2_reads_the_samples_as_they_are(tmp_path):
    model = wav2vec2.small_model(num_hidden_layers=1, **wav2vec2.STABLE)
    net = imported_with_warnings(model, tmp_path, "no vocab.json", "no preprocessor_config.json")
    samples = whisper.sound(900)
    wanted = wav2vec2.expected(model, samples, normalises=False)
    np.testing.assert_allclose(net.run([samples[:, None]])[0]["output"], wanted, atol=2e-4)
    with pytest.raises(tflayers.Error, match="no names for the labels"):
        net.transcribe(samples, sample_rate=16000)


@pytest.mark.parametrize(
    ("name", "options", "ending"),
    [("GPT2LMHeadModel", lm.GPT2 | {"n_layer": 1}, "pb"), ("LlamaForCausalLM", lm.LLAMA, "onnx")],
)
def test_a_language_model_without_usable_end_labels_runs_and_exports(tmp_path, name, options, ending):
    import torch

    model = lm.small_model(name, options | {"bos_token_id": 50256, "eos_token_id": 50256})
    net = imported_with_warnings(model, tmp_path, "no tokenizer.json", "has 0 as `start` and `end`")
    net.export(tmp_path / f"lm.{ending}")
    wanted = model(torch.tensor([[0, 5, 9]])).logits[0].log_softmax(-1).detach()
    for one in (net, tflayers.load(tmp_path / f"lm.{ending}")):
        np.testing.assert_allclose(one.run([{"data": [5, 9, 7]}])[0]["output"], wanted, atol=1e-4)


@pytest.mark.parametrize("prompt", [[], [whisper.FR, whisper.TRANSLATE, whisper.NO_TIMESTAMPS]])
def test_whisper_takes_its_labels_from_the_configs(tmp_path, prompt):
    import torch
    import transformers

    config = transformers.WhisperConfig(**whisper.SIZES | {"decoder_layers": 1})
    model = randomised(transformers.WhisperForConditionalGeneration(config), 0.6)
    if prompt:
        options = whisper.LANGUAGES | {"no_timestamps_token_id": whisper.NO_TIMESTAMPS}
        model.generation_config = transformers.GenerationConfig(**options)
    net = imported_with_warnings(model, tmp_path, "no tokenizer.json")
    samples, labels = whisper.RECORDINGS[0], [*prompt, 3, 1, 4]
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features

    def logits(labels):
        return model(features, decoder_input_ids=torch.tensor([[whisper.START, *labels[:-1]]])).logits[0].detach()

    seq = {"data": samples[:, None]} | ({"prompt": prompt} if prompt else {})
    (forced,) = net.run([seq | {"classes": labels}], ["decoder/logits"])
    np.testing.assert_allclose(forced["decoder/logits"], logits(labels), atol=3e-4)
    found = net.run([seq], search=True)[0]["output"].tolist()
    assert found == prompt + logits(found).argmax(1).tolist()[len(prompt) :]


def test_a_vocabulary_and_merges_make_the_same_tokenizer(tmp_path):
    fast = tokenizer_json()
    size = len(fast["model"]["vocab"])
    files = {"vocab.json": fast["model"]["vocab"], "added_tokens.json": {"<b>": size, "<a>": size + 1}}
    files["tokenizer_config.json"] = {"eos_token": "<|end|>"}
    source = saved(lm.small_model("GPT2LMHeadModel", lm.GPT2), tmp_path / "source", files)
    with pytest.raises(tflayers.Error, match=r"it has no file merges\.txt"):
        import_model(source, str(tmp_path / "out"))
    lines = ["#version: 0.2", *map(" ".join, fast["model"]["merges"]), ""]
    (tmp_path / "source" / "merges.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    import_model(source, str(tmp_path / "out"))
    (tmp_path / "fast.json").write_text(json.dumps(fast))
    wanted = Vocabulary.create_vocab(tokenizer_file=tmp_path / "fast.json")
    found = Vocabulary.create_vocab(**load_config(str(tmp_path / "out")).names["vocab"])
    text = "the cat sat, café <|end|>"
    assert found.get_seq(f"{text}<a><b>") == [*wanted.get_seq(text), size + 1, size, lm.END]
