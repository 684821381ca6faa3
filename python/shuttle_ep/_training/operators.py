"""Dispatch and combine as PyTorch operators, which autograd and the compiler can see.

An operator takes only tensors and numbers. So a handle travels as its three tensors and an
`OpMeta`, which also names the communicator. The two calls are each other's transposes: the gradient
of a dispatch is a combine, and that of a combine is a dispatch on the same handle.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shuttle_ep import _native, _torch
from shuttle_ep._native import ROUTE_STEP, Launch
from shuttle_ep._results import Routes
from shuttle_ep._startup import find_engine

NONE = -1  # For a number of `OpMeta`.

_OUTPUTS = _native.output_specs()


class OpMeta(NamedTuple):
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
    partial_sums: int = 1


def _launch(meta: OpMeta) -> Launch:
    return Launch(sms=None if meta.sms == NONE else meta.sms)


def _routes_of(tensors: Sequence[Tensor], meta: OpMeta) -> Routes:
    memory, targets, sources = tensors
    token_rows = targets if meta.alignment else None
    shape = (meta.tokens, len(sources), meta.experts, meta.topk, meta.alignment)
    return Routes(memory, *shape, token_rows, meta.max_rows != NONE, max(meta.alignment - 1, 0))


def _route_words(meta: OpMeta) -> int:
    """Only the tokens can stay symbolic. Inductor cannot order a call with a size left unknown."""
    engine = find_engine(int(meta.communicator))
    shape = int(meta.experts), int(meta.topk), bool(meta.alignment)
    least, next_size = (engine.route_words(tokens, *shape) for tokens in (0, ROUTE_STEP))
    return least + (meta.tokens + ROUTE_STEP - 1) // ROUTE_STEP * (next_size - least)


def _fake(output: str, like: Tensor | None, x: Tensor, **sizes: int) -> Tensor:
    """An output as C++ would allocate it, for its input `like`. Without that there is none."""
    if like is None:
        return _nothing(x)
    dims, dtype = _OUTPUTS[output]
    sizes["hidden"] = x.shape[1]
    return like.new_empty([sizes[dim] for dim in dims], dtype=dtype)


def _nothing(like: Tensor) -> Tensor:
    """An operator cannot return None."""
    return like.new_empty(0, dtype=torch.float32)


@torch.library.custom_op("shuttle_ep::dispatch", mutates_args=())
def dispatch(
    x: Tensor, ids: Tensor, weights: Tensor | None, numbers: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives the rows, their weights, the counts on the device and on the host, and the routes."""
    meta = OpMeta(*numbers)
    got = find_engine(meta.communicator).dispatch(
        x,
        None,
        ids,
        weights,
        meta.experts,
        _launch(meta),
        expert_major=meta.alignment > 0,
        alignment=meta.alignment or 1,
        max_rows=None if meta.max_rows == NONE else meta.max_rows,
        backward=bool(meta.backward),
        clear_spare_rows=True,  # They would reach any gradient that is a sum over rows.
    )
    handle = got.handle
    targets = handle._token_rows if meta.alignment else got.expert_ids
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
    meta = OpMeta(*numbers)
    # Without `max_rows`, the call stays outside the graph.
    sizes = {"rows": meta.max_rows, "topk": meta.topk}
    return (
        _fake("x", x, x, **sizes),
        _fake("row_weights" if meta.alignment else "slot_weights", weights, x, **sizes),
        _fake("counts", x, x, local_experts=meta.local_experts),
        _nothing(x),
        _fake("routes", x, x, route_words=_route_words(meta)),
        _fake("token_rows" if meta.alignment else "ids", ids, x, **sizes),
        _fake("source_tokens", x, x, **sizes),
    )


