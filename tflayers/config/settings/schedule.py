"""The settings that change the learning rate, and say what a run starts from and keeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeAlias

from tflayers.config.settings.tasks import FileName, TaskSettings
from tflayers.errors import Error
from tflayers.options import Count, Limit, NonNegative, Options, Positive, PositiveInt, option

Number: TypeAlias = Annotated[float, Limit("a number", lambda x: not math.isnan(x))]
Names: TypeAlias = tuple[str, ...] | set[str] | frozenset[str]
Control: TypeAlias = Literal["constant", "newbob", "newbob_rel", "newbob_relative", "newbob_abs", "newbob_multi_epoch"]


class Preload(Options):
    """An entry of `preload_from_files`."""

    filename: FileName = option(
        "The checkpoint's path without its extension, such as `runs/net.080`, or a file that ends in `.safetensors`."
    )
    prefix: str = option(
        "Loads only the parameters whose names have this prefix, at the start or after a `/`. In the checkpoint, the "
        'names lack it: with "lm_", `lm_output/W` comes from `output/W`.',
        default="",
    )
    init_for_train: bool | Literal["always"] = option(
        "True loads the parameters before epoch 1. False loads them outside training, replacing the model's own "
        'values. "always" loads them whenever a run or a command starts.',
        default=False,
    )
    ignore_missing: bool = option(
        "Skips the parameters that the checkpoint lacks, instead of raising an error.", default=False
    )
    ignore_params: Names = option("The names of parameters to skip.", default=())
    ignore_params_prefixes: Names = option("Skips the parameters whose names start with one of these.", default=())
    var_name_mapping: Mapping[str, str] | None = option(
        "A dict from a parameter's name in the network to its name in the checkpoint.", default=None
    )

    unsupported = ("checkpoint_key", "custom_missing_load_func", "prefix_in_checkpoint")


class Cleanup(Options):
    """`cleanup_old_models`. The last checkpoint and the best always stay."""

    keep_last_n: Count = option("The number of latest checkpoints to keep.", default=2)
    keep_best_n: Count = option("The number of best checkpoints to keep, by each score and each error.", default=4)
    keep: tuple[Count, ...] | set[int] | frozenset[int] | range | None = option(
        "Further epochs to keep. By default these are [milestones](experiments.md#clean-up) that thin out as the run "
        "grows.",
        default=None,
    )


class ScheduleSettings(TaskSettings):
    learning_rate: NonNegative | None = option(
        "The learning rate. The loss is summed over the batch, not averaged.", default=None
    )
    learning_rates: tuple[NonNegative, ...] | Mapping[PositiveInt, NonNegative] | None = option(
        "A list with the learning rate of each epoch from epoch 1, or a dict by epoch. After the last one, "
        "`learning_rate_control` continues from that value.",
        default=None,
    )
    learning_rate_control: Control = option(
        'The "newbob" controls [lower the learning rate](experiments.md#lowering-it-on-a-plateau) when the score '
        "stops improving.",
        default="constant",
    )
    learning_rate_control_error_measure: str | tuple[str, ...] | None = option(
        "The [score](training.md#scores) that the control watches, by default the dev score. Of a list, the first "
        "that exists is used.",
        default=None,
    )
    learning_rate_control_relative_error_relative_lr: bool = option(
        "Divides the score's relative change by (the epoch's learning rate / `learning_rate`), so that a lower "
        "learning rate needs less improvement.",
        default=False,
    )
    learning_rate_control_min_num_epochs_per_new_lr: Count = option(
        "The control keeps each learning rate for at least this many epochs.", default=0
    )
    use_learning_rate_control_always: bool = option("Applies the control during pretraining too.", default=False)
    pretrain_learning_rate: NonNegative | None = option(
        "The learning rate during pretraining, by default `learning_rate`. It is not used with "
        "`use_learning_rate_control_always`.",
        default=None,
    )
    min_learning_rate: NonNegative = option("The control never lowers the learning rate below this.", default=0.0)
    newbob_learning_rate_decay: Positive | None = option(
        "The learning rate is multiplied by this when the score has improved too little. By default 0.5.", default=None
    )
    newbob_learning_rate_growth: Positive | None = option(
        "The learning rate is multiplied by this when the score has improved enough. By default 1.", default=None
    )
    learning_rate_decay: Positive | None = option("Another name for `newbob_learning_rate_decay`.", default=None)
    learning_rate_growth: Positive | None = option("Another name for `newbob_learning_rate_growth`.", default=None)
    newbob_relative_error_threshold: Number = option(
        "The score has improved too little if its relative change is above this. -0.01 asks for an improvement of 1%.",
        default=-0.01,
    )
    newbob_relative_error_grow_threshold: Number | None = option(
        'With "newbob_multi_epoch", the learning rate grows only if the relative change is also below this.',
        default=None,
    )
    newbob_relative_error_div_by_old: bool = option(
        "Computes the relative change by dividing by the old score instead of the new one.", default=False
    )
    newbob_error_threshold: Number = option(
        'With "newbob_abs", the score has improved too little if new - old is above this.', default=-0.01
    )
    newbob_multi_num_epochs: PositiveInt = option(
        'The number of epochs over which "newbob_multi_epoch" averages the change.', default=5
    )
    newbob_multi_update_interval: PositiveInt | None = option(
        '"newbob_multi_epoch" changes the learning rate only every this many epochs. By default '
        "`newbob_multi_num_epochs`.",
        default=None,
    )
    warmup_steps: Count = option("The learning rate rises linearly from zero over the first so many steps.", default=0)
    learning_rate_schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = option(
        'How the learning rate falls from step to step: "linear" and "cosine" reach zero at the end of `num_epochs`, '
        'and "inverse_sqrt" starts to fall after `warmup_steps`.',
        default="constant",
    )
    dynamic_learning_rate: Callable[..., Any] | None = option(
        "A function that returns [each step's learning rate](experiments.md#a-rate-for-each-step).", default=None
    )
    learning_rate_file: FileName | None = option(
        "RETURNN's file of learning rates and scores. It is read when a run starts, and extended after each epoch.",
        default=None,
    )
    calculate_exp_loss: bool = option(
        "Also reports the exponential of each score. For cross entropy, that is the perplexity.", default=False
    )
    preload_from_files: Mapping[str, Preload | None] | None = option(
        "Loads parameters from other checkpoints. It is a dict from names of your choice to "
        "[options](#preload_from_files).",
        default=None,
    )
    import_model_train_epoch1: FileName | None = option(
        "A checkpoint whose parameters are the initial values for epoch 1.", default=None
    )
    cleanup_old_models: bool | Cleanup = option(
        "Removes old checkpoints after each epoch. Give True, or a dict of [options](#cleanup_old_models).",
        default=False,
    )
    log: FileName | tuple[FileName, ...] | None = option(
        "Files that get a copy of what `tf-train` prints. In a name, `$date` is replaced by the start time.",
        default=None,
    )
    tf_log_dir: FileName | Literal[False] | None = option(
        "The folder for TensorBoard's logs, by default `<model>.tensorboard`. False turns them off.", default=None
    )

    def given_lr(self, epoch: int) -> float:
        """The learning rate without a control."""
        given = self.given_learning_rates()
        last = max((start for start in given if start <= epoch), default=None)
        rate = self.learning_rate if last is None else given[last]
        if rate is None:
            raise Error("the setting 'learning_rate' is missing. Add one, such as learning_rate = 0.001.")
        return rate

    def given_learning_rates(self) -> Mapping[int, float]:
        given = self.learning_rates or {}
        return dict(enumerate(given, 1)) if isinstance(given, tuple) else given
