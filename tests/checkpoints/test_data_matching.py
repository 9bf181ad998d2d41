"""Labels and features must mean the same in every dataset."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.datasets.helpers import tone
from tests.training.records import config_of
from tflayers.cli.main import main, train_main
from tflayers.datasets import SimpleHDFWriter, Vocabulary
from tflayers.runtime.objective import ports_of
from tflayers.training.data_loader import DataLoader
from tflayers.training.unknown_labels import report_unknown_labels

pytestmark = pytest.mark.usefixtures("experiment")
CTC = {"output": {"class": "softmax", "from": "data", "loss": "ctc"}}


def hdf(name, labels, names=None, classes=None):
    declared = (
        {"extra_labels": {"classes": list(names)}} if names else {"extra_type": {"classes": (classes, 1, "int32")}}
    )
    with SimpleHDFWriter(f"{name}.hdf", 3, **declared) as writer:
        writer.insert_batch(np.ones((1, len(labels), 3), np.float32), [len(labels)], ["one"], {"classes": [labels]})
    return {"class": "HDFDataset", "files": [f"{name}.hdf"]}


def corpus(name, texts, rate=8000, labels=("<unk>", " ", "a", "b"), **audio):
    Path(name).mkdir()
    for number, text in enumerate(texts):
        Path(name, f"{number}.wav").write_bytes(tone(rate // 4, rate=rate))
        Path(name, f"{number}.txt").write_text(text)
    targets = {"class": "CharacterTargets", "labels": labels, "unknown_label": "<unk>", "seq_postfix": [1]}
    return {"class": "AudioDataset", "path": name, "audio": {"num_feature_filters": 3, **audio}, "targets": targets}


def reader(name="dev", **settings):
    config = config_of(**settings)
    return DataLoader(config, name, ports_of(config.plan.objectives))


def labels_read(**settings):
    return reader(**settings).sample(1).arrays[2].tolist()[0]


def test_labels_are_matched_by_name():
    train = hdf("train", [0, 1, 2, 3], "abcd")
    assert labels_read(train=train, dev=hdf("dev", [0, 1, 1], "db")) == [3, 1, 1]
    assert labels_read(train=train, dev=hdf("dev", [0, 2], "dxa")) == [3, 0]
    assert labels_read(train=train, dev=hdf("dev", [0, 1], "db"), allow_mismatch=["classes"]) == [0, 1]


def test_they_are_matched_in_a_joined_dataset_and_in_a_subset():
    part = hdf("dev", [0, 1], "db") | {"fixed_random_subset": 1}
    data_map = {key: ("part", key) for key in ("data", "classes")}
    dev = {"class": "MetaDataset", "datasets": {"part": part}, "data_map": data_map}
    assert labels_read(train=hdf("train", [0], "abcd"), dev=dev) == [3, 1]


@pytest.mark.parametrize(
    ("train", "dev", "message"),
    [
        ({"names": "abcd"}, {"names": "ax"}, "sequence 'one': the key 'classes' has the label 'x', which the model's"),
        ({"names": "abcc"}, {"names": "ba"}, "names repeat"),
        ({"classes": 4}, {"classes": 3}, "the data has 3 classes, but extern_data declares 4"),
        ({"names": "abc"}, {"names": "abc"}, "the data has 3 classes, but extern_data declares 4"),
        ({"names": "abcde"}, {"names": "ab"}, "the data has 5 classes, but extern_data declares 4"),
    ],
)
def test_what_cannot_be_matched_stops(train, dev, message):
    with pytest.raises(tflayers.Error, match=message):
        reader(train=hdf("train", [0], **train), dev=hdf("dev", [0, 1], **dev))


def test_a_blank_may_be_among_the_declared_classes():
    data = hdf("train", [0], "abc")
    assert labels_read(train=data, dev=data, network={"output": CTC["output"] | {"n_out": 4}}) == [0]


def test_the_labels_of_the_data_show_that_the_output_lacks_the_blank():
    with pytest.raises(tflayers.Error, match=r"layer 'output'.* class 3, 'd', is taken for CTC's blank"):
        reader("train", train=hdf("train", [0], "abcd"), network={"output": CTC["output"] | {"n_out": 4}})


def test_the_training_set_must_have_the_vocabulary_of_extern_data():
    extern_data = {"data": {"dim": 3}, "classes": {"vocab": {"labels": list("abcd")}}}
    with pytest.raises(tflayers.Error, match="the dataset 'train' has 'b' as label 0, in place of 'a'"):
        reader("train", train=hdf("train", [0], "bacd"), extern_data=extern_data)
    assert labels_read(train=hdf("train", [0], "abc"), dev=hdf("dev", [0], "d"), extern_data=extern_data) == [3]


def test_scores_in_training_and_afterwards_go_by_the_names(capsys):
    hdf("train", [0] * 5, "abcd")
    hdf("dev", [3] * 5, "dcba")
    assert train_main(["config.py", "++learning_rate", "0.3", "++max_seqs", "1", "++num_epochs", "4"]) == 0
    assert "dev_error 0.0000" in capsys.readouterr().out
    Path("train.hdf").unlink()
    assert main(["eval", "config.py", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dev_error"] == 0


def test_audio_must_be_like_that_of_training(capsys):
    datasets = {
        "train": corpus("a", ["ab"]),
        "fast": corpus("b", ["ab"], 16000, sample_rate=16000),
        "any": corpus("d", ["ab"], 16000),
        "slow": corpus("c", ["ab"], step_len=0.02),
    }
    Path("config.py").write_text(
        f"network, extern_data = {CTC}, {{'data': {{'dim': 3}}, 'classes': (4, 1)}}\nglobals().update({datasets})\n"
        "model, num_epochs, learning_rate = 'net', 1, 0.001"
    )
    rate, step = "'sample_rate' at 16000, in place of 8000", "'step_len' at 0.02, in place of 0.01"
    for name, message in (("fast", rate), ("slow", step)):
        assert train_main(["config.py", "++dev", name]) == 2
        assert message in capsys.readouterr().err
    assert train_main(["config.py"]) == 0
    for arguments in (["eval", "++dev", "fast"], ["search", "++dev", "fast", "-o", "out"]):
        assert main([arguments[0], "config.py", *arguments[1:]]) == 2
        assert rate in capsys.readouterr().err
    assert main(["eval", "config.py", "++dev", "any", "++train", "any"]) == 0
    assert train_main(["config.py", "++train", "fast", "++num_epochs", "2"]) == 2
    assert rate in capsys.readouterr().err
    assert train_main(["config.py", "++train", "any", "++num_epochs", "2", "++batch_seconds", "9"]) == 0
    assert re.search(r"(?s)sequences at 8000 Hz.*\d audio s/s", capsys.readouterr().out)
    values = json.loads(Path("net.log.jsonl").read_text().splitlines()[-1])["values"]
    assert values["audio_seconds_per_second"] == pytest.approx(values["frames_per_second"] / 100)
    assert main(["export", "config.py", "-o", "model.pb"]) == main(["inspect", "model.pb"]) == 0
    assert re.search("audio 'data': features 'mfcc', .* sample_rate 8000", capsys.readouterr().out)


def test_the_share_of_unknown_labels_is_reported_without_the_postfix():
    assert report_unknown_labels(reader("train", train=corpus("a", ["ab", "xy"]), network=CTC), 0.5) == [
        "dataset 'train': 2 of 4 labels of 'classes' (50.00%) are the unknown label '<unk>'."
    ]
    assert report_unknown_labels(reader("train", train=corpus("b", ["ab"]), network=CTC), 0.5) == []


@pytest.mark.parametrize("wrong", ["train", "dev"])
def test_training_stops_if_most_labels_are_unknown(wrong):
    datasets = {name: corpus(name, ["AB a" if name == wrong else "ab a", "A"]) for name in ("train", "dev")}
    extern_data = {"data": {"dim": 3}, "classes": {"dim": 4, "sparse": True}}
    with pytest.raises(tflayers.Error, match=f"dataset '{wrong}': 3 of 5 labels"):
        tflayers.train(network=CTC, extern_data=extern_data, **datasets, model="net", num_epochs=1, learning_rate=1)


def test_a_batch_size_that_counts_sequences_gets_a_warning(capsys):
    assert train_main(["config.py", "++batch_size", "1", "++num_epochs", "1"]) == 0
    assert "batch_size counts frames" in capsys.readouterr().err
    assert (
        reader(
            "train", train=[{"data": np.ones((n, 3)), "classes": [0] * n} for n in (16, 40)], batch_size=32
        ).batch_size_note()
        is None
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("audio['post_process'] = lambda features, **_: features * 0.1", "post_process"),
        ("context_window = 3", "context_window"),
        ("dev = {'class': 'HDFDataset', 'files': ['other.hdf']}", "log_mel_filterbank"),
    ],
)
def test_other_features_stop_a_trained_model(capsys, change, message):
    text = f"train = dev = {corpus('train', ['a b'])}\naudio = train['audio']\nnetwork = {CTC}\n"
    text += "extern_data = {'data': {'dim': 3}, 'classes': {'dim': 4, 'sparse': True}}\n"
    Path("c.py").write_text(f"{text}audio['features'] = 'log_mel_filterbank'")
    assert main(["dump", "c.py", "-o", "other.hdf"]) == 0
    Path("c.py").write_text(text := f"{text}model, learning_rate, num_epochs = 'out/net', 0.1, 1\n")
    assert train_main(["c.py"]) == 0
    Path("c.py").write_text(text + change)
    assert main(["eval", "c.py"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("vocab", "text", "word_error"),
    [
        ({"class": "CharacterTargets", "labels": [*"GOEBRA @"]}, "GO ZEBRA", 0.5),
        ({"labels": ["GO", "<oov>"], "unknown_label": "<oov>"}, "GO ZEBRA", 0.5),
        ({"labels": ["</s>", "GO", "UNK"], "seq_postfix": [0]}, "GO ZEBRA", 0.5),
        ({"labels": ["1", "2", "UNK"]}, "1 2 1 3", 0.25),
    ],
)
def test_error_rates_are_the_same_after_dump(vocab, text, word_error):
    vocabulary = Vocabulary.create_vocab(**vocab)
    copy = np.eye(vocabulary.num_labels + 1, dtype="float32")
    frames = 20 * copy[[one for label in vocabulary.get_seq(text) for one in (label, -1)]]
    extern_data = {"data": {"dim": len(copy)}, "classes": {"vocab": vocab}}
    Path("c.py").write_text(
        f"network, extern_data = {CTC}, {extern_data}\ntrain = [{{'data': {frames.tolist()}, 'classes': {text!r}}}]"
    )
    assert main(["dump", "c.py", "-o", "dump.hdf"]) == 0
    extern_data["classes"] = {"dim": vocabulary.num_labels, "sparse": True}
    net = tflayers.compile(CTC, extern_data)
    net.set_params({"output/W": copy})
    assert net.evaluate({"class": "HDFDataset", "files": ["dump.hdf"]}, search=True)["word_error"] == word_error
