"""docs/fine-tuning.md as it stands, on a tiny wav2vec2."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

import tflayers
from tests.pretrained.reference import saved
from tests.pretrained.test_wav2vec2 import side_files, small_model
from tests.test_docs import blocks, run_commands
from tests.training.runs import stored

PAGE = "docs/fine-tuning.md"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in ("train", "dev"):
        (folder := Path("corpus", part)).mkdir(parents=True)
        for number, text in enumerate(["AB C", "CAB"]):
            soundfile.write(folder / f"{number}.wav", np.random.default_rng(number).normal(0, 0.1, 900), 16000)
            (folder / f"{number}.txt").write_text(text)


def imported(name):
    source = saved(
        small_model(name, num_hidden_layers=1, conv_dim=(6,), conv_kernel=(20,), conv_stride=(20,)),
        Path("source"),
        side_files(),
    )
    run_commands(blocks(PAGE, "sh")[0].replace("facebook/wav2vec2-base-960h", source))


@pytest.mark.slow
def test_from_the_import_to_an_export_with_lora_and_a_new_vocabulary(capsys):
    imported("Wav2Vec2ForCTC")
    tuning, _, lora, vocabulary, _ = blocks(PAGE, "python")
    Path("tuning.py").write_text(vocabulary + tuning + lora)
    run_commands(blocks(PAGE, "sh")[1])
    assert "'output/W', 'output/b' start afresh" in capsys.readouterr().out
    before, after = stored("base/weights"), stored("tuned/weights")
    changed = {name.split("/", 2)[-1] for name in before if before[name] != after[name]}
    assert changed == {"query/W", "value/W", "W", "b", "record"}
    seqs = [np.random.default_rng(5).normal(0, 0.1, (700, 1))]
    want, got = (tflayers.load(one).run(seqs)[0]["output"] for one in (["base", "tuning.py"], "tuned.onnx"))
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert want.shape[1] == len(["</s>", "<unk>", " ", "A", "B", "C"])


@pytest.mark.slow
def test_a_model_without_a_head_gets_one(capsys):
    imported("Wav2Vec2Model")
    tuning, _, _, vocabulary, head = blocks(PAGE, "python")
    Path("tuning.py").write_text(vocabulary + head + tuning)
    run_commands("tf-train base tuning.py ++num_epochs 1")
    assert "'output/W', 'output/b' start afresh" in capsys.readouterr().out
    assert stored("runs/tuned.001")["features/conv1/W"] == stored("base/weights")["features/conv1/W"]
