import subprocess
import sys

import pytest

from tests.datasets.helpers import Lengths, write_small
from tflayers.datasets.factory import check_dataset_options, dataset_from_options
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
    with pytest.raises(Error, match="the function given as 'files' raised ZeroDivisionError"):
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


def test_checking_opens_nothing_and_imports_no_h5py():
    code = (
        "import sys; from tflayers.datasets.factory import check_dataset_options\n"
        "check_dataset_options({'class': 'HDFDataset', 'files': ['absent.hdf', sys.exit]})\n"
        "print(sorted({'h5py', 'tensorflow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
