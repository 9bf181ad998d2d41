"""A network that predicts the next label of a text, as a scorer."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tflayers.compiler.streaming.plan import StreamPlan, obstacle_of, plan_stream
from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.compiler.streaming.timing import Pace
from tflayers.decoding.prediction import LmPrediction
from tflayers.decoding.rescoring import SentenceScorer
from tflayers.decoding.scorer import NO_LABEL, Array, Scorer, Seqs
from tflayers.errors import Error
from tflayers.runtime.batch import make_batch
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.streaming.batched_step import BatchedStep

SILENT, FORBIDDEN = -1, -2
"""For the classes of a search that the language model has no label for. It does not see a silent one."""

_CACHED_BYTES = 2**28
_BYTES_OF_AN_ARRAY = 200
_FRAMES_A_RUN = 4000
_SCORES_A_RUN = 2**23
_CACHED_TEXTS = 2**17


class _History(NamedTuple):
    """A text so far, in the language model's labels."""

    number: int
    labels: tuple[int, ...]
    state: list[Array]  # of the stream, with one row
    log_probs: Array  # of the next class of the search

    @property
    def nbytes(self) -> int:
        return 8 * len(self.labels) + sum(_BYTES_OF_AN_ARRAY + one.nbytes for one in (self.log_probs, *self.state))


