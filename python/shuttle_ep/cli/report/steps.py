"""What the ranks do for a report. Each step is collective, and needs no earlier one."""

import functools
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import torch
import torch.distributed as dist

from shuttle_ep.cli.bench.command import Bench
from shuttle_ep.cli.bench.timing import copy_rate
from shuttle_ep.cli.check.command import Check
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import DECODE_TOKENS, Workload
from shuttle_ep.cli.doctor.command import Doctor
from shuttle_ep.cli.doctor.findings import diagnose
from shuttle_ep.cli.doctor.summary import inventory, name_ranks
from shuttle_ep.cli.report import copy_rates
from shuttle_ep.cli.report.links import Json, Link, Links, find_links

_SMS = (2, 4, 8, 12, 16, 24, 32, 64)
_HOST_LINK_SMS = 4  # No call through host memory takes more.
_THREADS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Plan:
    checked: Workload
    timed: Workload
    sms: list[int]  # Empty leaves the choice to the report.
    repeats: int


@dataclass(frozen=True)
class Found:
    data: Json
    problems: list[str] = field(default_factory=list)  # They fail the step, which still has data.


class Session:
    """One rank's steps. Each gives None if these ranks have nothing for it to measure.

    All ranks start again together after a failure, so they agree on what is cached.
    """

    def __init__(self, plan: Plan, local_ranks: LocalRanks) -> None:
        self._plan = plan
        self._everyone = local_ranks
        self._on_gpu = local_ranks.device.type == "cuda"

    def doctor(self) -> Found:
        reports = Doctor().examine(self._everyone)
        findings = [
            {"fatal": finding.fatal, "ranks": name_ranks(ranks, len(reports)), "text": finding.text}
            for finding, ranks in diagnose(reports).items()
        ]
        data = {
            "hardware": display.describe_hardware(self._everyone, len(reports)),
            "inventory": [
                {"part": part, "ranks": ranks, "found": found}
                for part, ranks, found in inventory(reports)
            ],
            "findings": findings,
        }
        return Found(data, [f"{one['ranks']}: {one['text']}" for one in findings if one["fatal"]])

    def check(self) -> Found:
        checked = Check(self._plan.checked).run(self._everyone)
        rows = [{"name": name, "elements": count, "exact": ok} for name, count, ok in checked.rows]
        return Found({"setting": checked.setting, "round_trips": rows}, checked.faults)

    def node_copy_rate(self) -> Found | None:
        link = self._links.node
        if link is None or link.no_link:
            return None
        if link.kind == "host":
            return _on(link, copy=asdict(copy_rates.through_host(self._everyone)))
        rates = self._everyone.gather(copy_rates.between_peers(self._node))
        slowest = min(filter(None, rates), key=lambda rate: rate.gb_per_second, default=None)
        return _on(link, copy=slowest and asdict(slowest))

    def node_throughput(self) -> Found | None:
        """Each node by itself, since across nodes the network would hide what this link can do."""
        link, size = self._links.node, self._links.ranks_per_node
        if link is None:
            return None
        bench = self._bench(self._node, replace(self._plan.timed, ranks=size))
        benches = filter(None, self._everyone.gather(bench if self._node.is_leader else None))
        return _on(link, bench=max(benches, key=_total_microseconds))

    def low_latency(self) -> Found:
        benches = [
            self._bench(self._everyone, replace(self._plan.timed, tokens=tokens), low_latency=True)
            for tokens in (1, DECODE_TOKENS)
        ]
        return Found({"benches": benches})

    def network_copy_rate(self) -> Found | None:
        link = self._links.network
        if link is None or link.no_link:
            return None
        rate = copy_rates.between_nodes(self._everyone, self._links.ranks_per_node)
        return _on(link, copy=asdict(rate))

    def network_throughput(self) -> Found | None:
        link = self._links.network
        if link is None:
            return None
        return _on(link, bench=self._bench(self._everyone, self._plan.timed))

    @functools.cached_property
    def _links(self) -> Links:
        return find_links(self._everyone)

    @functools.cached_property
    def _node(self) -> LocalRanks:
        if self._links.network is None:
            return self._everyone
        return LocalRanks([dist.new_subgroups(self._links.ranks_per_node)[0]], False)

    @functools.cached_property
    def _memory_rate_per_rank(self) -> float:
        return copy_rate(self._everyone) / self._plan.timed.ranks

    def _bench(self, local_ranks: LocalRanks, work: Workload, low_latency: bool = False) -> Json:
        bench = Bench(
            work,
            None if low_latency else self._sms(),
            self._plan.repeats,
            expert_major=False,
            max_tokens=DECODE_TOKENS if low_latency else None,
            as_json=True,
            in_step=self._on_gpu and not (low_latency or local_ranks.folded),
            headline=True,
        )
        return bench.measure(local_ranks, self._memory_rate_per_rank * work.ranks).as_json()

    def _sms(self) -> list[int]:
        """By default, none above what a rank can have."""
        if self._plan.sms:
            return self._plan.sms
        if self._on_gpu:
            sms = torch.cuda.get_device_properties(self._everyone.device).multi_processor_count
            choices, most = list(_SMS), sms // self._links.ranks_per_gpu
            most = most if self._links.has_peer_access else min(most, _HOST_LINK_SMS)
        else:
            here = int(os.environ.get("LOCAL_WORLD_SIZE", self._plan.timed.ranks))
            choices, most = list(_THREADS), len(os.sched_getaffinity(0)) // here
        most = min(self._everyone.gather(most))
        return [count for count in choices if count <= most] or [1]


def _on(link: Link, **data: Json | None) -> Found:
    return Found({"link": asdict(link), **data})


def _total_microseconds(bench: Json) -> float:
    return float(sum(result["microseconds"] for result in bench["results"]))


Step = Callable[[Session], Found | None]

DOCTOR, CHECK, LOW_LATENCY = "doctor", "check", "low latency"
STEPS: dict[str, Step] = {
    DOCTOR: Session.doctor,
    CHECK: Session.check,
    "copy rate within a node": Session.node_copy_rate,
    "throughput within a node": Session.node_throughput,
    LOW_LATENCY: Session.low_latency,
    "throughput between nodes": Session.network_throughput,
    "copy rate between nodes": Session.network_copy_rate,
}
