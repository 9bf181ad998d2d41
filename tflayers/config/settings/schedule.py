"""The settings that change the learning rate, and say what a run starts from and keeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeAlias

from tflayers.config.settings.tasks import FileName, TaskSettings
from tflayers.errors import Error
from tflayers.options import Count, Limit, NonNegative, Options, PositiveInt, option

Number: TypeAlias = Annotated[float, Limit("a number", lambda x: not math.isnan(x))]
Factor: TypeAlias = Annotated[float, Limit("a number above 0", lambda x: 0 < x < math.inf)]
Names: TypeAlias = tuple[str, ...] | set[str] | frozenset[str]
Control: TypeAlias = Literal["constant", "newbob", "newbob_rel", "newbob_relative", "newbob_abs", "newbob_multi_epoch"]


class Preload(Options):
    """An entry of `preload_from_files`."""

    filename: FileName = option("The checkpoint's prefix.")
    prefix: str = option(
        "Only parameters whose names have this at their start, or after a `/`, are loaded. The checkpoint has the "
        "names without it.",
        default="",
    )
    init_for_train: bool | Literal["always"] = option(
        'True loads before epoch 1. False loads outside training, over the model\'s own values. "always" loads '
        "whenever a run or a command starts.",
        default=False,
    )
    ignore_missing: bool = option("Skips the parameters that the checkpoint lacks.", default=False)
    ignore_params: Names = option("Parameters to skip.", default=())
    ignore_params_prefixes: Names = option("Skips the parameters whose names start with one of these.", default=())
    var_name_mapping: Mapping[str, str] | None = option(
        "From a parameter's name to its name in the checkpoint.", default=None
    )

    unsupported = ("checkpoint_key", "custom_missing_load_func", "prefix_in_checkpoint")


class Cleanup(Options):
    """`cleanup_old_models`. The last checkpoint and the best always stay."""

    keep_last_n: Count = option("How many of the newest epochs stay.", default=2)
    keep_best_n: Count = option("How many of the best epochs stay, for each score and error.", default=4)
    keep: tuple[Count, ...] | set[int] | frozenset[int] | range | None = option(
        "Epochs that stay. By default [ever sparser ones](experiments.md#clean-up).", default=None
    )


class ScheduleSettings(TaskSettings):
    learning_rate: NonNegative | None = option("The rate, for a loss summed over the batch.", default=None)
    learning_rates: tuple[NonNegative, ...] | Mapping[PositiveInt, NonNegative] | None = option(
        "A rate for each epoch from 1, or a dict by epoch. The control goes on from the last one given.", default=None
    )
    learning_rate_control: Control = option(
        "How the scores [change the rate](experiments.md#learning-rates).", default="constant"
    )
    learning_rate_control_error_measure: str | tuple[str, ...] | None = option(
        "The score that the control follows. Of a list, the first that exists. By default the dev score.", default=None
    )
    learning_rate_control_relative_error_relative_lr: bool = option(
        "Divides a relative change by the epoch's rate over `learning_rate`.", default=False
    )
    learning_rate_control_min_num_epochs_per_new_lr: Count = option(
        "A rate holds for at least this many epochs.", default=0
    )
    use_learning_rate_control_always: bool = option("The control also works during pretraining.", default=False)
    pretrain_learning_rate: NonNegative | None = option(
        "Otherwise, the rate of pretraining. By default `learning_rate`.", default=None
    )
    min_learning_rate: NonNegative = option("A decay never goes below this.", default=0.0)
    newbob_learning_rate_decay: Factor | None = option(
        "The factor when the score gained too little. By default 0.5.", default=None
    )
    newbob_learning_rate_growth: Factor | None = option("The factor otherwise. By default 1.", default=None)
    learning_rate_decay: Factor | None = option("Another name for `newbob_learning_rate_decay`.", default=None)
    learning_rate_growth: Factor | None = option("Another name for `newbob_learning_rate_growth`.", default=None)
    newbob_relative_error_threshold: Number = option("A relative change above this is too little gain.", default=-0.01)
    newbob_relative_error_grow_threshold: Number | None = option(
        'With "newbob_multi_epoch", the rate only grows at a change below this too.', default=None
    )
    newbob_relative_error_div_by_old: bool = option("A change is relative to the old score.", default=False)
    newbob_error_threshold: Number = option('The threshold of "newbob_abs".', default=-0.01)
    newbob_multi_num_epochs: PositiveInt = option('The epochs that "newbob_multi_epoch" averages over.', default=5)
    newbob_multi_update_interval: PositiveInt | None = option(
        "The epochs between its decisions. By default `newbob_multi_num_epochs`.", default=None
    )
    dynamic_learning_rate: Callable[..., Any] | None = option(
        "Gives [each step's rate](experiments.md#a-rate-for-each-step).", default=None
    )
    learning_rate_file: FileName | None = option("RETURNN's record of rates and scores: read, and kept.", default=None)
    calculate_exp_loss: bool = option("Also records each loss's exponential, such as a perplexity.", default=False)
    preload_from_files: Mapping[str, Preload | None] | None = option(
        "Takes parameters from [other checkpoints](#preload_from_files), by entries of any name.", default=None
    )
    import_model_train_epoch1: FileName | None = option("A checkpoint that epoch 1 starts from.", default=None)
    cleanup_old_models: bool | Cleanup = option(
        "Removes checkpoints after each epoch. A dict has [options](#cleanup_old_models).", default=False
    )
    log: FileName | tuple[FileName, ...] | None = option(
        "Files that get a copy of what `tf-train` prints. `$date` stands for the start time.", default=None
    )
    tf_log_dir: FileName | Literal[False] | None = option(
        "The folder for TensorBoard, by default `<model>.tensorboard`. False is off.", default=None
    )

    def rate_of(self, epoch: int) -> float:
        """The rate without a control."""
        given = self.given_rates()
        last = max((start for start in given if start <= epoch), default=None)
        rate = self.learning_rate if last is None else given[last]
        if rate is None:
            raise Error("the setting 'learning_rate' is missing. Add one, such as learning_rate = 0.001.")
        return rate

    def given_rates(self) -> Mapping[int, float]:
        given = self.learning_rates or {}
        return dict(enumerate(given, 1)) if isinstance(given, tuple) else given
