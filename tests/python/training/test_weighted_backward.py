"""A combine's factors in the backward pass. Values are small integers, so gradients are exact."""

import pytest
import torch

import shuttle_ep
from tests.python.harness.draw import Draw
from tests.python.harness.exact_batch import Batch
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks

TOKENS, TOPK, EXPERTS = (21, 0, 40, 7), 3, 9
# Rows of one vector, of a column and a bit, and of several pieces.
SHAPES = [(torch.float16, 8), (torch.bfloat16, 2056), (torch.float32, 7172)]
FORMS = {
    "rank-major": {},
    "rank-major-spare": {"max_rows": 80},
    "expert-major": {"expert_major": True},
    "padded-spare": {"expert_major": True, "alignment": 8, "max_rows": 240},
}


def routed(rank, comm, dtype, hidden, **form):
    """A handle, the gradient of its sums, and that gradient's rows: zeros where there is none."""
    draw = Draw(rank.device, 7)
    ids = draw.ids(sum(TOKENS), TOPK, EXPERTS, unused=0.2)
    gradients = draw.integers(-3, 3, sum(TOKENS), hidden).to(dtype)
    own = slice(sum(TOKENS[: rank.index]), sum(TOKENS[: rank.index + 1]))
    handle = comm.dispatch(gradients[own], ids[own], num_experts=EXPERTS, **form).handle

    mine = [expert for expert in range(EXPERTS) if expert * rank.size // EXPERTS == rank.index]
    rows, first = gradients.new_zeros(handle.rows, hidden), 0
    for experts in [[one] for one in mine] if form.get("expert_major") else [mine]:
        chosen = gradients[torch.isin(ids, ids.new_tensor(experts)).any(1)]
        rows[first : first + len(chosen)] = chosen
        first += len(chosen) + -len(chosen) % form.get("alignment", 1)
    return handle, gradients[own], rows


def leaves(rank, rows):
    draw = Draw(rank.device, 8 + rank.index)
    x = draw.integers(-2, 2, *rows.shape).to(rows.dtype)
    return x.requires_grad_(), draw.integers(-4, 4, len(rows)).float().requires_grad_()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_rows_are_scaled_and_factors_get_their_dot_products(rank, ranks_per_node, form):
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        for dtype, hidden in SHAPES:
            handle, gradient, rows = routed(rank, comm, dtype, hidden, **FORMS[form])
            x, factors = leaves(rank, rows)
            sums = shuttle_ep.combine(comm, x, handle, factors=factors).x
            of_x, of_factors = torch.autograd.grad(sums, [x, factors], gradient)
            assert torch.equal(of_x, (rows * factors[:, None]).to(dtype))
            assert torch.equal(of_factors, (rows.double() * x).sum(1).float())


@on_ranks(4)
def test_an_input_without_its_last_padding_gets_a_gradient_of_its_own_size(rank):
    with rank.communicator() as comm:
        handle, gradient, rows = routed(rank, comm, torch.float32, 16, **FORMS["padded-spare"])
        rows = rows[: int((handle.source_tokens >= 0).nonzero().max()) + 1]
        x, factors = leaves(rank, rows)
        sums = shuttle_ep.combine(comm, x, handle, factors=factors).x
        of_x, of_factors = torch.autograd.grad(sums, [x, factors], gradient)
        assert torch.equal(of_x, rows * factors[:, None])
        assert torch.equal(of_factors, (rows * x).sum(1))


@on_ranks(4)
def test_the_gradients_have_gradients(rank):
    with rank.communicator() as comm:
        handle, gradient, rows = routed(rank, comm, torch.float32, 16, expert_major=True)
        x, factors = leaves(rank, rows)
        sums = shuttle_ep.combine(comm, x, handle, factors=factors).x
        of_x, of_factors = torch.autograd.grad(sums, [x, factors], gradient, create_graph=True)
        again = torch.autograd.grad(of_x.sum() + of_factors.sum(), [x, factors])
        assert torch.equal(again[0], rows)
        assert torch.equal(again[1], rows.sum(1))


@pytest.mark.parametrize("expert_major", [False, True])
@on_ranks(2)
def test_source_tokens_may_be_edited_before_the_backward_pass(rank, expert_major):
    batch, gradients = Batch(rank, tokens=(9, 11)), []
    with rank.communicator() as comm:
        for edits in (False, True):
            got = comm.dispatch(*batch.inputs, num_experts=8, expert_major=expert_major)
            again = comm.dispatch(batch.x, handle=got.handle)
            sums = comm.combine(got.x + again.x, got.handle).x
            if edits:
                got.handle.source_tokens.fill_(-7)
            gradients += torch.autograd.grad(sums, batch.x, batch.gradient)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("expert_major", [False, True])
@on_ranks(2)
def test_the_gradient_of_returned_weights_can_be_differentiated(rank, expert_major):
    x = torch.ones(3, 8, device=rank.device)
    ids = torch.tensor([[0, 3], [2, -1], [1, 0]], device=rank.device)
    weights = torch.arange(1.0, 7.0, device=rank.device).view(3, 2).requires_grad_()
    with rank.communicator() as comm:
        got = comm.dispatch(x, ids, weights, num_experts=4, expert_major=expert_major)
        returned = comm.combine(got.x, got.handle, got.weights).weights
        (first,) = torch.autograd.grad(returned.pow(3).sum(), weights, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), weights)
    assert torch.equal(second, 6 * weights * (ids >= 0))
