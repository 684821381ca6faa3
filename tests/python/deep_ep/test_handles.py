"""`deep_ep`'s handles are plain data, which callers copy, edit, assign and construct."""

import copy
import inspect
import pickle

import pytest
import torch

from deep_ep import EPHandle
from tests.python.harness.apis import layout_arguments
from tests.python.harness.elastic import Batch, open_buffer
from tests.python.harness.graphs import replayable
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

# In the order of DeepEP's constructor.
ATTRIBUTES = (
    "do_expand",
    "num_experts",
    "expert_alignment",
    "num_max_tokens_per_rank",
    "num_sms",
    "topk_idx",
    "num_recv_tokens",
    "num_expanded_tokens",
    "num_recv_tokens_per_expert_list",
    "psum_num_recv_tokens_per_scaleup_rank",
    "psum_num_recv_tokens_per_expert",
    "num_unaligned_recv_tokens_per_expert",
    "recv_src_metadata",
    "dst_buffer_slot_idx",
    "token_metadata_at_forward",
    "channel_linked_list",
)

both_orders = pytest.mark.parametrize("expand", [False, True])


def copied_attributes(handle):
    return {name: copy.deepcopy(getattr(handle, name)) for name in ATTRIBUTES}


def check_calls(batch, buffer, handle, expand, synced=True):
    for again in (expand, not expand):
        got = buffer.dispatch(batch.x, None, batch.weights, handle=handle, do_expand=again)
        batch.check_rows(got, again, synced)
    batch.check_combine(buffer, handle, expand, synced, async_with_compute_stream=synced)


@pytest.mark.parametrize("partial_sums", [True, False])
@both_orders
@on_ranks(3)
def test_every_attribute_can_be_assigned_a_copy(rank, expand, partial_sums):
    with open_buffer(rank, allow_multiple_reduction=partial_sums) as buffer:
        for synced in (True, False):
            batch = Batch(rank)
            options = {"do_expand": expand, "do_cpu_sync": synced, "do_handle_copy": synced}
            handle = batch.dispatch(buffer, **options)[3]
            for name, value in copied_attributes(handle).items():
                setattr(handle, name, value)
                assert getattr(handle, name) is value
            batch.ids.fill_(0)
            batch.check_handle(handle, expand, synced)
            check_calls(batch, buffer, handle, expand, synced)


@both_orders
@on_ranks(2)
def test_a_handle_can_be_copied_and_pickled(rank, expand):
    with open_buffer(rank) as buffer:
        batch = Batch(rank, [9, 12])
        _, _, _, handle, event = batch.dispatch(
            buffer, do_expand=expand, async_with_compute_stream=True
        )
        copies = copy.copy(handle), copy.deepcopy(handle), pickle.loads(pickle.dumps(handle))
        event.current_stream_wait()
        handle.recv_src_metadata = handle.psum_num_recv_tokens_per_expert = None
        for one in copies:
            batch.check_handle(one, expand)
            check_calls(batch, buffer, one, expand)


@pytest.mark.parametrize("per_node", [4, 2])
@both_orders
@on_ranks(4)
def test_a_handle_can_be_constructed_from_anothers_attributes(rank, expand, per_node):
    """As code does that passes only tensors to its backward pass."""
    with split_into_nodes(per_node, network="wire"), open_buffer(rank) as buffer:
        for synced in (True, False):
            batch = Batch(rank, per_node=per_node)
            original = batch.dispatch(buffer, do_expand=expand, do_cpu_sync=synced)[3]
            handle = EPHandle(**copied_attributes(original))
            batch.check_handle(handle, expand, synced)
            check_calls(batch, buffer, handle, expand, synced)
    assert tuple(inspect.signature(EPHandle).parameters) == ATTRIBUTES


@pytest.mark.parametrize("per_node", [4, 2])
@on_ranks(4)
def test_the_opaque_attributes_are_tensors_where_deep_eps_are(rank, per_node):
    with split_into_nodes(per_node, network="wire"), open_buffer(rank) as buffer:
        batch = Batch(rank)
        handle = batch.dispatch(buffer)[3]
        slots = handle.dst_buffer_slot_idx
        assert isinstance(slots, torch.Tensor)
        assert (slots.shape, slots.dtype) == (batch.ids.shape, torch.int32)
        assert slots.device == rank.device
        for table in (handle.token_metadata_at_forward, handle.channel_linked_list):
            assert table is None if per_node == 4 else isinstance(table, torch.Tensor)


