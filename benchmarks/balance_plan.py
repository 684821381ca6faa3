"""Times `plan_balance` for several routings, and verifies every plan that it timed.

    python benchmarks/balance_plan.py
    scripts/with-mps python benchmarks/balance_plan.py --graph

By default the ranks are in this process, as in `shuttle-ep bench --folded`. That time includes a
cold L2 and the uneven start of their streams. So does that of a plan for no tokens, which is the
yardstick. On the CPU the ranks are threads, and the time is the wall's.

It also gives the bytes that each plan would move in the forward pass of a BF16 SwiGLU layer.
"""

import argparse
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shuttle_ep import Balance, Communicator, Error, plan_balance
from shuttle_ep._startup import uses_cuda
from shuttle_ep.cli.bench.expert_load.reader import read_expert_load
from shuttle_ep.cli.bench.layer.balancing import (
    LINK_GB_PER_SECOND,
    Balancing,
    balancing_of,
    over_mean,
)
from shuttle_ep.cli.bench.layer.models import MODELS
from shuttle_ep.cli.bench.plot.command import check_path
from shuttle_ep.cli.bench.timing import FoldedTimer, GraphTimer, Parts, Run, Timer
from shuttle_ep.cli.common import display, ranks
from shuttle_ep.cli.common.errors import UsageError, WrongResultError
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import ExpertLoad, Workload

ZIPF_EXPONENT = 0.4  # The first of 8 ranks then has about twice the mean.
METHODS = {
    "folded": "device time from a common start until the last rank is done, with L2 flushed",
    "graph": "time per call while each rank's process replays a graph of back-to-back calls",
    "threads": "wall time until the last rank's thread is done",
}
COLUMNS = (
    *("Routing", "Tokens", "Experts", "SMs", "Plan, us", "Slots used", "Before", "After"),
    *("Weights, MB", "Tokens, MB", "Weights, us", "Tokens, us"),
)


class ThreadTimer(Timer):
    """A call on the CPU returns only when it has ended, so each rank needs a thread."""

    method = "threads"

    def _sample(self, runs: Sequence[Run], results: list[Any]) -> Parts:
        with ThreadPoolExecutor(len(runs)) as threads:
            begun = time.perf_counter()
            results[:] = threads.map(lambda run: run(), runs)
            return [time.perf_counter() - begun]


@dataclass(frozen=True)
class Planned:
    """A plan, in the form that the timers expect of a call's result."""

    balance: Balance
    done: torch.cuda.Event | None = None

    @property
    def x(self) -> Tensor:
        return self.balance.expert_ids

    def wait(self) -> None:
        if self.done is not None:
            torch.cuda.current_stream().wait_event(self.done)


def start(
    comm: Communicator,
    plan: Callable[[], Balance],
    after: torch.cuda.Event | None = None,
    wait: bool = True,
) -> Planned:
    """Gives a plan the `after` and `wait` of a dispatch, by making it on the rank's own stream."""
    if wait:
        return Planned(plan())
    stream = comm.stream
    assert stream is not None and after is not None
    stream.wait_event(after)
    with torch.cuda.stream(stream):
        return Planned(plan(), stream.record_event())