class NextLabel:
    """Runs a language model on whole texts. `start` is the first label of the prediction's delayed key."""

    def __init__(self, net: CompiledNetwork, prediction: LmPrediction, start: int) -> None:
        self.net, self.prediction, self.start = net, prediction, start
        ports = [prediction.port, prediction.target]
        self._program = net.program(ports[0], net.plan, ports, lambda lowering: list(map(lowering.result, ports)))
        probe = [label % prediction.classes for label in (1, 2, 3, 4, 5, 6)]
        (_, (length,)), (targets, _) = self._run([probe])
        self.extra = int(length) - len(probe)
        """1 if the network adds the end label itself, and -1 if it does not predict the text's first label."""
        self.added_end = int(targets[0, length - 1]) if self.extra == 1 else None
        if abs(self.extra) > 1:
            raise Error(f"it makes {length} predictions for a text of {len(probe)} labels, not one for each")
        self._check_causal(probe)

    def after(self, texts: Sequence[Sequence[int]]) -> Array:
        """The log-probabilities of the label after each text."""
        texts, parts = [[*text, *[0] * (self.extra < 1)] for text in texts], []
        size = max(_FRAMES_A_RUN // max(1, *map(len, texts)), 1)
        for at in range(0, len(texts), size):
            (scores, lengths), _ = self._run(texts[at : at + size])
            parts.append(scores[np.arange(len(scores)), lengths - 1])
        return self.prediction.log_probs(np.concatenate(parts))

    def totals(self, texts: Sequence[Sequence[int]]) -> list[float]:
        """The log-probability of each whole text."""
        totals = []
        size = max(_SCORES_A_RUN // self.prediction.classes // max([1, *map(len, texts)]), 1)
        for at in range(0, len(texts), size):
            (scores, lengths), (targets, _) = self._run(texts[at : at + size])
            for own, labels, length in zip(scores, targets, lengths, strict=True):
                totals.append(float(self.prediction.log_probs(own[:length])[np.arange(length), labels[:length]].sum()))
        return totals

    def _run(self, texts: Sequence[Sequence[int]]) -> Any:
        key, delayed = self.prediction.key, self.prediction.delayed or ""
        seqs = [{key: list(text), delayed: [self.start, *text][:-1]} for text in texts]
        return self._program(make_batch(self._program.inputs, seqs, lambda _: "a hypothesis"), self.net.next_seed())

    def _check_causal(self, text: list[int]) -> None:
        """A prediction within a text must be what the labels before it give alone."""
        first = int(self.extra < 0)
        (scores, _), _ = self._run([text])
        alone = self.after([text[:length] for length in range(first, len(text))])
        within = self.prediction.log_probs(scores[0, : len(alone)])
        if np.isnan(within).any():
            raise Error("its predictions are NaN. Its training has diverged.")
        if not np.allclose(alone, within, rtol=5e-3, atol=5e-3):  # a GPU may multiply with ten bits
            raise Error(
                "it is not causal: its prediction of a label changes with that label or with later ones. Let it read "
                "the key 'delayed' or 'prev:output', with forward LSTMs and attention to the left only."
            )


class NeuralLmScorer(Scorer):
    """`columns` has the model's label for each class of the search, and `prefix` the labels before every text.

    A hypothesis's state is its history, so that hypotheses of any lengths can be joined. A model that can stream takes
    one step for each new label. Any other runs on the whole text again.
    """

    def __init__(self, model: NextLabel, columns: Array, prefix: Sequence[int]) -> None:
        self._model, self._columns, self._numbers = model, columns, itertools.count()
        # CTC search drops a hypothesis and finds it again, and tuning searches the same sequences many times.
        self._cache, self._cached_bytes = OrderedDict[tuple[int, int], _History](), 0
        stream, state = _stream_of(model), []
        self._step = None if stream is None else BatchedStep(stream, model.net.variables, model.net.target)
        # Without this key, the step that reads a label as the delayed one gives the next prediction.
        self._reads_target = stream is not None and model.prediction.key in stream.inputs
        if self._step:
            state = self._step.first_state
            if not self._reads_target:
                state = self._step(0, self._frames([0], [model.start]), state)[1]
            for length, label in enumerate(prefix):
                state = self._stepped(length, [[model.start, *prefix][length]], [label], state)[1]
        first = int(model.extra < 0)
        log_probs = model.after([prefix[:length] for length in range(first, len(prefix) + 1)])
        of_prefix = log_probs[np.arange(len(log_probs) - 1), list(prefix[first:])].sum()
        self._root = self._history(tuple(prefix), state, log_probs[-1] + of_prefix)

    def initial_state(self, seqs: Seqs) -> list[_History]:
        return [self._root] * len(seqs)

    def step(self, state: list[_History], labels: Array) -> tuple[Array, list[_History]]:
        own = np.where(labels == NO_LABEL, SILENT, self._columns[labels]).tolist()
        keys = [(history.number, label) for history, label in zip(state, own, strict=True)]
        before = dict(zip(keys, state, strict=True))
        found = {key: one for key, history in before.items() if (one := history if key[1] < 0 else self._cached(key))}
        groups: dict[object, list[tuple[int, int]]] = {}
        for key, history in before.items():
            if key not in found:
                place = self._step and min(len(history.labels), self._step.steady_from)
                groups.setdefault((place, *(one.shape for one in history.state)), []).append(key)
        for group in groups.values():
            extended = self._extended([before[key] for key in group], [label for _, label in group])
            for key, history in zip(group, extended, strict=True):
                found[key] = self._cache[key] = history
                self._cached_bytes += history.nbytes
        while self._cached_bytes > _CACHED_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return np.array([found[key].log_probs for key in keys]), [found[key] for key in keys]

    def _cached(self, key: tuple[int, int]) -> _History | None:
        if key in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def _extended(self, histories: list[_History], labels: list[int]) -> list[_History]:
        texts = [(*history.labels, label) for history, label in zip(histories, labels, strict=True)]
        if self._step:
            state = [np.concatenate(rows) for rows in zip(*(one.state for one in histories), strict=True)]
            last = [one.labels[-1] if one.labels else self._model.start for one in histories]
            log_probs, state = self._stepped(len(histories[0].labels), last, labels, state)
        else:
            log_probs, state = self._model.after(texts), []
        return [
            self._history(text, [one[row : row + 1].copy() for one in state], log_probs[row])
            for row, text in enumerate(texts)
        ]

    def _stepped(
        self, length: int, last: list[int], labels: list[int], state: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Adds `labels` to texts of that `length`, which end in `last`."""
        assert self._step is not None
        following = self._frames([0] * len(labels), labels)  # the next prediction does not depend on its own label
        if not self._reads_target:
            scores, state = self._step(length + 1, following, state)
        else:
            scores, state = self._step(length, self._frames(labels, last), state)
            if self._model.extra < 1:
                scores, _ = self._step(length + 1, following, state)
        return self._model.prediction.log_probs(scores[:, -1]), state

    def _frames(self, labels: list[int], delayed: list[int]) -> dict[str, Array]:
        return {self._model.prediction.key: np.array(labels), self._model.prediction.delayed or "": np.array(delayed)}

    def _history(self, labels: tuple[int, ...], state: list[Array], log_probs: Array) -> _History:
        by_label = np.concatenate([log_probs, [-np.inf, 0]])  # the last two are for FORBIDDEN and SILENT
        return _History(next(self._numbers), labels, state, by_label[self._columns].astype(np.float32))


class TextRescorer(SentenceScorer):
    """For a model with other units than the search's. `tokens_of` turns a hypothesis into the model's labels."""

    def __init__(self, model: NextLabel, classes: int, tokens_of: Callable[[Sequence[int]], list[int]]) -> None:
        super().__init__(classes)
        self._model, self._tokens_of = model, tokens_of
        self._known: dict[tuple[int, ...], float] = {}  # tuning finds the same texts many times

    def sentence_scores(self, sentences: Sequence[Sequence[int]]) -> list[float]:
        texts = [tuple(self._tokens_of(labels)) for labels in sentences]
        if len(self._known) > _CACHED_TEXTS:
            self._known.clear()
        new = sorted(set(texts) - self._known.keys(), key=len)
        self._known.update(zip(new, self._model.totals(new), strict=True))
        return [self._known[text] for text in texts]


def _stream_of(model: NextLabel) -> StreamPlan | None:
    """None unless a stream gives each prediction as soon as the labels before it are there."""
    name, port = "the prediction", model.prediction.port
    plan = replace(model.net.plan, ports={**model.net.plan.ports, name: port})
    flows = Flows(plan, [port])
    if obstacle_of(flows, name) or not (timing := flows.of[port].timing) or (model.extra and model.prediction.delayed):
        return None
    return plan_stream(plan, [name]) if timing.pace == Pace(lag=-model.extra, start=1 + (model.extra < 0)) else None
