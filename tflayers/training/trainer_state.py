"""What a checkpoint holds of a trainer: the parameters, the step and the optimizer's state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tflayers.checkpoints.io import OPTIMIZER, STEP, save_arrays
from tflayers.checkpoints.record import ModelRecord
from tflayers.lazy import tf
from tflayers.runtime.batch import Array
from tflayers.runtime.checkpoint_reader import LORA_SCALE, CheckpointReader
from tflayers.training.optimizers import slot_names
from tflayers.training.trainer import Trainer

_UPDATES, _ACCUMULATED_STEPS = f"{OPTIMIZER}updates", f"{OPTIMIZER}accumulated_steps"
_CARRIED = f"{OPTIMIZER}carried/"


def _slots(trainer: Trainer) -> dict[str, tf.Variable]:
    return {
        f"{OPTIMIZER}{kind}/{name}": variable
        for name, variables in trainer.slots.items()
        for kind, variable in zip(slot_names(trainer.optimizer), variables, strict=True)
    }


def _accumulated(trainer: Trainer) -> dict[str, tf.Variable]:
    return {f"{OPTIMIZER}accumulated/{name}": variable for name, variable in trainer.accumulated.items()}


def _progress(trainer: Trainer) -> dict[str, Any]:
    """All that a checkpoint holds of a trainer besides the parameters."""
    progress = {STEP: np.int64(trainer.steps_done), _UPDATES: np.int64(trainer.updates_done), **_slots(trainer)}
    if trainer.steps_accumulated:
        progress |= {_ACCUMULATED_STEPS: np.int64(trainer.steps_accumulated), **_accumulated(trainer)}
    return progress | trainer.carried.arrays(_CARRIED)


@dataclass(frozen=True)
class TrainerState:
    """A checkpoint in memory."""

    params: dict[str, Array]
    progress: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        progress = {name: np.array(tf.convert_to_tensor(value)) for name, value in _progress(trainer).items()}
        return cls(trainer.net.get_params(), progress)

    @property
    def steps_done(self) -> int:
        return int(self.progress.get(STEP, 0))

    def without_optimizer(self) -> TrainerState:
        return TrainerState(self.params, {STEP: np.array(self.steps_done)})

    def restore_progress(self, trainer: Trainer) -> bool:
        """Returns whether there was this optimizer's state. RETURNN's checkpoints have none."""
        trainer.steps_done = self.steps_done
        trainer.carried.restore(self.progress, _CARRIED)
        if not self._assign(_slots(trainer)):
            return False
        trainer.updates_done = int(self.progress.get(_UPDATES, 0))
        if trainer.accumulated and self._assign(_accumulated(trainer)):
            trainer.steps_accumulated = int(self.progress.get(_ACCUMULATED_STEPS, 0))
        return True

    def _assign(self, variables: Mapping[str, tf.Variable]) -> bool:
        if not all(name in self.progress and self.progress[name].shape == x.shape for name, x in variables.items()):
            return False
        for name, variable in variables.items():
            variable.assign(self.progress[name])
        return True


def share_progress(trainer: Trainer) -> None:
    """Gives every worker's trainer the counters and the optimizer's state of the chief's."""
    counters = [trainer.steps_done, trainer.updates_done, trainer.steps_accumulated]
    trainer.steps_done, trainer.updates_done, trainer.steps_accumulated = trainer.replicas.gathered(counters)[0]
    if trainer.steps_done:
        trainer.replicas.copy_from_chief((_slots(trainer) | _accumulated(trainer)).values())


def save_checkpoint(prefix: str, trainer: Trainer, record: ModelRecord, notes: Mapping[str, Array]) -> None:
    updates = {**trainer.net.search_plan.low_rank, **trainer.net.plan.low_rank}
    scales = {LORA_SCALE + name: np.float64(update.scale) for name, update in updates.items()}
    save_arrays(prefix, {**trainer.net.variables, **scales, **_progress(trainer), **notes}, record)


def read_progress(stored: CheckpointReader) -> dict[str, Array]:
    return {name: stored.read(name) for name in stored.shapes if name == STEP or name.startswith(OPTIMIZER)}
