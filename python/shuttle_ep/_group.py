"""The one thing that start-up needs from a process group: an all-gather."""

import functools
import pickle
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shuttle_ep import _native, _torch
from shuttle_ep._error import Error

# A timeout is chosen for calls, and ranks are further apart than that at start-up: they arrive
# unsynchronised, and between later rounds they map memory and open the network.
_LEAST_SECONDS_TO_ARRIVE = 3.0
_LEAST_SECONDS_TO_SET_UP = 30.0
_STEP_SECONDS = 0.05

_Gather = Callable[[Any], list[Any]]

# No back end can cancel a collective, so these groups' ranks are out of step for good.
_abandoned: list[Any] = []


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    all_gather: _Gather

    def gather_bytes(self, mine: bytes) -> bytes:
        """The all-gather as the native module takes it."""
        return b"".join(self.all_gather(mine))


def as_group(group: Any, timeout: float | None = None) -> Group:
    """Adapts a `torch.distributed` group, None for the default one, or an mpi4py communicator.

    Each all-gather ends on Ctrl-C, and after `timeout` seconds: by default, the library's.
    """
    gather: _Gather
    if hasattr(group, "Get_rank"):
        rank, size, gather = group.Get_rank(), group.Get_size(), group.allgather
    else:
        group = _process_group(group)
        rank, size = group.rank(), group.size()
        device = _torch.device_for_objects(group)
        if device.type == "cuda":  # Each thread has a current one of its own.
            device = torch.device("cuda", torch.cuda.current_device())
        gather = functools.partial(_gather_objects, group, device)
    least = _LEAST_SECONDS_TO_ARRIVE

    def all_gather(mine: Any) -> list[Any]:
        nonlocal least
        everyone = _gather_within(max(least, _seconds(timeout)), group, rank, gather, mine)
        least = _LEAST_SECONDS_TO_SET_UP
        return everyone

    return Group(rank, size, all_gather)


def _process_group(group: Any) -> Any:
    """It need not be registered with `torch.distributed`, nor need there be a default group."""
    if not dist.is_available() or (group is None and not dist.is_initialized()):
        raise _unusable(
            "there is no process group; call torch.distributed.init_process_group first,"
            " or pass an mpi4py communicator"
        )
    if group is None:
        return dist.group.WORLD
    if not isinstance(group, (dist.ProcessGroup, dist.ProcessGroupGloo)):
        raise _unusable(
            f"the group is {group!r}; pass a process group that this rank is a member of,"
            " or an mpi4py communicator"
        )
    return group


def _unusable(text: str) -> Error:
    return Error(f"shuttle: start-up: {text}", "invalid_argument")


def _seconds(timeout: Any) -> float:
    try:
        return _native.default_timeout() if timeout is None else float(timeout)
    except (Error, TypeError, ValueError):
        # Start-up refuses a bad value on every rank, and needs the all-gather to do so.
        return _LEAST_SECONDS_TO_SET_UP


def _gather_within(seconds: float, group: Any, rank: int, gather: _Gather, mine: Any) -> list[Any]:
    """Gathers on a thread of its own, since MPI's call and NCCL's first one block until all come.

    A new thread is also free of the caller's default device and of PyTorch's other modes.
    """
    if any(group is other for other in _abandoned):
        raise Error(
            f"shuttle: rank {rank}: start-up: an earlier start-up on this group did not finish,"
            " so its ranks are out of step; make a new group",
            "invalid_argument",
            rank,
        )
    outcome: futures.Future[list[Any]] = futures.Future()

    def work() -> None:
        try:
            outcome.set_result(gather(mine))
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor's, which Python would wait for at exit.
    thread = threading.Thread(target=work, name="shuttle-start-up", daemon=True)
    thread.start()
    try:
        waited = 0.0  # Counted in steps, so that time in which the process was stopped is not.
        while not futures.wait([outcome], _STEP_SECONDS).done:
            waited += _STEP_SECONDS
            if waited >= seconds:
                raise Error(
                    f"shuttle: rank {rank}: start-up: not every rank came within {seconds:g} s;"
                    " check that each is alive and makes this call, or raise the timeout"
                    " (SHUTTLE_TIMEOUT), and start again with a new group",
                    "timeout",
                )
    except BaseException:
        _abandoned.append(group)
        raise
    thread.join()
    return outcome.result()


def _gather_objects(group: Any, device: torch.device, mine: Any) -> list[Any]:
    data = torch.frombuffer(bytearray(pickle.dumps(mine)), dtype=torch.uint8)
    try:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            sizes = _gather_tensors(group, torch.tensor(len(data), device=device).view(1))
            padded = torch.nn.functional.pad(data, (0, int(sizes.max()) - len(data)))
            rows = _gather_tensors(group, padded.to(device))
    except RuntimeError as error:
        raise Error(
            f"shuttle: rank {group.rank()}: start-up: the group's all-gather failed: {error};"
            " check that every rank is alive, and start again with a new group"
        ) from error
    return [pickle.loads(row.tobytes()) for row in rows.numpy()]  # It stops before the padding.


def _gather_tensors(group: Any, mine: Tensor) -> Tensor:
    """It polls, as `all_gather_object` cannot: a thread that wakes inside PyTorch while Python
    exits aborts the process, and a peer's exit would wake it.
    """
    everyone = mine.new_empty(group.size(), len(mine))
    work = group.allgather([list(everyone)], [mine])
    start = time.monotonic()
    while not work.is_completed():
        time.sleep(min((time.monotonic() - start) / 16, _STEP_SECONDS))
    work.wait()
    return everyone.cpu()
