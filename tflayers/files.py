"""Writes files so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tflayers.errors import Error

_T = TypeVar("_T")
_unfinished: list[str] = []
_observers: list[Callable[[], None]] = []
TORCH_SUFFIX = ".pt"  # of a checkpoint that PyTorch has written


def sync(path: str) -> None:
    """Waits until the file or folder is on the disk, where the system can tell."""
    with contextlib.suppress(PermissionError):  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def scratch_name(name: str) -> str:
    return f".{name}.unfinished"


def unfinished() -> list[str]:
    """The prefixes of the temporary files that are being written, for a clean-up that no `finally` can do."""
    return list(_unfinished)


def mark_unfinished(prefix: str) -> None:
    _unfinished.append(prefix)
    for observer in _observers:
        observer()


def unmark_unfinished(prefix: str) -> None:
    with contextlib.suppress(ValueError):
        _unfinished.remove(prefix)
    for observer in _observers:
        observer()


@contextmanager
def observing_unfinished(observer: Callable[[], None]) -> Iterator[None]:
    """Within it, `observer` is called whenever `unfinished()` has changed."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def remove_unfinished(prefix: str) -> None:
    for leftover in glob.glob(f"{glob.escape(prefix)}*"):
        (shutil.rmtree if os.path.isdir(leftover) and not os.path.islink(leftover) else os.remove)(leftover)


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A folder among the system's temporary files."""
    with tempfile.TemporaryDirectory(prefix="tflayers-") as folder:
        mark_unfinished(folder)
        try:
            yield folder
        finally:
            unmark_unfinished(folder)


@contextmanager
def scratch_prefix(path: str) -> Iterator[str]:
    """A hidden name beside `path`. Whatever starts with it is removed afterwards, and before, if a crash left it."""
    folder, name = os.path.split(os.path.abspath(path))
    scratch = os.path.join(folder, scratch_name(name))
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise Error(f"{path} cannot be written: it is a device or a pipe. Name a file.")
    mark_unfinished(scratch)
    try:
        os.makedirs(folder, exist_ok=True)
        remove_unfinished(scratch)
        yield scratch
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            remove_unfinished(scratch)
        unmark_unfinished(scratch)


def commit(scratch: str, path: str) -> None:
    """Gives a finished file its name, in one step that lasts through a power cut."""
    sync(scratch)
    os.replace(scratch, path)
    sync(os.path.dirname(os.path.abspath(path)))


def write_text(path: str, text: str) -> None:
    with scratch_prefix(path) as scratch:
        Path(scratch).write_text(text, encoding="utf-8")
        commit(scratch, path)


def write_folder(folder: str, write: Callable[[str], _T]) -> _T:
    """`write` fills a hidden folder, which then takes the place of `folder`."""
    folder = os.path.realpath(folder)
    with scratch_prefix(folder) as scratch:
        os.mkdir(scratch)
        result = write(scratch)
        names = sorted(os.listdir(scratch), key=lambda name: name.endswith(".py"))  # a config says it is complete
        if os.path.isdir(folder) and not os.listdir(folder):  # which may be the working directory
            for name in names:
                commit(os.path.join(scratch, name), os.path.join(folder, name))
            return result
        for name in names:
            sync(os.path.join(scratch, name))
        if os.path.exists(folder):
            os.rename(folder, f"{scratch}.replaced")
        os.rename(scratch, folder)
        return result
