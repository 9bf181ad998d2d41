"""The files of a run: checkpoints, scores, learning rates and logs. Of several workers, only worker 0 has them."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from tflayers.checkpoints.cleanup import is_read_by, remove_old_checkpoints
from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.history import History, checkpoint_prefix
from tflayers.checkpoints.io import remove_checkpoint
from tflayers.checkpoints.new_vocabulary import VocabularyChange, vocabulary_change
from tflayers.checkpoints.preloading import check_preloaded_labels, check_preloading
from tflayers.checkpoints.record import ModelRecord, check_record, read_record
from tflayers.config.loading import Config
from tflayers.datasets.description import DataDescription
from tflayers.errors import Error
from tflayers.files import scratch_prefix
from tflayers.reporting.display import Display
from tflayers.reporting.logs import RunLog
from tflayers.runtime.checkpoint_reader import CheckpointReader, DamagedCheckpoint
from tflayers.training.locking import locked
from tflayers.training.resuming import (
    EpochPosition,
    MidEpochCheckpoints,
    check_start_epoch,
    first_snapshot,
    into_stage,
    read_snapshot,
)
from tflayers.training.schedule import LearningRateSchedule
from tflayers.training.trainer import Trainer
from tflayers.training.trainer_state import TrainerState, save_checkpoint

_PROVISIONAL = "tflayers/provisional"  # marks a checkpoint that `save_interval` keeps only while it is the newest


@contextmanager
def in_charge(config: Config, display: Display) -> Iterator[Chief]:
    """Locks the model's files. This needs no TensorFlow."""
    with ExitStack() as stack:
        stack.enter_context(locked(config.model, "model"))
        if lr_file := config.settings.learning_rate_file:
            stack.enter_context(locked(os.fspath(lr_file), "learning_rate_file"))
        yield Chief(config, stack.enter_context(RunLog(config)), display)


