"""Between `HybridEPBuffer`'s [tokens, experts] tables and the slots that Shuttle's calls take.

Nothing here makes the host wait, or can index out of range whatever the ids are: on a GPU that
would end the CUDA context.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Slots:
    """Each token's experts."""

    ids: Tensor  # [tokens, slots]. One that is out of range names no expert here.
    experts: int
    may_repeat: bool

    @property
    def columns(self) -> Tensor:
        """int64, like `ids`: an expert, or `experts` for none.

        It is not kept, since one that a capture made holds nothing until its graph is replayed.
        """
        return self.ids.long().clamp(-1, self.experts).remainder_(self.experts + 1)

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
