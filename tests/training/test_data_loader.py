import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tflayers.config.loading import config_from_settings
from tflayers.datasets import HDFDataset
from tflayers.errors import Error
from tflayers.inference.dump import dump_to_hdf
from tflayers.reporting.display import Display
from tflayers.runtime.objective import ports_of
from tflayers.training.data_loader import DataLoader

EXTERN_DATA = {"data": {"dim": 1}, "classes": {"dim": 99, "sparse": True}}
NETWORK = {"output": {"class": "softmax", "from": "data", "loss": "ctc", "target": "classes"}}


def config_of(train, **settings):
    return config_from_settings(
        {"network": NETWORK, "extern_data": EXTERN_DATA, "train": train, "batching": "default", **settings}
    )


def reader_of(train, **settings):
    config = config_of(train, **settings)
    return DataLoader(config, "train", ports_of(config.plan.objectives))


def counting(*lengths):
    """Sequences whose frames count from 1. A pair gives `classes` another length than `data`."""
    pairs = [length if isinstance(length, tuple) else (length, length) for length in lengths]
    return [
        {"data": np.arange(1.0, frames + 1)[:, None], "classes": np.arange(1, labels + 1)} for frames, labels in pairs
    ]


def unpadded(batch, key="data"):
    at = {"data": 0, "classes": 2}[key]
    return [row[:length].ravel().tolist() for row, length in zip(*batch.arrays[at : at + 2], strict=True)]


def epoch_of(reader, epoch=1, key="data", **options):
    with reader.training_batches(epoch, **options) as batches:
        return [unpadded(batch, key) for batch, _ in batches]


def fractions_of(reader):
    with reader.training_batches(1) as batches:
        return [fraction for _, fraction in batches]


@pytest.fixture(params=["list", "stream"])
def given_as(request):
    return lambda seqs: seqs if request.param == "list" else lambda: iter(seqs)


@pytest.mark.parametrize(
    ("settings", "lengths", "data", "classes"),
    [
        ({"chunking": "4:3"}, [7, 0, 1], [[1, 2, 3, 4], [4, 5, 6, 7], [7], [1]], None),
        ({"chunking": (4, 2), "min_chunk_size": 3}, [7, 1], [[1, 2, 3, 4], [3, 4, 5, 6], [1]], None),
        ({"chunking": 2}, [(3, 1)], [[1, 2], [3]], [[1], [1]]),
        ({"chunking": {"data": 4, "classes": 2}}, [(7, 4)], [[1, 2, 3, 4], [5, 6, 7]], [[1, 2], [3, 4]]),
        ({"chunking": "3", "context_window": 4}, [5], [[0, 1, 2, 3, 4, 5], [3, 4, 5, 0, 0]], [[1, 2, 3], [4, 5]]),
        ({"chunking": "0", "max_seq_length": 2}, [2, (3, 1), (1, 3)], [[1, 2]], None),
        ({"max_seq_length": {"classes": 2}}, [(3, 1), (1, 3)], [[1, 2, 3]], [[1]]),
        ({"max_seq_length": -2}, [(3, 1), (1, 3)], [[1, 2, 3]], [[1]]),
        ({"min_seq_length": 2, "max_seq_length": float("inf")}, [1, 2], [[1, 2]], None),
        ({"chunking": 2, "max_seq_length": 2, "min_seq_length": 2}, [5], [[1, 2], [3, 4]], None),
    ],
)
def test_chunks_and_limits(given_as, settings, lengths, data, classes):
    reader = reader_of(given_as(counting(*lengths)), **settings)
    assert (epoch_of(reader), epoch_of(reader, key="classes")) == ([data], [classes or data])


