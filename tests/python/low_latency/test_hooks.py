"""Calls that only send, and receive when their hook is called."""

import pytest
import torch

from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer, run_staggered, run_together
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import DeferredChecks, assert_same


def micro_batches(rank, seed=0):
    return (
        LowLatencyLayer(rank, seed=2 * seed).prepared(),
        LowLatencyLayer(rank, 3, 5, "plain", 2 * seed + 1, hidden=1024, experts=6).prepared(),
    )


@both_apis
@on_ranks(2)
def test_two_micro_batches_overlap(rank, api):
    pairs = [micro_batches(rank, seed) for seed in range(3)]
    with connect_low_latency(rank, api) as end, DeferredChecks() as same:
        for step in range(24):
            layers, run = pairs[step % 3], (run_staggered, run_together)[step // 12]
            rank.lag(step % 4, 0.003)
            for layer, results in zip(layers, run(end, *layers), strict=True):
                layer.check(*results, same)


@both_apis
@on_ranks(2)
def test_a_send_waits_for_no_peer_and_a_receive_for_no_hook(rank, api):
    def one_rank_after_the_other(action):
        for turn in range(2):
            if rank.index == turn:
                results = action()
                rank.synchronize()
            rank.gather()
        return results

    layers = micro_batches(rank)
    with connect_low_latency(rank, api) as end:
        dispatched = one_rank_after_the_other(lambda: [x.dispatch(end, hook=True) for x in layers])
        pairs = list(zip(layers, dispatched, strict=True))

        # Rank 0 is then four calls on while rank 1 has received none, and may overwrite nothing.
        def receive_and_combine():
            for got in dispatched:
                got.receive()
            return [layer.combine(end, got, hook=True) for layer, got in pairs]

        sums = one_rank_after_the_other(receive_and_combine)
        one_rank_after_the_other(lambda: [combined.receive() for combined in sums])
        for (layer, got), combined in zip(pairs, sums, strict=True):
            layer.check(got, combined.x)


@both_apis
@on_ranks(3)
def test_ranks_may_call_their_hooks_in_opposite_orders_or_use_none(rank, api):
    def receive(results):
        for result in results[:: -1 if rank.index == 1 else 1]:
            result.receive()
        return results

    hook = rank.index != 2
    with connect_low_latency(rank, api) as end:
        for seed in range(3):
            layers = micro_batches(rank, seed)
            dispatched = receive([layer.dispatch(end, hook=hook) for layer in layers])
            pairs = list(zip(layers, dispatched, strict=True))
            sums = receive([layer.combine(end, got, hook=hook) for layer, got in pairs])
            for (layer, got), combined in zip(pairs, sums, strict=True):
                layer.check(got, combined.x)


@both_apis
@on_ranks(2)
def test_the_send_consumes_x_and_the_hook_uses_ids_weights_and_out(rank, api):
    layer = LowLatencyLayer(rank, 8, topk=3)
    x, ids, output = layer.x.clone(), layer.ids.clone(), layer.output.clone()
    weights, out = torch.full_like(layer.weights, torch.nan), torch.full_like(x, 7)
    with connect_low_latency(rank, api, topk=3) as end:
        got = end.low_latency_dispatch(x, ids, 4, 8, hook=True)
        x.fill_(torch.nan)
        ids.fill_(0)
        got.receive()

        ids.copy_(layer.ids)
        combined = end.low_latency_combine(output, ids, weights, got.handle, out=out, hook=True)
        output.fill_(torch.nan)
        rank.synchronize()
        rank.gather()
        assert (out == 7).all(), "out was written before the hook"
        ids[::2, 1] = layer.ids[::2, 1] = -1
        weights.copy_(layer.weights)
        combined.receive()
        assert combined.x is out
        layer.check(got, out)


@both_apis
@on_ranks(2)
def test_a_hook_keeps_alive_what_its_receive_uses(rank, api):
    layer = LowLatencyLayer(rank).prepared()
    with connect_low_latency(rank, api) as end:
        got = layer.dispatch(end)
        combined = end.low_latency_combine(
            layer.output, layer.ids.clone(), layer.weights.clone(), got.handle, hook=True
        )
        del got
        sizes = [8 << shift for shift in range(10)] * 4
        scribbles = [torch.full((size,), 0x55, device=rank.device).byte() for size in sizes]
        combined.receive()
        assert_same(combined.x, layer.result, "the layer's result")
        assert (torch.cat(scribbles) == 0x55).all()


@both_apis
@on_ranks(2)
def test_a_normal_round_may_come_between_a_send_and_its_hook(rank, api):
    layers = micro_batches(rank)
    with connect_low_latency(rank, api) as end:
        dispatched = [layer.dispatch(end, hook=True) for layer in layers]
        for seed in range(3):
            Layer(rank, seed=seed).round(end)
        for got in dispatched:
            got.receive()
        for layer, got in zip(layers, dispatched, strict=True):
            layer.check(got, layer.combine(end, got).x)


@both_apis
@on_ranks(2)
def test_one_call_too_many_is_refused_and_changes_nothing(rank, api):
    a, b = micro_batches(rank)
    with connect_low_latency(rank, api) as end:
        earlier = b.dispatch(end)
        got_a, got_b = a.dispatch(end, hook=True), b.dispatch(end, hook=True)
        for hook in (True, False):
            with raises("invalid_argument", rank.index, "in flight"):
                a.dispatch(end, hook=hook)
            with raises("invalid_argument", rank.index, "in flight"):
                b.combine(end, earlier, hook=hook)
        got_b.receive()
        with raises("invalid_argument", rank.index):  # It is the older call that must end.
            a.dispatch(end)
        got_a.receive()
        for layer, got in ((a, got_a), (b, got_b)):
            layer.check(got, layer.combine(end, got).x)


@both_apis
@on_ranks(2)
def test_one_call_too_many_on_one_rank_is_an_error_on_all(rank, api):
    layer = LowLatencyLayer(rank)
    with connect_low_latency(rank, api) as end:
        first, second = (layer.dispatch(end, hook=True) for _ in range(2))
        if rank.index == 0:
            first.receive()
            second.receive()
        rank.synchronize()
        rank.gather()
        with fails(rank, end, "invalid_argument", 1, "in flight"):
            layer.dispatch(end)


@both_apis
@pytest.mark.parametrize("culprits", [(0, 1), (1,)], ids=["all", "one"])
@on_ranks(2)
def test_a_hook_that_is_called_twice_is_refused_and_changes_nothing(rank, api, culprits):
    a, b = micro_batches(rank)
    with connect_low_latency(rank, api) as end:
        got_a = a.dispatch(end, hook=True)
        got_a.receive()
        combined = a.combine(end, got_a, hook=True)
        got_b = b.dispatch(end, hook=True)
        if rank.index in culprits:  # It must not be taken for a call that is in flight now.
            with raises("invalid_argument", rank.index):
                got_a.receive()
        combined.receive()
        got_b.receive()
        a.check(got_a, combined.x)
        b.check(got_b, b.combine(end, got_b).x)


@both_apis
@on_ranks(2)
def test_closing_needs_no_hook_and_a_later_one_is_an_error(rank, api):
    with connect_low_latency(rank, api) as end:
        got = LowLatencyLayer(rank).dispatch(end, hook=True)
    with raises("invalid_argument", rank.index, "closed"):
        got.receive()
