"""Each call's own work: check the inputs, allocate the results, and launch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shuttle_ep import _native
from shuttle_ep._call import Call
from shuttle_ep._checks import (
    ANY,
    ID_TYPES,
    MOST_INT,
    SUM_TYPES,
    WEIGHT_TYPES,
    check_handle,
    check_number,
)
from shuttle_ep._error import BadArgumentError
from shuttle_ep._group import local_experts
from shuttle_ep._heap import SMALL_BYTES
from shuttle_ep._numbers import round_up
from shuttle_ep._results import Combined, Dispatched, Handle, Layout

# A handle's memory is sized for a multiple of this many tokens. It then grows by equal steps, so a
# compiler can know its size for a symbolic number of them.
HANDLE_STEP = 512

_Payload = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # x, scales, ids, weights


@dataclass(slots=True)
class Routing:
    """What a new dispatch is planned from."""

    experts: int
    ids: Tensor | None
    alignment: int | None = None  # None asks for rank-major order.
    max_rows: int | None = None
    token_in_rank: Tensor | None = None
    tokens_per_expert: Tensor | None = None
    gives_source_ends: bool = False  # In place of the counts on the device.
    backward: bool = False  # Whether a backward pass is to follow.


def layout(call: Call, ids: Tensor, experts: int, nodes: int) -> Layout:
    ids = call.take("the tensor of expert ids", ids, (ANY, ANY), ID_TYPES)
    experts = check_number("the number of experts", experts, 1, _native.MAX_EXPERTS)
    tokens = check_number("the number of tokens", ids.shape[0], 0, _native.MAX_TOKENS)
    per_rank = call.vector(torch.int32, call.ranks)
    per_expert = call.vector(torch.int32, experts)
    in_rank = call.matrix(torch.bool, tokens, call.ranks)
    per_node = None if nodes == 1 else call.vector(torch.int32, nodes)
    call.native.layout(ids, experts, per_rank, per_expert, in_rank, per_node, call.launch)
    done = call.done(ids, per_rank, per_expert, in_rank, per_node)
    return Layout(per_rank, per_expert, in_rank, done, per_node)


def dispatch_again(
    call: Call,
    x: Tensor,
    scales: Tensor | None,
    handle: Handle,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    backward: bool = False,
) -> Dispatched:
    """`ids` are the plan's. Rank-major order sends them along, and needs them for weights."""
    check_handle(handle, Handle, call.device)
    x = call.take("x", x, (handle.tokens, ANY))
    scales = _checked_scales(call, scales, handle.tokens)
    slots = (handle.tokens, handle._topk)
    if handle._alignment:
        ids = None
    elif ids is not None:
        ids = call.take("the tensor of expert ids", ids, slots, ID_TYPES)
    if weights is not None:
        weights = call.take("the tensor of weights", weights, slots, WEIGHT_TYPES)
    x_out = call.receiving(x.dtype, handle.rows, x.shape[1])
    small = _small_outputs(call, handle, scales, ids, weights, handle.rows)
    tensors = (x, scales, ids, weights, x_out, *small, None, None, None)
    call.native.dispatch(_members(handle, handle.rows), *tensors, backward, call.launch)
    done = call.done(handle._memory, handle._token_rows, *tensors)
    return Dispatched(x_out, *small, handle, done)


def dispatch(
    call: Call, x: Tensor, scales: Tensor | None, weights: Tensor | None, routing: Routing
) -> Dispatched:
    x = call.take("x", x, (ANY, ANY))
    tokens, hidden = x.shape
    ids = routing.ids
    if ids is not None:
        ids = call.take("the tensor of expert ids", ids, (tokens, ANY), ID_TYPES)
        if weights is not None:
            weights = call.take("the tensor of weights", weights, ids.shape, WEIGHT_TYPES)
    scales = _checked_scales(call, scales, tokens)
    handle = _plan(call, tokens, (x, scales, ids, weights), routing)

    local = len(local_experts(call.rank, call.ranks, handle._experts))
    if routing.gives_source_ends:
        handle._ends = call.matrix(torch.int32, call.ranks, call.ranks)
    else:
        handle._counts = call.vector(torch.int32, local)
    if routing.max_rows is None:
        handle.rows, handle.host_counts = call.native.await_counts(handle._memory, local)

    # Each result has a storage of just its size, so that saving it saves nothing else.
    rows = handle.rows
    x_out = call.receiving(x.dtype, rows, hidden)
    scales_out, targets, weights_out = _small_outputs(call, handle, scales, ids, weights, rows)
    handle.source_tokens = call.vector(torch.int32, rows)
    ids_out, handle._token_rows = (None, targets) if handle._alignment else (targets, None)

    copies = (handle.source_tokens, handle._counts, handle._ends)
    tensors = (x, scales, ids, weights, x_out, scales_out, ids_out, weights_out, *copies)
    call.native.dispatch(_members(handle, rows), *tensors, routing.backward, call.launch)
    done = call.done(handle._token_rows, *tensors)
    return Dispatched(x_out, scales_out, ids_out, weights_out, handle, done)