def test_what_training_leaves_out_is_told_and_still_scored(given_as):
    reader = reader_of(given_as(counting(1, 9, 2)), max_seq_length=3, batch_size_dev=1)
    assert epoch_of(reader) == [[[1], [1, 2]]]
    assert reader.notes(1) == ["max_seq_length and min_seq_length left out 1 of 3 sequences."]
    with reader.whole_pass(Display(io.StringIO())) as batches:
        assert [[record.tag for record in records] for _, records in batches] == [["seq-0"], ["seq-1"], ["seq-2"]]
    with pytest.raises(Error, match=r"epoch 1 has no sequences. max_seq_length .* 1 of 1"):
        epoch_of(reader_of(given_as(counting(9)), max_seq_length=3))


def test_keys_that_cannot_be_chunked_alike_are_named(given_as):
    with pytest.raises(
        Error, match="sequence 'seq-1': 'chunking' cuts all keys alike, but 'data' has 7 frames and 'cl"
    ):
        epoch_of(reader_of(given_as(counting(2, (7, 3))), chunking=4))


@given(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 20), st.sampled_from([0, "3:2"]), st.integers(0, 4))
def test_a_stream_gives_the_batches_of_a_list(lengths, batch_size, chunking, max_seqs):
    seqs, settings = counting(*lengths), {"batch_size": batch_size, "chunking": chunking, "max_seqs": max_seqs}
    assert epoch_of(reader_of(lambda: iter(seqs), **settings)) == epoch_of(reader_of(seqs, **settings))


@pytest.mark.parametrize("chunking", [0, "5"])
def test_workers_share_the_batches_and_a_skip_holds_for_one_epoch(given_as, chunking):
    reader = reader_of(given_as(counting(*range(1, 21))), max_seqs=2, batching="random", chunking=chunking)
    whole = epoch_of(reader)
    assert epoch_of(reader, skip=3) == whole[3:]
    assert len(epoch_of(reader, 2)) == len(whole) == (25 if chunking else 10)
    assert [epoch_of(reader, worker=worker, workers=3, skip=1) for worker in range(3)] == [
        whole[3 + n :: 3] for n in range(3)
    ]


def test_each_kind_of_iterable_tells_what_it_knows_of_its_progress():
    seqs = counting(1, 1, 1, 1)

    class Indexed:
        __len__, __getitem__ = seqs.__len__, seqs.__getitem__

    def with_fractions():
        return ({**seq, "complete_frac": done} for seq, done in zip(seqs, (0.1, 0.2, 0.7, 1), strict=True))

    estimated = {"class": "IterableDataset", "source": lambda: iter(seqs), "estimated_num_seqs": 5}
    readers = [reader_of(one, max_seqs=2) for one in (seqs, Indexed(), with_fractions, estimated, lambda: iter(seqs))]
    assert list(map(fractions_of, readers)) == [[0.5, 1], [0.5, 1], [0.2, 1], [0.4, 1], [None, None]]
    assert [reader.describe() for reader in readers[1:3]] == ["4 sequences", "an unknown number of sequences"]


def test_a_function_gets_the_pass_and_the_seed_and_may_reuse_its_buffer():
    def source(epoch, seed):
        buffer = np.zeros((3, 1))
        for number in range(3):
            buffer[:, 0] = epoch, seed, number
            yield {"data": buffer, "classes": 0, "note": "unused"}

    reader = reader_of({"class": "IterableDataset", "source": source, "partition_epoch": 2}, random_seed=7)
    assert [epoch_of(reader, epoch) for epoch in (1, 4)] == [[[[1, 7, 0], [1, 7, 2]]], [[[2, 7, 1]]]]


