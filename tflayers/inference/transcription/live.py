"""Words from audio that is still arriving."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tflayers.compiler.labels import labels_key
from tflayers.compiler.plan import Plan
from tflayers.config.loading import Config
from tflayers.datasets.audio.audio_io import resampler
from tflayers.datasets.base import Array
from tflayers.datasets.description import DataDescription
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.search import with_decoded_labels
from tflayers.errors import Error
from tflayers.inference.transcription.audio_input import AudioInput, float_samples
from tflayers.inference.transcription.joining import TimedLabel
from tflayers.inference.transcription.transcript import Word, counts_characters, words_of
from tflayers.options import Positive, PositiveInt, convert_option
from tflayers.runtime.network import CompiledNetwork
from tflayers.runtime.streaming.features import ChunkFeatures
from tflayers.runtime.streaming.step_graph import StepGraph
from tflayers.runtime.streaming.stream import StepFunction

DEFAULT_PAUSE = 1.0
_LONGEST_PUSH = 10  # seconds in one step, which bounds its memory


class StepTimes(NamedTuple):
    """For a step from samples to labels. Frame n starts at `frame_offset + n * frame_shift` seconds.

    New frames are ready only after `first_samples`, and after multiples of `step_samples` more.
    """

    sample_rate: int
    frame_shift: float
    frame_offset: float
    first_samples: int
    step_samples: int

    def labels(self, results: list[Array]) -> list[TimedLabel]:
        """From the outputs of a step."""
        labels, frames, probabilities = (one[0] for one in results[:3])
        starts = frames * self.frame_shift + self.frame_offset
        columns = labels, starts, starts + self.frame_shift, probabilities
        return list(map(TimedLabel, *(one.tolist() for one in columns)))


class SpeechStep:
    """The step from a config's samples to the labels of `layer`. Making it finds the errors that need no TensorFlow."""

    def __init__(self, config: Config, data: DataDescription, layer: str) -> None:
        graph = StepGraph.searching(config.search_plan, layer)
        self.audio = audio = AudioInput.of_config(config, data, graph.stream.inputs)
        if audio.has_functions:
            raise Error("a stream cannot run the 'pre_process' or 'post_process' of the option 'audio'. Use layers.")
        if audio.context > 1:
            raise Error("a stream cannot apply the setting 'context_window'. Use a window or a conv layer.")
        self.features = ChunkFeatures(data.audio[audio.key])
        plan = with_decoded_labels(config.search_plan, [layer], greedy=True)
        self.graph = replace(graph, features=self.features)
        self.times = self._times(plan)
        self._key, self._layer, self._data = labels_key(plan, plan.port(layer)), layer, data

    @property
    def spelling(self) -> Spelling:
        if self._key not in self._data.spellings:
            raise Error(f"the model has no names for the labels of {self._layer!r}. Give its target a 'vocab'.")
        return self._data.spellings[self._key or ""]

    def _times(self, plan: Plan) -> StepTimes:
        port = next(iter(self.graph.stream.outputs.values()))
        flow, times = self.graph.stream.flows.of[port], self.audio.frame_times(plan, port)
        assert flow.field and flow.timing and times
        frames = range(1, 2 * math.ceil(flow.field.chunk / flow.field.step + 1 / flow.field.step) + 2)
        first, *later = (self.features.samples_for(flow.timing.pace.needed(count)) for count in frames)
        return StepTimes(self.audio.rate, *times, first, math.gcd(*(one - first for one in later)) or 1)

    def words(self, net: CompiledNetwork, **options: Any) -> WordStream:
        return WordStream(
            net.traced_step(("words", self._layer), lambda: self.graph), self.times, self.spelling, **options
        )


