"""DeepEP's `ElasticBuffer`: its life cycle, its queries, and the arguments of its calls."""

from typing import Any

import torch
from torch import Tensor

from deep_ep._C import EventHandle
from deep_ep.buffers import _elastic_calls as calls
from deep_ep.buffers._base import BufferBase, Payload, event_of, unless_set
from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._plan import Ranks
from deep_ep.buffers._runtime import Runtime
from deep_ep.buffers._summation import PartialSums, combine, expect_same_flags
from deep_ep.utils.event import EventOverlap
from shuttle_ep._interop import (
    COMBINE,
    DISPATCH,
    MAX_TOPK,
    Activity,
    Engine,
    Launch,
    OpenCall,
    as_group,
    round_up,
)

__all__ = ["EPHandle", "ElasticBuffer"]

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
            heap_bytes=unless_set("SHUTTLE_HEAP_BYTES", num_bytes - num_cpu_bytes),
            timeout=unless_set("SHUTTLE_TIMEOUT", num_gpu_timeout_secs),
            resizable_results=True,
        )
        self.runtime = Runtime(engine)
        self.num_rdma_ranks, self.num_nvlink_ranks = engine.nodes, engine.ranks_per_node
        self.num_scaleup_ranks = engine.ranks_per_node if allow_hybrid_mode else engine.ranks
        self.num_scaleout_ranks = engine.ranks // self.num_scaleup_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(engine.rank, self.num_scaleup_ranks)
        in_nodes = engine.nodes == 1 or (allow_hybrid_mode and allow_multiple_reduction)
        self._sums = PartialSums(allow_multiple_reduction, in_nodes)
        self._ranks = Ranks(engine.rank, engine.ranks, self.num_scaleup_ranks)
        self._default_sms = _SMS_BESIDE_COMPUTE if prefer_overlap_with_compute else _SMS_ALONE
        if engine.stream is not None:
            present = torch.cuda.get_device_properties(engine.device).multi_processor_count
            self._default_sms = min(self._default_sms, present // 2 * 2)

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
        copies = min(as_group(group).size, num_topk or MAX_TOPK)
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
        return self._default_sms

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
        with engine.open(DISPATCH, Launch(sms=1)) as call:
            calls.barrier(engine, call)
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
        engine, expand = self._engine, bool(do_expand)
        statistics = cumulative_local_expert_recv_stats
        # Anything but a pair goes on as data, to be checked as such.
        data, scales = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)
        column_major = scales is not None and bool(use_tma_aligned_col_major_sf)
        inputs = data, scales, topk_weights, column_major
        if handle is not None:
            given = num_experts, expert_alignment, num_max_tokens_per_rank
            rerouted = topk_idx is not None or statistics is not None or bool(do_cpu_sync)
            self._check_inherited(handle, given, rerouted)
        elif topk_idx is None or num_experts is None:
            problem = "there is no routing; pass topk_idx and num_experts, or a handle"
            raise self._assertion(DISPATCH, problem)

        sms = num_sms or (self._default_sms if handle is None else handle.num_sms)
        events = previous_event, previous_event_before_epilogue
        overlaps = async_with_compute_stream or allocate_on_comm_stream
        with self._open(DISPATCH, events, overlaps, sms) as call:
            if handle is not None:
                got, plan = calls.dispatch_again(engine, call, self._ranks, inputs, handle, expand)
            else:
                assert topk_idx is not None and num_experts is not None
                max_tokens = num_max_tokens_per_rank
                shape = (
                    num_experts,
                    1 if expert_alignment is None else expert_alignment,
                    self.num_max_tokens_per_rank if max_tokens is None else max_tokens,
                )
                got, plan = calls.dispatch(
                    engine,
                    call,
                    self._ranks,
                    inputs,
                    topk_idx,
                    shape,
                    expand,
                    host_waits=do_cpu_sync is None or bool(do_cpu_sync),
                    statistics=statistics,
                    copy_ids=do_handle_copy,
                )
            done = call.done()
            if handle is None:
                handle = EPHandle._of(plan, sms, done, None if do_handle_copy else topk_idx)
        payload = got.x if got.scales is None else (got.x, got.scales)
        event = event_of(done, async_with_compute_stream)
        return payload, got.expert_ids, got.weights, handle, event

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
        if not isinstance(handle, EPHandle):
            raise self._foreign_handle(COMBINE, handle)
        events = previous_event, previous_event_before_epilogue
        overlaps = async_with_compute_stream or allocate_on_comm_stream
        with self._open(COMBINE, events, overlaps, num_sms or handle.num_sms) as call:
            sums, weights = combine(
                self._engine, call, self._ranks, x, handle, topk_weights, bias, self._sums
            )
            done = call.done()
        return sums, weights, event_of(done, async_with_compute_stream)

    def _foreign_handle(self, activity: Activity, handle: object) -> Exception:
        problem = f"the handle is a {type(handle).__name__}; pass dispatch's EPHandle"
        return self._assertion(activity, problem)

    def _check_inherited(self, handle: object, given: tuple[Any, ...], rerouted: bool) -> None:
        if not isinstance(handle, EPHandle):
            raise self._foreign_handle(DISPATCH, handle)
        if rerouted:
            problem = "a handle fixes the routing; pass no topk_idx, statistics or do_cpu_sync"
            raise self._assertion(DISPATCH, problem)
        names = "num_experts", "expert_alignment", "num_max_tokens_per_rank"
        for name, value, inherited in zip(names, given, handle._shape(), strict=True):
            if value not in (None, inherited):
                problem = f"{name} is {value} but the handle's is {inherited}; leave it out"
                raise self._assertion(DISPATCH, problem)

    def _open(
        self, activity: Activity, events: tuple[Any, Any], overlaps: bool, sms: int
    ) -> OpenCall:
        engine = self._engine
        if engine.stream is None:  # SMs are not threads: a CPU rank keeps to one.
            return engine.open(activity)
        found = []
        for event in events:
            handle = event.event if isinstance(event, EventOverlap) else event
            if handle is not None and not isinstance(handle, EventHandle):
                problem = f"an event is a {type(handle).__name__}; pass one from capture()"
                raise self._assertion(activity, problem)
            found.append(None if handle is None else handle._event)
        after, before_results = found
        # An overlapped call runs wholly on the communication stream; `event_of` joins it.
        overlaps = overlaps or after is not None
        if before_results is not None:  # Peers write the results, so no last pass could wait alone.
            stream = engine.stream if overlaps else torch.cuda.current_stream(engine.device)
            before_results.wait(stream)
        launch = Launch(after=after, wait=not overlaps, allocate_on_comm_stream=overlaps, sms=sms)
        return engine.open(activity, launch)
