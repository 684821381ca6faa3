"""The low-latency round trips of `shuttle-ep check`."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import shuttle_ep
from shuttle_ep import Communicator, LowLatencyCombined, LowLatencyDispatched, _native
from shuttle_ep.cli.common.formats import (
    FORMATS,
    CombineFormat,
    Format,
    ScaleLayout,
    global_scale,
    quantize,
)
from shuttle_ep.cli.common.low_latency_reference import LowLatencyReference
from shuttle_ep.cli.common.replay import describe_rounds, replay
from shuttle_ep.cli.common.workload import DECODE_TOKENS, SCALE_GROUP, Batch, Workload, make_ragged

_ROUNDS = 8  # Of two calls each, so that every staging buffer serves four times.

_Results = list[tuple[LowLatencyDispatched, LowLatencyCombined]]  # By micro-batch.


@dataclass(frozen=True)
class _Case:
    name: str
    dtype: torch.dtype = torch.bfloat16
    format: Format | None = None
    scale_layout: ScaleLayout | None = None
    already_quantized: bool = False
    combine_format: CombineFormat | None = None
    hooks: bool = False
    ragged: bool = False
    opposite: bool = False  # Odd ranks receive the later call first.


_CASES = (
    _Case("BF16"),
    _Case("FP32", torch.float32),
    *(_Case(traits.label, format=format) for format, traits in FORMATS.items()),
    _Case("MXFP8, tiled scales", format="mxfp8", scale_layout="tiled"),
    _Case(
        "NVFP4, already quantised", format="nvfp4", scale_layout="row_major", already_quantized=True
    ),
    _Case("FP8 combine", combine_format="fp8"),
    _Case("hooks, two micro-batches", hooks=True),
    _Case("hooks in opposite orders", hooks=True, opposite=True),
    _Case("uneven ranks, -1 and repeated ids", ragged=True),
)


class LowLatencyCheck:
    def __init__(self, workload: Workload) -> None:
        """Takes the nearest shape that suits decoding and every format."""
        hidden = min(workload.hidden, _native.MAX_LOW_LATENCY_HIDDEN)
        self._workload = dataclasses.replace(
            workload,
            tokens=min(workload.tokens, DECODE_TOKENS),
            hidden=hidden + -hidden % SCALE_GROUP,
        )

    def describe(self) -> str:
        return f"Low latency: {self._workload.tokens} tokens each, hidden {self._workload.hidden}"

    def staging_bytes(self, ranks_per_node: int) -> int:
        work = self._workload
        shape = (work.ranks, work.tokens, work.hidden, work.topk)
        return shuttle_ep.staging_bytes(*shape, torch.float32, ranks_per_node=ranks_per_node)

    def round_trips(self, comm: Communicator) -> dict[str, Callable[[], int]]:
        """By name. Each returns the number of elements compared."""
        found = {case.name: functools.partial(self._run, case, comm) for case in _CASES}
        found[describe_rounds(_ROUNDS, comm.device)] = functools.partial(self._replay, comm)
        return {f"low latency: {name}": round_trip for name, round_trip in found.items()}

    def _run(self, case: _Case, comm: Communicator) -> int:
        """All calls come before the first comparison, so that ranks stay in step."""
        references = [self._reference(case, comm, n) for n in range(2 if case.hooks else 1)]
        results = self._calls(case, comm, [(one.batch, one.expert_output()) for one in references])
        comm.synchronize()
        return _compare(case, references, results)

    def _replay(self, comm: Communicator) -> int:
        case = _Case("rounds", format="fp8", hooks=True)
        first = self._reference(case, comm, _ROUNDS)
        batch, output = first.batch, first.expert_output()

        def load(index: int) -> Callable[[_Results], int]:
            reference = self._reference(case, comm, index)
            batch.assign(reference.batch)
            reference.expert_output(output)
            return functools.partial(_compare, case, [reference])

        return replay(comm, _ROUNDS, lambda: self._calls(case, comm, [(batch, output)]), load)

    def _calls(
        self, case: _Case, comm: Communicator, inputs: list[tuple[Batch, Tensor]]
    ) -> _Results:
        """`inputs` has each micro-batch, and the experts' output for it."""
        dispatched = [self._dispatch(case, comm, batch) for batch, _ in inputs]
        order = -1 if case.opposite and comm.rank % 2 == 1 else 1
        if case.opposite:
            for got in dispatched[::order]:
                got.receive()
        combined = []
        for (batch, output), got in zip(inputs, dispatched, strict=True):
            if not case.opposite:  # A combine is then in flight beside the next dispatch.
                got.receive()
            combined.append(
                comm.low_latency_combine(
                    output, got.handle, batch.weights, format=case.combine_format, hook=case.hooks
                )
            )
        for result in combined[::order]:
            result.receive()
        return list(zip(dispatched, combined, strict=True))

    def _dispatch(self, case: _Case, comm: Communicator, batch: Batch) -> LowLatencyDispatched:
        x, scales = batch.x, None
        if case.format is not None and case.already_quantized:
            x, scales = quantize(x, case.format)
        return comm.low_latency_dispatch(
            x,
            batch.ids,
            num_experts=self._workload.experts,
            max_tokens=self._workload.tokens,
            format=case.format,
            global_scale=global_scale(case.format, comm.device) if scales is None else None,
            scales=scales,
            scale_layout=case.scale_layout,
            hook=case.hooks,
        )

    def _reference(self, case: _Case, comm: Communicator, step: int) -> LowLatencyReference:
        work = self._workload.reseeded(step)
        batches = work.inexact_batches(case.dtype, comm.device)
        if case.ragged:
            batches = make_ragged(batches)
        return LowLatencyReference(batches, comm.rank, work.experts, work.tokens)


def _compare(case: _Case, references: list[LowLatencyReference], results: _Results) -> int:
    return sum(
        reference.check_dispatch(got, case.format, case.scale_layout)
        + reference.check_combine(combined, case.combine_format)
        for reference, (got, combined) in zip(references, results, strict=True)
    )
