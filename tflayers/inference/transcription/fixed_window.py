"""Recognises with a decoder whose input is padded to a fixed window, as Whisper's is, and guards against its habits.

Such a model invents words for noise, repeats a phrase without end, and skips speech.
"""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tflayers.compiler.plan import Plan, Port
from tflayers.datasets.base import Array
from tflayers.datasets.text.languages import language_code, languages_among
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.scorer import Seqs
from tflayers.decoding.search import hypotheses_of
from tflayers.errors import located
from tflayers.inference.transcription.attention_times import spans
from tflayers.inference.transcription.audio_input import AudioInput
from tflayers.inference.transcription.joining import TimedLabel
from tflayers.inference.transcription.pauses import Loudness
from tflayers.inference.transcription.recognizer import Recognizer
from tflayers.layers.constraints import FREE, ConstrainLabelsLayer, repeats_at_end
from tflayers.layers.log_mel import LogMelLayer

Decode: TypeAlias = Callable[[Seqs], list[dict[str, Array]]]
"""Gives each sequence's best labels and its details, by the names of their layers."""

_DETAILS = ("alignment", "confidence", "no_speech")  # layers of the decoder's unit
_TRANSCRIBE, _TRANSLATE = "<|transcribe|>", "<|translate|>"
_NO_SPEECH, _NO_SPEECH_IF_STEADY = 0.6, 0.3  # of the probability that nobody speaks
_UNLIKELY = math.exp(-1)  # of the labels' mean probability
_STOCK_PHRASE = 5  # labels, as in "Thank you."
_LEAST_HALVED = 6.0  # seconds
_LEAST_SKIPPED = 2.0  # seconds of speech
_LEAST_SKIPPED_LABELS = 4
_LEAST_ATTENTION = 0.25  # that the labels pay to a second of speech which they have heard
_IDLE_FRAMES = 2  # a head that has nothing to look for attends to the first frames
_IN_PAUSES = 0.05  # the factor on the weights there


@dataclass(frozen=True)
class FixedWindow:
    """What transcribing must know of such a decoder. An export stores it."""

    seconds: float
    max_steps: int | None
    max_repeats: int | None
    prompt_key: str | None
    prompt: list[int]
    details: dict[str, str]

    @classmethod
    def of(cls, plan: Plan, layer: str) -> FixedWindow | None:
        """None for any other kind of model."""
        port = hypotheses_of(plan, plan.port(layer))
        nodes = [plan.nodes[index] for index in plan.needed([port])]
        features = [node.layer for node in nodes if isinstance(node.layer, LogMelLayer) and node.layer.pad_to]
        if not features or (loop := plan.loops.get(plan.nodes[port.node].beam or "")) is None:
            return None
        max_repeats, key = None, None
        for node in nodes:
            if isinstance(rules := node.layer, ConstrainLabelsLayer):
                prompt = Port(plan.origin(node.refs[rules.prompt]).node) if rules.prompt else None
                key = next((key for key in plan.defaults if Port(plan.inputs[key]) == prompt), None)
                max_repeats = rules.max_repeats
        limit = getattr(plan.nodes[loop.limit.node].layer, "limit", None) if loop.limit else None
        default: Any = plan.defaults[key] if key else []
        return cls(
            (features[0].pad_to or 0) / features[0].sampling_rate,
            int(limit.text) if limit and limit.text.isdecimal() else None,
            max_repeats,
            key,
            default,
            {name: f"{loop.path}/{name}" for name in _DETAILS if f"{loop.path}/{name}" in plan.layers},
        )


