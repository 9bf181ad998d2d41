"""Carries the checks of a loop's steps out of it: for each row, the first that failed."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.layers.core.build_context import Check
from tflayers.lazy import tf

_WIDTH = 3  # a check's number from 1, and the two values that its message may quote


class LoopChecks:
    def __init__(self) -> None:
        self._messages: list[tuple[str, ...]] = []

    def start(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.zeros([rows, _WIDTH], tf.int32)

    def after_step(self, faults: tf.Tensor, checks: Sequence[Check], live: tf.Tensor) -> tf.Tensor:
        """A row that is not `live` has ended, so that its values mean nothing."""
        self._messages = [check.parts for check in checks]
        for number, check in enumerate(checks, 1):
            columns = [tf.fill(tf.shape(live), number), *check.values, *[faults[:, 0]] * _WIDTH][:_WIDTH]
            faults = tf.where((live & ~check.holds & tf.equal(faults[:, 0], 0))[:, None], tf.stack(columns, 1), faults)
        return faults

    def as_checks(self, faults: tf.Tensor) -> list[Check]:
        number, *values = tf.unstack(faults, _WIDTH, axis=1)
        return [
            Check(tf.not_equal(number, index), parts, tuple(values[: len(parts) - 1]))
            for index, parts in enumerate(self._messages, 1)
        ]
