"""`ElasticBuffer`'s combine, whose sums are DeepEP's bit for bit.

Shuttle's kernel rounds each rank's part of a token, and then each node's. Where the buffer's flags
forbid one of those, every part comes back as a token of its own, and is added here.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deep_ep.buffers._handle import EPHandle
from shuttle_ep import Combined, Error, _native, _operations
from shuttle_ep._call import Call
from shuttle_ep._checks import ANY, SUM_TYPES, WEIGHT_TYPES, check_tensor
from shuttle_ep._group import Group
from shuttle_ep._operations import Routing

_NARROW = 8  # Columns that make a legal row in every type.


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
    call: Call, x: Tensor, handle: EPHandle, weights: Tensor | None, bias: Any, sums: PartialSums
) -> Combined:
    weights = _local_weights(call, handle, weights)
    by_expert = handle.do_expand and not sums.in_ranks
    if sums.in_nodes and not by_expert:
        return _operations.combine(call, x, handle._routes, weights, bias, handle.topk_idx)

    x = call.take("x", x, (handle._routes.rows, ANY), SUM_TYPES)
    shape = (handle._routes.tokens, x.shape[1])
    biases = _operations.checked_biases(call, bias, shape, x.dtype)
    # It brings the weights back, and checks that all ranks have the same dispatch's handle.
    narrow = call.matrix(x.dtype, len(x), _NARROW)
    returned = _operations.combine(call, narrow, handle._routes, weights, None).weights
    parts = _bring_parts(call, x, handle, by_expert)

    out = call.matrix(x.dtype, *shape)
    bias0, bias1, *_ = *biases, None, None
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None
    with torch.cuda.device_of(x):
        _native.add_parts(parts, bias0, bias1, out, stream)
    return Combined(out, returned, call.done(handle.topk_idx, *biases))


def _local_weights(call: Call, handle: EPHandle, weights: Tensor | None) -> Tensor | None:
    """Shuttle adds up every rank's weights, so those that are not this rank's must be zeros."""
    local_slots = handle._local_slots
    if weights is None or local_slots is None:
        return weights
    check_tensor("topk_weights", weights, call.device, local_slots.shape, WEIGHT_TYPES)
    call.keep(weights, local_slots)
    return torch.where(local_slots, weights.detach(), 0)


def _bring_parts(call: Call, x: Tensor, handle: EPHandle, by_expert: bool) -> Tensor:
    """[tokens * topk, hidden]: each expert's or rank's part at its last slot, and zeros elsewhere.

    Each row of `x` belongs to exactly one part, and the parts are in the order of their tokens. So
    a plan for the parts gives every rank the same rows as the handle's.
    """
    ids, experts = handle.topk_idx, handle.num_experts
    tokens, topk = ids.shape
    homes = ids if by_expert else ids.long() * call.ranks // experts
    slots = torch.arange(topk, device=ids.device)
    last = torch.where(homes[:, :, None] == homes[:, None, :], slots, 0).amax(2)
    part_ids = torch.where(last[:, None, :] == slots[:, None], ids[:, None, :], -1)

    alignment = handle.expert_alignment if handle.do_expand else None
    routing = Routing(experts, part_ids.view(tokens * topk, topk), alignment, len(x))
    stand_ins = call.matrix(x.dtype, tokens * topk, _NARROW)
    routes = _operations.dispatch(call, stand_ins, None, None, routing).handle
    return _operations.combine(call, x, routes, None, None).x
