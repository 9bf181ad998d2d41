"""The globals of a config that tflayers reads, and those of the dialect that it does not."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from tflayers.config.pretraining import Algorithm, Pretrain, Repetitions
from tflayers.config.settings.data import DataSettings
from tflayers.config.settings.decoding import DecodingOptions
from tflayers.config.settings.fine_tuning import FineTuningSettings
from tflayers.config.settings.schedule import ScheduleSettings
from tflayers.config.settings.training import TrainingSettings
from tflayers.layers.core.target import Optimization
from tflayers.options import Count, Options, option


class NetworkSettings(Options):
    network: Any = option("The [network](networks.md): a dict from each layer's name to its options.", default=None)
    get_network: Callable[..., Any] | None = option(
        "Instead of `network`, a function `f(epoch, **_)` that returns [each epoch's "
        "network](from-returnn.md#networks-that-change).",
        default=None,
    )
    get_model: Callable[..., Any] | None = option(
        "Instead of `network`, a function `f(epoch, **_)` that returns a [module](frontend.md#configs).", default=None
    )
    train_step: Callable[..., Any] | None = option(
        "With `get_model`, a function `f(model, extern_data, **_)` that computes and marks the losses.", default=None
    )
    forward_step: Callable[..., Any] | None = option(
        "With `get_model`, a function `f(model, extern_data, **_)` that computes and marks the outputs.", default=None
    )
    pretrain: bool | Literal["default"] | Pretrain = option(
        "First trains smaller networks that grow into `network`. Give True, or a dict of "
        "[options](from-returnn.md#pretraining).",
        default=False,
    )
    pretrain_construction_algo: Algorithm = option(
        "The default for the option `construction_algo` of `pretrain`.", default="from_output"
    )
    pretrain_repetitions: Repetitions = option("The default for the option `repetitions` of `pretrain`.", default=1)
    extern_data: Any = option(
        "The [shape and type](#extern_data) of each data key. For [arrays](data.md#arrays), it can be inferred.",
        default=None,
    )
    num_inputs: Any = option("An older alternative to `extern_data`: the number of features of `data`.", default=None)
    num_outputs: Any = option(
        "An older alternative to `extern_data`: the target's number of classes, or a dict by data key. A value in "
        "the dict is a number, `(dim, 1)` for class indices, `(dim, 2)` for features, or an entry as in "
        "`extern_data`.",
        default=None,
    )
    sparse_input: bool = option(
        "Says that `data` holds class indices, so that `num_inputs` is the number of classes.", default=False
    )
    behavior_version: Count = option(
        "Selects the defaults of that version of RETURNN. The highest is 38. Use at least 24 for new work.", default=0
    )
    target: str = option("The data key that a loss uses as its target, unless its layer names one.", default="classes")


class Settings(NetworkSettings, DataSettings, TrainingSettings, ScheduleSettings, FineTuningSettings):
    """A config's settings."""

    search_output_layer: str = option(
        "The layer that `tflayers search` and `export --search` decode.", default="output"
    )
    decoding: DecodingOptions = option(
        "The beam, the language model and the weights that a search uses: a dict of [options](#decoding).",
        default={},
    )
    disabled_optimizations: tuple[Optimization, ...] = option(
        "[Optimisations](performance.md#optimisations) to switch off, to measure their effect or to track down a bug.",
        default=(),
    )
    allow_mismatch: tuple[str, ...] = option(
        "Layers and data keys that may [differ from the checkpoint's](training.md#a-deliberate-change) on purpose. "
        'The list may also hold "network" for all layers, and "behavior_version".',
        default=(),
    )
    task: str = option(
        '[What `tf-train` does](experiments.md#tasks): "train", "eval", "forward" or "search".', default="train"
    )


def _each(names: str, *values: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), values)


