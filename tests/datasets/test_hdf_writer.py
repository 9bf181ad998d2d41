import errno
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets.helpers import write_small
from tflayers.datasets import HDFDataset, SimpleHDFWriter
from tflayers.datasets.base import KeyInfo
from tflayers.datasets.hdf import output_file
from tflayers.errors import Error

TAGS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=5)
SEQUENCES = st.tuples(TAGS, st.integers(0, 4), st.lists(st.integers(0, 2), max_size=3))
GOOD = {"inputs": np.ones((2, 3, 2)), "seq_len": [3, 1], "seq_tag": ["a", "b"], "extra": {"classes": [[1], [0, 2]]}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.hdf"


def contents(path):
    return [{key: value.tolist() for key, value in seq.items()} for seq in HDFDataset(path)]


@settings(max_examples=40)
@given(st.lists(st.lists(SEQUENCES, max_size=3), max_size=4), st.sampled_from([1, 1000, 10**6]))
def test_round_trip(tmp_path, batches, buffer_bytes):
    path, rng, expected = tmp_path / "out.hdf", np.random.default_rng(0), []
    with (
        mock.patch.object(output_file, "BUFFER_BYTES", buffer_bytes),
        SimpleHDFWriter(path, 2, extra_type={"classes": (3, 1, "int32")}) as writer,
    ):
        for batch in batches:
            tags, lengths, classes = ([seq[i] for seq in batch] for i in range(3))
            inputs = rng.normal(size=(len(batch), 4, 2)).astype(np.float32)
            writer.insert_batch(inputs, lengths, tags, {"classes": classes})
            expected += [
                {"data": x[:n].tolist(), "classes": c} for x, n, c in zip(inputs, lengths, classes, strict=True)
            ]
            inputs[:] = np.nan  # callers reuse their arrays
    assert contents(path) == expected
    dataset = HDFDataset(path)
    assert [dataset.tag(i) for i in range(len(dataset))] == [seq[0] for batch in batches for seq in batch]
    assert dataset.keys["classes"] == KeyInfo((None,), "int32", 3, sparse=True)
    assert os.listdir(tmp_path) == ["out.hdf"]


def test_labels_ignore_the_padding(path):
    with SimpleHDFWriter(path, 3, labels=["ä", "日本", ""], ndim=1) as writer:
        writer.insert_batch([[2, 1], [0, -1]], np.array([2, 1]), np.array([b"x", b"y"]))
        with pytest.raises(Error, match="sequence 'w' has 3 in key 'data', outside its 3 classes"):
            writer.insert_batch([[0], [3]], [1, 1], ["v", "w"])
    assert contents(path) == [{"data": [2, 1]}, {"data": [0]}]
    assert HDFDataset(path).labels == {"data": ["ä", "日本", ""]}


def test_extra_arrays_keep_their_full_width(path):
    extra = {"row": np.array([[1, 2, 0], [3, 4, 5]]), "scalar": np.array([0.5, 1.5]), "matrix": np.ones((2, 1, 2))}
    with SimpleHDFWriter(path, None) as writer:
        writer.insert_batch([[7.0, 8.0], [9.0, 0.0]], [2, 1], ["x", "y"], extra)
    assert contents(path)[1] == {"data": [9], "row": [3, 4, 5], "scalar": [1.5], "matrix": [[1, 1]]}


@pytest.mark.parametrize(
    ("seq_len", "shape"),
    [([4, 2], (2, 4)), ([4, 2], (2, 4, 5)), ([2, 2], (2, 4)), ([3, 1], (2, 3)), ({0: [4, 2]}, (2, 4))],
)
def test_an_extra_array_that_is_padded_like_the_inputs_is_refused(path, seq_len, shape):
    inputs, extra = np.ones((2, 4, 2)), np.ones(shape, int)
    with SimpleHDFWriter(path, 2) as writer:
        with pytest.raises(Error, match=r"extra 'more' .* padding would be stored .* Give a list"):
            writer.insert_batch(inputs, seq_len, ["a", "b"], {"more": extra})
        writer.insert_batch(inputs, seq_len, ["a", "b"], {"more": list(extra)})
        writer.insert_batch(inputs, [4, 4], ["c", "d"], {"more": extra})
    assert HDFDataset(path).lengths("more").tolist() == [shape[1]] * 4


def test_several_dynamic_axes_are_stored_flat(path):
    with SimpleHDFWriter(path, None, ndim=2) as writer:
        writer.insert_batch(np.arange(18.0).reshape(3, 2, 3), {0: [2, 1, 2], 1: [2, 3, 0]}, ["x", "y", "z"])
    assert contents(path) == [
        {"data": [0, 1, 3, 4], "sizes": [2, 2]},
        {"data": [6, 7, 8], "sizes": [1, 3]},
        {"data": [], "sizes": [2, 0]},
    ]


@pytest.mark.parametrize(("ndim", "inputs"), [(0, [2, 1]), (1, [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])])
def test_without_a_dynamic_axis_a_sequence_is_one_frame(path, ndim, inputs):
    with SimpleHDFWriter(path, 3, ndim=ndim) as writer:
        writer.insert_batch(inputs, {}, ["x", "y"])
    assert contents(path) == [{"data": [frame]} for frame in inputs]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": np.ones((2, 3, 5))}, "last axis must have size dim=2"),
        ({"inputs": np.ones((2, 3))}, "needs 3 axes"),
        ({"inputs": [np.ones((3, 2)), np.ones((1, 2))]}, "not a rectangular array"),
        ({"inputs": np.full((2, 3, 2), "x")}, "must hold numbers"),
        ({"seq_len": [4, 1]}, "allows lengths 0 to 3"),
        ({"seq_len": [3, -1]}, "allows lengths 0 to 3"),
        ({"seq_len": [3]}, "one integer for each of the 2 tags"),
        ({"seq_len": [3, 1.5]}, "one integer for each"),
        ({"seq_len": {1: [3, 1]}}, r"lengths for the axes \[1\]"),
        ({"seq_len": {0: [3, 1], 1: [2, 2]}}, "has the keys 'classes', 'data', 'sizes'"),
        ({"seq_tag": ["a"]}, "the number of tags"),
        ({"seq_tag": []}, "seq_tag is empty"),
        ({"seq_tag": "ab"}, "list of strings"),
        ({"seq_tag": ["a", "b\0"]}, "without NUL"),
        ({"seq_tag": ["a", "\udcff"]}, "valid Unicode"),
        ({"extra": None}, "has the keys 'data', but the file has 'classes', 'data'"),
        ({"extra": {"classes": [1, 1], "more": [1, 1]}}, "has the keys 'classes', 'data', 'more'"),
        ({"extra": {"a/b": [1, 1]}}, "cannot have the key 'a/b'"),
        ({"extra": {"classes": [[1]]}}, "one entry for each of the 2 tags"),
        ({"extra": {"classes": [[1], [0.5]]}}, "Pass integers"),
        ({"extra": {"classes": [[], [3]]}}, "sequence 'b' has 3 in key 'classes'"),
        ({"extra": {"classes": np.ones((2, 1, 4), int)}}, r"shape \(None, 4\) in this batch"),
        ({"extra": {"classes": [[1], [[1]]]}}, "Only the first axis may differ"),
    ],
)
def test_a_refused_batch_leaves_the_file_whole(path, change, message):
    with SimpleHDFWriter(path, 2, extra_type={"classes": (3, 1, "int32")}) as writer:
        writer.insert_batch(**GOOD)
        with pytest.raises(Error, match=rf"out\.hdf: the batch is refused: .*{message}"):
            writer.insert_batch(**GOOD | change)
        writer.insert_batch(**GOOD)
    assert contents(path) == [{"data": [[1, 1]] * 3, "classes": [1]}, {"data": [[1, 1]], "classes": [0, 2]}] * 2


