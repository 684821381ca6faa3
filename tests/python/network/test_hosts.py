"""Ranks that `torchrun` starts on two hosts, and that find their nodes by themselves."""

import contextlib
import errno
import socket
import warnings
from types import SimpleNamespace

import pytest

import deep_ep
import shuttle_ep
from tests.python.harness.apis import connect
from tests.python.harness.failures import raises
from tests.python.harness.hosts import (
    CONTROL,
    RAILS,
    RANKS,
    RANKS_PER_HOST,
    NoNamespacesError,
    TorchrunPool,
    address,
    two_hosts,
)
from tests.python.harness.layer import Layer
from tests.python.harness.network import check_both_modes, check_long_batch, check_replays
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

RAIL_NICS = ",".join(RAILS)


@pytest.fixture(scope="module")
def cluster(pytestconfig):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("these hosts have CPU ranks")
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts())
        except NoNamespacesError as error:
            warnings.warn(f"no network namespaces, so using loopback: {error}", stacklevel=1)
            hosts = None
        yield stack.enter_context(TorchrunPool(hosts))


@pytest.fixture
def real_hosts(cluster):
    if not cluster.hosts:
        pytest.skip("network namespaces cannot be made here, and loopback has no such network")
    return cluster


def run(cluster, topology, nic, function):
    variables = {"SHUTTLE_TOPOLOGY": topology, "SHUTTLE_NETWORK": "libfabric", "SHUTTLE_NIC": nic}
    if not cluster.hosts:
        variables |= {"SHUTTLE_NIC": "lo", "SHUTTLE_RANKS_PER_NODE": RANKS_PER_HOST}
    cluster.run(RANKS, with_variables, variables, function)


def with_variables(rank, variables, function):
    with environment(**variables):
        function(rank)


@pytest.mark.parametrize(("topology", "nic"), [("mesh", CONTROL), ("rails", RAIL_NICS)])
def test_both_modes_are_exact_under_both_apis(cluster, topology, nic):
    run(cluster, topology, nic, both_modes)


def both_modes(rank):
    assert deep_ep.get_physical_domain_size(rank.group) == (2, RANKS_PER_HOST)
    check_both_modes(rank, RANKS_PER_HOST)
    check_long_batch(rank)
    check_replays(rank, "deep_ep")


def test_the_test_network_has_no_route_between_rails(real_hosts):
    outcomes = real_hosts.run(RANKS, routes_from_its_rail)
    assert outcomes == [[0, errno.EHOSTUNREACH], [errno.EHOSTUNREACH, 0]] * 2


def routes_from_its_rail(rank):
    """The error of connecting to each rail of the other host. For UDP that sends nothing."""

    def attempt(rail):
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind((address(RAILS[local_rank], host), 0))
            return probe.connect_ex((address(rail, 1 - host), 9))

    host, local_rank = divmod(rank.index, RANKS_PER_HOST)
    return [attempt(rail) for rail in RAILS]


def test_a_mesh_on_rails_fails_at_start_up_only_if_it_has_staging(real_hosts):
    run(real_hosts, "mesh", RAIL_NICS, mesh_on_rails)


def mesh_on_rails(rank):
    with pytest.raises(shuttle_ep.Error, match="start-up") as caught:
        rank.communicator(0, staging_bytes=1 << 20, timeout=3)
    message = str(caught.value)
    assert caught.value.code == "system", message
    assert "no route to rank" in message and "SHUTTLE_TOPOLOGY=rails" in message, message
    assert len(set(rank.gather(caught.value.culprit))) == 1
    with connect(rank, "shuttle_ep") as end:  # The throughput mode keeps to its rail.
        Layer(rank, 20).round(end)


def test_hosts_may_be_split_further(real_hosts):
    run(real_hosts, "rails", CONTROL, a_node_for_each_rank)


def a_node_for_each_rank(rank):
    with environment(SHUTTLE_RANKS_PER_NODE=1):
        assert deep_ep.get_physical_domain_size(rank.group) == (RANKS, 1)
        check_both_modes(rank, 1)


def test_nodes_that_are_unequal_interleaved_or_larger_than_a_host_are_refused(real_hosts):
    run(real_hosts, "mesh", CONTROL, bad_nodes)


def bad_nodes(rank):
    def refuses(group, text):
        for start in (deep_ep.get_physical_domain_size, shuttle_ep.Communicator):
            with pytest.raises(shuttle_ep.Error, match=text) as caught:
                start(group)
            assert caught.value.code == "system", caught.value

    with environment(SHUTTLE_HEAP_BYTES=0):
        for members, text in (((0, 2, 1, 3), "host by host"), ((0, 1, 2), "unequal")):
            with group_of(rank, members) as group:
                if group is not None:
                    refuses(group, text)
    with raises("system", RANKS_PER_HOST, "start-up", "keep each node on one host"):
        rank.communicator(0, ranks_per_node=RANKS)


@contextlib.contextmanager
def group_of(rank, members):
    """Like an mpi4py communicator, so that ranks can come in any order. None for the others."""

    def all_gather(mine):
        everyone = rank.gather((mine,))
        return [everyone[member][0] for member in members]

    if rank.index in members:
        index = members.index(rank.index)
        yield SimpleNamespace(
            Get_rank=lambda: index, Get_size=members.__len__, allgather=all_gather
        )
        rank.gather(None)
    else:
        yield None
        while any(rank.gather(None)):  # It stands by until the members have finished.
            pass
