"""A rank's process. It runs the steps that it is sent, until one fails."""

import gc
import os
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
import torch.distributed as dist

from shuttle_ep import Error
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.report.steps import Plan, Session


@dataclass(frozen=True)
class Meeting:
    """Where the processes of one start find each other."""

    file: str | None  # None stands for torchrun's store.
    prefix: str

    def open(self) -> dist.Store:
        store: dist.Store
        if self.file is None:
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = dist.TCPStore(*address, is_master=False)
        else:
            store = dist.FileStore(self.file)
        return dist.PrefixStore(self.prefix, store)


def serve(plan: Plan, rank: int, meeting: Meeting, log: str, pipe: Connection, parent: int) -> None:
    """Answers each step with its result, or with the text of its error."""
    if not ranks.end_with_parent(parent):
        return
    with open(log, "wb") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)

    def fail(error: Exception) -> NoReturn:
        pipe.send(_describe(error))
        os._exit(1)  # An orderly end could wait for peers, which only this end tells of the error.

    def run_steps(local_ranks: ranks.LocalRanks) -> bool:
        session = Session(plan, local_ranks)
        while (step := pipe.recv()) is not None:
            try:
                found = step(session)
                gc.collect()
                torch.cuda.empty_cache()  # The next step's communicators need the memory.
            except Exception as error:
                fail(error)
            pipe.send(found if local_ranks.is_leader else None)
        return True

    count, local_rank = plan.timed.ranks, int(os.environ.get("LOCAL_RANK", "0"))
    if meeting.file is not None:
        local_rank = rank
        ranks.share_this_host(count)
    try:
        rendezvous = {"store": meeting.open(), "rank": rank, "world_size": count}
        ranks.join(run_steps, local_rank, rendezvous)
    except Exception as error:
        fail(error)


def _describe(error: Exception) -> str:
    if isinstance(error, (Error, WrongResultError)):
        return str(error).removeprefix("shuttle: ")
    text = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in text:
        return "out of memory; lower --tokens, --hidden or --ranks"
    return text