def combine(
    call: Call,
    x: Tensor,
    handle: Handle,
    weights: Tensor | None,
    bias: Any,
    order_by: Tensor | None = None,
    backward: bool = False,
) -> Combined:
    """With the plan's ids in `order_by`, parts are added in the order of their last slots."""
    check_handle(handle, Handle, call.device)
    rows, tokens = rows_to_combine(handle, x), handle.tokens
    x = call.take("x", x, (rows, ANY), SUM_TYPES)
    shape = (tokens, x.shape[1])
    bias0, bias1, *_ = *checked_biases(call, bias, shape, x.dtype), None, None
    if order_by is not None:
        order_by = call.take("the tensor of expert ids", order_by, (tokens, handle._topk), ID_TYPES)

    weights_out = None
    if weights is not None:
        wanted = (rows,) if handle._alignment else (rows, ANY)
        weights = call.take("the tensor of weights", weights, wanted, WEIGHT_TYPES)
        topk = handle._topk if handle._alignment else weights.shape[1]
        weights_out = call.matrix(torch.float32, tokens, topk)
    x_out = call.matrix(x.dtype, *shape)

    tensors = (x, weights, bias0, bias1, order_by, x_out, weights_out)
    call.native.combine(_members(handle, rows), *tensors, backward, call.launch)
    return Combined(x_out, weights_out, call.done(handle._memory, handle._token_rows, *tensors))


def rows_to_combine(handle: Handle, x: Any) -> int:
    """Those of `x` if it lacks only padding or spare rows at the end, and else the handle's.

    The kernel checks that too, since only it may know where the last token's row is.
    """
    given = len(x) if isinstance(x, Tensor) and x.dim() == 2 else handle.rows
    if given >= handle.rows:
        return handle.rows
    unused = handle.rows if handle._has_spare_rows else 0
    if handle._alignment and handle.host_counts:
        last = next((count for count in reversed(handle.host_counts) if count), 0)
        unused = round_up(last, handle._alignment) - last
    return given if given >= handle.rows - unused else handle.rows


def checked_biases(
    call: Call, bias: Any, shape: tuple[int, int], dtype: torch.dtype
) -> list[Tensor]:
    biases = bias if isinstance(bias, (tuple, list)) else (bias,)
    if len(biases) > 2:
        raise BadArgumentError(f"there are {len(biases)} biases; pass at most two")
    return [call.take("a bias", one, shape, (dtype,)) for one in biases if one is not None]


def _plan(call: Call, tokens: int, payload: _Payload, routing: Routing) -> Handle:
    native, ids = call.native, payload[2]
    experts = check_number("the number of experts", routing.experts, 1, _native.MAX_EXPERTS)
    alignment, max_rows = 0, routing.max_rows
    if routing.alignment is not None:
        alignment = check_number("the alignment", routing.alignment, 1, _native.MAX_ALIGNMENT)
    if max_rows is not None:
        max_rows = check_number("max_rows", max_rows, 0, MOST_INT)
    in_rank, per_expert = routing.token_in_rank, routing.tokens_per_expert
    if in_rank is not None:
        in_rank = call.take("is_token_in_rank", in_rank, (tokens, call.ranks), (torch.bool,))
    if per_expert is not None:
        per_expert = call.take("num_tokens_per_expert", per_expert, (experts,), (torch.int32,))

    topk = 0 if ids is None else ids.shape[1]
    size = native.handle_bytes(round_up(tokens, HANDLE_STEP), experts, topk, alignment)
    memory = call.vector(torch.int32, size // 4)
    call.keep(memory, ids, in_rank, per_expert)  # Now, since the dispatch may yet be refused.
    backward = routing.backward
    ends = native.plan(
        memory, *payload, experts, alignment, max_rows, in_rank, per_expert, backward, call.launch
    )
    # `dispatch` fills in the source tokens, for which the memory stands until then.
    handle = Handle(memory, tokens, max_rows or 0, memory, None, experts, topk, alignment)
    handle._source_ends, handle._has_spare_rows = ends, max_rows is not None
    return handle


def _small_outputs(
    call: Call,
    handle: Handle,
    scales: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    rows: int,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Tensors for the scales, each slot's local expert or row, and the weights."""
    scales_out = targets = weights_out = None
    if scales is not None:
        scales_out = _scales_output(call, scales, rows)
    if ids is not None:
        targets = call.matrix(torch.int32 if handle._alignment else ids.dtype, rows, handle._topk)
    if weights is not None and handle._alignment:
        weights_out = call.vector(torch.float32, rows)
    elif weights is not None:
        weights_out = call.matrix(torch.float32, rows, handle._topk)
    return scales_out, targets, weights_out


def _scales_output(call: Call, scales: Tensor, rows: int) -> Tensor:
    # A few scales pass through the window at no cost.
    columns, dtype = scales.shape[1], scales.dtype
    few = rows * columns * dtype.itemsize <= SMALL_BYTES
    return (call.matrix if few else call.receiving)(dtype, rows, columns)


def _checked_scales(call: Call, scales: Tensor | None, tokens: int) -> Tensor | None:
    if scales is None:
        return None
    if not call.ready(scales, (tokens, ANY)):
        scales = call.readable("the tensor of scales", scales, (tokens, ANY), None)
    if scales.dtype.itemsize > 4:
        raise BadArgumentError(f"the scales have dtype {scales.dtype}; pass 4 bytes or fewer")
    return scales


def _members(handle: Handle, rows: int) -> tuple[Tensor, Tensor | None, int, int, int, int, int]:
    return (
        handle._memory,
        handle._token_rows,
        handle.tokens,
        handle._experts,
        handle._topk,
        handle._alignment,
        rows,
    )
