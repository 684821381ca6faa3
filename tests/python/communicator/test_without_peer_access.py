"""Nodes whose ranks share host memory, and have no heap."""

import contextlib
import io
from unittest import mock

import torch

from shuttle_ep.cli.bench.command import Bench
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import Workload
from tests.python.harness.apis import ShuttleEnd, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.network import check_both_modes, check_replays, split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import HEAP_BYTES, MIB, environment


@on_ranks(3)
def test_one_rank_decides_for_all_and_both_modes_are_exact(rank):
    options = {"heap_bytes": HEAP_BYTES, "peer_access": rank.index != 1}
    with connect_low_latency(rank, "shuttle_ep", **options) as end:
        assert end.comm._engine.link() == "host"
        assert not end.comm.in_heap(end.comm.empty((2 * MIB,), torch.uint8))
        Layer(rank, 512).round(end)
        decode = LowLatencyLayer(rank)
        decode.check(*decode.run(end))


@on_ranks(2)
def test_graphs_replay_and_a_deferred_heap_is_never_made(rank):
    with environment(SHUTTLE_PEER_ACCESS=0):
        check_replays(rank, "deep_ep", heap_bytes=HEAP_BYTES)


@on_ranks(4)
def test_several_such_nodes_share_their_network_buffers(rank):
    with environment(SHUTTLE_PEER_ACCESS=0), split_into_nodes(2, "rails", "wire"):
        check_both_modes(rank, 2)


@on_ranks(2)
def test_a_refusal_reaches_the_peer_with_its_reason(rank):
    with rank.communicator(peer_access=False) as comm:
        if rank.index == 0:
            with raises("invalid_argument", 0, "there is no routing"):
                comm.dispatch(None)
        else:
            with fails(rank, ShuttleEnd(comm), "invalid_argument", 0, "there is no routing"):
                Layer(rank).run(ShuttleEnd(comm))
        rank.gather()


@on_ranks(2)
def test_bench_leaves_out_the_heap(rank):
    work = Workload(ranks=2, tokens=16, hidden=128, experts=4, topk=2, seed=0, load=None)
    bench = Bench(work, None, repeats=1, expert_major=True, max_tokens=None, as_json=True)
    with (
        environment(SHUTTLE_PEER_ACCESS=0),
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch("shuttle_ep.cli.bench.command.copy_rate", return_value=1e9),
    ):
        timed = [one.operation for one in bench.run(LocalRanks([rank.group], False)).results]
    assert [name for name in timed if name.startswith("combine")] == ["combine, ordinary input"]
