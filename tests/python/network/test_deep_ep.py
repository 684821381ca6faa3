"""What `deep_ep` does differently across nodes."""

import pytest
import torch

import deep_ep
from tests.python.harness.apis import DeepEnd, layout_arguments
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.network import both_topologies, split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment
from tests.python.harness.reference import Routes, assert_same, token_in_rank, tokens_per_node


def routing(buffer, layer):
    layout = layout_arguments(buffer, layer.ids, layer.experts)
    return layout | {"topk_idx": layer.ids, "topk_weights": layer.weights}


@on_ranks(6)
def test_the_domains_are_the_nodes(rank):
    for size in (1, 2, 3, 6):
        with split_into_nodes(size):
            assert deep_ep.get_physical_domain_size(rank.group) == (6 // size, size)
            assert deep_ep.get_logical_domain_size(rank.group) == (6 // size, size)
            assert deep_ep.get_logical_domain_size(rank.group, False) == (1, 6)
    with (
        environment(SHUTTLE_RANKS_PER_NODE="few" if rank.index == 4 else 2),
        raises("system", 4, f"shuttle: rank {rank.index}: ", "SHUTTLE_RANKS_PER_NODE is 'few'"),
    ):
        deep_ep.get_physical_domain_size(rank.group)


@pytest.mark.parametrize("size", [2, 3])
@on_ranks(6)
def test_the_layout_and_the_ten_members_of_the_handle(rank, size):
    layer = Layer(rank, (50, 0, 7, 31, 1, 12), 64, topk=3, experts=12, among=range(10))
    routes, in_rank = layer.routes, token_in_rank(layer.ids, 6, 12)
    counts = routes.deliveries[rank.index].counts.tolist()
    ends = torch.stack([routes.in_rank[:end, rank.index].sum() for end in routes.starts[1:]])
    with split_into_nodes(size, network="wire"), rank.buffer() as buffer:
        per_node = buffer.get_dispatch_layout(layer.ids, 12)[1]
        assert_same(per_node, tokens_per_node(in_rank, size), "num_tokens_per_rdma_rank")

        x, _, _, listed, handle, event = buffer.dispatch(
            layer.x, **routing(buffer, layer), expert_alignment=4, async_finish=True
        )
        event.current_stream_wait()
        assert listed == [n + -n % 4 for n in counts]
        assert_same(x, layer.received, "received rows")
        assert [type(member) for member in handle] == [torch.Tensor] * 10
        assert_same(handle[0], in_rank, "is_token_in_rank")
        assert_same(handle[6], ends.int(), "the rows up to each source")
        assert (handle[7].shape, handle[7].dtype) == ((len(x), 8), torch.uint8)

        x, *nothing, _ = buffer.dispatch(layer.x[:, :8].float(), list(handle))
        assert_same(x, layer.received[:, :8].float(), "cached rows of another size and type")
        assert nothing == [None] * 4
        layer.round(DeepEnd(buffer, rank), max_rows=120)


@pytest.mark.parametrize("size", [2, 4], ids=["two nodes", "one node"])
@on_ranks(4)
def test_the_internode_calls_take_deep_eps_arguments_in_order(rank, size):
    layer, draw, index = Layer(rank, 30, 256, topk=5, experts=8), Draw(rank.device, 1), rank.index
    routes = Routes(layer.all_ids, 8, ranks_per_node=size)
    xs = draw.bits(torch.float8_e4m3fn, 120, 256).split(30)
    scales = draw.reals(torch.float32, 120, 2).split(30)
    outputs = [draw.reals(torch.bfloat16, routes.rows(peer), 256) for peer in range(4)]
    gradients = [draw.reals(torch.float32, routes.rows(peer), 5) for peer in range(4)]
    biases = tuple(draw.reals(torch.bfloat16, 2, 30, 256))
    with split_into_nodes(size), rank.buffer() as buffer:
        *layout, per_expert, in_rank, _ = buffer.get_dispatch_layout(layer.ids, 8)
        payload, config = (xs[index], scales[index]), deep_ep.Config(4)
        arguments = (*layout, in_rank, per_expert, layer.ids, layer.weights, 8, config)
        first, ids, weights, listed, handle, event = buffer.internode_dispatch(
            payload, None, *arguments, buffer.capture(), True, True
        )
        event.current_stream_wait()
        assert listed == [n + -n % 8 for n in routes.deliveries[index].counts.tolist()]
        assert_same(ids, routes.received_ids(index), "received ids")
        assert_same(weights, routes.received_weights(index, layer.all_weights), "weights")
        for x, got_scales in (first, buffer.internode_dispatch(payload, handle, config=config)[0]):
            assert_same(x, routes.received(index, xs), "received rows")
            assert_same(got_scales, routes.received(index, scales), "scales")

        x, summed, event = buffer.internode_combine(
            outputs[index], handle, gradients[index], biases, config, buffer.capture(), True, True
        )
        event.current_stream_wait()
        assert_same(x, routes.combined(index, outputs, biases), "combined rows")
        assert_same(summed, routes.combined_weights(index, gradients), "combined weights")


@on_ranks(2)
def test_misuse_on_all_ranks_raises_what_deep_ep_raises_and_does_no_harm(rank):
    layer = Layer(rank)
    with rank.buffer(0) as buffer:
        of_one_node = buffer.dispatch(layer.x, **routing(buffer, layer))[4]
    with split_into_nodes(1, network="wire"), rank.buffer(0) as buffer:
        x, *_, handle, _ = buffer.dispatch(layer.x, **routing(buffer, layer))
        with pytest.raises(AssertionError, match="no config"):
            buffer.internode_dispatch(layer.x, handle)
        with pytest.raises(AssertionError, match="no config"):
            buffer.internode_combine(x, handle)
        with pytest.raises(AssertionError, match="on these nodes"):
            buffer.combine(x, of_one_node)
        layer.round(DeepEnd(buffer, rank))


@both_topologies
@on_ranks(4)
def test_one_buffer_sized_by_the_hints_serves_both_modes(rank, topology):
    """As SGLang makes it."""
    layer = LowLatencyLayer(rank, 8, hidden=1024, topk=8, experts=16)
    config = deep_ep.Buffer.get_dispatch_config(4)
    with split_into_nodes(2, topology):
        heap = config.get_nvl_buffer_size_hint(2048, 4)
        staging = max(
            config.get_rdma_buffer_size_hint(2048, 4),
            deep_ep.Buffer.get_low_latency_rdma_size_hint(8, 1024, 4, 16),
        )
        with rank.buffer(heap, num_rdma_bytes=staging, low_latency_mode=True) as buffer:
            end = DeepEnd(buffer, rank)
            for seed in range(2):
                Layer(rank, 50, 1024, topk=8, experts=16, seed=seed).round(end)
                buffer.clean_low_latency_buffer(8, 1024, 16)
                layer.round(end)
