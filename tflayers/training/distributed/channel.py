"""What workers send each other without TensorFlow's server. It is JSON or plain numbers, so it cannot run code."""

from __future__ import annotations

import json
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflayers.errors import Error

_MAX_MESSAGE_BYTES = 2**28
_BLOCK_BYTES = 2**22  # a larger array is summed piece by piece


def send(connection: socket.socket, value: object) -> None:
    text = json.dumps(value).encode()
    connection.sendall(len(text).to_bytes(4, "big") + text)


def receive(connection: socket.socket, max_bytes: int = _MAX_MESSAGE_BYTES) -> Any:
    """Raises an `OSError` if the other side has gone, or sends something else."""
    if (size := int.from_bytes(_read(connection, 4), "big")) > max_bytes:
        raise ConnectionError("the message is too long")
    try:
        return json.loads(_read(connection, size))
    except (ValueError, RecursionError):
        raise ConnectionError("the message is not JSON") from None


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionError("the connection is closed")
        data += part
    return data


def lost_worker(worker: int) -> Error:
    return Error(
        f"worker {worker} has lost another worker, which died or cannot be reached. Every checkpoint is whole: start "
        "all workers again to continue."
    )


class Channel:
    """Worker 0 has a connection to each of the others, in their order. All must make the same calls."""

    def __init__(self, connections: Sequence[socket.socket], worker: int, workers: int) -> None:
        self._connections, self.worker, self.workers = connections, worker, workers
        self._blocks: NDArray[np.uint8] | None = None
        self.failure: Error | None = None  # kept, because TensorFlow replaces an exception that passes through a graph
        if hasattr(os, "register_at_fork"):  # a child of a dataset's code would hide this worker's death
            os.register_at_fork(after_in_child=self.close)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        self._blocks = None

    def gathered(self, value: object) -> list[Any]:
        """Each worker's `value`, which must be plain JSON data."""
        values: list[Any]
        with self._noting_failure():
            if self.worker:
                send(self._connections[0], value)
                values = receive(self._connections[0])
            else:
                values = [json.loads(json.dumps(value)), *map(receive, self._connections)]
                for connection in self._connections:
                    send(connection, values)
        return values

    def summed(self, array: NDArray[Any], label: int | str) -> NDArray[Any]:
        """The sum over the workers of one host, with the same bits for all. Each adds up a part, in shared memory."""
        if self._blocks is None:
            self._blocks = self._shared_blocks()
        blocks, flat = self._blocks.view(array.dtype), array.reshape(-1)
        parts, sums, result = blocks[:-1], blocks[-1], np.empty_like(flat)
        for start in range(0, flat.size, sums.size):
            size = min(flat.size - start, sums.size)
            parts[self.worker, :size] = flat[start : start + size]
            self._wait_for_all([label, array.dtype.name, *array.shape])
            own = slice(size * self.worker // self.workers, size * (self.worker + 1) // self.workers)
            with np.errstate(all="ignore"):  # the step reports what is not finite
                np.add.reduce(parts[:, own], axis=0, dtype=array.dtype, out=sums[own])
            self._wait_for_all(None)
            result[start : start + size] = sums[:size]
        return result.reshape(array.shape)

    def chiefs(self, array: NDArray[Any], label: str) -> NDArray[Any]:
        """Worker 0's `array`. Adding zeros to its bytes keeps every bit, whatever its type."""
        own = np.frombuffer(array.tobytes(), np.uint8)
        return self.summed(np.zeros_like(own) if self.worker else own, label).view(array.dtype).reshape(array.shape)

    def _wait_for_all(self, place: object) -> None:
        if any(other != place for other in self.gathered(place)):
            self.failure = Error("the workers have different networks. Give all of them the same config and arguments.")
            raise self.failure

    def _shared_blocks(self) -> NDArray[np.uint8]:
        """One for each worker, and one for the sums. The memory has no name, so only these processes can reach it."""
        size = (self.workers + 1) * _BLOCK_BYTES
        self._wait_for_all("memory")
        with self._noting_failure():
            descriptors = socket.recv_fds(self._connections[0], 1, 1)[1] if self.worker else [_unnamed_file(size)]
            if not descriptors:
                raise ConnectionError("the connection is closed")
            try:
                for connection in () if self.worker else self._connections:
                    socket.send_fds(connection, [b"m"], descriptors)
                return np.frombuffer(mmap.mmap(descriptors[0], size), np.uint8).reshape(-1, _BLOCK_BYTES)
            finally:
                os.close(descriptors[0])

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        if self.failure:
            raise self.failure
        try:
            yield
        except OSError as error:
            other = Error(f"worker {self.worker} cannot exchange data with the others: {error.strerror}")
            self.failure = lost_worker(self.worker) if isinstance(error, ConnectionError | TimeoutError) else other
            self.close()  # so that those who wait for this one learn it at once
            raise self.failure from error


def _unnamed_file(size: int) -> int:
    if hasattr(os, "memfd_create"):  # not in /dev/shm, which is tiny in many containers
        descriptor = os.memfd_create("tflayers")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
