"""What dispatch and combine must give, in plain PyTorch and with no code of the library's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shuttle_ep import Dispatched
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.workload import Batch

_ELEMENTS_AT_ONCE = 1 << 20  # A sum needs several FP32 copies of them.


def expert_factor(rank: Any) -> Any:
    """The stand-in for a rank's experts: they multiply a row by this."""
    return 1 + rank % 3


def summed_type(dtype: torch.dtype) -> torch.dtype:
    """What the experts give for rows of `dtype`."""
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


@dataclass(frozen=True)
class Reference:
    """One rank's results. An `alignment` stands for expert-major order, and None for rank-major."""

    batches: list[Batch]
    rank: int
    experts: int
    alignment: int | None = None

    def origins(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each received row's source rank, token and (expert-major) expert; -1 in padding."""
        if self.alignment is None:
            groups = [self._choosers(-1)]
        else:
            mine = [e for e in range(self.experts) if self._owner(e) == self.rank]
            groups = [self._pad(self._choosers(expert), self.alignment) for expert in mine]
        rows = torch.cat([self.batches[0].ids.new_empty(0, 3), *groups])
        return rows[:, 0], rows[:, 1], rows[:, 2]

    def rows(self) -> int:
        return len(self.origins()[0])

    def fan_out(self) -> Tensor:
        """[tokens, 1]: the number of ranks that each of this rank's tokens goes to."""
        return self._reached().sum(1, keepdim=True)

    def remote_rows(self, block: int = 1) -> int:
        """The pairs of one of this rank's tokens and another `block` of ranks that it goes to."""
        reached = self._reached().unflatten(1, (-1, block)).any(2)
        return int(reached.sum() - reached[:, self.rank // block].sum())

    def check_dispatch(self, got: Dispatched) -> int:
        """Returns the number of elements compared."""
        sources, tokens, experts = self.origins()
        rows = len(sources)
        if len(got.x) < rows:
            raise WrongResultError(f"rank {self.rank}: got {len(got.x)} rows instead of {rows}")
        first = sum(self._owner(expert) < self.rank for expert in range(self.experts))
        count = self.same("a source token", got.handle.source_tokens[:rows], tokens.int())
        for source, batch in enumerate(self.batches):
            where = (sources == source).nonzero().squeeze(1)
            for name, mine, theirs in (
                ("x", got.x, batch.x),
                ("a scale", got.scales, batch.scales),
            ):
                if mine is not None and theirs is not None:
                    count += self.same(name, bits(mine)[where], bits(theirs)[tokens[where]], where)
            ids, weights = batch.ids[tokens[where]], batch.weights[tokens[where]]
            if self.alignment is None:
                local = (ids >= 0) & (self._owner(ids) == self.rank)
                ids, weights = (ids - first).where(local, -1), weights * local
            else:
                weights = (weights * (ids == experts[where, None])).sum(1)
            if got.expert_ids is not None:
                count += self.same("an expert id", got.expert_ids[where], ids, where)
            if got.weights is not None:
                count += self.same("a weight", got.weights[where], weights, where)

        padding = bits(got.x)[:rows][sources < 0]
        count += self.same("the padding", padding, torch.zeros_like(padding))
        if got.expert_ids is not None:
            spare = got.expert_ids[rows:]
            count += self.same("a spare id", spare, torch.full_like(spare, -1))
        return count

    def combined(self, ranks_per_node: int, bias: Tensor | None = None) -> Tensor:
        """Combine's result, if every rank applied its `expert_factor`."""
        batch = self.batches[self.rank]
        x = batch.x.to(summed_type(batch.x.dtype))
        tokens = -(-_ELEMENTS_AT_ONCE // x.shape[1])
        arrays = (x, batch.ids, x.new_zeros(len(x), 1) if bias is None else bias)
        parts = zip(*(array.split(tokens) for array in arrays), strict=True)
        return torch.cat([self._sum(ranks_per_node, *part) for part in parts])

    def weighted(self, ranks_per_node: int, partial_sums: bool) -> Tensor:
        """The same in expert-major order, with the weights as factors.

        It holds for the values of `Workload.batches`, whose sums FP32 does not round.
        """
        batch, ranks = self.batches[self.rank], len(self.batches)
        owners = self._owner(batch.ids)

        def rounded(sums: Tensor) -> Tensor:
            return sums.to(batch.x.dtype).float() if partial_sums else sums

        total = torch.zeros_like(batch.x, dtype=torch.float32)
        for first in range(0, ranks, ranks_per_node):
            node = torch.zeros_like(total)
            for rank in range(first, first + ranks_per_node):
                share = (batch.weights * (owners == rank)).sum(1, keepdim=True)
                node += rounded(batch.x * share * expert_factor(rank))
            total += rounded(node)
        return total.to(batch.x.dtype)

    def same(self, name: str, got: Tensor, wanted: Tensor, rows: Tensor | None = None) -> int:
        return same(self.rank, name, got, wanted, rows)

    def _sum(self, ranks_per_node: int, x: Tensor, ids: Tensor, bias: Tensor) -> Tensor:
        ids = ids.sort().values  # A token's slots now ascend by rank and node.
        owners = self._owner(ids)
        # The rows that each rank has of a token, at the last of its slots.
        distinct = _ends_run(ids) & (ids >= 0)
        rows = ((owners[:, :, None] == owners[:, None, :]) & distinct[:, None, :]).sum(2)
        rows = _ends_run(owners) * (rows.clamp(max=1) if self.alignment is None else rows)
        ends_node = _ends_run(owners // ranks_per_node)

        total, node = (torch.zeros_like(x, dtype=torch.float32) for _ in range(2))
        (node if ranks_per_node == len(self.batches) else total).add_(bias)
        for slot in range(ids.shape[1]):
            # A rank's rows are equal, and FP32 adds those of 16 bits without rounding.
            node += x * expert_factor(owners[:, slot, None]) * rows[:, slot, None]
            done = ends_node[:, slot].nonzero().squeeze(1)
            total[done] += node[done].to(x.dtype)
            node[done] = 0
        return total.to(x.dtype)

    def _owner(self, expert: Any) -> Any:
        return expert * len(self.batches) // self.experts

    def _reached(self) -> Tensor:
        """[tokens, ranks]: where this rank's tokens go."""
        ids = self.batches[self.rank].ids
        ranks = torch.arange(len(self.batches), device=ids.device)
        owners: Tensor = self._owner(ids)
        return ((owners[:, :, None] == ranks) & (ids >= 0)[:, :, None]).any(1)

    def _choosers(self, expert: int) -> Tensor:
        """(source, token, expert) of each token that chose `expert` or, for -1, this rank."""
        parts = []
        for source, batch in enumerate(self.batches):
            here = (batch.ids >= 0) & (self._owner(batch.ids) == self.rank)
            tokens = (here if expert < 0 else batch.ids == expert).any(1).nonzero()
            parts.append(torch.cat([0 * tokens + source, tokens, 0 * tokens + expert], 1))
        return torch.cat(parts)

    @staticmethod
    def _pad(rows: Tensor, multiple: int) -> Tensor:
        return torch.cat([rows, rows.new_full((-len(rows) % multiple, 3), -1)])


def _ends_run(values: Tensor) -> Tensor:
    """Whether each entry of a row is the last of its equal neighbours."""
    return values.diff(append=values[:, -1:] + 1) != 0


def same(rank: int, name: str, got: Tensor, wanted: Tensor, rows: Tensor | None = None) -> int:
    """Compares every element, and returns how many there are.

    If `got` is a selection, `rows` holds each row's index, or indices, in the whole.
    """
    if got.shape != wanted.shape:
        shapes = f"{list(got.shape)} instead of {list(wanted.shape)}"
        raise WrongResultError(f"rank {rank}: {name} has shape {shapes}")
    if not torch.equal(got, wanted):
        index = (got != wanted).nonzero()[0].tolist()
        values = f"{got[tuple(index)].item()} instead of {wanted[tuple(index)].item()}"
        if rows is not None:
            index[:1] = rows[index[0]].reshape(-1).tolist()
        raise WrongResultError(f"rank {rank}: {name} at {index} is {values}")
    return got.numel()


def bits(tensor: Tensor) -> Tensor:
    """As integers, which compare NaN and FP8 like anything else."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.dtype.itemsize])
