"""The settings of a training step and of a run."""

from __future__ import annotations

from os import PathLike
from typing import Any, Literal

from tflayers.config.optimizer_options import Adam, Positive, Sgd, parse_optimizer
from tflayers.options import Count, NonNegative, Options, Rate, Seed, option


class TrainingSettings(Options):
    model: str | PathLike[str] | None = option("The checkpoints' prefix.", default=None)
    num_epochs: Count | None = option("The last epoch.", default=None)
    optimizer: Any = option(
        '`{"class": "adam"}`, "adamw" or "sgd", with [options](#optimizers). By default SGD.', default=None
    )
    adam: bool = option("Without `optimizer`, chooses Adam.", default=False)
    momentum: Rate = option("Without `optimizer` or `adam`, the momentum of SGD.", default=0.0)
    optimizer_epsilon: Positive | None = option("Adam's `epsilon`, unless `optimizer` has one.", default=None)
    gradient_clip: NonNegative = option("Limits each gradient value to this. 0 is off.", default=0.0)
    gradient_clip_global_norm: NonNegative = option("Limits the norm of all gradients together.", default=0.0)
    stop_on_nonfinite_train_score: bool = option("If False, such a batch is reported and skipped.", default=True)
    random_seed: Seed = option("Decides the first parameters, the data's order and dropout.", default=1)
    device: Literal["cpu", "gpu"] | None = option(
        '"cpu" hides all GPUs. By default one is used if found.', default=None
    )

    def chosen_optimizer(self) -> Sgd | Adam:
        by_flags = {"class": "adam"} if self.adam else {"class": "sgd", "momentum": self.momentum}
        return parse_optimizer(by_flags if self.optimizer is None else self.optimizer, self.optimizer_epsilon)
