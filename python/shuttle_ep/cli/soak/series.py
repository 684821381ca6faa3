"""The rounds of one shape. Their inputs are drawn, and their results compared, all at once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shuttle_ep import Communicator
from shuttle_ep.cli.common.formats import (
    FORMATS,
    CombineFormat,
    Format,
    ScaleLayout,
    global_scale,
    quantize,
)
from shuttle_ep.cli.common.reference import bits
from shuttle_ep.cli.soak.verifier import Verifier

Results = dict[str, Tensor]  # By name, each over all the rounds in which it was returned.


@dataclass(frozen=True)
class Shape:
    low_latency: bool
    max_tokens: int  # A multiple of 4, so that each round's inputs are aligned and need no copy.
    hidden: int
    experts: int
    topk: int
    format: Format | None
    alignment: int | None = (
        None  # Of expert-major rows in the throughput mode, as are the next five.
    )
    factors: bool = False
    partial_sums: bool = True
    quantizes: bool = False  # Whether dispatch quantises, or is given quantised rows.
    column_major_scales: bool = False
    max_rows: int | None = None  # Rows beyond it are dropped.
    scale_layout: ScaleLayout | None = None  # In the low-latency mode, as is all below.
    combine_format: CombineFormat | None = None
    gate: Literal["expert", "block"] | None = None  # What a counter of the combine stands for.

    def describe(self) -> str:
        options = {
            f"expert-major aligned to {self.alignment}": self.alignment is not None,
            "factors": self.factors,
            "no partial sums": not self.partial_sums,
            "quantised on the way": self.quantizes,
            "column-major scales": self.column_major_scales,
            f"dropping rows beyond {self.max_rows}": self.max_rows is not None,
            f"scale layout {self.scale_layout}": self.scale_layout is not None,
            "FP8 combine": self.combine_format is not None,
            f"gated by {self.gate}": self.gate is not None,
        }
        sizes = (
            f"up to {self.max_tokens} tokens, hidden {self.hidden}, top-{self.topk} of"
            f" {self.experts}, {FORMATS[self.format].label if self.format else 'BF16'}"
        )
        return ", ".join([sizes, *(name for name, used in options.items() if used)])


class Series(ABC):
    """Holds every rank's inputs, as [rounds, ranks, max_tokens, ...]. Unsent tokens have ids -1."""

    weight_steps: int  # Weights are multiples of its reciprocal, up to 1.

    def __init__(self, comm: Communicator, shape: Shape, tokens: list[list[int]]) -> None:
        """`tokens` is by round and rank."""
        self.comm = comm
        self.shape = shape
        self.tokens = [counts[comm.rank] for counts in tokens]
        size, device = (len(tokens), comm.ranks, shape.max_tokens), comm.device
        self.x = torch.empty(*size, shape.hidden, dtype=torch.bfloat16, device=device)
        self.ids = torch.empty(*size, shape.topk, dtype=torch.int64, device=device)
        self.weights = torch.empty(*size, shape.topk, device=device)
        self.mine = self.arange(shape.experts)[self._experts_of(comm.rank)]
        self.global_scale = global_scale(shape.format, device)
        self._unsent = self.arange(size[2]) >= torch.tensor(tokens, device=device)[:, :, None]

    def draw(self, random: torch.Generator) -> None:
        """Gives every round new values and routing, in place."""
        experts, rounds = self.shape.experts, len(self.tokens)
        self.x.normal_(generator=random)
        self.weights.random_(1, self.weight_steps + 1, generator=random).div_(self.weight_steps)
        # A round keeps to a stretch of the experts, so that some ranks get all rows and some none.
        first, last = self.ids.new_empty(2, rounds, 1, 1, 1).random_(experts, generator=random)
        draws = torch.empty_like(self.ids).random_(1 << 30, generator=random)
        self.ids.copy_((draws % (last + 1) + first) % experts)
        self.ids.masked_fill_((draws < 1 << 27) | self._unsent[..., None], -1)

    @abstractmethod
    def run(self, index: int) -> None:
        """Makes a round, and keeps what its calls return. Rounds come in ascending order."""

    @abstractmethod
    def collect(self) -> Results:
        """Joins what has been kept, and forgets it. It is empty if no call has returned."""

    @abstractmethod
    def compare(self, results: Results, verifier: Verifier) -> None:
        """With the reference for the inputs that were last drawn."""

    def own(self, tensor: Tensor, index: int) -> Tensor:
        """This rank's part of a round's input."""
        return tensor[index, self.comm.rank, : self.tokens[index]]

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.comm.device)

    def _experts_of(self, rank: int) -> slice:
        owners = [e * self.comm.ranks // self.shape.experts for e in range(self.shape.experts)]
        return slice(owners.index(rank), owners.index(rank) + owners.count(rank))

    def payload(self) -> tuple[Tensor, Tensor | None]:
        """The rows as they travel, and their scales. Bytes come as int8, which experts can take."""
        if self.shape.format is None:
            return self.x, None
        rows, scales = quantize(self.x.flatten(0, 2), self.shape.format)
        return bits(rows).unflatten(0, self.x.shape[:3]), scales.unflatten(0, self.x.shape[:3])