@pytest.mark.parametrize("ranks", [1, 3])
@both_orders
def test_an_edit_of_an_attribute_stays_and_changes_nothing_else(pool, expand, ranks):
    pool.run(ranks, edit_attributes, expand)


def edit_attributes(rank, expand):
    with open_buffer(rank) as buffer:
        batch = Batch(rank, topk=2)
        expected = copied_attributes(batch.dispatch(buffer, do_expand=expand)[3])
        tables = [name for name, value in expected.items() if isinstance(value, torch.Tensor)]
        for order in (tables, tables[::-1]):
            handle = batch.dispatch(buffer, do_expand=expand)[3]
            for name in order:
                with torch.inference_mode(), torch.device("meta"):
                    table = getattr(handle, name)
                assert_same(table, expected[name], name)
                table.fill_(1)
                assert (getattr(handle, name) == 1).all()
            handle.num_recv_tokens_per_expert_list.clear()
            check_calls(batch, buffer, handle, expand)


@pytest.mark.parametrize("partial_sums", [True, False])
@on_ranks(2)
def test_combine_takes_the_rows_that_assigned_metadata_names(rank, partial_sums):
    """The caller weighs and adds each token's rows itself, and names the sum in the first slot."""
    layer = Layer(rank, 12, 256, topk=3, experts=8)
    ids, weights = layer.routes.received_ids(rank.index), layer.all_weights
    sums = layer.run_experts(
        layer.received, ids, layer.routes.received_weights(rank.index, weights)
    )
    with open_buffer(rank, allow_multiple_reduction=partial_sums) as buffer:
        for synced in (True, False):
            options = {"num_experts": 8, "expert_alignment": 4, "do_cpu_sync": synced}
            handle = buffer.dispatch(layer.x, layer.ids, do_expand=True, **options)[3]
            table = handle.recv_src_metadata.clone()
            table[:, 2:] = -1
            table[:, 2] = torch.arange(len(table), device=rank.device)
            handle.recv_src_metadata = table
            assert_same(buffer.combine(sums, handle)[0], layer.result, "the layer's result")


@on_ranks(2)
def test_the_attributes_of_a_captured_dispatch_follow_each_replay(rank):
    static = Batch(rank, [9, 12])
    with open_buffer(rank) as buffer:
        replay = replayable(rank, lambda: static.dispatch(buffer, do_cpu_sync=False)[3])
        kept = replay()
        ids, counts = kept.topk_idx, kept.num_unaligned_recv_tokens_per_expert
        for seed in (1, 2):
            batch = Batch(rank, [9, 12], seed=seed)
            static.ids.copy_(batch.ids)
            batch.check_handle(replay(), expand=False, synced=False)
            if rank.on_gpu:
                assert_same(ids, batch.ids, "ids that were read before the replay")
                assert counts.tolist() == batch.counts


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("per_node", [4, 2])
@on_ranks(4)
def test_a_buffers_handle_may_be_copied_and_its_documented_members_edited(
    rank, per_node, asynchronous
):
    layer = Layer(rank, (20, 0, 7, 31), 64, topk=3, experts=8)
    routes, index = layer.routes, rank.index
    ends = torch.stack([routes.in_rank[:end, index].sum() for end in routes.starts[1:]]).int()

    def dispatch():
        routing = layout_arguments(buffer, layer.ids, 8)
        routing |= {"topk_idx": layer.ids, "topk_weights": layer.weights, "num_worst_tokens": 60}
        rank.stall(0.01 * index)  # A copy that did not follow the call would miss the late ranks.
        *got, _, handle, event = buffer.dispatch(layer.x, **routing, async_finish=asynchronous)
        if asynchronous:
            event.current_stream_wait()
        return layer.run_experts(*got), handle

    with split_into_nodes(per_node, network="wire"), rank.buffer() as buffer:
        (output, handle), (_, other) = dispatch(), dispatch()
        assert_same(handle[0][:, index] if per_node == 4 else handle[6], ends, "the sources' ends")
        copies = [member.clone() for member in handle], copy.deepcopy(handle)
        for number in (0, 3, 4) if per_node == 4 else (0, 6, 7):
            handle[number].fill_(1).set_()
            assert torch.equal(other[number], copies[0][number])
        for one in (handle, *copies):
            x = buffer.dispatch(layer.x, one)[0]
            assert_same(x[: routes.rows(index)], layer.received, "cached rows")
            assert_same(buffer.combine(output, one)[0], layer.result, "the layer's result")
