"""The ways to time a call, and the copy rate that gives the floor."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shuttle_ep import Communicator, LowLatencyDispatched
from shuttle_ep.cli.common.ranks import LocalRanks

Run = Callable[..., Any]  # One rank's call. It takes the call's keywords, and returns the result.
Parts = list[float]  # The seconds that each part of a call took. Most timers know of one.

_WARM_UPS = 2


class Timer:
    """A process per rank: wall time per call in a back-to-back loop, host work included."""

    method = "eager"

    def __init__(self, local_ranks: LocalRanks, repeats: int, calls_per_loop: int = 1) -> None:
        self._local_ranks = local_ranks
        self._repeats = repeats
        self._calls_per_loop = calls_per_loop
        self.turns = 1  # The ranks that run one after another within a time.

    def time(self, runs: Sequence[Run], advance: Callable[[], None]) -> tuple[Parts, list[Any]]:
        """The slowest rank's medians, and the results of the last call."""
        samples = []
        results: list[Any] = []
        for _ in range(self.steps()):
            _spoil(results)
            samples.append(self._sample(runs, results))
            advance()
        medians = [statistics.median(part) for part in zip(*samples[_WARM_UPS:], strict=True)]
        return max(self._local_ranks.gather(medians), key=sum), results

    def call_once(self, runs: Sequence[Run]) -> None:
        """Untimed, and with no other call that moves bytes."""
        runs[0]()

    def steps(self) -> int:
        """How often `time` calls `advance`."""
        return _WARM_UPS + self._repeats

    def _sample(self, runs: Sequence[Run], results: list[Any]) -> Parts:
        return [_loop(self._local_ranks, lambda: _call(runs[0], results), self._calls_per_loop)]


class GraphTimer(Timer):
    """A process per rank: time per call while each replays a graph of back-to-back calls."""

    method = "graph"

    def __init__(self, local_ranks: LocalRanks, repeats: int) -> None:
        super().__init__(local_ranks, repeats, calls_per_loop=50)
        self._graph: torch.cuda.CUDAGraph | None = None

    def time(self, runs: Sequence[Run], advance: Callable[[], None]) -> tuple[Parts, list[Any]]:
        try:
            return super().time(runs, advance)
        finally:
            self._graph = None

    def _sample(self, runs: Sequence[Run], results: list[Any]) -> Parts:
        if self._graph is None:
            self._graph = self._capture(runs[0], results)
        self._local_ranks.barrier()
        self._graph.replay()  # Ranks leave a barrier many calls apart; this brings them in step.
        start = _mark()
        self._graph.replay()
        end = _mark()
        end.synchronize()
        return [_seconds(start, end) / self._calls_per_loop]

    def _capture(self, run: Run, results: list[Any]) -> torch.cuda.CUDAGraph:
        """Every replay writes to the tensors that this leaves in `results`."""
        run()  # Whatever a first call sets up must not be captured.
        self._local_ranks.barrier()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(self._calls_per_loop):
                _call(run, results)
        return graph


class _GatedTimer(Timer):
    """Device time. L2 is flushed, and a gate kernel holds back all queued calls."""

    def __init__(self, local_ranks: LocalRanks, repeats: int) -> None:
        super().__init__(local_ranks, repeats)
        cache_bytes = torch.cuda.get_device_properties(local_ranks.device).L2_cache_size
        self._flush = torch.empty(4 * cache_bytes, dtype=torch.uint8, device=local_ranks.device)
        self._gate_cycles = 4_000_000

    def _queue(
        self, runs: Sequence[Run], results: list[Any], start: torch.cuda.Event
    ) -> list[torch.cuda.Event]:
        """Makes every rank's call, and returns the event that ends each part."""
        raise NotImplementedError

    def _start(self) -> torch.cuda.Event:
        return _mark()

    def call_once(self, runs: Sequence[Run]) -> None:
        self._queue(runs, [], _mark())

    def _sample(self, runs: Sequence[Run], results: list[Any]) -> Parts:
        while self._gate_cycles < 1 << 33:
            results.clear()
            self._local_ranks.barrier()
            self._flush.zero_()
            torch.cuda._sleep(self._gate_cycles)
            start = self._start()
            ends = self._queue(runs, results, start)
            held = not start.query()
            ends[-1].synchronize()
            parts = list(itertools.starmap(_seconds, itertools.pairwise([start, *ends])))
            everyone = self._local_ranks.gather(parts if held else None)
            if None not in everyone:
                slowest: Parts = max(everyone, key=sum)
                return slowest
            self._gate_cycles *= 2  # It opened too soon.
        raise RuntimeError("the host waits for the GPU in every call; unset CUDA_LAUNCH_BLOCKING")


