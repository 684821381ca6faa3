"""`shuttle-ep check`: a round trip of each kind, compared with the reference element by element."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from shuttle_ep import Combined, Communicator, Dispatched, _native
from shuttle_ep.cli.check.low_latency import LowLatencyCheck
from shuttle_ep.cli.common import display
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.formats import Format, fits, global_scale, quantize
from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.reference import Reference, expert_factor, summed_type
from shuttle_ep.cli.common.replay import describe_rounds, replay
from shuttle_ep.cli.common.workload import Batch, Workload, make_ragged

_ROUNDS = 3
_LONG_TOKENS, _LONG_HIDDEN = 4096, 7168  # Over three times the 16 MiB of a rank's rings.

_Results = tuple[Dispatched, Combined]


@dataclass(frozen=True)
class _Case:
    name: str
    dtype: torch.dtype = torch.bfloat16
    alignment: int | None = None
    heap: bool = True
    batches: Literal["exact", "inexact", "ragged", "long"] = "exact"
    worst_case: bool = False
    by_handle: bool = False
    format: Format | None = None  # What dispatch quantises to.


_CASES = (
    _Case("BF16"),
    _Case("FP16", torch.float16),
    _Case("FP32", torch.float32),
    _Case("FP8 with scales", torch.float8_e4m3fn),
    _Case("FP8 on the way", batches="inexact", format="fp8"),
    _Case("MXFP8 on the way, expert-major", alignment=16, batches="inexact", format="mxfp8"),
    _Case("NVFP4 on the way", batches="inexact", format="nvfp4"),
    _Case("expert-major", alignment=16),
    _Case("sums that round", batches="inexact"),
    _Case("sums that round, expert-major", alignment=16, batches="inexact"),
    _Case("uneven ranks, -1 and repeated ids", batches="ragged"),
    _Case("again by the handle", by_handle=True),
    _Case("no host wait", worst_case=True),
    _Case("no heap", heap=False),
    _Case("no heap, FP8, expert-major", torch.float8_e4m3fn, 16, heap=False, batches="ragged"),
)
_CASES_ACROSS_NODES = (
    _Case("a long batch, several times round the rings", batches="long"),
    _Case("a long batch, no heap", heap=False, batches="long"),
)


@dataclass(frozen=True)
class Checked:
    setting: list[str]  # The hardware, the nodes and the shapes.
    rows: list[tuple[str, int, bool]]  # Each round trip, its elements, and whether it is exact.
    faults: list[str]
    bytes_between_nodes: int | None  # None on one node.

    def print_table(self) -> None:
        verdict = "\n".join(self.faults) or f"All {len(self.rows)} round trips are exact."
        if self.bytes_between_nodes is not None:
            verdict += f"\n{self.bytes_between_nodes / 1e6:,.1f} MB crossed the network."
        elif missing := _native.missing_network():  # pip hides the build's own warning.
            verdict += f"\nSeveral nodes need NVSHMEM or libfabric, and {missing}."
        columns = ("Round trip", "Elements compared", "Result")
        rows = [(name, f"{count:,}", "exact" if ok else "WRONG") for name, count, ok in self.rows]
        display.print_table(self.setting, columns, rows, verdict)


@dataclass(frozen=True)
class Check:
    workload: Workload

    def __call__(self, local_ranks: LocalRanks) -> bool:
        checked = self.run(local_ranks)
        if local_ranks.is_leader:
            checked.print_table()
        return not checked.faults

    def run(self, local_ranks: LocalRanks) -> Checked:
        work = self.workload
        hardware = display.describe_hardware(local_ranks, work.ranks)
        low_latency = LowLatencyCheck(work)
        rows, faults = [], []
        with contextlib.ExitStack() as stack:
            (without_heap,) = stack.enter_context(local_ranks.connect([0]))
            nodes = Nodes.of(without_heap)
            sizes = [self._heap_bytes(nodes)], low_latency.staging_bytes(nodes.size)
            (with_heap,) = stack.enter_context(local_ranks.connect(*sizes))
            round_trips = self._round_trips(nodes, with_heap, without_heap)
            round_trips |= low_latency.round_trips(with_heap)
            with display.progress(len(round_trips), local_ranks.is_leader) as advance:
                for name, round_trip in round_trips.items():
                    outcomes = local_ranks.gather(_outcome(round_trip))
                    wrong = [f"{name}: {text}" for text in outcomes if isinstance(text, str)]
                    compared = sum(count for count in outcomes if isinstance(count, int))
                    rows.append((name, compared, not wrong))
                    faults += wrong
                    advance(name)
            crossed = local_ranks.traffic([with_heap, without_heap]).between_nodes
        setting = [hardware, nodes.describe(), work.describe(), low_latency.describe()]
        return Checked(setting, rows, faults, crossed if nodes.count > 1 else None)

    def _heap_bytes(self, nodes: Nodes) -> int:
        work = self.workload
        elements = max(work.tokens * work.hidden, _LONG_TOKENS * _LONG_HIDDEN * (nodes.count > 1))
        return min(8 * elements * max(work.ranks, work.topk) + (16 << 20), 1 << 30)

    def _round_trips(
        self, nodes: Nodes, with_heap: Communicator, without_heap: Communicator
    ) -> dict[str, Callable[[], int]]:
        """By name. Each returns the number of elements compared."""
        found: dict[str, Callable[[], int]] = {
            case.name: functools.partial(self._run, case, with_heap if case.heap else without_heap)
            for case in _CASES + (_CASES_ACROSS_NODES if nodes.count > 1 else ())
            if fits(case.format, self.workload.hidden)
        }
        found[describe_rounds(_ROUNDS, with_heap.device)] = lambda: self._replay(with_heap)
        return found

    def _run(self, case: _Case, comm: Communicator) -> int:
        """All calls come before the first comparison, so that ranks stay in step."""
        batches = self._batches(case, comm.device)
        results = self._calls(case, comm, batches[comm.rank])
        comm.synchronize()
        return self._compare(case, comm, batches, results)

    def _replay(self, comm: Communicator) -> int:
        case, work = _Case("rounds", worst_case=True), self.workload
        batch = work.reseeded(_ROUNDS).inexact_batches(case.dtype, comm.device)[comm.rank]

        def load(index: int) -> Callable[[_Results], int]:
            batches = work.reseeded(index).inexact_batches(case.dtype, comm.device)
            batch.assign(batches[comm.rank])
            return functools.partial(self._compare, case, comm, batches)

        return replay(comm, _ROUNDS, lambda: self._calls(case, comm, batch), load)

    def _batches(self, case: _Case, device: torch.device) -> list[Batch]:
        if case.batches == "long":
            long = replace(self.workload, tokens=_LONG_TOKENS, hidden=_LONG_HIDDEN)
            return long.overlapping_batches(case.dtype, device)
        if case.batches == "inexact":
            return self.workload.inexact_batches(case.dtype, device)
        batches = self.workload.batches(case.dtype, device)
        return make_ragged(batches) if case.batches == "ragged" else batches

    def _calls(self, case: _Case, comm: Communicator, batch: Batch) -> _Results:
        work = self.workload
        got = comm.dispatch(
            -batch.x if case.by_handle else batch.x,
            batch.ids,
            batch.weights,
            num_experts=work.experts,
            scales=batch.scales,
            format=case.format,
            global_scale=global_scale(case.format, comm.device),
            expert_major=case.alignment is not None,
            alignment=case.alignment or 1,
            max_rows=work.ranks * work.tokens if case.worst_case else None,
        )
        if case.by_handle:
            got.x = comm.dispatch(batch.x, handle=got.handle).x

        summed = summed_type(case.dtype)
        from_experts = comm.empty(got.x.shape, summed)
        torch.mul(got.x.to(summed), expert_factor(comm.rank), out=from_experts)
        weights = got.weights if case.alignment is None else None
        bias = _bias(_as_sent(case, batch))
        return got, comm.combine(from_experts, got.handle, weights, bias=bias)

    def _compare(
        self, case: _Case, comm: Communicator, batches: list[Batch], results: _Results
    ) -> int:
        batches = [_as_sent(case, batch) for batch in batches]
        (got, combined), batch = results, batches[comm.rank]
        reference = Reference(batches, comm.rank, self.workload.experts, case.alignment)
        count = reference.check_dispatch(got)
        wanted = reference.combined(comm.ranks_per_node, _bias(batch))
        count += reference.same("combine", combined.x, wanted)
        if combined.weights is not None:
            returned = batch.weights * (batch.ids >= 0)
            count += reference.same("a combined weight", combined.weights, returned)
        return count


def _as_sent(case: _Case, batch: Batch) -> Batch:
    """The experts take the values as they come, unscaled, and a byte of NVFP4 as an integer."""
    if case.format is None:
        return batch
    x, scales = quantize(batch.x, case.format)
    return replace(batch, x=x, scales=scales)


def _bias(batch: Batch) -> Tensor:
    return batch.x.to(summed_type(batch.x.dtype)).flip(1)


def _outcome(round_trip: Callable[[], int]) -> int | str:
    """The elements compared, or what is wrong."""
    try:
        return round_trip()
    except WrongResultError as error:
        return str(error)