class WordStream:
    """Turns the samples of one recording into words while they arrive. A model's `stream_words` makes one.

    Its attribute `paused` says whether the speaker has been silent for `pause` seconds since the last word.
    """

    def __init__(
        self,
        step: StepFunction,
        times: StepTimes,
        spelling: Spelling,
        *,
        sample_rate: int | None,
        pause: float,
        reset: bool,
    ) -> None:
        rate = convert_option("sample_rate", sample_rate, PositiveInt | None, "argument") or times.sample_rate
        self._pause: float = convert_option("pause", pause, Positive, "argument")
        self._resets = convert_option("reset", reset, bool, "argument")
        self._step, self._times, self._spelling = step, times, spelling
        self._resample, self._by_character = resampler(rate, times.sample_rate), counts_characters(spelling)
        self._state: list[Any] | None = step.first_state()
        self._waiting, self._count = np.zeros(0, np.float32), 0
        self._unfinished: list[TimedLabel] = []
        self._spoken_until, self._searched = math.inf, 0.0  # seconds
        self.paused = False

    def push(self, samples: Array) -> list[Word]:
        """Takes any number of mono samples, as int16 or as floats from -1 to 1. Returns the words they complete."""
        return self._heard(float_samples(np.asarray(samples)), last=False)

    def finish(self) -> list[Word]:
        """Ends the recording, and returns its last words."""
        words = self._heard(np.zeros(0, np.float32), last=True) + self._finished_words()
        self._state = None
        return words

    def _heard(self, samples: Array, *, last: bool) -> list[Word]:
        if self._state is None:
            raise Error("this stream has finished. For another recording, call stream_words() again.")
        self._waiting, words = np.concatenate([self._waiting, self._resample(samples, last)]), []
        # A step without new frames would cost nearly as much as one with, so the rest waits.
        while size := self._next_piece():
            words += self._stepped(size, last=False)
        return words + (self._stepped(len(self._waiting), last=True) if last else [])

    def _next_piece(self) -> int:
        """The samples for the next step. It never runs past a pause, so a reset does not depend on the chunks."""
        times = self._times
        seconds = min(self._pause, self._spoken_until + self._pause - self._searched) if self._resets else math.inf
        most = max(int(min(seconds, _LONGEST_PUSH) * times.sample_rate) // times.step_samples, 1)
        done, ready = map(self._rounds, (self._count, self._count + len(self._waiting)))
        end = times.first_samples + (min(ready, done + most) - 1) * times.step_samples
        return end - self._count if ready > done else 0

    def _rounds(self, samples: int) -> int:
        """How often frames may have become ready after so many samples."""
        return max((samples - self._times.first_samples) // self._times.step_samples + 1, 0)

    def _stepped(self, size: int, *, last: bool) -> list[Word]:
        assert self._state is not None
        times, piece = self._times, self._waiting[None, :size]
        results, self._state = self._step([piece], self._state, last=last)
        self._waiting, self._count = self._waiting[size:], self._count + size
        self._searched = int(results[3][0]) * times.frame_shift + times.frame_offset
        words = [word for label in times.labels(results) for word in self._added(label)]
        if self._is_pause(self._searched):
            words += self._finished_words()
            self.paused, self._spoken_until = True, math.inf
            if self._resets:
                self._state[-1] = self._step.first_state()[-1]
        return words

    def _is_pause(self, until: float) -> bool:
        return round(until - self._spoken_until, 3) >= self._pause

    def _added(self, label: TimedLabel) -> list[Word]:
        """The words that this label completes."""
        spelling = self._spelling
        written = b" " if label.label in (*spelling.prefix, *spelling.postfix) else spelling.written(label.label)
        words = self._finished_words() if written[:1].isspace() or self._is_pause(label.start) else []
        if written.strip():
            self._unfinished.append(label)
            self.paused, self._spoken_until = False, label.end
        elif label.label in spelling.postfix:  # no word follows it, so one in a pause needs a reset of its own
            self._spoken_until = min(self._spoken_until, label.end)
        return words + (self._finished_words() if written[-1:].isspace() or self._by_character else [])

    def _finished_words(self) -> list[Word]:
        labels, self._unfinished = self._unfinished, []
        return list(words_of(labels, self._spelling, math.inf, self._by_character))
