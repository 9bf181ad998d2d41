"""`tf-train --workers N`: starts the workers on this host, and ends them together. No TensorFlow."""

from __future__ import annotations

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from tflayers.errors import Error
from tflayers.lazy import core_count
from tflayers.training.distributed.cluster import find_cluster
from tflayers.training.signals import SIGNALS, handling

_MAX_WORKERS = 256
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0  # after one has failed, for the others to print their errors
_WORKER = (
    "import sys; from tflayers.training.distributed.launcher import end_with_launcher; end_with_launcher(); "
    "from tflayers.cli.main import train_main; sys.exit(train_main())"
)


def launch(count: int, argv: Sequence[str]) -> int:
    """Runs `tf-train` with the arguments `argv` as `count` workers. Returns the exit status."""
    if not 1 <= count <= _MAX_WORKERS:
        raise Error(f"--workers must be from 1 to {_MAX_WORKERS}, not {count}")
    if find_cluster(os.environ).size > 1:
        raise Error("--workers starts workers itself, but TF_CONFIG or srun has made this process one. Leave it out.")
    if not hasattr(socket, "AF_UNIX"):
        raise Error("--workers needs Unix sockets to keep the workers off the network. Use 'num_devices', or WSL.")
    job = secrets.token_hex(16)
    workers: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to the workers too, and a second one would not wait. So that goes on as SIGTERM.
        signals.append(number)
        for worker in workers:
            if signals.count(signal.SIGINT) > 1:
                worker.kill()
            else:
                worker.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    try:
        with handling(pass_on):
            for index in range(count):
                command = [sys.executable, "-P", "-c", _WORKER, *argv]
                workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=_environment(job, count, index)))
            if signals:
                pass_on(signal.SIGTERM, None)
            failed = _first_to_fail(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    if failed is None:
        return 0
    status = workers[failed].returncode
    if signals and status != 2:
        return 128 + signals[0]
    if status in (2, *(128 + number for number in SIGNALS)):  # it has said why
        return status
    how = (
        f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    )
    raise Error(f"worker {failed} {how}, so the job ends. Every checkpoint is whole: the same command continues.")


def end_with_launcher() -> None:
    """A worker's input is a pipe from the launcher, which closes even if that is killed."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, name="tflayers-launcher", daemon=True).start()


def _first_to_fail(workers: Sequence[subprocess.Popen[bytes]]) -> int | None:
    """Waits until all have ended, or shortly after one has failed. A death counts before the errors that it causes."""
    deadline = None
    while True:
        statuses = [worker.poll() for worker in workers]
        failed = [index for index, status in enumerate(statuses) if status]
        if failed and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
            first = min(failed, key=lambda index: statuses[index] == 2)
        if None not in statuses or (deadline is not None and time.monotonic() > deadline):
            return first if failed else None
        time.sleep(_POLL_SECONDS)


def _environment(job: str, count: int, index: int) -> dict[str, str]:
    addresses = [f"localhost:{number + 1}" for number in range(count)]  # only names: on one host no port is opened
    tf_config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}, "job": job}
    return {
        "TF_NUM_INTRAOP_THREADS": str(max(core_count() // count, 1)),
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TF_CONFIG": json.dumps(tf_config),
    }
