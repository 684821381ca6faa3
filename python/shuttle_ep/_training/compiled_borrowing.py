"""What borrowing.py does, in a form that `torch.compile` can trace.

The compiler repeats no collective call, so it saves the slots, and makes only the stacks again. The
backward pass still takes part in the second fetch, which a rank that is not compiled needs.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from shuttle_ep._training import balance_operators as operators
from shuttle_ep._training.balance import Balance
from shuttle_ep._training.balance_operators import BalanceMeta
from shuttle_ep._training.expert_matrix import ExpertMatrix, with_experts
from shuttle_ep._training.expert_tensors import named_tensors, under_all_names
from shuttle_ep._training.functions import is_recording, once

_Numbers = tuple[tuple[int, ...], ...]  # A `BalanceMeta` for each tensor.


def run_borrowing_compiled(
    module: nn.Module, balance: Balance, source: Tensor | None, arguments: tuple[Any, ...]
) -> Tensor:
    named, meta, memory = named_tensors(module), balance._meta, balance._memory
    forms = [ExpertMatrix.as_stored(tensor) for tensor in named.values()]
    own = [
        with_experts(form.flatten(tensor), balance.first_slot)
        for form, tensor in zip(forms, named.values(), strict=True)
    ]
    numbers = tuple(
        tuple(meta._replace(backward=int(is_recording(tensor)))) for tensor in named.values()
    )
    lent = [matrix[: meta.local_experts] for matrix in own]
    link, *slots = once(_fetch, numbers, memory, source, *lent)
    tensors = {}
    for name, form, *parts in zip(named, forms, own, slots, strict=True):
        tensors[name] = form.restore(checkpoint(_joined, *parts, use_reentrant=False))
    output = functional_call(module, under_all_names(module, tensors), arguments, tie_weights=False)
    kept = [matrix.detach() for matrix in lent]
    output = _FetchAgain.apply(numbers, memory, output, link, *kept)  # type: ignore[no-untyped-call]
    return cast(Tensor, output)


def _trains(meta: tuple[int, ...]) -> bool:
    return bool(BalanceMeta(*meta).backward)


def _joined(own: Tensor, slots: Tensor) -> Tensor:
    return torch.cat([own, slots])


def _fetch(*arguments: Any) -> Any:
    return _Fetch.apply(*arguments)  # type: ignore[no-untyped-call]


def _fetch_each(numbers: _Numbers, memory: Tensor, own: tuple[Tensor, ...]) -> list[Tensor]:
    pairs = zip(own, numbers, strict=True)
    return [operators.fetch_weights(matrix, memory, list(meta)) for matrix, meta in pairs]


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, numbers: _Numbers, memory: Tensor, _rows: Tensor | None, *own: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.numbers = numbers
        ctx.save_for_backward(memory)
        slots = _fetch_each(numbers, memory, own)
        frozen = [one for one, meta in zip(slots, numbers, strict=True) if not _trains(meta)]
        ctx.mark_non_differentiable(*frozen)
        return memory.new_zeros(1, dtype=torch.float32), *slots

    @staticmethod
    def backward(ctx: Any, _link: Tensor, *gradients: Tensor) -> tuple[Any, ...]:
        (memory,) = ctx.saved_tensors
        sums = [
            operators.return_gradients(gradient, None, memory, list(meta))
            if _trains(meta)
            else None
            for gradient, meta in zip(gradients, ctx.numbers, strict=True)
        ]
        return None, None, None, *sums


class _FetchAgain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, numbers: _Numbers, memory: Tensor, output: Tensor, _link: Tensor, *own: Tensor
    ) -> Tensor:
        ctx.numbers = numbers
        ctx.save_for_backward(memory, *own)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        memory, *own = ctx.saved_tensors
        _fetch_each(ctx.numbers, memory, tuple(own))
        return None, None, gradient, None, *[None] * len(own)
