"""Dispatch and combine with gradients."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from shuttle_ep._checks import ANY, MOST_INT, SUM_TYPES, check_handle, check_number, check_tensor
from shuttle_ep._error import BadArgumentError
from shuttle_ep._results import Combined, Dispatched, Handle
from shuttle_ep._training import operators
from shuttle_ep._training.operators import NONE, Terms

if TYPE_CHECKING:
    from shuttle_ep._communicator import Communicator


def is_recording(*inputs: Any) -> bool:
    """Whether a call with these will have a backward pass."""
    if torch.is_grad_enabled():
        for one in inputs:
            if isinstance(one, Tensor) and one.requires_grad:
                return True
    return False


def dispatch(
    comm: "Communicator",
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None = None,
    *,
    num_experts: int,
    expert_major: bool = False,
    alignment: int = 1,
    max_rows: int | None = None,
    sms: int | None = None,
) -> Dispatched:
    """`Communicator.dispatch` as an operator, also if no input requires gradients.

    Spare rows are zeros. With `max_rows` the host never waits, and `torch.compile` needs no graph
    break.
    """
    backward = is_recording(x, weights)
    try:
        _check_payload(comm, x, backward)
        check_tensor("the tensor of expert ids", expert_ids, comm.device, (ANY, ANY))
        if weights is not None:
            check_tensor("the tensor of weights", weights, comm.device, (ANY, ANY))
        if alignment != 1 and not expert_major:
            raise BadArgumentError(
                "rank-major rows have no alignment; pass expert_major=True with it"
            )
        experts = check_number("the number of experts", num_experts, 1, MOST_INT)
        terms = Terms(
            comm._engine.key,
            comm.ranks,
            comm.ranks_per_node,
            x.shape[0],
            experts,
            len(comm.local_experts(experts)),
            expert_ids.shape[1],
            check_number("the alignment", alignment, 1, MOST_INT) if expert_major else 0,
            _number("max_rows", max_rows, 0),
            _number("the number of SMs", sms, 1),
            int(backward),
        )
    except BadArgumentError as error:
        raise comm._engine.failure("dispatch", error) from None

    run = _outside_graphs if max_rows is None else _once
    results = run(operators.dispatch, x, expert_ids, weights, list(terms))
    rows, row_weights, counts, host_counts, memory, targets, sources = results
    handle = Handle(
        memory,
        terms.tokens,
        sources.shape[0],
        sources,
        host_counts.tolist() if max_rows is None else None,
        experts,
        terms.topk,
        terms.alignment,
        targets if expert_major else None,
        _counts=counts,
        _has_spare_rows=max_rows is not None,
    )
    ids = None if expert_major else targets
    return Dispatched(rows, None, ids, None if weights is None else row_weights, handle, None)


def dispatch_again(comm: "Communicator", x: Tensor, handle: Handle, sms: int | None) -> Dispatched:
    """`Communicator.dispatch` by a handle, with a gradient for `x`."""
    try:
        _check_payload(comm, x, backward=True)
        routes, terms = _flatten(comm, handle, sms, backward=True)
    except BadArgumentError as error:
        raise comm._engine.failure("dispatch", error) from None
    rows, _ = _once(operators.dispatch_again, x, None, routes, terms)
    return Dispatched(rows, None, None, None, handle, None)


def combine(
    comm: "Communicator",
    x: Tensor,
    handle: Handle,
    *,
    factors: Tensor | None = None,
    sms: int | None = None,
) -> Combined:
    """`Communicator.combine` as an operator, with gradients for `x` and `factors`.

    Args:
        factors: float32 [rows], such as the weights of an expert-major dispatch. Each row is
            multiplied and rounded on its way into the heap, so that combine takes one pass.
    """
    return combine_all(comm, x, handle, factors, None, (), sms)


def combine_all(
    comm: "Communicator",
    x: Tensor,
    handle: Handle,
    factors: Tensor | None,
    weights: Tensor | None,
    biases: Sequence[Tensor | None],
    sms: int | None,
) -> Combined:
    """A combine with gradients for all of its inputs."""
    given = [bias for bias in biases if bias is not None]
    try:
        routes, terms = _flatten(comm, handle, sms, is_recording(x, factors, weights, *given))
        check_tensor("x", x, comm.device, (ANY, ANY))
        if factors is not None:
            check_tensor("the tensor of factors", factors, comm.device, (ANY,))
        if weights is not None:
            shape = (ANY,) if handle._alignment else (ANY, ANY)
            check_tensor("the tensor of weights", weights, comm.device, shape)
        for bias in given:
            check_tensor("a bias", bias, comm.device, (ANY, ANY))
    except BadArgumentError as error:
        raise comm._engine.failure("combine", error) from None
    sums, slots = _once(operators.combine, x, factors, weights, given, routes, terms)
    return Combined(sums, None if weights is None else slots, None)


def _check_payload(comm: "Communicator", x: Any, backward: bool) -> None:
    check_tensor("x", x, comm.device, (ANY, ANY))
    if backward and x.dtype not in SUM_TYPES:
        raise BadArgumentError(
            f"an input requires gradients, and a dispatch of {x.dtype} has no backward pass; pass"
            " bfloat16, float16 or float32, detach the inputs, or use torch.no_grad()"
        )


def _flatten(
    comm: "Communicator", handle: Handle, sms: int | None, backward: bool
) -> tuple[list[Tensor], list[int]]:
    """A handle as the operators take it."""
    check_handle(handle, Handle, comm.device)
    terms = Terms(
        comm._engine.key,
        comm.ranks,
        comm.ranks_per_node,
        handle.tokens,
        handle._experts,
        NONE,
        handle._topk,
        handle._alignment,
        handle.rows if handle._has_spare_rows else NONE,
        _number("the number of SMs", sms, 1),
        int(backward),
    )
    token_rows = handle.source_tokens if handle._token_rows is None else handle._token_rows
    return [handle._memory, token_rows, handle.source_tokens], list(terms)


def _outside_graphs(operator: Callable[..., Any], *arguments: Any) -> Any:
    compiling = torch.compiler.is_compiling()
    return (torch.compiler.disable(operator) if compiling else operator)(*arguments)


def _once(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Has a compiled graph save the call's results, even inside a checkpoint.

    The compiler keeps these calls in order, and cannot do so for one that it repeats.
    """
    if not torch.compiler.is_compiling():
        return operator(*arguments)
    return checkpoint(operator, *arguments, use_reentrant=False, context_fn=_saving_everything)


def _saving_everything() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


def _number(name: str, value: Any, least: int) -> int:
    return NONE if value is None else check_number(name, value, least, MOST_INT)
