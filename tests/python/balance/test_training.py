"""A small model with a skewed router trains with replicas as it does in one process."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shuttle_ep
from tests.python.harness.balance import TRIAL_CALLS, OneProcess, make_layer
from tests.python.harness.draw import Draw
from tests.python.harness.pool import on_ranks
from tests.python.harness.training import HIDDEN

pytestmark = pytest.mark.lengthy

EXPERTS, TOPK, TOKENS, STEPS, RATE = 8, 2, 48, 50, 0.05


class Model(nn.Module):
    """Most tokens choose the first rank's experts. The choice is fixed, so that rounding cannot
    change it, and the router learns the weights.
    """

    def __init__(self, device, make):
        super().__init__()
        draw = Draw("cpu", 11)
        self.layers = nn.ModuleList(make(seed=seed) for seed in range(2))
        self.routers = nn.Parameter(draw.reals(torch.float32, 2, HIDDEN, EXPERTS).to(device) / 4)
        self.choosers = draw.reals(torch.float32, 2, HIDDEN, EXPERTS).to(device) / 4
        self.bias = torch.tensor([2.5, 1.5] + [0] * (EXPERTS - 2), device=device)

    def block(self, index, x, given):
        scores = (given[:, :, None] * self.choosers[index]).sum(1) + self.bias
        ids = scores.topk(TOPK).indices
        weights = (x @ self.routers[index]).gather(1, ids).softmax(-1)
        return x + self.layers[index](x, ids, weights) / 8

    def forward(self, given):
        x = given
        for index in range(2):
            x = checkpoint(
                self.block, index, x, given, use_reentrant=False, preserve_rng_state=False
            )
        return x


def step(model, x, ranks, sum_over_ranks):
    """One step of SGD on the mean loss of all ranks' tokens."""
    loss = (model(x) - x.roll(1, 1).tanh()).square().sum() / (ranks * TOKENS * HIDDEN)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for one, gradient in zip(model.parameters(), gradients, strict=True):
            one -= RATE * (sum_over_ranks(gradient) if one is model.routers else gradient)
    return sum_over_ranks(loss.detach().expand(4))[0]


def all_reduce(comm, everyone, tensor):
    """By a dispatch to every rank, which a graph can capture."""
    got = comm.dispatch(
        tensor.reshape(1, -1), everyone, num_experts=comm.ranks, max_rows=comm.ranks
    )
    return got.x.sum(0).view(tensor.shape)


@pytest.mark.parametrize(
    "shapes", ["dynamic", "static", pytest.param("captured", marks=pytest.mark.gpu)]
)
@on_ranks(4, seconds=120)
def test_fifty_steps_follow_the_loss_curve_of_one_process(rank, shapes):
    batches = Draw(rank.device, 5).reals(torch.float32, STEPS, rank.size, TOKENS, HIDDEN)
    whole = Model(rank.device, functools.partial(OneProcess, rank.device, EXPERTS))
    wanted = [step(whole, x.flatten(0, 1), rank.size, lambda same: same) for x in batches]

    with rank.communicator(heap_bytes=0) as comm:
        sizes = {"max_tokens": TOKENS, "topk": TOPK, "num_experts": EXPERTS}
        most = shuttle_ep.balanced_rows(comm, replicas=2, **sizes)
        assert most == TOKENS * TOPK  # Without replicas it would be four times that.
        options = {"replicas": 2, "max_rows": None if shapes == "dynamic" else most}
        model = Model(
            rank.device, lambda seed: make_layer(rank, comm, EXPERTS, None, seed, **options)[0]
        )
        everyone = torch.arange(rank.size, device=rank.device)[None]
        x = batches[0, rank.index].clone()
        run = functools.partial(
            step, model, x, rank.size, functools.partial(all_reduce, comm, everyone)
        )
        losses = [run().clone()]
        if shapes == "captured":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                loss = run()
        for batch in batches[1:]:
            x.copy_(batch[rank.index])
            if shapes == "captured":
                graph.replay()
            losses.append((loss if shapes == "captured" else run()).clone())
        comm.synchronize()

    torch.testing.assert_close(torch.stack(losses), torch.stack(wanted), rtol=1e-4, atol=0)
    assert wanted[-1] < 0.95 * wanted[0]
    for layer, alone in zip(model.layers, whole.layers, strict=True):
        assert all(len(counts) == 4 for counts in layer.experts.seen)
        assert max(int(counts.sum()) for counts in layer.experts.seen[TRIAL_CALLS:]) <= most + 1
        for found, expected in zip(layer.parameters(), alone.parameters(), strict=True):
            mine = expected[2 * rank.index : 2 * rank.index + 2]
            torch.testing.assert_close(found, mine, rtol=1e-4, atol=1e-5)
