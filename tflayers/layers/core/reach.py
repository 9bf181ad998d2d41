"""`Reach`: which frames of its sources each frame of a layer reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tflayers.errors import Error, show
from tflayers.tensor import Data, Dim


@dataclass(frozen=True, kw_only=True)
class Reach:
    """Output frame j reads the source's frames from `j * stride - before` to `j * stride + after`. None is no limit.

    The default is a frame-wise layer. A stream runs `build` on overlapping pieces and keeps the frames that no cut has
    touched, so apart from the sequence's two ends, the layer must treat all positions alike.
    """

    before: int | None = 0
    after: int | None = 0
    stride: int = 1
    factor: int = 1
    """For upsampling: frame i of the source counts as the position `i * factor`."""
    extra: int = 0
    """T frames give `ceil((T * factor + extra) / stride)`."""
    head: int = 0
    """How many of the source's first frames the padding before it is made of."""
    tail: int = 0
    """How many of its last frames the padding after it is made of."""
    resumes: bool = False
    """The layer carries state from piece to piece instead, by `first_state` and `resume`."""
    chunk: int = 1
    """For a layer that resumes: each frame reads its whole chunk of so many, and `before` counts from its start.

    Every piece but the last then consists of whole chunks.
    """
    constant_parts: bool = False
    """Its outputs without a time axis do not depend on the frames."""
    obstacle: str | None = None
    """Why it cannot stream, and what to use instead."""

    def __post_init__(self) -> None:
        for name in ("before", "after", "stride", "factor", "extra", "head", "tail", "chunk"):
            value = getattr(self, name)
            if not isinstance(value, int) and not (value is None and name in ("before", "after")):
                raise Error(f"the {name!r} of a Reach must be a whole number, not {show(value)}")
        if min(self.stride, self.factor) < 1 or min(self.head, self.tail) < 0:
            raise Error("a Reach needs a 'stride' and a 'factor' from 1, and a 'head' and a 'tail' from 0")
        if self.resumes and (self.after, self.stride, self.factor, self.extra) != (0, 1, 1, 0):
            raise Error("a layer that resumes must give one frame for each of its source's, and read no later one")
        if self.chunk < 1 or (self.chunk > 1 and not self.resumes):
            raise Error("a Reach needs a 'chunk' from 1, and only a layer that resumes may have a larger one")

    @classmethod
    def everything(cls, obstacle: str) -> Reach:
        return cls(before=None, after=None, obstacle=obstacle)

    @property
    def delay(self) -> int:
        """A frame is ready once the source has this many more: it must have all it reads, and be sure to exist."""
        return max(self.after or 0, -self.extra)

    @property
    def slides(self) -> bool:
        """Whether its frames are other ones than the source's, or read those around them."""
        numbers = self.before, self.after, self.stride, self.factor, self.extra, self.head, self.tail
        return not self.resumes and numbers != (0, 0, 1, 1, 0, 0, 0)

    @property
    def overlaps(self) -> bool:
        """Whether it slides, and needs some frame of the source again after the step of a stream that brings it."""
        again = max(self.before or 0, 0) + self.delay > 0 or self.stride > 1 or self.head > 1 or self.tail > 0
        return self.slides and again

    def out_dim(self, time: Dim) -> Dim:
        return (time * self.factor + self.extra).ceildiv_right(self.stride)


class ReachContext(NamedTuple):
    """Given to `Layer.reach`."""

    path: str
    behavior_version: int
    time: Dim  # the axis of the sources that a stream runs along
    out: Data
