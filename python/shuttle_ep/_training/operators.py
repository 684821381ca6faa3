"""Dispatch and combine as PyTorch operators, which autograd and the compiler can see.

An operator takes only tensors and numbers. So a handle travels as its three tensors and its
`Terms`, which also name the communicator. The two calls are each other's transposes: the gradient
of a dispatch is a combine, and that of a combine is a dispatch on the same handle.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shuttle_ep import _native, _operations, _torch
from shuttle_ep._checks import ANY, SUM_TYPES, WEIGHT_TYPES, check_memory, check_tensor
from shuttle_ep._engine import Engine, Schedule, find_engine
from shuttle_ep._error import BadArgumentError
from shuttle_ep._operations import HANDLE_STEP, Routing
from shuttle_ep._results import Handle

NONE = -1  # For a number of `Terms`.


class Terms(NamedTuple):
    communicator: int
    ranks: int  # With the next, it keeps a compiler's cache from mixing up handles' sizes.
    ranks_per_node: int
    tokens: int
    experts: int
    local_experts: int
    topk: int
    alignment: int  # 0 stands for rank-major order.
    max_rows: int
    sms: int
    backward: int  # Whether autograd is recording the forward call.


def _optional(number: int) -> int | None:
    return None if number == NONE else number


def _schedule(terms: Terms) -> Schedule:
    return None, True, False, _optional(terms.sms)


def _open(routes: Sequence[Tensor], numbers: Sequence[int]) -> tuple[Engine, Handle, Terms]:
    terms, (memory, targets, sources) = Terms(*numbers), routes
    token_rows = targets if terms.alignment else None
    shape = (terms.experts, terms.topk, terms.alignment)
    handle = Handle(memory, terms.tokens, len(sources), sources, None, *shape, token_rows)
    handle._has_spare_rows = terms.max_rows != NONE or terms.alignment > 1
    return find_engine(terms.communicator), handle, terms


def _clear_spare_rows(terms: Terms, handle: Handle, *tensors: Tensor | None) -> None:
    """They are undefined, and would reach any gradient that is a sum over rows."""
    if terms.max_rows == NONE:
        return
    memory = handle._memory
    spare = torch.arange(handle.rows, device=memory.device) >= memory[_native.ROWS_WORD]
    for tensor in tensors:
        if tensor is not None:
            tensor.masked_fill_(spare if tensor.dim() == 1 else spare[:, None], 0)


def _handle_words(terms: Terms) -> int:
    """Only the tokens can stay symbolic. Inductor cannot order a call with a size left unknown."""
    native = find_engine(int(terms.communicator)).native
    shape = int(terms.experts), int(terms.topk), int(terms.alignment)
    least, next_size = (native.handle_bytes(tokens, *shape) // 4 for tokens in (0, HANDLE_STEP))
    return least + (terms.tokens + HANDLE_STEP - 1) // HANDLE_STEP * (next_size - least)


def _nothing(like: Tensor) -> Tensor:
    """An operator cannot return None."""
    return like.new_empty(0, dtype=torch.float32)


@torch.library.custom_op("shuttle_ep::dispatch", mutates_args=())
def dispatch(
    x: Tensor, ids: Tensor, weights: Tensor | None, numbers: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives the rows, their weights, the counts on the device and on the host, and the routes."""
    terms = Terms(*numbers)
    order = terms.alignment or None
    routing = Routing(terms.experts, ids, order, _optional(terms.max_rows))
    routing.backward = bool(terms.backward)
    got = find_engine(terms.communicator).run(
        "dispatch", _schedule(terms), _operations.dispatch, x, None, weights, routing
    )
    handle = got.handle
    _clear_spare_rows(terms, handle, got.x, got.weights)
    targets = handle._token_rows if terms.alignment else got.expert_ids
    assert targets is not None
    # A result on the CPU, even an empty one, would split a compiled CUDA graph.
    counted = torch.tensor(handle.host_counts, device="cpu") if handle.host_counts else _nothing(x)
    return (
        got.x,
        _nothing(x) if got.weights is None else got.weights,
        handle.counts,
        counted,
        handle._memory,
        targets,
        handle.source_tokens,
    )


@dispatch.register_fake
def _(x: Tensor, ids: Tensor, weights: Tensor | None, numbers: Sequence[int]) -> tuple[Tensor, ...]:
    terms = Terms(*numbers)
    rows = terms.max_rows  # Without it, the call stays outside the graph.
    slots = (rows, terms.topk)
    return (
        x.new_empty(rows, x.shape[1]),
        _nothing(x) if weights is None else weights.new_empty(slots[: 1 if terms.alignment else 2]),
        x.new_empty(terms.local_experts, dtype=torch.int32),
        _nothing(x),
        x.new_empty(_handle_words(terms), dtype=torch.int32),
        x.new_empty(slots, dtype=torch.int32 if terms.alignment else ids.dtype),
        x.new_empty(rows, dtype=torch.int32),
    )


