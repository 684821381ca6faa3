"""`Communicator`'s own calls under autograd. Values are small integers, so gradients are exact."""

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd, connect
from tests.python.harness.draw import Draw
from tests.python.harness.failures import fails, raises
from tests.python.harness.layer import Layer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same, owners

TOKENS, HIDDEN, TOPK, EXPERTS = (9, 0, 17, 4), 16, 3, 8


def batch(rank):
    return Layer(rank, TOKENS, HIDDEN, TOPK, EXPERTS)


def expect_gradients(rank, results, wanted, leaves):
    draw = Draw(rank.device, rank.index)
    gradients = [draw.integers(-1, 1, *one.shape).to(one.dtype) for one in wanted]
    found, expected = (torch.autograd.grad(side, leaves, gradients) for side in (results, wanted))
    assert all(map(torch.equal, [*results, *found], [*wanted, *expected])), (found, expected)


def ranks_reached(layer, ranks):
    owner_ranks = owners(layer.ids, ranks, EXPERTS)
    return sum((owner_ranks == peer).any(1, keepdim=True) for peer in range(ranks))


@pytest.mark.parametrize("max_rows", [None, 40])
@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_the_readmes_example_has_gradients(rank, ranks_per_node, max_rows):
    layer = batch(rank)
    x, weights = layer.x.float().requires_grad_(), layer.weights.requires_grad_()
    bias = (x.detach() + 1).requires_grad_()
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        got = comm.dispatch(x, layer.ids, weights, num_experts=EXPERTS, max_rows=max_rows)
        y = layer.run_experts(got.x, got.expert_ids, got.weights)
        out = comm.combine(y, got.handle, bias=[bias, bias]).x
        factors = torch.where(layer.ids >= 0, (1 + layer.ids % 3) * weights, 0).sum(1, keepdim=True)
        expect_gradients(rank, [out], [x * factors + 2 * bias], [x, weights, bias])


@pytest.mark.parametrize("expert_major", [False, True])
@on_ranks(4)
def test_weights_that_return_to_their_slots_have_gradients(rank, expert_major):
    layer = batch(rank)
    weights = layer.weights.requires_grad_()
    order = {"expert_major": True, "alignment": 4} if expert_major else {}
    with rank.communicator() as comm:
        got = comm.dispatch(layer.x, layer.ids, weights, num_experts=EXPERTS, **order)
        returned = comm.combine(got.x, got.handle, 3 * got.weights).weights
        # In expert-major order the slots that repeat an id share a row, and the sum of weights.
        same = layer.ids[:, :, None] == layer.ids[:, None, :]
        sent = (same * weights[:, None, :]).sum(2) if expert_major else weights
        expect_gradients(rank, [returned], [3 * sent * (layer.ids >= 0)], [weights])


@on_ranks(4)
def test_a_dispatch_by_a_handle_has_a_gradient(rank):
    layer = batch(rank)
    x = layer.x.float().requires_grad_()
    with rank.communicator() as comm:
        handle = comm.dispatch(layer.x, layer.ids, num_experts=EXPERTS).handle
        out = comm.combine(2 * comm.dispatch(x, handle=handle).x, handle).x
        expect_gradients(rank, [out], [2 * x * ranks_reached(layer, rank.size)], [x])


@on_ranks(2)
def test_an_option_with_no_backward_pass_is_refused_only_while_autograd_records(rank):
    layer = Layer(rank)
    x, ids, weights = layer.x.clone().requires_grad_(), layer.ids, layer.weights
    learned = weights.clone().requires_grad_()
    fp8 = layer.x.to(torch.float8_e4m3fn)
    event = torch.cuda.current_stream().record_event() if rank.on_gpu else object()
    with rank.communicator() as comm:
        got = comm.dispatch(layer.x, ids, num_experts=4)
        calls = {
            "with scales": lambda: comm.dispatch(x, ids, num_experts=4, scales=weights),
            "a call with scales": lambda: comm.dispatch(fp8, handle=got.handle, scales=learned),
            "with after": lambda: comm.dispatch(x, ids, num_experts=4, after=event),
            "a call with after": lambda: comm.combine(got.x, got.handle, bias=x, after=event),
            "of torch.float8_e4m3fn": lambda: comm.dispatch(fp8, ids, learned, num_experts=4),
        }
        for text, call in calls.items():
            with raises("invalid_argument", rank.index, f"{text} has no backward pass"):
                call()
            with torch.no_grad():
                result = call()
            result.wait()
            assert not result.x.requires_grad
        layer.round(ShuttleEnd(comm))


@on_ranks(2)
def test_deep_ep_records_nothing(rank):
    layer = Layer(rank)
    layer.x.requires_grad_(rank.index == 0)
    with connect(rank, "deep_ep") as end:
        got = end.dispatch(*layer.arguments)
    assert not got.x.requires_grad
    assert_same(got.x, layer.received, "the rows")


@pytest.mark.parametrize("call", ["method", "function", "by a handle", "combine", "layer"])
@on_ranks(2)
def test_gradients_on_only_one_rank_are_an_error_in_the_forward_pass(rank, call):
    layer = Layer(rank, experts=2)
    x, ids = layer.x.clone().requires_grad_(rank.index == 0), layer.ids
    with rank.communicator() as comm:
        got = comm.dispatch(layer.x, ids, num_experts=2)
        experts = shuttle_ep.ExpertParallel(comm, [torch.nn.Identity()], 2)
        calls = {
            "method": lambda: comm.dispatch(x, ids, num_experts=2),
            "function": lambda: shuttle_ep.dispatch(comm, x, ids, num_experts=2),
            "by a handle": lambda: comm.dispatch(x, handle=got.handle),
            "combine": lambda: comm.combine(got.x, got.handle, bias=x),
            "layer": lambda: experts(x, ids, layer.weights),
        }
        text = "requires gradients on rank 0 but none does on rank 1"
        with fails(rank, ShuttleEnd(comm), "mismatch", 1, text):
            calls[call]()
