"""How long the host takes to queue one eager low-latency call."""

import contextlib
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shuttle_ep import Communicator, LowLatencyCombined, LowLatencyDispatched
from shuttle_ep.cli.bench.low_latency import DISPATCHES, USUAL, LowLatencyOperations
from shuttle_ep.cli.common.formats import Format
from shuttle_ep.cli.common.ranks import LocalRanks

# A burst must stay far below the thousand or so launches after which CUDA makes the host wait.
_CALLS_PER_BURST = 25
_BURSTS = 5


@dataclass(frozen=True)
class HostCost:
    """The slowest rank's medians. These names are the keys of the JSON."""

    operation: str
    api: str
    microseconds: float
    microseconds_with_hook: float  # The call and its hook together.


@dataclass(frozen=True)
class _Eager:
    name: str
    call: Callable[[bool], Any]  # It takes whether to use a hook, and then also runs that.
    check: Callable[[Any], object]


def measure_host_costs(
    local_ranks: LocalRanks, comm: Communicator, operations: LowLatencyOperations
) -> list[HostCost]:
    """Through Shuttle's `deep_ep` if every rank has it, and otherwise through `comm`."""
    deep_ep = _shuttles_deep_ep()
    api, calls = "shuttle_ep", _through_shuttle_ep(comm, operations)
    if all(local_ranks.gather(deep_ep is not None)):
        api, calls = "deep_ep", _through_deep_ep(deep_ep, operations)
    return [
        HostCost(eager.name, api, _time(local_ranks, eager, False), _time(local_ranks, eager, True))
        for eager in calls
    ]


def _time(local_ranks: LocalRanks, eager: _Eager, hook: bool) -> float:
    samples = []
    for _ in range(_BURSTS):
        local_ranks.barrier()
        for _ in range(_CALLS_PER_BURST):
            start = time.perf_counter()
            result = None  # Freeing the last result is part of the cost.
            result = eager.call(hook)
            samples.append(time.perf_counter() - start)
    local_ranks.barrier()
    eager.check(result)
    seconds: float = max(local_ranks.gather(statistics.median(samples[_CALLS_PER_BURST:])))
    return round(seconds * 1e6, 1)


def _shuttles_deep_ep() -> Any:
    with contextlib.suppress(Exception):  # DeepEP itself has many ways to refuse an import.
        module = importlib.import_module("deep_ep")
        if module.__version__.endswith("+shuttle"):
            return module
    return None


def _through_shuttle_ep(comm: Communicator, operations: LowLatencyOperations) -> Iterator[_Eager]:
    def call(run: Callable[..., Any], hook: bool) -> Any:
        result = run(hook=hook)
        if hook:
            result.receive()
        return result

    for one in operations.build([comm], USUAL):
        yield _Eager(one.name, functools.partial(call, one.runs[0]), one.checks[0])


def _through_deep_ep(deep_ep: Any, operations: LowLatencyOperations) -> Iterator[_Eager]:
    (reference,) = operations.references
    x, ids, weights = reference.batch.x, reference.batch.ids, reference.batch.weights
    max_tokens, experts = operations.max_tokens, operations.workload.experts
    buffer = deep_ep.Buffer(
        dist.group.WORLD,
        num_rdma_bytes=operations.staging_bytes(),
        low_latency_mode=True,
        explicitly_destroy=True,
        enable_shrink=operations.masks,
    )

    def dispatch(format: Format | None, hook: bool) -> Any:
        result = buffer.low_latency_dispatch(
            x, ids, max_tokens, experts, use_fp8=format == "fp8", return_recv_hook=hook
        )
        if hook:
            result[-1]()
        return result

    def check_dispatch(format: Format | None, result: Any) -> None:
        payload, counts, handle, _, _ = result
        rows, scales = (payload, None) if format is None else payload
        got = LowLatencyDispatched(rows, scales, counts, handle[0], handle[1], handle, None, None)
        reference.check_dispatch(got, format)

    def combine(hook: bool) -> Any:
        result = buffer.low_latency_combine(output, ids, weights, handle, return_recv_hook=hook)
        if hook:
            result[-1]()
        return result

    def check_combine(result: Any) -> None:
        reference.check_combine(LowLatencyCombined(result[0], None, None))

    *dispatch_names, combine_name = USUAL
    try:
        for name in dispatch_names:
            format = DISPATCHES[name]
            yield _Eager(
                name, functools.partial(dispatch, format), functools.partial(check_dispatch, format)
            )
        handle = dispatch(None, False)[2]
        output = reference.expert_output()
        yield _Eager(combine_name, combine, check_combine)
    finally:
        buffer.destroy()
