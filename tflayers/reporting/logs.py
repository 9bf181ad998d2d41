"""The JSON-lines log of a run, and the same values for TensorBoard."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple, Self

from tflayers.checkpoints.history import as_json
from tflayers.config.loading import Config
from tflayers.errors import Error, show
from tflayers.lazy import tf
from tflayers.reporting.display import Display

FORMAT_VERSION = 1
_MAX_LINE = 2**24


class LogRecord(NamedTuple):
    """Records sort in the order in which a run writes them."""

    epoch: int
    ends_epoch: bool
    step: int
    values: Mapping[str, float | None]


def log_path(model: str) -> str:
    return f"{model}.log.jsonl"


def _parsed(path: str, line: bytes) -> LogRecord | None:
    """None for a line that a crash cut off."""
    try:
        stored = json.loads(line)
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise Error(f"{path} has format version {version}, from a newer tflayers. Upgrade.")
        values = {name: None if value is None else float(value) for name, value in stored["values"].items()}
        return LogRecord(int(stored["epoch"]), stored["kind"] == "epoch", int(stored["step"]), values)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return None


def read_log(path: str) -> Iterator[LogRecord]:
    try:
        with open(path, "rb") as file:
            yield from filter(None, (_parsed(path, line) for line in iter(lambda: file.readline(_MAX_LINE), b"")))
    except FileNotFoundError:
        return
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from None


def _length_before(path: str, file: BinaryIO, record: LogRecord) -> int:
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

    def __init__(self, folder: str, first: LogRecord) -> None:
        os.makedirs(folder, exist_ok=True)
        # Absolute, so that TensorFlow cannot take the name for a remote file system.
        name = os.path.join(os.path.abspath(folder), f"events.out.tfevents.{time.time():.6f}.{os.getpid()}")
        self.writer = tf.io.TFRecordWriter(os.fsencode(name))
        self._write(file_version="brain.Event:2")
        # This makes TensorBoard forget what an earlier run wrote from that step on. An epoch's last step stays.
        self._write(step=first.step + first.ends_epoch, session_log={"status": "START"})

    def add(self, record: LogRecord, values: Mapping[str, float]) -> None:
        group = "epoch" if record.ends_epoch else "step"
        scalars = [{"tag": f"{group}/{name}", "simple_value": float(value)} for name, value in values.items()]
        self._write(step=record.step, summary={"value": scalars})
        self.writer.flush()

    def _write(self, **fields: Any) -> None:
        self.writer.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())


class _Lines:
    """The JSON-lines log, cut back to before the first record."""

    def __init__(self, path: str, first: LogRecord) -> None:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "a+b") as file:
            file.truncate(_length_before(path, file, first))
        self.writer = open(path, "ab")  # noqa: SIM115

    def add(self, record: LogRecord, values: Mapping[str, float]) -> None:
        line = {
            "format_version": FORMAT_VERSION,
            "kind": "epoch" if record.ends_epoch else "step",
            "epoch": record.epoch,
            "step": record.step,
            "time": round(time.time(), 3),
            "values": record.values,
        }
        self.writer.write(f"{json.dumps(line)}\n".encode())
        self.writer.flush()  # at once, so that a kill loses no step from before the last checkpoint


class RunLog:
    """Nothing is written before the first record. A log that cannot be written costs a warning, not the run."""

    def __init__(self, config: Config) -> None:
        self._kinds: dict[str, type[_Lines | _Events]] = {log_path(config.model): _Lines}
        if (folder := config.settings.tf_log_dir) is not False:
            self._kinds[os.fspath(folder or f"{config.model}.tensorboard")] = _Events
        self._open: dict[str, _Lines | _Events] = {}
        next(read_log(log_path(config.model)), None)  # refuses a newer format

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for log in self._open.values():
            with contextlib.suppress(OSError, tf.errors.OpError):
                log.writer.close()

    def step(self, epoch: int, step: int, values: Mapping[str, float]) -> None:
        self._add(LogRecord(int(epoch), False, int(step), as_json(values)), values)

    def epoch(self, epoch: int, step: int, values: Mapping[str, float]) -> None:
        self._add(LogRecord(int(epoch), True, int(step), as_json(values)), values)

    def _add(self, record: LogRecord, values: Mapping[str, float]) -> None:
        for path, kind in list(self._kinds.items()):
            try:
                if path not in self._open:
                    self._open[path] = kind(path, record)
                self._open[path].add(record, values)
            except (OSError, tf.errors.OpError) as error:
                del self._kinds[path]
                Display().warn(f"{path} cannot be written, so the run goes on without it: {error}")


def log_files(config: Config) -> list[str]:
    given = config.settings.log or ()
    names = [os.fspath(name) for name in (given if isinstance(given, tuple) else [given])]
    paths = [name.replace("$date", time.strftime("%Y-%m-%d-%H-%M-%S")) for name in names if name not in ("", "stdout")]
    for path in paths:
        if path.startswith("|"):
            raise Error(f"setting 'log': {show(path)} is a command, which is not supported. Name a file.")
    return paths