class FoldedTimer(_GatedTimer):
    """A stream per rank: device time from a common start until the last rank is done."""

    method = "folded"

    def _queue(
        self, runs: Sequence[Run], results: list[Any], start: torch.cuda.Event
    ) -> list[torch.cuda.Event]:
        results.extend(run(after=start, wait=False) for run in runs)
        for result in results:
            result.wait()
        return [_mark()]


class InStepTimer(_GatedTimer):
    """A process per rank: device time from a common start until the last rank is done.

    Processes leave a barrier on the host far apart, so an empty dispatch behind the gate serves as
    one on the device. What skew it leaves counts as time, since every rank waits for the last.
    """

    method = "in_step"

    def __init__(self, local_ranks: LocalRanks, repeats: int, comm: Communicator) -> None:
        super().__init__(local_ranks, repeats)
        self._comm = comm
        self._token = torch.zeros(1, 8, dtype=torch.bfloat16, device=local_ranks.device)
        self._nowhere = torch.full((1, 1), -1, device=local_ranks.device)

    def _start(self) -> torch.cuda.Event:
        comm = self._comm
        comm.dispatch(self._token, self._nowhere, num_experts=comm.ranks, max_rows=1, sms=1)
        return _mark()

    def _queue(
        self, runs: Sequence[Run], results: list[Any], start: torch.cuda.Event
    ) -> list[torch.cuda.Event]:
        results.append(runs[0]())
        return [_mark()]


class InTurnTimer(_GatedTimer):
    """One stream: device time of all ranks' low-latency sends, and then of all their receives."""

    method = "in_turn"

    def __init__(self, local_ranks: LocalRanks, repeats: int) -> None:
        super().__init__(local_ranks, repeats)
        self.turns = len(local_ranks.ranks)

    def _queue(
        self, runs: Sequence[Run], results: list[Any], start: torch.cuda.Event
    ) -> list[torch.cuda.Event]:
        results.extend(run(hook=True) for run in runs)
        sent = _mark()
        for result in results:
            result.receive()
        return [sent, _mark()]


def copy_rate(local_ranks: LocalRanks) -> float:
    """Bytes read plus bytes written per second: of all GPUs, or all CPU processes at once."""
    if local_ranks.device.type == "cuda":
        cards, rank = local_ranks.cards(), local_ranks.ranks[0]
        size = 1536 << 20 if cards.index(cards[rank]) == rank else 0  # One process per card.
    else:
        size = max((256 << 20) // len(local_ranks.gather(None)), 32 << 20)
    source = torch.randint(0, 256, (size,), dtype=torch.uint8, device=local_ranks.device)
    target = torch.empty_like(source)
    samples = [_loop(local_ranks, lambda: target.copy_(source), 10) for _ in range(5)]
    seconds: float = max(local_ranks.gather(statistics.median(samples[1:])))
    return 2 * local_ranks.total([size]) / seconds


def _loop(local_ranks: LocalRanks, call: Callable[[], object], calls: int) -> float:
    local_ranks.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    local_ranks.synchronize()
    return (time.perf_counter() - start) / calls


def _call(run: Run, results: list[Any]) -> None:
    results.clear()  # First, so that its memory can serve again.
    results.append(run())


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    return float(start.elapsed_time(end)) / 1e3


def _spoil(results: list[Any]) -> None:
    """So that a later call which gets the same memory cannot pass on what it finds there."""
    for result in results:
        if not isinstance(result, LowLatencyDispatched):
            result.x.view(torch.uint8).fill_(0xFF)
            continue
        # Of x only the used rows, which are a small part of it.
        rows = torch.arange(result.x.shape[1], device=result.x.device)
        result.x.view(torch.uint8)[(rows < result.counts[:, None]).nonzero(as_tuple=True)] = 0xFF
        for tensor in (result.scales, result.counts, result.source_tokens, result.runs):
            if tensor is not None:
                tensor.fill_(-1)
