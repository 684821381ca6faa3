"""Each low-latency call's own work: check the inputs, allocate the results, and launch."""

import itertools
from typing import Any

import torch
from torch import Tensor

from shuttle_ep import _native
from shuttle_ep._call import ALIGNMENT, Call
from shuttle_ep._checks import (
    ANY,
    ID_TYPES,
    SUM_TYPES,
    WEIGHT_TYPES,
    check_handle,
    check_number,
)
from shuttle_ep._error import BadArgumentError, Error
from shuttle_ep._group import local_experts
from shuttle_ep._hooks import Hook, Receive, discard_dropped
from shuttle_ep._network import NetworkOptions, Topology
from shuttle_ep._results import LowLatencyCombined, LowLatencyDispatched, LowLatencyHandle

_QUANTIZATIONS = (None, "plain", "power_of_two", "ue8m0")  # In the order of the C++ API's.
_MOST_PLANS = 1024
_GROUP = 128  # Channels that share a scale.


def staging_bytes(
    ranks: int,
    max_tokens: int,
    hidden: int,
    topk: int = _native.MAX_TOPK,
    dtype: torch.dtype = torch.bfloat16,
    *,
    ranks_per_node: int | None = None,
    topology: Topology | None = None,
    eager: bool | None = None,
    masks: bool = False,
    num_experts: int | None = None,
) -> int:
    """The `staging_bytes` for low-latency calls up to this shape, with or without FP8.

    Rails and eager delivery take more. The keywords are the communicator's, and come from the same
    variables if they are not given. Rails count on nodes of 8 unless they are given a size.
    Masks take up to `ranks` times as much, or less if `num_experts` gives a rank fewer than `topk`.
    """
    try:
        if dtype not in SUM_TYPES:
            raise BadArgumentError(f"dtype is {dtype}; pass bfloat16, float16 or float32")
        return _native.staging_bytes(
            check_number("the number of ranks", ranks, 1, _native.MAX_RANKS),
            _checked_max_tokens(max_tokens),
            check_number("the hidden size", hidden, 1, _native.MAX_LOW_LATENCY_HIDDEN),
            check_number("top-k", topk, 1, _native.MAX_TOPK),
            dtype == torch.float32,
            NetworkOptions(ranks_per_node, topology, eager=eager).checked(),
            bool(masks),
            _native.MAX_EXPERTS if num_experts is None else _checked_experts(num_experts),
        )
    except BadArgumentError as error:
        raise Error(f"shuttle: staging size: {error}", "invalid_argument", -1) from None


def dispatch(
    call: Call,
    x: Tensor,
    ids: Tensor,
    experts: int,
    max_tokens: int,
    fp8: str | None,
    hook: Receive | None,
    total_counts: Tensor | None = None,
    waits: Tensor | None = None,
) -> LowLatencyDispatched:
    x = call.take("x", x, (ANY, ANY), SUM_TYPES)
    tokens, hidden = x.shape
    ids = call.take("the tensor of expert ids", ids, (tokens, ANY), ID_TYPES)
    # Only values that have been checked, or that are as good as those, may serve as a key.
    if type(experts) is not int or type(max_tokens) is not int:
        experts, max_tokens = _checked_experts(experts), _checked_max_tokens(max_tokens)
    if fp8 not in _QUANTIZATIONS:
        raise BadArgumentError(f"fp8 is {fp8!r}; pass 'plain', 'power_of_two', 'ue8m0' or None")
    request = (tokens, hidden, ids.shape[1], experts, max_tokens, fp8, x.dtype)
    plan = call.plans.get(request)
    if plan is None:
        plan = _plan(call, *request)
        if len(call.plans) >= _MOST_PLANS:
            call.plans.clear()
        call.plans[request] = plan
    shape, rows, quantization, x_layout, scales_layout, *small_layouts = plan
    if total_counts is not None:
        call.in_place("the receive statistics", total_counts, rows[:1], (torch.int32,))
    _prepare(call, hook, waits)

    x_out = call.strided(*x_layout)
    scales = None if scales_layout is None else call.strided(*scales_layout)
    counts, sources, runs, memory = itertools.starmap(call.strided, small_layouts)
    outputs = (x_out, scales, counts, sources, runs, total_counts, waits)
    ticket = call.native.low_latency_dispatch(
        (memory, shape), x, ids, quantization, *outputs, call.launch, hook is not None
    )
    handle = LowLatencyHandle(memory, shape, rows)
    done = call.done(memory, x, ids, *outputs)
    receive = Hook(hook, ticket, call, memory, *outputs) if hook else None
    return LowLatencyDispatched(x_out, scales, counts, sources, runs, handle, done, receive)


