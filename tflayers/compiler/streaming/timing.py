"""When a value's frames are ready in a stream, and which input frames they read. Both compose from layers' reaches."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from tflayers.layers.core.reach import Reach
from tflayers.tensor import Dim
from tflayers.tensor.dim import owned_dim

INPUT_FRAMES = owned_dim(None, "stream", "frames")


@dataclass(frozen=True, eq=False)
class Base:
    """A count that no single `Pace` can express: the least of some, times a factor, in whole chunks."""

    paces: tuple[Pace, ...]
    factor: int = 1
    chunk: int = 1


class Pace(NamedTuple):
    """After n frames of `base`, or else of the input, `ceil((n - lag) / stride)` are ready. Below `start`, none is."""

    base: Base | None = None
    stride: int = 1
    lag: int = 0
    start: int = 1  # always above `lag` and 0

    def through(self, reach: Reach) -> Pace:
        pace = self if reach.factor == 1 else Pace(Base((self,), reach.factor))
        needed = max(reach.head * reach.factor, reach.delay + 1, 1)
        start = max(pace.start, pace.lag + (needed - 1) * pace.stride + 1)
        return Pace(pace.base, pace.stride * reach.stride, pace.lag + reach.delay * pace.stride, start)

    def in_chunks(self, size: int) -> Pace:
        """Frames that already come in such chunks wait no longer, so stacked layers look ahead as far as one."""
        are_whole = self.base and self.stride == 1 and self.base.chunk % size == self.lag % size == 0
        return self if size == 1 or are_whole else Pace(Base((self,), chunk=size))

    def needed(self, count: int) -> int:
        """The least number of input frames after which `count` are ready."""
        needed, seen, todo = 0, set(), [(self, count)]
        for pace, wanted in todo:  # which grows meanwhile
            given = max(pace.start, (wanted - 1) * pace.stride + pace.lag + 1)
            if (base := pace.base) is None:
                needed = max(needed, given)
            elif (base, given) not in seen:
                seen.add((base, given))
                todo += [
                    (one, math.ceil(math.ceil(given / base.chunk) * base.chunk / base.factor)) for one in base.paces
                ]
        return needed

    def slowest(self, other: Pace) -> Pace:
        if self[:2] == other[:2]:
            return self._replace(lag=max(self.lag, other.lag), start=max(self.start, other.start))
        for slow, fast in ((self, other), (other, self)):
            if slow.base and fast in slow.base.paces and slow.base.factor == 1 and slow.lag >= 0:
                return slow
        return Pace(Base((self, other)))


class Timing(NamedTuple):
    """Values with equal timings get equally many frames from every chunk."""

    pace: Pace = Pace()
    length: Dim = INPUT_FRAMES  # once the stream has ended

    def through(self, reach: Reach) -> Timing:
        return Timing(self.pace.through(reach), reach.out_dim(self.length)) if reach.slides else self


def common_timing(timings: Iterable[Timing]) -> Timing:
    """The timing of the frames that are ready in all of the values."""
    (pace, length), *others = dict.fromkeys(timings)
    for other in others:
        pace = pace.slowest(other.pace)
        length = length if other.length == length else length - (length - other.length)
    return Timing(pace, length)


class ReceptiveField(NamedTuple):
    """In input frames: frame j reads from `j * step - before` to `j * step + after`, and waits for `j * step + wait`.

    Those three may be infinite. A value that reads no frame has minus infinity for `before` and `after`. Where frames
    become ready a whole `chunk` at a time, each of the three holds for the frame of a chunk that has the largest.
    """

    step: Fraction = Fraction(1)
    before: Fraction | float = 0
    after: Fraction | float = 0
    wait: Fraction | float = 0
    chunk: Fraction = Fraction(0)

    def in_chunks(self, size: int, *, waits: bool) -> ReceptiveField:
        """Each frame reads its chunk of `size` frames. `waits` is false if those already arrive together."""
        if size == 1:
            return self
        others = (size - 1) * self.step
        wait, chunk = self.wait + others * waits, max(self.chunk, size * self.step)
        return ReceptiveField(self.step, self.before + others, min(self.after + others, wait), wait, chunk)

    def through(self, reach: Reach) -> ReceptiveField:
        if reach.before == reach.after == 0 and not reach.slides:
            return self
        unit = self.step / reach.factor
        before = math.inf if reach.before is None else self.before + unit * reach.before
        if reach.after is None:
            return ReceptiveField(unit * reach.stride, before, math.inf, math.inf)
        after, wait = self.after + unit * reach.after, self.wait + unit * reach.delay
        return ReceptiveField(unit * reach.stride, before, after, wait, self.chunk)

    @property
    def size(self) -> int | None:
        """The receptive field, or None if it has no limit."""
        if math.inf in (self.before, self.after):
            return None
        return math.floor(max(self.before + self.after, -1)) + 1

    @property
    def look_ahead(self) -> int | None:
        if self.wait == math.inf:
            return None
        return max(0, math.floor(self.wait) if self.step.denominator == 1 else math.ceil(self.wait))


def common_field(fields: Iterable[ReceptiveField]) -> ReceptiveField:
    steps, *others = zip(*fields, strict=True)
    return ReceptiveField(steps[0], *map(max, others))
