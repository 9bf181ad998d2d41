"""Carries the checks of a loop's steps out of it: for each row, the first that failed."""

from __future__ import annotations

from collections.abc import Sequence

from tflayers.layers.core.build_context import Check
from tflayers.lazy import tf

_WIDTH = 3  # a check's number from 1, and the two values that its message may quote


class LoopChecks:
    def __init__(self) -> None:
        self._numbers: dict[tuple[str, ...], int] = {}  # by message

    def start(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.zeros([rows, _WIDTH], tf.int32)

    def after_step(self, failed: tf.Tensor, checks: Sequence[Check], live: tf.Tensor | None) -> tf.Tensor:
        """A row that is not `live` has ended, so that its values mean nothing. None means that all are live."""
        for check in checks:
            number, earlier = self._numbers.setdefault(check.parts, len(self._numbers) + 1), failed[:, 0]
            columns = [tf.fill(tf.shape(earlier), number), *check.values, *[earlier] * _WIDTH][:_WIDTH]
            is_first = ~check.holds & tf.equal(earlier, 0)
            failed = tf.where((is_first if live is None else is_first & live)[:, None], tf.stack(columns, 1), failed)
        return failed

    def as_checks(self, failed: tf.Tensor) -> list[Check]:
        found, *values = tf.unstack(failed, _WIDTH, axis=1)
        return [
            Check(tf.not_equal(found, number), parts, tuple(values[: len(parts) - 1]))
            for parts, number in self._numbers.items()
        ]
