"""Which checkpoint a command uses, and with it which epoch's network."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace

from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.history import History, checkpoint_prefix, epoch_in
from tflayers.checkpoints.preloading import check_preloaded_labels, check_preloading, preloaded, preloads_for_use
from tflayers.checkpoints.record import check_record, read_record
from tflayers.config.loading import FOLDER_WEIGHTS, Config
from tflayers.datasets.description import DataDescription
from tflayers.errors import Error, listing
from tflayers.runtime.checkpoint_reader import main_file, need_checkpoint


@dataclass(frozen=True)
class SelectedCheckpoint:
    config: Config  # the stage that the checkpoint fits
    checkpoint: str | None  # None where `preload_from_files` gives every parameter
    epoch: int | None  # None for a checkpoint that is not the model's own
    data: DataDescription = field(default_factory=DataDescription)  # what the model's inputs and targets mean

    def __str__(self) -> str:
        return f"epoch {self.epoch}" if self.epoch else self.checkpoint or "the preloaded parameters"


def select_checkpoint(config: Config, epoch: int | None = None, checkpoint: str | None = None) -> SelectedCheckpoint:
    """Stops if the checkpoint's record says that it is another model than the config's."""
    chosen = _chosen(config, epoch, checkpoint)
    check_preloading(chosen.config, first_epoch=False, training=False)
    if chosen.checkpoint is None:
        given = preloaded(chosen.config, first_epoch=False, training=False)
        known = {*given, *chosen.config.plan.low_rank_factors}
        if missing := [name for name in chosen.config.plan.params if name not in known]:
            raise Error(
                f"the model has no checkpoint, and 'preload_from_files' does not give {listing(missing)}. "
                "Run tf-train first, or give --checkpoint."
            )
    data = data_of_config(chosen.config)
    if chosen.checkpoint and (record := read_record(chosen.checkpoint)):
        data = data.at_rates(record.data.rates)
        check_record(chosen.checkpoint, record, chosen.config, data)
        data = data | record.data | data.only(chosen.config.settings.allow_mismatch)
    check_preloaded_labels(chosen.config, data, first_epoch=False, training=False)
    return replace(chosen, data=data)


def _chosen(config: Config, epoch: int | None, checkpoint: str | None) -> SelectedCheckpoint:
    settings, overridden = config.settings, config.overridden
    if checkpoint is not None:
        return named_checkpoint(config, checkpoint, epoch)
    has_epochs = bool(settings.model and History(config.model).epochs)
    if epoch is not None and not has_epochs and _loads_own_weights(config):
        raise Error(f"{config.path} has one set of weights and no trained epochs. Leave out the epoch.")
    # In a config for training, `load` is where the run began, and `epoch` may be a loop's variable.
    meant = {name for name in ("load", "epoch") if settings.task != "train" or name in overridden}
    if has_epochs and "load" not in overridden and _loads_own_weights(config):
        meant.discard("load")
    if epoch is None:
        epochs = (settings.load_epoch, settings.epoch if "epoch" in meant else None)
        epoch = next((one for one in epochs if one and one > 0), None)
    elif has_epochs and "load" not in overridden:
        meant.discard("load")
    if settings.load and ("load" in meant or not has_epochs):
        return named_checkpoint(config, os.fspath(settings.load), epoch)
    if not has_epochs and epoch is None and preloads_for_use(config):
        return SelectedCheckpoint(config, None, None)
    history = History.of(config)
    epoch = history.choose(epoch)
    return SelectedCheckpoint(config.stage(epoch), history.checkpoint(epoch), epoch)


def _loads_own_weights(config: Config) -> bool:
    """Whether `load` is that of a model folder, and so where its fine-tuning began, whatever the task."""
    own = {os.path.realpath(os.path.join(os.path.dirname(path), FOLDER_WEIGHTS)) for path in config.script.paths}
    return os.path.realpath(config.settings.load or "") in own


def named_checkpoint(config: Config, name: str, epoch: int | None) -> SelectedCheckpoint:
    prefix = checkpoint_prefix(name)
    if not os.path.isfile(main_file(prefix)) and epoch and epoch in (other := History(prefix)).epochs:
        prefix = other.checkpoint(epoch)
    need_checkpoint(prefix)
    last = History(config.model).last_epoch if config.settings.model else 0
    return SelectedCheckpoint(
        config.stage(epoch or epoch_in(prefix) or last or config.settings.num_epochs or 1), prefix, None
    )
