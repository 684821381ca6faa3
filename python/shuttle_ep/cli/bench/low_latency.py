"""The calls that `bench --low-latency` times, each with the check of its result."""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch

import shuttle_ep
from shuttle_ep import Communicator
from shuttle_ep.cli.bench.measurement import Operation
from shuttle_ep.cli.bench.timing import Run
from shuttle_ep.cli.common.formats import FORMATS, CombineFormat, Format, global_scale
from shuttle_ep.cli.common.low_latency_reference import LowLatencyReference
from shuttle_ep.cli.common.ranks import LocalRanks
from shuttle_ep.cli.common.workload import Workload

DISPATCHES: dict[str, Format | None] = {
    "FP8 dispatch": "fp8",
    "BF16 dispatch": None,
    "MXFP8 dispatch": "mxfp8",
    "NVFP4 dispatch": "nvfp4",
}
_COMBINES: dict[str, CombineFormat | None] = {"combine": None, "FP8 combine": "fp8"}
USUAL = ("FP8 dispatch", "BF16 dispatch", "combine")
_ALL = (*USUAL, "MXFP8 dispatch", "NVFP4 dispatch", "FP8 combine")


class LowLatencyOperations:
    """Builds each operation only when its turn comes, so that their tensors never add up."""

    def __init__(
        self, workload: Workload, local_ranks: LocalRanks, max_tokens: int, masks: bool = False
    ) -> None:
        self.workload = workload
        self.max_tokens = max_tokens
        self.masks = masks
        self._local_ranks = local_ranks
        batches = workload.inexact_batches(torch.bfloat16, local_ranks.device)
        self.references = [
            LowLatencyReference(batches, rank, workload.experts, max_tokens)
            for rank in local_ranks.ranks
        ]
        self._rows = local_ranks.total(one.rows() for one in self.references)
        self._ranks_per_node = local_ranks.ranks_per_node()

    def __len__(self) -> int:
        return len(_ALL)

    def heap_bytes(self) -> list[int]:
        return [0] * len(self.references)

    def staging_bytes(self) -> int:
        work = self.workload
        shape = (work.ranks, self.max_tokens, work.hidden, work.topk)
        return shuttle_ep.staging_bytes(
            *shape, ranks_per_node=self._ranks_per_node, masks=self.masks, num_experts=work.experts
        )

    def build(self, comms: list[Communicator], names: Iterable[str] = _ALL) -> Iterator[Operation]:
        for name in names:
            if name in DISPATCHES:
                yield self._dispatch(name, comms, DISPATCHES[name])
            else:
                yield self._combine(name, comms, _COMBINES[name])

    def _dispatchers(self, comms: list[Communicator], format: Format | None) -> list[Run]:
        return [
            functools.partial(
                comm.low_latency_dispatch,
                reference.batch.x,
                reference.batch.ids,
                num_experts=self.workload.experts,
                max_tokens=self.max_tokens,
                format=format,
                global_scale=global_scale(format, comm.device),
            )
            for comm, reference in zip(comms, self.references, strict=True)
        ]

    def _dispatch(self, name: str, comms: list[Communicator], format: Format | None) -> Operation:
        row_bytes = self._row_bytes(format)
        return Operation(
            name,
            self._least_bytes(row_bytes),
            *self._least_remote(LowLatencyReference.remote_tokens, row_bytes),
            self._dispatchers(comms, format),
            [functools.partial(one.check_dispatch, format=format) for one in self.references],
        )

    def _combine(
        self, name: str, comms: list[Communicator], format: CombineFormat | None
    ) -> Operation:
        # Every rank sends before any receives, since they may all be on one stream.
        received = [dispatch(hook=True) for dispatch in self._dispatchers(comms, None)]
        for got in received:
            got.receive()
        runs: list[Run] = [
            functools.partial(
                comm.low_latency_combine,
                one.expert_output(),
                got.handle,
                one.batch.weights,
                expert_ids=one.batch.ids,  # As frameworks do, so that checking them is timed too.
                format=format,
            )
            for comm, one, got in zip(comms, self.references, received, strict=True)
        ]
        return Operation(
            name,
            self._least_bytes(self._row_bytes(None)),  # The experts' rows are BF16 in any format.
            # Only a token's own rank knows the weights, so no rows are added on the way.
            *self._least_remote(LowLatencyReference.remote_rows, self._row_bytes(format)),
            runs,
            [functools.partial(one.check_combine, format=format) for one in self.references],
        )

    def _row_bytes(self, format: Format | None) -> int:
        hidden = self.workload.hidden
        return 2 * hidden if format is None else FORMATS[format].row_bytes(hidden)

    def _least_remote(
        self, rows: Callable[[LowLatencyReference, int], int], row_bytes: int
    ) -> tuple[int, int]:
        """The least bytes between ranks, and between nodes."""
        between_ranks, between_nodes = (
            self._local_ranks.total(rows(one, block) for one in self.references)
            for block in (1, self._ranks_per_node)
        )
        return between_ranks * row_bytes, between_nodes * row_bytes

    def _least_bytes(self, row_bytes: int) -> int:
        """A token is BF16 on its own rank, whatever its rows are."""
        work = self.workload
        return work.ranks * work.tokens * 2 * work.hidden + self._rows * row_bytes
