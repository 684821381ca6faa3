"""The work of `ElasticBuffer`'s calls: Shuttle's operations, and small passes around them.

The passes run on the current stream. That is in order with the operation, since a call here either
is waited for by the caller's stream, or has made the communication stream the current one.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deep_ep.buffers._base import Payload
from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._plan import Plan, Shape
from shuttle_ep import Dispatched, _native, _operations
from shuttle_ep._call import Call
from shuttle_ep._checks import ANY, ID_TYPES, check_number, check_tensor
from shuttle_ep._error import BadArgumentError
from shuttle_ep._group import local_experts
from shuttle_ep._numbers import round_up
from shuttle_ep._operations import Routing

Received = tuple[Payload, Tensor | None, Tensor | None, EPHandle, torch.cuda.Event | None]

NARROW = 8  # Columns that make a legal row in every type.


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
    handle = EPHandle._of(_plan_of(call, got, shape, kept), sms)
    if not copy_ids:
        handle.topk_idx = ids
    payload = _payload(call, got, cargo)
    done = handle._ready = call.done(ids, statistics)
    return payload, got.expert_ids, got.weights, handle, done


def dispatch_again(call: Call, cargo: Cargo, handle: EPHandle, shape: Shape) -> Received:
    plan, ids = handle._plan, _ids_of(handle)
    if plan is not None and cargo.expand == plan.expanded:
        got = _operations.dispatch_again(
            call, cargo.x, cargo.scales, plan.routes, ids, cargo.weights
        )
    else:  # Routes are for one order of rows, so the other needs a plan of its own.
        got = _send(call, cargo, ids, shape, _rows_of(handle, cargo.expand))
    payload = _payload(call, got, cargo)
    return payload, got.expert_ids, got.weights, handle, call.done()


def plan_for_combine(call: Call, handle: EPHandle, shape: Shape) -> Plan:
    """The handle's plan. For one that the caller constructed, a dispatch of stand-ins makes it."""
    plan, ids = handle._plan, _ids_of(handle)
    if plan is not None:
        return plan if ids is plan.ids else replace(plan, ids=ids)
    tokens = len(check_tensor("the handle's topk_idx", ids, call.device, (ANY, ANY), ID_TYPES))
    expand = bool(handle.do_expand)
    cargo = Cargo(call.matrix(torch.bfloat16, tokens, NARROW), None, None, expand, False)
    return _plan_of(call, _send(call, cargo, ids, shape, _rows_of(handle, expand)), shape, ids)


def barrier(call: Call) -> None:
    """An empty dispatch, which ends on no rank before every rank has begun it."""
    ids, x = call.matrix(torch.int64, 0, 1), call.matrix(torch.bfloat16, 0, NARROW)
    _operations.dispatch(call, x, None, None, Routing(call.ranks, ids, max_rows=0))


def _ids_of(handle: EPHandle) -> Tensor:
    ids: Tensor = handle._assigned("topk_idx")
    return handle._plan.ids if ids is None and handle._plan is not None else ids


def _rows_of(handle: EPHandle, expand: bool) -> int:
    plan = handle._plan
    if plan is None:
        return handle.num_expanded_tokens if expand else handle.num_recv_tokens
    handle._wait()
    return plan.expanded_rows() if expand else plan.received_tokens()


def _plan_of(call: Call, got: Dispatched, shape: Shape, ids: Tensor) -> Plan:
    local_slots = None
    if got.expert_ids is not None:
        local_slots = call.matrix(torch.bool, *got.expert_ids.shape)
        torch.ge(got.expert_ids, 0, out=local_slots)
    return Plan(got.handle, shape, ids, local_slots)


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
