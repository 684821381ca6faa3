"""What `bench` found, as tables or as JSON."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from shuttle_ep.cli.bench.host_cost import HostCost
from shuttle_ep.cli.bench.measurement import Measurement
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.common.workload import Workload

JSON_VERSION = 1  # It rises when a key goes or changes its meaning, not when one is added.
METHODS = {
    "eager": "wall time, a process per rank",
    "graph": "wall time per call in a CUDA graph, a process per rank",
    "folded": "kernels of all ranks in one process",
    "in_step": "kernels from a common start, a process per rank",
    "in_turn": "ranks in turn on one stream; times and floors are per rank",
}


@dataclass(frozen=True)
class Report:
    hardware: str
    nodes: Nodes
    method: str
    workload: Workload
    expert_major: bool
    max_tokens: int | None  # None stands for the throughput mode.
    masks: bool
    copy_gb_per_second: float
    communication_bytes: int  # The most of any rank.
    results: list[Measurement]
    host_costs: list[HostCost]
    routed_tokens: list[list[int]]  # [source][target], from the routing and not counted.

    def as_json(self) -> dict[str, Any]:
        work = self.workload
        return {
            "version": JSON_VERSION,
            "hardware": self.hardware,
            "method": self.method,
            "folded": self.method == "folded",
            "low_latency": self.max_tokens is not None,
            "ranks": work.ranks,
            "nodes": self.nodes.count,
            "ranks_per_node": self.nodes.size,
            "network_variables": self.nodes.variables,
            "tokens": work.tokens,
            "max_tokens": self.max_tokens,
            "masks": self.masks,
            "hidden": work.hidden,
            "experts": work.experts,
            "topk": work.topk,
            "seed": work.seed,
            "expert_major": self.expert_major,
            "expert_load": None if work.load is None else dataclasses.asdict(work.load),
            "copy_gb_per_second": round(self.copy_gb_per_second, 1),
            "communication_bytes_per_rank": self.communication_bytes,
            "results": [dataclasses.asdict(result) for result in self.results],
            "host_costs": [dataclasses.asdict(cost) for cost in self.host_costs],
            "routed_tokens": self.routed_tokens,
        }

    def print_json(self) -> None:
        print(json.dumps(self.as_json()), flush=True)

    def print_tables(self) -> None:
        above = [f"{self.hardware}; {METHODS[self.method]}", self.workload.describe()]
        if self.expert_major:
            above[-1] += ", expert-major"
        if self.nodes.count > 1:
            above.append(self.nodes.describe())
        if self.max_tokens is not None:
            above.append(
                f"Low latency, with {'masks and ' * self.masks}room for {self.max_tokens} tokens:"
                f" {self.communication_bytes / 1e6:,.1f} MB of communication memory per rank"
            )
        rows = [self._cells(result) for result in self.results]
        below = (
            "The floor is the least bytes over this run's copy rate,"
            f" {self.copy_gb_per_second:,.0f} GB/s. Every result was verified."
        )
        if self.nodes.count > 1:
            below += "\nBytes between nodes are set against one row per token and other node"
            below += "." if self.max_tokens is None else ", or in a combine per expert there."
        display.print_table(above, list(rows[0]), [list(row.values()) for row in rows], below)
        if self.host_costs:
            display.print_table(
                ["", f"The host's time to queue one eager call through {self.host_costs[0].api}"],
                ("Operation", "No hook, us", "Call and hook, us"),
                [
                    (one.operation, f"{one.microseconds:.1f}", f"{one.microseconds_with_hook:.1f}")
                    for one in self.host_costs
                ],
                "These are the slowest rank's medians.",
            )

    def _cells(self, result: Measurement) -> dict[str, str]:
        """By column."""
        workers = "Threads" if self.hardware.startswith("CPU") else "SMs"
        times = {
            "Send, us": result.send_microseconds,
            "Receive, us": result.receive_microseconds,
            "Time, us": result.microseconds,
        }
        digits = 0 if self.max_tokens is None else 1
        cells = {
            "Operation": result.operation,
            workers: str(result.sms or "default"),
            **{name: f"{time:,.{digits}f}" for name, time in times.items() if time is not None},
            "GB/s": f"{result.gb_per_second:,.1f}",
            "Floor, us": f"{result.floor_microseconds:,.{digits}f}",
            "x floor": f"{result.times_floor:.2f}",
            "Between ranks": _moved(result.bytes_between_ranks, result.least_bytes_between_ranks),
        }
        if self.nodes.count > 1:
            moved, rate = result.bytes_between_nodes, result.network_gb_per_second_per_rank
            cells["Between nodes"] = _moved(moved, result.least_bytes_between_nodes)
            cells["Network GB/s per rank"] = "" if rate is None else f"{rate:,.2f}"
        return cells


def _moved(moved: int | None, least: int) -> str:
    if moved is None:
        return ""
    return f"{moved / 1e6:,.1f} MB" + (f" ({moved / least:.3f} x)" if moved and least else "")
