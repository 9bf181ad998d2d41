"""Transcribes many recordings of any length, in batches and in bounded memory."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from tflayers.datasets.audio.audio_io import read_blocks, resample
from tflayers.datasets.base import Array
from tflayers.datasets.prefetch import prefetched
from tflayers.errors import Error, ErrorList, located, show
from tflayers.inference.transcription.audio_input import float_samples
from tflayers.inference.transcription.joining import TimedLabel, join_overlapping
from tflayers.inference.transcription.recognizer import Recognizer
from tflayers.inference.transcription.segmentation import windows_in
from tflayers.inference.transcription.transcript import Transcript, splits_words, transcript_of
from tflayers.options import Limit, PositiveInt, convert_option

DEFAULT_WINDOW = 15.0
WindowSeconds: TypeAlias = Annotated[float, Limit("seconds, from 2 to 600", lambda x: 2 <= x <= 600)]
Audio: TypeAlias = str | os.PathLike[str] | Array

_PADDED_WINDOWS = 4  # in a batch
_POOL_SECONDS = 240.0  # are sorted by length, to make batches with little padding
_POOL_RECORDINGS = 256


class AudioSource(NamedTuple):
    name: str
    blocks: Callable[[int], Iterable[Array]]
    """Its samples at a given rate."""

    @classmethod
    def of_file(cls, path: str) -> AudioSource:
        return cls(path, functools.partial(read_blocks, path))


@dataclass
class _Recording:
    name: str
    duration: float = 0.0
    stretches: list[list[TimedLabel]] = field(default_factory=list)
    error: Error | None = None


@dataclass
class _Piece:
    owner: _Recording
    start: float
    seconds: float
    overlap: float
    seq: Mapping[str, Array]
    labels: Sequence[TimedLabel] = ()


class Transcriber:
    def __init__(
        self, recognizer: Recognizer, window: float | None, language: str | None, *, translate: bool = False
    ) -> None:
        self.recognizer, self._window = recognizer, window or recognizer.fixed_window or DEFAULT_WINDOW
        if self._window > (longest := recognizer.fixed_window or self._window):
            raise Error(f"--window is {self._window:g}, but the model reads at most {longest:g} seconds. Lower it.")
        recognizer.choose_language(language, translate=translate)

    def run(
        self, sources: Iterable[AudioSource], report: Callable[[float], None] = lambda seconds: None
    ) -> Generator[Transcript | Error, None, None]:
        """For each source in turn, its transcript or an error that names it. `report` gets the seconds done."""
        has_times, done = self.recognizer.lacks_times is None, 0.0
        with prefetched(self._pools(sources), lambda pool: pool, depth=1) as pools:
            for pieces, finished in pools:
                for batch in _batches(pieces, self.recognizer):
                    self.recognizer.prepare()
                    self._recognize(batch)
                    report(done := done + sum(piece.seconds - piece.overlap for piece in batch))
                for piece in pieces:
                    self._append(piece)
                for one in finished:
                    if one.error:
                        yield one.error.at(one.name)
                    else:
                        yield transcript_of(one.stretches, self.recognizer.spelling, one.duration, has_times=has_times)

    def _pools(self, sources: Iterable[AudioSource]) -> Iterator[tuple[list[_Piece], list[_Recording]]]:
        """Each with the recordings that have no pieces in a later one."""
        pieces, finished, seconds = list[_Piece](), list[_Recording](), 0.0
        for source in sources:
            recording = _Recording(source.name)
            try:
                for piece in self._pieces(source, recording):
                    pieces.append(piece)
                    if (seconds := seconds + piece.seconds) >= _POOL_SECONDS:
                        yield pieces, finished
                        pieces, finished, seconds = [], [], 0.0
            except Error as error:
                recording.error = error
            finished.append(recording)
            if len(finished) >= _POOL_RECORDINGS:
                yield pieces, finished
                pieces, finished, seconds = [], [], 0.0
        yield pieces, finished

    def _pieces(self, source: AudioSource, recording: _Recording) -> Iterator[_Piece]:
        audio, rate = self.recognizer.audio, self.recognizer.audio.rate

        def counted() -> Iterator[Array]:
            count = 0
            for block in source.blocks(rate):
                recording.duration = (count := count + len(block)) / rate
                yield block

        has_times, fills = self.recognizer.lacks_times is None, self.recognizer.fixed_window is not None
        shared = self.recognizer.shared_input()
        for one in windows_in(counted(), rate, self._window, may_overlap=has_times, fills=fills):
            seq = audio(one.samples, source.name) | shared
            yield _Piece(recording, one.start / rate, len(one.samples) / rate, one.overlap / rate, seq)

    def _recognize(self, batch: list[_Piece]) -> None:
        if not (batch := [piece for piece in batch if piece.owner.error is None]):
            return
        try:
            for piece, labels in zip(batch, self.recognizer.recognize([one.seq for one in batch]), strict=True):
                piece.labels = labels
        except Error as error:
            if len(batch) == 1:
                batch[0].owner.error = error
            for piece in batch if len(batch) > 1 else ():  # to find the recording at fault
                self._recognize([piece])

    def _append(self, piece: _Piece) -> None:
        start, stretches = piece.start, piece.owner.stretches
        labels = [one._replace(start=one.start + start, end=one.end + start) for one in piece.labels]
        if piece.overlap:
            splits = functools.partial(splits_words, self.recognizer.spelling)
            join_overlapping(stretches[-1], labels, start, start + piece.overlap, splits)
        else:
            stretches.append(labels)


def _batches(pieces: Sequence[_Piece], recognizer: Recognizer) -> Iterator[list[_Piece]]:
    """If the model pads all to one length, they stay in order."""
    is_padded = recognizer.fixed_window is not None
    remaining = sorted(pieces, key=lambda piece: 0 if is_padded else -piece.seconds)
    while remaining:
        size = _PADDED_WINDOWS if is_padded else max(int(recognizer.batch_seconds / remaining[0].seconds), 1)
        yield remaining[:size]
        del remaining[:size]


def transcribe_audio(
    recognizer: Recognizer,
    audio: Audio | Iterable[Audio],
    sample_rate: int | None,
    window: float | None,
    language: str | None,
    translate: bool,
) -> Any:
    """For `model.transcribe`: a transcript for one recording, and a list of them for several."""
    window = convert_option("window", window, WindowSeconds | None, "argument")
    language = convert_option("language", language, str | None, "argument")
    transcriber = Transcriber(
        recognizer, window, language, translate=convert_option("translate", translate, bool, "argument")
    )
    sample_rate = convert_option("sample_rate", sample_rate, PositiveInt | None, "argument")
    is_one = isinstance(audio, str | bytes | os.PathLike | np.ndarray | Mapping) or not isinstance(audio, Iterable)
    given: list[Any] = [audio] if is_one else list(audio)  # type: ignore[arg-type]
    if sample_rate and given and not any(isinstance(one, np.ndarray) for one in given):
        raise Error("'sample_rate' is for arrays of samples. A file says its own, so leave it out.")
    sources = [_source(one, "the samples" if is_one else f"recording {n}", sample_rate) for n, one in enumerate(given)]
    results, errors = list(transcriber.run(sources)), ErrorList()
    errors.add(*(one for one in results if isinstance(one, Error)))
    errors.raise_any()
    return results[0] if is_one else results


def _source(audio: object, name: str, sample_rate: int | None) -> AudioSource:
    if isinstance(audio, str | os.PathLike):
        return AudioSource.of_file(os.fsdecode(audio))
    if not isinstance(audio, np.ndarray):
        raise Error(f"transcribe takes a path, a NumPy array of samples, or a list of those, not {show(audio)}")
    if sample_rate is None:
        raise Error("an array does not say its sample rate. Give it, as in sample_rate=16000.")
    with located(name):
        samples = float_samples(audio)
    return AudioSource(name, lambda rate: [resample(samples, sample_rate, rate)])
