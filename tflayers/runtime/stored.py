"""Reads TensorFlow checkpoints by name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from tflayers.errors import Error
from tflayers.lazy import tf
from tflayers.runtime.feeding import Array


class DamagedCheckpoint(Error):
    """Its files are there, but cannot be read."""


class StoredArrays:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        if not os.path.isfile(f"{prefix}.index"):
            raise Error(f"there is no checkpoint {prefix}: the file {prefix}.index is missing")
        with self._reading():
            # Absolute, so that TensorFlow cannot take a name such as "gs://x" for a remote file system.
            self._reader = tf.train.load_checkpoint(os.path.abspath(prefix))
            self.shapes = {name: tuple(shape) for name, shape in self._reader.get_variable_to_shape_map().items()}

    def read(self, name: str) -> Array:
        with self._reading():
            return np.asarray(self._reader.get_tensor(name))

    def read_matching(self, shapes: Mapping[str, tuple[int, ...]], unused: Iterable[str] = ()) -> dict[str, Array]:
        """`unused` are stored names that the message lists too, since one may be what a missing one was called."""
        differences = [
            f"{name!r} is {self.shapes.get(name, 'missing')} there, and {shape} in the network"
            for name, shape in shapes.items()
            if self.shapes.get(name) != shape
        ]
        if differences:
            differences += [f"{name!r} is {self.shapes[name]} there, and not in the network" for name in unused]
            more = f"; and {len(differences) - 20} more" if len(differences) > 20 else ""
            raise Error(
                f"the checkpoint {self.prefix} does not fit the network: {'; '.join(differences[:20])}{more}. "
                "To train a changed network anew, give it another 'model', or remove the old checkpoints."
            )
        return {name: self.read(name) for name in shapes}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            cause = " ".join(str(error).split())
            raise DamagedCheckpoint(
                f"the checkpoint {self.prefix} is damaged ({cause}). Move its files away to go on without it."
            ) from error
