"""`shuttle-ep bench`: times each operation against its floor, and verifies what it timed."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from shuttle_ep import Communicator
from shuttle_ep.cli.bench.host_cost import measure_host_costs
from shuttle_ep.cli.bench.low_latency import USUAL, LowLatencyOperations
from shuttle_ep.cli.bench.measurement import Measurement, Operation, measure
from shuttle_ep.cli.bench.operations import Operations
from shuttle_ep.cli.bench.report import Report
from shuttle_ep.cli.bench.timing import (
    FoldedTimer,
    GraphTimer,
    InStepTimer,
    InTurnTimer,
    Timer,
    copy_rate,
)
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.reference import Reference
from shuttle_ep.cli.common.workload import Workload

_ALIGNMENT = 128
_HEADLINE = (*USUAL, "combine, input in the heap", "combine, ordinary input")


@dataclass(frozen=True)
class Bench:
    workload: Workload
    sms: list[int] | None
    repeats: int
    expert_major: bool
    max_tokens: int | None  # None stands for the throughput mode.
    as_json: bool
    in_step: bool = False
    masks: bool = False
    headline: bool = False  # Only the usual operations, and no host costs.

    def __call__(self, local_ranks: LocalRanks) -> bool:
        self.run(local_ranks)
        return True

    def run(self, local_ranks: LocalRanks) -> Report:
        """The leading process also prints the report."""
        report = self.measure(local_ranks, copy_rate(local_ranks))
        if local_ranks.is_leader:
            (report.print_json if self.as_json else report.print_tables)()
        return report

    def measure(self, local_ranks: LocalRanks, rate: float) -> Report:
        """`rate` is the `copy_rate` of these ranks."""
        hardware = display.describe_hardware(local_ranks, self.workload.ranks)
        operations, choices = self._operations(local_ranks), self._sms(local_ranks)
        results: list[Measurement] = []
        host_costs = []
        sizes = operations.heap_bytes(), operations.staging_bytes()
        with local_ranks.connect(*sizes, self.masks) as comms:
            nodes, timer = Nodes.of(comms[0]), self._timer(local_ranks, comms[0])
            memory = max(local_ranks.gather(max(comm._engine.reserved_bytes() for comm in comms)))
            steps = len(operations) * len(choices) * timer.steps()
            with display.progress(steps, local_ranks.is_leader) as advance:
                for operation in itertools.takewhile(self._wants, operations.build(comms)):
                    step = functools.partial(advance, operation.name)
                    results += [
                        measure(local_ranks, timer, comms, operation, sms, rate, step)
                        for sms in choices
                    ]
                    operation.runs.clear()  # They hold its tensors, whose memory the next needs.
            # A replay runs no host code, so that is timed apart.
            replayed = isinstance(timer, GraphTimer) and not self.headline
            if replayed and isinstance(operations, LowLatencyOperations):
                host_costs = measure_host_costs(local_ranks, comms[0], operations)
        return Report(
            hardware,
            nodes,
            timer.method,
            self.workload,
            self.expert_major,
            self.max_tokens,
            self.masks,
            rate / 1e9,
            memory,
            results,
            host_costs,
            self._routed_tokens(local_ranks),
        )

    def _wants(self, operation: Operation) -> bool:
        """Both modes build their usual operations first."""
        return not self.headline or operation.name in _HEADLINE

    def _routed_tokens(self, local_ranks: LocalRanks) -> list[list[int]]:
        """[source][target]: the tokens that chose an expert of that rank."""
        work = replace(self.workload, hidden=16)  # The routing is the same whatever the rows.
        batches = work.batches(torch.bfloat16, local_ranks.device)
        sources = (
            Reference(batches, rank, work.experts).origins()[0] for rank in local_ranks.ranks
        )
        mine = [torch.bincount(one, minlength=work.ranks).tolist() for one in sources]
        columns = [column for process in local_ranks.gather(mine) for column in process]
        return [list(row) for row in zip(*columns, strict=True)]

    def _operations(self, local_ranks: LocalRanks) -> Operations | LowLatencyOperations:
        if self.max_tokens is not None:
            return LowLatencyOperations(self.workload, local_ranks, self.max_tokens, self.masks)
        alignment = _ALIGNMENT if self.expert_major else None
        return Operations(
            self.workload, local_ranks, alignment, not (local_ranks.folded or self.in_step)
        )

    def _timer(self, local_ranks: LocalRanks, comm: Communicator) -> Timer:
        low_latency, on_gpu = self.max_tokens is not None, local_ranks.device.type == "cuda"
        if local_ranks.folded:
            return (InTurnTimer if low_latency else FoldedTimer)(local_ranks, self.repeats)
        if self.in_step:
            return InStepTimer(local_ranks, self.repeats, comm)
        if low_latency and on_gpu:
            return GraphTimer(local_ranks, self.repeats)
        # A loop spreads the ranks' uneven start over calls that are too short to hide it.
        return Timer(
            local_ranks, self.repeats, calls_per_loop=10 if on_gpu else 3 if low_latency else 1
        )

    def _sms(self, local_ranks: LocalRanks) -> Sequence[int | None]:
        if self.sms:
            return self.sms
        if local_ranks.device.type == "cpu":
            return [1]
        return [16 if self.max_tokens is None else None]
