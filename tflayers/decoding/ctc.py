"""The decoders of CTC, which go frame by frame: the best path, and prefix beam search."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tflayers.decoding.automaton import Automaton, for_beam
from tflayers.decoding.ctc_prefix import log_likelihood
from tflayers.decoding.ctc_sparse import SparseSearch
from tflayers.decoding.decoder import Decoder, Hypothesis, LabelHashes, LabelTree, best_candidates, ended
from tflayers.decoding.rescoring import rescored
from tflayers.decoding.scorer import NO_LABEL, Array, Scorers, Seqs, WeightedScorers
from tflayers.errors import Error, show
from tflayers.options import Offset, Options, PositiveInt, convert_option, option

_WIDEST_SPARSE_BEAM = 16  # without scorers, NumPy is faster beyond it


class _CtcDecoder(Options, Decoder):
    blank: Offset | None = option(
        """The blank's class; a negative one counts from the end. By default the sequences' "blank", or the last.""",
        default=None,
    )

    def _inputs(self, seqs: Seqs) -> tuple[list[Array], int]:
        """Each sequence's log-probabilities, and the blank's class."""
        arrays: list[Array] = []
        for index, seq in enumerate(seqs):
            if not isinstance(seq, Mapping) or "log_probs" not in seq:
                raise Error(f'sequence {index} must be a dict with the key "log_probs", not {show(seq)}')
            arrays.append(np.asarray(seq["log_probs"], np.float64))
            if arrays[-1].ndim != 2 or arrays[-1].shape[1] != arrays[0].shape[1]:
                wanted = f"(time, {arrays[0].shape[1] if index else 'classes'})"
                raise Error(f"the scores of one sequence must have the shape {wanted}, not {arrays[-1].shape}.")
        blank = convert_option("blank", seqs[0].get("blank", -1), Offset) if self.blank is None else self.blank
        if not -(classes := arrays[0].shape[1]) <= blank < classes:
            raise Error(f"the blank is class {blank}, but the scores have only {classes} classes.")
        return arrays, blank % classes


class CtcGreedy(_CtcDecoder):
    """Takes the best class of each frame of a sequence's `"log_probs"`, (time, classes).

    The scorers count wherever a class would start a new label. The model's score is that of this one path.
    """

    def decode(self, seqs: Seqs, scorers: Scorers = ()) -> list[list[Hypothesis]]:
        arrays, blank = self._inputs(seqs) if seqs else ([], 0)
        found = [
            self._decoded(log_probs, blank, WeightedScorers(scorers, [seq], log_probs.shape[1]))
            for seq, log_probs in zip(seqs, arrays, strict=True)
        ]
        return rescored(found, scorers)

    def _decoded(self, log_probs: Array, blank: int, scorers: WeightedScorers) -> list[Hypothesis]:
        path, row = log_probs.argmax(axis=1), np.zeros(1, int)
        for time, frame in enumerate(log_probs if scorers else ()):
            unscored = [blank, path[time - 1] if time else blank]
            totals = frame + scorers.next_scores()[0]
            totals[unscored] = frame[unscored]
            path[time] = totals.argmax()
            if path[time] not in unscored:
                scorers.advance(row, path[[time]])
        (frames,) = ((path != blank) & (np.diff(path, prepend=blank) != 0)).nonzero()
        own, sums = float(log_probs[np.arange(len(path)), path].sum()), scorers.sums_with(row, blank)
        score = own + float(scorers.total(sums)[0])
        return [Hypothesis(path[frames].tolist(), score, False, (own, *sums[0].tolist()), frames.tolist())]


class CtcBeamSearch(_CtcDecoder):
    """Prefix beam search on each sequence's `"log_probs"`, (time, classes).

    The model's score of a hypothesis is summed over all of its paths that stayed in the beam.
    """

    beam_size: PositiveInt = option("The hypotheses kept for each sequence.", default=8)

    def decode(self, seqs: Seqs, scorers: Scorers = ()) -> list[list[Hypothesis]]:
        if not len(seqs):
            return []
        (arrays, blank), scorers = self._inputs(seqs), for_beam(scorers, self.beam_size)
        automata = [
            (scorer, float(weight))
            for scorer, weight in scorers
            if isinstance(scorer, Automaton) and (scorer.classes, scorer.end_label) == (arrays[0].shape[1], blank)
        ]
        # The batch has no say in this choice, so that it cannot change a sequence's result.
        if len(automata) < len(scorers) or (not scorers and self.beam_size > _WIDEST_SPARSE_BEAM):
            return self._together(seqs, arrays, blank, scorers)
        search = SparseSearch(automata, blank, self.beam_size)
        return [
            search.decode(log_probs) or self._together([seq], [log_probs], blank, scorers)[0]
            for seq, log_probs in zip(seqs, arrays, strict=True)
        ]

    def _together(self, seqs: Seqs, arrays: list[Array], blank: int, scorers: Scorers) -> list[list[Hypothesis]]:
        found: list[list[Hypothesis]] = [[] for _ in seqs]
        frames, lengths = np.concatenate(arrays), np.array(list(map(len, arrays)))
        starts, ends, classes = np.cumsum(lengths) - lengths, set(lengths.tolist()), frames.shape[1]
        beam = _Prefixes(len(seqs), blank, WeightedScorers(scorers, seqs, classes))
        for time in range(lengths.max() + 1):
            if time in ends:
                for index, hypothesis in beam.finish(lengths[beam.owner] == time):
                    found[index].append(hypothesis)
            if not len(beam.owner):
                break
            with np.errstate(invalid="ignore"):  # a sequence with NaN loses its hypotheses
                beam.step(frames[starts[beam.owner] + time], time, self.beam_size)
        return rescored([_ended(*one, blank, scorers) for one in zip(found, seqs, arrays, strict=True)], scorers)


def _ended(
    found: list[Hypothesis], seq: Mapping[str, Any], log_probs: Array, blank: int, scorers: Scorers
) -> list[Hypothesis]:
    return ended(found, seq, blank, scorers, lambda labels: log_likelihood(log_probs, labels, blank))


class _Prefixes:
    """The hypotheses of all sequences, one a row. A frame costs the same number of NumPy calls for any batch."""

    def __init__(self, count: int, blank: int, scorers: WeightedScorers) -> None:
        self._blank, self._scorers, self._tree = blank, scorers, LabelTree()
        self.owner = np.arange(count)
        # The log-probability of the paths that end in a blank, and of those that end in the last label.
        self._in_blank, self._in_label = np.zeros(count), np.full(count, -np.inf)
        self._scored = np.zeros(count)  # the scorers' weighted total
        self._last, self._node = np.full(count, blank), np.zeros(count, int)
        self._hashes = LabelHashes(count)

    def step(self, frame: Array, time: int, beam_size: int) -> None:
        """`frame` has each hypothesis's log-probabilities, and is overwritten."""
        blank, last, rows = self._blank, self._last, np.arange(len(self.owner))
        either, repeated = np.logaddexp(self._in_blank, self._in_label), frame[rows, last]
        in_blank, in_label = either + frame[:, blank], self._in_label + repeated
        # One candidate for each hypothesis and next label. The same label twice needs a blank in between.
        candidates = np.add(frame, either[:, None], out=frame)
        candidates[rows, last] = self._in_blank + repeated

        # A candidate that is already in the beam adds its paths to that hypothesis.
        children, parents = self._hashes.with_parent()
        arriving = candidates[parents, last[children]]
        candidates[parents, last[children]] = -np.inf
        # If those are most of its paths, its last label starts only now.
        is_later = arriving > np.logaddexp(in_blank[children], in_label[children])
        later, nodes = children[is_later], self._node.copy()
        self._node[later] = self._tree.add(self._node[parents[is_later]], last[later], time)
        in_label[children] = np.logaddexp(in_label[children], arriving)

        # The blank's column stands for the hypothesis as it is.
        candidates[:, blank] = np.logaddexp(in_blank, in_label)
        ranks = candidates
        if self._scorers:
            scored = self._scorers.next_scores()
            scored[:, blank] = 0
            scored += self._scored[:, None]
            ranks = candidates + scored
        rows, labels = best_candidates(ranks, self.owner, beam_size)

        self._in_blank, self._in_label = in_blank, in_label
        self._keep(rows)
        (new,) = (labels != blank).nonzero()
        added = labels[new]
        self._in_blank[new], self._in_label[new] = -np.inf, candidates[rows[new], added]
        self._last[new], self._node[new] = added, self._tree.add(nodes[rows[new]], added, time)
        self._hashes.extend(new, added)
        if self._scorers:
            self._scored = scored[rows, labels]
        self._scorers.advance(rows, np.where(labels == blank, NO_LABEL, labels))

    def finish(self, is_over: Array) -> list[tuple[int, Hypothesis]]:
        """Removes those hypotheses. Returns them from the best down, each with its sequence's number."""
        (rows,), (others,) = is_over.nonzero(), (~is_over).nonzero()
        own, sums = np.logaddexp(self._in_blank, self._in_label)[rows], self._scorers.sums_with(rows, self._blank)
        totals, found = own + self._scorers.total(sums), []
        for at in np.argsort(-totals, kind="stable"):
            labels, frames = self._tree.read(int(self._node[rows[at]]))
            scores = (float(own[at]), *sums[at].tolist())
            found.append((int(self.owner[rows[at]]), Hypothesis(labels, float(totals[at]), False, scores, frames)))
        self._keep(others)
        self._scorers.advance(others)
        return found

    def _keep(self, rows: Array) -> None:
        self.owner, self._last, self._node = self.owner[rows], self._last[rows], self._node[rows]
        self._in_blank, self._in_label, self._scored = self._in_blank[rows], self._in_label[rows], self._scored[rows]
        self._hashes.keep(rows)
