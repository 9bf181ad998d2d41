import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.helpers import Lengths
from tflayers.datasets import HDFDataset, SimpleHDFWriter
from tflayers.datasets.base import KeyInfo
from tflayers.errors import Error

SHUFFLED = ["random", "laplace:3", "laplace:.4", "sort_bin_shuffle:5", "sort_bin_shuffle:.4"]


@pytest.mark.parametrize(
    ("ordering", "expected"),
    [("default", [0, 1, 2, 3]), ("reverse", [3, 2, 1, 0]), ("sorted", [1, 3, 0, 2]), ("sorted_reverse", [0, 2, 3, 1])],
)
def test_fixed_orderings(ordering, expected):
    assert Lengths([5, 1, 5, 2], seq_ordering=ordering).epoch_order(3, seed=7).tolist() == expected


@pytest.mark.parametrize("ordering", ["laplace:3", "laplace:.10"])
def test_laplace_rises_and_falls(ordering):
    first, second, third = Lengths(range(30), seq_ordering=ordering).epoch_order(1, 0).reshape(3, 10).tolist()
    assert (first, second, third) == (sorted(first), sorted(second, reverse=True), sorted(third))


@pytest.mark.parametrize("ordering", ["sort_bin_shuffle:6", "sort_bin_shuffle:.5"])
def test_sort_bin_shuffle_moves_whole_bins(ordering):
    bins = Lengths(range(30), seq_ordering=ordering).epoch_order(1, 0).reshape(6, 5).tolist()
    assert bins != sorted(bins) == np.arange(30).reshape(6, 5).tolist()


@pytest.mark.parametrize("ordering", SHUFFLED)
def test_an_order_depends_on_epoch_and_seed_alone(ordering):
    dataset = Lengths(range(40), seq_ordering=ordering)
    first, next_epoch, other_seed, again = (
        dataset.epoch_order(*arguments).tolist() for arguments in [(1, 0), (2, 0), (1, -1), (1, 0)]
    )
    assert next_epoch != first == again != other_seed


@given(st.lists(st.integers(0, 9), max_size=30), st.sampled_from([*SHUFFLED, "sorted"]), st.integers(1, 5))
def test_sub_epochs_cover_each_sequence_once(lengths, ordering, parts):
    parts = min(parts, len(lengths) or parts)
    dataset = Lengths(lengths, seq_ordering=ordering, partition_epoch=parts)
    orders = [dataset.epoch_order(parts + part, seed=3) for part in range(1, parts + 1)]
    assert sorted(np.concatenate(orders)) == list(range(len(lengths)))
    assert np.concatenate(orders).tolist() == dataset.full_order(2, seed=3).tolist()
    assert max(map(len, orders)) - min(map(len, orders)) <= 1


def test_empty_sub_epochs_are_refused():
    with pytest.raises(Error, match="partition_epoch is 3, but the dataset has only 2 sequences"):
        Lengths([1, 1], partition_epoch=3).epoch_order(1, 0)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("fits") / "train.hdf"
    extra = {"classes": [[1], [2, 0]], "speaker": [1, 0], "flat": np.ones((2, 3)), "framed": np.ones((2, 1, 3))}
    with SimpleHDFWriter(path, 4) as writer:
        writer.insert_batch(np.ones((2, 5, 4), np.float32), [5, 2], ["first", "second"], extra)
    return HDFDataset(path)


def dense(*shape):
    return KeyInfo(shape, "float32", shape[-1] if shape else None, sparse=False)


def sparse(*shape):
    return KeyInfo(shape, "int32", 50, sparse=True)


def test_harmless_differences_fit(dataset):
    dataset.check_fits({"data": dense(None, 4), "classes": sparse(None), "speaker": sparse()})
    dataset.check_fits({"classes": dense(None), "flat": dense(3), "framed": dense(3), "speaker": dense(1)})
    dataset.check_fits({"flat": dense(None), "framed": dense(1, 3)})


@pytest.mark.parametrize(
    ("key", "declared", "message"),
    [
        ("class", sparse(None), "'first': there is no key 'class', .* Did you mean 'classes'"),
        ("data", dense(None, 40), r"'first': key 'data' holds float32 of shape \(5, 4\), .* \(None, 40\).*'dim': 4}"),
        ("data", sparse(None), "'first': key 'data' holds float32 .* declares int32 labels"),
        ("data", dense(4), r"'first': key 'data' holds float32 of shape \(5, 4\)"),
        ("classes", dense(None, 3), "'first': .* 'sparse': True"),
        ("classes", sparse(), r"'second': key 'classes' holds int64 of shape \(2,\), .* of shape \(\)"),
        ("flat", sparse(None), "'first': key 'flat' holds float64 .* Store integers"),
        ("framed", dense(3, 1), r"'first': key 'framed' holds float64 of shape \(1, 3\)"),
    ],
)
def test_misfits_name_file_sequence_and_key(dataset, key, declared, message):
    with pytest.raises(Error, match=re.escape("train.hdf, sequence ") + message):
        dataset.check_fits({key: declared})
