"""Runs a rank's experts' module on its own weights and on those in its slots, in one call.

Each parameter and buffer becomes a *stack*: a matrix with the rank's own experts, and then its
slots. A stack has memory only while the module's forward or backward pass runs, so all layers use
the same blocks of PyTorch's allocator in turn. The backward pass fetches the weights again.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import checkpoint

from shuttle_ep._error import BadArgumentError
from shuttle_ep._fp8 import Fp8Rows
from shuttle_ep._native import COMBINE, DEFAULT_MIN_ROWS
from shuttle_ep._torch import SUM_TYPES, is_traced
from shuttle_ep._training.balance import Balance, fetch_weights
from shuttle_ep._training.balance_operators import native_fetch, native_return
from shuttle_ep._training.expert_matrix import ExpertMatrix
from shuttle_ep._training.shadowing import shadow, unshadow

if TYPE_CHECKING:
    from shuttle_ep._communicator import Communicator


def check_borrowable(module: nn.Module, local: int) -> None:
    if isinstance(module, nn.ModuleList):
        raise BadArgumentError(
            "a list of modules cannot run another rank's expert; pass one module whose tensors lead"
            " with the experts, or leave replicas out"
        )
    tensors = _named_tensors(module)
    if not tensors:
        raise BadArgumentError(
            "the experts have no parameter or buffer for a replica to copy; register their weights"
        )
    for name, tensor in tensors.items():
        if is_traceable_wrapper_subclass(tensor):
            raise BadArgumentError(
                f"the experts' {name} is a {type(tensor).__name__}, whose experts cannot be copied"
                " as bytes; pass ordinary tensors, or leave replicas out"
            )
        if tensor.shape[:1] != (local,):
            raise BadArgumentError(
                f"the experts' {name} has shape {list(tensor.shape)}, and a replica needs its"
                f" expert's part of every tensor; make it [{local}, ...], or leave replicas out"
            )
        if tensor.requires_grad and tensor.dtype not in SUM_TYPES:
            raise BadArgumentError(
                f"the experts' {name} is {tensor.dtype}, and replicas' gradients of that type"
                " cannot be summed; use bfloat16, float16 or float32, or freeze it"
            )


def break_even_rows(module: nn.Module, row_bytes: int) -> int:
    """So many rows take as long to multiply and to carry both ways as an expert takes to fetch."""
    tensors = _named_tensors(module).values()
    size = sum(math.prod(one.shape[1:]) * one.element_size() for one in tensors)
    return DEFAULT_MIN_ROWS * size // max(size + 2 * DEFAULT_MIN_ROWS * row_bytes, 1)


def run_with_replicas(
    comm: "Communicator",
    module: nn.Module,
    balance: Balance,
    rows: Tensor | Fp8Rows,
    counts: Tensor,
) -> Tensor:
    if is_traced(counts):
        named = _named_tensors(module).items()
        tensors = {name: _traced_stack(comm, balance, tensor) for name, tensor in named}
        return _call(module, tensors, rows, counts)

    loan = _Loan(module, balance)
    recording = torch.is_grad_enabled()
    # Inference tensors count no writes.
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        own = loan.own_matrices()
        source = rows if isinstance(rows, Tensor) else rows.placeholder
        link, *stacks = _Borrow.apply(loan, source, *own)  # type: ignore[no-untyped-call]
        tensors = loan.tensors(stacks)
    given = {name: (tensor, tensor._version) for name, tensor in tensors.items()}
    output = _call(module, tensors, rows, counts)
    for name, (tensor, version) in given.items():
        if tensors[name] is not tensor or tensor._version != version:
            problem = (
                f"the experts wrote to their {name}, which with replicas is a copy; keep what"
                " changes in a forward pass outside the module, or leave replicas out"
            )
            raise comm._engine.refusal(COMBINE, problem)
    if not (recording and isinstance(output, Tensor)):
        return output

    kept = [one.detach() for one in (*own, *stacks)]
    linked: Tensor = _BorrowAgain.apply(loan, output, link, *kept)  # type: ignore[no-untyped-call]
    for stack in stacks:
        if stack.untyped_storage() is not output.untyped_storage():
            stack.untyped_storage().resize_(0)
    return linked


def _call(module: nn.Module, tensors: dict[str, Tensor], *arguments: Any) -> Tensor:
    return cast(Tensor, functional_call(module, tensors, arguments))


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _traced_stack(comm: "Communicator", balance: Balance, tensor: Tensor) -> Tensor:
    """The compiler repeats no collective, so it keeps the slots and makes only the stack again."""
    form = ExpertMatrix.as_stored(tensor)
    own = form.flatten(tensor)
    if own.shape[0] < balance.first_slot:
        own = torch.cat([own, own.new_zeros(balance.first_slot - own.shape[0], own.shape[1])])
    slots = fetch_weights(comm, own[: balance._meta.local_experts], balance)
    if torch.compiler.is_compiling():
        return form.restore(checkpoint(_joined, own, slots, use_reentrant=False))
    return form.restore(_joined(own, slots))


def _joined(own: Tensor, slots: Tensor) -> Tensor:
    return torch.cat([own, slots])


class _Loan:
    """One forward pass's use of the slots, which its backward pass shares."""

    def __init__(self, module: nn.Module, balance: Balance) -> None:
        self._module = module
        self._memory, self._meta = balance._memory, balance._meta
        self._first_slot = balance.first_slot
        named = _named_tensors(module)
        self._forms = {name: ExpertMatrix.as_stored(one) for name, one in named.items()}
        self.trained = [torch.is_grad_enabled() and one.requires_grad for one in named.values()]
        self._leaves: list[Tensor] = []

    def own_matrices(self) -> list[Tensor]:
        named = _named_tensors(self._module)
        return [form.flatten(named[name]) for name, form in self._forms.items()]

    def tensors(self, stacks: Sequence[Tensor]) -> dict[str, Tensor]:
        forms = self._forms.items()
        return {name: form.restore(one) for (name, form), one in zip(forms, stacks, strict=True)}

    def new_stack(self, own: Tensor) -> Tensor:
        return own.new_empty(self._first_slot + self._meta.replicas, own.shape[1])

    def fill(self, stacks: Sequence[Tensor], matrices: Sequence[Tensor]) -> None:
        for stack, own, trained in zip(stacks, matrices, self.trained, strict=True):
            # To autograd the values are those that it saved, so it is not to notice the writes.
            stack = stack.data
            stack[: len(own)] = own
            if len(own) < self._first_slot:
                stack[len(own) : self._first_slot].zero_()
            lent, slots = stack[: self._meta.local_experts], stack[self._first_slot :]
            native_fetch(lent, self._memory, self._meta._replace(backward=int(trained)), slots)

    def sum_gradient(self, gradient: Tensor) -> Tensor:
        kept, slots = gradient[: self._meta.local_experts], gradient[self._first_slot :]
        return native_return(slots, kept, self._memory, self._meta)

    def enter_module(self, stacks: Sequence[Tensor]) -> None:
        """A checkpoint inside the module runs it again in the backward pass, and must find the
        borrowed weights there too.
        """
        pairs = zip(stacks, self.trained, strict=True)
        self._leaves = [stack.detach().requires_grad_(trained) for stack, trained in pairs]
        with torch.enable_grad():
            shadow(self._module, self.tensors(self._leaves))

    def leave_module(self) -> list[Tensor | None]:
        """Gives the gradients that a reentrant checkpoint has found for each stack."""
        unshadow(self._module)
        leaves, self._leaves = self._leaves, []
        return [leaf.grad for leaf in leaves] or [None] * len(self.trained)


