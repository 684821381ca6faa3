"""Two nodes of 4 and of 8 processes on one GPU, through each network."""

from typing import NamedTuple

import pytest

from tests.python.harness.network import (
    check_both_modes,
    check_long_batch,
    check_replays,
    split_into_nodes,
)
from tests.python.harness.pool import Pool

pytestmark = pytest.mark.gpu

ALL, FIRST_HALF, SECOND_HALF = range(16), range(8), range(8, 16)
TIMEOUT_SECONDS = 10
JOB_SECONDS = 45
MAX_BREAKS = 2


class Setup(NamedTuple):
    workers: range
    topology: str
    network: str
    eager: bool = False

    def __str__(self):
        return f"2x{len(self.workers) // 2}-{self.topology}-{self.network}" + "-eager" * self.eager


# A process can join only one NVSHMEM world. In this order the workers start twice.
SETUPS = [
    Setup(FIRST_HALF, "mesh", "libfabric"),
    Setup(SECOND_HALF, "rails", "libfabric"),
    Setup(ALL, "mesh", "libfabric"),
    Setup(FIRST_HALF, "rails", "wire", eager=True),
    Setup(FIRST_HALF, "mesh", "nvshmem"),
    Setup(SECOND_HALF, "rails", "nvshmem"),
    Setup(ALL, "mesh", "nvshmem"),
]


class Workers:
    def __init__(self, pool):
        self._pool = pool
        self._worlds = {}  # The setup for which each worker has used NVSHMEM.

    def run(self, setup, check):
        if self._pool.breaks >= MAX_BREAKS:
            pytest.fail(f"the pool of ranks broke {MAX_BREAKS} times", pytrace=False)
        if setup.network == "nvshmem":
            if any(self._worlds.get(worker, setup) != setup for worker in setup.workers):
                self._pool.stop()
                self._worlds.clear()
            self._worlds |= dict.fromkeys(setup.workers, setup)
        self._pool.run(setup.workers, on_two_nodes, setup, check, seconds=JOB_SECONDS)


@pytest.fixture(scope="module")
def workers(pytestconfig):
    with Pool(len(ALL), pytestconfig.getoption("backend"), [FIRST_HALF, SECOND_HALF]) as pool:
        yield Workers(pool)


@pytest.fixture(scope="module", params=SETUPS, ids=str)
def setup(request):
    """As a fixture of the module, it keeps the tests of one setup together."""
    return request.param


def on_two_nodes(rank, setup, check):
    with split_into_nodes(rank.size // 2, setup.topology, setup.network, setup.eager):
        check(rank, setup)


def test_both_modes_are_exact(workers, setup):
    workers.run(setup, both_modes)


def both_modes(rank, setup):
    check_both_modes(rank, rank.size // 2, timeout=TIMEOUT_SECONDS)
    if setup.topology == "mesh":  # The throughput mode is the same on rails.
        check_long_batch(rank, timeout=TIMEOUT_SECONDS)


def test_a_low_latency_round_replays_in_a_graph(workers, setup):
    workers.run(setup, replays)


def replays(rank, setup):
    """Under `deep_ep` the round has hooks."""
    api = "shuttle_ep" if setup.workers == FIRST_HALF else "deep_ep"
    check_replays(rank, api, timeout=TIMEOUT_SECONDS)
