"""TensorFlow checkpoints at `<model>.<epoch>`, with the parameters under their own names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.files import commit, scratch_prefix
from tflayers.lazy import tf
from tflayers.runtime.feeding import Array
from tflayers.runtime.network import Network
from tflayers.runtime.program import cause_of
from tflayers.runtime.stored import DATA_SUFFIX, INDEX_SUFFIX, StoredArrays, files_of
from tflayers.training.optimizers import slot_names
from tflayers.training.preloading import preloaded
from tflayers.training.record import RECORD, ModelRecord
from tflayers.training.replicas import choose_device
from tflayers.training.trainer import Trainer

FORMAT_VERSION = 1
_VERSION, _STEP, _OPTIMIZER = "tflayers/format_version", "global_step", "tflayers/optimizer/"
_UPDATES, _ACCUMULATED_STEPS = f"{_OPTIMIZER}updates", f"{_OPTIMIZER}accumulated_steps"


def _slots(trainer: Trainer) -> dict[str, tf.Variable]:
    return {
        f"{_OPTIMIZER}{kind}/{name}": variable
        for name, variables in trainer.slots.items()
        for kind, variable in zip(slot_names(trainer.optimizer), variables, strict=True)
    }


def _accumulated(trainer: Trainer) -> dict[str, tf.Variable]:
    return {f"{_OPTIMIZER}accumulated/{name}": variable for name, variable in trainer.accumulated.items()}


def _progress(trainer: Trainer) -> dict[str, Any]:
    """All that a checkpoint holds of a trainer besides the parameters."""
    progress = {_STEP: np.int64(trainer.steps_done), _UPDATES: np.int64(trainer.updates_done), **_slots(trainer)}
    if trainer.steps_accumulated:
        progress |= {_ACCUMULATED_STEPS: np.int64(trainer.steps_accumulated), **_accumulated(trainer)}
    return progress


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint in memory."""

    params: dict[str, Array]
    progress: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        progress = {name: np.array(tf.convert_to_tensor(value)) for name, value in _progress(trainer).items()}
        return cls(trainer.net.get_params(), progress)

    @property
    def steps_done(self) -> int:
        return int(self.progress.get(_STEP, 0))

    def without_optimizer(self) -> Snapshot:
        return Snapshot(self.params, {_STEP: np.array(self.steps_done)})

    def restore_progress(self, trainer: Trainer) -> bool:
        """Returns whether there was this optimizer's state. RETURNN's checkpoints have none."""
        trainer.steps_done = self.steps_done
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
    save_arrays(prefix, {**trainer.net.variables, **_progress(trainer), **notes}, record)


def save_arrays(prefix: str, arrays: Mapping[str, Any], record: ModelRecord | None = None) -> None:
    """The index is renamed last. Until then the checkpoint does not exist, and others are not touched."""
    first = {RECORD: np.frombuffer(record.to_bytes(), np.uint8)} if record else {}
    arrays = {**first, **arrays, _VERSION: np.int64(FORMAT_VERSION)}
    tensors = {name: tf.convert_to_tensor(array) for name, array in arrays.items()}
    with scratch_prefix(prefix) as scratch:
        try:
            tf.raw_ops.SaveV2(
                prefix=os.fsencode(scratch),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(tensors.values()),
            )
        except tf.errors.OpError as error:
            cause = cause_of(error).rpartition("; ")[2].partition(" [Op:")[0]
            raise Error(f"the checkpoint {prefix} cannot be written: {cause}") from error
        with contextlib.suppress(FileNotFoundError):  # an old index must never describe the new data
            os.remove(prefix + INDEX_SUFFIX)
        for suffix in (DATA_SUFFIX, INDEX_SUFFIX):
            commit(scratch + suffix, prefix + suffix)


def remove_checkpoint(prefix: str) -> None:
    """The index goes first: without it the checkpoint is gone, and not damaged."""
    try:
        for file in files_of(prefix):
            os.remove(file)
    except OSError as error:
        raise Error(f"the checkpoint {prefix} cannot be removed: {error.strerror}") from None


def open_checkpoint(prefix: str, config: Config) -> StoredArrays:
    stored = StoredArrays(prefix)
    former = {**config.search_plan.former_param_names, **config.plan.former_param_names}
    former = {name: old for name, old in former.items() if old not in shapes_of(config)}
    for start in ("", *(f"{_OPTIMIZER}{kind}/" for kind in (*slot_names(config.optimizer), "accumulated"))):
        stored.rename({start + name: start + old for name, old in former.items()})
    if _VERSION in stored.shapes and (version := int(stored.read(_VERSION))) > FORMAT_VERSION:
        raise Error(f"the checkpoint {prefix} has format version {version}, from a newer tflayers. Upgrade to read it.")
    return stored


def shapes_of(config: Config) -> dict[str, tuple[int, ...]]:
    return {**config.search_plan.params, **config.plan.params}


def unused_params(stored: StoredArrays, config: Config) -> list[str]:
    known = {_STEP, *shapes_of(config)}
    return sorted(name for name in stored.shapes if name not in known and not name.startswith("tflayers/"))


def read_params(stored: StoredArrays, config: Config, optional: Collection[str]) -> dict[str, Array]:
    """An `optional` parameter is left out unless it is there and fits."""
    shapes = shapes_of(config)
    wanted = {name: shape for name, shape in shapes.items() if name not in optional or stored.shapes.get(name) == shape}
    return stored.read_matching(wanted, unused_params(stored, config))


def read_progress(stored: StoredArrays) -> dict[str, Array]:
    return {name: stored.read(name) for name in stored.shapes if name == _STEP or name.startswith(_OPTIMIZER)}


def network_of(config: Config, params: Mapping[str, Array] | None) -> Network:
    """Without `params` it has its first values."""
    seed, disabled = config.settings.random_seed, config.settings.disabled_optimizations
    return Network(config.plan, config.search_plan, seed, params=params, disabled=disabled)


def load_network(config: Config, prefix: str | None) -> Network:
    """The config's network outside training: a checkpoint's parameters or else first ones, and the preloaded ones."""
    choose_device(config.settings.device)
    given = preloaded(config, first_epoch=False, training=False)
    if prefix:
        return network_of(config, read_params(open_checkpoint(prefix, config), config, given) | given)
    net = network_of(config, None)
    net.set_params(given)
    return net
