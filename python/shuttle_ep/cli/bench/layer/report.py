"""What `bench --model` found, as a table or as JSON."""

import dataclasses
import json
from dataclasses import dataclass

from shuttle_ep.cli.bench.layer.balancing import Balancing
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
    fullest_rank: float  # Its rows over the mean, without replicas.
    replicas: int
    balancing: Balancing | None  # None without replicas.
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
            "replicas": self.replicas,
            "balance": None if self.balancing is None else dataclasses.asdict(self.balancing),
            "results": [dataclasses.asdict(result) for result in self.results],
        }
        print(json.dumps(fields), flush=True)

    def print_table(self) -> None:
        share = "" if self.sms_per_rank is None else f", {self.sms_per_rank} SMs per rank"
        replicas = f", replicas={self.replicas}" if self.replicas else ""
        above = [
            f"{self.hardware}{share}; wall time of a layer through ExpertParallel",
            f"{self.model}: {self.workload.describe()}, intermediate {self.intermediate}{replicas}",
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
        columns = ("Operation", workers, "Layer, us", "Experts alone, us", "x experts")
        display.print_table(above, columns, rows, f"{self._imbalance()} Every result was verified.")

    def _imbalance(self) -> str:
        start = "The experts alone get the mean number of rows; the layer's fullest rank had"
        if self.balancing is None:
            return f"{start} {self.fullest_rank:.2f} times that."
        found = self.balancing
        return (
            f"{start} {found.fullest_rank:.2f} times that, and without replicas would have"
            f" {self.fullest_rank:.2f}.\nWith {found.slots_used} of"
            f" {self.replicas * self.workload.ranks} slots used, a forward pass moves"
            f" {found.weight_bytes / 1e6:,.1f} MB of weights and {found.token_bytes / 1e6:,.1f} MB"
            f" of tokens between ranks.\nAt {found.link_gb_per_second} GB/s the busiest link would"
            f" take {found.weight_microseconds:,.0f} us for the weights and"
            f" {found.token_microseconds:,.0f} us for the tokens."
        )
