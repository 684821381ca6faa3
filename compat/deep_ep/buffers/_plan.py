"""The routes of one of `ElasticBuffer`'s dispatches, and DeepEP's tables that follow from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shuttle_ep import Handle
from shuttle_ep._interop import round_up, worst_case_rows


@dataclass(frozen=True, slots=True)
class Ranks:
    """A buffer's rank and group."""

    rank: int
    size: int
    scaleup_size: int


@dataclass(slots=True, eq=False)
class Plan:
    """Each table is a new tensor, computed on the current stream."""

    routes: Handle
    ranks: Ranks
    alignment: int
    max_tokens: int
    ids: Tensor
    expanded: bool
    local_slots: Tensor | None  # Plain mode, [rows, topk]: callers overwrite the received ids.

    def received_tokens(self) -> int:
        """The worst case without CPU sync. Expanded, the host waits for the dispatch."""
        if self.routes.host_counts is None:
            return self._worst_case(expand=False)
        return int(self._source_ends()[-1]) if self.expanded else self.routes.rows

    def expanded_rows(self) -> int:
        """The worst case without CPU sync."""
        if self.routes.host_counts is None:
            return self._worst_case(expand=True)
        return sum(self.aligned_counts())

    def aligned_counts(self) -> list[int]:
        return [round_up(count, self.alignment) for count in self.routes.host_counts or ()]

    def expert_ends(self) -> Tensor:
        """Where each expert's aligned rows end; expanded, where its real ones do."""
        counts, alignment = self.routes.counts, self.alignment
        aligned = counts if alignment == 1 else round_up(counts, alignment)
        ends = aligned.cumsum(0, dtype=torch.int32)
        return ends - aligned + counts if self.expanded and aligned is not counts else ends

    def scaleup_ends(self) -> Tensor:
        """The last entry is the true number of tokens received."""
        ends, width = self._source_ends(), self.ranks.scaleup_size
        if width == len(ends):
            return ends.clone(memory_format=torch.contiguous_format)
        counts = ends.diff(prepend=ends.new_zeros(1))
        return counts.view(-1, width).sum(0).cumsum(0, dtype=torch.int32)

    def metadata(self) -> Tensor:
        """[received tokens, topk + 2]: source rank x M + token, source rank, and each slot's row.

        Rows are -1 in plain mode, as is everything past the tokens that arrived.
        """
        ends, tokens = self._source_ends().contiguous(), self.received_tokens()
        table = ends.new_full((tokens, self.routes._topk + 2), -1)
        numbers = torch.arange(tokens, dtype=torch.int32, device=ends.device)
        arrived = numbers < ends[-1]
        sources = self.routes.source_tokens
        if self.expanded:
            table[:, 2:] = self.token_rows(tokens)
            sources = sources[table[:, 2:].amax(1).clamp(min=0)]
        ranks = torch.bucketize(numbers, ends, right=True, out_int32=True)
        table[:, 0] = torch.where(arrived, ranks * self.max_tokens + sources, -1)
        table[:, 1] = torch.where(arrived, ranks, -1)
        return table

    def token_rows(self, most: int) -> Tensor:
        """Expanded, [at most `most`, topk]: the row of each received token's slots, or -1."""
        rows = self.routes._token_rows
        assert rows is not None
        rows = rows[:most]
        rows = torch.where(rows < -1, -2 - rows, rows)  # As a slot that repeats an expert holds it.
        arrived = torch.arange(len(rows), device=rows.device) < self._source_ends()[-1]
        return torch.where(arrived[:, None], rows, -1)

    def slot_placeholder(self) -> Tensor:
        """For DeepEP's bookkeeping, which callers save and pass back but cannot interpret."""
        return self.ids.new_full(self.ids.shape, -1, dtype=torch.int32)

    def hybrid_placeholder(self) -> Tensor | None:
        """For the bookkeeping that DeepEP has only in its hybrid mode across nodes."""
        hybrid = self.ranks.scaleup_size < self.ranks.size
        return self.ids.new_empty(0, dtype=torch.int32) if hybrid else None

    def _worst_case(self, expand: bool) -> int:
        shape = self.routes._experts, self.routes._topk, expand, self.alignment
        return worst_case_rows(self.ranks.size, self.max_tokens, *shape)

    def _source_ends(self) -> Tensor:
        """The tokens received from each rank and those before it, as a view."""
        assert self.routes._source_ends is not None
        return self.routes._source_ends[:, self.ranks.rank]
