"""The low-latency calls of DeepEP's `Buffer`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import shuttle_ep
from deep_ep.buffers import _forks as forks
from deep_ep.buffers._base import BufferBase, Payload, event_of
from deep_ep.buffers._scratch import Scratch
from deep_ep.utils.event import EventOverlap
from shuttle_ep import LowLatencyDispatched, LowLatencyHandle
from shuttle_ep._interop import LOW_LATENCY_COMBINE as _COMBINE
from shuttle_ep._interop import LOW_LATENCY_DISPATCH as _DISPATCH
from shuttle_ep._interop import MAX_TOPK, Activity, Launch

HandleTuple = tuple[Tensor, Tensor, int, int, int]
Hook = Callable[[], None] | None

_ASYNCHRONOUS = Launch(wait=False)

# DeepEP's five members leave no place for Shuttle's own handle, so it is an attribute of two: of
# the first tensor and of the first number. Callers copy the tensors, or supply the numbers.
_ROUTES = "_shuttle_routes"
_FOREIGN_HANDLE = (
    "the handle is not from low_latency_dispatch; pass its own, or keep its first or third member"
)

_USUAL_EXPERTS = 256
_ROOM_FOR_COUNTS = 1 << 20


class _Number(int):
    """One that can have attributes."""


class LowLatencyCalls(BufferBase):
    low_latency_mode: bool
    _rdma_scratch: Scratch

    def _reset_combine_inputs(self) -> None:
        # Memory for zero-copy inputs. The first is the next to be used.
        self._combine_inputs: list[Tensor | None] = [None, None]
        self._outgrown_inputs: list[Tensor | None] = []  # A graph may still write to them.

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Enough for any top-k. The number of experts makes no difference."""
        return shuttle_ep.staging_bytes(num_ranks, num_max_dispatch_tokens_per_rank, hidden)

    @staticmethod
    def _staging_with_masks(hinted: Any, ranks: int, local_experts: Any) -> Any:
        """Masks need room for every source's rows of each token, which the hint cannot know.

        A source returns at most a row for each of its experts, which is what callers pass as
        `num_qps_per_rank`, and DeepEP takes no top-k above 16.
        """
        if not isinstance(hinted, int) or not isinstance(local_experts, int) or hinted <= 0:
            return hinted
        rows = ranks * min(max(local_experts, -(-_USUAL_EXPERTS // ranks)), 16)
        hinted_rows = max(ranks, MAX_TOPK)
        # A 64th more covers LogFMT's bounds, which a hint for many ranks leaves out.
        scaled = max(hinted * rows // hinted_rows, hinted) * 65 // 64
        return scaled + _ROOM_FOR_COUNTS

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean. With `enable_shrink`, it masks the ranks that miss it."""
        engine = self._engine
        if not engine.masks:
            return
        x = torch.empty(0, 8, dtype=torch.bfloat16, device=engine.device)
        ids = torch.empty(0, 1, dtype=torch.int64, device=engine.device)
        engine.low_latency_dispatch(x, ids, engine.ranks, 1)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._engine.set_mask(rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        self._engine.read_masks(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Zeroing the RDMA buffer first is how DeepEP's callers say that all start afresh."""
        afresh, self._rdma_scratch.zeroed = self._rdma_scratch.zeroed, False
        (self._engine.rejoin if afresh else self._engine.clear_masks)()

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **unknown: Any,
    ) -> tuple[Payload, Tensor, HandleTuple, EventOverlap, Hook]:
        self._check_call(_DISPATCH, async_finish, return_recv_hook, unknown)
        self._rdma_scratch.zeroed = False
        format = global_scale = None
        if unknown and unknown.get("use_nvfp4"):
            format, global_scale = "nvfp4", forks.global_scale(self._engine, use_fp8, unknown)
        elif use_fp8:
            if use_ue8m0 and not round_scale:
                raise self._engine.refusal(
                    _DISPATCH, "UE8M0 holds only powers of two; pass round_scale"
                )
            format = "fp8_ue8m0" if use_ue8m0 else "fp8_power_of_two" if round_scale else "fp8"
        got = self._engine.low_latency_dispatch(
            x,
            topk_idx,
            num_experts,
            num_max_dispatch_tokens_per_rank,
            format,
            return_recv_hook,
            _ASYNCHRONOUS if async_finish else None,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            global_scale,
        )
        payload: Payload = got.x if got.scales is None else (got.x, got.scales)
        if global_scale is not None:
            payload = got.x.permute(1, 2, 0), forks.tiled_scales(got, torch.float8_e4m3fn)
        handle = _handle_of(got, num_max_dispatch_tokens_per_rank, x.shape[1], num_experts)
        return payload, got.counts, handle, event_of(got.done, async_finish, x, topk_idx), got._hook

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        per_token_scale: Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor, HandleTuple, EventOverlap, Hook]:
        """Carries rows that are already NVFP4, bit for bit. It is from SGLang's fork."""
        self._check_call(_DISPATCH, async_finish, return_recv_hook, {})
        self._rdma_scratch.zeroed = False
        scales = forks.fp4_scales(self._engine, x, x_scales, per_token_scale)
        got = self._engine.low_latency_dispatch(
            x,
            topk_idx,
            num_experts,
            num_max_dispatch_tokens_per_rank,
            "nvfp4",
            return_recv_hook,
            _ASYNCHRONOUS if async_finish else None,
            scale_layout="tiled" if swizzle_scales else "row_major",
            scales=scales,
            token_scales=per_token_scale,
        )
        view = forks.tiled_scales if swizzle_scales else forks.row_major_scales
        payload = got.x, view(got, x_scales.dtype), got.token_scales
        handle = _handle_of(got, num_max_dispatch_tokens_per_rank, 2 * x.shape[1], num_experts)
        event = event_of(got.done, async_finish, x, x_scales, topk_idx, per_token_scale)
        return payload, got.counts, handle, event, got._hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: HandleTuple,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **unknown: Any,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        self._check_call(_COMBINE, async_finish, return_recv_hook, unknown)
        routes = _routes_of(handle)
        if routes is None:
            raise self._assertion(_COMBINE, _FOREIGN_HANDLE)
        gate = None
        if unknown and unknown.get("overlap"):
            gate = forks.gate(self._engine, routes, return_recv_hook, unknown)
        if zero_copy:
            if use_logfmt:
                raise self._engine.refusal(
                    _COMBINE, "zero_copy excludes use_logfmt; pass one of them"
                )
            x = self._take_combine_input(routes, handle[3], async_finish)
        combined = self._engine.low_latency_combine(
            x,
            routes,
            topk_weights,
            topk_idx,
            out,
            "logfmt" if use_logfmt else None,
            return_recv_hook,
            _ASYNCHRONOUS if async_finish else None,
            combine_wait_recv_cost_stats,
            False,
            gate,
        )
        event = event_of(combined.done, async_finish, x, topk_idx, topk_weights)
        return combined.x, event, combined._hook

    def get_next_low_latency_combine_buffer(self, handle: HandleTuple) -> Tensor:
        """Where the experts can put their output for a `zero_copy` combine.

        It is allocated on first use, and is ordinary memory: combine reads any tensor in place.
        """
        routes = _routes_of(handle)
        if routes is None:
            raise AssertionError(f"shuttle: rank {self._engine.rank}: {_FOREIGN_HANDLE}")
        shape, strides = self._input_layout(routes, handle[3])
        memory = self._combine_inputs[0]
        if memory is None or memory.numel() < shape[0] * strides[0]:
            self._outgrown_inputs.append(memory)
            with torch.inference_mode(False):  # Or it could never be written outside that mode.
                memory = self._combine_inputs[0] = torch.empty(
                    shape[0] * strides[0], dtype=torch.bfloat16, device=self._engine.device
                )
        # Detached, or the buffer would keep the autograd graph of everything written to it.
        return memory.detach().as_strided(shape, strides)

    def _take_combine_input(self, routes: LowLatencyHandle, hidden: int, in_use: bool) -> Tensor:
        shape, strides = self._input_layout(routes, hidden)
        memory = self._combine_inputs[0]
        if memory is None or memory.numel() < shape[0] * strides[0]:
            problem = "zero_copy has no input; fill get_next_low_latency_combine_buffer first"
            raise self._engine.refusal(_COMBINE, problem)
        if in_use:  # The caller may fill the next input while this one is still being sent.
            self._combine_inputs.reverse()
        return memory.as_strided(shape, strides)

    def _input_layout(
        self, routes: LowLatencyHandle, hidden: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """DeepEP's rows are a 64th longer than their data. These are also kept aligned."""
        rows = self._engine.ranks * routes._max_tokens
        step = hidden + -(-hidden // 512) * 8
        return (routes._local_experts, rows, hidden), (rows * step, step, 1)

    def _check_call(
        self, activity: Activity, async_finish: bool, hook: bool, unknown: dict[str, Any]
    ) -> None:
        if unknown:
            forks.check_keywords(self._engine, activity, unknown)
        if not self.low_latency_mode:
            problem = "this buffer has no low-latency mode; create it with low_latency_mode=True"
            raise self._engine.refusal(activity, problem)
        if async_finish and hook:
            raise self._engine.refusal(activity, "async_finish excludes a hook; pass one of them")


def _handle_of(
    got: LowLatencyDispatched, max_tokens: int, hidden: int, experts: int
) -> HandleTuple:
    sources, number = got.source_tokens, _Number(max_tokens)
    setattr(sources, _ROUTES, got.handle)
    setattr(number, _ROUTES, got.handle)
    return sources, got.runs, number, hidden, experts


def _routes_of(handle: Any) -> LowLatencyHandle | None:
    if not isinstance(handle, (tuple, list)) or len(handle) != 5:
        return None
    return getattr(handle[0], _ROUTES, None) or getattr(handle[2], _ROUTES, None)
