"""Dispatch and combine as PyTorch operators, which autograd and the compiler can see.

An operator takes only tensors and numbers. So a handle travels as its three tensors and an
`OpMeta`, which also names the communicator. gradients.py has the backward passes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shuttle_ep import _native, _torch
from shuttle_ep._fp8 import empty_scales
from shuttle_ep._native import ROUTE_STEP
from shuttle_ep._results import Dispatched
from shuttle_ep._startup import find_engine
from shuttle_ep._training.op_meta import FORMAT_CHOICES, NONE, OVERFLOW_CHOICES, OpMeta

_OUTPUTS = _native.output_specs()


def native_dispatch(x: Tensor, ids: Tensor, weights: Tensor | None, meta: OpMeta) -> Dispatched:
    """What the operator runs. A call that nothing traces comes here directly."""
    got = find_engine(meta.communicator).dispatch(
        x,
        None,
        ids,
        weights,
        meta.experts,
        meta.launch(),
        expert_major=meta.alignment > 0,
        alignment=meta.alignment or 1,
        max_rows=None if meta.max_rows == NONE else meta.max_rows,
        overflow=OVERFLOW_CHOICES[meta.overflow],
        format=FORMAT_CHOICES[meta.format],
        column_major_scales=bool(meta.column_major_scales),
        backward=bool(meta.backward),
        clear_spare_rows=True,  # They would reach any gradient that is a sum over rows.
    )
    got.placeholder = _placeholder(x, got.handle.rows, meta)
    got.format = FORMAT_CHOICES[meta.format]
    return got


def route_tensors(got: Dispatched) -> tuple[Tensor, Tensor, Tensor]:
    handle = got.handle
    targets = handle._token_rows if handle._alignment else got.expert_ids
    assert targets is not None
    return handle._memory, targets, handle.source_tokens


def _placeholder(x: Tensor, rows: int, meta: OpMeta) -> Tensor | None:
    """It is NaN so that using its values by mistake shows."""
    if not (meta.format and meta.backward):
        return None
    return x.new_full((1, 1), torch.nan).as_strided((rows, x.shape[1]), (0, 0))


def _route_words(meta: OpMeta) -> int:
    """Only the tokens can stay symbolic. Inductor cannot order a call with a size left unknown."""
    engine = find_engine(int(meta.communicator))
    shape = int(meta.experts), int(meta.topk), bool(meta.alignment)
    least, next_size = (engine.route_words(tokens, *shape) for tokens in (0, ROUTE_STEP))
    return least + (meta.tokens + ROUTE_STEP - 1) // ROUTE_STEP * (next_size - least)


def fake_output(output: str, like: Tensor | None, x: Tensor, **sizes: int) -> Tensor:
    """An output as C++ would allocate it, for its input `like`. Without that there is none."""
    if like is None:
        return _nothing(x)
    dims, dtype = _OUTPUTS[output]
    sizes["hidden"] = x.shape[1]
    return like.new_empty([sizes[dim] for dim in dims], dtype=dtype)


def _fake_rows(x: Tensor, rows: int, meta: OpMeta) -> tuple[Tensor, Tensor, Tensor]:
    """A dispatch's rows, their placeholder and their scales."""
    format = FORMAT_CHOICES[int(meta.format)]
    if format is None:
        return fake_output("x", x, x, rows=rows), _nothing(x), _nothing(x)
    return (
        x.new_empty(rows, x.shape[1], dtype=torch.float8_e4m3fn),
        _or_nothing(_placeholder(x, rows, meta), x),
        empty_scales(format, x, rows, bool(meta.column_major_scales)),
    )


def _nothing(like: Tensor) -> Tensor:
    """An operator cannot return None."""
    return like.new_empty(0, dtype=torch.float32)


def _or_nothing(result: Tensor | None, like: Tensor) -> Tensor:
    return _nothing(like) if result is None else result


