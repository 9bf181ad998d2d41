"""The decoders of a transducer: a beam search that goes frame by frame, and its greedy case."""

from __future__ import annotations

import abc
import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from tflayers.decoding.automaton import for_beam
from tflayers.decoding.decoder import Decoder, Hypothesis, LabelHashes, LabelTree, best_candidates, ended
from tflayers.decoding.rescoring import rescored
from tflayers.decoding.scorer import NO_LABEL, Array, RowStates, Scorers, Seqs, WeightedScorers
from tflayers.errors import Error, show
from tflayers.options import Options, PositiveInt, option


class TransducerScorer(RowStates, abc.ABC):
    """A transducer's predictor and joiner, for many hypotheses at once. Its states are like those of a `Scorer`."""

    blank: int
    """The blank's class, counted from 0."""
    one_label_per_frame: bool = False
    """Whether a label moves on to the next frame, as the blank does."""
    max_labels_per_frame: int = 10
    """After so many labels in one frame, a hypothesis must take the blank."""

    @abc.abstractmethod
    def initial_state(self, seqs: Seqs) -> Any:
        """The state before the first label, with one row for each sequence."""

    @abc.abstractmethod
    def extend(self, state: Any, labels: Array) -> Any:
        """The state after one more label in each row."""

    @abc.abstractmethod
    def log_probs(self, state: Any, frame: int) -> Array:
        """Each row's log-probabilities of the classes at that frame of its sequence: (hypotheses, classes)."""


class TransducerBeamSearch(Options, Decoder):
    """Searches each sequence's `"num_frames"` frames with its `"transducer"`, a `TransducerScorer`.

    Hypotheses with equal labels are merged, so the model's score is summed over all paths that stayed in the beam.
    """

    beam_size: PositiveInt = option("The hypotheses kept for each sequence.", default=8)

    def decode(self, seqs: Seqs, scorers: Scorers = ()) -> list[list[Hypothesis]]:
        if not len(seqs):
            return []
        model, scorers = _model_of(seqs), for_beam(scorers, self.beam_size)
        lengths = np.array([seq["num_frames"] for seq in seqs])
        found: list[list[Hypothesis]] = [[] for _ in seqs]
        beam, ends = _TransducerBeam(model, seqs, WeightedScorers(scorers, seqs)), set(lengths.tolist())
        for frame in range(lengths.max() + 1):
            if frame in ends:
                for index, hypothesis in beam.finish(lengths[beam.owner] == frame):
                    found[index].append(hypothesis)
            with np.errstate(invalid="ignore"):  # a sequence with NaN loses its hypotheses
                beam.read_frame(frame, self.beam_size)
        return rescored([ended(*one, model.blank, scorers) for one in zip(found, seqs, strict=True)], scorers)


class TransducerGreedy(Decoder):
    """Takes the best class again and again, and goes to the next frame when that is the blank."""

    def decode(self, seqs: Seqs, scorers: Scorers = ()) -> list[list[Hypothesis]]:
        return TransducerBeamSearch(beam_size=1).decode(seqs, scorers)


def _model_of(seqs: Seqs) -> TransducerScorer:
    for index, seq in enumerate(seqs):
        model = seq.get("transducer") if isinstance(seq, Mapping) and "num_frames" in seq else None
        if not isinstance(model, TransducerScorer) or model is not seqs[0]["transducer"]:
            raise Error(
                f'sequence {index} must be a dict with "num_frames" and the same "transducer" as the others, not '
                f"{show(seq)}. This decoder is for a layer with the loss 'transducer'."
            )
    return seqs[0]["transducer"]  # type: ignore[no-any-return]