class Chief:
    def __init__(self, config: Config, log: RunLog, display: Display) -> None:
        self._config, self.log, self._display = config, log, display
        self.history, self._partials = History.of(config), MidEpochCheckpoints(config.model)
        if not self._partials.of_epoch(self.history.last_epoch + 1):
            self.history.changes.pop(self.history.last_epoch + 1, None)
        self._schedule = LearningRateSchedule(config, self.history)
        self._needs_progress = self._schedule.follows_progress
        self.data = DataDescription()  # what the model's inputs and targets mean
        self._new_labels = VocabularyChange()
        self._record: tuple[Config, ModelRecord] | None = None

    def check_start(self) -> None:
        """Finds errors now that would otherwise show after TensorFlow has loaded, or after an epoch."""
        epoch = self.history.last_epoch + 1
        deque(self._config.stages(), 0)
        if later := self._partials.after_epoch(epoch):
            raise Error(
                f"{later[-1]} lies within a later epoch than {epoch}, which this run would begin with. Give the 'load' "
                "or the checkpoints that it was started from, or choose another 'model' to train anew."
            )
        check_start_epoch(self._config, self.history, self._display)
        self._schedule.lr_of_epoch(epoch)
        check_preloading(self._config.stage(epoch), first_epoch=not self._resumable())
        with scratch_prefix(self.history.path) as probe:
            open(probe, "wb").close()

    def check_record(self, data: DataDescription, *, will_train: bool) -> None:
        """Stops if the checkpoint to go on from is another model's. `data` describes the training set."""
        config, last, self.data = self._config, self.history.last_epoch, data
        known, is_partial = self._resumable(), bool(self._partials.of_epoch(last + 1))
        prefix = known[-1] if known else checkpoint_prefix(config.settings.load or "")
        stage = config.stage(last + is_partial)
        check_preloaded_labels(config.stage(last + 1), data, first_epoch=not known)
        with self._telling_how_to_go_on(prefix):
            record = read_record(prefix) if prefix else None
        if not record:
            return
        data = data.at_rates(record.data.rates)
        self.data = record.data | data
        if stage.datasets.get("train") is not config.stage(last + 1).datasets.get("train"):
            data = data_of_config(stage).at_rates(record.data.rates)
        if not known and will_train:
            self._new_labels = vocabulary_change(record, stage, data)
            check_record(prefix, record, stage, data, self._new_labels.changed)
        elif check_record(prefix, record, stage, data):
            if not will_train:
                raise Error(
                    f"{config.path} has other losses than {prefix}, or differs as allow_mismatch lets it. No epoch is "
                    "left to train, and the recorded scores are those from before. Raise 'num_epochs', or run "
                    "`tflayers eval`."
                )
            self.history.note_change(model=1)
            self._display.say(f"The model or its losses have changed, so the best epoch is chosen from {last + 1} on.")

    def _record_of(self, epoch: int) -> ModelRecord:
        if self._record is None or self._record[0] is not self._config.stage(epoch):
            self._record = (stage := self._config.stage(epoch)), ModelRecord.of(stage, self.data)
        return self._record[1]

    def begin_stage(self, epoch: int, train: DataDescription, others: Sequence[DataDescription]) -> None:
        """Takes the record before any of the network's functions has run, and perhaps changed what it reads."""
        self.data, self._record = (self.data | train).beside(others), None
        self._record_of(epoch)

    def _resumable(self) -> list[str]:
        """The checkpoints that the run could resume from, the oldest first."""
        whole = [self.history.checkpoint(epoch) for epoch in sorted(self.history.epochs)]
        return whole + self._partials.of_epoch(self.history.last_epoch + 1)

    def read(self, epoch: int, prefix: str) -> tuple[TrainerState, EpochPosition | None]:
        with self._telling_how_to_go_on(prefix):
            return read_snapshot(self._config.stage(epoch), prefix, self._display)

    @contextmanager
    def _telling_how_to_go_on(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpoint as error:
            if (known := self._resumable())[-1:] != [prefix] or error.prefix != prefix:
                raise
            then = f"continues from {known[-2]}" if known[1:] else "starts anew"
            fix = f"Restore it, or move its files to another folder: the same command then {then}."
            raise Error(f"{error} {fix}") from error

    def start(self) -> tuple[TrainerState, EpochPosition, str | None]:
        """What the next epoch goes on from, and the checkpoint that should hold the optimizer's state for it."""
        last, known = self.history.last_epoch, self._resumable()
        stage, partials = self._config.stage(last + 1), self._partials.of_epoch(last + 1)
        if not known:
            self._partials.remove()
            for note in self._new_labels.notes:
                self._display.say(note)
            return first_snapshot(stage, self._new_labels.fresh), EpochPosition(1), None
        snapshot, position = self.read(last + bool(partials), known[-1])
        self._partials.remove(keep=partials)
        if partials and position:
            self._display.say(f"Resuming epoch {last + 1} after {position.batches:,} batches, from {known[-1]}.")
            return snapshot, position, known[-1]
        self._display.say(f"Resuming after epoch {last}, from {known[-1]}.")
        if (before := self._config.stage(last)) is stage:
            return snapshot, EpochPosition(last + 1), known[-1]
        return into_stage(before, stage, snapshot), EpochPosition(last + 1), None

    def lr_of_step(self, position: EpochPosition, step: int) -> float:
        if position.fraction is None and self._needs_progress:
            self._needs_progress = False
            self._display.warn(
                "the learning rate follows the progress within an epoch, which the training data does not tell, so "
                "it moves by whole epochs only. Give its sequences 'complete_frac', or it 'estimated_num_seqs'."
            )
        return self._schedule.lr_of_step(position.epoch, step, position.epoch - 1 + (position.fraction or 0.0))

    def save_partial(self, trainer: Trainer, position: EpochPosition) -> None:
        with self._telling_what_is_kept():
            if self.history.changes.get(position.epoch, {}).get("model"):  # the next run will not see the difference
                self.history.save()
            self._partials.save(trainer, self._record_of(position.epoch), position)

    def save_epoch(self, epoch: int, trainer: Trainer, scores: Mapping[str, float]) -> None:
        """Writes the scores before the checkpoint, because scores without a checkpoint are ignored."""
        settings = self._config.settings
        is_provisional = epoch % settings.save_interval and epoch != settings.num_epochs
        with self._telling_what_is_kept():
            self.history.record(epoch, {"learning_rate": self._schedule.lr_of_epoch(epoch), **scores})
            notes = {_PROVISIONAL: np.array(1)} if is_provisional else {}
            save_checkpoint(self.history.checkpoint(epoch), trainer, self._record_of(epoch), notes)
        self.history.epochs.append(epoch)
        self._partials.remove()

    def record(self, epoch: int, scores: Mapping[str, float]) -> None:
        with self._telling_what_is_kept():
            self.history.record(epoch, scores)

    def tidy(self) -> None:
        """What follows an epoch's scores. A run repeats it as it starts, in case the last one was killed here."""
        if not self.history.epochs or not os.path.exists(self.history.path):
            return
        self._partials.remove(keep=self._partials.after_epoch(self.history.last_epoch))
        with self._telling_what_is_kept():
            self.history.save_learning_rate_file()
        before = self.history.last_epoch - 1
        if before in self.history.epochs and before % self._config.settings.save_interval:
            prefix = self.history.checkpoint(before)
            if not is_read_by(self._config, prefix) and _PROVISIONAL in CheckpointReader(prefix).shapes:
                remove_checkpoint(prefix)
                self.history.epochs.remove(before)
        if removed := remove_old_checkpoints(self._config, self.history):
            self._display.say(f"Removed the checkpoints of these epochs: {', '.join(map(str, removed))}.")

    def what_is_kept(self) -> str:
        return "".join(f" The last checkpoint, {prefix}, is whole." for prefix in self._resumable()[-1:])

    @contextmanager
    def _telling_what_is_kept(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"{error}.{self.what_is_kept()} Mend that, and the same command continues.") from error
