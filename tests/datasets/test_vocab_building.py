"""`tflayers vocab`, `build_vocab`, and `extern_data` that follows from a dataset."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.datasets.helpers import tone
from tflayers.cli.main import main, train_main
from tflayers.config.loading import load_config
from tflayers.datasets import SimpleHDFWriter, Vocabulary, build_vocab

TEXTS = ["the cat sat", "the café", "a  cat on the mat", "\uff21 ½"]
RECIPE = """
from tflayers.datasets import build_vocab

corpus = {"class": "AudioDataset", "path": "list.txt", "targets_post_process": str.upper}
train = corpus | {"targets": build_vocab(corpus, "out", "words"), "audio": {"num_feature_filters": 5}}
network = {"output": {"class": "softmax", "from": "data", "loss": "ctc"}}
model, learning_rate, num_epochs = "out/net", 0.1, 1
"""


@pytest.fixture(autouse=True)
def corpus(experiment):
    Path("text.txt").write_text("\n\n".join(TEXTS), encoding="utf-8")
    Path("list.txt").write_text("".join(f"wavs/{n}.wav|{text}\n" for n, text in enumerate(TEXTS)), encoding="utf-8")
    Path("wavs").mkdir()
    for number in range(len(TEXTS)):
        Path(f"wavs/{number}.wav").write_bytes(tone(4000))


@pytest.mark.parametrize("source", ["text.txt", "list.txt"])
@pytest.mark.parametrize(("units", "size"), [("characters", None), ("words", None), ("sentencepiece", 18), ("bpe", 24)])
def test_the_command_prints_a_vocabulary_that_spells_its_text(capsys, source, units, size):
    assert main(["vocab", source, "-o", "labels", "--units", units, *["--size", str(size)] * bool(size)]) == 0
    vocabulary = Vocabulary.create_vocab(**json.loads(capsys.readouterr().out.partition('"targets": ')[2]))
    assert vocabulary.labels[:2] == ["</s>", "<unk>"] and vocabulary.num_labels == (size or vocabulary.num_labels)
    assert not any("wav" in label or "|" in label for label in vocabulary.labels)
    for text in (" ".join(one.split()) for one in TEXTS):
        assert vocabulary.text(vocabulary.get_seq(text)) == text
    assert vocabulary.get_seq("Q")[-1] == 1


def test_a_size_keeps_the_commonest_words():
    assert Vocabulary.create_vocab(**build_vocab("text.txt", "out", "words", 4)).labels[2:] == ["cat", "the"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["text.txt", "--units", "bpe"], "needs a size"),
        (["text.txt", "--units", "sentencepiece", "--size", "5000"], "Lower the size"),
        (["text.txt", "--units", "sentencepiece", "--size", "5"], "Raise the size"),
        (["config.py"], "needs the text of a corpus of audio"),
        (["text.txt", "-o", "text.txt"], "text.txt exists"),
        (["nothing"], "nothing"),
    ],
)
def test_errors_name_the_cause(capsys, arguments, message):
    assert main(["vocab", "-o", "labels", *arguments]) == 2
    assert message in capsys.readouterr().err and not Path("labels").exists()


def test_a_recipe_needs_no_step_before_training_and_no_corpus_after_it():
    Path("recipe.py").write_text(RECIPE)
    assert train_main(["recipe.py"]) == 0
    Path("list.txt").unlink()
    shutil.rmtree("wavs")
    net = tflayers.load("recipe.py")
    assert net.plan.params["output/W"] == (5, 12)
    net.export("model.pb")
    assert tflayers.load("model.pb").text([2, 4]) == "A CAT"


def test_a_config_whose_vocabulary_is_not_built_yet_is_a_source():
    Path("recipe.py").write_text(RECIPE.replace('build_vocab(corpus, "out", "words")', '{"vocab_file": "labels"}'))
    assert main(["vocab", "recipe.py", "-o", "labels", "--units", "words"]) == 0
    assert load_config("recipe.py").plan.layers["output"].dim == 12


def test_extern_data_follows_from_an_hdf_file_that_counts_its_classes():
    with SimpleHDFWriter("named.hdf", 3, extra_labels={"classes": list("abcde")}) as writer:
        writer.insert_batch(np.ones((1, 2, 3), "float32"), [2], ["one"], {"classes": [[0, 1]]})
    config = load_config("config.py", {"extern_data": None, "train": {"class": "HDFDataset", "files": ["named.hdf"]}})
    assert (config.plan.params["hidden/W"], config.plan.params["output/W"]) == ((3, 3, 4), (4, 5))
    with pytest.raises(tflayers.Error, match=r"is missing.* 'train': it does not say how many classes 'classes' has"):
        load_config("config.py", {"extern_data": None})


def test_extern_data_follows_from_a_text():
    vocab = build_vocab("text.txt", "out", "words") | {"seq_postfix": [0]}
    text = {"class": "LmDataset", "corpus_file": "text.txt", "orth_vocab": vocab, "add_delayed_seq_data": True}
    run = tflayers.train(
        network={"output": {"class": "softmax", "from": "data:delayed", "loss": "ce", "target": "data"}},
        train=text | {"delayed_seq_data_start_symbol": "</s>"},
        learning_rate=0.1,
        num_epochs=1,
    )
    assert run.load().plan.params["output/W"] == (11, 11)
