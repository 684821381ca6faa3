"""Small experts, and the layer that runs them all in one process and plain PyTorch."""

import torch
from torch import nn

from tests.python.harness.draw import Draw

HIDDEN, INNER = 16, 8


class Expert(nn.Module):
    """Its bias would turn rows that are no tokens into gradients."""

    def __init__(self, device, number, dtype=torch.float32):
        super().__init__()
        draw = Draw("cpu", 1000 + number)
        self.up = nn.Parameter(draw.reals(dtype, HIDDEN, INNER) / 4)
        self.down = nn.Parameter(draw.reals(dtype, INNER, HIDDEN) / 4)
        self.bias = nn.Parameter(draw.reals(dtype, HIDDEN))
        self.to(device)

    def forward(self, x):
        return torch.tanh(x @ self.up) @ self.down + self.bias


class Grouped(nn.Module):
    """Runs a rank's experts with no count on the host."""

    def __init__(self, experts):
        super().__init__()
        self.each = nn.ModuleList(experts)

    def forward(self, x, counts):
        rows = torch.arange(x.shape[0], device=x.device)
        numbers = (rows[:, None] >= counts.cumsum(0)).sum(1, keepdim=True)
        result = x * 0
        for number, expert in enumerate(self.each):
            result = result + expert(x) * (numbers == number)
        return result


def dense_layer(experts, x, ids, weights):
    """Every expert sees every token."""
    shares = [(weights * (ids == number)).sum(-1, keepdim=True) for number in range(len(experts))]
    return sum(share * expert(x) for share, expert in zip(shares, experts, strict=True))


def equal_blocks(experts, ranks):
    return [expert * ranks // experts for expert in range(experts)]


def own(rank, placement):
    return [expert for expert, owner in enumerate(placement) if owner == rank.index]
