"""CombinedDataset, ConcatSeqsDataset, StaticDataset and LibriSpeechCorpus."""

import io
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets.helpers import tone, write_librispeech
from tests.experiment import CONFIG
from tests.training.runs import stored
from tests.training.test_resuming import signalled
from tflayers import Error
from tflayers.cli.main import train_main
from tflayers.config.loading import config_from_settings
from tflayers.datasets import Vocabulary, build_vocab, open_dataset
from tflayers.datasets.audio.audio_io import measure_file
from tflayers.datasets.factory import describe_dataset
from tflayers.training.signals import Terminated

LETTERS = {"class": "CharacterTargets", "labels": list("ab")}


def static(first, count, **options):
    """Sequence i holds the number `first + i`, once to three times."""
    data = [{"data": [first + i] * (i % 3 + 1), "classes": [1, 0]} for i in range(count)]
    return {"class": "StaticDataset", "data": data, **options}


def combined(a, z, **options):
    data_map = {("a", "data"): "data", ("z", "data"): "data", ("z", "classes"): "classes"}
    return {"class": "CombinedDataset", "datasets": {"z": z, "a": a}, "data_map": data_map, **options}


def epochs(options, count=1):
    dataset = open_dataset(options)
    return [[int(dataset[i]["data"][0]) for i in dataset.epoch_order(epoch + 1, 0)] for epoch in range(count)]


def test_combined_parts_follow_their_names_and_lack_each_others_keys():
    dataset = open_dataset(combined(static(0, 1), static(50, 2)))
    assert [{key: x.tolist() for key, x in seq.items()} for seq in dataset] == [
        {"data": [0], "classes": []},
        {"data": [50], "classes": [1, 0]},
        {"data": [51, 51], "classes": [1, 0]},
    ]
    assert dataset.lengths("classes").tolist() == [0, 2, 2]


def test_the_epochs_of_combined_parts():
    a, z = static(0, 4), static(50, 2)
    assert epochs(combined(a, z, seq_ordering="interleave")) == [[0, 1, 50, 2, 3, 51]]
    assert epochs(combined(a, z, seq_ordering="sorted")) == [[0, 3, 50, 1, 51, 2]]
    assert epochs(combined(a | {"partition_epoch": 2}, z), 3) == [[0, 1, 50, 51], [2, 3, 50, 51], [0, 1, 50, 51]]
    assert epochs(combined(a | {"partition_epoch": 2}, z, partition_epoch=2), 3) == [[0, 1], [50, 51], [2, 3]]
    assert epochs(combined(a, z, sampling_sizes={"a": 3, "z": 5}), 2) == [
        [0, 1, 2, 50, 51, 50, 51, 50],
        [3, 0, 1, 51, 50, 51, 50, 51],
    ]
    mixed = epochs(combined(a | {"seq_ordering": "reverse"}, z, seq_ordering="random_dataset"), 9)
    assert len(set(map(tuple, mixed))) > 1
    assert {tuple(sorted(order, key=lambda n: n >= 50)) for order in mixed} == {(3, 2, 1, 0, 50, 51)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (combined(static(0, 1) | {"data": [{"data": [[0.5]]}]}, static(0, 1)), "'z': for 'data' it has int64 labels"),
        (combined(static(0, 1, input_dim=5), static(0, 1, input_dim=6)), "with 6 and 5 classes"),
        (combined(static(0, 1, chunking=2), static(0, 1)), "'a': give 'chunking' .* to the CombinedDataset itself"),
        (combined(combined(static(0, 1), static(0, 1)), static(0, 1)), "'a': a CombinedDataset cannot be a part"),
        (combined(static(0, 1), static(0, 1), sampling_sizes={"a": 1}), "no entry for the dataset 'z'"),
        (combined(static(0, 1), static(0, 1), sampling_sizes=1, partition_epoch=2), "Remove 'partition_epoch'"),
        (combined(static(0, 1), static(0, 1), data_map={"data": ("a", "data")}), "'data_map'"),
        (static(0, 1, input_dim=2) | {"data": [{"data": [[0.5]]}]}, r"shape \(None, 1\), but .* says 2"),
    ],
)
def test_what_cannot_be_combined_is_refused(options, message):
    with pytest.raises(Error, match=message):
        open_dataset(options)


