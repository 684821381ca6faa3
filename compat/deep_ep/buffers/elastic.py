"""DeepEP's `ElasticBuffer`: its life cycle, its queries, and the arguments of its calls."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from deep_ep._C import EventHandle
from deep_ep.buffers import _elastic_calls as calls
from deep_ep.buffers._base import BufferBase, Payload, event_of, split_payload, unless_set
from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._plan import Shape
from deep_ep.buffers._runtime import Runtime
from deep_ep.buffers._summation import PartialSums, combine, expect_same_flags
from deep_ep.utils.event import EventOverlap
from shuttle_ep import _native
from shuttle_ep._call import Call
from shuttle_ep._engine import Engine
from shuttle_ep._group import as_group
from shuttle_ep._network import NetworkOptions
from shuttle_ep._numbers import round_up

__all__ = ["EPHandle", "ElasticBuffer"]

_Result = TypeVar("_Result")

_GRANULE = 2 << 20
_SMS_BESIDE_COMPUTE = 16  # Shuttle's own default.
_SMS_ALONE = 64


class ElasticBuffer(BufferBase):
    """One rank's end of an expert-parallel group. `num_bytes` is the size of its heap.

    Any batch works with any size. Rows always come in the order that `deterministic` asks for.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        members = as_group(group)
        expect_same_flags(
            members,
            allow_hybrid_mode=bool(allow_hybrid_mode),
            allow_multiple_reduction=bool(allow_multiple_reduction),
        )
        if num_bytes is None:
            hint = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
            num_bytes = hint + num_cpu_bytes
        self.group = group
        self.rank_idx = members.rank
        self.num_ranks = members.size
        self.num_bytes = num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (65 if allow_hybrid_mode else 17)
        self.explicitly_destroy = explicitly_destroy

        self._engine = engine = Engine(
            members,
            unless_set("SHUTTLE_HEAP_BYTES", num_bytes - num_cpu_bytes),
            0,
            unless_set("SHUTTLE_TIMEOUT", num_gpu_timeout_secs),
            None,
            False,
            NetworkOptions(),
            resizable_results=True,
        )
        self.runtime = Runtime(engine)
        self.num_rdma_ranks, self.num_nvlink_ranks = engine.nodes, engine.ranks_per_node
        self.num_scaleup_ranks = engine.ranks_per_node if allow_hybrid_mode else engine.ranks
        self.num_scaleout_ranks = engine.ranks // self.num_scaleup_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(engine.rank, self.num_scaleup_ranks)
        in_nodes = engine.nodes == 1 or (allow_hybrid_mode and allow_multiple_reduction)
        self._sums = PartialSums(allow_multiple_reduction, in_nodes)
        self._most_sms: int = _SMS_ALONE
        if engine.stream is not None:
            present = torch.cuda.get_device_properties(engine.device).multi_processor_count
            self._most_sms = present // 2 * 2

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """A heap for one BF16 result, on a rank that is a quarter above the most even load."""
        copies = min(as_group(group).size, num_topk or _native.MAX_TOPK)
        return round_up(num_max_tokens_per_rank * copies * hidden * 5 // 2, _GRANULE) or _GRANULE

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """What a call takes with `num_sms=0`. It does not depend on the arguments."""
        sms = _SMS_BESIDE_COMPUTE if self.prefer_overlap_with_compute else _SMS_ALONE
        return min(sms, self._most_sms)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """What DeepEP would ask for. It has no effect on Shuttle's network."""
        wanted = 16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9)
        return min(wanted, self.num_allocated_qps)

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Later work on the current stream follows every rank's earlier work on its own."""
        engine = self._engine
        if with_cpu_sync and engine.stream is not None:
            torch.cuda.synchronize(engine.device)
        engine.run("dispatch", (None, True, False, 1), calls.barrier)
        if with_cpu_sync:
            engine.synchronize()

    def dispatch(
        self,
        x: Payload,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Payload, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        statistics = cumulative_local_expert_recv_stats
        cargo = calls.Cargo(
            *split_payload(x), topk_weights, bool(do_expand), bool(use_tma_aligned_col_major_sf)
        )
        work: Callable[[Call], calls.Received]
        if handle is None:
            sms = num_sms or self.get_theoretical_num_sms(0, 0)
            if topk_idx is None or num_experts is None:
                problem = "there is no routing; pass topk_idx and num_experts, or a handle"
                raise self._assertion("dispatch", problem)
            shape = self._shape(num_experts, expert_alignment, num_max_tokens_per_rank)
            host_waits = do_cpu_sync is None or bool(do_cpu_sync)

            def work(call: Call) -> calls.Received:
                return calls.dispatch(
                    call, cargo, topk_idx, shape, statistics, host_waits, do_handle_copy, sms
                )
        else:
            shape = self._shape_of("dispatch", handle)
            sms = num_sms or handle.num_sms
            if topk_idx is not None or statistics is not None or do_cpu_sync:
                problem = "a handle fixes the routing; pass no topk_idx, statistics or do_cpu_sync"
                raise self._assertion("dispatch", problem)
            self._check_inherited(shape, num_experts, expert_alignment, num_max_tokens_per_rank)

            def work(call: Call) -> calls.Received:
                return calls.dispatch_again(call, cargo, handle, shape)

        events = previous_event, previous_event_before_epilogue
        overlaps = async_with_compute_stream or allocate_on_comm_stream
        payload, ids, weights, routes, done = self._run("dispatch", work, events, overlaps, sms)
        return payload, ids, weights, routes, _finish(done, async_with_compute_stream)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        shape = self._shape_of("combine", handle)
        combined = self._run(
            "combine",
            lambda call: combine(call, x, handle, shape, topk_weights, bias, self._sums),
            (previous_event, previous_event_before_epilogue),
            async_with_compute_stream or allocate_on_comm_stream,
            num_sms or handle.num_sms,
        )
        return combined.x, combined.weights, _finish(combined.done, async_with_compute_stream)

    def _shape(self, experts: int, alignment: int | None, max_tokens: int | None) -> Shape:
        return Shape(
            self.rank_idx,
            self.num_ranks,
            self.num_scaleup_ranks,
            experts,
            1 if alignment is None else alignment,
            self.num_max_tokens_per_rank if max_tokens is None else max_tokens,
        )

    def _shape_of(self, activity: str, handle: object) -> Shape:
        if not isinstance(handle, EPHandle):
            problem = f"the handle is a {type(handle).__name__}; pass dispatch's EPHandle"
            raise self._assertion(activity, problem)
        if handle._plan is not None:
            return handle._plan.shape
        return self._shape(
            handle.num_experts, handle.expert_alignment, handle.num_max_tokens_per_rank
        )

    def _check_inherited(self, shape: Shape, *given: int | None) -> None:
        names = "num_experts", "expert_alignment", "num_max_tokens_per_rank"
        values = shape.experts, shape.alignment, shape.max_tokens
        for name, value, inherited in zip(names, given, values, strict=True):
            if value not in (None, inherited):
                problem = f"{name} is {value} but the handle's is {inherited}; leave it out"
                raise self._assertion("dispatch", problem)

    def _run(
        self,
        activity: str,
        work: Callable[[Call], _Result],
        events: tuple[Any, Any],
        overlaps: bool,
        sms: int,
    ) -> _Result:
        if self._engine.stream is None:  # SMs are not threads: a CPU rank keeps to one.
            return self._engine.run(activity, (None, True, False, None), work)
        after, before_results = (self._cuda_event(activity, event) for event in events)
        overlaps = overlaps or after is not None

        def gated_work(call: Call) -> _Result:
            if before_results is not None:
                before_results.wait()  # Peers write the results, so no last pass could wait alone.
            return work(call)

        # An overlapped call runs wholly on the communication stream; `_finish` joins it.
        return self._engine.run(activity, (after, not overlaps, overlaps, sms), gated_work)

    def _cuda_event(self, activity: str, event: Any) -> torch.cuda.Event | None:
        handle = event.event if isinstance(event, EventOverlap) else event
        if handle is not None and not isinstance(handle, EventHandle):
            problem = f"an event is a {type(handle).__name__}; pass one from capture()"
            raise self._assertion(activity, problem)
        return None if handle is None else handle._event


def _finish(done: torch.cuda.Event | None, asynchronous: bool) -> EventOverlap:
    if done is not None and not asynchronous:
        done.wait()
    return event_of(done, asynchronous)
