"""Runs a job's ranks: as new processes, as torchrun's, or folded into this process."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shuttle_ep import Communicator, Error
from shuttle_ep._group import as_group
from shuttle_ep._startup import uses_cuda
from shuttle_ep.cli.common.errors import UsageError, WrongResultError

MAX_QUEUES = 32
_MPS_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


class Traffic(NamedTuple):
    """Bytes, over all ranks."""

    between_ranks: int
    between_nodes: int


class LocalRanks:
    """The ranks that this process drives: one, or all of them when folded."""

    def __init__(self, groups: list[Any], folded: bool) -> None:
        self._groups = groups
        self.folded = folded
        self.ranks = [as_group(group).rank for group in groups]
        self.device = torch.device("cpu")
        if uses_cuda():
            self.device = torch.device("cuda", torch.cuda.current_device())

    @property
    def is_leader(self) -> bool:
        return self.ranks[0] == 0

    def gather(self, value: Any) -> list[Any]:
        """`value` from every process."""
        return [value] if self.folded else as_group(self._groups[0]).all_gather(value)

    def total(self, values: Iterable[int]) -> int:
        """The sum of every process's `values`."""
        return sum(self.gather(sum(values)))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def barrier(self) -> None:
        """Waits until no process has work left on its device."""
        self.synchronize()
        self.gather(None)

    def traffic(self, comms: list[Communicator]) -> Traffic:
        """What the library has counted so far."""
        self.barrier()  # The counts are complete only once the calls have ended.
        natives = [comm._engine for comm in comms]
        return Traffic(
            self.total(native.bytes_between_ranks() for native in natives),
            self.total(native.bytes_between_nodes() for native in natives),
        )

    def cards(self) -> list[str]:
        """The GPU of every process."""
        return self.gather(str(torch.cuda.get_device_properties(self.device).uuid))

    def ranks_per_node(self) -> int:
        """Only a communicator knows what the library makes of the hosts and the variables."""
        with self.connect([0] * len(self.ranks)) as comms:
            return comms[0].ranks_per_node

    @contextlib.contextmanager
    def connect(
        self, heap_bytes: list[int], staging_bytes: int = 0, masks: bool = False
    ) -> Iterator[list[Communicator]]:
        """A communicator for each of this process's ranks."""

        def make(group: Any, heap: int) -> Communicator:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            return Communicator(group, heap_bytes=heap, staging_bytes=staging_bytes, masks=masks)

        with ThreadPoolExecutor(len(self._groups)) as threads:
            communicators = list(threads.map(make, self._groups, heap_bytes))
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(communicator) for communicator in communicators]


Job = Callable[[LocalRanks], bool]  # Returns whether all went well.


@dataclass(frozen=True)
class Series:
    """Jobs that share one start of the processes."""

    jobs: list[Job]

    def __call__(self, local_ranks: LocalRanks) -> bool:
        outcomes = [job(local_ranks) for job in self.jobs]
        return all(outcomes)