def test_combined_corpora_get_one_rate_and_need_one_vocabulary(tmp_path):
    def corpus(rate, **options):
        (folder := tmp_path / str(rate)).mkdir(exist_ok=True)
        (folder / "a.wav").write_bytes(tone(rate // 10, rate=rate))
        (folder / "a.txt").write_text("ab")
        return {"class": "AudioDataset", "path": folder, "audio": {"features": "raw"}, "targets": LETTERS} | options

    def samples(dataset):
        return [len(seq["data"]) for seq in dataset]

    flexible = open_dataset(combined(corpus(8000), corpus(16000)))
    assert (samples(flexible), samples(flexible.at_rates({"data": 4000}))) == ([800, 800], [400, 400])
    fixed = combined(corpus(8000), corpus(16000, audio={"features": "raw", "sample_rate": 2000}))
    assert samples(open_dataset(fixed).at_rates({"data": 4000})) == [200, 200]
    other = combined(corpus(8000), corpus(16000, targets=LETTERS | {"labels": list("ba")}))
    other["data_map"]["a", "classes"] = "classes"
    for reader in (open_dataset, describe_dataset):
        with pytest.raises(Error, match="for 'classes', the dataset 'z' has 'b' as label 0"):
            reader(other)


@pytest.fixture(scope="module")
def concatenating(tmp_path_factory):
    (path := tmp_path_factory.mktemp("concat") / "list").write_text("seq-0;seq-1; seq-2\nseq-1\n")
    return {"class": "ConcatSeqsDataset", "dataset": static(0, 3), "seq_list_file": path}


@pytest.mark.parametrize(
    ("options", "data", "classes"),
    [
        ({}, [0, 1, 1, 2, 2, 2], [1, 0, 1, 0, 1, 0]),
        ({"remove_in_between_postfix": {"classes": 0}}, [0, 1, 1, 2, 2, 2], [1, 1, 1, 0]),
        ({"repeat_in_between_last_frame_up_to_multiple_of": {"data": 3}}, [0, 0, 0, 1, 1, 1, 2, 2, 2], [1, 0] * 3),
        ({"pad_narrow_data_to_multiple_of_target_len": {"classes": ("data", 1)}}, [0, 1, 1, 2, 2, 2], [1, 1, 0, 1, 0]),
    ],
)
def test_only_the_last_joined_sequence_stays_as_it_is(concatenating, options, data, classes):
    dataset = open_dataset(concatenating | options)
    found = [(dataset.tag(i), seq["data"].tolist(), seq["classes"].tolist()) for i, seq in enumerate(dataset)]
    assert found == [("seq-0;seq-1; seq-2", data, classes), ("seq-1", [1, 1], [1, 0])]


@settings(max_examples=30)
@given(st.booleans(), st.integers(1, 4), st.integers(0, 3))
def test_joined_lengths_are_known_without_reading(concatenating, removes, multiple, factor):
    options = {
        "remove_in_between_postfix": {"classes": 0} if removes else None,
        "repeat_in_between_last_frame_up_to_multiple_of": {"classes": multiple, "data": multiple},
        "pad_narrow_data_to_multiple_of_target_len": {"data": ("classes", factor)} if factor else None,
    }
    dataset = open_dataset(concatenating | options)
    for key in dataset.keys:
        assert dataset.lengths(key).tolist() == [len(dataset.read(i, [key])[key]) for i in range(2)]


def test_the_joined_dataset_cannot_order(concatenating):
    with pytest.raises(Error, match=r"'partition_epoch' cannot act .* the ConcatSeqsDataset itself"):
        open_dataset(concatenating | {"dataset": static(0, 3, partition_epoch=2)})


def test_static_data_tells_its_classes():
    train = static(0, 2, input_dim=9, output_dim=4)
    config = config_from_settings({"network": {"output": {"class": "softmax", "loss": "ce"}}, "train": train})
    assert config.plan.params["output/W"] == (9, 4)


def test_librispeech_from_folders_and_from_zips(tmp_path):
    write_librispeech(tmp_path / "LibriSpeech", {"train-b": [4], "train-a": [9, 2], "dev": [3]})
    for part in ("train-a", "train-b"):
        shutil.make_archive(tmp_path / part, "zip", tmp_path, f"LibriSpeech/{part}")
    options = {"class": "LibriSpeechCorpus", "prefix": "train", "audio": {"features": "raw"}, "chars": LETTERS}
    options["epoch_wise_filter"] = {(1, 1): {"subdirs": ["train-a"]}, (2, 2): {"max_mean_len": 2.5}}
    folders = open_dataset(options | {"path": tmp_path / "LibriSpeech"})
    zips = open_dataset(options := options | {"path": tmp_path, "use_zip": True, "targets": "chars"})
    for dataset in (folders, zips):
        assert list(map(dataset.tag, range(3))) == ["train-a-1-1-0000", "train-a-1-1-0001", "train-b-1-1-0000"]
        assert dataset.lengths("data").tolist() == [len(seq["data"]) for seq in dataset] == [720, 160, 320]
        assert dataset[2]["classes"].tolist() == [0, 1, 0, 1]
        assert [dataset.epoch_order(epoch, 0).tolist() for epoch in (1, 2, 3)] == [[0, 1], [1, 2], [0, 1, 2]]
    np.testing.assert_array_equal(folders[0]["data"], zips[0]["data"])
    vocabulary = Vocabulary.create_vocab(**build_vocab(options, tmp_path / "vocab", units="characters"))
    assert vocabulary.labels[-2:] == ["a", "b"]
    with pytest.raises(Error, match="as the 'bpe' or 'chars' that it names"):
        open_dataset(options | {"targets": "bpe"})
    with pytest.raises(Error, match=r"'subdirs' .* names 'train-c', but the parts are 'train-a'"):
        open_dataset(options | {"epoch_wise_filter": {(1, 1): {"subdirs": ["train-a", "train-c"]}}})


@pytest.mark.parametrize(("count", "rate", "channels"), [(1, 8000, 1), (70001, 16000, 1), (4097, 96000, 3)])
def test_a_flac_file_is_measured_by_its_first_bytes(count, rate, channels):
    soundfile.write(file := io.BytesIO(), np.zeros((count, channels)), rate, "PCM_24", format="FLAC")
    assert measure_file(io.BytesIO(file.getvalue()[:26])) == (count, rate)
    without_length = file.getvalue()[:22] + bytes(4) + file.getvalue()[26:]
    assert measure_file(io.BytesIO(without_length)) == (count, rate)


MIXED = """
from tflayers.datasets import open_dataset
first = {"class": "ConcatSeqsDataset", "dataset": train, "seq_list_file": "pairs", "seq_ordering": "random"}
second = {"class": "StaticDataset", "data": list(open_dataset(dev)), "seq_ordering": "random"}
train = {
    "class": "CombinedDataset",
    "datasets": {"first": first, "second": second},
    "data_map": {(name, key): key for name in ("first", "second") for key in ("data", "classes")},
    "sampling_sizes": {"first": 5, "second": 7},
    "seq_ordering": "random_dataset",
}
max_seqs, dev = 2, None
"""


def test_a_stopped_run_resumes_exactly(experiment, monkeypatch, capsys):
    Path("pairs").write_text("".join(f"utt-{n};utt-{n + 9}\n" for n in range(8)))
    Path("config.py").write_text(CONFIG + MIXED)
    assert train_main(["config.py", "++model", "whole/net"]) == 0
    with monkeypatch.context() as patch, pytest.raises(Terminated):
        signalled(patch, signal.SIGTERM, at=9)
        train_main(["config.py"])
    assert list(Path("out").glob("net.partial.002.*"))
    shutil.copytree("out", "changed")
    assert train_main(["config.py"]) == 0
    assert stored("out/net.002") == stored("whole/net.002")
    assert "has changed" not in capsys.readouterr().err
    Path("config.py").write_text(CONFIG + MIXED + "second['seq_ordering'] = 'default'")
    assert train_main(["config.py", "++model", "changed/net"]) == 0
    assert "the mix of the parts has changed, so epoch 2 reads its data from the start" in capsys.readouterr().err
