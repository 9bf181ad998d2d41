"""The layer `constrain_labels`, on a decoder whose scores the input gives step by step."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tflayers.layers.constraints import repeats_at_end

EXTERN_DATA = {"data": {"dim": 6}, "prompt": {"shape": (2,), "dtype": "int32", "default": [-1, 3]}}
PROMPTED = {"prompt": "base:data:prompt", "prompt_choices": [4, 5], "suppress": [1], "suppress_first": [2]}
REPEATING = {"max_repeats": 3, "end_label": 0, "previous": "prev:output"}


def network(options):
    unit = {
        "allowed": {"class": "constrain_labels", "from": "data:source", **options},
        "output": {"class": "choice", "from": "allowed", "input_type": "logits", "beam_size": 2, "search": True},
        "end": {"class": "compare", "from": "output", "value": 0},
    }
    return {"loop": {"class": "rec", "from": "data", "unit": unit}, "output": {"class": "decide", "from": "loop"}}


@functools.cache
def repeating_net():
    return tflayers.compile(network(REPEATING), EXTERN_DATA)


@pytest.mark.parametrize("beam_size", [None, 3])
def test_the_prompt_is_forced_and_labels_are_suppressed(beam_size):
    scores = np.tile([-90.0, 90, 60, 30, 0, 1], (4, 1))
    seqs = [{"data": scores}, {"data": scores, "prompt": [1, -1]}]
    found = tflayers.compile(network(PROMPTED), EXTERN_DATA).search(seqs, beam_size=beam_size)
    assert [best.labels for best, *_ in found] == [[5, 3, 3, 2], [1, 5, 3, 2]]
    assert all(one.labels[:2] == own[0].labels[:2] for own in found for one in own)


def test_a_prompt_outside_the_classes_is_an_error():
    with pytest.raises(tflayers.Error, match="the prompt holds 6, which is no label"):
        tflayers.compile(network(PROMPTED), EXTERN_DATA).search([{"data": np.zeros((4, 6)), "prompt": [1, 6]}])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), max_size=4), st.lists(st.integers(1, 5), min_size=1, max_size=9))
def test_repeats_end_a_hypothesis(start, phrase):
    wanted = start + phrase * 20
    ((best, *_),) = repeating_net().search([{"data": 1000 * np.eye(6)[wanted]}])
    length = next(n for n in range(len(wanted)) if repeats_at_end(wanted[:n], 3))
    assert best.labels == wanted[:length]
    assert 17 <= length <= len(start) + len(phrase) + max(3 * len(phrase), 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suppress": [6]}, "'suppress' has the label 6, but the source .* has 6 classes"),
        ({"max_repeats": 3}, "needs the options 'end_label' and 'previous'"),
        ({"prompt": "data:source"}, "prompt"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.infer(network(options), EXTERN_DATA, search=True)
