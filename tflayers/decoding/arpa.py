"""Reads n-gram language models in the ARPA format."""

from __future__ import annotations

import array
import math
import os
import re
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from tflayers.datasets.text.files import lines_of, open_binary
from tflayers.decoding.ngram import END, START, UNKNOWN, NgramModel, Ngrams
from tflayers.errors import Error, located, show

_Lines: TypeAlias = Iterator[tuple[int, str]]

_OTHER_FORMATS = {
    b"mmap lm http://kheafield.com": "a KenLM binary",
    b"Trie Language Model": "a CMU Sphinx binary",
    b"iARPA": "in IRSTLM's intermediate format",
    b"qARPA": "in IRSTLM's quantised format",
}
_COUNT = re.compile(r"ngram\s+(\d{1,3})\s*=\s*(\d{1,18})", re.IGNORECASE)
_HIGHEST = 1e-3  # a log-probability of 0, as rounding may leave it


def read_arpa(path: str | os.PathLike[str]) -> NgramModel:
    """Reads an n-gram language model from an ARPA file, which may be gzipped."""
    path = os.fspath(path)
    with open_binary(path) as file:
        for start, name in _OTHER_FORMATS.items():
            if file.peek(64).lstrip().startswith(start):
                raise Error(f"{path} is {name}. Give the ARPA file of that language model, plain or gzipped.")
        words, orders = _ArpaReader(path, lines_of(file, path)).read()
    with located(path):
        return NgramModel(words, orders, path)


class _ArpaReader:
    def __init__(self, path: str, lines: _Lines) -> None:
        self._path, self._lines = path, lines
        self._ids: dict[bytes, int] = {}
        self._heading = (0, "")  # the line that has ended the last section

    def read(self) -> tuple[list[bytes], list[Ngrams]]:
        if not any(line.strip().lower() == "\\data\\" for _, line in self._lines):
            raise Error(f"{self._path} is no ARPA file, because it has no line '\\data\\'.")
        orders = []
        for order, count in enumerate(self._counts(), 1):
            if not count and self._heading[1] != f"\\{order}-grams:":
                continue
            self._expect(f"\\{order}-grams:")
            orders.append(self._section(order))
            if len(orders[-1].words) != count:
                raise Error(
                    f"{self._path}: the header counts {count:,} {order}-grams, but the file lists "
                    f"{len(orders[-1].words):,}. It is damaged, or the header was not corrected after an edit."
                )
        self._expect("\\end\\")
        if not orders or [ngrams.words.shape[1] for ngrams in orders] != list(range(1, len(orders) + 1)):
            raise Error(f"{self._path}: the section of one order is missing. Each is needed, from the 1-grams on.")
        words = self._with_special_words(list(self._ids))
        added = np.arange(len(self._ids), len(words))
        more = (added[:, None], np.full(len(added), -np.inf), np.zeros(len(added)))
        orders[0] = Ngrams(*map(np.concatenate, zip(orders[0], more, strict=True)))
        return words, orders

    def _counts(self) -> list[int]:
        counts: list[int] = []
        for number, line in self._lines:
            if counts and line.lstrip().startswith("\\"):
                self._heading = number, line.strip().lower()
                return counts
            if (match := _COUNT.fullmatch(line.strip())) and int(match[1]) == len(counts) + 1:
                counts.append(int(match[2]))
            elif line.strip():
                raise self._error(number, f"expected 'ngram {len(counts) + 1}=' and a count, not {show(line)}.")
        raise self._truncated()

    def _section(self, order: int) -> Ngrams:
        words, log_probs, back_offs = array.array("i"), array.array("d"), array.array("d")
        ids, id_of = self._ids, self._ids.__getitem__
        for number, line in self._lines:
            fields = line.encode().split()  # as bytes, because a word may hold a space that is not ASCII
            try:
                log_prob = float(fields[0])
                back_off = 0.0 if len(fields) == order + 1 else float(fields[order + 1])
                if not (log_prob < _HIGHEST and back_off < math.inf) or len(fields) > order + 2:
                    raise ValueError
                if order == 1:
                    ids.setdefault(fields[1], len(ids))
                words.extend(map(id_of, fields[1 : order + 1]))
            except (ValueError, IndexError, KeyError) as error:
                if not fields:
                    continue
                if fields[0].startswith(b"\\"):
                    self._heading = number, line.strip().lower()
                    logs = (np.frombuffer(values) * math.log(10) for values in (log_probs, back_offs))
                    return Ngrams(np.frombuffer(words, np.intc).reshape(-1, order), *logs)
                if next(self._lines, None) is None:
                    break
                if isinstance(error, KeyError):
                    raise self._error(number, f"the word {show(error.args[0].decode())} has no 1-gram.") from None
                form = f"a log-probability of at most 0, {order} word{'s' * (order > 1)} and perhaps a back-off weight"
                raise self._error(number, f"expected {form}, not {show(line)}.") from None
            log_probs.append(log_prob)
            back_offs.append(back_off)
        raise self._truncated()

    def _with_special_words(self, words: list[bytes]) -> list[bytes]:
        """Under their usual names. Those that the file lacks come last."""
        for special in (START, END, UNKNOWN):
            if (index := self._ids.get(special, self._ids.get(special.upper()))) is not None:
                words[index] = special
            elif special == END:
                raise Error(f"{self._path} has no 1-gram '</s>', so it cannot score the end of a sentence.")
            else:
                words.append(special)
        return words

    def _expect(self, heading: str) -> None:
        if self._heading[1] != heading:
            raise self._error(
                self._heading[0], f"by the header, '{heading}' comes next, not '{self._heading[1][:40]}'."
            )

    def _error(self, number: int, problem: str) -> Error:
        return Error(f"{self._path}, line {number}: {problem}")

    def _truncated(self) -> Error:
        return Error(f"{self._path} is truncated: it ends before the line '\\end\\'. Copy or write it again.")
