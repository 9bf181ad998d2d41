"""Parameters that come from other checkpoints."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping

from tflayers.checkpoints.history import History, checkpoint_prefix
from tflayers.checkpoints.record import read_record
from tflayers.checkpoints.safetensors_reader import SAFETENSORS, SafetensorsReader
from tflayers.compiler.build_plan import warn_all
from tflayers.compiler.plan import Plan
from tflayers.config.loading import Config
from tflayers.config.settings.schedule import Preload
from tflayers.datasets.description import DataDescription, label_difference
from tflayers.errors import Error, closest, listing, located, show
from tflayers.runtime.batch import Array
from tflayers.runtime.checkpoint_reader import CheckpointReader, need_checkpoint

_LOAD = "setting 'load'"


def checkpoints_read_by(config: Config) -> list[str]:
    settings = config.settings
    names = [entry.filename for entry in (settings.preload_from_files or {}).values() if entry]
    names += [settings.import_model_train_epoch1 or "", settings.load or ""]
    plans = [config.plan, config.search_plan] if isinstance(config.plan, Plan) else []
    names += [one.stored_as[0] for plan in plans for one in plan.parameters.values() if one.stored_as]
    return [checkpoint_prefix(name) for name in names if name]


def _entries(config: Config, *, first_epoch: bool, training: bool) -> dict[str, Preload]:
    """The entries that apply, by their name in messages. An earlier one wins over a later one."""
    settings = config.settings
    applies = {"always": True, True: training and first_epoch, False: not training}
    entries = {
        f"setting 'preload_from_files', entry {show(key)}": entry
        for key, entry in sorted((settings.preload_from_files or {}).items())
        if entry and applies[entry.init_for_train]
    }
    if training and first_epoch:
        for name in ("import_model_train_epoch1", "load"):
            if filename := vars(settings)[name]:
                entries[f"setting {name!r}"] = Preload(filename=filename)
    return entries


def preloads_for_use(config: Config) -> bool:
    return bool(_entries(config, first_epoch=False, training=False))


def check_preloading(config: Config, *, first_epoch: bool, training: bool = True) -> None:
    """Checks the checkpoints to preload, as far as that needs no TensorFlow."""
    settings = config.settings
    if training and settings.load and settings.import_model_train_epoch1 and not History(config.model).epochs:
        raise Error(
            f"{config.path}: 'load' and 'import_model_train_epoch1' both say where training starts. Remove one."
        )
    for place, entry in _entries(config, first_epoch=first_epoch, training=training).items():
        with located(f"{config.path}: {place}"):
            if (path := os.fspath(entry.filename)).endswith(SAFETENSORS):
                SafetensorsReader([path])
            else:
                need_checkpoint(checkpoint_prefix(path))
            _stored_names(entry, _shapes(config))
        warn_all(f"{config.path}: {place}: {text}" for text in _idle_names(config, entry))


def _idle_names(config: Config, entry: Preload) -> Iterator[str]:
    """A misspelt name would let a parameter be loaded that was meant to be skipped, or be mapped."""
    for option in ("ignore_params", "ignore_params_prefixes", "var_name_mapping"):
        for given in sorted(vars(entry)[option] or ()):
            names = (name for stage in config.stages() for name in _shapes(stage))
            spelled = (one for name in names for one in (name, _without_prefix(entry, name)))
            if not any(
                one.startswith(given) if option == "ignore_params_prefixes" else one == given for one in spelled
            ):
                hint = f" Did you mean {near!r}?" if (near := closest(given, _shapes(config))) else ""
                yield f"{show(given)} in {option!r} fits no parameter, so it has no effect.{hint}"


def check_preloaded_labels(config: Config, data: DataDescription, *, first_epoch: bool, training: bool = True) -> None:
    """A checkpoint for another task may have any labels. The model's own labels in another order are an error."""
    for place, entry in _entries(config, first_epoch=first_epoch, training=training).items():
        if place == _LOAD:  # its record is compared as a whole
            continue
        record = read_record(prefix := checkpoint_prefix(entry.filename))
        theirs = [list(spelling.labels) for spelling in record.data.spellings.values()] if record else []
        for key, spelling in data.spellings.items():
            if list(spelling.labels) in theirs or key in config.settings.allow_mismatch:
                continue
            for labels in (labels for labels in theirs if set(labels) == set(spelling.labels)):
                raise Error(
                    f"{config.path}: {place}: {prefix} was trained with the labels of {key!r} in another order. It has "
                    f"{label_difference(spelling.labels, labels)}. Use its vocabulary. If no preloaded parameter "
                    f"depends on the labels, set allow_mismatch = [{key!r}]."
                )


