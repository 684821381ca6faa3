"""Starts the ranks, has each examine itself, and reports on all."""

import os
from dataclasses import dataclass, replace

import torch

from shuttle_ep import Error
from shuttle_ep._error import BadArgumentError
from shuttle_ep._group import as_group
from shuttle_ep._startup import uses_cuda
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.doctor.findings import RankReport, diagnose
from shuttle_ep.cli.doctor.host import survey
from shuttle_ep.cli.doctor.paths import Refusal, probe_paths
from shuttle_ep.cli.doctor.summary import print_summary

_BACKEND = "SHUTTLE_BACKEND"
_CPU_RANKS = 2


@dataclass(frozen=True)
class Doctor:
    refused: tuple[str, str] | None = None  # A back end that was asked for, and why it is not had.

    def __call__(self, local_ranks: ranks.LocalRanks) -> bool:
        reports = self.examine(local_ranks)
        findings = diagnose(reports)
        if local_ranks.is_leader:
            print_summary(reports, findings)
        # torchrun ends all ranks once one has failed, even while it prints.
        local_ranks.gather(None)
        return not any(finding.fatal for finding in findings)

    def examine(self, local_ranks: ranks.LocalRanks) -> list[RankReport]:
        """Every rank's report."""
        return local_ranks.gather(self._report(local_ranks))

    def _report(self, local_ranks: ranks.LocalRanks) -> RankReport:
        group, host = as_group(local_ranks._groups[0]), survey()
        gpu = gpu_id = reason = None
        if local_ranks.device.type == "cuda":
            gpu, gpu_id = (
                local_ranks.device.index,
                str(torch.cuda.get_device_properties(local_ranks.device).uuid),
            )
        if self.refused is not None:
            asked, reason = self.refused
            host = replace(host, variables=host.variables | {_BACKEND: asked})
        gpu_ids, reasons = local_ranks.gather(gpu_id), local_ranks.gather(reason)
        # Start-up is collective, so none tries it if any cannot.
        refusals = [Refusal(rank, text) for rank, text in enumerate(reasons) if text is not None]
        if refusals:
            paths = refusals[0] if reason is None else Refusal(group.rank, reason)
            return RankReport(host, gpu, 0, paths)
        sharers = 0 if gpu_id is None else gpu_ids.count(gpu_id) - 1
        return RankReport(host, gpu, sharers, probe_paths(group, gpu_ids))


def doctor(requested_ranks: int | None) -> int:
    """Returns the exit status."""
    try:
        default = torch.cuda.device_count() if uses_cuda() else _CPU_RANKS
    except (BadArgumentError, Error) as error:
        reason = str(error).removeprefix("shuttle: ")
    else:
        return ranks.run(Doctor(), ranks.count(requested_ranks, default))
    # That is a finding like any other, and the ranks can meet on the CPU to report it.
    asked, os.environ[_BACKEND] = os.environ[_BACKEND], "cpu"
    try:
        return ranks.run(Doctor((asked, reason)), ranks.count(requested_ranks, _CPU_RANKS))
    finally:
        os.environ[_BACKEND] = asked
