"""Layout, dispatch and combine of `deep_ep.Buffer`, as DeepEP's clients rely on them."""

import itertools

import pytest
import torch

import deep_ep
from tests.python.harness.apis import DeepEnd, layout_arguments
from tests.python.harness.case import laid_out
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.layer import Layer
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import Routes, assert_same, count, token_in_rank


def dispatch(buffer, layer, x=None, **options):
    routing = layout_arguments(buffer, layer.ids, layer.experts)
    routing |= {"topk_idx": layer.ids, "topk_weights": layer.weights}
    return buffer.dispatch(layer.x if x is None else x, **routing | options)


@on_ranks(4)
def test_the_layout_is_local_and_counts_tokens_per_rank_and_slots_per_expert(rank):
    with rank.buffer(0) as buffer:
        for tokens in (0, 1, 777)[: rank.index]:  # Ranks differ in how often they call it.
            ids = Draw(rank.device, rank.index).ids(tokens, 6, 12, unused=0.2)
            per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(ids, 12)
            assert_same(in_rank, token_in_rank(ids, 4, 12), "is_token_in_rank")
            assert_same(per_rank, token_in_rank(ids, 4, 12).sum(0).int(), "num_tokens_per_rank")
            assert_same(per_expert, count(ids, 12), "num_tokens_per_expert")
            assert per_node is None
            assert event.event is None
        Layer(rank).round(DeepEnd(buffer, rank))


@on_ranks(4)
def test_handle_members_and_count_lists(rank):
    layer = Layer(rank, (50, 0, 7, 31), 64, topk=4, experts=12)
    routes = layer.routes
    counts = routes.deliveries[rank.index].counts.tolist()
    ends = [int(routes.in_rank[:end, rank.index].sum()) for end in routes.starts[1:]]
    with rank.buffer() as buffer:
        for alignment in (1, 4, 128):
            x, _, _, listed, handle, event = dispatch(buffer, layer, expert_alignment=alignment)
            assert listed == [n + -n % alignment for n in counts]
            assert {type(n) for n in listed} == {int}
            assert_same(x, layer.received, "received rows")
            assert event.event is None
            assert [type(member) for member in handle] == [torch.Tensor] * 6
            assert (handle[0].shape, handle[0].dtype) == ((4, 4), torch.int32)
            assert handle[0][:, rank.index].tolist() == ends
            assert_same(handle[3], routes.received_sources(rank.index), "source tokens")
            assert_same(handle[4], token_in_rank(layer.ids, 4, 12), "is_token_in_rank")

        x, ids, weights, listed, _, _ = dispatch(buffer, layer, num_worst_tokens=100)
        assert (len(x), len(ids), len(weights), listed) == (100, 100, 100, [])

        x, ids, weights, listed, _, _ = dispatch(buffer, layer, topk_idx=None, topk_weights=None)
        assert_same(x, layer.received, "rows without top-k")
        assert (ids, weights, listed) == (None, None, counts)

        x, *nothing, event = buffer.dispatch(layer.x[:, :8].float(), handle)
        assert_same(x, layer.received[:, :8].float(), "cached rows of another size and type")
        assert nothing == [None] * 4
        assert isinstance(event, deep_ep.EventOverlap)


@on_ranks(2)
def test_fp8_scales_of_any_stride_come_back_row_major(rank):
    layer, draw = Layer(rank, 37), Draw(rank.device, 1)
    with rank.buffer() as buffer:
        for dtype, layout in itertools.product(
            (torch.float32, torch.int32), ("row-major", "column-major", "odd")
        ):
            xs = draw.bits(torch.float8_e4m3fn, 74, 1024).split(37)
            scales = draw.bits(dtype, 74, 8).split(37)
            payload = (xs[rank.index], laid_out(scales[rank.index], layout))
            first, _, _, _, handle, _ = dispatch(buffer, layer, payload)
            for got_x, got_scales in (first, buffer.dispatch(payload, handle)[0]):
                assert_same(got_x, layer.routes.received(rank.index, xs), "received rows")
                assert_same(got_scales, layer.routes.received(rank.index, scales), "scales")
                assert got_scales.is_contiguous()


@on_ranks(3)
def test_combine_adds_biases_and_sums_weights_whatever_the_ids(rank):
    layer, draw = Layer(rank, 30, 256, topk=3, experts=6), Draw(rank.device, 1)
    routes, index = layer.routes, rank.index
    outputs = [draw.reals(torch.bfloat16, routes.rows(peer), 256) for peer in range(3)]
    weights = [draw.reals(torch.float32, routes.rows(peer), 3) for peer in range(3)]
    one, two = draw.reals(torch.bfloat16, 2, 30, 256)
    with rank.buffer() as buffer:
        handle = dispatch(buffer, layer, config=deep_ep.Config(2))[4]
        assert buffer.combine(outputs[index], handle)[1] is None
        for bias, biases in ((None, []), (one, [one]), ((one, two), [one, two])):
            x, summed, event = buffer.combine(outputs[index], handle, weights[index], bias)
            assert_same(x, routes.combined(index, outputs, biases), "combined rows")
            assert_same(summed, routes.combined_weights(index, weights), "combined weights")
            assert event.event is None


