"""CTC prefix beam search of one sequence, which scores only the likely labels of each frame.

A trained model leaves few candidates in most frames, so plain Python is faster here than NumPy with its cost for each
call. The loop works with probabilities, not with their logarithms, so that adding paths is a plain sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tflayers.decoding.automaton import Automaton, weighted_sum
from tflayers.decoding.decoder import Hypothesis
from tflayers.decoding.scorer import Array

_Path: TypeAlias = "tuple[_Path, int, int] | None"  # the path before the last label, that label, and its frame
# The probability of all paths, of those that end in a blank, and of those that end in the last label, each times what
# the scorers gave. Then a hash of the labels, and of all but the last; the last label; the factor that the scorers gave
# for it; their state; and the path.
_Prefix: TypeAlias = tuple[float, float, float, int, int, int, float, Any, _Path]

_SAFE = 1e50
_MARGIN = 8.0


class SparseSearch:
    """With scorers, it also drops what is far below the best hypothesis, but only once the beam has been full."""

    def __init__(self, scorers: Sequence[tuple[Automaton, float]], blank: int, beam_size: int) -> None:
        self._scorers, self._blank, self._beam_size = scorers, blank, beam_size
        self._sum = weighted_sum(scorers)
        swing = sum(abs(weight) * scorer.swing for scorer, weight in scorers)
        self._is_scored = any(weight for _, weight in scorers)
        self._least_share = math.exp(-_MARGIN - math.log2(beam_size) / 2 - swing) if self._is_scored else 0.0

    def decode(self, log_probs: Array) -> list[Hypothesis]:
        """Finds nothing if no hypothesis of the last beam may end, or if the scores leave the range of a float."""
        with np.errstate(over="ignore"):
            probs = np.exp(log_probs, order="C")
            if not probs.size or not np.isfinite(probs.sum()):
                return []
        # No hypothesis may end if all are stuck in a word that was not said. A wider beam usually gets past it.
        for beam_size, least_share in (
            (self._beam_size, self._least_share),
            (4 * self._beam_size, self._least_share / 20),
        ):
            try:
                beam, log_scale = self._search(probs, beam_size, least_share)
            except OverflowError:
                break
            if len(beam) < self._beam_size and not self._is_scored:  # the others may have been rounded to 0
                break
            if found := [one for prefix in beam if (one := self._finished(prefix, log_scale))]:
                return sorted(found, key=lambda one: -(one.score or 0))[: self._beam_size]
        return []

    def _likeliest(self, probs: Array) -> Array:
        """The labels that may start in each frame, from the likeliest down."""
        costs, count = -probs, min(max(4 * self._beam_size, 64), probs.shape[1] - 1)
        costs[:, self._blank] = 1
        if count == probs.shape[1] - 1:
            return costs.argsort(axis=1)[:, :count].ravel()
        labels = costs.argpartition(count, axis=1)[:, :count]
        return np.take_along_axis(labels, np.take_along_axis(costs, labels, 1).argsort(axis=1), 1).ravel()

    def _search(self, probs: Array, beam_size: int, least_share: float) -> tuple[list[_Prefix], float]:
        blank, follow, exp = self._blank, self._sum.follow, math.exp
        (length, classes), all_probs, likeliest = probs.shape, probs.ravel().data, self._likeliest(probs).data
        count, hope, share, log_scale = len(likeliest) // length, exp(self._sum.usual_gain), 0.0, 0.0
        beam: list[_Prefix] = [(1.0, 1.0, 0.0, 0, -1, blank, 1.0, self._sum.start, None)]
        is_scored = self._is_scored
        for time in range(length):
            frame = all_probs[time * classes : (time + 1) * classes]
            blank_prob, by_hash, kept = frame[blank], {prefix[3]: prefix for prefix in beam}, []
            for total, _, in_label, own, before, last, gain, state, path in beam:
                in_blank = total * blank_prob
                in_label *= frame[last]
                if before in by_hash:  # the prefix without the last label adds its paths
                    parent = by_hash[before]
                    arriving = (parent[1] if parent[5] == last else parent[0]) * frame[last] * gain
                    if arriving > in_blank + in_label:
                        path = (parent[8], last, time)
                    in_label += arriving
                kept.append((in_blank + in_label, in_blank, in_label, own, before, last, gain, state, path))
            kept.sort(reverse=True)
            least = kept[0][0] * share
            if len(kept) == beam_size and kept[-1][0] > least:
                least = kept[-1][0]

            best, gain = beam[0][0], 1.0
            for label in likeliest[time * count : (time + 1) * count]:
                prob = frame[label]
                if best * prob * hope <= least:
                    break
                needed, has_grown = least / (prob * hope), False
                for total, in_blank, _, own, _, last, _, state, path in beam:
                    if total <= needed:
                        break
                    if is_scored:
                        score, state = follow(state, label)
                        gain = exp(score)
                    total = (in_blank if last == label else total) * prob * gain
                    if total > least and (longer := hash((own, label))) not in by_hash:
                        kept.append((total, 0.0, total, longer, own, label, gain, state, (path, label, time)))
                        has_grown = True
                        if total * share > least:
                            least = total * share
                            needed = least / (prob * hope)
                if has_grown:
                    kept.sort(reverse=True)
                    if len(kept) >= beam_size:
                        if is_scored and len(kept) > beam_size and kept[beam_size][0] > least:
                            kept = _best_of_each_kind(kept, beam_size)
                        del kept[beam_size:]
                        least, share = max(least, kept[-1][0]), least_share

            beam, best = kept, kept[0][0]
            if not 1 / _SAFE < best < _SAFE:
                if not 1e-250 < best < math.inf:
                    raise OverflowError
                beam = [(one[0] / best, one[1] / best, one[2] / best, *one[3:]) for one in beam]
                log_scale, best = log_scale + math.log(best), 1.0
            least = best * share
            while beam[-1][0] <= least:
                beam.pop()
        return beam, log_scale

    def _finished(self, prefix: _Prefix, log_scale: float) -> Hypothesis | None:
        if (score := math.log(prefix[0]) + log_scale + self._sum.end(prefix[7])) == -math.inf:
            return None
        labels, frames, path = [], [], prefix[8]
        while path:
            path, label, frame = path
            labels.append(label)
            frames.append(frame)
        labels.reverse()
        totals = [float(scorer.total(labels)) for scorer, _ in self._scorers]
        own = score - sum(weight * total for (_, weight), total in zip(self._scorers, totals, strict=True) if weight)
        return Hypothesis(labels, score, False, (own, *totals), frames[::-1])


def _best_of_each_kind(prefixes: list[_Prefix], count: int) -> list[_Prefix]:
    """Of prefixes with the same state and last label, only the best can win. So the others are the first to go.

    They are variants of earlier words, and would otherwise leave no room for other spellings of the current word.
    """
    firsts: dict[tuple[int, Any], _Prefix] = {}
    others = [one for one in prefixes if firsts.setdefault((one[5], one[7]), one) is not one]
    return sorted([*firsts.values(), *others][:count], reverse=True)
