"""A small mixture-of-experts model, over ranks or in one process and plain PyTorch."""

from types import SimpleNamespace

import torch
from torch import nn

import shuttle_ep
from tests.python.harness.draw import Draw
from tests.python.harness.training import HIDDEN, Expert, Grouped, dense_layer, equal_blocks

EXPERTS, TOPK = 7, 2
SCATTERED = [3, 0, 0, 3, 1, 0, 3]  # Rank 2 has none.
NAMES = ("up", "down", "bias")


class Scaled(Expert):
    """With a buffer, which DDP would broadcast in every forward pass."""

    def __init__(self, device, number):
        super().__init__(device, number)
        self.register_buffer("scale", torch.tensor(1 + number / 16, device=device))

    def forward(self, x):
        return super().forward(x) * self.scale


class Stacked(nn.Module):
    """The same experts, along the first dimension of each tensor."""

    def __init__(self, device, numbers):
        super().__init__()
        each = [Scaled(device, number) for number in [0, *numbers]]  # The first gives the shapes.
        for name in NAMES:
            whole = torch.stack([getattr(expert, name).detach() for expert in each])
            self.register_parameter(name, nn.Parameter(whole[1:].clone()))
        self.register_buffer("scale", torch.stack([expert.scale for expert in each])[1:].clone())

    def forward(self, x, counts):
        of = torch.repeat_interleave(counts.long())
        inner = torch.tanh(x[:, None] @ self.up[of])
        return ((inner @ self.down[of])[:, 0] + self.bias[of]) * self.scale[of, None]


def make_experts(form, device, numbers):
    if form == "stacked":
        return Stacked(device, numbers)
    each = [Scaled(device, number) for number in numbers]
    return each if form == "list" else Grouped(each)


def local_ids(comm, placement=None):
    owners = placement or equal_blocks(EXPERTS, comm.ranks)
    return [expert for expert, owner in enumerate(owners) if owner == comm.rank]


def make_layer(comm, form, placement=None, seed=0):
    """Expert e is `Scaled(seed + e)`."""
    numbers = [seed + expert for expert in local_ids(comm, placement)]
    experts = make_experts(form, comm.device, numbers)
    return shuttle_ep.ExpertParallel(comm, experts, EXPERTS, placement=placement)


def tensor_of(layer, index, name, pick=lambda tensor: tensor):
    """What `pick` makes of a parameter or a buffer, for the local expert `index`."""
    if isinstance(layer.experts, Stacked):
        return pick(getattr(layer.experts, name))[index]
    return pick(getattr(getattr(layer.experts, "each", layer.experts)[index], name))


def assert_holds(layer, ids, seed=0):
    for index, expert in enumerate(ids):
        wanted = Scaled("cpu", seed + expert)
        for name in (*NAMES, "scale"):
            found = tensor_of(layer, index, name).cpu()
            assert torch.equal(found, getattr(wanted, name)), f"{name} of expert {expert}"


class Dense(nn.Module):
    def __init__(self, device, seed):
        super().__init__()
        self.experts = nn.ModuleList(Scaled(device, seed + expert) for expert in range(EXPERTS))

    def forward(self, x, ids, weights):
        return dense_layer(self.experts, x, ids, weights)


class Block(nn.Module):
    def __init__(self, device, layer, seed):
        super().__init__()
        self.router = nn.Parameter(Draw("cpu", seed).reals(torch.float32, HIDDEN, EXPERTS))
        self.layer = layer
        self.to(device)

    def forward(self, x):
        weights, ids = (x @ self.router).softmax(-1).topk(TOPK)
        return x + self.layer(x, ids, weights)


class Model(nn.Module):
    """A block with a list of experts and one with stacked ones; with no `comm`, all of both."""

    def __init__(self, device, comm=None, placement=None, seed=0):
        super().__init__()
        self.gain = nn.Parameter(torch.full((HIDDEN,), 1.0 + seed, device=device))
        self.blocks = nn.ModuleList()
        for form, first in (("list", seed), ("stacked", seed + EXPERTS)):
            layer = make_layer(comm, form, placement, first) if comm else Dense(device, first)
            self.blocks.append(Block(device, layer, first))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x * self.gain


def two_communicators(rank):
    """Of four ranks, 0 and 2 share one and 1 and 3 the other. Also gives the group of replicas."""
    group = SimpleNamespace(
        Get_rank=lambda: rank.index // 2,
        Get_size=lambda: 2,
        allgather=lambda mine: rank.gather(mine)[rank.index % 2 :: 2],
    )
    replicas = rank.within((0, 1) if rank.index < 2 else (2, 3)).group
    return shuttle_ep.Communicator(group, heap_bytes=16 << 20), replicas
