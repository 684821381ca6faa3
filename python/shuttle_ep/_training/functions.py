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

from shuttle_ep._error import BadArgumentError
from shuttle_ep._formats import Format, Fp8, named_format
from shuttle_ep._native import DISPATCH, Launch
from shuttle_ep._results import Combined, Dispatched, Handle
from shuttle_ep._torch import SUM_TYPES, is_traced
from shuttle_ep._training import operators
from shuttle_ep._training.gradients import EagerDispatch
from shuttle_ep._training.op_meta import FORMAT_CHOICES, NONE, OVERFLOW_CHOICES, OpMeta, Overflow

if TYPE_CHECKING:
    from shuttle_ep._communicator import Communicator


BAD = -2  # For a number that no operator can be given.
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
    overflow: Overflow = "error",
    format: Format | None = None,
    fp8: Fp8 | None = None,
    column_major_scales: bool = False,
    wait: bool = True,
    sms: int | None = None,
) -> Dispatched:
    """`Communicator.dispatch` as an operator, also if no input requires gradients.

    Spare rows are zeros. With `max_rows` the host never waits, and `torch.compile` needs no graph
    break.
    """
    try:
        format = named_format(format, fp8)
    except BadArgumentError as error:
        raise comm._engine.refusal(DISPATCH, error) from None
    backward = is_recording(x, weights)
    experts, step = number(num_experts, 1), number(alignment, 1)
    most_rows, most_sms = number(max_rows, 0), number(sms, 1)
    on_overflow, quantization = _choice(overflow, OVERFLOW_CHOICES), _format_index(comm, format)
    if (
        not _are_matrices(comm, x, expert_ids, x if weights is None else weights)
        or min(experts, step) < 1
        or BAD in (most_rows, most_sms, on_overflow, quantization)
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
            overflow=overflow,
            format=format,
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
        wait=_waits(wait),
        format=quantization,
        column_major_scales=1 if column_major_scales else 0,
        overflow=on_overflow,
    )
    if max_rows is None and torch.compiler.is_compiling():
        got: Dispatched = torch.compiler.disable(_dispatch)(comm, x, expert_ids, weights, meta)
        return got
    return _dispatch(comm, x, expert_ids, weights, meta)


def _dispatch(
    comm: "Communicator", x: Tensor, ids: Tensor, weights: Tensor | None, meta: OpMeta
) -> Dispatched:
    if is_traced(x):
        return _dispatch_by_operator(comm, x, ids, weights, meta)
    if not meta.backward:
        return operators.native_dispatch(x, ids, weights, meta)
    got: Dispatched
    *outputs, got = EagerDispatch.apply(x, ids, weights, meta)  # type: ignore[no-untyped-call]
    got.x, got.placeholder, _, got.weights = outputs
    return got


def _dispatch_by_operator(
    comm: "Communicator", x: Tensor, ids: Tensor, weights: Tensor | None, meta: OpMeta
) -> Dispatched:
    results = once(operators.dispatch, x, ids, weights, list(meta))
    row_weights, counts, host_counts, overflowed, memory, targets, sources = results[3:]
    handle = Handle(
        memory,
        meta.tokens,
        sources.shape[0],
        meta.experts,
        meta.topk,
        meta.alignment,
        targets if meta.alignment else None,
        meta.max_rows != NONE,
        max(meta.alignment - 1, 0),
        source_tokens=sources,
        counts=counts,
        host_counts=host_counts.tolist() if meta.max_rows == NONE else None,
        overflowed=overflowed if meta.overflow else None,
    )
    local_ids = None if meta.alignment else targets
    row_weights = None if weights is None else row_weights
    return _dispatched(comm, meta, results, local_ids, row_weights, handle)


def dispatch_again(
    comm: "Communicator",
    x: Tensor,
    handle: Handle,
    format: Format | None,
    column_major_scales: bool,
    wait: bool,
    sms: int | None,
) -> Dispatched:
    """`Communicator.dispatch` by a handle, with a gradient for `x`."""
    quantization = _format_index(comm, format)
    if not (_are_matrices(comm, x) and _can_flatten(comm, handle, sms) and quantization != BAD):
        comm._engine.dispatch_again(x, None, handle, Launch(sms=sms), format=format)
        raise AssertionError("the native call has raised")
    _expect_gradients(comm, x)
    options = {"format": quantization, "column_major_scales": 1 if column_major_scales else 0}
    routes, meta = _flatten(comm, handle, sms, True, wait=_waits(wait), **options)
    results = once(operators.dispatch_again, x, None, routes, list(meta))
    return _dispatched(comm, meta, results, None, None, handle)


