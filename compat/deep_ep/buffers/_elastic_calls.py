"""The work of `ElasticBuffer`'s calls: Shuttle's operations, and small passes around them.

The passes run on the current stream. That is in order with the operation, since a call here either
is waited for by the caller's stream, or has made the communication stream the current one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deep_ep.buffers._base import Payload
from deep_ep.buffers._handle import EPHandle, Shape
from shuttle_ep import Dispatched, _native, _operations
from shuttle_ep._call import Call
from shuttle_ep._checks import ANY, ID_TYPES, check_number, check_tensor
from shuttle_ep._error import BadArgumentError
from shuttle_ep._group import local_experts
from shuttle_ep._numbers import round_up
from shuttle_ep._operations import Routing

Received = tuple[Payload, Tensor | None, Tensor | None, EPHandle, torch.cuda.Event | None]


@dataclass(slots=True)
class Cargo:
    """What a dispatch sends, and in which form it is to arrive."""

    x: Tensor
    scales: Tensor | None
    weights: Tensor | None
    expand: bool
    column_major_scales: bool


def dispatch(
    call: Call,
    cargo: Cargo,
    ids: Tensor,
    shape: Shape,
    statistics: Tensor | None,
    host_waits: bool,
    copy_ids: bool,
    sms: int,
) -> Received:
    tokens, topk = check_tensor("topk_idx", ids, call.device, (ANY, ANY), ID_TYPES).shape
    _check_shape(shape, tokens)
    if statistics is not None:
        local = local_experts(call.rank, call.ranks, shape.experts)
        call.in_place("the statistics", statistics, (len(local),), (torch.int32,))

    max_rows = None if host_waits else shape.most_rows(topk, cargo.expand)
    got = _send(call, cargo, ids, shape, max_rows)

    if statistics is not None:
        statistics.add_(got.handle.counts)
    kept = call.matrix(ids.dtype, tokens, topk).copy_(ids) if copy_ids else ids
    local_slots = None
    if got.expert_ids is not None:
        local_slots = torch.ge(got.expert_ids, 0, out=call.matrix(torch.bool, len(got.x), topk))
    handle = EPHandle(got.handle, shape, kept, local_slots, sms)
    payload = _payload(call, got, cargo)
    done = call.done(ids, statistics)
    handle._ends_with(done)
    return payload, got.expert_ids, got.weights, handle, done


def dispatch_again(call: Call, cargo: Cargo, handle: EPHandle) -> Received:
    ids = handle.topk_idx
    if cargo.expand == handle.do_expand:
        got = _operations.dispatch_again(
            call, cargo.x, cargo.scales, handle._routes, ids, cargo.weights
        )
    else:  # The routes are for one order of rows, so the other needs a plan of its own.
        rows = handle.num_expanded_tokens if cargo.expand else handle.num_recv_tokens
        got = _send(call, cargo, ids, handle._shape, rows)
    payload = _payload(call, got, cargo)
    return payload, got.expert_ids, got.weights, handle, call.done()


def barrier(call: Call) -> None:
    """An empty dispatch, which ends on no rank before every rank has begun it."""
    ids, x = call.matrix(torch.int64, 0, 1), call.matrix(torch.bfloat16, 0, 8)
    _operations.dispatch(call, x, None, None, Routing(call.ranks, ids, max_rows=0))


def _check_shape(shape: Shape, tokens: int) -> None:
    check_number("num_experts", shape.experts, 1, _native.MAX_EXPERTS)
    check_number("expert_alignment", shape.alignment, 1, _native.MAX_ALIGNMENT)
    check_number("num_max_tokens_per_rank", shape.max_tokens, 0, _native.MAX_TOKENS)
    if tokens > shape.max_tokens:
        raise BadArgumentError(
            f"there are {tokens} tokens but num_max_tokens_per_rank is {shape.max_tokens};"
            " raise it, in this call or in the constructor"
        )


def _send(call: Call, cargo: Cargo, ids: Tensor, shape: Shape, max_rows: int | None) -> Dispatched:
    routing = Routing(shape.experts, ids, shape.alignment if cargo.expand else None, max_rows)
    return _operations.dispatch(call, cargo.x, cargo.scales, cargo.weights, routing)


def _payload(call: Call, got: Dispatched, cargo: Cargo) -> Payload:
    scales = got.scales
    if scales is None:
        return got.x
    if cargo.column_major_scales:
        strides = (1, round_up(len(scales), 4))  # Each column starts on 16 bytes, as TMA needs.
        scales = call.strided(tuple(scales.shape), strides, scales.dtype).copy_(scales)
    return got.x, scales
