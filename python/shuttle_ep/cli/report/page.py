"""The report as one HTML page, which has no script and loads nothing."""

from collections.abc import Iterator
from importlib import resources

from shuttle_ep.cli.bench.report import METHODS
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.report import chart, summary
from shuttle_ep.cli.report.document import NEAR_BEST
from shuttle_ep.cli.report.links import Json
from shuttle_ep.cli.report.markup import Markup, table, tag
from shuttle_ep.cli.report.summary import counted, figure

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_PER_GPU = "GB/s are the rows that leave or enter one GPU, in each direction."
_COUNTED = {
    "peer": _PER_GPU,
    "fabric": _PER_GPU,
    "host": "GB/s are the rows that cross one GPU's link, in its busier direction.",
    "network": "GB/s are the rows that one rank sends to other nodes.",
    "memory": "GB/s are the bytes that all ranks must read and write in memory, not on a link.",
}


def render(document: Json) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text()
    head = tag("head", _HEAD, tag("title", "Shuttle report"), tag("style", Markup(style)))
    sections = [
        _top(document),
        *(_link(link, document["ranks"]) for link in document["links"]),
        _low_latency(document),
        _check(document["check"]),
        _doctor(document["doctor"]),
        _steps(document),
    ]
    body = tag("body", *(tag("section", *parts) for parts in map(list, sections) if parts))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _note(kind: str, lead: str, text: str = "") -> Markup:
    return tag(f"p.note.{kind}", tag("b", lead), tag("span", text and f" {text}"))


def _top(document: Json) -> Iterator[Markup]:
    facts = [counted(document["ranks"], "ranks")]
    if document["low_latency"]:
        bench = document["low_latency"][0]["bench"]
        facts = [Nodes(bench["nodes"], bench["ranks_per_node"], {}).describe()]
    if document["doctor"] is not None:
        facts.insert(0, document["doctor"]["hardware"])
    facts += [f"Shuttle {document['shuttle']}", f"PyTorch {document['torch']}"]
    yield tag("h1", "Shuttle report")
    yield tag("p.faint", " · ".join([*facts, document["created"][:10]]))
    yield _note("good" if document["passed"] else "bad", summary.verdict(document))
    for step in document["steps"]:
        if step["errors"]:
            lead = f"{step['name'].capitalize()} {step['status']}:"
            yield _note("bad", lead, "\n".join(step["errors"]))
    for caveat in summary.caveats(document):
        yield _note("warn", caveat)
    for finding in document["doctor"]["findings"] if document["doctor"] else ():
        if not finding["fatal"]:  # The others are the step's errors.
            yield _note("warn", f"Warning on {finding['ranks']}:", f"{finding['text']}.")
    yield tag("div.cards", *_cards(document))


def _cards(document: Json) -> Iterator[Markup]:
    def card(label: str, value: str, detail: str) -> Markup:
        return tag("div.card", tag("div.faint", label), tag("b", value), detail)

    for link in document["links"]:
        for operation in link["operations"]:
            if operation["operation"] != "BF16 dispatch":
                continue
            best, label = operation["best"], summary.title(link)
            whose = "memory's" if link["kind"] == "memory" else "the"
            share = "" if best["share"] is None else f" {best['share']:.0%} of {whose} copy rate;"
            detail = f"BF16 dispatch:{share} {summary.filling(link, operation)}"
            label += " (no link)" if link["no_link"] else ""
            yield card(label, f"{figure(best['gb_per_second'])} GB/s", detail)
    if document["low_latency"]:
        least, most = document["low_latency"]
        detail = (
            f"FP8 dispatch and combine of {most['tokens']} tokens;"
            f" {figure(least['round_microseconds'])} µs with one token"
        )
        yield card("A low-latency round", f"{figure(most['round_microseconds'])} µs", detail)


def _shape(bench: Json) -> str:
    routing = "uniform routing" if bench["expert_load"] is None else "routing by given loads"
    return (
        f"hidden size {bench['hidden']}, top-{bench['topk']} of {bench['experts']} experts,"
        f" {routing}. Timing: {METHODS[bench['method']]}."
    )


def _link(link: Json, everyone: int) -> Iterator[Markup]:
    yield tag("h2", summary.title(link))
    copy, bench = link["copy"], link["bench"]
    if link["no_link"]:
        yield _note("warn", "These figures are not those of a link:", f"{link['no_link']}.")
    if copy is not None:
        rate = tag("b", f"{figure(copy['gb_per_second'])} GB/s")
        yield tag("p", "The copy rate in this run is ", rate, f": {copy['method']}.")
    elif not link["no_link"]:
        yield _note("warn", "The copy rate is missing.", _why_no_copy_rate(link))
    if bench is None:
        return
    yield chart.rates(link)
    yield _operations(link)
    unit, ranks = summary.workers(bench), counted(bench["ranks"], "ranks")
    alone = " Each node runs by itself, and this is the slowest." * (bench["ranks"] < everyone)
    batches = f"{ranks}, {bench['tokens']:,} tokens each, {_shape(bench)}"
    yield tag("p.faint", f"{_COUNTED[link['kind']]}{alone} {batches}")
    counts = [counted(point["sms"], unit) for point in link["operations"][0]["points"]]
    rows = [
        [one["operation"], *(figure(point["microseconds"]) for point in one["points"])]
        for one in link["operations"]
    ]
    yield tag("details", tag("summary", "All times, in µs"), table(["Operation", *counts], rows))


