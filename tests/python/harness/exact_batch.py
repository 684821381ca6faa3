"""A batch of small integers with exact gradients, and the layer on it in plain PyTorch."""

import torch
from torch import nn

from tests.python.harness.draw import Draw

TOKENS, HIDDEN, TOPK, EXPERTS = (9, 0, 17, 4), 16, 3, 8


def gain(experts):
    return 1 + experts % 3


class Gains(nn.Module):
    """One module for a rank's experts, each of which multiplies its rows by its gain."""

    def __init__(self, rank):
        super().__init__()
        self.first = rank.index * EXPERTS // rank.size

    def forward(self, x, counts):
        rows = torch.arange(x.shape[0], device=x.device)
        return x * gain(self.first + (rows[:, None] >= counts.cumsum(0)).sum(1, keepdim=True))


class Batch:
    """Ids repeat and may be -1. Every rank draws the tokens of all, and keeps its own."""

    def __init__(self, rank, seed=0, tokens=TOKENS, hidden=HIDDEN, dtype=torch.float32):
        draw, total = Draw("cpu", seed), sum(tokens)  # The same numbers on either back end.
        self.own = slice(sum(tokens[: rank.index]), sum(tokens[: rank.index + 1]))
        self.all_ids = draw.ids(total, TOPK, EXPERTS, unused=0.2).to(rank.device)
        self.ids = self.all_ids[self.own].clone()
        self.x = draw.integers(-2, 2, total, hidden)[self.own].to(rank.device, dtype)
        self.weights = draw.integers(1, 2, total, TOPK)[self.own].to(rank.device, torch.float32)
        self.gradient = draw.integers(-1, 1, total, hidden)[self.own].to(rank.device, dtype)
        self.inputs = self.x.requires_grad_(), self.ids, self.weights.requires_grad_()

    def result(self, ids=None):
        ids = self.ids if ids is None else ids
        factors = (gain(ids) * self.weights * (ids >= 0)).sum(1, keepdim=True)
        return (self.x * factors).to(self.x.dtype)

    def expect(self, result, wanted=None):
        """The result, and the gradients of the tokens and the weights."""
        wanted = self.result() if wanted is None else wanted
        assert torch.equal(result, wanted), (result, wanted)
        for leaf in (self.x, self.weights):
            leaf.grad = None
        result.backward(self.gradient)
        expected = torch.autograd.grad(wanted, [self.x, self.weights], self.gradient)
        for leaf, gradient in zip((self.x, self.weights), expected, strict=True):
            assert torch.equal(leaf.grad, gradient), (leaf.grad, gradient)
