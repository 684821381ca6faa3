"""With `low_latency_mode`, a `Buffer` has no heap until its first throughput call."""

import os
import time

import pytest
import torch

from tests.python.harness.apis import connect, connect_low_latency
from tests.python.harness.failures import default_async_errors, fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import HEAP_BYTES, MIB, environment
from tests.python.harness.reference import assert_same
from tests.python.harness.resources import resources

LARGE = 512  # Tokens, for a result that is large enough for a GPU's heap.


def decoder(rank, heap_bytes=HEAP_BYTES, **options):
    return connect_low_latency(rank, "deep_ep", heap_bytes=heap_bytes, **options)


def heap_bytes(end):
    return end.buffer._engine.heap_bytes()


def check_heap_serves(rank, end, **options):
    got, _ = Layer(rank, LARGE).round(end, **options)
    assert heap_bytes(end) == HEAP_BYTES
    # On the CPU `deep_ep` keeps its results out of the heap.
    assert end.buffer._engine.in_heap(got.x.data_ptr(), got.x.nbytes) == rank.on_gpu


@on_ranks(2)
def test_the_memory_is_taken_by_the_first_dispatch_and_given_back_at_the_end(rank):
    size = 1024 * MIB
    heaps = rank.size * size

    def growth(before):
        if rank.on_gpu:
            torch.cuda.empty_cache()
        now = resources(rank)
        return {name: now[name] - before.get(name, 0) for name in now}

    layer = Layer(rank)
    with decoder(rank, 0) as end:  # Loads the kernels.
        LowLatencyLayer(rank).round(end)
        layer.round(end)
    start = growth({})
    with decoder(rank, size) as end:
        LowLatencyLayer(rank).round(end)
        end.buffer.get_dispatch_layout(layer.ids, layer.experts)
        decoding = growth(start)
        layer.round(end)
        both = growth(start)
    closed = growth(start)

    if rank.on_gpu:
        taken = [round(one["device bytes"] / heaps) for one in (decoding, both, closed)]
        assert taken == [0, 1, 0], (decoding, both, closed)
    else:
        mapped = [one["shared mappings"] for one in (decoding, both, closed)]
        assert mapped == [rank.size, 2 * rank.size, 0]
        assert both["descriptors"] == decoding["descriptors"]


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"max_rows": 3 * LARGE}], ids=str)
@on_ranks(3)
def test_the_first_result_already_lies_in_it(rank, options):
    with default_async_errors(), decoder(rank) as end:
        rank.lag(1, 0.05)
        check_heap_serves(rank, end, **options)
        LowLatencyLayer(rank).round(end)


@on_ranks(2)
def test_the_first_call_may_start_after_an_event(rank):
    layer = Layer(rank, LARGE)
    with decoder(rank) as end:
        per_rank, _, per_expert, in_rank, event = end.buffer.get_dispatch_layout(
            layer.ids, layer.experts, async_finish=True
        )
        x, *_, event = end.buffer.dispatch(
            layer.x,
            num_tokens_per_rank=per_rank,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            previous_event=event,
            async_finish=True,
            allocate_on_comm_stream=True,
        )
        with event:
            assert heap_bytes(end) == HEAP_BYTES
        assert_same(x, layer.received, "received rows")


@pytest.mark.parametrize("first", ["dispatch", "combine"])
@on_ranks(2)
def test_the_first_call_may_use_an_earlier_buffers_handle(rank, first):
    layer = Layer(rank)
    with connect(rank, "deep_ep") as end:
        got = end.dispatch(*layer.arguments)
    with decoder(rank) as end:
        if first == "dispatch":
            assert_same(end.dispatch_again(layer.x, got.handle), layer.received, "cached rows")
        else:
            layer.check(got, end.combine(layer.run_experts(*got[:3]), got.handle))
        assert heap_bytes(end) == HEAP_BYTES
        check_heap_serves(rank, end)


@pytest.mark.parametrize("masks", [False, True])
@on_ranks(2)
def test_low_latency_calls_may_be_in_flight(rank, masks):
    layers = [LowLatencyLayer(rank, seed=seed) for seed in range(2)]
    with decoder(rank, staging=16 * MIB, enable_shrink=masks) as end:
        sent = [layer.dispatch(end, hook=True) for layer in layers]
        check_heap_serves(rank, end)
        for layer, got in zip(layers, sent, strict=True):
            got.receive()
            layer.check(got, layer.combine(end, got).x)


