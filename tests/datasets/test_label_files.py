import collections
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tflayers.datasets.text.bpe import Merges
from tflayers.datasets.text.label_files import label_ids, read_label_ids
from tflayers.errors import Error

SPACES = " \t\x0b\x0c\x1c\x85\xa0\u2003\u2028\u2029\u3000"
LABELS = st.lists(
    st.sampled_from(SPACES) | st.text("ab7" + SPACES[2:], min_size=1, max_size=3), min_size=1, max_size=8, unique=True
)


@given(LABELS, st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]), st.integers(0, 2), st.booleans())
def test_an_index_is_the_number_of_its_line(write, labels, end, last_ends, characters):
    labels = ["<unk>", *labels, "z"]
    path = write("v", end.join(labels) + end * last_ends)
    assert read_label_ids(path, space_is_label=characters) == {label: i for i, label in enumerate(labels)}


@given(LABELS, st.sampled_from(" \t"), st.sampled_from(["\n", " \n", "\n\n"]))
def test_any_label_can_have_its_index_beside_it(write, labels, separator, end):
    ids = {label: index for index, label in enumerate(labels)}
    assert read_label_ids(write("v", "".join(f"{label}{separator}{ids[label]}{end}" for label in labels))) == ids


@pytest.mark.parametrize(
    ("text", "characters", "labels"),
    [
        ("a \n\tb\nnew york\nroute 66\nc\n", False, ["a", "b", "new york", "route 66", "c"]),
        ("0\n1\n2\n", False, ["0", "1", "2"]),
        ("a\n \n\n", True, ["a", " "]),
        ("a\n \n\n", False, ["a"]),
        ("a\n\xa0\n", False, ["a", "\xa0"]),
        ("a 0\n 1\n", True, ["a", " "]),
    ],
)
def test_blanks(write, text, characters, labels):
    assert list(read_label_ids(write("v", text), space_is_label=characters)) == labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n\nb\n", "line 2: the line is empty"),
        ("\na\nb\n", "line 1: the line is empty"),
        ("a\nb\rc\nd\n", "line 2: a carriage return"),
        ("# my words\na\nb\n", "line 1: .* comment"),
        ('```json\n{"a": 0, "b": 1}\n```\n', "line 2: .* part of a dict"),
        ("token id\na 0\nb 1\n", "line 1: each line must hold a label and its index"),
        ("<unk>\t0\na\t-1.5\n", "line 2: each line must hold"),
        ("a,0\nb,1\n", "line 1: each line must hold"),
        ("0 a\n1 b\n", "line 1: each line must hold"),
        ("a 7 0\nb 5 1\n", "line 1: each line must hold"),
        ("a 0\nb 1\nc 1\n", "'b' and 'c' both have the index 1"),
        ("<unk> 0\na 0\n", "'<unk>' and 'a' both have the index 0"),
    ],
)
def test_ambiguous_lines(write, text, message):
    with pytest.raises(Error, match=f"^v.*{message}"):
        read_label_ids(write("v", text))


@pytest.mark.parametrize(
    "counts",
    [{"a": 2, "b": 1, "c": 1}, {"a": 3, "b": 2, "c": 1}, {"a": 3, "b": 80, "c": 7}, {"UNK": 0, "a": 50, "b": 9}],
    ids=["tied", "falling", "unsorted", "with a zero"],
)
def test_counts_are_no_indices(write, counts):
    lines = "".join(f"{word} {count}\n" for word, count in counts.items())
    for path in (write("v", lines), write("v.json", json.dumps(counts)), write("v.pkl", pickle.dumps(counts))):
        with pytest.raises(Error, match="If these numbers are counts"):
            read_label_ids(path)
    with pytest.raises(Error, match="If these numbers are counts"):
        label_ids(collections.Counter(counts))


@pytest.mark.parametrize(
    "ids",
    [{"<s>": 0, "</s>": 0, "UNK": 1, "<unk>": 1, "a": 2}, {"a": 1, "b": 2}, {"b": 1, "a": 0}, {"a": 0, "b": 1, "c": 4}],
    ids=["shared by markers", "from one", "in reverse", "a small gap"],
)
def test_usual_numberings(ids):
    assert label_ids(ids) == ids


def test_a_merge_may_hold_other_spaces(write):
    merges = Merges(write("codes", "#version: 0.2\n5 \xa0\n5\xa0 m</w>\n"), {"5\xa0m"})
    assert merges.split("5\xa0m") == ["5\xa0m"]
