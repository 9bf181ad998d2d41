"""Two hosts on a network of their own: two network namespaces, joined by a veth pair."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

CONNECTING = """
import socket, sys
for port in sys.argv[2:]:
    with socket.socket() as probe:
        if probe.connect_ex((sys.argv[1], int(port))) == 0:
            print(port)
"""


@dataclass(frozen=True)
class Host:
    pid: int  # of a process that keeps the namespace
    address: str

    def command(self, *command):
        return ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials", *command]

    def listening(self):
        """The TCP ports, on any interface."""
        tables = [path.read_text().splitlines()[1:] for path in Path(f"/proc/{self.pid}/net").glob("tcp*")]
        assert tables
        rows = [line.split() for table in tables for line in table]
        return sorted({int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"})

    def reaches(self, other):
        """The ports of `other` that accept a connection from here."""
        command = self.command(sys.executable, "-c", CONNECTING, other.address, *map(str, other.listening()))
        return list(map(int, subprocess.check_output(command).split()))


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:

        def host(address, *making):
            pipe = subprocess.PIPE
            keeper = stack.enter_context(subprocess.Popen([*making, "sh", "-c", "echo; cat"], stdin=pipe, stdout=pipe))
            if not keeper.stdout.readline():
                raise OSError("no namespace")
            return Host(keeper.pid, address)

        try:
            a = host("10.0.0.1", "unshare", "--map-root-user", "--net")
            b = host("10.0.0.2", *a.command("unshare", "--net"))
            subprocess.run(a.command(*f"ip link add wire type veth peer name wire netns {b.pid}".split()), check=True)
            for one in (a, b):
                script = f"link set lo up\naddress add {one.address}/24 dev wire\nlink set wire up\n"
                subprocess.run(one.command("ip", "-batch", "-"), input=script, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs network namespaces, which `unshare`, `nsenter` and `ip` cannot make here: {error}")
        yield a, b
