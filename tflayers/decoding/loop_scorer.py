"""A network's loop as a scorer, so that any decoder can search with it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tflayers.decoding.scorer import ROW, Array, Scorer, Seqs
from tflayers.errors import Error
from tflayers.runtime.loops.stepwise import StepwiseLoop


class _LoopState(NamedTuple):
    """Reordering changes only the numbers. The next step gathers the rows in the graph."""

    steps: int
    tensors: Any
    rows: Array  # of `tensors`
    owner: Array  # each row's sequence


class LoopScorer(Scorer):
    """Scores the sequences of one batch."""

    def __init__(self, loop: StepwiseLoop) -> None:
        self._loop = loop

    def prepared(self, seqs: Seqs) -> Seqs:
        """The batch's sequences as a decoder gets them."""
        limits = np.clip(self._loop.limits, 0, 2**30).tolist()
        return [{**seq, "max_steps": limits[row], ROW: row} for row, seq in enumerate(seqs)]

    def initial_state(self, seqs: Seqs) -> _LoopState:
        rows = np.array([seq[ROW] for seq in seqs])
        return _LoopState(0, self._loop.first_state, rows, rows)

    def step(self, state: _LoopState, labels: Array) -> tuple[Array, _LoopState]:
        steps, tensors, rows, owner = state
        if steps == 0:
            log_probs = self._loop.first_log_probs[rows]
        else:
            log_probs, tensors = self._loop.step(tensors, steps - 1, rows, owner, labels)
            rows = np.arange(len(rows))
        # As with CTC, NaN costs a sequence its hypotheses, and leaves the other sequences alone.
        return np.where(np.isnan(log_probs), -np.inf, log_probs), _LoopState(steps + 1, tensors, rows, owner)

    def reorder(self, state: _LoopState, parents: Array) -> _LoopState:
        return state._replace(rows=state.rows[parents], owner=state.owner[parents])

    def join(self, first: _LoopState, second: _LoopState) -> _LoopState:
        raise Error("a loop's hypotheses must all be extended in each step, so their states cannot be joined")
