"""Sizing, making, sharing and ending communicators that have staging."""

import contextlib
import gc
import re

import pytest
import torch

import deep_ep
import shuttle_ep
from tests.python.harness.apis import both_apis, connect, connect_low_latency
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.resources import leaks_nothing, resources

pytestmark = pytest.mark.lengthy

size_hint = deep_ep.Buffer.get_low_latency_rdma_size_hint


def test_staging_is_small_and_does_not_grow_with_the_experts():
    assert shuttle_ep.staging_bytes(8, 128, 7168, 8) <= 80_000_000
    hints = {size_hint(128, 7168, 8, experts) for experts in (8, 256, 288, 4096)}
    assert len(hints) == 1
    assert shuttle_ep.staging_bytes(8, 128, 7168, 32) <= min(hints) <= 250_000_000
    assert min(hints) % 128 == 0


def test_a_large_size_does_not_wrap():
    small = size_hint(128, 5120, 16, 448)
    assert small >= 16 * 128 * 5120 * 2
    for tokens in (2048, 32768):
        assert size_hint(tokens, 5120, 16, 448) == pytest.approx(small * tokens / 128, rel=0.02)
    assert shuttle_ep.staging_bytes(72, 32768, 1 << 20, 32, torch.float32) >= 72 << 37


@pytest.mark.parametrize(
    "shape",
    [
        (0, 8, 128),
        (1025, 8, 128),
        (2, 0, 128),
        (2, 8, -8),
        (2, 8, 128, 33),
        (2, 8, 128, 2, torch.int8),
    ],
)
def test_the_size_of_an_impossible_shape_is_an_error(shape):
    with raises("invalid_argument", -1, "staging size"):
        shuttle_ep.staging_bytes(*shape)


@both_apis
@on_ranks(2)
def test_memory_that_cannot_be_had_is_an_error_with_its_size_and_leaks_nothing(rank, api):
    """Staging is equal on all ranks, so it takes the heap to make only one of them fail."""
    impossible = 1 << 44

    def fail(culprit, **sizes):
        with (
            raises("system", culprit, f"start-up: on rank {culprit}") as caught,
            connect_low_latency(rank, api, 512, **sizes),
        ):
            pass
        needed = max(map(int, re.findall(r"(\d+) bytes", str(caught.value))))
        assert impossible <= needed < 1.01 * impossible

    def fail_in_both_ways():
        fail(0, staging=impossible)
        if api == "shuttle_ep":  # A Buffer makes its heap later; see test_deferred_heap.py.
            fail(1, heap_bytes=impossible * rank.index)

    fail_in_both_ways()  # What is loaded at first use stays, and is no leak.
    with leaks_nothing(rank):
        for _ in range(4):
            fail_in_both_ways()
    with connect_low_latency(rank, api) as end:
        LowLatencyLayer(rank).round(end)


@on_ranks(2)
def test_fifty_communicators_leave_nothing_behind(rank):
    def cycle(step):
        api, max_tokens = ("shuttle_ep", "deep_ep")[step % 2], 64 + 5 * step
        with connect_low_latency(rank, api, max_tokens) as end:
            layer = LowLatencyLayer(rank, max_tokens=max_tokens, seed=step)
            got = layer.dispatch(end)
            combined = layer.combine(end, got, hook=True)
            # The late rank has yet to receive when its peer goes.
            rank.lag(step // 2 % 2, 0.005 if rank.on_gpu and step % 10 else 0.1)
            combined.receive()
        layer.check(got, combined.x)

    # What is loaded at first use stays, as do the blocks that PyTorch caches for the largest size.
    for step in (50, 51):
        cycle(step)
    with leaks_nothing(rank):
        for step in range(50):
            cycle(step)


@on_ranks(4)
def test_communicators_of_both_modes_on_overlapping_groups_are_independent(rank):
    with contextlib.ExitStack() as stack:
        normal = stack.enter_context(connect(rank, "deep_ep"))
        members = [(rank, "deep_ep")]
        if rank.index >= 2:
            members.append((rank.within((2, 3)), "shuttle_ep"))
        ends = [(m, stack.enter_context(connect_low_latency(m, api))) for m, api in members]
        for step in range(5):
            live = []
            for which, (member, end) in enumerate(ends):
                layer = LowLatencyLayer(member, 4 + which, experts=8, seed=3 * step + which)
                live.append((end, layer, layer.dispatch(end, hook=True)))
            Layer(rank, experts=8, seed=3 * step + 2).round(normal)
            for end, layer, got in reversed(live):
                got.receive()
                layer.check(got, layer.combine(end, got).x)


@both_apis
@on_ranks(2)
def test_results_and_handles_outlive_their_communicator(rank, api):
    layer = LowLatencyLayer(rank, fp8="plain")
    with connect_low_latency(rank, api) as end:
        got, combined = layer.run(end)
    del end
    gc.collect()
    with connect_low_latency(rank, api, 16) as end:
        LowLatencyLayer(rank, seed=1).round(end)
        layer.check(got, combined)
        layer.check(got, layer.combine(end, got).x)


@pytest.mark.gpu
@on_ranks(8)
def test_a_communicator_for_128_tokens_takes_at_most_80_mb(rank):
    def device_bytes():
        rank.synchronize()
        torch.cuda.empty_cache()
        return resources(rank)["device bytes"]

    layer = LowLatencyLayer(rank, experts=16)
    with connect_low_latency(rank, "shuttle_ep") as first:  # It loads the kernels.
        layer.round(first)
        before = device_bytes()
        with connect_low_latency(rank, "shuttle_ep", 128, 7168, 8) as second:
            layer.round(second)
            per_rank = (device_bytes() - before) // rank.size
    assert 0 < per_rank <= 80_000_000
