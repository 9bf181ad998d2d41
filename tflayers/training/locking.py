"""One run at a time for each model. The system holds the lock, so it ends with the process, however that ends."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tflayers.compiler.build_plan import warn_all
from tflayers.errors import Error

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_SECONDS_TO_WAIT = 0.2  # for a run that is just ending


@contextmanager
def locked(path: str, setting: str) -> Iterator[None]:
    """Refuses a second run that writes to `path`, which is the value of `setting`."""
    import filelock  # here, because it is slow to import

    real = Path(os.path.realpath(path))
    file = real.with_name(f".{real.name}.lock")
    lock = filelock.FileLock(file, _SECONDS_TO_WAIT, fallback_to_soft=False, on_acquired=_write_holder)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Error(
            f"another run ({_read_holder(file) or 'just starting'}) is already training here, and holds the lock on "
            f"{path}. Wait for it, stop it, or give this one another {setting!r}."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise Error(f"setting {setting!r}: {path} cannot be written: {error.strerror}") from None
        warn_all([f"the file system of {path} has no locks ({error.strerror}), so start no second run there"])
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            file.unlink()  # while it is held, so that no other run has it yet
        lock.release()


def _write_holder(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # a full disk is reported by what matters more
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


def _read_holder(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")[:200]
    return ""
