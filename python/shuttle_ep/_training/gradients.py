"""The backward passes of the operators.

The two calls are each other's transposes: the gradient of a dispatch is a combine, and that of a
combine is a dispatch on the same handle.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shuttle_ep._native import COMBINE
from shuttle_ep._startup import find_engine
from shuttle_ep._torch import is_traced
from shuttle_ep._training import operators
from shuttle_ep._training.op_meta import OpMeta


class EagerDispatch(torch.autograd.Function):
    """The dispatch operator for a call that nothing traces, at a fraction of its cost on the host.

    After the wait for counts the GPU has only the dispatch to run until the experts are launched.
    The outputs start as the operator's do, with None for the scales, which have no gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, weights: Tensor | None, meta: OpMeta) -> Any:
        got = operators.native_dispatch(x, ids, weights, meta)
        _keep_rows(ctx, meta, x, operators.route_tensors(got))
        ctx.weighted = weights is not None
        return got.x, got.placeholder, None, got.weights, got

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return _dispatch_backward(ctx, *gradients)


def _keep_rows(ctx: Any, meta: OpMeta, x: Tensor, routes: Sequence[Tensor]) -> None:
    """What the backward pass of either dispatch needs."""
    ctx.meta, ctx.hidden, ctx.dtype = meta, x.shape[1], x.dtype
    ctx.set_materialize_grads(False)  # Zeros would hide whether the E4M3 rows got a gradient.
    if meta.wait:
        ctx.save_for_backward(*_to_save(routes))
    else:
        # A hook for saved tensors, as for offloading, would read them before they are written.
        ctx.routes, ctx.ids_version = routes, routes[1]._version


def _to_save(routes: Sequence[Tensor]) -> list[Tensor]:
    """Only the length of `source_tokens` is needed, so autograd is not to notice an edit of it."""
    sources = routes[2]
    unwatched = sources if is_traced(sources) else sources.data
    return [unwatched if one is sources else one for one in routes]


def _kept_routes(ctx: Any) -> list[Tensor]:
    return list(ctx.saved_tensors if ctx.meta.wait else ctx.routes)


def _refusal(ctx: Any, problem: str) -> Exception:
    return find_engine(int(ctx.meta.communicator)).refusal(COMBINE, problem)


def _rows_gradient(
    ctx: Any, of_x: Tensor | None, of_placeholder: Tensor | None, sources: Tensor
) -> Tensor:
    """A rank that made no use of its rows still takes part in the combine."""
    if ctx.meta.format and of_x is not None:
        raise _refusal(
            ctx,
            "a gradient has reached a dispatch's E4M3 rows, and autograd has rounded it to that"
            " type; use dequantize(), or return the gradient for the placeholder. Rows that leave"
            " a compiled graph count as having one, so detach those",
        )
    gradient = of_placeholder if ctx.meta.format else of_x
    if gradient is None:
        return sources.new_zeros(sources.shape[0], ctx.hidden, dtype=ctx.dtype)
    return gradient


def _weights_gradient(ctx: Any, given: Tensor | None, targets: Tensor) -> Tensor:
    if given is None:
        shape = targets.shape[:1] if ctx.meta.alignment else targets.shape
        return targets.new_zeros(shape, dtype=torch.float32)
    if ctx.meta.alignment:
        return given
    if not ctx.meta.wait and targets._version != ctx.ids_version:
        problem = "the backward pass needs dispatch's expert_ids, which were edited; edit a copy"
        raise _refusal(ctx, problem)
    return given.masked_fill(targets < 0, 0)  # Dispatch gave a constant there.


def _keep_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, _, weights, numbers = inputs
    _keep_rows(ctx, OpMeta(*numbers), x, output[-3:])
    ctx.weighted = weights is not None
    ctx.mark_non_differentiable(output[2])


def _dispatch_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
    of_x, of_placeholder, _, of_weights = gradients[:4]
    routes, numbers = _kept_routes(ctx), list(ctx.meta.for_gradients())
    rows = _rows_gradient(ctx, of_x, of_placeholder, routes[2])
    weights = _weights_gradient(ctx, of_weights, routes[1]) if ctx.weighted else None
    x, slots = operators.combine(rows, None, weights, [], routes, numbers)
    return x, None, slots if ctx.weighted else None, None


def _keep_dispatch_again(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, slots, routes, numbers = inputs
    _keep_rows(ctx, OpMeta(*numbers), x, routes)
    ctx.weights_shape = None if slots is None else output[3].shape
    ctx.mark_non_differentiable(output[2])


def _dispatch_again_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
    routes, numbers = _kept_routes(ctx), list(ctx.meta.for_gradients())
    rows = _rows_gradient(ctx, gradients[0], gradients[1], routes[2])
    weights = None if ctx.weights_shape is None else gradients[3]
    if ctx.weights_shape is not None and weights is None:  # Other ranks may have used theirs.
        weights = rows.new_zeros(ctx.weights_shape, dtype=torch.float32)
    x, slots = operators.combine(rows, None, weights, [], routes, numbers)
    return x, None if weights is None else slots, [None] * len(routes), None


def _keep_combine(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, factors, weights, biases, routes, numbers = inputs
    ctx.meta = OpMeta(*numbers)
    ctx.rows, ctx.weighted, ctx.biases = x.shape[0], weights is not None, len(biases)
    learned = factors is not None and factors.requires_grad
    ctx.save_for_backward(x if learned else None, factors, *_to_save(routes))


def _combine_backward(ctx: Any, sums: Tensor, slots: Tensor | None) -> tuple[Any, ...]:
    x, factors, *routes = ctx.saved_tensors
    slots, numbers = slots if ctx.weighted else None, list(ctx.meta.for_gradients())
    if factors is not None and not torch.is_grad_enabled():
        rows, of_weights, of_factors = operators.combine_backward(
            sums, slots, factors, x, routes, numbers
        )
    else:
        rows, _, _, of_weights = operators.dispatch_again(sums, slots, routes, numbers)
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


operators.dispatch.register_autograd(_dispatch_backward, setup_context=_keep_dispatch)
operators.dispatch_again.register_autograd(
    _dispatch_again_backward, setup_context=_keep_dispatch_again
)
operators.combine.register_autograd(_combine_backward, setup_context=_keep_combine)
