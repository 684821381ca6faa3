"""Seeded batches. Any rank can build any other's, and so knows what it must receive."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

SCALE_GROUP = 128  # Channels that share an FP8 scale.
DECODE_TOKENS = 128  # A rank's usual batch in the low-latency mode.


@dataclass(frozen=True)
class ExpertLoad:
    path: str
    layer: str
    loads: tuple[float, ...]


@dataclass(frozen=True)
class Batch:
    x: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor

    def first(self, tokens: int) -> "Batch":
        scales = None if self.scales is None else self.scales[:tokens]
        return Batch(self.x[:tokens], scales, self.ids[:tokens], self.weights[:tokens])

    def assign(self, other: "Batch") -> None:
        """In place, for batches without scales."""
        self.x.copy_(other.x)
        self.ids.copy_(other.ids)
        self.weights.copy_(other.weights)


@dataclass(frozen=True)
class Workload:
    ranks: int
    tokens: int
    hidden: int
    experts: int
    topk: int
    seed: int
    load: ExpertLoad | None

    def describe(self) -> str:
        routing = "uniform routing"
        if self.load is not None:
            routing = f"routing by layer {self.load.layer!r} of {self.load.path!r}"
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        return (
            f"{ranks}, {self.tokens} tokens each, hidden {self.hidden},"
            f" top-{self.topk} of {self.experts}, {routing}"
        )

    def batches(self, dtype: torch.dtype, device: torch.device) -> list[Batch]:
        """Every rank's. The routing is the same whatever the dtype."""
        return [self._batch(rank, dtype, device) for rank in range(self.ranks)]

    def inexact_batches(self, dtype: torch.dtype, device: torch.device) -> list[Batch]:
        """With the same routing, but with values that show every rounding and its order."""
        return [self._inexact_batch(rank, dtype, device) for rank in range(self.ranks)]

    def overlapping_batches(self, dtype: torch.dtype, device: torch.device) -> list[Batch]:
        """No two rows are alike, but all ranks' tokens together take the memory of one's."""
        shift, size = 16, self.tokens * self.hidden
        values = _integers(-2, 3, (size + shift * self.ranks,), self._random(self.ranks, device))
        values = values.to(dtype)
        narrow = replace(self, hidden=shift).batches(dtype, device)
        return [
            replace(batch, x=values[shift * rank :][:size].view(self.tokens, self.hidden))
            for rank, batch in enumerate(narrow)
        ]

    def reseeded(self, step: int) -> "Workload":
        return replace(self, seed=self.seed + step)

    def _random(self, rank: int, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.seed * 1009 + rank)

    def _inexact_batch(self, rank: int, dtype: torch.dtype, device: torch.device) -> Batch:
        random = self._random(rank, device)
        ids = self._route(random, device)
        weights = torch.rand(self.tokens, self.topk, generator=random, device=device)
        x = torch.randn(self.tokens, self.hidden, generator=random, device=device)
        # Each group of channels has a size of its own, some below the least that FP8 scales for.
        groups = (self.tokens, -(-self.hidden // SCALE_GROUP))
        sizes = (1 << torch.randint(0, 24, groups, generator=random, device=device)) / 2**17
        x *= sizes.repeat_interleave(SCALE_GROUP, 1)[:, : self.hidden]
        return Batch(x.to(dtype), None, ids, weights)

    def _batch(self, rank: int, dtype: torch.dtype, device: torch.device) -> Batch:
        random = self._random(rank, device)
        ids = self._route(random, device)

        def integers(low: int, high: int, columns: int) -> Tensor:
            return _integers(low, high, (self.tokens, columns), random)

        # Small integers and eighths keep every sum exact, in any order.
        weights = integers(1, 9, self.topk) / 8
        x = integers(-2, 3, self.hidden).to(dtype)
        scales = (
            integers(1, 128, -(-self.hidden // SCALE_GROUP)) / 8 if dtype.itemsize == 1 else None
        )
        return Batch(x, scales, ids, weights)

    def _route(self, random: torch.Generator, device: torch.device) -> Tensor:
        scores = torch.rand(self.tokens, self.experts, generator=random, device=device)
        if self.load is None:
            return scores.topk(self.topk).indices
        # Lay the experts' chances end to end in a random order, and pick those at k points one
        # apart. Drawing k times without replacement would flatten the busiest experts.
        order = scores.argsort()
        ends = _chances(self.load.loads, self.topk).to(device)[order].cumsum(1)
        offset = torch.rand(self.tokens, 1, generator=random, device=device, dtype=torch.float64)
        points = offset + torch.arange(self.topk, device=device)
        return order.gather(
            1, torch.searchsorted(ends, points, right=True).clamp(max=self.experts - 1)
        )


def make_ragged(batches: list[Batch]) -> list[Batch]:
    """Fewer tokens on each next rank and none on the last; some ids dropped and some repeated."""
    last = len(batches) - 1
    ragged = []
    for rank, batch in enumerate(batches):
        ids = batch.ids.clone()
        ids[::3, -1] = ids[::3, 0]
        ids[1::4, 0] = -1
        ids[2::7] = -1
        tokens = len(ids) * (last - rank) // last if last else len(ids)
        ragged.append(replace(batch, ids=ids).first(tokens))
    return ragged


def _integers(low: int, high: int, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    return torch.randint(low, high, shape, generator=random, device=random.device, dtype=torch.int8)


def _chances(loads: tuple[float, ...], topk: int) -> Tensor:
    """Each expert's chance to be among a token's choices: by its load, but at most 1."""
    load = torch.tensor(loads, dtype=torch.float64)
    certain = torch.zeros_like(load, dtype=torch.bool)
    while True:
        rest = load.masked_fill(certain, 0)
        chances = (rest / rest.sum()).nan_to_num() * (topk - certain.sum())
        if not (chances > 1).any():
            return chances.masked_fill(certain, 1)
        certain |= chances > 1