@torch.library.custom_op("shuttle_ep::dispatch_again", mutates_args=())
def dispatch_again(
    x: Tensor, slots: Tensor | None, routes: Sequence[Tensor], numbers: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """`slots` is the gradient of a combine's weights, which goes to the rows that those came from.

    In rank-major order each of a token's rows gets all of it, just as it would scales.
    """
    meta = OpMeta(*numbers)
    handle = _routes_of(routes, meta)
    scales, weights = (None, slots) if meta.alignment else (slots, None)
    got = find_engine(meta.communicator).dispatch_again(
        x,
        scales,
        handle,
        _launch(meta),
        weights=weights,
        backward=bool(meta.backward),
        clear_spare_rows=True,
    )
    of_rows = got.weights if meta.alignment else got.scales
    return got.x, _nothing(x) if of_rows is None else of_rows


@dispatch_again.register_fake
def _(
    x: Tensor, slots: Tensor | None, routes: Sequence[Tensor], numbers: Sequence[int]
) -> tuple[Tensor, Tensor]:
    sizes = {"rows": routes[2].shape[0], "scale_columns": 0 if slots is None else slots.shape[1]}
    of_rows = "row_weights" if OpMeta(*numbers).alignment else "scales"
    return _fake("x", x, x, **sizes), _fake(of_rows, slots, x, **sizes)


@torch.library.custom_op("shuttle_ep::combine", mutates_args=())
def combine(
    x: Tensor,
    factors: Tensor | None,
    weights: Tensor | None,
    biases: Sequence[Tensor],
    routes: Sequence[Tensor],
    numbers: Sequence[int],
) -> tuple[Tensor, Tensor]:
    meta = OpMeta(*numbers)
    engine, handle = find_engine(meta.communicator), _routes_of(routes, meta)
    combined = engine.combine(
        x,
        handle,
        weights,
        list(biases),
        _launch(meta),
        backward=bool(meta.backward),
        factors=factors,
        partial_sums=bool(meta.partial_sums),
    )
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
    meta = OpMeta(*numbers)
    topk = meta.topk if meta.alignment or weights is None else weights.shape[1]
    sizes = {"tokens": meta.tokens, "topk": topk}
    return _fake("sums", x, x, **sizes), _fake("token_weights", weights, x, **sizes)


@torch.library.custom_op("shuttle_ep::combine_backward", mutates_args=())
def combine_backward(
    sums: Tensor,
    slots: Tensor | None,
    factors: Tensor,
    x: Tensor | None,
    routes: Sequence[Tensor],
    numbers: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of a combine's rows, weights and, given its `x`, factors, in one pass."""
    meta = OpMeta(*numbers)
    scales, weights = (None, slots) if meta.alignment else (slots, None)
    rows, of_weights, of_factors = find_engine(meta.communicator).combine_backward(
        sums, scales, weights, _routes_of(routes, meta), _launch(meta), factors, x
    )
    return (
        rows,
        _nothing(sums) if of_weights is None else of_weights,
        _nothing(sums) if of_factors is None else of_factors,
    )


@combine_backward.register_fake
def _(
    sums: Tensor,
    slots: Tensor | None,
    factors: Tensor,
    x: Tensor | None,
    routes: Sequence[Tensor],
    numbers: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    sizes = {"rows": factors.shape[0], "scale_columns": 0 if slots is None else slots.shape[1]}
    return (
        _fake("x", sums, sums, **sizes),
        _fake("row_weights" if OpMeta(*numbers).alignment else "scales", slots, sums, **sizes),
        _fake("row_weights", x, sums, **sizes),
    )


def _keep_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, _, weights, ctx.numbers = inputs
    ctx.weighted = weights is not None
    ctx.save_for_backward(*output[4:])


def _dispatch_backward(ctx: Any, x: Tensor, weights: Tensor | None, *_: Any) -> tuple[Any, ...]:
    routes = list(ctx.saved_tensors)
    if not ctx.weighted or weights is None:
        weights = None
    elif not OpMeta(*ctx.numbers).alignment:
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


def _combine_backward(ctx: Any, sums: Tensor, slots: Tensor | None) -> tuple[Any, ...]:
    x, factors, *routes = ctx.saved_tensors
    slots = slots if ctx.weighted else None
    if factors is not None and not torch.is_grad_enabled():
        rows, of_weights, of_factors = combine_backward(
            sums, slots, factors, x, routes, ctx.numbers
        )
    else:
        rows, of_weights = dispatch_again(sums, slots, routes, ctx.numbers)
        rows, of_weights, of_factors = rows[: ctx.rows], of_weights[: ctx.rows], None
        # A backward pass that is itself differentiated needs steps that have gradients.
        if x is not None:
            of_factors = (rows.float() * x).sum(1)
        if factors is not None:
            rows = (rows * factors[:, None]).to(rows.dtype)
    return (
        rows,
        None if x is None else of_factors,
        None if slots is None else of_weights,
        [sums] * ctx.biases,
        [None] * len(routes),
        None,
    )


dispatch.register_autograd(_dispatch_backward, setup_context=_keep_dispatch)
dispatch_again.register_autograd(_dispatch_again_backward, setup_context=_keep_dispatch_again)
combine.register_autograd(_combine_backward, setup_context=_keep_combine)
for operator in (dispatch, dispatch_again, combine, combine_backward):
    _torch.keep_in_order(operator)
