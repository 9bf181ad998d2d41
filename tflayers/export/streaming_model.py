"""Runs the export of a stream's step, by the description that it carries."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tflayers.datasets.description import DataDescription
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.scorer import Seqs
from tflayers.errors import Error
from tflayers.export.description import spelled
from tflayers.export.formats import LoadedExport, load
from tflayers.export.formats.base import reading
from tflayers.export.streaming import KIND, StoredStep
from tflayers.inference.transcription.audio_input import AudioInput, raw_audio
from tflayers.inference.transcription.joining import TimedLabel
from tflayers.inference.transcription.live import DEFAULT_PAUSE, StepTimes, WordStream
from tflayers.inference.transcription.recognizer import Recognizer
from tflayers.inference.transcription.transcriber import Audio, transcribe_audio
from tflayers.options import convert_option
from tflayers.runtime.streaming.step_graph import SAMPLES, SEARCH_RESULTS
from tflayers.runtime.streaming.stream import StepFunction, Stream


def load_streaming(path: str | os.PathLike[str]) -> StreamingModel:
    """Loads what `tflayers export --streaming` wrote, in any format."""
    path = os.fspath(convert_option("path", path, str | os.PathLike[str], "argument"))
    loaded = load(path)
    if loaded.description.get("kind") != KIND:
        raise Error(f"{path} takes whole sequences. Load it with load_frozen, or export with --streaming.")
    with reading(path):
        return StreamingModel(loaded)


class StreamingModel:
    """An exported step. `tflayers.load_streaming` makes one."""

    def __init__(self, loaded: LoadedExport) -> None:
        self._loaded = loaded
        self._layers = StoredStep(loaded, [entry["name"] for entry in self.description["outputs"]]).outputs

    @property
    def description(self) -> Mapping[str, Any]:
        """What `tflayers inspect --json` prints."""
        return self._loaded.description

    def text(self, labels: Iterable[int], output: str | None = None) -> str:
        """Spells an output's labels as `tflayers search` does."""
        return spelled(self.description, labels, output)

    def stream(self, outputs: str | Sequence[str] | None = None) -> Stream:
        """As `Network.stream`. By default it gives the first layer that was exported, or the labels of its search."""
        outputs = self._layers[0] if outputs is None else outputs
        names = convert_option("outputs", [outputs] if isinstance(outputs, str) else outputs, list[str], "argument")
        return Stream(StoredStep(self._loaded, names), by_name=not isinstance(outputs, str))

    def stream_words(
        self, *, sample_rate: int | None = None, pause: float = DEFAULT_PAUSE, reset: bool = True
    ) -> WordStream:
        """As `Network.stream_words`, for an export with its search."""
        return WordStream(*self._speech(), sample_rate=sample_rate, pause=pause, reset=reset)

    def transcribe(
        self, audio: Audio | Iterable[Audio], *, sample_rate: int | None = None, window: float | None = None
    ) -> Any:
        """As `Network.transcribe`, for an export with its search."""
        return transcribe_audio(self.recognizer(), audio, sample_rate, window, None, False)

    def recognizer(self) -> Recognizer:
        return _StepRecognizer(*self._speech())

    def _speech(self) -> tuple[StepFunction, StepTimes, Spelling]:
        description = self.description
        with reading("the export"):
            if "speech" not in description or not (key := description["outputs"][0]["vocabulary"]):
                raise Error(
                    "the export does not lead from samples to labels with names. If its network was trained on a "
                    "dataset with the option 'audio', export it again with --streaming --search."
                )
            step = StoredStep(self._loaded, [one.name for one in SEARCH_RESULTS])
            return (
                step,
                StepTimes(**description["speech"]),
                DataDescription.from_json(description["record"]).spellings[key],
            )


class _StepRecognizer(Recognizer):
    """Each piece of audio is a stream of one chunk."""

    def __init__(self, step: StepFunction, times: StepTimes, spelling: Spelling) -> None:
        self._step, self._times, self.spelling = step, times, spelling
        self.audio = AudioInput(DataDescription(audio={SAMPLES.name: raw_audio(times.sample_rate)}), [SAMPLES.name], {})

    def recognize(self, seqs: Seqs) -> list[list[TimedLabel]]:
        results = (self._step([seq[SAMPLES.name].T], self._step.first_state(), last=True)[0] for seq in seqs)
        return list(map(self.without_affixes, map(self._times.labels, results)))
