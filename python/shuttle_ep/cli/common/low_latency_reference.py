"""What the low-latency calls must give, in plain PyTorch and with no code of the library's.

Most of a dispatch's output is unused and can take gigabytes, so only the used rows are touched.
"""

import torch
from torch import Tensor

from shuttle_ep import LowLatencyCombined, LowLatencyDispatched
from shuttle_ep.cli.common import formats
from shuttle_ep.cli.common.formats import CombineFormat, Format, ScaleLayout
from shuttle_ep.cli.common.reference import Reference, bits, same
from shuttle_ep.cli.common.workload import Batch


class LowLatencyReference:
    """One rank's results."""

    def __init__(self, batches: list[Batch], rank: int, experts: int, max_tokens: int) -> None:
        self.batch = batches[rank]
        self._batches = batches
        self._rank = rank
        self._experts = experts
        self._capacity = len(batches) * max_tokens

        everyone = torch.arange(experts, device=self.batch.ids.device)
        self._mine = everyone[self._owner(everyone) == rank]
        # For each source, [local experts, tokens]: whether the token chose the expert.
        chosen = [(batch.ids == self._mine[:, None, None]).any(2) for batch in batches]
        self._lengths = torch.stack([one.sum(1) for one in chosen], 1)
        joined = torch.cat(chosen, 1)
        # For each delivered row: its expert, its token among those of all ranks, and its position.
        self._expert, self._token = joined.nonzero().unbind(1)
        self._row = joined.cumsum(1)[self._expert, self._token] - 1

    def rows(self) -> int:
        return len(self._row)

    def remote_rows(self, block: int = 1) -> int:
        """The pairs of one of this rank's experts and a token from another `block` of ranks."""
        near = self._lengths.unflatten(1, (-1, block))[:, self._rank // block]
        return self.rows() - int(near.sum())

    def remote_tokens(self, block: int = 1) -> int:
        """The pairs of one of this rank's tokens and another `block` of ranks that it goes to."""
        return Reference(self._batches, self._rank, self._experts).remote_rows(block)

    def check_dispatch(
        self, got: LowLatencyDispatched, format: Format | None, layout: ScaleLayout | None = None
    ) -> int:
        """Returns the number of elements compared."""
        rank, lengths, used = self._rank, self._lengths, (self._expert, self._row)
        positions = torch.stack(used, 1)
        indices = [torch.arange(len(one.x), device=one.x.device) for one in self._batches]
        count = same(rank, "a count", got.counts, lengths.sum(1).int())
        count += same(rank, "a run", got.runs, (lengths.cumsum(1) - lengths) << 32 | lengths)
        sources = torch.cat(indices)[self._token].int()
        count += same(rank, "a source token", got.source_tokens[used], sources, positions)

        rows = self._delivered()
        if format is not None:
            assert got.scales is not None
            rows, scales = formats.quantize(rows, format)
            found = formats.by_row(got.scales, format, layout)[used]
            count += same(rank, "a scale", found, scales, positions)
        return count + same(rank, "x", bits(got.x)[used], bits(rows), positions)

    def expert_output(self, output: Tensor | None = None) -> Tensor:
        """Combine's input. It owes nothing to dispatch, so two mistakes cannot cancel."""
        rows = self._delivered()
        if output is None:
            output = rows.new_empty(len(self._mine), self._capacity, rows.shape[1])
        output[self._expert, self._row] = _apply_experts(rows, self._mine[self._expert])
        return output

    def check_combine(self, got: LowLatencyCombined, format: CombineFormat | None = None) -> int:
        """For a combine of every rank's `expert_output`. Returns the elements compared."""
        x = self.batch.x
        total = torch.zeros_like(x, dtype=torch.float32)
        for ids, weights in zip(self.batch.ids.t(), self.batch.weights.t(), strict=True):
            term = weights[:, None] * formats.as_summed(_apply_experts(x, ids), format)
            total = total + term.where(ids[:, None] >= 0, 0)
        return same(self._rank, "combine", got.x, total.to(x.dtype))

    def _delivered(self) -> Tensor:
        return torch.cat([batch.x for batch in self._batches])[self._token]

    def _owner(self, experts: Tensor) -> Tensor:
        """Negative for the id -1."""
        return experts * len(self._batches) // self._experts


def _apply_experts(rows: Tensor, experts: Tensor) -> Tensor:
    """The stand-in for the experts: each multiplies a row by a factor of its own."""
    return (rows.float() * (1 + experts[:, None] / 64)).to(rows.dtype)
