"""Reads the words that a search may use, and the phrases that it favours."""

from __future__ import annotations

import os
import re

from tflayers.datasets.text.files import filled_lines
from tflayers.errors import Error, show

_PRONUNCIATION = re.compile(r"(?<=.)\(\d+\)$")


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """Reads a word from each line. The rest of a line is skipped, so a lexicon or Kaldi's `words.txt` serves too."""
    lines = _lines(os.fspath(path), "word")
    if "\\data\\" in lines:
        raise Error(f"{path} is an ARPA file, not a list with one word in each line.")
    rows = [line.split() for line in lines]
    # A lexicon numbers a word's further pronunciations, as in "READ(2)".
    return list(dict.fromkeys(_PRONUNCIATION.sub("", word) if rest else word for word, *rest in rows))


def read_phrases(path: str | os.PathLike[str]) -> list[str]:
    """Reads a phrase of one or more words from each line."""
    lines = _lines(os.fspath(path), "phrase")
    if weighted := next((line for line in lines if re.search(r"(\t|\s:)\s*-?\d+(\.\d+)?$", line)), None):
        raise Error(f"{path}: the line {show(weighted)} ends in a weight. Remove it: all phrases get the same boost.")
    return list(dict.fromkeys(" ".join(line.split()) for line in lines))


def _lines(path: str, item: str) -> list[str]:
    if not (lines := [line for _, line in filled_lines(path)]):
        raise Error(f"{path} is empty. Write one {item} in each line.")
    return lines
