"""Throughput rounds, in either row order."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from shuttle_ep import Combined, Communicator, Dispatched
from shuttle_ep.cli.common.reference import bits
from shuttle_ep.cli.soak.series import Results, Series, Shape
from shuttle_ep.cli.soak.verifier import Verifier

_UNDEFINED_IN_SPARE_ROWS = ("x", "scales", "weights")


class ThroughputSeries(Series):
    """The experts multiply a row by the sum of the weights that came with it."""

    weight_steps = 8  # FP32 then adds a row's weights exactly, in any order.

    def __init__(self, comm: Communicator, shape: Shape, tokens: list[list[int]]) -> None:
        super().__init__(comm, shape, tokens)
        self._dispatched: list[Dispatched] = []
        self._combined: list[Combined] = []

    def draw(self, random: torch.Generator) -> None:
        super().draw(random)
        self._rows, self._scales = self.payload()
        self._kept_ids = self.ids.masked_fill(self._dropped(), -1)

    def run(self, index: int) -> None:
        comm, shape, x, scales = self.comm, self.shape, self.own(self.x, index), None
        if self._scales is not None and not shape.quantizes:
            x = self.own(self._rows, index).view(torch.float8_e4m3fn)
            scales = self.own(self._scales, index)
        rank_major = shape.alignment is None
        got = comm.dispatch(
            x,
            self.own(self.ids, index),
            self.own(self.weights, index),
            num_experts=shape.experts,
            scales=scales,
            format=shape.format if shape.quantizes else None,
            global_scale=self.global_scale if shape.quantizes else None,
            column_major_scales=shape.column_major_scales,
            expert_major=not rank_major,
            alignment=shape.alignment or 1,
            max_rows=shape.max_rows,
            overflow="error" if shape.max_rows is None else "drop",
        )
        self._dispatched.append(got)
        assert got.weights is not None
        weights = got.weights.sum(1) if rank_major else got.weights
        # Ranks need not agree on where their rows lie, so the rounds mix heap and ordinary memory.
        if (index >> (comm.rank % 4)) & 1:
            output = got.x.new_empty(got.x.shape, dtype=torch.bfloat16)
        else:
            output = comm.empty(got.x.shape, torch.bfloat16)
        torch.mul(bits(got.x) if shape.format else got.x, weights[:, None], out=output)
        combined = comm.combine(
            output,
            got.handle,
            got.weights if rank_major else None,
            factors=_factors(weights) if shape.factors else None,
            partial_sums=shape.partial_sums,
        )
        self._combined.append(combined)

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
        if flags := [handle.overflowed for handle in handles if handle.overflowed is not None]:
            results["overflowed"] = torch.stack(flags)
        if self.shape.max_rows is None:
            results["host_counts"] = torch.tensor([h.host_counts for h in handles], device=device)
        return results | {
            "rows": torch.tensor([handle.rows for handle in handles], device=device),
            "counts": torch.stack([handle.counts for handle in handles]),
            "tokens": torch.tensor([len(got.x) for got in combined], device=device),
        }

    def compare(self, results: Results, verifier: Verifier) -> None:
        wanted, filled = self._dispatches(len(results["rows"]))
        if len(results["tokens"]) > 0:
            wanted |= self._combines(len(results["tokens"]))
        for name, tensor in wanted.items():
            got = results[name]
            if filled is not None and name in _UNDEFINED_IN_SPARE_ROWS:
                verifier.compare(name, got.view(len(got), -1), tensor.view(len(tensor), -1), filled)
            else:
                verifier.compare(name, got, tensor)

    def _dropped(self) -> Tensor:
        """Shaped as the ids: whether a slot's row would lie past its rank's `max_rows`."""
        shape, ids = self.shape, self.ids.flatten(1, 2)
        if shape.max_rows is None:
            return torch.zeros_like(self.ids, dtype=torch.bool)
        alignment = shape.alignment or 1
        # A block of rows is an expert's, or a whole rank's.
        owners, blocks = self._owner(self.arange(shape.experts)), ids
        if shape.alignment is None:
            owners, blocks = self.arange(self.comm.ranks), self._owner(ids)
        # [rounds, tokens, blocks]: the block's rows up to and including the token's.
        ends = (blocks[..., None] == self.arange(len(owners))).any(2).cumsum(1)
        lengths = ends[:, -1] + -ends[:, -1] % alignment
        earlier_in_rank = (owners[:, None] == owners).tril(-1)
        ends += (lengths[:, None] * earlier_in_rank).sum(2)[:, None]
        beyond = ends.gather(2, blocks.clamp(min=0)) > shape.max_rows // alignment * alignment
        return beyond.view(self.ids.shape)

    def _dispatches(self, rounds: int) -> tuple[Results, Tensor | None]:
        """With `max_rows` it also gives which rows are not spare ones."""
        alignment, max_rows = self.shape.alignment, self.shape.max_rows
        ids, weights = self._kept_ids[:rounds].flatten(1, 2), self.weights[:rounds].flatten(1, 2)
        # [rounds, blocks of rows, tokens, topk]. A block is an expert's, or the whole rank's.
        slots = ids[:, None] == self.mine[:, None, None]
        counts = slots.sum((2, 3)) if alignment is None else slots.any(3).sum(2)
        if alignment is None:
            slots = slots.any(1, keepdim=True)
        chosen = slots.any(3)
        lengths = chosen.sum(2)
        lengths += -lengths % (alignment or 1)
        needed = lengths.sum(1)
        rows = needed if max_rows is None else torch.full_like(needed, max_rows)
        starts = (rows.cumsum(0) - rows)[:, None] + lengths.cumsum(1) - lengths
        index, block, token = chosen.nonzero().unbind(1)
        indices = (starts[:, :, None] + chosen.cumsum(2) - 1)[index, block, token]
        total = int(rows.sum())

        def placed(values: Tensor, padding: int = 0) -> Tensor:
            return values.new_full((total, *values.shape[1:]), padding).index_copy_(
                0, indices, values
            )

        here = slots[index, block, token]
        weights = weights[index, token] * here
        wanted = {
            "rows": rows,
            "counts": counts,
            "x": placed(bits(self._rows).flatten(1, 2)[index, token]),
            "source_tokens": placed(token % self.shape.max_tokens, -1),
            "weights": placed(weights if alignment is None else weights.sum(1)),
        }
        if alignment is None:
            wanted["expert_ids"] = placed((ids[index, token] - self.mine[0]).where(here, -1), -1)
        if self._scales is not None:
            wanted["scales"] = placed(self._scales.flatten(1, 2)[index, token])
        if max_rows is None:
            return wanted | {"host_counts": counts}, None
        overflowed = (self._kept_ids != self.ids)[:rounds].flatten(1).any(1)
        filled = self.arange(max_rows) < needed[:, None]
        return wanted | {"overflowed": overflowed}, filled.flatten()

    def _combines(self, rounds: int) -> Results:
        tokens = torch.tensor(self.tokens[:rounds], device=self.comm.device)
        sent = self.arange(self.shape.max_tokens) < tokens[:, None]
        x, ids, weights = (
            one[:rounds, self.comm.rank][sent] for one in (self._rows, self._kept_ids, self.weights)
        )
        wanted = {"tokens": tokens, "combine": self._sum(x.float(), ids, weights).bfloat16()}
        if self.shape.alignment is None:
            wanted["combined weights"] = weights * (ids >= 0)
        return wanted

    def _sum(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Adds the tokens' rows in combine's order, with all of its roundings but the last."""
        comm, shape = self.comm, self.shape
        owners = self._owner(ids)
        # [tokens, topk, topk]: whether two slots lead to one row.
        rows = owners if shape.alignment is None else ids
        same_row = rows[:, :, None] == rows[:, None, :]
        # A partial sum takes such a row at its first slot, and the token's own rank at its last.
        others = same_row.tril(-1) if shape.partial_sums else same_row.triu(1)
        counted = (ids >= 0) & ~others.any(2)
        row_weights = (same_row * weights[:, None, :]).sum(2) * counted

        # Without partial sums, expert-major rows go straight into one sum.
        by_rank = shape.partial_sums or shape.alignment is None
        parts = x.new_zeros(comm.ranks if by_rank else 1, *x.shape)
        targets, tokens = owners.clamp(0, len(parts) - 1), self.arange(len(x))
        for target, weight in zip(targets.t(), row_weights.t()[:, :, None], strict=True):
            row = (x * weight).bfloat16().float()
            parts[target, tokens] += row * _factors(weight) if shape.factors else row
        if not shape.partial_sums:
            return _in_order(parts)
        nodes = parts.bfloat16().split(comm.ranks_per_node)
        return _in_order(_in_order(node).bfloat16() for node in nodes)

    def _owner(self, ids: Tensor) -> Tensor:
        """Negative for the id -1."""
        return ids * self.comm.ranks // self.shape.experts


def _factors(weights: Tensor) -> Tensor:
    """They fill FP32's digits, so that a fused or reordered sum has other bits."""
    return weights * 0.7


def _in_order(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, (term.float() for term in terms))
