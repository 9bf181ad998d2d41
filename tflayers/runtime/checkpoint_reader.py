"""Reads checkpoints by name: TensorFlow's, and those that RETURNN writes with PyTorch."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tflayers.compiler.plan import LowRankUpdate
from tflayers.errors import Error
from tflayers.files import TORCH_SUFFIX
from tflayers.lazy import tf
from tflayers.runtime.batch import Array
from tflayers.runtime.parameters import merged
from tflayers.runtime.torch_checkpoint import TorchCheckpoint

INDEX_SUFFIX, DATA_SUFFIX = ".index", ".data-00000-of-00001"
SUFFIXES = r"\.(index|meta|data-\d{5}-of-\d{5})"
LORA_SCALE = "tflayers/lora_scale/"  # and the name of the weights


class DamagedCheckpoint(Error):
    """Its files are there and may be read, but their content is wrong."""

    def __init__(self, prefix: str, cause: str) -> None:
        super().__init__(f"the checkpoint {prefix} is damaged ({cause}).")
        self.prefix = prefix


def is_torch(prefix: str) -> bool:
    return prefix.endswith(TORCH_SUFFIX) and not os.path.isfile(prefix + INDEX_SUFFIX)


def main_file(prefix: str) -> str:
    """The file without which the checkpoint does not exist."""
    return prefix if is_torch(prefix) else prefix + INDEX_SUFFIX


def need_checkpoint(prefix: str) -> None:
    if not os.path.isfile(file := main_file(prefix)):
        raise Error(f"there is no checkpoint {prefix}: the file {file} is missing")


def files_of(prefix: str) -> list[str]:
    """The checkpoint's files, with the index first."""
    folder, name = os.path.split(prefix)
    own = filter(re.compile(re.escape(name) + SUFFIXES).fullmatch, os.listdir(folder or "."))
    return [os.path.join(folder, file) for file in sorted(own, key=lambda file: not file.endswith(INDEX_SUFFIX))]


class LazyArrays(Mapping[str, Array]):
    """Reads an array each time that it is asked for, so that a large model is never in memory twice."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Array]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class CheckpointReader:
    """A weight matrix is read with its low-rank update merged, so that any network can use it."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        need_checkpoint(prefix)
        self._reader = TorchCheckpoint(prefix) if is_torch(prefix) else self._tensorflow_reader()
        self.shapes = {name: tuple(shape) for name, shape in self._reader.get_variable_to_shape_map().items()}
        self._stored_names: dict[str, str] = {}
        self._updates: dict[str, LowRankUpdate] = {}
        for name in [one.removeprefix(LORA_SCALE) for one in self.shapes if one.startswith(LORA_SCALE)]:
            update = LowRankUpdate.of(name, 1, float(self.read(LORA_SCALE + name)))
            self._updates[name] = update._replace(rank=self.shapes.pop(update.a)[1])
            del self.shapes[update.b]

    def _tensorflow_reader(self) -> Any:
        with self._reading():
            return tf.train.load_checkpoint(os.fsencode(self._plain_prefix()))

    def besides(self, names: Collection[str]) -> list[str]:
        """The stored names that are neither among `names` nor other names of their arrays."""
        places = self._reader.places if isinstance(self._reader, TorchCheckpoint) else {}
        taken = {places.get(name, name) for name in names}
        return [name for name in self.shapes if places.get(name, name) not in taken]

    def keep_apart(self, updates: Mapping[str, LowRankUpdate]) -> None:
        """Where the checkpoint has the same update, it is not merged: its factors are parameters of their own."""
        for name, update in updates.items():
            if self._updates.get(name) == update:
                del self._updates[name]
                rows, columns = self.shapes[name]
                self.shapes |= {update.a: (rows, update.rank), update.b: (update.rank, columns)}

    def _plain_prefix(self) -> str:
        """TensorFlow takes "gs://x" for a remote file system, and "[2026]" for a pattern that no escape can save."""
        prefix = os.path.abspath(self.prefix)
        if not re.search(r"[\[\\]", prefix.replace(os.sep, "/")):
            return prefix
        self._links = tempfile.TemporaryDirectory(prefix="tflayers-")  # removed with this object
        link = os.path.join(self._links.name, "checkpoint")
        for file in files_of(prefix):
            os.symlink(file, link + file.removeprefix(prefix))
        return link

    def rename(self, former_names: Mapping[str, str]) -> None:
        """An array that is there under its former name alone gets today's."""
        for name, former in former_names.items():
            if name not in self.shapes and former in self.shapes:
                self.shapes[name], self._stored_names[name] = self.shapes.pop(former), former

    def read(self, name: str) -> Array:
        with self._reading():
            array = np.asarray(self._reader.get_tensor(self._stored_names.get(name, name)))
        update = self._updates.get(name)
        return merged(array, self.read(update.a), self.read(update.b), update.scale) if update else array

    def read_matching(self, shapes: Mapping[str, tuple[int, ...]], unused: Iterable[str] = ()) -> dict[str, Array]:
        self.check_shapes(shapes, unused)
        return {name: self.read(name).reshape(shape) for name, shape in shapes.items()}

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        stored = self.shapes.get(name)
        if stored is not None and "batch_norm/" in name and len(stored) == len(shape) + 1:
            # Where RETURNN has moved a batch norm out of a loop, its parameters have an axis for the loop's time.
            return any(stored == (*shape[:axis], 1, *shape[axis:]) for axis in range(len(stored)))
        return stored == shape

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]], unused: Iterable[str]) -> None:
        """`unused` are stored names that the message lists too, since one may be what a missing one was called."""
        differences = [
            f"{name!r} is {self.shapes.get(name, 'missing')} there, and {shape} in the network"
            for name, shape in shapes.items()
            if not self.fits(name, shape)
        ]
        if differences:
            differences += [f"{name!r} is {self.shapes[name]} there, and not in the network" for name in unused]
            more = f"; and {len(differences) - 20} more" if len(differences) > 20 else ""
            raise Error(
                f"the checkpoint {self.prefix} does not fit the network: {'; '.join(differences[:20])}{more}. "
                "Undo the change, or choose another 'model' to train anew."
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.ResourceExhaustedError:
            raise
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise self._failure(" ".join(str(error).split())) from error
        except OSError as error:
            raise Error(f"the checkpoint {self.prefix} cannot be read: {error.strerror}") from error

    def _failure(self, cause: str) -> Error:
        """Only a checkpoint whose files can all be opened is called damaged."""
        try:
            files = files_of(self.prefix)
            for file in files:
                open(file, "rb").close()
        except OSError as error:
            return Error(f"the checkpoint {self.prefix} cannot be read: {error.filename}: {error.strerror}")
        if not any(file.rpartition(".")[2].startswith("data-") for file in files):
            cause = f"the file {self.prefix}{DATA_SUFFIX} is missing"
        return DamagedCheckpoint(self.prefix, cause)
