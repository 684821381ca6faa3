"""Two hosts that have no IPv4 address but loopback's."""

import time

import pytest

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.hosts import NoNamespacesError, move_to, two_hosts
from tests.python.harness.layer import Layer
from tests.python.harness.rank import MIB

pytestmark = pytest.mark.lengthy

TIMEOUT = 30
KEPT = []


def test_they_find_their_route_and_notice_a_death_at_once(killable):
    try:
        with two_hosts(ipv6_only=True) as hosts:
            workers = killable.take(2)
            killable.run(workers, make_a_round, hosts)
            killable.remove(workers[1])
            killable.run(workers[:1], call_without_rank_1)
    except NoNamespacesError as error:
        pytest.skip(f"network namespaces with IPv6 cannot be made here: {error}")
    finally:
        killable.kill()


def make_a_round(rank, hosts):
    move_to(hosts[rank.index])
    comm = shuttle_ep.Communicator(rank.group, heap_bytes=MIB, timeout=TIMEOUT)
    end, layer = ShuttleEnd(comm), Layer(rank, 8)
    layer.round(end)
    KEPT.extend((end, layer))


def call_without_rank_1(_):
    end, layer = KEPT
    start = time.monotonic()
    with pytest.raises(shuttle_ep.Error, match="rank 1 has died"):
        layer.run(end)
    assert time.monotonic() - start < TIMEOUT / 3
