"""`Recognizer`: what transcribing asks of a model. And the times of labels, from CTC or a transducer."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np

from tflayers.compiler.build_plan import warn_all
from tflayers.datasets.base import Array
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.alignment import best_path
from tflayers.decoding.decoder import Hypothesis
from tflayers.decoding.scorer import Seqs
from tflayers.errors import Error, show
from tflayers.inference.transcription.audio_input import AudioInput, FrameTimes
from tflayers.inference.transcription.joining import TimedLabel


def best_of(hypotheses: Sequence[Hypothesis]) -> Hypothesis:
    if not hypotheses:
        raise Error("the search found no hypothesis, as when the network's output is NaN")
    return hypotheses[0]


class Recognizer(abc.ABC):
    """Decodes short pieces of audio. Cutting and joining are the same for every kind of model."""

    audio: AudioInput
    spelling: Spelling
    end_label: int | None = None
    lacks_times: str | None = None
    """Why it gives no times, if it gives none."""
    fixed_window: float | None = None
    """The seconds to which the model pads every input, if it does."""
    batch_seconds = 60.0
    """The most audio in a batch, with the padding."""

    @abc.abstractmethod
    def recognize(self, seqs: Seqs) -> list[list[TimedLabel]]:
        """The labels of each sequence's text, with times from its own start. `audio` has made the sequences."""

    def prepare(self) -> None:  # noqa: B027
        """Does what is slow and may fail, and is no recording's fault."""

    def choose_language(self, language: str | None, *, translate: bool) -> None:
        if language is not None or translate:
            flag = "--translate" if language is None else f"--language {show(language)}"
            raise Error(f"{flag} is for multilingual models, and this one has no languages to choose")

    def shared_input(self) -> dict[str, Array]:
        """Further keys for the windows of a new recording."""
        return {}

    def best_labels(self, hypotheses: Sequence[Hypothesis]) -> list[int]:
        """Without those that only start or end a sentence."""
        best = best_of(hypotheses)
        if best.cut_off and self.end_label is not None:
            warn_all(["the decoder reached its 'max_seq_len', so words may be missing. Try a smaller --window."])
        labels = best.labels
        return self.spelling.content(labels[:-1] if labels[-1:] == [self.end_label] else labels)

    def timed(self, hypothesis: Hypothesis, times: FrameTimes) -> list[TimedLabel]:
        """For a transducer: each label lasts for the frame in which it was given."""
        assert hypothesis.frames is not None and hypothesis.probabilities is not None
        starts = (frame * times.shift + times.offset for frame in hypothesis.frames)
        found = zip(hypothesis.labels, starts, hypothesis.probabilities, strict=True)
        return self.without_affixes([TimedLabel(label, at, at + times.shift, sure) for label, at, sure in found])

    def without_affixes(self, labels: list[TimedLabel]) -> list[TimedLabel]:
        """Without the labels that only start or end a sentence."""
        numbers, prefix = [one.label for one in labels], self.spelling.prefix
        first = len(prefix) if numbers[: len(prefix)] == prefix else 0
        return labels[first : first + len(self.spelling.content(numbers))]

    def aligned(self, labels: Sequence[int], log_probs: Array, blank: int, times: FrameTimes) -> list[TimedLabel]:
        """By CTC's best path through them. A label's probability is the highest in its frames."""
        blank %= log_probs.shape[1]
        ends = {self.end_label, *self.spelling.prefix, *self.spelling.postfix}
        if unspoken := [one for one in ends - {blank, *labels} if one is not None and one < log_probs.shape[1]]:
            log_probs = log_probs.copy()
            log_probs[:, blank] = np.logaddexp.reduce(log_probs[:, [blank, *unspoken]], axis=1)
        found = None if blank in labels else best_path(log_probs, np.array(labels, np.int32), blank)
        if found is None:  # an attention decoder may give more labels than there are frames
            edges = np.linspace(0, len(log_probs), len(labels) + 1)
            starts, stops, peaks = edges[:-1], edges[1:], np.zeros(len(labels))
        else:
            path = found[0]
            (starts,) = ((path != blank) & (np.diff(path, prepend=blank) != 0)).nonzero()
            stops = ((path != blank) & (np.diff(path, append=blank) != 0)).nonzero()[0] + 1
            peaks = np.exp([log_probs[a:b, label].max() for a, b, label in zip(starts, stops, labels, strict=True)])
        seconds = ((frames * times.shift + times.offset).tolist() for frames in (starts, stops))
        return list(map(TimedLabel, labels, *seconds, peaks.tolist()))
