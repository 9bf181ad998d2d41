"""The settings of a training step and of a run."""

from __future__ import annotations

from os import PathLike
from typing import Any, Literal

from tflayers.config.settings.optimizers import Adam, Positive, Sgd, parse_optimizer
from tflayers.options import Count, NonNegative, Options, PositiveInt, Rate, Seed, option


class TrainingSettings(Options):
    model: str | PathLike[str] | None = option("The checkpoints' prefix.", default=None)
    num_epochs: Count | None = option("The last epoch.", default=None)
    start_epoch: PositiveInt | Literal["auto"] = option(
        "The first epoch. It needs the checkpoint before it, and never trains an existing one again.", default="auto"
    )
    start_batch: Literal["auto", 0] = option("A run always continues at the batch where it stopped.", default="auto")
    save_interval: PositiveInt = option("Only every n-th epoch's checkpoint is kept, and the newest.", default=1)
    save_interval_seconds: NonNegative = option(
        "The time between [checkpoints within an epoch](training.md#stopping-and-resuming). 0 is off.", default=180.0
    )
    optimizer: Any = option(
        '`{"class": "adam"}`, "adamw", "nadam" or "sgd", with [options](#optimizers). By default SGD.', default=None
    )
    adam: bool = option("Without `optimizer`, chooses Adam.", default=False)
    nadam: bool = option("Without `optimizer` or `adam`, chooses Nadam.", default=False)
    momentum: Rate = option("SGD's `momentum`, unless `optimizer` has one.", default=0.0)
    optimizer_epsilon: Positive | None = option("Adam's `epsilon`, unless `optimizer` has one.", default=None)
    accum_grad_multiple_step: Count = option("An update takes the sum of this many steps' gradients.", default=1)
    gradient_noise: NonNegative = option("The deviation of the noise added to each update's gradient.", default=0.0)
    gradient_clip: NonNegative = option("Limits each gradient value to this. 0 is off.", default=0.0)
    gradient_clip_norm: NonNegative = option("Limits the norm of each parameter's gradient.", default=0.0)
    gradient_clip_global_norm: NonNegative = option("Limits the norm of all gradients together.", default=0.0)
    mixed_precision: Literal["bfloat16", False, ""] | None = option(
        "Runs a training step's [large products](performance.md#mixed-precision) in that type.", default=None
    )
    stop_on_nonfinite_train_score: bool = option("If False, such a batch is reported and skipped.", default=True)
    random_seed: Seed = option("Decides the first parameters, the data's order and all noise.", default=1)
    device: Literal["cpu", "gpu"] | None = option(
        '"cpu" hides all GPUs. By default one is used if found.', default=None
    )
    num_devices: PositiveInt | Literal["all"] = option(
        "The [GPUs that each process trains on](distributed.md).", default=1
    )
    trusted_network: bool = option(
        "Lets [workers on several hosts](distributed.md) listen on the network, where anyone can run code in them.",
        default=False,
    )
    worker_timeout_seconds: Positive = option("How long a worker waits for the others to start.", default=600.0)

    def chosen_optimizer(self) -> Sgd | Adam:
        flagged = "adam" if self.adam else "nadam" if self.nadam else "sgd"
        given = flagged if self.optimizer is None else self.optimizer
        return parse_optimizer(given, self.optimizer_epsilon, self.momentum)
