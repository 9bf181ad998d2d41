"""`Decoder`, `Hypothesis`, and the bookkeeping that the beam searches share."""

from __future__ import annotations

import abc
import array
from typing import NamedTuple

import numpy as np

from tflayers.decoding.scorer import Array, Scorers, Seqs
from tflayers.errors import Error, show

_LOWEST = np.finfo(np.float64).min


class Hypothesis(NamedTuple):
    """A label sequence that a search has found."""

    labels: list[int]
    score: float | None
    """What it is ranked by: the weighted sum of `scores`. None if the network gives labels without a score."""
    cut_off: bool = False
    """Whether the limit on the steps stopped it before its end label. With CTC, whether its last labels were dropped,
    because the scorers let no hypothesis of the beam end."""
    scores: tuple[float, ...] = ()
    """The model's log-probability, then each further scorer's, without their weights. With length normalisation,
    each is divided by the steps."""
    frames: list[int] | None = None
    """For each label, the frame at which it starts. None if the decoder does not go frame by frame."""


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

    def read(self, node: int) -> tuple[list[int], list[int]]:
        """The labels up to `node`, and their frames."""
        path = []
        while node:
            path.append(node)
            node = self._links[node]
        return [self._labels[at] for at in reversed(path)], [self._frames[at] for at in reversed(path)]
