"""`HybridEPBuffer`'s calls, as Shuttle's in expert-major order, and the checks of their arguments.

All run inside an open call, so peers hear of whatever they raise.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deep_ep.buffers._routing import Slots
from shuttle_ep import Dispatched, Handle
from shuttle_ep._interop import (
    ANY,
    ID_TYPES,
    MAX_ALIGNMENT,
    MAX_EXPERTS,
    MAX_ROWS,
    SUM_TYPES,
    WEIGHT_TYPES,
    BadArgumentError,
    Engine,
    OpenCall,
    checked_number,
    group_of,
    is_capturing,
    round_up,
)

HybridHandle = tuple[Any, ...]

_HANDLE_MEMBERS = 11
_CHANNELS_PER_SCALE = group_of("fp8")


@dataclass(slots=True, eq=False)
class HybridPlan:
    """The first member of a handle."""

    routes: Handle
    counts: Tensor


def make_handle(plan: HybridPlan, overflowed: Tensor) -> HybridHandle:
    return plan, *[None] * (_HANDLE_MEMBERS - 2), overflowed


def plan_of(handle: object, pad_multiple: int | None, rows: Any = None) -> HybridPlan:
    """The handle holds the padding and the rows, so a call that repeats them must agree."""
    plan = handle[0] if isinstance(handle, (tuple, list)) and handle else None
    if not isinstance(plan, HybridPlan):
        raise BadArgumentError(
            f"the handle is a {type(handle).__name__} that dispatch_with_permute did not make;"
            " pass the last of its five results"
        )
    routes = plan.routes
    if pad_multiple is not None and _alignment(pad_multiple) != routes._alignment:
        raise BadArgumentError(
            f"pad_multiple is {pad_multiple} but the handle's is {routes._alignment}; pass the same"
        )
    if rows is not None and (rows := _rows(rows)) != routes.rows:
        raise BadArgumentError(
            f"num_permuted_tokens is {rows} but the handle's is {routes.rows}; pass the same"
        )
    return plan


def take_payload(
    call: OpenCall, hidden: Tensor, scales: Tensor | None, use_fp8: bool | None, tokens: int
) -> tuple[Tensor, Tensor | None]:
    hidden = call.take("hidden", hidden, (tokens, ANY), ())
    is_fp8 = hidden.dtype.itemsize == 1
    if not is_fp8 and (use_fp8 or scales is not None):
        raise BadArgumentError(
            f"hidden has dtype {hidden.dtype}; with use_fp8 or scaling_factor, pass one-byte data"
        )
    if not is_fp8:
        return hidden, None
    if scales is None:
        raise BadArgumentError("hidden is one-byte data but has no scaling_factor; pass it")
    groups, rest = divmod(hidden.shape[1], _CHANNELS_PER_SCALE)
    if rest:
        raise BadArgumentError(
            f"hidden has {hidden.shape[1]} channels; in FP8, pass a multiple of"
            f" {_CHANNELS_PER_SCALE}"
        )
    return hidden, call.take("scaling_factor", scales, (len(hidden), groups), WEIGHT_TYPES)


def take_routing(
    engine: Engine,
    call: OpenCall,
    tokens: int,
    routing_map: Tensor | None,
    probs: Tensor | None,
    ids: Tensor | None,
    experts: int | None,
) -> tuple[Slots, Tensor | None]:
    """Also gives the slots' weights, if they come from `probs` by way of a map."""
    if experts is not None:
        experts = checked_number("num_of_experts", experts, 1, MAX_EXPERTS)
    if routing_map is not None:
        routing_map = call.take("routing_map", routing_map, (tokens, experts or ANY), (torch.bool,))
        experts = checked_number("the width of routing_map", routing_map.shape[1], 1, MAX_EXPERTS)
        ids, weights = engine.list_experts(routing_map, probs, call)
        return Slots(ids, experts), weights
    if ids is None:
        raise BadArgumentError(
            "there is no routing; pass routing_map, or topk_idx and num_of_experts, or a handle"
        )
    if experts is None:
        raise BadArgumentError(
            "there is no routing by topk_idx alone; pass num_of_experts too, over all ranks"
        )
    return Slots(_take_ids(call, ids, tokens), experts), None


