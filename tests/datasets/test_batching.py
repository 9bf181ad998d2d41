import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.datasets.helpers import Lengths
from tflayers.datasets.batching import make_batches
from tflayers.errors import Error


def batches_of(dataset, batch_size, max_seqs=None, epoch=1, keys=None):
    order = dataset.epoch_order(epoch, 0)
    batches = make_batches(dataset, order, keys=keys or dataset.keys, batch_size=batch_size, max_seqs=max_seqs, seed=5)
    return [batch.tolist() for batch in batches]


def test_batches_are_filled_in_order():
    dataset = Lengths([2, 3, 3, 20, 1, 4, 0, 0, 0])
    assert batches_of(dataset, 9) == [[0, 1, 2], [3], [4, 5], [6, 7, 8]]
    assert batches_of(dataset, None, max_seqs=4) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


def test_each_key_has_its_bound():
    dataset = Lengths({"data": [2, 2, 2, 2], "classes": [1, 1, 5, 1]})
    assert batches_of(dataset, 8) == [[0, 1], [2], [3]]
    assert batches_of(dataset, 8, keys=["data"]) == [[0, 1, 2, 3]]
    assert batches_of(dataset, {"data": 6}) == [[0, 1, 2], [3]]
    assert batches_of(dataset, {"data": 8, "classes": 10}) == [[0, 1], [2, 3]]


@given(
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), max_size=60),
    st.sampled_from(["random", "sorted", "laplace:2"]),
    st.integers(1, 50),
    st.none() | st.integers(1, 6),
)
def test_bounds_hold_and_nothing_is_dropped(pairs, ordering, batch_size, max_seqs):
    dataset = Lengths({"data": [a for a, _ in pairs], "classes": [b for _, b in pairs]}, seq_ordering=ordering)
    batches = batches_of(dataset, batch_size, max_seqs)
    visited = [i for batch in batches for i in batch]
    assert sorted(visited) == list(range(len(pairs)))
    assert ordering == "random" or visited == dataset.epoch_order(1, 0).tolist()
    for batch in batches:
        assert 1 <= len(batch) <= (max_seqs or len(pairs))
        assert len(batch) == 1 or len(batch) * max(max(pairs[i]) for i in batch) <= batch_size


def test_random_batches_have_little_padding_and_no_trend():
    lengths = np.random.default_rng(0).integers(10, 200, 10_000)
    batches = batches_of(Lengths(lengths, seq_ordering="random"), 4000)
    widths = np.array([lengths[batch].max() for batch in batches])
    assert widths @ [len(batch) for batch in batches] < 1.05 * lengths.sum()
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.2


def test_a_small_dataset_gets_new_batches_each_epoch():
    dataset = Lengths(range(1, 41), seq_ordering="random")
    first, second, again = (batches_of(dataset, None, max_seqs=5, epoch=epoch) for epoch in (1, 2, 1))
    assert first == again
    assert not set(map(frozenset, first)) & set(map(frozenset, second))


def test_a_batch_size_for_an_unknown_key():
    with pytest.raises(Error, match="Did you mean 'data'"):
        batches_of(Lengths([1]), {"dat": 5}, None)
