"""The calls that `bench` times, each with the check of its result."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shuttle_ep import Combined, Communicator, Dispatched
from shuttle_ep.cli.bench.baseline import all_to_all_round_trip
from shuttle_ep.cli.bench.measurement import Operation
from shuttle_ep.cli.bench.timing import Run
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.reference import Reference, expert_factor
from shuttle_ep.cli.common.workload import Workload


class Operations:
    """Builds each operation only when its turn comes, so that their tensors never add up."""

    def __init__(
        self, workload: Workload, local_ranks: LocalRanks, alignment: int | None, host_waits: bool
    ) -> None:
        """Unless the host waits for a dispatch's counts, it is given the exact number of rows."""
        self._workload = workload
        self._local_ranks = local_ranks
        self._alignment = alignment
        self._host_waits = host_waits
        self.references = self._references(torch.bfloat16)
        self.rows = [reference.rows() for reference in self.references]
        self._round_trips = local_ranks.device.type == "cpu" and alignment is None
        delivered = (int((one.origins()[0] >= 0).sum()) for one in self.references)  # No padding.
        self._least_rows = workload.ranks * workload.tokens + local_ranks.total(delivered)

    def __len__(self) -> int:
        return 6 + (2 if self._round_trips else 0)

    def heap_bytes(self) -> list[int]:
        """Room for one BF16 result, and a second where the host runs ahead of the GPU."""
        results = 2 if self._host_waits else 1
        return [results * rows * 2 * self._workload.hidden + (16 << 20) for rows in self.rows]

    def staging_bytes(self) -> int:
        return 0

    def build(self, comms: list[Communicator]) -> Iterator[Operation]:
        yield self._dispatch("FP8 dispatch", comms, self._references(torch.float8_e4m3fn))
        yield self._dispatch("BF16 dispatch", comms, self.references)
        # Ranks without peer access have no heap.
        if comms[0].in_heap(comms[0].empty((1,), torch.uint8)):
            yield self._combine("combine, input in the heap", comms, in_heap=True)
        yield self._combine("combine, ordinary input", comms, in_heap=False)
        if self._alignment is None:  # In expert-major order the heap makes no difference.
            yield from self._ordinary_dispatches(comms)
        else:
            yield self._weighted("weighted combine, ordinary input", comms, partial_sums=True)
            yield self._weighted("weighted combine, no partial sums", comms, partial_sums=False)
        if self._round_trips:
            yield from self._both_round_trips(comms[0], self.references[0])

    def _least(self, comm: Communicator, row_bytes: int) -> tuple[int, int, int]:
        """The least bytes in all, and with one row per token and other rank, or other node."""
        between_ranks, between_nodes = (
            self._local_ranks.total(one.remote_rows(block) for one in self.references)
            for block in (1, comm.ranks_per_node)
        )
        return self._least_rows * row_bytes, between_ranks * row_bytes, between_nodes * row_bytes

    def _references(self, dtype: torch.dtype) -> list[Reference]:
        work = self._workload
        batches = work.batches(dtype, self._local_ranks.device)
        return [
            Reference(batches, rank, work.experts, self._alignment)
            for rank in self._local_ranks.ranks
        ]

    def _dispatcher(self, comm: Communicator, reference: Reference, rows: int) -> Run:
        batch = reference.batches[comm.rank]
        return functools.partial(
            comm.dispatch,
            batch.x,
            batch.ids,
            batch.weights,
            num_experts=self._workload.experts,
            scales=batch.scales,
            expert_major=self._alignment is not None,
            alignment=self._alignment or 1,
            max_rows=None if self._host_waits else rows,
        )

    def _dispatch(
        self, name: str, comms: list[Communicator], references: list[Reference]
    ) -> Operation:
        batch = references[0].batches[0]
        row_bytes = batch.x[0].nbytes + (0 if batch.scales is None else batch.scales[0].nbytes)
        runs = list(map(self._dispatcher, comms, references, self.rows))
        checks: list[Any] = [one.check_dispatch for one in references]
        return Operation(name, *self._least(comms[0], row_bytes), runs, checks)

    def _ordinary_dispatches(self, comms: list[Communicator]) -> Iterator[Operation]:
        self._local_ranks.synchronize()  # The last operation's blocks are then free again.
        fp8_bytes = (rows * self._workload.hidden for rows in self.rows)
        taken = list(map(_fill_heap, comms, self.heap_bytes(), fp8_bytes))
        fp8 = self._references(torch.float8_e4m3fn)
        yield self._dispatch("FP8 dispatch, ordinary output", comms, fp8)
        yield self._dispatch("BF16 dispatch, ordinary output", comms, self.references)
        taken.clear()

    def _received(self, comms: list[Communicator]) -> list[Dispatched]:
        self._local_ranks.synchronize()  # The last operation's blocks are then free again.
        dispatchers = map(self._dispatcher, comms, self.references, self.rows)
        received: list[Dispatched] = [dispatch(wait=False) for dispatch in dispatchers]
        for comm in comms:
            comm.synchronize()
        return received

    def _combine(self, name: str, comms: list[Communicator], in_heap: bool) -> Operation:
        runs: list[Run] = []
        for comm, got in zip(comms, self._received(comms), strict=True):
            factor = expert_factor(comm.rank)
            from_experts = _in_heap(comm, got.x).mul_(factor) if in_heap else got.x * factor
            assert from_experts.numel() == 0 or comm.in_heap(from_experts) == in_heap
            runs.append(functools.partial(comm.combine, from_experts, got.handle))
        node = comms[0].ranks_per_node
        return self._checked_combine(name, comms, runs, lambda one: one.combined(node))

    def _weighted(self, name: str, comms: list[Communicator], partial_sums: bool) -> Operation:
        runs: list[Run] = [
            functools.partial(
                comm.combine,
                got.x * expert_factor(comm.rank),
                got.handle,
                factors=got.weights,
                partial_sums=partial_sums,
            )
            for comm, got in zip(comms, self._received(comms), strict=True)
        ]
        node = comms[0].ranks_per_node
        return self._checked_combine(
            name, comms, runs, lambda one: one.weighted(node, partial_sums)
        )

    def _checked_combine(
        self,
        name: str,
        comms: list[Communicator],
        runs: list[Run],
        wanted: Callable[[Reference], torch.Tensor],
    ) -> Operation:
        def check(reference: Reference, got: Combined) -> None:
            reference.same(name, got.x, wanted(reference))

        checks: list[Any] = [functools.partial(check, one) for one in self.references]
        return Operation(name, *self._least(comms[0], 2 * self._workload.hidden), runs, checks)

    def _both_round_trips(self, comm: Communicator, reference: Reference) -> Iterator[Operation]:
        dispatch = self._dispatcher(comm, reference, 0)
        batch = reference.batches[comm.rank]

        def with_shuttle(sms: int) -> Combined:
            got = dispatch(sms=sms)
            return comm.combine(got.x, got.handle, sms=sms)

        def without(sms: int) -> Combined:
            return all_to_all_round_trip(batch, self._workload.experts)

        def check(got: Combined) -> None:
            reference.same("the round trip", got.x, (batch.x * reference.fan_out()).bfloat16())

        least = self._least(comm, 4 * self._workload.hidden)
        yield Operation("round trip", *least, [with_shuttle], [check])
        yield Operation("round trip by all_to_all_single", *least, [without], [check], False)


def _in_heap(comm: Communicator, rows: torch.Tensor) -> torch.Tensor:
    """A small result lies outside it."""
    return rows if comm.in_heap(rows) else comm.empty(rows.shape, rows.dtype).copy_(rows)


def _fill_heap(comm: Communicator, heap_bytes: int, result_bytes: int) -> list[torch.Tensor]:
    """While these live, no result of that size fits in the heap."""
    taken, size = [], heap_bytes
    while True:
        block = comm.empty((size,), torch.uint8)
        if comm.in_heap(block):
            taken.append(block)
        elif size > max(result_bytes, 1):
            size = max(size // 2, result_bytes, 1)
        else:
            return taken