def _dispatched(
    comm: "Communicator",
    meta: OpMeta,
    results: Sequence[Tensor],
    ids: Tensor | None,
    weights: Tensor | None,
    handle: Handle,
) -> Dispatched:
    """From the results of either dispatch operator."""
    scales = results[2] if meta.format else None
    placeholder = results[1] if meta.format and meta.backward else None
    done, format = _done(comm, meta), FORMAT_CHOICES[meta.format]
    return Dispatched(results[0], scales, ids, weights, handle, done, placeholder, format)


def combine(
    comm: "Communicator",
    x: Tensor,
    handle: Handle,
    *,
    factors: Tensor | None = None,
    partial_sums: bool = True,
    wait: bool = True,
    sms: int | None = None,
) -> Combined:
    """`Communicator.combine` as an operator, with gradients for `x` and `factors`."""
    return combine_all(comm, x, handle, factors, None, (), partial_sums, wait, sms)


def combine_all(
    comm: "Communicator",
    x: Tensor,
    handle: Handle,
    factors: Tensor | None,
    weights: Tensor | None,
    biases: Sequence[Tensor | None],
    partial_sums: bool,
    wait: bool,
    sms: int | None,
) -> Combined:
    """A combine with gradients for all of its inputs."""
    given = [bias for bias in biases if bias is not None]
    if not (
        _can_flatten(comm, handle, sms)
        and _are_matrices(comm, x, *given)
        and (factors is None or has_dims(comm, factors, 1))
        and (weights is None or has_dims(comm, weights, 1 if handle._alignment else 2))
    ):
        comm._engine.combine(x, handle, weights, given, Launch(sms=sms), factors=factors)
        raise AssertionError("the native call has raised")
    backward = is_recording(x, factors, weights, *given)
    options = {"partial_sums": 1 if partial_sums else 0, "wait": _waits(wait)}
    routes, meta = _flatten(comm, handle, sms, backward, **options)
    sums, slots = once(operators.combine, x, factors, weights, given, routes, list(meta))
    return Combined(sums, None if weights is None else slots, _done(comm, meta))


def _waits(wait: bool) -> int:
    """The compiler could move a use of the results above the wait, or reuse an input's memory."""
    return 1 if wait or torch.compiler.is_compiling() else 0


def _done(comm: "Communicator", meta: OpMeta) -> torch.cuda.Event | None:
    """An operator cannot return the call's event, but the call is still its stream's last work."""
    if meta.wait or comm._engine.stream is None:
        return None
    done: torch.cuda.Event = comm._engine.stream.record_event()
    return done


def has_dims(comm: "Communicator", tensor: Any, dims: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.device == comm.device and tensor.dim() == dims


def _are_matrices(comm: "Communicator", *tensors: Any) -> bool:
    return all(has_dims(comm, tensor, 2) for tensor in tensors)


def _expect_gradients(comm: "Communicator", x: Tensor) -> None:
    if x.dtype not in SUM_TYPES:
        raise comm._engine.refusal(
            DISPATCH,
            f"an input requires gradients, and a dispatch of {x.dtype} has no backward pass; pass"
            " bfloat16, float16 or float32, detach the inputs, or use torch.no_grad()",
        )


def _can_flatten(comm: "Communicator", handle: Any, sms: Any) -> bool:
    usable = isinstance(handle, Handle) and has_dims(comm, handle._memory, 1)
    return usable and number(sms, 1) != BAD


def _flatten(
    comm: "Communicator", handle: Handle, sms: int | None, backward: bool, **options: int
) -> tuple[list[Tensor], OpMeta]:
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
        number(sms, 1),
        int(backward),
        **options,
    )
    token_rows = handle.source_tokens if handle._token_rows is None else handle._token_rows
    return [handle._memory, token_rows, handle.source_tokens], meta


def once(function: Callable[..., Any], *arguments: Any) -> Any:
    """Has a compiled graph save the call's results, even inside a checkpoint.

    The compiler keeps these calls in order, and cannot do so for one that it repeats.
    """
    if not torch.compiler.is_compiling():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=_saving_everything)


def _saving_everything() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


def _format_index(comm: "Communicator", format: Any) -> int:
    if isinstance(format, str) and format == "nvfp4":
        raise comm._engine.refusal(
            DISPATCH,
            "NVFP4 rows have no backward pass, since only E4M3 rows get a placeholder for their"
            " gradient; pass 'mxfp8', or use Communicator.dispatch with detached inputs",
        )
    return _choice(format, FORMAT_CHOICES)


def _choice(value: Any, choices: Sequence[str | None]) -> int:
    if value is None:  # As in the native call, it stands for the default.
        return 0
    known = isinstance(value, str) and value in choices
    return choices.index(value) if known else BAD


def number(value: Any, least: int) -> int:
    try:
        given = NONE if value is None else operator.index(value)
    except TypeError:
        return BAD
    return given if value is None or least <= given <= _MAX_NUMBER else BAD
