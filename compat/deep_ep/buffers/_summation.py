"""`ElasticBuffer`'s combine, whose sums are DeepEP's bit for bit.

Shuttle's kernel rounds each rank's part of a token, and then each node's. Where the buffer's flags
forbid one of those, every part comes back as a token of its own, and is added here.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deep_ep.buffers._elastic_calls import NARROW, plan_for_combine
from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._plan import Plan, Shape
from shuttle_ep import Combined, Error, _native, _operations
from shuttle_ep._call import Call
from shuttle_ep._checks import ANY, ID_TYPES, SUM_TYPES, WEIGHT_TYPES, check_tensor
from shuttle_ep._group import Group
from shuttle_ep._operations import Routing


@dataclass(frozen=True, slots=True)
class PartialSums:
    """Which ones the buffer's flags allow."""

    in_ranks: bool
    in_nodes: bool


def expect_same_flags(group: Group, **flags: bool) -> None:
    """Collective. They decide which calls a combine makes, so it could not name them itself."""
    everyone = group.all_gather(flags)
    for name in flags:
        values = [theirs[name] for theirs in everyone]
        usual = max(values, key=values.count)
        if (not usual) in values:
            odd = values.index(not usual)
            raise Error(
                f"shuttle: rank {group.rank}: start-up: {name} is {not usual} on rank {odd} but"
                f" {usual} on rank {values.index(usual)}; pass the same on every rank",
                "mismatch",
                odd,
            )


def combine(
    call: Call,
    x: Tensor,
    handle: EPHandle,
    shape: Shape,
    weights: Tensor | None,
    bias: Any,
    sums: PartialSums,
) -> Combined:
    plan = plan_for_combine(call, handle, shape)
    if plan.expanded and (metadata := handle._assigned("recv_src_metadata")) is not None:
        x, weights = _rows_named_by(call, metadata, plan, x, weights)
    x, weights = _at_most(plan.routes.rows, x), _at_most(plan.routes.rows, weights)
    weights = _local_weights(call, plan, weights)
    by_expert = plan.expanded and not sums.in_ranks
    if sums.in_nodes and not by_expert:
        return _operations.combine(call, x, plan.routes, weights, bias, plan.ids)

    x = call.take("x", x, (_operations.rows_to_combine(plan.routes, x), ANY), SUM_TYPES)
    size = (plan.routes.tokens, x.shape[1])
    biases = _operations.checked_biases(call, bias, size, x.dtype)
    # It brings the weights back, and checks that all ranks have the same dispatch's handle.
    narrow = call.matrix(x.dtype, len(x), NARROW)
    returned = _operations.combine(call, narrow, plan.routes, weights, None).weights
    parts = _bring_parts(call, x, plan, by_expert)

    out = call.matrix(x.dtype, *size)
    bias0, bias1, *_ = *biases, None, None
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None
    with torch.cuda.device_of(x):
        _native.add_parts(parts, bias0, bias1, out, stream)
    return Combined(out, returned, call.done(plan.ids, *biases))


def _at_most(rows: int, tensor: Any) -> Any:
    """DeepEP ignores rows past those that dispatch gave."""
    longer = isinstance(tensor, Tensor) and tensor.dim() > 0 and len(tensor) > rows
    return tensor[:rows] if longer else tensor


def _local_weights(call: Call, plan: Plan, weights: Tensor | None) -> Tensor | None:
    """Shuttle adds up every rank's weights, so those that are not this rank's must be zeros."""
    local_slots = plan.local_slots
    if weights is None or local_slots is None:
        return weights
    check_tensor("topk_weights", weights, call.device, (ANY, local_slots.shape[1]), WEIGHT_TYPES)
    call.keep(weights, local_slots)
    return torch.where(local_slots[: len(weights)], weights.detach(), 0)


def _rows_named_by(
    call: Call, metadata: Tensor, plan: Plan, x: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Copies the rows that a caller's `recv_src_metadata` names to where the routes expect them.

    DeepEP's combine follows that table, so callers who have added up a token's rows assign one
    that names only the sum. The host cannot tell such a table from a copy without waiting.
    """
    routes = plan.routes
    check_tensor("recv_src_metadata", metadata, call.device, (ANY, routes._topk + 2), ID_TYPES)
    check_tensor("x", x, call.device, (ANY, ANY), SUM_TYPES)
    if weights is not None:
        check_tensor("topk_weights", weights, call.device, (len(x),), WEIGHT_TYPES)
    if len(x) == 0:
        return x, weights
    call.keep(metadata, x, weights, routes._memory, routes._token_rows)
    places = plan.token_rows(len(metadata))
    named = metadata[: len(places), 2:]
    # A token's n-th row goes to its n-th place, whichever slots they are in.
    places, named = (
        rows.gather(1, (rows < 0).argsort(dim=1, stable=True)) for rows in (places, named)
    )
    # Entry 0 takes the slots that have no row. Slots that repeat an expert share one.
    sources = named.new_full((1 + routes.rows,), -1)
    sources = sources.scatter_reduce_(0, places.flatten().long() + 1, named.flatten(), "amax")[1:]
    return _select(x, sources), None if weights is None else _select(weights, sources)


def _select(values: Tensor, sources: Tensor) -> Tensor:
    """`values[sources]`, with zeros for -1 and NaN for a row past the end."""
    found = sources.clamp(0, len(values) - 1)
    rows = values.detach().index_select(0, found)
    column = (-1, *[1] * (values.dim() - 1))
    filler = rows.new_zeros(len(rows)).masked_fill_(sources >= 0, torch.nan)
    return torch.where((found == sources).view(column), rows, filler.view(column), out=rows)


def _bring_parts(call: Call, x: Tensor, plan: Plan, by_expert: bool) -> Tensor:
    """[tokens * topk, hidden]: each expert's or rank's part at its last slot, and zeros elsewhere.

    Each row of `x` belongs to exactly one part, and the parts are in the order of their tokens. So
    a plan for the parts gives every rank the same rows as the handle's.
    """
    ids, experts = plan.ids, plan.shape.experts
    tokens, topk = ids.shape
    homes = ids if by_expert else ids.long() * call.ranks // experts
    slots = torch.arange(topk, device=ids.device)
    last = torch.where(homes[:, :, None] == homes[:, None, :], slots, 0).amax(2)
    part_ids = torch.where(last[:, None, :] == slots[:, None], ids[:, None, :], -1)

    alignment = plan.shape.alignment if plan.expanded else None
    routing = Routing(experts, part_ids.view(tokens * topk, topk), alignment, plan.routes.rows)
    stand_ins = call.matrix(x.dtype, tokens * topk, NARROW)
    routes = _operations.dispatch(call, stand_ins, None, None, routing).handle
    return _operations.combine(call, x, routes, None, None).x
