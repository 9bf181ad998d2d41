"""From a config's globals to its settings and datasets, with every error collected."""

from __future__ import annotations

import inspect
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tflayers.config.pretraining import Pretrain
from tflayers.config.settings.schedule import ScheduleSettings
from tflayers.config.settings.schema import FIXES, IGNORED, UNSUPPORTED, WARNED, NetworkSettings, Settings
from tflayers.datasets.ordering import Ordering
from tflayers.errors import ErrorList, closest, listing
from tflayers.options import convert_option, field_types

KNOWN = (*Settings.fields, *UNSUPPORTED, *WARNED, *IGNORED)

_NEAR_MISS = 0.85
_OF_THE_RUN = (
    "device model num_epochs random_seed task start_epoch save_interval num_devices trusted_network "
    "worker_timeout_seconds lora"
)
_FOR_THE_WHOLE_RUN = frozenset(
    {*NetworkSettings.fields, *ScheduleSettings.fields, *_OF_THE_RUN.split()} - {"learning_rate"}
)

_OF_ANY_CONTROL = (
    "newbob_learning_rate_decay newbob_learning_rate_growth learning_rate_decay learning_rate_growth min_learning_rate "
    "learning_rate_control_error_measure learning_rate_control_min_num_epochs_per_new_lr"
)
_OF_RELATIVE_CONTROL = (
    "newbob_relative_error_threshold newbob_relative_error_div_by_old learning_rate_control_relative_error_relative_lr"
)
_SECOND_NAMES = {
    "newbob_learning_rate_decay": "learning_rate_decay",
    "newbob_learning_rate_growth": "learning_rate_growth",
}
_REPLACED_BY = {"network": "get_network", **dict.fromkeys(("num_inputs", "num_outputs", "sparse_input"), "extern_data")}
_OF_MULTI_EPOCH = "newbob_multi_num_epochs newbob_multi_update_interval newbob_relative_error_grow_threshold"


def near_misses(names: Mapping[str, Any], own: Collection[str]) -> list[str]:
    return [
        f"{name!r} is no setting. Did you mean {near!r}?"
        for name, value in names.items()
        if name not in KNOWN and name not in own and not isinstance(value, types.ModuleType | type)
        if (near := closest(name, KNOWN, _NEAR_MISS))
    ]


def idle_override(key: str) -> str:
    near = closest(key, KNOWN)
    hint = f"Did you mean {near!r}?" if near else f"The config can read it with config.value({key!r})."
    return f"++{key} is no setting, so it has no effect. {hint}"


def unknown_keyword(key: str) -> str:
    return f"{key!r} is no setting. " + (
        f"Did you mean {near!r}?" if (near := closest(key, KNOWN)) else "The settings reference lists them."
    )


def idle_settings(settings: Settings) -> list[str]:
    """Those that are set, but that another setting leaves without effect. RETURNN ignores them too."""
    control, optimizer = settings.learning_rate_control, settings.optimizer
    relative = control not in ("constant", "newbob_abs")
    with_control = f"with learning_rate_control = {control!r}"
    pretrain = settings.pretrain if isinstance(settings.pretrain, Pretrain) else Pretrain()
    own_ordering = _own_ordering(settings)
    needs = [
        ("adam nadam", optimizer is None, "beside 'optimizer'"),
        ("nadam", not settings.adam, "beside 'adam'"),
        ("momentum", settings.momentum == getattr(settings.chosen_optimizer(), "momentum", 0), "with this optimizer"),
        (
            "optimizer_epsilon",
            settings.optimizer_epsilon == getattr(settings.chosen_optimizer(), "epsilon", 0),
            "with this optimizer",
        ),
        (
            "pretrain_learning_rate pretrain_repetitions pretrain_construction_algo use_learning_rate_control_always",
            settings.pretrain,
            "without 'pretrain'",
        ),
        ("pretrain_repetitions", not pretrain.repetitions, "beside the options of 'pretrain'"),
        ("pretrain_construction_algo", not pretrain.construction_algo, "beside the options of 'pretrain'"),
        (
            "pretrain_learning_rate",
            not settings.use_learning_rate_control_always,
            "beside 'use_learning_rate_control_always'",
        ),
        ("batching", own_ordering in (None, settings.batching), "because the dataset 'train' has its own order"),
        (_OF_ANY_CONTROL, control != "constant", with_control),
        (_OF_RELATIVE_CONTROL, relative, with_control),
        ("newbob_error_threshold", control == "newbob_abs", with_control),
        (_OF_MULTI_EPOCH, control == "newbob_multi_epoch", with_control),
        *(
            (name, vars(settings)[first] in (None, vars(settings)[name]), f"beside {first!r}")
            for name, first in _SECOND_NAMES.items()
        ),
    ]
    causes: dict[str, str] = {}
    for names, has_effect, cause in needs:
        for name in () if has_effect else names.split():
            if vars(settings)[name] != Settings.fields[name].default:
                causes.setdefault(name, cause)
    if (pretrain.construction_algo or settings.pretrain_construction_algo) not in ("from_output", "from_input"):
        ends = [name for name in ("output_layers", "input_layers") if vars(pretrain)[name] != vars(Pretrain())[name]]
        causes |= dict.fromkeys(ends, "in 'pretrain' with this construction_algo")
    return [*_without_effect(causes), *_idle_in_datasets(settings)]