def expect_local_experts(given: int | None, experts: int, ranks: int) -> None:
    if given is None:
        return
    if checked_number("num_of_experts_per_rank", given, 1, MAX_EXPERTS) * ranks != experts:
        raise BadArgumentError(
            f"num_of_experts_per_rank is {given} but {ranks} ranks share {experts} experts;"
            " route among the experts of all ranks"
        )


def take_weights(
    call: OpenCall,
    slots: Slots,
    probs: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    routed_by_ids: bool,
) -> Tensor | None:
    """[tokens, slots], from `probs` or else from the `weights` of `ids`."""
    tokens = slots.ids.shape[0]
    if probs is not None:
        return slots.gather(call.take("probs", probs, (tokens, slots.experts), WEIGHT_TYPES))
    if weights is None:
        return None
    if ids is None:
        raise BadArgumentError("there are topk_weights but no topk_idx; pass it, or pass probs")
    if routed_by_ids:
        return call.take("topk_weights", weights, tuple(ids.shape), WEIGHT_TYPES)
    ids = _take_ids(call, ids, tokens)
    weights = call.take("topk_weights", weights, tuple(ids.shape), WEIGHT_TYPES)
    return slots.gather(Slots(ids, slots.experts).scatter(weights.detach(), add=True))


def dispatch(
    engine: Engine,
    call: OpenCall,
    inputs: tuple[Tensor, Tensor | None, Tensor | None],
    slots: Slots,
    rows: Any,
    pad_multiple: int | None,
    non_blocking: bool,
) -> tuple[Dispatched, HybridHandle]:
    """`inputs` are the data, scales and weights."""
    x, scales, weights = inputs
    alignment, rows = _alignment(pad_multiple or 0), None if rows is None else _rows(rows)
    on_gpu = engine.stream is not None
    if non_blocking and rows is None:
        raise BadArgumentError("a non_blocking call cannot count rows; pass num_permuted_tokens")
    if non_blocking and rows % alignment:
        raise BadArgumentError(
            f"num_permuted_tokens is {rows}; pass a multiple of pad_multiple, which is {alignment}"
        )
    if not non_blocking and on_gpu and is_capturing():
        raise BadArgumentError(
            "a capture cannot wait for the counts; pass non_blocking and num_permuted_tokens"
        )
    got = engine.dispatch(
        x,
        scales,
        slots.ids,
        weights,
        slots.experts,
        call,
        expert_major=True,
        alignment=alignment,
        max_rows=rows,
        counts=False,
        padded_counts=rows is not None,
        overflow="drop" if non_blocking else "error",
        overflowed_here=True,
    )
    routes = got.handle
    counts = routes._padded_counts
    if counts is None or not non_blocking:
        counts = torch.tensor(
            _padded_on_host(engine, routes), dtype=torch.int64, device="cpu", pin_memory=on_gpu
        )
    assert routes._overflowed_here is not None
    return got, make_handle(HybridPlan(routes, counts), routes._overflowed_here)


def _padded_on_host(engine: Engine, routes: Handle) -> list[int]:
    if routes.host_counts is not None:
        return [round_up(count, routes._alignment) for count in routes.host_counts]
    engine.wait_for_calls()  # It raises a failure, whose counts would be zeros.
    assert routes._padded_counts is not None
    return routes._padded_counts.tolist()


def combine(
    engine: Engine, call: OpenCall, hidden: Tensor, probs: Tensor | None, plan: HybridPlan
) -> tuple[Tensor, Tensor | None]:
    hidden = call.take("hidden", hidden, (plan.routes.rows, ANY), SUM_TYPES)
    if probs is not None:
        probs = call.take("probs", probs, (plan.routes.rows,), WEIGHT_TYPES)
    sums = engine.combine(hidden, plan.routes, probs, None, call)
    if sums.weights is None:
        return sums.x, None
    return sums.x, engine.spread_weights(sums.weights, plan.routes, call)


def _take_ids(call: OpenCall, ids: Tensor, tokens: int) -> Tensor:
    if isinstance(ids, Tensor) and ids.dtype == torch.int16:
        ids = ids.long()
    return call.take("topk_idx", ids, (tokens, ANY), ID_TYPES)


def _alignment(pad_multiple: int) -> int:
    return checked_number("pad_multiple", pad_multiple, 0, MAX_ALIGNMENT) or 1


def _rows(given: Any) -> int:
    return checked_number("num_permuted_tokens", given, 0, MAX_ROWS)
