"""How workers meet and what they exchange. Here each worker is a thread."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.training.hosts import two_hosts
from tests.training.runs import ENVIRONMENT
from tflayers import Error
from tflayers.training.distributed import channel, rendezvous
from tflayers.training.distributed.cluster import Cluster
from tflayers.training.distributed.rendezvous import private_channel


def new_job(size):
    return Cluster(("node:0",) * size, job=secrets.token_hex())


def as_worker(cluster, worker, work, seconds=60):
    try:
        with private_channel(replace(cluster, worker=worker), seconds) as own:
            return work(own)
    except Error as error:
        return str(error)


def on_each(size, work, cluster=None):
    cluster = cluster or new_job(size)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda worker: as_worker(cluster, worker, work), range(size)))


def names(own):
    return own.gathered(own.worker)


@pytest.fixture
def without_linux(monkeypatch):
    monkeypatch.setattr(rendezvous, "_HAS_ABSTRACT_SOCKETS", False)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's name
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder, f"tflayers-{os.geteuid()}")


@pytest.mark.parametrize("shape", [(), (0, 3), (2,), (16,), (7, 5)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_get_the_sum_whatever_its_size(monkeypatch, shape, dtype):
    monkeypatch.setattr(channel, "_BLOCK_BYTES", 64)
    arrays = np.random.default_rng(0).standard_normal((3, *shape)).astype(dtype)
    for total in on_each(3, lambda own: own.summed(np.asarray(arrays[own.worker]), 0)):
        np.testing.assert_array_equal(total, arrays[0] + arrays[1] + arrays[2], strict=True)


@pytest.mark.parametrize("array", [np.array([-0.0, np.nan], np.float32), np.array(True), np.array([[2**62 + 1]])])
def test_all_get_the_chiefs_bits(array):
    for got in on_each(2, lambda own: own.chiefs(np.ones_like(array) if own.worker else array, "x")):
        assert (got.tobytes(), got.dtype, got.shape) == (array.tobytes(), array.dtype, array.shape)


@pytest.mark.parametrize("given", [lambda worker: (np.ones(2 + worker), 0), lambda worker: (np.ones(2), worker)])
def test_different_sums_are_never_mixed(given):
    assert all("different networks" in result for result in on_each(2, lambda own: own.summed(*given(own.worker))))


def test_a_worker_that_leaves_ends_the_others():
    results = on_each(3, lambda own: "left" if own.worker == 1 else own.summed(np.ones(2), 0))
    assert [text[:24] for text in results] == ["worker 0 has lost anothe", "left", "worker 2 has lost anothe"]


def test_workers_of_different_steps_do_not_meet():
    first = new_job(2)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(as_worker, replace(first, job=f"{first.job}.1"), 1, names, 0.3)
        assert "worker 0 has waited 0.3 s (worker_timeout_seconds)" in as_worker(first, 0, names, 0.3)
        assert "worker 1 has waited" in other.result()


def test_an_index_that_is_given_twice_is_told():
    cluster = new_job(3)
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(as_worker, cluster, 1, names, 2)
        assert "two workers have the index 1" in as_worker(cluster, 0, names)


def connected(address):
    while (stranger := socket.socket(socket.AF_UNIX)).connect_ex(address):
        stranger.close()
        time.sleep(0.01)
    return stranger


def test_whatever_is_no_worker_is_dropped():
    cluster = new_job(2)
    with ThreadPoolExecutor() as pool:
        chief = pool.submit(as_worker, cluster, 0, names)
        for sent in (b"", b"GET / HTTP/1.1\r\n", b"\0\0\0\2\x80\4", b"\0\0\0\2[]", b"\0\0\0\0017"):
            with connected(rendezvous._private_address(cluster)) as stranger:
                channel.receive(stranger)
                stranger.sendall(sent)
        assert "another worker 0 is waiting" in as_worker(cluster, 0, names)
        assert [as_worker(cluster, 1, names), chief.result()] == [[0, 1], [0, 1]]


# It knows the socket's name and the greeting, so only its user id tells it from a worker.
ANOTHER_USER = """
import os, sys
from tflayers.training.distributed import rendezvous
from tflayers.training.distributed.cluster import Cluster

cluster = Cluster(("node:0",) * 2, int(sys.argv[2]), sys.argv[1])
address = rendezvous._private_address(cluster)
rendezvous._private_address, rendezvous._is_another_users = lambda cluster: address, lambda connection: False
os.setuid(65534)
print(flush=True)
with rendezvous.private_channel(cluster, 60):
    pass
"""


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux, to become another user")
@pytest.mark.parametrize("worker", [0, 1])
def test_another_users_process_is_no_worker(worker):
    cluster = new_job(2)
    command = [sys.executable, "-c", ANOTHER_USER, cluster.job, str(1 - worker)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert "has waited" in as_worker(cluster, worker, lambda own: "met", 1)
            assert other.poll() is None
        finally:
            other.kill()


def test_elsewhere_the_socket_is_a_file_in_a_closed_folder(without_linux):
    cluster = new_job(2)
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as killed:
        killed.bind(rendezvous._private_address(cluster))
    assert on_each(2, lambda own: own.summed(np.ones(1), 0).tolist(), cluster) == [[2], [2]]
    assert (list(without_linux.iterdir()), without_linux.stat().st_mode & 0o777) == ([], 0o700)
    without_linux.chmod(0o755)
    assert "not a folder of yours alone" in as_worker(cluster, 0, names)


# Every job tries the same ports first, and each worker 0 is waiting before any other task starts.
SEVERAL_JOBS = """
import socket, threading, time
from concurrent.futures import ThreadPoolExecutor
from tflayers.training.distributed import rendezvous
from tflayers.training.distributed.cluster import Cluster

rendezvous._ports_for = lambda cluster, ports: list(ports)
all_running = threading.Barrier(6, timeout=60)

def task(job, worker):
    time.sleep(0.3 * worker)
    with rendezvous.with_ports(Cluster(("10.0.0.1:0",) * 2, worker, job), 60) as cluster:
        all_running.wait()
        with socket.create_server(("", int(cluster.addresses[worker].split(":")[1]))):
            all_running.wait()
        return " ".join(cluster.addresses)

with socket.create_server(("", 20000)), socket.create_server(("", 21000)), ThreadPoolExecutor(6) as pool:
    print(*pool.map(task, ["7.1", "8.0", "7.2"] * 2, [0, 0, 0, 1, 1, 1]), sep="\\n")
"""


def test_slurm_jobs_on_a_node_never_share_a_port():
    with two_hosts() as (node, _):
        command = node.command(sys.executable, "-c", SEVERAL_JOBS)
        lines = subprocess.check_output(command, env=ENVIRONMENT, text=True).splitlines()
    assert lines[:3] == lines[3:]
    assert sorted(" ".join(lines[:3]).split()) == [f"10.0.0.1:{port}" for port in range(21001, 21007)]