class _Borrow(torch.autograd.Function):
    """Makes the stacks, and in the backward pass returns their gradients.

    Its first output links it to `_BorrowAgain`, and it takes the rows as an input. So on every rank
    it runs after the module's backward pass and before the dispatch's, whatever the module uses.
    """

    @staticmethod
    def forward(ctx: Any, loan: _Loan, _rows: Tensor | None, *own: Tensor) -> tuple[Tensor, ...]:
        stacks = [loan.new_stack(one) for one in own]
        loan.fill(stacks, own)
        ctx.loan, ctx.experts = loan, len(own[0])
        ctx.specs = [(one.shape, one.dtype, one.device) for one in stacks]
        ctx.set_materialize_grads(False)
        pairs = zip(stacks, loan.trained, strict=True)
        ctx.mark_non_differentiable(*(stack for stack, trained in pairs if not trained))
        return own[0].new_empty(0, dtype=torch.float32), *stacks

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _link: None, *gradients: Tensor | None) -> tuple[Any, ...]:
        loan: _Loan = ctx.loan
        sums: list[Tensor | None] = []
        for trained, (shape, dtype, device), *parts in zip(
            loan.trained, ctx.specs, gradients, loan.leave_module(), strict=True
        ):
            if not trained:
                sums.append(None)
                continue
            found = [part for part in parts if part is not None]
            first, *others = found or [torch.zeros(shape, dtype=dtype, device=device)]
            sums.append(loan.sum_gradient(sum(others, first))[: ctx.experts])
        return None, None, *sums


class _BorrowAgain(torch.autograd.Function):
    """Passes the module's output on, and in the backward pass fills the stacks again.

    The stacks are saved tensors, so that under a checkpoint it fills those of the second pass.
    """

    @staticmethod
    def forward(ctx: Any, loan: _Loan, output: Tensor, _link: Tensor, *matrices: Tensor) -> Tensor:
        ctx.loan = loan
        ctx.save_for_backward(*matrices)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        own, stacks = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        for stack in stacks:
            if stack.untyped_storage().nbytes() == 0:
                stack.untyped_storage().resize_(stack.nbytes)
        ctx.loan.fill(stacks, own)
        ctx.loan.enter_module(stacks)
        return None, gradient, None, *[None] * len(saved)
