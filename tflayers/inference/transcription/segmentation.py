"""Cuts a recording into windows that resemble the utterances on which models are trained."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tflayers.datasets.base import Array
from tflayers.inference.transcription.pauses import Loudness, Pause

# In seconds.
_LONG_PAUSE = 0.5  # always ends a window
_BREAK = 2.0  # takes its place where windows are filled
_SHORT_PAUSE = 0.25  # ends one that would be too long
_MARGIN = 0.3  # of a pause, which stays with the speech beside it
_OVERLAP = 4.0

_WINDOWS_IN_VIEW = 4


class AudioWindow(NamedTuple):
    start: int
    samples: Array
    overlap: int = 0
    """How many of its first samples the window before has too."""


def windows_in(
    blocks: Iterable[Array], rate: int, seconds: float, *, may_overlap: bool, fills: bool = False
) -> Iterator[AudioWindow]:
    """A recording of at most `seconds` is one window, or none if it is silent. The blocks' sizes do not matter.

    `fills` is for a model that was trained on whole windows, and takes as long for a short one.
    """
    cutter = _WindowCutter(rate, round(seconds * rate), may_overlap, fills)
    view, held, count = cutter.longest * _WINDOWS_IN_VIEW, [np.zeros(0, np.float32)], 0
    for block in blocks:
        held.append(block)
        if (count := count + len(block)) > view:
            samples = np.concatenate(held) if count > len(block) else block
            while len(samples) > view:
                before = cutter.position
                yield from cutter.cut(samples[:view], is_last=False)
                samples = samples[cutter.position - before :]
            held, count = [samples], len(samples)
    samples = np.concatenate(held)
    if cutter.position or count > cutter.longest:
        yield from cutter.cut(samples, is_last=True)
    elif not Loudness(samples, rate).is_silent:
        yield AudioWindow(0, samples)


class _WindowCutter:
    def __init__(self, rate: int, longest: int, may_overlap: bool, fills: bool) -> None:
        self.longest, self._rate, self._fills = longest, rate, fills
        self._margin = round(_MARGIN * rate)
        self._full_overlap = min(round(_OVERLAP * rate), longest // 3) * may_overlap
        self.position = 0  # where the next window may start
        self._overlap, self._loudest = 0, 0.0

    def cut(self, samples: Array, *, is_last: bool) -> Iterator[AudioWindow]:
        """`samples` starts at `position`. Unless they are the last, it leaves enough of them to see what follows."""
        loudness = Loudness(samples, self._rate, self._loudest)
        self._loudest, pauses, start = loudness.loudest, list(loudness.pauses()), 0
        while start < len(samples):
            if not self._overlap and (pause := next((one for one in pauses if one.begin <= start < one.end), None)):
                if is_last and pause.end == len(samples):
                    break
                # Zeros would spoil the normalisation of the features, so no margin has them.
                start = max(start, pause.end - self._margin, pause.on)
            if not is_last and start + 2 * self.longest > len(samples):
                break
            end, overlap = self._end(start, len(samples), pauses, loudness)
            yield AudioWindow(self.position + start, samples[start:end], self._overlap)
            start, self._overlap = end - overlap, overlap
        self.position += start

    def _end(self, start: int, total: int, pauses: list[Pause], loudness: Loudness) -> tuple[int, int]:
        """Where the window ends, and how much of it the next one repeats."""
        limit = start + self.longest
        cuts = []
        for begin, end, off, _ in pauses:
            if start + self._overlap < begin <= limit:
                seconds = (end - begin) / self._rate
                seconds = max(seconds, _LONG_PAUSE) if seconds >= _SHORT_PAUSE and off < end else seconds
                cuts.append((seconds, min(begin + self._margin, (begin + end) // 2, off, limit)))
        if long := [cut for seconds, cut in cuts if seconds >= (_BREAK if self._fills else _LONG_PAUSE)]:
            return long[0], 0
        if total <= limit:
            return total, 0
        if short := [one for one in cuts if one[0] >= _SHORT_PAUSE]:
            late = [one for one in short if self._fills and one[1] >= limit - self.longest // 3]
            return max(late or short)[1], 0
        if self._full_overlap:
            return limit, self._full_overlap
        return loudness.quietest(start + self.longest // 2, limit), 0
