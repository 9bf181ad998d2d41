"""TensorFlow checkpoints at `<model>.<epoch>`, with the parameters under their own names."""

from __future__ import annotations

import contextlib

from tflayers.compiler.infer import warn_all
from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.files import commit, scratch_prefix
from tflayers.lazy import tf
from tflayers.runtime.network import Network
from tflayers.runtime.program import cause_of
from tflayers.runtime.stored import StoredArrays
from tflayers.training.optimizers import slot_names
from tflayers.training.trainer import Trainer

FORMAT_VERSION = 1
_VERSION, _STEP, _UPDATES = "tflayers/format_version", "global_step", "tflayers/optimizer/updates"
_DATA, _INDEX = ".data-00000-of-00001", ".index"


def _slots(trainer: Trainer) -> dict[str, tf.Variable]:
    return {
        f"tflayers/optimizer/{kind}/{name}": variable
        for name, variables in trainer.slots.items()
        for kind, variable in zip(slot_names(trainer.optimizer), variables, strict=True)
    }


def save_checkpoint(prefix: str, trainer: Trainer) -> None:
    """The index is renamed last. Until then the checkpoint does not exist, and earlier ones are not touched."""
    counters = {_VERSION: FORMAT_VERSION, _STEP: trainer.steps_done, _UPDATES: trainer.updates_done}
    tensors = {name: tf.constant(count, tf.int64) for name, count in counters.items()}
    tensors |= {name: tf.convert_to_tensor(value) for name, value in (trainer.net.variables | _slots(trainer)).items()}
    with scratch_prefix(prefix) as scratch:
        try:
            tf.raw_ops.SaveV2(
                prefix=scratch,
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(tensors.values()),
            )
        except tf.errors.OpError as error:
            raise Error(f"the checkpoint {prefix} cannot be written: {cause_of(error)}") from error
        for suffix in (_DATA, _INDEX):
            commit(scratch + suffix, prefix + suffix)


def load_network(config: Config, prefix: str | None) -> Network:
    """The config's network, with a checkpoint's parameters or else with first ones."""
    _choose_device(config.settings.device)
    params = _opened(prefix).read_matching({**config.search_plan.params, **config.plan.params}) if prefix else None
    return Network(config.plan, config.search_plan, config.settings.random_seed, params=params)


def restore_optimizer(prefix: str, trainer: Trainer) -> bool:
    """Returns whether the checkpoint had this optimizer's state. RETURNN's have none."""
    stored, slots = _opened(prefix), _slots(trainer)
    trainer.steps_done = int(stored.read(_STEP)) if _STEP in stored.shapes else 0
    if not all(name in stored.shapes for name in slots):
        return False
    for name, value in stored.read_matching({name: tuple(slot.shape) for name, slot in slots.items()}).items():
        slots[name].assign(value)
    trainer.updates_done = int(stored.read(_UPDATES)) if _UPDATES in stored.shapes else 0
    return True


def _opened(prefix: str) -> StoredArrays:
    stored = StoredArrays(prefix)
    if _VERSION in stored.shapes and (version := int(stored.read(_VERSION))) > FORMAT_VERSION:
        raise Error(f"the checkpoint {prefix} has format version {version}, from a newer tflayers. Upgrade to read it.")
    return stored


def _choose_device(device: str | None) -> None:
    if device == "cpu" and tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # too late if the caller's own code has used TensorFlow
            tf.config.set_visible_devices([], "GPU")
    if device == "gpu" and not tf.config.get_visible_devices("GPU"):
        warn_all(["the setting 'device' is 'gpu', but TensorFlow finds none. The CPU is used."])
