"""Between `HybridEPBuffer`'s [tokens, experts] tables and the slots that Shuttle's calls take.

Nothing here makes the host wait, or can index out of range whatever the ids are: on a GPU that
would end the CUDA context.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shuttle_ep._interop import Engine, OpenCall, Routes


@dataclass(slots=True, eq=False)
class Slots:
    """Each token's experts."""

    ids: Tensor  # [tokens, slots]. One that is out of range names no expert here.
    experts: int

    @staticmethod
    def planned(engine: Engine, call: OpenCall, routes: Routes) -> "Slots":
        """Those of a handle. Its ids are in its own memory, and spreading shows where each went."""
        tokens, topk, experts = routes.tokens, routes._topk, routes._experts
        device = routes._memory.device
        numbers = torch.arange(1, topk + 1, dtype=torch.float32, device=device)
        places = engine.spread_weights(numbers.repeat(tokens, 1), routes, call).long()
        ids = places.new_full((tokens, 1 + topk), -1)  # The first column takes the other experts.
        ids.scatter_(1, places, torch.arange(experts, device=device).expand_as(places))
        return Slots(ids[:, 1:], experts)

    @property
    def columns(self) -> Tensor:
        """int64, like `ids`: an expert, or `experts` for none."""
        return self.ids.long().clamp(-1, self.experts).remainder_(self.experts + 1)

    def gather(self, probs: Tensor) -> Tensor:
        """Each slot's entry of [tokens, experts]. A slot with no expert gets zero."""
        columns = self.columns
        weights = probs.detach().gather(1, columns.clamp(max=self.experts - 1))
        # Dispatch adds up the weights of slots that name one expert.
        repeats = (columns[:, :, None] == columns[:, None, :]).tril_(-1).any(2)
        return weights.masked_fill_(repeats | (columns == self.experts), 0)

    def scatter(self, values: Tensor, add: bool = False) -> Tensor:
        """The inverse, with zeros elsewhere. Without `add`, an expert's slots must agree."""
        table = values.new_zeros(len(values), self.experts + 1)
        write = table.scatter_add_ if add else table.scatter_
        return write(1, self.columns, values)[:, :-1].contiguous()