def _without_effect(causes: Mapping[str, str]) -> list[str]:
    idle = {cause: [name for name in causes if causes[name] == cause] for cause in causes.values()}
    return [f"{listing(names)} {'have' if names[1:] else 'has'} no effect {cause}" for cause, names in idle.items()]


def _own_ordering(settings: Settings) -> str | None:
    """None if the setting `batching` decides, or may: a plain function can return any dataset."""
    if (train := settings.train) is None or (callable(train) and not inspect.isgeneratorfunction(train)):
        return None
    from tflayers.datasets.factory import own_ordering  # here, because it imports every dataset class

    return own_ordering(train, settings.batching)


def _idle_in_datasets(settings: Settings) -> Iterator[str]:
    for name, options in _named_datasets(settings, ErrorList()).items():
        from tflayers.datasets.factory import idle_dataset_options  # here, because it imports every dataset class

        yield from (f"dataset {name!r}: {text}" for text in idle_dataset_options(options, settings.ordering_of(name)))


def missing(names: Mapping[str, Any], notes: Collection[str]) -> list[str]:
    """`notes` may hold a near miss of the name."""
    return [
        " ".join([f"the setting {name!r} is missing.", *(note for note in notes if repr(name) in note)])
        for name, *others in (("network", "get_network", "get_model"), ("extern_data", "num_outputs"))
        if all(names.get(one) is None for one in (name, *others))
    ]


def skipped(names: Mapping[str, Any]) -> list[str]:
    """Also those that another replaces. The config's `Settings` cannot tell these: they hold what was made of both."""
    replaced = {
        name: f"beside {other!r}"
        for name, other in _REPLACED_BY.items()
        if names.get(other) is not None and _active({name: (False, {})}, names)
    }
    unsupported = [f"the setting {name!r} is not supported, and is skipped" for name in _active(WARNED, names)]
    return unsupported + _without_effect(replaced)


def refused(names: Mapping[str, Any]) -> list[str]:
    return [
        f"the setting {name!r} is not supported. {FIXES.get(name, 'Remove it.')}"
        for name in _active(UNSUPPORTED, names)
        if names.get("get_model") is None or name not in ("backend", "use_tensorflow")  # a module fits any
    ]


def refused_changes(changes: Mapping[str, Any], names: Mapping[str, Any]) -> list[str]:
    def differs(name: str) -> bool:
        new, old = changes[name], names.get(name)
        return new is not old and not (isinstance(new, int | float | str) and repr(new) == repr(old))

    return [
        f"'#config' cannot change the setting {name!r}, which holds for the whole run. Remove it there."
        for name in changes
        if name in _FOR_THE_WHOLE_RUN and differs(name)
    ]


def _active(table: Mapping[str, tuple[object, ...]], names: Mapping[str, Any]) -> list[str]:
    def is_off(value: object, off: tuple[object, ...]) -> bool:
        return value is None or (isinstance(value, int | float | str | dict | list) and value in off)

    return [name for name, off in table.items() if not is_off(names.get(name), off)]


def read_settings(names: Mapping[str, Any], problems: ErrorList, only: Collection[str] = Settings.fields) -> Settings:
    """A setting with an error keeps its default, so that the rest can be checked."""
    values: dict[str, Any] = {}
    for name in Settings.fields:
        with problems.collecting():
            if (
                name in ("pretrain", "cleanup_old_models")
                and isinstance(names.get(name), dict | str)
                and not names[name]
            ):
                continue  # in the dialect, an empty dict is off
            if name in only and names.get(name) is not None:
                convert_option(name, names[name], field_types(Settings)[name], "setting")
                values[name] = names[name]
            elif name == "batch_size" and name in names:
                values[name] = None
    return Settings(**values)


def _named_datasets(settings: Settings, problems: ErrorList) -> dict[str, Any]:
    datasets = {name: options for name in ("train", "dev", "eval") if (options := vars(settings)[name]) is not None}
    for name, options in (settings.eval_datasets or {}).items():
        if name == "train" or name in datasets:
            problems.add(f"setting 'eval_datasets': the name {name!r} is taken. Use another, such as 'devtrain'.")
        else:
            datasets[name] = options
    return datasets


def read_datasets(settings: Settings, problems: ErrorList) -> dict[str, Any]:
    datasets = _named_datasets(settings, problems)
    for name, options in datasets.items():
        from tflayers.datasets.factory import check_dataset_options  # here, because it imports every dataset class

        with problems.collecting(f"dataset {name!r}"):
            check_dataset_options(options, settings.ordering_of(name))
    with problems.collecting("setting 'batching'"):
        Ordering.parse(settings.batching)
    return datasets
