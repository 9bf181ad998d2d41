"""Counts each value's frames from those of the input alone, so that a stream has one counter."""

from __future__ import annotations

import functools
from typing import Any

from tflayers.compiler.streaming.timing import INPUT_FRAMES, Pace, Timing
from tflayers.lazy import tf
from tflayers.tensor import Dim
from tflayers.tensor.dim import evaluate


class FrameCounts:
    """A span is two int64: the frames before this step, and after it. No quotient is negative, as ONNX truncates."""

    def __init__(self, input_span: tf.Tensor, last: tf.Tensor) -> None:
        self._input = input_span
        self._ended = tf.logical_and([False, True], last)
        self._lengths: dict[Dim, Any] = {INPUT_FRAMES: input_span}
        self._ready: dict[Pace, tf.Tensor] = {Pace(): input_span}
        self._spans: dict[Timing, tf.Tensor] = {Timing(): input_span}
        self._new: dict[Timing, tf.Tensor] = {}

    def span(self, timing: Timing) -> tf.Tensor:
        if timing not in self._spans:
            self._spans[timing] = tf.where(self._ended, self.length(timing.length), self._at(timing.pace))
        return self._spans[timing]

    def new(self, timing: Timing) -> tf.Tensor:
        """How many frames this step brings."""
        if timing not in self._new:
            self._new[timing] = difference(self.span(timing))
        return self._new[timing]

    def length(self, dim: Dim) -> tf.Tensor:
        """The span, if the stream ended at each of its two points."""
        return evaluate(dim, self._lengths, tf.maximum)

    def _at(self, pace: Pace) -> tf.Tensor:
        if pace not in self._ready:
            given = self._input
            if pace.base is not None:
                given = functools.reduce(tf.minimum, map(self._at, pace.base.paces)) * pace.base.factor
                given = given if pace.base.chunk == 1 else given // pace.base.chunk * pace.base.chunk
            ready = tf.where(given >= pace.start, given + (pace.stride - 1 - pace.lag), tf.constant(0, tf.int64))
            self._ready[pace] = ready if pace.stride == 1 else ready // pace.stride
        return self._ready[pace]


def difference(span: tf.Tensor) -> tf.Tensor:
    return tf.cast(span[1] - span[0], tf.int32)
