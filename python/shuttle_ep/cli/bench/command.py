"""`shuttle-ep bench`: times each operation against its floor, and verifies what it timed."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from shuttle_ep import Communicator
from shuttle_ep.cli.bench.host_cost import measure_host_costs
from shuttle_ep.cli.bench.low_latency import LowLatencyOperations
from shuttle_ep.cli.bench.measurement import Measurement, measure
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
from shuttle_ep.cli.common.ranks import Fleet
from shuttle_ep.cli.common.reference import Reference
from shuttle_ep.cli.common.workload import Workload

_ALIGNMENT = 128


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

    def __call__(self, fleet: Fleet) -> bool:
        self.run(fleet)
        return True

    def run(self, fleet: Fleet) -> Report:
        """The leading process also prints the report."""
        hardware = display.describe_hardware(fleet, self.workload.ranks)
        operations, choices = self._operations(fleet), self._sms(fleet)
        rate = copy_rate(fleet)
        results: list[Measurement] = []
        host_costs = []
        sizes = operations.heap_bytes(), operations.staging_bytes()
        with fleet.connect(*sizes, self.masks) as comms:
            nodes, timer = Nodes.of(comms[0]), self._timer(fleet, comms[0])
            memory = max(fleet.gather(max(comm._engine.native.segment_bytes() for comm in comms)))
            steps = len(operations) * len(choices) * timer.steps()
            with display.progress(steps, fleet.leads) as advance:
                for operation in operations.build(comms):
                    step = functools.partial(advance, operation.name)
                    results += [
                        measure(fleet, timer, comms, operation, sms, rate, step) for sms in choices
                    ]
                    operation.runs.clear()  # They hold its tensors, whose memory the next needs.
            # A replay runs no host code, so that is timed apart.
            if isinstance(timer, GraphTimer) and isinstance(operations, LowLatencyOperations):
                host_costs = measure_host_costs(fleet, comms[0], operations)
        report = Report(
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
            self._routed_tokens(fleet),
        )
        if fleet.leads:
            (report.print_json if self.as_json else report.print_tables)()
        return report

    def _routed_tokens(self, fleet: Fleet) -> list[list[int]]:
        """[source][target]: the tokens that chose an expert of that rank."""
        work = replace(self.workload, hidden=16)  # The routing is the same whatever the rows.
        batches = work.batches(torch.bfloat16, fleet.device)
        sources = (Reference(batches, rank, work.experts).origins()[0] for rank in fleet.ranks)
        mine = [torch.bincount(one, minlength=work.ranks).tolist() for one in sources]
        columns = [column for process in fleet.gather(mine) for column in process]
        return [list(row) for row in zip(*columns, strict=True)]

    def _operations(self, fleet: Fleet) -> Operations | LowLatencyOperations:
        if self.max_tokens is not None:
            return LowLatencyOperations(self.workload, fleet, self.max_tokens, self.masks)
        alignment = _ALIGNMENT if self.expert_major else None
        return Operations(self.workload, fleet, alignment, not (fleet.folded or self.in_step))

    def _timer(self, fleet: Fleet, comm: Communicator) -> Timer:
        low_latency, on_gpu = self.max_tokens is not None, fleet.device.type == "cuda"
        if fleet.folded:
            return (InTurnTimer if low_latency else FoldedTimer)(fleet, self.repeats)
        if self.in_step:
            return InStepTimer(fleet, self.repeats, comm)
        if low_latency and on_gpu:
            return GraphTimer(fleet, self.repeats)
        # A loop spreads the ranks' uneven start over calls that are too short to hide it.
        return Timer(fleet, self.repeats, calls_per_loop=10 if on_gpu else 3 if low_latency else 1)

    def _sms(self, fleet: Fleet) -> Sequence[int | None]:
        if self.sms:
            return self.sms
        if fleet.device.type == "cpu":
            return [1]
        return [16 if self.max_tokens is None else None]
