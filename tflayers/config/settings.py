"""The globals of a config that tflayers reads, and those of the dialect that it does not."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from tflayers.config.data_settings import DataSettings
from tflayers.config.pretraining import Algorithm, Pretrain, Repetitions
from tflayers.config.schedule_settings import ScheduleSettings
from tflayers.config.training_settings import TrainingSettings
from tflayers.options import Count, Options, option


class NetworkSettings(Options):
    network: Any = option("The layers: a dict from name to options.", default=None)
    get_network: Callable[..., Any] | None = option(
        "`f(epoch, **_)` gives [each epoch's network](from-returnn.md#networks-that-change), instead of `network`.",
        default=None,
    )
    pretrain: bool | Literal["default"] | Pretrain = option(
        "Trains other networks first. A dict has [options](from-returnn.md#pretraining).", default=False
    )
    pretrain_construction_algo: Algorithm = option("For a `pretrain` that names none.", default="from_output")
    pretrain_repetitions: Repetitions = option("For a `pretrain` that gives none.", default=1)
    extern_data: Any = option("The template of each data key.", default=None)
    num_inputs: Any = option("Without `extern_data`, the number of features of `data`.", default=None)
    num_outputs: Any = option(
        "Without `extern_data`, the target's number of classes, or a dict by key of numbers, `(dim, 1)` for sparse, "
        "`(dim, 2)` for dense, or templates.",
        default=None,
    )
    sparse_input: bool = option("`num_inputs` counts classes.", default=False)
    behavior_version: Count = option("Chooses RETURNN's defaults of that version, up to 24.", default=0)
    target: str = option("The target of a loss that names none.", default="classes")


class Settings(NetworkSettings, DataSettings, TrainingSettings, ScheduleSettings):
    """A config's settings."""

    search_output_layer: str = option("The layer that `tflayers search` and `export --search` take.", default="output")
    task: str = option('`tf-train` needs "train". The other tasks are `tflayers` commands.', default="train")


def _each(names: str, *values: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), values)


# Settings that would change the result, each with the values besides None at which it does nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **_each(
        "get_model train_step forward_step preload_from_files "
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
    "tf_log_dir flat_net_construction "
    "debug_print_layer_output_template debug_add_check_numerics_on_output debug_add_check_numerics_ops "
    "debug_grad_summaries use_learning_rate_control_always learning_rate_control_error_measure "
    "learning_rate_control_relative_error_relative_lr learning_rate_control_min_num_epochs_per_new_lr "
    "newbob_multi_update_interval newbob_multi_num_epochs newbob_learning_rate_decay "
    "min_learning_rate newbob_relative_error_threshold newbob_relative_error_div_by_old".split()
)
