"""Making, sharing and ending communicators."""

import contextlib
import gc
import os
import weakref

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, both_apis, connect
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.pool import Pool, on_ranks
from tests.python.harness.rank import HEAP_BYTES, MIB
from tests.python.harness.resources import leaks_nothing, resources

pytestmark = pytest.mark.lengthy


@on_ranks(2)
def test_fifty_communicators_leave_nothing_behind(rank):
    def cycle(step):
        api = ("shuttle_ep", "deep_ep")[step % 2]
        with connect(rank, api, heap_bytes=(12 + step) * MIB) as end:
            Layer(rank, seed=step).round(end)
            rank.lag(step // 2 % 2, 0.1 if step % 10 == 0 else 0.005)

    for step in (1, 2):  # What is loaded at first use stays, and is no leak.
        cycle(step)
    with leaks_nothing(rank):
        for step in range(50):
            cycle(step)


@pytest.mark.gpu
@on_ranks(8)
def test_a_communicator_takes_at_most_64_mb_beyond_its_heap(rank):
    def device_bytes():
        rank.synchronize()
        torch.cuda.empty_cache()
        return resources(rank)["device bytes"]

    layer = Layer(rank, 256, topk=8, experts=256)
    with connect(rank, "shuttle_ep") as first:  # It loads the kernels.
        layer.round(first)
        before = device_bytes()
        with connect(rank, "shuttle_ep") as second:
            layer.round(second)
            per_rank = (device_bytes() - before) // rank.size
    assert 0 < per_rank <= HEAP_BYTES + 64_000_000


@on_ranks(4)
def test_communicators_on_overlapping_groups_are_independent(rank):
    with contextlib.ExitStack() as stack:
        members = [(rank, "deep_ep"), (rank, "shuttle_ep")]
        if rank.index >= 2:
            members.append((rank.within((2, 3)), "deep_ep"))
        ends = [(member, stack.enter_context(connect(member, api))) for member, api in members]
        for step in range(4):
            live = []
            for which, (member, end) in enumerate(ends):
                layer = Layer(member, 4 + which, experts=8, seed=3 * step + which)
                live.append((end, layer, end.dispatch(*layer.arguments)))
            for end, layer, got in reversed(live):
                layer.check(got, end.combine(layer.run_experts(*got[:3]), got.handle))


@both_apis
@on_ranks(2)
def test_results_and_handles_outlive_their_communicator(rank, api):
    layer = Layer(rank, 64)
    with connect(rank, api) as end:
        got, combined = layer.run(end)
    del end
    gc.collect()
    with connect(rank, api) as end:
        Layer(rank, 64, seed=1).round(end)
        layer.check(got, combined)
        layer.check(got, end.combine(layer.run_experts(*got[:3]), got.handle))


@both_apis
@on_ranks(1)
def test_a_closed_communicator_says_so_and_may_be_closed_again(rank, api):
    with connect(rank, api) as end:
        end.close()
        with raises("invalid_argument", 0, "closed"):
            Layer(rank).run(end)


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["drop", "close"])
@on_ranks(1)
def test_a_communicator_may_end_while_another_memory_pool_is_in_use(rank, ending):
    """The heap is a pool too, and PyTorch aborts if one is destroyed at such a moment."""
    layer = Layer(rank, 512)
    comm = shuttle_ep.Communicator(rank.group, heap_bytes=HEAP_BYTES)
    assert comm.in_heap(layer.round(ShuttleEnd(comm))[0].x)
    watched = weakref.ref(comm)
    other = torch.cuda.MemPool()
    gc.collect()  # So that no earlier test's garbage goes inside the context.
    with torch.cuda.use_mem_pool(other):
        if ending == "close":
            comm.close()
        del comm
        gc.collect()
    assert watched() is None
    with connect(rank, "shuttle_ep") as end:
        layer.round(end)


@both_apis
@on_ranks(2)
def test_allow_mnnvl_works_with_or_without_fabric_handles(rank, api):
    with connect(rank, api, allow_mnnvl=True) as end:
        Layer(rank).round(end)


@on_ranks(8)
def test_the_default_group_serves_and_leaving_the_context_closes(rank):
    with shuttle_ep.Communicator(heap_bytes=0) as comm:
        assert (comm.rank, comm.ranks, comm.device) == (rank.index, 8, rank.device)
        assert (comm.stream is not None) == rank.on_gpu
        Layer(rank, experts=16).round(ShuttleEnd(comm))
    with raises("invalid_argument", rank.index, "closed"):
        comm.synchronize()


KEPT_OPEN = []


def keep_a_communicator_open(rank):
    comm = shuttle_ep.Communicator(rank.group, heap_bytes=HEAP_BYTES)
    KEPT_OPEN.append((comm, Layer(rank).round(ShuttleEnd(comm))))


def test_killed_ranks_leave_nothing_in_shared_memory(pytestconfig):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("only the CPU back end uses the host's shared memory")
    before = set(os.listdir("/dev/shm"))
    with Pool(2, "cpu") as own_pool:
        own_pool.run(2, keep_a_communicator_open)
        own_pool.kill()
    assert set(os.listdir("/dev/shm")) <= before