def _plan(
    call: Call,
    tokens: int,
    hidden: int,
    topk: int,
    experts: int,
    max_tokens: int,
    fp8: str | None,
    dtype: torch.dtype,
) -> tuple[Any, ...]:
    """What follows from a dispatch's shape. It ends with each output's sizes, strides and type."""
    shape = (tokens, _checked_max_tokens(max_tokens), _checked_experts(experts), topk)
    words = call.native.low_latency_handle_bytes(*shape) // 4
    local = len(local_experts(call.rank, call.ranks, experts))
    ranks, rows = call.ranks, call.ranks * max_tokens
    scales = None
    if fp8 is not None:
        dtype, packed = torch.float8_e4m3fn, fp8 == "ue8m0"
        columns = -(-hidden // (4 * _GROUP if packed else _GROUP))
        kind = torch.int32 if packed else torch.float32
        scales = (local, rows, columns), (rows * columns, 1, rows), kind
    return (
        shape,
        (local, rows),
        _QUANTIZATIONS.index(fp8),
        ((local, rows, hidden), (rows * hidden, hidden, 1), dtype),
        scales,
        ((local,), (1,), torch.int32),
        ((local, rows), (rows, 1), torch.int32),
        ((local, ranks), (ranks, 1), torch.int64),
        ((words,), (1,), torch.int32),
    )


def combine(
    call: Call,
    x: Tensor,
    handle: LowLatencyHandle,
    weights: Tensor,
    ids: Tensor | None,
    out: Tensor | None,
    logfmt: bool,
    hook: Receive | None,
    waits: Tensor | None = None,
    marks_losses: bool = False,
) -> LowLatencyCombined:
    check_handle(handle, LowLatencyHandle, call.device)
    x = _expert_rows(call, x, handle._rows)
    tokens, _, _, topk = handle._shape
    hidden = x.shape[2]
    # A receive that comes later must see what the caller writes meanwhile, so it gets no copy.
    take = Call.in_place if hook else Call.take
    weights = take(call, "the tensor of weights", weights, (tokens, topk), WEIGHT_TYPES)
    if ids is not None:
        ids = take(call, "the tensor of expert ids", ids, (tokens, topk), ID_TYPES)
    _prepare(call, hook, waits)
    if out is None:
        out = call.matrix(x.dtype, tokens, hidden)
    else:
        call.in_place("out", out, (tokens, hidden), (x.dtype,))

    memory = handle._memory
    members = (memory, handle._shape)
    incomplete = call.vector(torch.bool, tokens) if marks_losses else None
    later = (weights, ids, out, waits, incomplete)
    ticket = call.native.low_latency_combine(
        members, x, bool(logfmt), *later, call.launch, hook is not None
    )
    receive = Hook(hook, ticket, call, memory, *later) if hook else None
    return LowLatencyCombined(out, call.done(memory, x, *later), receive, incomplete)


def _checked_experts(experts: Any) -> int:
    return check_number("the number of experts", experts, 1, _native.MAX_EXPERTS)


def _checked_max_tokens(max_tokens: Any) -> int:
    return check_number("max_tokens", max_tokens, 1, _native.MAX_LOW_LATENCY_TOKENS)


def _prepare(call: Call, hook: Receive | None, waits: Tensor | None) -> None:
    if hook and type(call) is not Call:
        raise BadArgumentError(
            "a call with a hook runs in the order of the current stream; pass no event with it,"
            " and do not make it asynchronous"
        )
    if call.dropped:
        discard_dropped(call)
    if waits is not None:
        call.in_place("the wait statistics", waits, (call.ranks,), (torch.int64,))


def _expert_rows(call: Call, x: Tensor, rows: tuple[int, int]) -> Tensor:
    """Combine's input, as evenly spaced and aligned rows. It copies only if it must."""
    shape = (*rows, ANY)
    if call.ready(x, shape, SUM_TYPES):
        return x
    checked = call.readable("x", x, shape, SUM_TYPES)
    experts, step, channel = checked.stride()
    if (
        channel == 1
        and step > 0
        and experts == rows[1] * step
        and (checked.data_ptr() | step * checked.itemsize) % ALIGNMENT == 0
    ):
        return checked
    return call.copy(checked)
