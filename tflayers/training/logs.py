"""The JSON-lines log of a run, and the same values for TensorBoard."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple, Self

from tflayers.config.loading import Config
from tflayers.errors import Error
from tflayers.lazy import tf
from tflayers.training.display import Display
from tflayers.training.history import as_json

FORMAT_VERSION = 1
_SECONDS_BETWEEN_FLUSHES = 2.0
_MAX_LINE = 2**24


class Record(NamedTuple):
    """Records sort in the order in which a run writes them."""

    epoch: int
    ends_epoch: bool
    step: int
    values: Mapping[str, float | None]


def log_path(model: str) -> str:
    return f"{model}.log.jsonl"


def _parsed(path: str, line: bytes) -> Record | None:
    """None for a line that a crash cut off."""
    try:
        stored = json.loads(line)
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise Error(f"{path} has format version {version}, from a newer tflayers. Upgrade.")
        values = {name: None if value is None else float(value) for name, value in stored["values"].items()}
        return Record(int(stored["epoch"]), stored["kind"] == "epoch", int(stored["step"]), values)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return None


def read_log(path: str) -> Iterator[Record]:
    try:
        with open(path, "rb") as file:
            yield from filter(None, (_parsed(path, line) for line in iter(lambda: file.readline(_MAX_LINE), b"")))
    except FileNotFoundError:
        return
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from None


def _length_before(path: str, file: BinaryIO, record: Record) -> int:
    """Where the log's whole lines end that come before `record`."""
    if not (end := file.seek(0, os.SEEK_END)):
        return 0
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            last = _parsed(path, line) if (line := text[start:end]).endswith(b"\n") else None
            if last and last[:3] < record[:3]:
                break
            end = start
    return end


class _Events:
    """An event file, written without TensorBoard."""

    def __init__(self, folder: str, step: int) -> None:
        os.makedirs(folder, exist_ok=True)
        # Absolute, so that TensorFlow cannot take the name for a remote file system.
        name = os.path.join(os.path.abspath(folder), f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self.writer = tf.io.TFRecordWriter(name)
        self._write(file_version="brain.Event:2")
        # This makes TensorBoard forget what an earlier run wrote from that step on.
        self._write(step=step, session_log={"status": "START"})

    def add(self, record: Record, values: Mapping[str, float]) -> None:
        group = "epoch" if record.ends_epoch else "step"
        scalars = [{"tag": f"{group}/{name}", "simple_value": float(value)} for name, value in values.items()]
        self._write(step=record.step, summary={"value": scalars})

    def _write(self, **fields: Any) -> None:
        self.writer.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())


class RunLog:
    """Nothing is written before the first record. A log that cannot be written costs a warning, not the run."""

    def __init__(self, config: Config) -> None:
        folder = config.settings.tf_log_dir
        self._path = log_path(config.model)
        self._folder = None if folder is False else os.fspath(folder or f"{config.model}.tensorboard")
        self._file: BinaryIO | None = None
        self._events: _Events | None = None
        self._flushed, self._failed = 0.0, False
        next(read_log(self._path), None)  # refuses a newer format

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        if self._events:
            with contextlib.suppress(tf.errors.OpError):
                self._events.writer.close()

    def step(self, epoch: int, step: int, values: Mapping[str, float]) -> None:
        self._add(epoch, step, values, ends_epoch=False)

    def epoch(self, epoch: int, step: int, values: Mapping[str, float]) -> None:
        self._add(epoch, step, values, ends_epoch=True)

    def _add(self, epoch: int, step: int, values: Mapping[str, float], *, ends_epoch: bool) -> None:
        if self._failed:
            return
        try:
            self._write(Record(int(epoch), ends_epoch, int(step), as_json(values)), values)
        except (OSError, tf.errors.OpError) as error:
            self._failed = True
            Display().warn(f"the logs cannot be written, so the run goes on without them: {error}")

    def _write(self, record: Record, values: Mapping[str, float]) -> None:
        if self._file is None:
            os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
            self._file = open(self._path, "a+b")  # noqa: SIM115
            self._file.truncate(_length_before(self._path, self._file, record))
            self._events = _Events(self._folder, record.step) if self._folder else None
        line = {
            "format_version": FORMAT_VERSION,
            "kind": "epoch" if record.ends_epoch else "step",
            "epoch": record.epoch,
            "step": record.step,
            "time": round(time.time(), 3),
            "values": record.values,
        }
        self._file.write(f"{json.dumps(line)}\n".encode())
        self._file.flush()  # at once, so that no step before a checkpoint is missing after a kill
        if self._events:
            self._events.add(record, values)
            if record.ends_epoch or time.monotonic() - self._flushed >= _SECONDS_BETWEEN_FLUSHES:
                self._events.writer.flush()
                self._flushed = time.monotonic()
