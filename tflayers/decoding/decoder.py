"""`Decoder`, `Hypothesis`, and the bookkeeping that the beam searches share."""

from __future__ import annotations

import abc
import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tflayers.decoding.scorer import Array, Scorers, Seqs, WeightedScorers
from tflayers.errors import Error, show

_LOWEST = np.finfo(np.float64).min
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses no bits


class Hypothesis(NamedTuple):
    """A label sequence that a search has found."""

    labels: list[int]
    score: float | None
    """What it is ranked by: the weighted sum of `scores`. None if the network gives labels without a score."""
    cut_off: bool = False
    """Whether the limit on the steps stopped it before its end label. With CTC or a transducer, whether its last labels
    were dropped, because the scorers let no hypothesis of the beam end."""
    scores: tuple[float, ...] = ()
    """The model's log-probability, then each further scorer's, without their weights. With length normalisation,
    each is divided by the steps."""
    frames: list[int] | None = None
    """For each label, the frame at which it starts. None if the decoder does not go frame by frame."""
    probabilities: list[float] | None = None
    """For each label of a transducer, its probability at that frame."""


class Decoder(abc.ABC):
    """A search algorithm."""

    @abc.abstractmethod
    def decode(self, seqs: Seqs, scorers: Scorers = ()) -> list[list[Hypothesis]]:
        """For each sequence, its hypotheses from the best down. `scorers` holds pairs of a scorer and its weight.

        Each sequence is a dict, which the scorers' `initial_state` gets too.
        """


def run_decoder(decoder: Decoder, seqs: Seqs, scorers: Scorers) -> list[list[Hypothesis]]:
    """Checks the result, since the decoder may be the user's."""
    found = decoder.decode(seqs, scorers)
    fits = isinstance(found, list) and len(found) == len(seqs) and all(isinstance(beam, list) for beam in found)
    if not (fits and all(isinstance(one, Hypothesis) for beam in found for one in beam)):
        raise Error(
            f"the decoder {type(decoder).__name__}: decode() must return a list of Hypothesis for each of the "
            f"{len(seqs)} sequences, not {show(found)}"
        )
    return found


def best_candidates(scores: Array, owner: Array, beam_size: int) -> tuple[Array, Array]:
    """The rows and columns of each sequence's best `scores`, by sequence and from the best down. None is -inf.

    `scores` is (hypotheses, classes). `owner` is each hypothesis's sequence, and is sorted.
    """
    # In a full beam, every row's best entry is a candidate. So only what reaches the worst of those must be sorted.
    is_full = np.bincount(owner) >= beam_size
    bound = np.where(is_full, np.inf, _LOWEST)
    np.minimum.at(bound, owner, scores.max(axis=1))
    (found,) = (scores >= np.maximum(bound, _LOWEST)[owner, None]).ravel().nonzero()
    owner = owner[found // scores.shape[1]]
    order = np.lexsort((-scores.take(found), owner))
    is_kept = np.ones(len(found), bool)
    is_kept[beam_size:] = owner[beam_size:] != owner[:-beam_size]
    rows, columns = np.divmod(found[order[is_kept]], scores.shape[1])
    return rows, columns


class LabelTree:
    """The labels of all hypotheses, each stored once with a link to the label before it. Node 0 is the start."""

    def __init__(self) -> None:
        self._links, self._labels, self._frames = (array.array("q", [0]) for _ in range(3))

    def add(self, nodes: Array, labels: Array, frame: int) -> Array:
        """Returns the new nodes that follow `nodes`."""
        self._links.frombytes(nodes.astype(np.int64, copy=False).tobytes())
        self._labels.frombytes(labels.astype(np.int64, copy=False).tobytes())
        self._frames.extend(array.array("q", [frame]) * len(nodes))
        return np.arange(len(self._links) - len(nodes), len(self._links))

    def path(self, node: int) -> list[int]:
        """The nodes up to `node`, without the start."""
        nodes = []
        while node:
            nodes.append(node)
            node = self._links[node]
        return nodes[::-1]

    def read(self, node: int) -> tuple[list[int], list[int]]:
        """The labels up to `node`, and their frames."""
        path = self.path(node)
        return [self._labels[at] for at in path], [self._frames[at] for at in path]


class LabelHashes:
    """Finds the hypotheses with equal labels. Each row has a hash of its sequence's number and its labels."""

    def __init__(self, count: int) -> None:
        self._without_last = _hashed(np.zeros(count, np.uint64), np.arange(count))
        self._whole = _hashed(self._without_last, np.zeros(count, int))

    def keep(self, rows: Array) -> None:
        self._whole, self._without_last = self._whole[rows], self._without_last[rows]

    def extend(self, rows: Array, labels: Array) -> None:
        self._without_last[rows] = self._whole[rows]
        self._whole[rows] = _hashed(self._whole[rows], labels)

    def with_parent(self) -> tuple[Array, Array]:
        """The rows whose labels but the last are those of another row, and those other rows."""
        order = self._whole.argsort()
        nearest = order.take(self._whole[order].searchsorted(self._without_last), mode="clip")
        (children,) = (self._whole[nearest] == self._without_last).nonzero()
        return children, nearest[children]

    def twins(self) -> tuple[Array, Array]:
        """The earlier and the later of each two rows with equal labels. There must be no three."""
        order = self._whole.argsort(kind="stable")
        (first,) = (np.diff(self._whole[order]) == 0).nonzero()
        return order[first], order[first + 1]


def _hashed(before: Array, labels: Array) -> Array:
    mixed: Array = (before + (labels + 1).astype(np.uint64)) * _HASH_FACTOR
    mixed ^= mixed >> np.uint64(32)
    return mixed


def ended(
    found: list[Hypothesis],
    seq: Mapping[str, Any],
    blank: int,
    scorers: Scorers,
    model_score: Callable[[list[int]], float] | None = None,
) -> list[Hypothesis]:
    """Those of `found` that the scorers allow to end. If there are none, the first one, as far as it could end.

    With a word list, for example, all hypotheses of a narrow beam may be in the middle of a word. Without
    `model_score`, the shortened hypothesis keeps the model's score of the whole one.
    """
    if (allowed := [one for one in found if one.score != -np.inf]) or not found:
        return allowed
    first, row = found[0], np.zeros(1, int)
    replayed, best = WeightedScorers(scorers, [seq]), None
    for count, label in enumerate(first.labels):
        if (total := float(replayed.total(sums := replayed.sums_with(row, blank))[0])) > -np.inf:
            best = count, total, sums[0].tolist()
        replayed.advance(row, np.array([label]))
    if best is None:
        return []
    count, total, scores = best
    own = model_score(first.labels[:count]) if model_score else first.scores[0]
    by_label = first.frames and first.frames[:count], first.probabilities and first.probabilities[:count]
    return [Hypothesis(first.labels[:count], own + total, True, (own, *scores), *by_label)] if own > -np.inf else []
