"""What the dumps of one group say together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shuttle_ep.cli.inspect.reader import Call, Dump, Fault, Wait

_MAX_LISTED = 3  # Of the ranks, or sets of them, that one kind of finding describes.
_MAX_RUNS = 8
_MIN_STRAGGLE_US = 1000
_PHASES = {
    "header": "to enter",
    "rows": "to send its rows in",
    "credit": "to take rows in",
    "done": "to finish",
    "delivery": "to take writes from the network in",
    "proxy": "to run its proxy thread in",
}

_Dumps = dict[int, Dump]  # By rank, in ascending order.


@dataclass(frozen=True)
class _Finding:
    heading: str
    text: str
    suspects: list[int]
    advice: str


def describe_group(dumps: _Dumps) -> list[str]:
    """The findings, with those that tend to cause the others first, and then where to start."""
    first = next(iter(dumps.values()))
    kinds = (_diverged, _blamed, _masked, _awaited, _missing, _behind, _stragglers)
    findings = [finding for kind in kinds for finding in kind(dumps)]
    lines = [f"Group {first.group}: dumps from {len(dumps)} of {first.ranks} ranks"]
    lines += [f"  {finding.heading + ':':<11}{finding.text}" for finding in findings]
    if lead := next((finding for finding in findings if finding.suspects), None):
        lines.append(f"  Start with {_located(lead.suspects, dumps)}: {lead.advice}.")
    elif not findings:
        lines.append("  No rank diverged, failed, fell behind or straggled.")
    return lines


def _diverged(dumps: _Dumps) -> Iterator[_Finding]:
    """Only the first difference, from which later ones follow."""
    by_sequence: dict[int, dict[int, Call]] = defaultdict(dict)
    for rank, dump in dumps.items():
        for sequence, call in dump.calls.items():
            by_sequence[sequence][rank] = call
    for sequence, calls in sorted(by_sequence.items()):
        sides = sorted(_sides(calls).items(), key=lambda side: len(side[1]))
        if len(sides) > 1:
            *others, largest = sides
            shown = [*others[:_MAX_LISTED], largest]
            text = "; ".join(f"{_ranks(ranks)} made {call}" for call, ranks in shown)
            odd = others if len(others[-1][1]) < len(largest[1]) else sides
            suspects = [rank for _, ranks in odd for rank in ranks]
            advice = "make every rank's calls the same, in order and in shape"
            yield _Finding("Diverged", f"at call {sequence}, {text}", suspects, advice)
            return


def _sides(calls: dict[int, Call]) -> dict[str, list[int]]:
    """The ranks that made each variant of a call, which is described by what sets it apart."""
    values = defaultdict(set)
    if len({call.name for call in calls.values()}) == 1:
        for call in calls.values():
            for field, value in call.shape.items():
                values[field].add(value)
    sides = defaultdict(list)
    for rank, call in calls.items():
        fields = [f"{name} {value}" for name, value in call.shape.items() if len(values[name]) > 1]
        sides[f"a {call.name}" + (f" with {', '.join(fields)}" if fields else "")].append(rank)
    return sides


def _blamed(dumps: _Dumps) -> Iterator[_Finding]:
    faults: dict[int, dict[int, Fault]] = defaultdict(dict)
    for rank, dump in dumps.items():
        if dump.fault is not None:
            faults[dump.fault.culprit][rank] = dump.fault
    for culprit in _most_named(faults):
        fault = next(iter(faults[culprit].values()))
        message = fault.message.removeprefix("shuttle: ").partition("Last calls:")[0].strip()
        text = f'{_ranks(faults[culprit])} ({fault.code}): "{message}"'
        if culprit < 0:
            yield _Finding("Failed", text, list(faults[culprit]), "follow the message")
        else:
            advice = _advice_on_absence(culprit, dumps) if fault.code == "timeout" else None
            text = f"rank {culprit}, by {text}"
            yield _Finding("Blamed", text, [culprit], advice or "follow the message")


def _masked(dumps: _Dumps) -> Iterator[_Finding]:
    maskers = defaultdict(set)
    for rank, dump in dumps.items():
        for peer in dump.masked:
            maskers[peer].add(rank)
    # A lost node is many ranks, and so is what a stalled rank masks when it wakes.
    peers = defaultdict(list)
    for peer, ranks in sorted(maskers.items()):
        peers[frozenset(ranks)].append(peer)
    for by in sorted(peers, key=len, reverse=True)[:_MAX_LISTED]:
        masked = peers[by]
        advice = _advice_on_absence(masked[0], dumps)
        yield _Finding("Masked", f"{_ranks(masked)}, by {_ranks(by)}", masked, advice)


def _awaited(dumps: _Dumps) -> Iterator[_Finding]:
    waits: dict[int, dict[int, Wait]] = defaultdict(dict)
    for rank, dump in dumps.items():
        for wait in dump.waiting:
            if not _is_over(wait, dump, dumps.get(wait.rank)):
                waits[wait.rank][rank] = wait
    waiters = set().union(*waits.values())
    # A rank that waits for another only passes the delay on, unless they all do.
    ends = {peer: by for peer, by in waits.items() if peer not in waiters}
    for peer in _most_named(ends or waits):
        wait = max(waits[peer].values(), key=lambda wait: wait.seconds)
        text = (
            f"rank {peer}, {_PHASES.get(wait.phase, f'for its {wait.phase} in')} a {wait.call},"
            f" by {_ranks(waits[peer])} for up to {_duration(wait.seconds * 1e6)}"
        )
        advice = _advice_on_absence(peer, dumps) if ends else "it waits too, so check the network"
        yield _Finding("Awaited", text, [peer], advice)


def _is_over(wait: Wait, waiter: Dump, peer: Dump | None) -> bool:
    """A dump lists a wait for a moment after its end. Both ranks are then in a later call."""
    if peer is None or not waiter.calls or waiter.fault is not None:
        return False
    return waiter.calls[waiter.last].name != wait.call and peer.last >= waiter.last


def _missing(dumps: _Dumps) -> Iterator[_Finding]:
    ranks = next(iter(dumps.values())).ranks
    if missing := [rank for rank in range(ranks) if rank not in dumps]:
        advice = "fetch the missing dumps; a rank that died, hangs or has not failed writes none"
        yield _Finding("Missing", f"no dump from {_ranks(missing)}", missing, advice)


def _behind(dumps: _Dumps) -> Iterator[_Finding]:
    by_last = defaultdict(list)
    for rank, dump in dumps.items():
        by_last[dump.last].append(rank)

    def location(last: int) -> str:
        calls = dumps[by_last[last][0]].calls
        where = f"at call {last} ({calls[last].name})" if calls else "before any call"
        return f"{_ranks(by_last[last])} {where}"

    *behind, front = sorted(by_last)
    if behind:
        text = f"{', '.join(map(location, behind[:_MAX_LISTED]))}; furthest: {location(front)}"
        advice = "unless its dump is merely older, find what keeps it from its next call"
        yield _Finding("Behind", text, by_last[behind[0]], advice)


def _stragglers(dumps: _Dumps) -> Iterator[_Finding]:
    """Ranks wait side by side, so a peer delays a call by the longest of their waits for it."""
    delays: dict[int, dict[int, float]] = defaultdict(dict)
    for dump in dumps.values():
        for sequence, call in dump.calls.items():
            for peer, waited in call.waited_us.items():
                delays[peer][sequence] = max(waited, delays[peer].get(sequence, 0))
    totals = {peer: sum(by_call.values()) for peer, by_call in sorted(delays.items())}
    longest = max(totals.values(), default=0)
    late = [peer for peer, total in totals.items() if total >= longest / 2]
    if longest < _MIN_STRAGGLE_US or len(late) > next(iter(dumps.values())).ranks / 2:
        return
    others = max((total for total in totals.values() if total < longest / 2), default=0)
    worst = max(late, key=totals.__getitem__)
    sequence = max(delays[worst], key=delays[worst].__getitem__)
    text = (
        f"{_ranks(late)} kept peers waiting for {'up to ' * (len(late) > 1)}{_duration(longest)},"
        f" most at call {sequence} ({_duration(delays[worst][sequence])});"
        f" no other rank for over {_duration(others)}"
    )
    yield _Finding("Straggler", text, late, "profile the work between calls there")


def _advice_on_absence(rank: int, dumps: _Dumps) -> str:
    if rank in dumps:
        return "it lived to write a dump, so find what held it up"
    return "see whether its process and host are alive, and read its log"


def _most_named(witnesses: dict[int, dict[int, Fault]] | dict[int, dict[int, Wait]]) -> list[int]:
    return sorted(witnesses, key=lambda rank: (-len(witnesses[rank]), rank))[:_MAX_LISTED]


def _located(ranks: list[int], dumps: _Dumps) -> str:
    known = [dumps[rank] for rank in ranks if rank in dumps]
    hosts = sorted({dump.host for dump in known})
    if len(known) < len(ranks) or len(hosts) > _MAX_LISTED:
        return _ranks(ranks)
    pid = f", pid {known[0].pid}" if len(known) == 1 else ""
    return f"{_ranks(ranks)} (on {', '.join(hosts)}{pid})"


def _ranks(ranks: Iterable[int]) -> str:
    """Such as "ranks 0-3, 6"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if not runs or runs[-1][-1] != rank - 1:
            runs.append([])
        runs[-1].append(rank)
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MAX_RUNS])
    more = sum(map(len, runs[_MAX_RUNS:]))
    return f"rank{'s' * (len(ordered) > 1)} {text}" + (f" and {more} more" if more else "")


def _duration(microseconds: float) -> str:
    if microseconds >= 1e6:
        return f"{microseconds / 1e6:,.1f} s"
    return f"{microseconds / 1e3:.1f} ms" if microseconds >= 1e3 else f"{microseconds:.0f} us"
