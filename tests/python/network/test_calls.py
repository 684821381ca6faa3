"""Both modes across the nodes of a split host, over libfabric and over the test wire."""

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, both_apis, connect, connect_low_latency
from tests.python.harness.case import Case, check_case
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer, run_staggered, run_together
from tests.python.harness.network import (
    both_networks,
    both_topologies,
    bytes_between_nodes,
    check_both_modes,
    check_long_batch,
    check_replays,
    split_into_nodes,
)
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment
from tests.python.harness.reference import DeferredChecks, assert_same

pytestmark = pytest.mark.lengthy


@both_networks
@both_topologies
@on_ranks(4)
def test_both_modes_are_exact(rank, topology, network):
    with split_into_nodes(2, topology, network):
        check_both_modes(rank, 2)


@pytest.mark.parametrize(
    ("ranks", "ranks_per_node", "topology"), [(3, 1, "mesh"), (6, 2, "rails"), (8, 4, "mesh")]
)
def test_nodes_of_any_size_and_number(pool, ranks, ranks_per_node, topology):
    pool.run(ranks, both_modes_over_libfabric, ranks_per_node, topology)


def both_modes_over_libfabric(rank, ranks_per_node, topology):
    with split_into_nodes(ranks_per_node, topology):
        check_both_modes(rank, ranks_per_node)


@both_topologies
@on_ranks(4)
def test_eager_delivery_is_exact(rank, topology):
    with split_into_nodes(2, topology, "wire", eager=True):
        check_both_modes(rank, 2)
        check_replays(rank, "deep_ep")


@both_networks
@on_ranks(4)
def test_a_batch_may_be_larger_than_the_rings(rank, network):
    with split_into_nodes(2, network=network):
        check_long_batch(rank)


@both_apis
@both_networks
@both_topologies
@on_ranks(4)
def test_modes_and_hooks_mix_freely_on_one_buffer(rank, topology, network, api):
    def receive(results):
        """Each rank's order is the opposite of its local peer's and of its rail peer's."""
        for result in results[:: -1 if rank.index in (1, 2) else 1]:
            result.receive()
        return results

    layers = (
        LowLatencyLayer(rank, (8, 0, 3, 5), experts=8).prepared(),
        LowLatencyLayer(rank, 3, 5, "plain", seed=1, hidden=1024, experts=6).prepared(),
    )
    with (
        split_into_nodes(2, topology, network),
        connect_low_latency(rank, api) as end,
        DeferredChecks() as same,
    ):
        for step, run in enumerate((run_staggered, run_together)):
            rank.lag(step, 0.005)
            dispatched = [layer.dispatch(end, hook=True) for layer in layers]
            Layer(rank, (9, 4, 0, 20), seed=step).round(end)
            pairs = list(zip(layers, receive(dispatched), strict=True))
            sums = receive([layer.combine(end, got, hook=True) for layer, got in pairs])
            for (layer, got), combined in zip(pairs, sums, strict=True):
                layer.check(got, combined.x, same)
            for layer, results in zip(layers, run(end, *layers), strict=True):
                layer.check(*results, same)


@both_networks
@both_topologies
@on_ranks(4)
def test_a_send_waits_for_no_peer_and_a_receive_for_no_hook(rank, topology, network):
    def one_rank_after_the_other(action):
        for turn in range(rank.size):
            if rank.index == turn:
                results = action()
                rank.synchronize()
            rank.gather()
        return results

    def receive_and_combine():
        for _, got in pairs:
            got.receive()
        return [layer.combine(end, got, hook=True) for layer, got in pairs]

    layers = [LowLatencyLayer(rank, 8, experts=8, seed=seed).prepared() for seed in range(2)]
    with split_into_nodes(2, topology, network), connect_low_latency(rank, "shuttle_ep") as end:
        pairs = one_rank_after_the_other(lambda: [(x, x.dispatch(end, hook=True)) for x in layers])
        sums = one_rank_after_the_other(receive_and_combine)
        one_rank_after_the_other(lambda: [combined.receive() for combined in sums])
        for (layer, got), combined in zip(pairs, sums, strict=True):
            layer.check(got, combined.x)


