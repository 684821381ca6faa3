"""The report as JSON. The page shows nothing that is not in it."""

import datetime
from collections.abc import Callable
from typing import Any

import torch

import shuttle_ep
from shuttle_ep.cli.report.links import Json, Link, link_bytes
from shuttle_ep.cli.report.privacy import Redactor
from shuttle_ep.cli.report.steps import CHECK, DOCTOR, LOW_LATENCY
from shuttle_ep.cli.report.supervisor import Outcome

VERSION = 1  # It rises when a key goes or changes its meaning, not when one is added.
FULL = 0.8  # Of the copy rate: a link that carries this much counts as filled.
NEAR_BEST = 0.95

_Redact = Callable[[Any], Any]


def assemble(outcomes: dict[str, Outcome], ranks: int, redactor: Redactor | None) -> Json:
    """Only what the system or the user worded is redacted: a host may well be called "node"."""
    redact: _Redact = redactor.json if redactor else lambda value: value
    data = {name: one.data for name, one in outcomes.items() if one.data is not None}
    by_scope: dict[str, Json] = {}
    for found in data.values():
        if "link" in found:
            by_scope.setdefault(found["link"]["scope"], {}).update(found)
    links = [
        describe_link(Link(**one["link"]), one.get("copy"), _redacted(one.get("bench"), redact))
        for one in by_scope.values()
    ]
    benches = data.get(LOW_LATENCY, {}).get("benches", [])
    steps = [
        {"name": name, "status": one.status, "seconds": one.seconds, "errors": redact(one.errors)}
        for name, one in outcomes.items()
        if one.status != "skipped"
    ]
    doctor, check = data.get(DOCTOR), data.get(CHECK)
    return {
        "version": VERSION,
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "shuttle": shuttle_ep.__version__,
        "torch": str(torch.__version__),
        "names_kept": redactor is None,
        "ranks": ranks,
        "passed": all(step["status"] == "passed" for step in steps),
        "steps": steps,
        "doctor": redact(doctor),
        "check": check and check | {"setting": redact(check["setting"])},
        "links": links,
        "low_latency": [describe_round(_redacted(one, redact), links) for one in benches],
    }


def _redacted(bench: Any, redact: _Redact) -> Any:
    worded = ("network_variables", "expert_load")
    return bench and bench | {key: redact(bench[key]) for key in worded}


def describe_link(link: Link, copy: Json | None, bench: Json | None) -> Json:
    """Either measurement may have failed."""
    if link.kind == "memory" and bench is not None:
        method = "the bytes read and written by a plain copy in memory"
        copy = {"method": method, "gb_per_second": bench["copy_gb_per_second"]}
    operations = []
    if bench is not None:
        names = dict.fromkeys(result["operation"] for result in bench["results"])
        operations = [_describe_operation(name, link, copy, bench) for name in names]
    return vars(link) | {"copy": copy, "operations": operations, "bench": bench}


def _describe_operation(name: str, link: Link, copy: Json | None, bench: Json) -> Json:
    results = [result for result in bench["results"] if result["operation"] == name]
    moved, rate = link_bytes(link, bench, results[0]), copy and copy["gb_per_second"]
    points = []
    for result in sorted(results, key=lambda result: result["sms"]):
        reached = moved / result["microseconds"] / 1e3
        points.append(
            {
                "sms": result["sms"],
                "microseconds": result["microseconds"],
                "gb_per_second": round(reached, 3),
                "share": round(reached / rate, 3) if rate else None,
            }
        )
    best = min(points, key=lambda point: point["microseconds"])
    full = (one for one in points if not link.no_link and (one["share"] or 0) >= FULL)
    near = (one for one in points if one["microseconds"] * NEAR_BEST <= best["microseconds"])
    return {
        "operation": name,
        "bytes": moved,
        "points": points,
        "best": best,
        "sms_to_fill": next((point["sms"] for point in full), None),
        "sms_near_best": next(near)["sms"],
    }


def describe_round(bench: Json, links: list[Json]) -> Json:
    """`links` are as `describe_link` gives them. The slowest is that between nodes, if any."""
    scope = "network" if bench["nodes"] > 1 else "node"
    found = next((one for one in links if one["scope"] == scope and not one["no_link"]), None)
    operations = []
    for result in bench["results"]:
        moved = least = None
        if found is not None:
            moved = link_bytes(
                Link(scope=found["scope"], kind=found["kind"], sharers=found["sharers"]),
                bench,
                result,
            )
            least = _microseconds_to_copy(moved, found["copy"])
        operations.append(
            {
                "operation": result["operation"],
                "microseconds": result["microseconds"],
                "bytes": moved,
                "copy_microseconds": least,
            }
        )
    times = {one["operation"]: one["microseconds"] for one in operations}
    return {
        "tokens": bench["tokens"],
        "round_microseconds": round(times["FP8 dispatch"] + times["combine"], 2),
        "operations": operations,
        "bench": bench,
    }


def _microseconds_to_copy(moved: int, copy: Json | None) -> float | None:
    if copy is None or not copy["gb_per_second"]:
        return None
    # Through host memory a call first sends all rows, and then receives them.
    ways = copy["to_host_gb_per_second"], copy["from_host_gb_per_second"]
    rates = ways if all(ways) else [copy["gb_per_second"]]
    return round(float(sum(moved / rate for rate in rates)) / 1e3, 2)
