"""The three steps of balancing: plan, fetch the weights, return their gradients.

`torch.compile` traces this code. As in functions.py, arguments that no operator could be given go
to the native call, which says why and tells the peers.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shuttle_ep import _native
from shuttle_ep._error import BadArgumentError, invalid_argument
from shuttle_ep._native import DEFAULT_MIN_ROWS, FETCH_WEIGHTS, RETURN_GRADIENTS, Launch
from shuttle_ep._torch import SUM_TYPES, is_traced
from shuttle_ep._training import balance_operators as operators
from shuttle_ep._training.balance_operators import BalanceMeta
from shuttle_ep._training.expert_matrix import ExpertMatrix
from shuttle_ep._training.functions import BAD, has_dims, is_recording, number, once

if TYPE_CHECKING:
    from shuttle_ep._communicator import Communicator


@dataclass(eq=False)
class Balance:
    """The replicas for one batch. Only `plan_balance` makes one; it can be used many times.

    Attributes:
        expert_ids: The physical ids, to dispatch in expert-major order.
        num_experts: The number of physical experts, for that dispatch.
        first_slot: Where a rank's slots start among its physical experts, and so in the dispatch's
            `counts`. Its own experts come first, by their local indices.
        slot_experts: int32 [ranks, replicas]: the expert in each slot, or -1.
        rows_before, rows_after: int64 [ranks]: each rank's rows without and with the replicas,
            padding included.
    """

    expert_ids: Tensor
    num_experts: int
    first_slot: int
    slot_experts: Tensor
    rows_before: Tensor
    rows_after: Tensor
    _memory: Tensor
    _meta: BalanceMeta


def plan_balance(
    comm: "Communicator",
    expert_ids: Tensor,
    *,
    num_experts: int,
    replicas: int,
    alignment: int = 1,
    min_rows: int = DEFAULT_MIN_ROWS,
    max_rows: int | None = None,
    checksum: int = 0,
    sms: int | None = None,
) -> Balance:
    """Chooses which experts to copy to which ranks of their node, and the rows of each copy.

    It is collective, and the host does not wait. The numbers, but for `sms`, are the same on every
    rank.

    Args:
        comm: The communicator that will dispatch.
        expert_ids: int32 or int64 [tokens, topk]; -1 means none, and an id may repeat.
        num_experts: Over all ranks.
        replicas: The slots of each rank.
        alignment: That of the dispatch. Rows move in multiples of it.
        min_rows: What a replica costs. On average, each must relieve a rank of this many rows
            above the mean.
        max_rows: A node in which a rank has more rows than this is balanced at any cost.
        checksum: Any number for the shapes and order of the weights that will travel. Only their
            sizes are compared otherwise.
        sms: As in `Communicator`.
    """
    counts = number(num_experts, 1), number(replicas, 1), number(alignment, 1)
    sizes = *counts, number(min_rows, 0), number(checksum, 0)
    limits = number(max_rows, 0), number(sms, 1)
    if not has_dims(comm, expert_ids, 2) or min(sizes) < 0 or BAD in limits:
        given = num_experts, replicas, alignment, min_rows, checksum, max_rows
        comm._engine.plan_balance(expert_ids, *given, Launch(sms=sms))
        raise AssertionError("the native call has raised")
    local = len(comm.local_experts(sizes[0]))
    meta = BalanceMeta(comm._engine.key, comm.ranks, comm.ranks_per_node, local, *sizes, *limits)
    if is_traced(expert_ids):
        ids, *tables = once(operators.plan_balance, expert_ids, list(meta))
    else:
        ids, *tables = operators.native_plan(expert_ids, meta)
    slot_experts, before, after, memory = tables
    first_slot = -(-meta.experts // comm.ranks)
    physical = (first_slot + meta.replicas) * comm.ranks
    return Balance(ids, physical, first_slot, slot_experts, before, after, memory, meta)


def fetch_weights(
    comm: "Communicator", weights: Tensor, balance: Balance, *, out: Tensor | None = None
) -> Tensor:
    """Gives [replicas, ...]: the weights of the experts in this rank's slots, or zeros.

    It is collective, and the host does not wait. While autograd is recording, the result's gradient
    goes back to the owners' `weights`.

    Args:
        comm: One with the ranks and nodes of the plan's.
        weights: [local experts, ...] of any dtype: one tensor of this rank's own experts.
        balance: From `plan_balance`.
        out: A tensor for the result, such as slots that layers share. It has no gradient, so
            detach `weights`, and call `return_gradients`.
    """
    try:
        meta = _meta_for(comm, balance)
        _expect_experts(comm, "weights", weights, meta.local_experts)
        backward = is_recording(weights)
        if backward and weights.dtype not in SUM_TYPES:
            raise BadArgumentError(
                f"weights of {weights.dtype} require gradients, which cannot be summed; pass"
                " bfloat16, float16 or float32, or detach them"
            )
        if out is not None:
            _expect_experts(comm, "out", out, meta.replicas, like=weights)
            if is_recording(weights, out):
                raise BadArgumentError(
                    "an input requires gradients, and a call with out has no backward pass; detach"
                    " the inputs, and call return_gradients"
                )
    except BadArgumentError as error:
        raise comm._engine.refusal(FETCH_WEIGHTS, error) from None
    form = ExpertMatrix.contiguous(weights)
    own, meta = form.flatten(weights), meta._replace(backward=int(backward))
    if backward or is_traced(own):
        slots = once(operators.fetch_weights, own, balance._memory, list(meta))
    elif out is not None and form.is_view_of(out):
        operators.native_fetch(own, balance._memory, meta, form.flatten(out))
        return out
    else:
        slots = operators.native_fetch(own, balance._memory, meta)
    return form.restore(slots) if out is None else out.copy_(form.restore(slots))


def return_gradients(
    comm: "Communicator", gradients: Tensor, balance: Balance, *, own: Tensor | None = None
) -> Tensor:
    """Gives [local experts, ...]: for each of this rank's experts, the sum of its gradients.

    It is collective, and the host does not wait. It adds as a combine does, in FP32 and in a fixed
    order, and has no gradient itself.

    Args:
        comm: One with the ranks and nodes of the plan's.
        gradients: bfloat16, float16 or float32 [replicas, ...]. Those of empty slots are not read.
        balance: From `plan_balance`.
        own: [local experts, ...]: the gradients from the rows that this rank kept, to be added.
    """
    try:
        meta = _meta_for(comm, balance)
        _expect_experts(comm, "gradients", gradients, meta.replicas)
        if own is not None:
            _expect_experts(comm, "own", own, meta.local_experts, like=gradients)
    except BadArgumentError as error:
        raise comm._engine.refusal(RETURN_GRADIENTS, error) from None
    form = ExpertMatrix.contiguous(gradients)
    slots = form.flatten(gradients.detach())
    kept = None if own is None else form.flatten(own.detach())
    if is_traced(slots):
        sums = once(operators.return_gradients, slots, kept, balance._memory, list(meta))
    else:
        sums = operators.native_return(slots, kept, balance._memory, meta)
    return form.restore(sums)


def balanced_rows(
    comm: "Communicator",
    *,
    max_tokens: int,
    topk: int,
    num_experts: int,
    replicas: int,
    alignment: int = 1,
) -> int:
    """A `max_rows` that no routing overflows, if no rank sends more than `max_tokens`.

    On one node, with as many slots as a rank has experts, it is the mean: `max_tokens * topk`, and
    padding. With a `placement`, count the fullest rank's experts for every rank in `num_experts`.
    """
    shape = max_tokens, topk, num_experts, replicas, alignment
    try:
        return _native.balanced_rows(comm.ranks, comm.ranks_per_node, *shape)
    except BadArgumentError as error:
        raise invalid_argument(comm.rank, "balanced_rows", str(error)) from None


def _meta_for(comm: "Communicator", balance: Any) -> BalanceMeta:
    if not isinstance(balance, Balance):
        raise BadArgumentError(f"the plan is a {type(balance).__name__}; pass plan_balance's own")
    return balance._meta._replace(communicator=comm._engine.key)


def _expect_experts(
    comm: "Communicator", name: str, tensor: Any, experts: int, like: Tensor | None = None
) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise BadArgumentError(f"{name} is a {type(tensor).__name__}; pass a dense tensor")
    if tensor.device != comm.device:
        raise BadArgumentError(f"{name} is on {tensor.device}; move it to {comm.device}")
    if like is None and tensor.shape[:1] != (experts,):
        raise BadArgumentError(
            f"{name} has shape {list(tensor.shape)}; it must be [{experts}, ...]"
        )
    if like is not None and (tensor.shape, tensor.dtype) != (
        (experts, *like.shape[1:]),
        like.dtype,
    ):
        raise BadArgumentError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}; it must be {like.dtype}"
            f" {[experts, *like.shape[1:]]}"
        )
