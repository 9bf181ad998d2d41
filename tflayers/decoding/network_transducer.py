"""A network's predictor and joiner as a `TransducerScorer`, so that any decoder can search with them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tflayers.compiler.transducer_search import TransducerSearchPlan
from tflayers.decoding.scorer import ROW, Array, Seqs, log_softmax
from tflayers.decoding.transducer import TransducerScorer
from tflayers.runtime.transducer_steps import WINDOW
from tflayers.runtime.transducer_stepwise import StepwiseTransducer


class _PredictorState(NamedTuple):
    arrays: dict[str, Array]
    owner: Array  # each row's sequence


class NetworkTransducer(TransducerScorer):
    """Scores the sequences of one batch."""

    def __init__(self, model: StepwiseTransducer, search: TransducerSearchPlan) -> None:
        self._model, self.blank, loss = model, search.blank, search.parts.loss
        self.one_label_per_frame, self.max_labels_per_frame = loss.one_label_per_frame, loss.max_labels_per_frame

    def prepared(self, seqs: Seqs) -> Seqs:
        """The batch's sequences as a decoder gets them."""
        lengths = self._model.lengths.tolist()
        return [{**seq, "transducer": self, "num_frames": lengths[row], ROW: row} for row, seq in enumerate(seqs)]

    def initial_state(self, seqs: Seqs) -> _PredictorState:
        owner = np.array([seq[ROW] for seq in seqs])
        return _PredictorState(self._model.first_state(owner), owner)

    def extend(self, state: _PredictorState, labels: Array) -> _PredictorState:
        return state._replace(arrays=self._model.extended(*state, labels))

    def log_probs(self, state: _PredictorState, frame: int) -> Array:
        return log_softmax(self._model.logits(*state, frame).astype(np.float64))

    def join(self, first: _PredictorState, second: _PredictorState) -> Any:
        """If the predictor keeps all labels, one of the states may have room for more."""
        width = max(one.arrays[WINDOW].shape[1] for one in (first, second))

        def widened(state: _PredictorState) -> _PredictorState:
            missing = width - (window := state.arrays[WINDOW]).shape[1]
            return state._replace(arrays=state.arrays | {WINDOW: np.pad(window, [(0, 0), (0, missing)])})

        return super().join(widened(first), widened(second))
