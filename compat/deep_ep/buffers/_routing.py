"""Between `HybridEPBuffer`'s [tokens, experts] tables and the slots that Shuttle's calls take.

Nothing here makes the host wait, or can index out of range whatever the ids are: on a GPU that
would end the CUDA context.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from shuttle_ep import Error
from shuttle_ep._interop import MAX_TOPK

# A token with more experts than slots gets this id, less its number of experts. So the kernel's
# check of ids fails the call on every rank, also in a graph's replay.
_TOO_MANY = -1_000_000
_BAD_ID = re.compile(r"has expert id (-\d+) in slot \d+; use ids from 0 to \d+, or -1 for none")


@dataclass(frozen=True, slots=True, eq=False)
class Slots:
    """Each token's experts."""

    columns: Tensor  # int64 [tokens, slots]: an expert, or `experts` for none.
    experts: int
    may_repeat: bool

    def gather(self, probs: Tensor) -> Tensor:
        """Each slot's entry of [tokens, experts]. A slot with no expert gets any value."""
        columns = self.columns
        weights = probs.detach().gather(1, columns.clamp(max=self.experts - 1))
        if self.may_repeat:  # Dispatch adds up the weights of slots that name one expert.
            repeats = (columns[:, :, None] == columns[:, None, :]).tril_(-1).any(2)
            weights.masked_fill_(repeats, 0)
        return weights

    def scatter(self, values: Tensor, add: bool = False) -> Tensor:
        """The inverse, with zeros elsewhere. Without `add`, an expert's slots must agree."""
        table = values.new_zeros(len(values), self.experts + 1)
        write = table.scatter_add_ if add else table.scatter_
        return write(1, self.columns, values)[:, :-1].contiguous()


def slots_of_ids(ids: Tensor, experts: int) -> Slots:
    """An id that is out of range names no expert here. Dispatch checks the ids themselves."""
    return Slots(ids.long().clamp(-1, experts).remainder_(experts + 1), experts, may_repeat=True)


def slots_of_map(routing_map: Tensor) -> tuple[Slots, Tensor]:
    """Also gives the ids to dispatch by: a token's experts in ascending order, and then -1.

    Ranks must agree on the number of slots, and the host does not know how many the map needs.
    """
    tokens, experts = routing_map.shape
    chosen = routing_map.cumsum(1, dtype=torch.int32)
    nth = torch.arange(1, min(experts, MAX_TOPK) + 1, dtype=torch.int32, device=chosen.device)
    columns = torch.searchsorted(chosen, nth.expand(tokens, -1).contiguous())
    ids = torch.where(columns < experts, columns, -1)
    if experts > MAX_TOPK:
        totals, last = chosen[:, -1], ids[:, -1]
        last.copy_(torch.where(totals > MAX_TOPK, _TOO_MANY - totals, last))
    return Slots(columns, experts, may_repeat=False), ids


def explain_too_many_experts(error: Error) -> None:
    """Rewords the error for an id that `slots_of_map` made, and leaves any other alone."""
    found = _BAD_ID.search(str(error))
    if found and (count := _TOO_MANY - int(found[1])) > MAX_TOPK:
        problem = f"has {count} experts in routing_map; route a token to at most {MAX_TOPK}"
        error.args = (str(error).replace(found[0], problem),)