class _ThreadGroup:
    """What start-up uses of an mpi4py communicator, between threads."""

    def __init__(self, rank: int, slots: list[Any], barrier: threading.Barrier) -> None:
        self._rank = rank
        self._slots = slots
        self._barrier = barrier

    def Get_rank(self) -> int:
        return self._rank

    def Get_size(self) -> int:
        return len(self._slots)

    def allgather(self, value: Any) -> list[Any]:
        self._slots[self._rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def count(requested: int | None, default: int) -> int:
    """The number of ranks: torchrun's if it started this process."""
    if not under_torchrun():
        return requested or default
    started = int(os.environ["WORLD_SIZE"])
    if requested not in (None, started):
        raise UsageError(f"--ranks is {requested} but torchrun started {started}; leave it out")
    return started


def mps_shares(requested: int | None) -> dict[str, str]:
    """The variable that holds ranks to equal shares of a GPU, unless the user has set it.

    A process reads it when it starts CUDA, which counting the GPUs does not do.
    """
    here = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if under_torchrun() else requested or 1
    cards = torch.cuda.device_count()
    if not 0 < cards < here or _MPS_SHARE in os.environ:
        return {}
    sharers = -(-here // cards)
    return {_MPS_SHARE: str(1000 // sharers / 10)}  # Rounded down, so the sum stays within 100.


def run(job: Job, ranks: int) -> int:
    """Runs `job` with a process per rank, and returns the exit status."""
    if under_torchrun():
        return join(job, int(os.environ.get("LOCAL_RANK", "0")), {})
    with tempfile.TemporaryDirectory(prefix="shuttle-ep-") as folder:
        context = multiprocessing.get_context("spawn")
        processes = [
            context.Process(target=_child, args=(job, rank, ranks, folder, os.getpid()))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            return _await(processes)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()


def run_folded(job: Job, ranks: int, in_turn: bool) -> int:
    """Runs `job` with all ranks in this process: on a stream each, or in turn on one."""
    flag = "--in-turn" if in_turn else "--folded"
    if not uses_cuda():
        raise UsageError(f"{flag} times kernels and needs a GPU; leave it out")
    if under_torchrun():
        raise UsageError(f"{flag} runs all ranks in one process; start it without torchrun")
    if ranks > MAX_QUEUES // 2 and not in_turn:
        raise UsageError(f"--folded has queues for {MAX_QUEUES // 2} ranks; leave it out for more")
    return _status(job, in_one_process(ranks))


def in_one_process(ranks: int) -> LocalRanks:
    slots: list[Any] = [None] * ranks
    barrier = threading.Barrier(ranks, timeout=120)
    return LocalRanks([_ThreadGroup(rank, slots, barrier) for rank in range(ranks)], True)


def _await(processes: list[Any]) -> int:
    """Waits for all, but not for long once one has failed: the others may be waiting for it."""
    running = {process.sentinel: (rank, process) for rank, process in enumerate(processes)}
    status = 0
    while running and (ended := multiprocessing.connection.wait(running, 2 if status else None)):
        for sentinel in ended:
            rank, process = running.pop(sentinel)
            process.join()
            if process.exitcode < 0:
                cause = signal.strsignal(-process.exitcode)
                print(f"shuttle-ep: rank {rank} ended: {cause}; check its memory", file=sys.stderr)
            status = status or (1 if process.exitcode else 0)
    return status


def end_with_parent(parent: int) -> bool:
    """Makes sure that this rank does not outlive the command. False if it already has."""
    set_parent_death_signal = 1  # PR_SET_PDEATHSIG
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the ranks.
    return os.getppid() == parent


def _child(job: Job, rank: int, ranks: int, folder: str, parent: int) -> None:
    if not end_with_parent(parent):
        return
    share_this_host(ranks)
    store = dist.FileStore(os.path.join(folder, "store"), ranks)
    sys.exit(join(job, rank, {"store": store, "rank": rank, "world_size": ranks}))


def share_this_host(ranks: int) -> None:
    """For a rank whose peers are all here."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))


def join(job: Job, local_rank: int, rendezvous: dict[str, Any]) -> int:
    """Runs `job` as one rank. `rendezvous` is passed to `init_process_group`."""
    if uses_cuda():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    dist.init_process_group("gloo", **rendezvous)
    try:
        return _status(job, LocalRanks([None], False))
    finally:
        dist.destroy_process_group()


def _status(job: Job, local_ranks: LocalRanks) -> int:
    try:
        with torch.no_grad():
            return 0 if job(local_ranks) else 1
    except (Error, WrongResultError) as error:
        print(f"shuttle-ep: {str(error).removeprefix('shuttle: ')}", file=sys.stderr)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        text = f"rank {local_ranks.ranks[0]}: out of memory; lower --tokens, --hidden or --ranks"
        print(f"shuttle-ep: {text}", file=sys.stderr)
    return 1