def preloaded(
    config: Config, *, first_epoch: bool, training: bool = True, fresh: Collection[str] = ()
) -> dict[str, Array]:
    """The parameters that replace the first values, or those of the model's own checkpoint. `load` skips `fresh`."""
    shapes = _shapes(config)
    arrays: dict[str, Array] = {}
    for place, entry in _entries(config, first_epoch=first_epoch, training=training).items():
        with located(f"{config.path}: {place}"):
            names = {name: there for name, there in _stored_names(entry, shapes).items() if name not in arrays}
            names = {name: there for name, there in names.items() if place != _LOAD or name not in fresh}
            former = {**config.search_plan.former_param_names, **config.plan.former_param_names}
            arrays |= _read(entry, names, shapes, former)
    return arrays


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Without the low-rank updates. A checkpoint's own are merged into the weights that it gives."""
    plans = config.search_plan, config.plan
    factors = config.search_plan.low_rank_factors | config.plan.low_rank_factors
    return {name: shape for plan in plans for name, shape in plan.params.items() if name not in factors}


def _without_prefix(entry: Preload, name: str) -> str:
    return re.sub(rf"(^|(?<=/)){re.escape(entry.prefix)}", "", name, count=1)


def _stored_names(entry: Preload, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """From the name of each parameter that the entry loads to its name in the checkpoint."""
    mapping = entry.var_name_mapping or {}
    short = {name: there for name in shapes if (there := _without_prefix(entry, name)) != name or not entry.prefix}
    if not short and not entry.ignore_missing:
        raise Error(f"no parameter has the prefix {entry.prefix!r}. They are {listing(shapes)}.")
    skipped = tuple(entry.ignore_params_prefixes)
    return {
        name: mapping.get(name, mapping.get(there, there))
        for name, there in short.items()
        if not any(one in entry.ignore_params or one.startswith(skipped) for one in (name, there))
    }


def _read(
    entry: Preload, names: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]], former_names: Mapping[str, str]
) -> dict[str, Array]:
    path = checkpoint_prefix(entry.filename)
    stored = SafetensorsReader([path]) if path.endswith(SAFETENSORS) else CheckpointReader(path)
    if isinstance(stored, CheckpointReader):
        earlier = {name: _without_prefix(entry, former_names[name]) for name in names.keys() & former_names.keys()}
        stored.rename({names[name]: old for name, old in earlier.items() if old not in names.values()})
    found = {name: there for name, there in names.items() if there in stored.shapes}
    differences = [
        f"{there!r} is {stored.shapes[there]} there, and {name!r} is {shapes[name]} in the network"
        for name, there in found.items()
        if stored.shapes[there] != shapes[name]
    ]
    if not entry.ignore_missing and (missing := [there for name, there in names.items() if name not in found]):
        near = closest(missing[0], stored.shapes)
        differences.append(f"it lacks {listing(missing)}" + (f" (it has {near!r})" if near else ""))
    if differences:
        raise Error(
            f"the checkpoint {path} does not fit the network: {'; '.join(differences[:20])}. To load a part, "
            "use 'preload_from_files' with 'prefix', 'ignore_missing', 'ignore_params' or 'var_name_mapping'."
        )
    if not found and (names or not _stored_names(entry, shapes)):
        warn_all([f"nothing is preloaded from {path}: it has none of the parameters. Is 'prefix' right?"])
    return {name: stored.read(there) for name, there in found.items()}