def test_a_refused_first_batch_settles_nothing(path):
    with SimpleHDFWriter(path, 2, extra_type={"classes": (3, 1, "int32")}) as writer:
        with pytest.raises(Error, match="outside its 3 classes"):
            writer.insert_batch(np.ones((1, 1, 2), int), [1], ["x"], {"classes": [7], "more": [1]})
        writer.insert_batch(**GOOD)
    dtypes = {key: info.dtype for key, info in HDFDataset(path).keys.items()}
    assert dtypes == {"data": "float64", "classes": "int32"}


def test_values_are_never_wrapped_or_rounded(path):
    with SimpleHDFWriter(path, 300, ndim=1) as writer:
        with pytest.raises(Error, match="Pass integers"):
            writer.insert_batch([[0.5]], [1], ["x"])
        writer.insert_batch(np.array([[1]], np.uint8), [1], ["x"])
        with pytest.raises(Error, match="has 299 in key 'data', outside uint8"):
            writer.insert_batch([[299]], [1], ["y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "'dim' must be a whole number"),
        ({"dim": 2, "labels": ["a"]}, "labels has 1 names, but dim is 2"),
        ({"dim": 2, "extra_type": {"x": "int32"}}, r"must be \(dim, ndim, dtype\)"),
        ({"dim": 2, "extra_type": {"x": (2, 3, "int32")}}, "ndim must be at most 2"),
        ({"dim": 2, "filename": f"{__file__}/out.hdf"}, "cannot be made"),
        ({"dim": 2, "filename": "."}, "is not a file"),
    ],
)
def test_bad_options(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match=message):
        SimpleHDFWriter(**{"filename": "out.hdf"} | options)
    assert not os.listdir()


