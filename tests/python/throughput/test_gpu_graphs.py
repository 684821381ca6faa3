"""Calls with no host wait, captured in CUDA graphs."""

import functools
import gc

import pytest
import torch

from tests.python.harness.apis import ShuttleEnd, both_apis, connect
from tests.python.harness.failures import raises
from tests.python.harness.graphs import capture, load
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import Routes, assert_same

pytestmark = pytest.mark.gpu


@both_apis
@pytest.mark.parametrize("wait", [True, False], ids=["sync", "async"])
@on_ranks(4)
def test_replays_follow_new_values_and_routing_between_eager_calls(rank, api, wait):
    shape = {"tokens": (64, 1, 33, 64), "topk": 4, "experts": 8}
    static = Layer(rank, **shape)
    with connect(rank, api) as end:
        graph, results = capture(lambda: static.run(end, max_rows=162, wait=wait))
        for step in range(1, 13):
            layer = Layer(rank, **shape, seed=step, among=range(step % 7, 8))
            eager = Layer(rank, 5 * step, experts=8, seed=100 + step)
            load(static, layer)
            before = eager.run(end) if step % 3 else None
            graph.replay()
            after = eager.run(end) if step % 2 else None
            layer.check(*results)
            for outcome in filter(None, (before, after)):
                eager.check(*outcome)


@on_ranks(2)
def test_expert_major_replays_follow_new_routing(rank):
    def step():
        got = comm.dispatch(
            *static.arguments[:3], num_experts=4, expert_major=True, alignment=8, max_rows=176
        )
        output = comm.empty(got.x.shape, got.x.dtype)
        return got, comm.combine(output.copy_(got.x * got.weights[:, None]), got.handle).x

    static = Layer(rank, 40)
    with rank.communicator() as comm:
        graph, (got, combined) = capture(step)
        assert not comm.in_heap(got.x), "an eager call could be given the same block"
        for seed in range(1, 5):
            layer = Layer(rank, 40, seed=seed)
            load(static, layer)
            graph.replay()
            routes = Routes(layer.all_ids, 4, alignment=8)
            expected = routes.received(rank.index, layer.all_x)
            assert_same(got.x[: len(expected)], expected, "received rows")
            assert_same(got.handle.counts, routes.deliveries[rank.index].counts, "counts")
            total = layer.weights.sum(1, keepdim=True).bfloat16()
            assert_same(combined, layer.x * total, "combined rows")


@both_apis
@on_ranks(2)
def test_two_graphs_share_one_pool(rank, api):
    sizes = (128, 24)
    statics = [Layer(rank, tokens) for tokens in sizes]
    memory = torch.cuda.graph_pool_handle()
    with connect(rank, api) as end:
        # Only the sums are kept, so that the second graph reuses the blocks of the first.
        graphs = [
            capture(lambda static=static: static.run(end, max_rows=256)[1], memory)
            for static in statics
        ]
        for seed, which in enumerate((0, 1, 1, 0, 1, 0, 0), 1):
            layer = Layer(rank, sizes[which], seed=seed)
            eager = layer.run(end)
            load(statics[which], layer)
            graph, combined = graphs[which]
            graph.replay()
            assert_same(combined, layer.result, "the replayed result")
            layer.check(*eager)


@both_apis
@on_ranks(2)
def test_a_graph_still_replays_after_every_rank_has_closed(rank, api):
    static = Layer(rank, 24)
    with connect(rank, api) as end:
        graph, results = capture(functools.partial(static.run, end, max_rows=48))
    del end
    gc.collect()
    rank.gather()
    # A new communicator would be likely to get any addresses that the old one had given up.
    with connect(rank, api) as successor:
        for seed in range(1, 4):
            layer = Layer(rank, 24, seed=seed)
            load(static, layer)
            graph.replay()
            layer.check(*results)
            Layer(rank, seed=100 + seed).round(successor)


def test_a_dispatch_that_waits_on_the_host_cannot_be_captured_and_says_so(pool):
    try:
        pool.run(2, capture_a_host_wait)
    except pytest.fail.Exception:
        pool.stop()  # A capture that ends badly leaves PyTorch's streams and allocator astray.
        raise


def capture_a_host_wait(rank):
    layer = Layer(rank)
    with rank.communicator() as comm:
        end = ShuttleEnd(comm)
        with raises("invalid_argument", rank.index, "CUDA graph", "max_rows"):
            capture(lambda: layer.run(end))
        layer.round(end)