def verify(local_ranks: LocalRanks, work: Workload, ids: list[Tensor], got: list[Balance]) -> None:
    """Collective. The lists have an entry for each rank of this process."""
    before, after = torch.zeros(2, work.ranks, dtype=torch.int64)
    for rank, logical, balance in zip(local_ranks.ranks, ids, got, strict=True):
        logical, physical = logical.cpu().flatten(), balance.expert_ids.cpu().flatten()
        firsts = -(-torch.arange(work.ranks + 1) * work.experts // work.ranks)
        own = firsts[:-1, None] + torch.arange(balance.first_slot)
        own[own >= firsts[1:, None]] = -1
        experts = torch.cat([own, balance.slot_experts.cpu().long()], 1)
        in_range = bool(((physical >= 0) & (physical < experts.numel())).all())
        if not (in_range and torch.equal(experts.flatten()[physical], logical)):
            raise WrongResultError(f"rank {rank}: a physical id is not one of its expert's")
        before += (logical * work.ranks // work.experts).bincount(minlength=work.ranks)
        after += (physical // experts.shape[1]).bincount(minlength=work.ranks)
    counted = torch.tensor(local_ranks.gather([before.tolist(), after.tolist()])).sum(0).tolist()
    slots = local_ranks.gather(got[0].slot_experts.tolist())[0]
    for rank, balance in zip(local_ranks.ranks, got, strict=True):
        if (rows := [balance.rows_before.tolist(), balance.rows_after.tolist()]) != counted:
            raise WrongResultError(f"rank {rank}: the plan gives {rows} rows, not {counted}")
        if balance.slot_experts.tolist() != slots:
            raise WrongResultError(f"rank {rank}: the plan's slots are not those of rank 0's")


def cells_of(found: Balancing) -> list[str]:
    if not any(found.rows_before):
        return []
    return [
        str(found.slots_used),
        f"{over_mean(found.rows_before):.3f}",
        f"{found.fullest_rank:.3f}",
        f"{found.weight_bytes / 1e6:,.0f}",
        f"{found.token_bytes / 1e6:,.0f}",
        f"{found.weight_microseconds:,.0f}",
        f"{found.token_microseconds:,.0f}",
    ]


@dataclass(frozen=True)
class PlanBench:
    routings: dict[str, Workload]
    intermediate: int
    replicas: int
    sms: list[int | None]
    repeats: int
    plot: str | None

    def __call__(self, local_ranks: LocalRanks) -> bool:
        timer, rows = self._timer(local_ranks), []
        with local_ranks.connect([0] * len(local_ranks.ranks)) as comms:
            for (name, work), sms in itertools.product(self.routings.items(), self.sms):
                seconds, found = self._measure(local_ranks, comms, timer, work, sms)
                shape = str(work.tokens), str(work.experts), str(sms or "default")
                rows.append((name, *shape, f"{seconds * 1e6:,.1f}", *cells_of(found)))
        above = [
            f"{display.describe_hardware(local_ranks, work.ranks)}; {METHODS[timer.method]}",
            f"{work.ranks} ranks, top-{work.topk}, replicas={self.replicas},"
            f" hidden {work.hidden}, intermediate {self.intermediate}",
        ]
        below = (
            "Before and after: the fullest rank over the mean. The last two times are the busiest"
            f" link's at {LINK_GB_PER_SECOND} GB/s. Every plan was verified."
        )
        if local_ranks.is_leader:
            display.print_table(above, COLUMNS, rows, below)
            if self.plot is not None:
                self._draw(name, work, found, self.plot)
        return True

    def _draw(self, name: str, work: Workload, found: Balancing, path: str) -> None:
        from balance_chart import draw

        from shuttle_ep.cli.bench.plot.chart import save_figure

        caption = f"{name}; {work.tokens:,} tokens per rank, top-{work.topk} of {work.experts}"
        save_figure(lambda: draw(found, self.replicas, caption), path)

    def _timer(self, local_ranks: LocalRanks) -> Timer:
        if local_ranks.device.type == "cpu":
            return ThreadTimer(local_ranks, self.repeats)
        return (FoldedTimer if local_ranks.folded else GraphTimer)(local_ranks, self.repeats)

    def _measure(
        self,
        local_ranks: LocalRanks,
        comms: list[Communicator],
        timer: Timer,
        work: Workload,
        sms: int | None,
    ) -> tuple[float, Balancing]:
        narrow = replace(work, tokens=max(work.tokens, 1), hidden=16)  # With the same routing.
        batches = narrow.batches(torch.bfloat16, comms[0].device)
        ids = [batches[rank].ids[: work.tokens].contiguous() for rank in local_ranks.ranks]
        plan = functools.partial(
            plan_balance, num_experts=work.experts, replicas=self.replicas, sms=sms
        )
        runs = [
            functools.partial(start, comm, functools.partial(plan, comm, own))
            for comm, own in zip(comms, ids, strict=True)
        ]
        local_ranks.barrier()
        (seconds,), results = timer.time(runs, lambda: None)
        for comm in comms:
            comm.synchronize()
        plans = [result.balance for result in results]
        verify(local_ranks, work, ids, plans)
        return seconds, balancing_of(local_ranks, work, self.intermediate, plans)


def run(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, default="deepseek-v3", help="gives the sizes")
    sizes = {"ranks": 8, "replicas": 4, "repeats": 25} | dict.fromkeys(
        ("tokens", "experts", "topk")
    )
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--sms", type=int, nargs="+", default=[None], help="per rank")
    parser.add_argument("--expert-load", metavar="CSV", help="also route by these loads")
    parser.add_argument("--layer", nargs="+", default=[None], help="those of that file to use")
    parser.add_argument("--graph", action="store_true", help="replay a graph in a process per rank")
    parser.add_argument("--plot", metavar="PATH", help="draw the rows of the last routing")
    options = parser.parse_args(arguments)
    if options.plot is not None:
        check_path(options.plot)

    model = MODELS[options.model]
    experts, topk = options.experts or model.experts, options.topk or model.topk
    tokens = options.tokens or model.tokens
    work = Workload(options.ranks, tokens, model.hidden, experts, topk, seed=0, load=None)
    zipf = tuple(place**-ZIPF_EXPONENT for place in range(1, work.experts + 1))
    routings = {
        "no tokens": replace(work, tokens=0),
        "uniform": work,
        "Zipf": replace(work, load=ExpertLoad("", "", zipf)),
    }
    for layer in options.layer if options.expert_load else ():
        load = read_expert_load(options.expert_load, layer)
        name = f"{os.path.basename(load.path)}, layer {load.layer}"
        routings[name] = replace(work, experts=len(load.loads), load=load)
    bench = PlanBench(
        routings, model.intermediate, options.replicas, options.sms, options.repeats, options.plot
    )

    os.environ.setdefault("SHUTTLE_TIMEOUT", "30")
    if options.graph:
        if not uses_cuda():
            raise UsageError("--graph needs a GPU; leave it out")
        return ranks.run(bench, work.ranks)
    # A kernel that waits must not hold up the one that it waits for.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(ranks.MAX_QUEUES)
    os.environ["SHUTTLE_IN_TURN"] = "0"
    if uses_cuda():
        return ranks.run_folded(bench, work.ranks, in_turn=False)
    return 0 if bench(ranks.in_one_process(work.ranks)) else 1


if __name__ == "__main__":
    try:
        sys.exit(run(None))
    except (Error, UsageError, WrongResultError) as error:
        sys.exit(str(error))