class _TransducerBeam:
    """The hypotheses of all sequences, one a row."""

    def __init__(self, model: TransducerScorer, seqs: Seqs, scorers: WeightedScorers) -> None:
        self._model, self._state, self._scorers, count = model, model.initial_state(seqs), scorers, len(seqs)
        self._tree, self._probabilities = LabelTree(), array.array("d", [0])  # one for each node of the tree
        self.owner, self._hashes = np.arange(count), LabelHashes(count)
        self._own, self._scored = np.zeros(count), np.zeros(count)  # the model's score, and the scorers' weighted one
        self._last, self._node = np.full(count, model.blank), np.zeros(count, int)

    def read_frame(self, frame: int, beam_size: int) -> None:
        """In each round, the hypotheses that are still in the frame take one class, and all compete for the beam."""
        is_in_frame, most = np.ones(len(self.owner), bool), self._model.max_labels_per_frame
        for labels_so_far in range(most + 1):
            if not is_in_frame.any():
                return
            is_in_frame = self._round(frame, is_in_frame, beam_size, only_blank=labels_so_far == most)

    def _round(self, frame: int, is_in_frame: Array, beam_size: int, *, only_blank: bool) -> Array:
        model, blank, (live,) = self._model, self._model.blank, is_in_frame.nonzero()
        given = model.log_probs(model.reorder(self._state, live), frame)
        log_probs = np.full((len(self.owner), given.shape[1]), -np.inf)
        log_probs[:, blank] = 0  # one that has left the frame competes as it is
        columns = [blank] if only_blank else slice(None)
        log_probs[live[:, None] if only_blank else live, columns] = given[:, columns]
        candidates = ranks = log_probs + self._own[:, None]
        nodes = self._node.copy()
        self._merge(candidates, log_probs, frame)
        if self._scorers:
            if (scored := self._scorers.next_scores()).shape != candidates.shape:
                raise Error(f"the scorers have {scored.shape[1]} classes, and the transducer {given.shape[1]}")
            scored[:, blank] = 0
            scored += self._scored[:, None]
            ranks = candidates + scored
        rows, labels = best_candidates(np.where(np.isnan(ranks), -np.inf, ranks), self.owner, beam_size)

        self._keep(rows)
        self._own = candidates[rows, labels]
        self._scored = scored[rows, labels] if self._scorers else self._scored
        self._scorers.advance(rows, np.where(labels == blank, NO_LABEL, labels))
        (new,) = (labels != blank).nonzero()
        if len(new):
            parents, added = rows[new], labels[new]
            self._last[new], self._node[new] = added, self._add(nodes, parents, added, log_probs, frame)
            self._hashes.extend(new, added)
            order = np.arange(len(rows))
            order[new] = len(rows) + np.arange(len(new))
            extended = model.extend(model.reorder(self._state, new), added)
            self._state = model.reorder(model.join(self._state, extended), order)
        is_label: Array = labels != blank
        return is_label & (not model.one_label_per_frame)

    def _merge(self, candidates: Array, log_probs: Array, frame: int) -> None:
        """Joins the candidates that leave the frame with equal labels. The likelier one's frames are kept."""
        blank = self._model.blank
        if self._model.one_label_per_frame:
            kept, others = self._hashes.with_parent()
            columns = self._last[kept]
        else:
            kept, others = self._hashes.twins()
            columns = np.full(len(kept), blank)
        arriving = candidates[others, columns]
        is_likelier = arriving > candidates[kept, blank]
        nodes = self._node[others[is_likelier]]
        if self._model.one_label_per_frame:
            nodes = self._add(self._node, others[is_likelier], columns[is_likelier], log_probs, frame)
        self._node[kept[is_likelier]] = nodes
        candidates[kept, blank], candidates[others, columns] = np.logaddexp(candidates[kept, blank], arriving), -np.inf

    def _add(self, nodes: Array, rows: Array, labels: Array, log_probs: Array, frame: int) -> Array:
        self._probabilities.extend(np.exp(log_probs[rows, labels]).tolist())
        return self._tree.add(nodes[rows], labels, frame)

    def finish(self, is_over: Array) -> list[tuple[int, Hypothesis]]:
        """Removes those hypotheses. Returns them from the best down, each with its sequence's number."""
        (rows,), (others,) = is_over.nonzero(), (~is_over).nonzero()
        sums = self._scorers.sums_with(rows, self._model.blank)
        totals, found = self._own[rows] + self._scorers.total(sums), []
        for at in np.argsort(-totals, kind="stable"):
            node, scores = int(self._node[rows[at]]), (float(self._own[rows[at]]), *sums[at].tolist())
            labels, frames = self._tree.read(node)
            probabilities = [self._probabilities[one] for one in self._tree.path(node)]
            hypothesis = Hypothesis(labels, float(totals[at]), False, scores, frames, probabilities)
            found.append((int(self.owner[rows[at]]), hypothesis))
        self._keep(others)
        self._scorers.advance(others)
        return found

    def _keep(self, rows: Array) -> None:
        self.owner, self._last, self._node = self.owner[rows], self._last[rows], self._node[rows]
        self._own, self._scored, self._state = (
            self._own[rows],
            self._scored[rows],
            self._model.reorder(self._state, rows),
        )
        self._hashes.keep(rows)