@torch.library.custom_op("shuttle_ep::dispatch_again", mutates_args=())
def dispatch_again(
    x: Tensor, slots: Tensor | None, routes: Sequence[Tensor], numbers: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """`slots` is the gradient of a combine's weights, which goes to the rows that those came from.

    In rank-major order each of a token's rows gets all of it, just as it would scales.
    """
    engine, handle, terms = _open(routes, numbers)
    scales, weights = (None, slots) if terms.alignment else (slots, None)
    arguments = (x, scales, handle, None, weights, bool(terms.backward))
    got = engine.run("dispatch", _schedule(terms), _operations.dispatch_again, *arguments)
    of_rows = got.weights if terms.alignment else got.scales
    _clear_spare_rows(terms, handle, got.x, of_rows)
    return got.x, _nothing(x) if of_rows is None else of_rows


@dispatch_again.register_fake
def _(
    x: Tensor, slots: Tensor | None, routes: Sequence[Tensor], numbers: Sequence[int]
) -> tuple[Tensor, Tensor]:
    rows = routes[2].shape[0]
    if slots is None:
        return x.new_empty(rows, x.shape[1]), _nothing(x)
    shape = (rows,) if Terms(*numbers).alignment else (rows, slots.shape[1])
    return x.new_empty(rows, x.shape[1]), slots.new_empty(shape)


@torch.library.custom_op("shuttle_ep::combine", mutates_args=())
def combine(
    x: Tensor,
    factors: Tensor | None,
    weights: Tensor | None,
    biases: Sequence[Tensor],
    routes: Sequence[Tensor],
    numbers: Sequence[int],
) -> tuple[Tensor, Tensor]:
    engine, handle, terms = _open(routes, numbers)
    if factors is not None:
        rows = _operations.rows_to_combine(handle, x)
        try:
            check_memory("x", check_tensor("x", x, engine.device, (rows, ANY), SUM_TYPES))
            name = "the tensor of factors"
            check_memory(name, check_tensor(name, factors, x.device, (rows,), WEIGHT_TYPES))
        except BadArgumentError as error:
            raise engine.failure("combine", error) from None
        x = torch.mul(x, factors[:, None], out=engine.empty(x.shape, x.dtype))
    arguments = (x, handle, weights, list(biases), None, bool(terms.backward))
    combined = engine.run("combine", _schedule(terms), _operations.combine, *arguments)
    return combined.x, _nothing(x) if combined.weights is None else combined.weights


@combine.register_fake
def _(
    x: Tensor,
    factors: Tensor | None,
    weights: Tensor | None,
    biases: Sequence[Tensor],
    routes: Sequence[Tensor],
    numbers: Sequence[int],
) -> tuple[Tensor, Tensor]:
    terms = Terms(*numbers)
    sums = x.new_empty(terms.tokens, x.shape[1])
    if weights is None:
        return sums, _nothing(x)
    return sums, weights.new_empty(
        terms.tokens, terms.topk if terms.alignment else weights.shape[1]
    )


def _keep_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, _, weights, ctx.numbers = inputs
    ctx.weighted = weights is not None
    ctx.save_for_backward(*output[4:])


def _dispatch_backward(ctx: Any, x: Tensor, weights: Tensor | None, *_: Any) -> tuple[Any, ...]:
    routes = list(ctx.saved_tensors)
    if not ctx.weighted or weights is None:
        weights = None
    elif not Terms(*ctx.numbers).alignment:
        weights = weights.masked_fill(routes[1] < 0, 0)  # Dispatch gave a constant there.
    x, slots = combine(x, None, weights, [], routes, ctx.numbers)
    return x, None, None if weights is None else slots, None


def _keep_dispatch_again(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    _, _, routes, ctx.numbers = inputs
    ctx.save_for_backward(*routes)


def _dispatch_again_backward(ctx: Any, rows: Tensor, _: Any) -> tuple[Any, ...]:
    routes = list(ctx.saved_tensors)
    return combine(rows, None, None, [], routes, ctx.numbers)[0], None, [None] * len(routes), None


def _keep_combine(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, factors, weights, biases, routes, ctx.numbers = inputs
    ctx.rows, ctx.weighted, ctx.biases = x.shape[0], weights is not None, len(biases)
    learned = factors is not None and factors.requires_grad
    ctx.save_for_backward(x if learned else None, factors, *routes)


def _combine_backward(ctx: Any, sums: Tensor, slots: Tensor) -> tuple[Any, ...]:
    x, factors, *routes = ctx.saved_tensors
    rows, of_weights = dispatch_again(sums, slots if ctx.weighted else None, routes, ctx.numbers)
    rows = rows[: ctx.rows]
    of_factors = None
    if x is not None:
        # A scaled loss's gradient times an output can overflow FP16, though the sum would not.
        wide = rows.float() if rows.dtype == torch.float16 else rows
        of_factors = (wide * x).sum(1, dtype=torch.float32)
    if factors is not None:
        rows.mul_(factors[:, None])
    of_weights = of_weights[: ctx.rows] if ctx.weighted else None
    return rows, of_factors, of_weights, [sums] * ctx.biases, [None] * len(routes), None


dispatch.register_autograd(_dispatch_backward, setup_context=_keep_dispatch)
dispatch_again.register_autograd(_dispatch_again_backward, setup_context=_keep_dispatch_again)
combine.register_autograd(_combine_backward, setup_context=_keep_combine)
for operator in (dispatch, dispatch_again, combine):
    _torch.keep_in_order(operator)
