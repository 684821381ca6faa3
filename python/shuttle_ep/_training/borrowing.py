"""Runs a rank's experts' module on its own weights and on those in its slots, in one call.

Each parameter and buffer becomes a *stack*: a matrix with the rank's own experts, and then its
slots. Autograd saves only where in a stack a tensor lay, and the backward pass fetches the weights
again. So all layers use the same blocks of PyTorch's allocator in turn.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shuttle_ep._error import BadArgumentError, invalid_argument
from shuttle_ep._native import COMBINE, FETCH_WEIGHTS
from shuttle_ep._torch import current_saved_tensors_hooks, is_traced
from shuttle_ep._training import balance_operators as operators
from shuttle_ep._training.balance import Balance
from shuttle_ep._training.expert_matrix import ExpertMatrix, with_experts
from shuttle_ep._training.expert_tensors import call_on_copies, named_tensors, under_all_names
from shuttle_ep._training.functions import is_recording
from shuttle_ep._training.shadowing import shadow, unshadow

if TYPE_CHECKING:
    from shuttle_ep._communicator import Communicator


def run_borrowing(
    comm: "Communicator",
    module: nn.Module,
    balance: Balance,
    source: Tensor | None,
    arguments: tuple[Any, ...],
) -> Tensor:
    """`source` is the tensor that takes the rows' gradient."""
    recording = torch.is_grad_enabled()
    # Inference tensors count no writes.
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        named = named_tensors(module)
        loan = _Loan(comm, module, named, balance)
        own = loan.matrices(named)
        link, *stacks = _Borrow.apply(loan, source, *own)  # type: ignore[no-untyped-call]
        tensors = loan.tensors(stacks)
    try:
        with _SavedPlaces(loan, stacks):
            output = call_on_copies(module, tensors, arguments)
    except BadArgumentError as error:
        raise comm._engine.refusal(COMBINE, error) from None
    if recording and isinstance(output, Tensor):
        kept = [matrix.detach() for matrix in own]
        output = _BorrowAgain.apply(loan, output, link, *kept)  # type: ignore[no-untyped-call]
    return cast(Tensor, output)


class _Loan:
    """One forward pass's use of the slots, which its backward pass shares."""

    def __init__(
        self, comm: "Communicator", module: nn.Module, named: dict[str, Tensor], balance: Balance
    ) -> None:
        self.comm, self.module = comm, module
        self._memory, self._meta = balance._memory, balance._meta
        self._first_slot = balance.first_slot
        self._forms = {name: ExpertMatrix.as_stored(one) for name, one in named.items()}
        self.trained = [is_recording(one) for one in named.values()]
        self.stacks: list[Tensor] = []  # Only during the module's backward pass.

    def matrices(self, named: dict[str, Tensor]) -> list[Tensor]:
        return [form.flatten(named[name]) for name, form in self._forms.items()]

    def tensors(self, stacks: Sequence[Tensor]) -> dict[str, Tensor]:
        forms = self._forms.items()
        named = {name: form.restore(one) for (name, form), one in zip(forms, stacks, strict=True)}
        return under_all_names(self.module, named)

    def fetch(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        return [self._stack(*pair) for pair in zip(matrices, self.trained, strict=True)]

    def fetched_again(self) -> list[Tensor]:
        if self.stacks:
            return self.stacks
        problem = (
            "a backward pass needs borrowed weights, and has not come through the layer's output,"
            " which fetches them; add its loss to one that depends on that output, or, if a"
            " reentrant checkpoint's function has captured a weight, pass that as an argument"
        )
        raise self.comm._engine.refusal(FETCH_WEIGHTS, problem)

    def sum_gradient(self, gradient: Tensor) -> Tensor:
        kept, slots = gradient[: self._meta.local_experts], gradient[self._first_slot :]
        if is_traced(gradient):
            sums: Tensor = operators.return_gradients(slots, kept, self._memory, list(self._meta))
            return sums
        return operators.native_return(slots, kept, self._memory, self._meta)

    def _stack(self, own: Tensor, trained: bool) -> Tensor:
        meta = self._meta._replace(backward=int(trained))
        own = with_experts(own, self._first_slot)
        lent = own[: meta.local_experts]
        if is_traced(own):
            return torch.cat([own, operators.fetch_weights(lent, self._memory, list(meta))])
        stack = own.new_empty(self._first_slot + meta.replicas, own.shape[1])
        stack[: self._first_slot] = own
        operators.native_fetch(lent, self._memory, meta, stack[self._first_slot :])
        return stack


class _Place(NamedTuple):
    stack: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _SavedPlaces(torch.autograd.graph.saved_tensors_hooks):
    """Saves a view of a stack as its place there, and any other tensor as autograd would."""

    def __init__(self, loan: _Loan, stacks: Sequence[Tensor]) -> None:
        # The stacks outlive every call of `pack`, so no other storage has one of these ids.
        indices = {id(stack.untyped_storage()): index for index, stack in enumerate(stacks)}
        rank = loan.comm.rank

        def keep(tensor: Tensor) -> tuple[Tensor, int]:
            return tensor.detach(), tensor._version

        def check(kept: tuple[Tensor, int]) -> Tensor:
            if kept[0]._version != kept[1]:  # With hooks, autograd leaves this check out.
                problem = "the experts modified a saved tensor by an inplace operation; copy it"
                raise invalid_argument(rank, "backward", problem)
            return kept[0]

        pack_other, unpack_other = current_saved_tensors_hooks() or (keep, check)

        def pack(tensor: Tensor) -> Any:
            plain = type(tensor) is Tensor and tensor.layout == torch.strided
            if not plain or (index := indices.get(id(tensor.untyped_storage()))) is None:
                return pack_other(tensor)
            offset = int(tensor.storage_offset())
            return _Place(index, tensor.dtype, tensor.shape, tensor.stride(), offset)

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _Place):
                return unpack_other(saved)
            stack = loan.fetched_again()[saved.stack].detach().view(saved.dtype)
            return stack.as_strided(saved.shape, saved.strides, saved.offset)

        super().__init__(pack, unpack)


