"""The settings of a training step and of a run."""

from __future__ import annotations

from os import PathLike
from typing import Any, Literal

from tflayers.config.settings.optimizers import Adam, Sgd, parse_optimizer
from tflayers.options import Count, NonNegative, Options, Positive, PositiveInt, Rate, Seed, option


class TrainingSettings(Options):
    model: str | PathLike[str] | None = option(
        "The path prefix of the checkpoints. With `runs/net`, epoch 1 is saved as `runs/net.001`.", default=None
    )
    num_epochs: Count | None = option(
        "The total number of epochs, including those that a resumed run has already done.", default=None
    )
    start_epoch: PositiveInt | Literal["auto"] = option(
        "The first epoch to train. The previous epoch's checkpoint must exist, and an epoch that exists is never "
        "trained again.",
        default="auto",
    )
    start_batch: Literal["auto", 0] = option(
        "Accepted for RETURNN's configs. A run always resumes at the batch where it stopped.", default="auto"
    )
    save_interval: PositiveInt = option("Keeps only every n-th epoch's checkpoint, and the newest.", default=1)
    save_interval_seconds: NonNegative = option(
        "The time between [checkpoints within an epoch](training.md#stopping-and-resuming). 0 turns them off.",
        default=180.0,
    )
    optimizer: Any = option(
        'A dict such as `{"class": "adam"}`, with the optimizer\'s [options](#optimizers). The classes are "adam", '
        '"adamw", "nadam" and "sgd". The default is SGD.',
        default=None,
    )
    adam: bool = option("Chooses Adam, if `optimizer` is not set.", default=False)
    nadam: bool = option("Chooses Nadam, if neither `optimizer` nor `adam` is set.", default=False)
    momentum: Rate = option("SGD's `momentum`, unless `optimizer` gives one.", default=0.0)
    optimizer_epsilon: Positive | None = option("Adam's `epsilon`, unless `optimizer` gives one.", default=None)
    accum_grad_multiple_step: Count = option(
        "Gradient accumulation: each update uses the sum of the gradients of this many steps.", default=1
    )
    gradient_noise: NonNegative = option(
        "The standard deviation of Gaussian noise that is added to each update's gradient.", default=0.0
    )
    gradient_clip: NonNegative = option(
        "Clips each value of the gradient to this magnitude. 0 turns it off.", default=0.0
    )
    gradient_clip_norm: NonNegative = option(
        "Clips each parameter's gradient to this norm. 0 turns it off.", default=0.0
    )
    gradient_clip_global_norm: NonNegative = option(
        "Clips the gradients of all parameters together to this norm. 0 turns it off.", default=0.0
    )
    mixed_precision: Literal["bfloat16", False, ""] | None = option(
        "Runs a training step's [large matrix multiplications and convolutions](performance.md#mixed-precision) in "
        "this type.",
        default=None,
    )
    recompute_activations: bool = option(
        "Saves memory in training by [computing activations again](performance.md#training-in-less-memory) for the "
        "gradients, instead of keeping them. Also known as gradient checkpointing.",
        default=False,
    )
    stop_on_nonfinite_train_score: bool = option(
        "Stops training if a loss or a gradient is NaN or infinite. If False, that batch is reported and skipped.",
        default=True,
    )
    random_seed: Seed = option(
        "The seed for the initial parameters, the order of the data, dropout and all other random numbers.", default=1
    )
    device: Literal["cpu", "gpu"] | None = option(
        '"cpu" hides all GPUs. By default, a GPU is used if there is one.', default=None
    )
    num_devices: PositiveInt | Literal["all"] = option(
        "The number of [GPUs that each process trains on](distributed.md).", default=1
    )
    trusted_network: bool = option(
        "Allows [training on several hosts](distributed.md). The workers then listen on the network, and anyone who "
        "reaches them can run code as you.",
        default=False,
    )
    worker_timeout_seconds: Positive = option("How long a worker waits for the other workers to start.", default=600.0)

    def chosen_optimizer(self) -> Sgd | Adam:
        flagged = "adam" if self.adam else "nadam" if self.nadam else "sgd"
        given = flagged if self.optimizer is None else self.optimizer
        return parse_optimizer(given, self.optimizer_epsilon, self.momentum)