# Settings that would change the result, each with the values besides None at which it does nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **_each(
        "use_horovod distributed_tf adadelta adagrad adamax rmsprop "
        "decouple_constraints gradient_clip_avg_norm gradient_clip_global_norm_tag gradient_nan_inf_filter "
        "grad_norm_to_clip_to_zero maximize_grad_norm variance_reduction_steps max_pad_size seq_drop "
        "reset_updater_vars_mod_step param_variational_noise load_ignore_missing_vars reinit_network_each_epoch "
        "eval_output_file_per_seq output_per_seq_format forward_use_search "
        "dry_run use_dummy_datasets use_last_best_model inc_seq_length shuffle_batches online_shuffle_batches "
        "share_batches update_batch_size chunk_eval chunking_variance shuffle_frames_of_nseqs "
        "dataset_random_seed_offset dataset_pipeline lm_dataset_debug_limit_line_count enforce_min_len1 "
        "eval_use_train_flag train_in_eval eval_learning_rate search_train_network_layers pretrain_greedy "
        "extra_updates global_norm_tag param_dropout inf_value ctc_prior_file allow_random_model_init "
        "save_epoch1_initial_model startup_callback init_new_network_callback init_train_epoch_posthook "
        "epoch_start epoch_end load_model_post_hooks wrap_tf_session hyper_param_tuning "
        "torch_amp tf_amp jax_amp torch_distributed torch_batching torch_optimizer_step packed_batch_size "
        "num_allowed_consec_invalid_gradient_steps",
        False,
        "",
        {},
    ),
    "truncation": (0, -1, math.inf),
    "window": (0, 1),
    "default_input": ("data",),
    "default_float_dtype": ("float32",),
    "on_size_limit": ("ignore",),
    "pretrain_copy_output_layer": (True, "ifpossible"),
    "use_tensorflow": (True,),
    "tf_native_ctc_zero_infinity": (True,),
    "backend": ("tensorflow",),
}

# What to do instead, where that is more than to remove the setting.
FIXES = {
    "window": "Use the layers 'window' and 'merge_dims'.",
    **dict.fromkeys(("truncation", "on_size_limit"), "Use 'chunking'."),
    "chunk_eval": "Give the dataset its own option 'chunking'.",
    "dataset_random_seed_offset": "Give the dataset the option 'random_seed_offset'.",
    "default_input": "Name the key in each layer's 'from', as in 'data:key'.",
    "dry_run": "Use `tflayers check`.",
    "shuffle_batches": 'With batching = "random", the batches are shuffled.',
    **dict.fromkeys(("torch_amp", "tf_amp", "jax_amp"), "Use 'mixed_precision'."),
    "forward_use_search": "Use `tflayers search`.",
    "load_ignore_missing_vars": "Use 'preload_from_files' with 'ignore_missing'.",
    **dict.fromkeys(
        ("use_horovod", "distributed_tf", "torch_distributed"),
        "Remove it: workers come from --workers, TF_CONFIG or Slurm.",
    ),
    **dict.fromkeys(("adadelta", "adagrad", "adamax", "rmsprop"), "Use 'adam', 'nadam' or 'momentum'."),
}

# Settings that cannot change the result, but whose output a user would miss.
WARNED: dict[str, tuple[object, ...]] = _each(
    "debug_grad_summaries debug_objective_loss_summaries debug_print_layer_output store_metadata_mod_step "
    "debug_unnormalized_loss_summaries debug_print_layer_output_shape debug_shell_in_runner debug_save_updater_vars "
    "store_tf_profile wandb_opts stop_for_resubmission_when_low_time_left",
    False,
)

# Settings that cannot change the result.
IGNORED = frozenset(
    "cache_size multiprocessing update_on_device log_verbosity log_batch_size tf_log_memory_usage tf_session_opts "
    "flat_net_construction debug_print_layer_output_template debug_add_check_numerics_on_output "
    "debug_add_check_numerics_ops forward_batch_size search_do_eval need_data eval_batch_size "
    "debug_runtime_sanity_checks debug_rec_layer optimize_move_layers_out deterministic_train optimizer_use_locking "
    "conv_pad_seq_len_to_power restart_after_num_net_reinit check_unsupported_device log_grad_norm log_format "
    "watch_memory use_train_proc_manager torch_log_memory_usage torch_dataloader_opts model_outputs".split()
)
