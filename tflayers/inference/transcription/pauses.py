"""Finds where nobody speaks: where the sound is faint, and no frequency band rises above its background."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tflayers.datasets.audio.log_mel import mel_energies
from tflayers.datasets.base import Array

_FRAME_SECONDS = 0.02
_BANDS = 8
_SMOOTHED_FRAMES = 5
_BACKGROUND_FRAMES = 75  # what a band holds for this long is no speech
_FLOOR_STEP, _FLOOR_STEPS = 25, 21  # but a note may be held, so the noise floor is what lasts for ten seconds
# As ratios of powers.
_RISE = 10 ** (7 / 10)
_ABOVE_FLOOR = 10 ** (20 / 10)
_BELOW_LOUDEST = 10 ** (-15 / 10)
_FAINT = 10 ** (-50 / 10)  # of full scale
_INAUDIBLE = 10 ** (-100 / 10)


class Pause(NamedTuple):
    """In samples. Its sound is switched off from `off` to `on`. If it never is, those are `end` and `begin`."""

    begin: int
    end: int
    off: int
    on: int


class Loudness:
    """The levels of some audio. `loudest` is the highest power of the recording before it."""

    def __init__(self, samples: Array, rate: int, loudest: float = 0.0) -> None:
        self._frame = size = max(round(rate * _FRAME_SECONDS), 1)
        self._length = len(samples)
        frames = samples[: len(samples) // size * size].reshape(-1, size).astype(np.float64)
        frames -= frames.mean(axis=1, keepdims=True)
        power = np.mean(frames**2, axis=1)
        self._power = _sliding(np.mean, power, _SMOOTHED_FRAMES)
        self.loudest = max(loudest, float(self._power.max(initial=0)))
        bands = _sliding(np.mean, mel_energies(frames, rate, _BANDS), _SMOOTHED_FRAMES) + _INAUDIBLE
        background = _lasting(bands, _BACKGROUND_FRAMES)
        coarse = _sliding(np.min, background, _FLOOR_STEP)[::_FLOOR_STEP]
        floor = _lasting(coarse, _FLOOR_STEPS).repeat(_FLOOR_STEP, axis=0)[: len(bands)]
        is_faint = self._power < max(self.loudest * _BELOW_LOUDEST, _FAINT)
        is_flat = np.mean(bands / background, axis=1) < _RISE
        is_held = (self._power >= _FAINT) & (background > floor * _ABOVE_FLOOR).any(axis=1)
        self._is_pause = is_faint & is_flat & ~is_held
        self.is_steady = bool(is_flat[_SMOOTHED_FRAMES:-_SMOOTHED_FRAMES].all())  # such as hum or hiss, however loud
        # Zeros amid a microphone's sound come from editing or a noise gate. Amid clean tones they are the background.
        is_sound = ~_sliding(np.any, power < _INAUDIBLE, 3)
        is_recorded = np.sum(is_sound & (power < self.loudest * _BELOW_LOUDEST)) > is_sound.sum() / 10
        self._is_off = (power < _INAUDIBLE) & is_recorded

    @property
    def is_silent(self) -> bool:
        """Also if it is too short for a word."""
        return len(self._is_pause) < 2 or bool(self._is_pause.all())

    def pauses(self) -> Iterator[Pause]:
        (edges,) = np.diff(self._is_pause, prepend=False, append=False).nonzero()
        for begin, end in edges.reshape(-1, 2).tolist():
            off, on = end, begin
            if len(frames := self._is_off[begin:end].nonzero()[0]):
                off, on = begin + int(frames[0]), begin + int(frames[-1]) + 1
                # Smoothing has shortened the pause.
                while off and self._is_off[off - 1]:
                    off -= 1
                while on < len(self._is_off) and self._is_off[on]:
                    on += 1
            places = min(begin, off), max(end, on), off, on
            yield Pause(*(self._length if at == len(self._is_pause) else at * self._frame for at in places))

    def is_speech_at(self, positions: Array) -> Array:
        """For each of these samples, whether it is in no pause."""
        return np.append(~self._is_pause, False).take((positions // self._frame).astype(int), mode="clip")

    def quietest(self, start: int, end: int) -> int:
        """The sample between these at which the power is least."""
        first = start // self._frame
        return (first + int(self._power[first : end // self._frame].argmin())) * self._frame + self._frame // 2


def _lasting(frames: Array, width: int) -> Array:
    """Without the rises that are shorter than `width`."""
    return _sliding(np.max, _sliding(np.min, frames, width), width)


def _sliding(reduce: Callable[..., Array], frames: Array, width: int) -> Array:
    if not len(frames):
        return frames
    padded = np.pad(frames, [(width // 2, width // 2), *[(0, 0)] * (frames.ndim - 1)], mode="reflect")
    return reduce(sliding_window_view(padded, width, axis=0), axis=-1)