@on_ranks(4)
def test_combine_rounds_each_nodes_sum(rank):
    """In bfloat16 256 + 1 is 256, so nodes of 2 lose both ones and a single node loses none."""
    ids = torch.arange(4, device=rank.device)[None]
    row = torch.full((4, 8), (256, 1, -256, -1)[rank.index], device=rank.device).bfloat16()
    row[:, 4:] = (256, 1, -256, 1)[rank.index]
    for ranks_per_node, sums in ((2, (0, 1)), (4, (0, 2))):
        with split_into_nodes(ranks_per_node, network="wire"), rank.communicator(0) as comm:
            handle = comm.dispatch(row[:1], ids, num_experts=4).handle
            expected = row.new_tensor(sums).repeat_interleave(4)[None]
            assert_same(comm.combine(row, handle).x, expected, f"nodes of {ranks_per_node}")


@on_ranks(4)
def test_a_token_crosses_the_network_once_for_each_node(rank):
    tokens, hidden = 128, 4096
    elsewhere = [torch.tensor(ids, device=rank.device) for ids in ([2, 3], [0, 1])]
    ids = [elsewhere[index // 2].repeat(tokens, 1) for index in range(4)]
    layer = Layer(rank, tokens, hidden, ids=ids)
    with split_into_nodes(2), rank.communicator() as comm:
        before = bytes_between_nodes(comm)
        layer.round(ShuttleEnd(comm))
        there_and_back = 2 * tokens * hidden * 2
        assert 1 <= (bytes_between_nodes(comm) - before) / there_and_back <= 1.05


@on_ranks(4)
def test_keywords_win_over_the_environment(rank):
    options = {"ranks_per_node": 2, "topology": "rails", "eager": False}
    others = {"network": "libfabric", "nic": "lo", "host_staging": True}
    with split_into_nodes(1, "mesh", "nvshmem", eager=True), environment(SHUTTLE_NIC="absent0"):
        staging = shuttle_ep.staging_bytes(4, 8, 2048, 2, **options)
        with connect_low_latency(rank, "shuttle_ep", staging=staging, **options, **others) as end:
            assert end.comm.ranks_per_node == 2
            LowLatencyLayer(rank).round(end)


@on_ranks(2)
def test_one_node_uses_no_network(rank):
    with rank.communicator(topology="rails", network="nvshmem", eager=True, nic="absent0") as comm:
        assert comm.ranks_per_node == 2
        check_case(rank, comm, Case((5, 9)))
        assert bytes_between_nodes(comm) == 0


@both_apis
@on_ranks(4)
def test_a_handle_serves_a_later_communicator_of_the_same_nodes(rank, api):
    layer = Layer(rank, 40, 64)
    with split_into_nodes(2, "mesh", "wire"), connect(rank, api) as end:
        got = end.dispatch(*layer.arguments)
    with split_into_nodes(2, "rails"), connect(rank, api, heap_bytes=0) as end:
        assert_same(end.dispatch_again(-layer.x, got.handle), -layer.received, "cached rows")
        layer.check(got, end.combine(layer.run_experts(*got[:3]), got.handle))


def test_staging_grows_for_rails_and_eager_delivery_whoever_asks():
    def size(**options):
        return shuttle_ep.staging_bytes(16, 128, 7168, 8, **options)

    with split_into_nodes(4):
        plain, rails, eager = size(), size(topology="rails"), size(eager=True)
        assert plain < min(rails, eager)
    with split_into_nodes(4, "rails"):
        assert (size(), size(topology="mesh")) == (rails, plain)
    with split_into_nodes(2, eager=True):
        assert size(ranks_per_node=4) == eager
        assert size(ranks_per_node=4, topology="rails", eager=False) == rails
