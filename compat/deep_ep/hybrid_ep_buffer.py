"""`HybridEPBuffer`, from DeepEP's hybrid-ep branch: its life cycle and its calls' arguments."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from deep_ep.buffers import _hybrid_calls as calls
from deep_ep.buffers._hybrid_calls import HybridHandle
from deep_ep.buffers._routing import Slots
from shuttle_ep import Error
from shuttle_ep._interop import (
    ANY,
    COMBINE,
    DISPATCH,
    Activity,
    BadArgumentError,
    Engine,
    Launch,
    as_group,
    checked_number,
)

__all__ = ["HybridEPBuffer", "indices_to_map"]

_MAX_SIZE = 2**31 - 2


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """The routing map and the dense weights. It is local, and skips ids that name no expert."""
    _check_indices(topk_idx, topk_weights, num_of_tokens, num_of_experts)
    slots = Slots(topk_idx, num_of_experts)
    routing_map = slots.scatter(torch.ones_like(topk_idx, dtype=torch.bool))
    if topk_weights is None:
        return routing_map, None
    return routing_map, slots.scatter(topk_weights.float(), add=True)


def _check_indices(ids: Any, weights: Any, tokens: int, experts: Any) -> None:
    """It calls no C++, so that `torch.compile` can trace it."""
    if not isinstance(ids, Tensor):
        problem = f"topk_idx is a {type(ids).__name__}; pass a tensor"
    elif ids.is_floating_point():  # Most likely the weights, which `topk` returns first.
        problem = f"topk_idx has dtype {ids.dtype}; pass integers, and the weights after them"
    elif ids.dim() != 2 or len(ids) != tokens:
        problem = f"topk_idx has shape {list(ids.shape)}; it must be [{tokens}, any]"
    elif weights is not None and not isinstance(weights, Tensor):
        problem = f"topk_weights is a {type(weights).__name__}; pass a tensor or None"
    elif weights is not None and weights.shape != ids.shape:
        problem = f"topk_weights has shape {list(weights.shape)}; it must be {list(ids.shape)}"
    elif experts is None or experts < 1:
        problem = f"num_of_experts is {experts}; pass their number over all ranks"
    else:
        return
    raise Error(f"shuttle: indices_to_map: {problem}", "invalid_argument")


@dataclass(slots=True)
class BufferConfig:
    """The largest sizes so far. Callers read them, but no memory depends on them."""

    hidden_dim: int
    max_num_of_tokens_per_rank: int
    num_of_experts_per_rank: int

    def grow(self, hidden: int, tokens: int, local_experts: int) -> None:
        self.hidden_dim = max(self.hidden_dim, hidden)
        self.max_num_of_tokens_per_rank = max(self.max_num_of_tokens_per_rank, tokens)
        self.num_of_experts_per_rank = max(self.num_of_experts_per_rank, local_experts)


class HybridEPBuffer:
    """One rank's end of an expert-parallel group. Its calls follow the current stream.

    Any batch works with any sizes. Of the arguments after those, only the SMs of dispatch and of
    combine and `use_mnnvl` have an effect. The rest are named since callers inspect the signature.
    """

    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        members = as_group(group)
        self.group = group
        self.rank = members.rank
        self.group_size = members.size
        # Expert-major rows gain nothing from a heap.
        self._engine = Engine(members, heap_bytes=0, allow_mnnvl=use_mnnvl, resizable_results=True)
        try:
            config = BufferConfig(
                checked_number("hidden_dim", hidden_dim, 0, _MAX_SIZE),
                checked_number(
                    "max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0, _MAX_SIZE
                ),
                checked_number("num_local_experts", num_local_experts, 0, _MAX_SIZE),
            )
        except BadArgumentError as error:  # After the start-up, so that no peer waits in it.
            refusal = self._engine.refusal(Activity("HybridEPBuffer"), error)
            self._engine.close()
            raise refusal from None
        self.configurer = SimpleNamespace(buffer_config=config)
        on_gpu = self._engine.stream is not None  # SMs are not threads: a CPU rank keeps to one.
        self._dispatch_launch, self._combine_launch = (
            Launch(sms=sms) if sms and on_gpu else None
            for sms in (num_sms_dispatch_api, num_sms_combine_api)
        )

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | Tensor | None = None,
        pad_multiple: int | None = None,
        handle: HybridHandle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, HybridHandle]:
        """Gives the rows by expert, their weights and scales, the padded counts and a handle.

        The handle's last member is 1 if `non_blocking` dropped rows. With a `handle`, the routing
        and the counts are those of the dispatch that made it.
        """
        engine, rows = self._engine, num_permuted_tokens
        with engine.open(DISPATCH, self._dispatch_launch) as call:
            if num_dispatched_tokens is not None:
                _warn_deprecated("num_dispatched_tokens", "leave it out")
            if use_host_meta is not None:
                _warn_deprecated("use_host_meta", "pass its opposite as non_blocking")
                non_blocking = not use_host_meta

            routes = None if handle is None else calls.plan_of(handle, pad_multiple, rows).routes
            tokens = ANY if routes is None else routes.tokens
            x, scales = calls.take_payload(call, hidden, scaling_factor, use_fp8, tokens)
            tokens, channels = x.shape
            given = probs, topk_idx, topk_weights
            if routes is None:
                slots, weights = calls.take_routing(
                    engine, call, tokens, routing_map, probs, topk_idx, num_of_experts
                )
                calls.expect_local_experts(num_of_experts_per_rank, slots.experts, engine.ranks)
                if weights is None:
                    weights = calls.take_weights(call, slots, *given, routing_map is None)
                got, handle = calls.dispatch(
                    engine, call, (x, scales, weights), slots, rows, pad_multiple, non_blocking
                )
            else:
                calls.expect_local_experts(num_of_experts_per_rank, routes._experts, engine.ranks)
                weights = None
                if probs is not None or topk_weights is not None:
                    slots = Slots.planned(engine, call, routes)
                    weights = calls.take_weights(call, slots, *given, routed_by_ids=False)
                got = engine.dispatch_again(x, scales, routes, call, weights=weights)
        assert handle is not None
        counts = handle[0].counts
        self.configurer.buffer_config.grow(channels, tokens, counts.shape[0])
        return got.x, got.weights, got.scales, counts, handle

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: HybridHandle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Gives each token's unweighted sum, and the rows' `probs` as [tokens, experts]."""
        engine = self._engine
        with engine.open(COMBINE, self._combine_launch) as call:
            if num_dispatched_tokens is not None:
                _warn_deprecated("num_dispatched_tokens", "leave it out")
            return calls.combine(engine, call, hidden, probs, calls.plan_of(handle, pad_multiple))


def _warn_deprecated(name: str, remedy: str) -> None:
    warnings.warn(f"{name} is deprecated; {remedy}", DeprecationWarning, stacklevel=3)
