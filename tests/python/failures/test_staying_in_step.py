"""Ranks never pair one step's call with another's, and can get back in step."""

import pytest
import torch

from tests.python.harness.apis import ShuttleEnd, both_apis, connect, connect_low_latency
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.masks import MaskedLayer, connect_with_masks
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks

pytestmark = pytest.mark.lengthy


def bad_layout(end, layer):
    layout = end.comm.layout if isinstance(end, ShuttleEnd) else end.buffer.get_dispatch_layout
    layout(layer.ids.float(), layer.experts)


@both_apis
@on_ranks(2)
def test_a_bad_local_call_takes_no_sequence_number(rank, api):
    layer = Layer(rank)
    with connect(rank, api) as end:
        if rank.index == 0:
            with raises("invalid_argument", 0, "layout"):
                bad_layout(end, layer)
        layer.round(end)


@both_apis
@on_ranks(2)
def test_a_bad_layout_is_no_match_for_a_bad_dispatch(rank, api):
    layer = Layer(rank)
    with connect(rank, api) as end:
        with raises("invalid_argument", rank.index):
            if rank.index == 0:
                bad_layout(end, layer)
            else:
                end.dispatch(layer.x[:, :7], *layer.arguments[1:])
        with fails(rank, end, "invalid_argument", 1, "rank 1 refused its call"):
            layer.run(end)


@both_apis
@pytest.mark.parametrize("then", ["throughput", "low latency"])
@pytest.mark.parametrize("ranks_per_node", [2, 1])
@on_ranks(2)
def test_refusals_of_different_calls_are_a_mismatch(rank, api, ranks_per_node, then):
    def refuse(call):
        with raises("invalid_argument", rank.index):
            if call == "dispatch":
                end.dispatch(None, *layer.arguments[1:])
            else:
                end.combine(None, got.handle)

    layer = Layer(rank)
    with split_into_nodes(ranks_per_node), connect_low_latency(rank, api) as end:
        got, _ = layer.round(end)
        refuse(("dispatch", "combine")[rank.index])
        for _ in range(20):  # Equal ones that follow do not hide it.
            refuse("combine")
        with fails(rank, end, "mismatch", 1, "the ranks have refused different calls"):
            (layer if then == "throughput" else LowLatencyLayer(rank)).run(end)


@pytest.mark.parametrize("ranks_per_node", [3, 1])
@on_ranks(3)
def test_ranks_that_stopped_at_different_layers_rejoin_by_vllms_retry(rank, ranks_per_node):
    """Rank n stops after n + 1 of three layers, and the second time after 3 - n."""
    layers = [MaskedLayer(rank, seed=seed) for seed in range(3)]
    with split_into_nodes(ranks_per_node), connect_with_masks(rank, "deep_ep", timeout=1) as end:
        for depths in ((1, 2, 3), (3, 2, 1)):
            for depth, layer in enumerate(layers[: depths[rank.index]]):
                stopped = [peer for peer in range(3) if depths[peer] <= depth]
                for peer in stopped if depths[0] == 3 else []:
                    end.set_mask(peer)  # It spares the test the timeouts.
                layer.expect(end, stopped)

            rank.synchronize()
            end.buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
            end.buffer.low_latency_clean_mask_buffer()
            rank.synchronize()
            rank.gather()
            for layer in layers:
                layer.expect(end, [])


def rank_0_runs_ahead(rank, end, layer):
    layer.expect(end, [])
    if rank.index == 0:
        end.set_mask(1)
        layer.expect(end, [1])
    rank.synchronize()


def meet(rank):
    rank.synchronize()
    rank.gather()


@both_apis
@on_ranks(2)
def test_clearing_the_masks_never_pairs_different_calls(rank, api):
    with connect_with_masks(rank, api, timeout=0.5) as end:
        if api == "deep_ep":  # Calls have been made since, so it says nothing about the clearing.
            end.buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        rank_0_runs_ahead(rank, end, MaskedLayer(rank))
        end.clear_masks()
        meet(rank)
        MaskedLayer(rank, seed=1 + rank.index).expect(end, [1 - rank.index])
        rank.gather()


@pytest.mark.parametrize("ranks_per_node", [2, 1])
@pytest.mark.parametrize("event", ["dropped hook", "refusal"])
@on_ranks(2)
def test_a_rejoin_holds_after(rank, event, ranks_per_node):
    layer = MaskedLayer(rank)
    with split_into_nodes(ranks_per_node), connect_with_masks(rank, "shuttle_ep", timeout=1) as end:
        rank_0_runs_ahead(rank, end, layer)
        if event == "dropped hook" and rank.index == 0:
            layer.dispatch(end, hook=True)
        end.comm.rejoin()
        meet(rank)
        if event == "refusal":
            with raises("invalid_argument", rank.index, "fp8 is"):
                end.low_latency_dispatch(layer.x, layer.ids, layer.experts, 8, fp8="fancy")
        for _ in range(2):
            layer.expect(end, [])
