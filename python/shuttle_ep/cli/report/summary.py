"""The report's conclusions in words, for the terminal and the top of the page."""

from collections.abc import Iterator

from shuttle_ep.cli.report.document import FULL
from shuttle_ep.cli.report.links import Json

_TITLES = {
    "peer": "Within a node, from GPU to GPU",
    "fabric": "Within a node, over multi-node NVLink",
    "host": "Within a node, through host memory",
    "memory": "Within a node",
    "network": "Between nodes",
}


def title(link: Json) -> str:
    return _TITLES[link["kind"]]


def workers(bench: Json) -> str:
    return "threads" if bench["hardware"].startswith("CPU") else "SMs"


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural[:-1] if count == 1 else plural}"


def figure(value: float) -> str:
    """With three digits or more, or two below 1."""
    if 0 < value < 0.1:
        return f"{value:.2g}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def verdict(document: Json) -> str:
    failures = [step for step in document["steps"] if step["status"] != "passed"]
    if failures:
        listed = "; ".join(f"{step['name']} {step['status']}" for step in failures)
        return f"Not every step passed: {listed}."
    trips = len(document["check"]["round_trips"])
    return f"Shuttle works here: all {trips} round trips are exact, and so is every timed result."


def caveats(document: Json) -> Iterator[str]:
    """What a reader must not take the figures for."""
    for link in document["links"]:
        where = "between nodes" if link["scope"] == "network" else "within a node"
        if link["no_link"]:
            yield f"No link was measured {where}: {link['no_link']}."
        elif link["sharers"] > 1:
            yield (
                f"No link between GPUs was measured: {link['sharers']} ranks share a GPU, and its"
                " one link to host memory."
            )
        elif link["bench"] is not None and workers(link["bench"]) == "threads":
            yield "The ranks run on CPUs, so no GPU's way to the network was measured."


def filling(link: Json, operation: Json) -> str:
    """How many SMs the operation needs."""
    unit = workers(link["bench"])
    if operation["sms_to_fill"] is not None:
        return f"fills the link with {counted(operation['sms_to_fill'], unit)}"
    near = f"near its best with {counted(operation['sms_near_best'], unit)}"
    if link["no_link"] or link["copy"] is None:
        return near
    return f"stays below {FULL:.0%}; {near}"


def in_words(document: Json) -> Iterator[str]:
    yield verdict(document)
    yield from caveats(document)
    for link in document["links"]:
        rate = link["copy"] and f"{figure(link['copy']['gb_per_second'])} GB/s"
        whose = "memory's copy rate" if link["kind"] == "memory" else "copy rate"
        yield f"{title(link)} ({whose}: {rate or 'not measured'})"
        for operation in link["operations"]:
            best = operation["best"]
            share = "" if best["share"] is None else f", {best['share']:.0%}"
            rate = f"{figure(best['gb_per_second'])} GB/s{share}"
            yield f"  {operation['operation']}: {rate}; {filling(link, operation)}"
    for one in document["low_latency"]:
        tokens = counted(one["tokens"], "tokens")
        yield f"A low-latency round of {tokens}: {figure(one['round_microseconds'])} us"
