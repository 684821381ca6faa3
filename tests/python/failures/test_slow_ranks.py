"""Ranks that are suspended, throttled or quick to leave, and yet at no fault."""

import os
import signal
import time

import pytest
import torch

from tests.python.harness.apis import connect, connect_low_latency
from tests.python.harness.failures import fails
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, connect_with_masks
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB, environment
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.lengthy

TIMEOUT = 1


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("ranks_per_node", [2, 1])
def test_time_in_which_all_ranks_are_stopped_does_not_count(killable, ranks_per_node, masks):
    """Rank 0 is stopped in its wait, and is continued first."""
    workers = killable.take(2)
    processes = killable.run(workers, step_across_a_stop, ranks_per_node, masks)
    time.sleep(0.25)
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    time.sleep(2.5 * TIMEOUT)
    os.kill(processes[0], signal.SIGCONT)
    time.sleep(0.1)
    killable.resume(workers[1])
    killable.collect(workers)


def step_across_a_stop(rank, ranks_per_node, masks):
    opened, layer = (connect_with_masks, MaskedLayer(rank)) if masks else (connect, Layer(rank))
    with split_into_nodes(ranks_per_node), opened(rank, "shuttle_ep", timeout=TIMEOUT) as end:
        rank.gather()
        rank.report(os.getpid())
        if rank.index == 1:
            rank.await_resumption()
        for _ in range(3):
            layer.expect(end, []) if masks else layer.round(end)


@pytest.mark.parametrize("ranks_per_node", [4, 2])
def test_a_throttled_rank_that_makes_steady_progress_is_waited_for(killable, ranks_per_node):
    """On two nodes, ranks 2 and 3 go on to a call in which they await one that only waits."""
    workers = killable.take(4)
    slow = killable.run(workers, send_while_throttled, ranks_per_node)[1]
    start = time.monotonic()
    while time.monotonic() - start < 3 * TIMEOUT:
        os.kill(slow, signal.SIGSTOP)
        time.sleep(0.1)
        os.kill(slow, signal.SIGCONT)
        time.sleep(0.002)
    seconds = killable.collect(workers)
    assert seconds[0] > 2 * TIMEOUT, seconds  # Or the test shows nothing.


def send_while_throttled(rank, ranks_per_node):
    tokens, hidden = 1 << 21, 8  # Many short rows take long in little memory.
    x = torch.arange(tokens * hidden, dtype=torch.int32).view(tokens, hidden)
    mine = x if rank.index == 1 else x[:0]
    ids = torch.zeros(len(mine), 1, dtype=torch.int32)
    with split_into_nodes(ranks_per_node), rank.communicator(0) as setup_comm:
        handle = setup_comm.dispatch(mine, ids, num_experts=4).handle
    with split_into_nodes(ranks_per_node), rank.communicator(128 * MIB, timeout=TIMEOUT) as comm:
        rank.gather()
        rank.report(os.getpid())
        start = time.monotonic()
        rows = comm.dispatch(mine, handle=handle).x
        seconds = time.monotonic() - start
        comm.dispatch(x[:0], ids[:0], num_experts=4)
    assert_same(rows, x if rank.index == 0 else x[:0], "the rows")
    return seconds


@pytest.mark.parametrize("mode", ["throughput", "low latency", "masks"])
def test_a_rank_may_exit_at_once_after_its_last_call(killable, mode):
    workers = killable.take(2)
    killable.run(workers, leave_after_a_round, mode)
    assert killable.exit_status(workers[1], 5) == 0


def leave_after_a_round(rank, mode):
    """Rank 1 has few tokens and all the experts, so it ends with many rows still to send."""
    shape = {"tokens": (128, 1), "hidden": 7168, "among": range(2, 4)}
    if mode == "throughput":
        layer, opened = Layer(rank, **shape), connect
    else:
        layer = MaskedLayer(rank, max_tokens=128, **shape)
        opened = connect_with_masks if mode == "masks" else connect_low_latency
    sizes = () if mode == "throughput" else (128, 7168)
    with split_into_nodes(1), opened(rank, "shuttle_ep", *sizes) as end:
        if rank.index == 1:
            rank.report()
        results = layer.run(end)
        if rank.index == 1:
            os._exit(0)
        layer.check(*results)


@on_ranks(2)
def test_synchronize_returns_only_once_the_writes_have_landed(rank):
    layer, latency = LowLatencyLayer(rank).prepared(), 0.2
    with (
        split_into_nodes(1, network="wire"),
        environment(SHUTTLE_WIRE=f"latency={latency * 1e6}"),
        connect_low_latency(rank, "shuttle_ep") as end,
    ):
        start = time.monotonic()
        got = layer.dispatch(end, hook=True)
        end.comm.synchronize()
        assert time.monotonic() - start > latency
        got.receive()
        layer.arrival.check(got)


@pytest.mark.parametrize("masks", [False, True])
def test_a_rank_that_never_takes_the_writes_is_lost_at_the_timeout(killable, masks):
    killable.run(killable.take(2), send_to_a_stopped_rank, masks)


def send_to_a_stopped_rank(rank, masks):
    opened = connect_with_masks if masks else connect_low_latency
    with split_into_nodes(1), opened(rank, "shuttle_ep", timeout=TIMEOUT) as end:
        rank.gather()
        if rank.index == 1:
            rank.report()
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.2)
        start = time.monotonic()
        got = MaskedLayer(rank).dispatch(end, hook=True)
        if masks:
            end.comm.synchronize()
            assert end.masks().tolist() == [0, 1]
            got.receive()
        else:
            with fails(rank, end, "timeout", 1, "rank 1 is unresponsive", "this rank's writes"):
                end.comm.synchronize()
        assert 0.9 * TIMEOUT < time.monotonic() - start < TIMEOUT + 2
