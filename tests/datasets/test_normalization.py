"""Text as `search --normalize` compares it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tflayers.datasets.text.normalization import normalized_words

SMALL = "- one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen".split()
SMALL += ["seventeen", "eighteen", "nineteen"]
TENS = "- - twenty thirty forty fifty sixty seventy eighty ninety".split()


def said(number, conjunction):
    for size, name in ((10**6, "million"), (1000, "thousand"), (100, "hundred")):
        if number >= size:
            rest = f"{conjunction * (number % size < 100)} {said(number % size, conjunction)}" if number % size else ""
            return f"{said(number // size, conjunction)} {name} {rest}"
    return SMALL[number] if number < 20 else f"{TENS[number // 10]}-{SMALL[number % 10]}"


@pytest.mark.parametrize(
    ("written", "spoken", "words"),
    [
        ("W-O-O-D.", "W O O D", "w o o d"),
        ("October 1st, 1969", "OCTOBER FIRST NINETEEN SIXTY NINE", "october 1th 1 9 6 9"),
        ("the 27th", "the twenty seventh", "the 2 7th"),
        ("421-0451", "four two one oh four five one", "4 2 1 0 4 5 1"),
        ("4900", "forty nine hundred", "4 9 0 0"),
        ("Z802", "z eight zero two", "z 8 0 2"),
        ("20, 10", "twenty ten", "2 0 1 0"),
        ("100 and more", "a hundred and more", "1 0 0 and more"),
        ("$2 million, or 3.5%", "two million dollars or three point five percent", None),
        ("'Oh, don\u2019t!'", "oh don't", "oh don't"),
        ("STRASSE, Cafe\u0301", "Stra\u00dfe caf\u00e9", "strasse caf\u00e9"),
        ("नमस्ते।", "नमस्ते", "नमस्ते"),
    ],
)
def test_the_same_speech_has_the_same_words(written, spoken, words):
    assert normalized_words(written) == normalized_words(spoken)
    assert words is None or normalized_words(written) == words.split()


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**9 - 1), st.sampled_from(["", "and"]))
def test_a_number_in_words_gives_its_digits(number, conjunction):
    assert normalized_words(said(number, conjunction)) == normalized_words(f"{number:,}") == list(str(number))
