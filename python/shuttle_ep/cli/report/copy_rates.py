"""What a link carries without Shuttle. All links of the kind are busy at once, as in a call."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from shuttle_ep.cli.common.ranks import LocalRanks

_GPU_BYTES, _CPU_BYTES = 256 << 20, 32 << 20
_SAMPLES, _COPIES_PER_SAMPLE = 5, 4
_ROUND_TRIPS = 100
_GATE_CYCLES = 40_000_000  # Long enough for the host to queue those.


@dataclass(frozen=True)
class CopyRate:
    """Of the slowest link. These names are keys of the JSON."""

    method: str
    gb_per_second: float  # In each direction, with both busy.
    # Only the link to host memory has the rest.
    to_host_gb_per_second: float | None = None  # With the other direction idle.
    from_host_gb_per_second: float | None = None
    round_trip_microseconds: float | None = None


def through_host(local_ranks: LocalRanks) -> CopyRate:
    """Collective."""
    cards, rank, device = local_ranks.cards(), local_ranks.ranks[0], local_ranks.device
    copies = cards.index(cards[rank]) == rank  # One process for each GPU.
    size = _GPU_BYTES if copies else 8
    on_gpu = [torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(2)]
    on_host = [torch.zeros(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    out = functools.partial(_copy, on_host[0], on_gpu[0], torch.cuda.Stream())
    back = functools.partial(_copy, on_gpu[1], on_host[1], torch.cuda.Stream())

    def rate(*directions: Callable[[], None]) -> float:
        queued = list(directions) if copies else []
        return _rate(local_ranks, _GPU_BYTES, queued, local_ranks.synchronize)

    rates = rate(out, back), rate(out), rate(back)
    latency = _round_trip(on_gpu[0][:8], on_host[0][:8]) if copies else 0.0
    method = "cudaMemcpyAsync to and from pinned memory at once"
    return CopyRate(method, *rates, round(max(local_ranks.gather(latency)) * 1e6, 2))


def _round_trip(on_gpu: Tensor, on_host: Tensor) -> float:
    """Device time of a copy out and the copy back, which waits for it."""
    samples = []
    for _ in range(_SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_GATE_CYCLES)
        start.record()
        for _ in range(_ROUND_TRIPS):
            on_host.copy_(on_gpu, non_blocking=True)
            on_gpu.copy_(on_host, non_blocking=True)
        end.record()
        end.synchronize()
        samples.append(float(start.elapsed_time(end)) / 1e3 / _ROUND_TRIPS)
    return statistics.median(samples)


def between_peers(node: LocalRanks) -> CopyRate | None:
    """Collective over a node. None if its first rank sees no other of its GPUs.

    That rank makes all copies. If each made its own, every GPU would have the contexts of several
    processes, which take turns.
    """
    cards = node.cards()
    visible = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    gpus = [one for one in visible if str(torch.cuda.get_device_properties(one).uuid) in cards]
    if node.gather(len(gpus))[0] < 2:
        return None
    gpus = gpus if node.is_leader else []
    pages = _GPU_BYTES >> 12, 1 << 12  # So that every part is aligned.
    sources, targets = (
        [torch.zeros(pages, dtype=torch.uint8, device=gpu) for gpu in gpus] for _ in range(2)
    )

    def synchronize() -> None:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    def rate(peers: int) -> float:
        """Each GPU sends equal parts to the next `peers`."""
        copies: list[Callable[[], None]] = []
        for sender, part in itertools.product(range(len(gpus)), range(peers)):
            receiver = (sender + 1 + part) % len(gpus)
            source = sources[sender].tensor_split(peers)[part]
            target = targets[receiver].tensor_split(peers)[part]
            # PyTorch makes a copy wait for the current stream of the target's GPU too.
            streams = torch.cuda.Stream(gpus[receiver]), torch.cuda.Stream(gpus[sender])
            copies.append(functools.partial(_copy, target, source, *streams))
        return _rate(node, _GPU_BYTES, copies, synchronize)

    # Behind a switch one peer can take all of a GPU's rate. With direct links it takes all peers.
    best = max(rate(1), rate(len(gpus) - 1))
    return CopyRate("cudaMemcpyAsync from every GPU to its peers at once", best)


def between_nodes(local_ranks: LocalRanks, ranks_per_node: int) -> CopyRate:
    """Collective. Each rank sends along its rail to the next node, and receives from the last."""
    on_gpu = local_ranks.device.type == "cuda"
    size, library = (_GPU_BYTES, "NCCL") if on_gpu else (_CPU_BYTES, "Gloo")
    group = dist.new_group(backend=library.lower())
    rank, count = local_ranks.ranks[0], dist.get_world_size()
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=local_ranks.device)

    def exchange() -> None:
        operations = [
            dist.P2POp(dist.isend, sent, (rank + ranks_per_node) % count, group),
            dist.P2POp(dist.irecv, received, (rank - ranks_per_node) % count, group),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    rate = _rate(local_ranks, size, [exchange], local_ranks.synchronize)
    dist.destroy_process_group(group)
    return CopyRate(f"{library}'s send and receive on every rank at once", rate)


def _copy(target: Tensor, source: Tensor, *streams: torch.cuda.Stream) -> None:
    with torch.cuda.stream(streams[0]), torch.cuda.stream(streams[-1]):
        target.copy_(source, non_blocking=True)


def _rate(
    local_ranks: LocalRanks,
    size: int,
    copies: list[Callable[[], None]],
    synchronize: Callable[[], None],
) -> float:
    """GB/s, where `copies` together put `size` bytes on each link."""
    samples = []
    for _ in range(1 + _SAMPLES):  # The first sets up connections and mappings.
        synchronize()
        local_ranks.barrier()
        start = time.perf_counter()
        for copy in copies * _COPIES_PER_SAMPLE:
            copy()
        synchronize()
        samples.append((time.perf_counter() - start) / _COPIES_PER_SAMPLE)
    seconds: float = max(local_ranks.gather(statistics.median(samples[1:])))
    return round(size / seconds / 1e9, 3)
