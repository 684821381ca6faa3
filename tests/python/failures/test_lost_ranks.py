"""A rank is killed, stopped or held up at each point in a round, and the others name it."""

import contextlib
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import shuttle_ep
from tests.python.harness import rounds
from tests.python.harness.apis import connect_low_latency
from tests.python.harness.halts import ANYWHERE, FailureMode, lose_last_rank, lose_ranks
from tests.python.harness.lag import Lag
from tests.python.harness.layer import Layer
from tests.python.harness.low_latency_layer import LowLatencyLayer
from tests.python.harness.network import split_into_nodes
from tests.python.harness.rank import MIB
from tests.python.harness.recovery import work_on
from tests.python.harness.reference import assert_same

ENTER, SEND, TAKE = "to enter the call", "to send its rows", "to take this rank's rows"
FINISH, DELIVER = "to finish the call", "to take this rank's writes from the network"
PHASES = (ENTER, SEND, TAKE, FINISH, DELIVER)
DISPATCH, COMBINE = ("dispatch",), ("combine",)
EITHER = DISPATCH + COMBINE


class Loss(NamedTuple):
    """Where the victim is, and in which calls and phases the others may miss it on one node."""

    mode: str  # "heap", "window" or "low-latency".
    point: str
    calls: tuple
    phases: tuple = (ENTER,)
    api: str = "shuttle_ep"
    hook: bool = False


LOSSES = [
    Loss("heap", rounds.BEFORE_DISPATCH, DISPATCH, api="deep_ep"),
    Loss("heap", rounds.AFTER_PLAN, DISPATCH),
    Loss("heap", rounds.IN_DISPATCH, DISPATCH, (SEND, FINISH)),
    Loss("window", rounds.IN_DISPATCH, DISPATCH, (SEND, FINISH)),
    Loss("window", rounds.IN_FLOOD, DISPATCH, (SEND, TAKE, FINISH)),
    Loss("window", rounds.BEFORE_COMBINE, COMBINE, api="deep_ep"),
    Loss("heap", rounds.IN_COMBINE, COMBINE, (FINISH,)),
    Loss("window", rounds.IN_COMBINE, EITHER, PHASES),
    Loss("heap", ANYWHERE, EITHER, PHASES),
    Loss("low-latency", rounds.BEFORE_DISPATCH, DISPATCH, hook=True),
    Loss("low-latency", rounds.IN_DISPATCH, DISPATCH, (ENTER, SEND)),
    Loss("low-latency", rounds.AFTER_DISPATCH_SEND, COMBINE, api="deep_ep"),
    Loss("low-latency", rounds.BEFORE_COMBINE, COMBINE),
    Loss("low-latency", rounds.IN_COMBINE, COMBINE, (ENTER, SEND), api="deep_ep"),
    Loss("low-latency", rounds.AFTER_COMBINE_SEND, DISPATCH),
    Loss("low-latency", ANYWHERE, EITHER, PHASES),
]
# The ranks, those of a node, and the topology.
LAYOUTS = {
    "one-node": (3, 3, "mesh"),
    "mesh": (4, 2, "mesh"),
    "rails": (4, 2, "rails"),
    "nodes-of-one": (3, 1, "mesh"),
}


@pytest.mark.parametrize(
    ("layout", "failure"),
    [
        (layout, failure)
        for layout in LAYOUTS
        for failure in (FailureMode.KILLED, FailureMode.STOPPED)
    ]
    + [("one-node", FailureMode.LATE), ("rails", FailureMode.LATE)],
    ids=str,
)
def test_survivors_name_the_lost_rank_in_time_and_go_on(killable, layout, failure):
    ranks, *nodes = LAYOUTS[layout]
    timeout = 30 if failure is FailureMode.KILLED else 3
    losses = [loss for loss in LOSSES if failure is not FailureMode.LATE or loss.point != ANYWHERE]
    if layout == "mesh":  # The throughput mode is the same as on rails.
        losses = [loss for loss in losses if loss.mode == "low-latency"]
    workers = killable.take(ranks)
    *reports, lost_at = killable.run(
        workers, lose_one, nodes, failure, timeout, losses, seconds=120
    )
    problems = []
    for index, report in enumerate(reports):
        for loss, (error, started, ended) in zip(losses, report, strict=True):
            flaws = list(flaws_of(error, index, ranks - 1, failure, loss, layout == "one-node"))
            if (waited := ended - max(started, lost_at)) > failure.limit(timeout):
                flaws.append(f"took {waited:.2f} s")
            problems += [f"{loss.mode}, {loss.point}: {flaw}: {error}" for flaw in flaws]
    assert not problems, "\n".join(problems)

    if failure is not FailureMode.KILLED:
        killable.resume(workers[-1])
        for error, *_ in killable.collect(workers[-1:])[0]:
            assert error.code == "timeout", error
    killable.remove(workers[-1])
    killable.run(killable.take(ranks), regroup, nodes)


