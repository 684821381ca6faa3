"""The job that makes the rounds of both modes. It stops at the first sequence that is wrong."""

import contextlib
from dataclasses import dataclass
from random import Random

from shuttle_ep import Communicator
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.replay import replayable
from shuttle_ep.cli.soak.progress import Progress
from shuttle_ep.cli.soak.sequence import RoundSequence, draw_shapes, staging_bytes
from shuttle_ep.cli.soak.verifier import Verifier

_HEAP_BYTES = 512 << 20
# The reference costs a few hundred kernels per sequence, however long that is.
_LOW_LATENCY_ROUNDS = {"cpu": 100, "cuda": 1000}
_THROUGHPUT_ROUNDS = {"cpu": 50, "cuda": 200}
_REPLAYS = {"cpu": 2, "cuda": 125}  # Of one sequence. A capture takes as long as about ten.
_REPLAYS_PER_CHECK = 25  # Only a check makes the host wait.
_MAX_FAULTS_SHOWN = 8


@dataclass(frozen=True)
class Rounds:
    low_latency: int
    throughput: int
    ranks: int
    seed: int

    def __call__(self, local_ranks: LocalRanks) -> bool:
        hardware = display.describe_hardware(local_ranks, self.ranks)
        with contextlib.ExitStack() as stack:
            (without_heap,) = stack.enter_context(local_ranks.connect([0]))
            nodes = Nodes.of(without_heap)
            sizes = [_HEAP_BYTES], staging_bytes(self.ranks, nodes.size)
            (with_heap,) = stack.enter_context(local_ranks.connect(*sizes))
            if local_ranks.is_leader:
                print(f"{hardware}; {nodes.describe()}; seed {self.seed}", flush=True)
            try:
                _Run(local_ranks, "low-latency", self.low_latency, self.seed).low_latency(with_heap)
                run = _Run(local_ranks, "throughput", self.throughput, self.seed)
                run.throughput([with_heap, without_heap])
            except WrongResultError:  # Every rank has it.
                if local_ranks.is_leader:
                    raise
                return False
        return True


class _Run:
    """The rounds of one mode."""

    def __init__(self, local_ranks: LocalRanks, mode: str, total: int, seed: int) -> None:
        self._local_ranks = local_ranks
        self._mode = mode
        self._total = total
        self._done = 0
        self._random = Random(f"{mode} {seed}")
        self._verifier = Verifier(local_ranks.device)
        self._progress = Progress(f"{mode} rounds", total, local_ranks.is_leader)

    def low_latency(self, comm: Communicator) -> None:
        while left := self._total - self._done:
            rounds = min(left, _LOW_LATENCY_ROUNDS[comm.device.type])
            self._replay(comm, rounds, min(left // rounds, _REPLAYS[comm.device.type]))

    def throughput(self, comms: list[Communicator]) -> None:
        while left := self._total - self._done:
            rounds = min(left, _THROUGHPUT_ROUNDS[comms[0].device.type])
            shapes = draw_shapes(self._random, comms[0], low_latency=False)
            sequence = RoundSequence(
                self._random, self._random.sample(comms, len(comms)), shapes, rounds
            )
            sequence.draw()
            sequence.compare(sequence.run(), self._verifier, self._count(rounds))
            self._check(comms)

    def _replay(self, comm: Communicator, rounds: int, replays: int) -> None:
        """The graph ends with this call, and so never during the next capture."""
        sequence = RoundSequence(
            self._random, [comm], draw_shapes(self._random, comm, low_latency=True), rounds
        )
        sequence.draw()
        run = replayable(comm.device, sequence.run)
        self._local_ranks.barrier()
        for replay in range(1, replays + 1):
            sequence.draw()
            sequence.compare(run(), self._verifier, self._count(rounds))
            if replay % _REPLAYS_PER_CHECK == 0 or replay == replays:
                self._check([comm])

    def _count(self, rounds: int) -> str:
        self._done += rounds
        return f"{self._mode} rounds {self._done - rounds + 1:,} to {self._done:,}"

    def _check(self, comms: list[Communicator]) -> None:
        self._local_ranks.synchronize()
        for comm in comms:
            comm.synchronize()
        counts, found = zip(*self._local_ranks.gather(self._verifier.collect()), strict=True)
        if faults := [fault for of_rank in found for fault in of_rank]:
            raise WrongResultError("\n".join(faults[:_MAX_FAULTS_SHOWN]))
        self._progress.report(self._done, f"{sum(counts):,} elements compared, none wrong")
