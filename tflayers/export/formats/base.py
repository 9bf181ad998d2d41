"""What every format offers."""

from __future__ import annotations

import importlib.util
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from tflayers.errors import Error
from tflayers.export.traced_graph import FORMAT_VERSION, TracedGraph
from tflayers.files import commit
from tflayers.layers.core.target import Target
from tflayers.runtime.batch import Array

MAX_BYTES = 2**31 - 1  # a limit of protocol buffers and of flat buffers
MAX_WEIGHT_BYTES = MAX_BYTES - 2**26  # in one such file, which also holds the graph
LARGE_BYTES = 2**26  # above this, the copies that TensorFlow makes of constants are worth avoiding


class LoadedExport(ABC):
    """A file in the runtime that it is meant for."""

    description: Mapping[str, Any]

    @abstractmethod
    def run(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], seed: tuple[int, int] | None = None
    ) -> list[Array]:
        """`feeds` holds every input. Without `seed`, a graph with random ops draws its own."""


class SplittableExport(LoadedExport):
    """Its runtime is faster if we divide a batch among the cores. Other runtimes divide the work themselves."""

    cores: int

    @abstractmethod
    def run_parts(self, parts: Sequence[Mapping[str, Array]], outputs: Sequence[str]) -> list[list[Array]]:
        """`run` for each of them, in parallel and each on one core."""

    @abstractmethod
    def run_in_stretches(self, feeds: Mapping[str, Array], outputs: Sequence[str], count: int) -> list[Array]:
        """`run` for a single sequence, of whose frames `count` cores take a stretch each."""


class FailedCheck(Error):
    """A condition on the data, such as two lengths that must agree, has failed. The message names the row."""


class Format(ABC):
    name: ClassVar[str]
    target: ClassVar[Target]
    suffix: ClassVar[str]
    runs_with: ClassVar[tuple[str, ...]] = ()  # modules of the extra that has the format's name
    written_with: ClassVar[tuple[str, ...]] = ()
    is_one_file: ClassVar[bool] = False  # also where the weights are too large for that
    reserved: ClassVar[tuple[str, ...]] = ()  # names that no input may have

    @abstractmethod
    def write(self, graph: TracedGraph, path: str) -> None: ...

    @abstractmethod
    def load(self, path: str) -> LoadedExport: ...

    def describe(self, path: str) -> Mapping[str, Any]:
        """It runs nothing of the file."""
        return self.load(path).description

    def starts(self, head: bytes) -> bool:
        """Whether a file with these first eight bytes is of this format."""
        return False

    def check_installed(self, *, to_write: bool = True) -> None:
        for module in (*self.runs_with, *(self.written_with if to_write else ())):
            if importlib.util.find_spec(module) is None:
                raise Error(
                    f'{self.target.name} needs the package {module}. In a clone, run: pip install ".[{self.name}]"'
                )

    def check_place(self, path: str) -> None:
        if os.path.isdir(path):
            raise Error(f"{path} cannot be written: it is a folder. Name a file, as in model{self.suffix}")

    def check_size(self, weight_bytes: int) -> None:
        if self.is_one_file and not fits_one_file(weight_bytes):
            raise Error(
                f"the parameters take {weight_bytes / 1e9:.2f} GB, and the format {self.name!r} holds at most "
                f"{MAX_WEIGHT_BYTES / 1e9:.2f} GB. Use --format onnx or --format saved-model."
            )

    def draft(self, scratch: str, path: str) -> str:
        """Where the export is written and tried before it gets the name `path`. It starts with `scratch`."""
        return scratch

    def replaced(self, path: str) -> str:
        """What `commit` will replace. The hidden file lies beside it, and so on the same disk."""
        return path

    def commit(self, scratch: str, path: str) -> None:
        commit(scratch, path)


def fits_one_file(weight_bytes: int) -> bool:
    return weight_bytes <= MAX_WEIGHT_BYTES


def is_large(weight_bytes: int) -> bool:
    return weight_bytes > LARGE_BYTES


def read_description(text: str | bytes, path: str) -> Mapping[str, Any]:
    description: Mapping[str, Any] = json.loads(text)
    if (version := description["format_version"]) > FORMAT_VERSION:
        raise Error(f"{path} has format version {version}, from a newer tflayers. Upgrade to read it.")
    return description


def read_bytes(path: str) -> bytes:
    if os.path.getsize(path) > MAX_BYTES:
        raise Error(f"{path} is larger than an export can be")
    with open(path, "rb") as file:
        return file.read()


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Each runtime has errors of its own for a file that is not what it should be."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"{path} is damaged, or is no model from `tflayers export`") from error
