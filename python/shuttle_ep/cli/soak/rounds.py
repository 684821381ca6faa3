"""The job that makes the rounds of both modes, and stops at the first lap with a wrong element."""

import contextlib
from dataclasses import dataclass
from random import Random

from shuttle_ep import Communicator
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.common.ranks import Fleet
from shuttle_ep.cli.common.replay import replayable
from shuttle_ep.cli.soak.lap import Lap, draw_shapes, staging_bytes
from shuttle_ep.cli.soak.progress import Progress
from shuttle_ep.cli.soak.tally import Tally

_HEAP_BYTES = 512 << 20
# The reference costs a few hundred kernels per lap, however long that is.
_LOW_LATENCY_LAP = {"cpu": 100, "cuda": 1000}
_THROUGHPUT_LAP = {"cpu": 50, "cuda": 200}
_REPLAYS = {"cpu": 2, "cuda": 125}  # Of a lap's shapes. A capture takes as long as about ten.
_REPLAYS_PER_AUDIT = 25  # Only an audit makes the host wait.
_MOST_FAULTS_SHOWN = 8


@dataclass(frozen=True)
class Rounds:
    low_latency: int
    throughput: int
    ranks: int
    seed: int

    def __call__(self, fleet: Fleet) -> bool:
        hardware = display.describe_hardware(fleet, self.ranks)
        with contextlib.ExitStack() as stack:
            (without_heap,) = stack.enter_context(fleet.connect([0]))
            nodes = Nodes.of(without_heap)
            sizes = [_HEAP_BYTES], staging_bytes(self.ranks, nodes.size)
            (with_heap,) = stack.enter_context(fleet.connect(*sizes))
            if fleet.leads:
                print(f"{hardware}; {nodes.describe()}; seed {self.seed}", flush=True)
            try:
                _Run(fleet, "low-latency", self.low_latency, self.seed).low_latency(with_heap)
                run = _Run(fleet, "throughput", self.throughput, self.seed)
                run.throughput([with_heap, without_heap])
            except WrongResultError:  # Every rank has it.
                if fleet.leads:
                    raise
                return False
        return True


class _Run:
    """The rounds of one mode."""

    def __init__(self, fleet: Fleet, mode: str, total: int, seed: int) -> None:
        self._fleet = fleet
        self._mode = mode
        self._total = total
        self._done = 0
        self._random = Random(f"{mode} {seed}")
        self._tally = Tally(fleet.device)
        self._progress = Progress(f"{mode} rounds", total, fleet.leads)

    def low_latency(self, comm: Communicator) -> None:
        while left := self._total - self._done:
            rounds = min(left, _LOW_LATENCY_LAP[comm.device.type])
            self._replay(comm, rounds, min(left // rounds, _REPLAYS[comm.device.type]))

    def throughput(self, comms: list[Communicator]) -> None:
        while left := self._total - self._done:
            rounds = min(left, _THROUGHPUT_LAP[comms[0].device.type])
            shapes = draw_shapes(self._random, comms[0], low_latency=False)
            lap = Lap(self._random, self._random.sample(comms, len(comms)), shapes, rounds)
            lap.draw()
            lap.compare(lap.run(), self._tally, self._count(rounds))
            self._audit(comms)

    def _replay(self, comm: Communicator, rounds: int, replays: int) -> None:
        """The graph ends with this call, and so never during the next capture."""
        lap = Lap(self._random, [comm], draw_shapes(self._random, comm, low_latency=True), rounds)
        lap.draw()
        run = replayable(comm.device, lap.run)
        self._fleet.barrier()
        for replay in range(1, replays + 1):
            lap.draw()
            lap.compare(run(), self._tally, self._count(rounds))
            if replay % _REPLAYS_PER_AUDIT == 0 or replay == replays:
                self._audit([comm])

    def _count(self, rounds: int) -> str:
        self._done += rounds
        return f"{self._mode} rounds {self._done - rounds + 1:,} to {self._done:,}"

    def _audit(self, comms: list[Communicator]) -> None:
        self._fleet.synchronize()
        for comm in comms:
            comm.synchronize()
        counts, found = zip(*self._fleet.gather(self._tally.settle()), strict=True)
        if faults := [fault for of_rank in found for fault in of_rank]:
            raise WrongResultError("\n".join(faults[:_MOST_FAULTS_SHOWN]))
        self._progress.report(self._done, f"{sum(counts):,} elements compared, none wrong")
