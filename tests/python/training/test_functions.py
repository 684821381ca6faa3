"""The differentiable dispatch and combine. Values are small integers, so gradients are exact."""

import gc
import itertools

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.draw import Draw
from tests.python.harness.failures import fails, raises
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import local_experts

TOKENS, HIDDEN, TOPK, EXPERTS = (9, 0, 17, 4), 16, 3, 7


def inputs(rank, dtype=torch.float32):
    """Tokens, ids that repeat and may be -1, weights, and the gradient of the result."""
    draw, total = Draw(rank.device, 5), sum(TOKENS)
    whole = (
        draw.integers(-2, 2, total, HIDDEN).to(dtype),
        draw.ids(total, TOPK, EXPERTS, unused=0.2),
        draw.integers(1, 2, total, TOPK).float(),
        draw.integers(-1, 1, total, HIDDEN).to(dtype),
    )
    x, ids, weights, gradient = (part.split(TOKENS)[rank.index].clone() for part in whole)
    return x.requires_grad_(), ids, weights.requires_grad_(), gradient


def gain(experts):
    return 1 + experts % 3


def expect_gradients(result, x, ids, weights, gradient):
    wanted = (x * (gain(ids) * weights * (ids >= 0)).sum(1, keepdim=True)).to(x.dtype)
    assert torch.equal(result, wanted)
    leaves = [leaf for leaf in (x, weights) if leaf.requires_grad]
    found, expected = (torch.autograd.grad(one, leaves, gradient) for one in (result, wanted))
    assert all(map(torch.equal, found, expected)), (found, expected)


