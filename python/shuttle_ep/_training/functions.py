"""Dispatch and combine with gradients.

`torch.compile` traces this code, which so cannot call C++. It tests only whether an operator can be
given the arguments. If not, it passes them to the native call, which says why and tells the peers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from shuttle_ep._native import DISPATCH, Launch
from shuttle_ep._results import Combined, Dispatched, Handle
from shuttle_ep._torch import SUM_TYPES
from shuttle_ep._training import operators
from shuttle_ep._training.operators import NONE, OpMeta

if TYPE_CHECKING:
    from shuttle_ep._communicator import Communicator


_BAD = -2  # For a number that no operator can be given.
_MAX_NUMBER = 2**31 - 2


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
    experts, step = _number(num_experts, 1), _number(alignment, 1)
    most_rows, most_sms = _number(max_rows, 0), _number(sms, 1)
    if (
        not _are_matrices(comm, x, expert_ids, x if weights is None else weights)
        or min(experts, step) < 1
        or _BAD in (most_rows, most_sms)
        or (step > 1 and not expert_major)
    ):
        comm._engine.dispatch(
            x,
            None,
            expert_ids,
            weights,
            num_experts,
            Launch(sms=sms),
            expert_major=expert_major,
            alignment=alignment,
            max_rows=max_rows,
        )
        raise AssertionError("the native call has raised")
    if backward:
        _expect_gradients(comm, x)
    meta = OpMeta(
        comm._engine.key,
        comm.ranks,
        comm.ranks_per_node,
        x.shape[0],
        experts,
        len(comm.local_experts(experts)),
        expert_ids.shape[1],
        step if expert_major else 0,
        most_rows,
        most_sms,
        int(backward),
    )
    run = _outside_graphs if max_rows is None else _once
    results = run(operators.dispatch, x, expert_ids, weights, list(meta))
    rows, row_weights, counts, host_counts, memory, targets, sources = results
    handle = Handle(
        memory,
        meta.tokens,
        sources.shape[0],
        experts,
        meta.topk,
        meta.alignment,
        targets if expert_major else None,
        max_rows is not None,
        step - 1,
        source_tokens=sources,
        counts=counts,
        host_counts=host_counts.tolist() if max_rows is None else None,
    )
    ids = None if expert_major else targets
    return Dispatched(rows, None, ids, None if weights is None else row_weights, handle, None)


def dispatch_again(comm: "Communicator", x: Tensor, handle: Handle, sms: int | None) -> Dispatched:
    """`Communicator.dispatch` by a handle, with a gradient for `x`."""
    if not (_are_matrices(comm, x) and _can_flatten(comm, handle, sms)):
        comm._engine.dispatch_again(x, None, handle, Launch(sms=sms))
        raise AssertionError("the native call has raised")
    _expect_gradients(comm, x)
    rows, _ = _once(operators.dispatch_again, x, None, *_flatten(comm, handle, sms, backward=True))
    return Dispatched(rows, None, None, None, handle, None)


def combine(
    comm: "Communicator",
    x: Tensor,
    handle: Handle,
    *,
    factors: Tensor | None = None,
    partial_sums: bool = True,
    sms: int | None = None,
) -> Combined:
    """`Communicator.combine` as an operator, with gradients for `x` and `factors`."""
    return combine_all(comm, x, handle, factors, None, (), sms, partial_sums)


def combine_all(
    comm: "Communicator",
    x: Tensor,
    handle: Handle,
    factors: Tensor | None,
    weights: Tensor | None,
    biases: Sequence[Tensor | None],
    sms: int | None,
    partial_sums: bool,
) -> Combined:
    """A combine with gradients for all of its inputs."""
    given = [bias for bias in biases if bias is not None]
    if not (
        _can_flatten(comm, handle, sms)
        and _are_matrices(comm, x, *given)
        and (factors is None or _has_dims(comm, factors, 1))
        and (weights is None or _has_dims(comm, weights, 1 if handle._alignment else 2))
    ):
        comm._engine.combine(x, handle, weights, given, Launch(sms=sms), factors=factors)
        raise AssertionError("the native call has raised")
    backward = is_recording(x, factors, weights, *given)
    routes, numbers = _flatten(comm, handle, sms, backward, partial_sums)
    sums, slots = _once(operators.combine, x, factors, weights, given, routes, numbers)
    return Combined(sums, None if weights is None else slots, None)


def _has_dims(comm: "Communicator", tensor: Any, dims: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.device == comm.device and tensor.dim() == dims


def _are_matrices(comm: "Communicator", *tensors: Any) -> bool:
    return all(_has_dims(comm, tensor, 2) for tensor in tensors)


def _expect_gradients(comm: "Communicator", x: Tensor) -> None:
    if x.dtype not in SUM_TYPES:
        raise comm._engine.refusal(
            DISPATCH,
            f"an input requires gradients, and a dispatch of {x.dtype} has no backward pass; pass"
            " bfloat16, float16 or float32, detach the inputs, or use torch.no_grad()",
        )


def _can_flatten(comm: "Communicator", handle: Any, sms: Any) -> bool:
    usable = isinstance(handle, Handle) and _has_dims(comm, handle._memory, 1)
    return usable and _number(sms, 1) != _BAD


def _flatten(
    comm: "Communicator", handle: Handle, sms: int | None, backward: bool, partial_sums: bool = True
) -> tuple[list[Tensor], list[int]]:
    """A handle as the operators take it."""
    meta = OpMeta(
        comm._engine.key,
        comm.ranks,
        comm.ranks_per_node,
        handle.tokens,
        handle._experts,
        NONE,
        handle._topk,
        handle._alignment,
        handle.rows if handle._has_spare_rows else NONE,
        _number(sms, 1),
        int(backward),
        1 if partial_sums else 0,
    )
    token_rows = handle.source_tokens if handle._token_rows is None else handle._token_rows
    return [handle._memory, token_rows, handle.source_tokens], list(meta)


def _outside_graphs(function: Callable[..., Any], *arguments: Any) -> Any:
    compiling = torch.compiler.is_compiling()
    return (torch.compiler.disable(function) if compiling else function)(*arguments)


def _once(function: Callable[..., Any], *arguments: Any) -> Any:
    """Has a compiled graph save the call's results, even inside a checkpoint.

    The compiler keeps these calls in order, and cannot do so for one that it repeats.
    """
    if not torch.compiler.is_compiling():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=_saving_everything)


def _saving_everything() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


def _number(value: Any, least: int) -> int:
    try:
        number = NONE if value is None else operator.index(value)
    except TypeError:
        return _BAD
    return number if value is None or least <= number <= _MAX_NUMBER else _BAD
