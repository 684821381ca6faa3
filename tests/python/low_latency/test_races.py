"""Many rounds, late ranks and lopsided routing: what shows a missing wait or a stale signal."""

import itertools
import random
import time

import pytest
import torch

from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.case import Payload
from tests.python.harness.draw import Draw
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_case import Exchange, LowLatencyCase
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB
from tests.python.harness.reference import DeferredChecks

pytestmark = pytest.mark.lengthy

# Staging is reused every second round, so with three inputs in turn it never holds the right one.
CYCLE = 3


def run_rounds(rank, end, layers, rounds):
    ready = [(layer.prepared(), layer.output) for layer in layers]
    with DeferredChecks() as same:
        for step in range(rounds):
            if step % 50 == 1:  # A GPU outruns its host. This lets calls queue up back to back.
                rank.stall(0.005)
            layer, output = ready[step % len(ready)]
            layer.check(*layer.run(end, output, hook=step % 5 == 4), same)
    end.settle()


def large_rounds(rank, api, rounds):
    shape = {"hidden": 7168, "topk": 8}
    with connect_low_latency(rank, api, 256, **shape) as end:
        for fp8 in (None, "plain"):
            layers = [
                LowLatencyLayer(rank, 256, 256, fp8, seed, experts=16, **shape)
                for seed in range(CYCLE)
            ]
            run_rounds(rank, end, layers, rounds)


@pytest.mark.timeout(900)
@both_apis
def test_every_element_of_every_large_round_is_exact(pool, pytestconfig, api):
    # A thousand take two minutes on the CPU, and the two faces share all that could race.
    in_full = pool.backend == "cuda" or pytestconfig.getoption("slow")
    rounds = 1000 if in_full else 100 if api == "deep_ep" else 20
    pool.run(2, large_rounds, api, rounds, seconds=850)


@on_ranks(4, seconds=200)
def test_ranks_with_nothing_to_send_do_not_run_ahead(rank):
    nowhere = torch.full((256, 2), -1, device=rank.device)
    ids = [torch.arange(2, device=rank.device).repeat(256, 1), *[nowhere] * 3]
    layers = [LowLatencyLayer(rank, 256, 256, seed=n, experts=8, ids=ids) for n in range(CYCLE)]
    assert rank.index == 0 or not layers[0].result.any()
    with connect_low_latency(rank, "deep_ep", 256) as end:
        run_rounds(rank, end, layers, 1000)


@both_apis
@on_ranks(4)
def test_two_experts_take_nearly_every_token(rank, api):
    draw, tokens = Draw(rank.device, 1), 2304
    ids = [torch.tensor([2, 5], device=rank.device).repeat(tokens, 1) for _ in range(4)]
    for source, part in enumerate(ids):
        part[source::231] = draw.ids(10, 2, 8)
    layer = LowLatencyLayer(rank, tokens, tokens, experts=8, ids=ids)
    with connect_low_latency(rank, api, tokens) as end:
        got, _ = layer.round(end)
    assert rank.index not in (1, 2) or got.counts.max() >= 4 * (tokens - 10)


@both_apis
@on_ranks(4)
def test_random_delays_change_neither_row_order_nor_sums(rank, api):
    rows = Payload(hidden=2048)
    case = LowLatencyCase((4,) * 4, payload=rows, topk=4, output=rows)
    exchange, chance = Exchange(rank, case), random.Random(rank.index)
    with connect_low_latency(rank, api, topk=4) as end:
        for _ in range(50):
            while exchange.calls_left:
                time.sleep(chance.random() * 0.002)
                exchange.call(end)
            exchange.check()


@both_apis
@on_ranks(2)
def test_an_earlier_call_never_completes_a_later_one(rank, api):
    def new_values(tokens):
        """They recur only after far more calls than the staging remembers."""
        ids = LowLatencyLayer(rank, tokens, seed=tokens).all_ids
        layers = [LowLatencyLayer(rank, tokens, seed=10 * n + tokens, ids=ids) for n in range(11)]
        return itertools.cycle([layer.prepared() for layer in layers])

    batches, live, rounds = [new_values(1), new_values(2)], {}, 0
    chance = random.Random(0)
    with connect_low_latency(rank, api) as end, DeferredChecks() as same:
        while rounds < 200:
            which = chance.randrange(2)
            if chance.random() < 0.015:
                rank.lag(1, 0.05)
            if which in live:
                layer, got = live.pop(which)
                layer.check(got, layer.combine(end, got).x, same)
                rounds += 1
            else:
                layer = next(batches[which])
                live[which] = layer, layer.dispatch(end)


@on_ranks(2)
def test_the_modes_take_turns_with_no_barrier_around_a_late_clean(rank):
    normal = [Layer(rank, seed=seed) for seed in range(CYCLE)]
    fast = [LowLatencyLayer(rank, seed=CYCLE + seed) for seed in range(CYCLE)]
    with connect_low_latency(rank, "deep_ep", heap_bytes=16 * MIB) as end:
        for step in range(50):
            before = normal[step % CYCLE].run(end)
            # To a GPU, 5 ms is already hundreds of calls.
            rank.lag(1, 0.005 if rank.on_gpu and step % 25 else 0.2)
            end.buffer.clean_low_latency_buffer(8, 2048, 4)
            fast[step % CYCLE].round(end)
            normal[step % CYCLE].check(*before)


@both_apis
@on_ranks(2)
def test_results_stay_as_they_were_while_later_calls_reuse_the_staging(rank, api):
    layers = [LowLatencyLayer(rank, fp8=(None, "plain")[n % 2], seed=n) for n in range(6)]
    with connect_low_latency(rank, api) as end:
        dispatched = [layer.dispatch(end) for layer in layers]
        order = (5, 0, 0, 3, 1, 4, 2, 5)
        sums = [layers[which].combine(end, dispatched[which]).x for which in order]
    for which, combined in zip(order, sums, strict=True):
        layers[which].check(dispatched[which], combined)
