"""The steps of balancing as PyTorch operators, on matrices with a row for each expert.

Fetching weights and returning gradients are each other's transposes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shuttle_ep import _torch
from shuttle_ep._native import Launch
from shuttle_ep._startup import find_engine
from shuttle_ep._training.op_meta import NONE
from shuttle_ep._training.operators import fake_output

_Tables = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class BalanceMeta(NamedTuple):
    """A plan's options as numbers, as `OpMeta` has a dispatch's."""

    communicator: int
    ranks: int
    ranks_per_node: int
    local_experts: int
    experts: int
    replicas: int
    alignment: int
    min_rows: int
    checksum: int
    max_rows: int
    sms: int
    backward: int = 0  # Whether autograd is recording a fetch.

    def launch(self) -> Launch:
        return Launch(sms=None if self.sms == NONE else self.sms)


def native_plan(ids: Tensor, meta: BalanceMeta) -> _Tables:
    max_rows = None if meta.max_rows == NONE else meta.max_rows
    numbers = meta.experts, meta.replicas, meta.alignment, meta.min_rows, meta.checksum
    return find_engine(meta.communicator).plan_balance(ids, *numbers, max_rows, meta.launch())


def native_fetch(
    own: Tensor, memory: Tensor, meta: BalanceMeta, out: Tensor | None = None
) -> Tensor:
    return find_engine(meta.communicator).fetch_weights(
        own, memory, meta.experts, meta.replicas, out, bool(meta.backward), meta.launch()
    )


def native_return(slots: Tensor, own: Tensor | None, memory: Tensor, meta: BalanceMeta) -> Tensor:
    return find_engine(meta.communicator).return_gradients(
        slots, own, memory, meta.experts, meta.replicas, meta.launch()
    )


@torch.library.custom_op("shuttle_ep::plan_balance", mutates_args=())
def plan_balance(ids: Tensor, numbers: Sequence[int]) -> _Tables:
    return native_plan(ids, BalanceMeta(*numbers))


@plan_balance.register_fake
def _(ids: Tensor, numbers: Sequence[int]) -> tuple[Tensor, ...]:
    meta = BalanceMeta(*numbers)
    engine = find_engine(int(meta.communicator))
    sizes = {
        "tokens": ids.shape[0],
        "topk": ids.shape[1],
        "ranks": meta.ranks,
        "replicas": meta.replicas,
        "route_words": engine.balance_words(int(meta.experts), int(meta.replicas)),
    }
    names = "physical_ids", "slot_experts", "rank_rows", "rank_rows", "routes"
    return tuple(fake_output(name, ids, ids, **sizes) for name in names)


@torch.library.custom_op("shuttle_ep::fetch_weights", mutates_args=())
def fetch_weights(own: Tensor, memory: Tensor, numbers: Sequence[int]) -> Tensor:
    return native_fetch(own, memory, BalanceMeta(*numbers))


@fetch_weights.register_fake
def _(own: Tensor, memory: Tensor, numbers: Sequence[int]) -> Tensor:
    return fake_output("slots", own, own, replicas=BalanceMeta(*numbers).replicas)


@torch.library.custom_op("shuttle_ep::return_gradients", mutates_args=())
def return_gradients(
    slots: Tensor, own: Tensor | None, memory: Tensor, numbers: Sequence[int]
) -> Tensor:
    return native_return(slots, own, memory, BalanceMeta(*numbers))


@return_gradients.register_fake
def _(slots: Tensor, own: Tensor | None, memory: Tensor, numbers: Sequence[int]) -> Tensor:
    local = BalanceMeta(*numbers).local_experts
    return fake_output("expert_gradients", slots, slots, local_experts=local)


def _keep_plan(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, memory, ctx.numbers = inputs
    ctx.save_for_backward(memory)


def _fetch_backward(ctx: Any, slots: Tensor) -> tuple[Any, ...]:
    return return_gradients(slots, None, ctx.saved_tensors[0], ctx.numbers), None, None


fetch_weights.register_autograd(_fetch_backward, setup_context=_keep_plan)

for operator in (plan_balance, fetch_weights, return_gradients):
    _torch.keep_in_order(operator)