def test_a_wait_for_the_rings_of_several_dead_ranks_ends(killable):
    ranks = 6
    workers = killable.take(ranks)
    (code, culprit, ended), *deaths = killable.run(workers, outlive_all_senders)
    for worker in workers[1:]:
        killable.remove(worker)
    assert code == "timeout" and culprit in range(1, ranks)
    assert ended - max(deaths) < 2


def outlive_all_senders(rank):
    """All but rank 0 die as they read their first row for it."""
    x = torch.zeros(0 if rank.index == 0 else 64, 2048, dtype=torch.bfloat16)
    ids = torch.zeros(len(x), 1, dtype=torch.int64)

    def dispatch(halt):
        halt.inside(rounds.IN_DISPATCH, x)
        comm.dispatch(x, ids, num_experts=rank.size)

    def survive(halt):
        started, watchdog = time.monotonic(), threading.Timer(10, comm.abort)
        watchdog.start()
        with Lag() as lag:
            with pytest.raises(shuttle_ep.Error) as caught:
                dispatch(halt)
            watchdog.cancel()
            return caught.value.code, caught.value.culprit, lag.fair_now(started)

    with contextlib.suppress(shuttle_ep.Error), rank.communicator(0, timeout=30) as comm:
        tasks = [(rounds.IN_DISPATCH, survive if rank.index == 0 else dispatch)]
        (result,) = lose_ranks(rank, range(1, rank.size), FailureMode.KILLED, tasks)
    return result


def flaws_of(error, index, victim, failure, loss, on_one_node):
    """Across nodes a rank may finish without the victim, or lack what that had yet to pass on."""
    calls, phases = (loss.calls, loss.phases) if on_one_node else (EITHER, PHASES)
    mode = "low-latency " * (loss.mode == "low-latency")
    text = str(error).partition("Last calls: ")
    if (error.code, error.culprit) != ("timeout", victim):
        yield f"{error.code} of rank {error.culprit}"
    if not text[0].startswith(tuple(f"shuttle: rank {index}: {mode}{call}: " for call in calls)):
        yield "another call"
    if not any(phase in text[0] for phase in phases):
        yield "another phase"
    if failure.text(victim) not in text[0]:
        yield "another cause"
    if f"{mode}dispatch" not in text[2]:
        yield "no last calls"


def lose_one(rank, nodes, failure, timeout, losses):
    with split_into_nodes(*nodes), Lag() as lag, contextlib.ExitStack() as stack:
        ends, tasks = [], []
        for seed, loss in enumerate(losses):
            options = {"heap_bytes": 4 * MIB * (loss.mode == "heap"), "timeout": timeout}
            kind = LowLatencyLayer
            if loss.mode != "low-latency":
                kind, options["staging"] = Layer, 0
            layer = kind(rank, 8, topk=4, experts=2 * rank.size, seed=seed)
            end = stack.enter_context(connect_low_latency(rank, loss.api, topk=4, **options))
            rank.gather()
            layer.round(end)
            ends.append(end)
            tasks.append((loss.point, functools.partial(run_until_failure, end, layer, loss, lag)))
        report = lose_last_rank(rank, failure, tasks)
        with ThreadPoolExecutor(len(ends)) as threads:
            list(threads.map(lambda end: end.close(), ends))
    return report


def run_until_failure(end, layer, loss, lag, halt):
    """Every call that returns must be exact."""
    end = rounds.Stopwatch(end)
    try:
        while True:
            if loss.mode == "low-latency":
                got = rounds.low_latency_dispatch(end, layer, halt, loss.hook)
                layer.arrival.check(got)
                combined = rounds.low_latency_combine(end, layer, got, halt, loss.hook)
                assert_same(combined.x, layer.result, "the layer's result")
            else:
                rounds.throughput_round(end, layer, halt)
    except shuttle_ep.Error as error:
        ended = lag.fair_now(end.started)
        assert_same(layer.x, layer.all_x[layer.index], "the input")
        return error, end.started, ended


def regroup(rank, nodes):
    with split_into_nodes(*nodes):
        work_on(rank)
