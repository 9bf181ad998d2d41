"""Where a run continues: checkpoints within an epoch, and the parameters that an epoch starts from."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from tflayers.checkpoints.history import History, checkpoint_prefix
from tflayers.checkpoints.io import (
    first_params,
    network_of,
    open_checkpoint,
    read_params,
    remove_checkpoint,
    shapes_of,
    unused_params,
)
from tflayers.checkpoints.param_transfer import carried_over
from tflayers.checkpoints.preloading import preloaded
from tflayers.checkpoints.record import ModelRecord
from tflayers.config.loading import Config
from tflayers.errors import Error, listing, located
from tflayers.reporting.display import Display
from tflayers.training.trainer import Trainer
from tflayers.training.trainer_state import TrainerState, read_progress, save_checkpoint

FORMAT_VERSION = 1
_POSITION = "tflayers/position"
_KEPT = 2  # so that there is one to go back to if the newest is damaged


@dataclass
class EpochPosition:
    """How far an epoch has come. It is plain data, and the same on every worker."""

    epoch: int
    batches: int = 0  # of all workers
    fraction: float | None = 0.0
    skipped: int = 0  # of those batches, for a loss that was not finite
    tallies: list[Any] = field(default_factory=list)  # each worker's summed scores. The name is a stored key.
    batching: dict[str, str] = field(default_factory=dict)  # what `batches` depends on

    def changed(self, batching: Mapping[str, str]) -> list[str]:
        """Only what both name counts, so that a version which knows more options still resumes."""
        return [name for name, value in batching.items() if self.batching.get(name, value) != value]


class MidEpochCheckpoints:
    """The checkpoints within an epoch, at `<model>.partial.<epoch>.<batches done>`. Listing needs no TensorFlow."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._folder, name = os.path.split(model)
        self._pattern = re.compile(rf"\.?{re.escape(name)}\.partial\.([0-9]+)\.([0-9]+)\.(index$|data-|unfinished)")

    def _files(self) -> dict[str, re.Match[str]]:
        files = os.listdir(self._folder or ".") if os.path.isdir(self._folder or ".") else []
        return {file: match for file in files if (match := self._pattern.match(file))}

    def _prefix(self, epoch: int, batches: int) -> str:
        return f"{self._model}.partial.{epoch:03}.{batches:06}"

    def of_epoch(self, epoch: int) -> list[str]:
        """The checkpoints within that epoch, the oldest first."""
        found = [int(one[2]) for one in self._files().values() if int(one[1]) == epoch and one[3] == "index"]
        return [self._prefix(epoch, batches) for batches in sorted(found)]

    def after_epoch(self, epoch: int) -> list[str]:
        later = sorted({int(one[1]) for one in self._files().values() if int(one[1]) > epoch})
        return [prefix for one in later for prefix in self.of_epoch(one)]

    def save(self, trainer: Trainer, record: ModelRecord, position: EpochPosition) -> None:
        prefix = self._prefix(position.epoch, position.batches)
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(position)})
        save_checkpoint(prefix, trainer, record, {_POSITION: np.frombuffer(text.encode(), np.uint8)})
        known = self.of_epoch(position.epoch)
        self.remove(keep=known[: known.index(prefix) + 1][-_KEPT:])

    def remove(self, keep: list[str] | None = None) -> None:
        """Removes all but `keep`, including the leftovers of a run that was killed while saving or removing one."""
        for file, match in self._files().items():
            if (prefix := self._prefix(int(match[1]), int(match[2]))) not in (keep or ()):
                remove_checkpoint(prefix)
                with contextlib.suppress(OSError):
                    os.remove(os.path.join(self._folder, file))


def check_start_epoch(config: Config, history: History, display: Display) -> None:
    wanted, last, load = config.settings.start_epoch, history.last_epoch, config.settings.load
    if isinstance(wanted, str) or wanted == last + 1:
        return
    with located(f"{config.path}: the setting 'start_epoch' is {wanted}"):
        if wanted > last + 1:
            raise Error(
                f"that needs the checkpoint {history.checkpoint(wanted - 1)}. Remove the setting, or add 'load'."
            )
        if load and history.checkpoint(last) == checkpoint_prefix(load):
            raise Error(f"'load' names epoch {last}. To start from it at epoch 1, use 'import_model_train_epoch1'.")
    display.warn(
        f"start_epoch is {wanted}, but the run continues after {history.checkpoint(last)}. "
        "To train epochs again, give the checkpoint before them as 'load', with another 'model'."
    )


def read_snapshot(stage: Config, prefix: str, display: Display) -> tuple[TrainerState, EpochPosition | None]:
    """A checkpoint to go on from, with its position if it lies within an epoch."""
    given, stored = preloaded(stage, first_epoch=False), open_checkpoint(prefix, stage)
    # RETURNN saves only what training needs.
    params = read_params(stored, stage, {*given, *(stage.search_plan.params.keys() - stage.plan.params.keys())})
    progress = read_progress(stored)
    position = _parsed(prefix, stored.read(_POSITION).tobytes()) if _POSITION in stored.shapes else None
    if unused := unused_params(stored, stage):
        display.warn(f"{prefix} has parameters that the network does not, so they are dropped: {listing(unused)}")
    if len(params) < len(shapes_of(stage)):
        params = network_of(stage, None).get_params() | given | params
    # What training changes is never preloaded twice, or a resumed run would differ from an unbroken one.
    changing = {name for name, one in stage.plan.parameters.items() if one.trainable or one.spec.statistic}
    return TrainerState(params | {name: given[name] for name in given.keys() - changing}, progress), position


def _parsed(prefix: str, text: bytes) -> EpochPosition:
    stored = json.loads(text)
    if (version := stored.pop("format_version")) > FORMAT_VERSION:
        raise Error(f"the checkpoint {prefix} has a position of format version {version}, from a newer tflayers.")
    return EpochPosition(**stored)


def first_snapshot(stage: Config, fresh: Collection[str]) -> TrainerState:
    """The parameters in `fresh` are not taken from `load`."""
    given = preloaded(stage, first_epoch=True, fresh=fresh)
    return TrainerState(first_params(stage, shapes_of(stage).keys() - given.keys()) | given)


def into_stage(before: Config, stage: Config, old: TrainerState) -> TrainerState:
    """The optimizer's state stays only if all the parameters do."""
    first_values = network_of(stage, None).get_params()
    params = carried_over(old.params, first_values, stage.copy_param_mode, plans=(before.plan, stage.plan))
    given = preloaded(stage, first_epoch=False)
    params |= {name: array for name, array in given.items() if params[name] is not old.params.get(name)}
    unchanged = params.keys() == old.params.keys() and all(params[name] is old.params[name] for name in params)
    return replace(old if unchanged else old.without_optimizer(), params=params)
