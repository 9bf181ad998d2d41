"""MetaDataset, and the options that choose among a dataset's sequences."""

import pickle

import pytest

from tests.datasets.helpers import Lengths, contents
from tflayers.datasets import open_dataset
from tflayers.errors import Error


def listed(tags, factor=1, **options):
    source = [{"seq_tag": tag, "data": [factor * ord(tag)] * (ord(tag) - 96)} for tag in tags]
    return {"class": "IterableDataset", "source": source, **options}


def meta(first, second, **options):
    data_map = {"data": ("first", "data"), "classes": ("second", "data")}
    return open_dataset(
        {"class": "MetaDataset", "datasets": {"first": first, "second": second}, "data_map": data_map, **options}
    )


def tags(dataset, epoch=1):
    return "".join(dataset.tag(index) for index in dataset.epoch_order(epoch, 0))


def test_parts_are_joined_by_tag():
    dataset = meta(listed("ba"), listed("acb", 2), seq_ordering="sorted")
    assert contents(dataset) == [
        ("b", {"data": [98] * 2, "classes": [196] * 2}),
        ("a", {"data": [97], "classes": [194]}),
    ]
    assert (tags(dataset), dataset.lengths("classes").tolist()) == ("ab", [2, 1])


def test_one_part_controls_the_order():
    control = {"seq_order_control_dataset": "second"}
    dataset = meta(listed("abcde"), listed("dabc", seq_ordering="sorted_reverse", partition_epoch=2), **control)
    assert (tags(dataset, 1), tags(dataset, 2), len(dataset.full_order())) == ("dc", "ba", 4)
    assert tags(meta(listed("abc"), listed("abc"), **control, seq_ordering="reverse")) == "cba"


def test_lists_of_tags(write):
    assert tags(meta(listed("abc"), listed("ca"), seq_list_file=write("tags", "c\na\n"))) == "ca"
    renamed = write("tags.pkl", pickle.dumps({"first": ["a"], "second": ["c"]}))
    assert contents(meta(listed("ab"), listed("cd"), seq_list_file=renamed)) == [
        ("a", {"data": [97], "classes": [99] * 3})
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (listed("a"), "'second' lacks 1 of the 2 sequences of the dataset 'first', first 'b'"),
        (listed("abb"), "sequence 'b': the dataset 'second' has this tag twice"),
        ([{"dat": [1]}], "'data_map' for 'classes': the dataset has no key 'data'. Did you mean 'dat'"),
        (lambda: iter([]), "its dataset 'second': an iterable cannot be a part"),
        (listed("ab", chunking=4), "give 'chunking' .* to the MetaDataset itself"),
    ],
)
def test_parts_that_do_not_fit(second, message):
    with pytest.raises(Error, match=message):
        meta(listed("ab"), second)


def test_filters(write):
    assert tags(open_dataset(listed("abcab", seq_list_filter_file=write("keep", "c\na\nz\n")))) == "aca"
    assert tags(open_dataset(listed("abcab", unique_seq_tags=True))) == "abc"
    with pytest.raises(Error, match=r"keep: 'seq_list_filter_file' leaves no sequence. .* 'c', but .* 'd'"):
        open_dataset(listed("d", seq_list_filter_file="keep"))


@pytest.mark.parametrize("size", [3, 0.17])
def test_the_fixed_subset_is_that_of_returnn(size):
    assert tags(open_dataset(listed("abcdefghijklmnopqrst", fixed_random_subset=size))) == "arp"


def test_early_epochs_take_the_short_sequences():
    dataset = open_dataset(
        listed("fedcba", epoch_wise_filter={(1, 2): {"max_mean_len": 1.5}, (4, None): {"max_mean_len": 3}})
    )
    assert [tags(dataset, epoch) for epoch in (2, 3)] == ["cba", "fedcba"]
    assert len(dataset.full_order()) == 6


def test_a_fixed_seed_repeats_the_order():
    dataset = open_dataset(listed("abcdefgh", seq_ordering="random", fixed_random_seed=1))
    assert tags(dataset, 1) == tags(dataset, 2) != "abcdefgh"


def test_every_nth_sequence():
    assert Lengths([1] * 10, seq_ordering="default_every_n:3").full_order().tolist() == [0, 3, 6, 9, 1, 4, 7, 2, 5, 8]
