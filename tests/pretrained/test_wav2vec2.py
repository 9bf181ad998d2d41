"""wav2vec2 and HuBERT give what transformers gives for each recording alone."""

import numpy as np
import pytest
import soundfile

import tflayers
from tests.pretrained.reference import imported, randomised, real_model
from tflayers.cli.main import main
from tflayers.config.loading import load_config
from tflayers.datasets.audio.audio_io import read_segment
from tflayers.export.speech import ExportRecognizer
from tflayers.inference.transcription.network_recognizer import NetworkRecognizer

LABELS = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "C"]
SIZES = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SIZES |= {"conv_dim": (6, 7, 8), "conv_kernel": (10, 3, 2), "conv_stride": (5, 2, 2)}
SIZES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
STABLE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True, "layer_norm_eps": 0.01}


def small_model(name="Wav2Vec2ForCTC", **options):
    import transformers

    kind = getattr(transformers, name)
    return randomised(kind(kind.config_class(**SIZES | options)))


def side_files(*, normalises=True):
    vocab = {label: index for index, label in enumerate(LABELS)}
    return {"preprocessor_config.json": {"do_normalize": normalises, "sampling_rate": 16000}, "vocab.json": vocab}


def expected(model, samples, *, normalises=True):
    import torch
    from transformers import Wav2Vec2FeatureExtractor

    inputs = Wav2Vec2FeatureExtractor(do_normalize=normalises)(samples, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        result = model(inputs.input_values)
    return (result.logits.log_softmax(-1) if "logits" in result else result.last_hidden_state)[0].numpy()


@pytest.mark.parametrize(
    ("name", "options", "normalises"),
    [
        ("Wav2Vec2ForCTC", {}, True),
        ("Wav2Vec2ForCTC", STABLE | {"num_conv_pos_embeddings": 5, "hidden_act": "gelu_new"}, True),
        ("HubertModel", {"feat_proj_layer_norm": False, "feat_extract_activation": "relu"}, False),
    ],
)
def test_a_ragged_batch_gives_the_results_of_transformers_alone(tmp_path, name, options, normalises):
    model = small_model(name, **options)
    net = tflayers.load(imported(model, tmp_path, side_files(normalises=normalises)))
    recordings = [np.random.default_rng(n).normal(0.1, 0.2, n).astype("float32") for n in (900, 65, 2111, 340, 333)]
    for samples, found in zip(recordings, net.run([one[:, None] for one in recordings]), strict=True):
        np.testing.assert_allclose(found["output"], expected(model, samples, normalises=normalises), atol=2e-4)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = small_model(num_hidden_layers=1)
    return model, imported(model, tmp_path_factory.mktemp("small"), side_files())


def test_an_export_in_onnx_is_exact_in_a_batch_and_transcribes_as_the_folder_does(small, tmp_path, monkeypatch):
    model, folder = small
    (net := tflayers.load(folder)).export(tmp_path / "model.onnx")
    export = tflayers.load(tmp_path / "model.onnx")
    recordings = [np.random.default_rng(n).normal(0.3, 0.2, n).astype("float32") for n in (700, 65, 8000)]
    *found, short, empty = export.run([one[:, None] for one in [*recordings, np.ones(9), np.ones(0)]])
    for samples, own in zip(recordings, found, strict=True):
        np.testing.assert_allclose(own["output"], expected(model, samples), atol=2e-4)
    assert short["output"].shape == empty["output"].shape == export.run([np.ones((9, 1))])[0]["output"].shape == (0, 8)
    soundfile.write(file := str(tmp_path / "noise.wav"), recordings[2], 16000)
    assert export.transcribe(file).text == net.transcribe(file).text != ""
    sizes = []
    monkeypatch.setattr(ExportRecognizer, "recognize", lambda _, seqs: sizes.append(len(seqs)) or [[]] * len(seqs))
    export.transcribe([np.random.default_rng(0).normal(0, 0.2, 32000)] * 3, sample_rate=16000)
    assert sizes == [2, 1]


def test_transcribing_keeps_to_the_batch_size_of_the_folder(small, monkeypatch):
    sizes = []
    monkeypatch.setattr(NetworkRecognizer, "recognize", lambda _, seqs: sizes.append(len(seqs)) or [[]] * len(seqs))
    tflayers.load(small[1]).transcribe([np.random.default_rng(0).normal(0, 0.2, 32000)] * 3, sample_rate=16000)
    assert sizes == [2, 1]


def test_it_trains_on_transcripts(small, tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    samples = np.random.default_rng(0).normal(0, 0.2, 1600).astype("float32")
    (corpus := tmp_path / "corpus").mkdir()
    soundfile.write(corpus / "one.wav", samples, 16000, subtype="FLOAT")
    (corpus / "wav.scp").write_text("one one.wav\n")
    (corpus / "text").write_text("one AB CC\n")
    (tmp_path / "tuning.py").write_text(
        'train = dev = dataset("corpus")\nmodel, num_epochs, optimizer, learning_rate = "runs/net", 2, "adam", 0.01'
    )
    data = {"class": "AudioDataset", "path": "corpus", "targets": load_config(small[1]).names["vocab"]}
    data["audio"] = {"features": "raw", "peak_normalization": False}
    before = tflayers.load(small[1]).evaluate(data)["score"]
    log_probs = torch.tensor(expected(small[0], samples))
    wanted = torch.nn.functional.ctc_loss(log_probs, torch.tensor([5, 6, 4, 7, 7]), (len(log_probs),), (5,))
    assert before == pytest.approx(float(wanted), rel=1e-4)
    tflayers.train([small[1], "tuning.py"])
    assert tflayers.load([small[1], "tuning.py"]).evaluate(data)["score"] < before


@pytest.mark.slow
def test_the_real_model_by_its_name(shared, tmp_path, monkeypatch, capsys):
    from transformers import Wav2Vec2ForCTC

    name = real_model("facebook/wav2vec2-base-960h")
    monkeypatch.setenv("TFLAYERS_CACHE", str(tmp_path))
    files = [str(shared / "an4" / "flac" / f"fcaw-an{number}-b.flac") for number in (406, 408)]
    recordings = [read_segment(file) for file in files]
    model, net = Wav2Vec2ForCTC.from_pretrained(name).eval(), tflayers.load(name)
    for samples, found in zip(recordings, net.run([one[:, None] for one in recordings]), strict=True):
        wanted = expected(model, samples)
        np.testing.assert_allclose(found["output"], wanted, atol=0.02)
        assert found["output"].argmax(1).tolist() == wanted.argmax(1).tolist()
    capsys.readouterr()
    assert main(["transcribe", name, files[1]]) == 0
    assert capsys.readouterr().out.strip().endswith("FIVE THREE")