def test_text_is_encoded_by_the_vocabulary_of_extern_data(given_as):
    seqs = given_as([{"data": [[1.0]], "classes": "b a"}])
    extern_data = {**EXTERN_DATA, "classes": {"vocab": {"labels": ["a", "b"]}}}
    assert epoch_of(reader_of(seqs, extern_data=extern_data), key="classes") == [[[1, 0]]]
    with pytest.raises(Error, match=r"'classes' is text. Give labels, or add a 'vocab'"):
        reader_of(seqs)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"data": [[1.0]], "seq_tag": "mine"}, "sequence 'mine': the key 'classes' is missing"),
        ({"data": [[1.0, 2]], "classes": [1]}, r"sequence 'seq-1': 'data' has the shape \(1, 2\)"),
        ({"data": [[1.0]], "classes": [99]}, "sequence 'seq-1': 'classes' holds the label 99"),
        ({"data": [[1.0], []], "classes": [1]}, "sequence 'seq-1': 'data' is not a rectangular array"),
        (([[1.0]], [1]), "sequence 'seq-1': a sequence is a dict"),
    ],
)
def test_a_bad_record_is_named(given_as, second, message):
    with pytest.raises(Error, match=message):
        epoch_of(reader_of(given_as([*counting(1), second])))


def test_a_failing_generator_is_shown_with_its_line():
    def source():
        yield from counting(1, 1)
        yield 1 / 0

    with pytest.raises(
        Error, match=r"source, after 2 sequences, failed with ZeroDivisionError.*test_data_loader.py, line"
    ):
        epoch_of(reader_of(source))


def test_an_iterator_never_loses_its_first_sequence():
    shared = iter(counting(1, 2))
    with pytest.raises(Error, match="returned the same generator again"):
        epoch_of(reader_of(lambda: shared))

    class Once:
        rest = iter(counting(1, 2))

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.rest)

    assert epoch_of(reader_of(Once())) == [[[1], [1, 2]]]


@pytest.mark.parametrize("setting", ["chunking", "context_window", "max_seq_length"])
def test_a_misspelt_key_shows_before_training(setting):
    with pytest.raises(Error, match=r"'clases'.* Did you mean 'classes'"):
        reader_of(counting(1), **{setting: {"data": 3, "clases": 3}}).check_training(1)


def test_a_stage_keeps_the_open_dataset():
    reader = reader_of(seqs := counting(1, 2))
    stage = config_of(seqs, max_seqs=1)
    later = DataLoader(stage, "train", ports_of(stage.plan.objectives), earlier=reader)
    assert (later.dataset is reader.dataset, len(epoch_of(later))) == (True, 2)
    assert epoch_of(DataLoader(config_of(counting(1)), "train", ports_of(stage.plan.objectives), earlier=reader)) == [
        [[1]]
    ]


def test_a_dump_holds_every_part_of_a_partitioned_dataset(given_as, tmp_path):
    seqs = counting(*range(10))
    config = config_of({"class": "IterableDataset", "source": given_as(seqs), "partition_epoch": 2}, max_seq_length=3)
    assert dump_to_hdf(config, "train", str(tmp_path / "all.hdf"), Display(io.StringIO())) == 10
    np.testing.assert_equal(list(dumped := HDFDataset(tmp_path / "all.hdf")), seqs)
    assert dumped.keys["classes"].dim == config.plan.layers["data:classes"].dim


def test_a_dump_keeps_tags_and_labels_and_needs_no_key_data(tmp_path):
    (tmp_path / "text").write_text("b a\n")
    text = {"class": "LmDataset", "corpus_file": tmp_path / "text", "orth_vocab": {"labels": ["a", "b"]}}
    config = config_of({"class": "MetaDataset", "datasets": {"lm": text}, "data_map": {"words": ("lm", "data")}})
    dump_to_hdf(config, "train", str(tmp_path / "all.hdf"), Display(io.StringIO()))
    dumped = HDFDataset(tmp_path / "all.hdf")
    assert (dumped.tag(0), dumped[0]["words"].tolist(), dumped.labels) == ("line-0", [1, 0], {"words": ["a", "b"]})


def test_a_failed_dump_leaves_nothing(given_as, tmp_path):
    config = config_of(given_as([*counting(1), {"data": [[1.0]], "classes": [0.5]}]))
    with pytest.raises(Error, match="sequence 'seq-1': key 'classes' is float64"):
        dump_to_hdf(config, "train", str(tmp_path / "all.hdf"), Display(io.StringIO()))
    assert not list(tmp_path.iterdir())
