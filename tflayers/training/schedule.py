"""The learning rate of each epoch and step."""

from __future__ import annotations

from tflayers.config.loading import Config
from tflayers.training.history import History


class Schedule:
    def __init__(self, config: Config, history: History) -> None:
        self._config, self._history = config, history

    def epoch_rate(self, epoch: int) -> float:
        return self._config.settings.rate_of(epoch)

    def step_rate(self, epoch: int, step: int, epoch_continuous: float) -> float:
        return self.epoch_rate(epoch)

    def save(self) -> None:
        self._history.save_rate_file()
