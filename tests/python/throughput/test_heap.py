"""Which results lie in the heap, and what happens when it is full."""

import pytest
import torch

from tests.python.harness.apis import ShuttleEnd, both_apis, connect
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB, environment
from tests.python.harness.reference import assert_same


def allocator_trouble(rank):
    stats = torch.cuda.memory_stats() if rank.on_gpu else {}
    return [stats.get(name) for name in ("num_alloc_retries", "num_ooms")]


@on_ranks(2)
def test_results_lie_in_the_heap_when_it_has_room(rank):
    with rank.communicator() as comm:
        for tokens in (4, 500, 2000):
            layer = Layer(rank, tokens)
            got = comm.dispatch(layer.x, layer.ids, layer.weights, num_experts=4, scales=layer.x)
            output = comm.empty(got.x.shape, torch.bfloat16)
            in_heap = [comm.in_heap(tensor) for tensor in (got.x, got.scales, output, layer.x)]
            # A few scales are not worth a block, and on a GPU a small result would keep the heap.
            assert in_heap == [tokens > 4 or not rank.on_gpu, tokens > 4, True, False]
            output.copy_(layer.run_experts(got.x, got.expert_ids, got.weights))
            assert_same(comm.combine(output, got.handle).x, layer.result, "the layer's result")
            del got, output
            rank.synchronize()


@on_ranks(2)
def test_a_full_heap_stays_exact_and_serves_again_once_freed(rank):
    layers = [Layer(rank, 512, seed=seed) for seed in range(8)]  # About 3 MiB each.
    before = allocator_trouble(rank)
    with rank.communicator((16, 12)[rank.index] * MIB) as comm:
        end = ShuttleEnd(comm)
        kept = [layer.run(end) for layer in layers]
        in_heap = [comm.in_heap(got.x) for got, _ in kept]
        assert in_heap[0]
        assert not in_heap[-1]
        assert not comm.in_heap(comm.empty((4 * MIB,), torch.uint8))
        for layer in layers:
            layer.check(*kept.pop(0))
        rank.synchronize()
        assert comm.in_heap(layers[0].round(end)[0].x)
    assert allocator_trouble(rank) == before


@on_ranks(2)
def test_the_environment_sets_the_heap_unless_an_argument_does(rank):
    with environment(SHUTTLE_HEAP_BYTES=16 * MIB):
        for argument, expected in ((None, [True, False]), (0, [False, False])):
            with rank.communicator(argument) as comm:
                sizes = (4 * MIB, 32 * MIB)
                assert [comm.in_heap(comm.empty((n,), torch.uint8)) for n in sizes] == expected


@pytest.mark.gpu
@both_apis
@on_ranks(2)
def test_results_take_record_stream_and_give_up_their_storage(rank, api):
    layer = Layer(rank, 512)
    side = torch.cuda.Stream()
    with connect(rank, api, heap_bytes=16 * MIB) as end:
        copies = []
        for _ in range(8):  # More than the heap holds at once.
            got, combined = layer.run(end)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                rank.stall(0.005)
                copies.append((got.x.clone(), combined.clone()))
            for tensor in (got.x, combined):
                tensor.record_stream(side)
                tensor.untyped_storage().resize_(0)
                assert tensor.untyped_storage().nbytes() == 0
            Layer(rank, 512, seed=1).run(end)  # It would overwrite a block freed too early.
        rank.synchronize()
        for received, result in copies:
            assert_same(received, layer.received, "received rows")
            assert_same(result, layer.result, "the layer's result")