class _Borrow(torch.autograd.Function):
    """Makes the stacks, and in the backward pass returns their gradients.

    Its first output links it to `_BorrowAgain`, and it takes the rows as an input. So on every rank
    it runs after the module's backward pass and before the dispatch's, whatever the module uses.
    """

    @staticmethod
    def forward(ctx: Any, loan: _Loan, _rows: Tensor | None, *own: Tensor) -> tuple[Tensor, ...]:
        stacks = loan.fetch(own)
        ctx.loan, ctx.experts = loan, len(own[0])
        ctx.set_materialize_grads(False)
        pairs = zip(stacks, loan.trained, strict=True)
        ctx.mark_non_differentiable(*(stack for stack, trained in pairs if not trained))
        return own[0].new_empty(0, dtype=torch.float32), *stacks

    @staticmethod
    def backward(ctx: Any, _link: None, *gradients: Tensor | None) -> tuple[Any, ...]:
        loan: _Loan = ctx.loan
        unshadow(loan.module)
        stacks, loan.stacks = loan.fetched_again(), []
        sums: list[Tensor | None] = []
        for stack, gradient in zip(stacks, gradients, strict=True):
            if not stack.requires_grad:
                sums.append(None)
                continue
            # A reentrant checkpoint in the module leaves its part in the stack's own `grad`.
            found = [part for part in (gradient, stack.grad) if part is not None]
            first, *others = found or [torch.zeros_like(stack)]
            sums.append(loan.sum_gradient(sum(others, first))[: ctx.experts])
        return None, None, *sums


class _BorrowAgain(torch.autograd.Function):
    """Passes the module's output on, and in the backward pass makes the stacks again."""

    @staticmethod
    def forward(ctx: Any, loan: _Loan, output: Tensor, _link: Tensor, *own: Tensor) -> Tensor:
        ctx.loan = loan
        ctx.save_for_backward(*own)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        loan: _Loan = ctx.loan
        if torch.is_grad_enabled():
            problem = "replicas have no second derivatives; leave create_graph or replicas out"
            raise loan.comm._engine.refusal(FETCH_WEIGHTS, problem)
        own = ctx.saved_tensors
        pairs = zip(loan.fetch(own), loan.trained, strict=True)
        loan.stacks = [stack.requires_grad_(trained) for stack, trained in pairs]
        with torch.enable_grad():  # A checkpoint in the module runs it again, on these.
            shadow(loan.module, loan.tensors(loan.stacks))
        return None, gradient, None, *[None] * len(own)
