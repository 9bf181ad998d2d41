"""One run at a time for each model. The system holds the lock, so it ends with the process, however that ends."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tflayers.compiler.build_plan import warn_all
from tflayers.errors import Error

if sys.platform == "win32":
    import msvcrt

    def _take(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _take(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def locked(path: str, setting: str) -> Iterator[None]:
    """Refuses a second run that writes to `path`, which is the value of `setting`."""
    folder, name = os.path.split(os.path.realpath(path))
    lock = os.path.join(folder, f".{name}.lock")
    while True:
        try:
            os.makedirs(folder, exist_ok=True)
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise Error(f"setting {setting!r}: {path} cannot be written: {error.strerror}") from None
        try:
            _take_or_refuse(descriptor, path, setting)
            if not _is_file(descriptor, lock):  # the run before removed it just now
                continue
            with contextlib.suppress(OSError):  # a full disk is reported by what matters more
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    os.remove(lock)
            return
        finally:
            os.close(descriptor)


def _take_or_refuse(descriptor: int, path: str, setting: str) -> None:
    try:
        _take(descriptor)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            warn_all([f"the file system of {path} has no locks ({error.strerror}), so start no second run there"])
            return
        holder = ""
        with contextlib.suppress(OSError):
            holder = os.read(descriptor, 200).decode(errors="replace")
        raise Error(
            f"another run ({holder or 'just starting'}) is already training here, and holds the lock on {path}. "
            f"Wait for it, stop it, or give this one another {setting!r}."
        ) from None


def _is_file(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False
