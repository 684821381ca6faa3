"""A result is the caller's: it holds nothing but itself, and editing it changes nothing else."""

import contextlib
import gc
import io
from pathlib import Path

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, both_apis, connect
from tests.python.harness.failures import fails
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB
from tests.python.harness.reference import Routes, assert_same
from tests.python.harness.resources import resources


@pytest.mark.parametrize("max_rows", [None, 32])
@on_ranks(2)
def test_editing_what_a_handle_shows_changes_no_later_call(rank, max_rows):
    layer = Layer(rank)
    routes = Routes(layer.all_ids, layer.experts, alignment=4)
    expected = routes.received(rank.index, layer.all_x)
    with rank.communicator() as comm:
        order = {"expert_major": True, "alignment": 4, "max_rows": max_rows}
        first = comm.dispatch(layer.x, layer.ids, num_experts=4, **order)
        handle = first.handle
        assert_same(handle.counts, routes.deliveries[rank.index].counts.int(), "the counts")
        sums = comm.combine(first.x, handle).x
        for edit in (lambda t: t.cumsum_(0), lambda t: t.add_(1), lambda t: t.fill_(-5)):
            edit(handle.counts)
            edit(handle.source_tokens)
            again = comm.dispatch(layer.x, handle=handle).x
            for rows in (again, first.x):
                assert_same(rows[: len(expected)], expected, "the rows")
            assert_same(comm.combine(again, handle).x, sums, "the sums")


@on_ranks(2)
def test_a_handle_whose_tokens_were_changed_is_refused(rank):
    layer, larger = Layer(rank), Layer(rank, 4096, hidden=8)
    with rank.communicator() as comm:
        handle = comm.dispatch(layer.x, layer.ids, num_experts=4).handle
        handle.tokens = 4096
        with fails(rank, ShuttleEnd(comm), "invalid_argument", 0, "the handle of rank 0 is not"):
            comm.dispatch(larger.x, handle=handle)


@both_apis
@pytest.mark.parametrize("tokens", [1, 300])
@on_ranks(2)
def test_a_saved_result_holds_nothing_of_an_earlier_batch(rank, api, tokens):
    layer = Layer(rank, tokens, among=range(1, 3))
    with connect(rank, api) as end:
        Layer(rank, 600).round(end)
        got, combined = layer.round(end)
    for result in (*got[:4], combined):
        file = io.BytesIO()
        torch.save(result, file)
        file.seek(0)
        assert torch.load(file).untyped_storage().nbytes() == result.nbytes


def reserved_bytes(rank):
    """On the CPU, what is mapped of ranks' shared memory."""
    if rank.on_gpu:
        return resources(rank)["device bytes"]
    gc.collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:shuttle" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def keep_a_result(rank, layer):
    with rank.communicator(1024 * MIB) as comm:
        return layer.round(ShuttleEnd(comm))[0]


@on_ranks(2)
def test_a_small_result_does_not_keep_its_heap(rank):
    layer = Layer(rank, 1)
    keep_a_result(rank, layer)
    before = reserved_bytes(rank)
    kept = [keep_a_result(rank, layer) for _ in range(3)]
    assert reserved_bytes(rank) - before < 64 * MIB
    for got in kept:
        layer.check_dispatch(got)


@on_ranks(2)
def test_a_heap_returns_once_its_last_result_is_dropped(rank):
    layer = Layer(rank, 512)
    keep_a_result(rank, Layer(rank, 1))
    before = reserved_bytes(rank)
    kept = [keep_a_result(rank, layer) for _ in range(3)]
    for got in kept:
        layer.check_dispatch(got)
    del kept, got
    with rank.communicator(0):  # Until then PyTorch caches it, as it does any freed block.
        pass
    assert reserved_bytes(rank) - before < 64 * MIB


@pytest.mark.gpu
@on_ranks(2)
def test_the_first_and_the_33rd_communicator_do_not_wait_for_each_other(rank):
    layer = Layer(rank)
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(rank.communicator(0, timeout=3))
        for _ in range(31):
            shuttle_ep.Communicator(rank.group, heap_bytes=0).close()
        last = stack.enter_context(rank.communicator(0, timeout=3))
        assert first.stream != last.stream
        got = {comm: ShuttleEnd(comm).dispatch(*layer.arguments) for comm in (first, last)}
        rows = layer.run_experts(*got[first][:3])
        order = (first, last) if rank.index == 0 else (last, first)
        results = [comm.combine(rows, got[comm].handle, wait=False) for comm in order]
        for comm, combined in zip(order, results, strict=True):
            comm.synchronize()
            assert_same(combined.x, layer.result, "the layer's result")
