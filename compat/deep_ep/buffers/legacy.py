"""DeepEP's `Buffer`: its life cycle and its normal mode."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from deep_ep._C import Config, EventHandle
from deep_ep.buffers._base import Payload, event_of, unless_set
from deep_ep.buffers._low_latency import LowLatencyCalls
from deep_ep.buffers._runtime import Runtime
from deep_ep.buffers._scratch import Scratch
from deep_ep.utils.event import EventOverlap
from shuttle_ep import Handle
from shuttle_ep._interop import (
    COMBINE,
    DISPATCH,
    LAYOUT,
    Activity,
    Engine,
    Launch,
    Routes,
    as_group,
    reinterpret,
)

HandleTuple = tuple[Tensor, ...]
DispatchResults = tuple[
    Payload, Tensor | None, Tensor | None, list[int] | None, HandleTuple | None, EventOverlap
]

_SOURCE_BYTES = 8  # Of a row of member 7, in a handle across nodes.


class Buffer(LowLatencyCalls):
    """One rank's end of an expert-parallel group.

    `num_nvl_bytes` is the size of its heap and, with `low_latency_mode`, `num_rdma_bytes` that of
    its staging memory. In that mode the first `dispatch` or `combine` makes the heap, which a
    buffer that only decodes never needs.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,  # SGLang passes it to its own fork of DeepEP.
    ) -> None:
        if group is None and comm is None:
            raise ValueError("shuttle: Buffer: there are no ranks; pass `group` or `comm`")
        self._reset_combine_inputs()
        self.group = comm if group is None else group
        members = as_group(self.group)
        self.rank = members.rank
        self.group_size = members.size
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink

        staging_bytes = num_rdma_bytes if low_latency_mode else 0
        masks = bool(enable_shrink and low_latency_mode)
        if masks:
            staging_bytes = self._staging_with_masks(staging_bytes, members.size, num_qps_per_rank)
        self._engine = Engine(
            members,
            heap_bytes=unless_set("SHUTTLE_HEAP_BYTES", num_nvl_bytes),
            defer_heap=low_latency_mode,
            staging_bytes=staging_bytes,
            # False is only DeepEP's default, and so leaves it to detection.
            allow_mnnvl=unless_set("SHUTTLE_ALLOW_MNNVL", True)
            if allow_mnnvl or use_fabric
            else None,
            resizable_results=True,
            masks=masks,
        )
        self._nvl_scratch = Scratch(num_nvl_bytes, self._engine.device)
        self._rdma_scratch = Scratch(num_rdma_bytes, self._engine.device)
        self.runtime = Runtime(self._engine)

    def _drop_scratch(self) -> None:
        self._nvl_scratch.memory = self._rdma_scratch.memory = None
        self._reset_combine_inputs()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 payloads can be sent, which they always can."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        if new_num_sms % 2 != 0:
            raise AssertionError(f"shuttle: set_num_sms: {new_num_sms} is odd; pass an even number")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        receive = 256 if num_ranks <= 8 else 288 if num_ranks <= 64 else 480
        return Config(Buffer.num_sms, 6, receive, 6, 128)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Buffer.get_dispatch_config(num_ranks)

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """A view of scratch memory of the buffer's size, which is allocated on first use.

        Shuttle keeps no signal or result in it, so writing to it is always safe. Zeroing the whole
        view does not count as a use.
        """
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        available = (total - offset) // dtype.itemsize
        count = available if size is None else math.prod(size)
        if offset < 0 or offset % dtype.itemsize != 0 or not 0 <= count <= available:
            raise AssertionError(
                f"shuttle: rank {self.rank}: get_local_buffer_tensor: {count} of {dtype} at offset"
                f" {offset} do not lie aligned within {total} bytes; ask for a part of the buffer"
            )
        scratch = self._rdma_scratch if use_rdma_buffer else self._nvl_scratch
        if size is None:
            return scratch.lazy_view(dtype, offset, count)
        return scratch.view(dtype, offset, count).view(tuple(size))

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        launch = self._launch(LAYOUT, None, previous_event, async_finish, allocate_on_comm_stream)
        got = self._engine.layout(topk_idx, num_experts, launch)
        event = event_of(got.done, async_finish)
        return (
            got.tokens_per_rank,
            got.tokens_per_node,
            got.tokens_per_expert,
            got.token_in_rank,
            event,
        )

    def dispatch(
        self,
        x: Payload,
        handle: HandleTuple | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> DispatchResults:
        launch = self._launch(
            DISPATCH, config, previous_event, async_finish, allocate_on_comm_stream
        )
        # Anything but a pair goes on as data, to be checked as such.
        data, scales = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)
        counts = members = None
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise self._assertion(DISPATCH, "a handle fixes the routing; pass no top-k with it")
            got = self._engine.dispatch_again(data, scales, self._routes(DISPATCH, handle), launch)
        elif (
            num_tokens_per_rank is None
            or is_token_in_rank is None
            or not isinstance(num_tokens_per_expert, Tensor)
        ):
            raise self._assertion(
                DISPATCH,
                "the layout is incomplete; pass num_tokens_per_rank, is_token_in_rank and"
                " num_tokens_per_expert from get_dispatch_layout, or a handle",
            )
        else:
            self._check_options(topk_idx, topk_weights, expert_alignment, num_worst_tokens)
            got = self._engine.dispatch(
                data,
                scales,
                topk_idx,
                topk_weights,
                num_tokens_per_expert.numel(),
                launch,
                max_rows=num_worst_tokens or None,
                token_in_rank=is_token_in_rank,
                tokens_per_expert=num_tokens_per_expert,
                counts=False,
                source_ends=True,
            )
            counts = got.handle.host_counts or []
            if expert_alignment > 1:
                step = int(expert_alignment)  # `round_up` would cost a frame for each expert.
                counts = [count + -count % step for count in counts]
            members = self._handle_members(got.handle, is_token_in_rank)
        payload = got.x if got.scales is None else (got.x, got.scales)
        event = event_of(got.done, async_finish)
        return payload, got.expert_ids, got.weights, counts, members, event

    def combine(
        self,
        x: Tensor,
        handle: HandleTuple,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        launch = self._launch(
            COMBINE, config, previous_event, async_finish, allocate_on_comm_stream
        )
        routes = self._routes(COMBINE, handle)
        combined = self._engine.combine(x, routes, topk_weights, bias, launch)
        return combined.x, combined.weights, event_of(combined.done, async_finish)

    def internode_dispatch(
        self,
        x: Payload,
        handle: HandleTuple | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> DispatchResults:
        """`dispatch`, which crosses nodes by itself. This one needs a `config`."""
        layout = (
            num_tokens_per_rank,
            num_tokens_per_rdma_rank,
            is_token_in_rank,
            num_tokens_per_expert,
        )
        streams = previous_event, async_finish, allocate_on_comm_stream
        self._require_config(DISPATCH, config)
        return self.dispatch(
            x, handle, *layout, topk_idx, topk_weights, expert_alignment, 0, config, *streams
        )

    def internode_combine(
        self,
        x: Tensor,
        handle: HandleTuple,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """`combine`, which crosses nodes by itself. This one needs a `config`."""
        streams = previous_event, async_finish, allocate_on_comm_stream
        self._require_config(COMBINE, config)
        return self.combine(x, handle, topk_weights, bias, config, *streams)

    def _require_config(self, activity: Activity, config: Config | None) -> None:
        if config is None:
            name = activity.name
            problem = f"internode_{name} has no config; pass one, or call {name} instead"
            raise self._assertion(activity, problem)

    def _launch(
        self,
        activity: Activity,
        config: Any,
        previous_event: Any,
        async_finish: bool,
        allocate_on_comm_stream: bool,
    ) -> Launch | None:
        if config is not None and not isinstance(config, Config):
            raise self._assertion(activity, f"config is a {type(config).__name__}; pass a Config")
        if self._engine.stream is None:
            return None  # SMs are not threads: a CPU rank keeps to one.
        # A bare EventHandle has no `event`, and so means no event, as it does to DeepEP.
        after = getattr(getattr(previous_event, "event", None), "_event", None)
        sms = Buffer.num_sms if config is None else config._num_sms
        return Launch(
            after=after,
            wait=not async_finish,
            allocate_on_comm_stream=allocate_on_comm_stream,
            sms=sms or None,
        )

    def _check_options(self, ids: Any, weights: Any, alignment: Any, worst: Any) -> None:
        if (ids is None) != (weights is None):
            problem = "only one of topk_idx and topk_weights is given; pass both or neither"
        elif worst and ids is None:
            problem = "num_worst_tokens marks unused rows by their ids; pass topk_idx with it"
        elif not isinstance(alignment, Integral) or int(alignment) < 1:
            problem = f"expert_alignment is {alignment!r}; pass a positive integer"
        else:
            return
        raise self._engine.refusal(DISPATCH, problem)

    def _handle_members(self, handle: Handle, is_token_in_rank: Tensor) -> HandleTuple:
        """DeepEP's members 0, 3 and 4, or across nodes 0, 6 and 7, which no later call reads.

        Member 1 is Shuttle's routes, and the shape of member 2 gives their tokens and rows. As
        tensors, they survive whatever a caller does to save or copy a handle's members.
        """
        memory, sources, ends = handle._memory, handle.source_tokens, handle._source_ends
        assert ends is not None
        sizes = reinterpret(memory, (handle.tokens, handle.rows, 0), (0, 0, 1), 0)
        if self._engine.nodes == 1:
            return ends, memory, sizes, sources, is_token_in_rank, sizes
        rows = memory.new_zeros((handle.rows, _SOURCE_BYTES), dtype=torch.uint8)
        return is_token_in_rank, memory, *[sizes] * 4, ends[:, self.rank], rows, sources, sizes

    def _routes(self, activity: Activity, members: Any) -> Routes:
        length = 6 if self._engine.nodes == 1 else 10
        if isinstance(members, (tuple, list)) and len(members) == length:
            memory, sizes = members[1:3]
            if isinstance(memory, Tensor) and isinstance(sizes, Tensor) and sizes.dim() == 3:
                tokens, rows, _ = sizes.shape
                return Routes(memory, tokens, rows)
        raise self._assertion(
            activity, "the handle is not a tuple from dispatch on these nodes; pass dispatch's own"
        )