def _why_no_copy_rate(link: Json) -> str:
    if link["kind"] in ("peer", "fabric"):
        return "Its step did not pass, or a rank sees only its own GPU (CUDA_VISIBLE_DEVICES)."
    return "Its step did not pass."


def _operations(link: Json) -> Markup:
    unit = summary.workers(link["bench"])

    def cells(operation: Json) -> dict[str, str]:
        best = operation["best"]
        found = {
            "Operation": operation["operation"],
            "MB": figure(operation["bytes"] / 1e6),
            "Best, µs": figure(best["microseconds"]),
            "GB/s": figure(best["gb_per_second"]),
        }
        if best["share"] is not None:
            found["Of copy rate"] = f"{best['share']:.0%}"
        if best["share"] is not None and not link["no_link"]:
            fewest = operation["sms_to_fill"]
            found["Fills the link"] = tag("b", counted(fewest, unit) if fewest else "no")
        found[f"{NEAR_BEST:.0%} of best"] = counted(operation["sms_near_best"], unit)
        return found

    rows = [cells(one) for one in link["operations"]]
    return table(list(rows[0]), [list(row.values()) for row in rows])


def _low_latency(document: Json) -> Iterator[Markup]:
    rounds = document["low_latency"]
    if not rounds:
        return
    yield tag("h2", "The low-latency mode")
    yield chart.times(rounds)
    calls = [(one["tokens"], call) for one in rounds for call in one["operations"]]
    if all(call["copy_microseconds"] is not None for _, call in calls):
        columns = (
            "Operation",
            "Tokens",
            "Time, µs",
            "kB on the link",
            "At the copy rate, µs",
        )
        values = ("microseconds", 1), ("bytes", 1e3), ("copy_microseconds", 1)
        rows = [
            [call["operation"], str(tokens), *(figure(call[key] / unit) for key, unit in values)]
            for tokens, call in calls
        ]
        yield tag("p", "A bar's mark is the time that its rows alone take at the copy rate.")
        yield table(columns, rows)
    for link in document["links"]:
        if latency := (link["copy"] or {}).get("round_trip_microseconds"):
            text = f"Copying 8 bytes to host memory and back takes {figure(latency)} µs."
            yield tag("p", text)
    bench = rounds[-1]["bench"]
    memory = f"{figure(bench['communication_bytes_per_rank'] / 1e6)} MB of communication memory"
    yield tag("p.faint", f"Tokens are per rank, and each rank holds {memory}; {_shape(bench)}")


def _check(check: Json | None) -> Iterator[Markup]:
    if check is None:
        return
    trips = check["round_trips"]
    exact, elements = (sum(one[key] for one in trips) for key in ("exact", "elements"))
    yield tag("h2", "Correctness")
    yield tag(
        "p",
        f"{exact} of {len(trips)} round trips are exact. {elements:,} elements were compared with a"
        " reference in plain PyTorch.",
    )
    results = {True: tag("span.good", "exact"), False: tag("b.bad", "WRONG")}
    rows = [(one["name"], f"{one['elements']:,}", results[one["exact"]]) for one in trips]
    setting = tag("p.faint", ". ".join(check["setting"]) + ".")
    listed = table(("Round trip", "Elements compared", "Result"), rows)
    shown = {"open": ""} if exact < len(trips) else {}
    yield tag("details", tag("summary", "All round trips"), setting, listed, **shown)


def _doctor(doctor: Json | None) -> Iterator[Markup]:
    if doctor is None:
        return
    yield tag("h2", "Hardware and software")
    rows = [(one["part"], one["ranks"], one["found"]) for one in doctor["inventory"]]
    yield table(("Part", "On", "Found"), rows, texts=3)


def _steps(document: Json) -> Iterator[Markup]:
    yield tag("h2", "This run")
    rows = [
        (
            step["name"],
            tag("span.good" if step["status"] == "passed" else "b.bad", step["status"]),
            f"{step['seconds']:.1f}",
        )
        for step in document["steps"]
    ]
    yield table(("Step", "Outcome", "Seconds"), rows, texts=2)
    names = "are kept, as asked" if document["names_kept"] else "are left out"
    yield tag(
        "p.faint",
        f"Made by shuttle-ep report at {document['created']}, in format {document['version']}."
        f" Host names, user names, paths, addresses and UUIDs {names}.",
    )
