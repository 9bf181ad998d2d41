"""The globals of a config that tflayers reads, and those of the dialect that it does not."""

from __future__ import annotations

import math
from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, TypeAlias

from tflayers.config.optimizer_options import Positive
from tflayers.errors import Error
from tflayers.options import Count, NonNegative, Options, PositiveInt, Rate, Seed, option

Unlimited: TypeAlias = Literal[0, -1] | None


class Settings(Options):
    """A config's settings."""

    network: Any = option("The layers: a dict from name to options.")
    extern_data: Any = option("The template of each data key.")
    behavior_version: Count = option("Chooses RETURNN's defaults of that version, up to 24.", default=0)
    target: str = option("The target of a loss that names none.", default="classes")
    search_output_layer: str = option("The layer that `tflayers search` and `export --search` take.", default="output")
    train: Any = option("The training [dataset](data.md).", default=None)
    dev: Any = option("The dataset that is scored after each epoch, and that picks the best one.", default=None)
    eval: Any = option("A further dataset to score after each epoch.", default=None)
    eval_datasets: Mapping[str, Any] | None = option("More of those, by name.", default=None)
    batch_size: PositiveInt | Mapping[str, PositiveInt] | Unlimited = option(
        "The most padded frames in a batch, for every key or by key.", default=5000
    )
    max_seqs: PositiveInt | Unlimited = option("The most sequences in a batch.", default=None)
    batching: str = option("The training set's `seq_ordering`, if it has none.", default="random")
    model: str | PathLike[str] | None = option("The checkpoints' prefix.", default=None)
    num_epochs: Count | None = option("The last epoch.", default=None)
    optimizer: Any = option('`{"class": "adam"}`, "adamw" or "sgd", with [options](#optimizers).', default="sgd")
    adam: bool = option("Without `optimizer`, chooses Adam.", default=False)
    momentum: Rate = option("Without `optimizer` or `adam`, the momentum of SGD.", default=0.0)
    optimizer_epsilon: Positive | None = option("Adam's `epsilon`, unless `optimizer` has one.", default=None)
    learning_rate: NonNegative | None = option("The rate, for a loss summed over the batch.", default=None)
    learning_rates: tuple[NonNegative, ...] | Mapping[PositiveInt, NonNegative] | None = option(
        "A rate for each epoch from 1, or a dict by epoch. The last one given goes on holding.", default=None
    )
    gradient_clip: NonNegative = option("Limits each gradient value to this. 0 is off.", default=0.0)
    gradient_clip_global_norm: NonNegative = option("Limits the norm of all gradients together.", default=0.0)
    stop_on_nonfinite_train_score: bool = option("If False, such a batch is reported and skipped.", default=True)
    random_seed: Seed = option("Decides the first parameters, the data's order and dropout.", default=1)
    device: Literal["cpu", "gpu"] | None = option(
        '"cpu" hides all GPUs. By default one is used if found.', default=None
    )
    task: str = option('`tf-train` needs "train". The other tasks are `tflayers` commands.', default="train")

    def rate_of(self, epoch: int) -> float:
        given = self.learning_rates or {}
        by_epoch = dict(enumerate(given, 1)) if isinstance(given, tuple) else given
        last = max((start for start in by_epoch if start <= epoch), default=None)
        rate = self.learning_rate if last is None else by_epoch[last]
        if rate is None:
            raise Error("the setting 'learning_rate' is missing. Add one, such as learning_rate = 0.001.")
        return rate


def _each(names: str, *values: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), values)


# Settings that would change the result, each with the values besides None at which it does nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **_each(
        "pretrain pretrain_construction_algo get_network get_model train_step forward_step preload_from_files "
        "import_model_train_epoch1 load load_epoch epoch dynamic_learning_rate context_window use_horovod "
        "distributed_tf nadam adadelta adagrad rmsprop decouple_constraints gradient_noise "
        "gradient_clip_norm gradient_clip_avg_norm gradient_nan_inf_filter grad_norm_to_clip_to_zero "
        "maximize_grad_norm variance_reduction_steps min_seq_length mixed_precision "
        "max_pad_size batch_size_dev seq_drop reset_updater_vars_mod_step param_variational_noise",
        False,
        "",
        {},
    ),
    **_each("max_seq_length chunking truncation", 0, -1, math.inf, "0", "0:0", "", {}),
    **_each("window accum_grad_multiple_step", 0, 1),
    **_each("start_epoch start_batch", "auto"),
    "learning_rate_control": ("constant",),
    "use_tensorflow": (True,),
    "backend": ("tensorflow",),
}

# Settings that cannot change the result, but whose files or output a user would miss.
WARNED: dict[str, tuple[object, ...]] = {
    **_each("learning_rate_file log cleanup_old_models calculate_exp_loss", False, "", []),
    "save_interval": (1,),
}

# Settings that cannot change the result, or only together with one that is refused.
IGNORED = frozenset(
    "cache_size multiprocessing update_on_device log_verbosity log_batch_size tf_log_memory_usage tf_session_opts "
    "tf_log_dir flat_net_construction num_inputs num_outputs pretrain_repetitions "
    "debug_print_layer_output_template debug_add_check_numerics_on_output debug_add_check_numerics_ops "
    "debug_grad_summaries use_learning_rate_control_always learning_rate_control_error_measure "
    "learning_rate_control_relative_error_relative_lr learning_rate_control_min_num_epochs_per_new_lr "
    "newbob_multi_update_interval newbob_multi_num_epochs newbob_learning_rate_decay "
    "min_learning_rate newbob_relative_error_threshold newbob_relative_error_div_by_old".split()
)
