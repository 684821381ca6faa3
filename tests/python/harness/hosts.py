"""Two hosts, made of network namespaces, and a pool of workers that `torchrun` starts on them.

The hosts are joined by a control link, on which ranks meet, and by a link for each rail. Each has
its own subnet, and what is sent from a rail's address can reach only that rail.
"""

import contextlib
import ctypes
import os
import secrets
import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import pytest

from tests.python.harness import worker
from tests.python.harness.pool import START_SECONDS, Pool

RANKS_PER_HOST = 2
RANKS = 2 * RANKS_PER_HOST
CONTROL = "control"
RAILS = [f"rail{index}" for index in range(RANKS_PER_HOST)]
_RENDEZVOUS_PORT = 29500  # Nothing else listens in a new namespace.
_CLONE_NEWNET = 0x40000000


class NoNamespacesError(Exception):
    pass


@contextlib.contextmanager
def two_hosts(ipv6_only=False):
    """Gives the names of their namespaces."""
    prefix = f"shuttle-test-{os.getpid()}-{secrets.token_hex(4)}"
    hosts = [f"{prefix}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _ip(f"netns add {host}")
            stack.callback(_ip, f"netns delete {host}")
            _ip(f"netns exec {host} ip link set lo up")
        for link in (CONTROL, *RAILS):
            _ip(f"-n {hosts[0]} link add {link} type veth peer name {link} netns {hosts[1]}")
            for number, host in enumerate(hosts):
                (_configure_ipv6 if ipv6_only else _configure)(host, number, link)
        yield hosts


def address(link, host_number):
    return f"10.0.{(CONTROL, *RAILS).index(link)}.{host_number + 1}"


def move_to(host):
    """Moves this thread, and those that it starts. It must not yet have used libfabric."""
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    del os.environ["FI_TCP_IFACE"]


@contextlib.contextmanager
def links_down(hosts, links):
    """At the first host, which loses its routes. What the second sends just vanishes."""
    for link in links:
        _ip(f"-n {hosts[0]} link set {link} down")
    yield
    for link in links:
        _bring_up(hosts[0], 0, link)
    for host in hosts:
        _ip(f"-n {host} neighbour flush all")


def _configure(host, number, link):
    mine = address(link, number)
    _ip(f"-n {host} address add {mine}/24 dev {link}")
    _bring_up(host, number, link)
    if link in RAILS:
        _ip(f"-n {host} route add unreachable default table {_table(link)}")
        _ip(f"-n {host} rule add from {mine} lookup {_table(link)}")


def _configure_ipv6(host, number, link):
    """Only the last link, which has the default route, leads to the other host."""
    subnet = f"2001:db8:{(CONTROL, *RAILS).index(link)}:{0 if link == RAILS[-1] else number}"
    _ip(f"-n {host} address add {subnet}::{number + 1}/64 dev {link} nodad")
    _ip(f"-n {host} link set {link} up")
    if link == RAILS[-1]:
        _ip(f"-n {host} -6 route add default dev {link}")


def _bring_up(host, number, link):
    _ip(f"-n {host} link set {link} up")
    if link in RAILS:
        _ip(f"-n {host} route add {address(link, 1 - number)} dev {link} table {_table(link)}")


def _table(rail):
    return 100 + RAILS.index(rail)


def _ip(command):
    try:
        subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise NoNamespacesError("iproute2 is not installed") from None
    except subprocess.CalledProcessError as error:
        raise NoNamespacesError(f"`ip {command}` says: {error.stderr.strip()}") from None


class TorchrunPool(Pool):
    """CPU ranks on the two `hosts`, or with none on loopback. They call back on a Unix socket."""

    def __init__(self, hosts):
        super().__init__(RANKS, "cpu", subgroups=[])
        self.hosts = hosts

    def _launch(self, folder):
        path = os.path.join(folder, "socket")
        variables = os.environ | {
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": worker.python_path(),
        }
        with socket.create_server(path, family=socket.AF_UNIX) as server:
            program = ["-m", __name__, path, CONTROL if self.hosts else "lo"]
            self._processes = [
                _Launcher([*command, *program], env=variables) for command in self._commands()
            ]
            try:
                pipes = [self._accept(server) for _ in range(RANKS)]
            except BaseException:
                self.kill()
                raise
        self._pipes = sorted(pipes, key=Connection.recv)

    def _commands(self):
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        if not self.hosts:
            meeting = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
            return [[*torchrun, f"--nproc-per-node={RANKS}", *meeting.split()]]
        flags = (
            f"--nnodes=2 --nproc-per-node={RANKS_PER_HOST}"
            f" --master-addr={address(CONTROL, 0)} --master-port={_RENDEZVOUS_PORT}"
        )
        return [
            ["ip", "netns", "exec", host, *torchrun, *flags.split(), f"--node-rank={number}"]
            for number, host in enumerate(self.hosts)
        ]

    def _accept(self, server):
        server.settimeout(0.5)
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and all(one.poll() is None for one in self._processes):
            with contextlib.suppress(TimeoutError):
                return Connection(server.accept()[0].detach())
        pytest.fail("torchrun did not start its ranks; see its output", pytrace=False)

    def _last_words(self, pipe):
        return "the worker is gone; see the output of torchrun"


class _Launcher(subprocess.Popen):
    """A `torchrun`, which a pool ends as it would a worker. Its ranks die with it."""

    def join(self, seconds=None):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)


def _serve(path, link):
    client = socket.socket(socket.AF_UNIX)
    client.connect(path)
    pipe, index = Connection(client.detach()), int(os.environ["RANK"])
    pipe.send(index)
    variables = worker.LOOPBACK if link == "lo" else {"GLOO_SOCKET_IFNAME": link}
    worker.serve(pipe, os.getppid(), index, RANKS, "cpu", [], None, variables)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
