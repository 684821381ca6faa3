"""What a layer must give one rank, in FP32 and with no code of the library's."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shuttle_ep.cli.bench.layer.experts import ExpertWeights, swiglu
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.workload import Batch

_TOLERANCE = 2**-4  # Of a token's or a matrix's norm. The layer rounds to BF16 after each step.


class Outputs(NamedTuple):
    x: Tensor
    x_gradient: Tensor | None = None
    weight_gradient: Tensor | None = None  # Of the router's weights.
    expert_gradients: Sequence[Tensor] = ()  # Each is [local experts, out, in].


class LayerReference:
    def __init__(self, rank: int, batch: Batch, experts: ExpertWeights, gradient: Tensor) -> None:
        """`gradient` is that of the layer's output."""
        self._rank = rank
        x, weights = batch.x.detach().float(), batch.weights.detach()
        output, x_gradient, weight_gradient = map(torch.zeros_like, (x, x, weights))
        for expert in batch.ids.unique().tolist():
            tokens, slots = (batch.ids == expert).nonzero(as_tuple=True)
            gate_up, down = (matrix.float() for matrix in experts.of(expert))
            rows, factors = x[tokens].requires_grad_(), weights[tokens, slots].requires_grad_()
            with torch.enable_grad():
                terms = _terms(rows, factors, gate_up, down)
            gradients = torch.autograd.grad(terms, (rows, factors), gradient[tokens].float())
            output.index_add_(0, tokens, terms.detach())
            x_gradient.index_add_(0, tokens, gradients[0])
            weight_gradient[tokens, slots] = gradients[1]
        self._wanted = (output, x_gradient, weight_gradient)

    def check(self, got: Outputs) -> None:
        """Compares every token."""
        names = ("output", "gradient of x", "gradient of the weights")
        for name, found, wanted in zip(names, got[:3], self._wanted, strict=True):
            if found is None:
                continue
            norms = wanted.norm(dim=1)
            # A sum whose terms cancel keeps their rounding errors.
            errors = (found - wanted).norm(dim=1) / norms.maximum(norms.mean())
            wrong = (~(errors <= _TOLERANCE)).nonzero()  # NaN is wrong too.
            if len(wrong) > 0:
                token = int(wrong[0])
                raise WrongResultError(
                    f"rank {self._rank}: the layer's {name} for token {token} is off by"
                    f" {float(errors[token]):.0%} of its norm"
                )


class ExpertReference:
    """The gradients of some of a rank's experts, from the tokens of all ranks."""

    def __init__(
        self,
        rank: int,
        local: range,
        chosen: Sequence[int],
        experts: ExpertWeights,
        sources: Iterable[tuple[Batch, Tensor]],
    ) -> None:
        """`sources` gives each rank's batch, and the gradient of its output."""
        self._rank, self._local = rank, local
        self._wanted: dict[int, list[Tensor]] = {}
        for batch, gradient in sources:
            for expert in chosen:
                tokens, slots = (batch.ids == expert).nonzero(as_tuple=True)
                if len(tokens) == 0:
                    continue
                rows, factors = batch.x.detach()[tokens], batch.weights.detach()[tokens, slots]
                matrices = [matrix.float().requires_grad_() for matrix in experts.of(expert)]
                with torch.enable_grad():
                    terms = _terms(rows.float(), factors, *matrices)
                parts = torch.autograd.grad(terms, matrices, gradient[tokens].float())
                sums = self._wanted.setdefault(expert, [*map(torch.zeros_like, parts)])
                for total, part in zip(sums, parts, strict=True):
                    total.add_(part)

    def check(self, got: Outputs) -> None:
        for expert, matrices in self._wanted.items() if got.expert_gradients else ():
            for found, wanted in zip(got.expert_gradients, matrices, strict=True):
                error = float((found[self._local.index(expert)] - wanted).norm() / wanted.norm())
                if not error <= _TOLERANCE:  # NaN is wrong too.
                    raise WrongResultError(
                        f"rank {self._rank}: the layer's gradient for expert {expert} is off by"
                        f" {error:.0%} of its norm"
                    )


def _terms(rows: Tensor, factors: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return swiglu(rows @ gate_up.t()) @ down.t() * factors[:, None]
