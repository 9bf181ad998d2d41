"""Estimates an n-gram model with interpolated, modified Kneser-Ney smoothing, and writes it in the ARPA format."""

from __future__ import annotations

import array
import gzip
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tflayers.decoding.ngram import END, START, UNKNOWN
from tflayers.decoding.scorer import Array
from tflayers.errors import Error
from tflayers.files import commit, scratch_prefix

_USUAL_DISCOUNTS = np.array([0, 0.5, 1, 1.5])
_LINES_AT_ONCE = 2**16


class _Counts(NamedTuple):
    """The n-grams of one order. Without its last word, each is a `parent` of the order below."""

    parents: Array
    last_words: Array
    without_first: Array  # likewise of the order below
    counts: Array
    starts_sentence: Array


class KneserNey:
    """The model of some sentences, each a list of tokens. An order that no sentence is long enough for is left out."""

    def __init__(self, sentences: Iterable[Sequence[str]], order: int) -> None:
        ids = {name.decode(): index for index, name in enumerate((START, END, UNKNOWN))}
        tokens = array.array("q")
        for sentence in sentences:
            # Transcripts may have their own marks around them, and write the unknown word in capitals.
            known = (ids.setdefault(UNKNOWN.decode() if word == "<UNK>" else word, len(ids)) for word in sentence)
            if words := [index for index in known if index > 1]:
                tokens.extend([0, *words, 1])
        if not tokens:
            raise Error("there is no text to estimate a language model from.")
        self._words, self._orders = np.array(list(ids), object), _counted(np.asarray(tokens), len(ids), order)
        self.sizes = [len(level.counts) for level in self._orders]
        self._probs: list[Array] = []
        self._back_offs: list[Array] = []  # of the order below
        lower = np.array([1 / (len(ids) - 1)])  # every word but the start
        for level, above in zip(self._orders, [*self._orders[1:], None], strict=True):
            counts = level.counts
            if above is not None:  # a lower order counts the different words that come before an n-gram
                counts = np.where(level.starts_sentence, counts, np.bincount(above.without_first, None, len(counts)))
            counts = np.where(level.last_words == 0, 0, counts)
            taken = _discounts(counts)[np.minimum(counts, 3)]
            totals, freed = (np.bincount(level.parents, one, len(lower)) for one in (counts, taken))
            back_offs = np.divide(freed, totals, out=np.ones(len(lower)), where=totals > 0)
            lower = (counts - taken) / totals[level.parents] + back_offs[level.parents] * lower[level.without_first]
            self._probs.append(lower)
            self._back_offs.append(back_offs)
        self._probs[0][0] = 1e-99

    def write(self, path: str) -> None:
        """Gzipped, if the name ends in ".gz"."""
        with scratch_prefix(path) as scratch:
            with (gzip.open if path.endswith(".gz") else open)(scratch, "wt", encoding="utf-8", newline="\n") as file:
                file.writelines(self._lines())
            commit(scratch, path)

    def _lines(self) -> Iterator[str]:
        yield "\\data\\\n"
        yield from (f"ngram {order}={size}\n" for order, size in enumerate(self.sizes, 1))
        for at, size in enumerate(self.sizes):
            yield f"\n\\{at + 1}-grams:\n"
            for first in range(0, size, _LINES_AT_ONCE):
                nodes = ngrams = np.arange(first, min(first + _LINES_AT_ONCE, size))
                words: list[Array] = []
                for level in self._orders[at::-1]:
                    words.insert(0, self._words[level.last_words[nodes]])
                    nodes = level.parents[nodes]
                columns = [_logs(self._probs[at][ngrams]), map(" ".join, zip(*words, strict=True))]
                columns += [_logs(back_offs[ngrams]) for back_offs in self._back_offs[at + 1 : at + 2]]
                yield "\n".join(map("\t".join, zip(*columns, strict=True))) + "\n"
        yield "\n\\end\\\n"


def _logs(values: Array) -> Iterator[str]:
    return map("{:.6f}".format, np.log10(values).tolist())


def _counted(tokens: Array, size: int, order: int) -> list[_Counts]:
    words, none = np.arange(size), np.zeros(size, int)
    orders = [_Counts(none, words, none, np.bincount(tokens, None, size), words == 0)]
    ending_at = tokens  # the n-gram that ends at each place, or -1 if the sentence starts later
    while len(orders) < order and len(places := ((ending_at[:-1] >= 0) & (tokens[1:] != 0)).nonzero()[0] + 1):
        keys, first, found, counts = np.unique(
            ending_at[places - 1] * size + tokens[places], return_index=True, return_inverse=True, return_counts=True
        )
        parents, last_words = np.divmod(keys, size)
        starts_sentence = orders[-1].starts_sentence[parents]
        orders.append(_Counts(parents, last_words, ending_at[places[first]], counts, starts_sentence))
        ending_at = np.full(len(tokens), -1)
        ending_at[places] = found
    return orders


def _discounts(counts: Array) -> Array:
    """What is taken from a count of 0, 1, 2, and more: Chen and Goodman's estimate, if the text is large enough."""
    having = np.bincount(np.minimum(counts, 5), None, 6)[1:5]
    if having.all():
        count = np.arange(1, 4)
        discounts = count - (count + 1) * having[0] / (having[0] + 2 * having[1]) * having[1:] / having[:-1]
        if (discounts > 0).all():
            return np.concatenate([[0], discounts])
    return _USUAL_DISCOUNTS
