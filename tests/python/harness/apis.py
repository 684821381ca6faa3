"""`shuttle_ep` and `deep_ep` behind one face, for what must hold under both."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch

import shuttle_ep

both_apis = pytest.mark.parametrize("api", ["shuttle_ep", "deep_ep"])


class Received(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    sources: torch.Tensor
    counts: list | None
    handle: Any


class Packed(NamedTuple):
    """A low-latency dispatch's result. `receive` does nothing if the call had no hook."""

    x: torch.Tensor
    scales: torch.Tensor | None
    counts: torch.Tensor
    sources: torch.Tensor
    runs: torch.Tensor
    handle: Any
    receive: Callable
    token_scales: torch.Tensor | None = None


class Summed(NamedTuple):
    """A low-latency combine's result. Only `shuttle_ep` with masks gives `incomplete`."""

    x: torch.Tensor
    receive: Callable
    incomplete: torch.Tensor | None = None


class ShuttleEnd:
    def __init__(self, comm):
        self.comm = comm
        self.close = comm.close
        self.settle = comm.synchronize

    def dispatch(self, x, ids, weights, experts, max_rows=None, wait=True):
        got = self.comm.dispatch(x, ids, weights, num_experts=experts, max_rows=max_rows, wait=wait)
        got.wait()
        handle = got.handle
        return Received(
            got.x, got.expert_ids, got.weights, handle.source_tokens, handle.host_counts, handle
        )

    def dispatch_again(self, x, handle):
        return self.comm.dispatch(x, handle=handle).x

    def combine(self, x, handle, wait=True):
        combined = self.comm.combine(x, handle, wait=wait)
        combined.wait()
        return combined.x

    def low_latency_dispatch(self, x, ids, experts, max_tokens, **options):
        got = self.comm.low_latency_dispatch(
            x, ids, num_experts=experts, max_tokens=max_tokens, **options
        )
        got.wait()
        places = got.counts, got.source_tokens, got.runs
        return Packed(got.x, got.scales, *places, got.handle, got.receive, got.token_scales)

    def low_latency_combine(self, x, ids, weights, handle, **options):
        combined = self.comm.low_latency_combine(x, handle, weights, expert_ids=ids, **options)
        combined.wait()
        return Summed(combined.x, combined.receive, combined.incomplete)

    def set_mask(self, rank, masked=True):
        self.comm.set_mask(rank, masked)

    def clear_masks(self):
        self.comm.clear_masks()

    def masks(self):
        return self.comm.masks()


class DeepEnd:
    def __init__(self, buffer, rank):
        self.buffer = buffer
        self.close = buffer.destroy
        self._rank = rank

    def dispatch(self, x, ids, weights, experts, max_rows=None, wait=True):
        *got, counts, handle, event = self.buffer.dispatch(
            x,
            **layout_arguments(self.buffer, ids, experts),
            topk_idx=ids,
            topk_weights=weights,
            num_worst_tokens=max_rows or 0,
            async_finish=not wait,
        )
        sources = handle[3 if len(handle) == 6 else 8]
        with event:
            return Received(*got, sources, None if max_rows else counts, handle)

    def dispatch_again(self, x, handle):
        return self.buffer.dispatch(x, handle)[0]

    def combine(self, x, handle, wait=True):
        combined, _, event = self.buffer.combine(x, handle, async_finish=not wait)
        with event:
            return combined

    def low_latency_dispatch(self, x, ids, experts, max_tokens, fp8=None, hook=False, wait=True):
        *results, event, receive = self.buffer.low_latency_dispatch(
            x,
            ids,
            max_tokens,
            experts,
            use_fp8=fp8 is not None,
            round_scale=fp8 in ("power_of_two", "ue8m0"),
            use_ue8m0=fp8 == "ue8m0",
            async_finish=not wait,
            return_recv_hook=hook,
        )
        with event:
            return as_packed(*results, receive)

    def low_latency_combine(
        self, x, ids, weights, handle, out=None, logfmt=False, hook=False, wait=True
    ):
        combined, event, receive = self.buffer.low_latency_combine(
            x, ids, weights, handle, logfmt, async_finish=not wait, return_recv_hook=hook, out=out
        )
        with event:
            return Summed(combined, receive or _nothing)

    def set_mask(self, rank, masked=True):
        self.buffer.low_latency_update_mask_buffer(rank, masked)

    def clear_masks(self):
        self.buffer.low_latency_clean_mask_buffer()

    def masks(self):
        status = torch.full((self._rank.size,), -1, dtype=torch.int32, device=self._rank.device)
        self.buffer.low_latency_query_mask_buffer(status)
        return status

    def settle(self):
        """Raises any failure so far. A Buffer does that only in a call, so make a local one."""
        self._rank.synchronize()
        ids = torch.zeros(1, 1, dtype=torch.int64, device=self._rank.device)
        self.buffer.get_dispatch_layout(ids, 1)


def as_packed(payload, counts, handle, hook=None):
    """From the results of `Buffer.low_latency_dispatch`."""
    x, scales = payload if isinstance(payload, tuple) else (payload, None)
    return Packed(x, scales, counts, *handle[:2], handle, hook or _nothing)


def _nothing():
    pass


def layout_arguments(buffer, ids, experts):
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    return {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_node,
        "is_token_in_rank": in_rank,
        "num_tokens_per_expert": per_expert,
    }


@contextlib.contextmanager
def connect(rank, api, **options):
    if api == "shuttle_ep":
        with rank.communicator(**options) as comm:
            yield ShuttleEnd(comm)
    else:
        with rank.buffer(**options) as buffer:
            yield DeepEnd(buffer, rank)


def connect_low_latency(rank, api, max_tokens=8, hidden=2048, topk=2, staging=None, **options):
    """By default with no heap, and with no more staging than the shape needs."""
    if staging is None:
        staging = shuttle_ep.staging_bytes(rank.size, max_tokens, hidden, topk)
    if api == "shuttle_ep":
        mode = {"staging_bytes": staging}
    else:
        mode = {"num_rdma_bytes": staging, "low_latency_mode": True}
    return connect(rank, api, **{"heap_bytes": 0} | mode | options)
