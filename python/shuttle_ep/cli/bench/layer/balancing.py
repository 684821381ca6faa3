"""What a balance plan does to the ranks' rows, and what it puts on the links between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shuttle_ep import Balance
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import Workload

LINK_GB_PER_SECOND = 400  # Each way: about an H100's NVLink.


@dataclass(frozen=True)
class Balancing:
    """One forward pass, over all ranks. These names are the keys of the JSON."""

    fullest_rank: float  # Its rows over the mean, with the replicas.
    rows_before: list[int]
    rows_after: list[int]
    slots_used: int
    weight_bytes: int
    token_bytes: int  # Of the dispatch and the combine.
    link_gb_per_second: int
    weight_microseconds: float
    token_microseconds: float


def over_mean(rows: Sequence[int]) -> float:
    """The most of `rows` over their mean."""
    return round(max(rows) * len(rows) / sum(rows), 3) if any(rows) else 1.0


def balancing_of(
    local_ranks: LocalRanks, work: Workload, intermediate: int, plans: Sequence[Balance]
) -> Balancing:
    """Collective. `plans` are those of this process's ranks, for BF16 rows and SwiGLU experts."""
    ranks, plan = work.ranks, plans[0]
    row_bytes = work.hidden * torch.bfloat16.itemsize
    # Both are [source, target].
    mine = [_tokens_for_each_rank(one, ranks) for one in plans]
    tokens = torch.tensor([row for process in local_ranks.gather(mine) for row in process])
    token_bytes = tokens.fill_diagonal_(0) * row_bytes
    copies = _copies(plan.slot_experts.cpu().long(), work.experts)
    weight_bytes = copies * 3 * intermediate * row_bytes
    after = plan.rows_after.tolist()
    return Balancing(
        over_mean(after),
        plan.rows_before.tolist(),
        after,
        int(copies.sum()),
        int(weight_bytes.sum()),
        2 * int(token_bytes.sum()),  # A combine returns a row for each that the dispatch sent.
        LINK_GB_PER_SECOND,
        _microseconds(weight_bytes),
        2 * _microseconds(token_bytes),
    )


def _tokens_for_each_rank(plan: Balance, ranks: int) -> list[int]:
    """A token travels to a rank once, however many of its experts are there."""
    targets = plan.expert_ids // (plan.num_experts // ranks)
    return [int((targets == rank).any(1).sum()) for rank in range(ranks)]


def _copies(slot_experts: Tensor, experts: int) -> Tensor:
    """[owner, borrower]: the number of experts lent."""
    ranks = len(slot_experts)
    owners = slot_experts * ranks // experts  # Negative for an empty slot.
    return torch.stack([(owners == owner).sum(1) for owner in range(ranks)])


def _microseconds(sizes: Tensor) -> float:
    """Each rank has one link, which carries both directions at once."""
    busiest = max(int(sizes.sum(0).max()), int(sizes.sum(1).max()))
    return round(busiest / LINK_GB_PER_SECOND / 1e3, 2)
