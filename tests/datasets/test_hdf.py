import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.datasets.helpers import write_small
from tflayers.datasets import HDFDataset, SimpleHDFWriter
from tflayers.datasets.base import KeyInfo
from tflayers.datasets.hdf import dataset as hdf
from tflayers.errors import Error

RETURNN_FILES = [
    "dump_digits",
    "dump_sparse_two_targets",
    "simple_dense",
    "simple_extra",
    "simple_sparse",
    "simple_two_axes",
    "simple_unicode_tags",
]


@pytest.fixture(params=["in memory", "on disk"])
def either_way(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(hdf, "MEMORY_BUDGET", 0)


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_small("a.hdf")


def put(handle, path, value):
    del handle[path]
    handle[path] = value


@pytest.mark.parametrize("name", RETURNN_FILES)
def test_reads_what_returnn_reads(shared, name, either_way):
    dataset = HDFDataset(shared / f"formats/hdf/{name}.hdf")
    expected = np.load(shared / f"formats/hdf/{name}.npz")
    keys = expected["keys"].tolist()
    assert sorted(dataset.keys) == keys
    assert [dataset.keys[key].dim for key in keys] == expected["dims"].tolist()
    assert [dataset.keys[key].sparse for key in keys] == expected["sparse"].tolist()
    assert [dataset.tag(i) for i in range(len(dataset))] == expected["tags"].tolist()
    for i, sequence in enumerate(dataset):
        for key in keys:
            np.testing.assert_array_equal(sequence[key], expected[f"{key}_{i}"], strict=True)
            assert dataset.lengths(key)[i] == len(sequence[key])
    named = [key for key in ("data", "classes") if f"labels_{key}" in expected]
    assert dataset.labels == {key: expected[f"labels_{key}"].tolist() for key in named}


def test_reads_a_file_of_format_version_1():
    dataset = HDFDataset(Path(__file__).parent / "samples/version_1.hdf")
    assert [dataset.tag(i) for i in range(3)] == ["one", "leer", "三"]
    assert dataset.keys == {
        "data": KeyInfo((None, 2), "float32", 2, sparse=False),
        "classes": KeyInfo((None,), "int32", 3, sparse=True),
    }
    assert dataset.labels == {"classes": ["a", "ß", "c"]}
    assert [seq["data"].tolist() for seq in dataset] == [[[0.5, -1.25], [2, 0.75]], [], [[-3.5, 1]]]
    assert [seq["classes"].tolist() for seq in dataset] == [[2], [], [1, 0, 1]]


def test_many_files_with_bounded_handles_and_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf, "MEMORY_BUDGET", 100)
    monkeypatch.setattr(hdf, "MAX_OPEN_FILES", 3)
    for number in range(12):
        with SimpleHDFWriter(tmp_path / f"{number}.hdf", None) as writer:
            if number != 4:
                writer.insert_batch(np.full((2, 3), number), [3, 1], [f"{number}a", f"{number}b"])
    already_open = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    dataset = HDFDataset([tmp_path / f"{number}.hdf" for number in range(12)])
    assert dataset.lengths("data").tolist() == [3, 1] * 11
    for i in np.random.default_rng(0).permutation(44) % 22:
        assert dataset[i]["data"].tolist() == [int(dataset.tag(i)[:-1])] * (1 if i % 2 else 3)
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) <= already_open + 3
    assert sum(array.nbytes for array in dataset._loaded.values() if array is not None) == 96
    assert dataset.origin(-1) == f"{tmp_path}/11.hdf, sequence '11b'"


def test_read_gives_own_copies_of_the_asked_keys(small, either_way, monkeypatch):
    dataset = HDFDataset(small)
    monkeypatch.chdir("..")
    for _ in range(3):
        sequence = dataset.read(0, ["classes"])
        assert {key: value.tolist() for key, value in sequence.items()} == {"classes": [2, 0]}
        sequence["classes"][:] = 9
    with pytest.raises(Error, match=r"a\.hdf: there is no key 'class'\. Did you mean 'classes'"):
        dataset.read(0, ["class"])
    with pytest.raises(IndexError):
        dataset[3]


