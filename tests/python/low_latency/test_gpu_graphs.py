"""Low-latency rounds, captured in CUDA graphs."""

import pytest
import torch

from tests.python.harness.apis import both_apis, connect_low_latency
from tests.python.harness.failures import raises
from tests.python.harness.graphs import capture, load
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer, run_staggered, run_together
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import DeferredChecks

pytestmark = pytest.mark.gpu


@both_apis
@pytest.mark.parametrize(
    ("fp8", "options"),
    [("plain", {}), (None, {"hook": True}), ("ue8m0", {"wait": False})],
    ids=["sync", "hook", "async"],
)
@on_ranks(4)
def test_replays_follow_new_values_and_routing_between_eager_calls(rank, api, fp8, options):
    shape = {"tokens": (64, 1, 33, 0), "max_tokens": 64, "fp8": fp8, "topk": 4, "experts": 8}
    static = LowLatencyLayer(rank, **shape)
    layers = [LowLatencyLayer(rank, **shape, seed=n, among=range(n % 7, 8)) for n in range(1, 13)]
    layers = [layer.prepared() for layer in layers]
    other, normal = LowLatencyLayer(rank, 5, hidden=512, seed=100).prepared(), Layer(rank)
    with connect_low_latency(rank, api, 64, topk=4) as end, DeferredChecks() as same:
        graph, results = capture(lambda: static.run(end, **options))
        for step, layer in enumerate(layers):
            load(static, layer)
            # Single calls, so that replays start at each of the staging buffers.
            for _ in range(step % 4):
                other.arrival.check(other.dispatch(end), same)
            if step % 5 == 4:
                normal.round(end)
            graph.replay()
            if step % 3:
                layer.check(*layer.run(end, **options), same)
            layer.check(*results, same)


@both_apis
@pytest.mark.parametrize("run", [run_staggered, run_together])
@on_ranks(2)
def test_two_micro_batches_overlap_in_one_graph(rank, api, run):
    def micro_batches(seed):
        return (
            LowLatencyLayer(rank, 8, fp8="power_of_two", seed=2 * seed).prepared(),
            LowLatencyLayer(rank, (3, 6), seed=2 * seed + 1).prepared(),
        )

    statics, *pairs = (micro_batches(seed) for seed in range(4))
    with connect_low_latency(rank, api) as end, DeferredChecks() as same:
        graph, results = capture(lambda: run(end, *statics))
        for step in range(24):
            layers = pairs[step % 3]
            for static, layer in zip(statics, layers, strict=True):
                load(static, layer)
            if step % 5 == rank.index:
                rank.stall(0.001)
            graph.replay()
            if step % 4 == 3:
                layers[0].arrival.check(layers[0].dispatch(end), same)
            for layer, outcome in zip(layers, results, strict=True):
                layer.check(*outcome, same)


@on_ranks(1)
def test_a_replay_may_be_the_second_call_in_flight_but_not_the_third(rank):
    static, eager = LowLatencyLayer(rank), LowLatencyLayer(rank, seed=1)
    with connect_low_latency(rank, "shuttle_ep") as end:
        graph, got = capture(lambda: static.dispatch(end))
        for _ in range(2):
            pending = eager.dispatch(end, hook=True)
            graph.replay()
            pending.receive()
            static.arrival.check(got)
            eager.check(pending, eager.combine(end, pending).x)

        eager.dispatch(end, hook=True)
        graph.replay()
        graph.replay()
        torch.cuda.synchronize()
        assert not got.counts.any()
        with raises("invalid_argument", 0, "more than two calls in flight"):
            end.settle()


@on_ranks(2)
def test_a_failed_replay_leaves_poison_and_a_living_context(rank):
    static = LowLatencyLayer(rank)
    with connect_low_latency(rank, "shuttle_ep") as end:
        graph, (got, combined) = capture(lambda: static.run(end))
        graph.replay()
        static.check(got, combined)
        if rank.index == 1:
            static.ids[0, 0] = 4
        for _ in range(2):  # The second finds the communicator failed, and must not wait.
            graph.replay()
            torch.cuda.synchronize()
            assert got.counts.tolist() == [0, 0]
            assert combined.isnan().all()
            got.counts.fill_(1)
            combined.zero_()
        with raises("bad_expert_id", 1, "token 0 of rank 1"):
            end.settle()
    with connect_low_latency(rank, "shuttle_ep") as end:
        LowLatencyLayer(rank).round(end)