@torch.library.custom_op("shuttle_ep::dispatch", mutates_args=())
def dispatch(
    x: Tensor, ids: Tensor, weights: Tensor | None, numbers: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Like `dispatch_again`, it gives the rows, placeholder, scales and weights first."""
    got = native_dispatch(x, ids, weights, OpMeta(*numbers))
    handle = got.handle
    return (
        got.x,
        _or_nothing(got.placeholder, x),
        _or_nothing(got.scales, x),
        _or_nothing(got.weights, x),
        handle.counts,
        # A result on the CPU, even an empty one, would split a compiled CUDA graph.
        torch.tensor(handle.host_counts, device="cpu") if handle.host_counts else _nothing(x),
        _or_nothing(handle.overflowed, x),
        *route_tensors(got),
    )


@dispatch.register_fake
def _(x: Tensor, ids: Tensor, weights: Tensor | None, numbers: Sequence[int]) -> tuple[Tensor, ...]:
    meta = OpMeta(*numbers)
    # Without `max_rows`, the call stays outside the graph.
    sizes = {"rows": meta.max_rows, "topk": meta.topk}
    return (
        *_fake_rows(x, meta.max_rows, meta),
        fake_output("row_weights" if meta.alignment else "slot_weights", weights, x, **sizes),
        fake_output("counts", x, x, local_experts=meta.local_experts),
        _nothing(x),
        fake_output("overflowed", x if meta.overflow else None, x),
        fake_output("routes", x, x, route_words=_route_words(meta)),
        fake_output("token_rows" if meta.alignment else "ids", ids, x, **sizes),
        fake_output("source_tokens", x, x, **sizes),
    )


@torch.library.custom_op("shuttle_ep::dispatch_again", mutates_args=())
def dispatch_again(
    x: Tensor, slots: Tensor | None, routes: Sequence[Tensor], numbers: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`slots` is the gradient of a combine's weights, which goes to the rows that those came from.

    In rank-major order each of a token's rows gets all of it, just as it would scales.
    """
    meta = OpMeta(*numbers)
    scales, weights = (None, slots) if meta.alignment else (slots, None)
    got = find_engine(meta.communicator).dispatch_again(
        x,
        scales,
        meta.routes(routes),
        meta.launch(),
        weights=weights,
        format=FORMAT_CHOICES[meta.format],
        column_major_scales=bool(meta.column_major_scales),
        backward=bool(meta.backward),
        clear_spare_rows=True,
    )
    of_rows = got.weights if meta.alignment else got.scales
    return (
        got.x,
        _or_nothing(_placeholder(x, len(got.x), meta), x),
        _or_nothing(got.scales if meta.format else None, x),
        _or_nothing(None if slots is None else of_rows, x),
    )


@dispatch_again.register_fake
def _(
    x: Tensor, slots: Tensor | None, routes: Sequence[Tensor], numbers: Sequence[int]
) -> tuple[Tensor, ...]:
    meta, rows = OpMeta(*numbers), routes[2].shape[0]
    sizes = {"rows": rows, "scale_columns": 0 if slots is None else slots.shape[1]}
    of_rows = "row_weights" if meta.alignment else "scales"
    return *_fake_rows(x, rows, meta), fake_output(of_rows, slots, x, **sizes)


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
    engine, handle = find_engine(meta.communicator), meta.routes(routes)
    combined = engine.combine(
        x,
        handle,
        weights,
        list(biases),
        meta.launch(),
        backward=bool(meta.backward),
        factors=factors,
        partial_sums=bool(meta.partial_sums),
    )
    return combined.x, _or_nothing(combined.weights, x)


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
    return fake_output("sums", x, x, **sizes), fake_output("token_weights", weights, x, **sizes)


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
        sums, scales, weights, meta.routes(routes), meta.launch(), factors, x
    )
    return rows, _or_nothing(of_weights, sums), _or_nothing(of_factors, sums)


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
        fake_output("x", sums, sums, **sizes),
        fake_output(
            "row_weights" if OpMeta(*numbers).alignment else "scales", slots, sums, **sizes
        ),
        fake_output("row_weights", x, sums, **sizes),
    )


for operator in (dispatch, dispatch_again, combine, combine_backward):
    _torch.keep_in_order(operator)