@pytest.mark.parametrize("max_rows", [None, 40])
@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_rank_major_gradients_are_those_of_one_process(rank, ranks_per_node, max_rows):
    x, ids, weights, gradient = inputs(rank)
    first = local_experts(rank.index, rank.size, EXPERTS)[0]
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        got = shuttle_ep.dispatch(comm, x, ids, weights, num_experts=EXPERTS, max_rows=max_rows)
        # It counts on the zeros beside id -1, which so get a gradient that must not travel.
        y = got.x * (gain(got.expert_ids + first) * got.weights).sum(1, keepdim=True)
        expect_gradients(shuttle_ep.combine(comm, y, got.handle).x, x, ids, weights, gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("frozen", [None, "x", "weights"])
@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_expert_major_gradients_are_those_of_one_process(rank, ranks_per_node, frozen, dtype):
    x, ids, weights, gradient = inputs(rank, dtype)
    x.requires_grad_(frozen != "x")
    weights.requires_grad_(frozen != "weights")
    mine = torch.tensor(local_experts(rank.index, rank.size, EXPERTS), device=rank.device)
    with split_into_nodes(ranks_per_node, network="wire"), rank.communicator() as comm:
        got = shuttle_ep.dispatch(comm, x, ids, weights, num_experts=EXPERTS, expert_major=True)
        assert got.handle.counts.tolist() == got.handle.host_counts
        y = got.x * gain(mine).repeat_interleave(got.handle.counts)[:, None]
        result = shuttle_ep.combine(comm, y, got.handle, factors=got.weights).x
        expect_gradients(result, x, ids, weights, gradient)


@pytest.mark.parametrize("partial_sums", [True, False])
@on_ranks(4)
def test_the_communicators_combine_has_gradients_for_its_factors(rank, partial_sums):
    x, ids, weights, gradient = inputs(rank)
    x.requires_grad_(False)
    mine = torch.tensor(local_experts(rank.index, rank.size, EXPERTS), device=rank.device)
    with rank.communicator() as comm:
        got = comm.dispatch(x, ids, weights, num_experts=EXPERTS, expert_major=True)
        y = got.x.detach() * gain(mine).repeat_interleave(got.handle.counts)[:, None]
        result = comm.combine(y, got.handle, factors=got.weights, partial_sums=partial_sums).x
        expect_gradients(result, x, ids, weights, gradient)


@pytest.mark.parametrize("expert_major", [False, True])
@on_ranks(4)
def test_spare_rows_and_their_gradients_are_zeros(rank, expert_major):
    x, ids, weights, gradient = inputs(rank)
    options = {"num_experts": EXPERTS, "expert_major": expert_major, "max_rows": 64}
    with rank.communicator() as comm:
        comm.empty((1024, HIDDEN), x.dtype).fill_(torch.nan)  # The next results take its place.
        got = shuttle_ep.dispatch(comm, x, ids, weights, **options)
        y, spare = got.x * 1, got.handle.source_tokens < 0
        assert spare.any() and not got.x[spare].any() and not got.weights[spare].any()
        comm.empty((1024, HIDDEN), x.dtype).fill_(torch.nan)
        (found,) = torch.autograd.grad(shuttle_ep.combine(comm, y, got.handle).x, y, gradient)
        assert not found[spare].any()


@on_ranks(4)
def test_handles_pass_between_the_two_kinds_of_call(rank):
    x, ids, _, _ = inputs(rank)
    options = {"num_experts": EXPERTS, "expert_major": True}
    experts = torch.stack([(ids == expert).any(1) for expert in range(EXPERTS)]).sum(0)
    with rank.communicator() as comm:
        plain, tracked = (
            comm.dispatch(x.detach(), ids, **options),
            shuttle_ep.dispatch(comm, x, ids, **options),
        )
        assert tracked.weights is None and not plain.x.requires_grad
        assert torch.equal(comm.combine(tracked.x, tracked.handle).x, x * experts[:, None])
        result = shuttle_ep.combine(comm, tracked.x, plain.handle).x
        (found,) = torch.autograd.grad(result.sum(), x)
        assert torch.equal(found, experts[:, None].expand_as(x).float())


@pytest.mark.parametrize(
    ("flaw", "text"),
    [
        ({"x": None}, "x is a NoneType; pass a tensor"),
        ({"num_experts": 2.5}, "the number of experts is 2.5; pass an integer"),
        ({"num_experts": 5000}, "the number of experts is 5000"),
        ({"max_rows": -1}, "max_rows is -1"),
        ({"alignment": 4}, "rank-major rows have no alignment"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@on_ranks(2)
def test_peers_hear_of_a_bad_dispatch(rank, flaw, text):
    x, ids, weights, _ = inputs(rank)
    arguments = {"x": x, "expert_ids": ids, "weights": weights, "num_experts": EXPERTS}
    with rank.communicator() as comm, fails(rank, ShuttleEnd(comm), "invalid_argument", 0, text):
        shuttle_ep.dispatch(comm, **arguments | (flaw if rank.index == 0 else {}))


@pytest.mark.parametrize("per_node", [3, 1])
@on_ranks(3)
def test_the_compiler_is_told_the_true_size_of_every_result(rank, per_node):
    with split_into_nodes(per_node), rank.communicator() as comm:
        for tokens, alignment in itertools.product((0, 1, 512, 513, 1600), (0, 2)):
            x = torch.ones(tokens, 4, device=rank.device)
            ids = torch.zeros(tokens, 3, dtype=torch.int64, device=rank.device)
            key, local = comm._engine.key, len(comm.local_experts(EXPERTS))
            terms = [key, 3, per_node, tokens, EXPERTS, local, 3, alignment, 5000, -1, 0]
            real = torch.ops.shuttle_ep.dispatch(x, ids, None, terms)
            told = torch.ops.shuttle_ep.dispatch(x.to("meta"), ids.to("meta"), None, terms)
            assert [(t.shape, t.dtype) for t in told] == [(t.shape, t.dtype) for t in real]


@on_ranks(1)
def test_the_gradient_of_factors_may_exceed_the_range_of_fp16(rank):
    x = torch.full((1, HIDDEN), 20, dtype=torch.float16, device=rank.device)
    ids = torch.zeros(1, 1, dtype=torch.int64, device=rank.device)
    factors = torch.ones(1, device=rank.device, requires_grad=True)
    with rank.communicator() as comm:
        got = shuttle_ep.dispatch(comm, x, ids, num_experts=1)
        result = shuttle_ep.combine(comm, got.x, got.handle, factors=factors).x
        result.backward(torch.full_like(x, 4096))
    assert factors.grad.tolist() == [HIDDEN * 20 * 4096]


@on_ranks(2)
def test_peers_hear_of_bad_factors(rank):
    x, ids, _, _ = inputs(rank)
    with rank.communicator() as comm:
        got = shuttle_ep.dispatch(comm, x, ids, num_experts=EXPERTS)
        factors = x.new_ones(len(got.x) + rank.index)
        with fails(rank, ShuttleEnd(comm), "invalid_argument", 1, "factors has shape"):
            shuttle_ep.combine(comm, got.x, got.handle, factors=factors)


@on_ranks(1)
def test_a_backward_pass_needs_its_communicator(rank):
    x, ids, _, _ = inputs(rank)
    comm = shuttle_ep.Communicator(rank.group, heap_bytes=0)
    loss = shuttle_ep.dispatch(comm, x, ids, num_experts=EXPERTS).x.sum()
    comm.close()
    with raises("invalid_argument", 0, "is closed"):
        loss.backward(retain_graph=True)
    del comm
    gc.collect()
    with raises("invalid_argument", -1, "keep it until the backward pass"):
        loss.backward()