def test_an_exception_keeps_the_old_file_and_the_new_sequences(path):
    before = write_small(path).read_bytes()
    with pytest.raises(KeyboardInterrupt) as caught, SimpleHDFWriter(path, 2) as writer:
        writer.insert_batch(**GOOD)
        raise KeyboardInterrupt
    assert f"The 2 sequences so far are in {path}.partial" in caught.value.__notes__[0]
    assert path.read_bytes() == before
    assert [seq["classes"] for seq in contents(f"{path}.partial")] == [[1], [0, 2]]


def test_a_forgotten_writer_warns_and_keeps_its_sequences(path):
    with pytest.warns(UserWarning, match="never closed"):
        SimpleHDFWriter(path, 2).insert_batch(**GOOD)
    assert os.listdir(path.parent) == ["out.hdf.partial"]


def test_abort_leaves_nothing(path):
    with SimpleHDFWriter(path, 2) as writer:
        writer.insert_batch(**GOOD)
        writer.abort()
    assert not os.listdir(path.parent)
    with pytest.raises(Error, match="the writer is closed"):
        writer.insert_batch(**GOOD)


def test_a_full_disk_is_an_error_and_keeps_the_old_file(path):
    before = write_small(path).read_bytes()
    with (
        mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "")),
        pytest.raises(Error, match="No space left"),
        SimpleHDFWriter(path, 2) as writer,
    ):
        writer.insert_batch(**GOOD)
    assert (os.listdir(path.parent), path.read_bytes()) == (["out.hdf"], before)


def test_a_killed_writer_keeps_the_old_file(path):
    before = write_small(path).read_bytes()
    code = (
        "import os, sys, numpy; from tflayers.datasets import SimpleHDFWriter\n"
        "writer = SimpleHDFWriter(sys.argv[1], 1)\n"
        "writer.insert_batch(numpy.ones((1, 2**20, 1)), [2**20], ['x']); os._exit(9)"
    )
    assert subprocess.call([sys.executable, "-c", code, path]) == 9
    assert path.read_bytes() == before
