"""Writes files so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from tflayers.errors import Error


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


@contextmanager
def scratch_prefix(path: str) -> Iterator[str]:
    """A hidden name beside `path`. Whatever starts with it is removed afterwards, and before, if a crash left it."""
    folder, name = os.path.split(os.path.abspath(path))
    scratch = os.path.join(folder, scratch_name(name))
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise Error(f"{path} cannot be written: it is a device or a pipe. Name a file.")

    def clear() -> None:
        for leftover in glob.glob(f"{glob.escape(scratch)}*"):
            (shutil.rmtree if os.path.isdir(leftover) and not os.path.islink(leftover) else os.remove)(leftover)

    try:
        os.makedirs(folder, exist_ok=True)
        clear()
        yield scratch
        sync(folder)
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            clear()


def commit(scratch: str, path: str) -> None:
    sync(scratch)
    os.replace(scratch, path)
