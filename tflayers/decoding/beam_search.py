"""Beam search that goes label by label, as for an attention decoder."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tflayers.decoding.automaton import for_beam
from tflayers.decoding.decoder import Decoder, Hypothesis, LabelTree, best_candidates
from tflayers.decoding.rescoring import rescored
from tflayers.decoding.scorer import Array, Scorers, Seqs, WeightedScorers
from tflayers.errors import Error
from tflayers.options import Count, Options, PositiveInt, convert_option, option


class BeamSearch(Options, Decoder):
    """Extends each hypothesis by one label a step. The model is the first of the scorers.

    A hypothesis that has ended stays in the beam, and competes with the longer ones.
    """

    beam_size: PositiveInt = option("The hypotheses kept for each sequence.", default=8)
    end_label: Count | None = option("The label that ends a hypothesis. With None, only the limit does.")
    max_steps: Count | None = option('The limit. A sequence may have its own, as `"max_steps"`.', default=None)
    length_normalization: bool = option("Divides each score by its steps, the end label's included.", default=True)
    include_end: bool = option("Whether a hypothesis's labels include the end label.", default=False)

    def decode(self, seqs: Seqs, scorers: Scorers = ()) -> list[list[Hypothesis]]:
        if not scorers:
            raise Error("BeamSearch has nothing to search with. Give it the model as a scorer.")
        found: list[list[Hypothesis]] = [[] for _ in seqs]
        if not found:
            return found
        limits, tree = np.array(list(map(self._limit, seqs))), LabelTree()
        # One row for each hypothesis. The scorers have only those that are live.
        owner, node, steps = np.arange(len(seqs)), np.zeros(len(seqs), int), np.zeros(len(seqs), int)
        sums, ended, live = np.zeros((len(seqs), len(scorers))), np.zeros(len(seqs), bool), limits > 0
        weighted = WeightedScorers(for_beam(scorers, self.beam_size), seqs)
        if self.end_label is not None and self.end_label >= (classes := weighted.next_scores().shape[1]):
            raise Error(f"the end label is {self.end_label}, but the scorers have only {classes} classes")
        weighted.advance(live.nonzero()[0])
        while live.any():
            totals, steps, scores = weighted.total(sums), steps + live, weighted.next_scores()
            candidates = np.full((len(owner), scores.shape[1]), -np.inf)
            candidates[:, 0] = totals  # one that is over competes as itself, once
            candidates[live] = totals[live, None] + scores
            rows, labels = best_candidates(candidates / self._divisors(steps), owner, self.beam_size)
            parents, new = (np.cumsum(live) - 1)[rows], live[rows]
            owner, node, steps, sums, ended = owner[rows], node[rows], steps[rows], sums[rows], ended[rows]
            node[new], sums[new] = tree.add(node[new], labels[new], 0), weighted.sums_with(parents[new], labels[new])
            ended[new] = labels[new] == self.end_label
            live = new & ~ended & (steps < limits[owner])
            weighted.advance(parents[live], labels[live])
        sums /= self._divisors(steps)
        for row, score in enumerate(weighted.total(sums).tolist()):
            path = tree.read(int(node[row]))[0]
            path = path[:-1] if ended[row] and not self.include_end else path
            cut_off = self.end_label is not None and not ended[row]
            found[owner[row]].append(Hypothesis(path, score, cut_off, tuple(sums[row].tolist())))
        return rescored(found, scorers, self._divisor)

    def _divisor(self, found: Hypothesis) -> int:
        lacks_end = self.end_label is not None and not found.cut_off and not self.include_end
        return max(len(found.labels) + lacks_end, 1) if self.length_normalization else 1

    def _limit(self, seq: Mapping[str, object]) -> int:
        own = convert_option("max_steps", seq.get("max_steps") if isinstance(seq, Mapping) else None, Count | None)
        if not (limits := [limit for limit in (own, self.max_steps) if limit is not None]):
            raise Error("BeamSearch needs a limit, or it may never stop. Give it 'max_steps'.")
        return int(min(limits))

    def _divisors(self, steps: Array) -> Array | int:
        return np.maximum(steps, 1)[:, None] if self.length_normalization else 1
