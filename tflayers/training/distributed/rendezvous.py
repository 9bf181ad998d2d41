"""How the workers of a job find worker 0 and connect to it. No TensorFlow."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import socket
import stat
import struct
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from tflayers.errors import Error
from tflayers.training.distributed.channel import Channel, receive, send
from tflayers.training.distributed.cluster import Cluster

# Both lie below the ports that Linux hands out itself.
_MEETING_PORTS, _SERVER_PORTS = range(20000, 21000), range(21000, 32000)
_MEETING_PORTS_PER_JOB = 32
_SECONDS_BETWEEN_TRIES = 0.05
_SECONDS_TO_ANSWER = 2.0
_MAX_GREETING_BYTES = 100
_HAS_ABSTRACT_SOCKETS = sys.platform == "linux"  # they have no file, and their name is free once the process ends


def waited_too_long(cluster: Cluster, seconds: float) -> Error:
    return Error(
        f"worker {cluster.worker} has waited {seconds:g} s (worker_timeout_seconds) for the others. Start the same "
        f"command for each of {cluster.spell()}, and look for an error there."
    )


@contextmanager
def private_channel(cluster: Cluster, seconds: float) -> Iterator[Channel]:
    """Between the workers of one host, over a Unix socket that admits only this user's processes."""
    address = _private_address(cluster)
    if cluster.worker:
        connections = [_join(cluster, [address], seconds)]
    else:
        with _listening_privately(address, cluster) as server:
            connections = _admit(cluster, server, seconds)
    with closing(Channel(connections, cluster.worker, cluster.size)) as channel:
        yield channel


@contextmanager
def with_ports(cluster: Cluster, seconds: float) -> Iterator[Cluster]:
    """Slurm's tasks come without ports. Each reserves one for as long as this lasts, and tells the others."""
    if cluster.has_ports:
        yield cluster
        return
    # Worker 0 takes the first of these that is free, and the others know it by its greeting.
    ports = _ports_for(cluster, _MEETING_PORTS)[:_MEETING_PORTS_PER_JOB]
    with _bound_to_one_of(_ports_for(cluster, _SERVER_PORTS)) as reserved:
        # Set only now, this lets TensorFlow's server bind the port too, but no other job's reservation.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if cluster.worker:
            connections = [_join(cluster, [(cluster.hosts[0], port) for port in ports], seconds)]
        else:
            with _bound_to_one_of(ports) as server:
                server.listen(cluster.size)
                connections = _admit(cluster, server, seconds)
        with closing(Channel(connections, cluster.worker, cluster.size)) as channel:
            chosen = channel.gathered(reserved.getsockname()[1])
        yield replace(cluster, addresses=tuple(map("{}:{}".format, cluster.hosts, chosen)))


def _name(cluster: Cluster) -> str:
    return hashlib.sha256(repr((cluster.job, cluster.addresses)).encode()).hexdigest()[:24]


def _ports_for(cluster: Cluster, ports: range) -> list[int]:
    first = int(_name(cluster), 16) % len(ports)
    return [*ports[first:], *ports[:first]]


def _bound_to_one_of(ports: Sequence[int]) -> socket.socket:
    """The system binds a port for one socket only, so two jobs cannot get the same."""
    both = socket.has_dualstack_ipv6()
    own = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        own.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    for port in ports:
        with contextlib.suppress(OSError):
            own.bind(("", port))
            return own
    own.close()
    raise Error(f"none of {len(ports):,} ports from {ports[0]} on is free for the workers. Name others in TF_CONFIG.")


def _private_address(cluster: Cluster) -> str:
    user = f"tflayers-{os.geteuid()}"
    if _HAS_ABSTRACT_SOCKETS:
        return f"\0{user}-{_name(cluster)}"
    folder = os.path.join(tempfile.gettempdir(), user)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise Error(f"the workers meet in {folder}, but that is not a folder of yours alone. Set another TMPDIR.")
    return os.path.join(folder, _name(cluster))


@contextmanager
def _listening_privately(address: str, cluster: Cluster) -> Iterator[socket.socket]:
    with ExitStack() as stack:
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            if not _HAS_ABSTRACT_SOCKETS:
                with socket.socket(socket.AF_UNIX) as probe:
                    if probe.connect_ex(address) == errno.ECONNREFUSED:  # a killed worker left it
                        os.remove(address)
            server.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise Error(f"another worker 0 is waiting for {cluster.spell()}. Give each job its own.") from None
            raise Error(f"the workers cannot meet at the Unix socket {address.lstrip(chr(0))}: {error}") from None
        if not _HAS_ABSTRACT_SOCKETS:
            stack.callback(os.remove, address)
        server.listen(cluster.size)
        yield server


def _is_another_users(connection: socket.socket) -> bool:
    """Anyone on the host can connect to an abstract socket, or take its name. A socket's file is in a closed folder."""
    if connection.family != socket.AF_UNIX or not _HAS_ABSTRACT_SOCKETS:
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] != os.geteuid())


def _admit(cluster: Cluster, server: socket.socket, seconds: float) -> list[socket.socket]:
    """The connections of workers 1, 2 and so on. Whoever else connects is dropped."""
    deadline, admitted = time.monotonic() + seconds, dict[int, socket.socket]()
    server.settimeout(_SECONDS_BETWEEN_TRIES)
    with ExitStack() as on_failure:
        while len(admitted) < cluster.size - 1:
            if time.monotonic() > deadline:
                raise waited_too_long(cluster, seconds)
            with contextlib.suppress(OSError), ExitStack() as unless_admitted:
                connection = unless_admitted.enter_context(server.accept()[0])
                if _is_another_users(connection):
                    continue
                connection.settimeout(_SECONDS_TO_ANSWER)
                send(connection, _name(cluster))
                worker = receive(connection, _MAX_GREETING_BYTES)
                if worker not in range(1, cluster.size):
                    continue
                if worker in admitted:
                    raise Error(f"two workers have the index {worker}. Give each its own in TF_CONFIG.")
                send(connection, "admitted")
                connection.settimeout(None)
                admitted[worker] = connection
                on_failure.push(unless_admitted.pop_all())
        on_failure.pop_all()
    return [admitted[worker] for worker in sorted(admitted)]


def _join(cluster: Cluster, addresses: Sequence[str | tuple[str, int]], seconds: float) -> socket.socket:
    """The connection to worker 0, at one of `addresses`. Nothing is sent to whoever does not greet as worker 0."""
    deadline = time.monotonic() + seconds
    for address in itertools.cycle(addresses):
        with contextlib.suppress(OSError), ExitStack() as unless_admitted:
            if isinstance(address, tuple):
                connection = unless_admitted.enter_context(socket.create_connection(address, _SECONDS_TO_ANSWER))
            else:
                connection = unless_admitted.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(_SECONDS_TO_ANSWER)
                connection.connect(address)
            if not _is_another_users(connection) and receive(connection, _MAX_GREETING_BYTES) == _name(cluster):
                send(connection, cluster.worker)
                connection.settimeout(None)  # worker 0 now answers or closes
                receive(connection, _MAX_GREETING_BYTES)
                unless_admitted.pop_all()
                return connection
        if time.monotonic() > deadline:
            break
        time.sleep(_SECONDS_BETWEEN_TRIES)
    raise waited_too_long(cluster, seconds)
