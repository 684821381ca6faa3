"""The handle of `ElasticBuffer`, which shows a dispatch's plan under DeepEP's names."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from deep_ep.buffers._plan import Plan
from shuttle_ep._interop import is_capturing

_Value = TypeVar("_Value")


class _Derived(Generic[_Value]):
    """An attribute that is worked out from the plan when it is first read, unless assigned."""

    def __init__(self, derive: Callable[[Plan], _Value]) -> None:
        self._derive = derive

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, handle: "EPHandle", value: _Value) -> None:
        vars(handle)[self._name] = value

    def __get__(self, handle: "EPHandle", owner: type | None = None) -> _Value:
        if handle is None:
            return self
        value: _Value
        if self._name in vars(handle):
            value = vars(handle)[self._name]
        else:
            value = handle._derived(self._name, self._derive)
        return value


class EPHandle:
    """A dispatch's routing, as plain data. It can be used any number of times and in any order.

    Shuttle's kernels need none of DeepEP's tables, so a caller who reads none pays for none, and
    one who edits them changes nothing else. A handle that the caller constructs has no plan: each
    call makes one from its ids, and gets the same rows as the dispatch did.
    """

    topk_idx = _Derived(lambda plan: plan.ids.clone())
    num_recv_tokens = _Derived(Plan.received_tokens)
    num_expanded_tokens = _Derived(Plan.expanded_rows)
    num_recv_tokens_per_expert_list = _Derived(Plan.aligned_counts)
    psum_num_recv_tokens_per_scaleup_rank = _Derived(Plan.scaleup_ends)
    psum_num_recv_tokens_per_expert = _Derived(Plan.expert_ends)
    num_unaligned_recv_tokens_per_expert = _Derived(lambda plan: plan.routes.counts.clone())
    recv_src_metadata = _Derived(Plan.metadata)
    dst_buffer_slot_idx = _Derived(Plan.slot_placeholder)
    token_metadata_at_forward = _Derived(Plan.hybrid_placeholder)
    channel_linked_list = _Derived(Plan.hybrid_placeholder)

    _plan: Plan | None = None
    _tables: dict[str, Any]  # Those derived so far.
    _ready: torch.cuda.Event | None = None  # Follows the dispatch and the making of those.
    _captured = False

    def __init__(
        self,
        do_expand: bool,
        num_experts: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
        topk_idx: Tensor,
        num_recv_tokens: int,
        num_expanded_tokens: int,
        num_recv_tokens_per_expert_list: list[int],
        psum_num_recv_tokens_per_scaleup_rank: Tensor,
        psum_num_recv_tokens_per_expert: Tensor,
        num_unaligned_recv_tokens_per_expert: Tensor,
        recv_src_metadata: Tensor,
        dst_buffer_slot_idx: Tensor,
        token_metadata_at_forward: Tensor | None,
        channel_linked_list: Tensor | None,
    ) -> None:
        self.do_expand = do_expand
        self.num_experts = num_experts
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_sms = num_sms
        self.topk_idx = topk_idx
        self.num_recv_tokens = num_recv_tokens
        self.num_expanded_tokens = num_expanded_tokens
        self.num_recv_tokens_per_expert_list = num_recv_tokens_per_expert_list
        self.psum_num_recv_tokens_per_scaleup_rank = psum_num_recv_tokens_per_scaleup_rank
        self.psum_num_recv_tokens_per_expert = psum_num_recv_tokens_per_expert
        self.num_unaligned_recv_tokens_per_expert = num_unaligned_recv_tokens_per_expert
        self.recv_src_metadata = recv_src_metadata
        self.dst_buffer_slot_idx = dst_buffer_slot_idx
        self.token_metadata_at_forward = token_metadata_at_forward
        self.channel_linked_list = channel_linked_list
        self._tables = {}

    @classmethod
    def _of(
        cls, plan: Plan, sms: int, ready: torch.cuda.Event | None, callers_ids: Tensor | None
    ) -> "EPHandle":
        handle = cls.__new__(cls)
        handle.do_expand = plan.expanded
        handle.num_experts = plan.routes._experts
        handle.expert_alignment = plan.alignment
        handle.num_max_tokens_per_rank = plan.max_tokens
        handle.num_sms = sms
        handle._plan, handle._tables, handle._ready = plan, {}, ready
        if callers_ids is not None:
            vars(handle)["topk_idx"] = callers_ids
        if plan.ids.is_cuda and is_capturing():
            handle._captured = True
            # Each replay writes these two, so a caller can keep them as it does any result.
            handle._tables["topk_idx"] = plan.ids
            handle._tables["num_unaligned_recv_tokens_per_expert"] = plan.routes.counts
        return handle

    def __copy__(self) -> "EPHandle":
        copy = type(self).__new__(type(self))
        vars(copy).update(vars(self), _tables=dict(self._tables))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """For a deep copy or a pickle. No event can be copied, and no replay updates the copy."""
        self._wait()
        return vars(self) | {"_ready": None, "_captured": False}

    def _shape(self) -> tuple[int, int, int]:
        """What a call inherits: the number of experts, their alignment and the most tokens."""
        if (plan := self._plan) is None:
            return self.num_experts, self.expert_alignment, self.num_max_tokens_per_rank
        return plan.routes._experts, plan.alignment, plan.max_tokens

    def _derived(self, name: str, derive: Callable[[Plan], _Value]) -> _Value:
        plan = self._plan
        assert plan is not None  # Without one, every attribute has been assigned.
        self._wait()
        value: _Value
        if name in self._tables:
            value = self._tables[name]
            return value
        with torch.inference_mode(False):  # It may later be saved for a backward pass.
            value = derive(plan)
        on_gpu = plan.ids.is_cuda
        # A replay changes the plan under a kept table, and a capture computes none.
        if not (self._captured or (on_gpu and is_capturing())):
            self._tables[name] = value
            if on_gpu and isinstance(value, Tensor):
                self._ready = torch.cuda.current_stream(value.device).record_event()
        return value

    def _wait(self) -> None:
        # No wait can cross the edge of a capture, and the caller must have joined the call by then.
        if self._ready is not None and self._captured == is_capturing():
            self._ready.wait()
