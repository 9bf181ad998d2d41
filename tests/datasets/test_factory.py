import os
import shutil
import subprocess
import sys
import zipfile
from unittest import mock

import pytest

from tests.datasets.helpers import Lengths, tone, write_small
from tflayers.datasets import open_dataset
from tflayers.datasets.factory import check_dataset_options, dataset_files, dataset_from_options
from tflayers.errors import Error

HDF = {"class": "HDFDataset", "files": ["absent.hdf"]}


def test_options_reach_the_dataset(tmp_path):
    options = {**HDF, "files": write_small(tmp_path / "a.hdf"), "use_cache_manager": True, "repeat_epoch": 1}
    assert dataset_from_options(options, default_ordering="reverse").epoch_order(1, 0).tolist() == [2, 1, 0]
    options |= {"seq_ordering": "sorted", "partition_epoch": 2}
    assert dataset_from_options(options, default_ordering="reverse").epoch_order(1, 0).tolist() == [1, 2]


def test_forms_of_files(tmp_path):
    path = write_small(tmp_path / "a.hdf")
    for files, count in [(str(path), 3), ((path, path), 6), (lambda: [path], 3), ([path, lambda: path], 6)]:
        assert len(dataset_from_options({**HDF, "files": files}, default_ordering="default")) == count
    with pytest.raises(Error, match="the function given as 'files' failed with ZeroDivisionError"):
        dataset_from_options({**HDF, "files": lambda: 1 / 0}, default_ordering="default")


def test_a_dataset_is_taken_as_it_is():
    dataset = Lengths([1])
    assert dataset_from_options(dataset, default_ordering="random") is dataset


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("train.hdf", "a dataset is a dict"),
        ({"files": ["a"]}, "no 'class'"),
        ({"class": "HdfDataset"}, "unknown dataset class 'HdfDataset'. Did you mean 'HDFDataset'"),
        ({"class": "ExternSprintDataset"}, "'ExternSprintDataset' is not supported"),
        ({"class": "HDFDataset"}, "'files' is missing"),
        (iter([]), "a generator can be read only once"),
        (["a.hdf"], "a list holds a dict of arrays for each sequence"),
        (lambda path: [], "takes the argument 'path'"),
        ({"class": "IterableDataset", "source": list, "seq_ordering": "random"}, "cannot reorder an iterable"),
        ({"class": "LmDataset", "corpus_file": "a"}, "give one of 'orth_vocab'"),
        ({**HDF, "chunking": "5:x"}, "option 'chunking' must be"),
        ({**HDF, "files": []}, "'files' is empty"),
        ({**HDF, "files": [3]}, "'files' must be a path"),
        ({**HDF, "seq_order": "random"}, "unknown option 'seq_order'. Did you mean 'seq_ordering'"),
        ({**HDF, "window": 3}, "'window' is not supported"),
        ({**HDF, "repeat_epoch": 2}, "'repeat_epoch' is not supported"),
        ({**HDF, "partition_epoch": 0}, "'partition_epoch' must be a whole number"),
        ({**HDF, "seq_ordering": "laplce:.10"}, "Did you mean 'laplace:.10'"),
        ({**HDF, "seq_ordering": "laplace:0"}, "N at least 1"),
        ({**HDF, "seq_ordering": "default_every_n:.2"}, "not supported"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(Error, match=message):
        check_dataset_options(options)


def test_all_problems_are_listed_at_once():
    audio = {
        "class": "OggZipDataset",
        "audio": {"featurs": "raw", "random_permute": True},
        "targets": {"bpe_file": "b"},
    }
    options = {
        "class": "MetaDataset",
        "datasets": {"audio": audio, "sprint": {"class": "ExternSprintDataset"}},
        "data_map": {"data": ("audo", "data")},
        "window": 5,
        "seq_ordering": "rand",
    }
    with pytest.raises(Error) as raised:
        check_dataset_options(options)
    expected = [
        "MetaDataset: the option 'window' is not supported",
        "MetaDataset: unknown seq_ordering 'rand'",
        "MetaDataset: 'data_map' for 'data' names the unknown dataset 'audo'. Did you mean 'audio'?",
        "its dataset 'audio': OggZipDataset: the option 'path' is missing",
        "its dataset 'audio': OggZipDataset: option 'audio': unknown option 'featurs'",
        "its dataset 'audio': OggZipDataset: option 'audio': the option 'random_permute' is not supported",
        "its dataset 'audio': OggZipDataset: option 'targets': give either 'vocab_file' or 'labels'",
        "its dataset 'sprint': the dataset class 'ExternSprintDataset' is not supported",
    ]
    assert [str(part)[: len(start)] for part, start in zip(raised.value.parts, expected, strict=True)] == expected


def test_the_files_of_nested_options_are_known():
    audio = {"class": "OggZipDataset", "path": "a.zip", "audio": {"norm_mean": "mean"}, "targets": {"vocab_file": "v"}}
    options = {"class": "MetaDataset", "datasets": {"a": audio, "b": lambda: HDF}, "data_map": {"data": ("a", "data")}}
    assert sorted(dataset_files(options)) == ["a.zip", "absent.hdf", "mean", "v"]


def test_more_files_than_may_be_open(write):
    resource = pytest.importorskip("resource")
    write_small("0.hdf")
    with zipfile.ZipFile("0.zip", "w") as archive:
        archive.writestr("c.txt", "[{'file': 'x.wav', 'duration': 0.01}]")
        archive.writestr("c/x.wav", tone(80))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = len(os.listdir("/dev/fd")) + 30
    hdf, zips = ([shutil.copy(f"0.{kind}", f"{n + 1}.{kind}") for n in range(limit + 5)] for kind in ("hdf", "zip"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    try:
        with mock.patch("tflayers.datasets.hdf.dataset.MEMORY_BUDGET", 0):
            assert sum(len(seq["data"]) for seq in open_dataset({**HDF, "files": hdf})) == 6 * len(hdf)
        assert sum(len(seq["data"]) for seq in open_dataset({"class": "OggZipDataset", "path": zips})) == 2 * len(zips)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_checking_opens_nothing_and_imports_no_h5py():
    code = (
        "import sys; from tflayers.datasets.factory import check_dataset_options\n"
        "check_dataset_options({'class': 'HDFDataset', 'files': ['absent.hdf', sys.exit]})\n"
        "print(sorted({'h5py', 'tensorflow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
