"""Throughput rounds, in either row order."""

import torch
from torch import Tensor

from shuttle_ep import Combined, Communicator, Dispatched
from shuttle_ep.cli.common.reference import bits
from shuttle_ep.cli.soak.series import Results, Series, Shape
from shuttle_ep.cli.soak.verifier import Verifier


class ThroughputSeries(Series):
    """The experts multiply a row by the sum of the weights that came with it."""

    weight_steps = 8  # FP32 then adds a rank's rows of a token exactly, in any order.

    def __init__(self, comm: Communicator, shape: Shape, tokens: list[list[int]]) -> None:
        super().__init__(comm, shape, tokens)
        self._dispatched: list[Dispatched] = []
        self._combined: list[Combined] = []

    def draw(self, random: torch.Generator) -> None:
        super().draw(random)
        self._rows, self._scales = self.payload()

    def run(self, index: int) -> None:
        comm, shape, x = self.comm, self.shape, self.own(self._rows, index)
        rank_major = shape.alignment is None
        got = comm.dispatch(
            x.view(torch.float8_e4m3fn) if shape.fp8 else x,
            self.own(self.ids, index),
            self.own(self.weights, index),
            num_experts=shape.experts,
            scales=None if self._scales is None else self.own(self._scales, index),
            expert_major=not rank_major,
            alignment=shape.alignment or 1,
        )
        self._dispatched.append(got)
        assert got.weights is not None
        factors = got.weights.sum(1) if rank_major else got.weights
        output = comm.empty(got.x.shape, torch.bfloat16)
        torch.mul(bits(got.x) if shape.fp8 else got.x, factors[:, None], out=output)
        self._combined.append(comm.combine(output, got.handle, got.weights if rank_major else None))

    def collect(self) -> Results:
        dispatched, combined = self._dispatched, self._combined
        self._dispatched, self._combined = [], []
        if not dispatched:
            return {}
        parts: dict[str, list[Tensor | None]] = {
            "x": [bits(got.x) for got in dispatched],
            "scales": [got.scales for got in dispatched],
            "expert_ids": [got.expert_ids for got in dispatched],
            "weights": [got.weights for got in dispatched],
            "source_tokens": [got.handle.source_tokens for got in dispatched],
            "combine": [got.x for got in combined],
            "combined weights": [got.weights for got in combined],
        }
        results = {
            name: torch.cat(tensors)
            for name, found in parts.items()
            if (tensors := [tensor for tensor in found if tensor is not None])
        }
        handles, device = [got.handle for got in dispatched], self.comm.device
        return results | {
            "rows": torch.tensor([handle.rows for handle in handles], device=device),
            "counts": torch.tensor([handle.host_counts for handle in handles], device=device),
            "tokens": torch.tensor([len(got.x) for got in combined], device=device),
        }

    def compare(self, results: Results, verifier: Verifier) -> None:
        wanted = self._dispatches(len(results["rows"]))
        if len(results["tokens"]) > 0:
            wanted |= self._combines(len(results["tokens"]))
        for name, tensor in wanted.items():
            verifier.compare(name, results[name], tensor)

    def _dispatches(self, rounds: int) -> Results:
        alignment = self.shape.alignment
        ids, weights = self.ids[:rounds].flatten(1, 2), self.weights[:rounds].flatten(1, 2)
        # [rounds, blocks of rows, tokens, topk]. A block is an expert's, or the whole rank's.
        slots = ids[:, None] == self.mine[:, None, None]
        counts = slots.sum((2, 3)) if alignment is None else slots.any(3).sum(2)
        if alignment is None:
            slots = slots.any(1, keepdim=True)
        chosen = slots.any(3)
        lengths = chosen.sum(2)
        lengths += -lengths % (alignment or 1)
        starts = lengths.flatten().cumsum(0).view(lengths.shape) - lengths
        index, block, token = chosen.nonzero().unbind(1)
        indices = (starts[:, :, None] + chosen.cumsum(2) - 1)[index, block, token]
        total = int(lengths.sum())

        def placed(values: Tensor, padding: int = 0) -> Tensor:
            return values.new_full((total, *values.shape[1:]), padding).index_copy_(
                0, indices, values
            )

        here = slots[index, block, token]
        weights = weights[index, token] * here
        wanted = {
            "rows": lengths.sum(1),
            "counts": counts,
            "x": placed(bits(self._rows).flatten(1, 2)[index, token]),
            "source_tokens": placed(token % self.shape.max_tokens, -1),
            "weights": weights if alignment is None else placed(weights.sum(1)),
        }
        if alignment is None:
            wanted["expert_ids"] = (ids[index, token] - self.mine[0]).where(here, -1)
        if self._scales is not None:
            wanted["scales"] = placed(self._scales.flatten(1, 2)[index, token])
        return wanted

    def _combines(self, rounds: int) -> Results:
        comm, rank_major = self.comm, self.shape.alignment is None
        tokens = torch.tensor(self.tokens[:rounds], device=comm.device)
        sent = self.arange(self.shape.max_tokens) < tokens[:, None]
        x, ids, weights = (
            one[:rounds, comm.rank][sent] for one in (self._rows, self.ids, self.weights)
        )
        x = x.float()
        shares = (weights[:, :, None] * (ids[:, :, None] == self.arange(self.shape.experts))).sum(1)

        def from_rank(rank: int) -> Tensor:
            factors = shares[:, self.experts_of(rank)]
            factors = factors.sum(1, keepdim=True) if rank_major else factors
            return (x[:, None] * factors[:, :, None]).bfloat16().float().sum(1).bfloat16()

        total = torch.zeros_like(x)
        for first in range(0, comm.ranks, comm.ranks_per_node):
            node = torch.zeros_like(x)
            for rank in range(first, first + comm.ranks_per_node):
                node += from_rank(rank)
            total += node.bfloat16()
        wanted = {"tokens": tokens, "combine": total.bfloat16()}
        if rank_major:
            wanted["combined weights"] = weights * (ids >= 0)
        return wanted
