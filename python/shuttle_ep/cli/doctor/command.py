"""Starts the ranks, has each examine itself, and reports on all."""

import os
from dataclasses import dataclass, replace

import torch

from shuttle_ep import Error
from shuttle_ep._engine import uses_cuda
from shuttle_ep._error import BadArgumentError
from shuttle_ep._group import as_group
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.doctor.findings import Examination, diagnose
from shuttle_ep.cli.doctor.host import survey
from shuttle_ep.cli.doctor.paths import Refusal, rehearse
from shuttle_ep.cli.doctor.summary import print_summary

_BACKEND = "SHUTTLE_BACKEND"
_CPU_RANKS = 2


@dataclass(frozen=True)
class Doctor:
    refused: tuple[str, str] | None = None  # A back end that was asked for, and why it is not had.

    def __call__(self, fleet: ranks.Fleet) -> bool:
        exams: list[Examination] = fleet.gather(self._examine(fleet))
        findings = diagnose(exams)
        if fleet.leads:
            print_summary(exams, findings)
        fleet.gather(None)  # torchrun ends all ranks once one has failed, even while it prints.
        return not any(finding.fatal for finding in findings)

    def _examine(self, fleet: ranks.Fleet) -> Examination:
        group, host = as_group(fleet._groups[0]), survey()
        gpu = card = reason = None
        if fleet.device.type == "cuda":
            gpu, card = fleet.device.index, str(torch.cuda.get_device_properties(fleet.device).uuid)
        if self.refused is not None:
            asked, reason = self.refused
            host = replace(host, variables=host.variables | {_BACKEND: asked})
        cards, reasons = fleet.gather(card), fleet.gather(reason)
        # Start-up is collective, so none tries it if any cannot.
        refusals = [Refusal(rank, text) for rank, text in enumerate(reasons) if text is not None]
        if refusals:
            paths = refusals[0] if reason is None else Refusal(group.rank, reason)
            return Examination(host, gpu, 0, paths)
        mates = 0 if card is None else cards.count(card) - 1
        return Examination(host, gpu, mates, rehearse(group, cards))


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