def test_unusable_files(small):
    Path("text.hdf").write_text("hello")
    Path("cut.hdf").write_bytes(Path(small).read_bytes()[:-100])
    Path("folder").mkdir()
    problems = {"no.hdf": "no such file", "text.hdf": "not an HDF file", "cut.hdf": "truncated", "folder": "not a file"}
    for name, problem in problems.items():
        with pytest.raises(Error, match=f"^{name}: .*{problem}"):
            HDFDataset([small, name])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("seqLengths", [[3, 2], [4, 0], [2, 1]], ", sequence 's1': key 'data' should end at frame 7, but .* only 6"),
        ("seqLengths", [[3, 2], [1, 0], [2, 0]], ": the lengths of key 'classes' add up to 2 frames, but .* 3"),
        ("seqLengths", [[3, 2], [-1, 0], [4, 1]], ", sequence 's1': key 'data' has the negative length -1"),
        ("seqLengths", [[3, 2], [2**63 - 1, 0], [2, 1]], ", sequence 's1': key 'data' should end"),
        ("seqLengths", [[3], [1], [2]], ": 'seqLengths' has 1 columns"),
        ("seqLengths", [[3, 2], [3, 1]], ": 'seqLengths' must hold a row of integers for each of the 3 tags"),
        ("seqLengths", np.ones((3, 2)), ": 'seqLengths' must hold a row of integers"),
        ("seqTags", [1, 2, 3], ": 'seqTags' must be a list of strings"),
        ("inputs", [b"x"] * 6, ": key 'data' is .* Only arrays of numbers"),
        ("inputs", 1.0, ": key 'data' is float64 of shape"),
        ("targets/data", [1], ": 'targets/data' must be a group"),
        ("inputs", None, ": there is no array 'inputs'"),
        ("seqTags", None, ": there is no array 'seqTags'"),
        ("seqLengths", None, ": there is no array 'seqLengths'"),
        ("targets", None, ": 'seqLengths' has 2 columns, .* hold the keys 'data'"),
    ],
)
def test_inconsistent_files(small, path, value, message):
    with h5py.File(small, "r+") as handle:
        del handle[path]
        if value is not None:
            handle[path] = value
    with pytest.raises(Error, match=rf"^a\.hdf{message}"):
        HDFDataset(small)


@pytest.mark.parametrize("path", ["inputs", "targets", "targets/data/classes", "seqTags"])
def test_links_are_not_followed(small, path):
    write_small("other.hdf")
    with h5py.File(small, "r+") as handle:
        put(handle, path, h5py.ExternalLink("other.hdf", path))
    with pytest.raises(Error, match="behind a link"):
        HDFDataset(small)


def test_external_storage_is_not_read(small):
    Path("raw").write_bytes(bytes(48))
    with h5py.File(small, "r+") as handle:
        del handle["inputs"]
        handle.create_dataset("inputs", (6, 2), "float32", external=[("raw", 0, 48)])
    with pytest.raises(Error, match="keeps its data in other files"):
        HDFDataset(small)


def test_a_damaged_chunk_names_its_sequence(small, either_way):
    with h5py.File(small, "r+") as handle:
        del handle["inputs"]
        inputs = handle.create_dataset("inputs", data=np.ones((6, 2)), chunks=(1, 2), compression="gzip")
        inputs.id.write_direct_chunk((3, 0), b"no gzip")
    dataset = HDFDataset(small)
    assert dataset[0]["data"].tolist() == [[1, 1]] * 3
    with pytest.raises(Error, match=r"a\.hdf, sequence 's1': key 'data' cannot be read"):
        dataset[1]


def test_a_newer_format_is_refused(small):
    with h5py.File(small, "r+") as handle:
        assert handle.attrs["tflayersFormatVersion"] == 1
        handle.attrs["tflayersFormatVersion"] = 2
    with pytest.raises(Error, match=r"format version 2, .* Upgrade tflayers"):
        HDFDataset(small)