@on_ranks(3)
def test_the_callers_is_token_in_rank_decides_the_routing(rank):
    layer, draw = Layer(rank, 40, 64, experts=6), Draw(rank.device, 1)
    in_rank = draw.chance(0.5, 120, 3).split(40)
    routes, index = Routes(layer.all_ids, 6, in_rank=in_rank), rank.index
    assert not torch.equal(routes.in_rank, layer.routes.in_rank)
    outputs = [draw.reals(torch.bfloat16, routes.rows(peer), 64) for peer in range(3)]
    own = {"is_token_in_rank": in_rank[index], "num_tokens_per_rank": in_rank[index].sum(0).int()}
    with rank.buffer() as buffer:
        x, ids, weights, _, handle, _ = dispatch(buffer, layer, **own)
        assert_same(x, routes.received(index, layer.all_x), "received rows")
        assert_same(ids, routes.received_ids(index), "received ids")
        assert_same(weights, routes.received_weights(index, layer.all_weights), "weights")
        combined = buffer.combine(outputs[index], handle)[0]
        assert_same(combined, routes.combined(index, outputs), "combined rows")


@on_ranks(2)
def test_results_are_writable_and_resizable(rank):
    layer = Layer(rank, 16)
    with rank.buffer() as buffer:
        (x, scales), ids, weights, _, handle, _ = dispatch(buffer, layer, (layer.x, layer.weights))
        output = layer.run_experts(x, ids, weights)
        combined = buffer.combine(output, handle, weights)[:2]
        for tensor in (x, scales, ids, weights, *combined):
            tensor.zero_().untyped_storage().resize_(0)
            assert tensor.untyped_storage().nbytes() == 0
            assert tensor.set_().resize_(3 << 20).fill_(1)[-1] == 1
        assert_same(buffer.combine(output, handle)[0], layer.result, "the layer's result")


@on_ranks(2)
def test_any_combination_of_the_stream_arguments_is_exact(rank):
    def finish(event):
        assert (event.event is not None) == asynchronous
        if asynchronous:
            event.current_stream_wait()

    def late(tensor):
        """A copy that a call which starts too early would miss, and the call's options."""
        copy = torch.zeros_like(tensor)
        rank.stall(0.001)
        copy.copy_(tensor)
        return copy, (previous(), asynchronous, on_comm_stream)

    events = (lambda: None, deep_ep.Buffer.capture, deep_ep.EventOverlap, deep_ep.EventHandle)
    combinations = itertools.product(events, (False, True), (False, True))
    with rank.buffer() as buffer:
        for seed, (previous, asynchronous, on_comm_stream) in enumerate(combinations):  # noqa: B007
            layer = Layer(rank, 100, 256, seed=seed)
            ids, streams = late(layer.ids)
            per_rank, _, per_expert, in_rank, event = buffer.get_dispatch_layout(ids, 4, *streams)
            finish(event)
            x, streams = late(layer.x)
            *got, _, handle, event = buffer.dispatch(
                x,
                None,
                per_rank,
                None,
                in_rank,
                per_expert,
                ids,
                layer.weights,
                1,
                0,
                None,
                *streams,
            )
            finish(event)
            output, streams = late(layer.run_experts(*got))
            combined, _, event = buffer.combine(output, handle, None, None, None, *streams)
            finish(event)
            assert_same(combined, layer.result, f"the result of combination {seed}")
            assert_same(got[0], layer.received, f"the rows of combination {seed}")


@on_ranks(2)
def test_layout_and_dispatch_may_share_one_earlier_event(rank):
    layer = Layer(rank, 300)
    with rank.buffer() as buffer:
        rank.stall(0.002)
        event = deep_ep.Buffer.capture()
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(layer.ids, 4, event, True)
        x, *_, done = buffer.dispatch(
            layer.x, None, per_rank, None, in_rank, per_expert, previous_event=event
        )
        assert done.event is None
        assert_same(x, layer.received, "received rows")


@on_ranks(2)
def test_misuse_on_all_ranks_raises_what_deep_ep_raises_and_does_no_harm(rank):
    layer = Layer(rank)
    with rank.buffer() as buffer:
        handle = dispatch(buffer, layer)[4]
        with pytest.raises(AssertionError, match="layout is incomplete"):
            buffer.dispatch(layer.x)
        with pytest.raises(AssertionError, match="handle fixes the routing"):
            buffer.dispatch(layer.x, handle, topk_idx=layer.ids)
        with pytest.raises(AssertionError, match="not a tuple from dispatch"):
            buffer.combine(layer.x, handle[:3])
        with raises("invalid_argument", rank.index, "both or neither"):
            dispatch(buffer, layer, topk_weights=None)
        with raises("invalid_argument", rank.index, "num_worst_tokens"):
            dispatch(buffer, layer, topk_idx=None, topk_weights=None, num_worst_tokens=8)
        layer.round(DeepEnd(buffer, rank))
