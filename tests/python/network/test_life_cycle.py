"""Making and ending communicators that span nodes."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, connect_low_latency
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.network import both_networks, split_into_nodes
from tests.python.harness.pool import Pool, on_ranks
from tests.python.harness.resources import leaks_nothing

pytestmark = pytest.mark.lengthy

KEPT_OPEN = {}


@both_networks
@on_ranks(4)
def test_communicators_end_in_any_order_and_leave_nothing_behind(rank, network):
    def cycle(step):
        api, topology = ("shuttle_ep", "deep_ep")[step % 2], ("mesh", "rails")[step // 2 % 2]
        with split_into_nodes(2, topology, network), connect_low_latency(rank, api) as end:
            normal.round(end)
            got = layer.dispatch(end)
            combined = layer.combine(end, got, hook=True)
            rank.lag(step % 4, 0.05)  # It has yet to receive when its peers go.
            combined.receive()
        layer.check(got, combined.x)

    def fail_to_start():
        with split_into_nodes(2), raises("system", 3, "absent0"):
            rank.communicator(0, nic="absent0" if rank.index == 3 else "lo")

    normal, layer = Layer(rank), LowLatencyLayer(rank).prepared()
    for step in (1, 2):  # What is loaded at first use stays, and is no leak.
        cycle(step)
    fail_to_start()
    with leaks_nothing(rank):
        for step in range(8):
            cycle(step)
        fail_to_start()


@both_networks
@on_ranks(4)
def test_a_rank_that_closes_without_its_hook_still_takes_its_local_peers_rows(rank, network):
    """On rails, what rank 2 sends to rank 1 lands with rank 0."""
    layer = LowLatencyLayer(rank, 8).prepared()
    with split_into_nodes(2, "rails", network), connect_low_latency(rank, "shuttle_ep") as end:
        rank.lag(2, 0.2)
        got = layer.dispatch(end, hook=True)
        if rank.index != 0:
            got.receive()
            end.settle()
            layer.arrival.check(got)


def test_peers_that_have_exited_or_were_killed_hold_up_no_close(pytestconfig):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("killing a process can harm the others that share its GPU")
    with Pool(4, "cpu", subgroups=[(0, 1)]) as own_pool:
        own_pool.run(4, open_communicators)
        own_pool.end_worker(2, kill=False)
        own_pool.end_worker(3, kill=True)
        own_pool.run(2, close_without_peers)


def open_communicators(rank):
    """Only the one that will make a call has a short timeout: no close may wait for its own."""
    ways = [("mesh", "libfabric"), ("rails", "libfabric"), ("rails", "wire")]
    uses = [*itertools.product(ways, ("idle", "sending")), (ways[0], "waiting")]
    for way, use in uses:
        with split_into_nodes(2, *way):
            comm = KEPT_OPEN[way, use] = shuttle_ep.Communicator(
                rank.group,
                heap_bytes=0,
                staging_bytes=shuttle_ep.staging_bytes(4, 8, 2048, 2),
                timeout=2 if use == "waiting" else 600,
            )
        LowLatencyLayer(rank).round(ShuttleEnd(comm))
    if rank.index == 2:
        for comm in KEPT_OPEN.values():
            comm.close()


def close_without_peers(rank):
    """A close lingers for about 10 s over a call that is not finished, so all run at once."""

    def use_and_close(way, use):
        comm = KEPT_OPEN[way, use]
        if use == "sending":
            layer.dispatch(ShuttleEnd(comm), hook=True)
        elif use == "waiting":
            with pytest.raises(shuttle_ep.Error) as caught:
                normal.run(ShuttleEnd(comm))
            assert (caught.value.code, caught.value.culprit // 2) == ("timeout", 1), caught.value
        start = time.monotonic()
        comm.close()
        assert time.monotonic() - start < (8 if use == "idle" else 25), (way, use)

    normal, layer = Layer(rank), LowLatencyLayer(rank)
    with ThreadPoolExecutor(len(KEPT_OPEN)) as threads:
        for closing in [threads.submit(use_and_close, *key) for key in KEPT_OPEN]:
            closing.result()


def test_a_rank_that_has_aborted_does_not_linger_for_a_stopped_peer(killable):
    workers = killable.take(2)
    pids = killable.run(workers, open_one_communicator)
    os.kill(pids[1], signal.SIGSTOP)
    killable.run(workers[:1], send_abort_and_close)


def open_one_communicator(rank):
    layer = LowLatencyLayer(rank)
    with split_into_nodes(1):
        staging = shuttle_ep.staging_bytes(2, 8, 2048, 2)
        end = ShuttleEnd(shuttle_ep.Communicator(rank.group, heap_bytes=0, staging_bytes=staging))
    layer.round(end)
    KEPT_OPEN["alone"] = end, layer
    return os.getpid()


def send_abort_and_close(_):
    end, layer = KEPT_OPEN["alone"]
    layer.dispatch(end, hook=True)
    end.comm.abort()
    start = time.monotonic()
    end.close()
    assert time.monotonic() - start < 3
