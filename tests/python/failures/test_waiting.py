"""Late ranks: deadlines, and what the waiting host can do meanwhile."""

import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import both_apis, connect
from tests.python.harness.failures import fails
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import Pool, on_ranks
from tests.python.harness.rank import MIB
from tests.python.harness.reference import assert_same

pytestmark = pytest.mark.lengthy


@both_apis
@on_ranks(2)
def test_a_rank_that_is_late_within_the_timeout_is_waited_for(rank, api):
    layer = Layer(rank)
    with connect(rank, api, timeout=10) as end:
        rank.lag(1, 0.6 if rank.on_gpu else 3)
        layer.round(end)


@both_apis
@on_ranks(2)
def test_a_rank_that_misses_the_timeout_is_named_and_hears_of_it(rank, api):
    layer = Layer(rank)
    timeout = 0.3 if rank.on_gpu else 1
    with connect(rank, api, timeout=timeout) as end:
        if rank.index == 1:
            rank.gather()
        start = time.monotonic()
        with fails(rank, end, "timeout", 1, f"{timeout} s for rank 1 to enter the call"):
            end.dispatch(*layer.arguments)
        waited = time.monotonic() - start
        if rank.index == 0:
            rank.gather()
            assert 0.9 * timeout < waited < timeout + 3
        with fails(rank, end, "timeout", 1):
            layer.run(end)


@both_apis
@pytest.mark.parametrize("ranks_per_node", [1, 2])
def test_a_long_wait_leaves_the_cores_to_the_ranks_that_work(
    pool, pytestconfig, api, ranks_per_node
):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("beside a GPU, the host polls so that the GPU need not wait for it")
    # The stage, the proxy and the caller each wake once a millisecond.
    assert pool.run(2, wakings_per_second_of_waiting, api, ranks_per_node)[0] < 3500


def wakings_per_second_of_waiting(rank, api, ranks_per_node):
    """Rank 1 holds back its dispatch until another thread of rank 0 has counted them."""

    def count():
        time.sleep(0.3)
        start, before = time.monotonic(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        time.sleep(0.3)
        wakings = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
        rate = wakings / (time.monotonic() - start)
        rank.gather()
        return rate

    layer = Layer(rank)
    with split_into_nodes(ranks_per_node), connect(rank, api) as end, ThreadPoolExecutor() as other:
        rate = other.submit(count)
        if rank.index == 1:
            rate.result()
        layer.round(end)
        return rate.result()


@on_ranks(2)
def test_a_wait_that_pauses_past_its_deadline_still_names_the_late_rank(rank):
    layer = Layer(rank)
    with split_into_nodes(1), connect(rank, "shuttle_ep", timeout=0.5) as end:
        if rank.index == 0:
            usual = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1.5))
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            try:
                with fails(rank, end, "timeout", 1):
                    end.dispatch(*layer.arguments)
            finally:
                signal.signal(signal.SIGUSR1, usual)
        rank.gather()


@both_apis
@on_ranks(2)
def test_host_waits_release_the_gil(rank, api):
    def while_held_back(call):
        """Rank 1 joins the call only after another thread of rank 0 has run during it."""
        if rank.index == 1:
            rank.gather()
            return call()
        helper = threading.Timer(0.05, rank.gather)
        helper.start()
        try:
            return call()
        finally:
            helper.join()

    def combine():
        combined = end.combine(output, got.handle)
        end.settle()
        return combined

    layer = Layer(rank)
    with connect(rank, api) as end:
        got = while_held_back(lambda: end.dispatch(*layer.arguments))
        output = layer.run_experts(*got[:3])
        layer.check(got, while_held_back(combine))


def test_a_rank_stopped_in_a_combine_never_accepts_rows_that_its_peer_has_reused(pytestconfig):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("stopping a process does not stop its kernels")
    with Pool(2, "cpu") as throwaway:
        for delay in (0.003, 0.01):
            throwaway.run(2, combine_across_a_stop, delay)


def combine_across_a_stop(rank, delay):
    """Rank 1 reads 64 MiB from the heap of rank 0, and is stopped `delay` seconds into that.

    Where the stop lands is up to the scheduler, so both a timeout and exact rows are right.
    """
    x = torch.ones(8192 * rank.index, 4096, dtype=torch.bfloat16)
    ids = torch.zeros(len(x), 1, dtype=torch.int64)
    # A busy machine must not fail the dispatch.
    with rank.communicator(heap_bytes=0) as setup_comm:
        got = setup_comm.dispatch(x, ids, num_experts=2)
    with rank.communicator(heap_bytes=80 * MIB, timeout=1) as comm:
        output = comm.empty(got.x.shape, got.x.dtype).copy_(got.x)
        assert rank.index == 1 or comm.in_heap(output)
        reader = rank.gather(os.getpid())[1]
        stop = threading.Timer(delay, os.kill, (reader, signal.SIGSTOP))
        if rank.index == 1:
            time.sleep(0.1)  # Rank 0 has no tokens, so by then it has done its part.
            stop.start()
        try:
            assert_same(comm.combine(output, got.handle).x, x, "combined rows")
        except shuttle_ep.Error as error:
            assert error.code == "timeout", error
        finally:
            if rank.index == 0:
                output.fill_(7)
                resume(reader)
            else:
                stop.join()


def resume(pid):
    """Waits for the stop first: one that came after SIGCONT would last for ever."""
    while "State:\tT" not in Path(f"/proc/{pid}/status").read_text():
        time.sleep(0.01)
    os.kill(pid, signal.SIGCONT)
