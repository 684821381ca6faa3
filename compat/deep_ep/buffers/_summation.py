"""`ElasticBuffer`'s combine, whose sums are DeepEP's bit for bit.

Shuttle's kernel rounds each rank's part of a token, and then each node's. Where the buffer's flags
forbid one of those, the parts return one by one, and the token's own rank adds them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deep_ep.buffers._elastic_calls import plan_of_constructed
from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._plan import Plan, Ranks
from shuttle_ep import Error
from shuttle_ep._interop import ANY, ID_TYPES, SUM_TYPES, WEIGHT_TYPES, Engine, Group, OpenCall


@dataclass(frozen=True, slots=True)
class PartialSums:
    """Which ones the buffer's flags allow."""

    in_ranks: bool
    in_nodes: bool


def expect_same_flags(group: Group, **flags: bool) -> None:
    """Collective. A combine would find out later, if at all, and could not name the flag."""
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
    engine: Engine,
    call: OpenCall,
    ranks: Ranks,
    x: Tensor,
    handle: EPHandle,
    weights: Tensor | None,
    bias: Any,
    sums: PartialSums,
) -> tuple[Tensor, Tensor | None]:
    plan, assigned = handle._plan or plan_of_constructed(engine, call, ranks, handle), vars(handle)
    routes, ids = plan.routes, assigned.get("topk_idx")
    ids = plan.ids if ids is None else ids
    if plan.expanded and (metadata := assigned.get("recv_src_metadata")) is not None:
        x, weights = _rows_named_by(call, metadata, plan, x, weights)
    # DeepEP ignores rows past those that dispatch gave.
    if isinstance(x, Tensor) and x.shape[:1] > (routes.rows,):
        x = x[: routes.rows]
    if isinstance(weights, Tensor) and weights.shape[:1] > (routes.rows,):
        weights = weights[: routes.rows]
    if weights is not None and plan.local_slots is not None:
        # Shuttle adds up every rank's weights, so those that are not this rank's must be zeros.
        weights = call.take("topk_weights", weights, (ANY, routes._topk), WEIGHT_TYPES)
        call.keep(plan.local_slots)
        weights = torch.where(plan.local_slots[: weights.shape[0]], weights.detach(), 0)

    combined = engine.combine(
        x,
        routes,
        weights,
        bias,
        call,
        order_by=ids,
        partial_sums=sums.in_ranks or not plan.expanded,
        node_sums=sums.in_nodes,
    )
    return combined.x, combined.weights


def _rows_named_by(
    call: OpenCall, metadata: Tensor, plan: Plan, x: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Copies the rows that a caller's `recv_src_metadata` names to where the routes expect them.

    DeepEP's combine follows that table, so callers who have added up a token's rows assign one
    that names only the sum. The host cannot tell such a table from a copy without waiting.
    """
    routes = plan.routes
    metadata = call.take("recv_src_metadata", metadata, (ANY, routes._topk + 2), ID_TYPES)
    x = call.take("x", x, (ANY, ANY), SUM_TYPES)
    if weights is not None:
        weights = call.take("topk_weights", weights, (len(x),), WEIGHT_TYPES)
    if len(x) == 0:
        return x, weights
    call.keep(routes._token_rows, routes._source_ends)
    targets = plan.token_rows(len(metadata))
    named = metadata[: len(targets), 2:]
    # A token's n-th row goes to its n-th target, whichever slots they are in.
    targets, named = (
        rows.gather(1, (rows < 0).argsort(dim=1, stable=True)) for rows in (targets, named)
    )
    # Entry 0 takes the slots that have no row. Slots that repeat an expert share one.
    sources = named.new_full((1 + routes.rows,), -1)
    sources = sources.scatter_reduce_(0, targets.flatten().long() + 1, named.flatten(), "amax")[1:]
    return _select(x, sources), None if weights is None else _select(weights, sources)


def _select(values: Tensor, sources: Tensor) -> Tensor:
    """`values[sources]`, with zeros for -1 and NaN for a row past the end."""
    found = sources.clamp(0, len(values) - 1)
    rows = values.detach().index_select(0, found)
    column = (-1, *[1] * (values.dim() - 1))
    filler = rows.new_zeros(len(rows)).masked_fill_(sources >= 0, torch.nan)
    return torch.where((found == sources).view(column), rows, filler.view(column), out=rows)