class FixedWindowRecognizer(Recognizer):
    def __init__(
        self,
        model: FixedWindow,
        layer: str,
        audio: AudioInput,
        spelling: Spelling,
        decode: Decode,
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        self._model, self._layer, self._decode, self._prepare = model, layer, decode, prepare
        self.audio, self.spelling, self.fixed_window = audio, spelling, model.seconds
        self._prompt = model.prompt
        if "alignment" not in model.details:
            self.lacks_times = "times come from a layer 'alignment' in the decoder's unit, and the network has none"

    def prepare(self) -> None:
        self._prepare()

    def choose_language(self, language: str | None, *, translate: bool) -> None:
        ids, self._prompt = self.spelling.ids, list(self._model.prompt)
        languages = languages_among({self.spelling.labels[label]: label for label in self.spelling.special})
        tasks = [ids[name] for name in (_TRANSCRIBE, _TRANSLATE) if name in ids]
        for place, label in enumerate(self._prompt):
            if language is not None and (label == FREE or label in languages.values()):
                with located("--language"):
                    self._prompt[place], language = languages[language_code(language, languages)], None
            elif translate and label in tasks:
                self._prompt[place], translate = tasks[-1], False
        # A model that has the labels of languages, but none in its prompt, is for English.
        is_english = "en" in languages and (language or "").casefold() in ("en", "english")
        super().choose_language(None if is_english else language, translate=translate)

    def shared_input(self) -> dict[str, Array]:
        """The language that is detected is written into the prompt, so the later windows keep it."""
        return {self._model.prompt_key: np.array(self._prompt, np.int32)} if self._model.prompt_key else {}

    def recognize(self, seqs: Seqs) -> list[list[TimedLabel]]:
        found: dict[int, list[TimedLabel]] = {}
        while waiting := [row for row in range(len(seqs)) if row not in found]:
            first_rows: dict[int, int] = {}
            for row in waiting:
                prompt = seqs[row].get(self._model.prompt_key or "", ())
                first_rows.setdefault(id(prompt) if FREE in prompt else -1 - row, row)
            rows = list(first_rows.values())
            for row, result in zip(rows, self._decode([seqs[row] for row in rows]), strict=True):
                found[row] = self._checked(seqs[row], result)
        return [found[row] for row in range(len(seqs))]

    def _checked(
        self, seq: Mapping[str, Array], result: Mapping[str, Array], *, is_trial: bool = False
    ) -> list[TimedLabel]:
        """The labels of a window's text. Parts on which the search has failed are decoded again."""
        model, rate, labels = self._model, self.audio.rate, result[self._layer].tolist()
        details = {name: result[layer] for name, layer in model.details.items()}
        loudness, seconds = Loudness(samples := seq[self.audio.key].ravel(), rate), len(samples) / rate
        repeated = repeats_at_end(labels, model.max_repeats) if model.max_repeats else 0
        has_failed = bool(repeated) or len(labels) == model.max_steps
        steps = [
            step for step in range(len(model.prompt), len(labels) - repeated) if self.spelling.written(labels[step])
        ]
        if not steps:
            return []
        confidence = details.get("confidence", np.ones(len(labels)))
        no_speech = details["no_speech"][0] if "no_speech" in details else 0.0
        if loudness.is_steady and no_speech > _NO_SPEECH_IF_STEADY:
            return []
        if has_failed and seconds >= _LEAST_HALVED and not is_trial:
            return self._in_halves(seq, loudness)
        # Real speech can get a high `no_speech` too. What is invented is unlikely, or a short stock phrase.
        mean = math.exp(np.log(np.maximum(confidence[steps], 1e-30)).mean())
        if no_speech > _NO_SPEECH and (has_failed or mean < (no_speech if len(steps) <= _STOCK_PHRASE else _UNLIKELY)):
            return []
        if model.prompt_key and not is_trial:
            seq[model.prompt_key][:] = labels[: len(model.prompt)]
        found = [TimedLabel(labels[step], probability=float(confidence[step])) for step in steps]
        if "alignment" not in details:
            return found
        shift = model.seconds / details["alignment"].shape[1]
        is_speech = loudness.is_speech_at(np.arange(0, len(samples), shift * rate))
        weights = details["alignment"][steps, : len(is_speech)] * np.where(is_speech, 1, _IN_PAUSES)
        weights[:, :_IDLE_FRAMES] = 0
        for start, end in () if is_trial else _unattended(weights, is_speech, shift):
            margin = (end - start) / 8  # which may hold the neighbouring words, and what has misled the model
            if len(self._part(seq, start + margin, end - margin, is_trial=True)) >= _LEAST_SKIPPED_LABELS:
                return self._in_halves(seq, loudness)
        return self._timed(found, weights, shift)

    def _in_halves(self, seq: Mapping[str, Array], loudness: Loudness) -> list[TimedLabel]:
        count, rate = len(seq[self.audio.key]), self.audio.rate
        middle = loudness.quietest(count // 3, count * 2 // 3) / rate
        return self._part(seq, 0, middle) + self._part(seq, middle, count / rate)

    def _part(self, seq: Mapping[str, Array], start: float, end: float, *, is_trial: bool = False) -> list[TimedLabel]:
        """A trial only tells whether a part has words, so nothing in it is decoded again."""
        key, rate = self.audio.key, self.audio.rate
        part = {**seq, key: seq[key][round(start * rate) : round(end * rate)]}
        if Loudness(part[key].ravel(), rate).is_silent:
            return []
        labels = self._checked(part, self._decode([part])[0], is_trial=is_trial)
        return [one._replace(start=one.start + start, end=one.end + start) for one in labels]

    def _timed(self, labels: Sequence[TimedLabel], weights: Array, shift: float) -> list[TimedLabel]:
        """Punctuation is not said, and attends to the next word. So it gets no time, and no part in a confidence."""
        texts = (self.spelling.written(one.label).decode(errors="replace") for one in labels)
        said = [at for at, text in enumerate(texts) if not all(unicodedata.category(one)[0] in "PZ" for one in text)]
        frames = dict(zip(said, spans(weights[said]), strict=True)) if said else {}
        timed, end = [], frames[said[0]][0] if said else 0
        for at, one in enumerate(labels):
            start, end = frames.get(at, (end, end))
            timed.append(TimedLabel(one.label, start * shift, end * shift, one.probability if at in frames else 1.0))
        return timed


def _unattended(weights: Array, is_speech: Array, shift: float) -> list[tuple[float, float]]:
    """The starts and ends of the stretches of sound that the labels hardly attend to. Pauses do not count."""
    frames, span = np.flatnonzero(is_speech), np.ones(round(_LEAST_SKIPPED / shift))
    if len(frames) < len(span):
        return []
    is_low = np.convolve(weights.sum(0)[frames], span, "valid") < _LEAST_ATTENTION * _LEAST_SKIPPED
    runs = np.flatnonzero(np.diff(np.convolve(is_low, span) > 0.5, prepend=False, append=False)).reshape(-1, 2)
    return [(frames[first] * shift, (frames[end - 1] + 1) * shift) for first, end in runs]
