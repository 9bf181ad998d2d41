"""Splits words into BPE units with subword-nmt."""

from __future__ import annotations

import io
import re
from collections.abc import Container

from tflayers.datasets.text.files import read_lines
from tflayers.datasets.text.spelling import CONTINUED
from tflayers.errors import Error, show

_WORD_END = "</w>"
_CACHED_WORDS = 2**18


class Merges:
    """A file of merges. A unit that `known` lacks is taken apart again."""

    def __init__(self, path: str, known: Container[str]) -> None:
        from subword_nmt.apply_bpe import BPE  # here, because it is slow to import

        self._bpe = BPE(io.StringIO(_checked_merges(path)), separator=CONTINUED, vocab=known)
        if self._bpe.version == (0, 1):
            # There the word's end is a unit of its own, and subword-nmt cannot take a word's last unit apart.
            parts = {unit: pair for unit, pair in self._bpe.bpe_codes_reverse.items() if pair[1] != _WORD_END}
            at_the_end = {unit + _WORD_END: (left, right + _WORD_END) for unit, (left, right) in parts.items()}
            self._bpe.bpe_codes_reverse = at_the_end | parts

    def split(self, *words: str) -> list[str]:
        if len(self._bpe.cache) > _CACHED_WORDS:
            self._bpe.cache = {}
        return list(self._bpe.segment_tokens(words))


def _checked_merges(path: str) -> str:
    """The file in the form that subword-nmt reads. It would end the process on a bad line."""
    version, merges = "0.1", list[str]()
    for number, line in read_lines(path):
        if not (fields := re.findall(r"[^ \t]+", line)):  # other spaces, such as U+00A0, can be units
            continue
        if fields[0].startswith("#version:") and not merges:
            version = "0.1" if line.partition(":")[2].strip() == "0.1" else "0.2"
        elif len(fields) == 2 or (len(fields) == 3 and fields[2].isdecimal()):
            version = version if len(fields) == 2 else "0.2"  # fastBPE adds a count, and names no version
            merges.append(f"{fields[0]} {fields[1]}")
        else:
            raise Error(f"{path}, line {number}: a merge is two units with a space between, not {show(line)}.")
    if not merges:
        raise Error(f"{path}: there are no merges in it. Give the file of codes that learn-bpe wrote.")
    return "\n".join([f"#version: {version}", *merges])
