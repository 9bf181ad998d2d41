"""The settings that change the learning rate, and say what a run starts from and keeps."""

from __future__ import annotations

from collections.abc import Mapping

from tflayers.errors import Error
from tflayers.options import NonNegative, Options, PositiveInt, option


class ScheduleSettings(Options):
    learning_rate: NonNegative | None = option("The rate, for a loss summed over the batch.", default=None)
    learning_rates: tuple[NonNegative, ...] | Mapping[PositiveInt, NonNegative] | None = option(
        "A rate for each epoch from 1, or a dict by epoch. The last one given goes on holding.", default=None
    )

    def rate_of(self, epoch: int) -> float:
        given = self.learning_rates or {}
        by_epoch = dict(enumerate(given, 1)) if isinstance(given, tuple) else given
        last = max((start for start in by_epoch if start <= epoch), default=None)
        rate = self.learning_rate if last is None else by_epoch[last]
        if rate is None:
            raise Error("the setting 'learning_rate' is missing. Add one, such as learning_rate = 0.001.")
        return rate
