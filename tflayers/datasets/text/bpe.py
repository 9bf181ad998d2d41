"""Splitting words into units by the merges that subword-nmt has learnt."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Container
from itertools import pairwise
from typing import TypeAlias

from tflayers.datasets.text.files import read_lines
from tflayers.datasets.text.spelling import CONTINUED
from tflayers.errors import Error, show

_WORD_END = "</w>"
_CACHED_WORDS = 2**18

_Pair: TypeAlias = tuple[str, str]


class Merges:
    """A file of merges. A unit that `known` lacks is taken apart again."""

    def __init__(self, path: str, known: Container[str]) -> None:
        self._known = known
        self._ranks: dict[_Pair, int] = {}
        self._parts: dict[str, _Pair] = {}
        self._end_is_unit = True  # in version 0.1; later ones attach the end to the last character
        for number, line in read_lines(path):
            fields = re.findall(r"[^ \t]+", line)  # other spaces, such as U+00A0, can be units
            if not fields:
                continue
            if fields[0].startswith("#version:") and not self._ranks:
                self._end_is_unit = line.partition(":")[2].strip() == "0.1"
            elif len(fields) == 2 or (len(fields) == 3 and fields[2].isdecimal()):  # fastBPE adds a count
                self._ranks.setdefault((fields[0], fields[1]), number)
                self._parts.setdefault(fields[0] + fields[1], (fields[0], fields[1]))
                self._end_is_unit &= len(fields) == 2
            else:
                raise Error(f"{path}, line {number}: a merge is two units with a space between, not {show(line)}.")
        if not self._ranks:
            raise Error(f"{path}: there are no merges in it. Give the file of codes that learn-bpe wrote.")
        self.split = functools.lru_cache(_CACHED_WORDS)(self._split)

    def _split(self, word: str) -> list[str]:
        units = [*word, _WORD_END] if self._end_is_unit else [*word[:-1], word[-1] + _WORD_END]
        while len(units) > 1:
            best = min(pairwise(units), key=lambda pair: self._ranks.get(pair, math.inf))
            if best not in self._ranks:
                break
            merged: list[str] = []
            for unit in units:
                if merged and (merged[-1], unit) == best:
                    merged[-1] += unit
                else:
                    merged.append(unit)
            units = merged
        return self._labels(units)

    def _labels(self, units: list[str]) -> list[str]:
        labels: list[str] = []
        pending = units  # the word is labelled from its end
        while pending:
            unit = pending.pop()
            if unit == _WORD_END:
                continue
            label = unit + CONTINUED if labels else unit.removesuffix(_WORD_END)
            if label in self._known or unit not in self._parts:
                labels.append(label)
            else:
                pending += self._parts[unit]
        return labels[::-1]
