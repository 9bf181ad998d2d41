"""TensorFlow checkpoints at `<model>.<epoch>`, with the parameters under their own names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tflayers.checkpoints.preloading import preloaded
from tflayers.checkpoints.record import RECORD, ModelRecord
from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.files import commit, scratch_prefix
from tflayers.lazy import tf
from tflayers.runtime.batch import Array
from tflayers.runtime.checkpoint_reader import DATA_SUFFIX, INDEX_SUFFIX, CheckpointReader, LazyArrays, files_of
from tflayers.runtime.devices import choose_device
from tflayers.runtime.network import CompiledNetwork, first_values
from tflayers.runtime.program import cause_of

FORMAT_VERSION = 1
_VERSION, STEP, OPTIMIZER = "tflayers/format_version", "global_step", "tflayers/optimizer/"


def save_arrays(prefix: str, arrays: Mapping[str, Any], record: ModelRecord | None = None) -> None:
    """The index is renamed last. Until then the checkpoint does not exist, and others are not touched."""
    first = {RECORD: np.frombuffer(record.to_bytes(), np.uint8)} if record else {}
    parts = (first, arrays, {_VERSION: np.int64(FORMAT_VERSION)})
    # TensorFlow holds on to its temporary copies of arrays until it frees a tensor, as it does after each identity.
    tensors = {name: tf.identity(tf.convert_to_tensor(array)) for part in parts for name, array in part.items()}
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


def open_checkpoint(prefix: str, config: Config) -> CheckpointReader:
    stored = CheckpointReader(prefix)
    former = {**config.search_plan.former_param_names, **config.plan.former_param_names}
    former = {name: old for name, old in former.items() if old not in shapes_of(config)}
    slots = {name.removeprefix(OPTIMIZER).partition("/")[0] for name in stored.shapes if name.startswith(OPTIMIZER)}
    for start in ("", *(f"{OPTIMIZER}{slot}/" for slot in slots)):
        stored.rename({start + name: start + old for name, old in former.items()})
    if _VERSION in stored.shapes and (version := int(stored.read(_VERSION))) > FORMAT_VERSION:
        raise Error(f"the checkpoint {prefix} has format version {version}, from a newer tflayers. Upgrade to read it.")
    return stored


def shapes_of(config: Config) -> dict[str, tuple[int, ...]]:
    return {**config.search_plan.params, **config.plan.params}


def unused_params(stored: CheckpointReader, config: Config) -> list[str]:
    return sorted(name for name in stored.besides([STEP, *shapes_of(config)]) if not name.startswith("tflayers/"))


def read_params(stored: CheckpointReader, config: Config, optional: Collection[str]) -> dict[str, Array]:
    """An `optional` parameter is left out unless it is there and fits."""
    new = _new_updates(stored, config)
    shapes = {name: shape for name, shape in shapes_of(config).items() if name not in new}
    wanted = {name: shape for name, shape in shapes.items() if name not in optional or stored.fits(name, shape)}
    return stored.read_matching(wanted, unused_params(stored, config)) | new


def _new_updates(stored: CheckpointReader, config: Config) -> dict[str, Array]:
    """Has `stored` give the factors of the config's low-rank updates. Returns first values for those that it lacks."""
    stored.keep_apart({**config.search_plan.low_rank, **config.plan.low_rank})
    factors = config.search_plan.low_rank_factors | config.plan.low_rank_factors
    return first_params(config, factors - stored.shapes.keys())


def first_params(config: Config, names: Collection[str]) -> dict[str, Array]:
    parameters = {**config.search_plan.parameters, **config.plan.parameters}
    return first_values({name: one for name, one in parameters.items() if name in names}, config.settings.random_seed)


def network_of(
    config: Config, params: Mapping[str, Array] | None, kind: type[CompiledNetwork] = CompiledNetwork
) -> CompiledNetwork:
    """Without `params` it has its first values."""
    seed, disabled = config.settings.random_seed, config.settings.disabled_optimizations
    return kind(config.plan, config.search_plan, seed, params=params, disabled=disabled)


def load_network(config: Config, prefix: str | None, kind: type[CompiledNetwork] = CompiledNetwork) -> CompiledNetwork:
    """The config's network outside training: a checkpoint's parameters or else first ones, and the preloaded ones."""
    choose_device(config.settings.device)
    given = preloaded(config, first_epoch=False, training=False)
    if prefix:
        stored, shapes = open_checkpoint(prefix, config), shapes_of(config)
        given |= _new_updates(stored, config)
        stored.check_shapes({name: shapes[name] for name in shapes if name not in given}, unused_params(stored, config))
        params = LazyArrays(
            shapes, lambda name: (given.pop if name in given else stored.read)(name).reshape(shapes[name])
        )
        return network_of(config, params, kind)
    if given.keys() >= shapes_of(config).keys():
        return network_of(config, LazyArrays(given, given.pop), kind)
    return network_of(config, first_params(config, shapes_of(config).keys() - given.keys()) | given, kind)
