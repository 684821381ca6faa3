"""`ElasticBuffer`'s dispatches: Shuttle's, and the small copies that DeepEP's handle needs.

The copies run on the current stream. That is in order with the dispatch, since a call here either
is waited for by the caller's stream, or has made the communication stream the current one.
"""

import torch
from torch import Tensor

from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._plan import Plan, Ranks
from shuttle_ep import Dispatched
from shuttle_ep._interop import (
    ANY,
    ID_TYPES,
    MAX_ALIGNMENT,
    MAX_EXPERTS,
    MAX_TOKENS,
    BadArgumentError,
    Engine,
    OpenCall,
    checked_number,
    worst_case_rows,
)

NARROW = 8  # Columns that make a legal row in every type.

# A dispatch's data, scales and weights, and whether the scales are to arrive column-major.
Inputs = tuple[Tensor, Tensor | None, Tensor | None, bool]


def dispatch(
    engine: Engine,
    call: OpenCall,
    ranks: Ranks,
    inputs: Inputs,
    ids: Tensor,
    shape: tuple[int, int, int],
    expand: bool,
    *,
    host_waits: bool = False,
    rows: int | None = None,
    statistics: Tensor | None = None,
    copy_ids: bool = False,
) -> tuple[Dispatched, Plan]:
    """Unless the host waits, the output has `rows`, or else those of the worst case."""
    checked_ids = call.take("topk_idx", ids, (ANY, ANY), ID_TYPES)
    tokens, topk = checked_ids.shape
    experts = checked_number("num_experts", shape[0], 1, MAX_EXPERTS)
    alignment = checked_number("expert_alignment", shape[1], 1, MAX_ALIGNMENT)
    max_tokens = checked_number("num_max_tokens_per_rank", shape[2], 0, MAX_TOKENS)
    if rows is None and tokens > max_tokens:
        raise BadArgumentError(
            f"there are {tokens} tokens but num_max_tokens_per_rank is {max_tokens};"
            " raise it, in this call or in the constructor"
        )
    if rows is None and not host_waits:
        rows = worst_case_rows(ranks.size, max_tokens, experts, topk, expand, alignment)

    x, scales, weights, column_major = inputs
    got = engine.dispatch(
        x,
        scales,
        checked_ids,
        weights,
        experts,
        call,
        expert_major=expand,
        alignment=alignment if expand else 1,
        max_rows=rows,
        column_major_scales=column_major,
        total_counts=statistics,
        source_ends=True,
    )
    if copy_ids:
        ids = call.empty((tokens, topk), ids.dtype).copy_(checked_ids)
    local_slots = None
    if got.expert_ids is not None:
        local_slots = call.empty(tuple(got.expert_ids.shape), torch.bool)
        torch.ge(got.expert_ids, 0, out=local_slots)
    return got, Plan(got.handle, ranks, alignment, max_tokens, ids, expand, local_slots)


def dispatch_again(
    engine: Engine, call: OpenCall, ranks: Ranks, inputs: Inputs, handle: EPHandle, expand: bool
) -> tuple[Dispatched, Plan]:
    plan, ids = handle._plan, vars(handle).get("topk_idx")
    if plan is None:
        rows = handle.num_expanded_tokens if expand else handle.num_recv_tokens
        return dispatch(
            engine, call, ranks, inputs, handle.topk_idx, handle._shape(), expand, rows=rows
        )
    ids = plan.ids if ids is None else ids
    if expand == plan.expanded:
        x, scales, weights, column_major = inputs
        got = engine.dispatch_again(
            x, scales, plan.routes, call, ids=ids, weights=weights, column_major_scales=column_major
        )
        return got, plan
    # Routes are for one order of rows, so the other needs a plan of its own.
    handle._wait()
    rows = plan.expanded_rows() if expand else plan.received_tokens()
    return dispatch(engine, call, ranks, inputs, ids, handle._shape(), expand, rows=rows)


def plan_of_constructed(engine: Engine, call: OpenCall, ranks: Ranks, handle: EPHandle) -> Plan:
    """A handle that the caller constructed has none, so a dispatch of stand-ins makes it."""
    tokens = len(call.take("the handle's topk_idx", handle.topk_idx, (ANY, ANY), ID_TYPES))
    inputs = call.empty((tokens, NARROW), torch.bfloat16), None, None, False
    return dispatch_again(engine, call, ranks, inputs, handle, bool(handle.do_expand))[1]


def barrier(engine: Engine, call: OpenCall) -> None:
    """An empty dispatch, which ends on no rank before every rank has begun it."""
    ids, x = call.empty((0, 1), torch.int64), call.empty((0, NARROW), torch.bfloat16)
    engine.dispatch(x, None, ids, None, engine.ranks, call, max_rows=0)
