"""What a chart shows of a set of `bench --json` reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shuttle_ep.cli.bench.report import JSON_VERSION, METHODS
from shuttle_ep.cli.common.errors import UsageError

Json = Mapping[str, Any]

# One caption describes all the runs, so only their tokens and SMs may differ.
_ALIKE = (
    "hardware",
    "method",
    "low_latency",
    "ranks",
    "nodes",
    "network_variables",
    "masks",
    "hidden",
    "experts",
    "topk",
    "expert_major",
)


class Point(NamedTuple):
    operation: str
    tokens: int
    sms: int | None  # None is the library's choice.
    microseconds: float
    floor_microseconds: float


class Runs:
    def __init__(self, reports: Sequence[Json]) -> None:
        _check(reports)
        self.largest = max(reports, key=lambda report: report["tokens"])
        self.on_cpu: bool = self.largest["hardware"].startswith("CPU")
        points = (
            Point(
                result["operation"],
                report["tokens"],
                result["sms"],
                result["microseconds"],
                result["floor_microseconds"],
            )
            for report in reports
            for result in report["results"]
        )
        # Of repeated runs, the last counts.
        self._points = list({point[:3]: point for point in points}.values())
        self.operations = list(dict.fromkeys(point.operation for point in self._points))

    def by_tokens(self) -> list[Point]:
        return self._longest_sweep("sms")

    def by_sms(self) -> list[Point]:
        return self._longest_sweep("tokens")

    def title(self) -> str:
        report = self.largest
        mode = "Low-latency" if report["low_latency"] else "Throughput"
        sharing = ", one for each rank"
        if self.on_cpu:
            sharing = ", with no GPU"
        elif "shared by" in report["hardware"]:
            sharing = ""
        return f"{mode} mode on {report['hardware']}{sharing}"

    def caption(self) -> str:
        report = self.largest
        load = report["expert_load"]
        parts = [
            f"{report['ranks']} rank{'s' * (report['ranks'] > 1)}"
            + (f" in {report['nodes']} nodes" if report["nodes"] > 1 else ""),
            f"hidden {report['hidden']}",
            f"top-{report['topk']} of {report['experts']}",
            "uniform routing" if load is None else f"routing by layer {load['layer']!a}",
            *["expert-major"] * report["expert_major"],
            *["with masks"] * report["masks"],
            *(f"{name}={value!a}" for name, value in report["network_variables"].items()),
        ]
        return f"{', '.join(parts)}. Timed: {METHODS[report['method']]}."

    def _longest_sweep(self, fixed: str) -> list[Point]:
        """The points at the value of `fixed` that has most; among equals, at the largest."""
        counts = Counter(getattr(point, fixed) for point in self._points)
        best = max(counts, key=lambda value: (counts[value], value is None, value))
        return [point for point in self._points if getattr(point, fixed) == best]


def _check(reports: Sequence[Json]) -> None:
    if not reports:
        raise UsageError("there is no report to draw; save some with bench --json")
    for report in reports:
        if report.get("version") != JSON_VERSION:
            raise UsageError(
                f"a report has version {report.get('version')!a}; draw those of version"
                f" {JSON_VERSION}, as this release's bench --json prints them"
            )
        differences = [key for key in _ALIKE if report[key] != reports[0][key]]
        if _loads(report) != _loads(reports[0]):
            differences.append("expert_load")
        if differences:
            raise UsageError(f"the reports differ in {', '.join(differences)}; draw them apart")


def _loads(report: Json) -> list[float] | None:
    return None if report["expert_load"] is None else list(report["expert_load"]["loads"])