@pytest.mark.parametrize(("per_node", "topology"), [(2, "mesh"), (2, "rails"), (1, "mesh")])
@on_ranks(4)
def test_across_nodes(rank, per_node, topology):
    with split_into_nodes(per_node, topology, "wire"), decoder(rank) as end:
        LowLatencyLayer(rank).round(end)
        assert heap_bytes(end) == 0
        check_heap_serves(rank, end)
        LowLatencyLayer(rank, seed=1).round(end)


@on_ranks(3)
def test_sizes_may_differ_and_the_environment_overrides_them(rank):
    size = 16 * MIB * rank.index
    with environment(SHUTTLE_HEAP_BYTES=size), decoder(rank, 1 << 44) as end:
        assert heap_bytes(end) == 0
        Layer(rank, LARGE).round(end)
        assert heap_bytes(end) == size


@on_ranks(2)
def test_it_is_made_at_once_unless_every_rank_has_the_mode(rank):
    with connect(rank, "deep_ep", low_latency_mode=rank.index == 0) as end:
        assert heap_bytes(end) == HEAP_BYTES
        check_heap_serves(rank, end)


@pytest.mark.parametrize("per_node", [4, 2])
def test_if_one_rank_lacks_the_memory_all_go_without(pool, tmp_path, per_node):
    pool.run(4, go_without, per_node, tmp_path)
    logs = [(tmp_path / str(index)).read_text() for index in range(4)]
    assert [log.count("without a heap") for log in logs] == [0, 0, 1, 0], logs
    assert f"cannot allocate {1 << 44} bytes" in logs[2]


def go_without(rank, per_node, folder):
    size = 1 << 44 if rank.index == 2 else HEAP_BYTES
    stderr = os.dup(2)
    try:
        with (folder / str(rank.index)).open("w") as log:
            os.dup2(log.fileno(), 2)
        with split_into_nodes(per_node, network="wire"), decoder(rank, size) as end:
            for seed in range(2):
                Layer(rank, LARGE, seed=seed).round(end)
                assert heap_bytes(end) == 0
            LowLatencyLayer(rank).round(end)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@on_ranks(2)
def test_a_call_that_every_rank_refuses_leaves_it_to_the_next(rank):
    layer = Layer(rank)
    with decoder(rank) as end:
        # One is refused before it reaches C++, and the other by the plan.
        x, max_rows = (None, None) if rank.index == 0 else (layer.x[:, :3], 8)
        with raises("invalid_argument", rank.index):
            end.dispatch(x, *layer.arguments[1:], max_rows)
        rank.gather()
        assert heap_bytes(end) == 0
        check_heap_serves(rank, end)


@on_ranks(2)
def test_peers_hear_of_a_first_call_that_one_rank_refuses(rank):
    layer = Layer(rank)
    with default_async_errors(), decoder(rank) as end:
        with raises("invalid_argument", 1, "dispatch: ", "x is a NoneType"):
            end.dispatch(None if rank.index == 1 else layer.x, *layer.arguments[1:])
        rank.gather()


@on_ranks(3)
def test_a_rank_in_the_other_mode_is_named(rank):
    layer = LowLatencyLayer(rank)
    with decoder(rank) as end:
        with fails(rank, end, "mismatch", 2):
            _ = layer.dispatch(end) if rank.index == 2 else end.dispatch(*layer.arguments)
        rank.gather()


@on_ranks(2)
def test_a_rank_that_is_gone_is_named_long_before_the_timeout(rank):
    with default_async_errors(), decoder(rank, timeout=60) as end:
        if rank.index == 0:
            started = time.monotonic()
            with raises("timeout", 1):
                end.dispatch(*Layer(rank).arguments)
            assert time.monotonic() - started < 20


@pytest.mark.gpu
@on_ranks(2)
def test_a_buffer_whose_first_call_is_captured_never_has_one(rank):
    layer = Layer(rank, LARGE)
    with decoder(rank, 0) as end:  # Loads the kernels.
        layer.round(end, max_rows=2 * LARGE)
    with decoder(rank) as end:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = layer.run(end, max_rows=2 * LARGE)
        if rank.index == 0:
            graph.replay()
        else:
            results = layer.run(end, max_rows=2 * LARGE)
        end.settle()
        layer.check(*results)
        layer.round(end)
        assert heap_bytes(end) == 0
