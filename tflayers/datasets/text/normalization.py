"""Normalises text for error rates, so that two ways to write the same speech count as equal."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_CARDINALS = (
    dict(zip(_SMALL, range(20), strict=True))
    | dict(zip(_TENS, range(20, 100, 10), strict=True))
    | {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
)
_IRREGULAR = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
_IRREGULAR["twelve"] = "twelfth"
_ORDINALS = {_IRREGULAR.get(word, re.sub("y$", "ie", word) + "th"): value for word, value in _CARDINALS.items()}
_VALUES = _CARDINALS | _ORDINALS
_SYMBOLS = (
    (r"\$([0-9]+(?:[,.][0-9]+)*(?: [mb]illion)?)", r"\1 dollars "),
    (r"(?<=[0-9])\.(?=[0-9])", " point "),
    ("%", " percent "),
    ("&", " and "),
    ("\u2019", "'"),
    (r"(?<!\w)'|'(?!\w)", " "),  # quotes, unlike the apostrophe of "don't"
)


def normalized_words(text: str) -> list[str]:
    """The words in lower case and without punctuation. Each digit of a number is a word, also if English words say it.

    So "Nineteen sixty-nine", "one nine six nine" and "1969" are the same four words.
    """
    text = unicodedata.normalize("NFKC", text).casefold()
    for pattern, replacement in _SYMBOLS:
        text = re.sub(pattern, replacement, text)
    text = "".join(" " if unicodedata.category(letter)[0] in "PS" and letter != "'" else letter for letter in text)
    words = re.findall(r"[0-9]+(?:(?:st|nd|rd|th)\b)?|[^\s0-9]+", text)
    words = [re.sub(r"(?<=[0-9])(st|nd|rd)$", "th", word) for word in words]
    return [part for word in _with_digits(words) for part in re.findall(r"[0-9](?:th)?|.+", word)]


def _with_digits(words: list[str]) -> Iterator[str]:
    at, after_number = 0, False
    while at < len(words):
        value, end = _number(words, at)
        if end > at:
            word = f"{value}{'th' if words[end - 1] in _ORDINALS else ''}"
        else:
            word, end = words[at], at + 1
            following = words[end] if end < len(words) else ""
            if word == "oh" and (after_number or following in _CARDINALS or following[:1].isdigit()):
                word = "0"
        yield word
        at, after_number = end, word.isdigit()


def _number(words: list[str], start: int) -> tuple[int, int]:
    """The longest number that the words from `start` on say, and where it ends."""
    total, group, room, scale, end = 0, 0, 100, 10**12, start  # a further small word must be below `room`
    for at in range(start, len(words)):
        word, following = words[at], _VALUES.get(words[at + 1], 0) if at + 1 < len(words) else 0
        value = _VALUES.get(word)
        if at == start and following >= 100 and re.fullmatch("a|[1-9][0-9]?", word):
            value = 1 if word == "a" else int(word)
        if word == "and" and at == end > start and room == 100 and 0 < following < 100:
            continue
        if value is None or (value == 0 and at > start):
            break
        if value < room:
            group, room = group + value, 10 if value >= 20 and value % 10 == 0 else 0
        elif value == 100 and group < 100 and (group or at == start):
            group, room = (group or 1) * 100, 100
        elif 100 < value < scale and (group or at == start):
            total, group, room, scale = total + (group or 1) * value, 0, 100, value
        else:
            break
        end = at + 1
        if word in _ORDINALS or value == 0:
            break
    return total + group, end
