"""Without partial sums a token's bits depend on no rank count, placement, node or mode."""

import pytest
import torch

import shuttle_ep
from tests.python.harness.apis import ShuttleEnd
from tests.python.harness.draw import Draw
from tests.python.harness.failures import fails
from tests.python.harness.layer import Layer
from tests.python.harness.network import bytes_between_nodes, split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import MIB
from tests.python.harness.reference import assert_same, bits

TOKENS, HIDDEN, TOPK, EXPERTS = 48, 256, 6, 16


class Gain(torch.nn.Module):
    """An expert whose bits do not depend on how many rows it is given."""

    def __init__(self, gains):
        super().__init__()
        self.gains = gains

    def forward(self, x):
        return x * self.gains


def same_bits_everywhere(rank, ranks_per_node):
    """The batch is the same for every group, which only divides it differently."""
    draw = Draw(rank.device, 0)
    x, gains = (draw.reals(torch.bfloat16, rows, HIDDEN) for rows in (TOKENS, EXPERTS))
    weights = draw.reals(torch.float32, TOKENS, TOPK)
    ids = draw.reals(torch.float32, TOKENS, EXPERTS).topk(TOPK).indices
    ids.masked_fill_(draw.chance(0.1, TOKENS, TOPK), -1)
    total = torch.zeros(TOKENS, HIDDEN, device=rank.device)
    for chosen, weight in zip(ids.T, weights.T, strict=True):
        total += (x * gains[chosen]).float() * (weight * (chosen >= 0))[:, None]
    x, ids, weights, expected = (
        whole.chunk(rank.size)[rank.index] for whole in (x, ids, weights, total.bfloat16())
    )

    blocks = [expert * rank.size // EXPERTS for expert in range(EXPERTS)]
    scattered = [expert * expert // 3 % rank.size for expert in range(EXPERTS)]
    staging = shuttle_ep.staging_bytes(rank.size, TOKENS, HIDDEN, TOPK)
    with (
        split_into_nodes(ranks_per_node, network="wire"),
        rank.communicator(staging_bytes=staging) as comm,
    ):
        for placement in (blocks, scattered):
            mine = [Gain(gains[e]) for e, owner in enumerate(placement) if owner == rank.index]
            layers = [
                shuttle_ep.ExpertParallel(comm, mine, EXPERTS, placement=placement, partial_sums=on)
                for on in (False, True)
            ]
            assert_same(layers[0](x, ids, weights), expected, "the layer's result")
            # Or these inputs would prove nothing.
            differs = not torch.equal(bits(layers[1](x, ids, weights)), bits(expected))
            assert differs == (rank.size > 1)

        got = comm.low_latency_dispatch(x, ids, num_experts=EXPERTS, max_tokens=TOKENS)
        output = got.x * gains[list(comm.local_experts(EXPERTS)), None]
        sums = comm.low_latency_combine(output, got.handle, weights).x
        assert_same(sums, expected, "the low-latency result")


@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), *((r, n) for r in (2, 4, 8) for n in (1, 2))])
def test_the_bits_are_the_same_for_any_ranks_placement_nodes_and_mode(pool, ranks, nodes):
    pool.run(ranks, same_bits_everywhere, ranks // nodes)


@pytest.mark.parametrize("ranks_per_node", [4, 2])
@on_ranks(4)
def test_all_rows_of_a_token_may_come_from_one_rank_through_the_smallest_window(
    rank, ranks_per_node
):
    tokens, hidden, topk = 12, 8192, 32
    draw = Draw(rank.device, rank.index)
    x, weights = draw.reals(torch.bfloat16, tokens, hidden), draw.reals(torch.float32, tokens, topk)
    ids = draw.reals(torch.float32, tokens, topk).argsort(1) + (3 - rank.index) * topk
    total = torch.zeros(tokens, hidden, device=rank.device)
    for weight in weights.T:
        total += x.float() * weight[:, None]
    # With staging and no heap the window is as small as it can be.
    with (
        split_into_nodes(ranks_per_node, network="wire"),
        rank.communicator(0, staging_bytes=MIB) as comm,
    ):
        got = comm.dispatch(x, ids, weights, num_experts=4 * topk, expert_major=True)
        sums = comm.combine(got.x, got.handle, factors=got.weights, partial_sums=False).x
        assert_same(sums, total.bfloat16(), "sums")


@on_ranks(2)
def test_only_the_rows_that_there_are_cross_the_network(rank):
    tokens, hidden, topk = 64, 4096, 8
    x = torch.ones(tokens, hidden, dtype=torch.bfloat16, device=rank.device)
    ids = torch.full((tokens, topk), -1, device=rank.device)
    ids[:, 3] = (1 - rank.index) * topk
    with split_into_nodes(1, network="wire"), rank.communicator() as comm:
        got = comm.dispatch(x, ids, num_experts=2 * topk, expert_major=True)
        before = bytes_between_nodes(comm)
        assert_same(comm.combine(got.x, got.handle, partial_sums=False).x, x, "sums")
        assert x.nbytes <= bytes_between_nodes(comm) - before < 1.1 * x.nbytes


@pytest.mark.parametrize("expert_major", [False, True])
@on_ranks(3)
def test_ranks_that_differ_in_the_option_get_a_mismatch(rank, expert_major):
    layer = Layer(rank)
    with rank.communicator() as comm:
        got = comm.dispatch(
            layer.x, layer.ids, num_experts=layer.experts, expert_major=expert_major
        )
        with fails(rank, ShuttleEnd(comm), "mismatch", 1, "partial_sums option is off on rank 1"):
            comm.combine(got.x, got.handle, partial_sums=rank.index != 1)
