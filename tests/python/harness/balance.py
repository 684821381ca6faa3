"""Skewed routings, a planner in plain Python, and experts that can run on borrowed weights."""

import functools
from dataclasses import dataclass

import torch
from torch import nn

import shuttle_ep
from tests.python.harness.draw import Draw
from tests.python.harness.training import HIDDEN, INNER, equal_blocks, own

close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)
TRIAL_CALLS = 2  # With replicas, a layer's first batch tries the module on so many others first.


def skewed_ids(draw, tokens, topk, experts, skew, unused=0.1):
    """With a skew of 0 all experts are alike; with a large one, all tokens choose the same."""
    order = draw.reals(torch.float32, experts).argsort()
    places = draw.integers(0, 9999, tokens, topk) / 10_000
    ids = order[(places ** (1 + skew) * experts).long()]
    return ids.masked_fill(draw.chance(unused, tokens, topk), -1)


@dataclass
class Plan:
    ids: list  # By rank: the physical ids, as lists.
    slots: list
    before: list
    after: list


def reference_plan(all_ids, experts, node_size, replicas, alignment, min_rows, max_rows):
    """`all_ids` has every rank's ids, as lists."""
    ranks = len(all_ids)
    owners = equal_blocks(experts, ranks)
    rows = [[] for _ in range(experts)]
    for rank, ids in enumerate(all_ids):
        for token, chosen in enumerate(ids):
            for expert in set(chosen) - {-1}:
                rows[expert].append((rank, token))
    tiles = [[one[i : i + alignment] for i in range(0, len(one), alignment)] for one in rows]
    held = [{e: tiles[e] for e in range(experts) if owners[e] == rank} for rank in range(ranks)]

    def load(rank):
        return sum(map(len, held[rank].values()))

    def borrowed(rank):
        return sorted(expert for expert in held[rank] if owners[expert] != rank)

    before = [load(rank) * alignment for rank in range(ranks)]
    for first in range(0, ranks, node_size):
        node = range(first, first + node_size)
        mean, most = -(-sum(map(load, node)) // node_size), max(map(load, node))
        overflows = max_rows is not None and most * alignment > max_rows
        reliefs = []
        while load(donor := max(node, key=load)) > mean + (0 if overflows else mean // 64):
            takers = [rank for rank in node if load(rank) < mean and len(borrowed(rank)) < replicas]
            if not takers:
                break
            taker = min(takers, key=load)
            expert, its = max(held[donor].items(), key=lambda item: len(item[1]))
            kept = max(len(its) - (mean - load(taker)), 0)
            reliefs.append(min(len(its) - kept, load(donor) - mean) * alignment)
            if not overflows and sum(reliefs) / len(reliefs) < min_rows:
                break
            held[donor][expert], held[taker][expert] = its[:kept], its[kept:]

    first_slot, physical = -(-experts // ranks), {}
    for rank in range(ranks):
        for expert, its in held[rank].items():
            if owners[expert] == rank:
                local = expert - owners.index(rank)
            else:
                local = first_slot + borrowed(rank).index(expert)
            for source, token in (row for tile in its for row in tile):
                physical[source, token, expert] = rank * (first_slot + replicas) + local
    return Plan(
        [
            [[physical.get((rank, t, e), -1) for e in chosen] for t, chosen in enumerate(ids)]
            for rank, ids in enumerate(all_ids)
        ],
        [(borrowed(rank) + [-1] * replicas)[:replicas] for rank in range(ranks)],
        before,
        [load(rank) * alignment for rank in range(ranks)],
    )


class Experts(nn.Module):
    """It takes the number of experts from its tensors, and no count to the host.

    `up` is stored transposed, `gain` and `scale` have too few bytes to travel as they are, and
    `scale` is a buffer. Rows past the counts give zeros.
    """

    def __init__(self, device, numbers, seed=0):
        super().__init__()
        draw, chosen = Draw("cpu", 500 + seed), torch.tensor(list(numbers), dtype=torch.int64)

        def some(*shape):
            return draw.reals(torch.float32, 32, *shape)[chosen].to(device)

        self.up = nn.Parameter((some(INNER, HIDDEN) / 4).mT)
        self.down = nn.Parameter(some(INNER, HIDDEN) / 4)
        self.gain = nn.Parameter(some())
        self.register_buffer("scale", 1 + some(3).abs())
        self.seen = []  # Not in compiled code: the counts of each call.

    def forward(self, x, counts):
        assert self.up.mT.is_contiguous() and counts.shape == self.gain.shape
        if not torch.compiler.is_compiling():
            self.seen.append(counts)
        rows, ends = torch.arange(x.shape[0], device=x.device)[:, None], counts.cumsum(0)
        of = ((rows < ends) & (rows >= ends - counts)).to(x.dtype)
        # Autograd saves views of the weights here, and no copies.
        inner = (x @ self.up.mT.flatten(0, 1).T).tanh().unflatten(1, (of.shape[1], INNER))
        y = (inner * of[:, :, None]).flatten(1) @ self.down.flatten(0, 1)
        return (y + (of @ self.gain)[:, None]) * (of @ self.scale).sum(1, keepdim=True)


class OneProcess(nn.Module):
    """The whole layer, in which every expert sees every token."""

    def __init__(self, device, experts, seed=0):
        super().__init__()
        self.experts = Experts(device, range(experts), seed)

    def forward(self, x, ids, weights):
        all_of, result = self.experts, 0
        for e in range(len(all_of.up)):
            y = ((x @ all_of.up[e]).tanh() @ all_of.down[e] + all_of.gain[e]) * all_of.scale[
                e
            ].sum()
            result = result + y * (weights * (ids == e)).sum(-1, keepdim=True)
        return result


def make_layer(rank, comm, experts, placement=None, seed=0, **options):
    """Also gives the ids of this rank's experts."""
    mine = own(rank, placement or equal_blocks(experts, rank.size))
    module = Experts(rank.device, mine, seed)
    return shuttle_ep.ExpertParallel(comm, module, experts, placement=placement, **options), mine


def check_layer(rank, run, module, mine, ids, tokens, experts, seed=0):
    """The result and all gradients. `ids` are those of all ranks, which have `tokens` each."""
    draw, (total, topk) = Draw(rank.device, seed), ids.shape
    x, weights, gradient = (draw.reals(torch.float32, total, n) for n in (HIDDEN, topk, HIDDEN))
    part = slice(sum(tokens[: rank.index]), sum(tokens[: rank.index + 1]))
    own_x, own_weights = (whole[part].clone().requires_grad_() for whole in (x, weights))
    whole = OneProcess(rank.device, experts)
    wanted = whole(x.requires_grad_(), ids, weights.requires_grad_())
    wanted.backward(gradient)

    parameters = list(module.parameters())
    result = run(own_x, ids[part].clone(), own_weights)
    result.backward(gradient[part])
    close(result, wanted[part])
    close(own_x.grad, x.grad[part])
    close(own_weights.grad, weights.grad[part])
    assert all(a is b for a, b in zip(module.parameters(), parameters, strict=True))
    for found, expected in zip(parameters, whole.parameters(), strict=True):
        if found.requires_grad:
            close(found.grad, expected.grad[mine], rtol=1e-3, atol=1e-3)
        else:
            assert found.grad is None
    module.zero_grad()
