"""Which of several workers this process is, by TF_CONFIG or by Slurm. No TensorFlow."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from tflayers.errors import Error, listing, located, show

_MAX_WORKERS = 4096
_EXAMPLE = '{"cluster": {"worker": ["host-a:2222", "host-b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Cluster:
    """Worker 0 is the chief: it alone reads and writes the model's files."""

    addresses: tuple[str, ...] = ("",)  # each is host:port. Slurm names no ports, so its tasks have port 0.
    worker: int = 0
    job: str = ""  # tells apart jobs that have the same addresses

    @property
    def size(self) -> int:
        return len(self.addresses)

    @property
    def hosts(self) -> list[str]:
        return [address.rpartition(":")[0] for address in self.addresses]

    @property
    def has_ports(self) -> bool:
        return not self.addresses[0].endswith(":0")

    @property
    def on_this_host(self) -> list[int]:
        hosts = self.hosts
        return [index for index, host in enumerate(hosts) if host == hosts[self.worker]]

    def spell(self) -> str:
        return ", ".join(address.removesuffix(":0") for address in self.addresses)


def needs_server(cluster: Cluster, *, trusted_network: bool) -> bool:
    """Whether the workers must use TensorFlow's server. Unless the network is trusted, that is refused."""
    if cluster.size == 1:
        return False
    hosts = list(dict.fromkeys(cluster.hosts))
    if len(hosts) > 1 and not (cluster.has_ports and all(map(_is_this_host, hosts))):
        reason = f"the workers are on several hosts ({listing(hosts)})"
    elif not hasattr(socket, "AF_UNIX"):
        reason = "this system has no Unix sockets for the workers"
    else:
        return False
    if not trusted_network:
        raise Error(
            f"{reason}, so each would run TensorFlow's server. That listens on all network interfaces without "
            "authentication, and whoever reaches it can run code as you. If only people you trust can reach these "
            "hosts, set trusted_network = True. Otherwise train on one host, where 'num_devices' needs no server."
        )
    return True


def _is_this_host(host: str) -> bool:
    """Only an address of its own can be bound. Nothing listens on it."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    for family, kind, _, _, address in found:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            return True
    return False


def find_cluster(environment: Mapping[str, str]) -> Cluster:
    if environment.get("TF_CONFIG", "").strip() not in ("", "{}"):
        with located("the environment variable TF_CONFIG"):
            return _from_tf_config(environment["TF_CONFIG"])
    # Only srun sets this. A batch script that runs tf-train itself is one process, whatever it reserved.
    if environment.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        with located("Slurm's environment"):
            return _from_slurm(environment)
    return Cluster()


def _from_tf_config(text: str) -> Cluster:
    try:
        given = json.loads(text)
        jobs, job, index = given["cluster"], given["task"]["type"], given["task"].get("index", 0)
        if others := [name for name in (*jobs, job) if name not in ("chief", "worker")]:
            raise Error(f"the jobs 'chief' and 'worker' are the only ones supported, not {listing(set(others))}")
        addresses = (*jobs.get("chief", []), *jobs.get("worker", []))
        if type(index) is not int or not 0 <= index < len(jobs[job]):
            raise Error(f"the task's index is {show(index)}, but the cluster lists {len(jobs[job])} of {job!r}")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Error(f"{show(text)} is not JSON of the form {_EXAMPLE}") from None
    for address in addresses:
        if not (match := re.fullmatch(r"\S+:([0-9]{1,5})", str(address))) or not 0 < int(match[1]) < 2**16:
            raise Error(f"{show(address)} is no address such as 'host-a:2222'")
    if len(set(addresses)) < len(addresses):
        raise Error("two workers have the same address. Give each its own port.")
    return Cluster(addresses, index + len(jobs.get("chief", [])) * (job == "worker"), str(given.get("job", "")))


def _from_slurm(environment: Mapping[str, str]) -> Cluster:
    try:
        hosts = expand_hosts(environment["SLURM_STEP_NODELIST"])
        counts = []
        for part in environment["SLURM_STEP_TASKS_PER_NODE"].split(","):  # as in "2(x3),1"
            count, _, repeats = part.removesuffix(")").partition("(x")
            counts += [int(count)] * _within_limit(int(repeats or 1))
        _within_limit(sum(counts))
        job = f"{environment['SLURM_JOB_ID']}.{environment.get('SLURM_STEP_ID', 0)}"
        tasks = [(host, task) for host, count in zip(hosts, counts, strict=True) for task in range(count)]
        own = tasks.index((hosts[int(environment["SLURM_NODEID"])], int(environment["SLURM_LOCALID"])))
    except KeyError as error:
        raise Error(f"{error.args[0]} is missing. Start the workers with srun, or set TF_CONFIG.") from None
    except (ValueError, IndexError):
        raise Error("its list of nodes, its tasks per node and this task's place disagree. Set TF_CONFIG.") from None
    return Cluster(tuple(f"{host}:0" for host, _ in tasks), own, job)


def expand_hosts(text: str) -> list[str]:
    """The names in a list such as "gpu[08-10,12],big", in its order."""
    hosts: list[str] = []
    for pattern in re.split(r",(?![^\[]*\])", text):
        names = [""]
        for index, part in enumerate(re.split(r"\[([^\]]*)\]", pattern)):
            endings = _numbers(part) if index % 2 else [part]
            _within_limit(len(hosts) + len(names) * len(endings))
            names = list(map("".join, itertools.product(names, endings)))
        hosts += names
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for first, _, last in (one.partition("-") for one in ranges.split(",")):
        _within_limit(len(numbers) + int(last or first) + 1 - int(first))
        numbers += [f"{number:0{len(first)}}" for number in range(int(first), int(last or first) + 1)]
    return numbers


def _within_limit(count: int) -> int:
    if count > _MAX_WORKERS:
        raise Error(f"a job has at most {_MAX_WORKERS:,} workers")
    return count