def test_a_replaced_file_is_not_read_with_the_old_index(small):
    dataset = HDFDataset(small)
    write_small(small, dim=5)
    with pytest.raises(Error, match="has changed"):
        dataset[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"dim": 3},
            "key 'data' has float32 values of shape (None, 3), but a.hdf has float32 values of shape (None, 2)",
        ),
        ({"dtype": "int32"}, "key 'data' has int32 values"),
        ({"labels": "abcd"}, "key 'classes' has 4 classes, but a.hdf has 3"),
        ({"labels": "acb"}, "key 'classes' has, from class 1 on, the labels ['c', 'b'], but a.hdf has ['b', 'c']"),
    ],
)
def test_files_must_agree(small, options, message):
    with pytest.raises(Error, match=re.escape(f"b.hdf: {message}")):
        HDFDataset([small, write_small("b.hdf", **options)])


def test_files_must_have_the_same_keys(small):
    with SimpleHDFWriter("b.hdf", 2) as writer:
        writer.insert_batch(np.zeros((1, 1, 2)), [1], ["x"])
    with pytest.raises(Error, match=r"b\.hdf: has the keys 'data', but a\.hdf has 'data', 'classes'"):
        HDFDataset([small, "b.hdf"])


def test_files_may_differ_in_precision_and_byte_order(small, either_way):
    write_small("b.hdf")
    with h5py.File("b.hdf", "r+") as handle:
        put(handle, "inputs", np.full((6, 2), 0.1, ">f8"))
    dataset = HDFDataset([small, "b.hdf"])
    assert {seq["data"].dtype for seq in dataset} == {np.dtype("float64")}
    assert dataset[4]["data"].tolist() == [[0.1, 0.1]]


@pytest.mark.parametrize("keys", [["classes"], ["classes", "words"]])
def test_a_file_without_inputs(small, either_way, keys):
    with h5py.File(small, "r+") as handle:
        del handle["inputs"]
        put(handle, "seqLengths", np.array([[2, 1], [0, 1], [1, 2]])[:, : len(keys)])
        if "words" in keys:
            handle["targets/data/words"] = [5, 6, 7, 8]
    dataset = HDFDataset(small, seq_ordering="sorted")
    assert (list(dataset.keys), dataset.full_order().tolist()) == (keys, [1, 2, 0])
    assert [dataset[2][key].tolist() for key in keys] == [[1], [7, 8]][: len(keys)]


def write_compressed(path, chunks):
    """400 sequences of 100 frames, each filled with its number."""
    with h5py.File(path, "w") as handle:
        frames = np.repeat(np.arange(400, dtype=np.float32), 100 * 80).reshape(-1, 80)
        handle.create_dataset("inputs", data=frames, chunks=chunks, compression="gzip", compression_opts=1)
        handle["seqLengths"] = np.tile([100, 0], (400, 1))
        handle["seqTags"] = np.arange(400).astype("S")
    return path


@pytest.mark.parametrize(("chunks", "is_slow"), [((30_000, 80), True), ((5000, 2), True), ((100, 80), False)])
def test_large_compressed_chunks_get_one_note_when_read_out_of_order(tmp_path, monkeypatch, recwarn, chunks, is_slow):
    monkeypatch.setattr(hdf, "MEMORY_BUDGET", 0)
    dataset = HDFDataset(write_compressed(tmp_path / "a.hdf", chunks))
    assert [seq["data"][0, 0] for seq in dataset] == list(range(400))
    # Reading in order, as the advised command does, must not unpack a chunk twice.
    ((handle, _),) = dataset._open.values()
    assert handle.id.get_access_plist().get_cache()[2] >= chunks[0] * 80 * 4
    assert not recwarn
    assert [dataset[index]["data"][0, 0] for index in (7, 390, 100)] == [7, 390, 100]
    assert ["tflayers dump" in str(note.message) for note in recwarn] == [True] * is_slow
