"""Times one operation, verifies its result, and sets the time against its floor."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shuttle_ep import Communicator
from shuttle_ep.cli.bench.timing import Run, Timer
from shuttle_ep.cli.common.ranks import LocalRanks


@dataclass(frozen=True)
class Operation:
    """Its bytes are over all ranks, and its lists have an entry for each rank of this process."""

    name: str
    least_bytes: int  # Each token read once and each delivered row written once, or the reverse.
    least_bytes_between_ranks: int
    least_bytes_between_nodes: int
    runs: list[Run]  # They also take `sms`.
    checks: list[Callable[[Any], object]]
    through_shuttle: bool = True


@dataclass(frozen=True)
class Measurement:
    """Over all ranks, but for the times of ranks in turn. These names are the keys of the JSON."""

    operation: str
    sms: int | None  # None leaves the choice to the library.
    microseconds: float
    send_microseconds: float | None  # Only ranks in turn have these two parts.
    receive_microseconds: float | None
    least_bytes: int
    gb_per_second: float
    floor_microseconds: float
    times_floor: float
    bytes_between_ranks: int | None  # Counted by the library as it moved them.
    least_bytes_between_ranks: int
    bytes_between_nodes: int | None  # Handed to the network, headers included.
    least_bytes_between_nodes: int
    network_gb_per_second_per_rank: float | None  # Of what a rank sends, on average.


def measure(
    local_ranks: LocalRanks,
    timer: Timer,
    comms: list[Communicator],
    operation: Operation,
    sms: int | None,
    copy_rate: float,
    advance: Callable[[], None],
) -> Measurement:
    runs = [functools.partial(run, sms=sms) for run in operation.runs]
    parts, results = timer.time(runs, advance)
    _verify(comms, operation, results)
    results.clear()

    before = local_ranks.traffic(comms)
    timer.call_once(runs)
    between_ranks, between_nodes = map(operator.sub, local_ranks.traffic(comms), before)

    def microseconds(seconds: float) -> float:
        return round(seconds * 1e6 / timer.turns, 2)

    seconds, floor = sum(parts), operation.least_bytes / copy_rate
    send, receive = map(microseconds, parts) if len(parts) == 2 else (None, None)
    network_rate = between_nodes / comms[0].ranks / (seconds / timer.turns)
    counted = operation.through_shuttle
    return Measurement(
        operation.name,
        sms,
        microseconds(seconds),
        send,
        receive,
        operation.least_bytes,
        round(operation.least_bytes / seconds / 1e9, 1),
        microseconds(floor),
        round(seconds / floor, 3),
        between_ranks if counted else None,
        operation.least_bytes_between_ranks,
        between_nodes if counted else None,
        operation.least_bytes_between_nodes,
        round(network_rate / 1e9, 3) if counted else None,
    )


def _verify(comms: list[Communicator], operation: Operation, results: list[Any]) -> None:
    for comm, check, result in zip(comms, operation.checks, results, strict=True):
        comm.synchronize()
        check(result)
