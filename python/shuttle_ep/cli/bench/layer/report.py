"""What `bench --model` found, as a table or as JSON."""

import dataclasses
import json
from dataclasses import dataclass

from shuttle_ep.cli.bench.report import JSON_VERSION
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.common.workload import Workload


@dataclass(frozen=True)
class LayerTime:
    """The slowest rank's medians. These names are the keys of the JSON."""

    operation: str
    sms: int | None  # None leaves the choice to the library.
    microseconds: float
    experts_microseconds: float
    times_experts: float


@dataclass(frozen=True)
class LayerReport:
    hardware: str
    sms_per_rank: int | None  # None on the CPU.
    nodes: Nodes
    model: str
    workload: Workload
    intermediate: int
    fullest_rank: float  # Its rows over the mean.
    results: list[LayerTime]

    def print_json(self) -> None:
        work = self.workload
        fields = {
            "version": JSON_VERSION,
            "hardware": self.hardware,
            "method": "layer",
            "model": self.model,
            "ranks": work.ranks,
            "sms_per_rank": self.sms_per_rank,
            "nodes": self.nodes.count,
            "ranks_per_node": self.nodes.size,
            "network_variables": self.nodes.variables,
            "tokens": work.tokens,
            "hidden": work.hidden,
            "intermediate": self.intermediate,
            "experts": work.experts,
            "topk": work.topk,
            "seed": work.seed,
            "expert_load": None if work.load is None else dataclasses.asdict(work.load),
            "fullest_rank": round(self.fullest_rank, 3),
            "results": [dataclasses.asdict(result) for result in self.results],
        }
        print(json.dumps(fields), flush=True)

    def print_table(self) -> None:
        share = "" if self.sms_per_rank is None else f", {self.sms_per_rank} SMs per rank"
        above = [
            f"{self.hardware}{share}; wall time of a layer through ExpertParallel",
            f"{self.model}: {self.workload.describe()}, intermediate {self.intermediate}",
        ]
        if self.nodes.count > 1:
            above.append(self.nodes.describe())
        workers = "Threads" if self.sms_per_rank is None else "SMs"
        rows = [
            (
                result.operation,
                str(result.sms or "default"),
                f"{result.microseconds:,.0f}",
                f"{result.experts_microseconds:,.0f}",
                f"{result.times_experts:.2f}",
            )
            for result in self.results
        ]
        display.print_table(
            above,
            ("Operation", workers, "Layer, us", "Experts alone, us", "x experts"),
            rows,
            "The experts alone get the mean number of rows; the layer's fullest rank had"
            f" {self.fullest_rank:.2f} times that. Every result was verified.",
        )
