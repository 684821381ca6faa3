"""Seeded SwiGLU experts. Any rank can build any other's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

_FIRST_SEED = 1 << 31  # Far from the small seeds of the batches.


@dataclass(frozen=True)
class ExpertWeights:
    hidden: int
    intermediate: int
    device: torch.device

    def of(self, expert: int) -> tuple[Tensor, Tensor]:
        """The gate and up projections as one matrix, and the down projection; each [out, in]."""
        random = torch.Generator(self.device).manual_seed(_FIRST_SEED + expert)

        def projection(outputs: int, inputs: int) -> Tensor:
            matrix = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=self.device)
            return matrix.normal_(std=inputs**-0.5, generator=random)

        gate_up = projection(2 * self.intermediate, self.hidden)
        return gate_up, projection(self.hidden, self.intermediate)


class GroupedExperts(nn.Module):
    """One rank's, with a grouped GEMM on either side of the activation."""

    def __init__(self, weights: ExpertWeights, ids: range) -> None:
        super().__init__()
        matrices = [weights.of(expert) for expert in ids]
        self.gate_up = nn.Parameter(torch.stack([gate_up for gate_up, _ in matrices]))
        self.down = nn.Parameter(torch.stack([down for _, down in matrices]))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        offsets = torch.cumsum(counts, 0, dtype=torch.int32)
        activations = swiglu(torch._grouped_mm(rows, self.gate_up.transpose(1, 2), offsets))
        return torch._grouped_mm(activations, self.down.transpose(1, 2), offsets)


def swiglu(projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=1)
    return nn.functional.silu(gate) * up
