"""A back-off n-gram model, as a tree in flat arrays."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflayers.decoding.scorer import Array
from tflayers.errors import Error, show

START, END, UNKNOWN = b"<s>", b"</s>", b"<unk>"


class Ngrams(NamedTuple):
    """The n-grams of one order. Logarithms are natural."""

    words: Array  # (n-grams, order)
    log_probs: Array
    back_offs: Array


class NgramModel:
    """An n-gram language model. `read_arpa` makes one.

    Each n-gram is a node, and node 0 is the empty one. A *context* is the node of the longest n-gram that the words so
    far end with. A word is its index in `words`.
    """

    def __init__(self, words: Sequence[bytes], orders: Sequence[Ngrams], name: str = "the language model") -> None:
        """`words` must hold `START`, `END` and `UNKNOWN`, and each word must have a unigram."""
        self.words, self.order, self.name = words, len(orders), name
        self.end, self.unknown = words.index(END), words.index(UNKNOWN)
        self._size = len(words)
        levels = self._add_nodes(orders)
        self._link(levels)
        self._first_longest = levels[-2]
        # The children of a node are neighbours, because the keys are sorted.
        self._children = self._keys.searchsorted(np.arange(self._first_longest + 1) * self._size)
        self.unigrams = self._log_probs[1 : self._size + 1]
        arrays = (self._keys, self._children, self._log_probs, self._back_offs, self._shorter)
        self._views = tuple(array.data for array in arrays)  # several times faster for single items
        self.start = self.score(0, words.index(START))[1]

    def _add_nodes(self, orders: Sequence[Ngrams]) -> list[int]:
        """Returns the first node of each order, and their end. A node's key is made of its parent and its last word.

        Pruning may have removed the start of an n-gram. That gets a node too, with NaN as its log-probability.
        """
        keys, log_probs, back_offs, levels = [np.array([-1])], [np.zeros(1)], [np.zeros(1)], [1]
        nodes = [np.zeros(len(ngrams.words), np.int64) for ngrams in orders]
        for at, own in enumerate(orders):
            wanted = [nodes[n] * self._size + orders[n].words[:, at] for n in range(at, len(orders))]
            distinct, places = np.unique(np.concatenate(wanted), return_inverse=True)
            nodes[at:] = np.split(places + levels[-1], np.cumsum(list(map(len, wanted)))[:-1])
            places = places[: len(own.words)]
            if (repeated := np.bincount(places)[places] > 1).any():
                text = b" ".join(self.words[word] for word in own.words[repeated.argmax()])
                raise Error(f"the {at + 1}-gram {show(text.decode())} is listed twice.")
            keys.append(distinct)
            log_probs.append(np.full(len(distinct), np.nan))
            back_offs.append(np.zeros(len(distinct)))
            log_probs[-1][places], back_offs[-1][places] = own.log_probs, own.back_offs
            levels.append(levels[-1] + len(distinct))
        self._keys, self._log_probs, self._back_offs = map(np.concatenate, (keys, log_probs, back_offs))
        return levels

    def _link(self, levels: list[int]) -> None:
        """Finds for each node the longest n-gram that it ends with, and fills in the missing log-probabilities."""
        self._shorter = np.zeros(len(self._keys), np.int64)
        for first, end in itertools.pairwise(levels[1:]):
            nodes = np.arange(first, end)
            contexts, words = np.divmod(self._keys[first:end], self._size)
            backed_off = np.zeros(len(nodes))
            while len(nodes):
                backed_off, contexts = backed_off + self._back_offs[contexts], self._shorter[contexts]
                wanted = contexts * self._size + words
                found = self._keys[:first].searchsorted(wanted)
                is_found = self._keys[found] == wanted
                self._shorter[nodes[is_found]] = found[is_found]
                fill = is_found & np.isnan(self._log_probs[nodes])
                self._log_probs[nodes[fill]] = backed_off[fill] + self._log_probs[found[fill]]
                nodes, contexts, words, backed_off = (one[~is_found] for one in (nodes, contexts, words, backed_off))

    @property
    def has_unknown(self) -> bool:
        return bool(self.unigrams[self.unknown] > -math.inf)

    def score(self, context: int, word: int) -> tuple[float, int]:
        """The word's log-probability, and the context after it."""
        keys, children, log_probs, back_offs, shorter = self._views
        total = 0.0
        while context:
            key, end = context * self._size + word, children[context + 1]
            node = bisect_left(keys, key, children[context], end)
            if node < end and keys[node] == key:
                break
            total += back_offs[context]
            context = shorter[context]
        else:
            node = word + 1
        return total + log_probs[node], node if node < self._first_longest else shorter[node]

    def listed_after(self, context: int) -> tuple[Array, Array, float, int]:
        """The words listed after a context, their log-probabilities, its back-off weight, and where that leads."""
        nodes = slice(*self._children[context : context + 2])
        back_off, shorter = float(self._back_offs[context]), int(self._shorter[context])
        return self._keys[nodes] - context * self._size, self._log_probs[nodes], back_off, shorter
