"""Times `plan_balance` for several routings, and verifies every plan that it timed.

    python benchmarks/balance_plan.py
    scripts/with-mps python benchmarks/balance_plan.py --graph

By default the ranks are in this process, as in `shuttle-ep bench --folded`. That time includes a
cold L2 and the uneven start of their streams. So does that of a plan for no tokens, which is the
yardstick. On the CPU each rank is a process, and the time is the wall's.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shuttle_ep import Balance, Communicator, plan_balance
from shuttle_ep._startup import uses_cuda
from shuttle_ep.cli.bench.expert_load.reader import read_expert_load
from shuttle_ep.cli.bench.timing import FoldedTimer, GraphTimer, Timer
from shuttle_ep.cli.common import display, ranks
from shuttle_ep.cli.common.errors import UsageError, WrongResultError
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import ExpertLoad, Workload

ZIPF_EXPONENT = 0.4  # The first of 8 ranks then has about twice the mean.
METHODS = {
    "folded": "device time from a common start until the last rank is done, with L2 flushed",
    "graph": "time per call while each rank's process replays a graph of back-to-back calls",
    "eager": "wall time per call, with a process per rank",
}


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


def over_mean(rows: Tensor) -> str:
    return f"{int(rows.max()) * len(rows) / int(rows.sum()):.3f}" if rows.any() else ""


@dataclass(frozen=True)
class PlanBench:
    routings: dict[str, Workload]
    replicas: int
    sms: list[int | None]
    repeats: int

    def __call__(self, local_ranks: LocalRanks) -> bool:
        first = next(iter(self.routings.values()))
        hardware = display.describe_hardware(local_ranks, first.ranks)
        timer = self._timer(local_ranks)
        with local_ranks.connect([0] * len(local_ranks.ranks)) as comms:
            rows = [
                (name, *self._measure(local_ranks, comms, timer, work, sms))
                for name, work in self.routings.items()
                for sms in self.sms
            ]
        if local_ranks.is_leader:
            above = [
                f"{hardware}; {METHODS[timer.method]}",
                f"{first.ranks} ranks, top-{first.topk}, {self.replicas} slots each",
            ]
            columns = ("Routing", "Tokens", "Experts", "SMs", "Replicas", "Before", "After")
            below = "Before and after: the fullest rank over the mean. Every result was verified."
            display.print_table(above, (*columns, "Time, us"), rows, below)
        return True

    def _timer(self, local_ranks: LocalRanks) -> Timer:
        if local_ranks.device.type == "cpu":
            return Timer(local_ranks, self.repeats)
        return (FoldedTimer if local_ranks.folded else GraphTimer)(local_ranks, self.repeats)

    def _measure(
        self,
        local_ranks: LocalRanks,
        comms: list[Communicator],
        timer: Timer,
        work: Workload,
        sms: int | None,
    ) -> list[str]:
        batches = replace(work, tokens=max(work.tokens, 1)).batches(torch.bfloat16, comms[0].device)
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
        verify(local_ranks, work, ids, [result.balance for result in results])
        balance = results[0].balance
        return [
            str(work.tokens),
            str(work.experts),
            str(sms or "default"),
            str(int((balance.slot_experts >= 0).sum())),
            over_mean(balance.rows_before),
            over_mean(balance.rows_after),
            f"{seconds * 1e6:,.1f}",
        ]


def run() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    sizes = {"ranks": 8, "tokens": 4096, "experts": 256, "topk": 8, "replicas": 4, "repeats": 25}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--sms", type=int, nargs="+", default=[None], help="per rank")
    parser.add_argument("--expert-load", metavar="CSV", help="also route by these loads")
    parser.add_argument("--layer", nargs="+", default=[None], help="those of that file to use")
    parser.add_argument("--graph", action="store_true", help="replay a graph in a process per rank")
    options = parser.parse_args()

    work = Workload(options.ranks, options.tokens, 16, options.experts, options.topk, 0, None)
    zipf = tuple(place**-ZIPF_EXPONENT for place in range(1, work.experts + 1))
    routings = {
        "no tokens": replace(work, tokens=0),
        "uniform": work,
        "Zipf": replace(work, load=ExpertLoad("", "", zipf)),
    }
    for layer in options.layer if options.expert_load else ():
        load = read_expert_load(options.expert_load, layer)
        routings[f"layer {load.layer}"] = replace(work, experts=len(load.loads), load=load)
    bench = PlanBench(routings, options.replicas, options.sms, options.repeats)

    os.environ.setdefault("SHUTTLE_TIMEOUT", "30")
    if not options.graph:
        # A kernel that waits must not hold up the one that it waits for.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(ranks.MAX_QUEUES)
        os.environ["SHUTTLE_IN_TURN"] = "0"
        if uses_cuda():
            return ranks.run_folded(bench, work.ranks, in_turn=False)
    return ranks.run(bench, work.ranks)


if __name__ == "__main__":
    try:
        sys.exit(run())
    except UsageError as error:
        sys.exit(str(error))
