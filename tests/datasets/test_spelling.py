import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tflayers.datasets import Vocabulary
from tflayers.datasets.text.spelling import Spelling


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["un@@", "it", "s"], "unit s"),
        (["▁un", "it", "▁s", "</s>"], "unit s"),
        (["▁caf", "<0xC3>", "<0xA9>", "▁", "x"], "café x"),
        (["Ġcaf", "Ã©", "Ġ", "x"], "café x"),
        (["a", " ", "b", "<eos>"], "a b<eos>"),
        (["a", "<space>", "ch", "b"], "a chb"),
        (["A", "|", "B", "<pad>"], "A B<pad>"),
        (["a", "▁", "b"], "a b"),
        (["a", "|", " ", "b"], "a| b"),
        (["either", "|", "or"], "either | or"),
    ],
)
def test_names_alone_tell_how_they_join(names, text):
    spelling = Spelling.of_names(names)
    assert spelling.text(range(len(names))) == text
    assert Spelling.from_json(json.loads(json.dumps(spelling.to_json()))).text(range(len(names))) == text


@given(st.lists(st.text("abü", min_size=1, max_size=3), max_size=4), st.sampled_from([" ", "<space>", "|", "▁"]))
def test_characters_are_encoded_and_spelled_with_any_label_for_the_space(words, space):
    vocabulary = Vocabulary.create_vocab(**{"class": "CharacterTargets"}, labels=["@", "a", "b", "ü", space])
    labels = vocabulary.get_seq(text := " ".join(words))
    assert labels.count(4) == max(len(words) - 1, 0) and 0 not in labels
    assert vocabulary.text(labels) == Spelling.of_names(vocabulary.labels).text(labels) == text


@given(st.text())
def test_bytes_are_spelled_from_their_names_too(text):
    vocabulary = Vocabulary.create_vocab(**{"class": "Utf8ByteTargets"})
    assert Spelling.of_names(vocabulary.labels).text(vocabulary.get_seq(text)) == text


def test_split_text_is_letters_only_if_it_has_a_label_for_the_space():
    digits, letters = (Vocabulary.create_vocab(labels=["1", "2", *more]) for more in ([], ["|"]))
    assert digits.text(digits.get_seq("1 2")) == digits.as_spelled("1 2") == "1 2"
    assert letters.text(letters.get_seq("1 2 | 1 |")) == letters.as_spelled("1 2 | 1 |") == "12 1"


@pytest.mark.parametrize("stored", ["NFC", "NFD"])
@pytest.mark.parametrize("typed", ["NFC", "NFD"])
def test_accents_match_however_they_are_stored(stored, typed):
    vocabulary = Vocabulary.create_vocab(labels=["UNK", unicodedata.normalize(stored, "café")])
    assert vocabulary.get_seq(unicodedata.normalize(typed, "café")) == [1]
